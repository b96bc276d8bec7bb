"""From the options that the user set to a whole config: looks at the env and the machine, and checks the result."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from actorlearner import algorithms, hardware
from actorlearner.config import combinations, loading, unused
from actorlearner.config.defaults import defaults_for
from actorlearner.config.schema import Config, EnvConfig, section
from actorlearner.envs import atari
from actorlearner.envs.backends import probe
from actorlearner.errors import UsageError
from actorlearner.policy.frontend import Frontend
from actorlearner.spaces import Spaces
from actorlearner.transport.sockets import DEFAULT_BIND

log = logging.getLogger(__name__)
_REFERENCES = ("env", "wrappers", "encoder", "encoders", "policy", "transforms", "frozen_encoder", "algo")


def resolve(given: Mapping[str, Any], mode: str, local_ranks: int | None = None) -> tuple[Config, Spaces]:
    """`local_ranks` is how many ranks share this machine, where that is not all of them."""
    given = anchored(given)
    algorithm = algorithms.find(given.get("algo", "impala"))
    device = hardware.device(given.get("device", "auto"))
    spaces = probe(
        section(EnvConfig, given),
        given.get("seed", 0) % 2**30,
        {"device": str(device)} if given.get("actors") == 0 else {},
    )
    if spaces.left_out:
        log.warning(f"{', '.join(spaces.left_out)} is text, and is left out of what the policy sees")
    if algorithm.replays and spaces.actions.continuous:
        raise UsageError(f"DQN needs discrete actions, but the env takes {spaces.action_space}. Use --algo ppo.")
    leaves = [] if given.get("frozen_encoder") else Frontend(spaces.leaves, given.get("transforms", ()), None).leaves
    images, screens = any(leaf.axes for leaf in leaves), any(leaf.is_screen for leaf in leaves)
    costly = images or bool(given.get("frozen_encoder"))
    continuous = bool(spaces.actions.continuous)
    defaults = defaults_for(
        algorithm.defaults, images, screens or not leaves, continuous, atari.is_atari(given.get("env"))
    )
    if given.get("env_backend") == "process" and not given.get("env_workers"):  # each env is a process
        defaults["envs_per_actor"] = min(16, defaults.get("envs_per_actor", 16))
    options = Config.of(defaults | given).options()
    cpus = max(1, hardware.cpus() // (local_ranks or options["learners"]))
    options |= {name: value for name, value in _layout(options, given, cpus, costly).items() if name not in given}
    if options["precision"] == "auto":
        # Small batches gain nothing, and a Gaussian with a narrow spread needs the digits.
        steps = options["rollout_length"] * options["envs_per_actor"] * options["batch_rollouts"]
        gains = screens or (options["minibatch_size"] or steps) >= (256 if images else 2048)
        options["precision"] = "bf16" if gains and not continuous and hardware.has_bf16(device) else "fp32"
    if mode == "learner":
        if not options["actors"]:
            raise UsageError("with --actors 0 the learner steps the envs itself: use `train`, or give --actors.")
        options["bind"] = options["bind"] or DEFAULT_BIND
    config = Config.of(options)
    problems = list(combinations.problems(config, algorithm.replays))
    if config.algorithm.random_shift and not images:
        problems.append("--random-shift moves images, and the policy sees none.")
    loading.refuse(problems)
    if config.compute.cuda_graphs and device.type != "cuda":
        log.warning("--cuda-graphs will have no effect without a CUDA device")
    kinds = issubclass(algorithm, algorithms.PPO), algorithm.replays, atari.is_atari(config.env.env)
    for notice in unused.notices(config, Config.of(defaults), *kinds):
        log.warning(notice)
    return config, spaces


def anchored(given: Mapping[str, Any]) -> dict[str, Any]:
    """Names as they are saved: files by their whole path, so that a run can be used from any folder."""
    options = {name: _anchor(value) if name in _REFERENCES else value for name, value in given.items()}
    for name in ("frozen_encoder", "warm_start", "key"):
        if isinstance(value := options.get(name), str) and (os.path.exists(value) or not re.search("[:<]", value)):
            options[name] = os.path.abspath(Path(value).expanduser())
    if isinstance(algo := options.get("algo"), str) and algo.lower() in algorithms.BUILT_IN:
        options["algo"] = algo.lower()
    return options


def _anchor(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_anchor, value))
    if isinstance(value, dict):
        return {key: _anchor(item) for key, item in value.items()}
    if isinstance(value, str) and (parts := value.rpartition(":"))[0].endswith(".py"):
        return f"{os.path.abspath(os.path.expanduser(parts[0]))}:{parts[2]}"
    return value


def _layout(options: Mapping[str, Any], given: Mapping[str, Any], cpus: int, costly: bool) -> dict[str, Any]:
    """Actors, batch and threads for `cpus` cores. `costly` says that the network is a CNN."""
    fixed = options["lag"] != "free"
    # More actors than these would change how the defaults learn: by the batch with a fixed lag, or else by the lag.
    actors = given.get("actors", min(4 if fixed else 8, cpus if costly and cpus <= 2 else max(1, cpus - 1)))
    idle = cpus if options["lag"] == 0 else cpus - actors * options["actor_threads"]
    # A small network is slower on several threads.
    return {
        "actors": actors,
        "batch_rollouts": max(1, actors) if fixed else 1,
        "threads": max(1, min(idle, 16)) if costly else 1,
    }
