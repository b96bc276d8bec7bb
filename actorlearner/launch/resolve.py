"""Decides each option of a run, from the user's, an earlier run's, the env, the budget and the machine."""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from actorlearner import fast
from actorlearner.actor.games import probing
from actorlearner.algorithms import Algorithm, ReplayFeed, Task, registry
from actorlearner.config import combinations, imports, loading
from actorlearner.config.option import Option, default_values
from actorlearner.config.schema import OPTIONS, Config, starts_trained
from actorlearner.data.rollout import POLICY
from actorlearner.data.spaces import Spaces, is_game
from actorlearner.envs.backends import maker_for, probe, require_separate_copies
from actorlearner.envs.scripts import RANDOM
from actorlearner.envs.suites import AtariMaker, maker_of
from actorlearner.envs.tensor import making
from actorlearner.envs.tensor.interfaces import on_host, privileged_keys
from actorlearner.errors import UsageError
from actorlearner.launch import devices
from actorlearner.launch.earlier_runs import over_earlier_run
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.frontend import Frontend
from actorlearner.processes import hardware
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.evaluation import scoring
from actorlearner.transport.sockets import DEFAULT_BIND

log = logging.getLogger(__name__)
_EVALUATIONS = 20  # in a run that has scenarios for them
_WEIGHT_COPIES = 4  # the weights, their gradient and Adam's two moments
_OUTPUT_COPIES = 5  # the logits in two layouts, their log-probabilities, and the entropy's two steps


def resolve(
    given: Mapping[str, object], mode: str, local_ranks: int | None = None, checkpoint: Checkpoint | None = None
) -> tuple[Config, dict[str, Spaces]]:
    """Returns the checked config, with only its own algorithm's options, and each policy's spaces.

    `local_ranks` is how many ranks share this machine, if not all. `checkpoint` is that of a run that is resumed.
    """
    given, saved = over_earlier_run(anchored(given), checkpoint)
    if mode == "learner":
        given["bind"] = given.get("bind") or DEFAULT_BIND
    if (asked := Config.of(given).compute.device) != "auto":
        hardware.device(asked)  # a wrong one is refused before any env is made
    policy_spaces, given = _probe(given)
    if "critic_only" not in given and not is_game(policy_spaces):
        given["critic_only"] = hidden = privileged_keys(policy_spaces[POLICY], given.get("env_backend") == "tensor")
        if hidden:
            log.info(f"only the critic sees {', '.join(hidden)}. To show the actor more, give --critic-only yourself")
    if left_out := dict.fromkeys(name for spaces in policy_spaces.values() for name in spaces.left_out):
        log.warning(f"{', '.join(left_out)} is text, and is left out of what the policy sees")
    for key in Config.of(given).env.ignore_keys:
        if not any(spaces.has_key(key) for spaces in policy_spaces.values()):
            raise UsageError(f"--ignore-keys names {key!r}, which the observation lacks.")
    task = _task(given, policy_spaces)
    if registry.is_auto(given):
        choice = registry.choose(task, given)
        given["algo"] = choice.name
        log.info(f"auto chose {choice.name}, since {choice.reason}")
    algorithm = registry.find(given["algo"])
    defaults, config = _sized(algorithm, task, given, saved, torch.device("cpu"), local_ranks)

    if mode == "learner" and not config.actor.actors:
        raise UsageError("with --actors 0 the learner steps the envs itself: use `train`, or give --actors.")
    loading.refuse([*registry.problems(config, task), *probing.problems(config, policy_spaces)])
    device = hardware.device(devices.choose(config, policy_spaces).name)
    if device.type != "cpu":
        defaults, config = _sized(algorithm, task, given, saved, device, local_ranks)
    loading.refuse(list(_memory_problems(config, policy_spaces, device.type == "cpu")))
    _check_envs(config, policy_spaces)
    if config.compute.cuda_graphs and device.type != "cuda":
        log.warning("--cuda-graphs will have no effect without a CUDA device")
    for notice in (*registry.notices(config, defaults), *combinations.notices(config, defaults, task.atari)):
        log.warning(notice)
    return _in_effect(config, algorithm), policy_spaces


def _task(given: Mapping[str, object], policy_spaces: Mapping[str, Spaces]) -> Task:
    asked = Config.of(given)
    seeing = asked.policy
    seen = [] if seeing.frozen_encoder else [Blueprint(seeing, each).input_specs() for each in policy_spaces.values()]
    leaves = [leaf for specs in seen for leaf in Frontend(specs, seeing, None).leaves]
    actions = [spaces.actions for spaces in policy_spaces.values()]
    return Task(
        images=any(leaf.axes for leaf in leaves),
        screens=any(leaf.is_screen for leaf in leaves) or not leaves,
        discrete=any(each.sizes for each in actions),
        continuous=any(each.continuous for each in actions),
        atari=isinstance(maker_of(asked.env.env), AtariMaker),
        unbounded=any(each.unbounded for each in actions),
        steps=asked.run.steps,
        memory=seeing.core != "none",
        guided=starts_trained(given),
        game=is_game(policy_spaces),
        self_play=asked.game.self_play and is_game(policy_spaces),
        tensor=asked.env.env_backend == "tensor",
        choices=() if seeing.policy or seeing.picks else max((tuple(each.sizes) for each in actions), key=math.prod),
        envs=asked.actor.envs_per_actor if "envs_per_actor" in given else None,
    )


