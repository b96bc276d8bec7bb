static float clip(float x, float low, float high) {
    return x < low ? low : x > high ? high : x;
}

static void copy(const float *from, int size, float *to) {
    for (int i = 0; i < size; i++) to[i] = from[i];
}

static void one_hot(float value, int size, float *to) {
    for (int i = 0; i < size; i++) to[i] = (float)i == value ? 1.0f : 0.0f;
}

/* Computes outputs in blocks of 16, so y must have room for whole blocks. The weights of a block are its 16 biases,
 * and then 16 for each input. Four sums of four stay in the registers of any vector unit. */
static void dense(const float *x, int inputs, const float *weights, int outputs, float *y) {
    for (int block = 0; block < outputs; block += 16) {
        float a[4], b[4], c[4], d[4];
        for (int k = 0; k < 4; k++) {
            a[k] = weights[k];
            b[k] = weights[k + 4];
            c[k] = weights[k + 8];
            d[k] = weights[k + 12];
        }
        weights += 16;
        for (int i = 0; i < inputs; i++, weights += 16) {
            for (int k = 0; k < 4; k++) {
                a[k] += x[i] * weights[k];
                b[k] += x[i] * weights[k + 4];
                c[k] += x[i] * weights[k + 8];
                d[k] += x[i] * weights[k + 12];
            }
        }
        for (int k = 0; k < 4; k++) {
            y[block + k] = a[k];
            y[block + k + 4] = b[k];
            y[block + k + 8] = c[k];
            y[block + k + 12] = d[k];
        }
    }
}

/* Copies a square of pixels out of an image whose channels come last. Outside the image are zeros. */
static void patch(const float *image, int height, int width, int channels, int top, int left, int side, float *to) {
    for (int row = top; row < top + side; row++) {
        for (int column = left; column < left + side; column++) {
            int inside = row >= 0 && row < height && column >= 0 && column < width;
            for (int k = 0; k < channels; k++) *to++ = inside ? image[(row * width + column) * channels + k] : 0.0f;
        }
    }
}

/* Works on whole blocks of 16, several times as fast as tanhf. The fraction p / q is tanh(x / 4), by Lambert's
 * continued fraction, and its angle is then doubled twice. */
static void apply_tanh(float *x, int size) {
    for (int block = 0; block < size; block += 16, x += 16) {
        for (int k = 0; k < 16; k++) x[k] = x[k] < -9.0f ? -9.0f : x[k];
        for (int k = 0; k < 16; k++) x[k] = x[k] > 9.0f ? 9.0f : x[k];
        for (int k = 0; k < 16; k++) {
            float u = 0.25f * x[k], s = u * u;
            float p = u * (135135.0f + s * (17325.0f + s * (378.0f + s)));
            float q = 135135.0f + s * (62370.0f + s * (3150.0f + s * 28.0f));
            float p2 = 2.0f * p * q, q2 = p * p + q * q;
            x[k] = 2.0f * p2 * q2 / (p2 * p2 + q2 * q2);
        }
    }
}

static void apply_relu(float *x, int size) {
    for (int i = 0; i < size; i++) x[i] = x[i] < 0.0f ? 0.0f : x[i];
}

static void apply_leakyrelu(float *x, int size) {
    for (int i = 0; i < size; i++) x[i] = x[i] < 0.0f ? 0.01f * x[i] : x[i];
}

static void apply_elu(float *x, int size) {
    for (int i = 0; i < size; i++) x[i] = x[i] < 0.0f ? expm1f(x[i]) : x[i];
}

static void apply_gelu(float *x, int size) {
    for (int i = 0; i < size; i++) x[i] *= 0.5f * (1.0f + erff(0.70710678f * x[i]));
}

static float sigmoid(float x) {
    return 1.0f / (1.0f + expf(-x));
}

static void apply_silu(float *x, int size) {
    for (int i = 0; i < size; i++) x[i] *= sigmoid(x[i]);
}

/* The gates of a cell come in torch's order, as the sums of the input and those of the state. */
static void gru(const float *x, const float *h, int size, float *state) {
    for (int i = 0; i < size; i++) {
        float reset = sigmoid(x[i] + h[i]), keep = sigmoid(x[size + i] + h[size + i]);
        float fresh = tanhf(x[2 * size + i] + reset * h[2 * size + i]);
        state[i] = fresh + keep * (state[i] - fresh);
    }
}

static void lstm(const float *x, const float *h, int size, float *state, float *cell) {
    for (int i = 0; i < size; i++) {
        float fresh = sigmoid(x[i] + h[i]) * tanhf(x[2 * size + i] + h[2 * size + i]);
        cell[i] = sigmoid(x[size + i] + h[size + i]) * cell[i] + fresh;
        state[i] = sigmoid(x[3 * size + i] + h[3 * size + i]) * tanhf(cell[i]);
    }
}

/* Adds an entity to the means, the maxima and the runners-up of the `count` before it, which lie side by side. */
static void pool(const float *x, int size, int count, float *pooled) {
    float *mean = pooled, *most = pooled + size, *second = pooled + 2 * size;
    for (int i = 0; i < size; i++) {
        float lesser = x[i] < most[i] ? x[i] : most[i];
        mean[i] += (x[i] - mean[i]) / (float)(count + 1);
        if (count == 1 || (count > 1 && lesser > second[i])) second[i] = lesser;
        if (count == 0 || x[i] > most[i]) most[i] = x[i];
    }
}

static int any(const unsigned char *flags, int size) {
    for (int i = 0; i < size; i++) {
        if (flags[i]) return 1;
    }
    return 0;
}

/* Returns the index of the largest score among those that are legal. */
static int best(const float *scores, const unsigned char *legal, int size) {
    int found = -1;
    for (int i = 0; i < size; i++) {
        if (legal[i] && (found < 0 || scores[i] > scores[found])) found = i;
    }
    return found;
}

/* Counts a call in two floats of 24 bits each, and returns a seed for it. */
static unsigned long long next_seed(float *counter) {
    unsigned long long low = (unsigned long long)clip(counter[0], 0.0f, 16777215.0f);
    unsigned long long high = (unsigned long long)clip(counter[1], 0.0f, 16777215.0f);
    unsigned long long count = (high << 24) + low + 1;
    counter[0] = (float)(count & 0xffffff);
    counter[1] = (float)(count >> 24 & 0xffffff);
    return count << 16;
}

/* Returns a number between 0 and 1, by the SplitMix64 generator of Steele, Lea and Flood. */
static float uniform(unsigned long long *seed) {
    unsigned long long z = ++*seed * 0x9e3779b97f4a7c15ULL;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
    z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
    return ((float)(z >> 41) + 0.5f) / 8388608.0f;
}

static float normal(unsigned long long *seed) {
    float radius = sqrtf(-2.0f * logf(uniform(seed)));
    return radius * cosf(6.2831853f * uniform(seed));
}
