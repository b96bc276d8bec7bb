"""Hindsight replay, on an env whose relabelled steps are known in advance."""

import runpy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner import UsageError, load_policy
from actorlearner.algorithms import DQN
from actorlearner.algorithms.feeds import episode_index
from actorlearner.cli import main
from actorlearner.envs.goals import GoalFunction
from actorlearner.errors import EnvFault
from actorlearner.runs.migrations.format_2 import complete_feeds
from tests import toys
from tests.commands import ROOT, metrics
from tests.envs.test_episodes import vector
from tests.integration.test_inproc import with_threads
from tests.parts import plan_for, rollouts_of, trainer_for

OPTIONS = {"algo": "dqn", "hindsight": True, "replay_start": 1, "replay_size": 150, "n_step": 3, "hidden": [8]}
OPTIONS |= {"minibatch_size": 2000, "rollout_length": 3, "updates_per_step": 1, "stagger": False}


class Walk(toys.Toy):
    """Achieves (a mark of its episode, step). It desires (-1, 0), which never comes, or else the step `wants`."""

    observation_space = spaces.Dict(observation=toys.box(1), achieved_goal=toys.box(2), desired_goal=toys.box(2))

    def __init__(self, length=5, truncates=False, wants=None, stops=False):
        super().__init__(length, truncates)
        self.wants, self.stops = wants, stops

    def observe(self):
        self.mark = self.mark if self.t else self.np_random.random()
        desired = (-1, 0) if self.wants is None else (self.mark, self.wants)
        parts = {"observation": [self.t], "achieved_goal": [self.mark, self.t], "desired_goal": desired}
        return {key: np.array(part, np.float32) for key, part in parts.items()}

    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        reward = float(self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info))
        return obs, reward, terminated or (self.stops and self.t == self.wants), truncated, info

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(-1) - 1.0


class Sample:
    """Holds one large sample from after the ring has wrapped, split into its relabelled steps and the rest."""

    def __init__(self, env=Walk, count=20, **options):
        plan = plan_for(env=env, **OPTIONS | options)
        self.trainer = trainer_for(plan)
        for rollout in rollouts_of(plan, count=count):
            samples = self.trainer.feed.batch(rollout, 0)
        self.whole = whole = next(samples)
        self.new = new = whole.obs["desired_goal"][:, 0] != -1
        self.step, self.goal = whole.obs["observation"][new, 0], whole.obs["desired_goal"][new, 1]
        self.hit = self.goal == self.step + 1
        self.paid = self.hit.float() - 1
        self.reward, self.terminated = whole.reward[new], whole.terminated[new]

    def assert_goals_come_from_later_in_the_episode(self, length=5):
        whole, new = self.whole, self.new
        assert torch.equal(whole.obs["desired_goal"][new, 0], whole.obs["achieved_goal"][new, 0])
        assert torch.equal(whole.obs["desired_goal"], whole.next_obs["desired_goal"])
        pairs = set(zip(self.step.tolist(), self.goal.tolist(), strict=True))
        assert pairs == {(step, goal) for step in range(length) for goal in range(step + 1, length + 1)}


def as_vec_env(env):
    return lambda num_envs: pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv([env] * num_envs)


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        (lambda env: env, {}),
        (lambda env: env, {"double_buffer": True, "wrappers": [gym.wrappers.RecordEpisodeStatistics]}),
        *[(partial(vector, mode), {}) for mode in ("NextStep", "SameStep", "Disabled")],
        pytest.param(as_vec_env, {}, marks=pytest.mark.slow),
        pytest.param(lambda env: env, {"env_backend": "process", "env_workers": 2}, marks=pytest.mark.slow),
    ],
)
def test_goals_and_infos_are_those_of_the_steps_on_every_back_end(form, options, truncates, messages):
    sample = Sample(form(partial(Tiring, truncates=truncates)), hindsight_info=["cost/of_step"], **options)
    sample.assert_goals_come_from_later_in_the_episode()
    assert torch.equal(sample.reward, sample.paid - (sample.step + 1) / 8)
    assert torch.equal(sample.terminated, (sample.step == 4) & (not truncates))
    assert not [line for line in messages if "compute_reward" in line]


class Tiring(Walk):
    def info(self):
        return {"cost": {"of_step": self.t / 8}, "name": "text"}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - info["cost"]["of_step"]


