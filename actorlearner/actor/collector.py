"""Steps envs and writes down what happens. Actors, inline learners and evaluation all use it. It imports no torch."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

import numpy as np

from actorlearner.actor.acting import Acting, HeldNoise, LearningPolicies
from actorlearner.config.scenarios import Scenario
from actorlearner.config.schema import Config
from actorlearner.data.rollout import POLICY, Array, Rollout, Rollouts, RolloutSpec, join_episodes, stack
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.conversion import as_array
from actorlearner.envs import calls, teaching
from actorlearner.envs.backends import open_batch
from actorlearner.envs.batch import EnvBatch
from actorlearner.envs.calls import EnvCall
from actorlearner.envs.goals import outcomes_of
from actorlearner.envs.identity import ActorIdentity
from actorlearner.envs.measures import for_training, measure
from actorlearner.envs.stagger import Stagger
from actorlearner.policy import feedback
from actorlearner.policy.runner import Arrays, Choice
from actorlearner.transport.messages import Opponents

if TYPE_CHECKING:
    from actorlearner.actor.device_arrays import DeviceArrays
    from actorlearner.envs.tensor.batch import TensorBatch

log = logging.getLogger(__name__)

_TIMED_PATIENCE = 10_000  # under a time limit, the budget may be far more than the run will take


class Collecting(Protocol):
    """Collects rollouts for the actor loop or an inline learner, from plain envs or from games."""

    specs: dict[str, RolloutSpec]  # by policy
    policy_spaces: dict[str, Spaces]  # as the envs have them

    def call_envs(self, so_far: Sequence[EnvCall]) -> None: ...
    def set_opponents(self, opponents: Opponents) -> None: ...
    def rollouts(self, version: int, enough: Callable[[int], bool] = ...) -> Rollouts: ...
    def close(self) -> None: ...


class HostArrays:
    """Is the array namespace of a collector whose envs give NumPy arrays. Tensor envs have `DeviceArrays`."""

    def __init__(self, spec: RolloutSpec) -> None:
        self.allocate = spec.allocate
        self.for_env = spec.actions.for_env
        self.argwhere = np.argwhere

    def convert(self, array: Array) -> np.ndarray:
        return array if type(array) is np.ndarray else as_array(array)

    def concatenate(self, parts: Sequence[Array]) -> np.ndarray:
        return np.concatenate([self.convert(part) for part in parts])


class RolloutWriter:
    """Fills rollouts from one batch of envs. Tensor envs are waited for once, at a rollout's end."""

    def __init__(
        self,
        config: Config,
        identity: ActorIdentity,
        policies: LearningPolicies,
        spec: RolloutSpec,
        first: int,
        on_progress: Callable[[], None],
        opened: ExitStack,
    ) -> None:
        """Opens as many of the actor's envs as `spec` has columns, from number `first` on. `opened` closes them."""
        actor = config.actor
        self._spec = spec
        self._duration_key = config.env.duration_key
        self._seed = seed = identity.first_seed(config) + first
        self._slots = slots = identity.actor_id * actor.envs_per_actor + first + np.arange(spec.width)
        envs, arrays = _open(config, spec, seed, identity.offered(config, first), on_progress)
        self.envs = envs
        self._arrays = arrays
        opened.callback(envs.close)
        envs.first_slot = first
        self._asking = teaching.Asking(config, envs.adapter) if spec.is_advised else None
        trains = not identity.evaluates
        self._stagger = None
        if trains and actor.stagger and isinstance(envs, EnvBatch):
            places = slots * config.cluster.learners + identity.rank
            self._stagger = Stagger(envs, places, spec.length, _patience(config))
        noise = HeldNoise(config, seed) if trains and actor.held_noise_steps else None
        self._acting = Acting(policies.runner(POLICY, slots, seed), spec.width, noise, feedback.among(spec.leaves))
        self._next_step = seed % 2**30 << 32  # far from the numbers of any actor that had these slots before
        self._first_obs: Arrays = envs.reset(seed)  # observed only once the caller has compared the spaces
        self._obs: Arrays = {}
        self._told_of_stand_in = False

    def call_envs(self, new: Sequence[EnvCall]) -> None:
        """Makes the calls. Before the first step it then resets again, so that they hold from the first episode."""
        for call in new:
            calls.apply(call, self.envs.adapter)
        if not self._obs:
            self._first_obs = self.envs.reset(self._seed)

    def restart(self, scenario: Scenario) -> None:
        """Begins new episodes between two rollouts. Draws of the policy then depend on the scenario alone."""
        self._acting.runner.reseed(scenario.seed % 2**63)
        assert isinstance(self.envs, EnvBatch)
        self._first_obs, self._obs = self.envs.reset(*scenario), {}

    def begin(self, version: int) -> None:
        convert = self._arrays.convert
        self._obs = self._obs or self._acting.observe(self._first_obs, convert(np.ones(self.envs.size, bool)))
        self._acting.begin(version)
        if self._stagger and self._stagger.finished:
            self._stagger = None
        rollout = self._rollout = self._arrays.allocate()  # new each time, since ZeroMQ may still be reading the last
        rollout.state[:] = convert(self._acting.core)
        rollout.slots[:] = convert(self._slots)
        rollout.first_step[:] = convert(np.full(len(self._slots), self._next_step))
        rollout.version = version
        for array in rollout.advice.values():
            array.fill(0)
        self._choices: list[Choice] = []
        self._finals: dict[int, tuple[Arrays, Array]] = {}  # by step, the observations and the states that meet them
        self._cores: list[Array] = []  # before each step
        self._episodes: list[Arrays] = []
        self._store(0)

    def act(self, t: int) -> None:
        rollout, start = self._rollout, time.perf_counter()
        self._cores.append(self._acting.core)
        self._choices.append(choice := self._acting.choose(self._obs))
        actions: Arrays = {name: self._arrays.convert(array) for name, array in choice.actions.items()}
        for name, array in actions.items():
            rollout.actions[name][t] = array
        acted = time.perf_counter()
        if self._asking:
            self._asking.advise(rollout, t)
        if self._stagger:
            self._stagger.before_step()
        self.envs.send(self._arrays.for_env(actions))
        rollout.inference_seconds += acted - start
        rollout.env_seconds += time.perf_counter() - acted

    def observe(self, t: int) -> None:
        rollout, start = self._rollout, time.perf_counter()
        step = self.envs.recv()
        stepped = time.perf_counter()
        if isinstance(self.envs, EnvBatch):
            for name, array in outcomes_of(self.envs, step, self._spec).items() if rollout.outcomes else ():
                rollout.outcomes[name][t] = array
            if rollout.costs or rollout.timing:
                measure(self.envs, step, self._duration_key, rollout, t)
        rollout.reward[t] = step.reward
        rollout.terminated[t] = step.terminated
        rollout.truncated[t] = step.truncated
        rollout.valid[t] = step.valid
        self._acting.note_reward(step.reward)
        if step.final_obs is not None:
            self._finals[t] = self._acting.final(step.final_obs, step.final_slots)
        if self._stagger:
            self._stagger.after_step()
        if self.envs.episodes:
            self._episodes.append({"step": np.full(len(self.envs.episodes["slot"]), t), **self.envs.episodes})
        self._obs = self._acting.observe(step.obs, step.terminated | step.truncated | ~step.valid)
        self._store(t + 1)
        rollout.env_seconds += stepped - start
        rollout.inference_seconds += time.perf_counter() - stepped

    def finish(self, length: int) -> Rollout:
        start = time.perf_counter()
        rollout = self._rollout if length == self._spec.length else self._rollout.head(length)
        self._next_step += length
        rollout.log_prob[:] = self._arrays.concatenate([each.log_prob for each in self._choices]).reshape(length, -1)
        late, rollout.faults = self.envs.take()
        rollout.episodes = join_episodes([*self._episodes, late])
        if self._acting.noise and rollout.episodes:
            self._acting.noise.observe(rollout.episodes["length"])
        if (cut := rollout.truncated > rollout.terminated).any():
            self._pick_finals(rollout, self._arrays.argwhere(cut))
        rollout.env_seconds += time.perf_counter() - start
        return rollout

    def _pick_finals(self, rollout: Rollout, index: Array) -> None:
        """Gives the truncated steps in `index` [K, 2] their final observations. A tensor env noted every slot's."""
        picked, first = [], 0
        for t, count in Counter(index[:, 0].tolist()).items():
            obs, core = self._finals.get(t) or self._stand_in(t)
            rows = slice(None) if len(core) == count else index[first : first + count, 1]
            picked.append(({key: array[rows] for key, array in obs.items()}, core[rows]))
            first += count
        rollout.final_obs = {key: self._arrays.concatenate([obs[key] for obs, _ in picked]) for key in rollout.obs}
        rollout.final_state = self._arrays.concatenate([core for _, core in picked])
        rollout.final_index = index

    def _stand_in(self, t: int) -> tuple[Arrays, Array]:
        """Returns the observation before a step and its state, for a tensor env that gives no final one."""
        if not self._told_of_stand_in:
            self._told_of_stand_in = True
            log.info('the env gives no info["final_obs"], so a time limit bootstraps from the observation before it')
        return {key: array[t] for key, array in self._rollout.obs.items()}, self._cores[t]

    def _store(self, t: int) -> None:
        for key, array in self._rollout.obs.items():
            array[t] = self._obs[key]
        self._obs = {key: array[t] for key, array in self._rollout.obs.items()}


