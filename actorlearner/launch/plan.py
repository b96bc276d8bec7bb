"""Decides what is to be run: a new run, or the rest of a saved one."""

import hashlib
import logging
import os
import uuid
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final, TypeGuard

from actorlearner.actor.games.opponents import is_saved_policy, name_of
from actorlearner.config import loading
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import Config, Reference, RunConfig, section
from actorlearner.data.spaces import Spaces, difference
from actorlearner.envs.tensor.making import keeping_probe
from actorlearner.errors import UsageError, explain_os_error
from actorlearner.launch.request import Request
from actorlearner.launch.resolve import anchored, resolve
from actorlearner.policy.record import Record
from actorlearner.runs import checkpoints, folder
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.folder import Folder

log = logging.getLogger(__name__)
ORIGINAL: Final = "copied_from"  # the entry of an opponent's copy that holds the path of its original


@dataclass(frozen=True)
class Plan:
    """Says what a run does. Whatever follows from the env, the budget, the machine or an earlier run is decided."""

    config: Config
    policy_spaces: dict[str, Spaces]  # by the policy's name
    mode: str
    checkpoint_path: Path | None = None
    checkpoint: Checkpoint | None = field(default=None, repr=False)

    @property
    def spaces(self) -> Spaces:
        """Returns the spaces of the first policy, which is the only one unless the env is a game."""
        return next(iter(self.policy_spaces.values()))

    def forget_checkpoint(self) -> None:
        """Drops the checkpoint once it has been restored from, since it may hold a whole replay buffer."""
        object.__setattr__(self, "checkpoint", None)


def make_plan(request: Request, stack: ExitStack, local_ranks: int | None = None) -> tuple[Plan, Folder | None]:
    """Returns the plan and, if it holds the run already, its folder: locked, and not changed yet."""
    stack.enter_context(keeping_probe())
    given = anchored(request.options)
    mode = request.mode
    held = path = checkpoint = None
    if home := _existing_folder(request):
        held = Folder(home)
        stack.callback(held.close)
        given["run_dir"] = str(home)
        started_by = held.mode()
        mode = started_by if request.resume else mode
        if request.resume or checkpoints.listed(home):
            path, checkpoint = checkpoints.to_resume(request.resume or home)
        else:
            log.warning(f"the run in {home} ended before its first checkpoint, so it starts again from step 0")
    if checkpoint and "opponents" in given:
        given["opponents"] = _own_copies(given["opponents"], checkpoint["options"].get("opponents", ()))
    config, spaces = resolve(given, mode, local_ranks, checkpoint)
    loading.remember_secrets(config.options())
    config = _with_copies(config)
    if checkpoint:
        spaces = _saved_spaces(checkpoint, spaces)
        log.info(f"resuming from {path}, at step {checkpoint['run']['env_steps']:,}")
        if checkpoint["run"]["env_steps"] >= config.run.steps:
            log.info(f"the run has taken its {config.run.steps:,} steps already. To train further, raise --steps.")
    return Plan(config, spaces, mode, path.absolute() if path else None, checkpoint), held


def _existing_folder(request: Request) -> Path | None:
    """Returns the folder of the run that is to go on, if there is one."""
    run = section(RunConfig, request.options)
    wanted = Path(run.run_dir).expanduser() if run.run_dir else None
    if request.resume is None:
        return folder.home_of(wanted) if wanted and folder.goes_on(wanted, run.resume_if_exists) else None
    home = folder.home_of(request.resume)
    if wanted and wanted.resolve() != home.resolve():
        raise UsageError(f"a run goes on in its own folder: drop --run-dir, or copy {home} there and resume the copy.")
    return home


def _saved_spaces(checkpoint: Checkpoint, spaces: Mapping[str, Spaces]) -> dict[str, Spaces]:
    """Returns the spaces with which a run goes on, since its policy and its replay buffer are laid out by them."""
    saved = {}
    for name, policy in checkpoint["policies"].items():
        described = policy["blueprint"]["spaces"]
        room = spaces[name].storage() if name in spaces else {}
        saved[name] = Spaces.rebuild({**described, **room, "frames": described["frames"]})
    if other := difference(spaces, saved):
        raise UsageError(f"cannot resume: --env now has {other}. Start a new run.")
    return saved


def _with_copies(config: Config) -> Config:
    """Returns a config whose saved opponents are copies, so that a run meets the same ones whatever becomes of them.

    They lie beside the run folder, which may be moved.
    """
    home = Path(os.path.abspath(Path(config.run.run_dir or "runs/new").expanduser()))
    writable = os.access(home.parent, os.W_OK) or not home.parent.exists()
    copies = (home.parent if writable else home) / "opponent-copies"
    opponents = tuple(_copy(each, copies) if _is_there(each) else each for each in config.game.opponents)
    return replace(config, game=replace(config.game, opponents=opponents))


def _own_copies(given: Iterable[object], saved: Iterable[object]) -> tuple[object, ...]:
    """Returns the opponents that are `given` on a resume, with the run's own copy in place of each that it has."""
    files = filter(os.path.isfile, filter(_is_there, saved))
    copies = {checkpoints.read(Path(each)).get(ORIGINAL): each for each in files}
    return tuple(copies.get(each, each) if isinstance(each, str) else each for each in given)


def _is_there(reference: object) -> TypeGuard[str]:
    return isinstance(reference, str) and is_saved_policy(reference) and os.path.exists(reference)


def _copy(original: str, copies: Path) -> Reference:
    path, checkpoint = checkpoints.chosen(Path(original))
    if ORIGINAL in checkpoint:
        return Reference(original)
    policies = {
        name: {key: value for key, value in entry.items() if key not in ("feed", "algorithm", "random")}
        | Record.of({}, entry).describe()
        for name, entry in checkpoint["policies"].items()
    }
    state = {"options": plain(checkpoint["options"]), "policies": policies, "run": checkpoint["run"]}
    with explain_os_error(f"copy the opponent {original} to {copies}"):
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, lambda: hashlib.sha256(os.fsencode(original))).hexdigest()[:12]
        if not (copy := copies / digest / f"{name_of(original)}.pt").exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            own = copy.with_stem(uuid.uuid4().hex)  # since several seeds may be making the same copy
            checkpoints.write(own, state | {ORIGINAL: original})
            own.replace(copy)
    log.info(f"the opponent {original} plays as it is at step {checkpoint['run']['env_steps']:,}, from {copy}")
    return Reference(str(copy))
