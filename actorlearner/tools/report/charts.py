"""Chooses the charts of a report, and draws them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from actorlearner.runs.bottleneck import PARTS
from actorlearner.tools.report.groups import RunGroup, band
from actorlearner.tools.report.records import legible
from actorlearner.tools.report.tables import time_fractions

COLOURS = (
    *("#2369bd", "#e8710a", "#1a9668", "#d1344b", "#8455c4"),
    *("#8c5a3c", "#d863b0", "#5f6b7a", "#a39a00", "#12a5c4"),
)
_DASHES = ("solid", "dashed", "dotted", "dashdot")
GREY = "#59636e"
_STYLE: Any = {
    **{"font.size": 9, "text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "report"},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.edgecolor": "#c5ccd3", "axes.labelcolor": GREY},
    **{"axes.grid": True, "axes.axisbelow": True, "grid.color": "#eceff2", "axes.formatter.limits": (-4, 6)},
    **{"xtick.color": GREY, "ytick.color": GREY, "xtick.major.size": 0, "ytick.major.size": 0},
}
_SPEED = {"steps_per_second": "Steps per second", "policy_lag/mean": "Policy lag, in batches"}
_BOTTLENECK = "bottleneck/"
# The first parts of the keys that a run writes itself. Any other comes from the user's callback or algorithm.
_BUILT_IN = re.compile(
    r"env_steps|seconds|steps_per_second|updates|episodes?|reward|info|eval|loss|learner|ppo|replay|schedule|policy_lag"
    r"|bottleneck|queuer|actors?|actor_steps_per_second|actor_restarts|league|limit|price|inference|rank\d+"
)
BANDS = "Lines are means over seeds, and thin where only some seeds have data. Bands span the lowest to the highest."


def style() -> AbstractContextManager[Any]:
    """Applies our style over matplotlib's defaults, since a user's matplotlibrc could send names through TeX."""
    return matplotlib.style.context(["default", _STYLE])


def line_style(group: RunGroup) -> dict[str, Any]:
    turn, colour = divmod(group.number, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": _DASHES[turn % len(_DASHES)]}


@dataclass
class Chart:
    title: str
    key: str
    groups: Sequence[RunGroup]
    by_time: bool = False
    bound: str | None = None  # the key of a limit on it, which is drawn as a level

    def draw(self, axes: Axes) -> None:
        """Draws the chart. The title may hold the user's text, and is left to the caller."""
        if self.key == _BOTTLENECK:
            self._bars(axes)
        elif any(group.curves(self.key) for group in self.groups):
            self._lines(axes)
        else:
            axes.text(0.5, 0.5, "No episode has ended yet", ha="center", color=GREY, transform=axes.transAxes)
            axes.set(xticks=[], yticks=[])

    def _lines(self, axes: Axes) -> None:
        label, scale = self._unit()
        for group in self.groups:
            curves = [np.array([curve[int(self.by_time)] / scale, curve[2]]) for curve in group.curves(self.key)]
            ink: dict[str, Any] = {"color": line_style(group)["color"], "gid": f"group-{group.number}"}
            line: dict[str, Any] = line_style(group) | ink
            if dots := [curve for curve in curves if curve.shape[1] == 1]:
                axes.plot(*np.hstack(dots), **ink, linestyle="none", marker="o", markersize=4)
            if curves := [curve for curve in curves if curve.shape[1] > 1]:
                x, mean, low, high, runs = band(curves)
                if len(curves) > 1:
                    axes.fill_between(x, low, high, **ink, alpha=0.16, linewidth=0)
                    axes.plot(x, mean, **line, linewidth=0.6)
                axes.plot(x, np.ma.masked_where(runs < len(curves), mean), **line, linewidth=1.6)
        for level in {run.last[self.bound] for group in self.groups for run in group.runs if self.bound in run.last}:
            axes.axhline(level, color="black", linestyle="dashed", linewidth=1)
        axes.set_xlabel(label)
        axes.set_xlim(0, 1.03 * axes.dataLim.x1 or 1)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=not self.by_time))
        if not self.by_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if self.key in _SPEED:
            top = max(1, 1.08 * axes.dataLim.y1)
            axes.set_ylim(-0.02 * top, top)
        if self.key == "steps_per_second":
            axes.yaxis.set_major_formatter(EngFormatter(sep=""))

    def _unit(self) -> tuple[str, int]:
        if not self.by_time:
            return "env steps", 1
        longest = max(run.last.get("seconds", 0) for group in self.groups for run in group.runs)
        return ("hours", 3600) if longest > 3 * 3600 else ("minutes", 60) if longest > 300 else ("seconds", 1)

    def _bars(self, axes: Axes) -> None:
        width = 0.8 / len(self.groups)
        for place, group in enumerate(self.groups):
            fractions = time_fractions(group.runs)
            x = np.arange(len(PARTS)) - 0.4 + (place + 0.5) * width
            heights = [fractions.get(part, 0) for part in PARTS]
            axes.bar(x, heights, 0.9 * width, color=line_style(group)["color"], gid=f"group-{group.number}")
        axes.set(xticks=range(len(PARTS)), xticklabels=PARTS, ylim=(0, 1), xlabel="the largest is the bottleneck")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(False, axis="x")


