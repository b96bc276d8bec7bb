"""Tells whether a run's returns have risen since its start, by more than chance explains."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from actorlearner.learner.estimate import Estimate

_FIRST = 256  # episodes, about, that stand for the start
_LAST = 1000  # and at most so many for the end
_ERRORS = 3.0
_BEARING_OUT = 2.0  # the standard errors of a second sign of a rise
_AROUND_FADE = 100  # episodes that are kept from either side of the fading of held noise
_LEAST_EPISODES = 10  # at each end, to say that there was no rise
_ARRAYS = ("first", "last", "before_fade", "after_fade")
TrendState = dict[str, Any]  # the fields of a trend that a checkpoint holds


@dataclass
class Trend:
    """Keeps the first returns of each env, since the first to end overall are the short ones, and the last returns."""

    began: int = 0  # not 0 if the run's first returns are unknown or void
    count: int = 0
    lowest: float = math.inf
    highest: float = -math.inf
    # Each row has an episode's env, its number in that env, the run's step and the return.
    first: np.ndarray = field(default_factory=lambda: np.zeros(0))
    last: np.ndarray = field(default_factory=lambda: np.zeros(0))
    before_fade: np.ndarray = field(default_factory=lambda: np.zeros(0))
    after_fade: np.ndarray = field(default_factory=lambda: np.zeros(0))
    held_noise_steps: int = 0  # the noise fades over their second half
    untrained: Estimate | None = None  # what a new policy makes with the noise of the run's end

    def __post_init__(self) -> None:
        self.first = self.first.reshape(-1, 4)
        self._by_env = Counter(self.first[:, 0].tolist())

    def state(self) -> TrendState:
        """Packs the arrays as text, since a run's state is copied often and a long list is slow to copy."""
        saved = {name: getattr(self, name) for name in ("began", "count", "lowest", "highest")}
        return saved | {name: getattr(self, name).astype("<f8").tobytes().hex() for name in _ARRAYS}

    @classmethod
    def rebuild(cls, saved: TrendState | None, env_steps: int, held_noise_steps: int = 0) -> Self:
        """Goes on from what `state` has `saved`, or else begins at this step of the run."""
        if saved is None:
            return cls(began=env_steps, held_noise_steps=held_noise_steps)
        arrays: TrendState = {name: np.frombuffer(bytes.fromhex(saved[name]), "<f8") for name in _ARRAYS}
        return cls(**saved | arrays, held_noise_steps=held_noise_steps)

    def add(self, envs: np.ndarray, returns: np.ndarray, env_steps: int) -> None:
        if not len(returns):
            return
        if self.count < 10 * max(_FIRST, len(self._by_env)):
            rows = []
            for env, total in zip(envs.tolist(), returns.tolist(), strict=True):
                if (number := self._by_env[env]) * len(self._by_env) < _FIRST:
                    rows.append((env, number, env_steps, total))
                self._by_env[env] += 1
            self.first = np.concatenate([self.first, np.reshape(rows, (-1, 4))])
        self.count += len(returns)
        self.lowest = min(self.lowest, float(returns.min()))
        self.highest = max(self.highest, float(returns.max()))
        self.last = np.concatenate([self.last, returns])[-_LAST:]
        if 2 * env_steps <= self.held_noise_steps:
            self.before_fade = self.last[-_AROUND_FADE:]
        elif 0 < self.held_noise_steps < env_steps and len(self.after_fade) < _AROUND_FADE:
            self.after_fade = np.concatenate([self.after_fade, returns])[:_AROUND_FADE]

    @property
    def envs(self) -> int:
        """Returns how many envs have ended an episode."""
        return len(self._by_env)

    @property
    def start(self) -> np.ndarray:
        return self._starts()[0][:, 3]

    @property
    def end(self) -> np.ndarray:
        return self.last[-max(1, self.count // 4) :]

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
                is_likely = Estimate.of(self.end).beats(self.untrained, _BEARING_OUT)
                return not self._is_as_good_untrained() or (None if is_likely else False)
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
        before = self.before_fade
        after = self.after_fade
        pairs = [(before[len(before) // 2 :], self._starts()[1][:, 3]), (self.end, after[: len(after) // 3])]
        return any(_is_higher(later, earlier, _BEARING_OUT) for later, earlier in pairs)

    def _starts(self) -> list[np.ndarray]:
        each = min(_FIRST, self.count // 4) // max(1, len(self._by_env))
        return [self.first[self.first[:, 1] < max(1, count)] for count in (each, each // 8)]


def _is_higher(ours: np.ndarray, theirs: np.ndarray, errors: float = _ERRORS) -> bool:
    """Tests two samples by the spread of both together, which holds for few episodes and for rare rewards too."""
    if not (len(ours) and len(theirs)):
        return False
    noise = np.concatenate([ours, theirs]).std() * math.sqrt(1 / len(ours) + 1 / len(theirs))
    return bool(ours.mean() - theirs.mean() > max(errors * noise, 1e-9 * abs(ours.mean())))
