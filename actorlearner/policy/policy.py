"""The policy that actors, learners and users share."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.errors import EnvFault, UsageError
from actorlearner.moments import Total
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.distributions import Head
from actorlearner.policy.encoders import CNN, MLP
from actorlearner.policy.frontend import Frontend
from actorlearner.policy.frozen import Earlier, Pretrained
from actorlearner.policy.graphs import Graphed
from actorlearner.policy.inputs import input_for
from actorlearner.policy.network import Branch, Network, Output, OwnNetwork
from actorlearner.policy.sampling import Sampler, bounded
from actorlearner.policy.still import Screens
from actorlearner.rollout import Rollout
from actorlearner.spaces.actions import one_of
from actorlearner.spaces.observations import MASK, Leaf

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Unrolled(NamedTuple):
    """What the policy makes of a rollout now. The first three are [T, B]."""

    log_prob: Tensor
    entropy: Tensor
    values: Tensor
    state: Tensor  # [B, S], after the last step
    beyond: Tensor | None  # [B + K], the values of the last and the final observations, if they came for free


class Policy(nn.Module):
    epsilon: Tensor

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        config, self.blueprint, self.spaces = blueprint.config, blueprint, blueprint.spaces
        self.observation_space, self.action_space = self.spaces.observation_space, self.spaces.action_space
        self.frontend = frontend_of(blueprint)
        self.leaves = self.frontend.leaves
        self.input_of = {leaf.key: input_for(leaf, config.normalise_observations) for leaf in self.leaves}
        self.inputs = nn.ModuleList(self.input_of.values())
        self.network = (Network if config.policy is None else OwnNetwork)(
            self.leaves, self.spaces.actions.outputs, config
        )
        self.head = Head(self.spaces.actions, config.log_std_init)
        self.register_buffer("epsilon", torch.zeros(()))  # of a greedy policy; it travels with the weights
        self.state_size: int = self.network.state_size
        self._small = not self.state_size and not any(leaf.axes for leaf in self.leaves)
        self._still: set[str] = set()  # the leaves whose encoders skip what stands still
        self._graphed: Graphed | None = None
        self.precision = torch.float32  # of the hidden layers
        self._sampler = Sampler(self.spaces.actions, np.random.default_rng())

    @property
    def device(self) -> torch.device:
        return self.epsilon.device

    def speed_up(self) -> Self:
        """Allows the CPU paths that leave torch. They cannot be traced, hooked or differentiated twice."""
        screens = {leaf.key for leaf in self.leaves if leaf.is_screen and leaf.dtype == np.uint8}
        for part in self.network.modules():
            if isinstance(part, Network | MLP):
                part.fast = True
            elif isinstance(part, Branch) and isinstance(part.encoder, CNN) and part.encoder.still:
                self._still |= screens.intersection(part.keys)
        return self

    def use_graphs(self) -> None:
        """For a learner on CUDA whose every backward pass follows its own forward pass."""
        self._graphed, self._small = Graphed(self.network), False  # that pass's rows vary with the time limits

    def forward(
        self,
        obs: Mapping[str, Tensor],
        state: Tensor,
        resets: Tensor | None = None,
        network: nn.Module | None = None,
        memory: dict[Any, Any] | None = None,
    ) -> Output:
        """`obs` is [T * B, ...] by leaf, as the front end gives it. `state` is [B, S] and `resets` [T, B].

        `network` stands in for the policy's own: a target network, say. `memory` is that of `Screens`.
        """
        still = self._still if state.is_cpu else ()
        with self._autocast():
            inputs = {
                key: Screens(obs[key], len(state), encode, memory) if key in still else encode(obs[key])
                for key, encode in self.input_of.items()
            }
            return (network or self._graphed or self.network)(inputs, state, resets)

    def unroll(self, batch: Rollout) -> Unrolled:
        shape, count, beyond = batch.log_prob.shape, batch.log_prob.numel(), None
        obs = {key: array[: shape[0]].flatten(0, 1) for key, array in batch.obs.items()}
        if self._small:  # a second pass would cost more than these rows' needless gradients
            rows = {key: torch.cat([array.flatten(0, 1), batch.final_obs[key]]) for key, array in batch.obs.items()}
            outputs, values, state = self(rows, batch.state)
            outputs, values, beyond = outputs[:, :count], values[:count], values.detach()[count:]
        else:
            outputs, values, state = self(obs, batch.state, batch.resets if self.state_size else None)
        actions = {name: array.flatten(0, 1) for name, array in batch.actions.items()}
        log_prob, entropy = self.head.score(outputs, actions, obs.get(MASK))
        return Unrolled(log_prob.view(shape), entropy.view(shape), values.view(shape), state, beyond)

    @torch.no_grad()
    def next_values(self, batch: Rollout, unrolled: Unrolled) -> Tensor:
        """[T, B]: the value of each step's true successor. At a time limit that is the final observation."""
        width, values = len(batch.state), unrolled.beyond
        if values is None:
            obs = {key: torch.cat([array[-1], batch.final_obs[key]]) for key, array in batch.obs.items()}
            values = self(obs, torch.cat([unrolled.state, batch.final_state])).values
        successors = torch.cat([unrolled.values[1:], values[None, :width]])
        return successors.index_put_(tuple(batch.final_index.T), values[width:])

    def observe(self, rollout: Rollout, total: Total) -> None:
        """Moves the normalisers towards a rollout of NumPy arrays."""
        for key, encode in self.input_of.items():
            encode.observe(rollout.obs[key], rollout.counted, total)

    @torch.no_grad()
    def predict(
        self,
        obs: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """Raw observations in, one or a batch; actions ready for `env.step` out, with the state for the next call.

        `episode_start` says where to clear the state. `action_masks` is for masks that are not in the observation.
        """
        raw, batched = self._read(obs, action_masks)
        count = len(next(iter(raw.values())))
        if state is not None and len(state[0]) != count:
            raise UsageError(f"the state is for {len(state[0])} envs, but there are {count} observations.")
        fresh = np.zeros(count, bool) | np.asarray(False if episode_start is None else episode_start, bool).ravel()
        prepared, history = self.frontend.prepare(raw, tuple(state[1:]) if state else (), fresh)
        core = np.where(fresh[:, None], 0, state[0]) if state else np.zeros((count, self.state_size))
        tensors = {
            key: torch.tensor(np.ascontiguousarray(array), device=self.device) for key, array in prepared.items()
        }
        outputs, _, after = self(tensors, torch.tensor(core, dtype=torch.float32, device=self.device))
        epsilon: Any = 0.0 if deterministic else self.epsilon.item() if self.blueprint.greedy else None
        drawn = self._sampler.draw(bounded(outputs.cpu().numpy()), raw.get(MASK), self.head.log_std_array(), epsilon)
        actions = self.spaces.actions.for_env(drawn)
        state = (after.cpu().numpy(), *history) if self.state_size or history else None
        return actions if batched else one_of(actions, 0), state

    def _read(self, obs: Any, masks: Any) -> tuple[dict[str, np.ndarray], bool]:
        """A user's observations as a batch of leaves, and whether they were a batch."""
        spaces = self.spaces
        try:
            shape = np.shape(spaces.leaves[0].pick(obs))
            batch = shape[:1] if len(shape) > len(spaces.leaves[0].shape) else ()
            raw = {leaf.key: _checked(leaf, obs, batch) for leaf in spaces.leaves}
            if masks is None and spaces.mask == "observation":
                masks = obs[MASK]
            if masks is not None:
                raw[MASK] = np.atleast_2d(spaces.actions.flat_mask(masks, batch))
                if spaces.actions.nothing_legal(raw[MASK]).any():
                    raise EnvFault("the action mask allows nothing.")
            elif spaces.mask:
                warnings.warn(
                    "this policy was trained with action masks: pass `action_masks` to predict.", stacklevel=4
                )
        except (EnvFault, ValueError) as error:
            raise UsageError(
                f"predict: {error} It takes observations as the env gives them, without the info."
            ) from None
        return raw, bool(batch)

    def _autocast(self) -> AbstractContextManager:
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.precision, cache_enabled=self._graphed is None)


def frontend_of(blueprint: Blueprint) -> Frontend:
    frozen: Callable[[Leaf], nn.Module] | None = None
    if blueprint.origin:
        frozen = partial(Earlier, blueprint.origin)
    elif blueprint.config.frozen_encoder is not None:
        frozen = partial(Pretrained, blueprint.config.frozen_encoder)
    return Frontend(blueprint.spaces.leaves, blueprint.config.transforms, frozen)


def _checked(leaf: Leaf, obs: Any, batch: tuple[int, ...]) -> np.ndarray:
    array = leaf.check(leaf.pick(obs), batch).astype(leaf.dtype).reshape(-1, *leaf.shape)
    if leaf.outside(array).any():
        raise EnvFault(f"{leaf.name} lies outside its space.")
    return array
