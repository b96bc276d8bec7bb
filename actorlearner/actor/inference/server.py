"""Runs the thread that chooses the actions of all of a learner's actors, a batch at a time."""

import socket
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from actorlearner.actor.inference.client import CORE, FIRST, LOG_PROB, named_stacks, take_stacks
from actorlearner.actor.inference.local import LocalPolicies, PolicyGroup
from actorlearner.actor.profiles import Profile
from actorlearner.config.schema import Config
from actorlearner.data.rollout import join
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import Leaf
from actorlearner.policy.runner import Arrays, Carry
from actorlearner.processes import hardware
from actorlearner.transport.messages import Answer, Method, RunDescription, Served, ServedPolicy
from actorlearner.transport.pacing import Member, Snapshot
from actorlearner.transport.rollouts import expect_array, require
from actorlearner.transport.wire import BadMessage


class ServedRunner:
    """Answers any `CentralRunner` with one copy of a policy. `inputs` has the arrays that each method must be given."""

    def __init__(self, policies: PolicyGroup, name: str, seed: int) -> None:
        policy, self._places = policies.by_name[name], policies.places
        spaces, spec = policy.spaces, policy.rollout_spec(1, 1)
        self.runner = policies.runner(name, np.arange(self._places), seed)
        self.seats = spaces.seats
        self._device = policy.device
        core, stacks, _ = self.runner.blank(0)
        blank = [as_array(each) for each in (core, *stacks)]
        raw = [*spaces.leaves, *spaces.mask_leaves, *spaces.agent_leaves, *policy.feedback_leaves]
        self.inputs: dict[Method, list[Leaf]] = {
            "observe": raw + _leaves({FIRST: np.zeros(0, bool), **named_stacks(tuple(blank[1:]))}),
            "choose": [*spec.leaves, *_leaves({CORE: blank[0]} if policy.state_size else {})],
        }
        # This is all that an actor knows of the policy.
        self.description: ServedPolicy = {
            "spaces": policy.blueprint.spaces.describe(),
            "actions": spec.actions.scales,
            "leaves": [leaf.describe() for leaf in spec.leaves],
            "blank": blank,
            "arrangement": None
            if policy.frontend.needs_torch or policy.picks.is_strict
            else asdict(policy.frontend.arrange),
        }

    def observe(self, slots: np.ndarray, arrays: Arrays) -> Arrays:
        first = arrays.pop(FIRST)
        stacks = tuple(hardware.tensor(each, self._device) for each in take_stacks(arrays))
        obs, carry = self.runner.observe(arrays, Carry(self.runner.blank(len(slots)).core, stacks), first)
        return obs | named_stacks(carry.stacks)

    def choose(self, slots: np.ndarray, arrays: Arrays) -> Arrays:
        if (size := _rows_to_run(len(slots), self._device)) > len(slots):
            repeated = np.arange(size) % len(slots)
            slots, arrays = slots[repeated], {key: array[repeated] for key, array in arrays.items()}
        core = arrays.pop(CORE) if CORE in arrays else np.zeros((len(slots), 0), np.float32)
        choice = self.runner.choose(arrays, hardware.tensor(core, self._device), slots % self._places)
        return choice.actions | {LOG_PROB: choice.log_prob} | ({CORE: choice.core} if core.size else {})


def _rows_to_run(count: int, device: torch.device) -> int:
    """Rounds up to a power of two on a GPU, where cuDNN times its kernels anew for each number of rows."""
    return count if device.type == "cpu" else 1 << (count - 1).bit_length()


def _leaves(blank: Arrays) -> list[Leaf]:
    return [Leaf(key, array.shape[1:], array.dtype, (key,)) for key, array in blank.items()]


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


def _checked_request(message: Any, member: Member, served: Mapping[str, ServedRunner], envs: int) -> InferenceRequest:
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


