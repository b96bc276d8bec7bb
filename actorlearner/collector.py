"""Steps envs and writes down what happens. Actors, inline learners and evaluation all use it. It imports no torch."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from actorlearner.acting import Acting, Arrays, MakeActing
from actorlearner.config.schema import Config
from actorlearner.envs import calls
from actorlearner.envs.backends import PROBES, open_batch
from actorlearner.envs.batch import EnvBatch
from actorlearner.envs.calls import EnvCall
from actorlearner.envs.goals import outcomes_of, with_outcomes
from actorlearner.envs.stagger import Stagger
from actorlearner.held_noise import HeldNoise
from actorlearner.rollout import POLICY, Rollout, Rollouts, RolloutSpec, join, join_episodes, stack
from actorlearner.spaces import Spaces

_TIMED_PATIENCE = 10_000  # under a time limit, the budget may be far more than the run will take


@dataclass(frozen=True)
class ActorIdentity:
    """Says which actor of its run this is."""

    actor_id: int = 0
    rank: int = 0
    device: str = "cpu"
    # These keep an actor that starts again, or in a resumed run, from replaying the same episodes.
    start_version: int = 0
    incarnation: int = 0
    evaluates: bool = False

    def first_env_index(self, config: Config) -> int:
        """Returns the `env_index` of env 0. Probes and evaluation come first, since any number of actors may join."""
        if self.evaluates:
            return PROBES
        earlier_actors = self.actor_id * config.cluster.learners + self.rank
        return PROBES + config.evaluation.eval_envs + earlier_actors * config.actor.envs_per_actor

    def offered(self, config: Config, env: int = 0) -> dict[str, Any]:
        """Returns the keywords that an env's factory is given if it has parameters of those names."""
        index = self.first_env_index(config) + env
        return {"rank": self.rank, "actor_id": self.actor_id, "device": self.device, "env_index": index}

    def first_seed(self, config: Config) -> int:
        """Returns the seed of env 0. Env i adds i, and no two envs of one start of a run have the same."""
        base = np.random.SeedSequence([config.run.seed, self.start_version, self.incarnation]).generate_state(1)[0]
        return int(base) % 2**30 + (self.actor_id * config.cluster.learners + self.rank) * config.actor.envs_per_actor


class Collecting(Protocol):
    """Collects rollouts for the actor loop or an inline learner, from plain envs or from games."""

    specs: dict[str, RolloutSpec]  # by policy
    policy_spaces: dict[str, Spaces]  # as the envs have them

    def call_envs(self, so_far: Sequence[EnvCall]) -> None: ...
    def set_opponents(self, opponents: Mapping[str, Any]) -> None: ...
    def rollouts(self, version: int, enough: Callable[[int], bool] = ...) -> Rollouts: ...
    def close(self) -> None: ...