class Collector:
    """Holds an actor's envs in one batch or, double-buffered, in two: one steps while the policy acts on the other."""

    def __init__(
        self,
        config: Config,
        identity: ActorIdentity,
        policies: LearningPolicies,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        spec = policies.rollout_spec(POLICY, config.actor.rollout_length, config.actor.envs_per_actor)
        self.spec = spec if identity.evaluates else for_training(spec, config)
        self._identity = identity
        self._on_progress = on_progress
        self._calls_made = 0
        part = replace(self.spec, width=spec.width // (1 + config.actor.double_buffer))
        with ExitStack() as opened:
            self._writers = [
                RolloutWriter(config, identity, policies, part, first, on_progress, opened)
                for first in range(0, spec.width, part.width)
            ]
            self._opened = opened.pop_all()
        self.envs = self._writers[0].envs  # all of them, unless it is double-buffered
        self.spaces = self.envs.spaces
        self.specs = {POLICY: self.spec}
        self.policy_spaces = {POLICY: self.spaces}

    def close(self) -> None:
        self._opened.close()

    def restart(self, scenario: Scenario) -> None:
        """Resets the envs of an evaluation."""
        self._writers[0].restart(scenario)

    def set_opponents(self, opponents: Opponents) -> None:
        """Does nothing, since one agent has none."""

    def rollouts(self, version: int, enough: Callable[[int], bool] = lambda steps: False) -> Rollouts:
        return Rollouts({POLICY: self.collect(version, enough)})

    def call_envs(self, so_far: Sequence[EnvCall]) -> None:
        """Makes those of the run's calls to its envs that it has not made yet."""
        if new := so_far[self._calls_made :]:
            self._calls_made = len(so_far)
            for writer in self._writers:
                writer.call_envs(new)

    def collect(self, version: int, enough: Callable[[int], bool] = lambda steps: False) -> Rollout:
        """Returns one rollout with the policy as it is now. It ends early if `enough` says so of its steps so far."""
        for writer in self._writers:
            writer.begin(version)
            writer.act(0)
        steps = 1
        while steps < self.spec.length and not enough(steps):
            for writer in self._writers:
                writer.observe(steps - 1)
                writer.act(steps)
            steps += 1
            self._on_progress()
        for writer in self._writers:
            writer.observe(steps - 1)
        rollout = stack([writer.finish(steps) for writer in self._writers])
        rollout.faults = [f"actor {self._identity.actor_id}, {fault}" for fault in rollout.faults]
        return rollout


def _open(
    config: Config, spec: RolloutSpec, seed: int, offered: Mapping[str, object], on_progress: Callable[[], None]
) -> "tuple[EnvBatch | TensorBatch, HostArrays | DeviceArrays]":
    if config.env.env_backend == "tensor":
        from actorlearner.actor.device_arrays import DeviceArrays
        from actorlearner.envs.tensor import making

        batch = making.open_batch(config.env, spec.width, offered)
        return batch, DeviceArrays(spec, batch.device)
    halves = config.actor.double_buffer
    workers = config.env.env_workers and config.env.env_workers // (1 + halves)
    env = teaching.with_teacher(config, spec.actions.scales) if spec.is_advised else config.env
    return open_batch(env, spec.width, seed, offered, workers, on_progress, overlap=halves), HostArrays(spec)


def _patience(config: Config) -> int:
    """Returns the steps of each env over which a stagger spreads its cuts, while no episode has ended."""
    actor = config.actor
    steps = config.run.steps // (actor.envs_per_actor * max(1, actor.actors) * config.cluster.learners) // 4
    return min(steps, _TIMED_PATIENCE) if config.run.max_seconds else steps
