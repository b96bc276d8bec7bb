// Row-major matrices, and their products with weights that are packed in the order in which they are read.
//
// With few rows, each weight is used only a few times once it is loaded, so the loads must be one unbroken stream.

#define PANEL (REGISTERS / 8 * LANES)  // the columns of one tile of `multiply`

// For a product, each row must have room for whole vectors. What the padding holds reaches no result.
typedef struct {
    float *first;
    Size stride;
} Matrix;

// A matrix [inner, columns] that is stored as [panels, inner, PANEL], padded with zeros.
typedef struct {
    Size inner, columns;
    float *panels;
} Packed;

// Returns an odd number of cache lines, so that the entries of a column fall into all of the cache's sets.
static Size stride_for(Size columns) {
    Size floats = CACHE_LINE / sizeof(float);
    return (divide_up(columns, floats) | 1) * floats;
}

INLINE float *row_of(Matrix matrix, Size row) { return matrix.first + row * matrix.stride; }
INLINE Matrix from_row(Matrix matrix, Size row) { return (Matrix){row_of(matrix, row), matrix.stride}; }
INLINE Matrix from_column(Matrix matrix, Size column) { return (Matrix){matrix.first + column, matrix.stride}; }

static Matrix allocate_matrix(Arena *arena, Size rows, Size columns) {
    return (Matrix){allocate_floats(arena, rows * stride_for(columns)), stride_for(columns)};
}

static void fill_rows(Matrix out, Size rows, const float *row, Size columns) {
    for (Size r = 0; r < rows; r++) copy_floats(row_of(out, r), row, columns);
}

static void lines_to_rows(Matrix out, const Line *lines, Size count, const Rows *rows) {
    transpose(out.first, out.stride, *lines, BLOCK, count, rows->count);
}

// The block's padding becomes zero.
static void rows_to_lines(Line *out, Size count, Matrix matrix, const Rows *rows) {
    transpose(*out, BLOCK, matrix.first, matrix.stride, rows->count, count);
    for (Size r = rows->count; r < rows->width; r++)
        for (Size n = 0; n < count; n++) out[n][r] = 0;
}

static Packed allocate_packed(Arena *arena, Size inner, Size columns) {
    return (Packed){inner, columns, allocate_floats(arena, inner * round_up(columns, PANEL))};
}

// Packs `weights`, which are [inner, columns] or, if they are `transposed`, [columns, inner].
static void pack_panels(const Packed *packed, const float *weights, bool transposed) {
    for (Size column = 0; column < packed->columns; column += PANEL) {
        float *panel = packed->panels + column * packed->inner;
        Size width = least(PANEL, packed->columns - column);
        if (width < PANEL) memset(panel, 0, packed->inner * PANEL * sizeof(float));
        if (transposed) {
            transpose(panel, PANEL, weights + column * packed->inner, packed->inner, width, packed->inner);
            continue;
        }
        for (Size k = 0; k < packed->inner; k++)
            SIMD for (Size n = 0; n < width; n++) panel[k * PANEL + n] = weights[k * packed->columns + column + n];
    }
}

// Writes `left` [rows, inner] @ `right` to `out`, or adds it.
static void multiply_packed(Matrix out, Matrix left, Size rows, const Packed *right, bool accumulate) {
    for (Size column = 0; column < right->columns; column += PANEL)
        multiply(&(Matmul){
            .rows = rows, .inner = right->inner, .columns = least(PANEL, round_up(right->columns - column, LANES)),
            .left = left.first, .left_row = left.stride, .left_inner = 1,
            .right = right->panels + column * right->inner, .right_stride = PANEL,
            .out = out.first + column, .out_stride = out.stride, .accumulate = accumulate,
        });
}
