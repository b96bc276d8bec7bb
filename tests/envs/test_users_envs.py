"""Envs of the kinds that users bring work as they are, or are named with the fix."""

import itertools
import os
import queue
import random
import signal
import sys
import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import psutil
import pytest
import torch

import actorlearner
from actorlearner import RunFailed, UsageError, processes
from actorlearner.cli import main
from actorlearner.config.schema import EnvConfig, EvalConfig
from actorlearner.envs import ProcessVectorEnv, stalls
from actorlearner.envs.backends import PROBES, open_batch, sharing_problem
from actorlearner.envs.identity import ActorIdentity
from actorlearner.runs.evaluation import scoring
from tests import toys
from tests.commands import metrics, summary
from tests.envs.pool_envs import Numbered, Old
from tests.parts import plan_for

BRIEF = {"envs_per_actor": 2, "rollout_length": 8, "steps": 48}


def steps_of(env, count, size=1, **settings):
    """The reward, the flags and the final observation of env 0, with action 0."""
    seen = []
    with closing(open_batch(EnvConfig(env, **settings), size, 0, workers=1)) as batch:
        batch.reset(0)
        for _ in range(count):
            batch.send(np.zeros(size, int))
            step = batch.recv()
            final = step.final_obs and step.final_obs["observation"][0].tolist()
            seen.append((step.reward[0], step.terminated[0], step.truncated[0], final))
    return seen


# The old Gym API


class OldOnGymnasium(Old, gym.Env):
    pass


class OldSpaces(Old):
    observation_space = type("Box", (SimpleNamespace,), {})(low=0, high=9, shape=(1,), dtype=np.float32)
    action_space = type("Discrete", (SimpleNamespace,), {})(n=2)


class HalfOld(OldOnGymnasium):
    def reset(self, seed=None, **ignored):
        self.seeded = self.seeded if seed is None else seed
        return super().reset()


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        *((env, {}) for env in (Old, OldOnGymnasium, OldSpaces, HalfOld, "Old-v0")),
        (Old, {"wrappers": ("gymnasium.wrappers:RecordEpisodeStatistics",)}),
        (Old, {"env_backend": "process"}),
    ],
)
def test_the_old_gym_api_is_seeded_and_tells_a_time_limit_from_an_end(monkeypatch, env, settings):
    monkeypatch.setitem(gym.registry, "Old-v0", gym.envs.registration.EnvSpec("Old-v0", OldOnGymnasium, 9))
    going = (0, False, False, None)
    assert steps_of(env, 4, **settings) == [going, (0, False, True, [2]), going, (0, True, False, None)]


def test_an_old_step_under_a_new_wrapper_is_named():
    class OldStep(toys.Toy):
        def step(self, action):
            return self.observe(), 0.0, False, {}

    with pytest.raises(ValueError, match=r"in the step of env 0\)\n.*gives four, as in the old Gym API"):
        steps_of(lambda: gym.wrappers.TimeLimit(OldStep(), 9), 1)


@pytest.mark.parametrize("env", ["Pendulum-v1", toys.Counting])
def test_an_unknown_keyword_is_named(env):
    with pytest.raises(UsageError, match=r"'gravity'.*--env-kwargs"):
        steps_of(env, 1, env_kwargs={"gravity": 1})


def passing_on(**kwargs):
    return toys.Counting(**kwargs)


@pytest.mark.parametrize("env", [passing_on, "PassingOn-v0"])
def test_an_unknown_keyword_that_is_passed_on_is_named(monkeypatch, env):
    monkeypatch.setitem(gym.registry, "PassingOn-v0", gym.envs.registration.EnvSpec("PassingOn-v0", passing_on))
    with pytest.raises(TypeError, match=r"passes on 'gravity' through \*\*kwargs. See --env-kwargs"):
        steps_of(env, 1, env_kwargs={"gravity": 1})


# Other libraries' arrays


class ArrayProtocol:
    def __init__(self, value):
        self.value = np.array(value)

    def __array__(self, dtype=None, copy=None):
        return self.value


class DLPack:
    def __init__(self, value):
        self.value = np.array(value)

    def __dlpack__(self, *args, **kwargs):
        return self.value.__dlpack__(*args, **kwargs)

    def __dlpack_device__(self):
        return self.value.__dlpack_device__()


def with_gradient(value):
    return torch.tensor(np.float32(value), requires_grad=True) * 1


