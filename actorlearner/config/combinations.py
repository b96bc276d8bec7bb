"""Options that are each fine but do not go together."""

from collections.abc import Iterator, Mapping
from typing import Any

from actorlearner.config.defaults import defaults_for
from actorlearner.config.schema import Config


def provisional(given: Mapping[str, Any]) -> Config:
    """A config from before the env and the machine have been looked at."""
    options = defaults_for(str(given.get("algo")).lower()) | dict(given)
    rollouts = 1 if options.get("lag", "free") == "free" else max(1, options.get("actors", 1))
    return Config.of({"batch_rollouts": rollouts} | options)


def problems(config: Config, replays: bool) -> Iterator[str]:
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
    if actor.double_buffer and actor.envs_per_actor % 2:
        yield f"--double-buffer needs an even --envs-per-actor, not {actor.envs_per_actor}."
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
    if algorithm.entropy_floor is not None and algorithm.entropy_floor > algorithm.entropy_coef:
        yield f"--entropy-floor ({algorithm.entropy_floor}) must not exceed --entropy-coef ({algorithm.entropy_coef})."
    if algorithm.clip_floor is not None and algorithm.clip_floor > algorithm.clip:
        yield f"--clip-floor ({algorithm.clip_floor}) must not be above --clip ({algorithm.clip})."
    if algorithm.algo in ("impala", "a2c") and (
        algorithm.epochs > 1 or algorithm.minibatch_size or algorithm.random_shift
    ):
        yield (
            f"{algorithm.algo} takes one gradient step a batch: "
            "--epochs, --minibatch-size and --random-shift need appo or ppo."
        )
    if policy.policy is not None and (policy.core != "none" or policy.encoder != "auto" or policy.encoders):
        yield "--policy replaces the whole network: drop --core, --encoder and --encoders, or drop --policy."
    if cluster.cutoff_share < 1 and actor.actors:
        yield "--cutoff-share cuts short the rollouts of ranks that act themselves: add --actors 0."
    if cluster.cutoff_share < 1 and (actor.batch_rollouts > 1 or cluster.rank_data != "own"):
        yield "--cutoff-share needs --batch-rollouts 1 and --rank-data own."
    if cluster.rank_data == "shared" and algorithm.algo in ("impala", "a2c"):
        yield "--rank-data shared has each rank sample minibatches: use --algo ppo or appo, or --rank-data split."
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
    if config.run.resume_if_exists and not config.run.run_dir:
        yield "--resume-if-exists needs --run-dir, to know where to look."
    if replays:
        yield from _replay_problems(config)


def _replay_problems(config: Config) -> Iterator[str]:
    actor, replay = config.actor, config.replay
    if config.policy.core != "none":
        yield "DQN replays single transitions, so it takes no --core: use --transforms stack=4, or another --algo."
    if config.cluster.learners > 1:
        yield "DQN has one replay buffer and one learner: drop --learners, and add --actors."
    if config.algorithm.minibatch_size is None:
        yield "DQN needs a --minibatch-size."
    rows = actor.rollout_length * actor.envs_per_actor * actor.batch_rollouts
    if replay.replay_size < max(replay.replay_start, 2 * rows):
        yield (
            f"--replay-size ({replay.replay_size}) must hold --replay-start ({replay.replay_start}) and two batches "
            f"of rollouts ({2 * rows})."
        )
