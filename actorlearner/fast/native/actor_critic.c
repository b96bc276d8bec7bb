// A whole update of an actor-critic: evaluate the batch, estimate returns, and take every gradient step.

// One thread's memory. With a separate critic, two workers share each shard, one a tower.
typedef struct {
    _Alignas(CACHE_LINE) double figures[FIGURES];
    Size shard;
    Runner runner;
    Line *pass;
    Score score;
} ActorCriticWorker;

typedef struct {
    Trainer trainer;
    ActorCriticWorker workers[MOST_THREADS];
    const ActorCriticUpdate *call;
    Batch batch;           // without a core, each step is a slot of it
    Size group_size;       // at most
    Line *kept;            // each group's pass, if there is one gradient step: it needs no second forward pass
    float *log_probs;      // [length, slots] as the update began
    float *next_values;    // [length, slots]
    float *final_values;   // [finals]
    float *errors;         // [slots]
    const int64_t *order;  // [count] or NULL, the batch's slots that the present gradient step takes
    Size count;
    int64_t *steps;  // [batch.length, count] of those slots
    Scaling scaling;
} ActorCritic;

static Line *pass_for(const ActorCritic *self, const ActorCriticWorker *worker, Size group) {
    return self->kept ? self->kept + group * worker->runner.layout.size : worker->pass;
}

// Finds the values of a group of single steps.
static void evaluate_values(ActorCriticWorker *worker, const Group *group, float *values) {
    Runner *runner = &worker->runner;
    Rows rows;
    network_forward(runner, VALUE, worker->pass, group);
    select_steps(&rows, group, 0);
    scatter(values, 1, outputs_of(runner, worker->pass, 0)[runner->network->outputs - 1], &rows);
}

// Finds the log-probability and value of a group's steps.
static void evaluate_steps(ActorCritic *self, ActorCriticWorker *worker, Line *pass, const Group *group) {
    const Objective *o = &self->call->objective;
    Runner *runner = &worker->runner;
    Actions actions = actions_of(o);
    Rows rows;
    network_forward(runner, runner->role, pass, group);
    EACH_STEP_BLOCK(block, &rows, group) {
        const Line *outputs = outputs_of(runner, pass, block);
        if (runner->role & VALUE) scatter(o->old_values, 1, outputs[head_outputs(&o->head)], &rows);
        if (runner->role & POLICY) {
            head_score(&o->head, outputs, &actions, &worker->score, &rows);
            scatter(self->log_probs, 1, worker->score.log_prob, &rows);
        }
    }
}

// Evaluates every step, and the last and the final observations. With a core, the last observations are grouped as
// their sequences are, so each meets a state that the same worker has just found.
static void evaluate(void *context, Size part) {
    ActorCritic *self = context;
    ActorCriticWorker *worker = &self->workers[part];
    const ActorCriticUpdate *call = self->call;
    const Batch *batch = &self->batch;
    Size size = self->group_size, shards = self->trainer.shards, steps = call->objective.steps;
    Group group;
    runner_pack(&worker->runner, false);
    EACH_GROUP(number, batch->slots, size, worker->shard, shards) {
        select_group(&group, batch, NULL, batch->slots, number * size, size);
        evaluate_steps(self, worker, pass_for(self, worker, number), &group);
    }
    if (!(worker->runner.role & VALUE)) return;
    const float *last_obs = call->obs + steps * call->network.columns;
    const Batch last = {1, call->slots, batch->state_size, .obs = last_obs, .state = batch->next_state};
    const Batch finals = {1, call->finals, batch->state_size, .obs = call->final_obs, .state = call->final_state};
    EACH_GROUP(number, last.slots, size, worker->shard, shards) {
        select_group(&group, &last, NULL, last.slots, number * size, size);
        evaluate_values(worker, &group, self->next_values + steps - call->slots);
    }
    EACH_GROUP(number, finals.slots, size, worker->shard, shards) {
        select_group(&group, &finals, NULL, finals.slots, number * size, size);
        evaluate_values(worker, &group, self->final_values);
    }
}

// Gives each step the value of its true successor. At a time limit that is the final observation.
static void find_next_values(ActorCritic *self) {
    const ActorCriticUpdate *call = self->call;
    Size earlier = call->objective.steps - call->slots;
    memcpy(self->next_values, call->objective.old_values + call->slots, earlier * sizeof(float));
    for (Size k = 0; k < call->finals; k++) {
        Size t = call->final_index[2 * k], slot = call->final_index[2 * k + 1];
        self->next_values[t * call->slots + slot] = self->final_values[k];
    }
}

