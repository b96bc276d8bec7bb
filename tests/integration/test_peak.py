from functools import partial

import pytest
import torch

from actorlearner import load_policy
from actorlearner.algorithms import IMPALA
from tests import toys
from tests.commands import metrics, summary
from tests.envs.test_spaces import BRIEF

PAID_FOR_ONE = partial(toys.Sampled, score=lambda action: action, length=1)


class Scripted(IMPALA):
    """Favours action 1 more and more until it is halfway, and then, if it `falls`, only ever takes action 0."""

    def __init__(self, policy, optimiser, config, falls):
        super().__init__(policy, optimiser, config)
        self.falls = falls

    @torch.no_grad()
    def update(self, batch, progress):
        self.policy.network.output.bias[1] = -9 if self.falls and progress > 0.5 else 4 * progress
        return {}


@pytest.mark.parametrize(("falls", "actors", "lag"), [(True, 0, 0), (True, 1, 1), (False, 0, 0)])
def test_the_policy_at_the_peak_is_kept_and_a_fall_is_told(train, messages, falls, actors, lag):
    options = {"envs_per_actor": 20, "rollout_length": 5, "steps": 1200, "actors": actors, "lag": lag}
    result = train(env=PAID_FOR_ONE, algo=Scripted, algo_kwargs={"falls": falls}, **options)
    best = result.run_dir / "checkpoints" / result.best_checkpoint
    assert load_policy(best).network.output.bias[1] > 0.9
    told = [line for line in messages if "far below its peak" in line]
    assert len(told) == falls
    assert all("--best" in line and str(best) in line for line in told)
    assert load_policy(result).network.output.bias[1] > 0.9
    assert (load_policy(result, best=False).network.output.bias[1] == -9) == falls


def test_an_env_that_never_ends_shows_its_reward_for_each_step(train, messages):
    run = train(env=partial(toys.Sampled, score=lambda action: 0.25, length=10**9), **BRIEF).run_dir
    assert metrics(run)[-1]["reward/mean"] == 0.25
    assert any("reward/step 0.25" in line for line in messages)
    assert summary(run)["mean_return_100"] is None


def test_a_resume_inherits_no_profile_and_a_run_without_a_batch_says_so(train, messages):
    run = train(env=toys.Toy, profile_start=1000, **BRIEF).run_dir
    assert "lower --profile-start" in messages[-1]
    messages.clear()
    train(env=toys.Toy, **BRIEF | {"steps": 2 * BRIEF["steps"]}, run_dir=run, resume_if_exists=True)
    assert not any("--profile" in line for line in messages)
    train(env=toys.Toy, **BRIEF, run_dir=run, resume_if_exists=True, profile=True)
    assert messages[-1] == "the run ended before its first batch, with no profile"
