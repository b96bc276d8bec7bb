"""Rejax's PPO, which compiles Gymnax's envs into its loop and always has a separate critic. It never evaluates."""

import time
from typing import Any

import jax
import trial
from rejax import PPO

SETTINGS = {
    "cartpole": {
        "env": "CartPole-v1",
        "num_envs": 256,
        "num_steps": 16,
        "num_epochs": 1,
        "num_minibatches": 1,
        "agent_kwargs": {"activation": "tanh"},
    },
    "pendulum": {
        "env": "Pendulum-v1",
        "num_envs": 64,
        "num_steps": 64,
        "num_epochs": 10,
        "num_minibatches": 64,
        "agent_kwargs": {"activation": "relu"},
    },
}
CALL_SECONDS = 0.3  # long enough that returning to Python costs nothing


def train_for_ever(algo: Any, iteration_size: int) -> None:
    train = jax.jit(lambda state, count: jax.lax.fori_loop(0, count, lambda _, each: algo.train_iteration(each), state))
    state = algo.init_state(jax.random.PRNGKey(trial.SEED))
    state = jax.block_until_ready(train(train(state, 1), 1))  # the first result's types compile it a second time
    steps, count = 0, 1
    while True:
        start = time.perf_counter()
        state = jax.block_until_ready(train(state, count))
        steps += count * iteration_size
        trial.trained(steps)
        count += count * (time.perf_counter() - start < CALL_SECONDS)


if __name__ == "__main__":
    ppo = PPO.create(**SETTINGS[trial.WORKLOAD])
    train_for_ever(ppo, ppo.iteration_size)
