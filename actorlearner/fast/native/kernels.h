// Everything that Python passes to the kernels.
//
// binding.py reads this file, so keep to one field a line. The shape after a pointer is checked against the array
// that Python gives, and may name the struct's other fields. Only a pointer marked "or NULL" may be left out.

#include <stdbool.h>
#include <stdint.h>

typedef int64_t Size;

enum Status { OK, NO_MEMORY, BAD_SHAPE, BAD_ACTION, BAD_INDEX, INTERRUPTED };
enum Activation { TANH, RELU, ELU, GELU, SILU, LEAKY_RELU };
enum Encoding { SCALED, ONE_HOT };
enum BranchKind { VECTOR, EMBEDDING, GRID, SET };
enum Cell { GRU, LSTM };
// Which outputs a pass is for. A shared tower always gives both.
enum Role { NEITHER, POLICY, VALUE, BOTH };
enum Rule { ADAM, ADAMW, RMSPROP };
enum Surrogate { POLICY_GRADIENT, CLIPPED };
enum Estimator { GAE, VTRACE };

// Replaces `count` floats or doubles by their sums over all ranks. Returns false if that failed.
typedef bool (*AllReduce)(void *values, Size count, bool doubles);

// How the columns of an observation become the network's inputs.
typedef struct {
    Size columns;
    Size features;
    const int64_t *source;    // [features] the column that each feature is made from
    const int64_t *encoding;  // [features]
    const float *offset;      // [features] SCALED subtracts it, and ONE_HOT compares with it
    const float *scale;       // [features]
    const float *limit;       // [features] of a SCALED feature's size
} Inputs;

typedef struct {
    Size inputs;
    Size outputs;
    float *weight;   // [outputs, inputs]
    float *bias;     // [outputs]
    Size weight_at;  // where its gradient lies in the optimiser's
    Size bias_at;
} Layer;

// Every layer is followed by the activation, but for the last of an MLP that gives a network's outputs.
typedef struct {
    Size depth;
    const Layer *layers;  // [depth]
    int activation;
} Mlp;

// Neighbouring inputs of a layer. Each is a feature, or else they are one-hot, and one feature says which is set.
typedef struct {
    Size size;
    bool one_hot;
} Span;

// A first layer that looks up the weights of its one-hot inputs.
typedef struct {
    Layer layer;
    Size span_count;
    const Span *spans;  // [span_count]
} Embedding;

// A convolution with a square kernel: one layer, applied to each patch of a channels-last grid.
typedef struct {
    Size height;
    Size width;
    Size channels;
    Size kernel;
    Size stride;
    Size padding;
    Layer layer;
} GridLayer;

typedef struct {
    Size depth;
    const GridLayer *layers;  // [depth]
    bool flags;               // whether the features are their columns as given, in order, and may be mostly zero
} Grid;

// Entities that lie side by side in an observation, each ending in a column that says whether it is there.
// They are encoded alike, and pooled into their mean, their maximum and the logarithm of 1 + their count.
typedef struct {
    Size capacity;
    Size first_column;
    Size entity_columns;
    const Inputs *context;  // [1] or NULL, what each entity sees of the rest of the observation
    Mlp each;
    bool runners_up;  // whether the second largest values follow the maxima
} Set;

// Scores each of a set's first entities by its own features and the tower's, and adds that to a logit.
typedef struct {
    Inputs inputs;  // those of the first entity
    Set set;        // whose capacity is how many are scored, and whose layers are the hidden ones
    Layer context;
    Layer score;
    Size first_logit;
} Pointer;

// An encoder: the part that its kind names, if any, and then an MLP. All of it has that MLP's activation.
typedef struct {
    int kind;
    Inputs inputs;               // of a set, those of its first entity
    const Embedding *embedding;  // [1] or NULL
    const Grid *grid;            // [1] or NULL
    const Set *set;              // [1] or NULL
    Mlp mlp;
} Branch;

// Recurrent layers as torch has them, or none. The state is each layer's output, and then each LSTM layer's cell.
typedef struct {
    int cell;
    Size depth;
    const Layer *from_inputs;  // [depth]
    const Layer *from_state;   // [depth]
} Core;

// The mixer takes the outputs of all branches. It has no layers if there is nothing to mix.
typedef struct {
    Size branch_count;
    const Branch *branches;  // [branch_count]
    Mlp mixer;
    Core core;
    Layer output;
} Tower;

