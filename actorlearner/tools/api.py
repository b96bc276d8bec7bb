"""Defines `actorlearner.evaluate` and `actorlearner.export`."""

import logging
import os
from copy import deepcopy
from pathlib import Path

from actorlearner.config import loading
from actorlearner.config.schema import OPTIONS
from actorlearner.data.rollout import POLICY
from actorlearner.errors import UsageError
from actorlearner.launch.api import load_policy, path_of
from actorlearner.launch.policies import saved_policies
from actorlearner.launch.request import Result
from actorlearner.policy.policy import Policy
from actorlearner.runs import checkpoints
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.random_state import keeping_random_state
from actorlearner.tools.evaluate import score_policies

log = logging.getLogger(__name__)
RunOrPolicy = str | os.PathLike[str] | Result | Policy
# The keywords of `evaluate`, and the options that they stand for.
_KEYWORDS = {"episodes": "eval_episodes", "envs": "eval_envs", "max_episode_steps": "eval_max_episode_steps"}
_KEYWORDS |= {name: name for name in ("env", "env_kwargs", "env_backend", "wrappers", "sticky_actions", "seed")}


@keeping_random_state()
def evaluate(
    run_or_policy: RunOrPolicy,
    /,
    env: object = None,
    episodes: int = 20,
    *,
    deterministic: bool | None = None,
    best: bool | None = None,
    against: object = None,
    **options: object,
) -> Score:
    """Plays whole episodes, on the run's evaluation env unless `env` names another, and returns their score.

    A run gives the policy that `load_policy` does, which acts as `predict` does unless `deterministic` is given.
    `env_kwargs` updates those of the run's env. The other `options` are `envs`, `max_episode_steps`, `seed`,
    `wrappers`, `env_backend` and `sticky_actions`. In a game, `against` is the opponent.
    """
    problems: list[str] = []
    table = {keyword: OPTIONS[name] for keyword, name in _KEYWORDS.items()}
    given = loading.parse_all({"env": env, "episodes": episodes, **options}, problems, str, table=table)
    loading.refuse(problems)
    given = {_KEYWORDS[keyword]: value for keyword, value in given.items() if value is not None and value != {}}
    if isinstance(run_or_policy, str | os.PathLike | Result):
        policies = saved_policies(checkpoints.chosen(path_of(run_or_policy), best)[1])
    else:
        policies = {POLICY: _copy_of(run_or_policy, best)}
        given["policy_map"] = ()  # in a game, it plays every agent that it can
    given |= {} if deterministic is None else {"eval_stochastic": not deterministic}
    return score_policies(policies, given, against=against)


@keeping_random_state()
def export(
    run_or_policy: RunOrPolicy, path: str | os.PathLike[str], /, *, name: str | None = None, best: bool | None = None
) -> Path:
    """Writes a policy as one .onnx or .pt2 file that needs no actorlearner, checks it, and returns its path."""
    from actorlearner.tools.export import writing

    path = Path(path).expanduser()
    if isinstance(run_or_policy, str | os.PathLike | Result):
        policy = load_policy(run_or_policy, name, best=best)
    else:
        policy = _copy_of(run_or_policy, best)
    log.debug(writing.export(policy, path))
    return path


def _copy_of(run_or_policy: object, best: bool | None) -> Policy:
    """Returns a policy on the CPU that is not the caller's own object."""
    if not isinstance(run_or_policy, Policy):
        raise UsageError(
            f"expected a run, a checkpoint or one of our policies, not a {type(run_or_policy).__name__}. "
            "For a Stable-Baselines3 model, pass actorlearner.sb3.convert(model)."
        )
    if best:
        raise UsageError("best=True chooses among a run's checkpoints, but this is one policy already.")
    return deepcopy(run_or_policy).cpu()
