"""Summarises a run, however it has ended."""

import logging

from actorlearner.errors import scrubbed
from actorlearner.runs import learning
from actorlearner.runs.console import number, standing
from actorlearner.runs.live_run import LiveRun
from actorlearner.runs.records import Summary
from actorlearner.runs.writer import RunWriter

log = logging.getLogger(__name__)


def summarise(run: LiveRun, writer: RunWriter | None, failure: BaseException | None = None) -> Summary:
    """Returns the summary as it stands. Only rank 0 has a `writer`."""
    progress = run.progress
    counts = progress.rollouts.total()
    seconds = progress.clock.seconds
    summary = Summary(
        env_steps=progress.env_steps,
        train_seconds=seconds,
        steps_per_second=progress.env_steps / seconds if seconds else 0.0,
        episodes=progress.episodes.count,
        mean_return_100=progress.episodes.mean(100),
        stop_reason="error" if failure else progress.stop_reason or "error",
        actor_restarts=counts["restarts"],
        max_policy_lag=progress.max_lag,
        rollouts={name: counts[name] for name in ("received", "trained", "dropped", "queued")},
        updates=run.trainers.updates(progress.version),
        gradient_steps=run.trainers.gradient_steps,
        learned=learning.has_learned(run, writer.judge.earlier if writer else None),
    )
    if progress.signal:
        summary["signal"] = progress.signal
    if failure:
        summary["error"] = scrubbed(str(failure)) or type(failure).__name__
    if run.league:
        summary["league"] = run.league.figures()
    if writer:
        summary["bottleneck"] = writer.bottleneck.part
        summary["bottleneck_advice"] = writer.bottleneck.part and writer.bottleneck.advice
        summary["checkpoint"] = chosen.name if (chosen := writer.saver.chosen) else None
        summary["best_checkpoint"] = best.name if (best := writer.saver.best) else None
    return summary


def say_how_it_went(summary: Summary, writer: RunWriter) -> None:
    mean_return = writer.run.progress.episodes.mean()
    score = "" if mean_return is None else f", mean return {number(mean_return)}"
    score = f", {told}" if (told := standing(summary.get("league", {}))) else score
    log.info(
        f"stopped ({summary['stop_reason']}): {summary['env_steps']:,} steps in {summary['train_seconds']:.1f} s, "
        f"{summary['steps_per_second']:,.0f} steps/s{score}. Saved in {writer.folder.path}"
    )
    if writer.bottleneck.part:
        log.info(str(writer.bottleneck))
