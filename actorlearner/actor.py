"""The actor loop, and how an actor joins a learner."""

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from actorlearner import fast, hardware, processes
from actorlearner.acting import Acting
from actorlearner.collector import ActorIdentity, Collector
from actorlearner.config import keywords, loading
from actorlearner.config.schema import POLICY_REFERENCES, Config, PolicyConfig
from actorlearner.envs.registration import Registration
from actorlearner.errors import RunFailed
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.policy import PRECISIONS, Policy
from actorlearner.policy.weights import Weights, fixed_weights, synced_weights
from actorlearner.runs.profiles import Profile
from actorlearner.transport.keys import Key
from actorlearner.transport.link import Finished, Link, Lost
from actorlearner.transport.rollouts import to_message

log = logging.getLogger(__name__)
_IMPORTED = ("wrappers", *POLICY_REFERENCES, keywords.IMPORT)


def act(link: Link, collector: Collector, weights: Weights, in_order: bool, compress: bool, profile: Profile) -> None:
    """Collects and sends rollouts. It ends by an exception, which the link raises when the learner has gone."""
    version = 0
    while True:
        if grant := link.wait_for_credit(in_order):
            weights.load(grant["weights"])
            version = grant["version"]
        collector.call_envs(link.env_calls)
        profile.at(version)
        rollout = collector.collect(version)
        link.send(to_message(rollout, collector.spec, frames_once=compress), compress)


@dataclass(frozen=True)
class Actor:
    """Holds what an actor is started with. It learns the rest from the learner."""

    address: str
    key: Key | None = None
    give_up: float = 300.0  # seconds without a learner
    profile: Path | None = None
    id: int | None = None  # of a supervised actor
    # Options that beat the learner's: objects that have no import path, and what the user has pinned.
    own: Mapping[str, Any] = field(default_factory=dict)
    # The modules and files that the learner may have this actor import; None allows any.
    allowed: tuple[str, ...] | None = None
    registration: Registration | None = None

    def run(self) -> None:
        """Acts for one learner after another, until one has finished."""
        while True:
            try:
                with closing(Link(self.address, self.key, patient=self.id is not None)) as link:
                    self._stay(link, link.join(self.give_up, self.id))
            except Finished:
                return
            except Lost as lost:
                if self.id is not None:
                    return
                log.warning(f"{lost}; joining again")

    def _stay(self, link: Link, welcome: Mapping[str, Any]) -> None:
        if self.allowed is not None:
            _check_imports([welcome["options"], welcome["blueprint"]], self.allowed)
        config = Config.of(loading.restore(welcome["options"]) | dict(self.own))
        turn = welcome["rank"] * config.actor.actors + welcome["id"]
        device = hardware.device(config.actor.actor_device, "--actor-device", turn)
        identity = ActorIdentity(
            welcome["id"], welcome["rank"], str(device), welcome["start_version"], welcome["incarnation"]
        )
        with ExitStack() as stack:
            stack.enter_context(hardware.computing(config.actor.actor_threads))
            name = f"{welcome['prefix']}actor-{identity.actor_id}"
            profile = stack.enter_context(closing(Profile(self.profile, name, config.run, identity.start_version)))
            objects = {name: value for name, value in self.own.items() if name in PolicyConfig.__dataclass_fields__}
            objects["orthogonal_init"] = False  # slow, and the learner's weights replace the result
            policy = Policy(Blueprint.rebuild(welcome["blueprint"], objects)).to(device).eval().requires_grad_(False)
            fixed_weights(policy).load(np.asarray(welcome["fixed"]))
            sent = welcome["precision"]
            own = hardware.precision(config.compute.precision, device) if sent == "bf16" else sent
            policy.precision = PRECISIONS[own]
            weights = synced_weights(policy, PRECISIONS[sent], cast=own == sent)
            fast.accelerate_actor(policy, config.compute)
            if threading.current_thread() is threading.main_thread():  # or they are not this actor's alone
                processes.seed_globals(identity.first_seed(config))
            collector = stack.enter_context(closing(collector_for(policy, config, identity, link.beat)))
            link.ready(collector.spaces.describe(), weights.fingerprint)
            if difference := collector.spaces.differs_from(policy.spaces):
                log.warning(f"this actor's env has {difference}")
                link.wait_for_credit(in_order=True)  # the learner answers with its refusal
            if self.id is None:
                log.info(f"actor {identity.actor_id} of {self.address}: {config.actor.envs_per_actor} envs on {device}")
            compress = config.cluster.compress == "on" or (
                config.cluster.compress == "auto" and self.address.startswith("tcp")
            )
            act(link, collector, weights, config.actor.lag != "free", compress, profile)


def _check_imports(value: Any, allowed: tuple[str, ...], named: bool = False) -> None:
    """Refuses the import paths in a learner's options that the user has not allowed."""
    if isinstance(value, dict):
        for key, item in value.items():
            _check_imports(item, allowed, named or key in _IMPORTED)
    elif isinstance(value, list):
        for item in value:
            _check_imports(item, allowed, named)
    elif named and isinstance(value, str) and (where := value.rpartition(":")[0]) and where not in allowed:
        raise RunFailed(
            f"the learner names {value}, which this actor would import. If you trust it, add --allow {where}."
        )


def collector_for(
    policy: Policy,
    config: Config,
    identity: ActorIdentity,
    on_progress: Callable[[], None] = lambda: None,
    deterministic: bool = False,
) -> Collector:
    """Opens an actor's envs, to be played by a local policy."""
    actor = config.actor
    total = max(1, actor.actors) * actor.envs_per_actor

    def make_acting(slots: np.ndarray, seed: int) -> Acting:
        return fast.acting_for(policy, config.compute, slots % total / max(total - 1, 1), seed, deterministic)

    spec = policy.rollout_spec(actor.rollout_length, actor.envs_per_actor)
    return Collector(config, identity, spec, make_acting, on_progress)
