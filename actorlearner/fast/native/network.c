// A policy's network on one block: the inputs, and one or two towers.

// Which outputs a pass is for. A shared tower always gives both.
enum Role { POLICY = 1, VALUE = 2, BOTH = 3 };

// What a forward pass leaves.
typedef struct {
    Line *tapes[2];
    Line *outputs;  // [logits + means + 1]
} Pass;

static Size head_outputs(const Head *head) { return head->logits + head->means; }

static bool serves(const Network *network, Size tower, int role) {
    return network->tower_count == 1 || role & (tower ? VALUE : POLICY);
}

static Size first_output(const Network *network, Size tower) { return tower ? mlp_outputs(&network->towers[0]) : 0; }

static Size network_weights(const Network *network) {
    Size weights = 0;
    for (Size t = 0; t < network->tower_count; t++) weights += mlp_weights(&network->towers[t]);
    return weights;
}

static Size network_widest(const Network *network) {
    return most(mlp_widest(&network->towers[0]), mlp_widest(&network->towers[network->tower_count - 1]));
}

static bool network_fits(const Network *network, const Head *head, Size gradient_size) {
    const Inputs *inputs = &network->inputs;
    Size last = network->tower_count - 1;
    if (last < 0 || last > 1 || !all_below(inputs->source, inputs->features, 1, inputs->columns)) return false;
    for (Size t = 0; t <= last; t++) {
        const Mlp *tower = &network->towers[t];
        Size width = t < last && tower->depth > 0 ? least(tower->layers[0].inputs, inputs->features) : inputs->features;
        if (!mlp_fits(tower, width, gradient_size)) return false;
    }
    if (last && mlp_outputs(&network->towers[1]) != 1) return false;
    return first_output(network, last) + mlp_outputs(&network->towers[last]) == head_outputs(head) + 1;
}

static void pass_allocate(Pass *pass, Arena *arena, const Network *network, const Head *head) {
    for (Size t = 0; t < network->tower_count; t++)
        pass->tapes[t] = allocate_lines(arena, tape_lines(&network->towers[t]));
    pass->outputs = allocate_lines(arena, head_outputs(head) + 1);
}

// Writes the features of some rows of `obs` [N, columns] to `out` [features].
static void encode(const Inputs *inputs, const float *obs, Line *out, const Rows *rows) {
    for (Size f = 0; f < inputs->features; f++) {
        float offset = inputs->offset[f], scale = inputs->scale[f], limit = inputs->limit[f];
        float *x = out[f];
        gather(x, obs + inputs->source[f], inputs->columns, rows);
        if (inputs->encoding[f] == ONE_HOT) {
            EACH_ROW(r, rows) x[r] = x[r] == offset ? 1.0f : 0.0f;
        } else {
            EACH_ROW(r, rows) x[r] = clamp((x[r] - offset) * scale, -limit, limit);
        }
    }
}

static void network_forward(const Network *network, int role, const float *obs, const Pass *pass, const Rows *rows) {
    for (Size t = 0; t < network->tower_count; t++) {
        if (!serves(network, t, role)) continue;
        Inputs seen = network->inputs;
        seen.features = network->towers[t].layers[0].inputs;
        encode(&seen, obs, pass->tapes[t], rows);
        mlp_forward(&network->towers[t], pass->tapes[t], pass->outputs + first_output(network, t), rows);
    }
}

// Adds to the optimiser's `gradient`, given the gradient `dy` of the pass's outputs.
static void network_backward(
    const Network *network, int role, const Pass *pass, const Line *dy, float *gradient, Backward *scratch,
    const Rows *rows
) {
    for (Size t = 0; t < network->tower_count; t++) {
        if (!serves(network, t, role)) continue;
        const Line *own = dy + first_output(network, t);
        mlp_backward(&network->towers[t], pass->tapes[t], own, gradient, NULL, scratch, rows);
    }
}

// Copies the weights of a network of the same shape.
static void network_copy(const Network *to, const Network *from) {
    for (Size t = 0; t < from->tower_count; t++)
        for (Size n = 0; n < from->towers[t].depth; n++) {
            const Layer *source = &from->towers[t].layers[n], *copy = &to->towers[t].layers[n];
            memcpy(copy->weight, source->weight, source->inputs * source->outputs * sizeof(float));
            memcpy(copy->bias, source->bias, source->outputs * sizeof(float));
        }
}

static bool same_shape(const Network *a, const Network *b) {
    if (a->tower_count != b->tower_count || a->inputs.columns != b->inputs.columns) return false;
    for (Size t = 0; t < a->tower_count; t++)
        if (!same_layers(&a->towers[t], &b->towers[t])) return false;
    return true;
}
