"""Every kind of space trains, and what cannot is refused by name."""

import random
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

from actorlearner import RunFailed, UsageError, load_policy
from actorlearner.cli import main
from tests import toys
from tests.commands import metrics
from tests.parts import plan_for, rollouts_of
from tests.toys import box, image

# Torch's threads spin while they wait for each other in a CNN, which is very slow where tests share the cores.
BRIEF = {"envs_per_actor": 4, "rollout_length": 8, "steps": 160, "threads": 1}
REPLAY = {"replay_start": 32, "replay_size": 1000, "minibatch_size": 16}
ALGOS = {"impala": {}, "ppo": {}, "dqn": REPLAY}
NESTED = spaces.Dict(
    view=image(3, 40, 48),
    pair=spaces.Tuple([spaces.Discrete(3, start=5), box(2, low=-1, high=1)]),
    inner=spaces.Dict(flags=spaces.MultiBinary(3), dials=spaces.MultiDiscrete([2, 4])),
)
OBSERVATIONS = {
    "scalar": box(),
    "matrix": box(2, 3, dtype=np.float64),
    "half": box(3, low=-1, high=1, dtype=np.float16),
    "counts": box(3, low=0, high=9, dtype=np.uint16),
    "bytes": image(128),
    "grey": image(40, 40),
    "depth": box(40, 40, low=0, high=1),
    "empty entry": spaces.Dict(none=box(0), some=box(2)),
    "channels first": image(3, 37, 50),
    "channels last": image(50, 37, 3),
    "float image": box(2, 40, 40, low=0, high=1),
    "board": box(5, 5, 2, low=0, high=1, dtype=bool),
    "stacked colour": image(2, 20, 20, 3),
    "discrete": spaces.Discrete(4, start=-2),
    "multi-discrete": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [0, -3]]),
    "multi-binary": spaces.MultiBinary([2, 3]),
    "nested": NESTED,
}
ACTIONS = {
    "discrete": spaces.Discrete(4, start=-2),
    "multi-discrete": spaces.MultiDiscrete([[2, 5], [3, 2]], start=[[1, 0], [0, -3]]),
    "multi-binary": spaces.MultiBinary(3),
    "box": spaces.Box(np.float32([-3, 10, -np.inf]), np.float32([-1, np.inf, np.inf])),
    "whole box": box(2, low=0, high=5, dtype=np.int32),
    "mixed": spaces.Dict(b=box(2, low=0, high=1), a=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])),
}


def plays(result, env):
    policy, (observation, _) = load_policy(result), env.reset(seed=0)
    for deterministic in (True, False):
        assert env.action_space.contains(policy.predict(observation, deterministic=deterministic)[0])


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observations_of_every_kind_train(train, name, algo):
    env = partial(toys.Sampled, OBSERVATIONS[name])
    plays(train(env=env, algo=algo, **BRIEF, **ALGOS[algo]), env())


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("name", ACTIONS)
def test_actions_of_every_kind_stay_in_their_space(train, name, algo):
    env = partial(toys.Sampled, actions=ACTIONS[name])
    if algo == "dqn" and name in ("box", "whole box", "mixed"):
        with pytest.raises(UsageError, match="DQN needs discrete actions"):
            train(env=env, algo=algo)
    else:
        plays(train(env=env, algo=algo, **BRIEF, **ALGOS[algo]), env())


TARGETS = {
    "offsets": (spaces.Discrete(4, start=-2), lambda action: action == -1),
    "factored": (spaces.MultiDiscrete([2, 5, 3]), lambda action: np.mean(action == [1, 3, 0])),
    "mixed": (
        spaces.Tuple([spaces.Discrete(3), box(1, low=2, high=6)]),
        lambda action: (action[0] == 2) - abs(action[1][0] - 5) / 4,
    ),
}


@pytest.mark.parametrize(
    ("name", "algo"),
    [("offsets", "impala"), ("offsets", "dqn"), ("factored", "a2c"), ("factored", "dqn"), ("mixed", "ppo")],
)
def test_the_best_action_is_learned(train, name, algo):
    actions, score = TARGETS[name]
    env = partial(toys.Sampled, spaces.Discrete(2, start=5), actions, score, length=1)
    policy = load_policy(train(env=env, algo=algo, steps=8000, envs_per_actor=16, rollout_length=8, lr=5e-3))
    assert score(policy.predict(5)[0]) > 0.93


@pytest.mark.parametrize("algo", ALGOS)
@pytest.mark.parametrize("where", ["observation", "info", "method"])
@pytest.mark.parametrize("sizes", [(2000,), (2, 7, 4)])
def test_no_illegal_action_is_taken(train, sizes, where, algo):
    result = train(env=partial(toys.Masked, sizes, where), algo=algo, **BRIEF, **ALGOS[algo])
    last = metrics(result.run_dir)[-1]
    assert last["learner/skipped_updates"] == 0
    assert algo == "dqn" or 0 < last["loss/entropy"] <= len(sizes) * np.log(3) + 1e-5


