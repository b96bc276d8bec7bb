"""Formats the figures of runs and groups as text."""

import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from actorlearner.runs.bottleneck import PARTS
from actorlearner.runs.console import short
from actorlearner.tools.report.records import RunRecord, is_number

_STOP_REASONS = {"steps": "step limit", "seconds": "time limit", "return": "return reached", None: "unfinished"}


def time_fractions(runs: Sequence[RunRecord]) -> dict[str, float]:
    """Returns the mean fraction of the time for each part that was measured."""
    curves = {part: [run.curves[key] for run in runs if (key := f"bottleneck/{part}") in run.curves] for part in PARTS}
    return {part: statistics.fmean(curve[2].mean() for curve in each) for part, each in curves.items() if each}


def row(runs: Sequence[RunRecord]) -> dict[str, str]:
    """Returns the means over the runs, by heading. A figure that none of them has is empty."""
    figures = [_figures(run) for run in runs]

    def numbers(name: str) -> list[float]:
        return [each[name] for each in figures if is_number(each.get(name))]

    def mean(name: str, write: Callable[[float], str]) -> str:
        return write(statistics.fmean(values)) if (values := numbers(name)) else ""

    def score(name: str) -> str:
        values = numbers(name)
        spread = [statistics.stdev(values)] if len(values) > 1 else []
        some = f" ({len(values)} of {len(runs)})" * (len(values) < len(runs))
        return " ± ".join(_scores(statistics.fmean(values), *spread)) + some if values else ""

    def words(name: str) -> str:
        counts = Counter(each[name] for each in figures if each[name])
        return ", ".join(word + f" ({count})" * (count < len(runs)) for word, count in counts.most_common())

    interval = figures[0]["interval"] if len(runs) == 1 else None
    return {
        "Return": score("mean_return_100"),
        "Last evaluation": score("eval/return"),
        "Final test": score("test") + (f" [{', '.join(_scores(*interval))}]" if interval else ""),
        "Costs": ", ".join(
            f"{key} {score(f'cost/{key}')} (limit {mean(f'limit/{key}', '{:g}'.format)})"
            for key in dict.fromkeys(name[6:] for each in figures for name in each if name.startswith("limit/"))
        ),
        "Rating": mean("league/rating", "{:.0f}".format),
        "Win rate": mean("win_rate", "{:.0%}".format),
        "Success rate": mean("success_rate", "{:.0%}".format),
        "Steps": mean("env_steps", short),
        "Time": mean("train_seconds", _duration),
        "Steps/s": mean("steps_per_second", short),
        "Policy lag": mean("lag", "{:.1f}".format),
        "Bottleneck": words("bottleneck"),
        "Ending": words("stop_reason"),
    }


def _figures(run: RunRecord) -> dict[str, Any]:
    """Takes a run's figures from its summary, or else from its reports so far."""
    last = run.last
    test = run.summary.get("test") or {}
    fractions = time_fractions([run])
    return {
        **last,
        "mean_return_100": last.get("episode/return"),
        "train_seconds": last.get("seconds"),
        "steps_per_second": last["env_steps"] / last["seconds"] if last.get("seconds") else None,
        **run.summary,
        **{f"cost/{name[6:]}": last.get(f"info/{name[6:]}/sum") for name in last if name.startswith("limit/")},
        **{f"cost/{key}": cost for key, cost in run.summary.get("costs", {}).items()},
        "test": test.get("mean_return"),
        "success_rate": test.get("success_rate", last.get("eval/success_rate", last.get("info/is_success"))),
        "win_rate": next((rate for name, rate in last.items() if name.startswith("league/win_rate/")), None),
        "interval": test.get("interval"),
        "lag": float(run.curves["policy_lag/mean"][2].mean()) if "policy_lag/mean" in last else None,
        "bottleneck": run.summary.get("bottleneck") or max(fractions, key=fractions.__getitem__, default=None),
        "stop_reason": _STOP_REASONS.get(reason := run.summary.get("stop_reason"), reason),
    }


def _duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def _scores(*values: float) -> list[str]:
    """Formats all the values to the precision that suits the largest, except those that would then read as zero."""
    size = max(map(abs, values))
    form = ",.0f" if 1000 <= size < 1e9 else ".1f" if 10 <= size < 1000 else ".2f" if 0.1 <= size < 10 else ".2g"
    return [format(value, ".2g" if 0 < abs(value) < 0.1 else form) for value in values]
