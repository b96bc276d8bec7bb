"""A search names a winner only on fresh seeds, and goes on where it stopped."""

import tomllib
from types import SimpleNamespace

import pytest

import actorlearner
from actorlearner import UsageError
from actorlearner.cli import main
from actorlearner.config.schema import Config
from tests.commands import summary
from tests.studies.shop import Shop

pytest.importorskip("optuna")
from actorlearner.tools.search.findings import Findings
from actorlearner.tools.search.searching import Search

BRIEF = {"env": Shop, "steps": 1500, "actors": 0, "device": "cpu"}


def test_a_search_finds_what_the_given_settings_lack_and_survives_a_failed_trial(tmp_path):
    (tmp_path / "given.toml").write_text("lr = 1e-9")
    folder = tmp_path / "search"
    found = actorlearner.search(
        tmp_path / "given.toml",
        trials=2,
        vary={"lr": "3e-3..1e-2"},
        run_dir=folder,
        **BRIEF,
        test_scenarios=[{"options": {"boom": 100}}] * 20,
    )
    assert summary(folder / "trials/trial-1")["test"]["mean_return"] < 10  # the test's days choose nothing
    assert summary(folder / "reruns/trial-1/seed-2000")["test"]["mean_return"] > 100
    assert tomllib.loads((folder / "trials/trial-0/config.toml").read_text())["lr"] == 1e-9
    assert (found.summary["leader"], found.summary["trials"]) == (1, 2)
    best = tomllib.loads((folder / "best.toml").read_text())
    assert (best["lr"] >= 3e-3) == found.summary["beats_defaults"]
    assert sorted(each.name for each in (folder / "reruns/trial-1").iterdir())[0] == "seed-2000"
    assert "defaults" in (folder / "search.html").read_text()

    saved = (folder / "trials/trial-1/summary.json").read_text()
    (folder / "trials/trial-2").write_text("in the way")
    assert main(["resume", str(folder), "--trials", "3"]) == 0
    assert (folder / "trials/trial-1/summary.json").read_text() == saved
    assert summary(folder)["trials"] == 3 and "failed" in (folder / "search.html").read_text()
    assert main(["train", str(folder / "best.toml"), "--run-dir", str(tmp_path / "best")]) == 0


@pytest.mark.parametrize(
    ("scores", "failures", "winner", "said"),
    [
        ([5.0, 5.1, 4.9], 0, 3, "Trial 3 clearly beats"),
        ([0.0, 5.0, 2.0], 0, 0, "Nothing clearly beats"),
        ([5.0, 5.1, 4.9], 1, 0, "1 of its runs failed"),
        ([5.0], 0, 0, "could not be run again"),
    ],
)
def test_only_a_clear_lead_on_fresh_seeds_wins(scores, failures, winner, said):
    found = Findings("Shop", {}, [], {}, 3, {3: scores, 0: [1.0, 1.1, 0.9]}, failures)
    assert found.winner == winner and said in found.verdict


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "needs a budget"),
        ({"trials": 2, "vary": {"lr": "1..0.1"}}, "no range"),
        ({"trials": 2, "vary": {"rate": "0.1..1"}}, "rate"),
        ({"trials": 2, "vary": {"steps": [10, 20]}}, "could not be compared"),
        ({"trials": 2, "vary": {"sticky_actions": "0..0.5"}}, "could not be compared"),
    ],
)
def test_bad_input_is_refused_before_any_trial(tmp_path, options, said):
    with pytest.raises(UsageError, match=said):
        actorlearner.search(run_dir=tmp_path / "search", **BRIEF, **options)
    assert not (tmp_path / "search").exists()


def test_a_lead_in_rounding_is_none():
    assert Findings("Shop", {}, [], {}, 3, {3: [0.1 + 0.2] * 5, 0: [0.3] * 5}, 0).winner == 0


def test_all_trials_are_scored_in_one_unit():
    def ended(lengths, **more):
        test = {"returns": lengths, "lengths": lengths, "mean_return": lengths[0], "info": {"time": lengths}}
        return SimpleNamespace(summary={"test": test, **more}, error=None)

    for more, expected in (({}, [12, 50]), ({"returns_mislead": True}, [1, 1])):
        search = SimpleNamespace(_home=SimpleNamespace(marks={}), _config=Config.of({"duration_key": "time"}))
        assert [Search._score_of(search, job) for job in (ended([12, 13], **more), ended([50, 50]))] == expected
