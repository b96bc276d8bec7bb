"""Checks that a written file acts as `predict` does."""

from functools import reduce
from operator import getitem

import numpy as np
import torch

from actorlearner.data.spaces.observations import MASK, key_of, nested, sample_observations
from actorlearner.errors import RunFailed
from actorlearner.policy.policy import Policy
from actorlearner.tools.export import formats
from actorlearner.tools.export.standalone import Standalone

BATCHES = (1, 7)
STEPS = 13
# Rounding in a deep network stays far below this share of a value's size, and a fault goes far above it.
_TOLERANCE = 1e-3
_DRAWS = 1000  # of each observation, to compare two ways of sampling


def first_inputs(module: Standalone, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Returns random observations, masks and agents, and the initial state."""
    return _inputs(module, _observations(module.policy, count, rng), count, rng)


def _observations(policy: Policy, count: int, rng: np.random.Generator) -> object:
    """Returns a random batch, with no more entities than an action can name."""
    leaves = []
    for leaf in policy.spaces.actor_leaves:
        most = policy.picks.nameable(key_of(leaf.path))
        leaves.append(leaf.with_at_most(most) if most else leaf)
    return sample_observations(leaves, count, rng)


def _inputs(module: Standalone, obs: object, count: int, rng: np.random.Generator) -> list[np.ndarray]:
    known = module.policy.spaces
    inputs = [leaf.check(leaf.pick(obs), (count,)).astype(leaf.dtype) for leaf in known.actor_leaves]
    if known.mask:
        inputs.append(rng.random((count, known.actions.logits)) < 0.5)
        for choice in known.actions.choices:
            inputs[-1][np.arange(count), rng.integers(choice.start, choice.stop, count)] = True
    if known.agent_ids:
        inputs.append(rng.integers(len(known.agent_ids), size=count))
    if module.sees_reward:
        inputs.append(np.zeros(count, np.float32))
    return inputs + [np.zeros((count, module.state_size), np.float32)] * bool(module.state_size)


def compare(module: Standalone, run: formats.Runner) -> str:
    """Plays random observations through a written file and through `predict`, and says how their actions compare.

    One discrete choice may differ, as it does at a near tie.
    """
    policy = module.policy
    rng = np.random.default_rng(0)
    largest = 0.0
    ties = 0
    for count in BATCHES:
        state = None
        results = list[np.ndarray]()
        for step in range(STEPS):
            obs = _observations(policy, count, rng)
            inputs = _inputs(module, obs, count, rng)
            fresh = rng.random(count) < 0.2
            if step and module.state_size:
                inputs[-1] = results[-1] * ~fresh[:, None]
            if step and module.sees_reward:
                inputs[-2] = rng.standard_normal(count, np.float32) * ~fresh
            actions, state = policy.predict(obs, state, fresh | (not step), True, *_other_arguments(module, inputs))
            results = list(run(inputs))
            pairs = [(reduce(getitem, path, actions), got) for path, got in zip(module.parts, results, strict=False)]
            if state:
                acting = policy.network.acting_state_size
                _difference("next_state", state[0][:, :acting], results[-1][:, :acting])
            for name, (wanted, got) in zip(module.outputs, pairs, strict=False):
                if wanted.dtype.kind == "f":
                    largest = max(largest, _difference(name, wanted, got))
                elif (ties := ties + int((wanted != got).sum())) > 1:
                    raise RunFailed(f"its {name} is not the one that `predict` chooses")
    found = f"differ by at most {largest:.1e}" if largest else "are the same"
    return (
        f"On {sum(BATCHES) * STEPS} random observations its {'likeliest ' * policy.samples}"
        f"actions and the policy's {found}{', but for one choice' if ties else ''}."
    )


def compare_draws(module: Standalone, run: formats.Runner) -> None:
    """Requires that a file which samples draws its actions as often as `predict` does, as far as chance tells."""
    rng = np.random.default_rng(0)
    leaves = module.policy.spaces.actor_leaves
    obs = _observations(module.policy, 1, rng)
    inputs = _inputs(module, obs, 1, rng)
    count = int(np.clip(2**24 // sum(each.size for each in inputs), 100, _DRAWS))
    inputs = [each.repeat(count, 0) for each in inputs]
    batch = nested((leaf.path, [leaf.pick(obs)[0]] * count) for leaf in leaves)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        actions = module.policy.predict(batch, None, True, False, *_other_arguments(module, inputs))[0]
        results = run(inputs)
    for name, path, got in zip(module.outputs, module.parts, results, strict=False):
        both = np.stack([reduce(getitem, path, actions), got]).astype(float)
        edges = np.quantile(both, [0.1, 0.3, 0.5, 0.7, 0.9], axis=(0, 1))
        slack = _TOLERANCE * np.abs(both).max(initial=1) * (got.dtype.kind == "f")
        wanted, found = (both[:, None] <= edges[:, None] + slack).mean(2)
        # This is seven standard errors or more, which chance does not reach.
        if not np.abs(wanted - found).max(initial=0) < 5 / count**0.5:
            raise RunFailed(f"its {name} is not drawn as `predict` draws it")


def _other_arguments(module: Standalone, inputs: list[np.ndarray]) -> tuple[object, object, object]:
    """Returns the mask, the agents and the reward among a file's inputs, as `predict` takes them."""
    named, agents = dict(zip(module.inputs, inputs, strict=True)), module.policy.spaces.agent_ids
    return named.get(MASK), [agents[number] for number in named["agent"]] if agents else None, named.get("reward")


def _difference(name: str, wanted: np.ndarray, got: np.ndarray) -> float:
    difference = float(np.abs(wanted - got).max(initial=0))
    if not difference <= _TOLERANCE * np.abs(wanted).max(initial=1):
        raise RunFailed(f"its {name} differs from that of `predict` by {difference:.2g}")
    return difference
