"""Runs the thread that chooses the actions of all of a learner's actors, a batch at a time."""

import socket
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress

import numpy as np
import torch

from actorlearner.actor.inference import requests
from actorlearner.actor.inference.local import LocalPolicies
from actorlearner.actor.inference.requests import Batcher, InferenceRequest
from actorlearner.actor.inference.served import ServedRunner
from actorlearner.actor.profiles import Profile
from actorlearner.config.schema import Config
from actorlearner.data.rollout import join
from actorlearner.data.spaces.conversion import as_array
from actorlearner.processes import hardware
from actorlearner.transport.messages import Answer, RunDescription, Served
from actorlearner.transport.pacing import Member, Snapshot
from actorlearner.transport.rollouts import require


class InferenceServer:
    """Serves copies of the learner's policies. Requests, answers and weights all pass through the queuer's thread."""

    def __init__(
        self,
        welcome: RunDescription,
        config: Config,
        device: torch.device,
        profile: Profile,
    ) -> None:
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
        request = requests.from_message(message, member, self.served, self._envs)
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
