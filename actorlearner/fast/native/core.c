// A recurrent core: one step on a block, for acting, and the passes through time on a group of sequences.
//
// Only the product with the state goes step by step. The products with the inputs, and all weight gradients, are
// each one product over all of a group's rows.

#define MOST_CORE_LAYERS 8

static Size core_width(const Core *core) { return core->from_state[0].inputs; }
static Size core_state_size(const Core *core) {
    return core->depth ? state_parts(core->cell) * core->depth * core_width(core) : 0;
}

static bool core_fits(const Core *core, Size inputs, Size gradient_size) {
    for (Size n = 0; n < core->depth; n++, inputs = core_width(core)) {
        const Layer *from_inputs = &core->from_inputs[n], *from_state = &core->from_state[n];
        Size sums = gate_count(core->cell) * core_width(core);
        if (from_inputs->outputs != sums || !layer_fits(from_inputs, inputs, gradient_size)) return false;
        if (from_state->outputs != sums || !layer_fits(from_state, core_width(core), gradient_size)) return false;
    }
    return core->depth <= MOST_CORE_LAYERS;
}

// A block's tape has only the outputs, and the spare lines are for `core_step`. Without layers it needs nothing.
static Needs core_needs(const Core *core, Size inputs) {
    if (!core->depth) return (Needs){.outputs = inputs};
    Size width = core_width(core), gates = gate_count(core->cell);
    Size work = gates * width * (inputs + (2 * core->depth - 1) * width);
    return (Needs){width, width, (2 * gates + 1 + state_parts(core->cell)) * width, work};
}

// Returns where in the core's state a part of a layer's begins.
static Size state_offset(const Core *core, Size layer, Size part) {
    return (part * core->depth + layer) * core_width(core);
}

// Takes one step from the inputs `x` to the outputs `y`, and moves on the core's `state` in the block's rows.
static void core_step(const Core *core, const Line *x, Line *y, Matrix state, Scratch *scratch, const Rows *rows) {
    Size width = core_width(core), sums = gate_count(core->cell) * width, parts = state_parts(core->cell);
    Line *gates = scratch->spare, *recurrent = gates + sums + width, *own = recurrent + sums;
    for (Size layer = 0; layer < core->depth; layer++, x = y) {
        for (Size part = 0; part < parts; part++)
            rows_to_lines(own + part * width, width, from_column(state, state_offset(core, layer, part)), rows);
        layer_forward(&core->from_inputs[layer], x, gates, rows);
        layer_forward(&core->from_state[layer], own, recurrent, rows);
        for (Size n = 0; n < width; n++)
            cell_forward(core->cell, gates[n], recurrent[n], own[n], own[n], width * BLOCK, rows->width);
        copy_lines(y, own, width, rows);
        for (Size part = 0; part < parts; part++)
            lines_to_rows(from_column(state, state_offset(core, layer, part)), own + part * width, width, rows);
    }
}

// What the forward pass through time leaves of one layer, with a row for each of the group's.
typedef struct {
    Matrix inputs, gates, outputs;
    Matrix states;  // before each step, and then after the last
} LayerTape;

typedef struct {
    LayerTape layers[MOST_CORE_LAYERS];
    Size size;  // in floats
} CoreTape;

static Matrix take_matrix(CoreTape *tape, float *memory, Size rows, Size columns) {
    Matrix matrix = {memory ? memory + tape->size : NULL, stride_for(columns)};
    tape->size += rows * matrix.stride;
    return matrix;
}

// Lays out the tape of `count` sequences in `memory`. If that is NULL, only its size is of use.
static CoreTape core_tape_in(float *memory, const Core *core, Size length, Size count) {
    CoreTape tape = {.size = 0};
    Size rows = length * count;
    for (Size n = 0; n < core->depth; n++) {
        LayerTape *layer = &tape.layers[n];
        layer->inputs = n ? layer[-1].outputs : take_matrix(&tape, memory, rows, core->from_inputs[0].inputs);
        layer->gates = take_matrix(&tape, memory, rows, (gate_count(core->cell) + 1) * core_width(core));
        layer->outputs = take_matrix(&tape, memory, rows, core_width(core));
        layer->states = take_matrix(&tape, memory, rows + count, state_parts(core->cell) * core_width(core));
    }
    return tape;
}

