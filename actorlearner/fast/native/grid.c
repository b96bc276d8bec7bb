// The convolutions of a small grid. At each place, the patch is copied out and given to a linear layer.
//
// The tape holds the features, which stamping does without, and then each convolution's activations, channels last.

static bool conv_fits(const GridLayer *conv, Size inputs, Size gradient_size) {
    if (least(least(conv->height, conv->width), least(conv->channels, conv->stride)) < 1) return false;
    if (conv->padding < 0 || conv->padding >= conv->kernel) return false;
    if (least(conv->height, conv->width) + 2 * conv->padding < conv->kernel) return false;
    Size patch = conv->kernel * conv->kernel * conv->channels;
    return conv_inputs(conv) == inputs && layer_fits(&conv->layer, patch, gradient_size);
}

static bool grid_fits(const Branch *branch, Size gradient_size) {
    const Grid *grid = branch->grid;
    const Inputs *inputs = &branch->inputs;
    if (!grid || grid->depth < 1) return false;
    for (Size n = 0, size = inputs->features; n < grid->depth; size = conv_outputs(&grid->layers[n++]))
        if (!conv_fits(&grid->layers[n], size, gradient_size)) return false;
    return !grid->flags || (can_be_stamped(grid->layers) && inputs->source[0] + inputs->features <= inputs->columns);
}

static Needs grid_needs(const Branch *branch) {
    const Grid *grid = branch->grid;
    Needs needs = vector_needs(branch);
    if (grid->flags) needs.spare = stamping_lines(grid->layers);
    for (const GridLayer *conv = grid->layers; conv < grid->layers + grid->depth; conv++) {
        Size outputs = conv_outputs(conv), patch = conv->layer.inputs;
        Size tape = activation_lines(branch->mlp.activation, outputs);
        needs = followed_by(needs, (Needs){outputs, tape, 2 * patch, outputs * patch});
    }
    return needs;
}

// Returns the first line of the cell that a `tap` of the kernel reads for an output `place`, or -1 in the padding.
static Size tapped_line(const GridLayer *conv, Size place, Size tap) {
    Size y = place / out_width(conv) * conv->stride + tap / conv->kernel - conv->padding;
    Size x = place % out_width(conv) * conv->stride + tap % conv->kernel - conv->padding;
    return y < 0 || y >= conv->height || x < 0 || x >= conv->width ? -1 : (y * conv->width + x) * conv->channels;
}

static void copy_patch(const GridLayer *conv, const Line *x, Size place, Line *patch, const Rows *rows) {
    for (Size tap = 0; tap < conv->kernel * conv->kernel; tap++, patch += conv->channels) {
        Size line = tapped_line(conv, place, tap);
        if (line < 0) memset(patch, 0, conv->channels * sizeof(Line));
        else copy_lines(patch, x + line, conv->channels, rows);
    }
}

static void add_patch(const GridLayer *conv, Line *dx, Size place, const Line *d_patch, const Rows *rows) {
    for (Size tap = 0; tap < conv->kernel * conv->kernel; tap++, d_patch += conv->channels) {
        Size line = tapped_line(conv, place, tap);
        if (line >= 0) add_lines(dx + line, d_patch, conv->channels, rows);
    }
}

static void dense_convolve(const GridLayer *conv, const Line *x, Line *sums, Scratch *scratch, const Rows *rows) {
    for (Size place = 0; place < out_height(conv) * out_width(conv); place++) {
        copy_patch(conv, x, place, scratch->spare, rows);
        layer_forward(&conv->layer, scratch->spare, sums + place * conv->layer.outputs, rows);
    }
}

// Does for a convolution what `layer_backward` does for a layer.
static void dense_convolve_backward(
    const GridLayer *conv, const Line *x, const Line *d_sums, float *gradient, Line *dx, Scratch *scratch,
    const Rows *rows
) {
    Line *patch = scratch->spare, *d_patch = dx ? patch + conv->layer.inputs : NULL;
    if (dx) memset(dx, 0, conv_inputs(conv) * sizeof(Line));
    for (Size place = 0; place < out_height(conv) * out_width(conv); place++) {
        copy_patch(conv, x, place, patch, rows);
        layer_backward(&conv->layer, patch, d_sums + place * conv->layer.outputs, gradient, d_patch, scratch, rows);
        if (dx) add_patch(conv, dx, place, d_patch, rows);
    }
}

// Returns the grid's first column of `obs` if these rows are to be stamped, and otherwise NULL. Both passes agree.
static const float *sparse_entries(const Branch *branch, const float *obs, const Rows *rows) {
    const float *entries = obs + branch->inputs.source[0];
    const Grid *grid = branch->grid;
    return grid->flags && is_sparse(grid->layers, entries, branch->inputs.columns, rows) ? entries : NULL;
}

static void grid_forward(const Branch *branch, const float *obs, Line *tape, Scratch *scratch, const Rows *rows) {
    const Grid *grid = branch->grid;
    const Inputs *inputs = &branch->inputs;
    int activation = branch->mlp.activation;
    const float *entries = sparse_entries(branch, obs, rows);
    if (!entries) normalise(inputs, obs, tape, rows);
    for (const GridLayer *conv = grid->layers; conv < grid->layers + grid->depth; conv++) {
        Line *sums = tape + conv_inputs(conv);
        if (entries && conv == grid->layers) sparse_convolve(conv, entries, inputs->columns, sums, scratch, rows);
        else dense_convolve(conv, tape, sums, scratch, rows);
        tape = sums + conv_outputs(conv) * keeps_input(activation);
        activate(activation, sums, tape, conv_outputs(conv), rows);
    }
}

static void grid_backward(
    const Branch *branch, const float *obs, const Line *tape, Line *d_tape, float *gradient, Scratch *scratch,
    const Rows *rows
) {
    const Grid *grid = branch->grid;
    const float *entries = sparse_entries(branch, obs, rows);
    Size columns = branch->inputs.columns, end = grid_needs(branch).tape;
    for (Size n = grid->depth - 1; n >= 0; n--) {
        const GridLayer *conv = &grid->layers[n];
        Line *dy = d_tape + end - conv_outputs(conv);
        end -= activation_lines(branch->mlp.activation, conv_outputs(conv));
        activate_backward(branch->mlp.activation, tape + end, dy, conv_outputs(conv), rows);
        Size x = end - conv_inputs(conv);
        if (entries && n == 0) sparse_convolve_backward(conv, entries, columns, dy, gradient, scratch, rows);
        else dense_convolve_backward(conv, tape + x, dy, gradient, n ? d_tape + x : NULL, scratch, rows);
    }
}
