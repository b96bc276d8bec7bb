"""Finds options that are each fine but do not go together."""

from collections.abc import Iterator, Mapping

from actorlearner.config import sb3_names
from actorlearner.config.option import SCORING
from actorlearner.config.schema import OPTIONS, Config, flag, names_where


def problems(config: Config) -> Iterator[str]:
    actor = config.actor
    algorithm = config.algorithm
    policy = config.policy
    cluster = config.cluster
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
        refused = changed(config, names_where(lambda each: not each.with_tensor_envs))
        for name in ["actors", *refused] if actor.actors else refused:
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
    if policy.core_sees and policy.core == "none":
        yield "--core-sees gives a recurrent core more inputs, and there is none: add --core gru."
    if policy.picks and "action" in policy.core_sees:
        yield "the index of the last pick says nothing of the next entities: drop `action` from --core-sees."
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


def changed(config: Config, names: list[str]) -> list[str]:
    """Returns those of the options that do not have their declared default."""
    options = config.options()
    return [name for name in names if options[name] != OPTIONS[name].default]


def notices(config: Config, usual: Mapping[str, object], atari: bool) -> Iterator[str]:
    """Yields a warning for options that were changed from `usual`, and that another option keeps from being read."""
    evaluation = config.evaluation
    met = {
        "an ALE env": atari,
        "a network of your own": _has_own_network(config),
        "--core": config.policy.core != "none",
        "--eval-every": evaluation.eval_every,
        "--eval-every or --test-episodes": evaluation.wanted,
        SCORING: evaluation.eval_every or evaluation.test_episodes != 0,
        "--report-steps none": not config.run.report_steps,
        "--hindsight": config.replay.hindsight,
        "--inference central": config.actor.inference == "central",
        "--inference actor": config.actor.inference == "actor",
        "--self-play": config.game.self_play,
        "--fast": config.compute.fast,
    }
    options = config.options()
    asked = [name for name in changed(config, list(OPTIONS)) if options[name] != usual[name]]
    yield from without_effect({name: need for name in asked if (need := OPTIONS[name].needs) and not met[need]})


def without_effect(lacks: Mapping[str, str]) -> Iterator[str]:
    """Yields a warning for each thing that is lacking, given what each option lacks."""
    for need in dict.fromkeys(lacks.values()):
        yield f"{', '.join(flag(name) for name in lacks if lacks[name] == need)} will have no effect without {need}"


def _has_own_network(config: Config) -> bool:
    policy = config.policy
    return policy.policy is not None or bool(policy.encoders) or not str(policy.encoder).isalpha()
