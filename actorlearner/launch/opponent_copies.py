"""Copies the runs that are named as opponents, so that a run meets the same ones whatever becomes of the originals."""

import hashlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Final, TypeGuard

from actorlearner.actor.games.opponents import is_saved_policy, name_of
from actorlearner.config.schema import Config, Reference, plain
from actorlearner.errors import explain_os_error
from actorlearner.policy.record import Record
from actorlearner.runs import checkpoints

log = logging.getLogger(__name__)
ORIGINAL: Final = "copied_from"  # the entry of a copy that holds the path of its original


def with_copies(config: Config) -> Config:
    """Returns a config whose saved opponents are copies. They lie beside the run folder, which may be moved."""
    home = Path(os.path.abspath(Path(config.run.run_dir or "runs/new").expanduser()))
    writable = os.access(home.parent, os.W_OK) or not home.parent.exists()
    folder = (home.parent if writable else home) / "opponent-copies"
    opponents = tuple(_copy(each, folder) if _is_there(each) else each for each in config.game.opponents)
    return replace(config, game=replace(config.game, opponents=opponents))


def kept(given: tuple[object, ...], saved: tuple[object, ...]) -> tuple[object, ...]:
    """Returns the opponents that are `given` on a resume, with the run's own copy in place of each that it has."""
    files = filter(os.path.isfile, filter(_is_there, saved))
    copies = {checkpoints.read(Path(each)).get(ORIGINAL): each for each in files}
    return tuple(copies.get(each, each) if isinstance(each, str) else each for each in given)


def _is_there(reference: object) -> TypeGuard[str]:
    return isinstance(reference, str) and is_saved_policy(reference) and os.path.exists(reference)


def _copy(original: str, folder: Path) -> Reference:
    path, checkpoint = checkpoints.chosen(Path(original))
    if ORIGINAL in checkpoint:
        return Reference(original)
    policies = {
        name: {key: value for key, value in entry.items() if key not in ("feed", "algorithm", "random")}
        | Record.of({}, entry).describe()
        for name, entry in checkpoint["policies"].items()
    }
    state = {"options": plain(checkpoint["options"]), "policies": policies, "run": checkpoint["run"]}
    with explain_os_error(f"copy the opponent {original} to {folder}"):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(original))).hexdigest()[:12]
        if not (copy := folder / digest / f"{name_of(original)}.pt").exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            checkpoints.write(copy, state | {ORIGINAL: original})
    log.info(f"the opponent {original} plays as it is at step {checkpoint['run']['env_steps']:,}, from {copy}")
    return Reference(str(copy))
