"""Whole runs with central inference."""

import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from actorlearner import UsageError
from actorlearner.algorithms import IMPALA
from tests import toys
from tests.commands import accounted_for, actor_pids, free_port, metrics, summary, until
from tests.integration.test_inproc import JITTERY, with_threads

# The env refuses to step in a process that has torch, and its network's file imports torch.
FILES = {
    "light.py": """
import sys
from gymnasium.envs.classic_control import CartPoleEnv

class Light(CartPoleEnv):
    def step(self, action):
        assert "torch" not in sys.modules
        return super().step(action)
""",
    "heavy.py": """
from torch import nn

class Encoder(nn.Sequential):
    def __init__(self, space, activation):
        super().__init__(nn.Linear(space.shape[0], 8), activation())
""",
}


class Agreeing(IMPALA):
    def extra_losses(self, batch, outputs):
        torch.testing.assert_close(outputs.log_prob, batch.log_prob, atol=1e-5, rtol=1e-5)
        return {"checked": outputs.values.sum() * 0}


class Breaking(nn.Linear):
    def __init__(self, space):
        super().__init__(space.shape[0], 8)

    def forward(self, x):
        if threading.current_thread().name == "inference":
            raise ArithmeticError("the network is broken")
        return super().forward(x)


@pytest.mark.slow
def test_a_cue_is_remembered_by_the_server(tmp_path):
    options = {"env": "tests.toys:Cue", "core": "gru", "core_size": 32, "rollout_length": 8, "envs_per_actor": 32}
    result = with_threads(tmp_path, 2, **options, inference="central", lr=3e-3, steps=200_000, stop_at_return=0.95)
    assert result["stop_reason"] == "return"
    assert accounted_for(result)
    assert np.mean([row.get("inference/batch_size", 0) for row in metrics(tmp_path)]) > 16


@pytest.mark.parametrize("lag", [0, 1])
def test_a_fixed_lag_is_exact(tmp_path, lag):
    algo = "impala" if lag else Agreeing
    with_threads(tmp_path, 2, **JITTERY, inference="central", algo=algo, core="lstm", lag=lag, report_seconds=1e-6)
    assert [row["policy_lag/mean"] for row in metrics(tmp_path)] == [0] + [lag] * 9
    assert ("loss/checked" in metrics(tmp_path)[-1]) == (lag == 0)


def test_an_error_in_the_server_ends_the_run_with_it(train):
    with pytest.raises(ArithmeticError, match="the network is broken"):
        train(env="CartPole-v1", actors=1, inference="central", encoder=Breaking)


def test_options_that_do_not_suit_it_are_named(train, messages):
    with pytest.raises(UsageError, match="--actors 0 has none"):
        train(env=toys.Toy, inference="central")
    train(env=toys.Toy, inference_batch=8, steps=1)
    assert "--inference-batch will have no effect without --inference central" in messages


@pytest.fixture
def files(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in FILES:
        sys.modules.pop(Path(name).stem, None)


def test_a_scripts_actors_never_import_torch(train, files):
    from heavy import Encoder

    options = {"encoder": Encoder, "policy_kwargs": {"activation": nn.ReLU}, "transforms": ["stack=2"], "profile": True}
    result = train(env="light:Light", actors=1, inference="central", steps=2048, max_restarts=0, **options)
    assert result.env_steps >= 2048
    assert (result.run_dir / "profile" / "inference.txt").exists()


def test_local_and_remote_actors_have_no_torch_and_a_dead_or_frozen_one_holds_up_no_other(commands, files, tmp_path):
    commands.run("keygen keys")
    address, run = f"tcp://127.0.0.1:{free_port()}", tmp_path / "run"
    options = "--env light.py:Light --inference central --core gru --core-size 8 --envs-per-actor 4 --steps 1G"
    learner = commands.start(
        f"train {options} --actors 2 --bind {address} --key keys --report-seconds 0.1 --run-dir run"
    )
    remote = commands.start(f"actor --connect {address} --key keys")

    def delivering(*ids):
        seen, wanted = len(metrics(run)), {f"actor_steps_per_second/{number}" for number in ids}
        until(
            lambda: any({name for name in row if "second/" in name} == wanted for row in metrics(run)[seen:]),
            lambda: learner.output + remote.output,
        )

    delivering(0, 1, 2)
    frozen, killed = actor_pids(run)
    os.kill(frozen, signal.SIGSTOP)
    os.kill(killed, signal.SIGKILL)
    until(lambda: killed not in actor_pids(run))
    delivering(1, 2)
    os.kill(frozen, signal.SIGCONT)
    remote.kill()
    delivering(0, 1)
    until(lambda: metrics(run)[-1]["inference/actors"] == 2)
    learner.terminate()
    learner.ends(143)
    assert summary(run)["actor_restarts"] == 1
    assert accounted_for(summary(run))
