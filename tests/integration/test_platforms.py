"""What Windows lacks is refused by name. These run on any system, by hiding what it has."""

import select
import sys

import pytest

from actorlearner import UsageError
from actorlearner.envs import ProcessVectorEnv
from actorlearner.launch.cluster import ranks
from actorlearner.transport import sockets


def test_env_workers_are_refused_without_poll(monkeypatch):
    monkeypatch.delattr(select, "poll", raising=False)
    with pytest.raises(UsageError, match="--env-backend sync"):
        ProcessVectorEnv("CartPole-v1", 1, 1)


def test_windows_is_refused_ipc_and_local_ranks(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    sockets.check_address("tcp://127.0.0.1:5555", binding=True)
    with pytest.raises(UsageError, match="Write tcp://"):
        sockets.check_address("ipc://learner", binding=True)
    with pytest.raises(UsageError, match="--learners 1"):
        ranks.serve_store("127.0.0.1", 1)