def test_the_set_share_is_relabelled_evenly_and_only_the_rest_has_long_windows():
    sample = Sample(hindsight_share=0.6, minibatch_size=20_000)
    whole, new = sample.whole, sample.new
    assert new.float().mean() == pytest.approx(0.6, abs=0.02)
    assert np.bincount(sample.goal[sample.step == 1].int())[2:] / (sample.step == 1).sum().item() == pytest.approx(
        [0.25] * 4, abs=0.04
    )
    step, targets = whole.obs["observation"][:, 0], whole.targets(torch.full((20_000,), 8.0), gamma=0.5)
    assert torch.equal(targets[new], sample.paid + 4 * (sample.step < 4))
    assert torch.equal(targets[~new], torch.tensor([-0.75, -0.75, -1.75, -1.5, -1])[step[~new].long()])
    assert torch.equal(whole.next_obs["observation"][new & (step < 4), 0], step[new & (step < 4)] + 1)


class Stopping(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.array_equal(achieved_goal, desired_goal))


class NeverStopping(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return False


class Undecided(Walk):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("env", "stops"),
    [
        (Stopping, True),
        (NeverStopping, False),
        (partial(Walk, wants=4, stops=True), True),
        (partial(Undecided, wants=4, stops=True), True),
        (partial(Walk, wants=4), False),
    ],
)
def test_reaching_a_new_goal_terminates_if_reaching_a_real_one_does(env, stops):
    sample = Sample(partial(env, truncates=True), n_step=1)
    assert sample.hit[sample.step < 3].any()
    assert torch.equal(sample.terminated, sample.hit & stops)


def test_an_episode_that_never_ends_is_relabelled_in_pieces(monkeypatch):
    monkeypatch.setattr(episode_index, "LONGEST", 5)
    sample = Sample(partial(Walk, length=10**9))
    assert sample.new.float().mean() > 0.7
    assert set((sample.goal - sample.step).tolist()) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("function", "slow"),
    [
        (lambda a, g, info: (a == g).all(1) - 1.0 - np.array([each["cost"]["of_step"] for each in info]), False),
        (lambda a, g, info: (a == g).all() - 1.0 - info["cost"]["of_step"], True),  # wrong for a batch, in silence
        (lambda a, g, info: (0 if a[0] == g[0] and a[1] == g[1] else -1) - info["cost"]["of_step"], True),
    ],
)
def test_a_reward_function_is_called_in_the_way_that_it_was_written_for(function, slow, messages, caplog):
    caplog.set_level("INFO", "actorlearner")
    sample = Sample(Tiring, hindsight_info=["cost/of_step"], compute_reward=function)
    assert torch.equal(sample.reward, sample.paid - (sample.step + 1) / 8)
    assert any("step by step" in line for line in messages) == slow


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class DoubledForAllGoals(Doubled):
    def compute_reward(self, *arguments):
        return 2 * self.env.get_wrapper_attr("compute_reward")(*arguments)


def test_a_wrappers_own_compute_reward_is_used():
    sample = Sample(wrappers=[DoubledForAllGoals])
    assert torch.equal(sample.reward, 2 * sample.paid)


def test_a_multiple_of_a_sparse_reward_is_paid_for_new_goals_too():
    sample = Sample(partial(Walk, wants=4), wrappers=[Doubled], n_step=1)
    assert sample.hit[sample.step == 1].any()
    assert torch.equal(sample.reward, 2 * sample.paid)


class Priced(Walk):
    def __init__(self, price):
        super().__init__()
        self.price = price

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.price * super().compute_reward(achieved_goal, desired_goal, info)


@pytest.mark.parametrize(("price", "options"), [(100, {}), (0.001, {}), (100, {"reward_scale": 0.01})])
def test_rewards_of_any_size_are_learned_in_units_of_the_goals(price, options):
    sample = Sample(partial(Priced, price), **options)
    assert sample.reward.numpy() == pytest.approx(sample.paid.numpy())


def test_values_and_a_resume_keep_the_unit_of_the_rewards(train):
    options = OPTIONS | {"minibatch_size": 8, "envs_per_actor": 2, "test_episodes": 0}
    run = train(env=f"{__name__}:Priced", env_kwargs={"price": 200}, **options, steps=30).run_dir
    assert load_policy(run).record.reward_unit == 100
    assert main(["resume", str(run), "--steps", "60"]) == 0
    assert load_policy(run, best=False).record.reward_unit == 100


