"""Gathers what hindsight replay needs of a goal env's steps, and judges those steps by any goal."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from gymnasium.vector import AutoresetMode

from actorlearner.config import imports
from actorlearner.config.schema import Config
from actorlearner.data.rollout import RolloutSpec
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import ACHIEVED, DESIRED, Leaf, nested
from actorlearner.envs.adapters.infos import step_numbers
from actorlearner.envs.adapters.step_arrays import object_array
from actorlearner.envs.backends import methods_of
from actorlearner.envs.batch import EnvBatch, Step
from actorlearner.errors import EnvFault, UsageError

log = logging.getLogger(__name__)
_INFO = "info/"
_AUDITED_FIRST, _AUDITED_LATER = 4096, 2
# For N steps: the goal that each achieved, under ACHIEVED, and numbers of its info, each under "info/<key>".
Outcomes = Mapping[str, np.ndarray]
_Way = Callable[[Outcomes, np.ndarray], object]  # of calling a user's function on outcomes and goals


def with_outcomes(spec: RolloutSpec, config: Config) -> RolloutSpec:
    """Adds to a spec what --hindsight needs of each step, or refuses observations that it cannot relabel."""
    if not config.replay.hindsight:
        return spec
    leaves = {leaf.key: leaf for leaf in spec.leaves}
    if not (ACHIEVED in leaves and DESIRED in leaves):
        raise UsageError(
            f"--hindsight needs a Dict observation with the arrays {ACHIEVED} and {DESIRED}, but the env's has "
            f"{', '.join(leaves)}. Add them, and do not flatten the observation: a Dict is taken as it is."
        )
    achieved, desired = leaves[ACHIEVED], leaves[DESIRED]
    if achieved.shape != desired.shape:
        raise UsageError(f"--hindsight needs goals of one shape, not {achieved.shape} and {desired.shape}.")
    if achieved.axes or desired.axes:
        raise UsageError(
            "--hindsight cannot relabel goals that are images. If they are not, add "
            f"--observation-kinds {ACHIEVED}=table {DESIRED}=table."
        )
    if config.policy.transforms and not any(leaf.axes for leaf in spec.leaves) and not config.policy.frozen_encoder:
        raise UsageError("--transforms would change the goals that --hindsight relabels: drop one of the two.")
    numbers = (Leaf(_INFO + key, (), np.dtype(np.float32)) for key in config.replay.hindsight_info)
    return replace(spec, outcomes=(achieved, *numbers))


def outcomes_of(envs: EnvBatch, step: Step, spec: RolloutSpec) -> Outcomes:
    """Returns the outcomes of the step just taken. It is left out if it ended on a goal that is not finite."""
    arrays, achieved = envs.adapter.arrays, step.obs[ACHIEVED].copy()
    if achieved.shape[1:] != spec.outcomes[0].shape:
        raise UsageError("--frozen-encoder would change the goals that --hindsight relabels: drop one of the two.")
    if envs.adapter.description.autoreset_mode is not AutoresetMode.NEXT_STEP and (ended := arrays.ended()).any():
        if not arrays.has_final[ended].all():
            raise EnvFault('with --hindsight, a vector env in SAME_STEP mode must give info["final_obs"] at every end.')
        achieved[ended] = arrays.final_observations.arrays[ACHIEVED][ended]
    if (bad := ~np.isfinite(achieved).reshape(envs.size, -1).all(1)).any():
        achieved[bad], step.valid = 0, step.valid & ~bad
    outcomes, wanted = {ACHIEVED: achieved}, [leaf.key for leaf in spec.outcomes[1:]]
    numbers = step_numbers(step.infos, envs.adapter.arrays.ended(), _INFO) if wanted else {}
    for key in wanted:
        values = numbers.get(key, np.full(envs.size, np.nan))
        if (lacking := step.valid & ~np.isfinite(values)).any():
            problem = f"--hindsight-info names {key.removeprefix(_INFO)}, but step's info has no finite number there."
            raise envs.fault(int(lacking.argmax()), f"{problem} Give one at every step, and an array as several keys.")
        outcomes[key] = np.where(step.valid, values, 0)
    return outcomes


class GoalRules:
    """Holds compute_reward and compute_terminated, which are taken from a copy of the env that is then closed."""

    def __init__(self, config: Config) -> None:
        if config.replay.compute_reward is not None:
            found = {"compute_reward": imports.load(config.replay.compute_reward, "compute_reward")}
        else:
            found = methods_of(config.env, ("compute_reward", "compute_terminated"), config.run.seed % 2**30)
        if not callable(found.get("compute_reward")):
            raise UsageError(
                "--hindsight needs a function compute_reward(achieved_goal, desired_goal, info). Give the env or a "
                "wrapper such a method, or name a function with --compute-reward."
            )
        self._rewards = GoalFunction("compute_reward", found["compute_reward"])
        ends = found.get("compute_terminated")
        self._terminated = GoalFunction("compute_terminated", ends) if ends else None
        self._ends_at_goal: bool | None = None

    def rewards(self, outcomes: Outcomes, goals: np.ndarray) -> np.ndarray:
        return self._rewards(outcomes, goals).astype(np.float32)

    def terminated(self, outcomes: Outcomes, goals: np.ndarray) -> np.ndarray | None:
        """Says which steps would have ended their episodes with these goals, or returns None if the env cannot say."""
        if self._terminated and self._ends_at_goal is None:
            try:  # most return one False for a whole batch, and need not be called step by step for that
                self._ends_at_goal = bool(self._terminated(outcomes, outcomes[ACHIEVED], tell=False).any())
            except NotImplementedError:  # as in the base class of Gymnasium-Robotics
                self._terminated = None
        if not self._terminated:
            return None
        return self._terminated(outcomes, goals) != 0 if self._ends_at_goal else np.zeros(len(goals), bool)


class GoalFunction:
    """Calls a user's function of (achieved_goal, desired_goal, info) for many steps, in the fastest way that is right.

    Many are written for one step, and give a wrong answer for a batch without raising anything.
    """

    def __init__(self, name: str, function: Callable[..., object]) -> None:
        self._name = name
        self._function = function
        self._way: _Way | None = None
        self._has_told = False
        self._takes_one_step = False
        self._audited = 0  # steps

    def __call__(self, outcomes: Outcomes, goals: np.ndarray, tell: bool = True) -> np.ndarray:
        self._way = self._way or self._choose(outcomes, goals)
        values = self._ask(self._way, outcomes, goals)
        if self._way != self._one_by_one and not self._passes_audit(values, outcomes, goals):
            self._way = self._one_by_one
            values = self._ask(self._way, outcomes, goals)
        if tell and not self._has_told and self._way == self._one_by_one:
            self._has_told = True
            log.info(f"{self._name} is called step by step. It is faster if it takes batches of goals, [N, ...].")
        if not np.isfinite(values).all():
            raise EnvFault(f"{self._name} returned {values[~np.isfinite(values)][0]}. Make it finite for all goals.")
        return values

    def _passes_audit(self, values: np.ndarray, outcomes: Outcomes, goals: np.ndarray) -> bool:
        """Holds a batch's answers to those for single steps: all of the first, and then a few of each batch.

        A function may be wrong only for goals that the first trial did not have.
        """
        if not self._takes_one_step:
            return True
        count = len(goals) if self._audited < _AUDITED_FIRST else min(_AUDITED_LATER, len(goals))
        rows = (self._audited + np.arange(count)) % len(goals)
        self._audited += count
        right = self._ask(self._one_by_one, {name: array[rows] for name, array in outcomes.items()}, goals[rows])
        return np.allclose(values[rows], right, 1e-4, 1e-6)

    def _choose(self, outcomes: Outcomes, goals: np.ndarray) -> _Way:
        """Tries each way on steps of which half hit their goals, and whose count is the length of no other axis."""
        rows = np.arange(max(goals.shape[1:], default=0) + 7) % len(goals)
        outcomes, goals = {name: array[rows] for name, array in outcomes.items()}, goals[rows]
        goals[::2] = outcomes[ACHIEVED][::2]
        answers, errors = {}, []
        for way in (self._with_columns, self._with_rows, self._one_by_one):
            try:
                answers[way] = self._ask(way, outcomes, goals)
            except Exception as error:
                errors.append(error)
        if answers:
            right = answers.get(self._one_by_one)
            self._takes_one_step = right is not None
            return next(way for way, found in answers.items() if right is None or np.allclose(found, right, 1e-4, 1e-6))
        if missing := next((error for error in errors if isinstance(error, KeyError)), None):
            raise UsageError(f"{self._name} reads info[{missing}], which replay lacks. Add it to --hindsight-info.")
        errors[-1].add_note(f"(in {self._name}, called on a closed copy of the env; see --compute-reward)")
        raise errors[-1]

    def _ask(self, way: _Way, outcomes: Outcomes, goals: np.ndarray) -> np.ndarray:
        copies = {name: array.copy() for name, array in outcomes.items()}  # which it may change in place
        values = as_array(way(copies, goals.copy())).astype(float)
        if values.size != len(goals):
            raise EnvFault(f"{self._name} must return one number for each step, not {values.size} for {len(goals)}.")
        return values.ravel()

    def _with_columns(self, outcomes: Outcomes, goals: np.ndarray) -> object:
        """Gives the info as a dict of arrays, as Gymnasium's vector envs do."""
        return self._function(outcomes[ACHIEVED], goals, _info(outcomes))

    def _with_rows(self, outcomes: Outcomes, goals: np.ndarray) -> object:
        """Gives the info as an array of dicts, as Stable-Baselines3 does."""
        return self._function(outcomes[ACHIEVED], goals, object_array(_infos(outcomes)))

    def _one_by_one(self, outcomes: Outcomes, goals: np.ndarray) -> object:
        return [self._function(*step) for step in zip(outcomes[ACHIEVED], goals, _infos(outcomes), strict=True)]


def _infos(outcomes: Outcomes) -> list[object]:
    return [_info(dict(zip(outcomes, step, strict=True))) for step in zip(*outcomes.values(), strict=True)]


def _info(outcomes: Mapping[str, object]) -> object:
    """Returns the info among the outcomes, nested as the env gave it."""
    entries = [(tuple(name.split("/")[1:]), values) for name, values in outcomes.items() if name != ACHIEVED]
    return nested(entries) if entries else {}
