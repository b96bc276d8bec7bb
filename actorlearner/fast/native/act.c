// One step of acting: normalise, run the network, draw actions, and score them.

#define LARGEST_OUTPUT 1e15f

// Returns 64 random bits (SplitMix64; Steele et al. 2014).
INLINE uint64_t random_bits(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9u;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebu;
    return z ^ (z >> 31);
}

// Draws numbers that lie strictly between 0 and 1.
static void draw_uniform(Line out, uint64_t *state, const Rows *rows) {
    for (Size r = 0; r < rows->width; r += 2) {
        uint64_t bits = random_bits(state);
        out[r] = ((float)(int32_t)(bits >> 41) + 0.5f) * 0x1p-23f;
        out[r + 1] = ((float)(int32_t)(bits & 0x7fffff) + 0.5f) * 0x1p-23f;
    }
}

// Draws standard normal numbers (Box and Muller 1958).
static void draw_normal(Line out, uint64_t *state, const Rows *rows) {
    draw_uniform(out, state, rows);
    for (Size r = 0; r < rows->width; r += 2) {
        float radius = sqrtf(-2 * logarithm(out[r])), angle = 6.28318531f * out[r + 1];
        out[r] = radius * cosf(angle);
        out[r + 1] = radius * sinf(angle);
    }
}

// With Gumbel noise added, the largest logit is a draw from their softmax. A row that explores keeps only the noise.
static void draw_choices(const Sampler *sampler, const Line *outputs, Line *noisy, const Rows *rows) {
    const Head *head = &sampler->head;
    Line of_logit, of_noise, uniform, best;
    EACH_ROW(r, rows) of_logit[r] = of_noise[r] = 1;
    if (sampler->epsilon) {
        gather(of_noise, sampler->epsilon, 1, rows);
        draw_uniform(uniform, sampler->random, rows);
        EACH_ROW(r, rows) of_noise[r] = uniform[r] < of_noise[r] ? 1.0f : 0.0f, of_logit[r] = 1 - of_noise[r];
    }
    for (Size j = 0; j < head->logits; j++) {
        draw_uniform(uniform, sampler->random, rows);
        EACH_ROW(r, rows) noisy[j][r] = of_logit[r] * outputs[j][r] - of_noise[r] * logarithm(-logarithm(uniform[r]));
    }
    fill_illegal(head, noisy, sampler->mask, ILLEGAL, rows);
    for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++]) {
        argmax(best, noisy + first, head->sizes[c], rows);
        for (Size r = 0; r < rows->count; r++) sampler->discrete[rows->index[r] * head->choices + c] = (int64_t)best[r];
    }
}

static void draw_means(const Sampler *sampler, const Line *means, const Rows *rows) {
    for (Size m = 0; m < sampler->head.means; m++) {
        Line action;
        float std = sampler->epsilon ? 0 : exponential(log_std_of(&sampler->head, m));
        draw_normal(action, sampler->random, rows);
        EACH_ROW(r, rows) action[r] = means[m][r] + std * action[r];
        scatter(sampler->continuous + m, sampler->head.means, action, rows);
    }
}

// Draws and scores the actions for the outputs `y` [logits + means], which it may change.
static void draw_block(const Sampler *sampler, Line *y, Score *score, const Rows *rows) {
    const Head *head = &sampler->head;
    // A policy that has diverged must still act inside the space.
    for (Size j = 0; j < head_outputs(head); j++)
        EACH_ROW(r, rows) y[j][r] = y[j][r] == y[j][r] ? clamp(y[j][r], -LARGEST_OUTPUT, LARGEST_OUTPUT) : 0.0f;
    draw_choices(sampler, y, score->log_probs, rows);
    draw_means(sampler, y + head->logits, rows);
    if (sampler->epsilon) memset(score->log_prob, 0, sizeof(Line));
    else head_score(head, y, &(Actions){sampler->discrete, sampler->continuous, sampler->mask}, score, rows);
    scatter(sampler->log_prob, 1, score->log_prob, rows);
}

int act(const Act *call) {
    const Network *network = &call->network;
    const Sampler *sampler = &call->sampler;
    if (!head_fits(&sampler->head) || !policy_fits(network, &sampler->head, 0)) return BAD_SHAPE;
    Arena arena = {0};
    Scratch scratch;
    Score score;
    Rows rows;
    Needs needs = network_needs(network);
    Line *tape = allocate_lines(&arena, needs.tape), *outputs = allocate_lines(&arena, network->outputs);
    scratch_allocate(&scratch, &arena, needs, false);
    score_allocate(&score, &arena, &sampler->head);
    uint64_t mode = flush_denormals();
    for (Size block = 0; !arena.failed && block * BLOCK < sampler->slots; block++) {
        select_rows(&rows, NULL, 0, sampler->slots, block);
        network_step(network, call->role, call->obs, call->state, tape, outputs, &scratch, &rows);
        draw_block(sampler, outputs, &score, &rows);
    }
    set_float_mode(mode);
    release(&arena);
    return arena.failed ? NO_MEMORY : OK;
}

int draw(const Draw *call) {
    const Sampler *sampler = &call->sampler;
    if (!head_fits(&sampler->head)) return BAD_SHAPE;
    Arena arena = {0};
    Score score;
    Rows rows;
    Size outputs = head_outputs(&sampler->head);
    Line *y = allocate_lines(&arena, outputs);
    score_allocate(&score, &arena, &sampler->head);
    for (Size block = 0; !arena.failed && block * BLOCK < sampler->slots; block++) {
        select_rows(&rows, NULL, 0, sampler->slots, block);
        for (Size j = 0; j < outputs; j++) gather(y[j], call->outputs + j * sampler->slots, 1, &rows);
        draw_block(sampler, y, &score, &rows);
    }
    release(&arena);
    return arena.failed ? NO_MEMORY : OK;
}
