"""Each limit is made by sleeping, so that a busy machine does not move it."""

import asyncio
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch import nn

from actorlearner.config.schema import Config
from actorlearner.runs.bottleneck import PARTS, Bottleneck, Setup, fractions
from tests import toys
from tests.commands import free_port, metrics, summary

CENTRAL = {"inference": "central"}
BRIEF = {"envs_per_actor": 2, "rollout_length": 4, "max_seconds": 2, "report_seconds": 0.5, "threads": 1}


class Heavy(nn.Linear):
    def __init__(self, space, acting=0.0, learning=0.0):
        super().__init__(space.shape[0], 8)
        self.seconds = acting, learning

    def forward(self, x):
        time.sleep(self.seconds[torch.is_grad_enabled()])
        return super().forward(x)


LIMITS = {
    "env": ({"env": partial(toys.Slow, 0.02)}, "--actors"),
    "inference": ({"env": toys.Toy, "encoder": Heavy, "policy_kwargs": {"acting": 0.04}}, "--actors"),
    "learner": (
        {"env": toys.Toy, "encoder": Heavy, "policy_kwargs": {"learning": 0.2}, "algo": "appo", "epochs": 2},
        "--epochs",
    ),
}


@pytest.mark.parametrize("actors", [0, 1])
@pytest.mark.parametrize("part", LIMITS)
def test_the_slow_part_is_named_with_a_setting(train, messages, part, actors):
    options, setting = LIMITS[part]
    result = train(**{"algo": "impala"} | options, **BRIEF, actors=actors)
    assert result.bottleneck == part
    assert setting in result.bottleneck_advice
    stopped = next(index for index, line in enumerate(messages) if line.startswith("stopped ("))
    assert messages[stopped + 1].startswith(f"bottleneck: {part} (")
    assert any("ETA" in line and f"bottleneck: {part}" in line and setting in line for line in messages)
    assert sum(metrics(result.run_dir)[1][f"bottleneck/{each}"] for each in PARTS) == pytest.approx(1)


@contextmanager
def slow_link(port, seconds):
    """A relay on loopback to `port`, which holds all data back. Gives its own port."""

    async def pass_on(reader, writer):
        while data := await reader.read(2**20):
            loop.call_later(seconds, writer.write, data)

    async def serve(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(pass_on(reader, far_writer), pass_on(far_reader, writer), return_exceptions=True)

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        yield server.sockets[0].getsockname()[1]
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()


@pytest.mark.slow
def test_a_slow_link_is_named(commands, tmp_path):
    port, options = free_port(), "--env tests.toys:Toy --envs-per-actor 2 --max-seconds 2 --run-dir run"
    learner = commands.start(f"learner {options} --bind tcp://127.0.0.1:{port}")
    learner.says("--connect")
    with slow_link(port, 0.15) as relay:
        commands.start(f"actor --connect tcp://127.0.0.1:{relay}")
        assert "%), raise --credits" in learner.ends()
    assert summary(tmp_path / "run")["bottleneck"] == "network"


@pytest.mark.parametrize(
    ("spent", "busy", "expected"),
    [
        ({"env": 6, "inference": 2, "away": 10, "held": 0}, 0.3, [0.6, 0.2, 0.2, 0]),  # the learner waits
        ({"env": 1, "inference": 1, "away": 2, "held": 8}, 1.0, [0, 0, 0, 1]),  # the actors wait
        ({"env": 3, "inference": 1, "away": 4, "held": 6}, 0.6, [0.3, 0.1, 0, 0.6]),  # they take turns
        ({"env": 2, "inference": 0, "away": 2, "held": 8}, 0.1, [0.9, 0, 0, 0.1]),  # actors wait for a straggler
        ({"env": 1, "inference": 3}, 0.2, [0.2, 0.6, 0, 0.2]),  # inline
    ],
)
def test_shares_follow_who_waits_for_whom(spent, busy, expected):
    assert [fractions(spent, busy)[f"bottleneck/{part}"] for part in PARTS] == pytest.approx([*expected, 0])


@pytest.mark.parametrize(
    ("part", "options", "figures", "advice"),
    [
        ("learner", {}, {"learner/seconds_per_batch": 0.002}, "raise --batch-rollouts"),
        ("learner", {}, {"learner/seconds_per_batch": 0.5}, "raise --threads"),
        ("learner", {"actors": 3}, {"learner/seconds_per_batch": 0.5}, "try --device cuda"),
        ("learner", {"advice": "lower --updates-per-step"}, {}, "lower --updates-per-step"),
        ("inference", {}, {"actor/inference_microseconds": 1}, "raise --envs-per-actor"),
        ("learner", {"parameters": 5000}, {"learner/seconds_per_batch": 0.5}, "raise --batch-rollouts"),
        ("inference", {"actors": 16}, {"actor/inference_microseconds": 100}, "try --inference central"),
        ("inference", CENTRAL | {"parameters": 5000}, {}, "try --inference actor"),
        ("inference", CENTRAL, {"inference/busy_share": 0.2}, "try --double-buffer"),
        ("inference", CENTRAL | {"double_buffer": True}, {"inference/busy_share": 0.2}, "raise --envs-per-actor"),
        ("inference", CENTRAL, {"inference/busy_share": 1, "inference/batch_size": 500}, "raise --inference-batch"),
        ("inference", CENTRAL, {"inference/busy_share": 1, "inference/batch_size": 50}, "try --device cuda"),
        ("env", {"lag": 0}, {}, "raise --actors and --batch-rollouts"),
        ("env", {"bind": "ipc://socket"}, {}, "start more actors"),
        ("network", {"lag": 0}, {}, "try --lag 1"),
        ("env", {"actors": 3}, {}, "raise --actors, on more cores"),
    ],
)
def test_the_advice_suits_the_run(part, options, figures, advice):
    setup = Setup(4, options.get("parameters", 10**6), False, "bind" not in options, options.get("advice"))
    bottleneck = Bottleneck(Config.of(options), setup)
    bottleneck.add({f"bottleneck/{each}": float(each == part) for each in PARTS} | figures, 1.0)
    assert bottleneck.advice == advice
