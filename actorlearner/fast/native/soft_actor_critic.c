// Gradient steps of soft actor-critic: the twin critics, then the policy and its temperature, then the targets.

typedef struct {
    _Alignas(CACHE_LINE) double figures[SOFT_FIGURES];
    Scratch scratch;
    Line *policy_tape;
    Line *outputs;  // [2 actions + 1]
    Line *dy;       // [2 actions + 1]
    Line *noise;    // [actions]
    Line log_prob;
    Line *tapes[2];     // of the critics, each beginning with the features and the actions
    Line *d_inputs[2];  // [features + actions]
    Line values[2];
} SoftWorker;

typedef struct {
    Trainer trainer;  // it serves both optimisers in turn
    SoftWorker workers[MOST_THREADS];
    const SoftUpdate *call;
    Size batch;
    float temperature;
} SoftLearning;

static void critic_forward(const SoftUpdate *call, const Mlp *critic, Line *tape, Line *value, const Rows *rows) {
    (call->layer_norm ? normed_forward : mlp_forward)(critic, tape, value, rows);
}

static void critic_backward(
    const SoftUpdate *call, SoftWorker *worker, Size twin, const Line *dy, float *gradient, Line *dx, const Rows *rows
) {
    const Mlp *critic = &call->critics[twin];
    (call->layer_norm ? normed_backward : mlp_backward)(critic, worker->tapes[twin], dy, gradient, dx, &worker->scratch, rows);
}

// Runs both of `critics` on the inputs that the first tape has.
static void run_twins(const SoftUpdate *call, const Mlp *critics, SoftWorker *worker, const Rows *rows) {
    memcpy(worker->tapes[1], worker->tapes[0], critics->layers[0].inputs * sizeof(Line));
    for (Size twin = 0; twin < 2; twin++)
        critic_forward(call, &critics[twin], worker->tapes[twin], &worker->values[twin], rows);
}

// Draws the policy's actions at `obs` with the update's noise number `draw`, and has `critics` value them.
static void value_policy(
    const SoftLearning *self, SoftWorker *worker, const float *obs, Size draw, const Mlp *critics, const Rows *rows
) {
    const SoftUpdate *call = self->call;
    const SquashedPolicy *policy = &call->policy;
    Size features = policy->inputs.features, first = self->batch * call->size;
    normalise(&policy->inputs, obs, worker->policy_tape, rows);
    mlp_forward(&policy->mlp, worker->policy_tape, worker->outputs, rows);
    for (Size a = 0; a < policy->actions; a++) {
        const float *noise = call->noise + ((2 * self->batch + draw) * policy->actions + a) * call->size;
        for (Size r = 0; r < rows->width; r++) worker->noise[a][r] = noise[rows->index[r] - first];
    }
    memcpy(worker->tapes[0], worker->policy_tape, features * sizeof(Line));
    squash(policy, worker->outputs, worker->noise, worker->tapes[0] + features, worker->log_prob, rows);
    run_twins(call, critics, worker, rows);
}

static float cautious_value(const SoftLearning *self, const SoftWorker *worker, Size r) {
    float first = worker->values[0][r], second = worker->values[1][r];
    return 0.5f * (first + second - self->call->pessimism * fabsf(first - second));
}

// Adds the entropy bonus of a row's action.
static float soft_value(const SoftLearning *self, const SoftWorker *worker, Size r) {
    return cautious_value(self, worker, r) - self->temperature * worker->log_prob[r];
}

