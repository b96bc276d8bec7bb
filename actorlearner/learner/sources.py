"""Gets a rank's rollouts: from actors behind a queuer, from envs in this process, or from rank 0."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Protocol

import numpy as np

from actorlearner.actor.collector import Collecting
from actorlearner.algorithms.group import Group
from actorlearner.config.schema import Config
from actorlearner.data.rollout import Rollout, Rollouts
from actorlearner.envs.calls import EnvCall
from actorlearner.envs.stalls import EnvCutOff, InlineGuard
from actorlearner.policy.policy import Policy
from actorlearner.policy.weights import NamedWeights
from actorlearner.transport.messages import Opponents
from actorlearner.transport.queuer import Queuer

log = logging.getLogger(__name__)


class Source:
    """Gives nothing, and is the interface of those that do."""

    _env_calls: tuple[EnvCall, ...] = ()
    opponents: Callable[[], Opponents] = dict  # returns a league's, as actors are told of them

    @property
    def actors(self) -> int:
        return 0

    def get(self, version: int) -> Rollouts | None:
        """Returns the next batch for the policy of `version`, or None after a short wait."""
        return None

    def publish_if_due(self, version: int, weights: NamedWeights) -> None:
        """Hands new weights to the actors, without waiting for any."""

    def call_envs(self, so_far: tuple[EnvCall, ...]) -> None:
        """Takes all the run's calls to its envs. Actors get the new ones with their next weights."""
        self._env_calls = so_far

    def counts(self, batches: int) -> dict[str, int]:
        """Counts the rollouts received, trained, dropped and queued, given how many batches were learned from."""
        return {}

    def metrics(self) -> dict[str, float]:
        return {"actors": self.actors}

    def spent(self) -> dict[str, float]:
        """Returns the actors' seconds since the last call, as `bottleneck.fractions` takes them."""
        return {}


class Supervision(Protocol):
    restarts: int
    failure: BaseException | None  # set once it has given up


class Actors(Source):
    def __init__(self, queuer: Queuer, config: Config, supervisor: Supervision | None = None) -> None:
        self._queuer = queuer
        self._config = config.actor
        self._supervisor = supervisor
        self._taken = 0

    @property
    def actors(self) -> int:
        return self._queuer.actors

    def get(self, version: int) -> Rollouts | None:
        if self._supervisor and self._supervisor.failure:
            raise self._supervisor.failure
        batch = self._queuer.get(timeout=0.1)
        self._taken += batch is not None
        return batch

    def publish_if_due(self, version: int, weights: NamedWeights) -> None:
        if version % self._config.publish_every == 0:
            self._queuer.publish(version, weights.snapshot(), self._env_calls, self.opponents())

    def counts(self, batches: int) -> dict[str, int]:
        ledger, each = self._queuer.ledger, self._config.batch_rollouts
        with ledger.lock:
            queued = self._queuer.held + (self._taken - batches) * each
            counts = {
                "received": ledger.received,
                "trained": batches * each,
                "dropped": ledger.dropped.total(),
                "queued": queued,
            }
        return counts | {"restarts": self._supervisor.restarts if self._supervisor else 0}

    def metrics(self) -> dict[str, float]:
        return super().metrics() | self._queuer.metrics()

    def spent(self) -> dict[str, float]:
        return self._queuer.ledger.spent()


class Inline(Source):
    """Acts with the learner's own policies. With a cut-off share, this is DD-PPO (Wijmans et al. 2020)."""

    def __init__(
        self, collector: Collecting, policies: Iterable[Policy], config: Config, group: Group, guard: InlineGuard
    ) -> None:
        self._collector = collector
        self._guard = guard
        self._policies = list(policies)
        self._config = config.actor
        self._group = group
        self._taken = 0
        share = config.cluster.cutoff_share
        self._needed = max(1, min(math.ceil(share * group.size - 1e-9), group.size - (share < 1)))
        self._spent: Counter[str] = Counter()

    def get(self, version: int) -> Rollouts | None:
        for policy in self._policies:
            policy.eval()
        try:
            with self._guard.watching(self._config.actor_timeout):
                self._collector.call_envs(self._env_calls)
                self._collector.set_opponents(self.opponents())
                rollouts = [self._collector.rollouts(version, self._late) for _ in range(self._config.batch_rollouts)]
        except EnvCutOff as error:  # the run stops for the signal, with no more batches
            log.warning(str(error))
            return None
        finally:
            for policy in self._policies:
                policy.train()
        batch = Rollouts.stacked(rollouts)
        if self._needed < self._group.size:
            self._group.finish_rollout(self._needed)
        self._taken += 1
        self._spent.update({"env": batch.env_seconds, "inference": batch.inference_seconds})
        return batch

    def spent(self) -> dict[str, float]:
        spent, self._spent = self._spent, Counter()
        return dict(spent)

    def _late(self, steps: int) -> bool:
        return self._needed < self._group.size and 4 * steps >= self._config.rollout_length and self._group.is_late()

    def counts(self, batches: int) -> dict[str, int]:
        each = self._config.batch_rollouts
        return {
            "received": self._taken * each,
            "trained": batches * each,
            "dropped": 0,
            "queued": (self._taken - batches) * each,
        }


class Relay(Source):
    """Passes the batches of rank 0, which has the only actors, on to all ranks, as in decoupled PPO."""

    def __init__(self, own: Source, config: Config, recurrent: bool, group: Group) -> None:
        self._own = own
        self._config = config
        self._recurrent = recurrent
        self._group = group

    @property
    def actors(self) -> int:
        return self._own.actors

    def get(self, version: int) -> Rollouts | None:
        whole = self._own.get(version)
        sent = self._group.broadcast(
            whole and [{**vars(each), "episodes": {}, "faults": [], "results": []} for each in whole.values()]
        )
        if not sent:
            return None
        parts = Rollouts({fields["policy"]: self._share(Rollout(**fields), version) for fields in sent})
        for name, rollout in (whole or {}).items():
            parts[name] = replace(
                parts[name], episodes=rollout.episodes, faults=rollout.faults, results=rollout.results
            )
        return parts

    def _share(self, batch: Rollout, version: int) -> Rollout:
        (length, width), rank, size = batch.valid.shape, self._group.rank, self._group.size
        if self._config.cluster.rank_data == "split":
            return batch.columns(np.arange(width * rank // size, width * (rank + 1) // size))
        # Every rank draws the same order, and takes its own steps from it: whole sequences for a recurrent policy.
        rows = 1 if self._recurrent else length
        order = np.random.default_rng([self._config.run.seed, version]).permutation(rows * width).reshape(rows, width)
        return replace(batch, extras={"share": np.broadcast_to(order % size == rank, (length, width)).copy()})

    def publish_if_due(self, version: int, weights: NamedWeights) -> None:
        self._own.publish_if_due(version, weights)

    def call_envs(self, so_far: tuple[EnvCall, ...]) -> None:
        self._own.call_envs(so_far)

    def counts(self, batches: int) -> dict[str, int]:
        return self._own.counts(batches)

    def metrics(self) -> dict[str, float]:
        return self._own.metrics()

    def spent(self) -> dict[str, float]:
        return self._own.spent()
