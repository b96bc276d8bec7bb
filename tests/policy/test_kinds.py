"""How a policy understands each kind of observation and action."""

import importlib
import sys
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from actorlearner import UsageError, load_policy
from actorlearner.cli import main
from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.actions import Actions
from actorlearner.policy import inputs
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.frontend import explain
from actorlearner.policy.policy import Policy
from actorlearner.runs import checkpoints
from actorlearner.runs.migrations.decisions import write_decisions
from actorlearner.tools.export.standalone import Standalone
from actorlearner.transport import rollouts, wire
from tests import toys
from tests.commands import ROOT
from tests.envs.test_spaces import BRIEF
from tests.parts import plan_for, rollouts_of, stir
from tests.toys import box, image

TWO = spaces.Discrete(2)
TABLE = box(4, 6, 3)


def policy_for(observation, action=TWO, max_entities=6, **options):
    return Policy(Blueprint(PolicyConfig(**options), Spaces(observation, action, max_entities=max_entities)))


def shown(policy, values):
    """What the encoder gets for `values`, once the normaliser has seen them."""
    (normalise,) = policy.inputs
    values = policy.frontend.prepare(
        {"observation": values}, policy.frontend.blank_stacks(len(values)), np.ones(len(values), bool)
    )[0]["observation"]
    normalise.observe(values[None], np.ones((1, len(values)), bool), lambda sums: sums)
    return normalise(torch.tensor(values)).numpy()


@pytest.mark.parametrize(
    ("space", "options", "said"),
    [
        (TABLE, {}, "table, standardised"),
        (box(4, 6, 3, low=0, high=1), {}, "table, standardised"),
        (box(10, 30, 5, low=0, high=1e7), {}, "table, standardised"),
        (box(40, 60, 5), {}, "table, standardised"),
        (box(100, 64), {}, "table, standardised"),
        (box(10, 10, 4, low=0, high=1), {}, "image, standardised"),
        (box(6, 7, 3, low=0, high=5, dtype=np.int64), {}, "image, standardised"),
        (box(64, 96, 1, low=0), {}, "image, standardised"),
        (box(10, 10, 4, low=0, high=1, dtype=bool), {}, "image, as given"),
        (image(4, 84, 84), {}, "image, centred and scaled by 1/32"),
        (image(4, 84, 84), {"normalise_observations": False}, "image, scaled by 1/255"),
        (box(40, 40, low=0, high=8, dtype=np.uint8), {"normalise_observations": False}, "image, scaled by 1/8"),
        (spaces.MultiBinary(5), {}, "flags, as given"),
        (spaces.Discrete(5), {}, "category, one-hot"),
        (spaces.Sequence(box(2)), {}, "sequence of up to 6 entities, standardised, pooled without order"),
        (TABLE, {"observation_kinds": {"observation": "image"}}, "image, standardised"),
        (image(8, 8, 3), {"observation_kinds": {"observation": "table"}}, "table, standardised"),
        (box(3), {"observation_kinds": {"observation": "raw"}}, "vector, as given"),
        (TABLE, {"encoder": "grid"}, "image, standardised"),
        (TABLE, {"transforms": ("resize=4x4",)}, "image, standardised"),
        (TABLE, {"transforms": ("stack=2",)}, "table, standardised"),
        (TABLE, {"encoder": lambda space: nn.Conv2d(3, 2, 3)}, "image, standardised"),
    ],
)
def test_dtype_bounds_shape_and_options_decide_the_kind(space, options, said):
    policy = policy_for(space, **options)
    assert next(explain(policy.frontend, policy.blueprint)) == f"observation: {said}"
    assert policy.predict(space.sample(**{"mask": (3, None)} if "sequence" in said else {}))[0] in TWO


@pytest.mark.parametrize(
    ("kinds", "said"), [({"view": "image"}, "has observation"), ({"observation": "photo"}, "image, set, table, raw")]
)
def test_a_wrong_override_is_refused(kinds, said):
    with pytest.raises(UsageError, match=said):
        policy_for(TABLE, observation_kinds=kinds)


@pytest.mark.parametrize("kind", ["table", "image"])
def test_columns_of_unlike_scale_all_reach_the_network(kind):
    values = np.random.default_rng(0).normal([50, 1e6, 0], [5, 1e5, 1e-3], (500, 4, 6, 3)).astype(np.float32)
    deviations = shown(policy_for(TABLE, observation_kinds={"observation": kind}), values).std((0, 1, 2))
    assert deviations == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("normalise", [True, False])
