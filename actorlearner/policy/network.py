"""Puts encoders, core and output layer together for a set of leaves."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from actorlearner.config import imports
from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces import AGENT
from actorlearner.errors import UsageError, suggestion
from actorlearner.policy import encoders
from actorlearner.policy.cores import Core
from actorlearner.policy.custom import CustomModule
from actorlearner.policy.encoders import ENCODER_NAMES, Encoded
from actorlearner.policy.inputs.base import InputSpec
from actorlearner.policy.inputs.entities import Entities
from actorlearner.policy.picks import Picks, Pointer
from actorlearner.processes import hardware

# A leaf's normalised floats. Where it has an encoder of its kind, a fast path may give what runs that encoder instead.
Encodable = Tensor | Callable[[nn.Module], Tensor]
# A network returns its outputs [outputs, N], values [N], next state [B, S], and the features [N, F] of its outputs.
# Outputs come first, because a softmax over a short last axis is ten times slower.
NetworkOutput = tuple[Tensor, Tensor, Tensor, Tensor | None]
_MOST_CONTEXT = 128  # flat floats that each entity sees, beyond which they would be most of its work


class Branch(nn.Module):
    """Holds one encoder and the keys that it reads. Its `kind` is "own", "mlp", or that of its input."""

    def __init__(
        self,
        choice: object,
        specs: list[InputSpec],
        config: PolicyConfig,
        alone: bool = True,
        context: Sequence[InputSpec] = (),
    ) -> None:
        """`context` is the flat leaves that entities may see."""
        super().__init__()
        self.keys = [spec.leaf.key for spec in specs]
        self.context: list[str] | None = None  # the keys of those, if it reads entities
        self.encoder: nn.Module
        if choice not in ENCODER_NAMES:
            self.kind = "own"
            self.encoder = CustomModule(choice, "encoder", specs, alone and not specs[1:], **config.policy_kwargs)
            result = self.encoder.try_out()
            if not isinstance(result, Tensor) or result.ndim < 2 or len(result) != 2:
                raise UsageError(f"the encoder {imports.name_of(choice)} must return one tensor, [N, features].")
            self.features = result[0].numel()
            return
        leaf = specs[0].leaf
        if choice in encoders.IMAGE_ENCODERS and not leaf.axes:
            raise UsageError(f"the {choice} encoder needs an image, but {leaf.name} has shape {leaf.shape}.")
        encoder: nn.Module | None
        if isinstance(specs[0], Entities):
            context = context if specs[0].relates and _width(context) <= _MOST_CONTEXT else ()
            self.context = [spec.leaf.key for spec in context]
            encoder = specs[0].entity_encoder(specs[1:], _width(context), config)
        else:
            encoder = specs[0].encoder(str(choice), config)
        self.kind = "mlp" if encoder is None else specs[0].name
        if encoder is None:
            encoder = encoders.MLP(_width(specs), config.hidden, encoders.ACTIVATIONS[config.activation])
        self.encoder = encoder
        if not isinstance(features := getattr(encoder, "features", None), int):
            raise UsageError(f"the encoder of the kind {self.kind} must say in `features` how many floats it gives.")
        self.features = features
        if config.orthogonal_init:
            encoders.initialise(encoder)

    def forward(self, inputs: Mapping[str, Tensor], entities: dict[str, Tensor] | None = None) -> Tensor:
        """Returns the features. An encoder that has some for each entity too leaves those in `entities`."""
        if self.kind == "own":
            return self.encoder(inputs).flatten(1)
        if self.kind == "mlp":
            return self.encoder(_joined([inputs[key].flatten(1) for key in self.keys]))
        if self.context is not None:
            context = _joined([inputs[key].flatten(1) for key in self.context]) if self.context else None
            result = self.encoder(*(inputs[key] for key in self.keys), context)
            if isinstance(result, Encoded) and entities is not None:
                entities[self.keys[0]] = result.entities
            return result.features if isinstance(result, Encoded) else result
        given = inputs[self.keys[0]]
        return given(self.encoder) if callable(given) else self.encoder(given)


class Tower(nn.Module):
    """Turns normalised observations into features."""

    def __init__(self, specs: list[InputSpec], config: PolicyConfig, features: int | None = None) -> None:
        """Ends in `features` floats if that is given, and otherwise in as many as its encoders suggest."""
        super().__init__()
        branches = _branches(specs, config)
        self.branches = nn.ModuleList(branches)
        # Without this layer, what one encoder sees could not change the meaning of what another sees.
        widths = [min(256, max(branch.features for branch in branches))] if len(branches) > 1 else []
        if features and config.core == "none" and (widths or branches[0].features != features):
            widths = [features]
        self.mixer = encoders.MLP(sum(b.features for b in branches), widths, encoders.ACTIVATIONS[config.activation])
        self.core = None
        if config.core != "none":
            self.core = Core(config.core, self.mixer.features, config.core_size, config.core_layers)
        self.features = (self.core or self.mixer).features
        self.state_size = self.core.state_size if self.core else 0
        if config.orthogonal_init:
            encoders.initialise(self.mixer)
            if self.core:
                encoders.initialise(self.core, 1.0)
                self.core.spread_memory_spans()

    def forward(
        self,
        inputs: Mapping[str, Tensor],
        state: Tensor,
        resets: Tensor | None,
        entities: dict[str, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor]:
        features = self.mixer(_joined([branch(inputs, entities) for branch in self.branches]))
        if self.core is None:
            return features, state
        with _full_precision(features):
            return self.core(features, state, resets)


class Network(nn.Module):
    """Holds a tower, or one each for the actor and the critic, and the output layer.

    Leaves that only the critic sees give it its own tower. Without them among the inputs only the actor's tower runs,
    the values are NaN, and the critic's half of the state stays as it is.
    """

    def __init__(self, specs: list[InputSpec], outputs: int, config: PolicyConfig, picks: Picks | None = None) -> None:
        super().__init__()
        self.picks = picks
        self._skips_critic = False
        self._critic_keys = [spec.leaf.key for spec in specs if spec.leaf.critic_only]
        chosen = {key: choice for key, choice in config.encoders.items() if key not in self._critic_keys}
        towers = [Tower([spec for spec in specs if not spec.leaf.critic_only], replace(config, encoders=chosen))]
        if config.separate_critic or self._critic_keys:
            towers.append(Tower(specs, config, towers[0].features))
        self.towers = nn.ModuleList(towers)
        self.output = nn.Linear(towers[0].features, (picks.own if picks else outputs) + 1)  # the last row is the value
        self.state_size = sum(tower.state_size for tower in towers)
        self.acting_state_size = towers[0].state_size  # the first part of the state, on which actions depend
        self.features = towers[0].features
        if config.orthogonal_init:
            with torch.no_grad():
                nn.init.orthogonal_(self.output.weight[:-1], 0.01)
                nn.init.orthogonal_(self.output.weight[-1:])
                self.output.bias.zero_()
        widths = {spec.leaf.key: spec.shape[-1] - 1 for spec in specs}
        for branch in towers[0].branches:
            widths[branch.keys[0]] = getattr(branch.encoder, "entity_features", widths[branch.keys[0]])  # type: ignore[index]
        self.pointers = nn.ModuleList(
            [Pointer(widths[pick["key"]], self.features, picks, config) for pick in picks.decided] if picks else []
        )

    @contextmanager
    def only_acting(self) -> Iterator[None]:
        """Leaves a separate critic out within the block, unless it has a state that must move on."""
        self._skips_critic = not self.state_size
        try:
            yield
        finally:
            self._skips_critic = False

    def with_picks(self, outputs: Tensor, features: Tensor, entities: Mapping[str, Tensor]) -> Tensor:
        """Returns the head's inputs, given those of the output layer, the actor's features and the entities by key."""
        if not self.picks:
            return outputs
        each = zip(self.pointers, self.picks.decided, self.picks.sizes, strict=True)
        return self.picks.outputs(outputs, [point(entities[pick["key"]], features, size) for point, pick, size in each])

    def forward(self, inputs: Mapping[str, Tensor], state: Tensor, resets: Tensor | None) -> NetworkOutput:
        states = list(state.tensor_split(len(self.towers), 1))
        features = []
        entities = dict(inputs)
        runs_critic = not self._skips_critic and all(key in inputs for key in self._critic_keys)
        for index in range(len(self.towers) if runs_critic else 1):
            own, states[index] = self.towers[index](inputs, states[index], resets, None if index else entities)
            features.append(own)
        weight = self.output.weight
        bias = self.output.bias
        with _full_precision(weight):
            if len(self.towers) == 1:
                outputs, values = self.output(features[0].float()).T.contiguous().split([len(weight) - 1, 1])
            else:
                outputs = functional.linear(features[0].float(), weight[:-1], bias[:-1]).T.contiguous()
                if features[1:]:
                    values = functional.linear(features[1].float(), weight[-1:], bias[-1:]).T
                else:
                    values = outputs.new_full((1, outputs.shape[1]), torch.nan)
            outputs = self.with_picks(outputs, features[0].float(), entities)
        return outputs, values.squeeze(0), _joined(states), features[0]


class CustomNetwork(nn.Module):
    """Stands for a network of the user's own, which shows no features.

    The user's module takes the observation alone, so agents that share it differ by an offset of its results.
    """

    state_size = 0
    acting_state_size = 0
    features = 0

    def __init__(self, specs: list[InputSpec], outputs: int, config: PolicyConfig) -> None:
        super().__init__()
        if hidden := [spec.leaf.name for spec in specs if spec.leaf.critic_only]:
            raise UsageError(
                f"a network given by --policy could act on {hidden[0]}, which is for the critic only. "
                "Give your module as --encoder: the actor and the critic then get one each."
            )
        self.agent_offsets = None
        if specs[-1].leaf.key == AGENT:
            *specs, agent = specs
            self.agent_offsets = nn.Parameter(0.1 * torch.randn(*agent.shape, outputs + 1))
        alone = not specs[0].leaf.path and not specs[-1].leaf.suffix
        self.own = CustomModule(config.policy, "policy", specs, alone, outputs, **config.policy_kwargs)
        result = self.own.try_out()
        shapes = [tuple(getattr(part, "shape", ())) for part in (result if isinstance(result, tuple) else [result])]
        if shapes not in ([(2, outputs), (2,)], [(2, outputs), (2, 1)]):
            raise UsageError(
                f"the policy {imports.name_of(config.policy)} must return (outputs [N, {outputs}], values [N]). "
                f"For N = 2 it returned shapes {shapes}."
            )

    def forward(self, inputs: Mapping[str, Tensor], state: Tensor, resets: Tensor | None) -> NetworkOutput:
        outputs, values = self.own(inputs)
        outputs, values = outputs.float().T, values.float().flatten()
        if self.agent_offsets is not None:
            with _full_precision(outputs):
                offsets = (inputs[AGENT] @ self.agent_offsets).T
            outputs, values = outputs + offsets[:-1], values + offsets[-1]
        return outputs, values, state, None


def _branches(specs: list[InputSpec], config: PolicyConfig) -> list[Branch]:
    """Makes a branch for each key in --encoders and each leaf that is not flat, and one that all the others share."""
    keys = [spec.leaf.key for spec in specs if not (spec.leaf.is_added or spec.leaf.suffix)]
    for key in config.encoders.keys() - keys:
        raise UsageError(f"--encoders names {key!r}, but the observation has {', '.join(keys)}.{suggestion(key, keys)}")
    for choice in (config.encoder, *config.encoders.values()):
        if imports.is_plain_name(choice) and choice not in ENCODER_NAMES:
            raise UsageError(f"unknown encoder {choice!r}: use {', '.join(ENCODER_NAMES)} or an import path.")
    own = config.encoder not in ENCODER_NAMES
    branches = []
    rest = []
    flat = [spec for spec in specs if spec.is_flat]
    for spec in (each for each in specs if not each.leaf.suffix):
        value = [spec, *(each for each in specs if each.leaf.suffix and each.leaf.path == spec.leaf.path)]
        if spec.leaf.key in config.encoders:
            branches.append(Branch(config.encoders[spec.leaf.key], value, config, context=flat))
        elif own and spec.leaf.is_added:  # the user's encoder takes the observation alone
            branches.append(Branch("mlp", value, config))
        elif own or spec.is_flat:
            rest += value
        else:
            branches.append(Branch(config.encoder if spec.leaf.axes else "auto", value, config, context=flat))
    if config.encoder in encoders.IMAGE_ENCODERS and not any(spec.leaf.axes for spec in specs):
        raise UsageError(f"--encoder {config.encoder} needs an image, and the observation has none.")
    state = [spec for spec in rest if spec.leaf.path] if own and rest and not rest[0].leaf.path else []
    if state:  # the module takes the observation alone, so a game's state needs another branch
        return [*branches, Branch(config.encoder, rest[: -len(state)], config), Branch("mlp", state, config)]
    if rest:
        branches.append(Branch(config.encoder if own else "mlp", rest, config, alone=not rest[0].leaf.path))
    return branches


def _width(specs: Sequence[InputSpec]) -> int:
    return sum(math.prod(spec.shape) for spec in specs)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


def _full_precision(like: Tensor) -> AbstractContextManager:
    device = like.device.type
    return nullcontext() if hardware.autocast_dtype(device) == torch.float32 else torch.autocast(device, enabled=False)
