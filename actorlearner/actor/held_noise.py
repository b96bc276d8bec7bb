"""Holds the noise of exploration for several steps, so that a policy that knows nothing yet does not only dither."""

import math
import time

import numpy as np

from actorlearner.config.schema import Config

_LONGEST_HOLD = 100
_REMEMBERED_EPISODES = 20
_SHARE_OF_TIME = 0.3


class HeldNoise:
    """Gives the seed of each step's noise. A step that has the last one's seed draws the same noise for each env.

    A seed lasts n steps or more with the chance 1/n, which makes the noise pink (Eberhard et al. 2023) and the
    durations those of Dabney et al. 2021. None lasts longer than an episode, and the limit falls to one step over
    the second half of --held-noise-steps, or of 30% of --max-seconds if that is sooner.
    """

    def __init__(self, config: Config, seed: int) -> None:
        actor, cluster = config.actor, config.cluster
        ranks = cluster.learners if cluster.rank_data == "own" else 1
        self._batches = actor.held_noise_steps / (
            actor.rollout_length * actor.envs_per_actor * actor.batch_rollouts * ranks
        )
        self._start, self._seconds = time.monotonic(), _SHARE_OF_TIME * (config.run.max_seconds or math.inf)
        self._rng = np.random.default_rng([seed, 2])
        self._episode_length: float | None = None
        self._longest = 1
        self._seed = 0
        self._steps_left = 0

    def begin(self, version: int) -> None:
        """Starts a rollout with weights that have learned from `version` batches."""
        spent = max(version / self._batches, (time.monotonic() - self._start) / self._seconds)
        strength = min(max(2 - 2 * spent, 0.0), 1.0)
        self._longest = round(min(self._episode_length or _LONGEST_HOLD, _LONGEST_HOLD) ** strength)

    def observe(self, lengths: np.ndarray) -> None:
        """Takes in the lengths of episodes that have ended."""
        mean = float(lengths.mean())
        before = self._episode_length or mean
        self._episode_length = before + (mean - before) * min(1.0, len(lengths) / _REMEMBERED_EPISODES)

    def next_seed(self) -> int | None:
        """Returns the seed of the next step's noise, or None once noise is no longer held."""
        if self._longest <= 1:
            return None
        if not self._steps_left:
            self._seed = int(self._rng.integers(2**63))
            self._steps_left = min(self._longest, int(1 / (1 - self._rng.random())))
        self._steps_left -= 1
        return self._seed
