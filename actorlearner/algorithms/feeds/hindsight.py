"""Relabels steps as if a goal reached later had been their own (hindsight replay, Andrychowicz et al. 2017)."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from actorlearner.algorithms.feeds.buffer import Buffer, Windows
from actorlearner.algorithms.feeds.goal_rewards import GoalRewards
from actorlearner.config.schema import Config
from actorlearner.data.rollout import Rollout, RolloutSpec
from actorlearner.data.spaces.observations import ACHIEVED, DESIRED, Leaf
from actorlearner.envs.goals import GoalRules

log = logging.getLogger(__name__)
_ENOUGH_TO_DOUBT = 1000  # steps
# The buffer holds this beside each step's outcomes: the part of its reward that compute_reward stands for.
GOAL_REWARD = Leaf("goal_reward", (), np.dtype(np.float32))


class Hindsight:
    def __init__(self, config: Config, spec: RolloutSpec, rules: GoalRules, rng: np.random.Generator) -> None:
        self._fraction = config.replay.hindsight_share
        self._rules = rules
        self._rng = rng
        self._names = [leaf.key for leaf in spec.outcomes if leaf is not GOAL_REWARD]
        self.rewards = GoalRewards(rules)
        self.counts: Counter[str] = Counter()  # of the real steps

    @property
    def has_missed(self) -> bool:
        """Says whether any real step of the run has missed its goal."""
        return self.counts["steps"] > self.counts["reached"]

    def observe(self, rollout: Rollout) -> Rollout:
        """Returns a rollout with its `GOAL_REWARD`, and notes whether reaching a goal ends an episode."""
        goal_reward = np.zeros_like(rollout.reward)
        if rollout.valid.any():
            goal_reward[rollout.valid], reached = self.rewards.observe(rollout)
            self._count(reached, rollout.terminated[rollout.valid])
        return replace(rollout, outcomes={**rollout.outcomes, GOAL_REWARD.key: goal_reward})

    def _count(self, reached: np.ndarray, terminated: np.ndarray) -> None:
        counts = self.counts
        before = self.counts.copy()
        counts.update(steps=len(reached), reached=int(reached.sum()), ended=int((reached & terminated).sum()))
        if before["steps"] < _ENOUGH_TO_DOUBT <= counts["steps"] == counts["reached"]:
            log.warning(
                "compute_reward has so far paid no more for reaching a goal than for missing it, so --hindsight cannot "
                "help. Compute the reward from its two goal arguments, not from `info` or the env's own state."
            )

    def read(self, buffer: Buffer, places: np.ndarray, steps: int) -> Windows:
        """Reads windows, and gives a fraction of them a goal that was achieved by their first step, or a later one."""
        assert buffer.episodes
        which = np.flatnonzero((self._rng.random(len(places)) < self._fraction) & buffer.episodes.has(places))
        windows = buffer.read(places, steps, single=which)  # their next action was chosen for another goal
        if len(which):
            achieved = buffer.episodes.later(places[which], self._rng)
            goals = buffer.steps[f"outcomes/{ACHIEVED}"].take(achieved, 0)
            windows.obs[DESIRED][which] = goals
            windows.next_obs[DESIRED][which] = goals
            windows.rewards[0, which], terminated = self._judged(buffer, places[which], goals)
            windows.terminated[which] |= terminated  # a step that terminated in fact still does
        return windows

    def _judged(self, buffer: Buffer, steps: np.ndarray, goals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns what the steps would have paid with these goals, and whether they would have terminated."""
        outcomes = {name: buffer.steps[f"outcomes/{name}"].take(steps, 0) for name in self._names}
        computed = self._rules.rewards(outcomes, goals)
        real, by_own_goal = (buffer.steps[name].take(steps) for name in ("reward", f"outcomes/{GOAL_REWARD.key}"))
        rewards = self.rewards.relabelled(outcomes, real, by_own_goal, computed)
        terminated = self._rules.terminated(outcomes, goals)
        if terminated is None:  # the env has no compute_terminated, so its real episodes must tell
            ends_at_goal = 2 * self.counts["ended"] > self.counts["reached"]
            terminated = self.rewards.reached(outcomes, computed) if ends_at_goal else np.zeros(len(steps), bool)
        return rewards, terminated

    def with_mixed_goals(self, rollout: Rollout) -> Rollout:
        """Swaps half of the desired goals for achieved ones, since a normaliser of them will meet both kinds."""
        desired = rollout.obs[DESIRED].copy()
        achieved = rollout.obs[ACHIEVED]
        swapped = self._rng.random(desired.shape[:2]) < 0.5
        desired[swapped] = achieved[swapped]
        return replace(rollout, obs={**rollout.obs, DESIRED: desired})
