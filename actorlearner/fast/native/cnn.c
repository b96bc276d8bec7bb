// A CNN's convolutions and dense layer, on the places that patches.c has found to change.
//
// The dense layer is linear, so a screen's sums are its parent's plus what its changed places add.

#define CHUNK 96  // rows of a table that are computed at a time

typedef struct {
    Arena arena;
    bool *changed;
    Size *first_new;  // [depth] the first row of each table that this call has added
    float *patches;   // [CHUNK, widest] of a convolution, or the gradients of the dense layer's sums
    Line *in, *out;   // [CHUNK] each
} CnnScratch;

// The changed rows of the last table at one place.
typedef struct {
    Size count;
    Size screens[CHUNK], rows[CHUNK];
} Changes;

static void cnn_allocate(CnnScratch *scratch, const Encode *call) {
    Size widest = call->features + 16;
    for (Size n = 0; n < call->depth; n++) widest = most(widest, patch_stride(&call->layers[n]));
    scratch->arena = (Arena){0};
    scratch->changed = allocate(&scratch->arena, places_of(call->layers), sizeof(bool));
    scratch->first_new = allocate(&scratch->arena, call->depth, sizeof(Size));
    scratch->patches = allocate_floats(&scratch->arena, CHUNK * widest);
    scratch->in = allocate_lines(&scratch->arena, CHUNK);
    scratch->out = allocate_lines(&scratch->arena, CHUNK);
}

// Transposes the weights into lines. The dense layer's are [places, features / BLOCK, channels].
static void pack_weights(const Encode *call) {
    const Convolution *last = &call->layers[call->depth - 1];
    for (const Convolution *c = call->layers; c <= last; c++)
        transpose(c->packed, BLOCK, c->weight, patch_size(c), c->outputs, patch_size(c));
    for (Size first = 0; first < call->features; first += BLOCK)
        for (Size place = 0; place < places_of(last); place++) {
            float *panel = call->packed + (place * call->features + first) * last->outputs;
            const float *weight = call->weight + first * call->flat + place * last->outputs;
            transpose(panel, BLOCK, weight, call->flat, BLOCK, last->outputs);
        }
}

static void convolve(const Encode *call, const Convolution *c, Size first, CnnScratch *scratch) {
    Rows channels = {.width = c->outputs};
    for (; first < *c->used; first += CHUNK) {
        Size count = least(CHUNK, *c->used - first);
        gather_patches(call, c, first, count, scratch->patches);
        for (Size n = 0; n < count; n++) memcpy(scratch->out[n], c->bias, c->outputs * sizeof(float));
        multiply(&(Matmul){
            .rows = count, .inner = patch_size(c), .columns = c->outputs,
            .left = scratch->patches, .left_row = patch_stride(c), .left_inner = 1,
            .right = c->packed, .right_stride = BLOCK, .out = *scratch->out, .out_stride = BLOCK, .accumulate = true,
        });
        activate(call->activation, scratch->out, scratch->out, count, &channels);
        for (Size n = 0; n < count; n++)
            memcpy(c->table + (first + n) * c->outputs, scratch->out[n], c->outputs * sizeof(float));
    }
}

// Finds the next changes at a place, from `*screen` on, writes how much their features differ, and returns their count.
static Size next_changes(
    const Convolution *c, Size place, Size first_new, Size *screen, Changes *changes, Line *deltas
) {
    for (changes->count = 0; *screen < c->screens && changes->count < CHUNK; ++*screen) {
        Size origin = *screen * places_of(c) + place, row = c->rows[origin];
        if (row < first_new || c->origins[row] != origin) continue;
        float *delta = deltas[changes->count];
        memcpy(delta, c->table + row * c->outputs, c->outputs * sizeof(float));
        if (c->replaces[row] >= 0) add_scaled(delta, -1, c->table + c->replaces[row] * c->outputs, c->outputs);
        changes->screens[changes->count] = *screen;
        changes->rows[changes->count++] = row;
    }
    return changes->count;
}

static void dense_forward(const Encode *call, CnnScratch *scratch) {
    const Convolution *c = &call->layers[call->depth - 1];
    Size features = call->features, first_new = scratch->first_new[call->depth - 1];
    Changes changes;
    if (!call->before) memset(call->sums, 0, call->screens * features * sizeof(float));
    for (Size place = 0; place < places_of(c); place++)
        for (Size screen = 0; next_changes(c, place, first_new, &screen, &changes, scratch->in);)
            for (Size first = 0; first < features; first += BLOCK) {
                multiply(&(Matmul){
                    .rows = changes.count, .inner = c->outputs, .columns = BLOCK,
                    .left = *scratch->in, .left_row = BLOCK, .left_inner = 1,
                    .right = call->packed + (place * features + first) * c->outputs, .right_stride = BLOCK,
                    .out = *scratch->out, .out_stride = BLOCK,
                });
                for (Size n = 0; n < changes.count; n++)
                    add_scaled(call->sums + changes.screens[n] * features + first, 1, scratch->out[n], BLOCK);
            }
    for (Size screen = 1; !call->before && screen < call->screens; screen++)
        add_scaled(call->sums + screen * features, 1, call->sums + parent_of(call, screen) * features, features);
}

static int encode_changes(const Encode *call, CnnScratch *scratch) {
    double work = 0, whole = 0;
    for (Size n = 0; n < call->depth; n++) {
        const Convolution *c = &call->layers[n];
        scratch->first_new[n] = *c->used = call->before ? *c->used : 0;
        if (*c->used + call->screens * places_of(c) > c->capacity) return BAD_SHAPE;
    }
    for (Size screen = 0; screen < call->screens; screen++) find_changes(call, screen, scratch->changed);
    for (Size n = 0; n < call->depth; n++) {
        const Convolution *c = &call->layers[n];
        work += (double)(*c->used - scratch->first_new[n]) * patch_size(c) * c->outputs;
        whole += (double)call->screens * places_of(c) * patch_size(c) * c->outputs;
    }
    *call->changed = work / whole;
    if (*call->changed > call->most_changed) return OK;
    if (!call->before) pack_weights(call);
    for (Size n = 0; n < call->depth; n++) convolve(call, &call->layers[n], scratch->first_new[n], scratch);
    dense_forward(call, scratch);
    return OK;
}

int encode_screens(const Encode *call) {
    if (!encode_fits(call)) return BAD_SHAPE;
    CnnScratch scratch;
    cnn_allocate(&scratch, call);
    uint64_t mode = flush_denormals();
    int status = scratch.arena.failed ? NO_MEMORY : encode_changes(call, &scratch);
    set_float_mode(mode);
    release(&scratch.arena);
    return status;
}
