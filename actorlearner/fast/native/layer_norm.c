// An MLP with layer norm, which has no parameters, before each activation.
//
// Its tape holds the inputs, and then for each hidden layer the normalised sums, one line of their inverse
// deviations, and the activation's outputs.

#define LAYER_NORM_EPS 1e-5f

static Size normed_tape_lines(const Mlp *mlp) {
    Size lines = mlp->layers[0].inputs;
    for (Size n = 1; n < mlp->depth; n++) lines += 2 * mlp->layers[n].inputs + 1;
    return lines;
}

// Normalises `count` lines in place. The loops keep one vector of rows' sums in registers.
static void layer_norm(Line *x, Line inverse, Size count, const Rows *rows) {
    for (Size r = 0; r < rows->width; r += LANES) {
        Vector mean = {0}, variance = {0};
        for (Size n = 0; n < count; n++) mean += *(Vector *)(x[n] + r);
        mean /= (float)count;
        for (Size n = 0; n < count; n++) {
            Vector centred = *(Vector *)(x[n] + r) - mean;
            variance += centred * centred;
        }
        for (Size lane = 0; lane < LANES; lane++) inverse[r + lane] = 1 / sqrtf(variance[lane] / count + LAYER_NORM_EPS);
        Vector scale = *(Vector *)(inverse + r);
        for (Size n = 0; n < count; n++) *(Vector *)(x[n] + r) = (*(Vector *)(x[n] + r) - mean) * scale;
    }
}

// Turns the gradient of the normalised lines `y` into that of the sums.
static void layer_norm_backward(const Line *y, const Line inverse, Line *gradient, Size count, const Rows *rows) {
    for (Size r = 0; r < rows->width; r += LANES) {
        Vector mean = {0}, along = {0}, scale = *(const Vector *)(inverse + r);
        for (Size n = 0; n < count; n++) {
            Vector each = *(Vector *)(gradient[n] + r);
            mean += each;
            along += each * *(const Vector *)(y[n] + r);
        }
        mean /= (float)count;
        along /= (float)count;
        for (Size n = 0; n < count; n++) {
            Vector *each = (Vector *)(gradient[n] + r);
            *each = (*each - mean - along * *(const Vector *)(y[n] + r)) * scale;
        }
    }
}

// Does what `mlp_forward` does.
static void normed_forward(const Mlp *mlp, Line *tape, Line *outputs, const Rows *rows) {
    for (Size n = 0; n < mlp->depth; n++) {
        const Layer *layer = &mlp->layers[n];
        bool last = n == mlp->depth - 1;
        Line *sums = last ? outputs : tape + layer->inputs;
        layer_forward(layer, tape, sums, rows);
        if (last) break;
        layer_norm(sums, sums[layer->outputs], layer->outputs, rows);
        tape = sums + layer->outputs + 1;
        activate(mlp->activation, sums, tape, layer->outputs, rows);
    }
}

// Does what `mlp_backward` does.
static void normed_backward(
    const Mlp *mlp, const Line *tape, const Line *dy, float *gradient, Line *dx, Scratch *scratch, const Rows *rows
) {
    const Line *end = tape + normed_tape_lines(mlp);
    for (Size n = mlp->depth - 1; n >= 0; n--) {
        const Layer *layer = &mlp->layers[n];
        const Line *x = end - layer->inputs;
        Line *below = n ? scratch->d_tape + (x - tape) : dx;
        layer_backward(layer, x, dy, gradient, below, scratch, rows);
        if (n == 0) break;
        end = x - 1 - layer->inputs;
        activate_backward(mlp->activation, keeps_input(mlp->activation) ? end : x, below, layer->inputs, rows);
        layer_norm_backward(end, x[-1], below, layer->inputs, rows);
        dy = below;
    }
}
