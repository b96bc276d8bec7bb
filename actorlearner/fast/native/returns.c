// GAE and V-trace, as in returns.py. GAE is V-trace with every importance weight at 1.

// Writes the objective's targets and advantages. `next_values` and `log_probs` are [length, slots], and `errors` is
// [slots] of scratch memory.
static void estimate_returns(
    const ActorCriticUpdate *call, const float *next_values, const float *log_probs, float *errors
) {
    const Objective *objective = &call->objective;
    const float *values = objective->old_values, *behaviour = objective->behaviour, *reward = call->reward;
    const uint8_t *terminated = (const uint8_t *)call->terminated, *truncated = (const uint8_t *)call->truncated;
    float *targets = objective->targets, *advantages = objective->advantages;
    const float *discounts = call->discounts;
    float lam = call->lam;
    float rho_max = call->estimator == VTRACE ? call->rho_max : 1, c_max = call->estimator == VTRACE ? call->c_max : 1;
    float rho_min = call->estimator == VTRACE ? 0 : 1;
    // A clipped surrogate's ratio is to the behaviour policy, so its advantages must not be weighted as well.
    float weighted = objective->surrogate == POLICY_GRADIENT;
    Size slots = call->slots;
    memset(errors, 0, slots * sizeof(float));
    for (Size t = call->length - 1; t >= 0; t--) {
        const uint8_t *next_valid = (const uint8_t *)call->valid + least(t + 1, call->length - 1) * slots;
        SIMD for (Size b = 0; b < slots; b++) {
            Size n = t * slots + b;
            float ratio = at_least(exponential(log_probs[n] - behaviour[n]), rho_min);
            float rho = at_most(ratio, rho_max), next_value = next_values[n], gamma = discounts[n];
            float delta = reward[n] + gamma * (terminated[n] ? 0.0f : next_value) - values[n];
            float ahead = gamma * lam * (float)(next_valid[b] & ~(terminated[n] | truncated[n])) * errors[b];
            errors[b] = rho * delta + at_most(ratio, c_max) * ahead;
            targets[n] = values[n] + errors[b];
            advantages[n] = (weighted ? rho : 1.0f) * (delta + ahead);
        }
    }
}

// The rewards and ends of sampled windows of up to `steps` steps.
typedef struct {
    Size count, steps;
    const float *rewards;    // [steps, count]
    const float *discounts;  // [steps, count]
    const bool *last;        // [steps, count]
    const bool *terminated;  // [count]
} Windows;

static float n_step_target(const Windows *windows, Size n, float bootstrap) {
    float target = 0, discount = 1;
    for (Size step = 0; step < windows->steps; step++) {
        target += discount * windows->rewards[step * windows->count + n];
        discount *= windows->discounts[step * windows->count + n];
        if (windows->last[step * windows->count + n]) break;
    }
    return windows->terminated[n] ? target : target + discount * bootstrap;
}
