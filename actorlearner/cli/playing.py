"""Holds the flags that `eval`, `compare` and `record` share."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any

from actorlearner.cli.flags import add_options, options_in, positive
from actorlearner.config import loading
from actorlearner.config.schema import OPTIONS, EvalConfig, flag

BEST = "Take the best checkpoint, or the last. [the last, unless an earlier one is clearly better]"
PLAYER = "A run, its checkpoint, a folder of seeds, `random`, or a function as module:name or path/file.py:name."


def configure(parser: ArgumentParser, episodes: str) -> None:
    """Adds the flags. `episodes` says how many are played by default."""
    add = parser.add_argument
    cap = EvalConfig.eval_max_episode_steps
    add("--episodes", type=positive, metavar="N", help=f"[{episodes}]")
    add("--scenarios", metavar="FILE", help="Play these seeds and options of reset: a JSON or TOML file.")
    add("--max-episode-steps", type=positive, metavar="N", help=f"Cut an episode off here. [the run's, or {cap}]")
    add("--stochastic", action=BooleanOptionalAction, help="Sample actions, or take the likeliest. [as predict does]")
    add("--best", action=BooleanOptionalAction, help=BEST)
    add_options(parser, ("env", "env_backend", "env_kwargs", "wrappers", "sticky_actions", "seed"))


def options_of(arguments: Namespace, episodes: int, problems: list[str]) -> dict[str, Any]:
    """Returns the flags as options of a run, or refuses them together with the `problems` that were found before."""
    given = loading.parse_all(options_in(arguments), problems, flag)
    if arguments.scenarios is not None:
        table = {"scenarios": OPTIONS["eval_scenarios"]}
        parsed = loading.parse_all({"scenarios": arguments.scenarios}, problems, flag, table=table)
        given["eval_scenarios"] = parsed.get("scenarios")
        problems += ["--scenarios says which episodes are played: drop --episodes."] * bool(arguments.episodes)
    loading.refuse(problems)
    given["eval_episodes"] = arguments.episodes or episodes
    given |= {} if arguments.stochastic is None else {"eval_stochastic": arguments.stochastic}
    return given | ({"eval_max_episode_steps": arguments.max_episode_steps} if arguments.max_episode_steps else {})
