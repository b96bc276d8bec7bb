"""Lets a choice of an action be the index of an entity, by scoring each entity alike (Vinyals et al. 2015).

A strict pick is one that --picks names. Any other choice beside a set only may be a pick, so its entities' scores are
added to logits of its own.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces.actions import Actions
from actorlearner.errors import EnvFault, UsageError, suggestion
from actorlearner.policy import encoders
from actorlearner.policy.inputs.base import InputSpec

_HEADS = ("auto", "epsilon_greedy")  # that have a logit for each value of each choice
_MOST_GUESSES = 4  # pairs of a choice and a set
_CONTEXT = 16  # floats that an entity's score sees of the network's features
_KEY = 16  # floats by which an entity suits one that was picked before it


class Pick(TypedDict):
    choice: int  # among the action's discrete ones
    key: str
    strict: bool


def decide(specs: Sequence[InputSpec], actions: Actions, config: PolicyConfig) -> list[Pick]:
    """Returns the picks that --picks names or, without it, those that there may be."""
    sets = [spec.leaf for spec in specs if spec.can_be_picked]
    keys = [leaf.key for leaf in sets if not (leaf.critic_only or leaf.suffix)]
    choices = actions.indices
    if not config.picks:
        guesses = [Pick(choice=choice, key=key, strict=False) for choice in choices.values() for key in keys]
        is_built_in = config.policy is None and config.distribution in _HEADS
        return guesses if is_built_in and len(guesses) <= _MOST_GUESSES else []
    if config.distribution not in _HEADS:
        raise UsageError("--picks chooses its actions in its own way: drop --distribution.")
    picks: dict[int, str] = {}
    for entry in config.picks:
        part, _, key = entry.rpartition("=")
        if key not in keys:
            raise UsageError(
                f"--picks names {key!r}, but the observation's sets are: {', '.join(keys) or 'none'}."
                f"{suggestion(key, keys)} For the rows of a table, add --observation-kinds KEY=set."
            )
        if (part := part or (next(iter(choices)) if len(choices) == 1 else "")) not in choices:
            raise UsageError(
                f"--picks {entry} must say which choice is the index, as in PART={key}. "
                f"Those of the action are: {', '.join(choices) or 'none'}."
            )
        if picks.setdefault(choices[part], key) != key:
            raise UsageError(f"--picks has {part} pick from both {picks[choices[part]]} and {key}. Keep one.")
    return [Pick(choice=choice, key=key, strict=True) for choice, key in sorted(picks.items())]


class Picks:
    """Lays out the outputs of a network that has pointers. It holds no weights, so it may be made for any size.

    First come the outputs of a plain head. Then, where other parts depend on a strict pick, each entity has `extra`
    more: what it adds to the network's `own` outputs if it is picked, and a key for the picks that follow.
    """

    def __init__(self, decided: Sequence[Pick], actions: Actions) -> None:
        self.decided = list(decided)
        self.actions = actions
        self.sizes = [actions.sizes[pick["choice"]] for pick in decided]
        self.is_strict = any(pick["strict"] for pick in decided)
        self.own = actions.outputs - sum(self.sizes) * self.is_strict
        self.extra = (self.own + _KEY * (len(decided) > 1)) * self.is_strict

    def __bool__(self) -> bool:
        return bool(self.decided)

    def outputs(self, own: Tensor, pointed: Sequence[Tensor]) -> Tensor:
        """Joins the network's `own` outputs [own, N] and those of each pointer, [N, size, 1 + extra]."""
        plain = self._merged(own, [each[..., 0].T for each in pointed])
        return torch.cat([plain, *(each[..., 1:].flatten(1).T for each in pointed)]) if self.extra else plain

    def given(self, outputs: Tensor, discrete: Tensor) -> Tensor:
        """Returns the outputs of a plain head, with each part as it is after the picks in `discrete` [N, choices]."""
        plain, *blocks = outputs.split([self.actions.outputs, *(size * self.extra for size in self.sizes)])
        earlier = outputs.new_zeros(outputs.shape[1], 1, self.extra)
        logits = []
        for pick, size, block in zip(self.decided, self.sizes, blocks, strict=True):
            entities = block.T.reshape(-1, size, self.extra)
            logits.append((entities[..., self.own :] * earlier[..., self.own :]).sum(2).T / _KEY**0.5)
            earlier = earlier + entities.gather(1, discrete[:, pick["choice"], None, None].expand_as(earlier))
        return plain + self._merged(earlier[:, 0, : self.own].T, logits)

    def _merged(self, own: Tensor, logits: Sequence[Tensor]) -> Tensor:
        for pick, added in zip(self.decided, logits, strict=True):
            place = self.actions.choices[pick["choice"]]
            if self.is_strict:
                own = torch.cat([own[: place.start], added, own[place.start :]])
            else:
                own = own + functional.pad(added, (0, 0, place.start, own.shape[0] - place.stop))
        return own

    def legal(self, present: Sequence[Tensor], mask: Tensor | None) -> Tensor:
        """Returns an env's `mask` [N, logits] without the absent entities, unless that would leave no action."""
        like = present[0]
        parts = list(
            (like.new_ones(like.shape[0], self.actions.logits) if mask is None else mask).split(self.actions.sizes, 1)
        )
        for pick, size, there in zip(self.decided, self.sizes, present, strict=True):
            if encoders.has_free_shapes(there) and there[:, size:].any():
                raise EnvFault(f"{pick['key']} has more entities than the {size} that the action can name. Enlarge it.")
            allowed = parts[pick["choice"]]
            both = allowed & (_fitted(there.float(), size) > 0)
            parts[pick["choice"]] = both | (allowed & ~both.any(1, keepdim=True))
        return torch.cat(parts, 1)

    def nameable(self, key: str) -> int | None:
        """Returns how many entities of a set the strict picks can name, or None if there is no such limit."""
        sizes = [size for pick, size in zip(self.decided, self.sizes, strict=True) if pick["key"] == key]
        return min(sizes) if sizes and self.is_strict else None

    def explain(self) -> Iterator[str]:
        names = {choice: name for name, choice in self.actions.indices.items()}
        for pick in self.decided:
            name, key = names[pick["choice"]], pick["key"]
            if self.is_strict:
                yield f"{name} picks one of {key}"
            else:
                entry = f"{name}={key}" if len(names) > 1 else key
                yield f"{name} may learn to pick one of {key}; if it does, --picks {entry} is better"


