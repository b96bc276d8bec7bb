"""Try an env, and say what is wrong with it and how fast it is."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from actorlearner.cli.flags import add_options, options_in
from actorlearner.config.schema import EnvConfig, PolicyConfig, section
from actorlearner.launch.options import complete, gather


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help="A preset or TOML file that names the env.")
    add_options(parser, [entry.name for entry in fields(EnvConfig)] + ["envs_per_actor", "observation_kinds"])


def run(arguments: Namespace) -> int:
    from actorlearner.tools.check import check

    options = complete(gather(arguments.source, options_in(arguments), as_flags=True))
    envs = options.get("envs_per_actor", 8)
    problems = check(section(EnvConfig, options), envs, print, section(PolicyConfig, options))
    print(f"{problems} problem{'s' * (problems > 1)} found" if problems else "no problems found")
    return int(problems > 0)
