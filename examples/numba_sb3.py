"""Trains Stable-Baselines3's PPO on 16,384 games of Moth in 4 worker processes. Ctrl-C saves and stops.

python examples/numba_sb3.py
"""

import argparse
import signal
import sys
from pathlib import Path

from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecMonitor

from actorlearner.sb3 import DistributedVecEnv

GAME = f"{Path(__file__).with_name('numba_game.py')}:make"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--workers", type=int, default=4, help="worker processes")
    parser.add_argument("--envs-per-worker", type=int, default=4096, help="games in each")
    parser.add_argument("--rollout-length", type=int, default=128, help="steps of each game in an iteration")
    parser.add_argument("--batch-size", type=int, default=32_768, help="steps in a minibatch")
    parser.add_argument("--epochs", type=int, default=4, help="passes over each iteration's steps")
    parser.add_argument("--iterations", type=int, default=20, help="rounds of playing and learning")
    parser.add_argument("--seed", type=int, default=0, help="of the games and the network")
    parser.add_argument("--out", type=Path, default=Path("runs/moth.zip"), help="where the model is saved")
    args = parser.parse_args()

    env = VecMonitor(DistributedVecEnv(GAME, args.workers, args.envs_per_worker))
    model = PPO(
        "MlpPolicy",
        env,
        n_steps=args.rollout_length,
        batch_size=args.batch_size,
        n_epochs=args.epochs,
        learning_rate=1e-3,
        gamma=0.97,
        seed=args.seed,
        verbose=1,
    )
    status = 0
    try:
        model.learn(args.iterations * args.rollout_length * env.num_envs, progress_bar=True)
    except KeyboardInterrupt:
        status = 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not cut the file short
        args.out.parent.mkdir(parents=True, exist_ok=True)
        model.save(args.out)
        env.close()
    print(f"Saved {args.out} after {model.num_timesteps:,} steps.")
    return status


if __name__ == "__main__":
    sys.exit(main())
