"""Parts envs whose episodes would stay in step for good, by cutting one early episode of each short."""

import math

import numpy as np

from actorlearner.envs.batch import EnvBatch

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # its multiples spread evenly over 0 to 1, however many there are


class Stagger:
    """Cuts the episodes of a batch of envs. Were they in step, each batch would hold only one phase of a long episode.

    If the first episodes all end at once, the second ones are cut at even spaces. The first ones may outlast much of
    the run, so until one ends the cuts are spread over `patience` steps. Episodes that fit in a rollout are not cut.
    A cut is a truncation, so the learner bootstraps from it, and the episode is not scored.
    """

    def __init__(self, envs: EnvBatch, slots: np.ndarray, rollout_length: int, patience: int) -> None:
        self._envs = envs
        self._phases = slots * _GOLDEN_RATIO % 1
        self._rollout_length = rollout_length
        self._steps = 0
        self._whole = np.ones(len(slots), bool)  # the envs that are still in their first episode
        self._cuts = {step: rows for step, rows in self._schedule(patience).items() if step > rollout_length}
        self._cut: list[int] = []  # by the step that is under way

    @property
    def finished(self) -> bool:
        return not (self._cuts or self._whole.any())

    def before_step(self) -> None:
        self._steps += 1
        self._cut = self._cuts.pop(self._steps, [])
        if self._cut and not all(self._envs.adapter.ask("truncate", self._cut)):
            self._cut, self._cuts = [], {}
            self._whole[:] = False
        self._whole[self._cut] = False

    def after_step(self) -> None:
        """Takes note of the episodes that have ended, and strikes out the scores of those that were cut."""
        if not (episodes := self._envs.episodes):
            return
        rows = episodes["slot"] - self._envs.first_slot
        if ended := np.count_nonzero(self._whole[rows]):
            in_step = ended == np.count_nonzero(self._whole) and self._steps > self._rollout_length
            self._cuts = self._schedule(self._steps) if in_step else {}
            self._whole[:] = False
        if self._cut:
            scored = ~np.isin(rows, self._cut)
            self._envs.episodes = {name: column[scored] for name, column in episodes.items()} if scored.any() else {}

    def _schedule(self, span: int) -> dict[int, list[int]]:
        cuts: dict[int, list[int]] = {}
        for row in np.flatnonzero(self._whole).tolist():
            if delay := int(self._phases[row] * span):
                cuts.setdefault(self._steps + delay, []).append(row)
        return cuts
