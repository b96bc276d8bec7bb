// A first layer with wide one-hot inputs, each of which adds one column of the weights.
//
// Its tape holds the features, and then the activations.

#define LOOKUP_WORK 16  // the inputs of a dense layer that take as long as one lookup

#define EACH_SPAN(span, embedding) \
    for (const Span *span = (embedding)->spans; span < (embedding)->spans + (embedding)->span_count; span++)

static Size span_features(const Span *span) { return span->one_hot ? 1 : span->size; }

static bool embedding_fits(const Branch *branch, Size gradient_size) {
    if (!branch->embedding) return false;
    Size inputs = 0, features = 0;
    EACH_SPAN(span, branch->embedding) {
        if (span->size < 1) return false;
        inputs += span->size;
        features += span_features(span);
    }
    return features == branch->inputs.features && layer_fits(&branch->embedding->layer, inputs, gradient_size);
}

static Needs embedding_needs(const Branch *branch) {
    Size features = branch->inputs.features, outputs = branch->embedding->layer.outputs, work = 0;
    EACH_SPAN(span, branch->embedding) work += outputs * (span->one_hot ? LOOKUP_WORK : span->size);
    return (Needs){outputs, features + activation_lines(branch->mlp.activation, outputs), 0, work};
}

// Lists the rows whose `feature` names one of `size` inputs, and those inputs. Any other value sets no input.
static Size find_hot(const Line feature, Size size, Size *hot_rows, Size *hot_inputs, const Rows *rows) {
    Size count = 0;
    for (Size r = 0; r < rows->count; r++) {
        if (!(feature[r] >= 0 && feature[r] < (float)size)) continue;
        hot_rows[count] = r;
        hot_inputs[count++] = (Size)feature[r];
    }
    return count;
}

static void embedding_forward(const Branch *branch, const float *obs, Line *tape, Scratch *scratch, const Rows *rows) {
    (void)scratch;
    const Layer *layer = &branch->embedding->layer;
    const Line *x = tape;
    const float *weight = layer->weight;
    Line *sums = tape + branch->inputs.features;
    normalise(&branch->inputs, obs, tape, rows);
    for (Size o = 0; o < layer->outputs; o++) EACH_ROW(r, rows) sums[o][r] = layer->bias[o];
    EACH_SPAN(span, branch->embedding) {
        if (span->one_hot) {
            Size hot_rows[BLOCK], hot_inputs[BLOCK], count = find_hot(*x, span->size, hot_rows, hot_inputs, rows);
            for (Size o = 0; o < layer->outputs; o++)
                for (Size n = 0; n < count; n++) sums[o][hot_rows[n]] += weight[o * layer->inputs + hot_inputs[n]];
        } else {
            multiply(&(Matmul){
                .rows = layer->outputs, .inner = span->size, .columns = rows->width,
                .left = weight, .left_row = layer->inputs, .left_inner = 1,
                .right = *x, .right_stride = BLOCK, .out = *sums, .out_stride = BLOCK, .accumulate = true,
            });
        }
        x += span_features(span);
        weight += span->size;
    }
    int activation = branch->mlp.activation;
    activate(activation, sums, sums + layer->outputs * keeps_input(activation), layer->outputs, rows);
}

static void embedding_backward(
    const Branch *branch, const float *obs, const Line *tape, Line *d_tape, float *gradient, Scratch *scratch,
    const Rows *rows
) {
    (void)obs;
    const Layer *layer = &branch->embedding->layer;
    const Line *x = tape;
    Size features = branch->inputs.features, first = 0;
    Line *dy = d_tape + features + layer->outputs * keeps_input(branch->mlp.activation);
    activate_backward(branch->mlp.activation, tape + features, dy, layer->outputs, rows);
    add_bias_gradient(layer, dy, gradient, scratch, rows);
    EACH_SPAN(span, branch->embedding) {
        if (span->one_hot) {
            float *d_weight = gradient + layer->weight_at + first;
            Size hot_rows[BLOCK], hot_inputs[BLOCK], count = find_hot(*x, span->size, hot_rows, hot_inputs, rows);
            for (Size n = 0; n < count; n++)
                for (Size o = 0; o < layer->outputs; o++)
                    d_weight[o * layer->inputs + hot_inputs[n]] += dy[o][hot_rows[n]];
        } else {
            add_weight_gradient(layer, first, span->size, x, dy, gradient, scratch, rows);
        }
        x += span_features(span);
        first += span->size;
    }
}
