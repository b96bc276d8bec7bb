"""Runs the thread that owns the learner's socket. It receives, checks and stacks rollouts, and hands out weights."""

import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, nullcontext
from typing import Protocol

import zmq

from actorlearner.config.schema import ActorConfig
from actorlearner.data.rollout import Rollouts
from actorlearner.envs.calls import EnvCall
from actorlearner.transport import rollouts, sockets
from actorlearner.transport.ledger import Ledger
from actorlearner.transport.members import Members, Terms
from actorlearner.transport.messages import Opponents, Weights
from actorlearner.transport.pacing import Snapshot

_TICK_SECONDS = 1.0
_BURST = 32  # messages read before batches and weights get their turn


class Profiler(Protocol):
    def at(self, version: int) -> None: ...
    def close(self) -> None: ...


class Queuer:
    def __init__(
        self,
        listener: sockets.Listener,
        config: ActorConfig,
        terms: Terms,
        first: Snapshot,
        profile: Profiler | None = None,
    ) -> None:
        self.ledger = Ledger()
        self.members = Members(listener.socket, config, terms, first, self.ledger)
        self._socket = listener.socket
        self._server = terms.server
        self._config = config
        self._next_version = first.version
        self._batches: queue.SimpleQueue[Rollouts] = queue.SimpleQueue()
        self._snapshots: deque[Snapshot] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._finished: bool | None = None
        self._error: BaseException | None = None
        self._profile = profile
        self._thread = threading.Thread(target=self._main, name="queuer", daemon=True)
        self._thread.start()

    def get(self, timeout: float) -> Rollouts | None:
        """Returns the next batch, if one comes in time."""
        if self._error:
            raise self._error
        start = time.perf_counter()
        empty = self._batches.empty()
        if empty and self._snapshots:
            self._wake_writer.send(b"!")
        try:
            batch = self._batches.get(timeout=timeout)
        except queue.Empty:
            return None
        finally:
            self.ledger.learner_waited += time.perf_counter() - start
        if self.members.pacing.held or (self._snapshots and not empty):
            self._wake_writer.send(b"!")
        return batch

    def publish(
        self,
        version: int,
        weights: Callable[[], Weights],
        calls: tuple[EnvCall, ...] = (),
        opponents: Opponents | None = None,
    ) -> None:
        """Queues weights to go out with the next `get`, since each waking of the thread costs turns at the GIL."""
        self._snapshots.append(Snapshot(version, weights, calls, opponents or {}))

    @property
    def actors(self) -> int:
        return sum(member.ready for member in list(self.members.by_id.values()))

    @property
    def held(self) -> int:
        """Counts the rollouts that have not been taken yet. It is exact while `ledger.lock` is held."""
        return self.members.pacing.held + self._batches.qsize() * self._config.batch_rollouts

    def metrics(self) -> dict[str, float]:
        depth = {"queuer/depth": self._batches.qsize(), "queuer/rollouts_waiting": self.members.pacing.held}
        return self.ledger.metrics() | depth | (self._server.metrics() if self._server else {})

    def close(self, finished: bool) -> None:
        if self._finished is None:
            self._finished = finished
            self._wake_writer.send(b"!")
            self._thread.join()
            self._wake_reader.close()
            self._wake_writer.close()

    def _main(self) -> None:
        try:
            with closing(self._profile) if self._profile else nullcontext():
                self._loop()
            self.members.dismiss(bool(self._finished))
        except BaseException as error:
            self._error = error

    def _loop(self) -> None:
        poller = zmq.Poller()
        ticked = time.monotonic()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._wake_reader.fileno(), zmq.POLLIN)
        if self._server:
            poller.register(self._server.fileno(), zmq.POLLIN)
        while self._finished is None:
            if self._profile:
                self._profile.at(self.members.version)
            before = time.monotonic()
            full = self._batches.qsize() >= self._config.queue_size
            events = dict(poller.poll(int(1000 * _TICK_SECONDS / 4)))
            now = time.monotonic()
            self.ledger.queue_full += full * (now - before)
            if self._wake_reader.fileno() in events:
                self._wake_reader.recv(4096)
            if self._server and self._server.fileno() in events:
                self.members.send_answers(self._server)
            while self._snapshots:
                self.members.publish(self._snapshots.popleft())
            if self._socket in events:
                self._receive()
            self._stack()
            if now - ticked >= _TICK_SECONDS:
                self.members.tick()
                ticked = now

    def _receive(self) -> None:
        """Reads all that waits before it handles any, since each read may hand the GIL to the learner."""
        messages: list[list[memoryview]] = []
        while len(messages) < _BURST and (frames := sockets.receive(self._socket)):
            messages.append(frames)
        for route, *frames in messages:
            self.ledger.bytes += sum(map(len, frames))
            self.members.handle(route.tobytes(), frames)

    def _stack(self) -> None:
        while self._batches.qsize() < self._config.queue_size:
            with self.ledger.lock:
                deliveries = self.members.pacing.batch(self._next_version)
                if deliveries is None:
                    return
                self._batches.put(rollouts.batch_of(deliveries))
                self._next_version += 1