static void add_critic_gradient(void *context, Size part) {
    SoftLearning *self = context;
    SoftWorker *worker = &self->workers[part];
    const SoftUpdate *call = self->call;
    const SquashedPolicy *policy = &call->policy;
    const Windows windows = {
        call->batches * call->size, call->steps, call->rewards, call->discounts, call->last, call->terminated
    };
    Rows rows;
    memset(worker->figures, 0, sizeof worker->figures);
    EACH_BLOCK(block, call->size, part, self->trainer.shards) {
        Line targets, dy[2] = {0};
        select_rows(&rows, NULL, self->batch * call->size, call->size, block);
        value_policy(self, worker, call->next_obs, 0, call->targets, &rows);
        for (Size r = 0; r < rows.count; r++) targets[r] = n_step_target(&windows, rows.index[r], soft_value(self, worker, r));
        normalise(&policy->inputs, call->obs, worker->tapes[0], &rows);
        for (Size a = 0; a < policy->actions; a++)
            gather(worker->tapes[0][policy->inputs.features + a], call->actions + a, policy->actions, &rows);
        run_twins(call, call->critics, worker, &rows);
        for (Size r = 0; r < rows.count; r++) {
            float first = worker->values[0][r] - targets[r], second = worker->values[1][r] - targets[r];
            float share = call->weights[rows.index[r]] / (call->size * call->ranks);
            dy[0][r] = share * first;
            dy[1][r] = share * second;
            call->errors[rows.index[r]] = 0.5f * (fabsf(first) + fabsf(second));
            worker->figures[CRITIC_LOSS] += 0.5f * share * (first * first + second * second);
            worker->figures[CRITIC_MEAN] += 0.5f * (worker->values[0][r] + worker->values[1][r]) / call->size;
        }
        for (Size twin = 0; twin < 2; twin++)
            critic_backward(call, worker, twin, &dy[twin], self->trainer.gradients[part], NULL, &rows);
    }
}

static void add_policy_gradient(void *context, Size part) {
    SoftLearning *self = context;
    SoftWorker *worker = &self->workers[part];
    const SoftUpdate *call = self->call;
    const SquashedPolicy *policy = &call->policy;
    Size features = policy->inputs.features;
    float *gradient = self->trainer.gradients[part], share = 1.0f / (call->size * call->ranks);
    Rows rows;
    EACH_BLOCK(block, call->size, part, self->trainer.shards) {
        Line d_values[2] = {0}, d_log_prob = {0};
        float entropy = 0, *d_own_value = memset(worker->dy[2 * policy->actions], 0, sizeof(Line));
        select_rows(&rows, NULL, self->batch * call->size, call->size, block);
        value_policy(self, worker, call->obs, 1, call->critics, &rows);
        for (Size r = 0; r < rows.count; r++) {
            float gap = worker->values[0][r] - worker->values[1][r], tilt = call->pessimism * ((gap > 0) - (gap < 0));
            d_values[0][r] = -0.5f * share * (1 - tilt);
            d_values[1][r] = -0.5f * share * (1 + tilt);
            d_log_prob[r] = share * self->temperature;
            entropy -= worker->log_prob[r];
            worker->figures[SOFT_POLICY_LOSS] -= share * soft_value(self, worker, r);
            float error = worker->outputs[2 * policy->actions][r] - cautious_value(self, worker, r);
            d_own_value[r] = share * call->value_coef * error;
            worker->figures[SOFT_VALUE_LOSS] += 0.5f * share * error * error;
        }
        worker->figures[SOFT_ENTROPY] += entropy / call->size;
        gradient[call->log_temperature_at] += share * (entropy - rows.count * call->wanted_entropy);
        for (Size twin = 0; twin < 2; twin++)
            critic_backward(call, worker, twin, &d_values[twin], NULL, worker->d_inputs[twin], &rows);
        Line *d_actions = worker->d_inputs[0] + features;
        for (Size a = 0; a < policy->actions; a++) EACH_ROW(r, &rows) d_actions[a][r] += worker->d_inputs[1][features + a][r];
        squash_backward(policy, worker->outputs, worker->noise, worker->tapes[0] + features, d_actions, d_log_prob, worker->dy, &rows);
        mlp_backward(&policy->mlp, worker->policy_tape, worker->dy, gradient, NULL, &worker->scratch, &rows);
    }
}

static void move_towards(float *slow, const float *new, float tau, Size count, Size part, Size parts) {
    Size start = part_start(count, part, parts), stop = part_start(count, part + 1, parts);
    SIMD for (Size n = start; n < stop; n++) slow[n] += tau * (new[n] - slow[n]);
}

