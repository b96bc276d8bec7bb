"""Finds the fastest layout for this machine by short real runs, changing one setting at a time."""

import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from actorlearner import processes
from actorlearner.algorithms import registry
from actorlearner.config.schema import Config, names_where
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch import devices
from actorlearner.launch.cluster.ranks import launch
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.request import Request
from actorlearner.launch.resolve import resolve
from actorlearner.processes import hardware

_GAIN = 1.05  # a smaller one is taken for noise
_WARM_UP_SECONDS = 0.4
_WINDOW_SECONDS = 1.5
_LEAST_UPDATES = 4
_STOP_SECONDS = 2.0  # that a trial is given to stop in
_TRIAL = {"steps": 10**12, "report_seconds": 0.1, "quiet": True, "test_episodes": 0}


class Sizing(NamedTuple):
    actors: int
    envs_per_actor: int
    batch_rollouts: int
    threads: int
    precision: str
    inference: str = "actor"


def neighbours(layout: Sizing, cpus: int, lag: object, precisions: Collection[str]) -> Iterator[Sizing]:
    """Yields the layouts that differ in one respect and have as many steps in a batch."""
    actors, envs, rollouts, threads, _, inference = layout
    width = envs * rollouts
    most = cpus * (16 if inference == "central" else 2)  # actors that hold no policy cost little
    # With no lag, the learner may as well step the envs itself.
    for count in (2 * actors, actors + 1, actors // 2, actors - 1):
        if int(lag != 0) <= count <= most:
            parts = rollouts if lag == "free" else max(1, count)
            if width % parts == 0:
                yield layout._replace(actors=count, envs_per_actor=width // parts, batch_rollouts=parts)
    if lag == "free":  # a fixed lag is reproducible only with inference in the actors
        yield layout._replace(inference="actor" if inference == "central" else "central")
    yield from (layout._replace(precision=precision) for precision in precisions)
    yield from (layout._replace(threads=count) for count in (min(2 * threads, cpus), max(1, threads // 2)))
    for size in (2 * envs, envs // 2):
        if size and width % size == 0:
            yield layout._replace(envs_per_actor=size, batch_rollouts=width // size)


def climb(
    start: Sizing, options: Callable[[Sizing], Iterator[Sizing]], speed: Callable[[Sizing], float | None]
) -> dict[Sizing, float]:
    """Returns the speeds of the start and of each better layout in turn. `speed` gives None once the time is up."""
    if not (first := speed(start)):
        return {}
    speeds = {start: [first]}
    path = [start]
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
    def __init__(self, given: Mapping[str, object], pinned: Collection[str], deadline: float, signals: Signals) -> None:
        """Resolves the `given` options. The `pinned` ones keep their values, and `deadline` is by `time.monotonic`."""
        self._pinned = pinned
        self._deadline = deadline
        self._signals = signals
        is_local = given.get("launcher", "local") == "local"  # or else a trial is one rank, as on a node of its own
        config, spaces = resolve(given, "train", None if is_local else 1)
        # The algorithm and its defaults follow the budget and the layout, so a trial is told those of the real run.
        left_out = names_where(lambda each: not each.in_trials)
        self._given = {name: value for name, value in config.options().items() if name not in left_out} | _TRIAL
        if not is_local:
            config = replace(config, cluster=replace(config.cluster, learners=1))
            self._given["learners"] = 1
        if "double_buffer" not in given:  # each trial decides on it for itself
            del self._given["double_buffer"]
        self._options = config.options()
        self._options["double_buffer"] = given.get("double_buffer", False)
        # These would follow another layout, and are to be kept with the one that was timed.
        self.settled = {name: self._options[name] for name in ("algo", "rollout_length")}
        if "replay_start" in registry.find(config.algorithm.algo).feed.options:  # or trials would time only the filling
            self._given["replay_start"] = min(config.replay.replay_start, config.algorithm.minibatch_size or 1)
        self.start = Sizing(*(self._options[name] for name in Sizing._fields))
        self._cpus = max(1, hardware.cpus() // config.cluster.learners)
        # A Gaussian with a narrow spread needs the digits.
        continuous = any(each.actions.continuous for each in spaces.values())
        device = hardware.device(devices.choose(config, spaces).name)
        bf16 = hardware.has_bf16(device) and not continuous
        self.start = self.start._replace(precision=hardware.precision(self.start.precision, device))
        self._precisions = ["fp32", "bf16"] if bf16 else ["fp32"]
        self._ranks_with_actors = config.cluster.learners if config.cluster.rank_data == "own" else 1
        self._longest = 0.0

    def options(self, layout: Sizing) -> Iterator[Sizing]:
        for other in neighbours(layout, self._cpus, self._options["lag"], self._precisions):
            kept = all(getattr(other, name) == getattr(layout, name) for name in Sizing._fields if name in self._pinned)
            if kept and not registry.problems(Config.of(self._options | other._asdict())):
                yield other

    def speed(self, layout: Sizing) -> float | None:
        """Times a layout in steps a second. Returns 0 if it cannot run, and None if no time is left to find out."""
        began = time.monotonic()
        rows = list[dict[str, float]]()
        actors = layout.actors * self._ranks_with_actors
        if self._signals.received or began + self._longest + _STOP_SECONDS > self._deadline:
            return None

        def goes_on(row: dict[str, float]) -> bool:
            if row["actors"] >= actors and row["seconds"] >= _WARM_UP_SECONDS and row["updates"] > 1:
                rows.append(row)
            return len(rows) <= _LEAST_UPDATES or rows[-1]["seconds"] - rows[0]["seconds"] < _WINDOW_SECONDS

        alarm = threading.Timer(min(self._deadline - _STOP_SECONDS - began, threading.TIMEOUT_MAX), self._time_out)
        alarm.start()
        try:
            with tempfile.TemporaryDirectory() as folder, processes.removed_if_killed(folder):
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
        """Returns the signal with which the user has stopped the tuning, or 0."""
        return 0 if self._signals.received == signal.NSIG else self._signals.received

    def _time_out(self) -> None:
        self._signals.received = self._signals.received or signal.NSIG  # which is no real signal's number
