"""Gives each env of a run its own number and seed."""

from dataclasses import dataclass

import numpy as np

from actorlearner.config.schema import Config
from actorlearner.envs.backends import PROBES


@dataclass(frozen=True)
class ActorIdentity:
    """Says which actor of its run this is."""

    actor_id: int = 0
    rank: int = 0
    device: str = "cpu"
    # These keep an actor that starts again, or in a resumed run, from replaying the same episodes.
    start_version: int = 0
    incarnation: int = 0
    evaluates: bool = False

    def first_env_index(self, config: Config) -> int:
        """Returns the `env_index` of env 0. Probes and evaluation come first, since any number of actors may join."""
        if self.evaluates:
            return PROBES
        earlier_actors = self.actor_id * config.cluster.learners + self.rank
        return PROBES + config.evaluation.eval_envs + earlier_actors * config.actor.envs_per_actor

    def offered(self, config: Config, env: int = 0) -> dict[str, object]:
        """Returns the keywords that an env's factory is given if it has parameters of those names."""
        index = self.first_env_index(config) + env
        return {"rank": self.rank, "actor_id": self.actor_id, "device": self.device, "env_index": index}

    def first_seed(self, config: Config) -> int:
        """Returns the seed of env 0. Env i adds i, and no two envs of one start of a run have the same."""
        base = np.random.SeedSequence([config.run.seed, self.start_version, self.incarnation]).generate_state(1)[0]
        return int(base) % 2**30 + (self.actor_id * config.cluster.learners + self.rank) * config.actor.envs_per_actor
