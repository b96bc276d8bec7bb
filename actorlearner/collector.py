"""Steps envs with a policy and writes down what happens. Actors, inline learners and evaluation all use it."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from actorlearner.algorithms.dqn import spread_epsilons
from actorlearner.config.schema import Config
from actorlearner.envs.backends import close_in_time, open_batch
from actorlearner.envs.batch import EnvBatch
from actorlearner.envs.threaded import Overlapped
from actorlearner.policy.acting import acting_for
from actorlearner.policy.policy import Policy
from actorlearner.rollout import Rollout, join, join_episodes, stack
from actorlearner.spaces.observations import MASK


@dataclass(frozen=True)
class ActorIdentity:
    """Where an actor stands in its run."""

    actor_id: int = 0
    rank: int = 0
    device: str = "cpu"
    # So that an actor which starts again, or in a resumed run, does not replay the same episodes.
    start_version: int = 0
    incarnation: int = 0

    def first_seed(self, config: Config) -> int:
        """Env i has this seed plus i. No two envs of one start of a run have the same."""
        base = np.random.SeedSequence([config.run.seed, self.start_version, self.incarnation]).generate_state(1)[0]
        return int(base) % 2**30 + (self.actor_id * config.cluster.learners + self.rank) * config.actor.envs_per_actor


class Lane:
    """A batch of envs that is stepped as one, and the rollout that it is filling."""

    def __init__(self, envs: EnvBatch, seed: int) -> None:
        self.envs, self._seed = envs, seed
        self.stepper: Any = envs
        self._raw = envs.reset(seed)

    def attach(self, policy: Policy, slots: np.ndarray, epsilon: np.ndarray | None) -> None:
        self._policy, self._slots, self._actions = policy, slots, policy.spaces.actions
        self.acting = acting_for(policy, self.envs.size, np.random.default_rng([self._seed, 1]), epsilon)
        self._obs, self._history = policy.frontend.prepare(self._raw, (), np.ones(self.envs.size, bool))
        self._nobody = np.zeros(self.envs.size, bool)

    def begin(self, length: int, version: int) -> None:
        # New arrays each time: ZeroMQ may still be reading the last ones.
        shape, state = (length, self.envs.size), self.acting.state()
        obs = {key: np.empty((length + 1, *array.shape), array.dtype) for key, array in self._obs.items()}
        actions = {name: np.empty((*shape, size), dtype) for name, (size, dtype) in self._actions.layout().items()}
        log_prob, reward = np.empty((2, *shape), np.float32)
        terminated, truncated, valid = np.empty((3, *shape), bool)
        none = {key: array[:0] for key, array in self._obs.items()}, state[:0], np.empty((0, 2), np.int64)
        self._rollout = Rollout(
            obs, actions, log_prob, reward, terminated, truncated, valid, state, self._slots, *none, version=version
        )
        self._finals, self._episodes = [none], []  # type: ignore[var-annotated]
        self._store(0)

    def act(self, t: int) -> None:
        rollout, start = self._rollout, time.perf_counter()
        actions = self.acting.act(self._obs)
        for name, array in actions.items():
            rollout.actions[name][t] = array
        acted = time.perf_counter()
        self.stepper.send(self._actions.for_env(actions))
        rollout.inference_seconds += acted - start
        rollout.env_seconds += time.perf_counter() - acted

    def observe(self, t: int) -> None:
        rollout, start = self._rollout, time.perf_counter()
        step = self.stepper.recv()
        stepped = time.perf_counter()
        rollout.reward[t], rollout.valid[t] = step.reward, step.valid
        rollout.terminated[t], rollout.truncated[t] = step.terminated, step.truncated
        if step.final_obs is not None:
            cut = np.flatnonzero(step.truncated & ~step.terminated)
            history = tuple(array[cut] for array in self._history)
            final, _ = self._policy.frontend.prepare(step.final_obs, history, np.zeros(len(cut), bool))
            self._finals.append((final, self.acting.state()[cut], np.stack([np.full_like(cut, t), cut], 1)))
        if self.envs.episodes:
            self._episodes.append({"step": np.full(len(self.envs.episodes["slot"]), t), **self.envs.episodes})
        resets = self._nobody
        if self._policy.state_size or self._history:
            self.acting.clear(resets := step.terminated | step.truncated | ~step.valid)
        self._obs, self._history = self._policy.frontend.prepare(step.obs, self._history, resets)
        self._store(t + 1)
        rollout.env_seconds += stepped - start
        rollout.inference_seconds += time.perf_counter() - stepped

    def finish(self, length: int) -> Rollout:
        rollout, start = self._rollout, time.perf_counter()
        rollout.final_obs, rollout.final_state, rollout.final_index = map(join, zip(*self._finals, strict=True))
        rollout.episodes, rollout.faults, self.envs.faults = join_episodes(self._episodes), self.envs.faults[:10], []
        rollout = rollout if length == len(rollout.valid) else rollout.head(length)
        rollout.log_prob[:] = self.acting.log_probs(rollout.actions, rollout.obs.get(MASK))
        rollout.inference_seconds += time.perf_counter() - start
        return rollout

    def _store(self, t: int) -> None:
        for key, array in self._rollout.obs.items():
            array[t] = self._obs[key]
        self._obs = {key: array[t] for key, array in self._rollout.obs.items()}


class Collector:
    """An actor's envs, in one lane or, double-buffered, in two: one steps while the policy acts on the other."""

    def __init__(self, config: Config, place: ActorIdentity, on_progress: Callable[[], None] = lambda: None) -> None:
        self._config, self._place, self._on_progress = config, place, on_progress
        count = 1 + config.actor.double_buffer
        size, workers = config.actor.envs_per_actor // count, config.env.env_workers and config.env.env_workers // count
        offered = {"rank": place.rank, "actor_id": place.actor_id, "device": place.device}
        self._lanes: list[Lane] = []
        with ExitStack() as opened:
            for first in range(0, count * size, size):
                seed = place.first_seed(config) + first
                envs = open_batch(config.env, size, seed, offered, workers, on_progress)
                opened.callback(close_in_time, envs.close)
                envs.first_slot = first
                self._lanes.append(lane := Lane(envs, seed))
                if count > 1 and not getattr(envs, "overlaps", False):
                    lane.stepper = Overlapped(envs)
                    opened.callback(close_in_time, lane.stepper.finish)
            self.close = opened.pop_all().close
        self.spaces = self._lanes[0].envs.spaces

    def attach(self, policy: Policy, deterministic: bool = False) -> None:
        actor = self._config.actor
        spread = policy.blueprint.greedy and self._config.algorithm.exploration == "spread"
        for lane in self._lanes:
            slots = self._place.actor_id * actor.envs_per_actor + lane.envs.first_slot + np.arange(lane.envs.size)
            epsilon = spread_epsilons(slots, max(1, actor.actors) * actor.envs_per_actor) if spread else None
            lane.attach(policy, slots, np.zeros(()) if deterministic else epsilon)

    def collect(self, version: int, enough: Callable[[int], bool] = lambda steps: False) -> Rollout:
        """One rollout with the policy as it is now. It ends early if `enough` says so of its steps so far."""
        length, steps = self._config.actor.rollout_length, 1
        for lane in self._lanes:
            lane.acting.refresh()
            lane.begin(length, version)
            lane.act(0)
        while steps < length and not enough(steps):
            for lane in self._lanes:
                lane.observe(steps - 1)
                lane.act(steps)
            steps += 1
            self._on_progress()
        for lane in self._lanes:
            lane.observe(steps - 1)
        rollout = stack([lane.finish(steps) for lane in self._lanes])
        rollout.faults = [f"actor {self._place.actor_id}, {fault}" for fault in rollout.faults]
        return rollout
