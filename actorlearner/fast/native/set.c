// Encodes and pools the entities of a set.
//
// The tape holds which entity gave each maximum and each runner-up, the tapes of the entities' blocks, the context, the
// counts, and the pooled features.

// The blocks of entities whose tapes are kept. Further ones share one more, and are run again on the way back.
#define KEPT_BLOCKS 32

static Size context_size(const Set *set) { return set->context ? set->context->features : 0; }

// Returns how many of the largest values of each feature are pooled.
static Size ranks_of(const Set *set) { return 1 + set->runners_up; }

static Needs entity_needs(const Branch *branch) {
    Size inputs = branch->inputs.features + context_size(branch->set);
    return followed_by((Needs){.outputs = inputs, .tape = inputs}, hidden_needs(&branch->set->each, inputs));
}

static bool set_fits(const Branch *branch, Size gradient_size) {
    const Set *set = branch->set;
    if (!set || !entities_fit(set, &branch->inputs)) return false;
    if (set->context && (set->context->columns != branch->inputs.columns || !inputs_fit(set->context))) return false;
    return hidden_fits(&set->each, branch->inputs.features + context_size(set), gradient_size);
}

// Returns how many lines a matrix takes that has `width` floats for each row or entity of a block.
static Size matrix_lines(Size width) { return stride_for(width); }
static Matrix matrix_at(const Line *lines, Size width) { return (Matrix){(float *)lines, stride_for(width)}; }

// Returns where on the tape a block of entities has its own.
static Size entity_tape(const Set *set, const Needs *each, Size number) {
    return matrix_lines(ranks_of(set) * each->outputs) + least(number, KEPT_BLOCKS) * each->tape;
}

static Needs set_needs(const Branch *branch) {
    const Set *set = branch->set;
    Needs each = entity_needs(branch);
    Size outputs = (1 + ranks_of(set)) * each.outputs + 1;
    Size tape = entity_tape(set, &each, set->capacity - 1) + each.tape + context_size(set) + 1 + outputs;
    Size spare = matrix_lines(each.outputs) + matrix_lines(outputs - 1) + each.tape;
    return (Needs){outputs, tape, spare, each.work * divide_up(set->capacity, 2)};
}

static Line *encode_entities(
    const Branch *branch, const float *obs, const Line *context, Line *tape, const Entities *entities
) {
    read_entities(&branch->inputs, obs, context, context_size(branch->set), tape, entities);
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

// Lets the loser between an entity and the maximum so far compete for the second place, which follows the first.
static void pool_runner_up(float *maxima, float *winners, const float *entity, float number, Size width) {
    float *seconds = maxima + width, *second_winners = winners + width;
    if (number == 0) {
        SIMD for (Size f = 0; f < width; f++) seconds[f] = 0, second_winners[f] = -1;
        return;
    }
    SIMD for (Size f = 0; f < width; f++) {
        float first = maxima[f], second = seconds[f], first_winner = winners[f], second_winner = second_winners[f];
        float loser = entity[f] > first ? first : entity[f], who = entity[f] > first ? first_winner : number;
        second = number == 1 ? -INFINITY : second;
        second_winners[f] = loser > second ? who : second_winner;
        seconds[f] = at_least(second, loser);
    }
}

static void set_forward(const Branch *branch, const float *obs, Line *tape, Scratch *scratch, const Rows *rows) {
    const Set *set = branch->set;
    const Needs each = entity_needs(branch), all = set_needs(branch);
    const Size width = each.outputs, pool_size = all.outputs - 1;
    Matrix winners = matrix_at(tape, ranks_of(set) * width), encoded = matrix_at(scratch->spare, width);
    Matrix pools = matrix_at(scratch->spare + matrix_lines(width), pool_size);
    Line *pooled = tape + all.tape - all.outputs, *context = pooled - 1 - context_size(set);
    float *counts = memset(pooled[-1], 0, sizeof(Line));
    if (set->context) normalise(set->context, obs, context, rows);
    EACH_ENTITY_BLOCK(e, set, &branch->inputs, obs, rows) {
        Line *own = tape + entity_tape(set, &each, e.number);
        lines_to_rows(encoded, encode_entities(branch, obs, context, own, &e), width, &e.rows);
        for (Size n = 0; n < e.rows.count; n++) {
            Size r = e.owner[n];
            float *pool = row_of(pools, r), *entity = row_of(encoded, n);
            if (set->runners_up) pool_runner_up(pool + width, row_of(winners, r), entity, counts[r], width);
            pool_entity(pool, row_of(winners, r), entity, counts[r]++, width);
        }
    }
    for (Size r = 0; r < rows->count; r++)
        if (counts[r] == 0) memset(row_of(pools, r), 0, pool_size * sizeof(float));
    rows_to_lines(pooled, pool_size, pools, rows);
    for (Size f = 0; f < width; f++) EACH_ROW(r, rows) pooled[f][r] /= at_least(counts[r], 1);
    EACH_ROW(r, rows) pooled[pool_size][r] = logarithm(1 + counts[r]);
}

// Of entities that tie for a maximum, the first gets its gradient. Another choice would sum to the same for the
// weights, since such entities are equal or their activation is flat.
static void set_backward(
    const Branch *branch, const float *obs, const Line *tape, Line *d_tape, float *gradient, Scratch *scratch,
    const Rows *rows
) {
    const Set *set = branch->set;
    const Needs each = entity_needs(branch), all = set_needs(branch);
    const Size width = each.outputs, pool_size = all.outputs - 1;
    Matrix winners = matrix_at(tape, ranks_of(set) * width), d_encoded = matrix_at(scratch->spare, width);
    Matrix d_pools = matrix_at(scratch->spare + matrix_lines(width), pool_size);
    Line *again = scratch->spare + all.spare - each.tape, *d_pooled = d_tape + all.tape - all.outputs;
    const Line *counts = tape + all.tape - all.outputs - 1, *context = counts - context_size(set);
    Line seen = {0};
    for (Size f = 0; f < width; f++) EACH_ROW(r, rows) d_pooled[f][r] /= at_least((*counts)[r], 1);
    lines_to_rows(d_pools, d_pooled, pool_size, rows);
    EACH_ENTITY_BLOCK(e, set, &branch->inputs, obs, rows) {
        for (Size n = 0; n < e.rows.count; n++) {
            const float *d_pool = row_of(d_pools, e.owner[n]), *winner = row_of(winners, e.owner[n]);
            float *d_entity = row_of(d_encoded, n), number = seen[e.owner[n]]++;
            SIMD for (Size f = 0; f < width; f++) d_entity[f] = d_pool[f];
            for (Size at = 0; at < ranks_of(set) * width; at += width) SIMD for (Size f = 0; f < width; f++) {
                float d_ranked = d_pool[width + at + f];
                d_entity[f] += winner[at + f] == number ? d_ranked : 0.0f;
            }
        }
        if (e.number >= KEPT_BLOCKS) encode_entities(branch, obs, context, again, &e);
        const Line *own = e.number < KEPT_BLOCKS ? tape + entity_tape(set, &each, e.number) : again;
        rows_to_lines(d_tape + each.tape - width, width, d_encoded, &e.rows);
        hidden_backward(&set->each, own, d_tape, false, gradient, scratch, &e.rows);
    }
}
