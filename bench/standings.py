"""The tables, targets and chart of throughput.py, from its saved results."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from measure import spread

US, BASELINE, STAGES, TORCH = "actorlearner", "baseline", "stages", "import torch"
NO_FAST = "no-fast"  # ours with --no-fast
TORCH_PEERS = {
    "pufferlib": "PufferLib",
    "sb3": "Stable-Baselines3",
    "sample-factory": "Sample Factory",
    "rllib": "RLlib",
}
NAMES = TORCH_PEERS | {"rejax": "Rejax", "rltools": "RLtools"}
ENVS = {"python": "Python envs", "envpool": "EnvPool", "vector": "vector env", "c": "its C env", "jax": "its JAX env"}
# The title, workload and figure of each table and panel, its decimals, and whether more is better.
PANELS = [
    ("CartPole, one step on a big batch, steps/s", "cartpole", "speed", 0, True),
    ("Pendulum, PPO with minibatches of 64, steps/s", "pendulum", "speed", 0, True),
    ("Pong, steps/s", "pong", "speed", 0, True),
    ("Launch to CartPole solved, seconds", "solve", "seconds", 1, False),
    ("Peak memory on Pong, MB", "pong", "memory", 0, False),
    ("PPO with the user's own encoder, steps/s", "encoder", "speed", 0, True),
    ("PPO with a GRU of 128, steps/s", "gru", "speed", 0, True),
    ("PPO with an LSTM of 128, steps/s", "lstm", "speed", 0, True),
    ("PPO with a GRU each for policy and critic, steps/s", "two-grus", "speed", 0, True),
    ("PPO with an LSTM each for policy and critic, steps/s", "two-lstms", "speed", 0, True),
    ("The hopper preset, steps/s", "hopper", "speed", 0, True),
    ("DQN on CartPole, steps/s", "dqn", "speed", 0, True),
]
CHARTED = 4  # the first panels
CHARTED_WORKLOADS = [workload for _, workload, *_ in PANELS[:CHARTED]]


class Target(NamedTuple):
    workload: str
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
        self.workloads = list(dict.fromkeys(trial["workload"] for trial in self.trials))

    def values(self, workload: str, figure: str) -> dict[tuple[str, str, str], list[float]]:
        """Returns the figures by system, kind of env and setting."""
        found: dict[tuple[str, str, str], list[float]] = {}
        for trial in self.trials:
            if trial["workload"] == workload and figure in trial:
                found.setdefault((trial["system"], trial["envs"], trial.get("setting", "")), []).append(trial[figure])
        return found

    def best(self, workload: str, figure: str, systems: Iterable[str], envs: str | None = None) -> float:
        medians = [
            statistics.median(values)
            for (system, kind, _), values in self.values(workload, figure).items()
            if system in systems and envs in (None, kind)
        ]
        return (max if figure in ("speed", "ceiling") else min)(medians, default=math.nan)

    def lead(self, workload: str, envs: str, others: Iterable[str], their_envs: str | None = None) -> float:
        """Returns our speed on these envs over the best of the others'."""
        return self.best(workload, "speed", [US], envs) / self.best(workload, "speed", others, their_envs)

    def share_of_ceiling(self, workload: str, envs: str) -> float:
        return self.best(workload, "speed", [US], envs) / self.best(workload, "ceiling", [STAGES], envs)

    def targets(self) -> list[Target]:
        """Returns the targets of the workloads that were run."""
        best, lead = self.best, self.lead
        solve, solve_peer = best("solve", "seconds", [US]), best("solve", "seconds", NAMES)
        memory = best("pong", "memory", [US]) / best("pong", "memory", ["sample-factory"])
        targets = [
            Target(
                "cartpole", "CartPole steps/s / SB3's on EnvPool", lead("cartpole", "vector", ["sb3"], "envpool"), 9
            ),
            Target(
                "cartpole", "CartPole steps/s / the best torch peer's", lead("cartpole", "vector", TORCH_PEERS), 3.5
            ),
            Target("cartpole", "CartPole steps/s / Rejax's", lead("cartpole", "vector", ["rejax"]), 2.2),
            Target(
                "cartpole",
                "CartPole steps/s on Python envs / the best peer's",
                lead("cartpole", "python", NAMES, "python"),
                2.5,
            ),
            Target("pendulum", "Pendulum steps/s / Rejax's", lead("pendulum", "envpool", ["rejax"]), 1.3),
            Target(
                "pendulum", "Pendulum steps/s on Python envs / RLtools'", lead("pendulum", "python", ["rltools"]), 1.3
            ),
            Target("encoder", "Own encoder's steps/s / SB3's", lead("encoder", "python", ["sb3"]), 1.5),
            Target("gru", "GRU steps/s / --no-fast's", lead("gru", "vector", [NO_FAST]), 8),
            Target("gru", "GRU steps/s / the best peer's", lead("gru", "vector", NAMES), 4),
            Target("lstm", "LSTM steps/s / --no-fast's", lead("lstm", "vector", [NO_FAST]), 5),
            Target("lstm", "LSTM steps/s / the best peer's", lead("lstm", "vector", NAMES), 4),
            Target("two-grus", "Two GRUs' steps/s / --no-fast's", lead("two-grus", "vector", [NO_FAST]), 8),
            Target("two-lstms", "Two LSTMs' steps/s / --no-fast's", lead("two-lstms", "vector", [NO_FAST]), 5),
            # These two hold for 2db44688bce2, the last version without the native kernels.
            Target("hopper", "Hopper steps/s / the baseline's", lead("hopper", "python", [BASELINE]), 3),
            Target("dqn", "DQN steps/s / the baseline's", lead("dqn", "vector", [BASELINE]), 3),
            Target("pong", "Pong steps/s / the best peer's", lead("pong", "vector", NAMES), 3),
            Target(
                "cartpole", "CartPole steps/s / the stage ceiling", self.share_of_ceiling("cartpole", "vector"), 0.85
            ),
            Target("pong", "Pong steps/s / the stage ceiling", self.share_of_ceiling("pong", "vector"), 0.85),
            # Of a peer that did not solve it, we know only that it needs longer than the cap.
            Target("solve", "Time to solve / the best peer's", solve / min(solve_peer, self.cap), 1 / 3, True),
            Target("solve", "Time to solve / importing torch", solve / best("solve", "seconds", [TORCH]), 3.5, True),
            Target("pong", "Memory on Pong / Sample Factory's", memory, 0.5, True),
        ]
        return [target for target in targets if target.workload in self.workloads]

    def rows(self, workload: str, figure: str, more_is_better: bool) -> list[tuple[str, list[float]]]:
        """Labels and values, best first."""
        rows = []
        for (system, envs, setting), values in self.values(workload, figure).items():
            kind = ENVS[envs] if workload in ("cartpole", "pendulum", "lstm") else ""
            rows.append((", ".join(filter(None, [NAMES.get(system, system), kind, setting])), values))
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
            (
                f"{workload}, {ENVS[envs]}",
                *(spread(self.values(workload, stage)[STAGES, envs, ""], digits) for stage, digits in stages.items()),
                f"{self.share_of_ceiling(workload, envs):.2f}".replace("nan", ""),
            )
            for workload in self.workloads
            for _, envs, _ in self.values(workload, "ceiling")
        ]
        head = ["Alone, µs a step", "Env", "Inference", "Wire", "Update", "Ceiling, steps/s", "Share reached"]
        parts.append(_table(head, rows))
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
            for title, workload, figure, digits, more in PANELS[:CHARTED]
            if (rows := [row for row in self.rows(workload, figure, more) if not row[0].startswith((TORCH, BASELINE))])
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
