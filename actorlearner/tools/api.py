"""Defines the functions of `actorlearner` that work with trained policies, and `search`."""

import logging
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from actorlearner.config import loading
from actorlearner.config.schema import OPTIONS
from actorlearner.errors import UsageError
from actorlearner.launch.api import load_policy
from actorlearner.launch.request import Result, gather
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.random_state import keeping_random_state
from actorlearner.tools import comparison
from actorlearner.tools.comparison import Comparison
from actorlearner.tools.evaluate import score_of
from actorlearner.tools.players import Playable, RunOrPolicy, copy_of, player_of

log = logging.getLogger(__name__)
# The keywords of `evaluate`, and the options that they stand for.
_KEYWORDS = {name: f"eval_{name}" for name in ("episodes", "scenarios", "envs", "max_episode_steps")}
_KEYWORDS |= {name: name for name in ("env", "env_kwargs", "env_backend", "wrappers", "sticky_actions", "seed")}


@keeping_random_state()
def evaluate(
    player: Playable,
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

    The player is a run, a folder of seeds, a policy, a function of an observation, or "random". A run gives the policy
    that `load_policy` does, which acts as `predict` does unless `deterministic` is given.

    `scenarios` lists the `seed` and `options` of each episode's reset. `env_kwargs` updates those of the run's env.
    The other `options` are `envs`, `max_episode_steps`, `seed`, `wrappers`, `env_backend` and `sticky_actions`.
    In a game, `against` is the opponent.
    """
    given = _options(deterministic, env=env, episodes=episodes, **options)
    return score_of(player_of(player, best), given, against=against)


@keeping_random_state()
def compare(
    players: Mapping[str, Playable],
    /,
    env: object = None,
    episodes: int = 100,
    *,
    deterministic: bool | None = None,
    best: bool | None = None,
    against: object = None,
    **options: object,
) -> Comparison:
    """Has all players play the same episodes, and returns their scores and paired differences, which print as a table.

    The first is the baseline. The arguments are those of `evaluate`.
    """
    if not isinstance(players, Mapping):
        raise UsageError('compare takes a dict of players by name, as in {"today": rule, "agent": run}.')
    given = _options(deterministic, env=env, episodes=episodes, **options)
    return comparison.compare({str(name): player_of(each, best) for name, each in players.items()}, given, against)


@keeping_random_state()
def record(
    player: Playable,
    path: str | os.PathLike[str],
    /,
    env: object = None,
    episodes: int = 20,
    *,
    deterministic: bool | None = None,
    best: bool | None = None,
    **options: object,
) -> Path:
    """Writes a player's episodes as a Minari dataset in a new folder, and returns its path, which `demos` takes.

    The arguments are those of `evaluate`.
    """
    from actorlearner.tools.recording import write_episodes

    given = _options(deterministic, env=env, episodes=episodes, **options)
    return write_episodes(player_of(player, best), Path(path).expanduser(), given)


@keeping_random_state()
def export(
    run_or_policy: RunOrPolicy, path: str | os.PathLike[str], /, *, name: str | None = None, best: bool | None = None
) -> Path:
    """Writes a policy as an .onnx, .pt2 or .c file that needs no actorlearner, checks it, and returns its path."""
    from actorlearner.tools.export import writing

    path = Path(path).expanduser()
    if isinstance(run_or_policy, str | os.PathLike | Result):
        policy = load_policy(run_or_policy, name, best=best)
    else:
        policy = copy_of(run_or_policy, best)
    log.debug(writing.export(policy, path))
    return path


@keeping_random_state()
def search(
    source: str | os.PathLike[str] | None = None,
    /,
    *,
    trials: int | None = None,
    vary: Mapping[str, object] | None = None,
    **options: object,
) -> Result:
    """Finds the settings that learn best, within `max_seconds` or `trials` in all, and writes them to best.toml.

    `vary` gives each option a range such as "1e-5..1e-2", or a list of choices. The rest is as for `train`.
    """
    from actorlearner.tools.search import run_search

    result = run_search(gather(source, options), gather(None, options).keys(), trials, vary)
    if "signal" in result.summary:
        signal.raise_signal(result.signal)
    return result


def _options(deterministic: bool | None, **keywords: object) -> dict[str, Any]:
    problems: list[str] = []
    table = {keyword: OPTIONS[name] for keyword, name in _KEYWORDS.items()}
    keywords = {name: x for name, x in keywords.items() if name != "scenarios" or x is not None}
    given = loading.parse_all(keywords, problems, str, table=table)
    loading.refuse(problems + ["scenarios is empty."] * (given.get("scenarios") == ()))
    given = {_KEYWORDS[keyword]: value for keyword, value in given.items() if value is not None and value != {}}
    return given | ({} if deterministic is None else {"eval_stochastic": not deterministic})
