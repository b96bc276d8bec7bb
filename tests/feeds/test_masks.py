"""Steps that are no transitions reach neither a target nor a statistic."""

from tests import toys
from tests.feeds.test_replay import DQN
from tests.parts import plan_for, rollouts_of, trainer_for


def spoiled(reward=1e6, **options):
    """Returns a feed, and a rollout in the middle of whose episodes one step is left out and has a huge reward."""
    plan = plan_for(env=lambda: toys.Counting(100), **options)
    (rollout,) = rollouts_of(plan)
    rollout.valid[4], rollout.reward[4] = False, reward
    return trainer_for(plan).feed, rollout


def test_a_window_ends_before_a_step_that_is_left_out():
    feed, rollout = spoiled(**DQN)
    sample = next(feed.batch(rollout, 0))
    assert {2, 3} <= set(sample.obs["observation"][:, 1].tolist())
    assert sample.targets(0 * sample.reward, gamma=1).max() == 3


def test_a_step_that_is_left_out_does_not_scale_the_rewards():
    huge, none = (feed.batch(rollout, 0).reward[0, 0] for feed, rollout in (spoiled(), spoiled(reward=0)))
    assert 0.1 < huge == none < 1
