"""Writes a policy's file, and keeps it only if it acts as the policy does."""

import io
import re
import site
import sysconfig
import traceback
from pathlib import Path

import numpy as np

import actorlearner
from actorlearner.config import imports
from actorlearner.errors import RunFailed, UsageError, explain_os_error
from actorlearner.fast.native.build import BuildError
from actorlearner.policy import resizing
from actorlearner.policy.policy import Policy
from actorlearner.processes import hardware
from actorlearner.runs import files
from actorlearner.tools.export import formats
from actorlearner.tools.export.c.program import Program
from actorlearner.tools.export.c.signature import FIRST_LINE
from actorlearner.tools.export.checking import compare, compare_draws, first_inputs
from actorlearner.tools.export.standalone import Standalone, no_action

_SAMPLES = "It draws its actions at random, since the run found that to play better than the likeliest ones."


def export(policy: Policy, path: Path) -> str:
    """Writes the policy in the format that the suffix of `path` names, and returns a description of the file."""
    if (suffix := path.suffix.lower()) not in (".c", *formats.FORMATS) or path.is_dir():
        raise UsageError(f"--out must name a file that ends in .c, .onnx or .pt2, not {path}.")
    if suffix == ".onnx":
        imports.require_extra("onnx", "an .onnx file, unlike a .pt2 file,", "onnx", "onnxscript", "onnxruntime")
    policy = resizing.naming_every_slot(policy)
    with hardware.computing(1):
        lines = _write_c(policy, path) if suffix == ".c" else _write_traced(policy, path, suffix)
    return "\n".join([f"Wrote {path} ({path.stat().st_size / 1e3:,.0f} kB)", *lines])


def _write_c(policy: Policy, path: Path) -> list[str]:
    header = path.with_suffix(".h")
    with explain_os_error(f"read {header}"):
        if header.exists() and FIRST_LINE.encode() not in header.read_bytes():
            raise UsageError(f"{header} is no export's header, and would be replaced. Give --out another name.")
    program = Program(policy, path.stem, policy.samples)
    likeliest = Program(policy, path.stem, samples=False) if policy.samples else program  # can be compared one by one
    try:
        verdict = compare(Standalone(policy), likeliest.compiled())
        if policy.samples:
            compare_draws(Standalone(policy), program.compiled())
    except BuildError as error:
        verdict = f"It was not checked, since {error}. CC names the compiler."
    except RunFailed as error:
        raise RunFailed(f"{path} was not written, because {error}.") from None
    with explain_os_error(f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write_text(header, program.header)
        files.write_text(path, program.source)
    return [f"  {program.signature.act};", f"{header} describes the arguments.", *[_SAMPLES] * policy.samples, verdict]


def _write_traced(policy: Policy, path: Path, suffix: str) -> list[str]:
    module = Standalone(policy)
    example = first_inputs(module, 3, np.random.default_rng(0))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as file, formats.silence():
            data, run = _traced(module, example, suffix)
            verdict = compare(module, run)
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
    lines += [_SAMPLES] * policy.samples
    markers = dict.fromkeys(str(no_action(space)).replace("nan", "NaN") for space in module.parts.values())
    lines.append(f"For a row that has a NaN, or is otherwise unfit to act on, it gives {' or '.join(markers)}.")
    if module.state_size:
        lines.append("Start state at zeros, pass next_state back in, and zero an env's row when its episode starts.")
    return [*lines, verdict]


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
