"""The queuer, with real links whose every message the test decides."""

import uuid
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from actorlearner import RunFailed
from actorlearner.config.schema import ActorConfig
from actorlearner.data.rollout import stack
from actorlearner.learner.trainer import Update
from actorlearner.runs.reporting import Period
from actorlearner.transport import keys, queuer, sockets, wire
from actorlearner.transport.link import Link
from actorlearner.transport.members import Terms
from actorlearner.transport.pacing import Snapshot
from actorlearner.transport.rollouts import to_message
from tests import toys
from tests.commands import until
from tests.transport.test_wire import sample


class Bench:
    def __init__(self, stack, address=None, key=None, **options):
        self.stack, (self.rollout, self.layout) = stack, sample(env=toys.Toy)
        listener = stack.enter_context(closing(sockets.Listener(address or f"inproc://{uuid.uuid4()}", key)))
        terms = Terms({"options": {"actor_timeout": 60}}, {"main": self.layout}, lambda spaces, fingerprint: None)
        self.address, self.version = listener.address, 0
        self.queuer = queuer.Queuer(listener, ActorConfig(**options), terms, Snapshot(0, lambda: "weights 0"))
        self.ledger = self.queuer.ledger
        stack.callback(self.queuer.close, True)

    def join(self, key=None, seconds=20):
        link = self.stack.enter_context(closing(Link(self.address, key)))
        link.join(seconds)
        link.ready({}, "")
        link.version = 0
        return link

    def credit(self, link):
        if grant := link.wait_for_credit(in_order=False):
            link.version = grant["version"]
            assert grant["weights"] == f"weights {link.version}"

    def send(self, link, **changes):
        link.send([to_message(replace(self.rollout, version=link.version, **changes), self.layout)], False)

    def learn(self):
        batch = until(lambda: self.queuer.get(0.1))
        self.version += 1
        self.queuer.publish(self.version, lambda version=self.version: f"weights {version}")
        return batch["main"]

    def cycle(self, link):
        self.credit(link)
        self.send(link)
        return self.learn()


@pytest.fixture
def bench():
    with ExitStack() as stack:
        yield lambda **options: Bench(stack, **options)


def test_calls_to_envs_reach_each_actor_once_and_a_late_one_too(bench):
    bench = bench(credits=1)
    early = bench.join()
    for calls in ("a", "ab", "ab", "abc", "abc"):
        bench.credit(early)
        bench.send(early)
        until(lambda: bench.queuer.get(0.1))
        bench.version += 1
        bench.queuer.publish(bench.version, lambda version=bench.version: f"weights {version}", tuple(calls))
        until(lambda: bench.queuer.members.version == bench.version)
    bench.credit(early)
    bench.credit(late := bench.join())
    assert early.env_calls == late.env_calls == ["a", "b", "c"]


def test_credits_bound_what_waits_for_a_learner_that_takes_nothing(bench):
    bench = bench(credits=2, queue_size=3, batch_rollouts=2)
    link = bench.join()
    for _ in range(8):
        bench.credit(link)
        bench.send(link)
    until(lambda: bench.queuer.held == 8)
    bench.send(link)
    until(lambda: bench.ledger.dropped == {"duplicate": 1})
    assert bench.queuer.metrics()["queuer/depth"] == 3
    assert bench.learn().reward.shape == (8, 8)


def test_a_paused_actors_stale_rollout_is_dropped_and_counted(bench, messages):
    bench = bench(max_lag=10, credits=1)
    paused, busy = bench.join(), bench.join()
    bench.credit(paused)
    for _ in range(100):
        bench.cycle(busy)
    bench.send(paused)
    until(lambda: bench.ledger.dropped == {"stale": 1})
    assert any("actor 0 at a policy lag of 100" in line for line in messages)
    assert bench.cycle(paused).version >= 99


def test_a_late_actor_starts_with_the_newest_weights(bench):
    bench = bench(credits=1)
    early = bench.join()
    for _ in range(5):
        bench.cycle(early)
    assert bench.cycle(bench.join()).version == 5


