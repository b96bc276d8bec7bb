// The first convolution of a grid that is mostly zeros, at a stride of 1.
//
// Each entry that is set stamps its channel's filter, turned by half a circle, onto a canvas. The canvas has a margin,
// so no stamp needs clipping, and the outputs are cut out of it. Going back, each such entry adds the same piece of
// the gradient's canvas to the gradient of its stamp.

// The built-in layer's sizes. As constants they unroll a stamp into whole vectors.
#define STAMP_SIDE 3
#define STAMP_DEPTH 16
#define STAMP_PITCH (STAMP_SIDE * STAMP_DEPTH)
// A stamp loads and stores each sum, so it takes as long as three times its multiply-adds do in a dense product.
#define STAMP_WORK (3 * STAMP_SIDE * STAMP_PITCH)
#define CANVASES 16  // rows that are done together, so that their part of a line fills a cache line

static Size out_side(const GridLayer *conv, Size side) {
    return (side + 2 * conv->padding - conv->kernel) / conv->stride + 1;
}

static Size out_height(const GridLayer *conv) { return out_side(conv, conv->height); }
static Size out_width(const GridLayer *conv) { return out_side(conv, conv->width); }
static Size conv_inputs(const GridLayer *conv) { return conv->height * conv->width * conv->channels; }
static Size conv_outputs(const GridLayer *conv) { return out_height(conv) * out_width(conv) * conv->layer.outputs; }

static bool can_be_stamped(const GridLayer *conv) {
    return conv->stride == 1 && conv->kernel == STAMP_SIDE && conv->layer.outputs == STAMP_DEPTH;
}

// Returns whether so few entries of the rows are set that stamping is faster than a dense convolution.
// `entries` is the grid's first column in the first row of the observations, which have so many `columns`.
static bool is_sparse(const GridLayer *conv, const float *entries, Size columns, const Rows *rows) {
    Size set = 0, end = conv_inputs(conv);
    for (Size r = 0; r < rows->count; r++) {
        const float *row = entries + rows->index[r] * columns;
        int32_t count = 0;
        SIMD_SUM(count) for (Size entry = 0; entry < end; entry++) count += row[entry] != 0;
        set += count;
    }
    return set * STAMP_WORK < rows->width * conv_outputs(conv) * conv->layer.inputs;
}

typedef struct {
    const GridLayer *conv;
    Size pitch;         // the floats in one row of a canvas
    Matrix canvases;    // [CANVASES, height + kernel - 1, pitch]
    float *stamps;      // [channels, kernel, kernel, outputs]
    int32_t *corners;   // [entries] where on a canvas each entry's stamp begins
    int32_t *stamp_of;  // [entries] where in `stamps` it begins
    int32_t *found;     // [entries] those that are set in one row
} Stamping;

static Size canvas_pitch(const GridLayer *conv) { return (conv->width + conv->kernel - 1) * conv->layer.outputs; }
static Size canvas_stride(const GridLayer *conv) {
    return stride_for((conv->height + conv->kernel - 1) * canvas_pitch(conv));
}

static Size stamping_lines(const GridLayer *conv) {
    return lines_for(CANVASES * canvas_stride(conv) + conv->layer.inputs * conv->layer.outputs + 3 * conv_inputs(conv));
}

static Stamping stamping_in(Line *spare, const GridLayer *conv) {
    Size entries = conv_inputs(conv), outputs = conv->layer.outputs;
    Stamping s = {conv, canvas_pitch(conv), {(float *)spare, canvas_stride(conv)}, NULL, NULL, NULL, NULL};
    s.stamps = row_of(s.canvases, CANVASES);
    s.corners = (int32_t *)(s.stamps + conv->layer.inputs * outputs);
    s.stamp_of = s.corners + entries;
    s.found = s.stamp_of + entries;
    for (Size y = 0, entry = 0; y < conv->height; y++)
        for (Size x = 0; x < conv->width; x++)
            for (Size c = 0; c < conv->channels; c++, entry++) {
                s.corners[entry] = (int32_t)(y * s.pitch + x * outputs);
                s.stamp_of[entry] = (int32_t)(c * conv->kernel * conv->kernel * outputs);
            }
    return s;
}

// Returns the first of the stamps' weights, one for each output, of the layer's input `tap * channels + channel`.
static float *stamp_weights(const Stamping *s, Size tap, Size channel) {
    Size taps = s->conv->kernel * s->conv->kernel;
    return s->stamps + (channel * taps + taps - 1 - tap) * s->conv->layer.outputs;
}

