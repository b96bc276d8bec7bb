"""Real envs train from one command each. Those that are not installed are skipped."""

import numpy as np
import pytest

from actorlearner.cli import main
from actorlearner.policy.blueprint import Blueprint
from tests.commands import summary
from tests.parts import plan_for, rollouts_of

COMMANDS = {
    "minatar": "--env MinAtar/Breakout-v1",
    "minigrid": "--env minigrid:MiniGrid-Empty-5x5-v0",
    "popgym": "--env popgym:popgym-RepeatPreviousEasy-v0 --core gru",
    "gymnasium": "pendulum",
    "Box2D": "lunarlander",
    "pygame": "carracing --minibatch-size 16",
    "mujoco": "hopper",
    "vizdoom": "--env vizdoom.gymnasium_wrapper:VizdoomBasic-v1 --transforms grey resize=60x80",
    "ale_py": "pong",
    "envpool": "pong --env-backend envpool --double-buffer",
}


@pytest.mark.parametrize("package", COMMANDS)
def test_trains(tmp_path, monkeypatch, package):
    pytest.importorskip("Box2D" if package == "pygame" else package)
    monkeypatch.chdir(tmp_path)
    brief = "--actors 1 --envs-per-actor 2 --rollout-length 16 --steps 64 --run-dir run"
    assert main(f"train {COMMANDS[package]} {brief}".split()) == 0
    assert summary("run")["env_steps"] >= 64
    assert summary("run")["actor_restarts"] == 0


@pytest.mark.parametrize("backend", ["native", "sync"])
def test_atari_gives_stacks_of_grey_frames(backend):
    pytest.importorskip("ale_py")
    (rollout,) = rollouts_of(plan_for(env="ALE/Pong-v5", env_backend=backend, envs_per_actor=1, rollout_length=20))
    frames = rollout.obs["observation"]
    assert (frames.shape, frames.dtype) == ((21, 1, 84, 84, 4), np.uint8)
    assert np.array_equal(frames[1:, ..., :3], frames[:-1, ..., 1:])
    assert not np.array_equal(frames[-1], frames[-2])


def test_atari_scores_are_unclipped_and_cover_whole_games():
    pytest.importorskip("ale_py")
    plan = plan_for(
        env="ALE/SpaceInvaders-v5",
        envs_per_actor=1,
        rollout_length=1200,
        terminal_on_life_loss=True,
        encoder="mlp",
        hidden=[4],
    )
    (rollout,) = rollouts_of(plan)
    end = rollout.episodes["step"][0] + 1
    assert rollout.episodes["return"][0] == rollout.reward[:end].sum() > np.count_nonzero(rollout.reward[:end])
    assert rollout.terminated[:end].sum() == 3


@pytest.mark.parametrize(
    ("keywords", "shape", "frames"),
    [
        ({"full_action_space": True}, (4, 84, 84), 4),
        ({"mode": 0, "frameskip": 2}, (4, 84, 84), 4),
        ({"obs_type": "ram"}, (128,), 1),
    ],
)
def test_atari_takes_keywords_and_keeps_its_frames_apart(keywords, shape, frames):
    pytest.importorskip("ale_py")
    plan = plan_for(env="ALE/Pong-v5", env_kwargs=keywords)
    (leaf,) = Blueprint(plan.config.policy, plan.spaces).policy_spaces().leaves
    assert (leaf.shape, leaf.frames) == (shape, frames)
