"""Finds run folders, and reads what they hold so far."""

import json
import os
import re
import tomllib
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from actorlearner.config.imports import UNIMPORTABLE
from actorlearner.config.option import Option
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import OPTIONS
from actorlearner.errors import UsageError, explain_os_error
from actorlearner.runs.files import json_object

POINTS = 250  # of a curve, at most
_DEPTH = 4  # folders between one that is named and its runs


@dataclass
class RunRecord:
    name: str
    settings: dict[str, str]
    summary: dict[str, Any]  # empty while the run goes on, and after a kill
    curves: dict[str, np.ndarray]  # by key, [3, N]: steps, seconds and values
    last: dict[str, float]  # each key's newest value


def find(paths: Sequence[Path]) -> dict[str, Path]:
    """Returns each run once, named by as few of its path's last parts as tell all of them apart."""
    found: dict[Path, Path] = {}
    for path in paths:
        with explain_os_error(f"read {path}"):
            if not path.exists():
                raise UsageError(f"there is no {path}. Name the folder that `train` printed.")
            whole = Path(os.path.abspath(path))
            runs = [*filter(_is_run, whole.parents[:2])][:1] if path.is_file() else [*_runs_in(whole, _DEPTH)]
        if not runs:
            problem = "is not in a run folder" if path.is_file() else "is no run folder, and holds none"
            raise UsageError(f"{path} {problem}. Name the folder that `train` printed.")
        for run in runs:
            found.setdefault(run.resolve(), run)
    namings = ({Path(*run.parts[-parts:]).as_posix(): run for run in found.values()} for parts in count(1))
    return next(naming for naming in namings if len(naming) == len(found))


def _is_run(path: Path) -> bool:
    return os.path.isfile(path / "run.json") and os.path.isfile(path / "config.toml")


def _runs_in(folder: Path, depth: int) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
    elif depth:
        for child in sorted(
            folder.glob("[!.]*/"), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), path.name)
        ):
            yield from _runs_in(child, depth - 1)


def read(folder: Path, name: str) -> RunRecord:
    try:
        options = tomllib.loads((folder / "config.toml").read_bytes().decode())
        fingerprints = json_object((folder / "run.json").read_bytes()).get("fingerprints", {})
        summary = json_object((folder / "summary.json").read_bytes()) if (folder / "summary.json").exists() else {}
        curves, last = _curves(folder / "metrics.jsonl") if (folder / "metrics.jsonl").exists() else ({}, {})
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}. Leave that run out.") from None
    except ValueError as error:
        raise UsageError(f"{folder / 'config.toml'} is damaged: {error}. Mend it, or leave that run out.") from None
    if options.get("input_rules") == 2:  # an old run says so, and it holds for every new one
        del options["input_rules"]
    settings = default_settings(OPTIONS, options) | dict(_flat(plain(options)))  # an old run may have saved secrets
    for key, text in settings.items():
        if UNIMPORTABLE in text and (fingerprint := fingerprints.get(key.partition(".")[0])):
            settings[key] = f"{text} #{fingerprint}"
        elif re.search(rf"{UNIMPORTABLE}(\S*<lambda>|partial\b)", text):  # nothing shows that another run had the same
            settings[key] = f"{text} of {legible(name)}"
    return RunRecord(legible(name), settings, summary, curves, last)


def default_settings(table: Mapping[str, Option], given: Container[str]) -> dict[str, str]:
    """Returns the defaults of the options that a run lacks, so that one from before them belongs with its seeds."""
    lacking = {name: each.default for name, each in table.items() if name not in given}
    return dict(_flat({name: "none" if value is None else plain(value) for name, value in lacking.items()}))


def _curves(path: Path) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Reads curves and last values. Rows are averaged over stretches of the file, so its length costs no memory."""
    sums: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0] * 4))
    last: dict[str, float] = {}
    size = path.stat().st_size + 1
    with path.open("rb") as file:
        for line in file:
            stretch = (file.tell() - len(line)) * POINTS // size
            row = {key: value for key, value in json_object(line).items() if is_number(value)}
            if "env_steps" in row and "seconds" in row:
                last |= row
                for key, value in row.items():
                    a, b, c, rows = sums[key][stretch]
                    sums[key][stretch] = [a + row["env_steps"], b + row["seconds"], c + value, rows + 1]
    totals = {key: np.array([*stretches.values()]).T for key, stretches in sums.items()}
    curves = {key: total[:3] / total[3] for key, total in totals.items()}
    # A score is reported some time after its weights' step.
    for key in {"eval/return", "eval/success_rate"} & curves.keys() if "eval/env_steps" in curves else ():
        scores = curves[key]
        scores[0] = np.interp(scores[0], curves["eval/env_steps"][0], curves["eval/env_steps"][2])
        scores[1] = np.interp(scores[0], [0, *curves["seconds"][0]], [0, *curves["seconds"][1]])
    return curves, last


def _flat(options: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)
            yield legible(prefix + name), legible(text)


def is_number(value: object) -> bool:
    """Returns whether a value is a finite number that is small enough to square."""
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e150


def legible(text: str) -> str:
    """Escapes control characters, and a file name's bytes that are not UTF-8."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
