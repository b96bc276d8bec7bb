import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from actorlearner.envs.make import EnvMaker

pytest.importorskip("numba")
EXAMPLES = Path(__file__).parents[2] / "examples"


def test_moth_rewards_steering_and_reports_true_endings():
    env = EnvMaker(f"{EXAMPLES / 'numba_game.py'}:make").vector(2)
    observations, _ = env.reset(seed=0)
    lanterns = falls = 0
    for _ in range(200):
        x, y = observations[0, 4:] - 0.3 * observations[0, 2:4]
        steer = (1 if x > 0 else 2) if abs(x) > abs(y) else (3 if y > 0 else 4)
        observations, rewards, terminated, truncated, info = env.step(np.array([steer, 1]))
        assert observations in env.observation_space
        lanterns += rewards[0]
        if terminated[1]:
            falls += 1
            assert rewards[1] == -1 and info["final_obs"][1, 0] > 1 > observations[1, 0]
    assert truncated[0] and lanterns > 10 and falls > 5


def test_ppo_learns_moth_and_saves_on_ctrl_c(tmp_path):
    sb3 = pytest.importorskip("stable_baselines3")
    pytest.importorskip("tqdm")
    flags = ["--workers=1", "--envs-per-worker=128", "--rollout-length=32", "--batch-size=512", "--iterations=200"]
    command = [sys.executable, "-u", EXAMPLES / "numba_sb3.py", *flags, "--out", tmp_path / "moth.zip"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    ) as run:
        for line in run.stdout:
            if (found := re.search(r"ep_rew_mean *\| *(\S+)", line)) and float(
                found[1]
            ) > 2:  # random play scores below 0
                os.killpg(run.pid, signal.SIGINT)  # as a terminal does: to the workers too
                break
        output = run.communicate(timeout=60)[0]
    assert run.returncode == 130 and "Saved" in output
    assert sb3.PPO.load(tmp_path / "moth.zip").num_timesteps > 0
