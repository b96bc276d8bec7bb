from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import msgpack
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from actorlearner.data.rollout import AXES, stack
from actorlearner.launch.policies import first_policy
from actorlearner.transport.rollouts import batch_of, check, from_message, to_message
from actorlearner.transport.wire import BadMessage, decode, encode
from tests import toys
from tests.parts import plan_for, rollouts_of

DTYPES = st.sampled_from(["?", "u1", "i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"])
ARRAYS = arrays(DTYPES, array_shapes(min_dims=0, min_side=0))
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | st.text() | ARRAYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def sample(**options):
    plan = plan_for(**options)
    policy = first_policy(plan)
    return rollouts_of(plan, policy)[0], policy.rollout_spec(
        plan.config.actor.rollout_length, plan.config.actor.envs_per_actor
    )


@pytest.fixture(scope="module")
def small():
    observations = spaces.Dict(view=toys.image(4, 4, 1), kind=spaces.Discrete(3))
    return sample(env=partial(toys.Sampled, observations), transforms=["stack=2"], core="gru", core_size=2)


def arrays_of(rollout):
    return {name: getattr(rollout, name) for name in AXES}


@given(VALUES, st.booleans())
def test_values_come_back_as_they_went(value, compress):
    np.testing.assert_equal(decode(encode(value, compress)), value)


@given(DTYPES, st.integers(0, 400), st.booleans(), st.booleans())
def test_arrays_of_any_size_and_order_come_back_ready_for_torch(dtype, side, transposed, compress):
    array = (np.arange(side * 300) % 7).astype(dtype).reshape(side, 300)
    array = array.T if transposed else array
    back = decode([memoryview(b"." + bytes(frame))[1:] for frame in encode(array, compress)])
    assert back.dtype == array.dtype
    assert np.array_equal(back, array)
    assert back.flags.writeable
    assert back.flags.aligned


def test_declared_types_survive_the_wire_and_floats_are_cast():
    class Mixed(toys.Toy):
        observation_space = spaces.Dict(
            a=toys.image(2),
            b=toys.box(2, low=0, high=1, dtype=bool),
            c=toys.box(2, low=0, high=2**62, dtype=np.int64),
            d=toys.box(2),
        )

        def observe(self):
            return {
                "a": np.uint8([0, 255]),
                "b": np.array([True, False]),
                "c": np.array([1, 2**61 + 1]),
                "d": np.array([0.5, 0.1]),
            }

    rollout, layout = sample(env=Mixed)
    obs = from_message(decode(encode(to_message(rollout, layout))), layout, 0).obs
    assert [obs[key].dtype for key in "abcd"] == [np.uint8, bool, np.int64, np.float32]
    assert obs["c"][0, 0, 1] == 2**61 + 1


@pytest.mark.parametrize("compress", [False, True])
def test_a_rollout_comes_back_whole(small, compress):
    rollout, layout = small
    back = from_message(decode(encode(to_message(rollout, layout, compress), compress)), layout, 0)
    torch.testing.assert_close(arrays_of(back), arrays_of(rollout), atol=0, rtol=0)


@pytest.mark.parametrize("envs", [3, 600, 2048])  # so that all, some and none of the arrays lie in the record
def test_a_batch_from_the_wire_equals_the_stack_of_its_rollouts(envs):
    plan = plan_for(
        env="CartPole-v1", env_kwargs={"max_episode_steps": 13}, envs_per_actor=envs, core="gru", core_size=2
    )
    policy = first_policy(plan)
    spec = policy.rollout_spec(8, envs)
    made = [replace(each, version=number) for number, each in enumerate(rollouts_of(plan, policy, 4))]
    made[1].episodes["info/own"] = made[1].episodes["return"].astype(np.float32)
    assert len({len(each.final_index) for each in made}) > 1
    sent = [decode(encode([to_message(each, spec)])) for each in made]
    batch = batch_of([check(message, {"main": spec}, actor) for actor, message in enumerate(sent)])["main"]
    for actor, each in enumerate(made):
        each.slots = each.slots + actor * envs
        each.episodes = each.episodes and each.episodes | {"slot": each.episodes["slot"] + actor * envs}
    np.testing.assert_equal(vars(batch), vars(stack(made)))
    torch.testing.assert_close(arrays_of(batch), arrays_of(stack(made)), atol=0, rtol=0)
    batch.map(lambda array: np.testing.assert_(array.flags.behaved and array.flags.c_contiguous))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda r: {"reward": r.reward.T}, r"reward as float32 \(4, 8\), not"),
        (lambda r: {"reward": r.reward.view(np.int32)}, "reward as int32"),
        (lambda r: {"log_prob": r.log_prob - np.inf}, "infinity in log_prob"),
        (lambda r: {"state": r.state * np.nan}, "infinity in state"),
        (lambda r: {"valid": (r.valid * np.uint8(2)).view(bool)}, "does not fit"),
        (lambda r: {"actions": {"discrete": r.actions["discrete"] - 2}}, "action outside"),
        (lambda r: {"actions": {"discrete": r.actions["discrete"] + 256}}, "action outside"),
        (lambda r: {"actions": {"discrete": r.actions["discrete"] * 0 + 2}}, "action outside"),
        (lambda r: {"obs": r.obs | {"kind": r.obs["kind"] + 3}}, "outside its space"),
        (lambda r: {"truncated": r.valid, "terminated": ~r.valid}, "lacks a final"),
        (lambda r: {"extras": {"share": r.valid}}, "does not use"),
        (lambda r: {"faults": [1]}, "no text"),
    ],
)
def test_a_rollout_that_the_learner_could_not_use_is_refused_with_the_reason(small, change, problem):
    rollout, layout = small
    message = decode(encode(to_message(replace(rollout, **change(rollout)), layout)))
    with pytest.raises(BadMessage, match=problem):
        from_message(message, layout, 0)