def test_lost_weights_show_as_runaway_lag_and_are_sent_again(bench, messages):
    bench = bench(max_lag=3, credits=1)
    link, lost = bench.join(), []
    bench.cycle(link)
    take = link._take

    def lose_one(message):
        if "weights" in message and not lost:
            lost.append(message.pop("version"))
            del message["weights"]
        take(message)

    link._take = lose_one
    for _ in range(12):
        bench.credit(link)
        bench.send(link)
        if batch := bench.queuer.get(0.5):
            bench.version += 1
            bench.queuer.publish(bench.version, lambda version=bench.version: f"weights {version}")
    assert any("policy lag of 4" in line for line in messages)
    assert bench.version - batch.version <= 3


def test_bad_messages_are_dropped_and_counted_and_good_ones_still_pass(bench):
    bench = bench()
    link = bench.join()
    with closing(sockets.connect(bench.address, None)) as stranger:
        foreign = wire.encode({"kind": "rollout", "run": "another"})
        for frames in ([b""], [b"\xc1", b"x"], wire.encode([1]), wire.encode({"kind": 3}), foreign):
            stranger.send_multipart(frames)
        until(lambda: bench.ledger.bad_messages == 5)
    actions, reward = bench.rollout.actions["discrete"], bench.rollout.reward
    for change in ({"actions": {"discrete": actions + 2}}, {"reward": reward[1:]}, {"reward": reward * np.nan}):
        bench.credit(link)
        bench.send(link, **change)
    bench.cycle(link)
    link._sequence -= 1
    bench.send(link)
    until(lambda: bench.ledger.dropped == {"malformed": 3, "duplicate": 1})
    assert bench.ledger.received == 5


def test_another_protocol_is_refused_with_the_reason_on_both_sides(bench, messages):
    with closing(sockets.connect(bench().address, None)) as stranger:
        stranger.send_multipart(wire.encode({"kind": "hello", "protocol": 99}))
        assert stranger.poll(20_000)
        assert "protocol 99" in wire.decode(stranger.recv_multipart())["reason"]
    assert any("protocol 99" in line for line in messages)


def test_the_queuers_own_error_reaches_the_learner(bench, monkeypatch):
    monkeypatch.setattr(queuer.rollouts, "batch_of", lambda deliveries: 1 / 0)
    bench = bench()
    with pytest.raises(ZeroDivisionError):
        bench.cycle(bench.join())


def test_only_the_runs_actor_key_is_admitted(bench):
    ours, theirs = keys.generate(), keys.generate()
    bench = bench(address="tcp://127.0.0.1:*", key=ours["learner"])
    for key in (None, theirs["actor"], replace(theirs["actor"], peer=ours["learner"].public_key)):
        with pytest.raises(RunFailed, match="gave up after"):
            bench.join(key, 0.5)
    assert bench.ledger.bytes == 0
    assert bench.cycle(bench.join(ours["actor"])).version == 0


def test_an_actor_that_has_gone_is_forgotten(bench):
    bench = bench(address="tcp://127.0.0.1:*")
    link = bench.join()
    bench.cycle(link)
    link._socket.close(0)
    link._run = None
    until(lambda: bench.queuer.actors == 0)
    assert bench.cycle(bench.join()).slots[0] == 0


def test_a_remote_actor_that_falls_silent_is_forgotten(bench, messages, monkeypatch):
    monkeypatch.setattr(queuer, "_TICK_SECONDS", 0.04)
    bench = bench(actor_timeout=0.2)
    bench.credit(bench.join())
    until(lambda: "actor 0 has made no progress for 0.2 s" in messages)
    assert bench.queuer.actors == 0


def test_a_batchs_mean_lag_counts_each_rollout(bench):
    rollout, period = bench().rollout, Period()
    period.add(Update(stack([replace(rollout, version=version) for version in (2, 5, 5)]), {}, 0.0), 6)
    figures = period.take(1.0, {})
    assert (figures["policy_lag/mean"], figures["policy_lag/max"]) == (2, 4)
