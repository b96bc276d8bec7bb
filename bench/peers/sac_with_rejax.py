"""Rejax's SAC, which compiles Gymnax's Pendulum into its loop. It never evaluates."""

import trial
from rejax import SAC
from with_rejax import train_for_ever

if __name__ == "__main__":
    width, batch = trial.SAC_SIZES[trial.WORKLOAD]
    # On a CPU each of its steps slows down with the size of the buffer, so that is far below its default.
    sizes = {"hidden_layer_sizes": (width, width), "batch_size": batch, "buffer_size": 1000}
    train_for_ever(SAC.create(env="Pendulum-v1", fill_buffer=1, **sizes), 1)
