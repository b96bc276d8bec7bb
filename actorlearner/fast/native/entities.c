// Gathers the entities that a block's rows have into full blocks of their own, so the padding costs next to nothing.

// One block of entities after the other.
typedef struct {
    Rows rows;          // whose indices count the floats of the observations, from a row's start to an entity's shift
    Size owner[BLOCK];  // the row that each belongs to
    Size slot[BLOCK];   // its place in that row's set
    Size number;        // of this block
    Size row, entity;   // where the search goes on
} Entities;

// `inputs` are those of the first entity.
static bool entities_fit(const Set *set, const Inputs *inputs) {
    if (set->capacity < 1 || set->first_column < 0 || set->entity_columns < 1) return false;
    if (set->first_column + set->capacity * set->entity_columns > inputs->columns) return false;
    return all_below(inputs->source, inputs->features, 1, set->first_column + set->entity_columns);
}

// Moves on to the next block of entities, and returns whether there is one.
static bool next_entities(Entities *e, const Set *set, const Inputs *inputs, const float *obs, const Rows *rows) {
    const float *present = obs + set->first_column + set->entity_columns - 1;
    Size count = 0;
    while (count < BLOCK && e->row < rows->count) {
        Size shift = rows->index[e->row] * inputs->columns + e->entity * set->entity_columns;
        e->rows.index[count] = shift;
        e->owner[count] = e->row;
        e->slot[count] = e->entity;
        count += present[shift] > 0;
        if (++e->entity == set->capacity) e->entity = 0, e->row++;
    }
    e->number++;
    e->rows.count = count;
    e->rows.width = round_up(count, LANES);
    for (Size n = count; n < e->rows.width; n++) {
        e->rows.index[n] = e->rows.index[count - 1];
        e->owner[n] = e->owner[count - 1];
    }
    return count > 0;
}

#define EACH_ENTITY_BLOCK(e, set, inputs, obs, rows) \
    for (Entities e = {.number = -1}; next_entities(&e, set, inputs, obs, rows);)

// Writes each entity's features to `out`, and after them its row's `count` lines of `context`.
static void read_entities(
    const Inputs *inputs, const float *obs, const Line *context, Size count, Line *out, const Entities *e
) {
    Inputs shifted = *inputs;
    shifted.columns = 1;
    normalise(&shifted, obs, out, &e->rows);
    for (Size f = 0; f < count; f++)
        for (Size n = 0; n < e->rows.width; n++) out[inputs->features + f][n] = context[f][e->owner[n]];
}
