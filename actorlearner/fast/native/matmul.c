// Products of matrices that fit in the cache.

// out [rows, columns] = left [rows, inner] @ right [inner, columns], where `columns` is a multiple of LANES.
typedef struct {
    Size rows, inner, columns;
    const float *left;  // read one number at a time, so it may have any strides
    Size left_row, left_inner;
    const float *right;
    Size right_stride;
    float *out;
    Size out_stride;
    const float *bias;  // [rows] or NULL, added to every column
    bool accumulate;    // whether to add to what `out` holds
} Matmul;

// Computes `height` rows of `vectors` vectors. Both are constants where this is inlined, so the sums are registers.
INLINE void multiply_tile(const Matmul *m, Size row, Size column, int height, int vectors) {
    Vector sums[6][4];
    const Size left_row = m->left_row, left_inner = m->left_inner;
    const Size right_stride = m->right_stride, out_stride = m->out_stride;
    const float *left = m->left + row * left_row;
    const float *right = m->right + column;
    float *out = m->out + row * out_stride + column;
    UNROLL for (int i = 0; i < height; i++) {
        Vector start = (m->bias ? m->bias[row + i] : 0.0f) - (Vector){0};
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = start;
    }
    for (Size k = 0, inner = m->inner; k < inner; k++) {
        const Vector *line = (const Vector *)(right + k * right_stride);
        UNROLL for (int i = 0; i < height; i++) {
            float factor = left[i * left_row + k * left_inner];
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += factor * line[j];
        }
    }
    const bool accumulate = m->accumulate;
    UNROLL for (int i = 0; i < height; i++) {
        Vector *line = (Vector *)(out + i * out_stride);
        UNROLL for (int j = 0; j < vectors; j++) {
            if (accumulate) sums[i][j] += line[j];
            line[j] = sums[i][j];
        }
    }
}

// Computes all the strips of `height` rows from `row` on, and returns the first row that is left.
INLINE Size multiply_strips(const Matmul *m, Size row, int height, int vectors) {
    for (; row + height <= m->rows; row += height) {
        Size column = 0;
        for (; column + vectors * LANES <= m->columns; column += vectors * LANES)
            multiply_tile(m, row, column, height, vectors);
        for (; vectors > 2 && column + 2 * LANES <= m->columns; column += 2 * LANES)
            multiply_tile(m, row, column, height, 2);
        if (column < m->columns) multiply_tile(m, row, column, height, 1);
    }
    return row;
}

static void multiply(const Matmul *m) {
    Size row = multiply_strips(m, 0, 6, REGISTERS / 8);
    row = multiply_strips(m, row, 4, REGISTERS / 8);
    row = multiply_strips(m, row, 2, 4);
    multiply_strips(m, row, 1, 4);
}

INLINE void transpose_quads(Quad q[4]) {
    Quad low01 = SHUFFLE(Quad, q[0], q[1], 0, 4, 1, 5), high01 = SHUFFLE(Quad, q[0], q[1], 2, 6, 3, 7);
    Quad low23 = SHUFFLE(Quad, q[2], q[3], 0, 4, 1, 5), high23 = SHUFFLE(Quad, q[2], q[3], 2, 6, 3, 7);
    q[0] = SHUFFLE(Quad, low01, low23, 0, 1, 4, 5);
    q[1] = SHUFFLE(Quad, low01, low23, 2, 3, 6, 7);
    q[2] = SHUFFLE(Quad, high01, high23, 0, 1, 4, 5);
    q[3] = SHUFFLE(Quad, high01, high23, 2, 3, 6, 7);
}

