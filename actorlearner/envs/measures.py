"""Takes from each step's info what --limit and --duration-key name."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from actorlearner.config import imports
from actorlearner.config.schema import Config
from actorlearner.data.rollout import DURATION, Rollout, RolloutSpec
from actorlearner.envs.adapters.infos import step_numbers
from actorlearner.envs.batch import EnvBatch, Step
from actorlearner.envs.goals import with_outcomes
from actorlearner.envs.scripts import Script
from actorlearner.errors import suggestion


def for_training(spec: RolloutSpec, config: Config) -> RolloutSpec:
    """Adds to a policy's spec what the run's options need of each step."""
    teacher = config.guidance.teacher
    is_function = teacher is not None and not imports.is_plain_name(teacher)  # the learner asks a run itself
    return replace(
        with_outcomes(spec, config),
        limited=sorted(config.guidance.limit),
        is_timed=config.env.duration_key is not None,
        is_advised=is_function and not Script(teacher, "teacher").has_memory,
    )


def measure(envs: EnvBatch, step: Step, duration_key: str | None, rollout: Rollout, t: int) -> None:
    """Writes the costs and the duration of the step just taken. A cost that the info lacks is 0."""
    numbers: Mapping[str, np.ndarray] = step_numbers(step.infos, envs.adapter.arrays.ended())
    nothing = np.full(envs.size, np.nan)
    for key, array in rollout.costs.items():
        array[t] = costs = np.where(step.valid & ~np.isnan(given := numbers.get(key, nothing)), given, 0)
        if (infinite := np.isinf(costs)).any():
            raise envs.fault(int(infinite.argmax()), f"info[{key!r}] is infinite, and so can keep no --limit.")
    if duration_key is not None:
        rollout.timing[DURATION][t] = durations = np.where(step.valid, numbers.get(duration_key, nothing), 0)
        if not (fine := np.isfinite(durations) & (durations >= 0)).all():
            slot = int(fine.argmin())
            found = f"{durations[slot]:g}" if duration_key in numbers else "missing"
            hint = suggestion(duration_key, numbers.keys() - {duration_key})
            raise envs.fault(
                slot, f"info[{duration_key!r}] is {found}, but each step needs a duration from 0 up.{hint}"
            )
