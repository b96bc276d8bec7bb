"""Finds the runs in a folder of seeds, such as `train --seeds` writes."""

import re
from pathlib import Path

from actorlearner.runs.folder import is_run


def folder_of(home: Path, seed: int) -> Path:
    return home / f"seed-{seed}"


def seed_runs(path: Path) -> dict[int, Path]:
    """Returns the runs in a folder of seeds, by their seeds in order. For any other path the result is empty."""
    if is_run(path):
        return {}
    named = (re.fullmatch(r"seed-(0|[1-9][0-9]*)", each.name) for each in path.glob("seed-*") if is_run(each))
    return {seed: folder_of(path, seed) for seed in sorted(int(match[1]) for match in named if match)}
