"""Speaks the learner's side of the protocol: tracks which actors are there, and handles their messages."""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count
from typing import Protocol

import zmq

from actorlearner.config.schema import ActorConfig
from actorlearner.data.rollout import RolloutSpec
from actorlearner.transport import rollouts, sockets, wire
from actorlearner.transport.ledger import Ledger
from actorlearner.transport.messages import Answer, FromLearner, Grant, LearnerHeader, Opponent, RunDescription
from actorlearner.transport.pacing import FixedLag, FreeLag, Member, Snapshot
from actorlearner.transport.wire import BadMessage

log = logging.getLogger(__name__)
START_SECONDS = 30.0  # the least that an actor gets to import and make its envs
_MOST_NOTICES = 20
_MOST_REJECTED = 100
_FAREWELL_SECONDS = 2.0


class InferenceService(Protocol):
    """Chooses actions for the actors, on a thread of its own. It gets the weights in their place."""

    def publish(self, snapshot: Snapshot) -> None: ...
    def put(self, member: Member, message: object) -> None: ...
    def forget(self, member: Member) -> None: ...
    def fileno(self) -> int: ...  # readable when there are answers
    def answers(self) -> Iterable[tuple[Member, Answer]]: ...
    def metrics(self) -> dict[str, float]: ...


@dataclass(frozen=True)
class Terms:
    """Holds what a learner tells its actors, and what it expects of them."""

    welcome: RunDescription
    specs: Mapping[str, RolloutSpec]  # by policy
    # Given an actor's spaces and the fingerprint of its weights, says why it cannot take part.
    objection: Callable[[object, object], str | None]
    local_actors: int = 0  # the ids below this are kept for them
    server: InferenceService | None = None


