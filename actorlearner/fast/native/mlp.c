// An MLP's forward and backward passes on one block.
//
// The forward pass leaves a tape for the backward pass: the MLP's inputs, and then for each hidden layer its
// activation's inputs, if those are kept, and its outputs.

// The backward pass's scratch memory.
typedef struct {
    Line *gradients[2];  // [widest] each, of a layer's outputs and of its inputs in turn
    float *transposed;   // [BLOCK, widest + LANES], a layer's inputs
    Line ones;
} Backward;

static Size mlp_outputs(const Mlp *mlp) { return mlp->layers[mlp->depth - 1].outputs; }

static Size mlp_widest(const Mlp *mlp) {
    Size widest = 0;
    for (Size n = 0; n < mlp->depth; n++) widest = most(widest, mlp->layers[n].inputs);
    return widest;
}

static Size mlp_weights(const Mlp *mlp) {
    Size weights = 0;
    for (Size n = 0; n < mlp->depth; n++) weights += mlp->layers[n].inputs * mlp->layers[n].outputs;
    return weights;
}

static Size tape_lines(const Mlp *mlp) {
    Size lines = mlp->layers[0].inputs;
    for (Size n = 1; n < mlp->depth; n++) lines += mlp->layers[n].inputs * (1 + keeps_input(mlp->activation));
    return lines;
}

// Returns whether the layers fit each other, and their gradients fit in `gradient_size` floats unless that is 0.
static bool mlp_fits(const Mlp *mlp, Size inputs, Size gradient_size) {
    for (Size n = 0; n < mlp->depth; n++) {
        const Layer *layer = &mlp->layers[n];
        Size end = most(layer->weight_at + layer->inputs * layer->outputs, layer->bias_at + layer->outputs);
        if (layer->inputs != inputs || inputs < 1) return false;
        if (gradient_size && (least(layer->weight_at, layer->bias_at) < 0 || end > gradient_size)) return false;
        inputs = layer->outputs;
    }
    return mlp->depth > 0 && inputs > 0;
}

static bool same_layers(const Mlp *a, const Mlp *b) {
    if (a->depth != b->depth || a->activation != b->activation) return false;
    for (Size n = 0; n < a->depth; n++)
        if (a->layers[n].inputs != b->layers[n].inputs || a->layers[n].outputs != b->layers[n].outputs) return false;
    return true;
}

static void backward_allocate(Backward *scratch, Arena *arena, Size widest) {
    scratch->gradients[0] = allocate_lines(arena, widest);
    scratch->gradients[1] = allocate_lines(arena, widest);
    scratch->transposed = allocate_floats(arena, BLOCK * (widest + LANES));
    for (Size r = 0; r < BLOCK; r++) scratch->ones[r] = 1;
}

// The caller has written the inputs at the start of `tape`.
static void mlp_forward(const Mlp *mlp, Line *tape, Line *outputs, const Rows *rows) {
    for (Size n = 0; n < mlp->depth; n++) {
        const Layer *layer = &mlp->layers[n];
        bool last = n == mlp->depth - 1;
        Line *sums = last ? outputs : tape + layer->inputs;
        multiply(&(Matmul){
            .rows = layer->outputs, .inner = layer->inputs, .columns = rows->width,
            .left = layer->weight, .left_row = layer->inputs, .left_inner = 1, .bias = layer->bias,
            .right = *tape, .right_stride = BLOCK, .out = *sums, .out_stride = BLOCK,
        });
        if (last) break;
        tape = sums + layer->outputs * keeps_input(mlp->activation);
        activate(mlp->activation, sums, tape, layer->outputs, rows);
    }
}

// Adds a layer's share to the optimiser's `gradient`, given its inputs `x` and the gradient `dy` of its outputs.
static void add_layer_gradient(
    const Layer *layer, const Line *x, const Line *dy, float *gradient, Backward *scratch, const Rows *rows
) {
    float *weight = gradient + layer->weight_at;
    add_dots(gradient + layer->bias_at, 1, scratch->ones, dy, layer->outputs, rows->width);
    if (layer->outputs < 4) {
        for (Size o = 0; o < layer->outputs; o++)
            add_dots(weight + o * layer->inputs, 1, dy[o], x, layer->inputs, rows->width);
        return;
    }
    Size whole = layer->inputs / LANES * LANES;
    Size stride = whole + LANES;  // a power of two would put a whole column in a few of the cache's sets
    transpose(scratch->transposed, stride, *x, BLOCK, whole, rows->width);
    multiply(&(Matmul){
        .rows = layer->outputs, .inner = rows->count, .columns = whole,
        .left = *dy, .left_row = BLOCK, .left_inner = 1, .right = scratch->transposed, .right_stride = stride,
        .out = weight, .out_stride = layer->inputs, .accumulate = true,
    });
    for (Size i = whole; i < layer->inputs; i++)
        add_dots(weight + i, layer->inputs, x[i], dy, layer->outputs, rows->width);
}

// Goes back from `dy`, the gradient of the outputs, which must be zero in the padding. It adds the parameters'
// gradients to `gradient` and writes that of the MLP's inputs to `dx`; either may be NULL, which saves its work.
static void mlp_backward(
    const Mlp *mlp, const Line *tape, const Line *dy, float *gradient, Line *dx, Backward *scratch, const Rows *rows
) {
    const Line *end = tape + tape_lines(mlp);
    for (Size n = mlp->depth - 1; n >= 0; n--) {
        const Layer *layer = &mlp->layers[n];
        const Line *x = end - layer->inputs;
        Line *below = n ? scratch->gradients[n % 2] : dx;
        if (gradient) add_layer_gradient(layer, x, dy, gradient, scratch, rows);
        if (below)
            multiply(&(Matmul){
                .rows = layer->inputs, .inner = layer->outputs, .columns = rows->width,
                .left = layer->weight, .left_row = 1, .left_inner = layer->inputs,
                .right = *dy, .right_stride = BLOCK, .out = *below, .out_stride = BLOCK,
            });
        if (n == 0) break;
        end = x - layer->inputs * keeps_input(mlp->activation);
        activate_backward(mlp->activation, end, below, layer->inputs, rows);
        dy = below;
    }
}