def test_a_screen_looks_the_same_whatever_its_declared_range(normalise):
    levels = np.random.default_rng(0).integers(0, 6, (20, 36, 36, 1), np.uint8)
    narrow = policy_for(box(36, 36, 1, low=0, high=5, dtype=np.uint8), normalise_observations=normalise)
    full = policy_for(image(36, 36, 1), normalise_observations=normalise)
    np.testing.assert_allclose(shown(narrow, levels), shown(full, levels * 51), atol=1e-5)
    pixels = (levels * 51).astype(float)
    np.testing.assert_allclose(
        shown(full, levels * 51), (pixels - pixels.mean(0)) / 32 if normalise else pixels / 255, atol=1e-5
    )


def test_flags_are_not_standardised():
    flags = np.eye(50, 4, dtype=np.int8)
    assert (shown(policy_for(spaces.MultiBinary(4)), flags) == flags).all()


def test_the_default_network_does_not_grow_with_the_image():
    def size(*shape, **options):
        return sum(each.numel() for each in policy_for(image(*shape), orthogonal_init=False, **options).parameters())

    assert (
        policy_for(image(84, 84, 3), orthogonal_init=False).network.towers[0].branches[0].encoder.dense[0].in_features
        == 3136
    )
    assert max(size(210, 160, 3), size(600, 600, 3), size(40, 3000, 3)) <= size(96, 96, 3)


def test_infinite_readings_lie_beyond_all_others_and_leave_the_statistics_alone():
    values = np.random.default_rng(0).uniform(20, 30, (1000, 2)).astype(np.float32)
    values[50:, 0] = np.inf
    seen = shown(policy_for(box(2, low=0)), values)
    assert (seen[50:, 0] == 10).all()
    assert (seen[:50, 0].mean(), seen[:50, 0].std()) == pytest.approx((0, 1), abs=1e-3)
    assert shown(policy_for(box(2, low=0), normalise_observations=False), values)[-1, 0] == 1000


class Beams(toys.Toy):
    observation_space = spaces.Box(np.float32([0, 0]), np.float32([np.inf, 9]))

    def __init__(self, reading):
        super().__init__(length=3, truncates=True)
        self.reading = np.float32(reading)

    def observe(self):
        return self.reading if self.t else np.ones(2, np.float32)


@pytest.mark.parametrize(
    ("reading", "allowed"), [([np.inf, 1], True), ([1, np.inf], False), ([-np.inf, 1], False), ([np.nan, 1], False)]
)
def test_only_the_infinities_of_the_space_pass_the_actor_and_the_wire(reading, allowed):
    plan = plan_for(env=partial(Beams, reading))
    policy = Policy(Blueprint(plan.config.policy, plan.spaces))
    (rollout,), spec = rollouts_of(plan, policy), policy.rollout_spec(8, 4)
    assert (rollout.valid.all(), not rollout.faults, np.isinf(rollout.final_obs["observation"]).any()) == (allowed,) * 3
    assert np.isfinite(rollout.log_prob).all()
    rollout.obs["observation"][2, 1] = reading
    message = wire.decode(wire.encode(rollouts.to_message(rollout, spec)))
    if allowed:
        assert rollouts.from_message(message, spec, 0).obs["observation"][2, 1, 0] == np.inf
    else:
        with pytest.raises(wire.BadMessage, match="NaN or an infinity"):
            rollouts.from_message(message, spec, 0)


@pytest.mark.parametrize(
    ("low", "high", "wanted"),
    [
        (-1e-3, 1e-3, [-1e-3, 0, 1e-3]),
        (-5000, 5000, [-5000, 0, 5000]),
        (1e6, 3e6, [1e6, 2e6, 3e6]),
        (2e9, 2e9 + 4, [2e9, 2e9 + 2, 2e9 + 4]),
        *[(-huge, huge, [-1, 0, 1]) for huge in (1e5, 1e6, 1e30, np.finfo(float).max, np.inf)],
        *[(0, huge, [0, 1, 2]) for huge in (1e6, np.inf)],
        (-np.inf, -7, [-9, -8, -7]),
        (-4, 1e8, [-1, 0, 1]),
    ],
)
def test_actions_span_real_bounds_and_ignore_those_that_stand_for_none(low, high, wanted):
    actions = Actions(box(1, low=low, high=high, dtype=np.float64))
    assert actions.for_env({"continuous": np.array([[-1.0], [0], [1]])}).ravel().tolist() == wanted