static void diagnose(const ActorCritic *self) {
    const Objective *o = &self->call->objective;
    const uint8_t *counted = (const uint8_t *)o->counted;
    double count = 0, errors = 0, error_squares = 0, targets = 0, target_squares = 0, kl = 0;
    SIMD_SUM(count, errors, error_squares, targets, target_squares, kl) for (Size n = 0; n < o->steps; n++) {
        float weight = counted[n], log_ratio = self->log_probs[n] - o->behaviour[n];
        double target = weight * o->targets[n], error = weight * (o->targets[n] - o->old_values[n]);
        count += weight;
        errors += error;
        error_squares += error * error;
        targets += target;
        target_squares += target * target;
        kl += weight * (exponential(log_ratio) - 1 - log_ratio);
    }
    count = fmax(count, 1);
    double unexplained = error_squares - errors * errors / count, spread = target_squares - targets * targets / count;
    self->call->summary[EXPLAINED_VARIANCE] = 1 - unexplained / spread;
    self->call->summary[BEHAVIOUR_KL] = kl / count;
}

// Writes the gradient of a group's outputs, and adds to that of the head's parameter and to the worker's figures.
static void group_loss(ActorCritic *self, ActorCriticWorker *worker, const Line *pass, const Group *group) {
    const Objective *o = &self->call->objective;
    const Runner *runner = &worker->runner;
    float *d_log_std = self->trainer.gradients[worker->shard] + o->head.log_std_at;
    Size value = head_outputs(&o->head);
    Rows rows;
    EACH_STEP_BLOCK(block, &rows, group) {
        const Line *y = outputs_of(runner, pass, block);
        Line *dy = d_outputs_of(runner, block);
        if (runner->role & POLICY)
            policy_loss(o, &self->scaling, y, &worker->score, dy, d_log_std, worker->figures, &rows);
        if (runner->role & VALUE) value_loss(o, &self->scaling, y[value], dy[value], worker->figures, &rows);
    }
}

static void add_gradient(void *context, Size part) {
    ActorCritic *self = context;
    ActorCriticWorker *worker = &self->workers[part];
    Runner *runner = &worker->runner;
    Size shards = self->trainer.shards;
    Size size = least(self->group_size, group_size(is_recurrent(runner->network), self->count, shards));
    Group group;
    memset(worker->figures, 0, sizeof worker->figures);
    if (!self->kept) runner_pack(runner, false);
    runner_pack(runner, true);
    EACH_GROUP(number, self->count, size, worker->shard, shards) {
        Line *pass = pass_for(self, worker, number);
        select_group(&group, &self->batch, self->order, self->count, number * size, size);
        if (!self->kept) network_forward(runner, runner->role, pass, &group);
        group_loss(self, worker, pass, &group);
        network_backward(runner, pass, self->trainer.gradients[worker->shard], &group);
    }
}

// Chooses the slots of a gradient step. Minibatches differ by at most one, and the longer ones come first.
static void select_minibatch(ActorCritic *self, Size step) {
    const ActorCriticUpdate *call = self->call;
    const int64_t *epoch = call->order + step / call->minibatches * call->shuffled;
    Size number = step % call->minibatches;
    Size size = call->shuffled / call->minibatches, longer = call->shuffled % call->minibatches;
    self->order = epoch + number * size + least(number, longer);
    self->count = size + (number < longer);
    if (self->count == 0 && call->shuffled > 0) {  // a rank with too few slots takes its first one again
        self->order = epoch;
        self->count = 1;
        for (Size n = 1; n < call->shuffled; n++)
            if (epoch[n] < *self->order) self->order = epoch + n;
    }
    for (Size t = 0; t < self->batch.length; t++)
        for (Size n = 0; n < self->count; n++)
            self->steps[t * self->count + n] = t * self->batch.slots + self->order[n];
}

static int take_steps(ActorCritic *self) {
    const ActorCriticUpdate *call = self->call;
    AllReduce all_reduce = call->optimiser.all_reduce;
    Team *team = &self->trainer.team;
    for (Size step = 0; step < call->epochs * call->minibatches; step++) {
        double *figures = call->figures + step * FIGURES;
        if (call->order) select_minibatch(self, step);
        Size rows = self->batch.length * self->count;
        if (!measure_scaling(&self->scaling, &call->objective, self->steps, rows, all_reduce)) return INTERRUPTED;
        team_run(team, add_gradient, self);
        memset(figures, 0, FIGURES * sizeof(double));
        for (Size part = 0; part < team->size; part++)
            for (Size f = 0; f < FIGURES; f++) figures[f] += self->workers[part].figures[f];
        if (call->objective.surrogate == CLIPPED && !all_reduce_kl(figures, all_reduce)) return INTERRUPTED;
        // The first step is always taken: with a lag, the policies differ before it.
        if (step && figures[APPROXIMATE_KL] > call->kl_limit) break;
        keep_variance(&call->objective, &self->scaling);
        if (trainer_step(&self->trainer, &figures[GRADIENT_NORM])) return INTERRUPTED;
        call->summary[STEPS_TAKEN] = step + 1;
    }
    return OK;
}

