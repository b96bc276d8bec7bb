"""Which turns the peer benchmark takes, with made-up measurements."""

import pytest


@pytest.fixture
def run(benchmarks, monkeypatch, tmp_path):
    """Returns a function that runs the benchmark, and gives what it installed, measured and drew."""
    import throughput

    def run(words):
        installed, measured, drawn = [], [], []

        def measure(arguments, workload, system, envs, seed, setting):
            measured.append((system, setting, seed))
            return {"speed": 1, "seconds": 1}

        monkeypatch.setattr("peers.Peer.install", lambda peer, venvs: installed.append(peer.name))
        monkeypatch.setattr("throughput.measure", measure)
        monkeypatch.setattr("throughput.Standings.draw", lambda standings, path: drawn.append(path.name))
        monkeypatch.setattr("throughput.signal.signal", lambda *arguments: None)
        monkeypatch.setattr("sys.argv", ["throughput.py", *words.split(), "--out", str(tmp_path / "results.json")])
        throughput.main()
        return installed, measured, drawn

    return run


def test_chosen_systems_take_turns_and_only_their_peers_are_installed(run, capsys):
    installed, measured, _ = run("--workloads lstm --systems actorlearner pufferlib rllib --rounds 2")
    one_round = [("actorlearner", ""), ("pufferlib", "one thread"), ("pufferlib", "all threads")]
    assert measured == [(*turn, seed) for seed in range(2) for turn in one_round]
    assert installed == ["pufferlib"]
    assert "left out of the ratios: sample-factory on lstm (vector env), sb3 on lstm" in capsys.readouterr().out


def test_the_chart_waits_for_all_of_its_bars(run):
    assert run("--workloads cartpole --envs vector jax --rounds 1 --chart chart.png")[2] == []
    assert run("--rounds 1 --seeds 1 --chart chart.png")[2] == ["chart.png"]