def test_a_run_and_check_say_what_they_understood(train, messages, capsys):
    seen = spaces.Dict(market=TABLE, open=spaces.MultiBinary(2))
    train(env=partial(toys.Sampled, seen, spaces.Tuple([TWO, box(2, low=-1e6, high=1e6)])), **BRIEF)
    assert [line for line in messages if line.startswith(("observation", "action"))] == [
        'observation["market"]: table, standardised',
        'observation["open"]: flags, as given',
        "action[0]: 1 discrete choice of 2 values",
        "action[1]: 2 continuous values, not scaled, since a bound of 100,000 or more stands for none",
    ]
    assert main(["check", "--env", "Pendulum-v1", "--observation-kinds", "observation=raw"]) == 0
    assert "observation: vector, as given\naction: 1 continuous value, scaled to the bounds" in capsys.readouterr().out


def test_a_policy_keeps_its_decisions_when_loaded_resumed_or_warm_started(train, monkeypatch):
    env = partial(toys.Sampled, TABLE, box(1, low=-1e6, high=1e6))
    with monkeypatch.context() as earlier_rules:
        earlier_rules.setattr(inputs.Image, "claims", lambda leaf: True)
        earlier_rules.setattr("actorlearner.data.spaces.actions.HUGE", 1e9)
        run = train(env=env, **BRIEF).run_dir
    more = BRIEF | {"steps": 2 * BRIEF["steps"]}
    for result in (train(env=env, warm_start=run, **BRIEF), train(env=env, run_dir=run, resume_if_exists=True, **more)):
        policy = load_policy(result)
        assert policy.leaves[0].axes and policy.spaces.actions.affine[()][1] == 1e6


def test_a_warm_start_decides_anew_what_the_env_or_the_options_change():
    earlier = policy_for(TABLE, box(1, low=-1, high=1)).blueprint
    config = PolicyConfig(observation_kinds={"observation": "raw"})
    policy = Policy(earlier.carried_over(config, Spaces(TABLE, box(1, low=-5, high=5))))
    assert (policy.specs[0].explain(), policy.spaces.actions.affine[()][1]) == ("table, as given", 5)


def migrated(space, rules, action=TWO, origin=None, **options):
    """The blueprint of a checkpoint that has numbered rules, and no decisions."""
    described = Blueprint(PolicyConfig(**options), Spaces(space, action, max_entities=6), origin).describe()
    del described["decisions"]
    described["options"]["input_rules"] = rules
    write_decisions({"options": {}, "policies": {"main": {"blueprint": described, "weights": {}}}})
    return Blueprint.rebuild(described)


@pytest.mark.parametrize(
    ("space", "options", "first", "second"),
    [
        (TABLE, {}, "image, standardised", "table, standardised"),
        (TABLE, {"encoder": "grid"}, "image, standardised", "image, standardised"),
        (spaces.MultiBinary(5), {}, "vector, standardised", "flags, as given"),
        (TWO, {}, "category, one-hot", "category, one-hot"),
        (TWO, {"observation_kinds": {"observation": "table"}}, "vector, standardised", "flags, as given"),
        (image(8, 8, 3), {"normalise_observations": False}, "image, as given", "image, scaled by 1/255"),
        (image(40, 40, 3), {"observation_kinds": {"observation": "raw"}}, "image, scaled by 1/255", "image, as given"),
        (
            box(20, 20, low=0, high=8, dtype=np.uint8),
            {"normalise_observations": False, "transforms": ("resize=40",)},
            "image, scaled by 1/255",
            "image, scaled by 1/8",
        ),
    ],
)
def test_old_checkpoints_get_the_decisions_of_their_rules(space, options, first, second):
    policies = [Policy(migrated(space, rules, orthogonal_init=False, **options)) for rules in (1, 2)]
    assert [policy.specs[0].explain() for policy in policies] == [first, second]


def bright(images):
    return images > 127


@pytest.mark.parametrize("later", [(), ("resize=8",)])
def test_a_transforms_image_of_bools_is_given_as_it_is_unless_the_policy_was_trained_otherwise(later):
    space = image(16, 16, 3)
    options = {"transforms": (f"{__name__}:bright", *later), "normalise_observations": False}
    new = Blueprint(PolicyConfig(**options), Spaces(space, TWO))
    for blueprint, expected in ((new, 1), (migrated(space, 2, **options), 1 / 255)):
        policy = Policy(Blueprint.rebuild(blueprint.describe()))
        obs, _ = policy.frontend.prepare({"observation": torch.full((1, 16, 16, 3), 200, dtype=torch.uint8)}, (), None)
        assert policy.normalised(obs)["observation"].numpy() == pytest.approx(expected)


