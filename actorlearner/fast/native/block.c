// Which rows of a batch a block holds.

#define BLOCK 64

// One feature of a block. A block is an array of these.
typedef float Line[BLOCK];

typedef struct {
    Size count;
    Size width;  // `count` rounded up to whole vectors; the padding repeats the last row, and must get no weight
    Size index[BLOCK];
} Rows;

#define EACH_ROW(r, rows) SIMD for (Size r = 0; r < (rows)->width; r++)

static Line *allocate_lines(Arena *arena, Size count) { return allocate(arena, count, sizeof(Line)); }

// Returns how many lines have room for `count` floats.
static Size lines_for(Size count) { return divide_up(count, BLOCK); }

// Selects block `number` of `total` rows, which are those in `order` or, if that is NULL, those from `first` on.
static void select_rows(Rows *rows, const int64_t *order, Size first, Size total, Size number) {
    Size start = number * BLOCK;
    rows->count = least(BLOCK, total - start);
    rows->width = round_up(rows->count, LANES);
    for (Size r = 0; r < rows->width; r++) {
        Size place = start + least(r, rows->count - 1);
        rows->index[r] = order ? order[place] : first + place;
    }
}

// Reads one column of a row-major array with `stride` columns.
static void gather(Line out, const float *column, Size stride, const Rows *rows) {
    for (Size r = 0; r < rows->width; r++) out[r] = column[rows->index[r] * stride];
}

static void scatter(float *column, Size stride, const Line line, const Rows *rows) {
    for (Size r = 0; r < rows->count; r++) column[rows->index[r] * stride] = line[r];
}

static void copy_lines(Line *to, const Line *from, Size count, const Rows *rows) {
    for (Size n = 0; n < count; n++) EACH_ROW(r, rows) to[n][r] = from[n][r];
}

static void add_lines(Line *to, const Line *from, Size count, const Rows *rows) {
    for (Size n = 0; n < count; n++) EACH_ROW(r, rows) to[n][r] += from[n][r];
}

static bool all_below(const int64_t *values, Size count, Size stride, Size limit) {
    bool inside = true;
    for (Size n = 0; n < count; n++) inside &= (uint64_t)values[n * stride] < (uint64_t)limit;
    return inside;
}
