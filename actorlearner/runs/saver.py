"""Saves checkpoints in a background thread, and deletes those that are no longer wanted."""

import logging
import math
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from actorlearner.config.schema import RunConfig
from actorlearner.errors import RunFailed
from actorlearner.runs import checkpoints

log = logging.getLogger(__name__)


class Saver:
    def __init__(self, folder: os.PathLike[str], config: RunConfig, kept: Mapping[str, Any] | None = None) -> None:
        self._folder = folder
        self._config = config
        # The best as (mean return, step), and the steps that are kept for good.
        self._kept = {"best": None, "epochs": [], **(kept or {})}
        self._thread = threading.Thread()
        self.peak: tuple[Mapping[str, Any], float] | None = None  # a state and its score, not written yet

    @property
    def busy(self) -> bool:
        return self._thread.is_alive()

    @property
    def best(self) -> Path | None:
        return checkpoints.listed(Path(self._folder)).get(self._kept["best"][1]) if self._kept["best"] else None

    @property
    def judge(self) -> str | None:
        """Describes the evaluations that choose the best checkpoint. It is None while the training return does."""
        return self._kept.get("judge")

    def judge_by(self, judge: str | None) -> None:
        """Forgets the best checkpoint if it was chosen by other scores than those to come."""
        if judge != self.judge:
            self.wait()
            self._kept = {**self._kept, "best": None, "judge": judge}
            self.peak = None

    @property
    def best_score(self) -> float:
        return max(self._kept["best"][0] if self._kept["best"] else -math.inf, self.peak[1] if self.peak else -math.inf)

    def save_later(self, state: Mapping[str, Any], score: float | None, epoch: bool) -> None:
        score = None if self.judge else score

        def save(copy: Mapping[str, Any]) -> None:
            try:
                self._save_peak(peak, score)
                self._save(copy, score, epoch)
            except RunFailed as error:
                log.warning(f"{error} The run goes on, and will try again.")

        self.wait()
        peak = self.peak
        self._thread = threading.Thread(target=save, args=[copied(state)], name="saving")
        self._thread.start()

    def save_now(self, state: Mapping[str, Any], score: float | None, epoch: bool) -> None:
        score = None if self.judge else score
        self.wait()
        self._save_peak(self.peak, score)
        self._save(copied(state, copy=False), score, epoch)

    def save_peak_now(self) -> None:
        self.wait()
        self._save_peak(self.peak, None)

    def _save_peak(self, peak: tuple[Mapping[str, Any], float] | None, next_score: float | None) -> None:
        """Writes the peak, unless the best checkpoint or the one that is about to be saved is as good."""
        best = self._kept["best"]
        is_better = peak and (best is None or (peak[1], peak[0]["run"]["env_steps"]) > tuple(best))
        if peak and is_better and (next_score is None or peak[1] > next_score):
            if peak[0]["run"]["env_steps"] in checkpoints.listed(Path(self._folder)):  # whose file may hold more
                self._kept = {**self._kept, "best": [peak[1], peak[0]["run"]["env_steps"]]}
            else:
                self._save(peak[0], peak[1], epoch=False)

    def wait(self) -> None:
        if self.busy:
            self._thread.join()

    def _save(self, state: Mapping[str, Any], score: float | None, epoch: bool) -> None:
        step = state["run"]["env_steps"]
        kept = {**self._kept, "epochs": self._kept["epochs"] + [step] * epoch}
        path = Path("checkpoints", f"step-{step}.pt")
        if score is not None and (self.best is None or score >= kept["best"][0]):
            kept["best"] = [score, step]
        parameters = [value for policy in state["policies"].values() for value in policy["weights"].values()]
        if any(isinstance(value, torch.Tensor) and value.isnan().any() for value in parameters):
            raise RunFailed(f"{path.name} was not saved: the weights hold a NaN. Earlier checkpoints are whole.")
        try:
            path = Path(self._folder, path)
            path.parent.mkdir(exist_ok=True)
            checkpoints.write(path, {**state, "kept": kept})
        except OSError as error:
            raise RunFailed(f"cannot save {path}: {error.strerror or error}. Earlier checkpoints are whole.") from None
        self._kept = kept
        wanted = {*kept["epochs"], kept["best"] and kept["best"][1]}
        for older, file in list(checkpoints.listed(Path(self._folder)).items())[: -self._config.keep_checkpoints]:
            if older not in wanted:
                file.unlink(missing_ok=True)


def copied(value: Any, copy: bool = True) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=copy)
    if isinstance(value, Mapping):
        return {key: copied(item, copy) for key, item in value.items()}
    return [copied(item, copy) for item in value] if isinstance(value, list | tuple) else value
