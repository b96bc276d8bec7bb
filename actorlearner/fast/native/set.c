// Encodes and pools the entities of a set. Those that a block's rows have are gathered into full blocks of their own,
// so the padding costs next to nothing.
//
// The tape holds which entity gave each maximum, the tapes of the entities' blocks, and the pooled features.

// The blocks of entities whose tapes are kept. Further ones share one more, and are run again on the way back.
#define KEPT_BLOCKS 32

// One block of entities after the other.
typedef struct {
    Rows rows;          // whose indices count the floats of the observations, from a row's start to an entity's shift
    Size owner[BLOCK];  // the row that each belongs to
    Size number;        // of this block
    Size row, entity;   // where the search goes on
} Entities;

static Needs entity_needs(const Branch *branch) {
    return followed_by(vector_needs(branch), hidden_needs(&branch->set->each, branch->inputs.features));
}

static bool set_fits(const Branch *branch, Size gradient_size) {
    const Set *set = branch->set;
    const Inputs *inputs = &branch->inputs;
    if (!set || set->capacity < 1 || set->first_column < 0 || set->entity_columns < 1) return false;
    if (set->first_column + set->capacity * set->entity_columns > inputs->columns) return false;
    if (!all_below(inputs->source, inputs->features, 1, set->first_column + set->entity_columns)) return false;
    return hidden_fits(&set->each, inputs->features, gradient_size);
}

// Returns how many lines a matrix takes that has `width` floats for each row or entity of a block.
static Size matrix_lines(Size width) { return stride_for(width); }
static Matrix matrix_at(const Line *lines, Size width) { return (Matrix){(float *)lines, stride_for(width)}; }

// Returns where on the tape a block of entities has its own.
static Size entity_tape(const Needs *each, Size number) {
    return matrix_lines(each->outputs) + least(number, KEPT_BLOCKS) * each->tape;
}

static Needs set_needs(const Branch *branch) {
    Needs each = entity_needs(branch);
    Size capacity = branch->set->capacity, outputs = 2 * each.outputs + 1;
    Size tape = entity_tape(&each, capacity - 1) + each.tape + 1 + outputs;
    Size spare = matrix_lines(each.outputs) + matrix_lines(2 * each.outputs) + each.tape;
    return (Needs){outputs, tape, spare, each.work * divide_up(capacity, 2)};
}

// Moves on to the next block of entities, and returns whether there is one.
static bool next_entities(Entities *e, const Branch *branch, const float *obs, const Rows *rows) {
    const Set *set = branch->set;
    const float *present = obs + set->first_column + set->entity_columns - 1;
    Size count = 0;
    while (count < BLOCK && e->row < rows->count) {
        Size shift = rows->index[e->row] * branch->inputs.columns + e->entity * set->entity_columns;
        e->rows.index[count] = shift;
        e->owner[count] = e->row;
        count += present[shift] > 0;
        if (++e->entity == set->capacity) e->entity = 0, e->row++;
    }
    e->number++;
    e->rows.count = count;
    e->rows.width = round_up(count, LANES);
    for (Size r = count; r < e->rows.width; r++) e->rows.index[r] = e->rows.index[count - 1];
    return count > 0;
}

static Line *encode_entities(const Branch *branch, const float *obs, Line *tape, const Entities *entities) {
    Inputs shifted = branch->inputs;
    shifted.columns = 1;
    normalise(&shifted, obs, tape, &entities->rows);
    return hidden_forward(&branch->set->each, tape, &entities->rows);
}

// Adds an entity to its row's `pool`, which is `width` sums and then `width` maxima. It is the row's entity `number`.
static void pool_entity(float *pool, float *winners, const float *entity, float number, Size width) {
    float *maxima = pool + width;
    if (number == 0) {
        SIMD for (Size f = 0; f < width; f++) pool[f] = maxima[f] = entity[f], winners[f] = 0;
        return;
    }
    SIMD for (Size f = 0; f < width; f++) {
        pool[f] += entity[f];
        winners[f] = entity[f] > maxima[f] ? number : winners[f];
        maxima[f] = at_least(maxima[f], entity[f]);
    }
}

static void set_forward(const Branch *branch, const float *obs, Line *tape, Scratch *scratch, const Rows *rows) {
    const Needs each = entity_needs(branch), all = set_needs(branch);
    const Size width = each.outputs;
    Matrix winners = matrix_at(tape, width), encoded = matrix_at(scratch->spare, width);
    Matrix pools = matrix_at(scratch->spare + matrix_lines(width), 2 * width);
    Line *pooled = tape + all.tape - all.outputs;
    float *counts = memset(pooled[-1], 0, sizeof(Line));
    for (Entities e = {.number = -1}; next_entities(&e, branch, obs, rows);) {
        lines_to_rows(encoded, encode_entities(branch, obs, tape + entity_tape(&each, e.number), &e), width, &e.rows);
        for (Size n = 0; n < e.rows.count; n++) {
            Size r = e.owner[n];
            pool_entity(row_of(pools, r), row_of(winners, r), row_of(encoded, n), counts[r]++, width);
        }
    }
    for (Size r = 0; r < rows->count; r++)
        if (counts[r] == 0) memset(row_of(pools, r), 0, 2 * width * sizeof(float));
    rows_to_lines(pooled, 2 * width, pools, rows);
    for (Size f = 0; f < width; f++) EACH_ROW(r, rows) pooled[f][r] /= at_least(counts[r], 1);
    EACH_ROW(r, rows) pooled[2 * width][r] = logarithm(1 + counts[r]);
}

// Of entities that tie for a maximum, the first gets its gradient. Torch splits it, which sums to the same for the
// weights, since such entities are equal or their activation is flat.
static void set_backward(
    const Branch *branch, const float *obs, const Line *tape, Line *d_tape, float *gradient, Scratch *scratch,
    const Rows *rows
) {
    const Needs each = entity_needs(branch), all = set_needs(branch);
    const Size width = each.outputs;
    Matrix winners = matrix_at(tape, width), d_encoded = matrix_at(scratch->spare, width);
    Matrix d_pools = matrix_at(scratch->spare + matrix_lines(width), 2 * width);
    Line *again = scratch->spare + all.spare - each.tape, *d_pooled = d_tape + all.tape - all.outputs;
    const float *counts = tape[all.tape - all.outputs - 1];
    Line seen = {0};
    for (Size f = 0; f < width; f++) EACH_ROW(r, rows) d_pooled[f][r] /= at_least(counts[r], 1);
    lines_to_rows(d_pools, d_pooled, 2 * width, rows);
    for (Entities e = {.number = -1}; next_entities(&e, branch, obs, rows);) {
        for (Size n = 0; n < e.rows.count; n++) {
            const float *d_pool = row_of(d_pools, e.owner[n]), *winner = row_of(winners, e.owner[n]);
            float *d_entity = row_of(d_encoded, n), number = seen[e.owner[n]]++;
            SIMD for (Size f = 0; f < width; f++) {
                float d_maximum = d_pool[width + f];
                d_entity[f] = d_pool[f] + (winner[f] == number ? d_maximum : 0.0f);
            }
        }
        if (e.number >= KEPT_BLOCKS) encode_entities(branch, obs, again, &e);
        const Line *own = e.number < KEPT_BLOCKS ? tape + entity_tape(&each, e.number) : again;
        rows_to_lines(d_tape + each.tape - width, width, d_encoded, &e.rows);
        hidden_backward(&branch->set->each, own, d_tape, false, gradient, scratch, &e.rows);
    }
}
