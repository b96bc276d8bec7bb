// Gradient steps of double, duelling Q-learning. An action of several parts is worth the sum of its parts.

typedef struct {
    _Alignas(CACHE_LINE) double figures[Q_FIGURES];
    Pass pass;
    Backward backward;
    Line *target_q;  // [logits], the target network's action values
    Line *online_q;  // [logits], the online network's
    Line *dy;      // [logits + 1]
} QWorker;

typedef struct {
    Trainer trainer;
    QWorker workers[MOST_THREADS];
    const QUpdate *call;
    Size batch;
} QLearning;

// Writes to `q` [logits] what each value of each choice adds to the action's worth.
static void action_values(
    const QUpdate *call, const Network *network, const float *obs, const Pass *pass, Line *q, const Rows *rows
) {
    const Head *head = &call->head;
    network_forward(network, BOTH, obs, pass, rows);
    memcpy(q, pass->outputs, head->logits * sizeof(Line));
    for (Size c = 0, first = 0; call->duelling && c < head->choices; first += head->sizes[c++]) {
        Line shift;
        float per_choice = 1.0f / head->choices, per_value = 1.0f / head->sizes[c];
        EACH_ROW(r, rows) shift[r] = pass->outputs[head->logits][r] * per_choice;
        for (Size j = first; j < first + head->sizes[c]; j++) EACH_ROW(r, rows) shift[r] -= q[j][r] * per_value;
        for (Size j = first; j < first + head->sizes[c]; j++) EACH_ROW(r, rows) q[j][r] += shift[r];
    }
}

static void q_targets(const QUpdate *call, QWorker *worker, Line targets, const Rows *rows) {
    const Head *head = &call->head;
    const Windows windows = {call->batches * call->size, call->steps, call->rewards, call->last, call->terminated, call->gamma};
    Line best, bootstrap = {0};
    action_values(call, &call->target, call->next_obs, &worker->pass, worker->target_q, rows);
    if (call->double_q) action_values(call, &call->network, call->next_obs, &worker->pass, worker->online_q, rows);
    else memcpy(worker->online_q, worker->target_q, head->logits * sizeof(Line));
    fill_illegal(head, worker->online_q, call->next_mask, -INFINITY, rows);
    for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++]) {
        argmax(best, worker->online_q + first, head->sizes[c], rows);
        for (Size r = 0; r < rows->width; r++) bootstrap[r] += worker->target_q[first + (Size)best[r]][r];
    }
    for (Size r = 0; r < rows->count; r++) targets[r] = n_step_target(&windows, rows->index[r], bootstrap[r]);
}

// Writes the errors and the gradient of the outputs, for a Huber loss on the worth of the actions that were taken.
static void q_loss(const QUpdate *call, QWorker *worker, const Line targets, const Rows *rows) {
    const Head *head = &call->head;
    float delta = call->huber_delta;
    Line slope = {0};
    for (Size r = 0; r < rows->count; r++) {
        Size n = rows->index[r];
        float value = 0;
        for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++])
            value += worker->online_q[first + call->actions[n * head->choices + c]][r];
        float error = value - targets[r], size = fabsf(error), share = call->weights[n] / (call->size * call->ranks);
        slope[r] = share * clamp(error, -delta, delta);
        call->errors[n] = size;
        worker->figures[Q_LOSS] += share * (size > delta ? delta * (size - 0.5f * delta) : 0.5f * size * size);
        worker->figures[MEAN_Q] += value / call->size;
    }
    float duelling = call->duelling;
    for (Size c = 0, first = 0; c < head->choices; first += head->sizes[c++]) {
        float of_mean = -duelling / head->sizes[c];
        for (Size j = first; j < first + head->sizes[c]; j++) EACH_ROW(r, rows) worker->dy[j][r] = of_mean * slope[r];
        for (Size r = 0; r < rows->count; r++)
            worker->dy[first + call->actions[rows->index[r] * head->choices + c]][r] += slope[r];
    }
    EACH_ROW(r, rows) worker->dy[head->logits][r] = duelling * slope[r];
}

static void add_q_gradient(void *context, Size part) {
    QLearning *self = context;
    QWorker *worker = &self->workers[part];
    const QUpdate *call = self->call;
    float *gradient = self->trainer.gradients[part];
    Line targets;
    Rows rows;
    memset(worker->figures, 0, sizeof worker->figures);
    EACH_BLOCK(block, call->size, part, self->trainer.shards) {
        select_rows(&rows, NULL, self->batch * call->size, call->size, block);
        q_targets(call, worker, targets, &rows);
        action_values(call, &call->network, call->obs, &worker->pass, worker->online_q, &rows);
        q_loss(call, worker, targets, &rows);
        network_backward(&call->network, BOTH, &worker->pass, worker->dy, gradient, &worker->backward, &rows);
    }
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
        if ((call->updates + self->batch + 1) % call->target_period == 0) network_copy(&call->target, &call->network);
    }
    return OK;
}

int q_update(const QUpdate *call) {
    const Head *head = &call->head;
    const Network *network = &call->network;
    bool fits = head_fits(head) && !head->means && optimiser_fits(&call->optimiser);
    fits = fits && network_fits(network, head, call->optimiser.size) && network_fits(&call->target, head, 0);
    if (!fits || !same_shape(network, &call->target) || call->size < 1 || call->target_period < 1) return BAD_SHAPE;
    if (!actions_in_range(head, call->actions, call->batches * call->size)) return BAD_ACTION;
    QLearning self;
    Arena *arena = &self.trainer.arena;
    Size threads = threads_for(call->threads, network_weights(network), call->size, call->batches, 1);
    self.call = call;
    trainer_start(&self.trainer, &call->optimiser, threads, threads);
    for (QWorker *worker = self.workers; worker < self.workers + threads; worker++) {
        pass_allocate(&worker->pass, arena, network, head);
        backward_allocate(&worker->backward, arena, network_widest(network));
        worker->target_q = allocate_lines(arena, head->logits);
        worker->online_q = allocate_lines(arena, head->logits);
        worker->dy = allocate_lines(arena, head->logits + 1);
    }
    int status = arena->failed ? NO_MEMORY : take_q_steps(&self);
    trainer_stop(&self.trainer);
    return status;
}
