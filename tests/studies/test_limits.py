"""The policy that a run gives keeps its limits, or the run says that none did."""

from dataclasses import replace

import numpy as np
import pytest

from actorlearner import RunFailed, UsageError, evaluate
from actorlearner.algorithms.prices import Price
from actorlearner.cli import main
from actorlearner.runs.evaluation import within_limits
from actorlearner.runs.evaluation.score import Score
from tests import parts
from tests.commands import metrics, summary
from tests.studies.shop import Shop


@pytest.mark.parametrize("algo", ["ppo", *(pytest.param(each, marks=pytest.mark.slow) for each in ("appo", "impala"))])
def test_the_stock_goes_to_the_best_customers(train, tmp_path, algo):
    run = train(env=Shop, limit={"sold": 3}, steps=80_000, algo=algo)
    score = evaluate(run, episodes=1000)
    assert score.mean_info(["sold"])["sold"] < 3.15
    assert score.mean_return > 0.85 * 10 * (1 - 0.7**2) / 2
    assert run.summary["keeps_limits"]
    assert any(line.get("price/sold", 0) > 0 for line in metrics(run.run_dir))
    assert main(["report", str(run.run_dir), "--out", str(tmp_path / "page.html")]) == 0
    assert "Limits" in (tmp_path / "page.html").read_text()


def test_a_limit_that_cannot_be_kept_is_owned_up_to_and_a_resume_keeps_its_price(train, messages, capsys):
    run = train(env=Shop, env_kwargs={"rent": 1.0}, limit={"rent": 5}, steps=4000)
    assert run.summary["keeps_limits"] is False
    assert any("nearest" in line for line in messages)
    before = [line["price/rent"] for line in metrics(run.run_dir) if "price/rent" in line]
    assert main(["resume", str(run.run_dir), "--steps", "4500"]) == 0
    after = [line["price/rent"] for line in metrics(run.run_dir) if "price/rent" in line]
    assert after[len(before)] >= before[-1] > 0
    assert summary(run.run_dir)["costs"] == {"rent": 10}
    assert main(["eval", str(run.run_dir), "--episodes", "2"]) == 0
    assert "rent 10.00 (limit 5)" in capsys.readouterr().out


@pytest.mark.parametrize("episodes", [None, 100])
@pytest.mark.parametrize(("steps", "chosen"), [([1, 2, 3, 4], 2), ([3, 4], 3), ([4, 5], 4)])
def test_the_play_off_takes_the_best_policy_that_surely_keeps_the_limit_or_else_the_nearest(steps, chosen, episodes):
    """Each policy earns more than the one before. The third keeps the limit by less than a standard error."""
    costs = {1: [1.0, 1.0], 2: [2.0, 2.0], 3: [0.0, 5.9], 4: [4.0, 4.0], 5: [5.0, 5.0]}

    def play(step, samples, count, number):
        return Score(returns=[float(step)] * 2, info={"sold": costs[step]})

    assert within_limits.choose(steps, {"sold": 3}, episodes, play).step == chosen


def test_a_key_that_the_info_lacks_is_named(train):
    with pytest.raises((UsageError, RunFailed), match="sould"):
        train(env=Shop, limit={"sould": 3}, steps=4000)


def test_a_return_that_breaks_a_limit_does_not_stop_the_run(train):
    reasons = [
        train(env=Shop, env_kwargs={"rent": 1.0}, limit={"rent": most}, stop_at_return=0.5, steps=3000, test_episodes=0)
        for most in (5, 10)
    ]
    assert [run.summary["stop_reason"] for run in reasons] == ["steps", "return"]


def test_prices_are_in_the_units_of_the_rewards_that_are_learned():
    def first_price(factor):
        plan = parts.plan_for(env=Shop, limit={"sold": 3}, reward_max=1.0, algo="ppo")
        (rollout,) = parts.rollouts_of(plan)
        trainer = parts.trainer_for(plan)
        trainer.update(replace(rollout, reward=factor * rollout.costs["sold"]), 0.0)
        return trainer.feed.rewards.prices["sold"]

    assert first_price(1000) == pytest.approx(first_price(1), rel=0.5)


def test_a_price_does_not_wind_up_while_its_cost_is_falling_fast():
    def highest(costs):
        price = Price(1.0)
        for cost in costs:
            price.follow(20 * cost, 20, 0.01)
        return price.integral

    assert highest(1 + 10 * 0.9 ** np.arange(30)) < 1 and highest([3.0] * 30) > 6
