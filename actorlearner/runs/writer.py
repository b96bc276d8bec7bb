"""Writes and shows everything about a run while it goes on. Only rank 0 does."""

import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from actorlearner.config import toml
from actorlearner.config.schema import Config, plain
from actorlearner.errors import UsageError
from actorlearner.runs import earlier_scores, media
from actorlearner.runs.bottleneck import Bottleneck, Setup
from actorlearner.runs.conditions import Conditions
from actorlearner.runs.console import Display
from actorlearner.runs.fingerprints import fingerprints
from actorlearner.runs.folder import Folder
from actorlearner.runs.metrics import MetricFiles
from actorlearner.runs.saver import Saver

log = logging.getLogger(__name__)


class RunWriter:
    def __init__(
        self, folder: Folder, config: Config, mode: str, checkpoint: Mapping[str, Any] | None, setup: Setup
    ) -> None:
        run, step = config.run, checkpoint["run"]["env_steps"] if checkpoint else 0
        self.folder = folder
        self._config = run
        self._warned = False
        self.options = plain(config.options()) | {"resume_if_exists": False}
        del self.options["run_dir"]
        folder.begin(mode, toml.dumps(self.options), step, fingerprints(config.options()))
        self.training = Conditions.of_training(self.options)
        self.judge, epochs = earlier_scores.judge_of(checkpoint, config, folder.path)
        self.saver = Saver(folder, run, self.judge, epochs)
        self.figures: dict[str, float] = {}  # the last of each that was reported
        self._row: dict[str, float] = {}  # reported, and not written yet
        self._logged: set[str] = set()
        self._metrics = MetricFiles(folder, step)
        self._metrics.table(self.options, step)
        self._histograms_at = 0.0
        self._last_step = step
        # The display forgets, so that it follows a change and yet does not flicker.
        self._lately = Bottleneck(config, setup, memory=0.8)
        self.bottleneck = Bottleneck(config, setup)
        self.display = Display(run.steps, run.max_seconds, run.quiet)

    def report(
        self, figures: Mapping[str, float], seconds: float, parameters: Iterable[tuple[str, Tensor]]
    ) -> dict[str, float]:
        """Returns the row that `write_row` will write. It is empty if the run has taken no step since the last."""
        self.figures |= figures
        self.bottleneck.add(figures, seconds)
        self._lately.add(figures, seconds)
        self.display.show(figures, str(self._lately))
        if (step := int(figures["env_steps"])) <= self._last_step:
            return {}
        self._last_step = step
        self.write_row()
        self._row = {name: value for name, value in figures.items() if math.isfinite(value)}
        with self._if_there_is_room():
            if time.monotonic() >= self._histograms_at:
                self._histograms_at = time.monotonic() + self._config.histogram_seconds
                self._metrics.histograms(parameters, step)
        return self._row

    def write_row(self) -> None:
        row, self._row = self._row, {}
        if row:
            with self._if_there_is_room():
                self._metrics.write(row)

    def log(self, name: str, value: Any, step: int) -> None:
        """Adds a user's number to the row that is not written yet. Text and pictures go to TensorBoard alone."""
        if not isinstance(name, str) or (name in self._row and name not in self._logged):
            raise UsageError(f"run.log needs a name that the run does not use itself, not {name!r}.")
        if not self._row:
            raise UsageError("run.log works only while a callback that was given `run` is being called.")
        if not isinstance(converted := media.convert(name, value), float):
            with self._if_there_is_room():
                self._metrics.add_summary(converted, step)
        elif math.isfinite(converted):
            self._logged.add(name)
            self._row[name] = converted

    def chart(self, figures: Mapping[str, float], step: int) -> None:
        with self._if_there_is_room():
            self._metrics.chart(figures, step)

    def film(self, tag: str, gif: bytes, step: int) -> None:
        with self._if_there_is_room():
            self._metrics.film(tag, gif, step)

    def note(self, name: str, data: Mapping[str, Any]) -> None:
        with self._if_there_is_room():
            self.folder.write(name, data)

    def close(self) -> None:
        self.write_row()
        self.display.close()
        self.saver.wait()
        (self.folder.path / "processes.json").unlink(missing_ok=True)

    @contextmanager
    def _if_there_is_room(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                log.warning(f"cannot write to {self.folder.path}: {error.strerror}. Metrics are being lost.")
            self._warned = True
