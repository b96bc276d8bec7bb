"""Chooses the collector of an actor, an inline learner or an evaluation. It imports torch only for tensor envs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from actorlearner.collector import ActorIdentity, Collecting, Collector
from actorlearner.config.schema import Config
from actorlearner.games.collecting import GameCollector
from actorlearner.rollout import POLICY
from actorlearner.spaces import is_game


def open_collector(policies: Any, config: Config, identity: ActorIdentity, beat: Callable[[], None]) -> Collecting:
    """Opens the envs that `policies` are to play: an actor's `Policies`, or a `PolicyGroup`, which tensor envs need."""
    if is_game(policies.spaces):
        return GameCollector(config, identity, policies, beat)
    if config.env.env_backend == "tensor":
        from actorlearner.tensor.collector import TensorCollector

        return TensorCollector(policies.by_name[POLICY], config, identity, beat)
    spec = policies.rollout_spec(POLICY, config.actor.rollout_length, config.actor.envs_per_actor)
    return Collector(config, identity, spec, partial(policies.acting, POLICY), beat)
