// The steps that a network is run on, and the groups of them that one pass takes.
//
// A group is a few whole sequences, which a core runs side by side. Without a core each step is a sequence of its own,
// and a group is one block.

#define MOST_SEQUENCES 12  // of a group: with more, a step is no faster for each row, and the tape leaves the cache

// Any pointer but `obs` may be NULL: what would be read is then zero, and what would be written is not wanted.
typedef struct {
    Size length, slots;
    Size state_size;
    const float *obs;    // [length, slots, columns]
    const bool *resets;  // [length, slots] the steps after which the state is cleared
    const float *state;  // [slots, state_size]
    float *next_state;   // [slots, state_size]
    float *d_state;      // [slots, state_size] of the next state, which becomes that of the first
} Batch;

// Its rows are the first step of each sequence, then the second step of each, and so on.
typedef struct {
    const Batch *batch;
    Size count;
    Size slot[BLOCK];
} Group;

// Returns how many of `count` sequences make a group, such that each of the `shards` gets as many groups.
static Size group_size(bool recurrent, Size count, Size shards) {
    if (!recurrent) return BLOCK;
    return count ? divide_up(count, shards * divide_up(count, shards * MOST_SEQUENCES)) : 1;
}

// Loops over the numbers of the groups, of `size` among `count` sequences, that belong to one shard.
#define EACH_GROUP(number, count, size, shard, shards)                   \
    for (Size number = part_start(divide_up(count, size), shard, shards); \
         number < part_start(divide_up(count, size), (shard) + 1, shards); number++)

// Selects up to `size` of `total` slots from place `start` on, in `order` or, if that is NULL, as they come.
static void select_group(Group *group, const Batch *batch, const int64_t *order, Size total, Size start, Size size) {
    group->batch = batch;
    group->count = least(size, total - start);
    for (Size s = 0; s < group->count; s++) group->slot[s] = order ? order[start + s] : start + s;
}

static Size group_rows(const Group *group) { return group->count * group->batch->length; }

// Selects a block of the group's rows, as indices of the batch's steps. Returns false if it has no such block.
static bool select_steps(Rows *rows, const Group *group, Size block) {
    Size start = block * BLOCK;
    rows->count = least(BLOCK, group_rows(group) - start);
    if (rows->count < 1) return false;
    rows->width = round_up(rows->count, LANES);
    for (Size r = 0, t = start / group->count, s = start % group->count; r < rows->count; r++) {
        rows->index[r] = t * group->batch->slots + group->slot[s];
        if (++s == group->count) s = 0, t++;
    }
    for (Size r = rows->count; r < rows->width; r++) rows->index[r] = rows->index[rows->count - 1];
    return true;
}

// Loops over the blocks of a group, with `rows` selecting each.
#define EACH_STEP_BLOCK(block, rows, group) for (Size block = 0; select_steps(rows, group, block); block++)

static bool resets_after(const Group *group, Size t, Size s) {
    const Batch *batch = group->batch;
    return batch->resets && batch->resets[t * batch->slots + group->slot[s]];
}
