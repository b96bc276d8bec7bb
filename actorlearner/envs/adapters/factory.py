"""Makes envs in this process, and chooses the adapter for what has been made."""

import errno
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space

from actorlearner.envs.adapters.adapter import Adapter, Closers
from actorlearner.envs.adapters.plain import PlainAdapter
from actorlearner.envs.adapters.step_arrays import all_leaves
from actorlearner.envs.adapters.vector import GatheredAdapter, VecEnvAdapter, VectorAdapter
from actorlearner.envs.make import EnvMaker
from actorlearner.envs.normalising import with_true_rewards
from actorlearner.envs.stalls import close_each
from actorlearner.errors import UsageError

_TRIAL_STEPS = 32


def open_envs(
    maker: EnvMaker,
    size: int,
    closers: Closers,
    mode: AutoresetMode = AutoresetMode.SAME_STEP,
    for_training: bool = True,
    on_progress: Callable[[], None] = lambda: None,
    plain: bool = False,
) -> Adapter:
    """Makes the env's own vectorised form, or else, as always with `plain`, single envs that reset in `mode`."""
    if not plain and maker.is_vectorised():
        return open_vector(maker, size, closers, for_training)
    envs, left_out = [], list[str]()
    for row in range(size):
        try:
            envs.append(maker.starting_at(row).one())
        except OSError as error:
            if error.errno == errno.EADDRINUSE and not maker.takes("env_index", False):
                error.add_note("If each copy of the env needs its own port, give it a parameter `env_index`.")
            raise
        if for_training:
            envs[-1], left_out = with_true_rewards(envs[-1])
        closers.append(envs[-1].close)
        on_progress()
    adapter = PlainAdapter(envs, mode, for_training, on_progress)
    adapter.description.left_out = left_out
    return adapter


def open_vector(maker: EnvMaker, size: int, closers: Closers, for_training: bool) -> Adapter:
    """Makes the env's own vectorised form."""
    env = maker.vector(size)
    if hasattr(env, "close"):
        closers.append(env.close)
    if hasattr(env, "get_observations") and hasattr(env, "num_actions"):
        raise UsageError(f"env {maker.name} is a VecEnv of rsl_rl: add --env-backend tensor.")
    has_spaces = hasattr(env, "single_observation_space") or (hasattr(env, "num_envs") and hasattr(env, "action_space"))
    if not has_spaces or getattr(env, "num_envs", size) != size:
        raise UsageError(
            f"env {maker.name} takes `num_envs`, but for num_envs={size} it returned a {type(env).__name__} with "
            f"num_envs={getattr(env, 'num_envs', None)}. Return a gymnasium.vector.VectorEnv of the size asked for."
        )
    env, left_out = with_true_rewards(env) if for_training else (env, [])
    adapter = _adapter_of(env, size, for_training, maker.steps_in_own_threads)
    adapter.description.left_out = left_out
    return adapter


def _adapter_of(env: Any, size: int, for_training: bool, has_halves: bool) -> Adapter:
    if hasattr(env, "env_method") and hasattr(env, "step_wait"):
        return VecEnvAdapter(env, size, for_training)
    inner = getattr(env, "unwrapped", None)
    gathers = isinstance(inner, SyncVectorEnv | AsyncVectorEnv) or (for_training and hasattr(inner, "call"))
    adapter = (GatheredAdapter if gathers else VectorAdapter)(env, size, for_training, has_halves and for_training)
    if for_training and adapter.description.autoreset_mode is AutoresetMode.DISABLED:
        adapter.reset_as_they_end()
    return adapter


def open_same_step(maker: EnvMaker, size: int, closers: Closers) -> Adapter:
    """Makes envs in some form that gives no filler steps, for a trainer that cannot leave them out."""
    adapter = open_envs(maker, size, closers, for_training=False)
    if (mode := adapter.description.autoreset_mode) is AutoresetMode.SAME_STEP:
        return adapter
    assert isinstance(adapter, VectorAdapter)
    if type(adapter.env) in (SyncVectorEnv, AsyncVectorEnv):
        adapter.reset_as_they_end()
        return adapter
    resets_in_part = _honours_reset_mask(adapter)
    close_each(closers)  # the trial has spoiled the batch
    if resets_in_part:
        fresh = open_vector(maker, size, closers, for_training=False)
        assert isinstance(fresh, VectorAdapter)
        fresh.reset_as_they_end()
        return fresh
    if maker.has_single_form():
        return open_envs(maker, size, closers, for_training=False, plain=True)
    raise UsageError(
        f"env {maker.name} ({type(adapter.env).__name__}) is in {mode.name} autoreset mode and does not honour "
        "`reset_mask`, so Stable-Baselines3 would train on steps that are no transitions. Make it with "
        'AutoresetMode.SAME_STEP, support reset(options={"reset_mask": ...}), or pass a factory of single envs.'
    )


def _honours_reset_mask(adapter: Adapter) -> bool:
    """Tries partial resets, since some batches accept a `reset_mask` and reset every env all the same."""
    adapter.allocate(all_leaves(adapter.description.observation_space))
    size, observations = adapter.size, adapter.arrays.observations.arrays

    def unchanged(earlier: dict[str, np.ndarray], rows: np.ndarray) -> bool:
        return all(np.array_equal(earlier[key][rows], observations[key][rows]) for key in observations)

    actions = batch_space(adapter.description.action_space, size)
    actions.seed(0)
    adapter.reset(list(range(size)), [None] * size)
    moved = size == 1
    for _ in range(_TRIAL_STEPS):
        before = deepcopy(observations)
        adapter.send(actions.sample())
        adapter.recv()
        after, ended = deepcopy(observations), adapter.arrays.ended()
        kept = ~ended & (np.arange(size) > 0)
        # An env that stands still would look the same after a reset, and one that has ended is reset anyway.
        moved = moved or not unchanged(before, kept) or bool(ended.all())
        try:
            adapter.reset([None] * size, [None] * size, ~kept)
        except Exception:
            return False
        if not unchanged(after, kept):
            return False
    return moved
