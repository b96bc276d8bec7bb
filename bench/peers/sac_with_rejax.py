"""Rejax's SAC, which compiles Gymnax's Pendulum into its loop. It never evaluates."""

import trial
from rejax import SAC
from with_rejax import train_for_ever

if __name__ == "__main__":
    width, batch = trial.SAC_SIZES[trial.WORKLOAD]
    train_for_ever(SAC.create(env="Pendulum-v1", hidden_layer_sizes=(width, width), batch_size=batch, fill_buffer=1), 1)
