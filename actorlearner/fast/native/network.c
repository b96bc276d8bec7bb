// A policy's whole network, one or two towers: a step of acting on a block, and both passes on a group of sequences.
//
// A tower's tape for one block is its encoder's, and then its core's outputs. So it ends in the features.

static Size head_outputs(const Head *head) { return head->logits + head->means; }
static bool is_recurrent(const Network *network) { return network->state_size > 0; }

static bool serves(const Network *network, Size tower, int role) {
    return network->tower_count == 1 || role & (tower ? VALUE : POLICY);
}

#define EACH_TOWER(t, network, role) for (Size t = 0; t < (network)->tower_count; t++) if (serves(network, t, role))

#define EACH_POINTER(pointer, network) \
    for (const Pointer *pointer = (network)->pointers; pointer < (network)->pointers + (network)->pointer_count; pointer++)

static Size first_output(const Network *network, Size tower) {
    return network->pointed + (tower ? network->towers[0].output.outputs : 0);
}

static Size first_state(const Network *network, Size tower) {
    return tower ? core_state_size(&network->towers[0].core) : 0;
}

// Its outputs are the features.
static Needs tower_needs(const Tower *tower) {
    Needs needs = encoder_needs(tower);
    needs = followed_by(needs, core_needs(&tower->core, needs.outputs));
    return followed_by(needs, (Needs){needs.outputs, 0, 0, needs.outputs * tower->output.outputs});
}

// Returns what is enough for either tower, and the work of both.
static Needs network_needs(const Network *network) {
    Needs needs = {0};
    EACH_POINTER(pointer, network) needs = either(needs, pointer_needs(pointer));
    EACH_TOWER(t, network, BOTH) needs = either(needs, tower_needs(&network->towers[t]));
    return needs;
}

static bool network_fits(const Network *network, Size gradient_size) {
    Size outputs = network->pointed, state_size = 0;
    if (network->tower_count < 1 || network->tower_count > 2 || network->pointed < 0) return false;
    EACH_POINTER(pointer, network) if (!pointer_fits(pointer, network, gradient_size)) return false;
    EACH_TOWER(t, network, BOTH) {
        const Tower *tower = &network->towers[t];
        if (!encoder_fits(tower, network->columns, gradient_size)) return false;
        if (!core_fits(&tower->core, encoder_needs(tower).outputs, gradient_size)) return false;
        if (tower_needs(tower).outputs != network->features) return false;
        if (tower->output.inputs != network->features) return false;
        if (tower->output.outputs && !layer_fits(&tower->output, network->features, gradient_size)) return false;
        if ((tower->core.depth > 0) != is_recurrent(network) || (t && tower->output.outputs != 1)) return false;
        outputs += tower->output.outputs;
        state_size += core_state_size(&tower->core);
    }
    return outputs == network->outputs && state_size == network->state_size;
}

static bool policy_fits(const Network *network, const Head *head, Size gradient_size) {
    return network_fits(network, gradient_size) && network->outputs == head_outputs(head) + 1;
}

// Writes a tower's part of the network's `outputs`. Where a pointer gives every logit, the actor's layer has none.
static void outputs_forward(
    const Network *network, Size t, const float *obs, const Line *features, Line *outputs, Scratch *scratch,
    const Rows *rows
) {
    const Layer *layer = &network->towers[t].output;
    if (layer->outputs) layer_forward(layer, features, outputs + first_output(network, t), rows);
    if (t) return;
    memset(outputs, 0, network->pointed * sizeof(Line));
    EACH_POINTER(pointer, network) pointer_forward(pointer, obs, features, outputs, scratch, rows);
}

static void outputs_backward(
    const Network *network, Size t, const float *obs, const Line *features, const Line *d_outputs, float *gradient,
    Line *dx, Scratch *scratch, const Rows *rows
) {
    const Layer *layer = &network->towers[t].output;
    if (layer->outputs) layer_backward(layer, features, d_outputs + first_output(network, t), gradient, dx, scratch, rows);
    else memset(dx, 0, network->features * sizeof(Line));
    if (t) return;
    EACH_POINTER(pointer, network) pointer_backward(pointer, obs, features, d_outputs, gradient, dx, scratch, rows);
}

