"""Works out the fraction of a GPU that each Ray worker reserves. Ray may hide every GPU from one that has none."""

import re

from actorlearner.config.schema import Config
from actorlearner.errors import UsageError

_FRACTION = 0.25


def for_actor(config: Config, cluster_gpus: float) -> float:
    """Returns an actor's fraction. It needs a GPU for its policy, or for an env whose keywords name one."""
    for_env = any(re.fullmatch(r"cuda(:\d+)?", str(value)) for value in config.env.env_kwargs.values())
    return _FRACTION if _is_gpu(config.actor.actor_device, "--actor-device", cluster_gpus) or for_env else 0


def for_rank(config: Config, cluster_gpus: float) -> float:
    """Returns a rank's fraction. It needs a GPU whenever actors do, since it makes envs and starts evaluations."""
    acting = for_actor(config, cluster_gpus)
    if not _is_gpu(config.compute.device, "--device", cluster_gpus):
        return acting
    # A whole card, unless that would leave none for another rank or for the actors. A cluster with none may yet grow.
    crowded = 0 < cluster_gpus < config.cluster.learners + bool(acting and config.actor.actors)
    return _FRACTION if crowded else 1


def _is_gpu(device: str, option: str, cluster_gpus: float) -> bool:
    if re.fullmatch(r"cuda:[1-9]\d*", device.lower()):
        raise UsageError(f"Ray chooses each worker's card, and shows it no other. Give {option} cuda, not {device}.")
    return device.lower().startswith("cuda") or (device == "auto" and cluster_gpus > 0)
