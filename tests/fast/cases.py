"""Random spaces, networks and rollouts, on which the kernels are held to plain torch."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from actorlearner.algorithms.group import Group
from actorlearner.data.spaces.observations import MASK
from actorlearner.data.spaces.storage.text import TextLeaf
from actorlearner.fast.native import binding
from actorlearner.learner.trainer import Trainer
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.policy import Policy
from tests.parts import plan_for, stir

ACTIVATIONS = ["tanh", "relu", "elu", "gelu", "silu", "leaky_relu"]
DISCRETE = [spaces.Discrete(2), spaces.Discrete(19), spaces.MultiDiscrete([3, 1, 5]), spaces.MultiBinary(3)]
CONTINUOUS = [
    spaces.Box(-1, 1, (1,)),
    spaces.Box(-1, 1, (6,)),
    spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]),
]
OBSERVATIONS = [
    {"x": spaces.Box(-50, 50, (3,))},
    {"x": spaces.Box(-9, 9, (37,), np.float64)},
    {"x": spaces.Box(-np.inf, np.inf, (16,))},
    {"x": spaces.Discrete(5, start=-2), "y": spaces.Box(0, 9, (2,), np.int32), "z": spaces.MultiBinary(3)},
    {"x": spaces.MultiDiscrete([3, 4]), "y": spaces.Discrete(3, start=10**9)},
]


class Spaced(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space = observation_space
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        obs = self.observation_space.sample()
        obs |= {key: () for key in obs if isinstance(self.observation_space[key], spaces.Sequence)}
        return obs | ({MASK: np.ones_like(obs[MASK])} if MASK in obs else {}), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def env_with(observations=OBSERVATIONS[0], actions=DISCRETE[0], logits=0):
    mask = {MASK: spaces.MultiBinary(logits)} if logits else {}
    return partial(Spaced, spaces.Dict(observations | mask), actions)


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def random_options(seed, heads=DISCRETE + CONTINUOUS):
    """Seeds 0 to 6 go through every head, activation and kind of observation."""
    rng, actions = np.random.default_rng(seed), heads[seed % len(heads)]
    logits = {0: 2, 1: 19, 2: 9, 3: 6, 6: 3}.get(seed % len(heads), 0) * pick(rng, 0, 1, 1)
    logits *= not isinstance(actions, spaces.Box)
    return {
        "env": env_with(OBSERVATIONS[seed % len(OBSERVATIONS)], actions, logits),
        "activation": ACTIVATIONS[seed % len(ACTIVATIONS)],
        "hidden": [pick(rng, 1, 3, 7, 16, 23, 32, 70) for _ in range(pick(rng, 0, 1, 2, 2, 3))],
        "separate_critic": pick(rng, False, True),
        "normalise_observations": pick(rng, False, True, True),
        "envs_per_actor": pick(rng, 1, 5, 16, 27),
        "rollout_length": pick(rng, 2, 4, 7),
        "optimiser": pick(rng, "adam", "adamw", "rmsprop"),
        "weight_decay": pick(rng, None, 0.1),
        "max_grad_norm": pick(rng, None, 0.05, 100.0),
        "gamma": pick(rng, 0.5, 0.99),
    }


def trainer_for(options, fast=True, group=None):
    """The same options give the same weights. The large epsilon keeps Adam from blowing rounding errors up."""
    plan = plan_for(**{"optimiser_eps": 1e-2, "lr": 3e-3, "threads": 1} | options, fast=fast)
    torch.manual_seed(0)
    policy = stir(Policy(Blueprint(plan.config.policy, plan.spaces)))
    if policy.head.log_std is not None and len(policy.head.log_std) > 2:
        policy.head.log_std.data[:3] = torch.tensor([2.5, 0.3, -1.0])  # the first is beyond its limit
    trainer = Trainer(plan.config, policy, torch.device("cpu"), group or Group())
    getattr(binding.load(), "calls", []).clear()  # those of its trial
    return trainer


def policy_for(options):
    return trainer_for(options, fast=False).policy


def random_observations(policy, shape, rng):
    obs = {}
    for leaf in policy.leaves:
        size = (*shape, *leaf.shape)
        if leaf.sizes:
            values = rng.integers(leaf.sizes, size=(*shape, len(leaf.sizes))) + leaf.starts
        else:
            values = 1 + 2 * rng.standard_normal(size) if leaf.dtype.kind == "f" else rng.integers(2, size=size)
        if leaf.axes and leaf.holds_flags:  # the kernels have one way for few flags, and another for many
            values *= rng.random(size) < pick(rng, 0.1, 0.1, 1)
        if isinstance(leaf, TextLeaf):
            values = rng.integers(1, 9, size) * 1_234_567 * (np.arange(size[-1]) < rng.integers(5, size=(*shape, 1)))
        elif leaf.is_padded:
            values[..., -1] = 1
            values *= np.arange(leaf.shape[0])[:, None] < rng.integers(leaf.shape[0] + 1, size=(*shape, 1, 1))
        obs[leaf.key] = values.reshape(size).astype(leaf.dtype)
    if policy.mask_leaves:
        obs[MASK] = rng.random((*shape, policy.spaces.actions.logits)) < 0.6
        for choice in policy.spaces.actions.choices:
            obs[MASK][..., choice.stop - 1] |= ~obs[MASK][..., choice].any(-1)
    return obs


@torch.no_grad()
def random_rollout(policy, length, slots, rng):
    """Has every kind of ending and invalid steps, and comes from a policy that differs a little."""
    rollout, shape = policy.rollout_spec(length, slots).allocate(), (length, slots)
    rollout.obs = random_observations(policy, (length + 1, slots), rng)
    rollout.slots[:], rollout.state[:] = np.arange(slots), rng.standard_normal(rollout.state.shape)
    rollout.reward[:] = rng.standard_normal(shape)
    rollout.terminated[:], rollout.truncated[:], rollout.valid[:] = rng.random((3, *shape)) < [
        [[0.15]],
        [[0.15]],
        [[0.9]],
    ]
    rollout.valid[0, 0] = True
    rollout.final_index = np.argwhere(rollout.truncated & ~rollout.terminated)
    rollout.final_obs = random_observations(policy, (len(rollout.final_index),), rng)
    rollout.final_state = rng.standard_normal((len(rollout.final_index), policy.state_size), np.float32)
    batch = rollout.map(torch.from_numpy)
    obs = {key: array[:-1].flatten(0, 1) for key, array in batch.obs.items()}
    outputs = policy.network(policy.normalised(obs), batch.state, batch.resets if policy.state_size else None)[0]
    generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
    actions = policy.head.sample(outputs, obs.get(MASK), torch.ones(()), generator)
    for name, tensor in actions.items():
        rollout.actions[name][:] = tensor.reshape(*shape, -1).numpy()
    rollout.log_prob[:] = policy.head.score(outputs, actions, obs.get(MASK))[0].view(shape).numpy()
    rollout.log_prob += 0.3 * rng.standard_normal(shape)
    return rollout


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def weights(trainer):
    return flat(trainer.optimiser.parameters)


def optimiser_state(trainer, name):
    return flat(each[name] for _, each in sorted(trainer.optimiser.rule.state_dict().items()))


def assert_near(found, expected, tolerance):
    assert (found - expected).norm() <= tolerance * expected.norm() + 1e-6
