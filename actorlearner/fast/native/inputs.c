// Normalises observations. That is all that a VECTOR branch does before its MLP.

static bool inputs_fit(const Inputs *inputs) {
    return inputs->features > 0 && all_below(inputs->source, inputs->features, 1, inputs->columns);
}

// Writes the features of some rows of `obs` [N, columns] to `out` [features].
static void normalise(const Inputs *inputs, const float *obs, Line *out, const Rows *rows) {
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

static bool vector_fits(const Branch *branch, Size gradient_size) {
    (void)branch, (void)gradient_size;
    return true;
}

static Needs vector_needs(const Branch *branch) {
    return (Needs){.outputs = branch->inputs.features, .tape = branch->inputs.features};
}

static void vector_forward(const Branch *branch, const float *obs, Line *tape, Scratch *scratch, const Rows *rows) {
    (void)scratch;
    normalise(&branch->inputs, obs, tape, rows);
}
