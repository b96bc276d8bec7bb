// The actor-critic loss of a block, and its gradient with respect to the network's outputs.

#define LARGEST_LOG_RATIO 20.0f

// What the rows of one gradient step, on all ranks, have in common.
typedef struct {
    float share;           // of each counted row in the mean
    float centre, factor;  // that standardise the advantages
    float entropy_coef;
    double variance[2];  // the objective's, once this step has been taken
} Scaling;

static bool objective_fits(const Objective *objective) { return head_fits(&objective->head) && objective->steps > 0; }

static Actions actions_of(const Objective *o) { return (Actions){o->discrete, o->continuous, o->mask}; }

// Measures the rows `order` [count], or the first `count` if that is NULL. Returns false if the ranks could not agree.
static bool measure_scaling(
    Scaling *scaling, const Objective *o, const int64_t *order, Size count, AllReduce all_reduce
) {
    double counted = 0, sum = 0, squares = 0, target_squares = 0;
    for (Size place = 0; place < count; place++) {
        Size n = order ? order[place] : place;
        double weight = o->counted[n], advantage = o->advantages[n], target = o->targets[n];
        counted += weight;
        sum += weight * advantage;
        squares += weight * advantage * advantage;
        target_squares += weight * target * target;
    }
    double sums[] = {counted, sum, squares, target_squares};
    if (all_reduce && !all_reduce(sums, 4, true)) return false;
    double share = 1 / fmax(sums[0], 1), mean = sums[1] * share;
    double variance = (sums[2] * share - mean * mean) / fmax(1 - share, 0.5);
    double floor = (double)o->advantage_floor * o->advantage_floor * sums[3] * share;
    *scaling = (Scaling){share, 0, 1, o->entropy_coef, {o->variance[0], o->variance[1]}};
    if (!o->normalise_advantages) return true;
    double *running = scaling->variance;
    if (isfinite(variance)) {
        running[0] += 1;
        running[1] += (fmax(variance, 0) - running[1]) / fmin(running[0], o->variance_memory);
    }
    double spread = sqrt(running[1]) + 1e-8, divisor = sqrt(fmax(running[1], floor)) + 1e-8;
    scaling->centre = mean;
    scaling->factor = 1 / divisor;
    scaling->entropy_coef *= spread / divisor;
    return true;
}

static void keep_variance(const Objective *o, const Scaling *scaling) {
    memcpy(o->variance, scaling->variance, sizeof scaling->variance);
}

static void gather_shares(Line shares, const Objective *o, const Scaling *scaling, const Rows *rows) {
    for (Size r = 0; r < rows->count; r++) shares[r] = scaling->share * o->counted[rows->index[r]];
    for (Size r = rows->count; r < rows->width; r++) shares[r] = 0;
}

// Writes `dy` [logits + means], and adds to `d_log_std` and to `figures`.
static void policy_loss(
    const Objective *o, const Scaling *scaling, const Line *outputs, Score *score, Line *dy, float *d_log_std,
    double *figures, const Rows *rows
) {
    Line shares, behaviour, advantages, d_log_prob, d_entropy;
    Actions actions = actions_of(o);
    head_score(&o->head, outputs, &actions, score, rows);
    gather_shares(shares, o, scaling, rows);
    gather(behaviour, o->behaviour, 1, rows);
    gather(advantages, o->advantages, 1, rows);
    float clipping = o->surrogate == CLIPPED, clip = o->clip, entropy_coef = scaling->entropy_coef;
    float centre = scaling->centre, factor = scaling->factor, loss = 0, entropy = 0, kl = 0, clipped = 0;
    SIMD_SUM(loss, entropy, kl, clipped) for (Size r = 0; r < rows->width; r++) {
        float advantage = (advantages[r] - centre) * factor;
        float log_prob = score->log_prob[r], log_ratio = log_prob - behaviour[r];
        float ratio = exponential(at_most(log_ratio, LARGEST_LOG_RATIO));
        float unclipped = ratio * advantage, limited = clamp(ratio, 1 - clip, 1 + clip) * advantage;
        float clipped_slope = (limited < unclipped) | (log_ratio > LARGEST_LOG_RATIO) ? 0.0f : unclipped;
        loss -= shares[r] * (clipping ? at_most(unclipped, limited) : log_prob * advantage);
        d_log_prob[r] = -shares[r] * (clipping ? clipped_slope : advantage);
        entropy += shares[r] * score->entropy[r];
        d_entropy[r] = -shares[r] * entropy_coef;
        kl += shares[r] * (ratio - 1 - log_ratio);
        clipped += shares[r] * (fabsf(ratio - 1) > clip ? 1.0f : 0.0f);
    }
    head_backward(&o->head, score, o->mask, d_log_prob, d_entropy, dy, d_log_std, rows);
    figures[POLICY_LOSS] += loss;
    figures[ENTROPY] += entropy;
    figures[APPROXIMATE_KL] += kl;
    figures[CLIP_FRACTION] += clipped;
}