@given(st.data(), st.floats(width=32), st.integers(-(2**63), 2**63 - 1) | st.integers(-1, 2))
def test_one_number_anywhere_is_refused_if_and_only_if_it_is_bad(small, data, number, action):
    rollout, layout = small
    rollout = rollout.map(np.copy)
    floats = data.draw(st.sampled_from([rollout.log_prob, rollout.reward, rollout.state]))
    array, value = data.draw(st.sampled_from([(floats, number), (rollout.actions["discrete"], action)]))
    array.flat[data.draw(st.integers(0, array.size - 1))] = value
    is_good = np.isfinite(value) if array is floats else value in (0, 1)
    with nullcontext() if is_good else pytest.raises(BadMessage):
        from_message(to_message(rollout, layout), layout, 0)


@pytest.mark.parametrize(
    ("columns", "size"),
    [([], 33), ([], 32 * 33), ([("other", "<f8")], 40), ([("info/a", "|O")], 40), ([("slot", "<i8")], 40)],
)
def test_stray_episodes_are_refused(small, columns, size):
    needed = [(name, "<i8") for name in ("step", "slot", "return", "length")]
    message = to_message(*small)
    assert from_message(message | {"columns": msgpack.packb(needed), "episodes": bytes(32)}, small[1], 0).episodes
    with pytest.raises(BadMessage):
        from_message(message | {"columns": msgpack.packb(needed + columns), "episodes": bytes(size)}, small[1], 0)


def test_pong_takes_under_2_kb_a_step():
    pytest.importorskip("ale_py")
    rollout, layout = sample(env="ALE/Pong-v5", rollout_length=16)
    frames = encode(to_message(rollout, layout, frames_once=True), compress=True)
    assert sum(map(len, frames)) / 64 < 2000
    assert np.array_equal(from_message(decode(frames), layout, 0).obs["observation"], rollout.obs["observation"])


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_rollout_is_refused_or_harmless(small, data):
    rollout, layout = small
    frame = bytearray(encode(to_message(rollout, layout, True), True)[0])
    for place in data.draw(st.lists(st.integers(0, len(frame) - 1), min_size=1, max_size=3)):
        frame[place] = data.draw(st.integers(0, 255))
    with suppress(BadMessage):
        back = from_message(decode([frame]), layout, 0)
        assert np.isfinite(back.reward).all()
        assert set(back.actions["discrete"].flat) <= {0, 1}


@given(st.data())
def test_a_truncated_rollout_is_refused(small, data):
    (frame,) = encode(to_message(*small))
    with pytest.raises(BadMessage):
        decode([frame[: data.draw(st.integers(0, len(frame) - 1))]])


@given(st.data(), VALUES)
def test_a_field_of_any_other_shape_is_refused_or_harmless(small, data, value):
    rollout, layout = small
    message = to_message(rollout, layout, True)
    with suppress(BadMessage):
        back = from_message(message | {data.draw(st.sampled_from(sorted(message))): value}, layout, 0)
        torch.testing.assert_close(arrays_of(back), arrays_of(rollout))


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (["|u1", [2**40], 8, 1], "more than"),
        (["|u1", [2**30], 8, 1], "cannot shrink"),
        (["|u1", [2**30], 2**29, 0], "cannot shrink"),
        (["|O", [1], 0, 1], "cannot be decoded"),
        (["<f4", [3], 0, 1], "cannot be decoded"),
        (["<f4", [1], 0, 0], "cannot be decoded"),
        (["<f4", [2], 0, 2], "cannot be decoded"),
        (["|u1", [-1], 0, 1], "not an array"),
        (["|u1", [8], 0, -1], "not an array"),
    ],
)
def test_forged_arrays_are_refused_before_memory_is_taken(body, problem):
    with pytest.raises(BadMessage, match=problem):
        decode([msgpack.packb(msgpack.ExtType(1, msgpack.packb(body))), bytes(8)])


def test_deep_nesting_is_refused():
    with pytest.raises(BadMessage):
        decode([b"\x91" * 100_000 + b"\x01"])