// One thread's packed weights and scratch memory, for the passes through time.
typedef struct {
    const Core *core;
    Size first_state;  // where its state begins in the network's
    struct {
        Packed from_inputs, from_state;  // for the forward pass
        Packed to_inputs, to_state;      // for the backward pass
    } weights[MOST_CORE_LAYERS];
    Matrix recurrent, d_state;    // of one step
    Matrix d_gates, d_recurrent;  // of all steps
    Matrix d_rows;                // of a layer's outputs, and then of its inputs
} CoreRunner;

static void core_allocate(CoreRunner *runner, Arena *arena, const Core *core, Size length, Size count, bool backward) {
    Size width = core_width(core), sums = gate_count(core->cell) * width;
    runner->core = core;
    runner->recurrent = allocate_matrix(arena, count, sums);
    for (Size n = 0; n < core->depth; n++) {
        runner->weights[n].from_inputs = allocate_packed(arena, core->from_inputs[n].inputs, sums);
        runner->weights[n].from_state = allocate_packed(arena, width, sums);
        if (!backward) continue;
        runner->weights[n].to_inputs = allocate_packed(arena, sums, core->from_inputs[n].inputs);
        runner->weights[n].to_state = allocate_packed(arena, sums, width);
    }
    if (!backward) return;
    runner->d_state = allocate_matrix(arena, count, state_parts(core->cell) * width);
    runner->d_gates = allocate_matrix(arena, length * count, sums);
    runner->d_recurrent = core->cell == LSTM ? runner->d_gates : allocate_matrix(arena, length * count, sums);
    runner->d_rows = allocate_matrix(arena, length * count, most(width, core->from_inputs[0].inputs));
}

// Takes over the present weights, for the backward pass or for the forward pass.
static void core_pack(const CoreRunner *runner, bool backward) {
    const Core *core = runner->core;
    for (Size n = 0; n < core->depth; n++) {
        const Packed *inputs = backward ? &runner->weights[n].to_inputs : &runner->weights[n].from_inputs;
        const Packed *state = backward ? &runner->weights[n].to_state : &runner->weights[n].from_state;
        pack_panels(inputs, core->from_inputs[n].weight, !backward);
        pack_panels(state, core->from_state[n].weight, !backward);
    }
}

// Reads a layer's part of the group's rows of `states` [slots, state_size], or zeros if that is NULL.
static void read_states(Matrix out, const float *states, const CoreRunner *runner, Size layer, const Group *group) {
    const Core *core = runner->core;
    Size width = core_width(core);
    for (Size s = 0; s < group->count; s++) {
        Size own = group->slot[s] * group->batch->state_size + runner->first_state;
        memset(row_of(out, s), 0, out.stride * sizeof(float));
        for (Size part = 0; states && part < state_parts(core->cell); part++)
            copy_floats(row_of(out, s) + part * width, states + own + state_offset(core, layer, part), width);
    }
}

static void write_states(float *states, Matrix rows, const CoreRunner *runner, Size layer, const Group *group) {
    const Core *core = runner->core;
    Size width = core_width(core);
    for (Size s = 0; states && s < group->count; s++) {
        float *own = states + group->slot[s] * group->batch->state_size + runner->first_state;
        for (Size part = 0; part < state_parts(core->cell); part++)
            copy_floats(own + state_offset(core, layer, part), row_of(rows, s) + part * width, width);
    }
}

static void core_layer_forward(const CoreRunner *runner, Size layer, const LayerTape *tape, const Group *group) {
    const Core *core = runner->core;
    Size width = core_width(core), sums = gate_count(core->cell) * width, count = group->count;
    fill_rows(tape->gates, group_rows(group), core->from_inputs[layer].bias, sums);
    multiply_packed(tape->gates, tape->inputs, group_rows(group), &runner->weights[layer].from_inputs, true);
    read_states(tape->states, group->batch->state, runner, layer, group);
    for (Size t = 0; t < group->batch->length; t++) {
        Matrix before = from_row(tape->states, t * count);
        fill_rows(runner->recurrent, count, core->from_state[layer].bias, sums);
        multiply_packed(runner->recurrent, before, count, &runner->weights[layer].from_state, true);
        for (Size s = 0; s < count; s++) {
            float *gates = row_of(tape->gates, t * count + s), *after = row_of(before, count + s);
            cell_forward(core->cell, gates, row_of(runner->recurrent, s), row_of(before, s), after, width, width);
            copy_floats(row_of(tape->outputs, t * count + s), after, width);
            if (resets_after(group, t, s)) memset(after, 0, before.stride * sizeof(float));
        }
    }
    write_states(group->batch->next_state, from_row(tape->states, group_rows(group)), runner, layer, group);
}

