"""Demonstrations and teachers start a run at their level, and the run goes on to pass them."""

from copy import deepcopy
from functools import partial
from itertools import count
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner import UsageError, evaluate, make_policy, record
from actorlearner.algorithms import Task, registry
from actorlearner.algorithms.imitation import Lesson
from actorlearner.cli import main
from actorlearner.data.rollout import ASKED
from actorlearner.data.spaces.observations import MASK
from actorlearner.envs import teaching
from actorlearner.envs.demonstrations import Demonstration
from actorlearner.learner import guide
from actorlearner.learner.demonstrations import as_column
from tests import parts, toys
from tests.commands import checkpoint, metrics
from tests.toys import box

minari = pytest.importorskip("minari")
slow = partial(pytest.param, marks=pytest.mark.slow)


class Ledge(gym.Env):
    """Only ten right steps in a row pay. One of the wrong steps is masked."""

    observation_space = spaces.Box(0, 1, (4,))
    action_space = spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        self.right = int(self.np_random.integers(4))
        return np.eye(4, dtype=np.float32)[self.right]

    def action_masks(self):
        return np.arange(4) != (self.right + 1) % 4

    def step(self, action):
        assert self.action_masks()[action]
        self.t += (is_right := action == self.right)
        return self.observe(), float(self.t == 10), not is_right or self.t == 10, False, {}


class Wire(Ledge):
    """The step is a number, which must be near the right one."""

    action_space = spaces.Box(-0.5, 3.5, (1,))
    action_masks = property()

    def step(self, action):
        self.t += (is_right := abs(action[0] - self.right) < 0.8)
        return self.observe(), float(self.t == 10), not is_right or self.t == 10, False, {}


RNG = np.random.default_rng(0)


def climber(observation):
    """Slips once in twenty steps, and so arrives six times in ten."""
    return (observation.argmax() + 2 * (RNG.random() < 0.05)) % 4


def acrobat(observation):
    return np.float32([climber(observation)])


CASES = {
    "ppo, teacher": {"algo": "ppo", "teacher": climber, "actors": 1},
    "impala, core": {"algo": "impala", "core": "gru", "core_size": 16},
    "dqn": {"algo": "dqn", "steps": 3000},
    "sac": {"algo": "sac", "env": Wire, "steps": 2000, "hidden": [32, 32]},
    "appo, continuous teacher": {"algo": "appo", "env": Wire, "teacher": acrobat},
    "dqn, core, teacher": {"algo": "dqn", "steps": 3000, "core": "gru", "core_size": 16, "teacher": climber},
    "sac, teacher": {"algo": "sac", "env": Wire, "steps": 2000, "teacher": acrobat},
}


@pytest.mark.parametrize("name", [*list(CASES)[:4], *map(slow, list(CASES)[4:])])
def test_a_run_passes_its_teacher(train, tmp_path, name):
    options = {"env": Ledge, "steps": 8000} | CASES[name]
    if "teacher" not in options:
        options["demos"] = record(acrobat if options["env"] is Wire else climber, tmp_path / "d", env=options["env"])
    run = train(**options, report_steps=500)
    assert evaluate(run, episodes=50).mean_return > 0.9
    assert np.mean([line["episode/return"] for line in metrics(run.run_dir) if "episode/return" in line][:3]) > 0.3


def test_a_run_teaches_another_network_and_a_resume_does_not_clone_again(train, messages):
    first = train(env=Ledge, steps=2000, teacher=climber)
    second = train(env=Ledge, steps=2000, teacher=first.run_dir, hidden=[16])
    assert evaluate(second).mean_return > 0.9
    messages.clear()
    assert main(["resume", str(second.run_dir), "--steps", "3000"]) == 0
    assert messages and not any("cloning" in line for line in messages)


