"""Says what a real step would have paid if it had had another goal.

An env may pay more than `compute_reward` knows of, such as a penalty or a cost of actions. That remainder does not
depend on the goal, so it stays with the step. One that comes only with reaching the goal is a bonus, and moves with it.
"""

import logging
from collections.abc import Mapping

import numpy as np

from actorlearner.data.rollout import Rollout
from actorlearner.data.spaces.observations import ACHIEVED, DESIRED
from actorlearner.envs.goals import GoalRules, Outcomes
from actorlearner.errors import UsageError

log = logging.getLogger(__name__)
_REMEMBERED = 256  # the remainders of so many steps that missed their goals, and of so many that reached them
_ENOUGH_TO_FIT = 64  # steps
_CHECKED = 4096  # the first steps of a run. Good play ties even a cost of actions to the distance from the goal.
_CAUSES = (
    "If a wrapper changes rewards or goals, give it a compute_reward that does the same, or use --reward-scale in its "
    "place. If the reward depends on `info`, name the keys in --hindsight-info. Or give your own function as "
    "--compute-reward."
)


class GoalRewards:
    def __init__(self, rules: GoalRules) -> None:
        self._rules = rules
        self._remainders = {"missed": np.zeros(0), "reached": np.zeros(0)}
        self._first_steps: list[np.ndarray] = []
        self._is_checked = False
        self._has_told = False
        self._bonus = 0.0
        self.size = 0.0  # of the first missed steps' rewards, or of what the goal would have added if that is more

    def observe(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """Returns the part of each valid step's reward that compute_reward stands for, and which reached their goal."""
        valid = rollout.valid
        outcomes = {name: array[valid] for name, array in rollout.outcomes.items()}
        # These differ where an algorithm has rewards of its own.
        learned = rollout.reward[valid]
        paid = rollout.extras["env_reward"][valid] if "env_reward" in rollout.extras else learned
        goals = rollout.obs[DESIRED][:-1][valid]
        computed = self._rules.rewards(outcomes, goals)
        if _differ(computed, paid).any():  # an env that moves its goal may pay by the new one
            by_next = self._rules.rewards(outcomes, rollout.next_obs[DESIRED][valid])
            computed = np.where(_differ(by_next, paid) | rollout.terminated[valid], computed, by_next)
        reached = self.reached(outcomes, computed)
        computed = np.where(_differ(computed, paid), computed, paid)
        if not (self._is_checked or reached.all()):
            places = rollout.obs[ACHIEVED][:-1][valid], outcomes[ACHIEVED]
            self._check(np.column_stack([paid, learned, computed, *_distances(places, goals)])[~reached])
        if not (self.size or reached.all()):
            gain = self._rules.rewards(outcomes, outcomes[ACHIEVED]) - computed
            self.size = float(max(np.median(gain[~reached]), np.median(np.abs(learned[~reached]))))
        if not self._has_told and (other := computed != paid).any():
            self._has_told = True
            log.info(f"{_example(computed[other], paid[other])}. A step keeps that difference when it gets a new goal.")
        remainder = learned - computed
        self._remember(missed=remainder[~reached], reached=remainder[reached])
        return computed, reached

    def relabelled(self, outcomes: Outcomes, rewards: np.ndarray, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Returns `rewards` with the `new` result of compute_reward in place of the `old` one."""
        rewards = rewards - old + new
        if self._bonus:
            best = self._rules.rewards(outcomes, outcomes[ACHIEVED])
            rewards += self._bonus * ((new >= best).astype(np.float32) - ((old >= best) | ~_differ(best, old)))
        return rewards

    def reached(self, outcomes: Outcomes, computed: np.ndarray) -> np.ndarray:
        """Says for which steps compute_reward gave as much as if they had hit their goal exactly."""
        return computed >= self._rules.rewards(outcomes, outcomes[ACHIEVED])

    def state(self) -> dict[str, list[float]]:
        return {kind: remainders.tolist() for kind, remainders in self._remainders.items()}

    def restore(self, saved: Mapping[str, list[float]]) -> None:
        self._remember(**{kind: np.array(remainders) for kind, remainders in saved.items()})
        self._is_checked = True

    def _remember(self, **remainders: np.ndarray) -> None:
        for kind, new in remainders.items():
            self._remainders[kind] = np.concatenate([self._remainders[kind], new])[-_REMEMBERED:]
        self._bonus = _bonus(self._remainders["missed"], self._remainders["reached"])

    def _check(self, steps: np.ndarray) -> None:
        """Refuses a remainder that most missed steps have, and that would be another with another goal."""
        self._first_steps.append(steps)
        steps = np.concatenate(self._first_steps)
        if len(steps) >= _CHECKED:
            self._is_checked = True
            self._first_steps.clear()
        paid, learned, computed = steps.T[:3]
        other = computed != paid
        if other.mean() > 0.5 and (_is_rescaled(paid, computed) or _is_explained(paid - computed, steps[:, 2:])):
            raise UsageError(
                f"{_example(computed[other], paid[other])}. The difference seems to depend on the goal, so "
                f"--hindsight cannot say what another goal would have paid. {_CAUSES}"
            )
        if _differ(learned, paid).any() and _is_explained(learned - paid, steps[:, 2:3]):
            raise UsageError(
                "the algorithm's `rewards` scales the env's, but --hindsight can only keep what it adds to them. "
                "Use --reward-scale, or a wrapper with a compute_reward of its own."
            )


def _bonus(missed: np.ndarray, reached: np.ndarray) -> float:
    """Returns how much more the remainder is on reaching a goal, if nearly all steps of each kind agree that it is."""
    if not (len(missed) and len(reached) >= 3 and (missed.any() or reached.any())):
        return 0.0
    low, usual, high = np.quantile(missed, [0.02, 0.5, 0.98])
    at_goal = np.quantile(reached, [0.25, 0.5, 0.75])
    margin = high - low if len(np.unique(missed)) > 8 else 0.0  # a cost of actions may just be least at the goal
    is_apart = at_goal[0] > high + margin or at_goal[2] < low - margin
    return float(at_goal[1] - usual) if is_apart and _differ(at_goal[1], usual) else 0.0


def _distances(places: tuple[np.ndarray, ...], goals: np.ndarray) -> list[np.ndarray]:
    """Returns the lengths, in three usual measures, from each of the places [N, ...] to the goals."""
    gaps = [np.abs(place.astype(float) - goals).reshape(len(goals), -1) for place in places]
    return [length for gap in gaps for length in (gap.sum(1), (gap**2).sum(1), np.sqrt((gap**2).sum(1)))]


def _is_rescaled(paid: np.ndarray, computed: np.ndarray) -> bool:
    """Says whether the missed steps of a sparse reward pay a fraction of it, or over ten times as much.

    Any other multiple may pass for a cost of each step, since a bonus at the goal then makes up the difference.
    """
    if len(paid) < _ENOUGH_TO_FIT or _varies(paid - computed) or not computed[0]:
        return False
    return bool(0 < paid[0] / computed[0] < 0.5 or paid[0] / computed[0] > 10)


def _is_explained(values: np.ndarray, features: np.ndarray) -> bool:
    """Says whether values [N] vary, and a linear fit to features [N, k] accounts for nearly all of that."""
    if len(values) < _ENOUGH_TO_FIT or not _varies(values):
        return False
    values = values - values.mean()
    features = features - features.mean(0)
    fitted = features @ np.linalg.lstsq(features, values, rcond=None)[0]
    return bool((values - fitted).var() < 0.1 * values.var())


def _varies(values: np.ndarray) -> bool:
    return bool(_differ(values, values[0]).any())


def _differ(computed: np.ndarray, real: np.ndarray) -> np.ndarray:
    """Allows for goals that were rounded to their space's dtype after the env had computed its reward."""
    return np.abs(computed - real) > 1e-4 + 1e-3 * np.abs(real)


def _example(computed: np.ndarray, paid: np.ndarray) -> str:
    return f"compute_reward gives {computed[0]:g} for a step whose reward was {paid[0]:g}"
