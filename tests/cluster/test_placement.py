"""Which card and which interface each process takes. The cards are stand-ins."""

import json
import os
import signal
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import psutil
import pytest
import torch
from torch import distributed as dist

from actorlearner import UsageError
from actorlearner.algorithms.group import RankLost
from actorlearner.config.schema import Config
from actorlearner.launch.cluster import gpus
from actorlearner.learner.ranks import Ranks
from actorlearner.processes import hardware
from tests.commands import actor_pids, alive, metrics, until

ENDLESS = "train --env tests.toys:Slow --env-kwargs seconds=0.002 --envs-per-actor 2 --steps 1G --report-seconds 0.2"


@pytest.fixture
def rank_0(monkeypatch):
    """Rank 0 of two, whose other rank has joined and says nothing more."""
    store = dist.HashStore()
    store.set("host/1", "127.0.0.1")
    store.add("beats/1", 1)
    monkeypatch.setattr(dist, "init_process_group", lambda *args, **kwargs: None)
    return Ranks(store, "127.0.0.1", 0, 2, 0.5)


@pytest.mark.parametrize(("count", "cards"), [(1, [0, 0, 0]), (2, [0, 1, 0]), (4, [0, 1, 2])])
def test_ranks_and_actors_take_the_cards_in_turn(monkeypatch, count, cards):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch, "ones", lambda *size, device: MagicMock(device=torch.device(device)))
    assert [hardware.device("auto", turn=turn).index for turn in range(3)] == cards
    assert hardware.device("cuda:0", turn=1).index == 0


@pytest.mark.parametrize(
    ("device", "other", "summed_on"),
    [
        ("cuda:0", "another card", "meta"),
        ("cuda:0", "the same", "cpu"),
        ("cuda:0", False, "cpu"),
        ("mps", False, "cpu"),
    ],
)
def test_nccl_is_used_only_if_each_rank_has_a_card_of_its_own(rank_0, monkeypatch, device, other, summed_on):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="first"))
    monkeypatch.setattr(rank_0, "gather", lambda mine: [mine, mine if other == "the same" else other])
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.zeros(tensor.shape))  # `meta` holds no data
    seen, done = [], SimpleNamespace(wait=lambda *limit: True, is_completed=lambda: True)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, async_op: seen.append(tensor.device.type) or done)
    rank_0.use_device(torch.device(device))
    rank_0.all_reduce_in_place([torch.ones(2, device="meta")])
    assert rank_0.all_reduce_sum(torch.ones(2, device="meta")).is_meta
    assert seen == [summed_on] * 2


def test_a_sum_on_a_card_is_given_up_when_a_rank_is_lost_and_never_holds_the_stream(rank_0, monkeypatch):
    endless = SimpleNamespace(is_completed=lambda: False, wait=lambda *limit: pytest.fail("the stream is held"))
    monkeypatch.setattr(dist, "all_reduce", lambda tensor, async_op: endless)
    rank_0._by_nccl = True
    with pytest.raises(RankLost, match="rank 1 is stuck"):
        rank_0.all_reduce_in_place([torch.ones(2, device="meta")])


@pytest.mark.parametrize(
    ("options", "cards", "rank", "actor"),
    [
        ({}, 0, 0, 0),
        ({}, 1, 1, 0),
        ({"device": "cuda"}, 0, 1, 0),
        ({"learners": 2}, 1, 0.25, 0),
        ({"actor_device": "cuda"}, 1, 0.25, 0.25),
        ({"actor_device": "auto"}, 2, 1, 0.25),
        ({"device": "cpu", "actor_device": "cuda"}, 2, 0.25, 0.25),  # its evaluator acts on a card
        ({"device": "cpu", "env_kwargs": {"sim": "cuda:0"}}, 2, 0.25, 0.25),
    ],
)
def test_each_ray_worker_reserves_the_gpu_that_it_uses(options, cards, rank, actor):
    config = Config.of({"env": "CartPole-v1", "actors": 2} | options)
    assert (gpus.for_rank(config, cards), gpus.for_actor(config, cards)) == (rank, actor)


def test_ray_refuses_a_numbered_card():
    with pytest.raises(UsageError, match="Give --device cuda"):
        gpus.for_rank(Config.of({"env": "CartPole-v1", "device": "cuda:1"}), 2)


def test_every_ranks_actors_are_listed_and_a_killed_rank_0_is_named_in_one_line(commands, tmp_path):
    command, run = commands.start(f"{ENDLESS} --learners 2 --actors 1 --quiet --run-dir run"), tmp_path / "run"
    until(lambda: metrics(run) and len(actor_pids(run)) == 2, lambda: command.output)
    victim = psutil.Process(actor_pids(run)[1])
    assert json.loads((run / "processes.json").read_text())["ranks"][1] in [each.pid for each in victim.parents()]
    victim.kill()
    until(lambda: victim.pid not in actor_pids(run))
    time.sleep(0.5)
    family, before = command.family(), command.output
    command.kill()
    until(lambda: not alive(family), lambda: f"the end of {alive(family)}", 30)
    (line,) = command.output.removeprefix(before).splitlines()
    assert "rank 0 has died" in line and f"actorlearner resume {run}" in line


@pytest.mark.slow
def test_ranks_on_two_machines_connect_although_rank_0_knows_itself_as_loopback(commands, machines, tmp_path):
    job = {"WORLD_SIZE": "2", "MASTER_PORT": "29500"}
    first, second = (
        commands.start(f"{ENDLESS} --actors 0 --run-dir run", prefix=each.prefix, RANK=str(n), MASTER_ADDR=host, **job)
        for n, (each, host) in enumerate(zip(machines, ["127.0.1.1", machines[0].address], strict=True))
    )
    until(lambda: metrics(tmp_path / "run"), lambda: first.output + second.output)
    before = second.output
    os.kill(first.pid, signal.SIGKILL)
    (line,) = second.ends(1).removeprefix(before).splitlines()
    assert "rank 0 has died" in line and "actorlearner resume" in line
