// An MLP's forward and backward passes on one block.
//
// The forward pass leaves a tape for the backward pass: the MLP's inputs, and then for each hidden layer its
// activation's inputs, if those are kept, and its outputs. The `hidden_` functions are for an MLP all of whose layers
// are hidden ones, and the `mlp_` functions for one that ends in an output layer.

// Returns how many lines of a tape `units` activations take.
static Size activation_lines(int activation, Size units) { return units * (1 + keeps_input(activation)); }

// The tape that it counts begins after the `inputs`.
static Needs hidden_needs(const Mlp *mlp, Size inputs) {
    Needs needs = {.outputs = inputs};
    for (const Layer *layer = mlp->layers; layer < mlp->layers + mlp->depth; layer++) {
        Size tape = activation_lines(mlp->activation, layer->outputs);
        needs = followed_by(needs, (Needs){layer->outputs, tape, 0, layer->inputs * layer->outputs});
    }
    return needs;
}

static bool hidden_fits(const Mlp *mlp, Size inputs, Size gradient_size) {
    for (Size n = 0; n < mlp->depth; inputs = mlp->layers[n++].outputs)
        if (!layer_fits(&mlp->layers[n], inputs, gradient_size)) return false;
    return inputs > 0;
}

// The caller has written the inputs at the start of `tape`. Returns the outputs, or the inputs if it has no layers.
static Line *hidden_forward(const Mlp *mlp, Line *tape, const Rows *rows) {
    for (const Layer *layer = mlp->layers; layer < mlp->layers + mlp->depth; layer++) {
        Line *sums = tape + layer->inputs;
        layer_forward(layer, tape, sums, rows);
        tape = sums + layer->outputs * keeps_input(mlp->activation);
        activate(mlp->activation, sums, tape, layer->outputs, rows);
    }
    return tape;
}

// Goes back from the gradient of the outputs, which the caller has written at their place in `d_tape`, and adds to
// `gradient` unless that is NULL. With `to_inputs`, it leaves the gradient of the inputs at the start of `d_tape`.
static void hidden_backward(
    const Mlp *mlp, const Line *tape, Line *d_tape, bool to_inputs, float *gradient, Scratch *scratch, const Rows *rows
) {
    Size end = mlp->depth ? mlp->layers[0].inputs + hidden_needs(mlp, 0).tape : 0;
    for (Size n = mlp->depth - 1; n >= 0; n--) {
        const Layer *layer = &mlp->layers[n];
        Line *dy = d_tape + end - layer->outputs;
        end -= activation_lines(mlp->activation, layer->outputs);
        activate_backward(mlp->activation, tape + end, dy, layer->outputs, rows);
        Size x = end - layer->inputs;
        layer_backward(layer, tape + x, dy, gradient, n || to_inputs ? d_tape + x : NULL, scratch, rows);
    }
}

static const Layer *last_layer(const Mlp *mlp) { return &mlp->layers[mlp->depth - 1]; }
static Size mlp_outputs(const Mlp *mlp) { return last_layer(mlp)->outputs; }
static Mlp hidden_layers(const Mlp *mlp) { return (Mlp){mlp->depth - 1, mlp->layers, mlp->activation}; }

// The tape that it counts has the inputs, and not the outputs.
static Needs mlp_needs(const Mlp *mlp) {
    Needs needs = hidden_needs(mlp, 0);
    needs.tape += mlp->layers[0].inputs - activation_lines(mlp->activation, needs.outputs);
    return needs;
}

static bool mlp_fits(const Mlp *mlp, Size inputs, Size gradient_size) {
    return mlp->depth > 0 && hidden_fits(mlp, inputs, gradient_size);
}

static bool same_layers(const Mlp *a, const Mlp *b) {
    if (a->depth != b->depth || a->activation != b->activation) return false;
    for (Size n = 0; n < a->depth; n++)
        if (a->layers[n].inputs != b->layers[n].inputs || a->layers[n].outputs != b->layers[n].outputs) return false;
    return true;
}

// The caller has written the inputs at the start of `tape`.
static void mlp_forward(const Mlp *mlp, Line *tape, Line *outputs, const Rows *rows) {
    Mlp hidden = hidden_layers(mlp);
    layer_forward(last_layer(mlp), hidden_forward(&hidden, tape, rows), outputs, rows);
}

// Does for the whole MLP what `layer_backward` does for a layer.
static void mlp_backward(
    const Mlp *mlp, const Line *tape, const Line *dy, float *gradient, Line *dx, Scratch *scratch, const Rows *rows
) {
    Mlp hidden = hidden_layers(mlp);
    Size x = mlp_needs(mlp).tape - last_layer(mlp)->inputs;
    layer_backward(last_layer(mlp), tape + x, dy, gradient, scratch->d_tape + x, scratch, rows);
    hidden_backward(&hidden, tape, scratch->d_tape, dx != NULL, gradient, scratch, rows);
    if (dx) copy_lines(dx, scratch->d_tape, mlp->layers[0].inputs, rows);
}