ARRAYS = {
    "torch": torch.tensor,
    "gradient": with_gradient,
    "bfloat16": lambda value: torch.tensor(value).bfloat16(),
    "array protocol": ArrayProtocol,
    "dlpack": DLPack,
    "list": lambda value: np.atleast_1d(value).tolist(),
    "list of tensors": lambda value: [with_gradient(each) for each in np.atleast_1d(value)],
}


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("name", ARRAYS)
def test_any_array_serves_as_observation_reward_and_flag(name, vector):
    def converted(kind):
        def step(self, action):
            *arrays, info = kind.step(self, action)
            return *map(ARRAYS[name], arrays), {key: ARRAYS[name](info[key]) for key in info.keys() & {"final_obs"}}

        return type("Converted", (kind,), {"step": step})

    env = converted(toys.Dense) if vector else partial(converted(toys.Counting), 3, truncates=True)
    assert steps_of(env, 3, size=2) == [(1, False, False, None)] * 2 + [(1, False, True, [0, 3])]


# Bad numbers


def test_only_an_unbroken_row_of_bad_numbers_ends_a_run():
    def unlucky(sound_every):
        steps = itertools.count(1)
        return type("Unlucky", (toys.Toy,), {"reward": lambda *_: np.nan if next(steps) % sound_every else 1.0})

    assert sum(reward for reward, *_ in steps_of(unlucky(100), 300)) == 3
    with pytest.raises(RunFailed, match=r"env 0: reward holds nan.*100 steps in a row"):
        steps_of(unlucky(101), 100)


# A number for each copy


def test_live_envs_of_actors_workers_and_evaluation_have_different_small_numbers(train, tmp_path):
    options = {"env_backend": "process", "env_workers": 2, "envs_per_actor": 4, "double_buffer": True, "lag": 0}
    train(env=partial(Numbered, tmp_path), actors=2, **options, steps=512, eval_every=64, eval_envs=2, eval_episodes=2)
    assert not list(tmp_path.glob("clash-*"))
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("seen-*")) == list(range(PROBES + 2 + 8))


def test_actors_of_all_ranks_have_different_numbers_whenever_they_start():
    config = plan_for(env=toys.Toy, learners=3).config
    identities = [ActorIdentity(actor, rank, incarnation=actor) for actor in range(5) for rank in range(3)]
    numbers = [identity.first_env_index(config) + slot for identity in identities for slot in range(4)]
    assert sorted(numbers) == list(range(PROBES + 8, PROBES + 8 + 60))


def test_a_registered_env_is_given_its_number_in_a_vector_env(tmp_path, monkeypatch):
    spec = gym.envs.registration.EnvSpec("Numbered-v0", Numbered, kwargs={"folder": tmp_path})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    with closing(ProcessVectorEnv(spec.id, 2, 2)) as env:
        assert env.get_attr("env_index") == (0, 1, 2, 3)


# Copies that share state

POSITION = 0
EPISODES = itertools.count()
SIMULATOR = SimpleNamespace(position=0)


class SharedGoal(toys.Toy):
    world = {}

    def observe(self):
        self.world["goal"] = random.randrange(2)
        return np.float32([self.world["goal"]])

    def reward(self, action):
        return float(action == self.world["goal"])


class SharedGlobal(toys.Toy):
    def observe(self):
        global POSITION
        POSITION = POSITION + 1 if self.t else 0
        return np.float32([POSITION])


class SharedClassAttribute(toys.Toy):
    def observe(self):
        type(self).position = self.position + 1 if self.t else 0
        return np.float32([self.position])


class SharedSimulator(toys.Toy):
    def __init__(self, simulator):
        super().__init__()
        self.simulator = simulator

    def observe(self):
        self.simulator.position = self.simulator.position + 1 if self.t else 0
        return np.float32([self.simulator.position])


@pytest.mark.parametrize("env", [SharedGoal, SharedGlobal, SharedClassAttribute, lambda: SharedSimulator(SIMULATOR)])
def test_shared_state_is_refused_before_training_with_the_fix(train, tmp_path, env):
    with pytest.raises(UsageError, match=r"share their state.*--env-backend process"):
        train(env=env, **BRIEF)
    assert not list(tmp_path.iterdir())
    assert sharing_problem(EnvConfig(env, "process", env_workers=2), 4)
    assert not sharing_problem(EnvConfig(env, "process"), 4)


def test_shared_state_is_a_warning_on_the_sync_back_end_and_a_problem_in_check(train, messages, capsys, monkeypatch):
    train(env=SharedGlobal, env_backend="sync", **BRIEF)
    assert sum("share their state" in line for line in messages) == 1
    monkeypatch.setattr("actorlearner.tools.check._SECONDS", 0.01)
    assert main(["check", "--env", f"{__name__}:SharedGlobal"]) == 1
    assert "problem: copies of env" in capsys.readouterr().out


