"""Runs policies in the process that needs their actions."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch

from actorlearner import fast
from actorlearner.actor.collector import Collector
from actorlearner.config.schema import Config, PolicyConfig
from actorlearner.data.rollout import POLICY, RolloutSpec
from actorlearner.envs.identity import ActorIdentity
from actorlearner.fast.acting import runner_for
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.policy import PRECISIONS, Policy
from actorlearner.policy.runner import Runner
from actorlearner.policy.weights import NamedWeights, fixed_weights, synced_weights, whole_weights
from actorlearner.processes import hardware
from actorlearner.transport.messages import FrozenPolicy, Grant, RunDescription, Weights


class PolicyGroup:
    """Runs policies that this process holds, by name."""

    def __init__(self, by_name: Mapping[str, Policy], config: Config, deterministic: bool = False) -> None:
        self.by_name = dict(by_name)
        self.spaces = {name: policy.spaces for name, policy in by_name.items()}
        self.places = max(1, config.actor.actors) * config.actor.envs_per_actor  # over which epsilons are spread
        self._config = config
        self._deterministic = deterministic

    def rollout_spec(self, policy: str, length: int, envs: int) -> RolloutSpec:
        return self.by_name[policy].rollout_spec(length, envs)

    def runner(self, policy: str, slots: np.ndarray, seed: int) -> Runner:
        positions = slots % self.places / max(self.places - 1, 1)
        return runner_for(self.by_name[policy], self._config.compute, positions, seed, self._deterministic)

    def greedy(self) -> "PolicyGroup":
        return PolicyGroup(self.by_name, self._config, deterministic=True)

    def frozen(self, described: Mapping[str, FrozenPolicy]) -> "PolicyGroup":
        built = {}
        for name, each in described.items():
            blueprint = Blueprint.rebuild(each["blueprint"]) if "blueprint" in each else self.by_name[name].blueprint
            with torch.random.fork_rng(devices=[]):
                policy = Policy(replace(blueprint, config=replace(blueprint.config, orthogonal_init=False)))
            whole_weights(policy).load(each["weights"])
            built[name] = policy.to(next(iter(self.by_name.values())).device).eval().requires_grad_(False)
        return PolicyGroup(built, self._config)


class LocalPolicies(PolicyGroup):
    """Holds copies of a learner's policies, which are built from its welcome."""

    def __init__(
        self, welcome: RunDescription, config: Config, own: Mapping[str, object], device: torch.device
    ) -> None:
        """`own` has the options that beat the welcome's, such as classes that cannot be imported."""
        objects = {name: value for name, value in own.items() if name in PolicyConfig.__dataclass_fields__}
        objects["orthogonal_init"] = False  # slow, and the learner's weights replace the result
        sent = welcome["precision"]
        used = hardware.acting_precision(sent, device)
        by_name = {}
        weights = {}
        for name, described in (welcome["policies"] or {}).items():
            policy = Policy(Blueprint.rebuild(described["blueprint"], objects)).to(device).eval().requires_grad_(False)
            fixed_weights(policy).load(np.asarray(described["fixed"]))
            policy.precision = PRECISIONS[used]
            weights[name] = synced_weights(policy, PRECISIONS[sent], cast=used == sent)
            fast.accelerate_actor(policy, config.compute)
            by_name[name] = policy
        super().__init__(by_name, config)
        self.version = -1  # how many batches their weights have learned from
        self._weights = NamedWeights(weights)
        self.fingerprint = self._weights.fingerprint

    def load(self, grant: Grant) -> None:
        """Moves on to the weights that a grant brings."""
        assert grant["weights"] is not None
        self.load_weights(grant["version"], grant["weights"])

    def load_weights(self, version: int, weights: Weights) -> None:
        self._weights.load(weights)
        self.version = version


def collector_for(
    policy: Policy,
    config: Config,
    identity: ActorIdentity,
    on_progress: Callable[[], None] = lambda: None,
    deterministic: bool = False,
) -> Collector:
    """Opens an actor's envs, to be played by one local policy that is no game's."""
    return Collector(config, identity, PolicyGroup({POLICY: policy}, config, deterministic), on_progress)
