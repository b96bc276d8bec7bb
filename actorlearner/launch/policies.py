"""Builds the policy that a run starts with or has saved, and saves one that the user holds."""

import hashlib
import io
import os
import textwrap
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from actorlearner.algorithms import registry
from actorlearner.algorithms.group import Group
from actorlearner.config import imports, loading
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import POLICY_REFERENCES, PolicyConfig
from actorlearner.data.rollout import POLICY
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.description import spell, walk
from actorlearner.errors import UsageError, explain_os_error, suggestion
from actorlearner.launch.plan import Plan
from actorlearner.launch.request import complete
from actorlearner.launch.resolve import resolve
from actorlearner.learner.trainer import Trainer
from actorlearner.policy.blueprint import Blueprint, Origin
from actorlearner.policy.inputs.image import Image
from actorlearner.policy.policy import Policy
from actorlearner.policy.record import Record, SavedPolicy
from actorlearner.processes import hardware
from actorlearner.runs import checkpoints
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.random_state import keeping_random_state


def saved_policy(
    checkpoint: Checkpoint, objects: Mapping[str, object] | None = None, name: str | None = None
) -> Policy:
    """Builds a checkpoint's only policy, or that of this `name`. `objects` are options that have no import path."""
    for key in (objects or {}).keys() - {*POLICY_REFERENCES, "policy_kwargs"}:
        raise UsageError(f"unknown argument {key}.{suggestion(key, POLICY_REFERENCES)}")
    saved = _entry(checkpoint, name)
    with keeping_random_state():
        policy = Policy(Blueprint.rebuild(saved["blueprint"], objects))
    _load(policy, saved["weights"], "the checkpoint")
    policy.duelling = saved["duelling"]
    policy.samples = saved["samples"]
    ended = bool(checkpoint["run"]["episodes"]["count"])
    policy.record = replace(Record.of(checkpoint["options"], saved), saw_episodes_end=ended)
    return policy


def saved_policies(checkpoint: Checkpoint) -> dict[str, Policy]:
    return {name: saved_policy(checkpoint, name=name).eval() for name in checkpoint["policies"]}


def first_policy(plan: Plan, name: str = POLICY) -> Policy:
    config, spaces = plan.config, plan.policy_spaces[name]
    torch.manual_seed(config.run.seed + list(plan.policy_spaces).index(name))
    if plan.checkpoint:
        saved = plan.checkpoint["policies"][name]
        policy = Policy(Blueprint(config.policy, spaces, saved["blueprint"]["origin"], saved["blueprint"]["decisions"]))
        _load(policy, saved["weights"], "the checkpoint")
        policy.samples = saved["samples"]
        return policy
    if config.run.warm_start:
        return _warm_policy(config.policy, spaces, Path(config.run.warm_start), name)
    earlier = _earlier_encoder(config.policy)
    policy = Policy(Blueprint(config.policy, spaces, earlier[0] if earlier else None))
    if earlier:
        assert policy.frontend.frozen
        policy.frontend.frozen.load_state_dict(earlier[1])
    return policy


@keeping_random_state()
def untrained_policy(given: Mapping[str, object]) -> Policy:
    """Returns the policy that a run with these options starts from, as its algorithm sets it up."""
    plan = Plan(*resolve(given, "train"), "train")
    if len(plan.policy_spaces) > 1:
        raise UsageError(f"make_policy makes one policy, but this game has {', '.join(plan.policy_spaces)}.")
    config = plan.config
    plain_torch = replace(config, compute=replace(config.compute, fast=False, precision="fp32"))
    policy = Trainer(plain_torch, first_policy(plan, *plan.policy_spaces), torch.device("cpu"), Group()).policy_copy()
    policy.epsilon.zero_()
    policy.record = replace(policy.record, options=plain(config.options()), parts={})
    return policy