def test_a_run_with_a_teacher_finds_the_unit_too(train, monkeypatch):
    monkeypatch.setattr("actorlearner.learner.guide._CLONING_STEPS", (1, 1))
    options = OPTIONS | {"minibatch_size": 8, "envs_per_actor": 2, "test_episodes": 0, "steps": 30}
    run = train(env=partial(Priced, 200), teacher=lambda observation: Priced(1).action_space.sample(), **options)
    assert load_policy(run, best=False).record.reward_unit == 100


class Far(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"env": toys.Toy}, UsageError, "needs a Dict observation"),
        ({"env": partial(toys.Sampled, Walk.observation_space)}, UsageError, "needs a function compute_reward"),
        ({"normalise_rewards": True}, UsageError, "give --no-normalise-rewards"),
        ({"transforms": ["stack=2"]}, UsageError, "--transforms would change"),
        (
            {"env": partial(Far, wants=4), "wrappers": [Doubled]},
            UsageError,
            "gives -3 for a step whose reward was -6.*wrapper",
        ),
        ({"wrappers": [Doubled] * 4}, UsageError, "gives -1 for a step whose reward was -16.*wrapper"),
        ({"env": Tiring}, UsageError, r"reads info\['cost'\].*--hindsight-info"),
        ({"env": Tiring, "hindsight_info": ["name"]}, EnvFault, "names name, but step's info has no finite number"),
    ],
)
def test_what_would_be_relabelled_wrongly_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        Sample(**options)


def test_a_reward_function_that_ignores_its_goals_gets_one_warning(messages):
    Sample(compute_reward=lambda a, g, info: -np.ones(a.shape[:-1]), count=90)
    assert sum("cannot help" in line for line in messages) == 1


class Paying(Walk):
    """Pays `more(t, action, reached)` beyond what compute_reward gives."""

    def __init__(self, more, **settings):
        super().__init__(**settings)
        self.more = more

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + self.more(self.t, action, reward == 0), *rest


@pytest.mark.parametrize(
    ("more", "wants"),
    [
        (lambda t, action, reached: -7.0 * (t == 2), None),
        (lambda t, action, reached: -7.0 * (t == 2), 4),
        (lambda t, action, reached: -0.25 - 0.5 * action, None),
        (lambda t, action, reached: -0.125, None),
        (lambda t, action, reached: -1.0, None),
        (lambda t, action, reached: 10.0 * reached - 7.0 * (t == 2), 4),
    ],
    ids=["penalty", "penalty before the goal", "cost of actions", "cost of time", "large one", "bonus and penalty"],
)
def test_a_step_with_a_new_goal_keeps_what_compute_reward_does_not_know(more, wants):
    sample = Sample(partial(Paying, more, wants=wants), n_step=1)
    actions = sample.whole.actions[sample.new, 0]
    assert sample.hit[sample.step == 1].any()
    assert torch.equal(sample.reward, sample.paid + more(sample.step + 1, actions, sample.hit))


class Cheered(DQN):
    def rewards(self, batch):
        return batch.reward + 2


def test_what_an_algorithm_adds_to_rewards_is_kept_and_not_held_against_compute_reward():
    plan = plan_for(env=Walk, **OPTIONS | {"algo": Cheered, "minibatch_size": 4, "updates_per_step": 0.1})
    trainer = trainer_for(plan)
    for rollout in rollouts_of(plan, count=10):
        trainer.update(rollout, 0)
    assert relabelled_rewards(trainer.feed) == {1, 2}


def relabelled_rewards(feed):
    (places,) = feed.buffer.sample((1, 99), np.random.default_rng(0))
    windows = feed._hindsight.read(feed.buffer, places, 1)
    return set(windows.rewards[0, windows.obs["desired_goal"][:, 0] != -1].tolist())


def test_a_reward_for_nearing_the_real_goal_is_refused():
    with pytest.raises(UsageError, match="seems to depend on the goal"):
        Sample(partial(Paying, lambda t, action, reached: -0.1 * abs(t - 4), wants=4))


