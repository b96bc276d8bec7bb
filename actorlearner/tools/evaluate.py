"""Scores the policies that a run has saved."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from actorlearner.config import imports, keywords, loading
from actorlearner.config.schema import Config, plain
from actorlearner.envs.stalls import exit_as_failure
from actorlearner.errors import UsageError
from actorlearner.launch.opponents import to_evaluate
from actorlearner.launch.policies import saved_policies
from actorlearner.launch.resolve import anchored
from actorlearner.policy.policy import Policy
from actorlearner.processes import hardware
from actorlearner.runs import checkpoints
from actorlearner.runs.checkpoints import Checkpoint
from actorlearner.runs.evaluation import screens
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.evaluation.scoring import capped_if_endless, evaluate, on_common_episodes
from actorlearner.runs.evaluation.watching import watch

log = logging.getLogger(__name__)


def checkpoints_of(run: Path, best: bool | None = None, every: bool = False) -> Iterator[tuple[Path, Checkpoint]]:
    """Yields the checkpoint that `checkpoints.chosen` gives with its path, or `every` one that can be read."""
    if every and run.is_file():
        raise UsageError(f"{run} is one checkpoint. Drop --all, or name its run folder.")
    chosen = checkpoints.chosen(run, False if every else best)
    for step, path in checkpoints.listed(run).items() if every else ():
        if step < chosen[1]["run"]["env_steps"]:
            try:
                yield path, checkpoints.read(path)
            except UsageError as error:  # damaged, or just deleted by a run that is still going
                log.warning(f"{error} It is left out.")
    yield chosen


def score_checkpoint(
    checkpoint: Checkpoint,
    options: Mapping[str, Any],
    video: Path | None = None,
    window: str | None = None,
    against: object = None,
) -> Score:
    """Plays a checkpoint's policy, with `options` in place of the run's. `window` is the title of one to play in."""
    return score_policies(saved_policies(checkpoint), options, video, window, against)


def score_policies(
    policies: Mapping[str, Policy],
    options: Mapping[str, Any],
    video: Path | None = None,
    window: str | None = None,
    against: object = None,
) -> Score:
    """Plays policies as `score_checkpoint` does. Both `eval` and `evaluate` come here."""
    first = next(iter(policies.values()))
    config = _config(first, anchored(options))
    with hardware.computing(1), ExitStack() as stack:
        stack.enter_context(exit_as_failure(imports.name_of(config.env.env)))
        contest = to_evaluate(policies, config.game, against)
        if not first.record.saw_episodes_end and "eval_max_episode_steps" not in options:
            config = capped_if_endless(contest, config)
        shown = [stack.enter_context(screens.video(video.expanduser()))] if video else []
        shown += [stack.enter_context(screens.window(window))] if window else []
        score = watch(contest, config, shown, live=not video) if shown else evaluate(contest, config)
    if video:
        log.info(f"wrote {video}")
    if score.capped:
        log.warning(
            f"{score.capped} of {len(score.returns)} episodes were capped at {max(score.lengths):,} steps "
            "(--max-episode-steps), and count with their return so far"
        )
    return score


def _config(policy: Policy, given: Mapping[str, Any]) -> Config:
    """Returns the run's config for scoring: on its env of evaluations, on common episodes, and with what is `given`."""
    run = on_common_episodes(Config.of(loading.restore(policy.record.options)))
    scored = run.for_evaluation().env
    if (env := given.get("env") or scored.env) is None:
        raise UsageError("this policy comes from no run, so it needs an env: give --env, or env= in Python.")
    # One of the run's envs keeps its own keywords, and another env has none.
    kwargs = next((each.env_kwargs for each in (scored, run.env) if _is_same_env(each.env, env)), None)
    if kwargs is None and scored.env_kwargs and "env_kwargs" not in given:
        log.warning(f"this is another env than the run's, so it is not given {', '.join(scored.env_kwargs)}")
    kwargs = keywords.updated(kwargs or {}, given["env_kwargs"]) if "env_kwargs" in given else kwargs or {}
    return Config.of({**run.options(), "eval_stochastic": policy.samples, **given, "env": env, "env_kwargs": kwargs})


def _is_same_env(saved: object, given: object) -> bool:
    """Says whether both name one env. One that was defined on the spot is known again by its name alone."""
    old = plain(saved) or ""
    new = plain(given)
    return old == new or old == imports.UNIMPORTABLE + imports.short_name(given)