// The towers' outputs, one after the other, are what the head takes and then the value. Their states are joined too.
typedef struct {
    Size columns;
    Size state_size;
    Size features;  // that a tower's output layer takes
    Size outputs;
    Size tower_count;
    const Tower *towers;  // [tower_count]
    Size pointed;         // leading outputs that only a pointer gives, and no tower
    Size pointer_count;
    const Pointer *pointers;  // [pointer_count] which read the first tower
} Network;

// Independent categorical choices, and a diagonal Gaussian.
typedef struct {
    Size choices;
    Size logits;
    Size means;
    const int64_t *sizes;  // [choices]
    const float *log_std;  // [means]
    Size log_std_at;
    float log_std_min;
    float log_std_max;
} Head;

typedef struct {
    Size size;
    float *values;  // [size]
    float *first;   // [size] or NULL, Adam's first moment
    float *second;  // [size]
    float *step;    // [1]
} Parameter;

// The gradient is one flat array, in the order of the parameters.
typedef struct {
    Size count;
    Size size;
    const Parameter *parameters;  // [count]
    int rule;
    double lr;
    double beta1;
    double beta2;  // RMSprop's alpha too
    double eps;
    double weight_decay;
    double max_norm;       // infinite for no clipping
    AllReduce all_reduce;  // NULL with one rank
} Optimiser;

// How actions are drawn, and where they go.
typedef struct {
    Head head;
    Size slots;
    const bool *mask;      // [slots, head.logits] or NULL
    const float *epsilon;  // [slots] or NULL, the chance of a random action in place of the best; NULL samples
    uint64_t *random;      // [1] the generator's state
    int64_t *discrete;     // [slots, head.choices]
    float *continuous;     // [slots, head.means]
    float *log_prob;       // [slots]
} Sampler;

typedef struct {
    Network network;
    Sampler sampler;
    int role;          // BOTH moves a separate critic's state too
    const float *obs;  // [sampler.slots, network.columns]
    float *state;      // [sampler.slots, network.state_size] which it moves on
} Act;

// How a network's towers are run on a batch for autograd, without the output layer. With no core, the length is 1.
typedef struct {
    Network network;
    Size threads;
    Size length;
    Size slots;
} Unroll;

typedef struct {
    Unroll unroll;
    int64_t *size;  // [1] of the tape, in floats
} MeasureTape;

// A tower whose features are NULL is not run.
typedef struct {
    Unroll unroll;
    const float *obs;    // [unroll.length * unroll.slots, unroll.network.columns]
    const float *state;  // [unroll.slots, unroll.network.state_size]
    const bool *resets;  // [unroll.length, unroll.slots] or NULL, the steps after which the state is cleared
    Size tape_size;
    float *tape;             // [tape_size] or NULL, if no backward pass will follow
    float *features;         // [unroll.length * unroll.slots, unroll.network.features]
    float *critic_features;  // [unroll.length * unroll.slots, unroll.network.features] or NULL
    float *next_state;       // [unroll.slots, unroll.network.state_size]
} TowersForward;

// Goes back through those towers of a forward pass whose features have a gradient.
typedef struct {
    Unroll unroll;
    const float *obs;    // [unroll.length * unroll.slots, unroll.network.columns]
    const bool *resets;  // [unroll.length, unroll.slots] or NULL
    Size tape_size;
    const float *tape;               // [tape_size]
    const float *d_features;         // [unroll.length * unroll.slots, unroll.network.features] or NULL
    const float *d_critic_features;  // [unroll.length * unroll.slots, unroll.network.features] or NULL
    float *d_state;  // [unroll.slots, unroll.network.state_size] of the next state, which becomes that of the first
    Size size;
    float *gradient;  // [size] of the parameters
} TowersBackward;

// Acts on the outputs of a network that runs in torch.
typedef struct {
    Sampler sampler;
    const float *outputs;  // [sampler.head.logits + sampler.head.means, sampler.slots]
} Draw;

// The loss of an actor-critic, and the steps that it is computed on.
typedef struct {
    Head head;
    Size steps;
    const int64_t *discrete;  // [steps, head.choices]
    const float *continuous;  // [steps, head.means]
    const bool *mask;         // [steps, head.logits] or NULL
    const float *behaviour;   // [steps] log-probabilities
    const bool *counted;      // [steps]
    float *old_values;        // [steps] as the update began
    float *targets;           // [steps]
    float *advantages;        // [steps]
    int surrogate;
    float clip;
    float value_clip;  // infinite for none
    float value_coef;
    float entropy_coef;
    bool normalise_advantages;
    float advantage_floor;
    double *variance;        // [2] the gradient steps so far, and the running variance of their advantages
    double variance_memory;  // in gradient steps; at 1 each step takes its own variance
} Objective;

