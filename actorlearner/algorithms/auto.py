"""Says which algorithms `--algo auto` prefers, given the spaces, the budget and how the run is laid out."""

from collections.abc import Mapping
from typing import NamedTuple

from actorlearner.algorithms.task import LARGE_BUDGET, Task
from actorlearner.config.schema import ActorConfig, section

AUTO = "auto"
_FEW_STEPS = range(2_000, 30_001)  # with fewer, replay would hardly have begun
_MANY_SCREENS = 1_000_000
_MOST_ACTORS_IN_STEP = 4
# These options mean something only to actors that run ahead, or that come and go.
_ASYNCHRONOUS = ("bind", "credits", "max_lag", "publish_every", "queue_size", "rho_max", "c_max")


class Choice(NamedTuple):
    name: str
    reason: str


def preferences(task: Task, given: Mapping[str, object]) -> list[Choice]:
    """Returns the algorithms that suit a run, best first. One that does not take the given options is passed over."""
    if reason := _reason_to_run_ahead(task, given):
        return [Choice(name, reason) for name in (("impala", "appo") if task.screens else ("appo",))]
    reuses = Choice("ppo", f"a budget of {task.steps:,} steps is worth learning from several times")
    unsuited = task.images or task.screens or task.game or task.tensor or given.get("warm_start") or given.get("policy")
    if task.steps in _FEW_STEPS and task.continuous and not unsuited:
        return [Choice("sac", f"continuous actions are learned in {task.steps:,} steps only from replay"), reuses]
    return [reuses]


def _reason_to_run_ahead(task: Task, given: Mapping[str, object]) -> str | None:
    if given.get("lag") == 0 and not any(name in given for name in ("rho_max", "c_max")):
        return None
    if "steps" not in given and (task.images or task.screens):
        return "images take millions of steps"
    if task.steps >= (_MANY_SCREENS if task.screens else LARGE_BUDGET) and not task.tensor:
        return f"a budget of {task.steps:,} steps is spent sooner by actors that do not wait"
    if (actors := section(ActorConfig, given).actors) > _MOST_ACTORS_IN_STEP:
        return f"{actors} actors should not wait for each other"
    if "lag" in given or given.get("advantages") == "vtrace" or any(given.get(x) is not None for x in _ASYNCHRONOUS):
        return "the options are those of actors that do not wait"
    return None