class Noisy(toys.Toy):
    """Seeds and draws from every generator that its copies share."""

    generator = np.random.default_rng()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            for reseed in (random.seed, np.random.seed, torch.manual_seed, self.observation_space.seed):
                reseed(seed)
            Noisy.generator = np.random.default_rng(seed)
        return super().reset(seed=seed)

    def observe(self):
        noise = random.random() + np.random.random() + torch.rand(()).item() + self.generator.random()
        return self.observation_space.sample() + np.float32(noise)


class Goals(toys.Toy):
    """Seeds and draws from a space that its copies share, and that is neither of its own two."""

    def __init__(self, goals):
        super().__init__()
        self.goals = goals

    def reset(self, *, seed=None, options=None):
        self.goals.seed(seed or 0)
        return super().reset(seed=seed)

    def observe(self):
        return self.goals.sample()["goal"]


def observing(value):
    return type("Observing", (toys.Toy,), {"observe": lambda self: np.float32([value(self)])})


@pytest.mark.parametrize(
    "env",
    [
        Noisy,
        partial(Goals, gym.spaces.Dict(goal=toys.box(1))),
        partial(toys.Sampled, gym.spaces.Sequence(toys.box(2, low=0, high=1), stack=True)),
        toys.Counting,
        partial(toys.Masked, (5,)),
        observing(lambda env: env.episode % 2),
        observing(lambda env: next(EPISODES)),
        observing(lambda env: os.urandom(1)[0] < 8),
        lambda: gym.make("Blackjack-v1"),
    ],
)
def test_harmless_differences_between_episodes_raise_no_alarm(env, caplog):
    with caplog.at_level("DEBUG", "actorlearner"):
        assert sharing_problem(EnvConfig(env), 4) is None
    assert not caplog.records


def test_only_the_libraries_own_envs_are_spared_the_trial(monkeypatch):
    monkeypatch.setattr("actorlearner.envs.sharing.disturbs", lambda first, second: True)
    assert sharing_problem(EnvConfig("Acrobot-v1"), 4) is None
    assert sharing_problem(EnvConfig(toys.Counting), 4)


def test_an_env_that_hangs_in_the_trial_does_not_hold_up_the_run(messages):
    assert sharing_problem(EnvConfig(partial(toys.Faulty, "block", at=3)), 4, timeout=0.25) is None
    assert "could not be tried for shared state" in messages[0] and "0.25 s (--actor-timeout)" in messages[0]


# Threads, closing and the working folder


@pytest.mark.parametrize("double_buffer", [False, True])
def test_an_env_is_made_stepped_and_closed_on_one_thread(train, double_buffer):
    threads = []

    class Bound(toys.Toy):
        def __init__(self):
            super().__init__()
            self.calls = {"make": {threading.get_ident()}, "step": set(), "close": set()}
            threads.append(self.calls)

        def observe(self):
            self.calls["step"].add(threading.get_ident())
            return super().observe()

        def close(self):
            self.calls["close"].add(threading.get_ident())

    train(env=Bound, double_buffer=double_buffer, **BRIEF)
    assert all(calls["make"] == calls["step"] == calls["close"] for calls in threads)
    assert len({min(calls["make"]) for calls in threads}) == (3 if double_buffer else 1)


@pytest.mark.parametrize("overlap", [False, True])
def test_an_error_in_close_is_shown_and_an_endless_close_is_cut_off(monkeypatch, messages, overlap):
    monkeypatch.setattr(stalls, "CLOSE_SECONDS", 0.25)
    closed, release = [], threading.Event()

    class Awkward(toys.Toy):
        def __init__(self, env_index):
            super().__init__()
            self.close = [lambda: closed.append(0), release.wait, lambda: 1 / 0][env_index]

    open_batch(EnvConfig(Awkward), 3, 0, overlap=overlap).close()
    assert "ZeroDivisionError" in messages[0] and "did not close within 0.25 s" in messages[1]
    assert closed == ([] if overlap else [0])
    release.set()


def test_envs_in_workers_get_as_long_to_close_as_any_others(monkeypatch):
    allowed, end = [], processes.end
    with closing(open_batch(EnvConfig(toys.Counting, "process"), 1, 0)):
        monkeypatch.setattr(processes, "end", lambda workers, seconds: allowed.append(seconds) or end(workers, seconds))
    assert allowed == [8]


def test_a_run_is_saved_where_asked_though_its_env_changes_the_folder(train, tmp_path, monkeypatch):
    class Wandering(toys.Toy):
        def observe(self):
            os.chdir(tmp_path / "elsewhere")
            return super().observe()

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    train(env=Wandering, run_dir="run", **BRIEF)
    assert list(tmp_path.glob("run/checkpoints/*.pt")) and not list(tmp_path.glob("elsewhere/*"))
    assert os.getcwd() == str(tmp_path)


# Processes of an env's own

