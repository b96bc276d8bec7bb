"""Sets up where one rank's rollouts come from: its socket, queuer and local actors, or its own envs."""

import logging
import os
import shlex
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from actorlearner import processes
from actorlearner.actor.games.collecting import open_collector
from actorlearner.actor.inference.local import PolicyGroup
from actorlearner.actor.inference.server import InferenceServer
from actorlearner.actor.loop import Actor
from actorlearner.actor.profiles import Profile
from actorlearner.config import imports
from actorlearner.config.plain_data import packed, plain
from actorlearner.config.schema import names_where
from actorlearner.data.spaces import Spaces
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.make import Registration
from actorlearner.envs.measures import for_training
from actorlearner.envs.stalls import InlineGuard
from actorlearner.errors import UsageError
from actorlearner.launch.local.children import start_actor
from actorlearner.launch.local.supervisor import Supervisor
from actorlearner.launch.plan import Plan
from actorlearner.learner.progress import Progress
from actorlearner.learner.sources import Actors, Inline, Relay, Source
from actorlearner.learner.trainer import Trainers
from actorlearner.policy.weights import fixed_weights
from actorlearner.processes import hardware
from actorlearner.runs.fingerprints import fingerprints
from actorlearner.runs.league import League
from actorlearner.transport import keys, sockets
from actorlearner.transport.members import START_SECONDS, Terms
from actorlearner.transport.messages import RunDescription
from actorlearner.transport.pacing import Snapshot
from actorlearner.transport.queuer import Queuer

log = logging.getLogger(__name__)


