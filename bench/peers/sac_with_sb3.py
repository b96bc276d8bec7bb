"""Stable-Baselines3's SAC on its defaults, until the last 10 episodes of the slow Pendulum average -200.

Several envs each get a process, and it still takes an update for each env step, as its manual advises.
"""

import slow_pendulum
import trial
from stable_baselines3 import SAC
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor


class UntilSolved(BaseCallback):
    def _on_step(self) -> bool:
        returns = [episode["r"] for episode in self.model.ep_info_buffer][-10:]
        return len(returns) < 10 or sum(returns) < -200 * 10


def main() -> None:
    makers = [slow_pendulum.make] * int(trial.ENVS)
    envs = SubprocVecEnv(makers, "fork") if len(makers) > 1 else DummyVecEnv(makers)
    SAC("MlpPolicy", VecMonitor(envs), gradient_steps=-1, seed=trial.SEED, device="cpu").learn(10**9, UntilSolved())
    trial.solved()


if __name__ == "__main__":
    main()
