"""Whatever a simulator calls its observation groups, the actor sees only its own."""

from functools import partial

import pytest
import torch
from gymnasium import spaces

from actorlearner import UsageError, evaluate
from actorlearner.cli import main
from actorlearner.data.spaces import Spaces
from actorlearner.policy.inputs.image import Image
from actorlearner.processes import seed_globals
from tests import toys
from tests.parts import plan_for
from tests.tensor.envs import ClocksForRslRl
from tests.toys import box


class Named(ClocksForRslRl):
    def __init__(self, names, num_envs, device, final=()):
        super().__init__(num_envs, device)
        self.names, self.final = names, final

    def get_observations(self):
        return dict.fromkeys(self.names, self.clocks.obs)

    def step(self, actions):
        *results, extras = super().step(actions)
        return *results, extras | ({"final_obs": dict.fromkeys(self.final, self.clocks.obs)} if self.final else {})


def hidden(*names, **options):
    return set(plan_for(env=partial(Named, names), env_backend="tensor", **options).config.policy.critic_only)


def test_every_group_but_the_actors_is_for_the_critic():
    assert hidden("policy", "privileged", "heights") == {"privileged", "heights"}
    assert hidden("actor", "critic") == {"critic"}
    assert hidden("proprio") == set()
    assert hidden("policy", "camera", critic_only=[]) == set()


def test_groups_that_say_nothing_are_refused():
    with pytest.raises(UsageError, match=r"groups proprio, truth.*--critic-only"):
        hidden("proprio", "truth")
    assert hidden("proprio", "truth", critic_only=["truth"]) == {"truth"}


def test_a_final_observation_may_lack_a_group(train):
    env = partial(Named, ("policy", "debug"), final=("policy",))
    run = train(env=env, env_backend="tensor", envs_per_actor=4, steps=500, test_episodes=0)
    assert run.episodes and len(evaluate(run, env=env, episodes=8).returns) == 8


def test_every_devices_generator_is_seeded_before_an_env_is_made(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    seed_globals(1)
    assert seeds == [torch.initial_seed()]


@pytest.mark.parametrize(("shape", "is_image"), [((3, 32, 32), True), ((32, 32, 1), True), ((32, 20, 3), False)])
def test_a_small_camera_of_floats_is_an_image(shape, is_image):
    assert Image.claims(Spaces(box(*shape), box(1)).leaves[0]) == is_image


def test_a_key_that_is_named_for_the_critic_is_hidden_in_any_env():
    inner = spaces.Dict(privileged_state=box(1), critical_load=box(1))
    env = partial(toys.Sampled, spaces.Dict(policy=box(1), critic=box(1), more=inner))
    assert set(plan_for(env=env).config.policy.critic_only) == {"critic", "more/privileged_state"}


TWO_GROUPS = partial(Named, ("proprio", "truth"))


def test_check_takes_the_critics_keys():
    words = ["check", "--env", f"{__name__}:TWO_GROUPS", "--env-backend", "tensor"]
    assert (main(words), main([*words, "--critic-only", "truth"]) != 2) == (2, True)
