// What every whole update shares: threads, the gradient, and the step that applies it.
//
// A batch's blocks are cut into shards, each with a gradient of its own. Those are summed in a fixed order, so that a
// run gives the same bits every time.

typedef struct {
    Team team;
    Arena arena;
    const Optimiser *optimiser;
    Size shards;
    float *gradients[MOST_THREADS];  // [optimiser.size] for each shard, and zero between steps
    double squares[MOST_THREADS];    // of each part of the summed gradient
    float factor;                    // of the step that is being applied; 0 drops it
    uint64_t float_mode;
} Trainer;

static void trainer_start(Trainer *trainer, const Optimiser *optimiser, Size threads, Size shards) {
    trainer->arena = (Arena){0};
    trainer->optimiser = optimiser;
    trainer->shards = shards;
    for (Size shard = 0; shard < shards; shard++)
        trainer->gradients[shard] = allocate_zeros(&trainer->arena, optimiser->size);
    trainer->float_mode = flush_denormals();
    team_start(&trainer->team, threads);
}

static void trainer_stop(Trainer *trainer) {
    team_stop(&trainer->team);
    set_float_mode(trainer->float_mode);
    release(&trainer->arena);
}

// Loops over the blocks of `count` rows that belong to one shard.
#define EACH_BLOCK(block, count, shard, shards) EACH_GROUP(block, count, BLOCK, shard, shards)

static Size gradient_start(const Trainer *trainer, Size part) {
    return part_start(trainer->optimiser->size, part, trainer->team.size);
}

static void sum_shards(void *context, Size part) {
    Trainer *trainer = context;
    Size start = gradient_start(trainer, part), stop = gradient_start(trainer, part + 1);
    float *total = trainer->gradients[0];
    for (Size shard = 1; shard < trainer->shards; shard++) {
        float *own = trainer->gradients[shard];
        SIMD for (Size n = start; n < stop; n++) total[n] += own[n], own[n] = 0;
    }
    trainer->squares[part] = sum_of_squares(total + start, stop - start);
}

static void apply_part(void *context, Size part) {
    Trainer *trainer = context;
    Size start = gradient_start(trainer, part), stop = gradient_start(trainer, part + 1);
    if (trainer->factor) apply_gradient(trainer->optimiser, trainer->gradients[0], trainer->factor, start, stop);
    memset(trainer->gradients[0] + start, 0, (stop - start) * sizeof(float));
}

// Sums the gradient over shards and ranks, clips it, applies it unless its `norm` is not finite, and clears it.
static int trainer_step(Trainer *trainer, double *norm) {
    const Optimiser *optimiser = trainer->optimiser;
    double squares = 0;
    team_run(&trainer->team, sum_shards, trainer);
    for (Size part = 0; part < trainer->team.size; part++) squares += trainer->squares[part];
    if (optimiser->all_reduce) {
        if (!optimiser->all_reduce(trainer->gradients[0], optimiser->size, false)) return INTERRUPTED;
        squares = sum_of_squares(trainer->gradients[0], optimiser->size);
    }
    *norm = sqrt(squares);
    trainer->factor = isfinite(*norm) ? clip_factor(optimiser, *norm) : 0;
    if (trainer->factor) count_step(optimiser);
    team_run(&trainer->team, apply_part, trainer);
    return OK;
}
