"""Writes the C that checks a policy's inputs, and turns them into the floats that its network takes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
from torch import nn

from actorlearner.data.spaces import AGENT
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.description import spell
from actorlearner.data.spaces.observations import FAR, MASK, Leaf
from actorlearner.data.spaces.storage.sequence import SequenceLeaf
from actorlearner.policy.feedback import REWARD
from actorlearner.policy.inputs.entities import NormalisedEntities
from actorlearner.policy.inputs.set import Rows
from actorlearner.policy.normalisers import Normalised
from actorlearner.policy.policy import Policy
from actorlearner.tools.export.c.code import Code, Vector, literal, offset
from actorlearner.tools.export.c.signature import Argument, Signature


class Inputs:
    """Adds an argument for each input, and the checks that come before anything is computed."""

    def __init__(self, policy: Policy, code: Code, signature: Signature) -> None:
        self._policy = policy
        self._code = code
        self._signature = signature
        self._given = {leaf.key: leaf for leaf in policy.spaces.actor_leaves}
        self._read = {leaf.key: leaf for leaf in policy.leaves}
        self._flat: dict[str, Vector] = {}
        self.arguments: dict[str, Argument] = {}  # by key
        self.remembered: dict[str, int] = {}  # where the last action lies in the state, by the key of its leaf
        self.memory = policy.network.acting_state_size  # floats of the state that are cleared between episodes
        for leaf in policy.feedback_leaves:
            if leaf.key != REWARD:
                self.remembered[leaf.key] = self.memory
                self.memory += leaf.shape[0]

        mask = signature.name(MASK)
        for leaf in self._given.values():
            self._observation(leaf)
        actions = policy.spaces.actions
        if policy.spaces.mask:
            meaning = "not 0 for what is legal, with an entry for each value of each discrete choice, in their order."
            self._add(MASK, Argument(mask, "unsigned char", (actions.logits,), meaning))
            for choice, size in zip(actions.choices, actions.sizes, strict=True):
                self.refuse(f"!any({offset(mask, choice.start)}, {size})", "NOTHING_LEGAL")
        if agents := policy.spaces.agent_ids:
            meaning = f"who moves: {', '.join(f'{number} for {name!r}' for number, name in enumerate(agents))}."
            self._add(AGENT, Argument("agent", "int", None, meaning))
            self.refuse(f"agent < 0 || agent >= {len(agents)}", "OUTSIDE")
        if REWARD in policy.input_of:
            self._add(REWARD, Argument("reward", "float", None, "came with the observation; 0 at an episode's start."))
            self.refuse("!isfinite(reward)", "NOT_A_NUMBER")

    def refuse(self, condition: str, error: str, over: int | str = 0) -> None:
        """Returns an error's code if the condition holds, or holds for any `i` below `over`."""
        with self._code.block(f"for (int i = 0; i < {over}; i++)") if over else nullcontext():
            self._code.add(f"if ({condition}) return {self._signature.macro(error)};")

    def _add(self, key: str, argument: Argument) -> Argument:
        self.arguments[key] = self._signature.add(argument)
        return argument

    def _observation(self, leaf: Leaf) -> None:
        code, normaliser = self._code, self._normaliser(leaf.key)
        name = self._signature.name("observation", *leaf.path)
        if self._read[leaf.key].sizes:
            low, high = np.array(leaf.starts), np.add(leaf.starts, leaf.sizes) - 1
            self._add(leaf.key, Argument(name, "int", leaf.shape, f"{leaf.name}, {span(low, high)}."))
            outside = f"{name}[i] < {code.each('first', low, 'int')} || {name}[i] > {code.each('last', high, 'int')}"
            self.refuse(outside, "OUTSIDE", len(low))
            return
        has_origin = isinstance(normaliser, Normalised) and normaliser.origin is not None and normaliser.origin.any()
        is_bytes = self._read[leaf.key].axes and leaf.dtype in (bool, np.uint8)
        kind = "double" if has_origin else "unsigned char" if is_bytes else "float"
        low, high = (np.broadcast_to(side, leaf.shape) for side in (leaf.low, leaf.high))
        if isinstance(leaf, SequenceLeaf):
            low, high = low[0, :-1], high[0, :-1]
            self._signature.name(name, "row")  # which the header has a size for
            rows = Argument(self._signature.name(name, "count"), "int", None, "how many entities there are.")
            meaning = f"{leaf.name}, with a row for each entity, whose columns are: {'; '.join(_columns(leaf))}."
            argument = self._add(leaf.key, Argument(name, kind, low.shape, meaning, rows=rows))
            most = self._policy.picks.nameable(leaf.key) or 2**30 // argument.size
            self.refuse(f"{rows} < 0 || {rows} > {most}", "OUTSIDE")
            total, index = f"{rows} * {argument.size}", f"i % {argument.size}"
        else:
            is_set = isinstance(self._policy.input_of[leaf.key], Rows)
            meaning = f"{leaf.name}, as the env gives it.{' A row of zeros is padding.' * is_set}"
            argument = self._add(leaf.key, Argument(name, kind, leaf.shape, meaning))
            total, index = str(argument.size), "i"
            if (most := self._policy.picks.nameable(leaf.key) or 0) and (spare := leaf.shape[0] - most) > 0:
                self.refuse(f"{name}[{most * leaf.shape[1]} + i] != 0", "OUTSIDE", spare * leaf.shape[1])
        if not is_bytes:
            ends = (np.where(np.isinf(side), side, 0) for side in (low, high) if np.isinf(side).any())
            allowed = "".join(f" && {name}[i] != {code.each('bound', end, kind, index)}" for end in ends)
            self.refuse(f"!isfinite({name}[i]){allowed}", "NOT_A_NUMBER", total)

    def _normaliser(self, key: str) -> nn.Module:
        normaliser = self._policy.input_of[key]
        return normaliser.entities if isinstance(normaliser, Rows) else normaliser

    def flat(self, key: str) -> Vector:
        """Returns the floats of a leaf that has no entities."""
        if key not in self._flat:
            self._flat[key] = self._made_flat(key)
        return self._flat[key]

    def _made_flat(self, key: str) -> Vector:
        code, leaf = self._code, self._read[key]
        x = code.array("x", math.prod(self._policy.input_of[key].shape))
        if key == AGENT:
            code.add(f"one_hot((float)agent, {x.size}, {x});")
            return x
        source = self.arguments[key].name if key in self.arguments else "state"
        first = self.remembered.get(key, 0)
        if leaf.sizes:
            for entry, (size, start) in enumerate(zip(leaf.sizes, leaf.starts, strict=True)):
                value = f"{source}[{first + entry}]" + f" - {start}" * bool(start)
                code.add(f"one_hot((float)({value}), {size}, {offset(x, sum(leaf.sizes[:entry]))});")
        elif key == REWARD:
            self._normalise(key, source, x)
        else:
            index = _channels_last(self._given[key]) if leaf.axes else offset("i", first)
            self._normalise(key, f"{source}[{index}]", x)
        return x

    @contextmanager
    def each_entity(self, key: str, most: int | None = None) -> Iterator[Vector]:
        """Loops over the entities that are present, with their index in `row`, and gives the floats of one."""
        code, argument = self._code, self.arguments[key]
        assert argument.shape
        width, rows = argument.shape[-1], argument.rows or argument.shape[0]
        with code.block(f"for (int row = 0; row < {rows}{f' && row < {most}' * bool(most)}; row++)"):
            value = f"{argument}[row * {width} + i]"
            if not argument.rows:
                code.add("int present = 0;")
                code.loop(width, f"present |= {value} != 0;")
                code.add("if (!present) continue;")
            self._normalise(key, value, x := code.array("x", width))
            yield x

    def _normalise(self, key: str, value: str, x: Vector) -> None:
        """Fills `x` from an expression for the raw value that belongs at `i`."""
        code, normaliser = self._code, self._normaliser(key)
        kind = self.arguments[key].kind if key in self.arguments else "float"
        if not isinstance(normaliser, Normalised):
            value = f"(float){value}" if kind != "float" else value
            if key in self._policy.frontend.arrange.capped:
                value = f"(isinf({value}) ? copysignf({literal(FAR)}, {value}) : {value})"
            factor = self._policy.input_of[key].factor
            code.loop(x.size, f"{x}[i] = {value}{f' * {literal(factor)}' * (factor != 1)};")
            return

        kept = as_array(normaliser.as_given) if isinstance(normaliser, NormalisedEntities) else False

        def each(word: str, if_kept: float, kind: str = "float") -> str:
            values = np.broadcast_to(as_array(getattr(normaliser, word)), normaliser.shape)
            return code.each(word, np.where(kept, if_kept, values).ravel()[: x.size], kind)

        value = f"({value} - {each('origin', 0, kind)})" if kind == "double" else value
        value = f"({'(float)' * (kind != 'float')}{value} - {each('mean', 0)}) * {each('scale', 1)}"
        code.loop(x.size, f"{x}[i] = clip({value}, {literal(-normaliser.limit)}, {literal(normaliser.limit)});")


def _channels_last(leaf: Leaf) -> str:
    """Returns where entry `i` of an image whose channels come last lies in the image as the env gives it."""
    if leaf.axes not in ("CHW", "SHWC"):
        return "i"
    planes, height, width, depth = (*leaf.shape, 1)[:4]
    return f"(i / {depth} % {planes} * {height * width} + i / {planes * depth}) * {depth} + i % {depth}"


def _columns(leaf: SequenceLeaf) -> Iterator[str]:
    start = 0
    for part in leaf.parts:
        size = sum(part.sizes) or math.prod(part.shape)
        place = f"{start} to {start + size - 1}" if size > 1 else str(start)
        yield f"{place} for {spell('entity', part.path)}{', one-hot' * bool(part.sizes)}"
        start += size


def span(low: np.ndarray, high: np.ndarray) -> str:
    """Says in words what values lie between two bounds."""
    low, high = (side.flat[0] if (side == side.flat[0]).all() else side.ravel() for side in (low, high))
    return f"from {low!s} to {high!s}".replace("\n", "")