// Returns where row `y` of the outputs begins on the first canvas.
static float *outputs_on_canvas(const Stamping *s, Size y) {
    Size margin = s->conv->kernel - 1 - s->conv->padding;
    return s->canvases.first + (y + margin) * s->pitch + margin * s->conv->layer.outputs;
}

INLINE void add_stamp(float *to, Size to_pitch, float factor, const float *from, Size from_pitch) {
    UNROLL for (Size y = 0; y < STAMP_SIDE; y++, to += to_pitch, from += from_pitch)
        UNROLL for (Size x = 0; x < STAMP_PITCH; x += LANES)
            *(Vector *)(to + x) += factor * *(const Vector *)(from + x);
}

// Adds the stamps of one row's `entries` to its canvas or, going `back`, their pieces of the canvas to the stamps.
INLINE void stamp(const Stamping *s, const float *entries, float *canvas, bool back) {
    Size count = 0, end = conv_inputs(s->conv);
    UNROLL for (Size entry = 0; entry < end; entry++) {
        s->found[count] = (int32_t)entry;
        count += to_bits(entries[entry]) != 0;
    }
    for (Size n = 0; n < count; n++) {
        Size entry = s->found[n];
        float *piece = canvas + s->corners[entry], *filter = s->stamps + s->stamp_of[entry];
        if (back) add_stamp(filter, STAMP_PITCH, entries[entry], piece, s->pitch);
        else add_stamp(piece, s->pitch, entries[entry], filter, STAMP_PITCH);
    }
}

static void sparse_convolve(
    const GridLayer *conv, const float *entries, Size columns, Line *sums, Scratch *scratch, const Rows *rows
) {
    const Layer *layer = &conv->layer;
    const Stamping s = stamping_in(scratch->spare, conv);
    Size across = out_width(conv) * layer->outputs;
    for (Size tap = 0, input = 0; input < layer->inputs; tap++)
        for (Size c = 0; c < conv->channels; c++, input++)
            for (Size o = 0; o < layer->outputs; o++)
                stamp_weights(&s, tap, c)[o] = layer->weight[o * layer->inputs + input];
    for (Size first = 0; first < rows->width; first += CANVASES) {
        Size count = least(CANVASES, rows->width - first);
        for (Size r = 0; r < count; r++) {
            float *canvas = memset(row_of(s.canvases, r), 0, s.canvases.stride * sizeof(float));
            if (first + r < rows->count) stamp(&s, entries + rows->index[first + r] * columns, canvas, false);
        }
        for (Size y = 0; y < out_height(conv); y++)
            transpose(sums[y * across] + first, BLOCK, outputs_on_canvas(&s, y), s.canvases.stride, count, across);
    }
    for (Size n = 0, end = conv_outputs(conv); n < end; n += layer->outputs)
        for (Size o = 0; o < layer->outputs; o++) EACH_ROW(r, rows) sums[n + o][r] += layer->bias[o];
}

static void sparse_convolve_backward(
    const GridLayer *conv, const float *entries, Size columns, const Line *d_sums, float *gradient, Scratch *scratch,
    const Rows *rows
) {
    const Layer *layer = &conv->layer;
    const Stamping s = stamping_in(scratch->spare, conv);
    Size across = out_width(conv) * layer->outputs;
    memset(s.canvases.first, 0, (CANVASES * s.canvases.stride + layer->inputs * layer->outputs) * sizeof(float));
    for (Size first = 0; first < rows->count; first += CANVASES) {
        Size count = least(CANVASES, rows->count - first);
        for (Size y = 0; y < out_height(conv); y++)
            transpose(outputs_on_canvas(&s, y), s.canvases.stride, d_sums[y * across] + first, BLOCK, across, count);
        for (Size r = 0; r < count; r++)
            stamp(&s, entries + rows->index[first + r] * columns, row_of(s.canvases, r), true);
    }
    for (Size tap = 0, input = 0; input < layer->inputs; tap++)
        for (Size c = 0; c < conv->channels; c++, input++)
            for (Size o = 0; o < layer->outputs; o++)
                gradient[layer->weight_at + o * layer->inputs + input] += stamp_weights(&s, tap, c)[o];
    for (Size n = 0, end = conv_outputs(conv); n < end; n += layer->outputs)
        add_bias_gradient(layer, d_sums + n, gradient, scratch, rows);
}
