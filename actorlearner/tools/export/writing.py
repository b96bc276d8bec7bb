"""Writes a policy's file, and keeps it only if it acts as the policy does."""

import io
import re
import site
import sysconfig
import traceback
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import torch

import actorlearner
from actorlearner.config import imports
from actorlearner.data.spaces.observations import MASK, key_of, nested, sample_observations
from actorlearner.errors import RunFailed, UsageError
from actorlearner.policy import resizing
from actorlearner.policy.policy import Policy
from actorlearner.processes import hardware
from actorlearner.runs import files
from actorlearner.tools.export import formats
from actorlearner.tools.export.standalone import Standalone, no_action

BATCHES = (1, 7)
STEPS = 13
# Rounding in a deep network stays far below this share of a value's size, and a fault goes far above it.
_TOLERANCE = 1e-3
_DRAWS = 1000  # of each observation, to compare two ways of sampling


def export(policy: Policy, path: Path) -> str:
    """Writes the policy in the format that the suffix of `path` names, and returns a description of the file."""
    if (suffix := path.suffix.lower()) not in formats.FORMATS or path.is_dir():
        raise UsageError(f"--out must name a file that ends in .onnx or .pt2, not {path}.")
    if suffix == ".onnx":
        imports.require_extra("onnx", "an .onnx file, unlike a .pt2 file,", "onnx", "onnxscript", "onnxruntime")
    policy = resizing.naming_every_slot(policy)
    module = Standalone(policy)
    example = first_inputs(module, 3, np.random.default_rng(0))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file, formats.silence(), hardware.computing(1):
            data, run = _traced(module, example, suffix)
            largest, ties = compare(module, run)
            if policy.samples:  # only the likeliest actions can be compared one by one
                module = Standalone(policy, samples=True)
                data, run = _traced(module, example, suffix)
                compare_draws(module, run)
            file.write(data)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror or error}.") from None
    except RunFailed as error:
        raise RunFailed(
            f"{path} was not written, because {error}. A network or transform of your own must give the same "
            "result for the same input, and compute it with torch alone."
        ) from None
    except Exception as error:  # tracers, converters and runtimes share no class of error
        raise UsageError(_untraceable(error, path)) from None
    rows = [("input", *each) for each in zip(module.inputs, example, strict=True)]
    rows += [("output", *each) for each in zip(module.outputs, run(example), strict=True)]
    width = max(len(name) for _, name, _ in rows)
    lines = [f"  {side:6}  {name:{width}}  {x.dtype!s:7}  {_shape(x)}" for side, name, x in rows]
    lines += dict.fromkeys(leaf.padding for leaf in policy.spaces.actor_leaves if leaf.is_padded)
    if agents := policy.spaces.agent_ids:
        lines.append(f"The agent is {', '.join(f'{number} for {name}' for number, name in enumerate(agents))}.")
    if module.sees_reward:
        lines.append("The reward is the one that came with the observation, and 0 at an episode's start.")
    if policy.samples:
        lines.append("It draws its actions at random, since the run found that to play better than the likeliest ones.")
    markers = dict.fromkeys(str(no_action(space)).replace("nan", "NaN") for space in module.parts.values())
    lines.append(f"For a row that has a NaN, or is otherwise unfit to act on, it gives {' or '.join(markers)}.")
    if module.state_size:
        lines.append("Start state at zeros, pass next_state back in, and zero an env's row when its episode starts.")
    found = f"differ by at most {largest:.1e}" if largest else "are the same"
    lines.append(
        f"On {sum(BATCHES) * STEPS} random observations its {'likeliest ' * policy.samples}"
        f"actions and the policy's {found}{', but for one choice' if ties else ''}."
    )
    return "\n".join([f"Wrote {path} ({path.stat().st_size / 1e3:,.0f} kB)", *lines])


def _traced(module: Standalone, example: list[np.ndarray], suffix: str) -> tuple[bytes, formats.Runner]:
    """Returns the bytes of a module's file, and a function that runs them."""
    write, read = formats.FORMATS[suffix]
    write(formats.trace(module, example), module, file := io.BytesIO())
    return file.getvalue(), read(file.getvalue())


def _shape(array: np.ndarray) -> str:
    return f"[{', '.join(['batch', *map(str, array.shape[1:])])}]"


def _untraceable(error: BaseException, path: Path) -> str:
    chain = [error]
    while cause := chain[-1].__cause__:
        chain.append(cause)
    reason = re.sub(r"\x1b\[\d+m", "", str(chain[-1])).strip().partition("\n")[0][:300]
    libraries = (*site.getsitepackages(), sysconfig.get_path("stdlib"), *actorlearner.__path__)
    frames = [frame for each in chain for frame in traceback.extract_tb(each.__traceback__)]
    frames = [frame for frame in frames if frame.line and not frame.filename.startswith(libraries)]
    where = f"\n  {frames[-1].filename}, line {frames[-1].lineno}: {frames[-1].line}" if frames else ""
    other = " A .pt2 file takes more operations than ONNX does." if path.suffix.lower() == ".onnx" else ""
    return (
        f"the policy cannot be exported: {reason}{where}\nA network or transform of your own must be torch operations "
        f"alone: no NumPy, no .item(), no `if` on a tensor's values or on the batch size, and x.shape[0] in place of "
        f"len(x).{other}"
    )


