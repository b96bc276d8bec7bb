"""Rules and policies play the same episodes, and their differences are paired."""

import json

import numpy as np
import pytest

from actorlearner import UsageError, compare, evaluate, make_policy, save_policy
from actorlearner.cli import main
from actorlearner.runs.evaluation import intervals
from tests import toys
from tests.games.toy_games import Higher, zero
from tests.studies.shop import Shop, always, choosy, prices

DAYS = [{"seed": 1, "options": {"boom": 2.0}}, {"seed": 2}, {"seed": 3}]
SHOP = "tests.studies.shop"


def test_a_rule_plays_the_scenarios_in_order_and_its_score_has_the_info():
    score = evaluate(always, env=Shop, scenarios=DAYS)
    assert score.returns == pytest.approx([2 * prices(1).sum(), prices(2).sum(), prices(3).sum()])
    assert (score.info["sold"], score.info["hour"], score.last_info["hour"]) == ([10] * 3, [55] * 3, [10] * 3)
    assert "note" not in score.info


@pytest.mark.parametrize("envs", [1, 2, 8])
def test_a_policy_meets_the_episodes_that_a_rule_does(envs):
    policy = make_policy(env=Shop)
    players = {"rule": lambda seen: policy.predict(seen)[0], "policy": policy}
    for episodes in ({"episodes": 5}, {"scenarios": DAYS}):
        result = compare(players, env=Shop, envs=envs, **episodes)
        assert result.scores["policy"].returns == pytest.approx(result.scores["rule"].returns)


def test_differences_are_paired_and_put_into_words(tmp_path):
    result = compare({"today": always, "<b>new</b>": choosy, "twin": always}, env=Shop, scenarios=list(range(20)))
    lost = np.array([-prices(seed)[prices(seed) <= 0.7].sum() for seed in range(20)])
    gain = result.difference("<b>new</b>", "today")
    assert gain.mean == pytest.approx(lost.mean())
    assert gain.interval == pytest.approx(lost.mean() + np.array([-2.093, 2.093]) * lost.std(ddof=1) / 20**0.5, 1e-3)
    assert result.difference("<b>new</b>", "today", "sold").mean < -5
    assert all(words in str(result) for words in ("clearly worse", "clearly lower", "the same"))
    page = result.write(tmp_path / "page.html").read_text()
    assert "&lt;b&gt;new" in page and "<b>new" not in page
    with pytest.raises(UsageError, match=r"no number 'sol'.*sold"):
        result.difference("twin", "today", "sol")


@pytest.mark.parametrize("seeds", [1, 4])
def test_chance_is_called_clear_about_once_in_twenty(seeds):
    rng = np.random.default_rng(0)

    def is_clear():
        days = 5 * rng.normal(size=12)
        luck = rng.normal(size=(seeds, 1)) * (seeds > 1)
        return intervals.of_difference(days + luck + rng.normal(size=(seeds, 12)), days[None]).is_clear

    assert 0.015 < np.mean([is_clear() for _ in range(1000)]) < 0.075


def test_random_play_keeps_to_the_mask():
    assert len(evaluate("random", env=toys.Masked, env_kwargs={"sizes": (5,)}, episodes=3).returns) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("days.json", json.dumps(DAYS)),
        ("days.toml", "[[scenarios]]\nseed = 1\noptions.boom = 2.0\n[[scenarios]]\nseed = 2\n[[scenarios]]\nseed = 3"),
    ],
)
def test_the_command_reads_scenarios_from_a_file(tmp_path, capsys, name, text):
    (tmp_path / name).write_text(text)
    assert main(f"compare {SHOP}:always random --env {SHOP}:Shop --scenarios {tmp_path / name}".split()) == 0
    printed = capsys.readouterr().out
    assert "The same 3 episodes" in printed
    assert f"{evaluate(always, env=Shop, scenarios=DAYS).mean_return:.2f}" in printed


@pytest.mark.parametrize(
    ("player", "options", "said"),
    [
        (always, {"env": None}, "needs an env"),
        (always, {"scenarios": [{"boom": 2}]}, "scenario 1"),
        (always, {"scenarios": []}, "empty"),
        (always, {"scenarios": "absent.json"}, "cannot be read"),
        (lambda observation: 2, {}, "no action of Discrete"),
    ],
)
def test_bad_input_is_refused(player, options, said):
    with pytest.raises(UsageError, match=said):
        evaluate(player, **{"env": Shop} | options)


def test_a_run_is_chosen_on_some_scenarios_and_tested_on_others(train):
    chosen_on = [{"seed": 9, "options": {"boom": 1000.0}}]
    run = train(env=Shop, steps=3000, eval_scenarios=chosen_on, eval_every=1000, test_scenarios=DAYS)
    assert run.summary["test"]["returns"] == pytest.approx(evaluate(run, scenarios=DAYS).returns)
    lines = map(json.loads, (run.run_dir / "metrics.jsonl").read_text().splitlines())
    assert max(line.get("eval/return", 0) for line in lines) == pytest.approx(1000 * prices(9).sum(), rel=0.1)


class Long(Shop):
    def step(self, action):
        self.t += 1
        return self.prices[:1], 1.0, self.t == 1100, False, {"minutes": 1 + int(action)}


def test_a_saved_policy_plays_long_episodes_whole_and_slow_play_is_pointed_out(tmp_path, messages):
    save_policy(make_policy(env=Long, duration_key="minutes"), tmp_path / "policy.pt")
    result = compare({"saved": tmp_path / "policy.pt", "random": "random"}, episodes=1)
    assert [score.mean_return for score in result.scores.values()] == [1100, 1100]
    assert any("slow play may earn more" in line for line in messages)


def test_runs_of_a_game_meet_one_opponent(train):
    runs = {name: train(env=Higher, opponents=[each], steps=64) for name, each in {"a": zero, "b": "random"}.items()}
    assert {score.against for score in compare(runs, episodes=4).scores.values()} == {"zero"}


class Gated(Shop):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed, options={"boom": (options or {}).get("password") == "hunter2"})


def test_a_secret_in_a_scenario_is_given_by_its_variable(monkeypatch):
    with pytest.raises(UsageError, match="env:NAME") as refusal:
        evaluate(always, env=Gated, scenarios=[{"options": {"password": "hunter2"}}])
    assert "hunter2" not in str(refusal.value)
    monkeypatch.setenv("GATE", "hunter2")
    assert evaluate(always, env=Gated, scenarios=[{"options": {"password": "{env:GATE}"}}]).mean_return > 0
