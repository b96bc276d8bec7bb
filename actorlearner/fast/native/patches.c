// Finds which places of each convolution have changed since a screen's parent, and gathers their patches.
//
// A layer's table has a row of features for each changed place, and `rows` maps every place of every screen to the row
// that holds its features. A screen's parent is the same env's last screen or, for the first step, its neighbour.

static Size places_of(const Convolution *c) { return c->out_height * c->out_width; }
static Size patch_line(const Convolution *c) { return c->kernel_width * c->channels; }
static Size patch_size(const Convolution *c) { return c->kernel_height * patch_line(c); }
static Size screen_size(const Encode *call) { return call->height * call->width * call->channels; }

// Returns -1 for the screen that has none.
static Size parent_of(const Encode *call, Size screen) {
    return call->before ? screen : screen < call->envs ? screen - 1 : screen - call->envs;
}

// Returns the input's place at the top left of a patch.
static Size corner_of(const Convolution *c, Size y, Size x) {
    return y * c->stride_down * c->width + x * c->stride_across;
}

static bool encode_fits(const Encode *call) {
    Size height = call->height, width = call->width, channels = call->channels;
    for (const Convolution *c = call->layers; c < call->layers + call->depth; c++) {
        if (c->height != height || c->width != width || c->channels != channels || c->screens != call->screens)
            return false;
        if (least(least(c->kernel_height, c->kernel_width), least(c->stride_down, c->stride_across)) < 1) return false;
        if (c->kernel_height > height || c->out_height != (height - c->kernel_height) / c->stride_down + 1)
            return false;
        if (c->kernel_width > width || c->out_width != (width - c->kernel_width) / c->stride_across + 1) return false;
        if (patch_size(c) % LANES || c->outputs % LANES || c->outputs < 1 || c->outputs > BLOCK) return false;
        if (c->capacity > INT32_MAX || *c->used < 0 || *c->used > c->capacity) return false;
        height = c->out_height, width = c->out_width, channels = c->outputs;
    }
    bool dense_fits = call->flat == height * width * channels && call->features > 0 && call->features % BLOCK == 0;
    return call->depth > 0 && call->screens > 0 && call->envs > 0 && dense_fits && !keeps_input(call->activation);
}

static void mark_changed_pixels(const Convolution *c, const uint8_t *now, const uint8_t *before, bool *changed) {
    Size line = c->width * c->channels, step = c->stride_across * c->channels;
    memset(changed, 0, places_of(c));
    for (Size y = 0; y < c->height; y++, now += line, before += line) {
        if (!memcmp(now, before, line)) continue;
        Size first = divide_up(most(y - c->kernel_height + 1, 0), c->stride_down);
        Size last = least(y / c->stride_down, c->out_height - 1);
        for (Size x = 0; x < c->out_width; x++)
            if (memcmp(now + x * step, before + x * step, patch_line(c)))
                for (Size row = first; row <= last; row++) changed[row * c->out_width + x] = true;
    }
}

// `below` is this screen's rows of the layer before, of which those from `first_new` on have changed.
static void mark_changed_features(const Convolution *c, const int32_t *below, Size first_new, bool *changed) {
    for (Size y = 0; y < c->out_height; y++)
        for (Size x = 0; x < c->out_width; x++) {
            const int32_t *corner = below + corner_of(c, y, x);
            bool any = false;
            for (Size i = 0; i < c->kernel_height; i++)
                for (Size j = 0; j < c->kernel_width; j++) any |= corner[i * c->width + j] >= first_new;
            changed[y * c->out_width + x] = any;
        }
}

// Gives each changed place of a screen a new row in its layer's table. `changed` is scratch memory for one layer.
static void find_changes(const Encode *call, Size screen, bool *changed) {
    Size parent = parent_of(call, screen), first_new = 0;
    for (const Convolution *c = call->layers; c < call->layers + call->depth; c++) {
        Size places = places_of(c);
        int32_t *rows = c->rows + screen * places;
        if (parent < 0) {
            memset(changed, true, places);
            memset(rows, -1, places * sizeof *rows);
        } else {
            const uint8_t *before = (call->before ? call->before : call->pixels) + parent * screen_size(call);
            if (c == call->layers) mark_changed_pixels(c, call->pixels + screen * screen_size(call), before, changed);
            else mark_changed_features(c, c[-1].rows + screen * places_of(c - 1), first_new, changed);
            memmove(rows, c->rows + parent * places, places * sizeof *rows);
        }
        first_new = *c->used;
        for (Size place = 0; place < places; place++) {
            if (!changed[place]) continue;
            Size row = (*c->used)++;
            c->origins[row] = screen * places + place;
            c->replaces[row] = rows[place];
            rows[place] = row;
        }
    }
}

// Finds the screen that a table's row is made from, and returns the place at the top left of its patch.
static Size source_of(const Convolution *c, Size row, Size *screen) {
    int32_t places = places_of(c), across = c->out_width, place = c->origins[row] % places;
    *screen = c->origins[row] / places;
    return corner_of(c, place / across, place % across);
}

static void gather_pixels(const Encode *call, const Convolution *c, Size row, float *patch) {
    Size screen, corner = source_of(c, row, &screen), length = patch_line(c);
    float factor = call->factor;
    for (Size i = 0; i < c->kernel_height; i++, patch += length) {
        Size start = (corner + i * c->width) * c->channels;
        const uint8_t *pixels = call->pixels + screen * screen_size(call) + start;
        const float *offset = call->offset + start;
        SIMD for (Size n = 0; n < length; n++) patch[n] = (pixels[n] - offset[n]) * factor;
    }
}

// Copies a patch out of the table of the layer before or, with `back`, adds it to that table's gradient.
INLINE void move_patch(const Convolution *c, Size row, float *patch, float *table, bool back) {
    Size screen, corner = source_of(c, row, &screen), vectors = c->channels / LANES;
    const int32_t *below = c[-1].rows + screen * places_of(c - 1) + corner;
    Vector *piece = (Vector *)patch;
    for (Size i = 0; i < c->kernel_height; i++)
        for (Size j = 0; j < c->kernel_width; j++, piece += vectors) {
            Vector *features = (Vector *)table + below[i * c->width + j] * vectors;
            for (Size v = 0; v < vectors; v++)
                if (back) features[v] += piece[v];
                else piece[v] = features[v];
        }
}

// Rows of patches are padded, since a power of two would put a whole column in a few of the cache's sets.
static Size patch_stride(const Convolution *c) { return patch_size(c) + 16; }

static void gather_patches(const Encode *call, const Convolution *c, Size first, Size count, float *patches) {
    for (Size n = 0; n < count; n++)
        if (c == call->layers) gather_pixels(call, c, first + n, patches + n * patch_stride(c));
        else move_patch(c, first + n, patches + n * patch_stride(c), c[-1].table, false);
}
