"""Deals with wrappers that normalise by running statistics, which are neither shared among envs nor saved.

Those of rewards are taken out, since nothing that plays a saved policy needs them. Those of observations are refused:
were they taken out, the policy would still fail in the user's own loop over the wrapped env.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorRewardWrapper
from gymnasium.wrappers import vector

from actorlearner.envs.adapters.adapter import Adapter, layers

Env = TypeVar("Env")  # a single or a vector one
_REWARD_NORMALISERS = (gym.wrappers.NormalizeReward, vector.NormalizeReward)
_TRIAL_REWARDS = (-1e9, -30.0, -3.0, -0.3, -0.003, 0.0, 0.003, 0.3, 3.0, 30.0, 1e9)


def with_true_rewards(env: Env) -> tuple[Env, list[str]]:
    """Returns a single or vector env without its reward normalisers and the clips over them, and what was left out."""
    stack, left_out = layers(env), []
    for layer in layers(env, "venv"):
        if _is_vec_normalize(layer) and layer.norm_reward:
            layer.norm_reward = False
            left_out.append("VecNormalize's norm_reward")
    batch = layers(env, "venv")[-1] if hasattr(env, "venv") else stack[-1]
    held: Any = getattr(batch, "envs", None)  # by a SyncVectorEnv or a DummyVecEnv
    held = held if isinstance(held, list) and all(isinstance(each, gym.Env) for each in held) else []
    unwanted = [layer for inner in [*map(layers, held)] or [[]] for layer in _unwanted(stack + inner)]
    if unwanted:
        held[:] = [_without(each, unwanted) for each in held]
        env = _without(env, unwanted)
    return env, left_out + list(dict.fromkeys(type(layer).__name__ for layer in reversed(unwanted)))


def problems(adapter: Adapter, name: str) -> Iterator[str]:
    """Yields a message for each normalising wrapper that is left in the env. It may lie in another process."""

    def has(attribute: str) -> bool:
        return adapter.ask("has_attr", [0], attribute)[0]

    if has("update_running_mean") and has("return_rms"):
        yield (
            f"env {name} is under NormalizeReward, so its returns would be reported, and its best policy chosen, in "
            "units that shrink as play improves. Remove that wrapper, and any that clips or changes its rewards: "
            "--normalise-rewards does that job."
        )
    if has("update_running_mean") and has("obs_rms") and adapter.ask("get_attr", [0], "update_running_mean")[0]:
        yield _drifts(name, "NormalizeObservation", "update_running_mean")
    if adapter.ask("examine", [0], _updates_vec_normalize)[0]:
        yield _drifts(name, "VecNormalize", "training")


def _drifts(name: str, wrapper: str, switch: str) -> str:
    return (
        f"env {name} is under {wrapper}, whose running statistics differ in each copy and are not saved, so the saved "
        "policy would meet other numbers than it learned on. Remove that wrapper, and any that clips its observations, "
        "here and where you play the policy: the policy normalises and clips them itself, and keeps the statistics. "
        f"To use statistics that you have saved, load them into the wrapper and set its `{switch}` to False."
    )


def _unwanted(stack: list[object]) -> list[object]:
    """Returns the reward normalisers and the clips over them, or nothing if a wrapper would change its meaning."""
    depths = [depth for depth, layer in enumerate(stack) if type(layer) in _REWARD_NORMALISERS]
    if not depths:
        return []
    over = [layer for layer in stack[: depths[-1]] if isinstance(layer, gym.RewardWrapper | VectorRewardWrapper)]
    return [*over, *(stack[depth] for depth in depths)] if all(map(_only_clips, over)) else []


def _only_clips(wrapper: gym.RewardWrapper | VectorRewardWrapper) -> bool:
    """Tries a reward wrapper, since scripts often clip with a lambda."""

    def changed(reward: float) -> object:
        if isinstance(wrapper, gym.RewardWrapper):
            return wrapper.reward(reward)
        return wrapper.rewards(np.full(wrapper.num_envs, reward))[0]

    try:
        found = np.array([changed(reward) for reward in _TRIAL_REWARDS], float)
    except Exception:  # it depends on more than the reward
        return False
    return bool(found[0] < 0 < found[-1] and np.allclose(found, np.clip(_TRIAL_REWARDS, found[0], found[-1])))


def _without(env: Env, unwanted: list[object]) -> Env:
    kept = [layer for layer in layers(env) if not any(layer is each for each in unwanted)]
    for outer, inner in pairwise(kept):
        outer.env = inner
    return kept[0]


def _is_vec_normalize(layer: object) -> bool:
    return any(kind.__name__ == "VecNormalize" for kind in type(layer).__mro__)


def _updates_vec_normalize(env: object) -> bool:
    return any(_is_vec_normalize(layer) and layer.norm_obs and layer.training for layer in layers(env, "venv"))
