"""Runs a study's jobs, as many at once as there is room for, behind one progress display."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from actorlearner import processes
from actorlearner.algorithms import registry
from actorlearner.config import loading
from actorlearner.config.schema import Config
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.request import Callback
from actorlearner.launch.resolve import resolve
from actorlearner.launch.studies.folder import saved_marks
from actorlearner.launch.studies.jobs import Job
from actorlearner.processes import hardware
from actorlearner.runs.console import StatusLine, number, print_messages, short

log = logging.getLogger(__name__)
_STARTS = 3  # of a run whose process is killed
_SHOWN = 4  # runs
_QUICKEST_SECONDS, _SLOWEST_SECONDS = 2.0, 30.0  # between two lines of the display


def layout(given: Mapping[str, Any], most: int) -> tuple[Config, dict[str, Any], int]:
    """Checks a study's options. Returns a run's config, what all runs are given, and how many of `most` go at once."""
    if given.get("bind") or given.get("print_script"):
        raise UsageError("--bind and --print-script are for a single run: drop them.")
    if given.get("test_episodes") == 0:
        raise UsageError("runs are summed up by their final tests: drop --test-episodes 0.")
    shared: dict[str, Any] = {**given, "seeds": None}  # or a cluster's job would take ACTORLEARNER_SEEDS
    if (actors := saved_marks(given).get("actors")) is not None:  # they size the batch, whatever room there is now
        shared.setdefault("actors", actors)
    if given.get("launcher", "local") != "local":  # whose nodes decide for themselves
        loading.refuse(registry.problems(config := registry.provisional(shared)))
        return config, shared, most
    cpus = hardware.cpus()
    config = resolve(shared, "train", min(most, cpus) * shared.get("learners", 1))[0]
    actor = config.actor
    acting = actor.actors * actor.actor_threads
    if config.env.env_backend == "process":
        acting = max(1, actor.actors) * (config.env.env_workers or actor.envs_per_actor)
    takes_turns = actor.lag == 0 or config.replay.updates_per_step >= 1
    threads = config.compute.threads
    cores = (max(acting, threads) if takes_turns else acting + threads) * config.cluster.learners
    return config, {"actors": actor.actors, "threads": threads} | shared, max(1, min(most, cpus // cores))


class Pool:
    """Tells `status` of its running jobs, and shows the fraction and the words that this returns."""

    def __init__(
        self,
        shared: Mapping[str, Any],
        room: int,
        signals: Signals,
        status: Callable[[list[Job]], tuple[float, str]],
        callbacks: tuple[Callback, ...] | None = None,
    ) -> None:
        self.room = room
        self.deadline = math.inf  # by `time.monotonic`
        self._shared = shared
        self._signals = signals
        self._status = status
        self._callbacks = callbacks
        self._running: dict[Job, processes.Child] = {}
        self._warned: set[str] = set()
        self._began = self._shown = time.monotonic()
        self._line = StatusLine(shared.get("quiet", False))

    @property
    def is_over(self) -> bool:
        return bool(self._signals.received) or time.monotonic() > self.deadline

    def run(self, wanted: Iterable[Job], again: bool = False) -> Iterator[Job]:
        """Yields the jobs as they end. Each is asked for only once there is room.

        One that has finished before is not started, unless it is to go on `again`.
        """
        waiting = iter(wanted)
        while True:
            while len(self._running) < self.room and not self.is_over and (job := next(waiting, None)):
                if job.is_finished and not again:
                    yield job
                else:
                    self._start(job)
            if not self._running:
                return
            time.sleep(0.1)
            for job, child in list(self._running.items()):
                ending = child.wait()
                self._listen(job, child)
                if ending and not self._goes_on(job, ending):
                    yield job
                elif self.is_over:
                    self.stop(job)
            self._show()

    def stop(self, job: Job) -> None:
        """Has a run save and end."""
        if not job.was_stopped and job in self._running:
            job.was_stopped = True
            self._running[job].terminate()

    def close(self) -> None:
        self._line.close()
        for job in self._running:
            self.stop(job)
        processes.end([child for child in self._running.values() if child.pid], 30)

    def _start(self, job: Job) -> None:
        self._running[job] = job.start(self._shared, self._callbacks)
        print_messages(self._shared.get("quiet", False))  # a submission has turned them down

    def _listen(self, job: Job, child: processes.Child) -> None:
        job.read_figures()
        with suppress(EOFError, OSError):
            while isinstance(child, processes.Process) and child.connection.poll():
                if (text := child.connection.recv()) not in self._warned and job.is_heard:
                    self._warned.add(text)
                    log.warning(f"{job.name}: {text}")

    def _goes_on(self, job: Job, ending: processes.ExitStatus) -> bool:
        """Takes note of how a job has ended, and starts it again if it was killed."""
        del self._running[job]
        if job.was_stopped or (job.is_finished and not ending.error):
            return False
        if ending.error is None and (ending.exitcode or 0) < 0 and job.starts < _STARTS and not self.is_over:
            log.warning(f"{ending.describe(job.name)} It goes on from its last checkpoint.")
            self._start(job)
            return True
        cause = job.summary.get("error") or ("its final test gave no score" if ending.exitcode == 0 else ending.how)
        job.error = ending.error or RunFailed(cause)
        return False

    def _show(self) -> None:
        now = time.monotonic()
        done, words = self._status(list(self._running))
        pause = min(max((now - self._began) / 8, _QUICKEST_SECONDS), _SLOWEST_SECONDS)
        if self._running and (self._line.is_live or now - self._shown > pause):
            self._shown = now
            self._line.write(done, words, "  ".join(map(_state, list(self._running)[:_SHOWN])))


def _state(job: Job) -> str:
    if "env_steps" not in job.figures:
        return f"[{job.name}: waiting to start]"
    score = f", return {number(job.figures['episode/return'])}" if "episode/return" in job.figures else ""
    return f"[{job.name}: {short(job.figures['env_steps'])} steps{score}]"
