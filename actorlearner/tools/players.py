"""Finds what a user means to have played: a run, a folder of seeds, a policy, a function, or random play."""

import logging
import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from actorlearner.config import imports, keywords, loading
from actorlearner.config.plain_data import plain
from actorlearner.config.scenarios import Scenarios
from actorlearner.config.schema import Config
from actorlearner.data.rollout import POLICY
from actorlearner.envs.scripts import RANDOM, Script
from actorlearner.errors import UsageError
from actorlearner.launch.api import path_of
from actorlearner.launch.policies import saved_policies
from actorlearner.launch.request import Result
from actorlearner.launch.resolve import anchored
from actorlearner.policy.policy import Policy
from actorlearner.runs import checkpoints
from actorlearner.runs.evaluation.scoring import on_common_episodes
from actorlearner.runs.seeds import seed_runs

log = logging.getLogger(__name__)
RunOrPolicy = str | os.PathLike[str] | Result | Policy
Playable = RunOrPolicy | Callable[..., object]


@dataclass(frozen=True)
class Player:
    """Is a `script`, or else has the policies of one run, or those of each of several `seeds`."""

    script: object = None
    policies: Mapping[str, Policy] = field(default_factory=dict)
    seeds: Mapping[int, "Player"] = field(default_factory=dict)
    own_options: Mapping[str, object] = field(default_factory=dict)  # that it must be played with

    @property
    def policy(self) -> Policy | None:
        """Returns the first policy, which knows its run's env."""
        return next(iter(self.seeds.values())).policy if self.seeds else next(iter(self.policies.values()), None)


def player_of(given: object, best: bool | None = None) -> Player:
    """Loads a player. `best` chooses among a run's checkpoints, as in `load_policy`."""
    if isinstance(given, os.PathLike | Result) or (imports.is_plain_name(given) and given != RANDOM):
        path = path_of(given)  # type: ignore[arg-type]
        if seeds := seed_runs(path):
            return Player(seeds=_saved(seeds, best))
        return Player(policies=saved_policies(checkpoints.chosen(path, best)[1]))
    if isinstance(given, str) or (callable(given) and not hasattr(given, "predict")):
        if given != RANDOM:
            Script(given, "function")
        return Player(script=given)
    # In a game, it plays every agent that it can.
    return Player(policies={POLICY: copy_of(given, best)}, own_options={"policy_map": ()})


def _saved(seeds: Mapping[int, Path], best: bool | None) -> dict[int, Player]:
    saved = {seed: run for seed, run in seeds.items() if checkpoints.listed(run)}
    if saved and (lacking := seeds.keys() - saved.keys()):
        log.warning(f"seed {', '.join(map(str, sorted(lacking)))} has saved no policy, and is left out")
    return {seed: player_of(run, best) for seed, run in (saved or seeds).items()}


def copy_of(policy: object, best: bool | None) -> Policy:
    """Returns a policy on the CPU that is not the caller's own object."""
    if not isinstance(policy, Policy):
        raise UsageError(
            f"expected a run, a checkpoint or one of our policies, not a {type(policy).__name__}. "
            "For a Stable-Baselines3 model, pass actorlearner.sb3.convert(model)."
        )
    if best:
        raise UsageError("best=True chooses among a run's checkpoints, but this is one policy already.")
    return deepcopy(policy).cpu()


def config_for(policy: Policy | None, options: Mapping[str, Any]) -> Config:
    """Returns the config of a policy's run for scoring: on its env of evaluations, and with the given `options`."""
    given = anchored(options)
    run = on_common_episodes(Config.of(loading.restore(policy.record.options) if policy else {}))
    scored = run.for_evaluation().env
    if (env := given.get("env") or scored.env) is None:
        who = "this policy" if policy else "a function"
        raise UsageError(f"{who} comes from no run, so it needs an env: give --env, or env= in Python.")
    # One of the run's envs keeps its own keywords, and another env has none.
    kwargs = next((each.env_kwargs for each in (scored, run.env) if _is_same_env(each.env, env)), None)
    if kwargs is None and scored.env_kwargs and "env_kwargs" not in given:
        log.warning(f"this is another env than the run's, so it is not given {', '.join(scored.env_kwargs)}")
    kwargs = keywords.updated(kwargs or {}, given["env_kwargs"]) if "env_kwargs" in given else kwargs or {}
    usual = {"eval_stochastic": bool(policy and policy.samples), "eval_scenarios": Scenarios()}
    return Config.of({**run.options(), **usual, **given, "env": env, "env_kwargs": kwargs})


def _is_same_env(saved: object, given: object) -> bool:
    """Says whether both name one env. One that was defined on the spot is known again by its name alone."""
    old = plain(saved) or ""
    new = plain(given)
    return old == new or old == imports.UNIMPORTABLE + imports.short_name(given)