class Pointer(nn.Module):
    """Scores each entity by its own features and by those of the whole observation."""

    def __init__(self, entity: int, features: int, picks: Picks, config: PolicyConfig) -> None:
        super().__init__()
        self.context = nn.Linear(features, _CONTEXT)
        hidden = encoders.MLP(entity + _CONTEXT, config.hidden, encoders.ACTIVATIONS[config.activation])
        last = nn.Linear(hidden.features, 1 + picks.extra)
        self.scores = nn.Sequential(*hidden, last)
        if config.orthogonal_init:
            encoders.initialise(self)
            encoders.initialise(self.context, 0.1)
            with torch.no_grad():  # keys of zero would have no gradient, since they are multiplied with each other
                last.weight[: 1 + min(picks.own, picks.extra)] *= 0.01
                last.weight[1 + picks.own :] *= 0.3

    def forward(self, entities: Tensor, features: Tensor, size: int) -> Tensor:
        """Returns [N, size, 1 + extra] for `entities` [N, slots, W + 1], with zeros where there is none."""
        entities = encoders.trimmed(entities[:, :size]).float()
        return _fitted(encoders.for_each_entity(self.scores, entities, self.context(features)), size)


def _fitted(x: Tensor, size: int) -> Tensor:
    """Cuts the second axis to `size`, or pads it with zeros."""
    return functional.pad(x[:, :size], (0, 0) * (x.ndim - 2) + (0, max(0, size - x.shape[1])))


def sizes_for(picks: Picks, counts: Mapping[str, int], mask_length: int) -> dict[int, int]:
    """Returns the size of each strict choice that must grow, for so many entities by key and a flat mask so long."""
    spare = max(0, mask_length - picks.actions.logits) * (len(picks.decided) == 1)
    wanted = {
        p["choice"]: max(size + spare, counts[p["key"]]) for p, size in zip(picks.decided, picks.sizes, strict=True)
    }
    return {choice: size for choice, size in wanted.items() if size > picks.actions.sizes[choice]}