class SourceFactory:
    """Checks the memory and binds the socket; `start` starts the rest. `stack` closes all that it opens."""

    def __init__(self, plan: Plan, trainers: Trainers, stack: ExitStack, signal: Callable[[], int]) -> None:
        """`signal` returns the signal that is stopping the run, or 0."""
        self._signal = signal
        self._plan = plan
        self._trainers = trainers
        self._stack = stack
        self.finished = False  # whether remote actors are to exit, and not wait for the run's resumption
        self._group = trainers.group
        config = plan.config
        self._has_own = config.cluster.rank_data == "own" or self._group.rank == 0
        self._local = config.actor.actors if plan.mode == "train" else 0
        self._specs = {
            name: for_training(policy.rollout_spec(config.actor.rollout_length, config.actor.envs_per_actor), config)
            for name, policy in trainers.policies.items()
        }
        self._check_memory()
        processes.reserve_files(self._local)
        self._listener: sockets.Listener | None = None
        if self._has_own and config.actor.actors:
            self._listener, self._start_actor = self._listen()
            stack.callback(self._listener.close)

    def _listen(self) -> tuple[sockets.Listener, Callable[[Actor], processes.Child]]:
        """Returns the socket, and the way to start an actor that may use it."""
        cluster = self._plan.config.cluster
        if cluster.launcher == "ray":
            from actorlearner.launch.cluster import ray_workers

            return ray_workers.listen(self._plan.config)
        private = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="actorlearner-"))
        local = f"ipc://{private}/s"
        if os.name != "posix" or len(local.encode()) > 100:
            local = "tcp://127.0.0.1:*"
        key = keys.read(cluster.key, "learner") if cluster.key else None
        bind = cluster.bind and _for_rank(cluster.bind, self._group.rank)
        listener = sockets.Listener(bind, key, cluster.insecure, local if self._local else None)
        bound = [os.path.abspath(bind.removeprefix("ipc://"))] if bind and bind.startswith("ipc://") else []
        self._stack.enter_context(processes.removed_if_killed(private, *bound))
        return listener, start_actor

    def start(
        self,
        profile: Path | None,
        on_change: Callable[[list[int]], None],
        progress: Progress,
        make_guard: Callable[[], InlineGuard],
        league: League | None,
    ) -> Source:
        """Starts the actors or the inline envs. `on_change` is given the local actors' process ids."""
        config, source = self._plan.config, Source()
        self._version = progress.version
        self._env_calls = progress.env_calls
        self._opponents = league.opponents if league else dict
        if self._listener:
            source = self._actors(self._listener, profile, on_change)
        elif self._has_own:
            identity = ActorIdentity(0, self._group.rank, str(self._trainers.first.policy.device), self._version)
            drawn = torch.get_rng_state()
            processes.seed_globals(identity.first_seed(config))
            if self._version and not identity.rank:  # it has just come from the checkpoint
                torch.set_rng_state(drawn)
            source = self._inline(identity, self._stack.enter_context(closing(make_guard())))
        source.call_envs(self._env_calls)
        source.opponents = self._opponents
        if config.cluster.rank_data == "own" or self._group.size == 1:
            return source
        return Relay(source, config, bool(self._trainers.first.policy.state_size), self._group)

    def _inline(self, identity: ActorIdentity, guard: InlineGuard) -> Source:
        def beat() -> None:
            guard.beat()
            self._group.beat()

        config, policies = self._plan.config, self._trainers.policies
        with guard.watching(max(config.actor.actor_timeout, START_SECONDS)):
            collector = open_collector(PolicyGroup(policies, config), config, identity, beat)
            self._stack.callback(collector.close)
        return Inline(collector, policies.values(), config, self._group, guard)

    def _actors(
        self, listener: sockets.Listener, profile: Path | None, on_change: Callable[[list[int]], None]
    ) -> Source:
        config, trainers, rank, stack = self._plan.config, self._trainers, self._group.rank, self._stack
        prefix = f"rank-{rank}-" if rank else ""
        # Without a key anyone may connect. Local actors are given their options, and any secrets, through a pipe.
        for_the_wire = packed if config.cluster.key else plain
        welcome: RunDescription = {
            "options": for_the_wire(config.options()),
            # With a fingerprint where it has no import path, since all lambdas have one name.
            "env": " #".join([imports.name_of(config.env.env), *fingerprints({"env": config.env.env}).values()]),
            "policies": {
                name: {"blueprint": policy.blueprint.describe(), "fixed": fixed_weights(policy).snapshot()()}
                for name, policy in trainers.policies.items()
            },
            # So that an actor sees from the start what another run's network would have it import.
            "opponents": [
                each.get("blueprint")
                for described in self._opponents().values()
                for each in (described["policies"] or {}).values()
            ],
            "precision": trainers.first.precision,
            "rank": rank,
            "prefix": prefix,
            "start_version": self._version,
        }
        own, server = config.options(), None
        if config.actor.inference == "central":
            profiled = Profile(profile, f"{prefix}inference", config.run, self._version)
            device = trainers.first.policy.device
            if device.type == "mps":
                log.info("the inference server runs on the CPU, since two threads cannot share MPS safely")
                device = torch.device("cpu")
            server = InferenceServer(welcome, config, device, profiled)
            stack.callback(server.close)
            # These options may name the user's torch code, which parsing or unpickling them would import.
            left_out = names_where(lambda each: (each.names_code or each.keywords_for) and not each.for_actors)
            own = {name: value for name, value in own.items() if name not in left_out}
            welcome.update({"options": for_the_wire(own), "policies": None, "served": server.description})
        terms = Terms(
            welcome,
            self._specs,
            partial(_objection, self._plan.policy_spaces, trainers.weights.fingerprint),
            self._local,
            server,
        )
        first = Snapshot(self._version, trainers.weights.snapshot(), self._env_calls, self._opponents())
        queuer = Queuer(
            listener, config.actor, terms, first, Profile(profile, f"{prefix}queuer", config.run, self._version)
        )
        stack.callback(lambda: queuer.close(self.finished))
        if listener.address and config.cluster.bind:
            key = ["--key", "actor.key"] if config.cluster.key else []
            command = shlex.join(["actorlearner", "actor", "--connect", sockets.reachable(listener.address), *key])
            wanted = f"{config.actor.actors} actors" if config.actor.lag != "free" and not self._local else "actors"
            log.info(f"start {wanted} with: {command}")
        if not self._local:
            return Actors(queuer, config)
        address = listener.local or listener.address or ""
        actor = Actor(address, profile=profile, own=own, registration=Registration(config.env.env))
        start = self._start_actor
        supervisor = Supervisor(
            lambda number: start(replace(actor, id=number)), config, queuer.members, on_change, self._signal
        )
        stack.callback(supervisor.close)
        stack.callback(lambda: queuer.close(self.finished))
        stack.callback(supervisor.stand_down)
        return Actors(queuer, config, supervisor)

    def _check_memory(self) -> None:
        actor = self._plan.config.actor
        rollouts = self._local * (actor.credits + 1) + (actor.queue_size + 1) * actor.batch_rollouts
        size = sum(spec.nbytes for spec in self._specs.values())
        needed, memory = size * rollouts, hardware.memory()
        if needed > memory or (actor.actors and size > 2**30):
            is_padded = any(leaf.is_padded for spec in self._specs.values() for leaf in spec.leaves)
            raise UsageError(
                f"a rollout takes {size / 1e9:,.2f} GB, "
                f"and the {rollouts} under way {needed / 1e9:,.1f} GB. "
                f"An actor can send 1 GB at once, and this machine has {memory / 1e9:.1f} GB of memory. "
                f"Lower {'--max-entities, ' * is_padded}--envs-per-actor, --rollout-length or --batch-rollouts."
            )


def _objection(ours: Mapping[str, Spaces], fingerprint: str, spaces: Any, theirs: Any) -> str | None:
    try:
        same_spaces = spaces.keys() == ours.keys() and all(ours[name].matches(spaces[name]) for name in ours)
    except (ValueError, TypeError, AttributeError):  # it is no description of any
        same_spaces = False
    if not same_spaces:
        return f"its env has other spaces than the learner's, which has {'; '.join(map(str, ours.values()))}."
    if str(theirs) != fingerprint:
        return "its network differs from the learner's. Use the same code on both sides."
    return None


def _for_rank(address: str, rank: int) -> str:
    """Returns the address of a rank's own socket, which is on the next port or at a numbered path."""
    head, _, port = address.rpartition(":")
    if address.startswith("tcp://"):
        return f"{head}:{int(port) + rank}" if port.isdecimal() and int(port) else address
    return f"{address}-{rank}" if rank else address