// What is reported of each gradient step, and of each update.
enum Figure { POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROXIMATE_KL, CLIP_FRACTION, GRADIENT_NORM, FIGURES };
enum Summary { STEPS_TAKEN, EXPLAINED_VARIANCE, BEHAVIOUR_KL, SUMMARIES };

typedef struct {
    Network network;
    Optimiser optimiser;
    Objective objective;
    Size threads;
    Size length;
    Size slots;
    Size finals;
    const float *obs;            // [length + 1, slots, network.columns]
    const float *state;          // [slots, network.state_size]
    const float *final_obs;      // [finals, network.columns]
    const float *final_state;    // [finals, network.state_size]
    const int64_t *final_index;  // [finals, 2]
    const float *reward;         // [length, slots]
    const bool *terminated;      // [length, slots]
    const bool *truncated;       // [length, slots]
    const bool *valid;           // [length, slots]
    const float *discounts;      // [length, slots]
    int estimator;
    float lam;
    float rho_max;
    float c_max;
    Size epochs;
    Size minibatches;
    Size shuffled;
    const int64_t *order;  // [epochs, shuffled] or NULL, for one gradient step on all; steps, or slots with a core
    float kl_limit;        // infinite for none
    double *figures;       // [epochs * minibatches, FIGURES]
    double *summary;       // [SUMMARIES]
} ActorCriticUpdate;

// One minibatch, for a network that runs in torch.
typedef struct {
    Objective objective;
    Size count;
    const int64_t *index;     // [count] of the objective's steps
    const float *outputs;     // [objective.head.logits + objective.head.means, count]
    const float *values;      // [count]
    float *gradient;          // [objective.head.logits + objective.head.means + 1, count] of the outputs and values
    float *log_std_gradient;  // [objective.head.means]
    float kl_limit;           // above which the step will not be taken
    AllReduce all_reduce;
    double *figures;  // [FIGURES]
} MinibatchLoss;

enum QFigure { Q_LOSS, MEAN_Q, Q_GRADIENT_NORM, Q_FIGURES };

typedef struct {
    Size size;
    const float *source;  // [size]
    float *target;        // [size]
} Copy;

// One gradient step on each of several sampled batches.
typedef struct {
    Network network;
    Network target;
    Size copy_count;
    const Copy *copies;  // [copy_count] that bring the target network up to date
    Head head;
    Optimiser optimiser;
    Size threads;
    Size batches;
    Size size;
    Size steps;              // of the longest window
    const float *obs;        // [batches * size, network.columns]
    const float *next_obs;   // [batches * size, network.columns]
    const bool *next_mask;   // [batches * size, head.logits] or NULL
    const int64_t *actions;  // [batches * size, head.choices]
    const float *rewards;    // [steps, batches * size]
    const float *discounts;  // [steps, batches * size]
    const bool *last;        // [steps, batches * size] true at a window's last step
    const bool *terminated;  // [batches * size] at that step
    const float *weights;    // [batches * size]
    Size ranks;              // the loss is a mean over them
    float huber_delta;  // infinite for half the squared error
    bool double_q;
    bool duelling;
    Size updates;  // taken before this call
    Size target_period;
    float *errors;    // [batches * size]
    double *figures;  // [batches, Q_FIGURES]
} QUpdate;

// An MLP that gives the means and the log standard deviations of a Gaussian, whose draws tanh squashes, and a value.
typedef struct {
    Inputs inputs;
    Mlp mlp;
    Size actions;
    float log_std_offset;
    float log_std_min;
    float log_std_max;
} SquashedPolicy;

typedef struct {
    SquashedPolicy policy;
    Size slots;
    bool deterministic;
    const float *obs;      // [slots, policy.inputs.columns]
    const float *epsilon;  // [slots] the chance of a uniformly random action
    uint64_t *random;      // [1] the generator's state
    float *actions;        // [slots, policy.actions]
    float *log_prob;       // [slots]
} SquashedAct;

