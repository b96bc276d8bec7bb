"""One command trains several seeds, and the other commands take their folder."""

import json
import signal

import pytest

import actorlearner
from actorlearner import RunFailed, UsageError
from actorlearner.cli import main
from actorlearner.launch.studies.pool import Pool, layout
from actorlearner.processes import hardware
from tests.commands import alive, metrics, summary, until
from tests.studies.shop import Shop, choosy, fails_on_seed_one


def test_a_failed_seed_is_left_out_and_then_made_up_for(train, tmp_path, capsys):
    folder = tmp_path / "study"
    options = {"env": Shop, "steps": 2000, "seeds": 2, "seed": 0, "run_dir": folder}
    with pytest.raises(RunFailed, match="seed 1 failed"):
        train(**options, callbacks=[fails_on_seed_one])
    assert (list(summary(folder)["seeds"]), summary(folder)["unfinished"]) == (["0"], [1])
    first = metrics(folder / "seed-0")
    (folder / "mended").touch()
    assert main(["resume", str(folder)]) == 0
    assert metrics(folder / "seed-0") == first

    found = summary(folder)
    assert found["mean_return"] == pytest.approx(sum(found["seeds"].values()) / 2)
    assert found["interval"][0] <= found["mean_return"] <= found["interval"][1]
    tests = [summary(folder / f"seed-{seed}")["test"] for seed in (0, 1)]
    assert tests[0]["returns"] == pytest.approx(tests[1]["returns"], abs=0.8)  # of the same episodes, from 3 to 7
    result = actorlearner.compare({"rule": choosy, "agent": folder}, episodes=10)
    assert "agent is the mean of 2 seeds" in str(result) and result.difference("agent", "rule").mean > 1
    capsys.readouterr()
    assert main(["eval", str(folder), "--episodes", "3"]) == 0
    assert "2 seeds" in capsys.readouterr().out
    assert main(["report", str(folder), "--out", str(tmp_path / "page.html")]) == 0
    with pytest.raises(UsageError, match="another lr"):
        train(**options, lr=0.1, resume_if_exists=True)
    with pytest.raises(UsageError, match="already holds runs"):  # the env's code may have changed
        train(**options)


def test_a_larger_budget_is_saved_before_any_seed_goes_on(train, tmp_path, monkeypatch):
    folder = tmp_path / "study"
    train(env=Shop, steps=500, seeds=1, seed=0, run_dir=folder, test_episodes=2)
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(Pool, "run", lambda *given: 1 / 0)
        main(["resume", str(folder), "--steps", "2000"])
    assert main(["resume", str(folder)]) == 0
    assert summary(folder / "seed-0")["env_steps"] >= 2000


def test_a_study_keeps_its_batch_whatever_room_there_is_and_its_jobs_start_no_studies(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "cpus", lambda: 16)
    given = {"env": Shop, "algo": "ppo", "steps": 5_000_000, "run_dir": str(tmp_path), "seeds": 2}
    first = layout(given, 2)[1]
    assert layout(given, 8)[1]["actors"] < first["actors"] and first["seeds"] is None
    (tmp_path / "study.json").write_text(json.dumps({"actors": first["actors"]}))
    assert layout(given, 8)[1]["actors"] == first["actors"]


def test_seeds_go_on_after_a_kill(commands, tmp_path):
    line = "train --env tests.studies.shop:Shop --steps 10M --seeds 2 --actors 0 --run-dir study --checkpoint-seconds 1"
    study = commands.start(line)
    until(lambda: any((tmp_path / "study/seed-0/checkpoints").glob("*.pt")), lambda: study.output)
    family = study.family()
    study.send_signal(signal.SIGKILL)
    until(lambda: not alive(family))
    steps = metrics(tmp_path / "study/seed-0")[0]["env_steps"]
    assert "over 2 seeds" in commands.run("resume study --max-seconds 1")
    assert summary(tmp_path / "study/seed-0")["env_steps"] > steps
