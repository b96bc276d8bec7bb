"""Holds what one rank trains each policy with: the algorithm, its optimisers and its feed."""

import time
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import numpy as np
import torch

from actorlearner import fast
from actorlearner.algorithms import registry
from actorlearner.algorithms.base import Algorithm, Metrics, own_methods
from actorlearner.algorithms.feeds.base import FeedState
from actorlearner.algorithms.feeds.device import DeviceMover
from actorlearner.algorithms.feeds.rewards import RewardScaler
from actorlearner.algorithms.group import Group
from actorlearner.algorithms.horizon import Horizon
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.algorithms.prices import Prices
from actorlearner.algorithms.trained_modules import TrainedModules
from actorlearner.config import imports, keywords
from actorlearner.config.plain_data import plain
from actorlearner.config.schema import Config
from actorlearner.data.rollout import Rollout, Rollouts
from actorlearner.errors import UsageError
from actorlearner.learner.guide import Guide
from actorlearner.policy.policy import PRECISIONS, Policy
from actorlearner.policy.record import Record, SavedPolicy
from actorlearner.policy.weights import NamedWeights, synced_weights
from actorlearner.processes import hardware

Figure = TypeVar("Figure")


@dataclass
class Update:
    """Records what was learned from one batch."""

    batch: Rollout
    metrics: Metrics
    seconds: float