def _sized(
    algorithm: type[Algorithm],
    task: Task,
    given: dict[str, object],
    saved: Mapping[str, object] | None,
    device: torch.device,
    local_ranks: int | None,
) -> tuple[dict[str, object], Config]:
    """Returns the defaults that apply, and the config. The actors follow the budget, and the batch follows both."""
    defaults_for = partial(_defaults, algorithm, given, saved)
    task = replace(task, steps=Config.of(defaults_for(task) | given).run.steps)

    config = Config.of(defaults_for(task) | given)
    decided = {*registry.declared_defaults(algorithm, task), *given}
    cpus = max(1, hardware.cpus() // (local_ranks or config.cluster.learners))
    costly = task.images or bool(given.get("frozen_encoder"))
    actors = config.actor.actors if "actors" in decided else _actors(config, decided, task, cpus, costly)
    rollouts = 1 if config.actor.lag == "free" else max(1, actors)
    rollouts = config.actor.batch_rollouts if "batch_rollouts" in decided else rollouts
    ranks = config.cluster.learners if config.cluster.rank_data == "own" else 1

    defaults = defaults_for(replace(task, rollouts=rollouts * ranks))
    options = defaults | given | {"actors": actors, "batch_rollouts": rollouts}
    config = Config.of(options)
    sees_screens = task.images and task.screens
    native = device.type == "cpu" and not sees_screens and fast.has_native_network(options)
    threaded = costly or (native and (task.memory or fast.is_for_the_kernels(algorithm, options)))
    options |= {name: x for name, x in _for_speed(config, task, cpus, threaded).items() if name not in decided}
    if config.evaluation.eval_scenarios and not config.evaluation.eval_every:
        options["eval_every"] = math.ceil(config.run.steps / _EVALUATIONS)
    if config.compute.precision == "auto" and not _may_use_fewer_digits(config, task, native):
        options["precision"] = "fp32"  # or else each machine decides by its hardware
    return defaults, Config.of(options)


def _defaults(
    algorithm: type[Algorithm], given: Mapping[str, object], saved: Mapping[str, object] | None, task: Task
) -> dict[str, object]:
    """Returns the algorithm's defaults, with a number of envs that suits the way in which they are stepped."""
    if saved is not None:  # a run that was saved before an option existed goes on without it
        return default_values(OPTIONS | registry.all_options(algorithm)) | dict(saved)
    asked = Config.of(given)
    defaults = registry.defaults(algorithm, task, given)
    if asked.env.env_backend == "process" and not asked.env.env_workers:  # each env is a process
        defaults["envs_per_actor"] = min(16, defaults["envs_per_actor"])
    ranks = asked.cluster.learners if asked.cluster.rank_data != "own" else 1
    multiple = math.lcm(asked.env.env_workers or 1, 2 if asked.actor.double_buffer else 1, ranks)
    return defaults | {"envs_per_actor": math.ceil(defaults["envs_per_actor"] / multiple) * multiple}


def _actors(config: Config, decided: set[str], task: Task, cpus: int, costly: bool) -> int:
    """Chooses the number of actors for `cpus` cores. `costly` is for a CNN."""
    fixed = config.actor.lag != "free"
    # More actors than these would change how the defaults learn: by the batch with a fixed lag, or else by the lag.
    most = 4 if fixed else task.size(2, 8)
    most = min(most, cpus if costly and cpus <= 2 else max(1, cpus - 1))
    rollouts = config.actor.batch_rollouts if fixed and "batch_rollouts" in decided else 0
    return max(count for count in range(1, most + 1) if rollouts % count == 0)  # each must give equally many


def _for_speed(config: Config, task: Task, cpus: int, threaded: bool) -> dict[str, object]:
    """Chooses what changes only the speed. `threaded` is for what gains from threads: a CNN, or the kernels."""
    actor = config.actor
    waiting = actor.lag == 0 or config.replay.updates_per_step >= 1  # actors, for most of the time of an update
    idle = cpus if waiting else cpus - actor.actors * actor.actor_threads
    # While the server chooses for one half of an actor's envs, the other half can step.
    halves = actor.envs_per_actor % 2 == (config.env.env_workers or 0) % 2 == 0
    return {
        "double_buffer": actor.inference == "central" and halves and not task.game,
        "threads": max(1, min(idle, 16)) if threaded else 1,  # in torch, a small network is slower on several
        "cudnn_autotune": config.cluster.cutoff_share == 1,  # rollouts that are cut short vary in shape
    }


def _may_use_fewer_digits(config: Config, task: Task, native: bool) -> bool:
    """Says whether bf16 may pay. Small batches gain nothing, and a Gaussian with a narrow spread needs the digits."""
    actor = config.actor
    steps = config.algorithm.minibatch_size or actor.rollout_length * actor.envs_per_actor * actor.batch_rollouts
    gains = (task.images and task.screens) or steps >= (256 if task.images else 2048)
    narrow = native and max(config.policy.hidden, default=0) < 512  # torch's overhead would outweigh bf16
    return gains and config.compute.fast and not narrow and not task.continuous


def _in_effect(config: Config, algorithm: type[Algorithm]) -> Config:
    """Returns a config without what was given to no effect, and with the head that the algorithm needs."""
    kept = OPTIONS | registry.own_options(algorithm)
    options = {name: value for name, value in config.options().items() if name in kept}
    if config.actor.inference == "central":  # the server draws the noise, and holds none
        options["held_noise_steps"] = 0
    if not isinstance(algorithm.head, str | None):  # a saved config has only its name
        options["distribution"] = algorithm.head
    return Config.of(options)


def _check_envs(config: Config, policy_spaces: Mapping[str, Spaces]) -> None:
    scored = config.for_evaluation().env
    scored_differs = scored.env is not config.env.env or config.evaluation.eval_env_kwargs
    if is_game(policy_spaces):
        if any(config.evaluation.eval_scenarios + config.evaluation.test_scenarios):
            raise UsageError(scoring.NO_SCENARIOS_IN_GAMES)
        if scored_differs:
            probing.require_playable(scored, config.game, policy_spaces)
        return
    require_separate_copies(config.env, config.actor.envs_per_actor, config.actor.actor_timeout)
    if scored_differs:
        if difference := probe(on_host(scored), config.run.seed % 2**30).differs_from(policy_spaces[POLICY]):
            raise UsageError(f"the env of evaluations has {difference}. It needs the spaces of the training env.")
        copies = config.evaluation.eval_envs if config.actor.envs_per_actor > 1 else 1
        require_separate_copies(scored, copies, config.actor.actor_timeout)


def _probe(given: dict[str, object]) -> tuple[dict[str, Spaces], dict[str, object]]:
    """Returns each policy's spaces, and the options with those that follow from the envs that have now been made."""
    asked = Config.of(given)
    if asked.env.env_backend != "tensor":
        wants_device = not asked.actor.actors and maker_for(asked.env).takes("device", False)
        offered = {"device": str(hardware.device(asked.compute.device))} if wants_device else {}
        found_spaces = probing.probe(asked.env, asked.game, asked.run.seed % 2**30, offered)
        declared = next(iter(found_spaces.values())).duration_key
        return found_spaces, {"duration_key": declared} | given if declared else given
    config = registry.provisional(given)
    loading.refuse(list(combinations.problems(config)))
    spaces = making.probe(config, hardware.device(asked.compute.device))
    return {POLICY: spaces}, {"envs_per_actor": config.actor.envs_per_actor} | given


def anchored(given: Mapping[str, object]) -> dict[str, Any]:
    """Returns names as they are saved: files by their whole path, so that a run can be used from any folder."""
    options = {name: _anchor(OPTIONS[name], value) if name in OPTIONS else value for name, value in given.items()}
    for name in ("algo", "optimiser"):
        if isinstance(value := options.get(name), str) and value.isalnum():
            options[name] = value.lower()
    return options


def _anchor(entry: Option, value: object) -> object:
    if isinstance(value, tuple):
        return type(value)(_anchor(entry, item) for item in value)
    if isinstance(value, dict) and entry.names_code:
        return {key: _anchor(entry, item) for key, item in value.items()}
    if not isinstance(value, str) or (entry.name, value) == ("opponents", RANDOM):
        return value
    if entry.path and (imports.is_plain_name(value) or not entry.names_code):
        return os.path.abspath(os.path.expanduser(value))
    file, _, name = value.rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(file))}:{name}" if entry.names_code and file.endswith(".py") else value


