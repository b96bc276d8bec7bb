"""Relabels steps as if a goal reached later had been their own (hindsight replay, Andrychowicz et al. 2017)."""

import logging
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from actorlearner.config.schema import Config
from actorlearner.envs.goals import GoalRules, Outcomes
from actorlearner.errors import UsageError
from actorlearner.feeds.buffer import Buffer
from actorlearner.rollout import Rollout, RolloutSpec
from actorlearner.spaces.observations import ACHIEVED, DESIRED

log = logging.getLogger(__name__)
_ENOUGH_TO_REFUSE = 16  # steps
_ENOUGH_TO_DOUBT = 1000
_CAUSES = (
    "If a wrapper changes rewards or goals, give it a compute_reward that does the same, or use --reward-scale in its "
    "place. If the reward depends on `info`, name the keys in --hindsight-info. Or give your own function as "
    "--compute-reward."
)


class Relabelled(NamedTuple):
    """Holds what changes in some of a sample's transitions."""

    which: np.ndarray
    goals: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray  # by the new goal; a step that terminated in fact still does


class Hindsight:
    def __init__(self, config: Config, spec: RolloutSpec, rules: GoalRules, rng: np.random.Generator) -> None:
        self._share = config.replay.hindsight_share
        self._rules = rules
        self._rng = rng
        self._names = [leaf.key for leaf in spec.outcomes]
        self.counts: Counter[str] = Counter()  # of the real steps

    def observe(self, rollout: Rollout) -> None:
        """Checks compute_reward against the env's real rewards, and notes whether reaching a goal ends an episode."""
        valid, counts = rollout.valid, self.counts
        if not valid.any():
            return
        outcomes = {name: array[valid] for name, array in rollout.outcomes.items()}
        goals, real = rollout.obs[DESIRED], rollout.reward[valid]
        rewards = self._rules.rewards(outcomes, goals[:-1][valid])
        if (wrong := _differ(rewards, real)).any():  # an env that moves its goal may pay by the new one
            wrong &= _differ(self._rules.rewards(outcomes, goals[1:][valid]), real)
        reached, before = self._reached(outcomes, rewards), counts.copy()
        counts.update(steps=len(real), wrong=int(wrong.sum()), reached=int(reached.sum()))
        counts.update(ended=int((reached & rollout.terminated[valid]).sum()))
        if wrong.any():
            example = f"compute_reward gives {rewards[wrong][0]:g} for a step whose reward was {real[wrong][0]:g}"
            if counts["steps"] >= _ENOUGH_TO_REFUSE and 2 * counts["wrong"] > counts["steps"]:
                raise UsageError(f"{example}, and is wrong for most steps, so --hindsight cannot use it. {_CAUSES}")
            if not before["wrong"]:
                log.warning(f"{example}, so some of the rewards that --hindsight makes will be wrong. {_CAUSES}")
        if before["steps"] < _ENOUGH_TO_DOUBT <= counts["steps"] == counts["reached"]:
            log.warning(
                "compute_reward has so far paid no more for reaching a goal than for missing it, so --hindsight cannot "
                "help. Compute the reward from its two goal arguments, not from `info` or the env's own state."
            )

    def relabel(self, buffer: Buffer, places: np.ndarray) -> Relabelled | None:
        """Gives a share of the steps a goal that was achieved by that step, or by a later one of its episode."""
        assert buffer.episodes
        which = np.flatnonzero((self._rng.random(len(places)) < self._share) & buffer.episodes.has(places))
        if not len(which):
            return None
        steps = places[which]
        outcomes = {name: buffer.steps[f"outcomes/{name}"].take(steps, 0) for name in self._names}
        goals = buffer.steps[f"outcomes/{ACHIEVED}"].take(buffer.episodes.later(steps, self._rng), 0)
        rewards = self._rules.rewards(outcomes, goals)
        terminated = self._rules.terminated(outcomes, goals)
        if terminated is None:  # the env has no compute_terminated, so its real episodes must tell
            ends_at_goal = 2 * self.counts["ended"] > self.counts["reached"]
            terminated = self._reached(outcomes, rewards) if ends_at_goal else np.zeros(len(which), bool)
        return Relabelled(which, goals, rewards, terminated)

    def with_mixed_goals(self, rollout: Rollout) -> Rollout:
        """Swaps half of the desired goals for achieved ones, since a normaliser of them will meet both kinds."""
        desired, achieved = rollout.obs[DESIRED].copy(), rollout.obs[ACHIEVED]
        swapped = self._rng.random(desired.shape[:2]) < 0.5
        desired[swapped] = achieved[swapped]
        return replace(rollout, obs={**rollout.obs, DESIRED: desired})

    def _reached(self, outcomes: Outcomes, rewards: np.ndarray) -> np.ndarray:
        """Says which steps were paid as much as if they had hit their goal exactly."""
        return rewards >= self._rules.rewards(outcomes, outcomes[ACHIEVED])


def _differ(computed: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Allows for goals that were rounded to their space's dtype after the env had computed its reward."""
    return np.abs(computed - real) > 1e-4 + 1e-3 * np.abs(real)