// Writes the gradient of `values`, and adds to `figures`.
static void value_loss(
    const Objective *o, const Scaling *scaling, const Line values, Line d_values, double *figures, const Rows *rows
) {
    Line shares, old, targets;
    gather_shares(shares, o, scaling, rows);
    gather(old, o->old_values, 1, rows);
    gather(targets, o->targets, 1, rows);
    float clip = o->value_clip, coef = o->value_coef, loss = 0;
    SIMD_SUM(loss) for (Size r = 0; r < rows->width; r++) {
        float moved = values[r] - old[r];
        float error = (fabsf(moved) > clip ? old[r] + clamp(moved, -clip, clip) : values[r]) - targets[r];
        loss += shares[r] * error * error;
        d_values[r] = fabsf(moved) > clip ? 0.0f : 2 * coef * shares[r] * error;
    }
    figures[VALUE_LOSS] += loss;
}

// Sums over the ranks the two figures that they must agree on.
static bool all_reduce_kl(double *figures, AllReduce all_reduce) {
    return !all_reduce || all_reduce(figures + APPROXIMATE_KL, 2, true);
}

static void loss_of_outputs(const MinibatchLoss *call, const Scaling *scaling, Score *score, Line *y, Line *dy) {
    const Objective *o = &call->objective;
    Size value = head_outputs(&o->head);
    for (Size block = 0; block * BLOCK < call->count; block++) {
        Rows rows, places;  // in the objective's steps, and in the minibatch
        select_rows(&rows, call->index, 0, call->count, block);
        select_rows(&places, NULL, 0, call->count, block);
        for (Size j = 0; j < value; j++) gather(y[j], call->outputs + j * call->count, 1, &places);
        gather(y[value], call->values, 1, &places);
        policy_loss(o, scaling, y, score, dy, call->log_std_gradient, call->figures, &rows);
        value_loss(o, scaling, y[value], dy[value], call->figures, &rows);
        for (Size j = 0; j <= value; j++) scatter(call->gradient + j * call->count, 1, dy[j], &places);
    }
}

int minibatch_loss(const MinibatchLoss *call) {
    const Objective *o = &call->objective;
    if (!objective_fits(o)) return BAD_SHAPE;
    if (!all_below(call->index, call->count, 1, o->steps)) return BAD_INDEX;
    for (Size n = 0; o->head.choices && n < call->count; n++)
        if (!actions_in_range(&o->head, o->discrete + call->index[n] * o->head.choices, 1)) return BAD_ACTION;
    Scaling scaling;
    if (!measure_scaling(&scaling, o, call->index, call->count, call->all_reduce)) return INTERRUPTED;
    Arena arena = {0};
    Score score;
    score_allocate(&score, &arena, &o->head);
    Line *y = allocate_lines(&arena, head_outputs(&o->head) + 1);
    Line *dy = allocate_lines(&arena, head_outputs(&o->head) + 1);
    for (Size m = 0; m < o->head.means; m++) call->log_std_gradient[m] = 0;
    memset(call->figures, 0, FIGURES * sizeof(double));
    uint64_t mode = flush_denormals();
    if (!arena.failed) loss_of_outputs(call, &scaling, &score, y, dy);
    set_float_mode(mode);
    release(&arena);
    if (arena.failed) return NO_MEMORY;
    if (!all_reduce_kl(call->figures, call->all_reduce)) return INTERRUPTED;
    if (!(call->figures[APPROXIMATE_KL] > call->kl_limit)) keep_variance(o, &scaling);
    return OK;
}
