"""Writes the C that turns a network's features into an action inside the env's space."""

import math

import numpy as np
from gymnasium import spaces

from actorlearner.data.spaces.description import Path, spell
from actorlearner.data.spaces.observations import MASK
from actorlearner.policy.feedback import LAST
from actorlearner.policy.heads import (
    LARGEST_OUTPUT,
    LOG_STD_RANGE,
    EpsilonGreedy,
    JointEpsilonGreedy,
    SquashedGaussian,
)
from actorlearner.policy.network import Network
from actorlearner.policy.picks import Pointer
from actorlearner.policy.policy import Policy
from actorlearner.tools.export.c import network
from actorlearner.tools.export.c.code import DTYPES, Code, Vector, comment, literal, offset
from actorlearner.tools.export.c.inputs import Inputs, span
from actorlearner.tools.export.c.signature import Argument, Signature

_FAR = 256  # half ranges from zero, beyond which a float keeps too little of an action


class Chooser:
    """Holds the head's inputs in `scores`. Those of continuous values become the action itself, from -1 to 1."""

    def __init__(self, policy: Policy, code: Code, inputs: Inputs) -> None:
        self._policy = policy
        self._code = code
        self._inputs = inputs
        self._head = policy.head
        self._actions = policy.spaces.actions
        self._extras: list[Vector] = []  # of each pick: what its entities add to the parts that depend on it

    def choose(self, net: Network, features: Vector, samples: bool) -> None:
        code, head, actions = self._code, self._head, self._actions
        code.add("", comment("Chooses the action."))
        self._scores = scores = code.array("scores", head.outputs, zeroed=True)
        if len(net.output.weight) > 1:  # a lone strict pick leaves the output layer only the value
            own = network.dense(code, net.output.weight[:-1], net.output.bias[:-1], features)
            code.loop(own.size, f"{scores}[{self._place_of_own()}] = {own}[i];")
        if actions.sizes:
            self._legal = code.array("legal", actions.logits, "unsigned char")
            code.loop(actions.logits, f"{self._legal}[i] = {self._given_mask('i')};")
            self._chosen = code.array("chosen", len(actions.sizes), "int")
        for pick, pointer in zip(self._policy.picks.decided, net.pointers, strict=True):
            assert isinstance(pointer, Pointer)
            self._point(pointer, features, pick["key"], actions.choices[pick["choice"]])
        largest = literal(LARGEST_OUTPUT)
        code.loop(scores.size, f"{scores}[i] = isnan({scores}[i]) ? 0.0f : clip({scores}[i], -{largest}, {largest});")

        explores = samples and isinstance(head, EpsilonGreedy | SquashedGaussian) and bool(self._policy.epsilon)
        if explores or (samples and not isinstance(head, EpsilonGreedy)):
            code.add(f"unsigned long long seed = next_seed({offset('state', self._inputs.memory)});")
            self._add_noise()
        if isinstance(head, SquashedGaussian):
            code.loop(actions.continuous, f"{scores}[i] = tanhf({scores}[i]);")
        if self._extras:
            self._settle_picks()
        if explores:
            with code.block(f"if (uniform(&seed) < {literal(self._policy.epsilon.item())})"):
                code.loop(scores.size, f"{scores}[i] = 2.0f * uniform(&seed) - 1.0f;")
        if isinstance(head, JointEpsilonGreedy):
            self._choose_jointly(head)
        else:
            for choice in range(len(actions.sizes)):
                self._take_best(choice)
        self._remember()

    def _given_mask(self, index: str) -> str:
        return f"{self._inputs.arguments[MASK]}[{index}]" if MASK in self._inputs.arguments else "1"

    def _place_of_own(self) -> str:
        """Returns where the network's own output `i` lies among the scores. A strict pick has none."""
        picks = self._policy.picks
        if not picks.is_strict:
            return "i"
        pointed = [np.r_[self._actions.choices[pick["choice"]]] for pick in picks.decided]
        places = np.delete(np.arange(self._head.outputs), np.concatenate(pointed))
        return self._code.each("places", places, "int")

    def _point(self, pointer: Pointer, features: Vector, key: str, place: slice) -> None:
        code, picks, size = self._code, self._policy.picks, place.stop - place.start
        context = network.dense(code, pointer.context.weight, pointer.context.bias, features)
        if picks.extra:
            self._extras.append(code.array("extra", size * picks.extra, zeroed=True))
        if picks.is_strict:
            there = code.array("there", size, "unsigned char", zeroed=True)
        with self._inputs.each_entity(key, size) as x:
            y = network.layers(code, pointer.scores, code.joined([x, context]))
            code.add(f"{self._scores}[{offset('row', place.start)}] += {y}[0];")
            if picks.extra:
                code.add(f"copy({y} + 1, {picks.extra}, {self._extras[-1]} + row * {picks.extra});")
            if picks.is_strict:
                code.add(f"{there}[row] = {self._given_mask(offset('row', place.start))};")
        if picks.is_strict:
            with code.block(f"if (any({there}, {size}))"):
                code.loop(size, f"{self._legal}[{offset('i', place.start)}] = {there}[i];")

    def _add_noise(self) -> None:
        code, head, scores = self._code, self._head, self._scores
        logits, continuous = self._actions.logits, self._actions.continuous
        if isinstance(head, SquashedGaussian):
            bounds = ", ".join(map(literal, LOG_STD_RANGE))
            log_std = f"clip({scores}[{continuous} + i] + {literal(head.log_std_offset)}, {bounds})"
            code.loop(continuous, f"{scores}[i] += expf({log_std}) * normal(&seed);")
        elif not isinstance(head, EpsilonGreedy) and logits:
            code.loop(logits, f"{scores}[i] -= logf(-logf(uniform(&seed)));")
        if head.log_std is not None:
            deviation = code.each("deviation", head.log_std.clamp(*LOG_STD_RANGE).exp().numpy(force=True))
            code.loop(continuous, f"{scores}[{offset('i', logits)}] += {deviation} * normal(&seed);")

    def _settle_picks(self) -> None:
        """Makes the picks in order, and lets each move the scores of what depends on it."""
        code, picks = self._code, self._policy.picks
        extra, own = picks.extra, picks.own
        earlier = code.array("earlier", extra, zeroed=True)
        for number, (pick, size, extras) in enumerate(zip(picks.decided, picks.sizes, self._extras, strict=True)):
            if number:
                score = f"{self._scores}[{offset('row', self._actions.choices[pick['choice']].start)}]"
                product = f"{extras}[row * {extra} + {own} + i] * {earlier}[{own} + i]"
                with code.block(f"for (int row = 0; row < {size}; row++)"):
                    code.loop(extra - own, f"{score} += {product} / {literal(math.sqrt(extra - own))};")
            self._take_best(pick["choice"])
            code.loop(extra, f"{earlier}[i] += {extras}[{self._chosen}[{pick['choice']}] * {extra} + i];")
        if own:
            code.loop(own, f"{self._scores}[{self._place_of_own()}] += {earlier}[i];")

    def _take_best(self, choice: int) -> None:
        start, size = self._actions.choices[choice].start, self._actions.sizes[choice]
        among = f"{offset(self._scores, start)}, {offset(self._legal, start)}, {size}"
        self._code.add(f"{self._chosen}[{choice}] = best({among});")

    def _choose_jointly(self, head: JointEpsilonGreedy) -> None:
        code = self._code
        legal = code.array("legal", head.outputs, "unsigned char")
        parts = zip(head.strides.tolist(), self._actions.sizes, self._actions.choices, strict=True)
        each = (f"{self._legal}[{choice.start} + i / {stride} % {size}]" for stride, size, choice in parts)
        code.loop(legal.size, f"{legal}[i] = {' && '.join(each)};")
        code.add(f"int combination = best({self._scores}, {legal}, {legal.size});")
        for choice, (stride, size) in enumerate(zip(head.strides.tolist(), self._actions.sizes, strict=True)):
            code.add(f"{self._chosen}[{choice}] = combination / {stride} % {size};")

    def _remember(self) -> None:
        actions, places = self._actions, self._inputs.remembered
        if (start := places.get(LAST["discrete"])) is not None:
            self._code.loop(len(actions.sizes), f"state[{start} + i] = (float)({self._chosen}[i] + 1);")
        if (start := places.get(LAST["continuous"])) is not None:
            value = f"{self._scores}[{offset('i', actions.logits)}]"
            self._code.loop(actions.continuous, f"state[{start} + i] = clip({value}, -1.0f, 1.0f);")

    def give(self, signature: Signature, path: Path) -> Argument:
        """Adds the argument for one part of the action, and fills it."""
        code, actions = self._code, self._actions
        space, first = actions.parts[path], actions.columns[path].start
        name, meaning = signature.name("action", *path), spell("action", path)
        if not isinstance(space, spaces.Box):
            low = np.broadcast_to(getattr(space, "start", 0), space.shape).ravel()
            meaning = f"gets {meaning}, {span(low, low + actions.sizes[actions.columns[path]] - 1)}."
            code.loop(len(low), f"{name}[i] = {self._chosen}[{offset('i', first)}] + {code.each('first', low, 'int')};")
            return signature.add(Argument(name, "int", space.shape, meaning, is_written=True))

        centre, half_range = actions.affine[path]
        is_far = not np.can_cast(space.dtype, np.float32) and (np.abs(centre) > _FAR * half_range).any()
        kind, f = ("double", "") if is_far else ("float", "f")
        value = f"({kind}){self._scores}[{offset('i', actions.logits + first)}]"
        value = f"{code.each('centre', centre, kind)} + {code.each('half_range', half_range, kind)} * {value}"
        value = value if np.issubdtype(space.dtype, np.floating) else f"rint{f}({value})"
        least, most = (code.each("bound", side, kind) for side in _inside(space, kind))
        code.loop(centre.size, f"{name}[i] = fmin{f}(fmax{f}({value}, {least}), {most});")
        meaning = f"gets {meaning}, {span(space.low, space.high)}."
        return signature.add(Argument(name, kind, space.shape, meaning, is_written=True))


def _inside(space: spaces.Box, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the bounds of a Box in a C type, rounded inwards."""
    with np.errstate(over="ignore"):
        low, high = (side.astype(DTYPES[kind]) for side in (space.low, space.high))
    low = np.where(low < space.low, np.nextafter(low, high), low)
    return low, np.where(high > space.high, np.nextafter(high, low), high)
