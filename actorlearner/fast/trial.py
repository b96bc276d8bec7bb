"""Tries a native update beside the algorithm's Python one, so that an edit to the Python is never overruled.

Both learn from the same made-up batches, each with its own copy of the policy. A run's first batch would hide too much:
its ratios are 1, so nothing is clipped, no schedule has moved, and it may have no reward, ending or target copy.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from actorlearner.algorithms.base import Algorithm, Metrics
from actorlearner.algorithms.feeds.replay import ReplayFeed
from actorlearner.algorithms.feeds.samples import Samples, Transitions
from actorlearner.algorithms.group import Group
from actorlearner.algorithms.trained_modules import TrainedModules
from actorlearner.config.schema import OptimiserConfig
from actorlearner.data.rollout import DURATION, Rollout
from actorlearner.data.spaces.observations import MASK
from actorlearner.fast import made_up
from actorlearner.fast.optimiser import FunctionalOptimiser
from actorlearner.fast.updates import NativeUpdate
from actorlearner.policy.inputs.text import KnownWords
from actorlearner.policy.policy import Policy

Options = TypeVar("Options", Algorithm.Options, OptimiserConfig)

_LENGTH = 4
_WIDTH = 8
_TOLERANCE = 5e-4
_LEAST = 1e-7  # since some gradients are 0 but for rounding, such as that of a bias which all logits share
_TRIES = 3  # since a row may round to the other side of a ReLU's or a clip's kink, which is rare
# An update is four gradient steps at most. The large epsilon keeps Adam from blowing rounding errors up.
_SHORT = {"epochs": 2, "minibatch_size": _LENGTH * _WIDTH // 2, "target_period": 2, "policy_delay": 2}
_SHORT_STEPS = {"lr": 2e-4, "optimiser_eps": 1e-2}
# By progress, what replaces those options that the run uses. The first update meets each limit and shows each small
# term, and the second has the run's own but is not clipped.
_ROUNDS = {
    0.05: {"max_grad_norm": 0.1, "value_clip": 2e-4, "huber_delta": 0.5, "advantage_floor": 2.0, "entropy_coef": 0.3},
    0.9: {"max_grad_norm": 1e3},
}


def disagreement(native: type[NativeUpdate], algorithm: Algorithm) -> str | None:
    """Says how a native update differs from the Python one with an algorithm's options, if it does.

    It leaves the algorithm and every generator as they are, and does not involve the other ranks.
    """
    for seed in range(_TRIES):
        try:
            with torch.random.fork_rng(devices=[]):
                difference = next(_differences(native, algorithm, seed), None)
        except Exception as error:  # if the Python is at fault, the run meets that again, and shows where
            return f"a trial of the kernels beside the Python update raised {error!r}"
        if difference is None:
            return None
    return f"the Python update has been changed, and no longer gives the same {difference} as the kernels"


def _differences(native: type[NativeUpdate], algorithm: Algorithm, seed: int) -> Iterator[str]:
    """Yields the names of the results that differ."""
    ours, theirs = (_trial_algorithm(native, algorithm, seed) for _ in range(2))
    native_update = native(theirs, threads=1)
    config = ours.config
    start = dict(_tensors(_state(ours)))
    rng = np.random.default_rng(seed)
    for progress, limits in _ROUNDS.items():
        rollout = _made_up_rollout(ours.policy, rng)
        if progress < 0.5:  # the first has steps of uneven duration
            rollout.timing[DURATION] = torch.from_numpy(rng.uniform(0, 3, (_LENGTH, _WIDTH))).float()
        results = []
        for each, update in ((ours, ours.update), (theirs, native_update)):
            each.config = _changed(config, limits)
            for optimiser in TrainedModules(each).optimisers.values():
                optimiser.config = _changed(optimiser.config, limits)
            each.generator.manual_seed(seed)
            each.after_report()
            errors: list[Tensor] = []
            metrics = update(_samples(rollout, errors) if each.feed is ReplayFeed else rollout, progress)
            results.append((metrics, dict(_tensors(_state(each) | {"errors": errors}))))
        (our_metrics, our_state), (their_metrics, their_state) = results
        yield from _different_figures(our_metrics, their_metrics)
        for name, expected in our_state.items():
            # A weight is judged by how far it has moved, and a moment, which starts from 0, by its size.
            allowed = _TOLERANCE * (expected - start.get(name, 0)).norm() + 1e-6 * expected.norm() + _LEAST
            if name not in their_state or not (their_state[name] - expected).norm() <= allowed:
                yield "weights and state"


def _different_figures(ours: Metrics, theirs: Metrics) -> Iterator[str]:
    for name in ours | theirs:
        if not np.isclose(float(ours.get(name, np.nan)), float(theirs.get(name, np.nan)), _TOLERANCE, _TOLERANCE / 10):
            yield name


def _trial_algorithm(native: type[NativeUpdate], algorithm: Algorithm, seed: int) -> Algorithm:
    """Builds the algorithm that the kernels copy, with random weights, since a new policy is all but uniform."""
    torch.default_generator.manual_seed(seed)
    original = native.trial_policy(algorithm.policy)
    shared = original.blueprint, original.spaces, original.frontend  # which no update changes
    policy = deepcopy(original, {id(each): each for each in shared})
    group = Group()
    optimiser = FunctionalOptimiser(policy.parameters(), _changed(algorithm.optimiser.config, _SHORT_STEPS), group)
    config = replace(_changed(algorithm.config, _SHORT), **native.trial_options)
    trial = native.trial_class(algorithm)(policy, optimiser, config)
    modules = TrainedModules(trial)
    modules.adopt()
    for parameter in [*optimiser.parameters, *(p for module in modules.modules.values() for p in module.parameters())]:
        parameter.data.normal_(0, parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2)
    seen = _made_up_rollout(policy, np.random.default_rng([seed, 1]))
    for key, normaliser in policy.input_of.items():
        if not normaliser.is_silent or isinstance(normaliser, KnownWords):  # a text may yet come to be read
            normaliser.observe(seen.obs[key], seen.counted, group.all_reduce_sum)
    return trial


def _changed(config: Options, values: Mapping[str, Any]) -> Options:
    """Replaces those options that a config has and uses."""
    return replace(config, **{name: value for name, value in values.items() if getattr(config, name, None)})


@torch.no_grad()
def _made_up_rollout(policy: Policy, rng: np.random.Generator) -> Rollout:
    """Returns a batch with every kind of ending, steps that are not valid, and ratios on both sides of a clip."""
    rollout = replace(policy.rollout_spec(_LENGTH, 1), width=_WIDTH).allocate()
    steps = (_LENGTH, _WIDTH)
    for leaf in policy.leaves:
        rollout.obs[leaf.key] = made_up.observations(leaf, (_LENGTH + 1, _WIDTH), rng)
    sizes = policy.spaces.actions.sizes
    for kind, actions in rollout.actions.items():
        actions[:] = (
            rng.integers(sizes, size=actions.shape) if kind == "discrete" else rng.uniform(-1, 1, actions.shape)
        )
    if MASK in rollout.obs:
        legal = rng.random(rollout.obs[MASK].shape) < 0.6
        np.put_along_axis(legal[:-1], rollout.actions["discrete"] + [0, *accumulate(sizes[:-1])], True, axis=2)
        legal[-1] = legal[0]
        rollout.obs[MASK] = legal
    ending = rng.permutation(_LENGTH * _WIDTH).reshape(steps) % 8
    finals = np.argwhere(ending == 1)
    batch = replace(
        rollout,
        reward=rng.normal(0, 2, steps).astype(np.float32),
        terminated=ending == 0,
        truncated=ending == 1,
        valid=ending != 2,
        state=rng.standard_normal(rollout.state.shape, np.float32),
        final_index=finals,
        final_obs={key: obs[0, : len(finals)] for key, obs in rollout.obs.items()},
        final_state=rng.standard_normal((len(finals), policy.state_size), np.float32),
    ).map(torch.from_numpy)
    return replace(batch, log_prob=policy.unroll(batch).log_prob + torch.from_numpy(rng.normal(0, 0.3, steps)).float())


def _samples(rollout: Rollout, errors: list[Tensor]) -> Samples:
    """Returns two minibatches whose windows are a rollout's columns, cut to different lengths."""
    minibatches = [
        Transitions(
            obs={key: obs[step] for key, obs in rollout.obs.items()},
            actions=next(iter(rollout.actions.values()))[step],
            rewards=rollout.reward,
            last=torch.arange(_LENGTH)[:, None] == torch.arange(_WIDTH) % _LENGTH,
            terminated=rollout.resets[step],
            next_obs={key: obs[-1 - step] for key, obs in rollout.obs.items()},
            weights=torch.linspace(0.2, 1, _WIDTH),
            errors=errors,
            durations=rollout.timing.get(DURATION),
        )
        for step in range(2)
    ]
    return Samples(lambda together: iter(minibatches), _WIDTH)


def _state(algorithm: Algorithm) -> dict[str, object]:
    """Returns all that an update may change."""
    of_policy = {"weights": algorithm.optimiser.parameters, "epsilon": algorithm.policy.epsilon}
    return of_policy | {"modules": TrainedModules(algorithm).state_dict(), "algorithm": algorithm.state_dict()}


def _tensors(state: object, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yields a copy of each number and tensor in nested dicts and lists, with its path."""
    if isinstance(state, Mapping | list):
        for key, each in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from _tensors(each, f"{name}/{key}")
    elif isinstance(state, Tensor | int | float):
        yield name, torch.as_tensor(state).detach().to(torch.float32, copy=True)
