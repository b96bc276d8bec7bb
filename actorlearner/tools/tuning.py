"""Finds the fastest layout for this machine by short real runs, changing one setting at a time."""

import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from actorlearner import algorithms, hardware
from actorlearner.config import combinations
from actorlearner.config.schema import Config
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.cluster.ranks import launch
from actorlearner.launch.local.janitor import Janitor
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.request import Request
from actorlearner.launch.resolve import resolve

_GAIN = 1.05  # a smaller one is taken for noise
_WARM_UP, _WINDOW, _LEAST_UPDATES = 0.4, 1.5, 4
_ENDING = 2.0  # seconds that a trial is given to stop in
# What a trial does without, so that it neither ends early nor leaves anything behind.
_TRIAL = {
    "steps": 10**12,
    "max_seconds": None,
    "stop_at_return": None,
    "report_seconds": 0.1,
    "checkpoint_epoch": None,
    "save_replay": False,
    "resume_if_exists": False,
    "eval_every": None,
    "test_episodes": None,
    "launcher": "local",
    "print_script": False,
    "bind": None,
    "key": None,
    "profile": False,
    "profile_start": 0,
    "profile_updates": None,
    "profile_torch": False,
    "quiet": True,
}


class Layout(NamedTuple):
    actors: int
    envs_per_actor: int
    batch_rollouts: int
    threads: int
    precision: str


def neighbours(layout: Layout, cpus: int, lag: object, precisions: Collection[str]) -> Iterator[Layout]:
    """Layouts that differ in one respect, and have as many steps in a batch."""
    actors, envs, rollouts, threads, _ = layout
    width = envs * rollouts
    # With no lag, the learner may as well step the envs itself.
    for count in (2 * actors, actors + 1, actors // 2, actors - 1):
        if int(lag != 0) <= count <= 2 * cpus:
            parts = rollouts if lag == "free" else max(1, count)
            if width % parts == 0:
                yield layout._replace(actors=count, envs_per_actor=width // parts, batch_rollouts=parts)
    yield from (layout._replace(precision=precision) for precision in precisions)
    yield from (layout._replace(threads=count) for count in (min(2 * threads, cpus), max(1, threads // 2)))
    for size in (2 * envs, envs // 2):
        if size and width % size == 0:
            yield layout._replace(envs_per_actor=size, batch_rollouts=width // size)


def climb(
    start: Layout, options: Callable[[Layout], Iterator[Layout]], speed: Callable[[Layout], float | None]
) -> dict[Layout, float]:
    """The speeds of the start and of each better layout in turn. `speed` gives None once the time is up."""
    if not (first := speed(start)):
        return {}
    speeds, path = {start: [first]}, [start]
    while other := next((each for each in options(path[-1]) if each not in speeds), None):
        if (found := speed(other)) is None:
            break
        speeds[other] = [found]
        if found > _GAIN * statistics.fmean(speeds[path[-1]]):
            for layout in (path[-1], other):  # once more, in case the machine was busy
                speeds[layout] += filter(None, [speed(layout)])
            if len(speeds[other]) > 1 and statistics.fmean(speeds[other]) > _GAIN * statistics.fmean(speeds[path[-1]]):
                path.append(other)
    return {layout: statistics.fmean(speeds[layout]) for layout in path}


class Tuner:
    def __init__(self, given: Mapping[str, Any], pinned: Collection[str], deadline: float, signals: Signals) -> None:
        """`pinned` options keep their values. `deadline` is by `time.monotonic`."""
        self._pinned, self._deadline, self._signals = pinned, deadline, signals
        local = given.get("launcher", "local") == "local"
        self._given = {name: value for name, value in given.items() if not name.startswith("eval_")}
        self._given |= _TRIAL | ({} if local else {"learners": 1})
        config, spaces = resolve(self._given, "train")
        self._options, self._replays = config.options(), algorithms.find(config.algorithm.algo).replays
        if self._replays:  # or the trials would time only the filling of the buffer
            self._given["replay_start"] = min(config.replay.replay_start, config.algorithm.minibatch_size or 1)
        self.start = Layout(*(self._options[name] for name in Layout._fields))
        self._cpus = max(1, hardware.cpus() // config.cluster.learners)
        # A Gaussian with a narrow spread needs the digits.
        bf16 = hardware.has_bf16(hardware.device(config.compute.device)) and not spaces.actions.continuous
        self._precisions = ["fp32", "bf16"] if bf16 else ["fp32"]
        self._suppliers = config.cluster.learners if config.cluster.rank_data == "own" else 1
        self._longest = 0.0

    def options(self, layout: Layout) -> Iterator[Layout]:
        for other in neighbours(layout, self._cpus, self._options["lag"], self._precisions):
            kept = all(getattr(other, name) == getattr(layout, name) for name in Layout._fields if name in self._pinned)
            if kept and not any(combinations.problems(Config.of(self._options | other._asdict()), self._replays)):
                yield other

    def speed(self, layout: Layout) -> float | None:
        """Steps a second; 0 if it cannot run; None if there is no time left to find out."""
        began, rows = time.monotonic(), list[dict[str, float]]()
        if self._signals.received or began + self._longest + _ENDING > self._deadline:
            return None

        def goes_on(row: dict[str, float]) -> bool:
            if row["actors"] >= layout.actors * self._suppliers and row["seconds"] >= _WARM_UP and row["updates"] > 1:
                rows.append(row)
            return len(rows) <= _LEAST_UPDATES or rows[-1]["seconds"] - rows[0]["seconds"] < _WINDOW

        alarm = threading.Timer(self._deadline - _ENDING - began, self._ring)
        alarm.start()
        try:
            with tempfile.TemporaryDirectory() as folder, closing(Janitor([folder])):
                options = self._given | layout._asdict() | {"run_dir": folder}
                launch(Request(options, callbacks=(goes_on,)), self._signals)
        except (UsageError, RunFailed):
            if layout == self.start:
                raise
            return 0.0
        finally:
            alarm.cancel()
        self._longest = max(self._longest, time.monotonic() - began)
        if len(rows) < 2 or self.interrupted:
            return None
        return (rows[-1]["env_steps"] - rows[0]["env_steps"]) / (rows[-1]["seconds"] - rows[0]["seconds"])

    @property
    def interrupted(self) -> int:
        """The signal that the user has stopped it with, or 0."""
        return 0 if self._signals.received == signal.NSIG else self._signals.received

    def _ring(self) -> None:
        self._signals.received = self._signals.received or signal.NSIG  # which is no real signal's number
