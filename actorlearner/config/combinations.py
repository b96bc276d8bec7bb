"""Finds options that are each fine but do not go together."""

from collections.abc import Iterator, Mapping
from typing import Any

from actorlearner.config import sb3_names
from actorlearner.config.schema import Config, flag

_WITH_TENSOR_ENVS = {"actors": 0, "batch_rollouts": 1, "double_buffer": False, "rank_data": "own"}
_WITH_TENSOR_ENVS |= {
    "terminal_on_life_loss": False,
    "hindsight": False,
    "stagger": False,
    "held_noise_steps": 0,
    "novelty": 0,
}


def problems(config: Config) -> Iterator[str]:
    actor, algorithm, policy, cluster = config.actor, config.algorithm, config.policy, config.cluster
    fixed = actor.lag != "free"
    if fixed and actor.actors and actor.batch_rollouts % actor.actors:
        yield (
            f"with --lag {actor.lag} a batch takes equally many rollouts from each actor, so --batch-rollouts "
            f"({actor.batch_rollouts}) must be a multiple of --actors ({actor.actors})."
        )
    if fixed and actor.publish_every != 1:
        yield f"with --lag {actor.lag} weights go out after every batch: drop --publish-every, or use --lag free."
    if not fixed and actor.actors and actor.max_lag is not None and actor.max_lag < actor.publish_every - 1:
        yield f"--max-lag {actor.max_lag} would drop every rollout: raise it to --publish-every or more."
    if actor.actors == 0 and actor.lag == 1:
        yield "--actors 0 cannot overlap acting and learning: use --lag 0, or --actors 1."
    if actor.actors == 0 and cluster.bind:
        yield "--actors 0 steps envs inline and takes no other actors: drop --bind, or use --actors 1."
    if actor.actors == 0 and actor.inference == "central":
        yield "--inference central serves actor processes, and --actors 0 has none: drop one of the two."
    if actor.double_buffer and actor.envs_per_actor % 2:
        yield f"--double-buffer needs an even --envs-per-actor, not {actor.envs_per_actor}."
    if config.env.env_backend == "tensor":
        options = config.options()
        for name in (name for name, value in _WITH_TENSOR_ENVS.items() if options[name] != value):
            yield f"with --env-backend tensor each learner steps one batch of envs on its device: drop {flag(name)}."
    if workers := config.env.env_workers:
        if config.env.env_backend != "process":
            yield "--env-workers applies only to --env-backend process."
        elif actor.envs_per_actor % workers or (actor.double_buffer and workers % 2):
            yield (
                f"--env-workers ({workers}) must divide --envs-per-actor ({actor.envs_per_actor}), "
                "and be even with --double-buffer."
            )
    if (
        algorithm.reward_min is not None
        and algorithm.reward_max is not None
        and algorithm.reward_min >= algorithm.reward_max
    ):
        yield f"--reward-min ({algorithm.reward_min}) must be below --reward-max ({algorithm.reward_max})."
    if policy.policy in sb3_names.POLICIES:
        yield sb3_names.NO_POLICY.format(policy.policy)
    for name in () if _has_own_network(config) else policy.policy_kwargs:
        if hint := sb3_names.hint(name, flag):
            yield f"--policy-kwargs is for a network of your own, and the built-in one takes no {name}.{hint}"
    if policy.policy is not None and (policy.core != "none" or policy.encoder != "auto" or policy.encoders):
        yield "--policy replaces the whole network: drop --core, --encoder and --encoders, or drop --policy."
    if cluster.cutoff_share < 1 and actor.actors:
        yield "--cutoff-share cuts short the rollouts of ranks that act themselves: add --actors 0."
    if cluster.cutoff_share < 1 and (actor.batch_rollouts > 1 or cluster.rank_data != "own"):
        yield "--cutoff-share needs --batch-rollouts 1 and --rank-data own."
    if cluster.print_script and cluster.launcher != "slurm":
        yield "--print-script needs --launcher slurm."
    if cluster.launcher == "ray" and cluster.bind:
        yield "--launcher ray chooses the addresses and makes the keys: drop --bind and --key."
    if cluster.key and not cluster.bind:
        yield "--key guards the address in --bind, and there is none: add --bind, or drop --key."
    if cluster.rank_data != "own" and actor.envs_per_actor * actor.batch_rollouts < cluster.learners:
        yield f"--rank-data {cluster.rank_data} needs an env for each rank: raise --envs-per-actor."
    if config.compute.cuda_graphs and config.compute.compile:
        yield "--cuda-graphs and --compile each take over the network's passes: keep one."
    for entry in config.game.policy_map:
        if not (all(entry.rpartition("=")) or config.game.policy_map in (("shared",), ("separate",))):
            yield f"--policy-map takes shared, separate, or pairs such as 'prey_*=prey', not {entry!r}."
    if config.game.has_opponents and actor.inference == "central":
        yield "--self-play and --opponents run opponents in the actors: drop --inference central."
    if config.run.resume_if_exists and not config.run.run_dir:
        yield "--resume-if-exists needs --run-dir, to know where to look."
    if "lr" in config.optimiser.optimiser_kwargs:
        yield "the learning rate follows --lr-schedule: give it as --lr, not in --optimiser-kwargs."


def notices(config: Config, usual: Mapping[str, Any], atari: bool) -> Iterator[str]:
    """Yields a warning for options that were changed from `usual`, and that another option keeps from being read."""
    options = config.options()
    needs = {
        "an ALE env": (atari, ["sticky_actions"]),
        "a network of your own": (_has_own_network(config), ["policy_kwargs"]),
        "--core": (options["core"] != "none", ["core_size", "core_layers"]),
        "--eval-every": (options["eval_every"], ["eval_episodes"]),
        "--eval-every or --test-episodes": (config.evaluation.wanted, ["eval_stochastic", "eval_video"]),
        "evaluations or a final test, except in `eval`": (
            options["eval_every"] or options["test_episodes"] != 0,
            ["eval_env", "eval_env_kwargs", "eval_envs"],
        ),
        "--report-steps none": (not options["report_steps"], ["report_seconds"]),
        "--hindsight": (options["hindsight"], ["hindsight_share", "hindsight_info", "compute_reward"]),
        "--inference central": (options["inference"] == "central", ["inference_batch", "inference_wait_seconds"]),
        "--inference actor": (options["inference"] == "actor", ["actor_device", "held_noise_steps"]),
        "--self-play": (options["self_play"], ["league_size", "league_share"]),
        "--fast": (options["fast"], ["compile", "cuda_graphs"]),
    }
    for need, (met, names) in needs.items():
        if not met and (changed := [flag(name) for name in names if options[name] != usual[name]]):
            yield f"{', '.join(changed)} will have no effect without {need}"


def _has_own_network(config: Config) -> bool:
    policy = config.policy
    return policy.policy is not None or bool(policy.encoders) or not str(policy.encoder).isalpha()
