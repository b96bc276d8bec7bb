// The whole library is this one unit, compiled once for each instruction set. Each file uses only those above it.
//
// Work is done on blocks of BLOCK rows, stored as [features, BLOCK]. A block stays in the cache from the first layer
// to the last gradient, vectors run along its rows whatever the widths are, and weights are read where torch has them.
// A recurrent core is the exception: a step of it has few rows, so its vectors run along the features.

#include "kernels.h"

#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// clang-format off
#include "cpu.c"
#include "maths.c"
#include "arena.c"
#include "team.c"
#include "block.c"
#include "matmul.c"
#include "packed.c"
#include "activations.c"
#include "layer.c"
#include "mlp.c"
#include "inputs.c"
#include "embedding.c"
#include "sparse_grid.c"
#include "grid.c"
#include "entities.c"
#include "set.c"
#include "pointer.c"
#include "encoder.c"
#include "batch.c"
#include "cells.c"
#include "core.c"
#include "network.c"
#include "split.c"
#include "head.c"
#include "act.c"
#include "optimiser.c"
#include "trainer.c"
#include "autograd.c"
#include "returns.c"
#include "objective.c"
#include "actor_critic.c"
#include "q_learning.c"
#include "squashed.c"
#include "layer_norm.c"
#include "soft_actor_critic.c"
#include "patches.c"
#include "cnn.c"
#include "cnn_backward.c"