class Trainer:
    """Trains one policy on one rank."""

    def __init__(self, config: Config, policy: Policy, device: torch.device, group: Group) -> None:
        """Starts every rank from rank 0's weights, so all ranks make their trainers together."""
        self.policy = policy.to(device).train()
        self.group = group
        self._config = config
        earlier = policy.record  # of a warm start
        policy.record = Record()
        self.precision = hardware.precision(config.compute.precision, device)
        policy.precision = PRECISIONS[self.precision]
        policy.epsilon.zero_()  # a warm start may have brought another algorithm's
        policy.log_prob_moves_normalisers = False  # they move after each update, by its batch alone
        group.broadcast_in_place([*policy.parameters(), *policy.buffers()])
        self.optimiser = fast.optimiser_for(list(policy.parameters()), config, group)
        self.horizon = Horizon(config, group.all_reduce_sum, registry.find(config.algorithm.algo).feed.longest_horizon)
        self.prices = Prices(config.guidance.limit, group.all_reduce_sum)
        policy.samples |= bool(config.guidance.limit)  # its likeliest actions have another cost than training's
        self.algorithm = _algorithm(config, self.horizon.gamma, policy, self.optimiser)
        seed = int(np.random.SeedSequence([config.run.seed, group.rank]).generate_state(1)[0])
        self.algorithm.generator.manual_seed(seed)
        modules = TrainedModules(self.algorithm)
        modules.adopt()
        if earlier.options.get("algo") == plain(config.algorithm.algo):
            modules.take_over(earlier.parts)
        if config.run.warm_start:
            self.algorithm.after_warm_start()
        self.update_path = fast.accelerate(self.algorithm, config, self.precision)
        self.path = self.update_path.description
        self.optimisers = [each for each in modules.optimisers.values() if each.parameters and each.rule]
        spec = policy.rollout_spec(
            config.actor.rollout_length, config.actor.envs_per_actor * config.actor.batch_rollouts
        )
        rewards = RewardScaler(config.algorithm, self.horizon.gamma, group.all_reduce_sum)
        rewards.load_state_dict(earlier.rewards)
        self.feed = type(self.algorithm).feed(config, spec, DeviceMover(device), rewards, seed, group)
        self.weights = synced_weights(policy)
        self._has_own_rewards = "rewards" in own_methods(type(self.algorithm), Algorithm)
        self._checked_modules = False
        self.guide: Guide | None = None  # which the launcher gives it
        # Whether it starts from a policy whose values nobody has learned, at least not as this algorithm does.
        self.lacks_critic = bool(config.run.warm_start) and not (
            earlier.has_values and earlier.options.get("distribution") == plain(config.policy.distribution)
        )
        if group.rank:  # the weights were drawn from the same seed on every rank, and nothing else should be
            torch.manual_seed(seed)

    def update(self, rollout: Rollout, progress: float) -> Update:
        start = time.monotonic()
        for optimiser in self.optimisers:
            optimiser.schedule(progress)
        self._follow_episodes(rollout)
        paid = self._with_own_rewards(rollout) if self._has_own_rewards else rollout
        if self._config.guidance.limit:
            rewards = self.feed.rewards
            rewards.prices = self.prices.observe(replace(paid, reward=rewards.clipped(paid.reward)), progress)
        batch = self.feed.batch(paid, progress)
        metrics: Metrics = {}
        with self.guide.around_update(rollout, progress, metrics) if self.guide else nullcontext():
            metrics |= self.update_path.update(batch, progress) or {}
        self.guide = self.guide if self.guide and self.guide.spent < 1 else None
        self.feed.after_update()
        self.policy.observe(self.feed.as_learned_from(rollout), self.group.all_reduce_sum)
        # Metrics wait for the next report, and a loss among them would keep its graph alive until then.
        metrics = {name: each.detach() if torch.is_tensor(each) else each for name, each in metrics.items()}
        self.algorithm.after_update(rollout, metrics, progress)
        return Update(rollout, metrics, time.monotonic() - start)

    def _follow_episodes(self, rollout: Rollout) -> None:
        self.horizon.observe(rollout)
        if (gamma := self.horizon.gamma) != self.feed.rewards.gamma:
            self.feed.rewards.gamma = gamma
            self.algorithm.config = replace(self.algorithm.config, gamma=gamma)

    @torch.no_grad()
    def _with_own_rewards(self, rollout: Rollout) -> Rollout:
        with self.feed.mover.moving() as move:
            batch = replace(rollout, reward=rollout.reward + 0).map(move)  # a copy, to be changed in place
        reward = self.algorithm.rewards(batch)
        if (shape := tuple(getattr(reward, "shape", ()))) != (wanted := tuple(rollout.reward.shape)):
            raise UsageError(f"rewards must return a tensor of shape [T, B], here {wanted}, not {shape}.")
        paid = torch.as_tensor(reward).float()
        placed = paid if torch.is_tensor(rollout.reward) else paid.cpu().numpy()
        return replace(rollout, reward=placed, extras={**rollout.extras, "env_reward": rollout.reward})

    @property
    def gradient_steps(self) -> int:
        return max(optimiser.updates for optimiser in self.optimisers)

    def figures(self) -> dict[str, float]:
        """Returns figures for a report, or raises if the run has diverged."""
        self.algorithm.after_report()
        if not self._checked_modules:
            self._checked_modules = True
            TrainedModules(self.algorithm).warn_of_untrained()
        checks = [optimiser.check() for optimiser in self.optimisers]
        skipped = sum(each["learner/skipped_updates"] for each in checks)
        discount = {"schedule/gamma": self.horizon.gamma} if self._config.algorithm.gamma is None else {}
        prices = self.prices.figures()
        return checks[0] | {"learner/skipped_updates": skipped} | discount | self.feed.metrics() | prices

    def policy_copy(self) -> Policy:
        """Returns the present policy as `load_policy` would: plain, on the CPU and in fp32."""
        with torch.random.fork_rng(devices=[]):
            policy = Policy(self.policy.blueprint)
        policy.load_state_dict(self.policy.state_dict())
        policy.duelling = self.policy.duelling
        policy.samples = self.policy.samples
        saved = {"parts": TrainedModules(self.algorithm).state_dict(), "rewards": self.feed.rewards.state_dict()}
        policy.record = Record.of(plain(self._config.options()), hardware.on_cpu(saved))
        return policy.eval()

    def state_dict(self) -> SavedPolicy:
        random = {"torch": torch.get_rng_state(), "algorithm": self.algorithm.generator.get_state()}
        if self.policy.device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self.policy.device)
        return {
            **self.policy.describe(),
            "parts": TrainedModules(self.algorithm).state_dict(),
            "algorithm": self.algorithm.state_dict(),
            "rewards": self.feed.rewards.state_dict(),
            "feed": self.feed.state_dict(),
            "horizon": self.horizon.state_dict(),
            "prices": self.prices.state_dict(),
            "guide": self.guide.state_dict() if self.guide else {"spent": 1.0},
            "random": random,
        }

    def load_state_dict(self, state: SavedPolicy) -> None:
        TrainedModules(self.algorithm).load_state_dict(state["parts"])
        self.algorithm.load_state_dict(state["algorithm"])
        self.feed.rewards.load_state_dict(state["rewards"])
        self.feed.load_state_dict(cast(FeedState, state["feed"]))  # the policy's record knows of no feeds
        self.horizon.load_state_dict(state["horizon"])
        self.prices.load_state_dict(state["prices"])
        self.policy.load_state_dict(state["weights"])  # the algorithm's constructor may change it
        random = state["random"]
        generator = self.algorithm.generator
        torch.set_rng_state(random["torch"])
        generator.set_state(random["algorithm"])
        if "cuda" in random and self.policy.device.type == "cuda":
            torch.cuda.set_rng_state(random["cuda"], self.policy.device)
        if self.group.rank:  # the saved state is rank 0's
            generator.manual_seed(generator.initial_seed() + self.gradient_steps * self.group.size + self.group.rank)
            torch.manual_seed(int(torch.randint(2**62, (), generator=generator)))