def _warm_policy(config: PolicyConfig, spaces: Spaces, run: Path, name: str) -> Policy:
    path, checkpoint = checkpoints.chosen(run)
    saved = _entry(checkpoint, name if len(checkpoint["policies"]) > 1 else None)
    _require_same_keys(saved, spaces, path)
    earlier = Blueprint.rebuild(saved["blueprint"], {"policy_kwargs": config.policy_kwargs})  # with their secrets
    policy = Policy(earlier.carried_over(config, spaces.telling_apart(earlier.spaces.agent_ids)))
    _load(policy, saved["weights"], f"--warm-start {path}")
    policy.record = Record.of(checkpoint["options"], saved)
    return policy


def _entry(checkpoint: Checkpoint, name: str | None) -> SavedPolicy:
    policies = checkpoint["policies"]
    if name is None and len(policies) > 1:
        raise UsageError(f"the run has the policies {', '.join(policies)}. Pick one with --name, or name= in Python.")
    if name is not None and name not in policies:
        raise UsageError(f"the run has no policy {name!r}, only {', '.join(policies)}.{suggestion(name, policies)}")
    return policies[next(iter(policies)) if name is None else name]


def _earlier_encoder(config: PolicyConfig) -> tuple[Origin, dict[str, object]] | None:
    """Returns how to build the image encoder of the run that --frozen-encoder names, and its weights."""
    if not imports.is_plain_name(where := config.frozen_encoder):
        return None
    if not os.path.exists(where):
        raise UsageError(
            f"--frozen-encoder: there is no run at {where}. For a pretrained model, name a module that loads it, "
            "as examples/frozen_resnet.py does."
        )
    policy = saved_policy(checkpoints.chosen(Path(where))[1])
    theirs = policy.blueprint.config
    for branch in policy.network.get_submodule("towers.0.branches").children() if theirs.policy is None else []:
        for spec, normaliser in zip(policy.specs, policy.inputs, strict=True):
            leaf = spec.leaf
            if isinstance(spec, Image) and branch.keys == [leaf.key]:
                origin = Origin(
                    options=plain(vars(theirs)),
                    encoder=plain(theirs.encoders.get(leaf.key, theirs.encoder)),
                    shape=list(leaf.shape),
                    alone=leaf.key in theirs.encoders or not leaf.path,
                    # The layout and the range of the pixels are those of the env that now gives them.
                    input={name: x for name, x in spec.describe().items() if name not in ("kind", "axes", "peak")},
                )
                return origin, {**normaliser.state_dict(prefix="input."), **branch.state_dict(prefix="branch.")}
    raise UsageError(f"the run in {where} has no encoder of its own for an image, so there is none to freeze.")


def _load(policy: Policy, weights: Mapping[str, object], origin: str) -> None:
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        misfit = textwrap.shorten(str(error), 300)
        raise UsageError(f"{origin} does not fit this network; give the same options and code. {misfit}") from None


def _require_same_keys(saved: SavedPolicy, spaces: Spaces, path: Path) -> None:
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


def starting_from(given: Mapping[str, Any], policy: Policy) -> dict[str, object]:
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


def write_policy(policy: Policy, path: Path) -> None:
    _write(_as_checkpoint(policy, "save_policy takes"), path)


def _as_checkpoint(policy: object, taker: str) -> dict[str, Any]:
    if not isinstance(policy, Policy):
        raise UsageError(
            f"{taker} one of our policies, not a {type(policy).__name__}. "
            "For a Stable-Baselines3 model, pass actorlearner.sb3.convert(model)."
        )
    return {
        "options": {**plain(policy.record.options), **policy.blueprint.describe()["options"]},
        "policies": {POLICY: hardware.on_cpu(policy.describe() | policy.record.describe())},
        "run": {"env_steps": 0, "episodes": {"count": 0}},
    }


def _write(state: Mapping[str, object], path: Path) -> None:
    with explain_os_error(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        checkpoints.write(path, state)
