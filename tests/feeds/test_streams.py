"""Replay joins the steps that followed each other, across rollouts, and no others."""

import itertools
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from actorlearner import UsageError
from actorlearner.algorithms import DQN, Algorithm, ReplayFeed
from actorlearner.algorithms.feeds.buffer import Buffer
from actorlearner.cli import main
from actorlearner.data.rollout import RolloutSpec, stack
from actorlearner.data.spaces import Spaces
from actorlearner.envs.identity import ActorIdentity
from actorlearner.launch.plan import Plan
from actorlearner.runs import checkpoints
from tests import toys
from tests.commands import ROOT, checkpoint, metrics
from tests.feeds.test_replay import DQN as OPTIONS
from tests.integration.test_inproc import with_threads
from tests.parts import plan_for, rollouts_of, trainer_for

SPACES = Spaces(toys.box(2), toys.Toy.action_space)


def spec_of(length, width):
    return RolloutSpec(length, width, SPACES.leaves, SPACES.actions, 0)


def stream(slot, episodes, length, rng):
    """Yields one env's rollouts, with every kind of ending and padding. It shows (episode, step), and pays the step."""
    now, number = (next(episodes), 0), int(rng.integers(2**30)) << 32
    while True:
        rollout = spec_of(length, 1).allocate()
        rollout.slots[:], rollout.first_step[:] = slot, number
        rollout.valid[:] = rollout.terminated[:] = rollout.truncated[:] = False
        obs, finals = rollout.obs["observation"], {}
        obs[:] = -1
        obs[0] = now
        for t in range(length if rng.random() < 0.8 else rng.integers(length)):
            kind = rng.choice(["terminated", "truncated", "left out", "on"], p=[0.05, 0.05, 0.05, 0.85])
            rollout.reward[t], rollout.valid[t] = now[1], kind != "left out"
            rollout.terminated[t], rollout.truncated[t] = kind == "terminated", kind == "truncated"
            now = (now[0], now[1] + 1)
            if kind == "truncated":
                finals[t] = now
            obs[t + 1] = now = (next(episodes), 0) if kind in ("terminated", "truncated") else now
            number += 1
        rollout.final_index = np.array([[t, 0] for t in finals], int).reshape(-1, 2)
        rollout.final_obs["observation"] = np.array(list(finals.values()), np.float32).reshape(-1, 2)
        rollout.final_state = np.zeros((len(finals), 0), np.float32)
        yield rollout


@pytest.mark.parametrize("seed", range(12))
def test_windows_and_episodes_hold_the_steps_that_followed_each_other_and_no_others(seed):
    rng, episodes, length = np.random.default_rng(seed), itertools.count(), (1, 2, 5)[seed % 3]
    capacity = 5000 if seed < 6 else 40
    buffer = Buffer(spec_of(length, 3), capacity, prioritised=bool(seed % 2), by_episode=True)
    actors, sent = [stream(slot, episodes, length, rng) for slot in range(3)], {}
    for _ in range(60):
        slot, mishap = int(rng.integers(3)), rng.random()
        if mishap < 0.1:  # an actor is replaced
            actors[slot] = stream(slot, episodes, length, rng)
        if mishap < 0.05 or mishap > 0.9:  # a rollout is dropped
            next(actors[slot])
        batch = stack([next(actors[slot]) for slot in rng.integers(3, size=3)])
        steps = map(tuple, batch.obs["observation"][:-1][batch.valid].tolist())
        sent |= dict(zip(steps, batch.terminated[batch.valid], strict=True))
        buffer.add(batch)
    shown, places = buffer.columns["observation"].read, np.flatnonzero(buffer.successor >= 0)
    assert buffer.transitions == len(places) > capacity / 2 or len(places) == len(sent)
    assert set(buffer.sample((30, len(places)), rng).ravel()) == set(places)
    rows, last = buffer.window(places, 4)
    assert (last.sum(0) == 1).all()
    for place, window, count in zip(places, rows.T, last.argmax(0) + 1, strict=True):
        (episode, step), after = shown(place), buffer.successor[window[-1]]
        assert shown(window[:count]).tolist() == [[episode, step + n] for n in range(count)]
        assert buffer.steps["reward"][window[:count]].tolist() == [step + n for n in range(count)]
        assert (after == window[-1]) == sent[episode, step + count - 1]
        assert after == window[-1] or shown(after).tolist() == [episode, step + count]
        if capacity == 5000:  # nothing was overwritten, so no window may stop before a step that is there
            assert count == 4 or (episode, step + count) not in sent
    listed = places[buffer.episodes.has(places)].repeat(20)
    assert len(listed)
    for (episode, step), (same, later) in zip(shown(listed), shown(buffer.episodes.later(listed, rng)), strict=True):
        assert (same, later >= step) == (episode, True)
        assert all((episode, between) in sent for between in range(int(step), int(later) + 1))


