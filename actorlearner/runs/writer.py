"""Writes and shows everything about a run while it goes on. Only rank 0 does."""

import logging
import math
import time
from collections.abc import Mapping

from actorlearner.config import toml
from actorlearner.runs import limits
from actorlearner.runs.bottleneck import Bottleneck, Setup
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.console import Display
from actorlearner.runs.fingerprints import fingerprints
from actorlearner.runs.folder import Folder
from actorlearner.runs.judge import judge_of
from actorlearner.runs.live_run import LiveRun
from actorlearner.runs.metrics import MetricFiles
from actorlearner.runs.records import Row
from actorlearner.runs.saver import Saver

log = logging.getLogger(__name__)


class RunWriter:
    def __init__(self, run: LiveRun, folder: Folder, mode: str, checkpoint: Checkpoint | None, setup: Setup) -> None:
        config = run.config
        step = run.progress.env_steps
        self.run = run
        self.folder = folder
        self.judge = judge_of(checkpoint, run, folder.path)
        self.saver = Saver(run, folder, self.judge)
        folder.begin(mode, toml.dumps(self.saver.options), step, fingerprints(config.options()))
        self.shortlist: list[Checkpoint] = []  # for the play-off under limits
        self.figures: Row = {}  # the last of each that was reported
        self.row: Row = {}  # reported, and not written yet
        self.metrics = MetricFiles(folder, step)
        self.metrics.table(self.saver.options, step)
        self._histograms_at = 0.0
        # The display forgets, so that it follows a change and yet does not flicker.
        self._lately = Bottleneck(config, setup, memory=0.8)
        self.bottleneck = Bottleneck(config, setup)
        self.display = Display(config.run.steps, config.run.max_seconds, config.run.quiet)

    def show(self, figures: Row, seconds: float) -> None:
        """Takes in the figures of a report, which cover so many seconds."""
        self.figures |= figures
        self.bottleneck.add(figures, seconds)
        self._lately.add(figures, seconds)
        self.display.show(figures, str(self._lately), self._costs())

    def _costs(self) -> str:
        bounds, episodes = self.run.config.guidance.limit, self.run.progress.episodes
        return limits.against(bounds, episodes.mean_costs(bounds)) if len(episodes.returns) else ""

    def begin_row(self, figures: Row) -> Row:
        """Returns the row that `write_row` will write."""
        self.write_row()
        self.row = {name: value for name, value in figures.items() if math.isfinite(value)}
        if time.monotonic() >= self._histograms_at:
            self._histograms_at = time.monotonic() + self.run.config.run.histogram_seconds
            self.metrics.histograms(self.run.trainers.named_parameters(), self.run.progress.env_steps)
        return self.row

    def write_row(self) -> None:
        if self.row:
            self.metrics.write(self.row)
        self.row = {}

    def note(self, name: str, data: Mapping[str, object]) -> None:
        """Writes a JSON file into the folder, if there is room."""
        try:
            self.folder.write(name, data)
        except OSError as error:
            log.warning(f"cannot write {name} to {self.folder.path}: {error.strerror}.")

    def close(self) -> None:
        self.write_row()
        self.display.close()
        self.saver.wait()
        (self.folder.path / "processes.json").unlink(missing_ok=True)
