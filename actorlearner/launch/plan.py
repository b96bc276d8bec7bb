"""Decides what is to be run: a new run, or the rest of a saved one."""

import logging
import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from actorlearner.algorithms import Algorithm, Task, registry
from actorlearner.config import keywords, loading, secrets
from actorlearner.config.schema import OPTIONS, Config, PolicyConfig, flag, plain
from actorlearner.envs.registration import Registration
from actorlearner.errors import UsageError
from actorlearner.launch import opponent_copies
from actorlearner.launch.options import complete
from actorlearner.launch.request import Request
from actorlearner.launch.resolve import anchored, resolve
from actorlearner.runs import checkpoints, folder
from actorlearner.runs.folder import Folder
from actorlearner.spaces import Spaces, difference
from actorlearner.tensor.opening import keeping_probe

log = logging.getLogger(__name__)
_FIXED = {entry.name for entry in fields(PolicyConfig)} | {"algo", "optimiser", "warm_start"}
_FIXED |= {"tuple_agents", "policy_map", "central_critic"}
# These are fixed too if the buffer was saved.
_FIXED_BY_REPLAY = {"replay_size", "max_agents", "hindsight", "hindsight_info"}
_UNSAVED = ("run_dir", "resume_if_exists")


@dataclass
class Plan:
    config: Config
    policy_spaces: dict[str, Spaces]  # by the policy's name
    mode: str
    checkpoint_path: Path | None = None
    checkpoint: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.registration = Registration(self.config.env.env)
        self.eval_registration = Registration(self.config.evaluation.eval_env)

    @property
    def spaces(self) -> Spaces:
        """Returns the spaces of the first policy, which is the only one unless the env is a game."""
        return next(iter(self.policy_spaces.values()))

    def forget_checkpoint(self) -> None:
        """Drops the checkpoint once it has been restored from, since it may hold a whole replay buffer."""
        self.checkpoint = None


def make_plan(request: Request, stack: ExitStack, local_ranks: int | None = None) -> tuple[Plan, Folder | None]:
    """Returns the plan and, if it holds the run already, its folder: locked, and not changed yet."""
    stack.enter_context(keeping_probe())
    given, start = anchored(request.options), request.resume
    wanted = Path(given["run_dir"]).expanduser() if given.get("run_dir") else None
    if start is None and not (wanted and folder.goes_on(wanted, given.get("resume_if_exists", False))):
        return Plan(*_settled(given, request.mode, local_ranks), request.mode), None
    start = start or wanted
    assert start
    home = folder.home_of(start)
    if wanted and wanted.resolve() != home.resolve():
        raise UsageError(f"a run goes on in its own folder: drop --run-dir, or copy {home} there and resume the copy.")
    held = Folder(home)
    stack.callback(held.close)
    started_by = held.mode()
    mode, given = started_by if request.resume else request.mode, given | {"run_dir": str(home)}
    if request.resume is None and not checkpoints.listed(home):
        log.warning(f"the run in {home} ended before its first checkpoint, so it starts again from step 0")
        return Plan(*_settled(given, mode, local_ranks), mode), held
    path, checkpoint = checkpoints.to_resume(start)
    options, before = _changed(checkpoint, given)
    config, spaces = _settled(options, mode, local_ranks, before)
    # The run goes on with the saved spaces, since its policy and its replay buffer are laid out by them.
    saved = {}
    for name, policy in checkpoint["policies"].items():
        described = policy["blueprint"]["spaces"]
        room = spaces[name].storage() if name in spaces else {}
        saved[name] = Spaces.rebuild({**described, **room, "frames": described["frames"]})
    if other := difference(spaces, saved):
        raise UsageError(f"cannot resume: --env now has {other}. Start a new run.")
    log.info(f"resuming from {path}, at step {checkpoint['run']['env_steps']:,}")
    if checkpoint["run"]["env_steps"] >= config.run.steps:
        log.info(f"the run has taken its {config.run.steps:,} steps already. To train further, raise --steps.")
    return Plan(config, saved, mode, path.absolute(), checkpoint), held


