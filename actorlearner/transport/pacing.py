"""Decides who may act with which weights, and which rollouts make the next batch. Grants go to a callback."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from actorlearner.config.schema import ActorConfig
from actorlearner.envs.calls import EnvCall
from actorlearner.processes.liveness import Silence
from actorlearner.transport.messages import Opponents, Weights
from actorlearner.transport.rollouts import Delivery


@dataclass(eq=False)
class Member:
    """Holds what the learner knows of an actor."""

    route: bytes
    id: int
    joined: float
    heard: float
    silence: Silence = field(default_factory=Silence)
    ready: bool = False
    credits: int = 0  # granted and not yet spent
    sequence: int = 0  # of its last rollout
    rejected: int = 0  # rollouts in a row
    sent: int = -1  # the version of the last weights sent to it
    has: int = -1  # and of the last that it has received
    has_calls: int = 0  # how many of the calls to envs it has confirmed
    has_opponents: tuple[str, ...] = ()  # those whose weights it has confirmed
    since: float = 0.0  # when it last sent a rollout, or got a credit after having none


@dataclass(frozen=True, eq=False)
class Snapshot:
    version: int
    weights: Callable[[], Weights | None]
    env_calls: tuple[EnvCall, ...] = ()  # all of the run's so far
    opponents: Opponents = field(default_factory=dict)


# Gives a member credits, and weights unless they are None.
SendGrant = Callable[[Member, int, Snapshot | None], None]


class FreeLag:
    """Lets actors run ahead as far as their credits go. A credit comes back when its rollout enters a batch."""

    capacity = 16_384  # the most actors that may join

    def __init__(
        self, config: ActorConfig, first: Snapshot, grant: SendGrant, drop: Callable[[Member, int, int], None]
    ) -> None:
        self._config = config
        self._newest = first
        self._grant = grant
        self._drop = drop
        self._members: set[Member] = set()
        # Only those whose credits or weights have changed since the last snapshot can be due for the next.
        self._changed: set[Member] = set()
        self._waiting: deque[tuple[Member, Delivery]] = deque()
        self._filling: list[Delivery] = []

    @property
    def held(self) -> int:
        return len(self._waiting) + len(self._filling)

    def join(self, member: Member) -> None:
        self._members.add(member)
        self._offer(member, self._config.credits)

    def leave(self, member: Member) -> None:
        self._members.discard(member)
        self._changed.discard(member)

    def confirm(self, member: Member) -> None:
        """Notes that a member has said which weights it has."""
        if member in self._members:
            self._changed.add(member)

    def add(self, member: Member, rollout: Delivery) -> None:
        self._waiting.append((member, rollout))

    def publish(self, snapshot: Snapshot) -> None:
        self._newest = snapshot
        changed = self._changed
        self._changed = set()
        # The others cannot start a rollout before their next grant, which will bring weights at least as new.
        for member in changed:
            if member.credits > 1:
                self._offer(member, 0)

    def batch(self, version: int) -> list[Delivery] | None:
        """Returns the rollouts that the policy of `version` will learn from, once there are enough."""
        config = self._config
        under_way = len(self._members) * config.credits // config.batch_rollouts + config.queue_size
        limit = max(64, 4 * (config.publish_every + under_way)) if config.max_lag is None else config.max_lag
        while self._waiting and len(self._filling) < config.batch_rollouts:
            member, rollout = self._waiting.popleft()
            if version - rollout[0].version > limit:
                self._drop(member, version - rollout[0].version, limit)
                member.sent = member.has  # what was sent since may have been lost
            else:
                self._filling.append(rollout)
            if member in self._members:
                self._offer(member, 1)
        if len(self._filling) < config.batch_rollouts:
            return None
        batch = self._filling
        self._filling = []
        return batch

    def _offer(self, member: Member, credits: int) -> None:
        due = member.has == member.sent < self._newest.version  # one snapshot in flight at most
        if credits:
            self._changed.add(member)
        if due or credits:
            self._grant(member, credits, self._newest if due else None)


class FixedLag:
    """Fills batch n with equally many rollouts from each actor, by id, all made with the weights of n - lag."""

    def __init__(self, config: ActorConfig, first: Snapshot, grant: SendGrant) -> None:
        self.capacity = config.actors
        self._each = config.batch_rollouts // config.actors
        self._lag = int(config.lag)
        self._grant = grant
        self._start = first.version
        self._snapshots = {first.version: first}
        self._members: dict[int, Member] = {}
        self._waiting: list[deque[Delivery]] = [deque() for _ in range(config.actors)]
        self._delivered = [0] * config.actors
        self.held = 0

    def join(self, member: Member) -> None:
        self._members[member.id] = member
        self._offer(member)

    def leave(self, member: Member) -> None:
        self._members.pop(member.id, None)

    def confirm(self, member: Member) -> None:
        """Does nothing, since every grant brings its weights."""

    def add(self, member: Member, rollout: Delivery) -> None:
        self._waiting[member.id].append(rollout)
        self._delivered[member.id] += 1
        self.held += 1

    def publish(self, snapshot: Snapshot) -> None:
        self._snapshots[snapshot.version] = snapshot
        self._snapshots.pop(snapshot.version - self._lag - 1, None)
        for member in list(self._members.values()):
            self._offer(member)

    def batch(self, version: int) -> list[Delivery] | None:
        size = self._each * self.capacity
        if self.held < size or any(len(waiting) < self._each for waiting in self._waiting):
            return None
        self.held -= size
        return [waiting.popleft() for waiting in self._waiting for _ in range(self._each)]

    def _offer(self, member: Member) -> None:
        while member.id in self._members:
            batches, within = divmod(self._delivered[member.id] + member.credits, self._each)
            snapshot = self._snapshots.get(self._start + max(0, batches - self._lag))
            if snapshot is None:
                return
            self._grant(member, self._each - within, snapshot)
