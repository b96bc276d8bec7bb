"""Which policy a run stands behind, how that plays, and whether the run has learned."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch

import actorlearner
from actorlearner import evaluate, load_policy
from actorlearner.algorithms import IMPALA
from actorlearner.cli import main
from actorlearner.config.schema import Config
from actorlearner.learner.trend import Trend
from actorlearner.runs import checkpoints
from actorlearner.runs.evaluation.playoff import Evidence, Layout, PlayOff, is_played_openly
from actorlearner.runs.evaluation.score import Score
from actorlearner.runs.migrations import format_2
from tests.commands import checkpoint, summary
from tests.games import toy_games

HERE = "tests.runs.test_judge:"
SMALL = {"algo": HERE + "Told", "envs_per_actor": 4, "rollout_length": 25, "threads": 1, "stagger": False}
SMALL |= {"held_noise_steps": 0}


class Told(IMPALA):
    """Learns nothing. Action 1 has the first of `logits`, and the next one from each fraction of the run in `at`."""

    def __init__(self, policy, optimiser, config, logits=(0.0,), at=()):
        super().__init__(policy, optimiser, config)
        self.logits, self.at = logits, at
        self.update(None, 0.0)

    @torch.no_grad()
    def update(self, batch, progress):
        self.policy.network.output.weight.zero_()
        self.policy.network.output.bias[1] = self.logits[sum(progress >= each for each in self.at)]
        return {}


def told(*logits, at=()):
    return SMALL | {"algo_kwargs": {"logits": list(logits), "at": list(at)}}


class Wage(gym.Env):
    """Pays `pay` at each step, and `bonus` for action 1."""

    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Discrete(2)

    def __init__(self, pay=0.0, bonus=1.0, length=5, luck=0.0):
        self.pay, self.bonus, self.length, self.luck = pay, bonus, length, luck

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        reward = self.pay + self.bonus * int(action) + self.luck * self.np_random.random()
        return 0, reward, self.t == self.length, False, {}


class Toll(Wage):
    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, -reward, *rest


class Latch(Wage):
    """Opens once it has been both pushed and pulled, and has no time limit."""

    def reset(self, *, seed=None, options=None):
        self.tried = set()
        return super().reset(seed=seed)

    def step(self, action):
        self.tried.add(int(action))
        return 0, -1.0, len(self.tried) == 2, False, {}


def logit(policy):
    return policy.network.output.bias[1].item()


@pytest.fixture
def scored(capsys):
    def score(run, line=""):
        capsys.readouterr()
        assert main(["eval", str(run), "--json", *line.split()]) == 0
        return json.loads(capsys.readouterr().out)

    return score


@pytest.mark.parametrize("actors", [0, 1])
def test_a_policy_whose_likeliest_action_loops_for_ever_is_played_by_sampling(train, scored, tmp_path, actors):
    result = train(env=HERE + "Latch", **told(0.3), steps=4000, actors=actors, lag=0)
    assert result.samples and 0 < result.play_off_steps <= 200
    policy = load_policy(result)
    assert {int(policy.predict(0)[0]) for _ in range(60)} == {0, 1}
    assert scored(result.run_dir)["mean_return"] == evaluate(policy).mean_return > -5
    assert scored(result.run_dir, "--no-stochastic --max-episode-steps 30")["mean_return"] == -30
    actorlearner.save_policy(policy, tmp_path / "alone.pt")
    assert load_policy(tmp_path / "alone.pt").samples and load_policy(result, best=True).samples


def test_the_play_off_keeps_to_its_budget_and_can_be_turned_off(train, monkeypatch):
    calls, step = [], Latch.step
    monkeypatch.setattr(Latch, "step", lambda self, action: calls.append(1) or step(self, action))
    off = train(env=HERE + "Latch", **told(0.3), steps=4000, test_episodes=0)
    without = len(calls)
    on = train(env=HERE + "Latch", **told(0.3), steps=4000)
    assert (off.samples, off.play_off_steps) == (False, 0)
    assert 0 < len(calls) - 2 * without <= on.play_off_steps <= on.env_steps / 20


def test_little_is_played_where_the_likeliest_action_does_as_well_as_training(train):
    result = train(env=HERE + "Wage", **told(0, 6, at=[0.3]), steps=10_000)
    assert (result.samples, result.learned) == (False, True)
    assert 0 < result.play_off_steps <= 100
    assert result.checkpoint == "step-10000.pt"


@pytest.mark.parametrize("asked", [{}, {"test_episodes": 0}, {"eval_every": 1500}], ids=str)
def test_a_run_that_collapses_stands_behind_its_best_policy(train, scored, messages, monkeypatch, asked):
    monkeypatch.setattr("actorlearner.launch.local.evaluator._LAST_WAIT", 120)
    result = train(
        env=HERE + "Wage", **told(0, 6, -6, at=[0.1, 0.5]), steps=2900 if "eval_every" in asked else 4000, **asked
    )
    assert [logit(load_policy(result, best=best)) for best in (None, True, False)] == [6, 6, -6]
    assert [scored(result.run_dir, line)["mean_return"] for line in ("", "--no-best")] == [5, 0]
    assert result.checkpoint == result.best_checkpoint
    assert sum("far below its peak" in line for line in messages) == 1
    assert result.summary.get("test", {}).get("mean_return") == (5 if "eval_every" in asked else None)


class Hardening(Wage):
    """Gets harder by itself, so its return falls whatever the policy does."""

    def reset(self, *, seed=None, options=None):
        self.pay -= 0.05
        return super().reset(seed=seed)


def test_a_return_that_falls_by_itself_leaves_the_run_with_its_last_policy(train, messages):
    result = train(env=HERE + "Hardening", **told(5, 6, at=[0.5]), steps=4000)
    assert [logit(load_policy(result, best=best)) for best in (None, True)] == [6, 5]
    assert not any("far below" in line for line in messages)


def test_a_folder_of_an_earlier_release_gives_its_last_policy(train):
    run = train(env=HERE + "Wage", **told(6, -6, at=[0.5]), steps=2000).run_dir
    path, state = checkpoints.newest(run)
    assert checkpoints.chosen(run)[0] != path
    state["kept"] = {"best": [5.0, state["kept"]["best"]["step"]], "epochs": []}
    format_2.name_scores(state)
    checkpoints.write(path, state)
    assert [logit(load_policy(run, best=best)) for best in (None, True)] == [-6, 6]


def test_the_best_is_scored_again_under_new_conditions_and_stays_until_beaten(train, monkeypatch):
    monkeypatch.setattr("actorlearner.launch.local.evaluator._LAST_WAIT", 120)
    first = train(env=HERE + "Wage", **told(6, -6, at=[0.5]), steps=2000, keep_checkpoints=1)
    again = {"run_dir": first.run_dir, "resume_if_exists": True, "test_episodes": 0}
    # The last policy makes 50 there, which beats the 5 of the best's old score but not its 55.
    evaluated = train(**again, steps=2100, eval_every=10**6, eval_env_kwargs={"pay": 10})
    assert evaluated.checkpoint == evaluated.best_checkpoint == first.best_checkpoint
    assert checkpoint(first.run_dir)["kept"]["best"]["score"][0] == 55
    assert train(**again, steps=2200, eval_every=None).best_checkpoint == first.best_checkpoint


def test_scores_under_different_caps_are_not_compared(train, monkeypatch):
    monkeypatch.setattr("actorlearner.runs.evaluation.scoring.ENDLESS_STEPS", 10)
    monkeypatch.setattr("actorlearner.launch.local.evaluator._LAST_WAIT", 120)
    options = told(6, -6, at=[0.4]) | {"env_kwargs": {"pay": 1, "length": 60}, "eval_every": 100, "test_episodes": 0}
    result = train(env=HERE + "Toll", **options, steps=400)  # the first makes -20 in 10 steps, and -120 in all
    best = checkpoint(result.run_dir)["kept"]["best"]
    assert (best["score"][0], best["step"]) == (-60, 400)


def test_a_changed_task_starts_its_scores_afresh(train, messages):
    run = train(env=HERE + "Wage", env_kwargs={"pay": 10, "bonus": 0}, **SMALL, steps=1000).run_dir
    assert main(["resume", str(run), "--env-kwargs", "pay=1", "--steps", "2000", "--stop-at-return", "40"]) == 0
    assert [summary(run)[name] for name in ("stop_reason", "mean_return_100", "checkpoint")] == [
        "steps",
        5,
        "step-2000.pt",
    ]
    assert checkpoint(run)["kept"]["best"]["score"][0] == 5
    assert not any("far below" in line for line in messages)


@pytest.mark.parametrize(
    ("options", "mean"),
    [
        ({"env_kwargs": {"pay": 2, "length": 4}}, 12),
        ({"eval_env": HERE + "Toll"}, -15),
        ({"env_kwargs": {"length": -1}}, 3 * 20),
    ],
)
def test_eval_and_evaluate_play_the_same(train, scored, monkeypatch, options, mean):
    monkeypatch.setattr("actorlearner.config.schema.EvalConfig.eval_max_episode_steps", 50)
    monkeypatch.setattr("actorlearner.runs.evaluation.scoring.ENDLESS_STEPS", 20)
    run = train(env=HERE + "Wage", **told(-6), **options, steps=100, eval_max_episode_steps=50).run_dir
    found = scored(run, "--env-kwargs pay=3")
    means = [evaluate(each, env_kwargs={"pay": 3}).mean_return for each in (run, load_policy(run))]
    assert [found["mean_return"], *means] == [mean] * 3
    assert found["conditions"]["env_kwargs"]["pay"] == 3 and found["conditions"]["episodes"] == 20


def test_runs_of_all_seeds_are_scored_on_the_same_episodes(train):
    lucky = partial(train, env=HERE + "Wage", env_kwargs={"bonus": 0, "luck": 1}, **SMALL, steps=100)
    first, second = lucky(seed=0), lucky(seed=1, test_episodes=4)
    assert second.test["returns"] == evaluate(first, episodes=4).returns == evaluate(second, episodes=4).returns
    assert evaluate(second, episodes=4, seed=1).returns != second.test["returns"]


@pytest.mark.parametrize(
    ("env_kwargs", "steps", "learned", "words"),
    [
        ({"bonus": 0}, 1000, False, "Every episode had the same return"),
        ({"luck": 1}, 1000, False, "gradient steps: try more --steps"),
        ({"length": 100}, 800, None, "too few episodes"),
    ],
)
def test_a_run_that_has_not_learned_says_what_to_try(train, messages, env_kwargs, steps, learned, words):
    result = train(env=HERE + "Wage", env_kwargs=env_kwargs, **SMALL | {"algo": "impala"}, lr=1e-9, steps=steps)
    assert result.learned is learned
    assert sum(words in line for line in messages) == 1


def test_a_resume_is_measured_from_the_runs_start_and_a_warm_start_from_its_own(train, messages):
    run = train(env=HERE + "Wage", **told(0, 6, at=[0.3]), steps=2000).run_dir
    assert train(run_dir=run, resume_if_exists=True, steps=4000).learned is True
    assert train(env=HERE + "Wage", **SMALL | {"algo": "impala"}, lr=1e-9, warm_start=run, steps=1000).learned is False
    assert sum("began with a trained policy" in line for line in messages) == 1


def test_the_end_of_held_noise_is_not_taken_for_learning(train):
    result = train(env=HERE + "Latch", **SMALL | {"held_noise_steps": 3000}, steps=8000)
    assert result.learned is False
    trend = Trend.rebuild(checkpoint(result.run_dir)["run"]["episodes"]["trend"], 8000)
    assert trend.has_risen(8000)  # by the returns alone


def test_short_episodes_that_end_first_are_not_taken_for_a_poor_start():
    lengths = np.random.default_rng(0).geometric(0.02, (256, 12))
    ends, envs = lengths.cumsum(1), np.indices(lengths.shape)[0]
    trend = Trend()
    for step in range(1, 400):
        trend.add(envs[ends == step], lengths[ends == step].astype(float), step)
    assert Trend.rebuild(trend.state(), 400).has_risen(400) is False


@pytest.mark.parametrize(
    ("likeliest", "samples"),
    [
        ({"first": [1, -1] * 50, "second": [-1, 1] * 50}, True),  # as good as the mix, which no opponent can exploit
        ({"first": [1] * 100, "second": [-1] * 100}, False),  # sure of all that there is to win
        ({"first": [1, 1, 1, -1] * 25, "second": [1, 1, 1, -1] * 25}, False),  # the mix holds blunders
    ],
)
def test_self_play_keeps_a_mixed_strategy_unless_it_is_needless_or_worse(likeliest, samples):
    def play(contender, sampled, layout):
        outcomes = {"first": [1, -1] * 50, "second": [-1, 1] * 50} if sampled else likeliest
        return Score([float(each) for side in outcomes.values() for each in side], outcomes=outcomes, steps=600)

    known = Evidence(2000, 3, 3.0, 1.0, 0.0, None, None, 0.0, 0.0, self_play=True)
    assert PlayOff(known, Layout(200, 3, 600), play).decide().last.samples is samples


class BlindNim(toy_games.Nim):
    def observe(self, agent):
        return 0


@pytest.mark.parametrize(("env", "is_open"), [(toy_games.Nim, True), (BlindNim, False), (toy_games.Higher, False)])
def test_a_game_is_open_if_nothing_is_dealt_and_moves_are_seen(env, is_open):
    spaces = actorlearner.make_policy(env=env, algo="ppo").spaces
    assert is_played_openly(Config.of({"env": env}), spaces, {}) is is_open
