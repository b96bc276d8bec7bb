"""Summarises a run, however it has ended. It says whether the run has learned and, if not, what may help."""

import logging

from actorlearner.config.schema import Config, starts_trained
from actorlearner.errors import scrubbed
from actorlearner.learner.estimate import Estimate
from actorlearner.learner.progress import Progress
from actorlearner.runs.console import number, standing
from actorlearner.runs.judge import Entry
from actorlearner.runs.live_run import LiveRun
from actorlearner.runs.records import Row, Summary
from actorlearner.runs.writer import RunWriter

log = logging.getLogger(__name__)
_RATING_GAIN = 100.0  # that chance does not explain
_FEW_GRADIENT_STEPS = 300
_FEW_EPISODES = 200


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
        learned=has_learned(run, writer.judge.earlier if writer else None),
    )
    if progress.signal:
        summary["signal"] = progress.signal
    if run.returns_mislead:
        summary["returns_mislead"] = True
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


def has_learned(run: LiveRun, earlier: Entry | None) -> bool | None:
    """Says whether the run does better than at its start by more than chance explains, or None if nothing tells.

    `earlier` is the best policy, if the run stands behind that.
    """
    progress = run.progress
    episodes = progress.episodes
    trend = episodes.trend
    if (league := run.league) and run.config.game.self_play:  # whose returns are always about even
        risen = league.rating > _RATING_GAIN or league.trend.has_risen(progress.env_steps)
        return risen or (risen if len(set(episodes.returns.tolist())) <= 3 else None)  # wins say little of stakes
    if run.returns_mislead:
        return None
    if risen := trend.has_risen(progress.env_steps):
        return True
    if trend.lowest == trend.highest > 0 and episodes.have_grown_shorter:
        return True  # it reaches the one reward sooner
    if earlier and trend.count:
        if earlier.conditions.source == "league" or not earlier.conditions.has_the_task_of(run.conditions):
            return None
        if earlier.score.beats(Estimate.of(trend.start), 5):
            return True
    # A curriculum or a limit holds the return down on purpose, and one side's gain in a game may be the other's loss.
    if progress.env_calls or run.config.guidance.limit or _is_zero_sum(progress):
        return None
    return None if trend.began and not episodes.starts_afresh else risen


def tell_if_not_learned(run: LiveRun, summary: Summary, figures: Row) -> None:
    """Warns of a run that has not learned, or says why that is unknown if the user can change it.

    `figures` are the last that were reported.
    """
    game = run.config.game
    trend = run.progress.episodes.trend
    if summary["learned"] is False:
        start = trend.untrained.mean if trend.untrained else trend.start.mean()
        change = f" (a mean return of {number(start)} at first, and {number(trend.end.mean())} at the end)"
        advice = _advice(run.config, run.progress, summary["gradient_steps"], figures)
        log.warning(f"the run ended no better than it began{'' if game.self_play else change}. {advice}")
    elif summary["learned"] or game.self_play or run.config.guidance.limit:
        return
    elif run.returns_mislead:
        log.info("episodes have one number of steps and unequal time, so their return is not what the policy seeks")
    elif _is_zero_sum(run.progress) and not game.has_opponents:
        log.info("the agents' returns always add up to the same, so they show no progress. --self-play measures it")
    elif trend.ends_higher and trend.held_noise_steps:
        log.info(
            "the return rose only while the noise of exploration changed, so it cannot tell whether the run has learned"
        )
    elif (count := trend.count) < _FEW_EPISODES:
        log.info(f"too few episodes have ended ({count}) to tell whether the run has learned. A longer run would tell")


def _is_zero_sum(progress: Progress) -> bool:
    trend = progress.episodes.trend
    returns = progress.episodes.returns
    return bool(len(returns) and trend.highest - trend.lowest < 1e-6 * (returns.max() - returns.min()))


def _advice(config: Config, progress: Progress, gradient_steps: int, figures: Row) -> str:
    trend = progress.episodes.trend
    lr = config.optimiser.lr
    is_warm = starts_trained(config.options()) or trend.began
    if not lr:
        return "Its --lr is 0."
    if not gradient_steps:
        return "It took no gradient step: raise --steps, or lower --replay-start."
    if trend.has_fallen and not config.game.self_play:
        return f"It got worse, so try a lower rate, such as --lr {lr / 5:.1g}."
    if is_warm:
        return "It began with a trained policy, which may be as good as it gets. If not, try more --steps."
    if trend.lowest == trend.highest and not config.game.self_play:
        return (
            "Every episode had the same return, so there was nothing to learn from. Check that the reward depends "
            "on the actions. If it is rare, pay for progress towards it, start some episodes near it, or raise --steps."
        )
    if gradient_steps < _FEW_GRADIENT_STEPS:
        return f"It took only {gradient_steps:,} gradient steps: try more --steps."
    if trend.count < _FEW_EPISODES:
        return f"Only {trend.count} episodes ended: try more --steps."
    unexplained = figures.get("learner/explained_variance", 1.0) < 0.1
    has_memory = config.policy.core != "none" or any("stack" in str(each) for each in config.policy.transforms)
    if unexplained and not has_memory and progress.episodes.longest > 1:
        return (
            "The observations predict little of the return. If the task needs memory of earlier steps, try "
            "--core gru. Otherwise check that they hold what the reward depends on, and try more --steps."
        )
    return "Unless random play is as good as any here, try more --steps, and then another --algo."
