"""Implements soft actor-critic (Haarnoja et al. 2018), with normalised critics as in DroQ (Hiraoka et al. 2022)."""

import math
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from actorlearner.algorithms.base import Algorithm, Metrics
from actorlearner.algorithms.feeds.replay import ReplayFeed
from actorlearner.algorithms.feeds.samples import Transitions
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.algorithms.task import Task, shared_defaults
from actorlearner.config.schema import option
from actorlearner.data.rollout import Rollout
from actorlearner.policy.encoders import ACTIVATIONS
from actorlearner.policy.heads import SquashedGaussian
from actorlearner.policy.policy import Policy
from actorlearner.processes import hardware

# The policy's value output learns the critics' value, for whoever inspects the policy. Adam moves the weights that only
# this loss reaches at the full rate, while so small a weight leaves the layers that it shares with the actions alone.
VALUE_COEF = 1e-4
_HIDDEN = (128, 128)
_MOST_HELD_NOISE_STEPS = 10_000  # replay keeps what they find
_PESSIMISM = 0.5  # where an episode can terminate, so that a value that is too hopeful costs all that would follow


class Critics(nn.Module):
    """Holds two MLPs that each value an action, and the encoder of observations that they share.

    They have no core. Those of a recurrent policy read its features, which are their memory.
    """

    def __init__(self, policy: Policy, layer_norm: bool) -> None:
        super().__init__()
        config = policy.blueprint.config
        self.encoder = policy.new_encoder(bare=True)
        hidden = config.hidden or _HIDDEN  # a policy may be linear, but such a critic always prefers a bound
        memory = policy.num_features if policy.state_size else 0
        widths = [self.encoder.num_features + memory + policy.spaces.actions.continuous, *hidden]
        self.twins = nn.ModuleList(_critic(widths, config.activation, layer_norm) for _ in range(2))

    def forward(self, obs: Mapping[str, Tensor], actions: Tensor, memory: Tensor | None = None) -> Tensor:
        """Returns both critics' values of `actions` [N, n], as [2, N]."""
        inputs = torch.cat([self.encoder(obs), actions, *([] if memory is None else [memory])], 1)
        return torch.stack([critic(inputs)[:, 0] for critic in self.twins])


def _critic(widths: list[int], activation: str, layer_norm: bool) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers.append(nn.Linear(inputs, outputs))
        if layer_norm:
            layers.append(nn.LayerNorm(outputs, elementwise_affine=False))
        layers.append(ACTIVATIONS[activation]())
    return nn.Sequential(*layers, nn.Linear(widths[-1], 1))


def cautious_value(values: Tensor, pessimism: float) -> Tensor:
    """Returns a value between the mean of `values` [2, N] and their minimum (Moskovitz et al. 2021)."""
    return values.mean(0) - pessimism * (values[0] - values[1]).abs() / 2


