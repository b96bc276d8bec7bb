"""Lets a new run start from a policy or from another run."""

import hashlib
import io
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from actorlearner.algorithms import registry
from actorlearner.config import imports, loading
from actorlearner.config.schema import names_where, plain
from actorlearner.data.rollout import POLICY
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.description import spell, walk
from actorlearner.errors import UsageError, explain_os_error
from actorlearner.launch.request import complete
from actorlearner.policy.policy import Policy
from actorlearner.policy.record import SavedPolicy
from actorlearner.runs import checkpoints
from actorlearner.runs.saver import copied

log = logging.getLogger(__name__)
_EPSILON = 0.05
_JOINT = "joint_epsilon_greedy"


def with_inherited_options(given: Mapping[str, Any]) -> dict[str, object]:
    """Adds the options of the earlier run without which its weights would not fit, or would mean something else.

    That includes its algorithm, unless the user has named one or any actor-critic can take the weights over.
    """
    checkpoint = checkpoints.newest(Path(given["warm_start"]))[1]
    saved = checkpoint["options"]
    if registry.is_auto(given) and (earlier := saved.get("algo", registry.AUTO)) != registry.AUTO:
        kind = registry.BUILT_IN.get(earlier)
        if kind is None or kind.head is not None:
            given = {**given, **loading.restore({"algo": earlier})}
            log.info(f"auto chose {earlier}, since the warm start comes from it")
    algorithm = registry.find(given.get("algo", registry.AUTO))
    own = registry.own_options(algorithm)
    names = {*names_where(lambda each: each.inherited), *names_where(lambda each: each.fixed or each.inherited, own)}
    if len(checkpoint["policies"]) == 1:  # one policy may start any agent
        names.remove("policy_map")
    if algorithm.head is not None or saved.get("distribution") == "epsilon_greedy":
        names.remove("distribution")
    inherited = loading.parse_rest(loading.restore({name: saved[name] for name in names & saved.keys()}), own)
    if saved.get("distribution") == _JOINT:
        if algorithm.head != "epsilon_greedy":
            raise UsageError("the warm start has a value for each combination of an action's parts: use --algo dqn.")
        inherited["distribution"] = _JOINT
    elif algorithm.head is not None:
        inherited["distribution"] = algorithm.head
    if "epsilon_start" in own:  # the policy fills the buffer, and not random play
        inherited["epsilon_start"] = max(_EPSILON, given.get("epsilon_end", 0))
    return inherited | dict(given)


def require_same_keys(saved: SavedPolicy, spaces: Spaces, path: Path) -> None:
    """Refuses spaces whose parts have other names or places than in a saved policy, whose weights go by place."""
    before = Spaces.rebuild(saved["blueprint"]["spaces"])
    for old, new in zip(_keys(before), _keys(spaces), strict=True):
        if old != new and max(len(old), len(new)) > 1:
            raise UsageError(
                f"--warm-start {path} was trained with {', '.join(old)}, but this env has {', '.join(new)}. "
                "Give the parts their old names and order, with a wrapper if need be."
            )


def _keys(spaces: Spaces) -> tuple[list[str], list[str]]:
    actions = [spell("action", path) for path, _ in walk(spaces.action_space, declared=True)]
    return [leaf.name for leaf in spaces.actor_leaves], actions


def with_policy(given: Mapping[str, Any], policy: Policy) -> dict[str, object]:
    """Returns options that start from a policy. It is saved beside the run, where every rank and job can read it."""
    state = _as_checkpoint(policy, "warm_start takes a run, a checkpoint or")
    objects = {name: x for name, x in vars(policy.blueprint.config).items() if imports.UNIMPORTABLE in str(plain(x))}
    objects |= loading.options_with_secrets(vars(policy.blueprint.config))
    options = {"algo": policy.record.options.get("algo", registry.AUTO), **objects, **given}
    complete(options)  # so that a misspelt option leaves no file behind
    torch.save(state["policies"][POLICY]["weights"], weights := io.BytesIO())
    digest = hashlib.sha256(weights.getvalue() + repr(state["options"]).encode()).hexdigest()[:12]
    beside = Path(given["run_dir"]).expanduser().absolute().parent if given.get("run_dir") else Path("runs")
    _write(state, path := beside / "warm-starts" / f"policy-{digest}.pt")
    return options | {"warm_start": str(path)}


def save(policy: Policy, path: Path) -> None:
    _write(_as_checkpoint(policy, "save_policy takes"), path)


def _as_checkpoint(policy: object, taker: str) -> dict[str, Any]:
    if not isinstance(policy, Policy):
        raise UsageError(
            f"{taker} one of our policies, not a {type(policy).__name__}. "
            "For a Stable-Baselines3 model, pass actorlearner.sb3.convert(model)."
        )
    return {
        "options": {**plain(policy.record.options), **policy.blueprint.describe()["options"]},
        "policies": {POLICY: copied(policy.describe() | policy.record.describe())},
        "run": {"env_steps": 0, "episodes": {"count": 0}},
    }


def _write(state: Mapping[str, object], path: Path) -> None:
    with explain_os_error(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        checkpoints.write(path, state)
