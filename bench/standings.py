"""The tables, targets and chart of throughput.py, from its saved results."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from measure import spread

US, STAGES, TORCH = "actorlearner", "stages", "import torch"
NAMES = {"sb3": "Stable-Baselines3", "sample-factory": "Sample Factory", "rllib": "RLlib", "pufferlib": "PufferLib"}
ENVS = {"python": "Python envs", "envpool": "EnvPool", "vector": "vector env", "c": "its C env"}
# The title, workload and figure of each table and panel, its decimals, and whether more is better.
PANELS = [
    ("CartPole, steps/s", "cartpole", "speed", 0, True),
    ("Pong, steps/s", "pong", "speed", 0, True),
    ("Launch to CartPole solved, seconds", "solve", "seconds", 1, False),
    ("Peak memory on Pong, MB", "pong", "memory", 0, False),
]


class Target(NamedTuple):
    name: str
    ratio: float  # NaN if either side was not measured
    bound: float
    at_most: bool = False

    @property
    def verdict(self) -> str:
        if math.isnan(self.ratio):
            return "not measured"
        return "met" if (self.ratio <= self.bound if self.at_most else self.ratio >= self.bound) else "missed"


class Standings:
    def __init__(self, results: dict[str, Any]) -> None:
        self.trials, self.cap, self.machine = results["trials"], results["solve_cap"], results["machine"]

    def values(self, workload: str, figure: str) -> dict[tuple[str, str], list[float]]:
        """By system and kind of env."""
        found: dict[tuple[str, str], list[float]] = {}
        for trial in self.trials:
            if trial["workload"] == workload and figure in trial:
                found.setdefault((trial["system"], trial["envs"]), []).append(trial[figure])
        return found

    def best(self, workload: str, figure: str, systems: Iterable[str], envs: str | None = None) -> float:
        medians = [
            statistics.median(values)
            for (system, kind), values in self.values(workload, figure).items()
            if system in systems and envs in (None, kind)
        ]
        return (max if figure in ("speed", "ceiling") else min)(medians, default=math.nan)

    def targets(self) -> list[Target]:
        best = self.best
        cartpole, pong = best("cartpole", "speed", [US], "vector"), best("pong", "speed", [US])
        plain, plain_peer = (best("cartpole", "speed", systems, "python") for systems in ([US], NAMES))
        solve, solve_peer = best("solve", "seconds", [US]), best("solve", "seconds", NAMES)
        memory = best("pong", "memory", [US]) / best("pong", "memory", ["sample-factory"])
        return [
            Target("CartPole steps/s / SB3's on EnvPool", cartpole / best("cartpole", "speed", ["sb3"], "envpool"), 9),
            Target("CartPole steps/s / the best peer's", cartpole / best("cartpole", "speed", NAMES), 3.5),
            Target("CartPole steps/s on Python envs / the best peer's", plain / plain_peer, 2),
            Target("Pong steps/s / the best peer's", pong / best("pong", "speed", NAMES), 3),
            Target("CartPole steps/s / the stage ceiling", cartpole / best("cartpole", "ceiling", [STAGES]), 0.85),
            Target("Pong steps/s / the stage ceiling", pong / best("pong", "ceiling", [STAGES]), 0.85),
            # Of a peer that did not solve it, we know only that it needs longer than the cap.
            Target("Time to solve / the best peer's", solve / min(solve_peer, self.cap), 1 / 3, True),
            Target("Time to solve / importing torch", solve / best("solve", "seconds", [TORCH]), 3.5, True),
            Target("Memory on Pong / Sample Factory's", memory, 0.5, True),
        ]

    def rows(self, workload: str, figure: str, more_is_better: bool) -> list[tuple[str, list[float]]]:
        """Labels and values, best first."""
        rows = [
            (NAMES.get(system, system) + (f", {ENVS[envs]}" if workload == "cartpole" else ""), values)
            for (system, envs), values in self.values(workload, figure).items()
        ]
        return sorted(rows, key=lambda row: statistics.median(row[1]), reverse=more_is_better)

    def markdown(self) -> str:
        parts = [f"{self.machine}. Medians, with the least and the most."]
        for title, workload, figure, digits, more_is_better in PANELS:
            rows = [
                (
                    label,
                    spread(values, digits).replace(" (inf to inf)", "").replace("inf", f"over {self.cap:g}"),
                    len(values),
                )
                for label, values in self.rows(workload, figure, more_is_better)
            ]
            parts.append(_table(["System", title, "Runs"], rows))
        stages = {"env": 2, "inference": 2, "wire": 2, "update": 2, "ceiling": 0}
        rows = [
            (workload, *(spread(self.values(workload, stage)[STAGES, ""], digits) for stage, digits in stages.items()))
            for workload in ("cartpole", "pong")
            if self.values(workload, "ceiling")
        ]
        parts.append(_table(["Alone, µs a step", "Env", "Inference", "Wire", "Update", "Ceiling, steps/s"], rows))
        rows = [
            (
                t.name,
                f"{t.ratio:.2f}".replace("nan", ""),
                f"at {'most' if t.at_most else 'least'} {t.bound:.2g}",
                t.verdict,
            )
            for t in self.targets()
        ]
        parts.append(_table(["Ratio of medians", "Measured", "Target", "Verdict"], rows))
        failures = {(t["system"], t["workload"], t["envs"], t["error"]): None for t in self.trials if "error" in t}
        parts.append(_table(["Skipped", "Workload", "Envs", "Why"], list(failures)))
        return "\n\n".join(filter(None, parts))

    def failed(self) -> bool:
        broken = any("error" in trial and trial["system"] not in NAMES for trial in self.trials)
        return broken or any(target.verdict == "missed" for target in self.targets())

    def draw(self, path: Path) -> None:
        from matplotlib.figure import Figure

        panels = [
            (title, digits, more, rows)
            for title, workload, figure, digits, more in PANELS[:3]
            if (rows := [row for row in self.rows(workload, figure, more) if row[0] != TORCH])
        ]
        if not panels:
            return
        heights = [len(rows) for *_, rows in panels]
        chart = Figure(figsize=(8, 0.27 * sum(heights) + 0.5 * len(panels) + 0.3), dpi=150, layout="constrained")
        grid = chart.subplots(len(panels), squeeze=False, height_ratios=heights)
        for axes, (title, digits, more, rows) in zip(grid.flat, panels, strict=True):
            for place, (label, values) in enumerate(rows):
                middle = statistics.median(values)
                low, bar, high = (self.cap if math.isinf(x) else x for x in (min(values), middle, max(values)))
                colour = "#1f6feb" if label.startswith(US) else "#b6bec8"
                whiskers = {"xerr": [[bar - low], [high - bar]], "error_kw": {"lw": 0.8, "capsize": 2}}
                axes.barh(place, bar, 0.7, color=colour, **whiskers)
                text = f"over {self.cap:g}" if math.isinf(middle) else f"{middle:,.{digits}f}"
                axes.annotate(text, (high, place), (5, 0), textcoords="offset points", va="center", size=9)
            axes.set_yticks(range(len(rows)), [label for label, _ in rows], size=9)
            axes.set(xticks=[], xlim=(0, axes.get_xlim()[1] * 1.08), ylim=(len(rows) - 0.5, -0.5))
            axes.tick_params(length=0)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.set_title(f"{title} ({'more' if more else 'less'} is better)", loc="left", size=10, weight="bold")
        chart.supxlabel(f"{self.machine}. Medians; whiskers span all runs.", size=8, color="#57606a")
        chart.savefig(path)


def _table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows)]
    return "\n".join(lines) if rows else ""
