// All of a tower that lies before its core, on one block: the branches and the mixer.
//
// The tape holds each branch's, and then the mixer's if there is anything to join or to mix. It ends in the outputs.

// What a kind of branch does before its MLP. Its tape ends in the MLP's inputs.
typedef struct {
    bool (*fits)(const Branch *branch, Size gradient_size);
    Needs (*needs)(const Branch *branch);
    void (*forward)(const Branch *branch, const float *obs, Line *tape, Scratch *scratch, const Rows *rows);
    // Adds to `gradient`, given that of its outputs at their place in `d_tape`. It is NULL without parameters.
    void (*backward)(
        const Branch *branch, const float *obs, const Line *tape, Line *d_tape, float *gradient, Scratch *scratch,
        const Rows *rows
    );
} Front;

static const Front FRONTS[] = {
    [VECTOR] = {vector_fits, vector_needs, vector_forward, NULL},
    [EMBEDDING] = {embedding_fits, embedding_needs, embedding_forward, embedding_backward},
    [GRID] = {grid_fits, grid_needs, grid_forward, grid_backward},
    [SET] = {set_fits, set_needs, set_forward, set_backward},
};

#define EACH_BRANCH(branch, tower) \
    for (const Branch *branch = (tower)->branches; branch < (tower)->branches + (tower)->branch_count; branch++)

static bool branch_fits(const Branch *branch, Size columns, Size gradient_size) {
    if ((size_t)branch->kind >= sizeof FRONTS / sizeof *FRONTS) return false;
    const Front *front = &FRONTS[branch->kind];
    if (branch->inputs.columns != columns || !inputs_fit(&branch->inputs)) return false;
    return front->fits(branch, gradient_size) && hidden_fits(&branch->mlp, front->needs(branch).outputs, gradient_size);
}

static Needs branch_needs(const Branch *branch) {
    Needs front = FRONTS[branch->kind].needs(branch);
    return followed_by(front, hidden_needs(&branch->mlp, front.outputs));
}

// Returns where on a branch's tape that of its MLP begins.
static Size mlp_start(const Branch *branch) {
    Needs front = FRONTS[branch->kind].needs(branch);
    return front.tape - front.outputs;
}

static bool mixes(const Tower *tower) { return tower->branch_count > 1 || tower->mixer.depth > 0; }

// Its outputs are those of all branches together.
static Needs branches_needs(const Tower *tower) {
    Needs needs = {0};
    Size outputs = 0;
    EACH_BRANCH(branch, tower) {
        needs = followed_by(needs, branch_needs(branch));
        outputs += needs.outputs;
    }
    needs.outputs = outputs;
    return needs;
}

static bool encoder_fits(const Tower *tower, Size columns, Size gradient_size) {
    EACH_BRANCH(branch, tower) if (!branch_fits(branch, columns, gradient_size)) return false;
    return hidden_fits(&tower->mixer, branches_needs(tower).outputs, gradient_size);
}

static Needs encoder_needs(const Tower *tower) {
    Needs needs = branches_needs(tower);
    if (mixes(tower)) needs.tape += needs.outputs;
    return followed_by(needs, hidden_needs(&tower->mixer, needs.outputs));
}

static void encoder_forward(const Tower *tower, const float *obs, Line *tape, Scratch *scratch, const Rows *rows) {
    Line *mixer = tape + branches_needs(tower).tape, *joined = mixer;
    EACH_BRANCH(branch, tower) {
        Needs needs = branch_needs(branch);
        FRONTS[branch->kind].forward(branch, obs, tape, scratch, rows);
        const Line *outputs = hidden_forward(&branch->mlp, tape + mlp_start(branch), rows);
        if (!mixes(tower)) return;
        copy_lines(joined, outputs, needs.outputs, rows);
        joined += needs.outputs;
        tape += needs.tape;
    }
    hidden_forward(&tower->mixer, mixer, rows);
}

// Adds to `gradient`, given that of the outputs at their place in the scratch's `d_tape`.
static void encoder_backward(
    const Tower *tower, const float *obs, const Line *tape, float *gradient, Scratch *scratch, const Rows *rows
) {
    Line *d_tape = scratch->d_tape;
    Size mixer = branches_needs(tower).tape;
    const Line *d_joined = d_tape + mixer;
    hidden_backward(&tower->mixer, tape + mixer, d_tape + mixer, true, gradient, scratch, rows);
    EACH_BRANCH(branch, tower) {
        const Front *front = &FRONTS[branch->kind];
        Needs needs = branch_needs(branch);
        Size mlp = mlp_start(branch);
        if (mixes(tower)) {
            copy_lines(d_tape + needs.tape - needs.outputs, d_joined, needs.outputs, rows);
            d_joined += needs.outputs;
        }
        hidden_backward(&branch->mlp, tape + mlp, d_tape + mlp, front->backward != NULL, gradient, scratch, rows);
        if (front->backward) front->backward(branch, obs, tape, d_tape, gradient, scratch, rows);
        tape += needs.tape;
        d_tape += needs.tape;
    }
}