static int check_actor_critic(const ActorCriticUpdate *call) {
    const Objective *o = &call->objective;
    bool fits = objective_fits(o) && optimiser_fits(&call->optimiser) && o->steps == call->length * call->slots;
    fits = fits && policy_fits(&call->network, &o->head, call->optimiser.size);
    fits = fits && o->head.log_std_at >= 0 && o->head.log_std_at + o->head.means <= call->optimiser.size;
    fits = fits && call->epochs > 0 && call->minibatches > 0 && (call->order || call->epochs * call->minibatches == 1);
    if (!fits) return BAD_SHAPE;
    Size drawn = is_recurrent(&call->network) ? call->slots : o->steps;
    if (call->order && !all_below(call->order, call->epochs * call->shuffled, 1, drawn)) return BAD_INDEX;
    if (call->finals && !all_below(call->final_index, call->finals, 2, call->length)) return BAD_INDEX;
    if (call->finals && !all_below(call->final_index + 1, call->finals, 2, call->slots)) return BAD_INDEX;
    return actions_in_range(&o->head, o->discrete, o->steps) ? OK : BAD_ACTION;
}

static Batch batch_of(const ActorCriticUpdate *call, Arena *arena) {
    Size steps = call->objective.steps, state_size = call->network.state_size;
    if (!state_size) return (Batch){.length = 1, .slots = steps, .obs = call->obs};
    bool *resets = allocate(arena, steps, sizeof(bool));
    for (Size n = 0; resets && n < steps; n++) resets[n] = call->terminated[n] || call->truncated[n] || !call->valid[n];
    return (Batch){
        .length = call->length, .slots = call->slots, .state_size = state_size, .obs = call->obs, .resets = resets,
        .state = call->state, .next_state = allocate_floats(arena, call->slots * state_size),
    };
}

static void actor_critic_start(ActorCritic *self, const ActorCriticUpdate *call) {
    const Network *network = &call->network;
    Size steps = call->objective.steps, length = is_recurrent(network) ? call->length : 1, slots = steps / length;
    Size minibatch = call->order ? call->shuffled / call->minibatches : slots;
    Split split = split_for(network, call->threads, length, minibatch, call->epochs * call->minibatches);
    Arena *arena = &self->trainer.arena;
    trainer_start(&self->trainer, &call->optimiser, split_threads(split), split.shards);
    self->call = call;
    self->batch = batch_of(call, arena);
    self->group_size = group_size(is_recurrent(network), slots, split.shards);
    for (Size part = 0; part < split_threads(split); part++) {
        ActorCriticWorker *worker = &self->workers[part];
        worker->shard = shard_of(split, part);
        runner_allocate(&worker->runner, arena, network, role_of(split, part), length, self->group_size, true);
        worker->pass = allocate_lines(arena, worker->runner.layout.size);
        score_allocate(&worker->score, arena, &call->objective.head);
    }
    Size kept = divide_up(slots, self->group_size) * self->workers[0].runner.layout.size;
    self->kept = call->order ? NULL : allocate_lines(arena, kept);
    self->order = NULL;
    self->count = slots;
    self->steps = call->order ? allocate(arena, length * (minibatch + 1), sizeof(int64_t)) : NULL;
    self->log_probs = allocate_floats(arena, steps);
    self->next_values = allocate_floats(arena, steps);
    self->final_values = allocate_floats(arena, call->finals);
    self->errors = allocate_floats(arena, call->slots);
}

int actor_critic_update(const ActorCriticUpdate *call) {
    int status = check_actor_critic(call);
    if (status) return status;
    ActorCritic self;
    actor_critic_start(&self, call);
    status = NO_MEMORY;
    if (!self.trainer.arena.failed) {
        team_run(&self.trainer.team, evaluate, &self);
        find_next_values(&self);
        estimate_returns(call, self.next_values, self.log_probs, self.errors);
        diagnose(&self);
        status = take_steps(&self);
    }
    trainer_stop(&self.trainer);
    return status;
}