def test_a_buffer_from_before_remainders_were_kept_is_relabelled_by_compute_reward_alone():
    original = Sample(partial(Paying, lambda t, action, reached: -0.125), save_replay=True).trainer
    state = original.feed.state_dict()
    buffer = state["buffer"]
    del buffer["outcomes/goal_reward"], state["remainders"]
    buffer |= {name: int(buffer[name]) for name in ("capacity", "written", "episodes.listed")}
    buffer["episodes.open"] = [[0, [7, 8]], [1, []], [2, [9]]]
    complete_feeds({"policies": {"main": {"feed": state}}})
    original.feed.load_state_dict(state)
    assert original.feed.state_dict()["buffer"]["episodes.open"].tolist() == [[0, 7], [0, 8], [2, 9]]
    assert relabelled_rewards(original.feed) == {-1, 0}


def test_the_normaliser_of_a_constant_desired_goal_tells_relabelled_goals_apart():
    plan = plan_for(env=Walk, **OPTIONS | {"minibatch_size": 4, "updates_per_step": 0.1})
    trainer = trainer_for(plan)
    for rollout in rollouts_of(plan, count=10):
        trainer.update(rollout, 0)
    seen = trainer.policy.input_of["desired_goal"](torch.tensor([[-1, 0], [0.5, 1], [0.5, 2], [0.5, 5]]))
    assert seen.abs().max() < 4
    assert (rollout.obs["desired_goal"] == [-1, 0]).all()


def test_targets_are_one_step_long_unless_the_user_asks_for_more():
    assert plan_for(env=Walk, algo="dqn", hindsight=True).config.replay.n_step == 1
    assert plan_for(env=Walk, algo="dqn", hindsight=True, n_step=3).config.replay.n_step == 3
    assert plan_for(env=Walk, algo="dqn").config.replay.n_step > 1


def test_a_relabelled_steps_error_is_its_rows_priority():
    sample = Sample(prioritised=True, priority_alpha=1)
    feed, buffer = sample.trainer.feed, sample.trainer.feed.buffer
    sample.whole.errors.append(sample.whole.obs["observation"][:, 0] + 1)
    feed.after_update()
    places = np.flatnonzero(buffer.successor >= 0)
    assert buffer.tree.weights[places] == pytest.approx(buffer.observations(places)["observation"][:, 0] + 1, abs=1e-5)


def test_episodes_are_relabelled_from_a_saved_buffer():
    original = Sample(save_replay=True).trainer
    plan = plan_for(env=Walk, **OPTIONS, save_replay=True)
    copy, (rollout,) = trainer_for(plan), rollouts_of(plan)
    copy.load_state_dict(original.state_dict())
    first, second = (next(trainer.feed.batch(rollout, 0)).obs["desired_goal"] for trainer in (original, copy))
    assert torch.equal(first, second)
    assert (second[:, 0] != -1).float().mean() > 0.7


def test_a_run_with_remote_actors_resumes_but_not_without_hindsight(tmp_path):
    options = OPTIONS | {"env": f"{__name__}:Tiring", "hindsight_info": ["cost/of_step"], "save_replay": True}
    options |= {"minibatch_size": 8, "envs_per_actor": 2, "steps": 60, "test_episodes": 0}
    assert with_threads(tmp_path, 2, **options)["updates"] == 59
    assert main(["resume", str(tmp_path), "--steps", "90", "--no-hindsight"]) == 2


@pytest.mark.slow
def test_two_learners_relabel_and_resume(train):
    run = train(env=Walk, **OPTIONS | {"minibatch_size": 8}, steps=96, learners=2, save_replay=True).run_dir
    assert main(["resume", str(run), "--steps", "192"]) == 0
    assert metrics(run)[-1]["updates"] == 191


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["dqn", "sac"])
def test_a_sparse_task_is_solved_with_hindsight_and_not_without(algo, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    success = runpy.run_path(str(ROOT / "bench" / "hindsight.py"))["success"]
    assert success(algo, hindsight=True, seed=0) > 0.9
    assert success(algo, hindsight=False, seed=0) < 0.1


def test_a_batch_that_is_wrong_only_for_later_goals_is_found_out():
    def ignoring_the_last(achieved, desired, info):
        achieved[2] = desired[2]  # of a batch, that is a row
        return -1.0 * (np.abs(achieved - desired).sum(-1) > 0.1)

    rewards, achieved = GoalFunction("compute_reward", ignoring_the_last), np.random.default_rng(0).random((20, 3))
    assert not rewards({"achieved_goal": achieved}, achieved).any()
    assert not rewards({"achieved_goal": achieved}, np.add(achieved, [0, 0, 1])).any()
