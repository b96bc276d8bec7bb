"""Inputs mean the same whatever their unit and offset, and steady readings are not blown up."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces

from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces import Spaces
from actorlearner.fast.native_inputs import NativeInputs
from actorlearner.launch.policies import first_policy
from actorlearner.policy import inputs
from actorlearner.policy.weights import synced_weights
from actorlearner.tools.export.formats import FORMATS
from actorlearner.tools.export.writing import export
from tests import toys
from tests.parts import plan_for

SMALL = np.random.default_rng(0).integers(0, 10, (256, 2))
STANDARD = (SMALL - SMALL.mean(0)) / SMALL.std(0)
DISGUISES = [
    (np.float64, 1e-8, 0),
    (np.float32, 1e-12, 0),
    (np.float64, 1, 1.7e9),
    (np.float64, 1e-8, 230),
    (np.float64, 1, -1.7e12),
    (np.int64, 1, 1_700_000_000_000),
    (np.int32, 1, 1_700_000_000),
    (np.uint32, 1, 4_000_000_000),
]


def unbounded(dtype, shape=(2,)):
    limits = (-np.inf, np.inf) if np.dtype(dtype).kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return spaces.Box(*limits, shape, dtype)


def normaliser(space):
    return inputs.decide(Spaces(space, spaces.Discrete(2), max_entities=256).leaves, PolicyConfig())[0].normaliser()


def show(normalise, rows, batches=1):
    for _ in range(batches):
        normalise.observe(rows[None], np.ones((1, len(rows)), bool), lambda sums: sums)
    return normalise


def seen(normalise, rows):
    return normalise(torch.from_numpy(rows)).numpy()


def gauges(value, dtype=np.float64):
    return np.stack([SMALL[:, 0], np.broadcast_to(value, len(SMALL))], 1).astype(dtype)


@pytest.mark.parametrize(("dtype", "unit", "offset"), DISGUISES)
def test_the_unit_and_the_offset_do_not_matter(dtype, unit, offset):
    rows = (SMALL * unit + offset).astype(dtype)
    plan = plan_for(env=partial(toys.Sampled, unbounded(dtype)))
    learner, actor, loaded = (first_policy(plan) for _ in range(3))
    show(learner.inputs[0], rows, 3)
    synced_weights(actor).load(synced_weights(learner).snapshot()())
    loaded.load_state_dict(learner.state_dict())
    for policy in (learner, actor, loaded):
        np.testing.assert_allclose(seen(policy.inputs[0], rows), STANDARD, atol=1e-4)
    (native := NativeInputs(actor)).refresh()
    given = native.rows({"observation": rows}, (len(rows),))
    np.testing.assert_allclose(
        (given - actor.inputs[0].mean.numpy()) * actor.inputs[0].scale.numpy(), STANDARD, atol=1e-4
    )


def test_a_clock_in_a_sequence_keeps_its_digits():
    space = spaces.Sequence(unbounded(np.float64), stack=True)
    padded = Spaces(space, spaces.Discrete(2), max_entities=256).leaves[0].check(SMALL + 1.7e9)[None]
    found = seen(show(normaliser(space), padded), padded)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found[0, :, :2], STANDARD, atol=1e-4)


def test_ranks_with_and_without_rows_agree_on_a_clock():
    with_rows, without = normaliser(unbounded(np.float64)), normaliser(unbounded(np.float64))
    for value in (230.0, 230.5):
        sent, rows = [], gauges(value) + 1.7e9
        with_rows.observe(rows[None], np.ones((1, 256), bool), lambda sums, sent=sent: sent.append(sums) or sums)
        without.observe(rows[None], np.zeros((1, 256), bool), lambda sums, sent=sent: sums + sent.pop(0))
        assert not sent
    np.testing.assert_array_equal(seen(without, rows), seen(with_rows, rows))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize("steady", [0, 0.1, 230.1, 1.7e9])
def test_a_reading_that_never_changed_is_ignored(dtype, steady):
    normalise = show(normaliser(unbounded(dtype)), gauges(steady, dtype), 5)
    np.testing.assert_allclose(seen(normalise, gauges(steady * 1.1 + 3, dtype)), STANDARD * [1, 0], atol=1e-5)


def test_rounding_is_no_change_but_an_infinity_is():
    jitter = np.where(SMALL[:, 1] > 4, np.float32(230), np.nextafter(np.float32(230), np.float32(231)))
    normalise = show(normaliser(unbounded(np.float32)), gauges(jitter, np.float32), 5)
    assert seen(normalise, np.float32([[0, 230.5], [0, np.inf]]))[:, 1] == pytest.approx([0, 10])


def test_a_steady_channel_of_an_image_is_ignored():
    images = np.random.default_rng(0).random((8, 8, 8, 2), np.float32) * np.float32([1, 0])
    found = seen(show(normaliser(spaces.Box(0, 1, (8, 8, 2))), images), images + np.float32([0, 0.5]))
    assert found[..., 0].std() == pytest.approx(1, abs=0.01)
    assert np.abs(found[..., 1]).max() < 1e-6


def test_a_reading_that_starts_to_change_fades_in_also_over_a_resume():
    normalise, sizes = show(normaliser(unbounded(np.float64)), gauges(230), 100), []
    for _ in range(100):
        state, normalise = normalise.state_dict(), normaliser(unbounded(np.float64))
        normalise.load_state_dict(state)
        sizes.append(seen(show(normalise, gauges(230.5)), gauges(230.5))[0, 1])
    assert sizes[0] < 0.5
    assert max(sizes) < 2.01
    assert sizes[-1] == pytest.approx(1)


@pytest.mark.parametrize(("batches", "size"), [(1, 1), (4, 4), (50, 10)])
def test_a_rare_change_grows_as_it_becomes_familiar(batches, size):
    normalise = show(normaliser(unbounded(np.float64)), gauges(230), 10)
    show(show(normalise, gauges([230.5] + [230] * 255), batches), gauges(230), 50)
    assert seen(normalise, gauges(230.5))[0, 1] == pytest.approx(size, rel=0.01)


def test_new_cells_of_a_sparse_board_count_at_once_while_new_ones_turn_up():
    cells = np.eye(4, dtype=np.float32)
    normalise = show(normaliser(spaces.Box(0, 1, (4,))), cells[[0, 1] * 128], 10)
    assert seen(normalise, cells).diagonal() == pytest.approx([1, 1, 0, 0], abs=1e-6)
    show(normalise, cells[[0, 1] * 127 + [2]])
    assert seen(normalise, cells).diagonal()[2:] == pytest.approx([10, 10])
    show(normalise, cells[[0, 1] * 128], 10)
    assert seen(normalise, cells).diagonal()[2:] == pytest.approx([10, 0], abs=1e-6)


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=pytest.mark.slow)])
def test_predict_and_exports_read_a_clock_and_ignore_a_steady_reading(tmp_path, suffix):
    space = spaces.Tuple([unbounded(np.float64), unbounded(np.int64)])
    plan, path = plan_for(env=partial(toys.Sampled, space, toys.box(1)), orthogonal_init=False), tmp_path / f"p{suffix}"
    plain, shifted, offset = first_policy(plan), first_policy(plan), 1_700_000_000
    shifted.load_state_dict(plain.state_dict())
    for policy, origin in ((plain, 0), (shifted, offset)):
        for normalise, dtype in zip(policy.inputs, (np.float64, np.int64), strict=True):
            show(normalise, gauges(230, dtype) + origin)
    wanted = plain.predict((gauges(230), gauges(230, np.int64)))[0]
    assert wanted.std() > 1e-3
    given = gauges(231) + offset, gauges(231, np.int64) + offset
    np.testing.assert_allclose(shifted.predict(given)[0], wanted, atol=1e-6)
    export(shifted, path)
    np.testing.assert_allclose(FORMATS[suffix][1](path.read_bytes())(list(given))[0], wanted, atol=1e-6)


def test_a_sample_of_a_large_batch_sees_every_agent():
    rows = np.tile(np.eye(3, 1024, dtype=np.float32), (256, 1))
    assert show(normaliser(unbounded(np.float32, (1024,))), rows).mean[:3].tolist() == pytest.approx(
        [1 / 3] * 3, abs=0.02
    )


def test_statistics_that_were_saved_with_a_floor_keep_their_scale():
    rows, normalise = SMALL * 1e-5, normaliser(unbounded(np.float64))
    moments = {"count": 256.0, "mean": rows.mean(0).tobytes(), "variance": rows.var(0).tobytes()}
    mean = torch.tensor(rows.mean(0)).float()
    floor = {"least_variance": 1e-8}
    normalise.load_state_dict({"mean": mean, "scale": torch.full((2,), 1e4), "_extra_state": moments | floor})
    before = seen(normalise, rows)
    np.testing.assert_array_equal(before, (rows.astype(np.float32) - mean.numpy()) * np.float32(1e4))
    np.testing.assert_allclose(seen(show(normalise, rows), rows), before, atol=1e-6)
