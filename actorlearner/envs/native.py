"""Envs that are vectorised already, in any of Gymnasium's autoreset modes."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from actorlearner.envs.batch import LATE_MASK, EnvBatch, Observations, Step, columns_of, numbers_in
from actorlearner.errors import EnvFault, UsageError
from actorlearner.spaces import Spaces
from actorlearner.spaces.observations import MASK

log = logging.getLogger(__name__)
_UNDECLARED = (
    "the vector env resets in the same step as an episode ends, but does not say so. "
    'Set its metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.SAME_STEP.'
)


def autoreset_mode(env: Any) -> AutoresetMode:
    # The attribute first: ALE keeps the mode in a metadata dict that all vector envs share.
    mode = getattr(env, "autoreset_mode", None)
    if mode is None:
        mode = getattr(env, "metadata", {}).get("autoreset_mode", AutoresetMode.NEXT_STEP)
    for known in AutoresetMode:
        if str(getattr(mode, "value", mode)).replace("_", "").lower() == known.value.lower():
            return known
    raise UsageError(f"the env's autoreset_mode is {mode!r}. Use a gymnasium.vector.AutoresetMode.")


class NativeBatch(EnvBatch):
    def __init__(self, env: Any, size: int, frames: int = 1) -> None:
        super().__init__(size)
        self.env, self.mode = env, autoreset_mode(env)
        if not hasattr(env, "single_observation_space") or getattr(env, "num_envs", size) != size:
            raise UsageError(
                f"a factory that takes num_envs must return a gymnasium.vector.VectorEnv of that many envs; "
                f"for {size} it returned {env!r}."
            )
        self._mask_method = self._find_mask_method()
        mask: Any = "method" if self._mask_method else None
        self.spaces = Spaces(env.single_observation_space, env.single_action_space, mask, frames)
        # Looked up on the class: a wrapper that passes unknown names on would be skipped.
        pairs = [("step_async", "step_wait"), ("send", "recv")]
        self._halves = next((pair for pair in pairs if all(hasattr(type(env), name) for name in pair)), None)
        self._actions: Any = None
        self._filler, self._doubted = np.zeros(size, bool), False

    @property
    def overlaps(self) -> bool:
        return self._halves is not None

    def _find_mask_method(self) -> Any:
        env: Any
        for env in (self.env, getattr(self.env, "unwrapped", None)):
            if hasattr(env, "action_masks"):
                return env.action_masks if callable(env.action_masks) else partial(getattr, env, "action_masks")
        env = getattr(self.env, "unwrapped", self.env)
        if hasattr(env, "has_attr"):
            has_masks = env.has_attr("action_masks")
        else:
            has_masks = hasattr(env, "call") and all(env.call("has_wrapper_attr", "action_masks"))
        if not has_masks:
            return None
        return lambda: np.concatenate([np.ravel(self._one_mask(mask)) for mask in env.call("action_masks")])

    def _one_mask(self, mask: Any) -> np.ndarray:
        """The answer of one env, or of one worker's whole batch."""
        return mask if isinstance(mask, np.ndarray) else self.spaces.actions.flat_mask(mask)

    def _reset(self, seed: int) -> Observations:
        observation, info = self.env.reset(seed=seed)
        if self.spaces.mask is None and MASK in info:
            self.spaces = Spaces(self.spaces.observation_space, self.spaces.action_space, "info", self.spaces.frames)
        return self._with_masks(observation, info)

    def send(self, actions: Any) -> None:
        if self._halves:
            getattr(self.env, self._halves[0])(actions)
        self._actions = actions

    def _recv(self) -> Step:
        result = getattr(self.env, self._halves[1])() if self._halves else self.env.step(self._actions)
        observation, reward, terminated, truncated, info = result
        step = Step({}, np.array(reward, float), np.array(terminated, bool), np.array(truncated, bool), ~self._filler)
        if not step.reward.shape == step.terminated.shape == step.truncated.shape == (self.size,):
            raise EnvFault(f"a vector env's rewards, terminated and truncated must each have shape ({self.size},).")
        ended = step.terminated | step.truncated
        cut = (step.truncated > step.terminated).nonzero()[0]
        step.lives = info.get("lives")
        if info:
            step.final_info = self._final_info(info, ended.nonzero()[0])
        if len(cut):
            step.final_obs = self._final_obs(observation, info, cut)
        if self.mode is AutoresetMode.NEXT_STEP:
            self._check_fillers(step, ended, info)
            step.reward[self._filler] = 0
            self._filler = ended
        elif self.mode is AutoresetMode.DISABLED and ended.any():
            masks = info.get(MASK)
            observation, info = self.env.reset(options={"reset_mask": ended})
            if self.spaces.mask == "info":
                info = {MASK: np.where(ended.reshape(-1, *[1] * (np.ndim(masks) - 1)), info[MASK], masks)}
        step.obs = self._with_masks(observation, info)
        return step

    def _check_fillers(self, step: Step, ended: np.ndarray, info: Mapping[str, Any]) -> None:
        """An env that resets in the same step without saying so would lose each episode's first step."""
        if "final_obs" in info or np.count_nonzero(ended & self._filler):
            raise EnvFault(_UNDECLARED)
        if not self._doubted and np.count_nonzero(step.reward[self._filler]):
            self._doubted = True
            log.warning(f"the step after an episode's end has a reward, which is ignored. Perhaps {_UNDECLARED}")

    def close(self) -> None:
        self.env.close()

    def _leaves(self, observation: Any) -> Observations:
        found = {}
        for leaf in self.spaces.leaves:
            array = leaf.check(leaf.pick(observation), (self.size,))
            # Floats are copied, since those that are not finite get overwritten.
            found[leaf.key] = array.astype(leaf.dtype, copy=leaf.dtype.kind == "f")
        return found

    def _with_masks(self, observation: Any, info: Mapping[str, Any]) -> Observations:
        obs, source = self._leaves(observation), self.spaces.mask
        if source:
            masks = self._mask_method() if source == "method" else (info if source == "info" else observation).get(MASK)
            if masks is None and not self._filler.all():
                raise EnvFault(f"the {source} has no {MASK}, though it had one after reset.")
            obs[MASK] = np.ones((self.size, self.spaces.actions.logits), bool)
            if isinstance(masks, np.ndarray) and masks.dtype == object:
                for slot in np.flatnonzero(~self._filler):
                    obs[MASK][slot] = self.spaces.actions.flat_mask(masks[slot])
            elif masks is not None:  # after an episode's last step no action matters, and none need be legal
                obs[MASK] = self.spaces.actions.flat_mask(masks, (self.size,)) | self._filler[:, None]
        elif MASK in info:
            raise EnvFault(LATE_MASK)
        return obs

    def _final_obs(self, observation: Any, info: Mapping[str, Any], slots: np.ndarray) -> Observations:
        holder = info
        if self.mode is AutoresetMode.SAME_STEP:
            observation, holder = info.get("final_obs"), info.get("final_info", {})
            if observation is None:
                raise EnvFault(
                    'a vector env in SAME_STEP mode must give info["final_obs"] when it truncates an episode.'
                )
        leaves, masks = self.spaces.leaves, None
        if isinstance(observation, list) or getattr(observation, "dtype", None) == np.dtype(object):
            each = [observation[slot] for slot in slots]
            final = {leaf.key: np.array([leaf.check(leaf.pick(one)) for one in each], leaf.dtype) for leaf in leaves}
            if self.spaces.mask == "observation":
                masks = np.array([self.spaces.actions.flat_mask(one[MASK]) for one in each])
        else:
            final = {key: array[slots] for key, array in self._leaves(observation).items()}
            holder = observation if self.spaces.mask == "observation" else holder
        if self.spaces.mask:
            if (
                masks is None
                and isinstance(holder, Mapping)
                and getattr(holder.get(MASK), "dtype", object) != np.dtype(object)
            ):
                masks = self.spaces.actions.flat_mask(holder[MASK], (self.size,))[slots]
            final[MASK] = np.ones((len(slots), self.spaces.actions.logits), bool) if masks is None else masks
        return final

    def _final_info(self, info: Mapping[str, Any], slots: np.ndarray) -> dict[str, np.ndarray]:
        if not len(slots):
            return {}
        final = info.get("final_info", info)
        if not isinstance(final, Mapping):
            return columns_of([numbers_in(final[slot] or {}) for slot in slots])
        return self._numbers(final, slots, "")

    def _numbers(self, info: Mapping[str, Any], slots: np.ndarray, prefix: str) -> dict[str, np.ndarray]:
        found: dict[str, np.ndarray] = {}
        for key, values in info.items():
            if str(key).startswith("_") or key in ("final_obs", "env_id", "players"):
                continue
            if isinstance(values, Mapping):
                found |= self._numbers(values, slots, f"{prefix}{key}/")
            elif isinstance(values, np.ndarray) and values.shape == (self.size,) and values.dtype.kind in "biuf":
                present = info[f"_{key}"][slots] if f"_{key}" in info else True
                found[f"{prefix}{key}"] = np.where(present, values[slots].astype(float), np.nan)
        return found
