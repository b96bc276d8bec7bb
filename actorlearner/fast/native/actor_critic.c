// A whole update of an actor-critic: evaluate the batch, estimate returns, and take every gradient step.

// One thread's memory and its part of the work. With a separate critic, two workers share each shard, one a tower.
typedef struct {
    _Alignas(CACHE_LINE) double figures[FIGURES];
    int role;
    Size shard;
    Pass pass;
    Score score;
    Backward backward;
    Line *dy;  // [logits + means + 1]
} ActorCriticWorker;

typedef struct {
    Trainer trainer;
    ActorCriticWorker workers[MOST_THREADS];
    const ActorCriticUpdate *call;
    Pass *kept;           // of each block, if there is one gradient step: it needs no second forward pass
    float *log_probs;     // [length, slots] as the update began
    float *next_values;   // [length, slots]
    float *final_values;  // [finals]
    float *errors;        // [slots]
    const int64_t *order;  // [count] or NULL, the rows of the present gradient step
    Size count;
    Scaling scaling;
} ActorCritic;

static void evaluate_values(ActorCritic *self, ActorCriticWorker *worker, const float *obs, Size count, float *values) {
    Rows rows;
    EACH_BLOCK(block, count, worker->shard, self->trainer.shards) {
        select_rows(&rows, NULL, 0, count, block);
        network_forward(&self->call->network, VALUE, obs, &worker->pass, &rows);
        scatter(values, 1, worker->pass.outputs[head_outputs(&self->call->objective.head)], &rows);
    }
}

// Finds the log-probability and value of every step, and the values of the last and the final observations.
static void evaluate(void *context, Size part) {
    ActorCritic *self = context;
    ActorCriticWorker *worker = &self->workers[part];
    const ActorCriticUpdate *call = self->call;
    const Objective *o = &call->objective;
    Actions actions = actions_of(o);
    Rows rows;
    EACH_BLOCK(block, o->steps, worker->shard, self->trainer.shards) {
        const Pass *pass = self->kept ? &self->kept[block] : &worker->pass;
        select_rows(&rows, NULL, 0, o->steps, block);
        network_forward(&call->network, worker->role, call->obs, pass, &rows);
        if (worker->role & VALUE) scatter(o->old_values, 1, pass->outputs[head_outputs(&o->head)], &rows);
        if (worker->role & POLICY) {
            head_score(&o->head, pass->outputs, &actions, &worker->score, &rows);
            scatter(self->log_probs, 1, worker->score.log_prob, &rows);
        }
    }
    if (worker->role & VALUE) {
        const float *last = call->obs + o->steps * call->network.inputs.columns;
        evaluate_values(self, worker, last, call->slots, self->next_values + o->steps - call->slots);
        evaluate_values(self, worker, call->final_obs, call->finals, self->final_values);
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

static void add_gradient(void *context, Size part) {
    ActorCritic *self = context;
    ActorCriticWorker *worker = &self->workers[part];
    const Network *network = &self->call->network;
    const Objective *o = &self->call->objective;
    float *gradient = self->trainer.gradients[worker->shard];
    float *d_log_std = gradient + o->head.log_std_at;
    double *figures = worker->figures;
    Size value = head_outputs(&o->head);
    Rows rows;
    memset(worker->figures, 0, sizeof worker->figures);
    EACH_BLOCK(block, self->count, worker->shard, self->trainer.shards) {
        const Pass *pass = self->kept ? &self->kept[block] : &worker->pass;
        select_rows(&rows, self->order, 0, self->count, block);
        if (!self->kept) network_forward(network, worker->role, self->call->obs, pass, &rows);
        if (worker->role & POLICY)
            policy_loss(o, &self->scaling, pass->outputs, &worker->score, worker->dy, d_log_std, figures, &rows);
        if (worker->role & VALUE)
            value_loss(o, &self->scaling, pass->outputs[value], worker->dy[value], figures, &rows);
        network_backward(network, worker->role, pass, worker->dy, gradient, &worker->backward, &rows);
    }
}

// Chooses the rows of a gradient step. Minibatches differ by at most one row, and the longer ones come first.
static void select_minibatch(ActorCritic *self, Size step) {
    const ActorCriticUpdate *call = self->call;
    Size number = step % call->minibatches;
    Size size = call->shuffled / call->minibatches, longer = call->shuffled % call->minibatches;
    self->order = call->order + step / call->minibatches * call->shuffled + number * size + least(number, longer);
    self->count = size + (number < longer);
}

static int take_steps(ActorCritic *self) {
    const ActorCriticUpdate *call = self->call;
    AllReduce all_reduce = call->optimiser.all_reduce;
    Team *team = &self->trainer.team;
    for (Size step = 0; step < call->epochs * call->minibatches; step++) {
        double *figures = call->figures + step * FIGURES;
        if (call->order) select_minibatch(self, step);
        if (!measure_scaling(&self->scaling, &call->objective, self->order, self->count, all_reduce))
            return INTERRUPTED;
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
    fits = fits && network_fits(&call->network, &o->head, call->optimiser.size);
    fits = fits && o->head.log_std_at >= 0 && o->head.log_std_at + o->head.means <= call->optimiser.size;
    fits = fits && call->epochs > 0 && call->minibatches > 0 && (call->order || call->epochs * call->minibatches == 1);
    if (!fits) return BAD_SHAPE;
    if (call->order && !all_below(call->order, call->epochs * call->shuffled, 1, o->steps)) return BAD_INDEX;
    if (call->finals && !all_below(call->final_index, call->finals, 2, call->length)) return BAD_INDEX;
    if (call->finals && !all_below(call->final_index + 1, call->finals, 2, call->slots)) return BAD_INDEX;
    return actions_in_range(&o->head, o->discrete, o->steps) ? OK : BAD_ACTION;
}

static void actor_critic_start(ActorCritic *self, const ActorCriticUpdate *call) {
    const Network *network = &call->network;
    const Head *head = &call->objective.head;
    Size steps = call->objective.steps, rows = call->order ? call->shuffled / call->minibatches : steps;
    Size weights = network_weights(network), gradient_steps = call->epochs * call->minibatches;
    Size threads = threads_for(call->threads, weights, rows, gradient_steps, network->tower_count);
    Size roles = least(threads, network->tower_count), shards = threads / roles;
    Arena *arena = &self->trainer.arena;
    trainer_start(&self->trainer, &call->optimiser, roles * shards, shards);
    for (Size part = 0; part < roles * shards; part++) {
        ActorCriticWorker *worker = &self->workers[part];
        worker->role = roles == 1 ? BOTH : part < shards ? POLICY : VALUE;
        worker->shard = part % shards;
        worker->dy = allocate_lines(arena, head_outputs(head) + 1);
        pass_allocate(&worker->pass, arena, network, head);
        score_allocate(&worker->score, arena, head);
        backward_allocate(&worker->backward, arena, network_widest(network));
    }
    self->call = call;
    self->order = NULL;
    self->count = steps;
    self->log_probs = allocate_floats(arena, steps);
    self->next_values = allocate_floats(arena, steps);
    self->final_values = allocate_floats(arena, call->finals);
    self->errors = allocate_floats(arena, call->slots);
    self->kept = call->order ? NULL : allocate(arena, divide_up(steps, BLOCK), sizeof(Pass));
    for (Size block = 0; self->kept && block * BLOCK < steps; block++)
        pass_allocate(&self->kept[block], arena, network, head);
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