class Trainers(dict[str, Trainer]):
    """Holds the trainer of each of a run's policies, by name. With several, a figure's name ends in its policy's."""

    def __init__(self, trainers: Mapping[str, Trainer]) -> None:
        super().__init__(trainers)
        self.first = next(iter(self.values()))  # speaks for all about what they share: options, device and ranks
        self.group = self.first.group
        self.policies = {name: trainer.policy for name, trainer in self.items()}
        self.optimisers = [optimiser for trainer in self.values() for optimiser in trainer.optimisers]
        self.weights = NamedWeights({name: trainer.weights for name, trainer in self.items()})

    def learn_from(self, batch: Rollouts, progress: float) -> Iterator[Update]:
        """Updates each policy, except one of several for which no rank has a step."""
        for name, rollout in batch.items():
            if len(self) == 1 or any(self.group.gather(bool(rollout.counted.any()))):
                update = self[name].update(rollout, progress)
                update.metrics = self._named(update.metrics, name)
                yield update

    @property
    def gradient_steps(self) -> int:
        return max(trainer.gradient_steps for trainer in self.values())

    def updates(self, batches: int) -> int:
        """Returns what a run that has learned from so many batches reports as its updates."""
        return self.first.feed.updates(batches, self.gradient_steps)

    def figures(self) -> dict[str, float]:
        return {key: x for name, trainer in self.items() for key, x in self._named(trainer.figures(), name).items()}

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, policy in self.policies.items():
            yield from self._named(dict(policy.named_parameters()), name).items()

    def state_dict(self) -> dict[str, SavedPolicy]:
        return {name: trainer.state_dict() for name, trainer in self.items()}

    def load_state_dict(self, state: Mapping[str, SavedPolicy]) -> None:
        for name, trainer in self.items():
            trainer.load_state_dict(state[name])

    def _named(self, figures: dict[str, Figure], policy: str) -> dict[str, Figure]:
        return figures if len(self) == 1 else {f"{key}/{policy}": value for key, value in figures.items()}


def _algorithm(config: Config, gamma: float, policy: Policy, optimiser: Optimiser) -> Algorithm:
    kind = registry.find(config.algorithm.algo)
    extra = keywords.for_call(kind, keywords.usable(config.algorithm.algo_kwargs, "algo_kwargs"))
    named = imports.parameters(kind)
    if (unknown := extra.keys() - named.keys()) and not any(each.kind is each.VAR_KEYWORD for each in named.values()):
        raise UsageError(f"{kind.__name__} takes no {', '.join(sorted(unknown))}. See --algo-kwargs.")
    return kind(policy, optimiser, replace(registry.config_for(kind, config), gamma=gamma), **extra)
