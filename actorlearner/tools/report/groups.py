"""Groups the runs that repeat one experiment, and averages their curves."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from actorlearner.config.schema import OPTIONS, names_where
from actorlearner.tools.report.records import POINTS, RunRecord, default_settings


@dataclass
class RunGroup:
    number: int
    label: str
    runs: list[RunRecord]

    def setting(self, name: str) -> str:
        """Lists each value that a setting has among the runs."""
        return ", ".join(dict.fromkeys(run.settings.get(name, "-") for run in self.runs))

    def curves(self, key: str) -> list[np.ndarray]:
        return [run.curves[key] for run in self.runs if key in run.curves]


def gather(runs: Sequence[RunRecord]) -> list[RunGroup]:
    _align_algorithms_options(runs)
    incidental = set(names_where(lambda each: each.incidental))
    # Schedules span a time limit that ends a run.
    if any(run.summary.get("stop_reason") == "seconds" for run in runs):
        incidental.remove("max_seconds")
    alike = defaultdict(list)
    for run in runs:
        alike[frozenset(item for item in run.settings.items() if _matters(item[0], incidental))].append(run)
    groups = [RunGroup(number, same[0].name, same) for number, same in enumerate(alike.values())]
    distinguishing = _distinguishing(groups, incidental)
    for group in groups:
        if (size := len(group.runs)) > 1:
            names = [name for name in distinguishing if name in group.runs[0].settings]
            words = [f"{name}=" * (name not in ("env", "algo")) + group.setting(name) for name in names]
            seeds = {run.settings.get("seed") for run in group.runs}
            group.label = f"{', '.join(words)} ({size} {'seeds' if len(seeds) == size else 'runs'})"
    return groups


def _matters(setting: str, incidental: set[str]) -> bool:
    return setting.partition(".")[0] not in incidental


def _align_algorithms_options(runs: Sequence[RunRecord]) -> None:
    """Gives an algorithm's runs the same options, since an old run may lack some, or hold those of other algorithms.

    Only then are the algorithms, and torch, imported.
    """
    for algo in {run.settings["algo"] for run in runs}:
        its = [run for run in runs if run.settings["algo"] == algo]
        names = [{name for name in run.settings if name.partition(".")[0] not in OPTIONS} for run in its]
        if uneven := set.union(*names) - set.intersection(*names):
            from actorlearner.algorithms import registry

            table = {name: each for name, each in registry.all_options().items() if name in uneven}
            others = table.keys() - registry.own_options(registry.BUILT_IN[algo]) if algo in registry.BUILT_IN else ()
            for run in its:
                settings = default_settings(table, run.settings) | run.settings
                run.settings = {name: text for name, text in settings.items() if name not in others}


def differing(groups: Sequence[RunGroup]) -> list[str]:
    runs = [run for group in groups for run in group.runs]
    names = dict.fromkeys(["env", "algo", *(name for run in runs for name in run.settings)])
    return [name for name in names if len({run.settings.get(name) for run in runs}) > 1]


def _distinguishing(groups: Sequence[RunGroup], incidental: set[str]) -> list[str]:
    """Picks a few settings that are enough to tell the groups apart."""

    def kinds(names: list[str]) -> int:
        return len({tuple(map(group.setting, names)) for group in groups})

    chosen = ["env", "algo"] if kinds(["env"]) > 1 else ["algo"]
    for name in differing(groups):
        if _matters(name, incidental) and kinds([*chosen, name]) > kinds(chosen):
            chosen.append(name)
    return chosen


def counted(groups: Sequence[RunGroup]) -> str:
    runs = sum(len(group.runs) for group in groups)
    return f"{runs} run{'s' * (runs > 1)}" + f" in {len(groups)} group{'s' * (len(groups) > 1)}" * (len(groups) < runs)


def band(curves: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
    """Returns x and, at each x, the mean, lowest and highest y and the number of curves [2, N] that reach it."""
    x = np.unique(np.concatenate([curve[0] for curve in curves]))
    if len(x) > 2 * POINTS:
        x = np.union1d(x[:: len(x) // POINTS], [curve[0].max() for curve in curves])
    slack = 0.03 * (x[-1] - x[0])  # seeds never end at quite the same point, and the mean would jump at each end
    outside = [(x < curve[0, 0] - slack) | (x > curve[0, -1] + slack) for curve in curves]
    ys = np.ma.array([np.interp(x, curve[0], curve[1]) for curve in curves], mask=outside)
    return x, ys.mean(0), ys.min(0), ys.max(0), ys.count(0)
