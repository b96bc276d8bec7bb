// Clipping, and the update rules of torch.optim's Adam, AdamW and RMSprop.

static bool optimiser_fits(const Optimiser *optimiser) {
    Size size = 0;
    for (Size n = 0; n < optimiser->count; n++) {
        if (optimiser->rule != RMSPROP && !optimiser->parameters[n].first) return false;
        size += optimiser->parameters[n].size;
    }
    return size == optimiser->size && size > 0;
}

// Returns what the gradient is multiplied by.
static float clip_factor(const Optimiser *optimiser, double norm) {
    return norm > optimiser->max_norm ? (float)(optimiser->max_norm / norm) : 1.0f;
}

static void count_step(const Optimiser *optimiser) {
    for (Size n = 0; n < optimiser->count; n++) *optimiser->parameters[n].step += 1;
}

// Updates a parameter from `start` to `stop`. `corrections` are 1 - beta ^ step, for both moments.
static void adam(
    const Optimiser *o, const Parameter *p, const float *gradient, float factor, const double corrections[2],
    Size start, Size stop
) {
    float *values = p->values, *first = p->first, *second = p->second;
    float coupled = o->rule == ADAM ? o->weight_decay : 0, kept = o->rule == ADAMW ? 1 - o->lr * o->weight_decay : 1;
    float new1 = 1 - o->beta1, new2 = 1 - o->beta2, beta2 = o->beta2, eps = o->eps;
    float rate = o->lr / corrections[0], unbias = 1 / sqrt(corrections[1]);
    SIMD for (Size n = start; n < stop; n++) {
        float g = gradient[n] * factor + coupled * values[n];
        float mean = first[n] + new1 * (g - first[n]);
        float square = beta2 * second[n] + new2 * g * g;
        values[n] = kept * values[n] - rate * mean / (sqrtf(square) * unbias + eps);
        first[n] = mean;
        second[n] = square;
    }
}

static void rmsprop(
    const Optimiser *o, const Parameter *p, const float *gradient, float factor, Size start, Size stop
) {
    float *values = p->values, *second = p->second;
    float coupled = o->weight_decay, alpha = o->beta2, fresh = 1 - o->beta2, eps = o->eps, rate = o->lr;
    SIMD for (Size n = start; n < stop; n++) {
        float g = gradient[n] * factor + coupled * values[n];
        float square = alpha * second[n] + fresh * g * g;
        values[n] -= rate * g / (sqrtf(square) + eps);
        second[n] = square;
    }
}

// Applies the flat gradient from `start` to `stop`, times `factor`. The step must have been counted.
static void apply_gradient(const Optimiser *optimiser, const float *gradient, float factor, Size start, Size stop) {
    double step = -1, corrections[2] = {1, 1};
    for (Size n = 0, at = 0; n < optimiser->count; at += optimiser->parameters[n++].size) {
        const Parameter *parameter = &optimiser->parameters[n];
        Size from = most(start - at, 0), to = least(stop - at, parameter->size);
        if (from >= to) continue;
        if (*parameter->step != step) {
            step = *parameter->step;
            corrections[0] = 1 - pow(optimiser->beta1, step);
            corrections[1] = 1 - pow(optimiser->beta2, step);
        }
        if (optimiser->rule == RMSPROP) rmsprop(optimiser, parameter, gradient + at, factor, from, to);
        else adam(optimiser, parameter, gradient + at, factor, corrections, from, to);
    }
}

// A gradient that is not finite is skipped, and its norm tells the caller so.
int optimiser_step(const OptimiserStep *call) {
    const Optimiser *optimiser = &call->optimiser;
    if (!optimiser_fits(optimiser)) return BAD_SHAPE;
    if (optimiser->all_reduce && !optimiser->all_reduce(call->gradient, optimiser->size, false)) return INTERRUPTED;
    uint64_t mode = flush_denormals();
    *call->norm = sqrt(sum_of_squares(call->gradient, optimiser->size));
    if (isfinite(*call->norm)) {
        count_step(optimiser);
        apply_gradient(optimiser, call->gradient, clip_factor(optimiser, *call->norm), 0, optimiser->size);
    }
    set_float_mode(mode);
    return OK;
}
