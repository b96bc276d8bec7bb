"""Joins a learner and runs the actor loop. It imports torch only if the actor is to run a policy."""

import logging
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actorlearner import processes
from actorlearner.actor.collector import Collecting
from actorlearner.actor.games.collecting import open_collector
from actorlearner.actor.inference.client import CentralPolicies
from actorlearner.actor.profiles import Profile
from actorlearner.config import keywords, loading, secrets
from actorlearner.config.schema import POLICY_REFERENCES, Config, names_where
from actorlearner.data.spaces import describe_all, difference
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.loaded import LoadedEnv
from actorlearner.envs.make import Registration
from actorlearner.errors import RunFailed
from actorlearner.processes import resources
from actorlearner.transport.keys import Key
from actorlearner.transport.link import Finished, Link, Lost
from actorlearner.transport.messages import Welcome
from actorlearner.transport.rollouts import pack

if TYPE_CHECKING:
    from actorlearner.actor.inference.local import LocalPolicies

log = logging.getLogger(__name__)
# The entries of a welcome that name code which an actor imports. Its env is the user's own to give.
_IMPORTED = {*names_where(lambda each: each.names_code and each.for_actors), *POLICY_REFERENCES, keywords.IMPORT} - {
    "env"
}


def act(
    link: Link,
    collector: Collecting,
    policies: "LocalPolicies | CentralPolicies",
    in_order: bool,
    compress: bool,
    profile: Profile,
) -> None:
    """Collects and sends rollouts. It ends by an exception, which the link raises when the learner has gone."""
    while True:
        if grant := link.wait_for_credit(in_order):
            policies.load(grant)
        collector.call_envs(link.env_calls)
        collector.set_opponents(link.opponents)
        profile.at(policies.version)
        link.send(pack(collector.rollouts(policies.version), collector.specs, frames_once=compress), compress)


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
    # The modules, files and variables that the learner may have this actor import or read; None allows any.
    allowed: tuple[str, ...] | None = None
    registration: Registration | None = None

    def run(self) -> None:
        """Acts for one learner after another, until one has finished."""
        loaded = LoadedEnv(self.own.get("env"))
        while True:
            try:
                with closing(Link(self.address, self.key, patient=self.id is not None)) as link:
                    self._stay(link, link.join(self.give_up, self.id), loaded)
            except Finished:
                return
            except Lost as lost:
                if self.id is not None:
                    return
                log.warning(f"{lost}; joining again")

    def _stay(self, link: Link, welcome: Welcome, loaded: LoadedEnv) -> None:
        named = welcome["env"]
        loaded.require_current(named)
        central = welcome["options"].get("inference") == "central"
        if self.allowed is not None:
            sent = [welcome["options"], welcome["policies"], welcome["opponents"]]
            _check_imports(sent, self.allowed)
            for name in secrets.variables_in(sent):  # a learner's keywords could send a variable anywhere
                if name not in self.allowed:
                    raise RunFailed(
                        f"the learner names the variable {name}, which this actor would read. "
                        f"If you trust it, add --allow {name}."
                    )
        config = Config.of(loading.restore(welcome["options"]) | dict(self.own))
        compress = config.cluster.compress == "on" or (
            config.cluster.compress == "auto" and self.address.startswith("tcp")
        )
        with ExitStack() as stack:
            policies: LocalPolicies | CentralPolicies
            if central:
                stack.enter_context(resources.computing(config.actor.actor_threads))
                policies, device = CentralPolicies(link, welcome["served"], compress), "cpu"
            else:
                policies, device = self._own_policies(welcome, config, stack)
            identity = ActorIdentity(
                welcome["id"], welcome["rank"], device, welcome["start_version"], welcome["incarnation"]
            )
            name = f"{welcome['prefix']}actor-{identity.actor_id}"
            profile = stack.enter_context(closing(Profile(self.profile, name, config.run, identity.start_version)))
            if threading.current_thread() is threading.main_thread():  # or they are not this actor's alone
                processes.seed_globals(identity.first_seed(config))
            collector = stack.enter_context(closing(open_collector(policies, config, identity, link.beat)))
            if self.id is None:  # a supervised actor joins only once
                loaded.note(named)
            link.ready(describe_all(collector.policy_spaces), policies.fingerprint)
            if other := difference(collector.policy_spaces, policies.spaces):
                log.warning(f"this actor's env has {other}")
                link.wait_for_credit(in_order=True)  # the learner answers with its refusal
            if self.id is None:
                where = "with central inference" if central else f"on {device}"
                log.info(f"actor {identity.actor_id} of {self.address}: {config.actor.envs_per_actor} envs {where}")
            act(link, collector, policies, config.actor.lag != "free", compress, profile)

    def _own_policies(self, welcome: Welcome, config: Config, stack: ExitStack) -> "tuple[LocalPolicies, str]":
        """Returns policies that run in this process, and their device."""
        from actorlearner.actor.inference.local import LocalPolicies
        from actorlearner.processes import hardware

        turn = welcome["rank"] * config.actor.actors + welcome["id"]
        device = hardware.device(config.actor.actor_device, "--actor-device", turn)
        stack.enter_context(hardware.computing(config.actor.actor_threads))
        own = {"policy_kwargs": config.policy.policy_kwargs, **self.own}  # a blueprint lacks their secrets
        return LocalPolicies(welcome, config, own, device), str(device)


def _check_imports(value: object, allowed: tuple[str, ...], named: bool = False) -> None:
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
