"""Transforms, frozen encoders and normalisers."""

import shutil
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from actorlearner import UsageError, load_policy
from actorlearner.algorithms.group import Group
from actorlearner.launch.policies import first_policy
from actorlearner.policy.weights import fixed_weights
from tests import toys
from tests.envs.test_spaces import BRIEF
from tests.parts import plan_for, rollouts_of, trainer_for

SCREEN = partial(toys.Sampled, toys.image(48, 64, 3))


def pooled():
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.AdaptiveAvgPool2d(1))


def test_transforms_change_the_space_and_live_inside_the_policy(train):
    options = {"env": SCREEN, "transforms": ["crop=4,2,40,60", "grey", lambda x: 255 - x, "resize=36x40", "stack=3"]}
    (rollout,) = rollouts_of(plan_for(**options))
    assert (rollout.obs["observation"].shape, rollout.obs["observation"].dtype) == ((9, 4, 36, 40, 3), np.uint8)
    policy = load_policy(train(**options, **BRIEF), transforms=options["transforms"])
    _, (_, stack) = policy.predict(np.full((48, 64, 3), (200, 0, 0), np.uint8))
    assert set(stack.flat) == {255 - 60}


def test_a_stack_holds_one_episode_and_its_final_observation():
    env = partial(toys.Counting, length=3, truncates=True)
    (rollout,) = rollouts_of(plan_for(env=env, transforms=["stack=2"], envs_per_actor=1, rollout_length=4))
    assert rollout.obs["observation"][2:, 0].tolist() == [[0, 1, 0, 2], [1, 0, 1, 0], [1, 0, 1, 1]]
    assert rollout.final_obs["observation"].tolist() == [[0, 2, 0, 3]]


@pytest.mark.parametrize("transform", ["resize=0", "crop=0,0,99,99", "blur", "stack"])
def test_a_bad_transform_is_refused(train, transform):
    with pytest.raises(UsageError, match=transform.partition("=")[0]):
        train(env=SCREEN, transforms=[transform])


def test_actors_send_a_frozen_encoders_features_and_get_its_weights_once(train):
    plan = plan_for(env=SCREEN, frozen_encoder=pooled)
    learner = trainer_for(plan)
    assert rollouts_of(plan)[0].obs["observation"].shape == (9, 4, 5)
    assert not set(learner.policy.frontend.parameters()) & set(learner.optimiser.parameters)
    assert fixed_weights(learner.policy).size >= 4 * 5 * 27
    trained = load_policy(train(env=SCREEN, frozen_encoder=pooled, **BRIEF, actors=1))
    torch.testing.assert_close(trained.frontend.state_dict(), learner.policy.frontend.state_dict())


def test_an_earlier_runs_encoder_is_frozen_and_its_folder_is_needed_once(train):
    earlier = train(env=SCREEN, **BRIEF)
    source, later = load_policy(earlier), train(env=SCREEN, frozen_encoder=earlier.run_dir, **BRIEF, actors=1)
    shutil.rmtree(earlier.run_dir)
    images = torch.randint(256, (2, 48, 64, 3), dtype=torch.uint8)
    features = source.network.towers[0].branches[0]({"observation": source.inputs[0](images)})
    torch.testing.assert_close(load_policy(later).frontend.frozen(images), features)


def test_normalisers_hold_the_moments_of_all_that_was_seen():
    plan = plan_for(env=partial(toys.Sampled, toys.box(3, low=1e4, high=1e4 + 9)))
    policy, rollouts = first_policy(plan), rollouts_of(plan, count=5)
    for rollout in rollouts:
        policy.observe(rollout, Group().all_reduce_sum)
    seen = torch.from_numpy(np.concatenate([rollout.obs["observation"][:-1].reshape(-1, 3) for rollout in rollouts]))
    normalised = policy.inputs[0](seen)
    assert normalised.mean(0).abs().max() < 1e-3
    assert (normalised.std(0, correction=0) - 1).abs().max() < 1e-3


def test_screens_are_centred_on_a_mean_for_each_pixel():
    env = toys.Large(40)
    env.frame[:] = np.random.default_rng(0).integers(200, size=env.frame.shape)
    plan = plan_for(env=lambda: deepcopy(env))
    policy = first_policy(plan)
    policy.observe(rollouts_of(plan)[0], Group().all_reduce_sum)
    assert set(policy.inputs[0](torch.from_numpy(env.frame[None] + 32)).flatten().tolist()) == {1}


def test_rewards_are_clipped_and_scaled_for_learning_alone():
    plan = plan_for(env=toys.Toy, reward_min=-0.5, reward_max=2, reward_scale=0.1, normalise_rewards=False)
    (rollout,) = rollouts_of(plan)
    rollout.reward[0, :3] = -9, 1, 9
    assert trainer_for(plan).feed.batch(rollout, 0).reward[0, :3] == pytest.approx([-0.05, 0.1, 0.2])
    assert rollout.reward[0, 0] == -9
