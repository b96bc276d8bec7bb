"""Sequence observations are padded, masked, and pooled so that order does not matter."""

import runpy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner import RunFailed, load_policy
from actorlearner.data.spaces import Spaces
from actorlearner.tools.export.writing import export
from tests import toys
from tests.commands import ROOT
from tests.envs.test_spaces import BRIEF
from tests.parts import plan_for, rollouts_of, stir
from tests.policy.test_kinds import TWO, policy_for, shown
from tests.toys import box

UNIT = spaces.Dict(kind=spaces.Discrete(3, start=1), at=box(2))
STEER = box(2, low=-9, high=9)


class Crowd(toys.Toy):
    """Shows up to `most` units, and pays for saying whether one of them is of kind 3."""

    def __init__(self, stack=False, most=4):
        super().__init__(length=4, truncates=True)
        self.observation_space = spaces.Dict(units=spaces.Sequence(UNIT, stack=stack), time=box(1))
        self.most = most

    def observe(self):
        self.kinds = self.np_random.integers(1, 4, self.np_random.integers(self.most + 1))
        places = self.np_random.normal(100, 10, (len(self.kinds), 2)).astype(np.float32)
        units = {"kind": self.kinds, "at": places}
        if not self.observation_space["units"].stack:
            units = tuple({"kind": kind, "at": at} for kind, at in zip(self.kinds, places, strict=True))
        return {"units": units, "time": np.float32([self.t])}

    def reward(self, action):
        return float(action == (3 in self.kinds))


@pytest.mark.parametrize(
    ("space", "value", "rows"),
    [
        (spaces.Sequence(box(2), stack=True), np.float32([[1, 2], [3, 4]]), [[1, 2, 1], [3, 4, 1]]),
        (spaces.Sequence(box(2), stack=True), np.zeros((0, 2)), []),
        (spaces.Sequence(box(2)), (), []),
        (spaces.Sequence(TWO), (1,), [[0, 1, 1]]),
        (spaces.Sequence(UNIT), ({"kind": 3, "at": [5, 6]},), [[5, 6, 0, 0, 1, 1]]),
        (spaces.Sequence(spaces.Tuple([TWO, box()])), ((0, 7), (1, 8)), [[1, 0, 7, 1], [0, 1, 8, 1]]),
        (spaces.Sequence(spaces.Tuple([TWO, box()]), stack=True), ([0, 1], [7, 8]), [[1, 0, 7, 1], [0, 1, 8, 1]]),
    ],
)
def test_entities_become_padded_rows(space, value, rows):
    (leaf,) = Spaces.rebuild(Spaces(space, TWO, max_entities=3).describe()).leaves
    assert leaf.check(value).tolist() == rows + [[0] * leaf.shape[1]] * (3 - len(rows))
    assert (leaf.batch_of(value), leaf.batch_of([value] * 2)) == ((), (2,))


def test_neither_order_nor_padding_changes_the_action():
    space, entities = spaces.Sequence(box(3)), np.random.default_rng(0).normal(5, 1, (5, 3))
    short, long = stir(policy_for(space, STEER)), policy_for(space, STEER, max_entities=40)
    shown(short, short.leaves[0].check(entities)[None])
    long.load_state_dict(short.state_dict())
    action = short.predict(entities)[0]
    batch = long.predict([entities[::-1], entities[:4], ()])[0]
    np.testing.assert_allclose(batch[0], action, atol=1e-5)
    assert np.abs(batch[1] - action).max() > 1e-3 and np.isfinite(batch[2]).all()


def test_padding_is_skipped():
    policy, rows = stir(policy_for(spaces.Sequence(box(3)), STEER, max_entities=40)), []
    batches = [[np.eye(3), np.ones((1, 3))], [(), ()]]
    wanted = [policy.predict([*batch, np.ones((40, 3))])[0][:2] for batch in batches]
    policy.network.towers[0].branches[0].encoder.each.register_forward_hook(lambda _, x, y: rows.append(len(y)))
    np.testing.assert_allclose([policy.predict(batch)[0] for batch in batches], wanted, atol=1e-5)
    assert rows == [4, 0]


def test_only_real_entities_are_standardised_and_counted():
    policy, env = policy_for(spaces.Sequence(UNIT)), Crowd()
    padded = np.stack([policy.leaves[0].check(env.reset(seed=seed)[0]["units"]) for seed in range(100)])
    inputs, real = shown(policy, padded), padded[..., -1] == 1
    np.testing.assert_allclose([inputs[real][:, :2].mean(0), inputs[real][:, :2].std(0)], [[0, 0], [1, 1]], atol=1e-3)
    assert (inputs[..., 2:] == padded[..., 2:]).all() and not inputs[~real].any()


def test_every_back_end_gives_the_same_rows():
    def vector(num_envs):
        return gym.vector.SyncVectorEnv([Crowd] * num_envs, autoreset_mode="SameStep")

    options = [
        {"env": Crowd},
        {"env": partial(Crowd, stack=True), "env_backend": "process", "env_workers": 1},
        {"env": vector},
    ]
    first, *others = (rollouts_of(plan_for(**each))[0] for each in options)
    assert first.final_obs["units"].any()
    for other in others:
        torch.testing.assert_close((other.obs, other.final_obs), (first.obs, first.final_obs))


def test_too_many_entities_name_the_option_which_a_resume_may_raise(train):
    run = train(env=Crowd, max_entities=4, **BRIEF).run_dir
    more = BRIEF | {"env": Crowd, "env_kwargs": {"most": 40}, "run_dir": run, "resume_if_exists": True, "steps": 500}
    with pytest.raises(RunFailed, match=r'"units"\] has \d+ entities, but --max-entities is 4'):
        train(**more)
    assert load_policy(train(**more, max_entities=40)).leaves[1].shape == (40, 6)


def test_a_set_is_learned_and_its_export_plays_as_well(train, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    result = train(
        env=Crowd, algo="ppo", steps=8000, max_entities=4, gamma=0, hidden=[16], lr=0.01, epochs=4, threads=1
    )
    export(load_policy(result), tmp_path / "policy.onnx")
    play = partial(
        runpy.run_path(ROOT / "examples/play_onnx.py")["play"], onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    )
    assert [play(Crowd(stack), seed) for stack in (False, True) for seed in range(10)] == [4] * 20
