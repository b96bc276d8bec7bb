"""RLtools' SAC, with MKL. It steps Gymnasium's Python env."""

from with_rltools import Rescaled  # isort: skip  (it must say where RLtools keeps what it compiles)

import gymnasium as gym
import trial
from rltools import SAC


def main() -> None:
    width, batch = trial.SAC_SIZES[trial.WORKLOAD]
    sac = SAC(
        lambda: Rescaled(gym.make("Pendulum-v1", disable_env_checker=True)),
        enable_evaluation=False,
        interface_name=trial.WORKLOAD,
        STEP_LIMIT=10**9,
        REPLAY_BUFFER_CAP=100_000,
        ACTOR_BATCH_SIZE=batch,
        CRITIC_BATCH_SIZE=batch,
        ACTOR_HIDDEN_DIM=width,
        CRITIC_HIDDEN_DIM=width,
    )
    state, steps = sac.State(trial.SEED), 0
    while not state.step():
        steps += 1
        if steps > batch and steps % 50 == 0:  # it has begun to update
            trial.trained(steps)


if __name__ == "__main__":
    main()
