// The log-probability and entropy of a block's actions, and their gradients. Acting and learning both use it.

#define ILLEGAL -1e30f  // the logit of a masked action; finite, so that its probability times its logarithm is zero
#define LOG_ROOT_2PI 0.918938533f

// A batch's actions, row-major.
typedef struct {
    const int64_t *discrete;  // [N, choices]
    const float *continuous;  // [N, means]
    const bool *mask;         // [N, logits] or NULL
} Actions;

typedef struct {
    Line log_prob, entropy;  // summed over the action's parts
    Line *log_probs;         // [logits]
    Line *probs;             // [logits]
    Line *chosen;            // [choices], the action as a float
    Line *entropies;         // [choices]
    Line *noise;             // [means], the action less its mean, in standard deviations
} Score;

static bool head_fits(const Head *head) {
    Size logits = 0;
    for (Size c = 0; c < head->choices; c++) {
        if (head->sizes[c] < 1 || head->sizes[c] > head->logits) return false;
        logits += head->sizes[c];
    }
    return logits == head->logits;
}

static bool actions_in_range(const Head *head, const int64_t *discrete, Size count) {
    for (Size c = 0; c < head->choices; c++)
        if (!all_below(discrete + c, count, head->choices, head->sizes[c])) return false;
    return true;
}

static void score_allocate(Score *score, Arena *arena, const Head *head) {
    score->log_probs = allocate_lines(arena, head->logits);
    score->probs = allocate_lines(arena, head->logits);
    score->chosen = allocate_lines(arena, head->choices);
    score->entropies = allocate_lines(arena, head->choices);
    score->noise = allocate_lines(arena, head->means);
}

static float log_std_of(const Head *head, Size m) {
    return clamp(head->log_std[m], head->log_std_min, head->log_std_max);
}

// Writes `fill` where `mask` [N, logits], if there is one, forbids the action.
static void fill_illegal(const Head *head, Line *logits, const bool *mask, float fill, const Rows *rows) {
    for (Size j = 0; mask && j < head->logits; j++)
        for (Size r = 0; r < rows->width; r++) {
            float options[2] = {fill, logits[j][r]};  // a branch here would be mispredicted
            logits[j][r] = options[mask[rows->index[r] * head->logits + j]];
        }
}

// Turns the logits of one choice into log-probabilities, in place.
static void log_softmax(Line *logits, Line *probs, Size size, const Rows *rows) {
    Line largest, sum, log_sum;
    EACH_ROW(r, rows) largest[r] = logits[0][r], sum[r] = 0;
    for (Size j = 1; j < size; j++) EACH_ROW(r, rows) largest[r] = at_least(logits[j][r], largest[r]);
    for (Size j = 0; j < size; j++) EACH_ROW(r, rows) {
        logits[j][r] -= largest[r];
        probs[j][r] = exponential(logits[j][r]);
        sum[r] += probs[j][r];
    }
    EACH_ROW(r, rows) log_sum[r] = logarithm(sum[r]), sum[r] = 1 / sum[r];
    for (Size j = 0; j < size; j++) EACH_ROW(r, rows) {
        logits[j][r] -= log_sum[r];
        probs[j][r] *= sum[r];
    }
}

static void score_choices(
    const Head *head, const Line *outputs, const Actions *actions, Score *score, const Rows *rows
) {
    memcpy(score->log_probs, outputs, head->logits * sizeof(Line));
    fill_illegal(head, score->log_probs, actions->mask, ILLEGAL, rows);
    for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++]) {
        Line *log_probs = score->log_probs + first, *probs = score->probs + first;
        float *entropy = score->entropies[c];
        log_softmax(log_probs, probs, head->sizes[c], rows);
        for (Size r = 0; r < rows->width; r++) {
            int64_t action = actions->discrete[rows->index[r] * head->choices + c];
            score->chosen[c][r] = (float)action;
            score->log_prob[r] += log_probs[action][r];
        }
        EACH_ROW(r, rows) entropy[r] = 0;
        for (Size j = 0; j < head->sizes[c]; j++) EACH_ROW(r, rows) entropy[r] -= probs[j][r] * log_probs[j][r];
        EACH_ROW(r, rows) score->entropy[r] += entropy[r];
    }
}

static void score_means(const Head *head, const Line *means, const Actions *actions, Score *score, const Rows *rows) {
    for (Size m = 0; m < head->means; m++) {
        float log_std = log_std_of(head, m), precision = exponential(-log_std);
        float *noise = score->noise[m];
        gather(noise, actions->continuous + m, head->means, rows);
        EACH_ROW(r, rows) {
            noise[r] = (noise[r] - means[m][r]) * precision;
            score->log_prob[r] -= 0.5f * noise[r] * noise[r] + (log_std + LOG_ROOT_2PI);
            score->entropy[r] += log_std + LOG_ROOT_2PI + 0.5f;
        }
    }
}

// `outputs` is [logits + means]. The discrete actions must be in range.
static void head_score(const Head *head, const Line *outputs, const Actions *actions, Score *score, const Rows *rows) {
    EACH_ROW(r, rows) score->log_prob[r] = score->entropy[r] = 0;
    score_choices(head, outputs, actions, score, rows);
    score_means(head, outputs + head->logits, actions, score, rows);
}

// Writes the gradient `dy` [logits + means] of the outputs and adds to `d_log_std` [means], given the gradients of
// the score's log-probability and entropy.
static void head_backward(
    const Head *head, const Score *score, const bool *mask, const Line d_log_prob, const Line d_entropy, Line *dy,
    float *d_log_std, const Rows *rows
) {
    for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++])
        for (Size j = 0; j < head->sizes[c]; j++) {
            const float *prob = score->probs[first + j], *log_prob = score->log_probs[first + j];
            const float *chosen = score->chosen[c], *entropy = score->entropies[c];
            float action = (float)j;
            EACH_ROW(r, rows) dy[first + j][r] = d_log_prob[r] * ((chosen[r] == action ? 1.0f : 0.0f) - prob[r]) -
                                                 d_entropy[r] * prob[r] * (log_prob[r] + entropy[r]);
        }
    fill_illegal(head, dy, mask, 0, rows);
    for (Size m = 0; m < head->means; m++) {
        float log_std = log_std_of(head, m), precision = exponential(-log_std), sum = 0;
        const float *noise = score->noise[m];
        float *d_mean = dy[head->logits + m];
        SIMD_SUM(sum) for (Size r = 0; r < rows->width; r++) {
            d_mean[r] = d_log_prob[r] * noise[r] * precision;
            sum += d_log_prob[r] * (noise[r] * noise[r] - 1) + d_entropy[r];
        }
        if (log_std == head->log_std[m]) d_log_std[m] += sum;
    }
}

// Writes the index of the largest of `size` lines, as a float. The first wins a tie.
static void argmax(Line best, const Line *lines, Size size, const Rows *rows) {
    Line largest;
    EACH_ROW(r, rows) best[r] = 0, largest[r] = lines[0][r];
    for (Size j = 1; j < size; j++) {
        float index = (float)j;
        EACH_ROW(r, rows) {
            best[r] = lines[j][r] > largest[r] ? index : best[r];
            largest[r] = at_least(largest[r], lines[j][r]);
        }
    }
}