enum SoftFigure {
    CRITIC_LOSS, CRITIC_MEAN, CRITIC_NORM,
    SOFT_POLICY_LOSS, SOFT_VALUE_LOSS, SOFT_ENTROPY, LOG_TEMPERATURE, POLICY_NORM, SOFT_FIGURES
};

// One update of soft actor-critic on each of several sampled batches.
typedef struct {
    SquashedPolicy policy;
    const Mlp *critics;      // [2] whose inputs are the policy's, and then the action
    const Mlp *targets;      // [2]
    bool layer_norm;         // in those four
    float *log_temperature;  // [1]
    Size log_temperature_at;
    Optimiser optimiser;  // of the policy and the temperature
    Optimiser critic_optimiser;
    Size threads;
    Size batches;
    Size size;
    Size steps;              // of the longest window
    const float *obs;        // [batches * size, policy.inputs.columns]
    const float *next_obs;   // [batches * size, policy.inputs.columns]
    const float *actions;    // [batches * size, policy.actions]
    const float *rewards;    // [steps, batches * size]
    const float *discounts;  // [steps, batches * size]
    const bool *last;        // [steps, batches * size] true at a window's last step
    const bool *terminated;  // [batches * size] at that step
    const float *weights;    // [batches * size]
    const float *noise;      // [batches, 2, policy.actions, size] for the actions at `next_obs`, and at `obs`
    Size ranks;              // the loss is a mean over them
    float pessimism;
    float tau;
    float wanted_entropy;
    float value_coef;
    Size updates;  // of the critics, before this call
    Size policy_delay;
    float *errors;    // [batches * size]
    double *figures;  // [batches, SOFT_FIGURES]
} SoftUpdate;

// Clips a gradient that torch has computed, and applies it.
typedef struct {
    Optimiser optimiser;
    float *gradient;  // [optimiser.size]
    double *norm;     // [1]
} OptimiserStep;

// An unpadded convolution on channels-last images, and its features at the places that have changed.
typedef struct {
    Size height;
    Size width;
    Size channels;
    Size kernel_height;
    Size kernel_width;
    Size stride_down;
    Size stride_across;
    Size out_height;
    Size out_width;
    Size outputs;
    Size screens;
    Size capacity;
    const float *weight;  // [outputs, kernel_height, kernel_width, channels]
    const float *bias;    // [outputs]
    float *d_weight;      // [outputs, kernel_height, kernel_width, channels]
    float *d_bias;        // [outputs]
    float *packed;        // [kernel_height * kernel_width * channels, 64]
    int32_t *rows;        // [screens, out_height, out_width] the table's row for each place
    int32_t *origins;     // [capacity] the entry of `rows` that each row was made for
    int32_t *replaces;    // [capacity] the row that the screen's parent has at that place, or -1
    float *table;         // [capacity, outputs]
    int64_t *used;        // [1] of the table's rows
} Convolution;

// Convolutions and activations in turn, and a dense layer without its bias.
typedef struct {
    Size screens;
    Size envs;  // how many screens back the same env's last one is
    Size height;
    Size width;
    Size channels;
    const uint8_t *pixels;  // [screens, height, width, channels]
    const uint8_t *before;  // [screens, height, width, channels] or NULL, to go on from the call that had these pixels
    const float *offset;    // [height, width, channels]
    float factor;
    Size depth;
    const Convolution *layers;  // [depth]
    int activation;
    Size features;
    Size flat;
    const float *weight;  // [features, flat]
    float *packed;        // [features * flat]
    double most_changed;  // above which nothing is computed
    double *changed;      // [1] the share of the convolutions' work that has to be done
    float *sums;          // [screens, features]
} Encode;

typedef struct {
    Encode forward;
    float *d_sums;    // [forward.screens, forward.features] which it overwrites
    float *d_weight;  // [forward.features, forward.flat]
} EncodeBackward;

// Each returns a Status.
int act(const Act *call);
int draw(const Draw *call);
int measure_tape(const MeasureTape *call);
int towers_forward(const TowersForward *call);
int towers_backward(const TowersBackward *call);
int actor_critic_update(const ActorCriticUpdate *call);
int minibatch_loss(const MinibatchLoss *call);
int q_update(const QUpdate *call);
int squashed_act(const SquashedAct *call);
int soft_update(const SoftUpdate *call);
int optimiser_step(const OptimiserStep *call);
int encode_screens(const Encode *call);
int encode_screens_backward(const EncodeBackward *call);