// Transposes a square of SQUARE floats a side.
#if LANES >= 8
#define SQUARE 8
INLINE void transpose_square(float *to, Size to_stride, const float *from, Size from_stride) {
    Octet rows[8], pairs[8], quads[8];
    UNROLL for (int n = 0; n < 8; n++) rows[n] = *(const Octet *)(from + n * from_stride);
    UNROLL for (int n = 0; n < 8; n += 2) {
        pairs[n] = SHUFFLE(Octet, rows[n], rows[n + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[n + 1] = SHUFFLE(Octet, rows[n], rows[n + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    UNROLL for (int n = 0; n < 8; n += 2) {
        int first = n / 4 * 4 + n / 2 % 2;
        quads[n] = SHUFFLE(Octet, pairs[first], pairs[first + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        quads[n + 1] = SHUFFLE(Octet, pairs[first], pairs[first + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    UNROLL for (int n = 0; n < 4; n++) {
        *(Octet *)(to + n * to_stride) = SHUFFLE(Octet, quads[n], quads[n + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        *(Octet *)(to + (n + 4) * to_stride) = SHUFFLE(Octet, quads[n], quads[n + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}
#else
#define SQUARE 4
INLINE void transpose_square(float *to, Size to_stride, const float *from, Size from_stride) {
    Quad q[4];
    UNROLL for (int n = 0; n < 4; n++) q[n] = *(const Quad *)(from + n * from_stride);
    transpose_quads(q);
    UNROLL for (int n = 0; n < 4; n++) *(Quad *)(to + n * to_stride) = q[n];
}
#endif

// Writes `from` [rows, columns] to `to` [columns, rows].
static void transpose(float *to, Size to_stride, const float *from, Size from_stride, Size rows, Size columns) {
    Size whole_rows = rows / SQUARE * SQUARE, whole_columns = columns / SQUARE * SQUARE;
    for (Size i = 0; i < whole_rows; i += SQUARE)
        for (Size j = 0; j < whole_columns; j += SQUARE)
            transpose_square(to + j * to_stride + i, to_stride, from + i * from_stride + j, from_stride);
    for (Size i = whole_columns < columns ? 0 : whole_rows; i < rows; i++)
        for (Size j = i < whole_rows ? whole_columns : 0; j < columns; j++)
            to[j * to_stride + i] = from[i * from_stride + j];
}

INLINE Quad fold(const Vector *vector) {
    Quad sum = *(const Quad *)vector;
    UNROLL for (int n = 1; n < LANES / 4; n++) sum += ((const Quad *)vector)[n];
    return sum;
}

// Adds the dot product of `one` and many[n] to out[n * stride]. It serves layers too narrow for `multiply`.
static void add_dots(float *out, Size stride, const Line one, const Line *many, Size count, Size width) {
    for (Size first = 0; first < count; first += 4) {
        Vector sums[4] = {0};
        for (Size r = 0; r < width; r += LANES)
            UNROLL for (int n = 0; n < 4; n++)
                sums[n] += *(const Vector *)(one + r) * *(const Vector *)(many[least(first + n, count - 1)] + r);
        Quad q[4] = {fold(&sums[0]), fold(&sums[1]), fold(&sums[2]), fold(&sums[3])};
        transpose_quads(q);
        Quad dots = (q[0] + q[1]) + (q[2] + q[3]);
        UNROLL for (int n = 0; n < 4; n++)
            if (first + n < count) out[(first + n) * stride] += dots[n];
    }
}

INLINE void copy_floats(float *to, const float *from, Size count) { memcpy(to, from, count * sizeof(float)); }

INLINE void add_scaled(float *to, float factor, const float *from, Size count) {
    SIMD for (Size n = 0; n < count; n++) to[n] += factor * from[n];
}

static double sum_of_squares(const float *x, Size count) {
    Vector sums[4] = {0};
    Size n = 0;
    for (; n + 4 * LANES <= count; n += 4 * LANES)
        UNROLL for (int j = 0; j < 4; j++) sums[j] += ((const Vector *)(x + n))[j] * ((const Vector *)(x + n))[j];
    Vector all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    Quad folded = fold(&all);
    float total = (folded[0] + folded[1]) + (folded[2] + folded[3]);
    SIMD_SUM(total) for (Size rest = n; rest < count; rest++) total += x[rest] * x[rest];
    return total;
}