class Members:
    def __init__(self, socket: zmq.Socket, config: ActorConfig, terms: Terms, first: Snapshot, ledger: Ledger) -> None:
        self._socket = socket
        self._config = config
        self._terms = terms
        self._ledger = ledger
        self._header = LearnerHeader(protocol=wire.PROTOCOL, run=secrets.token_hex(8))
        self.version = first.version
        self.by_route: dict[bytes, Member] = {}
        self.by_id: dict[int, Member] = {}
        self.delivered: dict[int, float] = {}  # when each id last sent a good rollout
        self._arrivals: Counter[int] = Counter()
        self._notices = 0
        # Each step may add a final observation, and each episode its info.
        self._most_bytes = min(wire.MAX_BYTES, 3 * sum(spec.nbytes for spec in terms.specs.values()) + 2**28)
        self._encoded_grant = lru_cache(maxsize=8)(self._encode_grant)  # most actors get the very same grant
        first = self._for_actors(first)
        self.pacing = (
            FreeLag(config, first, self._grant, self._drop_stale)
            if config.lag == "free"
            else FixedLag(config, first, self._grant)
        )

    def publish(self, snapshot: Snapshot) -> None:
        self.version = snapshot.version
        self._encoded_grant.cache_clear()  # which would keep old weights in memory
        self.pacing.publish(self._for_actors(snapshot))

    def send_answers(self, server: InferenceService) -> None:
        for member, answer in server.answers():
            self._send(member.route, {"kind": "answer", **answer})

    def handle(self, route: bytes, frames: Sequence[wire.Frame]) -> None:
        member = self.by_route.get(route)
        try:
            message = wire.decode(frames, self._most_bytes)
            if not isinstance(message, dict) or not isinstance(kind := message.get("kind"), str):
                raise BadMessage("is not one of ours")
            if kind == "hello":
                self._hello(route, message)
            elif member is None or str(message.get("run")) != self._header["run"]:
                if kind != "bye":
                    self._send(route, {"kind": "rejoin"})
                if kind == "rollout":
                    raise BadMessage("is a rollout for another run, or from an actor that has not joined")
            else:
                self._from_member(member, kind, message)
        except BadMessage as error:
            self._ledger.bad_messages += 1
            self._notice(f"dropped a message from {f'actor {member.id}' if member else 'a stranger'}: it {error}")

    def tick(self) -> None:
        """Forgets those who have gone, and remote ones who have fallen silent. The supervisor watches the rest."""
        ping = self._encode({"kind": "ping"})
        for member in list(self.by_id.values()):
            patience = self._config.actor_timeout if member.ready else max(self._config.actor_timeout, START_SECONDS)
            if not self._send_frames(member.route, ping):
                self._forget(member, "has gone")
            elif self._is_remote(member) and member.silence.seconds(member.heard) > patience:
                self._forget(member, f"has made no progress for {patience:g} s")

    def dismiss(self, finished: bool) -> None:
        """Tells the actors to stop if the run has `finished`, and otherwise to wait for it to resume."""
        for route in self.by_route:
            self._send(route, {"kind": "stop" if finished else "rejoin"})
        # Closing a connection that still brings data resets it, and the peer may lose what it has not read yet.
        remote = any(map(self._is_remote, self.by_id.values()))
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while remote and time.monotonic() < deadline and self._socket.poll(100):
            self._socket.recv_multipart(copy=False)

    def _is_remote(self, member: Member) -> bool:
        return member.id >= self._terms.local_actors

    def _for_actors(self, snapshot: Snapshot) -> Snapshot:
        """Hands a snapshot to the server if there is one. Then the actors are told of it, but get no weights."""
        if not self._terms.server:
            return snapshot
        self._terms.server.publish(snapshot)
        return replace(snapshot, weights=lambda: None)

    def _hello(self, route: bytes, message: Mapping[str, object]) -> None:
        if (theirs := message.get("protocol")) != wire.PROTOCOL or type(theirs) is not int:
            versions = f"it speaks protocol {theirs!r:.20} and the learner {wire.PROTOCOL}."
            self._refuse(route, f"{versions} Install the same version on both sides.")
            return
        if route in self.by_route:
            return
        wanted = message.get("id")
        if type(wanted) is not int or not 0 <= wanted < self._terms.local_actors:
            wanted = next(number for number in count(self._terms.local_actors) if number not in self.by_id)
        if wanted >= self.pacing.capacity:
            reason = f"the learner has all the {self.pacing.capacity} actors that it takes"
            self._send(route, {"kind": "wait", "reason": reason})
            return
        if wanted in self.by_id:
            self._forget(self.by_id[wanted], "was replaced")
        self.by_id[wanted] = Member(route, wanted, time.monotonic(), time.monotonic())
        self.by_route[route] = self.by_id[wanted]
        self._send(
            route, {"kind": "welcome", "id": wanted, "incarnation": self._arrivals[wanted], **self._terms.welcome}
        )

    def _from_member(self, member: Member, kind: str, message: Mapping[str, object]) -> None:
        member.heard = time.monotonic()
        if type(has := message.get("has")) is int:
            member.has = min(has, member.sent)
            self.pacing.confirm(member)
        if type(has_calls := message.get("has_calls")) is int:
            member.has_calls = max(0, has_calls)
        if type(has_opponents := message.get("has_opponents")) is list:
            member.has_opponents = tuple(name for name in has_opponents if type(name) is str)
        if kind == "rollout":
            self._rollout(member, message)
        elif kind == "request" and member.ready and self._terms.server:
            try:
                self._terms.server.put(member, message.get("request"))
            except BadMessage as error:  # the actor would wait for ever
                self._refuse(member.route, f"it sent a request for inference that {error}.")
                self._forget(member, None)
        elif kind == "ready" and not member.ready:
            if reason := self._terms.objection(message.get("spaces"), message.get("fingerprint")):
                self._refuse(member.route, reason)
                self._forget(member, None)
                return
            member.ready = True
            member.since = member.heard
            self._arrivals[member.id] += 1
            if self._is_remote(member):
                log.info(f"actor {member.id} joined")
            self.pacing.join(member)
        elif kind == "bye":
            self._forget(member, "left")
        elif kind != "alive":
            raise BadMessage(f"is of the unexpected kind {kind!r:.40}")

    def _rollout(self, member: Member, message: Mapping[str, object]) -> None:
        sequence = message.get("sequence")
        if type(sequence) is not int or sequence <= member.sequence or member.credits < 1:
            self._ledger.reject("duplicate")
            raise BadMessage("is a rollout that came twice, or without a credit")
        try:
            rollout = rollouts.check(message.get("rollouts"), self._terms.specs, member.id)
            if not 0 <= rollout[0].version <= self.version:
                raise BadMessage("is a rollout from weights that were never sent")
        except BadMessage as error:
            self._ledger.reject("malformed")
            member.rejected += 1
            if member.rejected >= _MOST_REJECTED:
                self._refuse(member.route, f"{member.rejected} of its rollouts in a row were bad. The last {error}.")
                self._forget(member, None)
                return
            self._send(member.route, {"kind": "again"})  # it keeps the credit, so that one bad rollout stalls nothing
            raise
        member.sequence = sequence
        member.credits -= 1
        member.rejected = 0
        steps = 0
        seconds = {"env": 0.0, "inference": 0.0, "away": _elapsed(member)}
        for each in rollout:
            steps += each.steps
            seconds["env"] += each.env_seconds
            seconds["inference"] += each.inference_seconds
        if not self._is_remote(member) and self.delivered.get(member.id, member.joined) < member.joined:
            # This is a replacement's first rollout. Its place has given nothing since the last actor's last one.
            seconds["away"] = seconds["env"] + seconds["inference"]
            seconds["restarts"] = max(0, member.heard - self.delivered[member.id] - seconds["away"])
        self.delivered[member.id] = member.heard
        with self._ledger.lock:
            self._ledger.receive(member.id, steps)
            self._ledger.spend(**seconds)
            self.pacing.add(member, rollout)

    def _drop_stale(self, member: Member, lag: int, limit: int) -> None:
        if self._ledger.drop("stale"):
            log.warning(
                f"dropped a rollout of actor {member.id} at a policy lag of {lag}, above the --max-lag of {limit}. "
                "Further ones are counted in queuer/dropped_stale."
            )

    def _grant(self, member: Member, credits: int, snapshot: Snapshot | None) -> None:
        if snapshot is not None:
            member.sent = snapshot.version
        frames = self._encoded_grant(credits, snapshot, member.has_calls, member.has_opponents)
        if not member.credits:
            self._ledger.spend(held=_elapsed(member))
        member.credits += credits
        self._send_frames(member.route, frames)

    def _encode_grant(
        self, credits: int, snapshot: Snapshot | None, has_calls: int, has_opponents: tuple[str, ...]
    ) -> list[wire.Frame]:
        grant = Grant(kind="grant", credits=credits)
        if snapshot is not None:
            start = time.monotonic()
            grant |= {"version": snapshot.version, "weights": snapshot.weights()}
            if calls := snapshot.env_calls[has_calls:]:
                grant |= {"calls": calls, "first_call": has_calls}
            if snapshot.opponents:
                grant["opponents"] = {
                    name: Opponent(chance=told["chance"]) if name in has_opponents else told
                    for name, told in snapshot.opponents.items()
                }
            self._ledger.spend(device=time.monotonic() - start)  # a GPU was still at the update
        return self._encode(grant)

    def _refuse(self, route: bytes, reason: str) -> None:
        self._notice(f"refused an actor: {reason}")
        self._send(route, {"kind": "refuse", "reason": reason})

    def _forget(self, member: Member, what: str | None) -> None:
        del self.by_route[member.route], self.by_id[member.id]
        self.pacing.leave(member)
        if self._terms.server:
            self._terms.server.forget(member)
        if what and self._is_remote(member):
            log.log(logging.INFO if what == "left" else logging.WARNING, f"actor {member.id} {what}")

    def _notice(self, text: str) -> None:
        self._notices += 1
        if self._notices <= _MOST_NOTICES:
            last = " (no more of these will be printed)" if self._notices == _MOST_NOTICES else ""
            log.warning("".join(c if c.isprintable() else " " for c in text) + last)

    def _encode(self, message: FromLearner) -> list[wire.Frame]:
        return wire.encode({**self._header, **message})

    def _send(self, route: bytes, message: FromLearner) -> None:
        self._send_frames(route, self._encode(message))

    def _send_frames(self, route: bytes, frames: Sequence[wire.Frame]) -> bool:
        """Sends a message without blocking, and returns whether the peer is still there."""
        try:
            sockets.send(self._socket, [route, *frames])
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True


def _elapsed(member: Member) -> float:
    before = member.since
    member.since = time.monotonic()
    return member.since - before
