"""Try an env, and say what is wrong with it and how fast it is."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from actorlearner.cli.flags import add_options, options_in
from actorlearner.config import loading
from actorlearner.config.schema import EnvConfig, section


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help="A preset or TOML file that names the env.")
    add_options(parser, [entry.name for entry in fields(EnvConfig)] + ["envs_per_actor"])


def run(arguments: Namespace) -> int:
    from actorlearner.tools.check import check

    options = loading.gather(arguments.source, options_in(arguments), as_flags=True)
    problems = check(section(EnvConfig, options), options.get("envs_per_actor", 8), print)
    print(f"{problems} problem{'s' * (problems > 1)} found" if problems else "no problems found")
    return int(problems > 0)
