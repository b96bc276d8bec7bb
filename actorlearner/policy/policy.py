"""Defines the policy that actors, learners and users share."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from actorlearner.data.moments import AllReduce
from actorlearner.data.rollout import Array, Rollout, RolloutSpec
from actorlearner.data.spaces.actions import one_of
from actorlearner.data.spaces.conversion import as_array
from actorlearner.data.spaces.observations import MASK, Leaf
from actorlearner.errors import UsageError
from actorlearner.policy import custom, feedback, step
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.frontend import frontend_of
from actorlearner.policy.heads import EpsilonGreedy, bounded
from actorlearner.policy.inputs.categories import Categories
from actorlearner.policy.inputs.entities import Entities
from actorlearner.policy.inputs.table import Table
from actorlearner.policy.network import CustomNetwork, Network, Tower
from actorlearner.policy.outputs import Output, Outputs, ScoredOutputs
from actorlearner.policy.picks import Picks
from actorlearner.policy.queries import Omissions, Query, State
from actorlearner.policy.record import PolicyRecord, Record
from actorlearner.processes import hardware

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_STATISTICS_ROWS = 256  # of each batch, about, that move the statistics of batch norm
# Where a forward pass may keep things between an actor's steps. It holds only while the weights stay the same.
Cache = dict[nn.Module, object]


class ForwardPass:
    """Runs a policy's normalisers and a network in plain torch. A fast path is a subclass that a policy is given.

    One must fill in all of `Output`, let hooks fire and allow second derivatives, if need be by calling this one.
    """

    def __call__(
        self,
        policy: "Policy",
        network: nn.Module,
        obs: Mapping[str, Tensor],
        state: Tensor,
        resets: Tensor | None,
        cache: Cache | None,
    ) -> Output:
        return Output(*network(policy.normalised(obs), state, resets))

    def takes_bootstraps(self, policy: "Policy") -> bool:
        """Says whether `unroll` is to run the last and the final observations in the same pass as the steps."""
        return False


class Policy(nn.Module):
    """Chooses actions for observations as the env gives them. `load_policy` and `make_policy` return one.

    It is a torch module, made of a front end of transforms, normalisers, a network and an action distribution.
    """

    epsilon: Tensor  # the chance of a random action, for a head that explores so
    epsilon_range: Tensor  # unless it is zeros, the envs' epsilons fall from its first entry to its second instead

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        config = blueprint.config
        self.blueprint = blueprint
        self.spaces = blueprint.policy_spaces()
        self.observation_space = self.spaces.observation_space
        self.action_space = self.spaces.action_space
        self.frontend = frontend_of(blueprint)
        self.feedback_leaves = feedback.leaves(self.spaces.actions, config.core_sees)
        added = [
            (Categories if leaf.sizes else Table)(leaf, normalise=leaf.key == feedback.REWARD)
            for leaf in (*self.feedback_leaves, *self.spaces.agent_leaves)
        ]
        self.specs = sorted([*self.frontend.specs, *added], key=lambda spec: spec.leaf.critic_only)
        self.leaves = [spec.leaf for spec in self.specs]
        self.input_of = {spec.leaf.key: spec.normaliser() for spec in self.specs}
        self.inputs = nn.ModuleList(self.input_of.values())
        if any(True for _ in self.inputs.parameters()):
            raise UsageError("a kind's normaliser has weights, which would not be learned. Move them to its encoder.")
        head = custom.head_for(config.distribution, self.spaces, config.log_std_init)
        self.picks = picks = Picks(blueprint.decisions["picks"], self.spaces.actions)
        self.network: Network | CustomNetwork
        if config.policy is None:
            self.network = Network(self.specs, head.outputs, config, picks)
            head.picks = picks if picks.extra else None
        else:
            self.network = CustomNetwork(self.specs, head.outputs, config)
        self.head = head
        self.forward_pass = ForwardPass()
        self.register_buffer("epsilon", torch.zeros(()))
        self.register_buffer("epsilon_range", torch.zeros(2), persistent=False)
        self.state_size: int = self.network.state_size
        self.num_features: int = self.network.features
        self.precision = torch.float32  # of the hidden layers
        self.duelling = False  # whether action values are the value plus the centred outputs
        self.samples = False  # whether its run found that sampling plays clearly better than the likeliest action
        self.log_prob_moves_normalisers = True  # as cloning needs; a trainer moves them itself
        self.record = Record()
        self.omissions = Omissions()
        self._running_statistics = custom.layers_with_statistics(self)

    @property
    def device(self) -> torch.device:
        return self.epsilon.device

    def train(self, mode: bool = True) -> Self:
        """Keeps the user's modules in eval mode, so that dropout and batch norm work as they do in the actors."""
        super().train(mode)
        custom.keep_as_in_actors(self)
        return self

    def describe(self) -> PolicyRecord:
        """Returns the policy as a checkpoint holds it."""
        blueprint = self.blueprint.describe()
        weights = dict(self.state_dict())
        return PolicyRecord(blueprint=blueprint, weights=weights, duelling=self.duelling, samples=self.samples)

    def rollout_spec(self, length: int, envs: int) -> RolloutSpec:
        width = envs * self.spaces.seats
        return RolloutSpec(length, width, self.leaves + self.mask_leaves, self.spaces.actions, self.state_size)

    @property
    def mask_leaves(self) -> list[Leaf]:
        """Returns the mask that a rollout holds, if the env gives one or absent entities must not be picked."""
        is_masked = self.spaces.mask or self.picks.is_strict
        return [Leaf(MASK, (self.spaces.actions.logits,), np.dtype(bool))] if is_masked else []

    def prepare(
        self, raw: Mapping[str, Array], stacks: Sequence[Tensor], first: Array | None
    ) -> tuple[dict[str, Array], tuple[Tensor, ...]]:
        """Does what the front end's `prepare` does, and masks the entities that are absent."""
        prepared, stacks = self.frontend.prepare(raw, stacks, first)
        if self.picks.is_strict:
            sets = {spec.leaf.key: spec for spec in self.specs if isinstance(spec, Entities)}
            keys = [pick["key"] for pick in self.picks.decided]
            present = [sets[key].present(torch.as_tensor(prepared[key])) for key in keys]
            legal = self.picks.legal(present, torch.as_tensor(raw[MASK]) if MASK in raw else None)
            prepared[MASK] = legal.numpy() if isinstance(prepared[keys[0]], np.ndarray) else legal
        return prepared, stacks

    def forward(
        self,
        obs: Mapping[str, Tensor],
        state: Tensor,
        resets: Tensor | None = None,
        network: nn.Module | None = None,
        cache: Cache | None = None,
    ) -> Output:
        """Runs `obs`, [T * B, ...] by key as the front end gives it, from `state` [B, S], with `resets` [T, B].

        `network` stands in for the policy's own, as a target network does. Keys that only the critic sees may be left
        out, and the values are then NaN.
        """
        with self.autocast():
            return self.forward_pass(self, network or self.network, obs, state, resets, cache)

    def normalised(self, obs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the floats that the encoders take."""
        return {key: normalise(obs[key]) for key, normalise in self.input_of.items() if key in obs}

    def autocast(self) -> AbstractContextManager:
        return nullcontext() if self.precision == torch.float32 else torch.autocast(self.device.type, self.precision)

    def evaluate(self, obs: Mapping[str, Tensor], network: nn.Module | None = None) -> Outputs:
        """Runs observations with any leading axes, each by itself. It is for a policy without a recurrent core."""
        if self.state_size:
            raise UsageError(
                "policy.evaluate takes no recurrent core. Use policy.unroll(batch), or sample.evaluate(policy) "
                "for a sample from replay, or drop --core."
            )
        flat, shape = self._flattened(obs)
        return Outputs(self(flat, self.epsilon.new_zeros(1, 0), network=network), shape)

    def unroll(self, batch: Rollout) -> ScoredOutputs:
        """Runs a batch's steps in order, and scores its actions."""
        if self.forward_pass.takes_bootstraps(self):
            return self._unroll_with_bootstraps(batch)
        obs = {key: array[:-1].flatten(0, 1) for key, array in batch.obs.items()}
        return self.scored(self(obs, batch.state, batch.core_resets if self.state_size else None), batch)

    def _unroll_with_bootstraps(self, batch: Rollout) -> ScoredOutputs:
        count = batch.log_prob.numel()
        rows = {key: torch.cat([array.flatten(0, 1), batch.final_obs[key]]) for key, array in batch.obs.items()}
        whole = self(rows, batch.state)
        features = None if whole.features is None else whole.features[:count]
        scored = self.scored(Output(whole.outputs[:, :count], whole.values[:count], whole.state, features), batch)
        scored.bootstrap_values = whole.values.detach()[count:]
        return scored

    def scored(self, output: Output, batch: Rollout) -> ScoredOutputs:
        shape = batch.log_prob.shape
        actions = {name: array.flatten(0, 1) for name, array in batch.actions.items()}
        mask = batch.obs[MASK][:-1].flatten(0, 1) if MASK in batch.obs else None
        log_prob, entropy = self.head.score(output.outputs, actions, mask)
        return ScoredOutputs(output, shape, log_prob.view(shape), entropy.view(shape))

    @torch.no_grad()
    def next_values(self, batch: Rollout, outputs: ScoredOutputs) -> Tensor:
        """Returns the value of each step's true successor, [T, B]. At a time limit that is the final observation."""
        width, values = len(batch.state), outputs.bootstrap_values
        if values is None:
            obs = {key: torch.cat([array[-1], batch.final_obs[key]]) for key, array in batch.obs.items()}
            with hardware.without_autotuning():
                values = self(obs, torch.cat([outputs.state, batch.final_state])).values
        successors = torch.cat([outputs.values[1:], values[None, :width]])
        return successors.index_put_(tuple(batch.final_index.T), values[width:])

    def new_encoder(self, bare: bool = False) -> "Encoder":
        """Builds another encoder like the policy's, with new weights and no core.

        If that would be one MLP, a `bare` encoder leaves its layers out, and only normalises and joins the inputs.
        """
        config = replace(self.blueprint.config, core="none")
        tower = Tower(self.specs, config)
        if bare and [branch.kind for branch in tower.branches] == ["mlp"]:
            tower = Tower(self.specs, replace(config, hidden=()))
        return Encoder(self, tower)

    def _flattened(self, obs: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], tuple[int, ...]]:
        first = obs[self.leaves[0].key]
        shape = first.shape[: first.ndim - len(self.leaves[0].shape)]
        return {leaf.key: obs[leaf.key].reshape(-1, *leaf.shape) for leaf in self.leaves}, shape

    def observe(self, rollout: Rollout, all_reduce: AllReduce) -> None:
        """Moves the normalisers towards a rollout. Of one in tensors, they read a sample."""
        for key, normalise in self.input_of.items():
            normalise.observe(rollout.obs[key], rollout.counted, all_reduce)
        if self._running_statistics:
            steps = tuple(index[:: len(index) // _STATISTICS_ROWS | 1] for index in as_array(rollout.counted).nonzero())
            obs = {key: hardware.tensor(array[steps], self.device) for key, array in rollout.obs.items()}
            with custom.moving_statistics(self._running_statistics, all_reduce), hardware.without_autotuning():
                if len(steps[0]) > 1:
                    self(obs, self.epsilon.new_zeros(len(steps[0]), self.state_size))

    @torch.no_grad()
    def predict(
        self,
        obs: object,
        state: State | None = None,
        episode_start: object = None,
        deterministic: bool | None = None,
        action_masks: object = None,
        agent: object = None,
        reward: object = None,
    ) -> tuple[Any, State | None]:
        """Returns actions that are ready for `env.step`, for one raw observation or a batch, and the next state.

        `episode_start` says where to clear the state. `action_masks` is for masks that are not in the observation.
        Unless `deterministic` is given, it takes the likeliest action, or draws one if the policy `samples`.
        `agent` names who moves, or lists who does in each row. Only a policy that tells agents apart reads it.
        `reward` came with `obs`, and only a policy that was trained with --core-sees reward reads it.
        """
        if deterministic is None:
            deterministic = not self.samples
        query = Query(self, "predict", obs, episode_start, action_masks, agent, reward)
        drawn, carry = step.step(query.policy, *query.step_inputs(state), deterministic)
        actions = query.policy.spaces.actions.for_env({name: as_array(tensor) for name, tensor in drawn.items()})
        kept = carry.core, *carry.stacks, *carry.last.values()
        next_state = tuple(map(as_array, kept)) if self.state_size or carry.stacks else None
        if next_state:
            self.omissions.note_state(next_state[0], state is not None or bool(query.first.all()))
        return actions if query.batched else one_of(actions, 0), next_state

    @torch.no_grad()
    def value(
        self,
        obs: object,
        state: State | None = None,
        episode_start: object = None,
        action_masks: object = None,
        agent: object = None,
        reward: object = None,
    ) -> Any:
        """Returns the discounted return that the critic expects, in the env's reward units: a float, or [N].

        The arguments are those of `predict`. For DQN it is the value of the best legal action.
        """
        if not self.record.has_values:
            raise UsageError("this policy has not learned the values of states here. Train it further first.")
        if self.spaces.state_leaves and not self.spaces.leaves[0].path:
            raise UsageError("a central critic values the whole game's state, which one agent's observation lacks.")
        if self.state_size and state and self.spaces.leaves != self.spaces.actor_leaves:
            raise UsageError("with --critic-only, the state from predict lacks the critic's memory. Pass no state.")
        query = Query(self, "value", obs, episode_start, action_masks, agent, reward, for_critic=True)
        output, mask, _ = step.run(query.policy, *query.step_inputs(state))
        values = output.values
        if isinstance(head := query.policy.head, EpsilonGreedy):
            values = head.best_values(output.outputs, values if self.duelling else None, mask)
        scaled = values.cpu().numpy() * self.record.reward_unit
        return scaled if query.batched else float(scaled[0])

    @torch.no_grad()
    def action_probabilities(
        self,
        obs: object,
        state: State | None = None,
        episode_start: object = None,
        action_masks: object = None,
        agent: object = None,
        reward: object = None,
    ) -> np.ndarray:
        """Returns the chance of each discrete action when sampling, [actions] or [N, actions]; 0 for a masked one.

        The arguments are those of `predict`. The values of several choices stand side by side, as in a mask.
        """
        if not self.spaces.actions.sizes:
            raise UsageError("action_probabilities needs discrete actions. For a density, use log_prob.")
        query = Query(self, "action_probabilities", obs, episode_start, action_masks, agent, reward)
        output, mask, _ = step.run(query.policy, *query.step_inputs(state))
        probabilities = query.policy.head.probabilities(bounded(output.outputs), mask, self.epsilon).cpu().numpy()
        return probabilities if query.batched else probabilities[0]

    def log_prob(
        self,
        obs: object,
        actions: object,
        episode_start: object = None,
        action_masks: object = None,
        agent: object = None,
        reward: object = None,
    ) -> Tensor:
        """Returns the log-probability of actions as the env takes them, [] or [N], with gradients.

        For a policy with memory the rows are consecutive steps, and `episode_start` [N] marks where episodes begin.
        Outside a run, a backward pass also moves the normalisers towards `obs`, so that cloning learns them too.
        """
        query = Query(self, "log_prob", obs, episode_start, action_masks, agent, reward)
        flat = query.read_actions(actions)
        taken = step.on_device(flat, self.device)
        prepared, resets = query.in_order(flat)
        tensors = step.on_device(prepared, self.device)
        outputs = query.policy(tensors, self.epsilon.new_zeros(1, self.state_size), resets).outputs
        log_prob = query.policy.head.score(outputs, taken, tensors.get(MASK))[0] - self.spaces.actions.log_volume

        def observe(gradient: Tensor) -> None:
            for key in prepared.keys() & self.input_of.keys():
                self.input_of[key].observe(prepared[key][None], np.ones((1, query.count), bool), lambda sums: sums)

        if log_prob.requires_grad and self.log_prob_moves_normalisers:
            log_prob.register_hook(observe)
        return log_prob if query.batched else log_prob[0]


class Encoder(nn.Module):
    """Turns a batch's observations, with any leading axes, into `num_features` floats each."""

    def __init__(self, policy: Policy, tower: Tower) -> None:
        super().__init__()
        self.tower = tower
        self.num_features = tower.features
        # A function holds the policy, so that its normalisers are shared by copies, and are no part of this module.
        self._policy = lambda: policy

    def forward(self, obs: Mapping[str, Tensor]) -> Tensor:
        policy = self._policy()
        flat, shape = policy._flattened(obs)
        with policy.autocast():
            return self.tower(policy.normalised(flat), torch.zeros(1, 0), None)[0].float().reshape(*shape, -1)