def sections(groups: Sequence[RunGroup]) -> dict[str, list[Chart]]:
    """Returns the charts by heading. Each env has its own charts of return, since their scales differ."""
    envs = dict.fromkeys(group.setting("env") for group in groups)
    keys = sorted({key for group in groups for run in group.runs for key in run.curves})

    def of_each_env(title: str, key: str, always: bool) -> Iterator[Chart]:
        for env in envs:
            its = [group for group in groups if group.setting("env") == env]
            if always or any(group.curves(key) for group in its):
                name = f"{env}: {title}" if len(envs) > 1 else title
                yield from (Chart(f"{name} by steps", key, its), Chart(f"{name} by time", key, its, by_time=True))

    def starting(*prefixes: str) -> list[Chart]:
        return [Chart(legible(key), key, groups) for prefix in prefixes for key in keys if key.startswith(prefix)]

    speed = [Chart(title, key, groups) for key, title in _SPEED.items() if key in keys]
    if measured := [group for group in groups if time_fractions(group.runs)]:
        speed.append(Chart("Share of the time", _BOTTLENECK, measured))
    learner = "gradient_norm", "explained", "mean_q", "entropy", "temperature"
    return {
        "League": [
            chart
            for key in sorted(keys, key=lambda key: key != "league/rating")
            if key.startswith(("league/rating", "league/win_rate/"))
            for chart in of_each_env(
                legible(key.removeprefix("league/").replace("_rate/", " rate against ")), key, False
            )
        ],
        "Return": list(of_each_env("Return", "episode/return", always=True)),
        "Evaluation": [*of_each_env("Evaluation", "eval/return", always=False), *starting("eval/success_rate")],
        "Limits": [
            chart
            for cost in (key.removeprefix("limit/") for key in keys if key.startswith("limit/"))
            for chart in (
                Chart(f"{legible(cost)} and its limit", f"info/{cost}/sum", groups, bound=f"limit/{cost}"),
                Chart(f"The price of {legible(cost)}, in reward", f"price/{cost}", groups),
            )
            if any(group.curves(chart.key) for group in groups)
        ],
        "Logged": [Chart(legible(key), key, groups) for key in keys if not _BUILT_IN.fullmatch(key.partition("/")[0])],
        "Speed": speed,
        "Losses": starting("loss/"),
        "Learning": starting(*(f"learner/{name}" for name in learner), "ppo/approx", "ppo/clip"),
        "Episodes": starting("episode/return/", "episode/team_return", "episode/length", "info/"),
    }
