"""Puts a policy's source and header together, and runs them if there is a compiler."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import nn

from actorlearner.errors import RunFailed, UsageError
from actorlearner.fast.native.build import BuildError
from actorlearner.policy.custom import CustomHead
from actorlearner.policy.encoders import CNN
from actorlearner.policy.network import Branch, Network, Tower
from actorlearner.policy.policy import Policy
from actorlearner.tools.export.c import network
from actorlearner.tools.export.c.actions import Chooser
from actorlearner.tools.export.c.code import DTYPES, Code
from actorlearner.tools.export.c.inputs import Inputs
from actorlearner.tools.export.c.signature import Argument, Signature
from actorlearner.tools.export.formats import Runner

_KINDS = ("table", "categories", "image", "entities", "set")
_FAST_MATH = """#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "Compile this file without -ffast-math, which would drop its checks for NaN."
#endif"""


class Program:
    def __init__(self, policy: Policy, stem: str, samples: bool) -> None:
        if reason := next(_obstacles(policy), None):
            raise UsageError(f"a .c file cannot hold {reason}. Export the policy as .onnx or .pt2.")
        net, code = policy.network, Code()
        tower = net.get_submodule("towers.0")
        assert isinstance(net, Network) and isinstance(tower, Tower)
        self._policy = policy
        self.signature = signature = Signature(stem)
        self._inputs = inputs = Inputs(policy, code, signature)
        used = inputs.memory + 2 * samples
        self._state = Argument("state", "float", (used or 1,), _state_meaning(inputs.memory, samples), is_written=True)
        signature.add(self._state)
        if used:
            inputs.refuse("!isfinite(state[i])", "NOT_A_NUMBER", used)
        else:
            code.add("(void)state;")
        features = network.features(code, tower, inputs, {spec.leaf.key: spec.shape for spec in policy.specs})
        chooser = Chooser(policy, code, inputs)
        chooser.choose(net, features, samples)
        self._outputs = [chooser.give(signature, path) for path in policy.spaces.actions.parts]

        self.header = signature.header(code.stack_bytes)
        forget = f"for (int i = 0; i < {inputs.memory}; i++) state[i] = 0.0f;" if inputs.memory else "(void)state;"
        act = "\n".join([f"{signature.act} {{", *code.lines, "    return 0;", "}"])
        reset = f"{signature.reset} {{\n    {forget}\n}}\n"
        # The source repeats the header, so that either file may be renamed.
        self.source = "\n\n".join([self.header.strip(), "#include <math.h>", _FAST_MATH, code.preamble(), act, reset])

    def compiled(self) -> Runner:
        """Returns a function that takes and gives batches as the other formats do, or raises a BuildError."""
        compiler = shlex.split(os.environ.get("CC") or "cc")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            Path(folder, "policy.c").write_text(self.source, "utf-8")
            words = [*compiler, "-std=c99", "-O2", "-shared", "-fPIC", "policy.c", "-o", "policy.so", "-lm"]
            try:
                subprocess.run(words, cwd=folder, capture_output=True, text=True, check=True)
                self._act = ctypes.CDLL(str(Path(folder, "policy.so")))[f"{self.signature.prefix}_act"]
            except (OSError, subprocess.CalledProcessError) as error:  # as a compiler for another machine gives
                cause = str(getattr(error, "stderr", None) or error).strip().splitlines()[0][:200]
                raise BuildError(f"{compiler[0]} cannot build it for this machine ({cause})") from None
        return self._run

    def _run(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        count, policy, memory = len(inputs[0]), self._policy, self._inputs.memory
        # The other formats hold the critic's half of the core's state too, before the last action.
        acting = policy.network.acting_state_size
        columns = np.r_[:acting, policy.state_size : policy.state_size + memory - acting]
        state = np.zeros((count, self._state.size), np.float32)
        state[:, -1] = np.arange(count)  # a seed for each row, if that is what the last entry is
        if memory:
            state[:, :memory] = inputs[-1][:, columns]
        actions = [np.zeros((count, *(each.shape or ())), DTYPES[each.kind]) for each in self._outputs]
        for row in range(count):
            given = zip(self._inputs.arguments.values(), inputs, strict=False)
            arguments = [value for argument, batch in given for value in _passed(argument, batch[row])]
            if error := self._act(*arguments, *(each[row : row + 1].ctypes for each in (state, *actions))):
                raise RunFailed(f"it returns the code {error} for a proper input")
        if not memory:
            return actions
        after = np.zeros_like(inputs[-1])
        after[:, columns] = state[:, :memory]
        return [*actions, after]


def _passed(argument: Argument, value: np.ndarray) -> list[object]:
    """Returns what ctypes takes for one row of an input."""
    if argument.shape is None:
        return [np.ctypeslib.as_ctypes_type(DTYPES[argument.kind])(value.item())]
    value = value[value[:, -1] > 0, :-1] if argument.rows else value
    return [np.ascontiguousarray(value, DTYPES[argument.kind]).ctypes, *([len(value)] if argument.rows else [])]


def _state_meaning(memory: int, samples: bool) -> str:
    if not (memory or samples):
        return "is not used, and may be a null pointer."
    seed = " The policy draws its actions at random, and the last entry is the seed: a whole number below 16,777,216."
    return f"starts as zeros, and is kept from call to call. Each env needs its own.{seed * samples}"


def _obstacles(policy: Policy) -> Iterator[str]:
    """Yields the parts of a policy for which there is no C."""
    config = policy.blueprint.config
    own = {
        "--transforms": config.transforms,
        "--frozen-encoder": policy.frontend.frozen is not None,
        "a network of your own (--policy)": not isinstance(policy.network, Network),
        "a distribution of your own (--distribution)": isinstance(policy.head, CustomHead),
    }
    yield from (name for name, is_used in own.items() if is_used)
    acted_on = (spec for spec in policy.specs if not spec.leaf.critic_only)
    yield from (f"{spec.leaf.name}, which is read as {spec.name}" for spec in acted_on if spec.name not in _KINDS)
    for branch in policy.network.get_submodule("towers.0").modules():
        if isinstance(branch, Branch) and branch.kind == "own":
            yield "an encoder of your own (--encoder)"
        if isinstance(branch, CNN) and any(isinstance(each, nn.MaxPool2d) for each in branch.convolutions):
            yield "a CNN that pools, as resnet does, and as the others do for a large image"
