"""Completes the user's options by looking at the env and the machine, and checks the result."""

import logging
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from actorlearner import fast, hardware
from actorlearner.algorithms import Algorithm, Task, registry
from actorlearner.config import combinations, loading
from actorlearner.config.schema import OPTIONS, POLICY_REFERENCES, Config, EnvConfig, GameConfig, PolicyConfig, section
from actorlearner.envs.backends import probe, require_separate_copies
from actorlearner.envs.suites import AtariMaker, maker_of
from actorlearner.errors import UsageError
from actorlearner.games import probing
from actorlearner.games.opponents import is_saved_policy
from actorlearner.launch import room, warm_start
from actorlearner.launch.options import complete
from actorlearner.policy.frontend import Frontend, understood
from actorlearner.rollout import POLICY
from actorlearner.spaces import Spaces, is_game
from actorlearner.tensor import opening
from actorlearner.tensor.host import on_host
from actorlearner.tensor.interfaces import privileged_keys
from actorlearner.transport.sockets import DEFAULT_BIND

log = logging.getLogger(__name__)
_REFERENCES = ("env", "eval_env", "wrappers", "opponents", "algo", "optimiser", "compute_reward", *POLICY_REFERENCES)


def resolve(
    given: Mapping[str, Any], mode: str, local_ranks: int | None = None, saved: Mapping[str, Any] | None = None
) -> tuple[Config, dict[str, Spaces]]:
    """Returns the config and each policy's spaces.

    `local_ranks` is how many ranks share this machine, if not all. `saved` has the options of a run that is resumed.
    """
    given = anchored(complete(given))
    if mode == "learner":
        given["bind"] = given.get("bind") or DEFAULT_BIND
    if given.get("warm_start") and saved is None:
        given = warm_start.with_inherited_options(given)
    device = hardware.device(given.get("device", "auto"))
    policy_spaces, given = _probe(given, device)
    if left_out := dict.fromkeys(name for spaces in policy_spaces.values() for name in spaces.left_out):
        log.warning(f"{', '.join(left_out)} is text, and is left out of what the policy sees")
    task = _task(given, policy_spaces)
    if registry.is_auto(given):
        choice = registry.choose(task, given)
        given["algo"] = choice.name
        log.info(f"auto chose {choice.name}, since {choice.reason}")
    algorithm = registry.find(given["algo"])
    costly = task.images or bool(given.get("frozen_encoder"))

    def laid_out(task: Task) -> tuple[dict[str, Any], dict[str, Any], bool]:
        defaults = _defaults(algorithm, task, given, saved)
        options = defaults | given
        cpus = max(1, hardware.cpus() // (local_ranks or options["learners"]))
        chosen = {name: options[name] for name in (*algorithm.default_options(task), *given)}
        native = not costly and device.type == "cpu" and fast.is_for_the_kernels(algorithm, options)
        layout = _layout(options, chosen, cpus, costly, native, task)
        return defaults, options | {name: value for name, value in layout.items() if name not in chosen}, native

    # The batch follows the budget and the actors, and an algorithm has its own defaults for those.
    task = replace(task, steps=laid_out(task)[1]["steps"])
    options = laid_out(task)[1]
    ranks = options["learners"] if options["rank_data"] == "own" else 1
    task = replace(task, rollouts=options["batch_rollouts"] * ranks)
    defaults, options, native = laid_out(task)
    if options["precision"] == "auto":
        # Small batches gain nothing, and a Gaussian with a narrow spread needs the digits.
        steps = options["rollout_length"] * options["envs_per_actor"] * options["batch_rollouts"]
        gains = (task.images and task.screens) or (options["minibatch_size"] or steps) >= (256 if task.images else 2048)
        narrow = native and max(options["hidden"], default=0) < 512  # torch's overhead would outweigh bf16
        if narrow or task.continuous or not (gains and options["fast"]):  # or else each machine decides by its hardware
            options["precision"] = "fp32"
    if options["cutoff_share"] < 1 and "cudnn_autotune" not in given:  # rollouts that are cut short vary in shape
        options["cudnn_autotune"] = False
    if mode == "learner" and not options["actors"]:
        raise UsageError("with --actors 0 the learner steps the envs itself: use `train`, or give --actors.")
    config = Config.of(options)
    loading.refuse([*registry.problems(config, task), *probing.problems(config, policy_spaces)])
    loading.refuse(list(room.problems(config, policy_spaces, device.type == "cpu")))
    if not isinstance(algorithm.head, str | None):  # a saved config has only its name
        config = Config.of(options | {"distribution": algorithm.head})
    _check_envs(config, policy_spaces)
    if config.compute.cuda_graphs and device.type != "cuda":
        log.warning("--cuda-graphs will have no effect without a CUDA device")
    for notice in (*registry.notices(config, defaults), *combinations.notices(config, defaults, task.atari)):
        log.warning(notice)
    return config, policy_spaces


def _task(given: Mapping[str, Any], policy_spaces: Mapping[str, Spaces]) -> Task:
    seeing = section(PolicyConfig, given)
    seen = [] if seeing.frozen_encoder else [understood(spaces, seeing) for spaces in policy_spaces.values()]
    leaves = [leaf for spaces in seen for leaf in Frontend(spaces.leaves, seeing, None).leaves]
    actions = [spaces.actions for spaces in policy_spaces.values()]
    return Task(
        images=any(leaf.axes for leaf in leaves),
        screens=any(leaf.is_screen for leaf in leaves) or not leaves,
        discrete=any(each.sizes for each in actions),
        continuous=any(each.continuous for each in actions),
        atari=isinstance(maker_of(given["env"]), AtariMaker),
        unbounded=any(each.unbounded for each in actions),
        steps=given.get("steps", Task.steps),
        memory=seeing.core != "none",
        game=is_game(policy_spaces),
        self_play=bool(given.get("self_play")) and is_game(policy_spaces),
        tensor=given.get("env_backend") == "tensor",
        choices=() if seeing.policy else max((tuple(each.sizes) for each in actions), key=math.prod),
        envs=given.get("envs_per_actor"),
    )


def _defaults(
    algorithm: type[Algorithm], task: Task, given: Mapping[str, Any], saved: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns the algorithm's defaults, with a number of envs that suits the way in which they are stepped."""
    if saved is not None:  # a run that was saved before an option existed goes on without it
        table = OPTIONS | registry.all_options(algorithm)
        return {name: loading.default_of(entry) for name, entry in table.items()} | dict(saved)
    defaults = registry.defaults(algorithm, task, given)
    if given.get("env_backend") == "process" and not given.get("env_workers"):  # each env is a process
        defaults["envs_per_actor"] = min(16, defaults["envs_per_actor"])
    ranks = given.get("learners", 1) if given.get("rank_data", "own") != "own" else 1
    multiple = math.lcm(given.get("env_workers") or 1, 2 if given.get("double_buffer") else 1, ranks)
    return defaults | {"envs_per_actor": math.ceil(defaults["envs_per_actor"] / multiple) * multiple}


def _check_envs(config: Config, policy_spaces: Mapping[str, Spaces]) -> None:
    scored = config.for_evaluation().env
    scored_differs = scored.env is not config.env.env or config.evaluation.eval_env_kwargs
    if is_game(policy_spaces):
        if scored_differs:
            probing.require_playable(scored, config.game, policy_spaces)
        return
    require_separate_copies(config.env, config.actor.envs_per_actor)
    if scored_differs:
        if difference := probe(on_host(scored), config.run.seed % 2**30).differs_from(policy_spaces[POLICY]):
            raise UsageError(f"the env of evaluations has {difference}. It needs the spaces of the training env.")
        require_separate_copies(scored, config.evaluation.eval_envs if config.actor.envs_per_actor > 1 else 1)


def _probe(given: dict[str, Any], device: torch.device) -> tuple[dict[str, Spaces], dict[str, Any]]:
    """Returns each policy's spaces, and the options with those that follow from the envs that have now been made."""
    if given.get("env_backend") != "tensor":
        offered = {"device": str(device)} if given.get("actors") == 0 else {}
        seed = given.get("seed", 0) % 2**30
        return probing.probe(section(EnvConfig, given), section(GameConfig, given), seed, offered), given
    config = registry.provisional(given)
    loading.refuse(list(combinations.problems(config)))
    spaces = opening.probe(config, device)
    found = {"envs_per_actor": config.actor.envs_per_actor, "critic_only": privileged_keys(spaces)}
    return {POLICY: spaces}, found | given


def anchored(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns names as they are saved: files by their whole path, so that a run can be used from any folder."""
    options = {name: _anchor(value) if name in _REFERENCES else value for name, value in given.items()}
    for name in ("frozen_encoder", "warm_start", "key"):
        if isinstance(value := options.get(name), str) and (os.path.exists(value) or not re.search("[:<]", value)):
            options[name] = os.path.abspath(Path(value).expanduser())
    if opponents := options.get("opponents"):
        options["opponents"] = tuple(
            os.path.abspath(Path(each).expanduser()) if is_saved_policy(each) else each for each in opponents
        )
    for name in ("algo", "optimiser"):
        if isinstance(value := options.get(name), str) and value.isalnum():
            options[name] = value.lower()
    return options


def _anchor(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_anchor, value))
    if isinstance(value, dict):
        return {key: _anchor(item) for key, item in value.items()}
    if isinstance(value, str) and (parts := value.rpartition(":"))[0].endswith(".py"):
        return f"{os.path.abspath(os.path.expanduser(parts[0]))}:{parts[2]}"
    return value


def _layout(
    options: Mapping[str, Any], given: Mapping[str, Any], cpus: int, costly: bool, native: bool, task: Task
) -> dict[str, Any]:
    """Chooses actors, batch and threads for `cpus` cores. `costly` is for a CNN, and `native` for an MLP in C."""
    fixed = options["lag"] != "free"
    # More actors than these would change how the defaults learn: by the batch with a fixed lag, or else by the lag.
    most = 4 if fixed else task.size(2, 8)
    most = min(most, cpus if costly and cpus <= 2 else max(1, cpus - 1))
    rollouts = given.get("batch_rollouts", 0) if fixed else 0  # of which each actor must give equally many
    actors = given.get("actors", max(count for count in range(1, most + 1) if rollouts % count == 0))
    waiting = options["lag"] == 0 or options["updates_per_step"] >= 1  # actors, for most of the time of an update
    idle = cpus if waiting else cpus - actors * options["actor_threads"]
    # While the server chooses for one half of an actor's envs, the other half can step.
    halves = options["envs_per_actor"] % 2 == (options["env_workers"] or 0) % 2 == 0
    return {
        "actors": actors,
        "double_buffer": options["inference"] == "central" and halves and not task.game,
        "batch_rollouts": max(1, actors) if fixed else 1,
        "threads": max(1, min(idle, 16)) if costly or native else 1,  # in torch, a small network is slower on several
    }
