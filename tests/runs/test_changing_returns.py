"""Returns that change for another reason than the policy: a curriculum, or the end of held noise."""

import gymnasium as gym
import numpy as np
import pytest

from actorlearner import load_policy
from actorlearner.learner.episodes import Episodes, no_episodes
from actorlearner.learner.estimate import Estimate
from actorlearner.learner.trend import Trend
from tests.runs.test_judge import HERE, SMALL, Wage, logit, told


def paying(*stages):
    """Returns a callback that sets the pay at every report, to that of the last (step, pay) that has been reached."""

    def curriculum(report, run):
        run.call_envs("set_wrapper_attr", "pay", [pay for step, pay in stages if report["env_steps"] >= step][-1])

    return curriculum


@pytest.mark.parametrize("actors", [0, 1])
def test_the_best_policy_is_not_that_of_an_easier_stage(train, actors):
    options = {"callbacks": paying((0, 9), (2000, 0)), "report_steps": 100, "actors": actors}
    result = train(env=HERE + "Wage", **told(5, 6, at=[0.3]), steps=5000, **options)
    assert [logit(load_policy(result, best=best)) for best in (None, True)] == [6, 6]
    assert result.checkpoint == "step-5000.pt"
    assert int(result.best_checkpoint[5:-3]) > 2000


def test_a_collapse_within_a_stage_is_seen_also_over_a_resume(train, messages):
    options = {"callbacks": paying((0, 9), (500, 0)), "report_steps": 100}
    result = train(env=HERE + "Wage", **told(6, -6, at=[0.6]), steps=4000, **options)
    assert [logit(load_policy(result, best=best)) for best in (None, False)] == [6, -6]
    assert sum("below its peak of 4.9" in line or "below its peak of 5" in line for line in messages) == 1
    again = train(run_dir=result.run_dir, resume_if_exists=True, steps=5500, **options)
    assert again.checkpoint == result.checkpoint


def test_a_call_that_is_repeated_may_change_the_task_each_time(train):
    class Slope(Wage):
        def lower(self, by):
            self.pay -= by

    def curriculum(report, run):
        run.call_envs("lower", 1)

    options = {"callbacks": curriculum, "report_steps": 1000, "test_episodes": 0}
    assert train(env=Slope, **told(6), steps=4000, **options).checkpoint == "step-4000.pt"


def test_without_a_play_off_the_end_of_held_noise_is_not_taken_for_learning(train, messages):
    result = train(env=HERE + "Latch", **SMALL | {"held_noise_steps": 3000}, steps=8000, test_episodes=0)
    assert result.learned is None
    assert sum("only while the noise of exploration changed" in line for line in messages) == 1


@pytest.mark.parametrize(
    ("rises_at", "untrained", "learned"),
    [
        (80, [], True),
        (600, [], True),
        (230, [], None),
        (230, [0], True),
        (230, [4], None),
        (230, [3, 4], False),
        (230, [1.9, 2.9], None),
    ],
)
def test_a_rise_while_the_noise_fades_needs_an_untrained_policy_to_bear_it_out(rises_at, untrained, learned):
    trend = Trend()
    for step in range(1, 1001):
        trend = Trend.rebuild(trend.state(), step)
        trend.held_noise_steps = 300
        trend.add(np.zeros(1), np.array([step % 2 + 3.0 * (step > rises_at)]), step)
    trend.untrained = Estimate.of(untrained) if untrained else None
    assert trend.has_risen(1000) is learned


class Maze(gym.Env):
    """Pays 1 at its end, whenever that is reached."""

    observation_space = gym.spaces.Discrete(6)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = 0
        return 0, {}

    def step(self, action):
        self.place = self.place + 1 if action else 0
        return self.place, float(self.place == 5), self.place == 5, False, {}


def test_reaching_the_one_reward_sooner_is_learning(train):
    assert train(env=Maze, steps=20_000, algo="ppo").summary["learned"]


def test_episodes_that_are_shorter_by_chance_are_no_learning():
    rng = np.random.default_rng(0)
    for _ in range(30):
        episodes = Episodes(100, no_episodes())
        table = {"step": np.arange(1000), "slot": np.zeros(1000, int), "return": np.ones(1000)}
        episodes.add(table | {"length": rng.geometric(0.05, 1000)})
        assert not episodes.have_grown_shorter
