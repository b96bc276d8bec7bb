// A linear layer's forward and backward passes on one block.

#define SLICE 128  // the inputs or outputs of a layer that are rearranged at a time
#define STRIP 48   // whole tiles and whole cache lines, and no more than a BLOCK
#define WIDE 512

// The sizes, in lines, of what a part of a network needs for one block.
typedef struct {
    Size outputs;
    Size tape;   // what the forward pass leaves for the backward pass; it ends in the outputs
    Size spare;  // for use within one pass
    Size work;   // the multiply-adds of a forward pass on one row
} Needs;

// The memory that one thread uses within a pass.
typedef struct {
    Line *spare;
    Line *d_tape;  // the gradient of each line of a tape, at the same place
    float *slice;  // of a layer's inputs or weights
    Line ones;
} Scratch;

static void scratch_allocate(Scratch *scratch, Arena *arena, Needs needs, bool backward) {
    scratch->spare = needs.spare ? allocate_lines(arena, needs.spare) : NULL;
    if (!backward) return;
    scratch->d_tape = allocate_lines(arena, needs.tape);
    scratch->slice = allocate_floats(arena, BLOCK * stride_for(SLICE));
    for (Size r = 0; r < BLOCK; r++) scratch->ones[r] = 1;
}

// Returns what two parts need whose tapes follow each other.
static Needs followed_by(Needs a, Needs b) {
    return (Needs){b.outputs, a.tape + b.tape, most(a.spare, b.spare), a.work + b.work};
}

// Returns what two parts need that use the same memory in turn.
static Needs either(Needs a, Needs b) {
    Needs both = followed_by(a, b);
    both.tape = most(a.tape, b.tape);
    return both;
}

// Returns whether it takes so many inputs, and its gradients fit in `gradient_size` floats unless that is 0.
static bool layer_fits(const Layer *layer, Size inputs, Size gradient_size) {
    Size end = most(layer->weight_at + layer->inputs * layer->outputs, layer->bias_at + layer->outputs);
    if (layer->inputs != inputs || inputs < 1 || layer->outputs < 1) return false;
    return !gradient_size || (least(layer->weight_at, layer->bias_at) >= 0 && end <= gradient_size);
}

static void layer_forward(const Layer *layer, const Line *x, Line *y, const Rows *rows) {
    multiply(&(Matmul){
        .rows = layer->outputs, .inner = layer->inputs, .columns = rows->width,
        .left = layer->weight, .left_row = layer->inputs, .left_inner = 1, .bias = layer->bias,
        .right = *x, .right_stride = BLOCK, .out = *y, .out_stride = BLOCK,
    });
}

// Adds to the gradient of the weights of `count` of a layer's inputs, `x`, which begin at input `first`.
static void add_weight_gradient(
    const Layer *layer, Size first, Size count, const Line *x, const Line *dy, float *gradient, Scratch *scratch,
    const Rows *rows
) {
    float *weight = gradient + layer->weight_at + first;
    if (layer->outputs < 4) {
        for (Size o = 0; o < layer->outputs; o++) add_dots(weight + o * layer->inputs, 1, dy[o], x, count, rows->width);
        return;
    }
    Size whole = count / LANES * LANES;
    for (Size start = 0; start < whole; start += SLICE) {
        Size columns = least(SLICE, whole - start), stride = stride_for(columns);
        transpose(scratch->slice, stride, x[start], BLOCK, columns, rows->width);
        multiply(&(Matmul){
            .rows = layer->outputs, .inner = rows->count, .columns = columns,
            .left = *dy, .left_row = BLOCK, .left_inner = 1, .right = scratch->slice, .right_stride = stride,
            .out = weight + start, .out_stride = layer->inputs, .accumulate = true,
        });
    }
    for (Size i = whole; i < count; i++) add_dots(weight + i, layer->inputs, x[i], dy, layer->outputs, rows->width);
}

static void add_bias_gradient(const Layer *layer, const Line *dy, float *gradient, Scratch *scratch, const Rows *rows) {
    add_dots(gradient + layer->bias_at, 1, scratch->ones, dy, layer->outputs, rows->width);
}

// A column of a wide layer's weights falls into a few of the cache's sets, so strips of them are copied out first.
static void wide_input_gradient(const Layer *layer, const Line *dy, Line *dx, Scratch *scratch, const Rows *rows) {
    for (Size input = 0; input < layer->inputs; input += STRIP)
        for (Size output = 0; output < layer->outputs; output += SLICE) {
            Size inputs = least(STRIP, layer->inputs - input), outputs = least(SLICE, layer->outputs - output);
            const float *weight = layer->weight + output * layer->inputs + input;
            for (Size o = 0; o < outputs; o++)
                SIMD for (Size i = 0; i < inputs; i++) scratch->slice[o * STRIP + i] = weight[o * layer->inputs + i];
            multiply(&(Matmul){
                .rows = inputs, .inner = outputs, .columns = rows->width,
                .left = scratch->slice, .left_row = 1, .left_inner = STRIP,
                .right = dy[output], .right_stride = BLOCK, .out = dx[input], .out_stride = BLOCK,
                .accumulate = output > 0,
            });
        }
}

// Goes back from `dy`, the gradient of the outputs, which must be zero in the padding. It adds the parameters'
// gradients to `gradient` and writes that of the inputs `x` to `dx`; either may be NULL, which saves its work.
static void layer_backward(
    const Layer *layer, const Line *x, const Line *dy, float *gradient, Line *dx, Scratch *scratch, const Rows *rows
) {
    if (gradient) {
        add_bias_gradient(layer, dy, gradient, scratch, rows);
        add_weight_gradient(layer, 0, layer->inputs, x, dy, gradient, scratch, rows);
    }
    if (dx && layer->inputs >= WIDE) {
        wide_input_gradient(layer, dy, dx, scratch, rows);
    } else if (dx) {
        multiply(&(Matmul){
            .rows = layer->inputs, .inner = layer->outputs, .columns = rows->width,
            .left = layer->weight, .left_row = 1, .left_inner = layer->inputs,
            .right = *dy, .right_stride = BLOCK, .out = *dx, .out_stride = BLOCK,
        });
    }
}
