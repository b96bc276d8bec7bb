// Gradient steps of double, duelling Q-learning. An action of several parts is worth the sum of its parts.

// A network, with the memory to run it on one block.
typedef struct {
    Runner runner;
    Line *pass;
    Line *q;  // [logits] what each value of each choice adds to the action's worth
} QNetwork;

typedef struct {
    _Alignas(CACHE_LINE) double figures[Q_FIGURES];
    QNetwork online, target;
} QWorker;

typedef struct {
    Trainer trainer;
    QWorker workers[MOST_THREADS];
    const QUpdate *call;
    Size batch;
} QLearning;

static void action_values(const QUpdate *call, QNetwork *network, const Group *group, const Rows *rows) {
    const Head *head = &call->head;
    const Line *outputs = outputs_of(&network->runner, network->pass, 0);
    Line *q = network->q;
    network_forward(&network->runner, BOTH, network->pass, group);
    memcpy(q, outputs, head->logits * sizeof(Line));
    for (Size c = 0, first = 0; call->duelling && c < head->choices; first += head->sizes[c++]) {
        Line shift;
        float per_choice = 1.0f / head->choices, per_value = 1.0f / head->sizes[c];
        EACH_ROW(r, rows) shift[r] = outputs[head->logits][r] * per_choice;
        for (Size j = first; j < first + head->sizes[c]; j++) EACH_ROW(r, rows) shift[r] -= q[j][r] * per_value;
        for (Size j = first; j < first + head->sizes[c]; j++) EACH_ROW(r, rows) q[j][r] += shift[r];
    }
}

static void q_targets(const QUpdate *call, QWorker *worker, Line targets, const Group *next, const Rows *rows) {
    const Head *head = &call->head;
    const Windows windows = {
        call->batches * call->size, call->steps, call->rewards, call->discounts, call->last, call->terminated
    };
    Line best, bootstrap = {0};
    action_values(call, &worker->target, next, rows);
    if (call->double_q) action_values(call, &worker->online, next, rows);
    else memcpy(worker->online.q, worker->target.q, head->logits * sizeof(Line));
    fill_illegal(head, worker->online.q, call->next_mask, -INFINITY, rows);
    for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++]) {
        argmax(best, worker->online.q + first, head->sizes[c], rows);
        for (Size r = 0; r < rows->width; r++) bootstrap[r] += worker->target.q[first + (Size)best[r]][r];
    }
    for (Size r = 0; r < rows->count; r++) targets[r] = n_step_target(&windows, rows->index[r], bootstrap[r]);
}

// Writes the errors and the gradient of the outputs, for a Huber loss on the worth of the actions that were taken.
static void q_loss(const QUpdate *call, QWorker *worker, const Line targets, const Rows *rows) {
    const Head *head = &call->head;
    float delta = call->huber_delta;
    Line slope = {0}, *dy = d_outputs_of(&worker->online.runner, 0);
    for (Size r = 0; r < rows->count; r++) {
        Size n = rows->index[r];
        float value = 0;
        for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++])
            value += worker->online.q[first + call->actions[n * head->choices + c]][r];
        float error = value - targets[r], size = fabsf(error), share = call->weights[n] / (call->size * call->ranks);
        slope[r] = share * clamp(error, -delta, delta);
        call->errors[n] = size;
        worker->figures[Q_LOSS] += share * (size > delta ? delta * (size - 0.5f * delta) : 0.5f * size * size);
        worker->figures[MEAN_Q] += value / call->size;
    }
    float duelling = call->duelling;
    for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++]) {
        float of_mean = -duelling / head->sizes[c];
        for (Size j = first; j < first + head->sizes[c]; j++) EACH_ROW(r, rows) dy[j][r] = of_mean * slope[r];
        for (Size r = 0; r < rows->count; r++)
            dy[first + call->actions[rows->index[r] * head->choices + c]][r] += slope[r];
    }
    EACH_ROW(r, rows) dy[head->logits][r] = duelling * slope[r];
}

static void add_q_gradient(void *context, Size part) {
    QLearning *self = context;
    QWorker *worker = &self->workers[part];
    const QUpdate *call = self->call;
    float *gradient = self->trainer.gradients[part];
    Size first = self->batch * call->size, end = first + call->size;
    const Batch now = {.length = 1, .slots = end, .obs = call->obs};
    const Batch next = {.length = 1, .slots = end, .obs = call->next_obs};
    Line targets;
    Group group;
    Rows rows;
    memset(worker->figures, 0, sizeof worker->figures);
    EACH_BLOCK(block, call->size, part, self->trainer.shards) {
        select_group(&group, &next, NULL, end, first + block * BLOCK, BLOCK);
        select_steps(&rows, &group, 0);
        q_targets(call, worker, targets, &group, &rows);
        group.batch = &now;
        action_values(call, &worker->online, &group, &rows);
        q_loss(call, worker, targets, &rows);
        network_backward(&worker->online.runner, worker->online.pass, gradient, &group);
    }
}

static void update_target(const QUpdate *call) {
    for (const Copy *copy = call->copies; copy < call->copies + call->copy_count; copy++)
        memcpy(copy->target, copy->source, copy->size * sizeof(float));
}

static int take_q_steps(QLearning *self) {
    const QUpdate *call = self->call;
    for (self->batch = 0; self->batch < call->batches; self->batch++) {
        double *figures = call->figures + self->batch * Q_FIGURES;
        team_run(&self->trainer.team, add_q_gradient, self);
        memset(figures, 0, Q_FIGURES * sizeof(double));
        for (Size part = 0; part < self->trainer.shards; part++)
            for (Size f = 0; f < Q_FIGURES; f++) figures[f] += self->workers[part].figures[f];
        if (trainer_step(&self->trainer, &figures[Q_GRADIENT_NORM])) return INTERRUPTED;
        if ((call->updates + self->batch + 1) % call->target_period == 0) update_target(call);
    }
    return OK;
}

static void q_network_allocate(QNetwork *q, Arena *arena, const Network *network, bool backward) {
    runner_allocate(&q->runner, arena, network, BOTH, 1, BLOCK, backward);
    q->pass = allocate_lines(arena, q->runner.layout.size);
    q->q = allocate_lines(arena, network->outputs - 1);
}

int q_update(const QUpdate *call) {
    const Head *head = &call->head;
    const Network *network = &call->network;
    bool fits = head_fits(head) && !head->means && optimiser_fits(&call->optimiser);
    fits = fits && policy_fits(network, head, call->optimiser.size) && policy_fits(&call->target, head, 0);
    fits = fits && !is_recurrent(network) && !is_recurrent(&call->target) && network->columns == call->target.columns;
    if (!fits || call->size < 1 || call->target_period < 1) return BAD_SHAPE;
    if (!actions_in_range(head, call->actions, call->batches * call->size)) return BAD_ACTION;
    QLearning self;
    Arena *arena = &self.trainer.arena;
    Size work = network_needs(network).work * call->size;
    Size threads = threads_for(call->threads, work, divide_up(call->size, BLOCK), call->batches);
    self.call = call;
    trainer_start(&self.trainer, &call->optimiser, threads, threads);
    for (QWorker *worker = self.workers; worker < self.workers + threads; worker++) {
        q_network_allocate(&worker->online, arena, network, true);
        q_network_allocate(&worker->target, arena, &call->target, false);
    }
    int status = arena->failed ? NO_MEMORY : take_q_steps(&self);
    trainer_stop(&self.trainer);
    return status;
}
