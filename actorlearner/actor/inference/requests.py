"""Checks the actors' requests for inference, and holds them until they make a batch."""

import threading
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from actorlearner.actor.inference.served import ServedRunner
from actorlearner.policy.runner import Arrays
from actorlearner.transport.messages import Method
from actorlearner.transport.pacing import Member, Snapshot
from actorlearner.transport.rollouts import expect_array, require
from actorlearner.transport.wire import BadMessage


@dataclass(eq=False)
class InferenceRequest:
    """Asks for a method of `ServedRunner` to be run on some of an actor's slots."""

    member: Member
    number: int
    policy: str
    method: Method
    version: int
    slots: np.ndarray
    arrays: Arrays
    arrived: float
    snapshot: Snapshot | None = None  # with a fixed lag; otherwise the newest is used


def from_message(message: Any, member: Member, served: Mapping[str, ServedRunner], envs: int) -> InferenceRequest:
    """Returns a request that can join any batch. A bad one would fail the whole batch, or break a GPU's context."""
    try:
        request = InferenceRequest(member=member, arrived=time.monotonic(), snapshot=None, **message)
        count, arrays = len(request.slots), request.arrays
        leaves = served[request.policy].inputs[request.method]
        width = served[request.policy].seats * envs
        require(type(request.number) is int and type(request.version) is int, "has no number or no version")
        expect_array("the slots", request.slots, (count,), np.int64)
        own = 0 < count <= width and (request.slots // width == member.id).all()
        require(own, "names slots that are not the actor's")
        require(type(arrays) is dict and len(arrays) == len(leaves), "has other observation keys")
        for leaf in leaves:
            expect_array(leaf.name, arrays[leaf.key], (count, *leaf.shape), leaf.dtype)
            require(not (leaf.sizes and leaf.outside(arrays[leaf.key]).any()), "has a value outside its space")
    except (TypeError, KeyError) as error:
        raise BadMessage(f"is not a request: {error!r:.200}") from None
    return request


class Batcher:
    """Hands out the waiting requests, oldest first, once they fill a batch or the oldest has waited for long enough."""

    def __init__(self, size: int, seconds: float) -> None:
        self.actors = 0  # that may ask; once so many requests wait, there is nobody left to wait for
        self._size = size
        self._seconds = seconds
        self._waiting: deque[InferenceRequest] = deque()
        self._rows = 0
        self._interrupted = False
        self._changed = threading.Condition()

    def put(self, request: InferenceRequest) -> None:
        with self._changed:
            self._waiting.append(request)
            self._rows += len(request.slots)
            if len(self._waiting) == 1 or self._is_full():
                self._changed.notify()

    def interrupt(self) -> None:
        """Makes `take` return at once, with whatever waits."""
        with self._changed:
            self._interrupted = True
            self._changed.notify()

    def take(self) -> list[InferenceRequest]:
        """Waits for a batch. A request is never split, so one that is larger than a batch is a batch by itself."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._interrupted)
            if self._waiting:
                left = self._waiting[0].arrived + self._seconds - time.monotonic()
                self._changed.wait_for(lambda: self._is_full() or self._interrupted, left)
            self._interrupted = False
            batch: list[InferenceRequest] = []
            rows = 0
            while self._waiting and (not batch or rows + len(self._waiting[0].slots) <= self._size):
                batch.append(self._waiting.popleft())
                rows += len(batch[-1].slots)
            self._rows -= rows
            return batch

    def _is_full(self) -> bool:
        return self._rows >= self._size or len(self._waiting) >= self.actors
