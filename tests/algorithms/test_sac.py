"""SAC's maths has the known answers, and it works with everything that the other algorithms do."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner import UsageError, load_policy
from actorlearner.algorithms import SAC
from actorlearner.cli import main
from actorlearner.data.spaces.actions import Actions
from actorlearner.policy.heads import SquashedGaussian
from tests import toys
from tests.commands import metrics
from tests.envs.test_spaces import ACTIONS, NESTED, OBSERVATIONS, plays
from tests.parts import plan_for, rollouts_of, stir, trainer_for
from tests.policy.test_custom import Both, Whole, viewer
from tests.toys import box

SMALL = {"algo": "sac", "hidden": [16], "replay_start": 16, "replay_size": 1000, "minibatch_size": 16}
SMALL |= {"policy_delay": 1}
BRIEF = SMALL | {"envs_per_actor": 2, "rollout_length": 8, "steps": 48, "updates_per_step": 0.125}
STEERING = toys.Steered.action_space


@pytest.mark.parametrize(("mean", "log_std"), [(0.0, 0.0), (1.5, -1.0), (-0.7, -3.0), (0.3, 0.2)])
def test_the_squashed_density_integrates_to_the_gaussians_probabilities(mean, log_std):
    head, edges = SquashedGaussian(Actions(STEERING), 0.0), torch.linspace(-5, 5, 20_001, dtype=torch.float64)
    actions = edges.tanh()
    outputs = torch.tensor([[mean], [log_std]], dtype=torch.float64).expand(2, len(actions))
    log_prob = head.score(outputs, {"continuous": actions[:, None]}, None)[0]
    below = torch.distributions.Normal(mean, math.exp(log_std)).cdf(edges)
    torch.testing.assert_close(
        torch.cumulative_trapezoid(log_prob.exp(), actions), below[1:] - below[0], atol=1e-4, rtol=0
    )
    drawn, drawn_log_prob = head.reparameterised(outputs, (edges[None] - mean) / math.exp(log_std))
    torch.testing.assert_close((drawn[:, 0], drawn_log_prob), (actions, log_prob))


def test_a_draw_far_beyond_a_bound_has_a_finite_density_and_gradient():
    outputs = torch.tensor([[300.0, -300.0], [0.0, 0.0]], requires_grad=True)
    actions, log_prob = SquashedGaussian(Actions(STEERING), 0.0).reparameterised(outputs, torch.zeros(1, 2))
    assert actions[:, 0].tolist() == [1, -1]
    assert torch.autograd.grad(log_prob.sum(), outputs)[0].tolist() == [[2, -2], [-1, -1]]


@pytest.mark.parametrize(("pessimism", "value"), [(1.0, 3.0), (0.0, 5.0)])
@pytest.mark.parametrize("truncates", [True, False])
def test_a_target_is_the_reward_and_the_soft_value_unless_the_episode_has_terminated(truncates, pessimism, value):
    options = {"gamma": 0.9, "n_step": 1, "normalise_rewards": False, "initial_temperature": 0.5, "log_std_init": 0}
    plan = plan_for(env=partial(toys.Steered, 1, truncates), pessimism=pessimism, **SMALL, **options)
    trainer = trainer_for(plan)
    for layer, bias in zip((twin[-1] for twin in trainer.algorithm.target.twins), (3, 7), strict=True):
        layer.weight.zero_(), layer.bias.fill_(bias)
    trainer.policy.network.output.weight.data.zero_()
    batch = next(trainer.feed.batch(rollouts_of(plan)[0], 0.0))
    soft_value = value + 0.5 * math.log(2 * math.pi) / 2  # the middle of a standard normal, where tanh's slope is 1
    found = trainer.algorithm.targets(batch, torch.zeros(1, 16))
    torch.testing.assert_close(found, torch.full((16,), 1 + 0.9 * soft_value * truncates))


@pytest.mark.parametrize("fast", [True, False])
def test_actions_are_uniform_until_the_first_update(fast):
    plan = plan_for(
        env=toys.Steered,
        **SMALL | {"replay_start": 990},
        rollout_length=125,
        updates_per_step=0.1,
        log_std_init=-5,
        held_noise_steps=0,  # or else the draws would not be independent
        fast=fast,
    )
    trainer = trainer_for(plan)
    for _ in range(2):
        (rollout,) = rollouts_of(plan, trainer.policy)
        assert np.histogram(rollout.actions["continuous"], 4, (-1, 1))[0] == pytest.approx([125] * 4, abs=35)
        trainer.update(rollout, 0.0)
    assert rollouts_of(plan, trainer.policy)[0].actions["continuous"].std() < 0.05


def test_the_best_action_is_learned_in_any_finite_bounds_and_the_entropy_reaches_its_target(train):
    low, high = np.array([2, -1e-3, -3e9]), np.array([6, 0, 1e9])
    best = low + [0.75, 0.2, 0.5] * (high - low)
    actions = spaces.Box(low, high, dtype=np.float64)
    env = partial(toys.Sampled, None, actions, lambda x: -np.square((x - best) / (high - low)).sum(), 1)
    options = {"hidden": [32, 32], "minibatch_size": 64, "envs_per_actor": 8, "lr": 5e-3, "replay_start": 256}
    result = train(
        env=env,
        algo="sac",
        steps=2500,
        updates_per_step=1,
        policy_delay=1,
        report_seconds=1e-6,
        target_entropy=-0.5,
        **options,
    )
    assert (load_policy(result).predict([0.0])[0] - best) / (high - low) == pytest.approx([0] * 3, abs=0.05)
    assert metrics(result.run_dir)[-1]["learner/entropy"] == pytest.approx(-1.5, abs=0.5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"env": "CartPole-v1"}, "needs continuous actions.*--algo dqn"),
        ({"env": partial(toys.Sampled, None, ACTIONS["mixed"])}, "needs continuous actions.*Use --algo ppo"),
        ({"env": partial(toys.Sampled, None, ACTIONS["box"])}, "finite low and high"),
        ({"env": partial(toys.Sampled, None, box(2, low=0, high=np.finfo("f4").max))}, "finite low and high"),
        ({"env": toys.Steered, "target_entropy": 1}, "uniformly random"),
    ],
)
def test_what_it_cannot_take_is_refused_with_the_fix(options, words):
    with pytest.raises(UsageError, match=words):
        plan_for(algo="sac", **options)


SEEN = {
    "nested": {"env": partial(toys.Sampled, NESTED, spaces.Dict(a=ACTIONS["whole box"], b=STEERING))},
    "sequence": {"env": partial(toys.Sampled, spaces.Sequence(box(2), stack=True), STEERING), "max_entities": 99},
    "stacked": {"env": toys.Steered, "transforms": ["stack=3"]},
    "own encoder": {"env": partial(toys.Sampled, NESTED, STEERING), "encoder": Both},
    "own encoder of one key": {"env": partial(toys.Sampled, NESTED, STEERING), "encoders": {"view": viewer}},
    "own policy": {"env": toys.Steered, "policy": Whole},
}
EVERY_KIND = {name: {"env": partial(toys.Sampled, space, STEERING)} for name, space in OBSERVATIONS.items()} | SEEN


@pytest.mark.parametrize(
    "name", [name if name in SEEN else pytest.param(name, marks=pytest.mark.slow) for name in EVERY_KIND]
)
def test_observations_and_encoders_of_every_kind_train(train, name):
    result = train(**BRIEF, **EVERY_KIND[name])
    assert (result.gradient_steps, metrics(result.run_dir)[-1]["learner/skipped_updates"]) == (4, 0)
    plays(result, EVERY_KIND[name]["env"]())


def test_the_critics_train_an_encoder_of_their_own():
    plan = plan_for(**BRIEF | SEEN["own encoder"])
    trainer = trainer_for(plan)
    stir(trainer.policy)
    layers = [part for x in (trainer.policy, trainer.algorithm.critics) for part in x.modules() if type(part) is Both]
    before = [each.layer.weight.clone() for each in layers]
    for rollout in rollouts_of(plan, count=2):
        trainer.update(rollout, 0.0)
    assert [torch.equal(each.layer.weight, old) for each, old in zip(layers, before, strict=True)] == [False, False]
    assert not set(trainer.optimiser.parameters) & set(trainer.algorithm.critic_optimiser.parameters)


def test_a_run_is_resumed_evaluated_and_reported(train, tmp_path):
    run = train(env="Pendulum-v1", **BRIEF, report_seconds=1e-6).run_dir
    temperature = metrics(run)[-1]["learner/temperature"]
    assert main(["resume", str(run), "--steps", "80"]) == 0
    rows = metrics(run)
    assert [row["updates"] for row in rows] == [0, 2, 4, 4, 6]  # the buffer was not saved, so it fills again
    assert rows[3]["learner/temperature"] == temperature != rows[0]["learner/temperature"]
    assert main(["eval", str(run), "--episodes", "1"]) == 0
    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    assert "learner/temperature" in (tmp_path / "report.html").read_text()


def test_a_subclass_adds_a_loss(train):
    class Gentle(SAC):
        def extra_losses(self, batch, outputs):
            return {"effort": outputs.outputs[:, 0].square().mean()}

    assert metrics(train(env=toys.Steered, **BRIEF | {"algo": Gentle}).run_dir)[-1]["loss/effort"] > 0


@pytest.mark.slow
def test_defaults_swing_the_pendulum_up_in_few_steps(train):
    assert train(env="Pendulum-v1", algo="sac", steps=10_000, stop_at_return=-250).stop_reason == "return"