def window_lengths(feed):
    """Returns how many steps the window has that starts at each step of an episode."""
    buffer = feed.buffer
    places = np.flatnonzero(buffer.successor >= 0)
    starts = buffer.observations(places)["observation"][:, 1]
    return set(zip(starts.tolist(), (buffer.window(places, 3)[1].argmax(0) + 1).tolist(), strict=True))


@pytest.mark.parametrize("second", ["next", "after a drop", "of a replacement"])
def test_a_window_crosses_into_the_next_rollout_of_the_same_envs_only(second):
    plan = plan_for(env=partial(toys.Counting, 100), **OPTIONS | {"rollout_length": 2})
    feed, own = trainer_for(plan).feed, rollouts_of(plan, count=3)
    other = rollouts_of(plan, count=2, identity=ActorIdentity(incarnation=1))[1]  # whose observations would fit
    feed.batch(own[0], 0)
    feed.batch({"next": own[1], "after a drop": own[2], "of a replacement": other}[second], 0)
    assert {(0, 3), (1, 3)} <= window_lengths(feed) if second == "next" else {(0, 2), (1, 1)} <= window_lengths(feed)


class Marked(toys.Counting):
    """Shows a random mark of its episode, and the step."""

    def __init__(self):
        super().__init__(length=20, truncates=True)

    def observe(self):
        self.mark = self.mark if self.t else self.np_random.random()
        return np.array([self.mark, self.t], np.float32)


class Checking(DQN):
    """Fails on a window that strays from its episode, and leaves what its rank has seen in `folder`."""

    def __init__(self, policy, optimiser, config, folder):
        super().__init__(policy, optimiser, config)
        self.path, self.longest, self.drawn = Path(folder, f"rank-{optimiser.group.rank}.pt"), 0, []

    def update(self, batch, progress):
        batch = list(batch)
        for sample in batch:
            steps, moved = sample.last.int().argmax(0) + 1, sample.next_obs["observation"] - sample.obs["observation"]
            assert torch.equal(moved, torch.stack([0.0 * steps, steps], 1))
            self.longest = max(self.longest, int(steps.max()))
            self.drawn.append(sample.obs["observation"].sum().item())
        figures = super().update(batch, progress)
        seen = {"longest": self.longest, "drawn": self.drawn, "updates": self.optimiser.updates}
        torch.save(seen | {"weights": list(self.policy.parameters())}, self.path)
        return figures


def checked(folder):
    options = {"env": f"{__name__}:Marked", "algo": f"{__name__}:Checking", "algo_kwargs": {"folder": str(folder)}}
    options |= {"envs_per_actor": 4, "rollout_length": 2, "n_step": 5, "minibatch_size": 32, "hidden": [8]}
    return options | {"replay_start": 64, "replay_size": 1000, "updates_per_step": 0.125, "steps": 320}


def test_windows_cross_the_rollouts_of_remote_actors_and_the_ratio_holds(tmp_path):
    result = with_threads(tmp_path / "run", 3, **checked(tmp_path), batch_rollouts=2)
    assert torch.load(tmp_path / "rank-0.pt")["longest"] == 5
    assert result["updates"] == (result["env_steps"] - 64) / 8


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param({"actors": 2}, marks=pytest.mark.slow),
        pytest.param({"rank_data": "split"}, marks=pytest.mark.slow),
        pytest.param({"rank_data": "shared"}, marks=pytest.mark.slow),
    ],
)
def test_two_learners_take_the_same_steps_on_samples_of_their_own_and_save_all_the_replay(train, tmp_path, layout):
    def ranks():
        first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2))
        assert all(map(torch.equal, first["weights"], second["weights"]))
        assert first["drawn"] != second["drawn"]
        assert first["longest"] == second["longest"] == 5
        return first["updates"], second["updates"]

    run = train(**checked(tmp_path), **layout, learners=2, prioritised=True, save_replay=True).run_dir
    assert ranks() == (32, 32)
    assert (checkpoint(run)["policies"]["main"]["feed"]["buffer"]["successor"] >= 0).sum() == 320
    if layout:
        assert main(["resume", str(run), "--steps", "480"]) == 0
        assert ranks() == (52, 52)