def _memory_problems(config: Config, policy_spaces: Mapping[str, Spaces], on_cpu: bool) -> Iterator[str]:
    """Refuses an output layer and a batch of its outputs before they are allocated. A GPU holds the batch itself."""
    actor = config.actor
    policy = config.policy
    memory = hardware.memory()
    if imports.is_plain_name(policy.distribution):  # or else it sets its own outputs
        width = policy.core_size if policy.core != "none" else (1, *policy.hidden)[-1]
        replays = issubclass(registry.find(config.algorithm.algo).feed, ReplayFeed)
        for spaces in policy_spaces.values():
            steps = actor.envs_per_actor * actor.rollout_length * actor.batch_rollouts * spaces.seats
            rows = (config.algorithm.minibatch_size or 1) if replays else steps
            weights, outputs = (4 * spaces.actions.outputs * n for n in (_WEIGHT_COPIES * width, _OUTPUT_COPIES * rows))
            if (needed := weights + outputs * on_cpu) > memory:
                smaller = "--minibatch-size" if replays else "--envs-per-actor or --rollout-length"
                fix = "Split the action into parts with MultiDiscrete" + f", or lower {smaller}" * (weights < memory)
                yield (
                    f"the action space has {spaces.actions.outputs:,} values, for which the network needs "
                    f"{needed / 1e9:,.1f} GB, and this machine has {memory / 1e9:.1f} GB of memory. {fix}."
                )
