"""List the presets, or print one as TOML."""

from argparse import ArgumentParser, Namespace

from actorlearner.config.loading import PRESETS, preset_names
from actorlearner.errors import UsageError, suggestion


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME")


def run(arguments: Namespace) -> int:
    texts = {name: (PRESETS / f"{name}.toml").read_text("utf-8") for name in preset_names()}
    if arguments.name is None:
        for name, text in texts.items():
            print(f"{name:{max(map(len, texts))}}  {text.splitlines()[0].removeprefix('# ')}")
    elif arguments.name.lower() in texts:
        print(texts[arguments.name.lower()], end="")
    else:
        hint = suggestion(arguments.name, texts) or " `actorlearner presets` lists them."
        raise UsageError(f"there is no preset {arguments.name!r}.{hint}")
    return 0