WITH_A_PROCESS = """
import multiprocessing, pathlib
from actorlearner.runs.evaluation import scoring
from tests import toys
from tests.commands import metrics, summary

def simulate(pipe):
    while True:
        pipe.send(pipe.recv() + 1.0)

class Simulated(toys.Toy):
    def __init__(self, method):
        super().__init__()
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context(method).Process(target=simulate, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()
        pathlib.Path(__file__).with_name(f"pid-{self.process.pid}").touch()

    def observe(self):
        self.pipe.send(0)
        return [self.pipe.recv()]

    def close(self):
        self.process.terminate()
        self.process.join()
"""


@pytest.mark.parametrize(
    ("method", "options"),
    [("fork", {}), ("fork", {"actors": 1}), ("spawn", {"env_backend": "process", "envs_per_actor": 1})],
)
def test_an_env_in_a_file_starts_and_ends_a_process_of_its_own(train, tmp_path, messages, method, options):
    (file := tmp_path / f"simulated_{method}_{len(options)}.py").write_text(WITH_A_PROCESS)
    result = train(env=f"{file}:Simulated", env_kwargs={"method": method}, **BRIEF | options)
    assert (result.mean_return_100, result.actor_restarts) == (5, 0)
    pids = [int(path.name[4:]) for path in tmp_path.glob("pid-*")]
    assert len(pids) >= 2 and not any(map(psutil.pid_exists, pids))
    assert not any("did not close" in line for line in messages)


# Envs that exit, hang or never end


@pytest.mark.parametrize(
    ("fault", "named"), [(sys.exit, r"called sys\.exit"), (threading.Event().wait, r"was stuck.*--actor-timeout")]
)
def test_an_inline_env_that_exits_or_hangs_is_named_and_the_run_is_saved(train, tmp_path, fault, named):
    class Failing(toys.Toy):
        def reward(self, action):
            return fault() if self.episode == 4 else 1.0

    with pytest.raises(RunFailed, match=named):
        train(env=Failing, envs_per_actor=1, rollout_length=8, actor_timeout=0.5, run_dir=tmp_path / "run")
    assert (summary(tmp_path / "run")["stop_reason"], summary(tmp_path / "run")["env_steps"]) == ("error", 16)
    assert (tmp_path / "run/checkpoints/step-16.pt").exists()


def test_a_signal_ends_a_run_whose_inline_env_hangs(train, tmp_path, monkeypatch, messages):
    monkeypatch.setattr(stalls, "_SIGNAL_SECONDS", 0.25)

    class Hanging(toys.Toy):
        def reward(self, action):
            if self.episode == 4:
                signal.raise_signal(signal.SIGINT)
                threading.Event().wait()
            return 1.0

    with pytest.raises(KeyboardInterrupt):
        train(env=Hanging, envs_per_actor=1, rollout_length=8, run_dir=tmp_path / "run")
    assert (summary(tmp_path / "run")["stop_reason"], summary(tmp_path / "run")["env_steps"]) == ("signal", 16)
    assert any("cut off in the middle of a step" in line for line in messages)


def test_an_env_that_no_signal_reaches_is_given_up_from_another_thread(monkeypatch):
    monkeypatch.setattr(stalls, "_HEED_SECONDS", 0.25)
    monkeypatch.setattr("actorlearner.processes.liveness._SIGNAL", None)
    failures = queue.SimpleQueue()
    with closing(stalls.InlineGuard("Deaf", lambda: 0, failures.put)) as guard, guard.watching(0.25):
        assert "env Deaf was stuck" in str(failures.get(timeout=60))


@pytest.mark.parametrize(("length", "scored"), [(10**9, 20), (40, 40)])
def test_an_env_that_never_ends_is_scored_on_its_first_steps_and_a_long_one_whole(train, monkeypatch, length, scored):
    monkeypatch.setattr(EvalConfig, "eval_max_episode_steps", 50)
    monkeypatch.setattr(scoring, "ENDLESS_STEPS", 20)
    env = partial(toys.Toy, length)
    run = train(env=env, **BRIEF, eval_max_episode_steps=50)
    assert actorlearner.evaluate(run, env, 3).returns == [scored] * 3


def test_copies_that_share_state_are_evaluated_one_at_a_time(train):
    class Following(SharedGlobal):
        def reward(self, action):
            return float(self.t == POSITION)

    run = train(env=Following, **BRIEF | {"envs_per_actor": 1})
    assert actorlearner.evaluate(run, Following, 3).returns == [5] * 3


def test_evaluation_during_training_finishes_on_an_env_that_never_ends(train):
    result = train(env=partial(toys.Toy, 10**9), **BRIEF, eval_every=16, eval_episodes=2, test_episodes=0)
    assert {row["eval/return"] for row in metrics(result.run_dir) if "eval/return" in row} == {1000}
