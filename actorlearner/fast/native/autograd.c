// The towers' forward and backward passes as two calls, between which Python computes any loss and keeps the tape.

typedef struct {
    Runner runner;
    Line *pass;       // for a forward pass that keeps no tape
    float *gradient;  // of its shard
} PassWorker;

typedef struct {
    Team team;
    Arena arena;
    PassWorker workers[MOST_THREADS];
    Split split;
    Batch batch;
    Size size;  // of a group
    const TowersForward *forward;
    const TowersBackward *backward;
} Passes;

static bool unroll_fits(const Unroll *unroll, Size gradient_size) {
    if (!network_fits(&unroll->network, gradient_size) || unroll->slots < 1) return false;
    return is_recurrent(&unroll->network) ? unroll->length > 0 : unroll->length == 1;
}

// It does not depend on the role, since both passes must cut the batch into the same groups.
static Split split_of(const Unroll *unroll) {
    return split_for(&unroll->network, unroll->threads, unroll->length, unroll->slots, 1);
}

static Size group_size_of(const Unroll *unroll) {
    return group_size(is_recurrent(&unroll->network), unroll->slots, split_of(unroll).shards);
}

static Size tape_size_of(const Unroll *unroll) {
    Size size = group_size_of(unroll);
    return divide_up(unroll->slots, size) * pass_layout(&unroll->network, unroll->length, size).size * BLOCK;
}

int measure_tape(const MeasureTape *call) {
    if (!unroll_fits(&call->unroll, 0)) return BAD_SHAPE;
    *call->size = tape_size_of(&call->unroll);
    return OK;
}

static void passes_start(Passes *self, const Unroll *unroll, int role, bool backward) {
    self->arena = (Arena){0};
    self->split = split_of(unroll);
    self->size = group_size_of(unroll);
    if (role != BOTH) self->split.roles = 1;
    for (Size part = 0; part < split_threads(self->split); part++) {
        int own = self->split.roles > 1 ? role_of(self->split, part) : role;
        Runner *runner = &self->workers[part].runner;
        runner_allocate(runner, &self->arena, &unroll->network, own, unroll->length, self->size, backward);
    }
}

// Returns whether there was the memory to run the job.
static bool passes_run(Passes *self, Job job) {
    if (self->arena.failed) return false;
    uint64_t mode = flush_denormals();
    team_start(&self->team, split_threads(self->split));
    team_run(&self->team, job, self);
    team_stop(&self->team);
    set_float_mode(mode);
    return true;
}

// Returns the row of the batch's features that a row of a group has.
static Size step_of(const Group *group, Size row) {
    return row / group->count * group->batch->slots + group->slot[row % group->count];
}

static void write_features(float *out, const Runner *runner, Size t, const Line *pass, const Group *group) {
    const Tower *tower = &runner->network->towers[t];
    Size width = runner->network->features;
    if (tower->core.depth) {
        Matrix features = core_outputs(runner, pass, t, group);
        for (Size n = 0; n < group_rows(group); n++)
            copy_floats(out + step_of(group, n) * width, row_of(features, n), width);
    } else {
        const Line *features = tape_of(runner, pass, t, 0) + features_start(tower);
        transpose(out + group->slot[0] * width, width, *features, BLOCK, width, group->count);
    }
}

static void forward_part(void *context, Size part) {
    Passes *self = context;
    const TowersForward *call = self->forward;
    PassWorker *worker = &self->workers[part];
    Runner *runner = &worker->runner;
    Group group;
    runner_pack(runner, false);
    EACH_GROUP(number, self->batch.slots, self->size, shard_of(self->split, part), self->split.shards) {
        Line *pass = call->tape ? (Line *)call->tape + number * runner->layout.size : worker->pass;
        select_group(&group, &self->batch, NULL, self->batch.slots, number * self->size, self->size);
        EACH_TOWER(t, runner->network, runner->role) {
            features_forward(runner, t, pass, &group);
            write_features(t ? call->critic_features : call->features, runner, t, pass, &group);
        }
    }
}

int towers_forward(const TowersForward *call) {
    const Unroll *unroll = &call->unroll;
    if (!unroll_fits(unroll, 0) || (call->tape && call->tape_size != tape_size_of(unroll))) return BAD_SHAPE;
    Passes self;
    self.forward = call;
    self.batch = (Batch){
        .length = unroll->length, .slots = unroll->slots, .state_size = unroll->network.state_size,
        .obs = call->obs, .resets = call->resets, .state = call->state, .next_state = call->next_state,
    };
    passes_start(&self, unroll, call->critic_features ? BOTH : POLICY, false);
    for (PassWorker *worker = self.workers; !call->tape && worker < self.workers + split_threads(self.split); worker++)
        worker->pass = allocate_lines(&self.arena, worker->runner.layout.size);
    bool done = passes_run(&self, forward_part);
    release(&self.arena);
    return done ? OK : NO_MEMORY;
}

static void read_gradient(Runner *runner, Size t, const float *d_features, const Group *group) {
    const Tower *tower = &runner->network->towers[t];
    Size width = runner->network->features;
    if (tower->core.depth) {
        for (Size n = 0; n < group_rows(group); n++)
            copy_floats(row_of(runner->cores[t].d_rows, n), d_features + step_of(group, n) * width, width);
    } else {
        Rows rows;
        select_steps(&rows, group, 0);
        Matrix own = {(float *)d_features + group->slot[0] * width, width};
        rows_to_lines(runner->scratch.d_tape + features_start(tower), width, own, &rows);
    }
}

static void backward_part(void *context, Size part) {
    Passes *self = context;
    const TowersBackward *call = self->backward;
    PassWorker *worker = &self->workers[part];
    Runner *runner = &worker->runner;
    Group group;
    runner_pack(runner, true);
    EACH_GROUP(number, self->batch.slots, self->size, shard_of(self->split, part), self->split.shards) {
        const Line *pass = (const Line *)call->tape + number * runner->layout.size;
        select_group(&group, &self->batch, NULL, self->batch.slots, number * self->size, self->size);
        EACH_TOWER(t, runner->network, runner->role) {
            read_gradient(runner, t, t ? call->d_critic_features : call->d_features, &group);
            features_backward(runner, t, pass, worker->gradient, &group);
        }
    }
}

int towers_backward(const TowersBackward *call) {
    const Unroll *unroll = &call->unroll;
    int role = (call->d_features ? POLICY : NEITHER) | (call->d_critic_features ? VALUE : NEITHER);
    if (call->size < 1 || !unroll_fits(unroll, call->size) || call->tape_size != tape_size_of(unroll)) return BAD_SHAPE;
    if (unroll->network.tower_count == 1 && role != POLICY) return BAD_SHAPE;
    Passes self;
    self.backward = call;
    self.batch = (Batch){
        .length = unroll->length, .slots = unroll->slots, .state_size = unroll->network.state_size,
        .obs = call->obs, .resets = call->resets, .d_state = call->d_state,
    };
    passes_start(&self, unroll, role, true);
    Size shards = self.split.shards;
    self.workers[0].gradient = memset(call->gradient, 0, call->size * sizeof(float));
    for (Size part = 1; part < shards; part++) self.workers[part].gradient = allocate_zeros(&self.arena, call->size);
    for (Size part = shards; part < split_threads(self.split); part++)
        self.workers[part].gradient = self.workers[shard_of(self.split, part)].gradient;
    bool done = passes_run(&self, backward_part);
    for (Size shard = 1; done && shard < shards; shard++)
        add_scaled(call->gradient, 1, self.workers[shard].gradient, call->size);
    release(&self.arena);
    return done ? OK : NO_MEMORY;
}
