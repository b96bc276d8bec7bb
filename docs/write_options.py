"""Writes options.md from the config classes. A test checks that it is current."""

from pathlib import Path

from actorlearner.algorithms import registry
from actorlearner.cli.flags import placeholder, shown_default
from actorlearner.config.schema import SECTIONS, flag, options_of

HEAD = """# Options

<!-- Written by `python docs/write_options.py`. -->

One name serves as a flag (`--envs-per-actor`), a TOML key and Python keyword (`envs_per_actor`), and an environment
variable (`ACTORLEARNER_ENVS_PER_ACTOR`). A flag beats the environment, which beats the preset or file, which beats the
defaults. Switches have a `--no-` form, and `none` clears an option that may be empty.

Counts take `1000000`, `1_000_000`, `1e6` or `1M`. Options in seconds take `90`, `90s`, `5m`, `2h` or `1d`. There `1k`
is a thousand seconds, and `1M`, with a capital, is a million and gets a warning.

A file's keys are top-level, except those in a table `[tuned]`, which are left out if you name another `--algo` than the
file does. It is UTF-8, and may have any line ends, dashes for underscores, any letter case and quoted
numbers. What could be read in two ways, such as `"0,5"`, is refused with its line.

The defaults below are only the starting point: [the algorithm, the task and the budget change many of
them](algorithms.md#defaults), and a run's `config.toml` has those that applied. It leaves out the options of other
algorithms, which are accepted with a warning that they have no effect.
"""


def page() -> str:
    lines, sections = [HEAD], {kind.__doc__: list(options_of(kind).values()) for kind in SECTIONS}
    for name, entry in registry.all_options().items():
        sections.setdefault(f"Only for {', '.join(registry.readers(name))}", []).append(entry)
    for title, entries in sections.items():
        lines += [f"## {title}", "", "| Option | Default | Meaning |", "|---|---|---|"]
        for entry in entries:
            usage = f"{flag(entry.name)} {placeholder(entry)}".strip().replace("|", "\\|")
            lines.append(f"| `{usage}` | {shown_default(entry)} | {entry.help} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page(), "utf-8")
