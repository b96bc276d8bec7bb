"""Decides what is to be run: a new run, or the rest of a saved one."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from actorlearner.config import loading
from actorlearner.config.schema import Config, RunConfig, section
from actorlearner.data.spaces import Spaces, difference
from actorlearner.envs.make import Registration
from actorlearner.envs.tensor.making import keeping_probe
from actorlearner.errors import UsageError
from actorlearner.launch import opponent_copies
from actorlearner.launch.request import Request
from actorlearner.launch.resolve import resolve
from actorlearner.runs import checkpoints, folder
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.folder import Folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """Says what a run does. Whatever follows from the env, the budget, the machine or an earlier run is decided."""

    config: Config
    policy_spaces: dict[str, Spaces]  # by the policy's name
    mode: str
    checkpoint_path: Path | None = None
    checkpoint: Checkpoint | None = field(default=None, repr=False)
    registration: Registration = field(init=False)
    eval_registration: Registration = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "registration", Registration(self.config.env.env))
        object.__setattr__(self, "eval_registration", Registration(self.config.evaluation.eval_env))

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
    given = dict(request.options)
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
    config, spaces = resolve(given, mode, local_ranks, checkpoint)
    loading.remember_secrets(config.options())
    config = opponent_copies.with_copies(config)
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
