"""Whole runs on tensor envs."""

import json
from functools import partial

import pytest
import torch

from actorlearner import UsageError, load_policy
from actorlearner.algorithms import PPO
from actorlearner.algorithms.registry import BUILT_IN
from actorlearner.cli import main
from actorlearner.fast.acting import NativeRunner
from tests import toys
from tests.commands import ROOT, metrics, weights
from tests.tensor.envs import Clocks, ClocksForRslRl, in_tensors

SMALL = {"env_backend": "tensor", "envs_per_actor": 4, "rollout_length": 8, "steps": 128}


def test_the_example_learns_in_the_native_kernels(train, messages, monkeypatch):
    monkeypatch.chdir(ROOT)
    drawn, choose = [], NativeRunner.choose
    monkeypatch.setattr(NativeRunner, "choose", lambda self, *rest: drawn.append(self.network) or choose(self, *rest))
    result = train(
        "examples/tensor_env.toml",
        env="examples/tensor_env.py:Drones",
        envs_per_actor=256,
        minibatch_size=1536,
        stop_at_return=60,
    )
    assert result.stop_reason == "return"
    assert any("updates run in the native kernels" in line for line in messages)
    assert drawn and all(drawn)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("algo", BUILT_IN)
def test_every_algorithm_learns_what_it_does_from_the_same_env_in_numpy(train, algo, fast):
    replays = "replay_start" in BUILT_IN[algo].feed.options
    env = partial(toys.Sampled, toys.box(3), None if algo == "dqn" else toys.box(2, low=-1, high=1), lambda a: a.sum())
    options = SMALL | {"algo": algo, "fast": fast, "reward_max": 0.5} | ({"replay_start": 100} if replays else {})
    tensor = train(env=in_tensors(env), **options)
    # The defaults differ by the back end, so the other run is given every option of this one.
    plain = train(tensor.run_dir / "config.toml", env=env, env_backend="sync")
    torch.testing.assert_close(weights(tensor.run_dir), weights(plain.run_dir), atol=1e-4, rtol=1e-3)
    assert tensor.mean_return_100 == pytest.approx(plain.mean_return_100, abs=1e-4)


def test_an_algorithms_own_rewards_are_learned_from_and_the_envs_are_reported(train):
    class Negated(PPO):
        def rewards(self, batch):
            return batch.reward.neg_()

        def update(self, batch, progress):
            assert (batch.reward < 0).all()
            return super().update(batch, progress)

    result = train(env=Clocks, algo=Negated, **SMALL | {"envs_per_actor": 1})
    assert (result.mean_return_100, metrics(result.run_dir)[-1]["reward/mean"]) == (3, 1.5)


def test_the_env_is_made_once_and_takes_calls(train):
    def lengthen(report, run):
        run.call_envs("set_length", 6)

    Clocks.made.clear()
    result = train(env=Clocks, callbacks=lengthen, report_steps=32, episode_window=4, **SMALL)
    assert [(env.num_envs, env.closed) for env in Clocks.made] == [(4, True)]
    assert metrics(result.run_dir)[-1]["episode/length"] == 6


def test_an_env_is_closed_if_the_run_is_refused(train):
    with pytest.raises(UsageError, match="--random-shift"):
        train(env=Clocks, algo="ppo", random_shift=2, **SMALL)
    assert Clocks.made[-1].closed


@pytest.mark.parametrize(
    "option",
    [{"actors": 2}, {"double_buffer": True}, {"batch_rollouts": 2}, {"rank_data": "split"}, {"hindsight": True}],
    ids=lambda option: next(iter(option)),
)
def test_what_needs_other_processes_is_refused(train, option):
    with pytest.raises(UsageError, match=f"--env-backend tensor.*--{next(iter(option)).replace('_', '-')}"):
        train(env=Clocks, **SMALL | option)


def test_a_run_is_resumed_scored_and_checked(tmp_path, capsys):
    env, run = ["--env", "tests.tensor.envs:ClocksForRslRl", "--env-backend", "tensor"], str(tmp_path / "run")
    assert main(["train", *env, "--envs-per-actor", "4", "--steps", "100", "--run-dir", run]) == 0
    assert main(["resume", run, "--steps", "200"]) == 0
    assert main(["check", *env]) == 0
    capsys.readouterr()
    assert main(["eval", run, "--episodes", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [3, 6]


def test_the_critic_entry_is_for_the_critic_only_unless_the_user_says_otherwise(train):
    blind, seeing = (load_policy(train(env=ClocksForRslRl, **SMALL, **more)) for more in ({}, {"critic_only": []}))
    assert blind.predict({"policy": torch.zeros(2)})[0].shape == (3,)
    with pytest.raises(UsageError, match=r"critic.* is missing"):
        seeing.predict({"policy": torch.zeros(2)})


class Telling(Clocks):
    def close(self):
        torch.save([self.rank, self.seed, self.obs], f"rank-{self.rank}.pt")


@pytest.mark.slow
def test_each_rank_has_its_own_envs(commands, tmp_path):
    flags = "--env-backend tensor --learners 2 --envs-per-actor 4 --rollout-length 8 --steps 128 --run-dir run"
    commands.run(f"train --env tests.tensor.test_training:Telling {flags}")
    (_, first, obs), (_, second, same) = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
    assert abs(first - second) >= 4 and obs[0].tolist() == same[0].tolist() == [8, 0]
    assert metrics(tmp_path / "run")[-1]["env_steps"] == 128
