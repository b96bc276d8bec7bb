"""The peer benchmark's verdicts, on made-up results."""

import math


def test_targets_compare_medians_with_the_best_peer(benchmarks):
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


def test_a_peer_counts_at_the_setting_with_the_best_median(benchmarks):
    from standings import Standings

    measured = [
        ("actorlearner", "vector", "", [1000]),
        ("no-fast", "vector", "", [100]),
        ("pufferlib", "c", "one thread", [500, 500, 500]),
        ("pufferlib", "c", "all threads", [10, 20, 900]),
    ]
    trials = [
        {"workload": "lstm", "system": system, "envs": envs, "setting": setting, "speed": speed}
        for system, envs, setting, speeds in measured
        for speed in speeds
    ]
    standings = Standings({"trials": trials, "solve_cap": 60, "machine": ""})
    assert [(target.ratio, target.verdict) for target in standings.targets()] == [(10, "met"), (2, "missed")]
