"""Profiles a window of updates, and writes a pyinstrument page and the busiest functions of each thread or process."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from actorlearner.config.schema import RunConfig

if TYPE_CHECKING:
    from pyinstrument.session import Session

log = logging.getLogger(__name__)
_LINES = 5
_TRACED_UPDATES = 20  # a trace keeps every operation in memory


class Profile:
    """Profiles the thread that calls `at` and `close`. Without a folder it does nothing."""

    def __init__(self, folder: Path | None, name: str, config: RunConfig, version: int, trace: bool = False) -> None:
        """Sets the window, which counts from `version`: the run's version at its present start."""
        self._folder = folder and folder.absolute()
        self._run = folder and _run_in(folder.parent)
        self._name = name
        self._trace = trace and config.profile_torch
        self._first = version + config.profile_start
        self._last = self._first + (config.profile_updates or (_TRACED_UPDATES if config.profile_torch else math.inf))
        self._running = ExitStack()
        self.begun = False
        self.written = False
        if folder and self._trace:
            with self._traced():  # its first start takes seconds, which would fill the others' windows
                pass

    def at(self, version: int) -> None:
        """Starts or stops before a piece of work. An actor may skip versions, and still has one piece profiled."""
        if self._folder and not self.begun and version >= self._first:
            self.begun = True
            if self._trace:
                self._running.enter_context(self._traced())
            self._running.enter_context(self._sampled())
        elif version >= self._last:
            self.close()

    def close(self) -> None:
        self._running.close()

    @contextmanager
    def _traced(self) -> Iterator[None]:
        import torch

        with torch.profiler.profile(acc_events=True) as profiler:
            yield
        if self.begun and (folder := self._writable()):
            profiler.export_chrome_trace(str(folder / f"{self._name}.trace.json"))

    @contextmanager
    def _sampled(self) -> Iterator[None]:
        from pyinstrument import Profiler

        profiler = Profiler(interval=0.002, async_mode="disabled")
        profiler.start()
        try:
            yield
        finally:
            session = profiler.stop()
            if folder := self._writable():
                profiler.write_html(folder / f"{self._name}.html")
                (folder / f"{self._name}.txt").write_text(_busiest(self._name, session), "utf-8")
                self.written = True

    def _writable(self) -> Path | None:
        """Makes and returns the folder, unless it lay in a run's folder that has since been moved or deleted."""
        if self._folder is None or (self._run and _run_in(self._folder.parent) != self._run):
            log.warning(f"the profile of the {self._name} is not written, since its run's folder has gone")
            return None
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder


def summary(folder: Path, most: int = 4) -> str:
    """Returns the busiest functions of the learner, the queuer and the first actors."""
    paths = sorted(folder.glob("*.txt"), key=lambda path: ("actor" in path.stem, len(path.stem), path.stem))
    return "".join(path.read_text("utf-8") for path in paths[:most]) + f"Full profiles: {folder}"


def _run_in(folder: Path) -> bytes | None:
    """Returns what tells the run in a folder from any other, if it holds one."""
    with suppress(OSError):
        return (folder / "run.json").read_bytes()
    return None


def _busiest(name: str, session: "Session") -> str:
    seconds: dict[str, float] = defaultdict(float)
    frames = [root] if (root := session.root_frame()) else []
    while frames:
        frame = frames.pop()
        frames += [child for child in frame.children if not child.is_synthetic]
        place = Path(frame.file_path or "").name
        seconds[f"{frame.function} ({place})"] += frame.total_self_time
    total = sum(seconds.values()) or 1
    busiest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:_LINES]
    lines = [f"  {seconds[function] / total:4.0%}  {function}\n" for function in busiest]
    return "".join([f"{name}, {session.duration:.1f} s:\n", *lines])
