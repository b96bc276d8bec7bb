"""Speaks an actor's side of the protocol."""

import logging
import time
from collections import deque
from collections.abc import Mapping

import zmq

from actorlearner.envs.calls import EnvCall
from actorlearner.errors import RunFailed
from actorlearner.transport import sockets, wire
from actorlearner.transport.keys import Key
from actorlearner.transport.messages import (
    ActorHeader,
    Answer,
    FromActor,
    FromLearner,
    Grant,
    Opponents,
    PackedRollout,
    Request,
    Welcome,
)

log = logging.getLogger(__name__)
# The learner pings every second, even in the middle of an update.
SILENCE_SECONDS = 10.0


class Finished(BaseException):
    """The learner has finished. This is no Exception, so that it passes through an env's handlers."""


class Lost(BaseException):
    """The learner has gone, or no longer knows this actor."""


class Link:
    """Holds one connection to a learner, from the hello to its end."""

    def __init__(self, address: str, key: Key | None, patient: bool = False) -> None:
        """Connects. A `patient` link does not take silence for the learner's end, which a supervisor watches for."""
        self.env_calls: list[EnvCall] = []  # all that go with the weights that have been taken so far
        self.opponents: Opponents = {}  # likewise
        self._has_opponents: list[str] = []  # those of the newest weights that have arrived
        self._address = address
        self._key = key
        self._patient = patient
        self._socket = sockets.connect(address, key)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._grants: deque[Grant] = deque()
        self._answers: dict[int, Answer] = {}
        self._requests = 0
        self._run: str | None = None
        self._credits = 0
        self._sequence = 0
        self._version = -1
        self._beat_seconds = 1.0
        self._last_heard = time.monotonic()
        self._last_sent = self._last_heard

    def join(self, give_up: float, actor_id: int | None = None) -> Welcome:
        """Says hello until the learner answers, for up to `give_up` seconds, and returns its welcome."""
        start = time.monotonic()
        told = None
        keyed = "the same keys" if self._key else "no --key"
        reason = f"no learner has answered at {self._address}. Is one bound there, with {keyed}?"
        self._send({"kind": "hello", "id": actor_id})
        while (waited := time.monotonic() - start) < give_up:
            message = self._receive(min(1.0, give_up - waited))
            if message and message["kind"] == "welcome":
                self._beat_seconds = min(1.0, message["options"]["actor_timeout"] / 8)
                return message
            if message and message["kind"] == "wait":
                reason = message["reason"]
                time.sleep(1)
            if waited > 0.9 and told != reason:
                log.info(f"waiting for up to {give_up:g} s: {(told := reason)}")
            if not message or message["kind"] == "wait":  # a hello is lost with a learner that dies before it answers
                self._send({"kind": "hello", "id": actor_id})
        raise RunFailed(f"gave up after {give_up:g} s: {reason}")

    def ready(self, spaces: Mapping[str, object], fingerprint: str) -> None:
        self._send({"kind": "ready", "spaces": spaces, "fingerprint": fingerprint})

    def wait_for_credit(self, in_order: bool) -> Grant | None:
        """Spends a credit, and returns the grant whose weights are to be used with it, if they are new.

        Grants are taken `in_order` with a fixed lag. Otherwise the newest weights win.
        """
        self._drain()
        weights = None
        while True:
            while self._grants and not (in_order and self._credits):
                grant = self._grants.popleft()
                self._credits += grant["credits"]
                weights = grant if "weights" in grant else weights
                if new := grant.get("calls"):
                    self.env_calls += new[len(self.env_calls) - grant["first_call"] :]
                if told := grant.get("opponents"):
                    self.opponents = {name: self.opponents.get(name, each) | each for name, each in told.items()}
            if self._credits:
                self._credits -= 1
                return weights
            self._wait()

    def send(self, rollouts: list[PackedRollout], compress: bool) -> None:
        self._drain()  # first, so that the learner learns of the newest weights that have arrived
        self._sequence += 1
        self._send({"kind": "rollout", "sequence": self._sequence, "rollouts": rollouts}, compress)

    def request(self, request: Request, compress: bool) -> int:
        """Asks the learner's inference server for something, and returns the number of its answer."""
        self._requests += 1
        self._send({"kind": "request", "request": {**request, "number": self._requests}}, compress)
        return self._requests

    def wait_for_answer(self, number: int) -> Answer:
        while number not in self._answers:
            self._wait()
        return self._answers.pop(number)

    def beat(self) -> None:
        """Tells the learner of progress. It is cheap enough to call after every env step."""
        if time.monotonic() - self._last_sent >= self._beat_seconds:
            self._drain()
            self._send({"kind": "alive"})

    def close(self) -> None:
        if self._run:
            self._send({"kind": "bye"})
        self._socket.close(100 if self._run else 0)

    def _wait(self) -> None:
        if message := self._receive(self._beat_seconds):
            self._take(message)
        self.beat()

    def _drain(self) -> None:
        while message := self._receive(0):
            self._take(message)
        if time.monotonic() - self._last_heard > SILENCE_SECONDS and not self._patient:
            raise Lost(f"the learner has been silent for {SILENCE_SECONDS:g} s")

    def _take(self, message: FromLearner) -> None:
        match message["kind"]:
            case "grant":
                self._grants.append(message)
                self._version = message.get("version", self._version)
                self._has_opponents = list(message.get("opponents", self._has_opponents))
            case "answer":
                self._answers[message["number"]] = message
            case "again":
                self._credits += 1
            case "stop":
                raise Finished
            case "rejoin" | "welcome":
                raise Lost("the learner has stopped or started anew")

    def _receive(self, seconds: float) -> FromLearner | None:
        if not self._poller.poll(int(1000 * seconds)) or not (frames := sockets.receive(self._socket)):
            return None
        try:
            message = wire.decode(frames)
            kind = message["kind"]
            protocol = message["protocol"]
        except (wire.BadMessage, KeyError, TypeError, IndexError):
            raise RunFailed(f"what answers at {self._address} is not an actorlearner learner.") from None
        if kind == "refuse":
            raise RunFailed(f"the learner refused this actor: {message.get('reason')}")
        if protocol != wire.PROTOCOL:
            raise RunFailed(f"the learner speaks protocol {protocol} and this actor {wire.PROTOCOL}.")
        if kind == "welcome":
            self._run = self._run or message["run"]
        self._last_heard = time.monotonic()
        return message

    def _send(self, message: FromActor, compress: bool = False) -> None:
        header = ActorHeader(protocol=wire.PROTOCOL, run=self._run, has=self._version, has_calls=len(self.env_calls))
        if self._has_opponents:
            header["has_opponents"] = self._has_opponents
        try:
            sockets.send(self._socket, wire.encode({**header, **message}, compress))
        except zmq.Again:
            if message["kind"] in ("rollout", "request"):  # nobody is reading
                self._drain()  # it may have just finished
                raise Lost("the learner takes no messages") from None
        self._last_sent = time.monotonic()
