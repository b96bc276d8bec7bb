"""Saves and summarises a run, however it has ended."""

import logging
import os
import threading
from typing import Any

from actorlearner.algorithms.optimiser import Diverged
from actorlearner.config.schema import Config
from actorlearner.errors import RunFailed, scrubbed
from actorlearner.runs import checkpoints, learning
from actorlearner.runs.checkpointing import Checkpointer
from actorlearner.runs.console import number, standing
from actorlearner.runs.league import League
from actorlearner.runs.progress import Progress
from actorlearner.runs.writer import RunWriter
from actorlearner.trainer import Trainers

log = logging.getLogger(__name__)


class RunEnding:
    """Ends one rank's part of a run. Only rank 0 has a `writer`, and saves."""

    def __init__(
        self,
        progress: Progress,
        trainers: Trainers,
        checkpointer: Checkpointer,
        writer: RunWriter | None,
        league: League | None,
    ) -> None:
        self._progress = progress
        self._trainers = trainers
        self._checkpointer = checkpointer
        self._writer = writer
        self._league = league
        self._on_main_thread = threading.current_thread() is threading.main_thread()

    def conclude(self, failure: BaseException | None) -> dict[str, Any]:
        """Saves, and then returns the summary or raises the first failure."""
        failure = self._save(failure)
        summary = self.summarise(failure)
        if failure:
            raise failure
        if self._writer:
            _say_how_it_went(summary, self._progress.episodes.mean(), self._writer)
        return summary

    def abandon(self, stuck: RunFailed) -> None:
        """Saves from another thread, for an inline env that will never let the run's own go on."""
        self.summarise(self._save(stuck))
        log.error(str(stuck))
        if self._on_main_thread:  # or else the process is doing more than this run
            os._exit(1)

    def summarise(self, failure: BaseException | None = None, more: dict[str, Any] | None = None) -> dict[str, Any]:
        """Returns the summary with `more` entries. Rank 0 also writes it."""
        steps, writer = self._trainers.gradient_steps, self._writer
        updates = self._trainers.updates(self._progress.version)
        summary = self._progress.summary() | {"updates": updates, "gradient_steps": steps}
        summary |= {"league": self._league.figures()} if self._league else {}
        summary |= {"learned": learning.has_learned(self._progress, self._league, writer), **(more or {})}
        summary |= (
            {"stop_reason": "error", "error": scrubbed(str(failure)) or type(failure).__name__} if failure else {}
        )
        if writer:
            files = {"checkpoint": writer.saver.chosen, "best_checkpoint": writer.saver.best}
            summary |= writer.bottleneck.summary() | {name: path and path.name for name, path in files.items()}
            writer.note("summary.json", summary)
        return summary

    def tell_if_not_learned(self, config: Config, summary: dict[str, Any]) -> None:
        assert self._writer
        if summary["learned"] is False:
            log.warning(learning.why_not(config, self._progress, summary["gradient_steps"], self._writer.figures))
        elif summary["learned"] is None and (reason := learning.why_unknown(config, self._progress)):
            log.info(reason)

    def _save(self, failure: BaseException | None) -> BaseException | None:
        """Returns the first failure, which may be that of the saving."""
        if not (writer := self._writer):
            return failure
        writer.display.close()
        writer.saver.wait()
        # Weights that give gradients which are not finite do not replace good ones.
        spoiled = isinstance(failure, Diverged) and checkpoints.listed(writer.folder.path)
        if self._progress.env_steps:
            try:
                writer.saver.save_best_now() if spoiled else self._checkpointer.save_last()
            except RunFailed as error:
                if failure:
                    log.warning(str(error))
                return failure or error
        return failure


def _say_how_it_went(summary: dict[str, Any], mean_return: float | None, writer: RunWriter) -> None:
    score = "" if mean_return is None else f", mean return {number(mean_return)}"
    score = f", {told}" if (told := standing(summary.get("league", {}))) else score
    log.info(
        f"stopped ({summary['stop_reason']}): {summary['env_steps']:,} steps in {summary['train_seconds']:.1f} s, "
        f"{summary['steps_per_second']:,.0f} steps/s{score}. Saved in {writer.folder.path}"
    )
    if writer.bottleneck.part:
        log.info(str(writer.bottleneck))