class InferenceServer:
    """Serves copies of the learner's policies. Requests, answers and weights all pass through the queuer's thread."""

    def __init__(self, welcome: RunDescription, config: Config, device: torch.device, profile: Profile) -> None:
        """Builds the policies as an actor would from `welcome`."""
        self._lag = config.actor.lag
        self._device = device
        self._profile = profile
        with torch.random.fork_rng(devices=[]):
            # With a lag of 1, some actors have moved on to the next weights while others finish with the last.
            count = 2 if self._lag == 1 else 1
            self._copies = [LocalPolicies(welcome, config, config.options(), device) for _ in range(count)]
        seeds = np.random.default_rng([config.run.seed, welcome["rank"], welcome["start_version"]])
        self._runners = [
            {name: ServedRunner(copy, name, int(seeds.integers(2**62))) for name in copy.by_name}
            for copy in self._copies
        ]
        self.served = self._runners[0]
        self.description: Served = {
            "fingerprint": self._copies[0].fingerprint,
            "policies": {name: each.description for name, each in self.served.items()},
        }
        self._envs = config.actor.envs_per_actor
        self._batcher = Batcher(config.actor.inference_batch, config.actor.inference_wait_seconds)
        self._snapshots: list[Snapshot] = []
        self._unanswered: dict[Member, int] = {}  # for each actor that is there
        self._answers: deque[tuple[Member, Answer]] = deque()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._sums: Counter[str] = Counter()
        self._since = time.monotonic()
        self._error: BaseException | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._main, name="inference", daemon=True)
        self._thread.start()

    def publish(self, snapshot: Snapshot) -> None:
        self._snapshots = [*self._snapshots, snapshot][-len(self._copies) :]

    def put(self, member: Member, message: object) -> None:
        request = _checked_request(message, member, self.served, self._envs)
        if self._lag != "free":
            request.snapshot = next((each for each in self._snapshots if each.version == request.version), None)
            require(request.snapshot, "asks for weights that are not in use")
        # Each half of an actor's envs has one request at a time for each policy. This bounds the memory.
        require(self._unanswered.setdefault(member, 0) < 2 * len(self.served), "comes before the last is answered")
        self._unanswered[member] += 1
        self._batcher.put(request)

    def forget(self, member: Member) -> None:
        if self._unanswered.pop(member, None) is not None:
            self._batcher.interrupt()

    def fileno(self) -> int:
        return self._wake_reader.fileno()

    def answers(self) -> Iterator[tuple[Member, Answer]]:
        self._wake_reader.recv(4096)
        if self._error:
            raise self._error
        self._batcher.actors = sum(each.credits > 0 for each in self._unanswered)
        while self._answers:
            member, answer = self._answers.popleft()
            if member in self._unanswered:
                self._unanswered[member] -= 1
                yield member, answer

    def metrics(self) -> dict[str, float]:
        """Returns the figures since the last call."""
        sums, self._sums = self._sums, Counter()
        before, self._since = self._since, time.monotonic()
        figures = {
            "inference/actors": len(self._unanswered),
            "inference/busy_share": min(1.0, sums["busy"] / max(self._since - before, 1e-9)),
        }
        return figures | ({"inference/batch_size": sums["rows"] / sums["passes"]} if sums["passes"] else {})

    def close(self) -> None:
        self._closing = True
        self._batcher.interrupt()
        self._thread.join()
        self._wake_reader.close()
        self._wake_writer.close()

    def _main(self) -> None:
        try:
            with torch.no_grad(), closing(self._profile), ExitStack() as stack:
                if self._device.type == "cuda":  # so that an action does not wait behind a whole update
                    torch.cuda.synchronize(self._device)
                    stack.enter_context(torch.cuda.stream(torch.cuda.Stream(self._device, priority=-1)))
                while not self._closing:
                    self._serve(self._batcher.take())
        except BaseException as error:
            error.add_note("(in the inference server)")
            self._error = error
            self._wake()

    def _serve(self, batch: Sequence[InferenceRequest]) -> None:
        start = time.perf_counter()
        groups: defaultdict[tuple[str, str, int], list[InferenceRequest]] = defaultdict(list)
        for request in batch:
            if request.member in self._unanswered:
                groups[request.policy, request.method, request.version if request.snapshot else -1].append(request)
        for (name, method, _), group in groups.items():
            self._answer(group, name, method, group[0].snapshot or self._snapshots[-1])
            self._wake()
        self._sums.update({"busy": time.perf_counter() - start})

    def _answer(self, group: Sequence[InferenceRequest], name: str, method: str, snapshot: Snapshot) -> None:
        """Runs one method of one policy on all the rows of some requests, and gives each request its own."""
        self._profile.at(snapshot.version)
        turn = snapshot.version % len(self._copies)
        copy, runners = self._copies[turn], self._runners[turn]
        weights = None if copy.version == snapshot.version else snapshot.weights()
        slots, given = join([each.slots for each in group]), join([each.arrays for each in group])
        with self._using_device():
            if weights is not None:
                copy.load_weights(snapshot.version, weights)
                for each in runners.values():
                    each.runner.refresh()
            arrays = {key: as_array(array) for key, array in getattr(runners[name], method)(slots, given).items()}
        start = 0
        for request in group:
            rows = {key: array[start : start + len(request.slots)] for key, array in arrays.items()}
            self._answers.append((request.member, {"number": request.number, "version": copy.version, "rows": rows}))
            start += len(request.slots)
        if method == "choose":
            self._sums.update({"passes": 1, "rows": start})

    def _using_device(self) -> AbstractContextManager:
        return hardware.CAPTURE_LOCK if self._device.type == "cuda" else nullcontext()

    def _wake(self) -> None:
        with suppress(BlockingIOError):  # it has been woken often enough
            self._wake_writer.send(b"!")
