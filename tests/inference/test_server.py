"""A real server and queuer, which learn nothing, with actors on threads or links whose messages the test decides."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from actorlearner import RunFailed
from actorlearner.actor.acting import Acting
from actorlearner.actor.inference import server
from actorlearner.actor.inference.client import CentralPolicies
from actorlearner.actor.inference.server import Batcher
from actorlearner.actor.loop import Actor
from actorlearner.data.spaces import describe_all
from actorlearner.fast.acting import NativeRunner
from actorlearner.launch.source_factory import SourceFactory
from actorlearner.learner.progress import Progress
from actorlearner.learner.trainer import Trainers
from actorlearner.transport.link import Link
from tests import toys
from tests.commands import until
from tests.parts import plan_for, rollouts_of, stir, tensors, trainer_for
from tests.policy.test_agreement import FLAT, SCREEN, SHAPES

OBS = {"observation": np.ones((4, 3), np.float32)}
FIRST = np.ones(4, bool)


class Rig:
    def __init__(self, stack, **options):
        self.stack, self.address = stack, f"inproc://{uuid.uuid4()}"
        self.options = {"env": FLAT, "actors": 2, "inference": "central", "bind": self.address} | options
        self.plan = replace(plan_for(**self.options), mode="learner")
        self.trainers = Trainers({"main": trainer_for(self.plan)})
        self.policy = stir(self.trainers.first.policy, 0.03)
        self.threads = stack.enter_context(ThreadPoolExecutor())
        factory = SourceFactory(self.plan, self.trainers, stack, lambda: 0)
        factory.finished = True
        self.source = factory.start(None, None, Progress(self.plan.config.run, None, lambda: 0), None, None)
        self.server = self.source._queuer._server

    def start_actor(self):
        return self.threads.submit(Actor(self.address, give_up=30, own={"env": self.options["env"]}).run)

    def join(self):
        """Returns a new actor's link, its policies and its `Acting`."""
        link = self.stack.enter_context(closing(Link(self.address, None)))
        welcome = link.join(30)
        assert welcome["policies"] is None
        policies = CentralPolicies(link, welcome["served"], False)
        link.ready(describe_all(policies.spaces), policies.fingerprint)
        policies.load(grant := link.wait_for_credit(in_order=True))
        assert grant["weights"] is None
        acting = Acting(policies.runner("main", 4 * welcome["id"] + np.arange(4), 0), 4)
        acting.begin()
        return link, policies, acting

    def publish(self, version):
        self.source.publish_if_due(version, self.trainers.weights)
        until(lambda: self.source.get(version) or self.source._queuer.members.version == version)

    def force(self, action):
        with torch.no_grad():
            self.policy.network.output.bias[:2] = torch.tensor([1 - action, action]) * 100.0


def step(acting):
    return acting.choose(OBS).actions["discrete"].ravel().tolist()


def submit(joined, **changes):
    """Sends a request without waiting, and returns the function that waits."""
    link, policies, acting = joined
    request = {"method": "choose", "policy": "main", "version": policies.version, "slots": acting.runner._slots}
    return partial(link.wait_for_answer, link.request(request | {"arrays": OBS} | changes, False))


@pytest.fixture
def rig():
    with ExitStack() as stack:
        yield partial(Rig, stack)


class Pooled(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 2, 8, 8))


PRIVILEGED = spaces.Dict(state=toys.box(3), map=toys.image(3, 7, 7))
ALIKE = ("relu, separate", "gelu, plain start", "resnet", "grid", "lstm, double-buffered")  # to the server
CASES = {name: options for name, options in SHAPES.items() if name not in ALIKE} | {
    "transformed": {"env": SCREEN, "transforms": ["grey", "resize=36x36", "stack=2"], "core": "gru"},
    "critic only": {"env": partial(toys.Sampled, PRIVILEGED), "critic_only": ["map"], "core": "gru"},
    "frozen encoder": {"env": SCREEN, "frozen_encoder": Pooled},
    "epsilon-greedy": {"env": partial(toys.Masked, (7,), "observation"), "algo": "dqn"},
    "epsilon-greedy, in torch": {"env": partial(toys.Masked, (7,), "observation"), "algo": "dqn", "fast": False},
    "squashed": {"env": partial(toys.Sampled, toys.box(3), spaces.Box(-1e6, 1e6, (2,))), "algo": "sac"},
    "padded as on a GPU": {"env": FLAT, "core": "lstm", "envs_per_actor": 6},
}