// Takes one step on neighbouring rows: it writes `outputs`, and moves `state` [N, state_size] on.
static void network_step(
    const Network *network, int role, const float *obs, float *state, Line *tape, Line *outputs, Scratch *scratch,
    const Rows *rows
) {
    EACH_TOWER(t, network, role) {
        const Tower *tower = &network->towers[t];
        Needs encoder = encoder_needs(tower);
        Line *features = tape + encoder.tape - encoder.outputs;
        encoder_forward(tower, obs, tape, scratch, rows);
        if (is_recurrent(network)) {
            const Line *encoded = features;
            Matrix own = {state + first_state(network, t), network->state_size};
            features += encoder.outputs;
            core_step(&tower->core, encoded, features, from_row(own, rows->index[0]), scratch, rows);
        }
        outputs_forward(network, t, obs, features, outputs, scratch, rows);
    }
}

// Where the things lie that a forward pass on a group leaves, which together are called a pass. For each block it has
// the outputs and the towers' tapes, and after all blocks come the tapes of the cores. All sizes are in lines.
typedef struct {
    Size blocks, block_size;
    Size tapes[2];  // within a block's
    Size cores[2];
    Size size;
} PassLayout;

static PassLayout pass_layout(const Network *network, Size length, Size sequences) {
    PassLayout layout = {.blocks = divide_up(length * sequences, BLOCK), .block_size = network->outputs};
    EACH_TOWER(t, network, BOTH) {
        layout.tapes[t] = layout.block_size;
        layout.block_size += tower_needs(&network->towers[t]).tape;
    }
    layout.size = layout.blocks * layout.block_size;
    EACH_TOWER(t, network, BOTH) {
        layout.cores[t] = layout.size;
        layout.size += lines_for(core_tape_in(NULL, &network->towers[t].core, length, sequences).size);
    }
    return layout;
}

// What one thread needs to run the towers of its role on groups of up to a certain size.
typedef struct {
    const Network *network;
    int role;
    PassLayout layout;
    Scratch scratch;
    CoreRunner cores[2];
    Line *d_outputs;  // [blocks, outputs]
} Runner;

static void runner_allocate(
    Runner *runner, Arena *arena, const Network *network, int role, Size length, Size sequences, bool backward
) {
    runner->network = network;
    runner->role = role;
    runner->layout = pass_layout(network, length, sequences);
    runner->d_outputs = backward ? allocate_lines(arena, runner->layout.blocks * network->outputs) : NULL;
    scratch_allocate(&runner->scratch, arena, network_needs(network), backward);
    if (!is_recurrent(network)) return;
    EACH_TOWER(t, network, role) {
        core_allocate(&runner->cores[t], arena, &network->towers[t].core, length, sequences, backward);
        runner->cores[t].first_state = first_state(network, t);
    }
}

// Must be called before the first pass in either direction, and again whenever the weights have changed.
static void runner_pack(const Runner *runner, bool backward) {
    if (!is_recurrent(runner->network)) return;
    EACH_TOWER(t, runner->network, runner->role) core_pack(&runner->cores[t], backward);
}

static Line *outputs_of(const Runner *runner, const Line *pass, Size block) {
    return (Line *)pass + block * runner->layout.block_size;
}

static Line *d_outputs_of(const Runner *runner, Size block) {
    return runner->d_outputs + block * runner->network->outputs;
}

static Line *tape_of(const Runner *runner, const Line *pass, Size tower, Size block) {
    return outputs_of(runner, pass, block) + runner->layout.tapes[tower];
}

// Returns where on a tower's tape the features begin.
static Size features_start(const Tower *tower) { return tower_needs(tower).tape - tower->output.inputs; }