@pytest.mark.slow
@pytest.mark.parametrize(("algo", "env"), [("dqn", "CartPole-v1"), ("sac", "Pendulum-v1")])
def test_native_updates_go_on_from_two_learners_with_one(train, messages, algo, env):
    options = {"env": env, "algo": algo, "replay_start": 200, "replay_size": 2000, "updates_per_step": 0.5}
    result = train(**options, steps=600, hidden=[16], learners=2, save_replay=True)
    assert result.updates == (result.env_steps - 200) // 2
    assert main(["resume", str(result.run_dir), "--steps", "900", "--learners", "1", "--rollout-length", "3"]) == 0
    row = metrics(result.run_dir)[-1]
    assert (row["updates"], row["replay/transitions"]) == ((row["env_steps"] - 200) // 2, row["env_steps"])
    assert any("native" in line for line in messages)


def test_a_buffer_of_format_1_keeps_every_transition(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/format-1/dqn", tmp_path / "run")
    path, saved = checkpoints.newest(run)
    old = {name: array.numpy() for name, array in torch.load(path)["feed"]["buffer"].items()}
    plan = plan_for(env="CartPole-v1", algo="dqn", hidden=[4], replay_size=64, replay_start=16, prioritised=True)
    trainer = trainer_for(Plan(plan.config, plan.policy_spaces, "train", checkpoint=saved))
    trainer.load_state_dict(saved["policies"]["main"])
    buffer, places = trainer.feed.buffer, np.flatnonzero(old["priorities"])
    assert buffer.transitions == len(places)
    assert np.array_equal(buffer.tree.weights[: buffer.capacity], old["priorities"])
    assert np.array_equal(buffer.observations(places)["observation"], old["observation.values"][places])
    ends = old["terminated"][places]
    assert ends.any()
    assert np.array_equal(buffer.successor[places], np.where(ends, places, old["successor"][places]))
    assert np.array_equal(~buffer.window(places, 2)[1][0], old["goes_on"][places])


def test_a_small_transition_takes_at_most_a_fifth_more_than_its_numbers():
    plan = plan_for(env="Pendulum-v1", algo="sac", replay_size=1000, replay_start=1, rollout_length=1)
    buffer = trainer_for(plan).feed.buffer
    for rollout in rollouts_of(plan, count=260):
        buffer.add(rollout)
    assert sum(array.nbytes for _, array in buffer.arrays()) / buffer.transitions < 1.2 * (12 + 4 + 4 + 1)


def reporting(report):
    class Reporting(Algorithm):
        feed, head = ReplayFeed, "epsilon_greedy"

        def update(self, batch, progress):
            for number, sample in enumerate(list(batch)):
                sample.errors.extend(report(number, sample.obs["observation"][:, 1]))
            return {}

    options = OPTIONS | {"algo": Reporting, "prioritised": True, "priority_alpha": 1, "updates_per_step": 0.5}
    plan = plan_for(env=toys.Counting, **options)
    trainer, (rollout,) = trainer_for(plan), rollouts_of(plan)
    trainer.update(rollout, 0)
    return trainer, rollout


@pytest.mark.parametrize(
    "report", [lambda n, x: [x], lambda n, x: [-x[:, None].requires_grad_()], lambda n, x: [x] * (n % 2)]
)
def test_each_error_becomes_the_priority_of_its_own_transition(report):
    buffer = reporting(report)[0].feed.buffer
    places = np.flatnonzero(buffer.successor >= 0)
    assert buffer.tree.weights[places] == pytest.approx(buffer.observations(places)["observation"][:, 1], abs=1e-5)


def test_priorities_without_errors_or_with_too_many_are_named(messages):
    trainer, rollout = reporting(lambda n, x: [])
    trainer.update(rollout, 0)
    assert sum("--prioritised has no effect" in line and "errors.append" in line for line in messages) == 1
    with pytest.raises(UsageError, match=r"64 transitions, but the algorithm appended 128.*once"):
        reporting(lambda n, x: [x, x])
