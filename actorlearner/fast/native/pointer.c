// Gives each entity of a set a logit. It keeps no tape, and runs again on the way back.

// Where its things lie in the spare lines.
typedef struct {
    Line *context, *d_context;
    Line *tape, *d_tape;  // of a block of entities
    Line *score;          // or its gradient
    Line *d_features;
    Size last;  // where on the tape the score's inputs begin
} PointerLines;

static Needs scorer_needs(const Pointer *pointer) {
    Size inputs = pointer->inputs.features + pointer->context.outputs;
    return followed_by((Needs){.outputs = inputs, .tape = inputs}, hidden_needs(&pointer->set.each, inputs));
}

static Needs pointer_needs(const Pointer *pointer) {
    Needs each = scorer_needs(pointer);
    Size spare = 2 * pointer->context.outputs + 2 * each.tape + 1 + pointer->context.inputs;
    return (Needs){.spare = spare, .work = each.work * divide_up(pointer->set.capacity, 2)};
}

static PointerLines pointer_lines(const Pointer *pointer, Line *spare) {
    Needs each = scorer_needs(pointer);
    Line *tape = spare + 2 * pointer->context.outputs, *score = tape + 2 * each.tape;
    return (PointerLines){
        spare, spare + pointer->context.outputs, tape, tape + each.tape, score, score + 1, each.tape - each.outputs,
    };
}

static bool pointer_fits(const Pointer *pointer, const Network *network, Size gradient_size) {
    const Inputs *inputs = &pointer->inputs;
    if (inputs->columns != network->columns || !inputs_fit(inputs) || !entities_fit(&pointer->set, inputs)) return false;
    if (pointer->first_logit < 0 || pointer->first_logit + pointer->set.capacity >= network->outputs) return false;
    if (!layer_fits(&pointer->context, network->features, gradient_size)) return false;
    if (!hidden_fits(&pointer->set.each, inputs->features + pointer->context.outputs, gradient_size)) return false;
    return pointer->score.outputs == 1 && layer_fits(&pointer->score, scorer_needs(pointer).outputs, gradient_size);
}

static void encode_scored(const Pointer *pointer, const float *obs, const PointerLines *lines, const Entities *e) {
    read_entities(&pointer->inputs, obs, lines->context, pointer->context.outputs, lines->tape, e);
    hidden_forward(&pointer->set.each, lines->tape, &e->rows);
}

// Adds to the network's `outputs`.
static void pointer_forward(
    const Pointer *pointer, const float *obs, const Line *features, Line *outputs, Scratch *scratch, const Rows *rows
) {
    const PointerLines lines = pointer_lines(pointer, scratch->spare);
    Line *logits = outputs + pointer->first_logit;
    layer_forward(&pointer->context, features, lines.context, rows);
    EACH_ENTITY_BLOCK(e, &pointer->set, &pointer->inputs, obs, rows) {
        encode_scored(pointer, obs, &lines, &e);
        layer_forward(&pointer->score, lines.tape + lines.last, lines.score, &e.rows);
        for (Size n = 0; n < e.rows.count; n++) logits[e.slot[n]][e.owner[n]] += (*lines.score)[n];
    }
}

// Adds to `gradient` and to `d_features`.
static void pointer_backward(
    const Pointer *pointer, const float *obs, const Line *features, const Line *d_outputs, float *gradient,
    Line *d_features, Scratch *scratch, const Rows *rows
) {
    const PointerLines lines = pointer_lines(pointer, scratch->spare);
    const Line *d_logits = d_outputs + pointer->first_logit, *d_seen = lines.d_tape + pointer->inputs.features;
    layer_forward(&pointer->context, features, lines.context, rows);
    memset(lines.d_context, 0, pointer->context.outputs * sizeof(Line));
    EACH_ENTITY_BLOCK(e, &pointer->set, &pointer->inputs, obs, rows) {
        encode_scored(pointer, obs, &lines, &e);
        for (Size n = 0; n < e.rows.width; n++)
            (*lines.score)[n] = n < e.rows.count ? d_logits[e.slot[n]][e.owner[n]] : 0.0f;
        const Line *hidden = lines.tape + lines.last;
        layer_backward(&pointer->score, hidden, lines.score, gradient, lines.d_tape + lines.last, scratch, &e.rows);
        hidden_backward(&pointer->set.each, lines.tape, lines.d_tape, true, gradient, scratch, &e.rows);
        for (Size f = 0; f < pointer->context.outputs; f++)
            for (Size n = 0; n < e.rows.count; n++) lines.d_context[f][e.owner[n]] += d_seen[f][n];
    }
    layer_backward(&pointer->context, features, lines.d_context, gradient, lines.d_features, scratch, rows);
    add_lines(d_features, lines.d_features, pointer->context.inputs, rows);
}