class SAC(Algorithm):
    """Learns two critics from replay, and a policy that seeks both their value and its own entropy."""

    feed = ReplayFeed
    head = "squashed_gaussian"

    class Options(Algorithm.Options):
        critic_layer_norm: bool = option(True, "Normalise each hidden layer of the critics.", fixed=True)
        pessimism: float | None = option(
            None, "1 takes the lower critic, and 0 their mean; none: 0 until an episode terminates.", least=0, most=1
        )
        tau: float = option(0.005, "How far the target critics move to the critics at each update.", above=0, most=1)
        policy_delay: int = option(2, "Updates of the critics for each one of the policy.", least=1)
        initial_temperature: float = option(0.01, "The weight of the entropy, before it is tuned.", above=0)
        target_entropy: float = option(-1.0, "The entropy that the temperature aims for, for each value of an action.")

    config: Options
    worth_varying = {
        "gamma": "0.95,0.98,0.99,0.995",
        "n_step": "1,3,5",
        "tau": "0.003..0.05",
        "pessimism": "none,0,0.5,1",
        "target_entropy": "-2,-1,-0.5,0",
        "minibatch_size": "64,128,256",
    }

    @classmethod
    def default_options(cls, task: Task) -> dict[str, object]:
        acting = {"steps": 100_000, "actors": 1, "envs_per_actor": 1, "rollout_length": 16, "episode_window": 10}
        replay: dict[str, object] = {"replay_size": 1_000_000, "n_step": 1}
        replay |= {"replay_start": min(max(task.steps // 6, 1_000), 5_000)}
        replay |= {"updates_per_step": task.rate(4, 1 / 4), "minibatch_size": 128, "tau": 0.02, "gamma": 0.99}
        replay |= {"policy_delay": task.count(4, 2), "target_entropy": -0.5}
        network = {"hidden": _HIDDEN, "activation": "relu", "lr": 1.5e-3, "optimiser_eps": 1e-8, "max_grad_norm": None}
        images: dict[str, object] = {"lr": 3e-4, "replay_size": 100_000, "updates_per_step": 0.5, "policy_delay": 2}
        flat = acting | replay | network
        held = {"held_noise_steps": min(task.held_noise_steps, _MOST_HELD_NOISE_STEPS)}
        # An update takes several times as long with a core, which learns only in the steps of the policy.
        memory = {"updates_per_step": task.rate(1 / 2, 1 / 4), "policy_delay": 2}
        # Steps from a policy that plays well already are worth following further, and keep the critics from guessing.
        guided = {"n_step": 6}
        images = flat | images
        return shared_defaults(task, flat | held, grids=images, screens=images, memory=memory, guided=guided)

    @classmethod
    def check_options(cls, options: SimpleNamespace, task: Task) -> Iterator[str]:
        yield from super().check_options(options, task)
        if task.discrete:
            other = "ppo" if task.continuous else "dqn or --algo ppo"
            yield f"{cls.__name__} needs continuous actions, but the env takes discrete ones. Use --algo {other}."
        elif task.unbounded:
            yield (
                f"{cls.__name__} squashes its actions into their bounds, but the env's action space has an infinite "
                "bound. Give its Box a finite low and high, or use --algo ppo."
            )
        if options.separate_critic:
            yield f"{cls.__name__} always has critics of its own: drop --separate-critic."
        if options.target_entropy >= math.log(2):
            yield "--target-entropy must be below 0.69, which is the entropy of a uniformly random action."

    def __init__(self, policy: Policy, optimiser: Optimiser, config: Options) -> None:
        super().__init__(policy, optimiser, config)
        assert isinstance(policy.head, SquashedGaussian)
        self._draw_actions = policy.head.reparameterised
        self._awaits_termination = config.pessimism is None
        self.pessimism = config.pessimism or 0.0
        self.critics = Critics(policy, config.critic_layer_norm)
        self.target = deepcopy(self.critics).requires_grad_(False)
        self.critic_optimiser = self.add_optimiser(self.critics)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature), device=policy.device))
        self.wanted_entropy = config.target_entropy * policy.spaces.actions.continuous
        policy.epsilon.fill_(1.0)  # actions are uniformly random until the first update

    def after_warm_start(self) -> None:
        """Has the policy fill the buffer, in place of random play."""
        self.policy.epsilon.zero_()

    def acting_parameters(self) -> list[Tensor]:
        return [*super().acting_parameters(), self.log_temperature]

    def after_update(self, rollout: Rollout, metrics: Metrics, progress: float) -> None:
        if self._awaits_termination and any(self.optimiser.group.gather(bool(rollout.terminated.any()))):
            self._grow_cautious()

    def _grow_cautious(self) -> None:
        self._awaits_termination = False
        self.pessimism = _PESSIMISM

    def state_dict(self) -> dict[str, object]:
        return {"awaits_termination": self._awaits_termination}

    def load_state_dict(self, state: Mapping[str, object]) -> None:
        if self._awaits_termination and not state["awaits_termination"]:
            self._grow_cautious()

    def update(self, batch: Iterable[Transitions], progress: float) -> Metrics:
        metrics: Metrics = {}
        for transitions in batch:
            next_noise, noise = hardware.tensor(self.draw_noise(len(transitions.actions)), self.policy.device)
            trains_policy = (self.critic_optimiser.updates + 1) % self.config.policy_delay == 0
            with torch.set_grad_enabled(trains_policy):
                sample = transitions.unrolled(self.policy)
            targets = self.targets(sample, next_noise)
            metrics |= self._train_critics(sample, targets)
            if trains_policy:
                metrics |= self._train_policy(sample, targets, noise)
            for slow, new in zip(self.target.parameters(), self.critics.parameters(), strict=True):
                slow.lerp_(new.detach(), self.config.tau)
        return metrics | self.set_exploration(progress)

    def set_exploration(self, progress: float) -> Metrics:
        """Ends the random play once the policy has learned, and returns the temperature as a figure."""
        if self.optimiser.updates:
            self.policy.epsilon.zero_()
        return {"learner/temperature": self.log_temperature.detach().exp()}

    def draw_noise(self, size: int) -> Tensor:
        """Returns the standard normal numbers of one update, [2, n, size]: for the next actions, and the new ones."""
        return torch.randn(2, self.policy.spaces.actions.continuous, size, generator=self.generator)

    @torch.no_grad()
    def targets(self, batch: Transitions, noise: Tensor) -> Tensor:
        """Returns the n-step targets, [N], which bootstrap from the soft value of `next_obs`."""
        outputs = batch.evaluate_next(self.policy)
        actions, log_prob = self._draw_actions(outputs.flat.outputs, noise)
        memory = outputs.features if batch.sequences else None
        values = cautious_value(self.target(batch.next_obs, actions, memory), self.pessimism)
        return batch.targets(values - self.log_temperature.exp() * log_prob, self.config.gamma)

    def _train_critics(self, batch: Transitions, targets: Tensor) -> Metrics:
        memory = batch.evaluate(self.policy).features.detach() if batch.sequences else None
        values = self.critics(batch.obs, batch.actions, memory)
        errors = values - targets
        batch.errors.append(errors.detach().abs().mean(0))
        loss = (errors.square() * batch.weights).mean()
        metrics = self.gradient_step({"critic": loss}, optimiser=self.critic_optimiser)
        return metrics | {"learner/mean_q": values.detach().mean()}

    def _train_policy(self, batch: Transitions, targets: Tensor, noise: Tensor) -> Metrics:
        outputs = batch.evaluate(self.policy)
        actions, log_prob = self._draw_actions(outputs.flat.outputs, noise)
        memory = outputs.features.detach() if batch.sequences else None
        values = cautious_value(self.critics(batch.obs, actions, memory), self.pessimism)
        entropy = -log_prob.detach().mean()
        terms = {
            "policy": (self.log_temperature.detach().exp() * log_prob - values).mean(),
            "temperature": self.log_temperature * (entropy - self.wanted_entropy),
            "value": (outputs.values - values.detach()).square().mean() / 2,
        }
        if batch.sequences:  # the policy alone would never learn to remember what only the critics can put to use
            errors = self.critics(batch.obs, batch.actions, outputs.features) - targets
            terms["memory"] = (errors.square() * batch.weights).mean()
        weights = {"value": 1.0 if batch.sequences else VALUE_COEF}  # a core's features are shaped by values anyway
        metrics = self.gradient_step(self.with_extra_losses(terms, batch, outputs), weights)
        return metrics | {"learner/entropy": entropy}