def test_minari_reads_what_the_command_records(tmp_path, monkeypatch):
    line = f"record {__name__}:climber --env {__name__}:Ledge --episodes 5 --out {tmp_path}/ledge-v0"
    assert main(line.split()) == 0
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("ledge-v0")
    assert (dataset.total_episodes, dataset.action_space) == (5, Ledge.action_space)
    assert all(len(each.observations) == len(each.actions) + 1 and each.terminations[-1] for each in dataset)
    assert main(line.split()) == 2  # and the dataset stays


def seen(**changes):
    space = spaces.Dict({"kind": spaces.Discrete(3), "place": box(2)} | changes)
    return partial(toys.Sampled, space, box(1, low=-1, high=1))


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (seen(place=box(3)), r"episode 0: observation\[.place.\] has shape"),
        (seen(speed=box(1)), r"episode 0: observation\[.speed.\] is missing"),
        (seen(kind=spaces.Discrete(2)), r"episode \d: observation\[.kind.\] lies outside"),
        (partial(toys.Sampled, seen().args[0], box(1, low=2, high=3)), "episode 0: action of step 0 lies outside"),
    ],
)
def test_data_that_does_not_fit_is_refused_by_key_and_episode(train, tmp_path, env, said):
    demos = record("random", tmp_path / "demos", env=seen(), episodes=5)
    with pytest.raises(UsageError, match=said):
        train(env=env, demos=demos, steps=500, run_dir=tmp_path / "run")


def test_data_with_an_action_that_its_mask_forbids_is_refused():
    plan = parts.plan_for(env=Ledge, algo="ppo")
    masks = np.ones((4, 4), bool)
    masks[2, 3] = False
    steps = np.eye(4, dtype=np.float32), np.array([3, 3, 3]), np.zeros(3), np.zeros(3, bool)
    with pytest.raises(UsageError, match="--demos, episode 0: the action of step 2 is one that its mask forbids"):
        as_column([Demonstration(*steps, {MASK: masks})], parts.trainer_for(plan).policy, plan.config, "--demos")


def test_a_folder_that_is_no_dataset_is_refused(train, tmp_path):
    with pytest.raises(UsageError, match="no Minari dataset"):
        train(env=Ledge, demos=tmp_path, steps=500)


def test_a_clone_of_ones_own_does_not_collapse_under_sac(train):
    clone, seen = make_policy(env=Wire, algo="sac", hidden=[32, 32]), np.eye(4, dtype=np.float32).repeat(32, 0)
    optimiser = torch.optim.Adam(clone.parameters(), lr=1e-2)
    for _ in range(150):
        optimiser.zero_grad()
        (-clone.log_prob(seen, RNG.normal(seen.argmax(1), 0.15)[:, None]).mean()).backward()
        optimiser.step()
    run = train(env=Wire, warm_start=clone, steps=2500, report_steps=250, episode_window=25)
    assert min(line["episode/return"] for line in metrics(run.run_dir)) > 0.6
    assert evaluate(run).mean_return == 1


@pytest.fixture
def lessons(monkeypatch):
    """The actions of each lesson that a run is given, with hardly any cloning."""
    found, begin = [], Lesson.__init__
    monkeypatch.setattr(guide, "_CLONING_STEPS", (1, 1))
    monkeypatch.setattr(
        Lesson, "__init__", lambda self, steps, *more: found.append(steps.actions) or begin(self, steps, *more)
    )
    return found


def test_advice_beyond_the_bounds_is_what_the_env_would_make_of_it(train, lessons):
    train(env=Wire, teacher=lambda observation: np.float32([40]), steps=1500, algo="ppo")
    assert len(lessons) > 1 and all(each["continuous"].max() == 1 for each in lessons)


def test_advice_that_the_mask_forbids_is_not_learned(monkeypatch):
    plan = parts.plan_for(env=Ledge, teacher=lambda observation: 1, algo="ppo", steps=10_000)
    trainer, (rollout,), taught = parts.trainer_for(plan), parts.rollouts_of(plan), []
    monkeypatch.setattr(guide, "Lesson", lambda steps, rows, *more: taught.append(rows) or Lesson(steps, rows, *more))
    trainer.guide = guide.Guide(trainer.algorithm, trainer.feed, plan.config, {})
    trainer.update(rollout, 0.0)
    allowed = rollout.obs[MASK][:-1, :, 1]
    assert 0 < allowed.mean() < 1
    np.testing.assert_array_equal(taught, [allowed])


