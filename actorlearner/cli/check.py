"""Try an env, and say what is wrong with it and how fast it is."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress

from actorlearner.cli.flags import add_options, options_in
from actorlearner.config.schema import EnvConfig, GameConfig, PolicyConfig, options_of, section
from actorlearner.launch.request import complete, gather


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help="A preset or TOML file that names the env.")
    games = ["tuple_agents", "policy_map", "max_agents", "central_critic"]
    add_options(parser, [*options_of(EnvConfig), *games, "envs_per_actor", "observation_kinds", "critic_only"])


def run(arguments: Namespace) -> int:
    from actorlearner.envs.make import IsAGame
    from actorlearner.tools.check import check, check_game

    options = complete(gather(arguments.source, options_in(arguments), as_flags=True))
    envs = options.get("envs_per_actor", 8)
    env = section(EnvConfig, options)
    game = section(GameConfig, options)
    policy = section(PolicyConfig, options)
    problems = None
    if not game.tuple_agents:
        with suppress(IsAGame):
            problems = check(env, envs, print, policy, "critic_only" not in options)
    if problems is None:
        problems = check_game(env, game, envs, print, policy)
    print(f"{problems} problem{'s' * (problems > 1)} found" if problems else "no problems found")
    return int(problems > 0)