static void move_targets(void *context, Size part) {
    const SoftLearning *self = context;
    const SoftUpdate *call = self->call;
    Size parts = self->trainer.team.size;
    for (Size twin = 0; twin < 2; twin++)
        for (Size n = 0; n < call->critics[twin].depth; n++) {
            const Layer *slow = &call->targets[twin].layers[n], *new = &call->critics[twin].layers[n];
            move_towards(slow->weight, new->weight, call->tau, new->inputs * new->outputs, part, parts);
            move_towards(slow->bias, new->bias, call->tau, new->outputs, part, parts);
        }
}

static int soft_step(SoftLearning *self, Job add_gradient, const Optimiser *optimiser, double *norm) {
    self->trainer.optimiser = optimiser;
    team_run(&self->trainer.team, add_gradient, self);
    return trainer_step(&self->trainer, norm);
}

static int take_soft_steps(SoftLearning *self) {
    const SoftUpdate *call = self->call;
    for (self->batch = 0; self->batch < call->batches; self->batch++) {
        double *figures = memset(call->figures + self->batch * SOFT_FIGURES, 0, SOFT_FIGURES * sizeof(double));
        figures[LOG_TEMPERATURE] = *call->log_temperature;
        self->temperature = expf(*call->log_temperature);
        if (soft_step(self, add_critic_gradient, &call->critic_optimiser, &figures[CRITIC_NORM])) return INTERRUPTED;
        bool due = (call->updates + self->batch + 1) % call->policy_delay == 0;
        if (due && soft_step(self, add_policy_gradient, &call->optimiser, &figures[POLICY_NORM])) return INTERRUPTED;
        team_run(&self->trainer.team, move_targets, self);
        for (Size part = 0; part < self->trainer.shards; part++)
            for (Size f = 0; f < SOFT_FIGURES; f++) figures[f] += self->workers[part].figures[f];
    }
    return OK;
}

static bool soft_update_fits(const SoftUpdate *call) {
    const Mlp *first = &call->critics[0];
    Size inputs = call->policy.inputs.features + call->policy.actions;
    if (!optimiser_fits(&call->optimiser) || !optimiser_fits(&call->critic_optimiser)) return false;
    for (Size twin = 0; twin < 2; twin++) {
        const Mlp *critic = &call->critics[twin], *target = &call->targets[twin];
        if (!mlp_fits(critic, inputs, call->critic_optimiser.size) || !mlp_fits(target, inputs, 0)) return false;
        if (!same_layers(first, critic) || !same_layers(first, target) || mlp_outputs(first) != 1) return false;
    }
    bool inside = call->log_temperature_at >= 0 && call->log_temperature_at < call->optimiser.size;
    return inside && squashed_fits(&call->policy, call->optimiser.size) && call->size > 0 && call->policy_delay > 0;
}

int soft_update(const SoftUpdate *call) {
    if (!soft_update_fits(call)) return BAD_SHAPE;
    const Mlp *policy = &call->policy.mlp, *critic = &call->critics[0];
    const Optimiser *larger = call->optimiser.size > call->critic_optimiser.size ? &call->optimiser : &call->critic_optimiser;
    Needs of_critic = mlp_needs(critic);
    of_critic.tape = normed_tape_lines(critic);  // a plain tape is shorter
    Needs needs = either(mlp_needs(policy), either(of_critic, of_critic));
    Size threads = threads_for(call->threads, needs.work * call->size, divide_up(call->size, BLOCK), call->batches);
    SoftLearning self;
    Arena *arena = &self.trainer.arena;
    self.call = call;
    trainer_start(&self.trainer, larger, threads, threads);
    for (SoftWorker *worker = self.workers; worker < self.workers + threads; worker++) {
        scratch_allocate(&worker->scratch, arena, needs, true);
        worker->policy_tape = allocate_lines(arena, mlp_needs(policy).tape);
        worker->outputs = allocate_lines(arena, mlp_outputs(policy));
        worker->dy = allocate_lines(arena, mlp_outputs(policy));
        worker->noise = allocate_lines(arena, call->policy.actions);
        for (Size twin = 0; twin < 2; twin++) {
            worker->tapes[twin] = allocate_lines(arena, of_critic.tape);
            worker->d_inputs[twin] = allocate_lines(arena, critic->layers[0].inputs);
        }
    }
    int status = arena->failed ? NO_MEMORY : take_soft_steps(&self);
    trainer_stop(&self.trainer);
    return status;
}
