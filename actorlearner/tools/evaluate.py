"""Scores the policies that a run has saved."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from actorlearner import hardware, imports
from actorlearner.config import loading
from actorlearner.config.schema import Config
from actorlearner.envs.stalls import exit_as_failure
from actorlearner.errors import UsageError
from actorlearner.evaluation import screens
from actorlearner.evaluation.score import Score
from actorlearner.evaluation.scoring import capped_if_endless, evaluate
from actorlearner.evaluation.watching import watch
from actorlearner.launch.opponents import to_evaluate
from actorlearner.launch.policies import saved_policies
from actorlearner.policy.policy import Policy
from actorlearner.runs import checkpoints

log = logging.getLogger(__name__)


def checkpoints_of(run: Path, best: bool = False, every: bool = False) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields the newest checkpoint with its path, or the `best` one, or `every` one that can be read."""
    if every and run.is_file():
        raise UsageError(f"{run} is one checkpoint. Drop --all, or name its run folder.")
    chosen = checkpoints.chosen(run, best)
    for step, path in checkpoints.listed(run).items() if every else ():
        if step < chosen[1]["run"]["env_steps"]:
            try:
                yield path, checkpoints.read(path)
            except UsageError as error:  # damaged, or just deleted by a run that is still going
                log.warning(f"{error} It is left out.")
    yield chosen


def score_checkpoint(
    checkpoint: Mapping[str, Any],
    options: Mapping[str, Any],
    video: Path | None = None,
    window: str | None = None,
    against: Any = None,
) -> Score:
    """Plays a checkpoint's policy, with `options` in place of the run's. `window` is the title of one to play in."""
    policies, may_be_endless = saved_policies(checkpoint), not checkpoint["run"]["episodes"]["count"]
    if "env_kwargs" in options and "env" not in options:
        trained = next(iter(policies.values())).record.options.get("env_kwargs", {})
        if dropped := sorted(trained.keys() - options["env_kwargs"].keys()):
            log.warning(f"--env-kwargs replaces the run's, so the env has its own default for {', '.join(dropped)}")
    return score_policies(policies, options, video, window, against, may_be_endless)


def score_policies(
    policies: Mapping[str, Policy],
    options: Mapping[str, Any],
    video: Path | None = None,
    window: str | None = None,
    against: Any = None,
    may_be_endless: bool = False,
) -> Score:
    """Plays policies as `score_checkpoint` does. `may_be_endless` says that no episode ended in training."""
    config = Config.of({**loading.restore(next(iter(policies.values())).record.options), **options})
    if config.env.env is None:
        raise UsageError("this policy comes from no run, so it needs --env.")
    if not options.keys() & {"env", "env_kwargs"}:
        config = config.for_evaluation()
    with hardware.computing(1), ExitStack() as stack:
        stack.enter_context(exit_as_failure(imports.name_of(config.env.env)))
        policy = to_evaluate(policies, config.game, against)
        if may_be_endless and "eval_max_episode_steps" not in options:
            config = capped_if_endless(policy, config)
        shown = [stack.enter_context(screens.video(video.expanduser()))] if video else []
        shown += [stack.enter_context(screens.window(window))] if window else []
        score = watch(policy, config, shown, live=not video) if shown else evaluate(policy, config)
    if video:
        log.info(f"wrote {video}")
    if score.capped:
        log.warning(
            f"{score.capped} of {len(score.returns)} episodes were capped at {max(score.lengths):,} steps "
            "(--max-episode-steps), and count with their return so far"
        )
    return score
