"""Try an env, and say what is wrong with it and how fast it is."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields

from actorlearner.cli.flags import add_options, options_in
from actorlearner.config.loading import Unparsed
from actorlearner.config.schema import EnvConfig, section
from actorlearner.launch.options import complete, gather


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help="A preset or TOML file that names the env.")
    add_options(parser, [entry.name for entry in fields(EnvConfig)] + ["envs_per_actor"])


def run(arguments: Namespace) -> int:
    from actorlearner.tools.check import check

    options = gather(arguments.source, options_in(arguments), as_flags=True)
    if any(isinstance(value, Unparsed) for value in options.values()):  # or else torch need not be imported
        complete(options)
    problems = check(section(EnvConfig, options), options.get("envs_per_actor", 8), print)
    print(f"{problems} problem{'s' * (problems > 1)} found" if problems else "no problems found")
    return int(problems > 0)