@pytest.mark.parametrize("name", CASES)
def test_rollouts_are_those_of_local_inference_and_have_the_learners_log_probabilities(rig, name, monkeypatch):
    if "GPU" in name:
        rule = server._rows_to_run
        monkeypatch.setattr(server, "_rows_to_run", lambda count, _: rule(count, torch.device("meta")))
    # Copies of this env draw from the spaces that they are given, so each needs its own.
    make = toys.Sampled.__init__
    monkeypatch.setattr(toys.Sampled, "__init__", lambda self, *args, **named: make(self, *deepcopy(args), **named))
    rig = rig(**CASES[name])
    actors, got = [rig.start_actor(), rig.start_actor()], {0: [], 1: []}
    while min(map(len, got.values())) < 2:
        assert not any(actor.done() and actor.result() for actor in actors)
        if batch := rig.source.get(0):
            got[batch["main"].slots[0] // batch["main"].valid.shape[1]].append(batch["main"])
    # The kernels do not score an epsilon-greedy action, in the server as in an actor.
    is_scored = name != "epsilon-greedy" or not isinstance(rig.server.served["main"].runner, NativeRunner)
    for batch in map(tensors, got[0][:2] + got[1][:2]):
        torch.testing.assert_close(rig.policy.unroll(batch).log_prob * is_scored, batch.log_prob, atol=1e-5, rtol=1e-5)
    for ours, local in zip(got[0], rollouts_of(rig.plan, rig.policy, 2), strict=False):
        assert local.resets.any()
        for field in ("obs", "final_obs", "state", "final_state", "final_index"):
            torch.testing.assert_close(getattr(ours, field), getattr(local, field), atol=1e-5, rtol=1e-5)


def test_an_actor_scales_actions_as_the_policy_does(rig):
    rig = rig(**CASES["squashed"])
    actions = rig.join()[1].rollout_spec("main", 8, 4).actions
    assert actions.for_env({"continuous": np.array([[0.5, -1]])}).tolist() == [[5e5, -1e6]]


def test_a_batch_does_not_wait_once_all_actors_have_asked():
    batcher = Batcher(size=100, seconds=1000)
    batcher.actors = 2
    for _ in range(2):
        batcher.put(SimpleNamespace(slots=range(4), arrived=time.monotonic()))
    assert len(batcher.take()) == 2


def test_a_batch_goes_once_it_is_full_and_a_silent_actor_costs_only_the_deadline(rig):
    rig = rig(inference_wait_seconds=0.5, inference_batch=8)
    a, b, c = (rig.join() for _ in range(3))

    def batch_size(*actors):
        rig.server.metrics()
        for wait in list(map(submit, actors)):
            wait()
        return until(lambda: rig.server.metrics().get("inference/batch_size"))

    batch_size(a, b)
    assert batch_size(a, b) == 8
    assert batch_size(a, b, c) == 6  # eight, and then four
    start = time.monotonic()
    assert batch_size(a) == 4
    assert time.monotonic() - start >= 0.5


def test_with_a_free_lag_new_weights_act_at_once_and_the_actor_learns_their_version(rig):
    rig = rig(publish_every=2)
    _, policies, acting = rig.join()
    for version, action in ((2, 1), (4, 0)):
        rig.force(action)
        rig.publish(version)
        rig.force(1 - action)
        rig.source.publish_if_due(version + 1, rig.trainers.weights)
        assert (step(acting), policies.version) == ([action] * 4, version)


def test_with_a_lag_of_one_each_actor_gets_the_weights_that_it_was_granted(rig):
    rig = rig(lag=1)
    (_, behind, slow), (_, ahead, quick) = rig.join(), rig.join()
    for version in (1, 2):
        rig.force(version % 2)
        rig.publish(version)
    behind.load({"version": 1})
    ahead.load({"version": 2})
    for _ in range(2):
        assert (step(slow), step(quick)) == ([1] * 4, [0] * 4)


def test_an_actor_that_leaves_in_mid_request_disturbs_no_other(rig):
    rig = rig(core="gru", transforms=["stack=2"])
    stays = rig.join()[2]
    obs = stays.observe(OBS, FIRST)
    before = stays.choose(obs).core
    assert before.any()
    for _ in range(5):
        joined = rig.join()
        submit(joined, arrays=obs | {"@core": before})
        joined[0].close()
        joined[0]._run = None
        until(lambda: rig.server.metrics()["inference/actors"] == 1)
    np.testing.assert_allclose(stays.choose(stays.observe(OBS, FIRST)).core, before, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"slots": np.arange(4)}, "slots that are not the actor's"),
        ({"arrays": {"observation": np.ones((4, 2), np.float32)}}, r"as float32 \(4, 2\), not float32 \(4, 3\)"),
        ({"arrays": {}}, "other observation keys"),
        ({"method": "observe", "arrays": OBS | {"@first": np.ones(3, bool)}}, "@first"),
        ({"policy": "other"}, "not a request"),
        ({"method": "clear"}, "not a request"),
    ],
)
def test_a_bad_request_ends_only_its_actor(rig, change, complaint):
    rig = rig()
    good, bad = rig.join()[2], rig.join()
    assert submit(bad)()["rows"]["discrete"].shape == (4, 1)
    with pytest.raises(RunFailed, match=complaint):
        submit(bad, **change)()
    assert len(step(good)) == 4


def test_requests_cannot_pile_up(rig):
    rig = rig(inference_wait_seconds=1)
    *others, hasty = (rig.join() for _ in range(4))
    list(map(submit, others))[-1]()
    with pytest.raises(RunFailed, match="before the last is answered"):
        [submit(hasty) for _ in range(3)][-1]()