class RolloutWriter:
    """Fills rollouts from one batch of envs."""

    def __init__(self, envs: EnvBatch, acting: Acting, spec: RolloutSpec, slots: np.ndarray, seed: int):
        self.envs = envs
        self._acting = acting
        self._spec = spec
        self._slots = slots
        self._seed = seed
        self._next_step = seed % 2**30 << 32  # far from the numbers of any actor that had these slots before
        self._first_obs = envs.reset(seed)  # prepared only once the caller has compared the spaces
        self._obs: Arrays = {}
        self._noise: HeldNoise | None = None
        self._stagger: Stagger | None = None

    def explore(self, config: Config, rank: int) -> None:
        """Has the envs staggered and the noise held, as far as the options ask."""
        actor = config.actor
        if actor.held_noise_steps and actor.inference == "actor":
            self._noise = HeldNoise(config, self._seed)
        if actor.stagger:
            ranks = config.cluster.learners
            patience = config.run.steps // (actor.envs_per_actor * max(1, actor.actors) * ranks) // 4
            patience = min(patience, _TIMED_PATIENCE) if config.run.max_seconds else patience
            self._stagger = Stagger(self.envs, self._slots * ranks + rank, actor.rollout_length, patience)

    def call_envs(self, new: Sequence[EnvCall]) -> None:
        """Makes the calls. Before the first step it then resets again, so that they hold from the first episode."""
        for call in new:
            calls.apply(call, self.envs.adapter)
        if not self._obs:
            self._first_obs = self.envs.reset(self._seed)

    def begin(self, version: int) -> None:
        self._obs = self._obs or self._acting.prepare(self._first_obs, self._array(np.ones(self.envs.size, bool)))
        self._acting.begin()
        if self._noise:
            self._noise.begin(version)
        if self._stagger and self._stagger.finished:
            self._stagger = None
        rollout = self._rollout = self._allocate()  # new each time, since ZeroMQ may still be reading the last
        rollout.state[:] = self._acting.state()
        rollout.slots[:] = self._array(self._slots)
        rollout.first_step[:] = self._array(np.full(len(self._slots), self._next_step))
        rollout.version = version
        self._finals = [(rollout.final_obs, rollout.final_state, rollout.final_index)]
        self._episodes: list[Arrays] = []
        self._store(0)

    def _allocate(self) -> Rollout:
        return self._spec.allocate()

    def _array(self, array: np.ndarray) -> Any:
        """Returns an array in the form that this writer's rollouts have."""
        return array

    def act(self, t: int) -> None:
        rollout, start = self._rollout, time.perf_counter()
        if self._noise and (seed := self._noise.next_seed()) is not None:
            self._acting.reseed(seed)
        self._acting.submit(self._obs)
        actions = self._acting.result()
        for name, array in actions.items():
            rollout.actions[name][t] = array
        acted = time.perf_counter()
        if self._stagger:
            self._stagger.before_step()
        self.envs.send(self._spec.actions.for_env(actions))
        rollout.inference_seconds += acted - start
        rollout.env_seconds += time.perf_counter() - acted

    def observe(self, t: int) -> None:
        rollout, start = self._rollout, time.perf_counter()
        step = self.envs.recv()
        stepped = time.perf_counter()
        if rollout.outcomes:
            for name, array in outcomes_of(self.envs, step, self._spec).items():
                rollout.outcomes[name][t] = array
        rollout.reward[t] = step.reward
        rollout.terminated[t] = step.terminated
        rollout.truncated[t] = step.truncated
        rollout.valid[t] = step.valid
        if step.final_obs is not None:
            cut = np.flatnonzero(step.truncated & ~step.terminated)
            final = self._acting.prepare_final(step.final_obs, cut)
            self._finals.append((final, self._acting.state()[cut], np.stack([np.full_like(cut, t), cut], 1)))
        if self._stagger:
            self._stagger.after_step()
        if self.envs.episodes:
            self._episodes.append({"step": np.full(len(self.envs.episodes["slot"]), t), **self.envs.episodes})
        self._obs = self._acting.prepare(step.obs, step.terminated | step.truncated | ~step.valid)
        self._store(t + 1)
        rollout.env_seconds += stepped - start
        rollout.inference_seconds += time.perf_counter() - stepped

    def finish(self, length: int) -> Rollout:
        rollout, start = self._rollout, time.perf_counter()
        rollout.final_obs, rollout.final_state, rollout.final_index = map(join, zip(*self._finals, strict=True))
        rollout.episodes = join_episodes(self._episodes)
        if self._noise and rollout.episodes:
            self._noise.observe(rollout.episodes["length"])
        rollout.faults = self.envs.faults[:10]
        self.envs.faults = []
        rollout = rollout if length == len(rollout.valid) else rollout.head(length)
        self._next_step += length
        self._acting.finish(rollout)
        rollout.inference_seconds += time.perf_counter() - start
        return rollout

    def _store(self, t: int) -> None:
        for key, array in self._rollout.obs.items():
            array[t] = self._obs[key]
        self._obs = {key: array[t] for key, array in self._rollout.obs.items()}


class Collector:
    """Holds an actor's envs in one batch or, double-buffered, in two: one steps while the policy acts on the other."""

    writer_class: Callable[..., RolloutWriter] = RolloutWriter
    open_batch: Callable[..., EnvBatch] = staticmethod(open_batch)

    def __init__(
        self,
        config: Config,
        identity: ActorIdentity,
        spec: RolloutSpec,
        make_acting: MakeActing,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        self.spec = spec = spec if identity.evaluates else with_outcomes(spec, config)
        self._identity = identity
        self._on_progress = on_progress
        self._writers: list[RolloutWriter] = []
        self._calls_made = 0
        count = 1 + config.actor.double_buffer
        size = spec.width // count
        workers = config.env.env_workers and config.env.env_workers // count
        with ExitStack() as opened:
            for first in range(0, spec.width, size):
                seed = identity.first_seed(config) + first
                offered = identity.offered(config, first)
                envs = self.open_batch(config.env, size, seed, offered, workers, on_progress, overlap=count > 1)
                opened.callback(envs.close)
                envs.first_slot = first
                slots = identity.actor_id * spec.width + first + np.arange(size)
                acting = make_acting(slots, seed)
                self._writers.append(self.writer_class(envs, acting, replace(spec, width=size), slots, seed))
                if not identity.evaluates:
                    self._writers[-1].explore(config, identity.rank)
            self._opened = opened.pop_all()
        self.spaces = self._writers[0].envs.spaces
        self.specs = {POLICY: spec}
        self.policy_spaces = {POLICY: self.spaces}

    def close(self) -> None:
        self._opened.close()

    def set_opponents(self, opponents: Mapping[str, Any]) -> None:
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
