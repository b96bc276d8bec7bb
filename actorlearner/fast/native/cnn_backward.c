// The gradients of what cnn.c has computed.

// Writes the dense weights' gradient, and adds to `d_table`, the gradient of the last convolution's table.
static void dense_backward(const EncodeBackward *call, float *d_table, CnnScratch *scratch) {
    const Encode *forward = &call->forward;
    const Convolution *c = &forward->layers[forward->depth - 1];
    Size features = forward->features, stride = features + 16;
    float *d_sums = call->d_sums;
    Changes changes;
    // A change reaches the sums of its own screen and of all that descend from it.
    for (Size screen = forward->screens - 1; screen > 0; screen--)
        add_scaled(d_sums + parent_of(forward, screen) * features, 1, d_sums + screen * features, features);
    for (Size place = 0; place < places_of(c); place++)
        for (Size screen = 0, chunk = 0; next_changes(c, place, 0, &screen, &changes, scratch->in); chunk++) {
            for (Size n = 0; n < changes.count; n++)
                memcpy(scratch->patches + n * stride, d_sums + changes.screens[n] * features, features * sizeof(float));
            multiply(&(Matmul){
                .rows = features, .inner = changes.count, .columns = c->outputs,
                .left = scratch->patches, .left_row = 1, .left_inner = stride,
                .right = *scratch->in, .right_stride = BLOCK,
                .out = call->d_weight + place * c->outputs, .out_stride = forward->flat, .accumulate = chunk > 0,
            });
            multiply(&(Matmul){
                .rows = changes.count, .inner = features, .columns = c->outputs,
                .left = scratch->patches, .left_row = stride, .left_inner = 1,
                .right = forward->weight + place * c->outputs, .right_stride = forward->flat,
                .out = *scratch->out, .out_stride = BLOCK,
            });
            for (Size n = 0; n < changes.count; n++) {
                Size row = changes.rows[n], replaced = c->replaces[row];
                add_scaled(d_table + row * c->outputs, 1, scratch->out[n], c->outputs);
                if (replaced >= 0) add_scaled(d_table + replaced * c->outputs, -1, scratch->out[n], c->outputs);
            }
        }
}

// Writes a convolution's gradients, and adds to `d_below`, that of the table before it, unless it is the first.
static void convolve_backward(
    const Encode *forward, const Convolution *c, const float *d_table, float *d_below, CnnScratch *scratch
) {
    Size size = patch_size(c), bytes = c->outputs * sizeof(float);
    Rows channels = {.width = c->outputs};
    Line *dy = scratch->out;
    memset(c->d_weight, 0, size * bytes);
    memset(c->d_bias, 0, bytes);
    for (Size first = 0; first < *c->used; first += CHUNK) {
        Size count = least(CHUNK, *c->used - first);
        for (Size n = 0; n < count; n++) {
            memcpy(scratch->in[n], c->table + (first + n) * c->outputs, bytes);
            memcpy(dy[n], d_table + (first + n) * c->outputs, bytes);
        }
        activate_backward(forward->activation, scratch->in, dy, count, &channels);
        for (Size n = 0; n < count; n++) add_scaled(c->d_bias, 1, dy[n], c->outputs);
        gather_patches(forward, c, first, count, scratch->patches);
        multiply(&(Matmul){
            .rows = c->outputs, .inner = count, .columns = size, .left = *dy, .left_row = 1, .left_inner = BLOCK,
            .right = scratch->patches, .right_stride = patch_stride(c), .out = c->d_weight, .out_stride = size,
            .accumulate = true,
        });
        if (!d_below) continue;
        multiply(&(Matmul){
            .rows = count, .inner = c->outputs, .columns = size, .left = *dy, .left_row = BLOCK, .left_inner = 1,
            .right = c->weight, .right_stride = size, .out = scratch->patches, .out_stride = patch_stride(c),
        });
        for (Size n = 0; n < count; n++)
            move_patch(c, first + n, scratch->patches + n * patch_stride(c), d_below, true);
    }
}

static float *table_gradient(Arena *arena, const Convolution *c) {
    return allocate_zeros(arena, *c->used * c->outputs);
}

int encode_screens_backward(const EncodeBackward *call) {
    const Encode *forward = &call->forward;
    if (!encode_fits(forward) || forward->before || !(*forward->changed <= forward->most_changed)) return BAD_SHAPE;
    CnnScratch scratch;
    cnn_allocate(&scratch, forward);
    uint64_t mode = flush_denormals();
    float *d_table = table_gradient(&scratch.arena, &forward->layers[forward->depth - 1]);
    if (!scratch.arena.failed) dense_backward(call, d_table, &scratch);
    for (Size n = forward->depth - 1; n >= 0; n--) {
        float *d_below = n ? table_gradient(&scratch.arena, &forward->layers[n - 1]) : NULL;
        if (!scratch.arena.failed) convolve_backward(forward, &forward->layers[n], d_table, d_below, &scratch);
        d_table = d_below;
    }
    set_float_mode(mode);
    release(&scratch.arena);
    return scratch.arena.failed ? NO_MEMORY : OK;
}
