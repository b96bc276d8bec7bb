// A Gaussian whose draws are squashed by tanh: acting with it, and its draws and their gradients for learning.

#define LOG_2 0.693147181f
#define LARGEST_SQUASHED 0.999999f  // an action is scored as if it were no nearer to a bound

static bool squashed_fits(const SquashedPolicy *policy, Size gradient_size) {
    const Inputs *inputs = &policy->inputs;
    if (!inputs_fit(inputs)) return false;
    if (!mlp_fits(&policy->mlp, inputs->features, gradient_size)) return false;
    return mlp_outputs(&policy->mlp) == 2 * policy->actions + 1;
}

INLINE float squashed_log_std(const SquashedPolicy *policy, float output) {
    return clamp(output + policy->log_std_offset, policy->log_std_min, policy->log_std_max);
}

// Returns the log-density of tanh(`unsquashed`), which lies `noise` standard deviations from its mean.
INLINE float squashed_log_density(float unsquashed, float noise, float log_std) {
    float size = fabsf(unsquashed);
    float log_slope = 2 * (LOG_2 - size - logarithm(1 + exponential(-2 * size)));
    return -0.5f * noise * noise - log_std - LOG_ROOT_2PI - log_slope;
}

// Writes `actions` [n] and their log-probability, given the network's `outputs` [2 n] and standard `noise` [n].
static void squash(
    const SquashedPolicy *policy, const Line *outputs, const Line *noise, Line *actions, Line log_prob, const Rows *rows
) {
    EACH_ROW(r, rows) log_prob[r] = 0;
    for (Size a = 0, count = policy->actions; a < count; a++) EACH_ROW(r, rows) {
        float log_std = squashed_log_std(policy, outputs[count + a][r]);
        float unsquashed = outputs[a][r] + exponential(log_std) * noise[a][r];
        actions[a][r] = clamp(hyperbolic_tangent(unsquashed), -1, 1);
        log_prob[r] += squashed_log_density(unsquashed, noise[a][r], log_std);
    }
}

// Writes the gradient `dy` [2 n] of the outputs, given those of the actions and of their log-probability.
static void squash_backward(
    const SquashedPolicy *policy, const Line *outputs, const Line *noise, const Line *actions, const Line *d_actions,
    const Line d_log_prob, Line *dy, const Rows *rows
) {
    for (Size a = 0, count = policy->actions; a < count; a++) EACH_ROW(r, rows) {
        float output = outputs[count + a][r], log_std = squashed_log_std(policy, output), action = actions[a][r];
        float d_unsquashed = d_actions[a][r] * (1 - action * action) + d_log_prob[r] * 2 * action;
        float d_log_std = d_unsquashed * exponential(log_std) * noise[a][r] - d_log_prob[r];
        dy[a][r] = d_unsquashed;
        dy[count + a][r] = log_std == output + policy->log_std_offset ? d_log_std : 0.0f;
    }
}

// Draws and scores the actions for the outputs `y` [2 n], which it changes.
static void draw_squashed(const SquashedAct *call, Line *y, const Rows *rows) {
    const SquashedPolicy *policy = &call->policy;
    Line chance, coin, noise, uniform, action, log_prob = {0};
    // A policy that has diverged must still act inside the space.
    for (Size j = 0; j < 2 * policy->actions; j++)
        EACH_ROW(r, rows) y[j][r] = y[j][r] == y[j][r] ? clamp(y[j][r], -LARGEST_OUTPUT, LARGEST_OUTPUT) : 0.0f;
    gather(chance, call->epsilon, 1, rows);
    draw_uniform(coin, call->random, rows);
    float spread = !call->deterministic;
    for (Size a = 0, count = policy->actions; a < count; a++) {
        draw_normal(noise, call->random, rows);
        draw_uniform(uniform, call->random, rows);
        EACH_ROW(r, rows) {
            float log_std = squashed_log_std(policy, y[count + a][r]);
            float drawn = clamp(hyperbolic_tangent(y[a][r] + spread * exponential(log_std) * noise[r]), -1, 1);
            action[r] = coin[r] < spread * chance[r] ? 2 * uniform[r] - 1 : drawn;
            float inside = clamp(action[r], -LARGEST_SQUASHED, LARGEST_SQUASHED);
            float unsquashed = 0.5f * logarithm((1 + inside) / (1 - inside));
            float distance = clamp((unsquashed - y[a][r]) * exponential(-log_std), -LARGEST_OUTPUT, LARGEST_OUTPUT);
            log_prob[r] += spread * squashed_log_density(unsquashed, distance, log_std);
        }
        scatter(call->actions + a, count, action, rows);
    }
    scatter(call->log_prob, 1, log_prob, rows);
}

int squashed_act(const SquashedAct *call) {
    const SquashedPolicy *policy = &call->policy;
    if (!squashed_fits(policy, 0)) return BAD_SHAPE;
    Arena arena = {0};
    Rows rows;
    Line *tape = allocate_lines(&arena, mlp_needs(&policy->mlp).tape);
    Line *outputs = allocate_lines(&arena, mlp_outputs(&policy->mlp));
    uint64_t mode = flush_denormals();
    for (Size block = 0; !arena.failed && block * BLOCK < call->slots; block++) {
        select_rows(&rows, NULL, 0, call->slots, block);
        normalise(&policy->inputs, call->obs, tape, &rows);
        mlp_forward(&policy->mlp, tape, outputs, &rows);
        draw_squashed(call, outputs, &rows);
    }
    set_float_mode(mode);
    release(&arena);
    return arena.failed ? NO_MEMORY : OK;
}