def _settled(
    given: Mapping[str, Any], mode: str, local_ranks: int | None, saved: Mapping[str, Any] | None = None
) -> tuple[Config, dict[str, Spaces]]:
    config, spaces = resolve(given, mode, local_ranks, saved)
    loading.remember_secrets(config.options())
    return opponent_copies.with_copies(config), spaces


def _changed(checkpoint: Mapping[str, Any], given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the saved options with the user's changes, each of which is logged or refused, and without them."""
    saved = loading.restore(checkpoint["options"])
    given = complete({**given, "algo": saved["algo"]} if registry.is_auto(given) else given)
    own = registry.all_options(kind := registry.find(given["algo"]))
    # An option that the algorithm has since dropped is left out.
    saved = {name: value for name, value in saved.items() if name in own or not isinstance(value, loading.Unparsed)}
    saved = ({"distribution": kind.head} if kind.head else {}) | loading.parse_rest(saved, own)  # format 1 lacks it
    saved = {name: value for name, value in saved.items() if not name.startswith("profile")}  # of one start only
    given = _over_saved(given, saved)
    before = plain({name: loading.default_of(entry) for name, entry in (OPTIONS | own).items()} | saved)
    changes = {name: value for name, value in plain(given).items() if name not in _UNSAVED and value != before[name]}
    has_buffer = any("buffer" in policy["feed"] for policy in checkpoint["policies"].values())
    fixed = _FIXED | (_FIXED_BY_REPLAY if has_buffer else set())
    fixed |= {name for name, entry in (OPTIONS | own).items() if entry.metadata.get("fixed")}
    if has_buffer and changes.get("max_entities", math.inf) < before["max_entities"]:  # more are padded
        fixed |= {"max_entities"}
    loading.refuse(
        [
            f"{flag(name)} cannot change on resume: the run has {before[name]}, not {changes[name]}. "
            "Drop it, or start a new run."
            for name in sorted(changes.keys() & fixed)
            if not _moved(before[name], changes[name])
            and secrets.comparable(before[name], name) != secrets.comparable(changes[name], name)
        ]
    )
    following = _following(kind, saved, {name: given[name] for name in changes})
    changes |= {name: value for name, value in following.items() if name not in given}
    options = saved | following | dict(given)
    if options["lag"] != "free" and changes.keys() & {"actors", "lag"} and "batch_rollouts" not in given:
        each = max(1, before["batch_rollouts"] // max(1, before["actors"]))
        if (rollouts := each * max(1, options["actors"])) != before["batch_rollouts"]:
            options["batch_rollouts"] = changes["batch_rollouts"] = rollouts
    for name, value in changes.items():
        log.info(f"{flag(name)} changes from {before[name]} to {value}")
    return options, saved


def _following(kind: type[Algorithm], saved: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults that follow from the changed options, for those that the run has left at their default."""
    usual, now = (registry.defaults(kind, Task(steps=saved["steps"]), each) for each in ({}, changed))
    return {name: now[name] for name in usual if saved.get(name) == usual[name] != now[name]}


def _over_saved(given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the given options with the saved keywords that they do not repeat, and the saved copies of opponents."""
    options = dict(given)
    for name in given.keys() & saved.keys() & keywords.TAKERS.keys() - {"wrappers"}:
        takers = [each for each in keywords.TAKERS[name] if each in given]
        pairs = [(plain(saved.get(each)), plain(given[each])) for each in takers]
        if all(old == new or _moved(old, new) for old, new in pairs):  # another env has other keywords
            options[name] = keywords.updated(saved[name], given[name])
    if "opponents" in given:
        options["opponents"] = opponent_copies.kept(given["opponents"], saved.get("opponents", ()))
    return options


def _moved(before: Any, after: Any) -> bool:
    """Says whether both name the same class of the user's, which now lives elsewhere."""
    if not (isinstance(before, str) and isinstance(after, str)):
        return False
    old, new = (name.replace("<object> ", ":").rpartition(":") for name in (before, after))
    return bool(old[1] and new[1]) and old[2] == new[2]