// The caller has written the first layer's inputs.
static void core_forward(const CoreRunner *runner, const CoreTape *tape, const Group *group) {
    for (Size layer = 0; layer < runner->core->depth; layer++)
        core_layer_forward(runner, layer, &tape->layers[layer], group);
}

// Adds a layer's gradient to `gradient`, given so many `rows` of its inputs `x` and of the gradient of its outputs.
static void add_row_gradient(const Layer *layer, Matrix x, Matrix dy, Size rows, float *gradient) {
    float *d_weight = gradient + layer->weight_at;
    Size whole = layer->inputs / LANES * LANES;
    for (Size first = 0; first < rows; first += BLOCK)
        multiply(&(Matmul){
            .rows = layer->outputs, .inner = least(BLOCK, rows - first), .columns = whole,
            .left = row_of(dy, first), .left_row = 1, .left_inner = dy.stride,
            .right = row_of(x, first), .right_stride = x.stride,
            .out = d_weight, .out_stride = layer->inputs, .accumulate = true,
        });
    for (Size o = 0; whole < layer->inputs && o < layer->outputs; o++) {
        Vector sums = {0};
        for (Size r = 0; r < rows; r++) sums += row_of(dy, r)[o] * *(const Vector *)(row_of(x, r) + whole);
        for (Size i = whole; i < layer->inputs; i++) d_weight[o * layer->inputs + i] += sums[i - whole];
    }
    for (Size r = 0; r < rows; r++) add_scaled(gradient + layer->bias_at, 1, row_of(dy, r), layer->outputs);
}

static void core_layer_backward(
    const CoreRunner *runner, Size layer, const LayerTape *tape, float *gradient, const Group *group
) {
    const Core *core = runner->core;
    Size width = core_width(core), count = group->count, rows = group_rows(group);
    read_states(runner->d_state, group->batch->d_state, runner, layer, group);
    for (Size t = group->batch->length - 1; t >= 0; t--) {
        for (Size s = 0, n = t * count; s < count; s++, n++) {
            const float *gates = row_of(tape->gates, n), *before = row_of(tape->states, n);
            const float *d_output = row_of(runner->d_rows, n);
            float *d_state = row_of(runner->d_state, s), *d_gates = row_of(runner->d_gates, n);
            if (resets_after(group, t, s)) memset(d_state, 0, runner->d_state.stride * sizeof(float));
            if (core->cell == LSTM) lstm_backward(gates, before, d_output, d_state, d_gates, width);
            else gru_backward(gates, before, d_output, d_state, d_gates, row_of(runner->d_recurrent, n), width);
        }
        Matrix d_recurrent = from_row(runner->d_recurrent, t * count);
        multiply_packed(runner->d_state, d_recurrent, count, &runner->weights[layer].to_state, true);
    }
    write_states(group->batch->d_state, runner->d_state, runner, layer, group);
    add_row_gradient(&core->from_state[layer], tape->states, runner->d_recurrent, rows, gradient);
    add_row_gradient(&core->from_inputs[layer], tape->inputs, runner->d_gates, rows, gradient);
    multiply_packed(runner->d_rows, runner->d_gates, rows, &runner->weights[layer].to_inputs, false);
}

// Turns the runner's `d_rows` from the gradient of the core's outputs into that of its inputs, and adds to `gradient`.
static void core_backward(const CoreRunner *runner, const CoreTape *tape, float *gradient, const Group *group) {
    for (Size layer = runner->core->depth - 1; layer >= 0; layer--)
        core_layer_backward(runner, layer, &tape->layers[layer], gradient, group);
}
