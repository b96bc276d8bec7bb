"""The user's own encoders and policies."""

from functools import partial

import pytest
import torch
from torch import nn

from actorlearner import UsageError, load_policy
from actorlearner.cli import main
from tests import toys
from tests.envs.test_spaces import BRIEF, NESTED, plays


class Whole(nn.Module):
    def __init__(self, space, outputs, width=8):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(space.shape[0], width), nn.Tanh(), nn.Linear(width, outputs + 1))

    def forward(self, x):
        y = self.body(x)
        return y[:, :-1], y[:, -1]


class Both(nn.Module):
    def __init__(self, space):
        super().__init__()
        assert space["view"].shape == (3, 40, 48)
        self.layer = nn.LazyLinear(6)

    def forward(self, obs):
        return self.layer(torch.cat([obs["view"].mean((2, 3)), obs["pair/0"]], 1))


def viewer(space):
    return nn.Sequential(nn.Conv2d(space.shape[0], 2, 8, 8), nn.BatchNorm2d(2), nn.Flatten())


@pytest.mark.parametrize("algo", ["impala", "dqn"])
def test_an_importable_policy_works_with_checkpoints_and_eval(train, algo):
    result = train(env="CartPole-v1", algo=algo, policy=Whole, policy_kwargs={"width": 5}, **BRIEF, actors=1)
    assert load_policy(result).network.own.module.body[0].out_features == 5
    assert main(["eval", str(result.run_dir), "--episodes", "1"]) == 0


@pytest.mark.parametrize("options", [{"encoder": Both, "core": "lstm"}, {"encoders": {"view": viewer}}])
def test_an_encoder_takes_all_keys_or_one(train, options):
    env = partial(toys.Sampled, NESTED)
    plays(train(env=env, **options, **BRIEF, actors=1), env())


def test_one_defined_on_the_spot_trains_with_local_actors_and_is_passed_to_load_policy(train):
    class Local(Whole):
        pass

    result = train(env=lambda: toys.Toy(), policy=Local, **BRIEF, actors=1)
    with pytest.raises(UsageError, match="pass it again as `policy="):
        load_policy(result)
    assert type(load_policy(result, policy=Local).network.own.module) is Local


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"policy": lambda space, outputs: nn.Linear(4, outputs)}, r"must return \(outputs \[N, 2\], values"),
        ({"policy": lambda: nn.Identity()}, "observation_space, num_outputs"),
        ({"encoder": lambda space: 3}, "not a torch.nn.Module"),
        ({"encoder": "natur"}, "unknown encoder"),
        ({"encoder": "nature"}, "needs an image"),
        ({"encoders": {"view": "mlp"}}, "names 'view'"),
    ],
)
def test_a_network_that_does_not_fit_is_refused_before_the_run_starts(train, tmp_path, options, named):
    with pytest.raises(UsageError, match=named):
        train(env="CartPole-v1", **options)
    assert not list(tmp_path.iterdir())


def test_predict_names_an_observation_that_does_not_fit(train):
    with pytest.raises(UsageError, match=r"has shape \(3,\), but its space says \(4,\)"):
        load_policy(train(env="CartPole-v1", **BRIEF)).predict([1.0, 2.0, 3.0])