def first_inputs(module: Standalone, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns random observations, masks and agents, and the initial state."""
    return _inputs(module, _observations(module.policy, count, rng), count, rng)


def _observations(policy: Policy, count: int, rng: np.random.Generator) -> object:
    """Returns a random batch, with no more entities than an action can name."""
    leaves = []
    for leaf in policy.spaces.actor_leaves:
        most = policy.picks.nameable(key_of(leaf.path))
        leaves.append(leaf.with_at_most(most) if most else leaf)
    return sample_observations(leaves, count, rng)


def _inputs(module: Standalone, obs: object, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    known = module.policy.spaces
    inputs = [leaf.check(leaf.pick(obs), (count,)).astype(leaf.dtype) for leaf in known.actor_leaves]
    if known.mask:
        inputs.append(rng.random((count, known.actions.logits)) < 0.5)
        for choice in known.actions.choices:
            inputs[-1][np.arange(count), rng.integers(choice.start, choice.stop, count)] = True
    if known.agent_ids:
        inputs.append(rng.integers(len(known.agent_ids), size=count))
    if module.sees_reward:
        inputs.append(np.zeros(count, np.float32))
    return inputs + [np.zeros((count, module.state_size), np.float32)] * bool(module.state_size)


def compare(module: Standalone, run: formats.Runner) -> tuple[float, int]:
    """Plays random observations through a written file and through `predict`, and compares the two.

    Returns the largest difference in a real-valued action, and how many discrete ones differ, as a near tie may.
    """
    policy = module.policy
    rng = np.random.default_rng(0)
    largest = 0.0
    ties = 0
    for count in BATCHES:
        state = None
        results = list[np.ndarray]()
        for step in range(STEPS):
            obs = _observations(policy, count, rng)
            inputs = _inputs(module, obs, count, rng)
            fresh = rng.random(count) < 0.2
            if step and module.state_size:
                inputs[-1] = results[-1] * ~fresh[:, None]
            if step and module.sees_reward:
                inputs[-2] = rng.standard_normal(count, np.float32) * ~fresh
            actions, state = policy.predict(obs, state, fresh | (not step), True, *_other_arguments(module, inputs))
            results = list(run(inputs))
            pairs = [(reduce(getitem, path, actions), got) for path, got in zip(module.parts, results, strict=False)]
            if state:
                _difference("next_state", state[0], results[-1][:, : policy.state_size])
            for name, (wanted, got) in zip(module.outputs, pairs, strict=False):
                if wanted.dtype.kind == "f":
                    largest = max(largest, _difference(name, wanted, got))
                elif (ties := ties + int((wanted != got).sum())) > 1:
                    raise RunFailed(f"its {name} is not the one that `predict` chooses")
    return largest, ties


def compare_draws(module: Standalone, run: formats.Runner) -> None:
    """Requires that a file which samples draws its actions as often as `predict` does, as far as chance tells."""
    rng = np.random.default_rng(0)
    leaves = module.policy.spaces.actor_leaves
    obs = _observations(module.policy, 1, rng)
    inputs = _inputs(module, obs, 1, rng)
    count = int(np.clip(2**24 // sum(each.size for each in inputs), 100, _DRAWS))
    inputs = [each.repeat(count, 0) for each in inputs]
    batch = nested((leaf.path, [leaf.pick(obs)[0]] * count) for leaf in leaves)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        actions = module.policy.predict(batch, None, True, False, *_other_arguments(module, inputs))[0]
        results = run(inputs)
    for name, path, got in zip(module.outputs, module.parts, results, strict=False):
        both = np.stack([reduce(getitem, path, actions), got]).astype(float)
        edges = np.quantile(both, [0.1, 0.3, 0.5, 0.7, 0.9], axis=(0, 1))
        slack = _TOLERANCE * np.abs(both).max(initial=1) * (got.dtype.kind == "f")
        wanted, found = (both[:, None] <= edges[:, None] + slack).mean(2)
        # This is seven standard errors or more, which chance does not reach.
        if not np.abs(wanted - found).max(initial=0) < 5 / count**0.5:
            raise RunFailed(f"its {name} is not drawn as `predict` draws it")


def _other_arguments(module: Standalone, inputs: list[np.ndarray]) -> tuple[object, object, object]:
    """Returns the mask, the agents and the reward among a file's inputs, as `predict` takes them."""
    named, agents = dict(zip(module.inputs, inputs, strict=True)), module.policy.spaces.agent_ids
    return named.get(MASK), [agents[number] for number in named["agent"]] if agents else None, named.get("reward")


def _difference(name: str, wanted: np.ndarray, got: np.ndarray) -> float:
    difference = float(np.abs(wanted - got).max(initial=0))
    if not difference <= _TOLERANCE * np.abs(wanted).max(initial=1):
        raise RunFailed(f"its {name} differs from that of `predict` by {difference:.2g}")
    return difference
