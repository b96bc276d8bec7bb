"""The peer benchmark's verdicts, on made-up results."""

import math
from pathlib import Path


def test_targets_compare_medians_with_the_best_peer(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    monkeypatch.setattr("os.environ", {})  # importing the benchmarks edits it
    from standings import Standings

    measured = [
        ("cartpole", "actorlearner", "vector", "speed", [1, 900, 950]),
        ("cartpole", "sb3", "envpool", "speed", [100]),
        ("cartpole", "pufferlib", "c", "speed", [300]),
        ("solve", "actorlearner", "vector", "seconds", [3, 5, math.inf]),
        ("solve", "pufferlib", "python", "seconds", [20]),
        ("solve", "rllib", "python", "seconds", [math.inf]),
        ("pong", "rllib", "python", "error", ["no namespace"]),
    ]
    trials = [
        {"workload": workload, "system": system, "envs": envs, figure: value}
        for workload, system, envs, figure, values in measured
        for value in values
    ]
    standings = Standings({"trials": trials, "solve_cap": 60, "machine": ""})
    verdicts = [(target.ratio, target.verdict) for target in standings.targets() if target.verdict != "not measured"]
    assert verdicts == [(9, "met"), (3, "missed"), (0.25, "met")]
    assert standings.failed()
    assert "over 60" in standings.markdown() and "no namespace" in standings.markdown()