def test_the_first_rules_live_on_in_old_actions_and_frozen_encoders():
    action = spaces.Box(np.float32([-1e6, 0]), np.float32([1e6, np.inf]))
    assert migrated(TABLE, 1, action).decisions["actions"]["half_range"] == [1e6, 1]
    assert [migrated(TABLE, rules, action).decisions["actions"]["centre"] for rules in (1, 2)] == [[0, 0], [0, 1]]
    for rules, divisor, inputs_of_dense in ((1, 255, 64 * 9 * 9), (2, 8, 64 * 5 * 5)):
        options = {"input_rules": rules, "orthogonal_init": False}
        origin = {"options": options, "encoder": "nature", "shape": [100, 100, 1], "alone": True}
        screen = box(100, 100, low=0, high=8, dtype=np.uint8)
        frozen = Policy(migrated(screen, 2, origin=origin, frozen_encoder="runs/earlier")).frontend.frozen
        assert (frozen.input.factor, frozen.branch.encoder.dense[0].in_features) == (1 / divisor, inputs_of_dense)


def test_statistics_of_the_first_release_keep_their_floor():
    weights = checkpoints.newest(ROOT / "tests/fixtures/format-1/ppo")[1]["policies"]["main"]["weights"]
    assert weights["inputs.0._extra_state"]["least_variance"] == 1e-8


SERIES = """
from dataclasses import dataclass

from torch import nn

from actorlearner.policy.inputs.base import InputSpec


@dataclass(frozen=True)
class Series(InputSpec):
    window: int = 3

    @classmethod
    def claims(cls, leaf):
        return leaf.key == "prices"

    def encoder(self, choice, config):
        channels, length = self.shape
        encoder = nn.Sequential(nn.Conv1d(channels, 4, self.window), nn.ReLU(), nn.Flatten())
        encoder.features = 4 * (length - self.window + 1)
        return encoder
"""


@pytest.fixture
def series(tmp_path, monkeypatch):
    """Has the package of kinds hold one more file."""
    (folder := tmp_path / "kinds").mkdir()
    (folder / "series.py").write_text(SERIES)
    monkeypatch.setattr(inputs, "__path__", [*inputs.__path__, str(folder)])
    inputs.kinds.cache_clear()
    yield
    inputs.kinds.cache_clear()
    del sys.modules[f"{inputs.__name__}.series"]


def test_a_kind_may_have_two_words_a_norm_and_a_number_of_numpys(series, tmp_path):
    text = SERIES.replace("class Series", "class LogCounts").replace('"prices"', '"counts"')
    text = text.replace("nn.ReLU()", "nn.GroupNorm(1, 4)").replace("int = 3", "int = __import__('numpy').int64(3)")
    (tmp_path / "kinds/log_counts.py").write_text(text)
    importlib.invalidate_caches()
    decided = policy_for(spaces.Dict(counts=box(2, 9))).blueprint.decisions["inputs"]["counts"]
    assert (decided["kind"], type(decided["window"])) == ("log_counts", int)


def test_a_new_kind_is_one_new_file(series, train, messages):
    seen = spaces.Dict(prices=box(2, 9), cash=box(1))
    first = stir(policy_for(seen))
    run = train(env=partial(toys.Sampled, seen, TWO), warm_start=first, **BRIEF | {"actors": 0})
    assert 'observation["prices"]: series, standardised' in messages
    policy = load_policy(run)
    assert policy.blueprint.decisions["inputs"]["prices"]["window"] == 3
    before, after = (each.network.towers[0].branches[0].encoder[0].weight for each in (first, policy))
    assert 0 < (after - before).abs().max() < 0.1
    assert policy.predict(seen.sample())[0] in TWO


@pytest.mark.parametrize("fast", [True, False])
def test_infinite_readings_give_finite_gradients_and_export(train, fast):
    rows = []
    result = train(env=partial(Beams, [np.inf, 1]), fast=fast, callbacks=[rows.append], **BRIEF)
    assert rows[-1]["learner/gradient_norm"] > 0 and not rows[-1].get("learner/skipped_updates")
    policy = stir(policy_for(Beams.observation_space, box(1), normalise_observations=fast))
    policy = load_policy(result) if fast else policy
    reading = np.float32([[np.inf, 1]])
    np.testing.assert_allclose(
        Standalone(policy)(torch.tensor(reading)).detach(), policy.predict(reading)[0], atol=1e-5
    )
