"""The learner loop, and the parts that one rank learns with."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from actorlearner import algorithms, imports
from actorlearner.algorithms.base import Metrics
from actorlearner.algorithms.optimiser import Optimiser
from actorlearner.config import keywords
from actorlearner.config.schema import Config
from actorlearner.errors import UsageError
from actorlearner.feeds.device import Mover
from actorlearner.feeds.queue import QueueFeed
from actorlearner.feeds.replay import ReplayFeed
from actorlearner.feeds.rewards import Rewards
from actorlearner.group import Group
from actorlearner.policy import weights
from actorlearner.policy.policy import PRECISIONS, Policy
from actorlearner.rollout import POLICY, Rollout
from actorlearner.run import Run
from actorlearner.runs.profiles import Profile
from actorlearner.sources import Source


def learn(learner: "Learner", source: Source, run: Run, profile: Profile) -> None:
    for rollout in run.rounds():
        profile.at(run.version)
        metrics = learner.learn_from(rollout, run.progress)
        run.record(rollout, metrics)
        source.publish_if_due(run.version, learner.weights)


class Learner:
    def __init__(self, config: Config, policy: Policy, device: torch.device, group: Group) -> None:
        self.policy, self.group = policy.to(device).train(), group
        policy.precision = PRECISIONS[config.compute.precision]
        self.optimiser = Optimiser(policy.parameters(), config.optimiser, group, config.compute.precision == "fp16")
        kind, extra = algorithms.find(config.algorithm.algo), config.algorithm.algo_kwargs
        keywords.require_whole(extra, "algo_kwargs")
        named = imports.parameters(kind)
        if (unknown := extra.keys() - named.keys()) and not any(
            each.kind is each.VAR_KEYWORD for each in named.values()
        ):
            raise UsageError(f"{kind.__name__} takes no {', '.join(sorted(unknown))}. See --algo-kwargs.")
        # An algorithm of the user's own may want more of the network than a first gradient.
        built_in = kind in algorithms.BUILT_IN.values()
        if built_in and not config.compute.compile:
            policy.speed_up()
        if config.compute.cuda_graphs and device.type == "cuda":
            if not built_in:
                raise UsageError(f"--cuda-graphs needs a built-in algorithm, and {kind.__name__} is yours. Drop it.")
            policy.use_graphs()
        self.algorithm = kind(policy, self.optimiser, config.algorithm, **extra)
        seed = int(np.random.SeedSequence([config.run.seed, group.rank]).generate_state(1)[0])
        self.algorithm.generator.manual_seed(seed)
        self.rewards = Rewards(config.algorithm, group.total)
        self.feed: QueueFeed | ReplayFeed = QueueFeed(Mover(device))
        if kind.replays:
            actor, spaces, size = config.actor, policy.spaces, config.algorithm.minibatch_size or 1
            shape = actor.rollout_length, actor.envs_per_actor * actor.batch_rollouts
            leaves = policy.leaves + spaces.mask_leaves
            self.feed = ReplayFeed(config.replay, leaves, len(spaces.actions.sizes), shape, size, Mover(device), seed)
        self.weights = weights.changing(policy)
        if config.compute.compile:
            policy.network.compile()

    def learn_from(self, rollout: Rollout, progress: float) -> Metrics:
        self.optimiser.schedule(progress)
        metrics = self.algorithm.update(self.feed.batch(self.rewards.shape(rollout), progress), progress)
        self.policy.observe(rollout, self.group.total)
        return metrics

    def figures(self) -> dict[str, float]:
        """For a report. Raises if the run has diverged."""
        self.algorithm.after_report()
        return self.optimiser.check() | self.feed.metrics()

    def state_dict(self) -> dict[str, Any]:
        random = {"torch": torch.get_rng_state(), "algorithm": self.algorithm.generator.get_state()}
        if self.policy.device.type == "cuda":
            random["cuda"] = torch.cuda.get_rng_state(self.policy.device)
        policies = {POLICY: {"blueprint": self.policy.blueprint.describe(), "weights": dict(self.policy.state_dict())}}
        return {
            "policies": policies,
            "random": random,
            **{name: part.state_dict() for name, part in self._parts().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All but the policy, which has its weights before it is handed over."""
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self.policy.epsilon.copy_(state["policies"][POLICY]["weights"]["epsilon"])
        random = state["random"]
        torch.set_rng_state(random["torch"])
        self.algorithm.generator.set_state(random["algorithm"])
        if self.group.rank:  # the saved state is rank 0's
            self.algorithm.generator.manual_seed(
                self.algorithm.generator.initial_seed() + self.optimiser.updates * self.group.size + self.group.rank
            )
        if "cuda" in random and self.policy.device.type == "cuda":
            torch.cuda.set_rng_state(random["cuda"], self.policy.device)

    def _parts(self) -> dict[str, Any]:
        return {"optimiser": self.optimiser, "algorithm": self.algorithm, "rewards": self.rewards, "feed": self.feed}
