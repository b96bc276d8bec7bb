"""Turns a teacher's episodes into a rollout of the policy's own form, and refuses what does not fit the env."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from actorlearner.config.schema import Config
from actorlearner.data.rollout import DURATION, Axes, Rollout, join
from actorlearner.data.spaces import mask_leaf
from actorlearner.data.spaces.description import spell
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs.demonstrations import Demonstration
from actorlearner.errors import EnvFault, UsageError
from actorlearner.policy import feedback, queries, step
from actorlearner.policy.policy import Policy
from actorlearner.policy.runner import Arrays

_BEYOND = 1.05  # how far out a continuous action may lie, where its bounds are -1 and 1
_FIRST_STEP = -(2**62)  # far from the numbers of any actor's steps


def as_column(episodes: Iterable[Demonstration], policy: Policy, config: Config, origin: str) -> tuple[Rollout, str]:
    """Returns the episodes end to end, as a rollout of one column, and what they lack for replay, if anything."""
    parts: list[dict] = []
    lacking = "the goals of --hindsight" if config.replay.hindsight else ""
    for number, episode in enumerate(episodes):
        try:
            parts.append(_arrays(episode, policy, config))
        except (EnvFault, ValueError) as error:
            raise UsageError(f"{origin}, episode {number}: {error}") from None
        needed = [*config.guidance.limit, config.env.duration_key, MASK * (policy.spaces.mask in ("info", "method"))]
        lacking = lacking or next((f"info[{key!r}]" for key in needed if key and key not in episode.infos), "")
    if not parts:
        raise UsageError(f"{origin} has no episode.")
    whole = {name: join([part[name] for part in parts]) for name in parts[0]}
    count = len(whole["reward"])
    cut = np.flatnonzero(whole["truncated"])
    final_obs = {key: array[[part["truncated"][-1] for part in parts]] for key, array in whole.pop("last").items()}
    whole["obs"] = {key: np.concatenate([array, array[-1:]]) for key, array in whole["obs"].items()}
    column = Rollout(
        **whole,
        log_prob=np.zeros(count, np.float32),
        valid=np.ones(count, bool),
        state=np.zeros((1, policy.state_size), np.float32),
        slots=np.zeros(1, np.int64),
        first_step=np.full(1, _FIRST_STEP),
        final_obs=final_obs,
        final_state=np.zeros((len(cut), policy.state_size), np.float32),
        final_index=np.stack([cut, np.zeros_like(cut)], 1),
    )
    return column.map(lambda array: array[:, None], Axes.STEP, Axes.OBSERVATION), lacking


def folded(column: Rollout, length: int) -> Rollout:
    """Cuts a rollout of one column into columns of this `length`, each of which goes on from the one before."""
    count = len(column.valid)
    starts = np.arange(0, count, length)
    rows = np.arange(length + 1)[:, None] + starts
    steps = column.map(lambda array: array[rows[:-1].clip(0, count - 1), 0], Axes.STEP)
    steps = steps.map(lambda array: array[rows.clip(0, count), 0], Axes.OBSERVATION)
    steps = steps.map(lambda array: array.repeat(len(starts), 0), Axes.SLOT)
    valid = rows[:-1] < count
    return replace(
        steps,
        valid=valid,
        truncated=steps.truncated & valid,
        first_step=steps.first_step + starts,
        final_index=np.stack(np.divmod(column.final_index[:, 0], length)[::-1], 1),
    )


def _arrays(episode: Demonstration, policy: Policy, config: Config) -> dict[str, object]:
    rewards = np.asarray(episode.rewards, np.float32)
    terminated = np.asarray(episode.terminations, bool)
    if rewards.ndim != 1 or not (count := len(rewards)) or not np.isfinite(rewards).all():
        raise ValueError("its rewards must be one finite number for each step.")
    if terminated.shape != (count,) or terminated[:-1].any():
        raise ValueError("its terminations must be one flag for each step, of which only the last may be set.")
    raw = {
        leaf.key: queries.checked(leaf, leaf.pick(episode.observations), (count + 1,)) for leaf in policy.spaces.leaves
    }
    actions = _actions(episode, policy, count)
    if policy.spaces.mask:
        raw[MASK] = _masks(episode, policy, count)
    if feedback.REWARD in policy.input_of:
        raw[feedback.REWARD] = np.append(np.float32(0), rewards)[:, None]
    padded = {kind: np.concatenate([array, array[-1:]]) for kind, array in actions.items()}
    obs = step.observe_in_order(policy, raw, padded, np.arange(count + 1) == 0)
    if MASK in obs and len(wrong := np.flatnonzero(~policy.spaces.actions.is_legal(actions, obs[MASK][:-1]))):
        raise ValueError(f"the action of step {wrong[0]} is one that its mask forbids, or picks what is not there.")

    def of_steps(key: str, is_duration: bool = False) -> np.ndarray:
        values = episode.infos.get(key, np.zeros(count))[-count:].astype(np.float32).reshape(count)
        values = values if is_duration else np.where(np.isnan(values), np.float32(0), values)  # a blank cost is none
        if len(wrong := np.flatnonzero(~np.isfinite(values) | ((values < 0) & is_duration))):
            wanted = "a duration from 0 up" if is_duration else "a finite cost"
            raise ValueError(f"info[{key!r}] of step {wrong[0]} is {values[wrong[0]]:g}, but each needs {wanted}.")
        return values

    return {
        "obs": {key: array[:-1] for key, array in obs.items()},
        "last": {key: array[-1:] for key, array in obs.items()},
        "actions": actions,
        "reward": rewards,
        "terminated": terminated,
        "truncated": (np.arange(count) == count - 1) > terminated,
        "costs": {key: of_steps(key) for key in config.guidance.limit},
        "timing": {DURATION: of_steps(key, is_duration=True)} if (key := config.env.duration_key) else {},
    }


def _actions(episode: Demonstration, policy: Policy, count: int) -> Arrays:
    known = policy.spaces.actions
    actions = known.from_env(episode.actions, count)
    for path in known.affine:
        columns = known.columns[path]
        values = actions["continuous"][:, columns]
        reach = np.where(known.scales["bounded"][columns], 1, np.inf)
        if len(wrong := np.flatnonzero(~(np.isfinite(values) & (np.abs(values) <= _BEYOND * reach)).all(1))):
            raise ValueError(f"{spell('action', path)} of step {wrong[0]} lies outside its space, {known.parts[path]}.")
        values[:] = values.clip(-reach, reach)
    return actions


def _masks(episode: Demonstration, policy: Policy, count: int) -> np.ndarray:
    """Returns the masks of an episode's observations. Where there are none, all is legal."""
    spaces = policy.spaces
    masks = np.ones((count + 1, spaces.actions.logits), bool)
    if spaces.mask == "observation":
        leaf = mask_leaf(spaces)
        masks = leaf.check(leaf.pick(episode.observations), (count + 1,))
    elif MASK in episode.infos:
        if len(episode.infos[MASK]) != count + 1:
            raise ValueError(f"info[{MASK!r}] must have a mask for each observation, that of the reset too.")
        masks = spaces.actions.flat_mask(episode.infos[MASK], (count + 1,))
    masks[-1] |= spaces.actions.nothing_legal(masks[-1:])[0]
    return masks