@pytest.mark.parametrize("where", ["observation", "info", "method"])
def test_masks_hold_in_worker_processes_and_in_evaluation(train, capsys, where):
    options = {"env": "tests.toys:Masked", "env_kwargs": {"where": where}, "env_backend": "process"}
    result = train(**options, env_workers=2, **BRIEF)
    assert main(["eval", str(result.run_dir), "--episodes", "2"]) == 0
    assert "over 2 episodes" in capsys.readouterr().out


def test_an_empty_mask_is_a_clear_error(train):
    with pytest.raises(RunFailed, match=r"env 0: the action mask allows nothing"):
        train(env=partial(toys.Masked, empty_at=3), **BRIEF)


def test_blackjack_trains_without_wrappers(train):
    reports = []
    train(env="Blackjack-v1", steps=50_000, episode_window=2000, callbacks=reports.append)
    assert reports[-1]["episode/return"] > -0.3  # random play has -0.39


def test_dict_entries_are_matched_by_key():
    class Shuffling(toys.Toy):
        observation_space = spaces.Dict(z=box(1), a=box(1), m=spaces.Dict(y=box(1), b=box(1)))

        def observe(self):
            inner = dict(random.sample([("y", [3.0]), ("b", [4.0])], 2))
            return dict(random.sample([("z", [1.0]), ("a", [2.0]), ("m", inner)], 3))

    (rollout,) = rollouts_of(plan_for(env=Shuffling))
    assert {key: set(array.flat) for key, array in rollout.obs.items()} == {"z": {1}, "a": {2}, "m/y": {3}, "m/b": {4}}


def test_text_in_an_entity_is_left_out_with_one_notice(train, messages):
    env = partial(toys.Sampled, spaces.Sequence(spaces.Dict(mission=spaces.Text(9), state=box(2))))
    plays(train(env=env, **BRIEF), env())
    assert sum("mission" in line for line in messages) == 1


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"observations": spaces.Dict(crowd=spaces.Sequence(spaces.Graph(box(2), None)))}, "crowd.*Graph"),
        ({"actions": spaces.Tuple([spaces.Discrete(2), spaces.Text(5)])}, r"action\[1\].*Text"),
    ],
)
def test_unsupported_spaces_are_refused_by_name(train, tmp_path, settings, named):
    with pytest.raises(UsageError, match=named):
        train(env=partial(toys.Sampled, **settings), steps=1)
    assert not list(tmp_path.iterdir())


def test_a_wrong_shape_is_named(train):
    with pytest.raises(RunFailed, match=r"env 0: observation has shape \(3,\), but its space says \(1,\)"):
        train(env=partial(toys.Faulty, "shape", at=3), **BRIEF)


@pytest.mark.parametrize(
    ("mask", "backend"),
    [
        ([1, 0, 0, 0, 1], "sync"),
        (([1, 0, 0], [0, 1]), "sync"),
        ({"fire": np.int8([0, 1]), "move": np.int8([1, 0, 0])}, "process"),
    ],
)
def test_masks_follow_a_dict_spaces_own_order(train, mask, backend):
    class Ordered(toys.Toy):
        action_space = spaces.Dict([("move", spaces.Discrete(3)), ("fire", spaces.Discrete(2))])

        def info(self):
            return {"action_mask": mask}

        def reward(self, action):
            return float(action == {"move": 0, "fire": 1})

    result = train(env=Ordered, env_backend=backend, **BRIEF)
    assert result.mean_return_100 == 5
    assert load_policy(result).predict([1.0], action_masks=mask)[0] == {"move": 0, "fire": 1}


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"observation_space": spaces.Discrete(5), "observe": lambda self: self.t}, "the final observation is 5"),
        ({"info": lambda self: {"action_mask": [1, 0]} if self.t else {}}, "reset's has none"),
        (
            {"observation_space": image(1), "observe": lambda self: np.float32([0.5])},
            "holds 0.5, but its space says uint8",
        ),
    ],
)
def test_what_would_be_learned_wrongly_is_named(train, parts, named):
    with pytest.raises(RunFailed, match=named):
        train(env=partial(type("Odd", (toys.Toy,), parts), truncates=True), **BRIEF)


def test_a_vector_env_that_hides_its_autoreset_mode_is_named(train):
    with pytest.raises(RunFailed, match="autoreset_mode"):
        train(env=type("Hiding", (toys.Dense,), {"metadata": {}}), **BRIEF)
