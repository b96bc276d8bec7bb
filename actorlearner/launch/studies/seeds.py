"""Trains one experiment on several seeds, and sums it up."""

import logging
import statistics
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from actorlearner.config import scenarios
from actorlearner.config.schema import Config
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.request import Callback, Result, complete
from actorlearner.launch.resolve import anchored
from actorlearner.launch.studies.folder import StudyFolder
from actorlearner.launch.studies.jobs import Job
from actorlearner.launch.studies.pool import Pool, layout
from actorlearner.runs import limits
from actorlearner.runs.console import columns, number
from actorlearner.runs.evaluation import intervals
from actorlearner.runs.seeds import folder_of

log = logging.getLogger(__name__)
_TEST_EPISODES = 50


def train_seeds(options: Mapping[str, Any], callbacks: tuple[Callback, ...] | None) -> Result:
    given = anchored(complete(options))
    config, shared, room = layout(given, given["seeds"])
    if not config.evaluation.test_scenarios:  # a seed for each episode makes them the same for all
        shared["test_scenarios"] = scenarios.parse(shared.pop("test_episodes", None) or _TEST_EPISODES)
    with closing(StudyFolder(given, "seeds")) as home, Signals() as signals:
        seeds = range(config.run.seed, config.run.seed + given["seeds"])
        jobs = {seed: Job(f"seed {seed}", folder_of(home.path, seed), {"seed": seed}) for seed in seeds}
        again = bool(home.changes & {"steps", "max_seconds"} or home.marks.get("is_behind"))  # its budget
        ended: list[Job] = []

        def status(running: list[Job]) -> tuple[float, str]:
            begun = sum(min(1.0, job.figures.get("env_steps", 0) / config.run.steps) for job in running)
            return (len(ended) + begun) / len(jobs), f"{len(ended)} of {len(jobs)} seeds done"

        home.save(is_behind=again, actors=shared.get("actors"))
        log.info(f"{len(jobs)} seeds, {room} at a time, in {home.path}")
        with closing(Pool(shared, room, signals, status, callbacks)) as pool:
            for job in pool.run(jobs.values(), again):
                if isinstance(job.error, UsageError):  # which every seed would meet
                    raise job.error
                if job.error:
                    log.warning(f"{job.name} failed: {job.error}")
                ended.append(job)
        home.save(is_behind=again and bool(signals.received or any(job.error for job in ended)))
        summary = _summed_up(jobs, config) | ({"signal": signals.received} if signals.received else {})
        home.write("summary.json", summary)
    if signals.received:
        log.info(f"stopped. Go on with `actorlearner resume {home.path}`")
    elif failed := [job.name for job in ended if job.error]:
        raise RunFailed(f"{', '.join(failed)} failed, and is left out. `actorlearner resume {home.path}` tries again.")
    return Result(home.path, summary)


def _summed_up(jobs: Mapping[int, Job], config: Config) -> dict[str, Any]:
    """Prints the seeds' tests, and returns the study's summary."""
    tests = {seed: job.summary["test"] for seed, job in jobs.items() if job.is_finished and not job.error}
    summary: dict[str, Any] = {"seeds": {str(seed): test["mean_return"] for seed, test in tests.items()}}
    summary["unfinished"] = [seed for seed in jobs if seed not in tests]
    if not tests:
        return summary
    bounds = config.guidance.limit
    means: Sequence[float] = list(summary["seeds"].values())
    overall = intervals.of_values(np.array(means))
    deviation = statistics.stdev(means) if len(means) > 1 else None
    summary |= {"mean_return": overall.mean, "deviation": deviation, "interval": overall.interval}
    if bounds:
        summary["keeps_limits"] = all(jobs[seed].summary.get("keeps_limits") for seed in tests)
    rows = [("seed", "test return", "")]
    for seed, test in tests.items():
        costs = {key: statistics.fmean(test.get("info", {}).get(key, [0.0])) for key in bounds}
        rows.append((str(seed), number(test["mean_return"]), limits.against(bounds, costs)))
    spread = f"; deviation {number(deviation)}, 95% interval {overall.span}" if deviation is not None else ""
    episodes = max(test["episodes"] for test in tests.values())
    log.info(
        f"{columns(rows, '>><')}\nmean return {number(overall.mean)} over {len(tests)} seeds{spread}. "
        f"All were tested on the same {episodes} episodes"
    )
    return summary