def test_a_teacher_with_memory_is_only_cloned(train, lessons):
    train(env=Ledge, teacher=lambda observation, episode_start: climber(observation), steps=1500)
    assert len(lessons) == 1


def test_guidance_goes_on_under_a_larger_budget(train, lessons):
    late = {"env": Wire, "teacher": acrobat, "algo": "sac", "replay_start": 2000, "updates_per_step": 0.05}
    run = train(**late, steps=1100).run_dir
    before = checkpoint(run)["policies"]["main"]["guide"]["spent"]
    assert main(["resume", str(run), "--steps", "2000"]) == 0
    assert before < 0.5 < checkpoint(run)["policies"]["main"]["guide"]["spent"]


class Timed(Ledge):
    def __init__(self, minutes):
        self.minutes = minutes

    def step(self, action):
        return *super().step(action)[:4], {"minutes": self.minutes}


def test_a_duration_below_zero_in_the_data_is_refused(train, tmp_path):
    demos = record(climber, tmp_path / "demos", env=partial(Timed, -5), episodes=1)
    with pytest.raises(UsageError, match=r"episode 0: info\['minutes'\] of step 0 is -5"):
        train(env=partial(Timed, 1), duration_key="minutes", demos=demos, steps=500)


class Watts(Wire):
    action_space = spaces.Box(0, 1e6, (1,))


def test_advice_is_in_the_scale_of_the_policy(train, lessons):
    train(env=Watts, teacher=lambda observation: np.float32([2e5]), steps=1500, algo="sac", updates_per_step=0.01)
    assert len(lessons) > 1 and all(each["continuous"][0, 0].item() == pytest.approx(-0.6) for each in lessons)


def test_a_teacher_is_asked_only_in_the_first_part_of_max_seconds(monkeypatch):
    plan = parts.plan_for(env=Ledge, teacher=climber, steps=10**9, max_seconds=100, rollout_length=8)
    monkeypatch.setattr(teaching, "time", SimpleNamespace(monotonic=partial(next, count(1, 5))))
    first, second = parts.rollouts_of(plan, count=2)
    assert first.advice[ASKED][0].all() and not second.advice[ASKED].any()


class TwoLayers(torch.nn.Module):
    def __init__(self, observation_space, num_outputs):
        super().__init__()
        self.actor = torch.nn.Linear(4, num_outputs)
        self.critic = torch.nn.Linear(4, 1)

    def forward(self, x):
        return self.actor(x), self.critic(x)


def test_the_critic_of_ones_own_network_learns_while_the_policy_is_held():
    plan = parts.plan_for(env=Ledge, policy=TwoLayers, algo="ppo")
    trainer = parts.trainer_for(plan)
    trainer.guide = guide.Guide(trainer.algorithm, trainer.feed, plan.config, {})
    before = deepcopy(dict(trainer.policy.network.named_parameters()))
    trainer.update(parts.rollouts_of(plan)[0], 0.0)
    moved = {name for name, each in trainer.policy.network.named_parameters() if not torch.equal(each, before[name])}
    assert moved and all("critic" in name for name in moved)


def test_a_resume_takes_no_new_teacher(train, capsys):
    run = train(env=Ledge, steps=200).run_dir
    assert main(["resume", str(run), "--teacher", f"{__name__}:climber"]) == 2
    assert "--teacher cannot change" in capsys.readouterr().err


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_the_discount_of_screens_follows_durations(algo):
    task = Task(images=True, screens=True, discrete=True)
    assert registry.defaults(registry.find(algo), task, {"duration_key": "ms"})["gamma"] is None


def test_durations_that_would_underflow_the_discount_are_refused(train):
    with pytest.raises(UsageError, match="smaller unit"):
        train(env=partial(Timed, 1e-6), duration_key="minutes", steps=500)
