// How a network's work is split between threads: by tower, and then into shards of the batch.

// Threads pay only above these many multiply-adds of a forward pass: for each part of a step, and in the whole call.
#define LEAST_PART_WORK 200000
#define LEAST_CALL_WORK 8000000

typedef struct {
    Size roles;  // 2 if the policy's tower and the critic's have threads of their own
    Size shards;
} Split;

// Returns how many threads pay for so many `steps`, each of which is so much `work` and has at most so many `parts`.
static Size threads_for(Size offered, Size work, Size parts, Size steps) {
    if (work * steps < LEAST_CALL_WORK) return 1;
    return most(1, least(least(offered, MOST_THREADS), least(parts, work / LEAST_PART_WORK)));
}

// Splits `steps` passes, each on so many `sequences` of this `length`.
static Split split_for(const Network *network, Size offered, Size length, Size sequences, Size steps) {
    Size parts = (is_recurrent(network) ? sequences : divide_up(sequences, BLOCK)) * network->tower_count;
    Size threads = threads_for(offered, network_needs(network).work * length * sequences, parts, steps);
    Size roles = least(threads, network->tower_count);
    return (Split){roles, threads / roles};
}

static Size split_threads(Split split) { return split.roles * split.shards; }
static Size shard_of(Split split, Size part) { return part % split.shards; }
static int role_of(Split split, Size part) { return split.roles == 1 ? BOTH : part < split.shards ? POLICY : VALUE; }
