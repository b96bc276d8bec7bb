import gymnasium as gym
import numpy as np
import pytest
import torch

from actorlearner.algorithms.ppo import random_shift
from tests import toys
from tests.commands import metrics
from tests.parts import plan_for, rollouts_of, stir, tensors, trainer_for, update
from tests.policy.test_frontend import SCREEN


@pytest.mark.parametrize("value_clip", [None, 0.05])
def test_the_loss_equals_stable_baselines3s(value_clip):
    """Its own rollout, GAE and `train` against ours, over two passes so that the value clip has something to clip."""
    sb3 = pytest.importorskip("stable_baselines3")
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 2, "ent_coef": 0.01, "learning_rate": 0.01}
    theirs = sb3.PPO("MlpPolicy", gym.make("CartPole-v1"), **settings, clip_range_vf=value_clip, device="cpu", seed=0)
    theirs.set_logger(sb3.common.logger.Logger(None, []))
    options = {"envs_per_actor": 1, "rollout_length": 32, "epochs": 2, "entropy_coef": 0.01, "lr": 0.01}
    options |= {"normalise_observations": False, "normalise_rewards": False, "value_clip": value_clip}
    options |= {"activation": "tanh", "gamma": 0.99, "entropy_target": None}
    plan = plan_for(env="CartPole-v1", env_backend="sync", algo="ppo", **options)
    ours = trainer_for(plan)
    (rollout,) = rollouts_of(plan, stir(ours.policy))
    network, policy = stir(ours.policy, 0.03).network, theirs.policy
    for tower, net in zip(
        network.towers, (policy.mlp_extractor.policy_net, policy.mlp_extractor.value_net), strict=True
    ):
        net.load_state_dict(tower.branches[0].encoder.state_dict())
    for layer, rows in ((policy.action_net, slice(-1)), (policy.value_net, slice(-1, None))):
        layer.load_state_dict({name: tensor[rows] for name, tensor in network.output.state_dict().items()})

    batch, ends = tensors(rollout), np.r_[[[True]], rollout.terminated]
    with torch.no_grad():
        values = policy.predict_values(batch.obs["observation"][:, 0])
    for t in range(32):
        step = rollout.obs["observation"][t], rollout.actions["discrete"][t], rollout.reward[t], ends[t]
        theirs.rollout_buffer.add(*step, values[t], batch.log_prob[t])
    theirs.rollout_buffer.compute_returns_and_advantage(values[-1], ends[-1])
    theirs.train()

    found, expected = update(ours, rollout), theirs.logger.name_to_value
    assert ends[1:].any()
    assert 0 < expected["train/clip_fraction"] < 1
    assert found["loss/entropy"] == pytest.approx(-expected["train/entropy_loss"], rel=1e-4)
    for name, other in {
        "loss/policy": "policy_gradient_loss",
        "loss/value": "value_loss",
        "ppo/clip_fraction": "clip_fraction",
    }.items():
        assert found[name] == pytest.approx(expected[f"train/{other}"], rel=1e-4)
    torch.testing.assert_close(network.output.weight[:-1], policy.action_net.weight, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [64, 1])
def test_a_stray_sample_and_equal_advantages_give_a_finite_loss(train, size):
    options = {"envs_per_actor": 5, "rollout_length": 13, "minibatch_size": size, "epochs": 1}
    last = metrics(train(env=lambda: toys.Toy(1), algo="ppo", steps=130, **options).run_dir)[-1]
    assert np.isfinite(last["loss/total"])
    assert last["learner/skipped_updates"] == 0


def test_schedules_fall_to_their_floors_and_are_logged(train):
    options = {"lr": 1e-3, "entropy_coef": 0.02, "entropy_floor": 0.01, "clip_floor": 0.1, "report_seconds": 1e-6}
    rows = metrics(train(env=toys.Toy, algo="ppo", envs_per_actor=4, rollout_length=8, steps=128, **options).run_dir)
    assert [row["schedule/lr"] for row in rows] == pytest.approx([1e-3, 7.5e-4, 5e-4, 2.5e-4])
    assert [row["schedule/entropy_coef"] for row in rows] == pytest.approx([0.02, 0.0175, 0.015, 0.0125])
    assert [row["schedule/clip"] for row in rows] == pytest.approx([0.2, 0.175, 0.15, 0.125])
    assert {"ppo/approximate_kl", "ppo/clip_fraction", "learner/explained_variance"} <= rows[-1].keys()


@pytest.mark.parametrize(("target", "epochs"), [(None, 6), (1e-9, 0.5)])
def test_a_target_kl_ends_an_update_early(target, epochs):
    plan = plan_for(env="CartPole-v1", algo="ppo", epochs=6, minibatch_size=16, target_kl=target)
    assert update(trainer_for(plan), rollouts_of(plan)[0])["ppo/epochs_completed"] == epochs


@pytest.mark.parametrize("advantages", ["gae", "vtrace"])
def test_recurrent_minibatches_are_whole_sequences(advantages):
    options = {"core": "lstm", "epochs": 2, "minibatch_size": 16, "lr": 0, "advantages": advantages}
    plan = plan_for(env=toys.Cue, algo="appo", **options)
    learner = trainer_for(plan)
    found = update(learner, rollouts_of(plan, stir(learner.policy), 2)[1])
    assert learner.optimiser.updates == 4
    assert found["ppo/approximate_kl"] < 1e-6


def test_a_random_shift_moves_each_image_and_repeats_its_edge():
    images = torch.arange(9).reshape(1, 3, 3, 1).repeat(2, 1, 1, 1)
    moved = random_shift(images, torch.tensor([[0, 0], [1, -1]]))
    assert torch.equal(moved[0], images[0])
    assert moved[1, ..., 0].tolist() == [[3, 3, 4], [6, 6, 7], [6, 6, 7]]
    plan = plan_for(env=SCREEN, algo="ppo", random_shift=4, lr=0, epochs=1)
    learner = trainer_for(plan)
    assert update(learner, rollouts_of(plan, stir(learner.policy))[0])["ppo/approximate_kl"] > 1e-4
