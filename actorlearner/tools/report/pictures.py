"""Draws the charts of a comparison and of a search."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from actorlearner.tools.report.charts import COLOURS, GREY

if TYPE_CHECKING:
    from actorlearner.runs.evaluation.intervals import Mean
    from actorlearner.tools.comparison import Comparison, Measure
    from actorlearner.tools.search.findings import Findings


class Picture(NamedTuple):
    title: str
    draw: Callable[[Axes], None]


def differences(comparison: "Comparison", measure: "Measure") -> Iterator[Picture]:
    (baseline, base), *others = comparison.scores.items()
    for name, score in others:
        each = score.table(*measure).mean(0) - base.table(*measure).mean(0)
        gain = comparison.difference(name, baseline, measure.key, last=measure.last)
        title = f"{name} minus {baseline}: higher in {(each > 0).sum()} episodes, and lower in {(each < 0).sum()}"
        yield Picture(title, partial(_draw_differences, np.sort(each[np.isfinite(each)]), gain))


def _draw_differences(each: np.ndarray, gain: "Mean", axes: Axes) -> None:
    edges = np.arange(len(each) + 1)
    axes.stairs(each.clip(0), edges, fill=True, color=COLOURS[0])
    axes.stairs(each.clip(None, 0), edges, fill=True, color=COLOURS[1])
    axes.axhline(gain.mean, color="black", linewidth=1, label="mean, with its interval")
    if gain.interval:
        axes.axhspan(*gain.interval, color="black", alpha=0.12, linewidth=0)
    axes.set(xlabel="episodes, from the lowest difference to the highest", xlim=(0, max(1, len(each))))
    axes.use_sticky_edges = False
    axes.legend(frameon=False, loc="upper left")


def settings(findings: "Findings") -> Iterator[Picture]:
    shares = findings.importances
    for name in sorted(findings.varied, key=lambda name: -shares.get(name, 0)):
        yield Picture(
            name + (f": {shares[name]:.0%}" if name in shares else ""), partial(_draw_setting, findings, name)
        )


def _draw_setting(findings: "Findings", name: str, axes: Axes) -> None:
    spread = findings.varied[name]
    choices = getattr(spread, "choices", None)
    for ending, marker, colour in (("finished", "o", COLOURS[0]), ("cut short", "x", GREY)):
        shown = [t for t in findings.trials if t.ending == ending and name in t.settings and t.score is not None]
        places = [choices.index(t.settings[name]) if choices else t.settings[name] for t in shown]
        axes.plot(places, [t.score for t in shown], marker, color=colour, markersize=4)  # type: ignore[arg-type]
    if findings.trials and findings.trials[0].score is not None:
        axes.axhline(findings.trials[0].score, color=GREY, linestyle="dashed", linewidth=1)
    if choices:
        axes.set(xticks=range(len(choices)), xticklabels=list(map(str, choices)), xlim=(-0.5, len(choices) - 0.5))
    elif getattr(spread, "log", False):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        is_wide = spread.high > 300 * spread.low  # type: ignore[attr-defined]
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if is_wide else (1, 3)))
        axes.xaxis.set_minor_formatter("")
    axes.set_ylabel("return")