static CoreTape core_tape_of(const Runner *runner, const Line *pass, Size tower, const Group *group) {
    float *memory = (float *)(pass + runner->layout.cores[tower]);
    return core_tape_in(memory, &runner->network->towers[tower].core, group->batch->length, group->count);
}

// Runs a tower up to its features. It leaves them in the core's tape or, without a core, in the block's.
static void features_forward(Runner *runner, Size t, Line *pass, const Group *group) {
    const Tower *tower = &runner->network->towers[t];
    const CoreTape core_tape = core_tape_of(runner, pass, t, group);
    const Needs encoder = encoder_needs(tower);
    Rows rows;
    EACH_STEP_BLOCK(block, &rows, group) {
        Line *tape = tape_of(runner, pass, t, block), *encoded = tape + encoder.tape - encoder.outputs;
        encoder_forward(tower, group->batch->obs, tape, &runner->scratch, &rows);
        if (!tower->core.depth) return;
        lines_to_rows(from_row(core_tape.layers[0].inputs, block * BLOCK), encoded, encoder.outputs, &rows);
    }
    core_forward(&runner->cores[t], &core_tape, group);
}

// Goes back from the gradient of the features. That is in the core's `d_rows` or, without a core, in `d_tape`.
static void features_backward(Runner *runner, Size t, const Line *pass, float *gradient, const Group *group) {
    const Tower *tower = &runner->network->towers[t];
    const CoreRunner *core = tower->core.depth ? &runner->cores[t] : NULL;
    const Needs encoder = encoder_needs(tower);
    Line *d_encoded = runner->scratch.d_tape + encoder.tape - encoder.outputs;
    Rows rows;
    if (core) {
        const CoreTape core_tape = core_tape_of(runner, pass, t, group);
        core_backward(core, &core_tape, gradient, group);
    }
    EACH_STEP_BLOCK(block, &rows, group) {
        if (core) rows_to_lines(d_encoded, encoder.outputs, from_row(core->d_rows, block * BLOCK), &rows);
        encoder_backward(tower, group->batch->obs, tape_of(runner, pass, t, block), gradient, &runner->scratch, &rows);
    }
}

static Matrix core_outputs(const Runner *runner, const Line *pass, Size tower, const Group *group) {
    return core_tape_of(runner, pass, tower, group).layers[runner->network->towers[tower].core.depth - 1].outputs;
}

// Leaves the outputs of the towers that serve `role` in the pass.
static void network_forward(Runner *runner, int role, Line *pass, const Group *group) {
    const Network *network = runner->network;
    Rows rows;
    EACH_TOWER(t, network, role) {
        const Tower *tower = &network->towers[t];
        features_forward(runner, t, pass, group);
        EACH_STEP_BLOCK(block, &rows, group) {
            Line *x = tape_of(runner, pass, t, block) + features_start(tower);
            if (tower->core.depth) {
                Matrix features = from_row(core_outputs(runner, pass, t, group), block * BLOCK);
                rows_to_lines(x, network->features, features, &rows);
            }
            outputs_forward(network, t, group->batch->obs, x, outputs_of(runner, pass, block), &runner->scratch, &rows);
        }
    }
}

// Adds to `gradient`, given the runner's `d_outputs`, which must be zero in the blocks' padding.
static void network_backward(Runner *runner, const Line *pass, float *gradient, const Group *group) {
    const Network *network = runner->network;
    Rows rows;
    EACH_TOWER(t, network, runner->role) {
        const Tower *tower = &network->towers[t];
        Size features = features_start(tower);
        Line *dx = runner->scratch.d_tape + features;
        EACH_STEP_BLOCK(block, &rows, group) {
            const Line *x = tape_of(runner, pass, t, block) + features;
            const Line *dy = d_outputs_of(runner, block);
            outputs_backward(network, t, group->batch->obs, x, dy, gradient, dx, &runner->scratch, &rows);
            if (!tower->core.depth) break;
            lines_to_rows(from_row(runner->cores[t].d_rows, block * BLOCK), dx, network->features, &rows);
        }
        features_backward(runner, t, pass, gradient, group);
    }
}
