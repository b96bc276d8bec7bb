"""Tells whether a run's returns have risen since its start, by more than chance explains."""

import math
from collections import Counter
from typing import TypedDict

import numpy as np

from actorlearner.learner.estimate import Estimate

_FIRST = 256  # episodes, about, that stand for the start
_LAST = 1000  # and at most so many for the end
_ERRORS = 3.0
_BEARING_OUT = 2.0  # the standard errors of a second sign of a rise
_AROUND_FADE = 100  # episodes that are kept from either side of the fading of held noise
_LEAST_EPISODES = 10  # at each end, to say that there was no rise


class TrendState(TypedDict):
    """Holds a trend in a checkpoint, with its arrays as text."""

    began: int
    count: int
    lowest: float
    highest: float
    first: str
    last: str
    before_fade: str
    after_fade: str


_NEW = TrendState(
    began=0, count=0, lowest=math.inf, highest=-math.inf, first="", last="", before_fade="", after_fade=""
)


class Trend:
    """Keeps the first returns of each env, since the first to end overall are the short ones, and the last returns."""

    def __init__(self, saved: TrendState | None, env_steps: int, held_noise_steps: int = 0) -> None:
        saved = saved or {**_NEW, "began": env_steps}
        self.began = saved["began"]  # not 0 if the run's first returns are unknown or void
        self.count = saved["count"]
        self.lowest = saved["lowest"]
        self.highest = saved["highest"]
        self.untrained: Estimate | None = None  # what a new policy makes with the noise of the run's end
        self.held_noise_steps = held_noise_steps  # the noise fades over their second half
        self._before_fade = _from_text(saved["before_fade"])
        self._after_fade = _from_text(saved["after_fade"])
        # Each row has an episode's env, its number in that env, the run's step and the return.
        self._first = _from_text(saved["first"]).reshape(-1, 4)
        self._last = _from_text(saved["last"])
        self._by_env = Counter(self._first[:, 0].tolist())

    def add(self, envs: np.ndarray, returns: np.ndarray, env_steps: int) -> None:
        if not len(returns):
            return
        if self.count < 10 * max(_FIRST, len(self._by_env)):
            rows = []
            for env, total in zip(envs.tolist(), returns.tolist(), strict=True):
                if (number := self._by_env[env]) * len(self._by_env) < _FIRST:
                    rows.append((env, number, env_steps, total))
                self._by_env[env] += 1
            self._first = np.concatenate([self._first, np.reshape(rows, (-1, 4))])
        self.count += len(returns)
        self.lowest = min(self.lowest, float(returns.min()))
        self.highest = max(self.highest, float(returns.max()))
        self._last = np.concatenate([self._last, returns])[-_LAST:]
        if 2 * env_steps <= self.held_noise_steps:
            self._before_fade = self._last[-_AROUND_FADE:]
        elif 0 < self.held_noise_steps < env_steps and len(self._after_fade) < _AROUND_FADE:
            self._after_fade = np.concatenate([self._after_fade, returns])[:_AROUND_FADE]

    @property
    def envs(self) -> int:
        """Returns how many envs have ended an episode."""
        return len(self._by_env)

    @property
    def start(self) -> np.ndarray:
        return self._starts()[0][:, 3]

    @property
    def end(self) -> np.ndarray:
        return self._last[-max(1, self.count // 4) :]

    @property
    def ends_higher(self) -> bool:
        """Says whether the last returns are higher than the first, for whatever reason."""
        # A run may learn within its first episodes or its last, so shorter spans are tried too.
        return any(_is_higher(end, start[:, 3]) for start in self._starts() for end in (self.end, self.end[-100:]))

    def has_risen(self, env_steps: int) -> bool | None:
        """Returns None if too few episodes tell, or if the first of them ended too late to show the start.

        So it does if the end of held noise may explain the rise, and no untrained policy has played to settle that.
        """
        starts = self._starts()
        if self.ends_higher:
            if self.untrained and self.untrained.error < math.inf:
                return not self._is_as_good_untrained()
            # One episode of an untrained policy can remove the doubt, but cannot confirm it.
            if not self._has_noise_faded(env_steps) or (self.untrained and not self._is_as_good_untrained()):
                return True
            return self._has_risen_under_one_noise() or None
        if min(len(starts[0]), len(self.end)) < _LEAST_EPISODES:
            return None
        seen_early = np.median(starts[0][:, 2]) - self.began <= (env_steps - self.began) / 3
        return False if seen_early or self.lowest == self.highest else None

    @property
    def has_fallen(self) -> bool:
        return _is_higher(self.start, self.end)

    def _is_as_good_untrained(self) -> bool:
        """Says whether most of a rise is owed to a change in the noise of exploration, and the rest may be chance."""
        if not self.untrained:
            return False
        end = Estimate.of(self.end)
        return 2 * self.untrained.mean > self.start.mean() + end.mean and not end.beats(self.untrained, _ERRORS)

    def _has_noise_faded(self, env_steps: int) -> bool:
        return self.began < self.held_noise_steps < 2 * env_steps

    def _has_risen_under_one_noise(self) -> bool:
        """Says whether the returns also rose before the noise began to fade, or after it had."""
        before = self._before_fade
        after = self._after_fade
        pairs = [(before[len(before) // 2 :], self._starts()[1][:, 3]), (self.end, after[: len(after) // 3])]
        return any(_is_higher(later, earlier, _BEARING_OUT) for later, earlier in pairs)

    def _starts(self) -> list[np.ndarray]:
        each = min(_FIRST, self.count // 4) // max(1, len(self._by_env))
        return [self._first[self._first[:, 1] < max(1, count)] for count in (each, each // 8)]

    def state(self) -> TrendState:
        return TrendState(
            began=self.began,
            count=self.count,
            lowest=self.lowest,
            highest=self.highest,
            first=_as_text(self._first),
            last=_as_text(self._last),
            before_fade=_as_text(self._before_fade),
            after_fade=_as_text(self._after_fade),
        )


def _is_higher(ours: np.ndarray, theirs: np.ndarray, errors: float = _ERRORS) -> bool:
    """Tests two samples by the spread of both together, which holds for few episodes and for rare rewards too."""
    if not (len(ours) and len(theirs)):
        return False
    noise = np.concatenate([ours, theirs]).std() * math.sqrt(1 / len(ours) + 1 / len(theirs))
    return bool(ours.mean() - theirs.mean() > max(errors * noise, 1e-9 * abs(ours.mean())))


def _as_text(array: np.ndarray) -> str:
    """Packs numbers as text, since a run's state is copied often and a long list is slow to copy."""
    return array.astype("<f8").tobytes().hex()


def _from_text(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), "<f8")
