"""An exported file acts as the policy does, and needs nothing of ours."""

import runpy
import sys
from functools import partial, reduce
from operator import getitem

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from torch import nn

from actorlearner import RunFailed, UsageError, load_policy
from actorlearner.cli import main
from actorlearner.config.schema import PolicyConfig
from actorlearner.data.spaces import Spaces
from actorlearner.data.spaces.description import walk
from actorlearner.policy import transforms
from actorlearner.policy.blueprint import Blueprint
from actorlearner.policy.policy import Policy
from actorlearner.tools.export import checking, formats
from actorlearner.tools.export.standalone import Standalone
from actorlearner.tools.export.writing import export
from tests import toys
from tests.commands import ROOT
from tests.envs.test_spaces import ACTIONS, BRIEF, OBSERVATIONS
from tests.parts import stir
from tests.policy.test_agreement import SCREEN, prepared
from tests.toys import box, image

onnxruntime = pytest.importorskip("onnxruntime")
slow = partial(pytest.param, marks=pytest.mark.slow)
EXAMPLE = ROOT / "examples" / "play_onnx.py"
PPO = ROOT / "tests" / "fixtures" / "format-1" / "ppo"


class Own(nn.Module):
    def __init__(self, observation_space, num_outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], num_outputs + 1), nn.Dropout())

    def forward(self, x):
        return self.layers(x.flatten(1)).tensor_split([-1], 1)


class Branching(Own):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class BatchBound(Own):
    def forward(self, x):
        return super().forward(x if x.shape[0] < 100 else -x)


class Forgetful(Own):
    def forward(self, x):
        return super().forward(x + np.random.default_rng().normal())


def frozen():
    return nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(1))


SEEN = spaces.Dict(
    view=image(3, 20, 24),
    state=spaces.Tuple([spaces.Discrete(3, start=5), box(2, dtype=np.float64), spaces.MultiBinary(3)]),
    note=spaces.Text(4),
)
SHIFTED = partial(toys.Sampled, box(3), ACTIONS["box"])
EVERY_ACTION = spaces.Dict({"z": box(low=1, high=2, dtype=np.float64), **ACTIONS})
COMBINED = {
    "env": partial(toys.Sampled, SEEN, EVERY_ACTION),
    "transforms": ["crop=1,2,18,20", "grey", "resize=7x9", "stack=3"],
    "core": "lstm",
    "core_layers": 2,
    "core_size": 16,
    "separate_critic": True,
}
SHAPES = {
    "combined": COMBINED,
    "masked dqn": {"env": partial(toys.Masked, (2, 7, 4)), "algo": "dqn", "transforms": ["stack=2"]},
    "sac": {"env": partial(toys.Sampled, box(3), box(2, low=-3, high=5)), "algo": "sac"},
    "own": {"env": SHIFTED, "policy": Own},
    "lstm": {"env": SHIFTED, "core": "lstm"},
    "gru": {"env": SHIFTED, "core": "gru", "core_layers": 3, "separate_critic": True, "activation": "gelu"},
    "mask in the observation": {"env": partial(toys.Masked, (9,), "observation"), "normalise_observations": False},
    "resnet": {"env": partial(SCREEN, ACTIONS["box"]), "encoder": "resnet", "orthogonal_init": False},
    "frozen": {"env": partial(SCREEN, ACTIONS["box"]), "frozen_encoder": frozen},
    "resized floats": {
        "env": partial(toys.Sampled, box(20, 30, 3, low=0, high=1), ACTIONS["box"]),
        "transforms": ["stack=2", "resize=25x11", torch.sqrt, "stack=2"],
    },
    "stacked leaves": {
        "env": partial(toys.Sampled, spaces.Tuple([OBSERVATIONS["discrete"], OBSERVATIONS["multi-binary"], box()])),
        "transforms": ["stack=3"],
    },
    **{name: {"env": partial(toys.Sampled, space, ACTIONS["box"])} for name, space in OBSERVATIONS.items()},
}
QUICK = [("combined", ".onnx"), ("masked dqn", ".pt2"), ("own", ".pt2"), ("sac", ".pt2")]
CASES = [(name, suffix) for name in SHAPES for suffix in formats.FORMATS]


def assert_agrees(policy, path):
    """About 100 raw observations at each batch size, with episodes that start at random."""
    run, rng, known = formats.FORMATS[path.suffix][1](path.read_bytes()), np.random.default_rng(1), policy.spaces
    for count in (1, 7, 300):
        space, state, theirs = batch_space(policy.observation_space, count), None, []
        space.seed(count)
        for _ in range(max(2, 100 // count)):
            obs, fresh, mask = space.sample(), rng.random(count) < 0.1, None
            if known.mask:
                mask = rng.random((count, known.actions.logits)) < 0.5
                mask[:, [choice.stop - 1 for choice in known.actions.choices]] = True
            actions, state = policy.predict(obs, state, fresh, action_masks=mask)
            if state and not theirs:
                theirs = [np.zeros((count, Standalone(policy).state_size), np.float32)]
            for part in theirs:
                part[fresh] = 0
            given = [
                leaf.check(leaf.pick(obs), (count,)) if leaf.is_padded else leaf.pick(obs) for leaf in known.leaves
            ]
            results = run([*given, *([mask] if known.mask else []), *theirs])
            wanted = [reduce(getitem, where, actions) for where, _ in walk(policy.action_space, declared=True)]
            theirs = list(results[len(wanted) :])
            for got, expected in zip(results, wanted, strict=False):
                assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("name", "suffix"), [case if case in QUICK else slow(*case) for case in CASES])
def test_the_file_acts_as_predict_does(tmp_path, name, suffix):
    policy, path = prepared(SHAPES[name])[1], tmp_path / f"policy{suffix}"
    export(policy, path)
    assert list(tmp_path.iterdir()) == [path]
    assert str(ROOT).encode() not in path.read_bytes()
    assert_agrees(policy, path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", formats.FORMATS)
def test_runs_in_bf16_and_with_an_earlier_runs_encoder_export(train, tmp_path, suffix):
    env, path = partial(SCREEN, ACTIONS["box"]), tmp_path / f"policy{suffix}"
    first = train(env=env, precision="bf16", core="gru", **BRIEF)
    for result in (first, train(env=env, frozen_encoder=str(first.run_dir), **BRIEF)):
        assert main(["export", str(result.run_dir), "--out", str(path)]) == 0
        assert_agrees(load_policy(result), path)


@pytest.mark.parametrize("suffix", [".onnx", slow(".pt2")])
def test_a_file_samples_as_its_policy_does_and_gives_no_action_for_bad_input(tmp_path, suffix):
    seen = spaces.Dict(kind=spaces.Discrete(3, start=5), x=box(2, low=-np.inf, high=9))
    action = spaces.Tuple([spaces.Discrete(3), box(1, low=-100, high=100), box(1, low=0, high=255, dtype=np.uint8)])
    config = PolicyConfig(hidden=(4,), core="gru", core_size=4, log_std_init=-3.0)
    policy, path = stir(Policy(Blueprint(config, Spaces(seen, action, "info")))), tmp_path / f"policy{suffix}"
    policy.samples = True
    assert "draws its actions at random" in export(policy, path)
    run, count = formats.FORMATS[suffix][1](path.read_bytes()), 4000
    kind, x, state = np.full(count, 5), np.zeros((count, 2), np.float32), np.zeros((count, 4), np.float32)
    mask = np.tile([True, False, True], (count, 1))
    chances = policy.action_probabilities({"kind": 5, "x": x[0]}, action_masks=mask[0])
    x[0, 1], x[1, 0], kind[2], kind[3], mask[4], state[5, 0] = np.nan, np.inf, 4, 8, False, np.nan
    x[6, 0] = -np.inf  # which its space allows

    choice, real, byte, state = run([kind, x, mask, state])
    assert (choice[:6] == -(2**63)).all() and (byte[:6] == -(2**63)).all()
    assert np.isnan(real[:6]).all() and np.isnan(state[:6]).all()
    assert np.isfinite(real[6:]).all() and np.isfinite(state[6:]).all() and byte[6:].min() >= 0
    assert np.bincount(choice[7:]) / len(choice[7:]) == pytest.approx(chances, abs=0.05)
    assert real[7:].std() == pytest.approx(100 * np.exp(-3), rel=0.1)


SAMPLERS = {
    "categorical": {"env": "CartPole-v1", "algo": "ppo"},
    "gaussian": {"env": SHIFTED, "algo": "ppo"},
    "masked dqn": SHAPES["masked dqn"],
    "sac": SHAPES["sac"],
}


@pytest.mark.parametrize("suffix", [slow(".onnx"), ".pt2"])
@pytest.mark.parametrize("name", ["categorical", *map(slow, list(SAMPLERS)[1:])])
def test_every_head_samples_in_its_file(tmp_path, name, suffix):
    policy, path = prepared(SAMPLERS[name])[1], tmp_path / f"policy{suffix}"
    policy.samples = True
    policy.epsilon.fill_(0.5 * ("dqn" in name))
    export(policy, path)  # which compares the file's draws with those of predict
    inputs = checking.first_inputs(Standalone(policy), 100, np.random.default_rng(0))
    run = formats.FORMATS[suffix][1](path.read_bytes())
    assert (run(inputs)[0] != run(inputs)[0]).any()


def test_a_frame_stack_keeps_the_digits_of_a_clock():
    clock = box(1, low=1.7e9, high=1.7e9 + 10, dtype=np.float64)
    policy = prepared({"env": partial(toys.Sampled, clock, box(1)), "transforms": ["stack=2"]}, size=0.3)[1]
    module, state, actions = Standalone(policy), None, []
    theirs = torch.zeros(1, module.state_size)
    for reading in 1.7e9 + np.array([[[1.0]], [[7.0]], [[4.0]]]):
        wanted, state = policy.predict(reading, state)
        action, theirs = module(torch.tensor(reading), theirs)
        assert action.item() == pytest.approx(wanted.item(), abs=1e-4)
        actions.append(wanted.item())
    assert np.ptp(actions) > 0.01


def test_a_file_that_samples_otherwise_than_predict_is_found_out():
    module = Standalone(prepared({"env": "CartPole-v1"})[1], samples=True)
    checking.compare_draws(module, lambda inputs: [module(*map(torch.tensor, inputs)).numpy()])
    with pytest.raises(RunFailed, match="its action is not drawn as `predict` draws it"):
        checking.compare_draws(module, lambda inputs: [np.zeros(len(inputs[0]), np.int64)])


@pytest.mark.parametrize("size", [(84, 84), (210, 31), (7, 160), (300, 200), (1, 1)])
def test_resizing_by_products_gives_torchs_bytes(size):
    images = torch.randint(256, (2, 210, 160, 3), dtype=torch.uint8)
    resized = transforms._resized_by_products(images.permute(0, 3, 1, 2), size).permute(0, 2, 3, 1)
    assert torch.equal(resized, transforms.resize(images, size))


def test_the_command_describes_its_file_and_plain_torch_runs_it(commands, tmp_path, capfd):
    assert main(["export", str(PPO), "--best", "--out", str(tmp_path / "new" / "policy.pt2")]) == 0
    printed = capfd.readouterr()
    assert not printed.err
    assert "step-77.pt" in printed.out
    assert ["input", "observation", "float32", "[batch,", "4]"] in map(str.split, printed.out.splitlines())
    script = """import sys; sys.modules["actorlearner"] = None
import torch
policy = torch.export.load("new/policy.pt2").module()
print(policy(torch.linspace(-1, 1, 20).view(5, 4), torch.zeros(5, 8))[0].tolist())"""
    wanted = load_policy(PPO).predict(np.linspace(-1, 1, 20).reshape(5, 4))[0]
    assert str(wanted.tolist()) in commands.program(sys.executable, "-c", script).ends()


def played(policy, env, seed):
    (obs, _), state, total, over = env.reset(seed=seed), None, 0.0, False
    while not over:
        action, state = policy.predict(obs, state)
        obs, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    return total


def test_the_example_plays_without_torch(commands, tmp_path):
    policy = prepared({"env": "CartPole-v1", "core": "gru", "core_size": 8, "hidden": [8]})[1]
    export(policy, tmp_path / "policy.onnx")
    for name in ("torch", "actorlearner"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    output = commands.program(sys.executable, EXAMPLE, "policy.onnx", "CartPole-v1", PYTHONPATH=str(tmp_path)).ends()
    for seed in range(3):
        assert f"episode {seed}: return {played(policy, gym.make('CartPole-v1'), seed):g}\n" in output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["combined", "masked dqn", "mask in the observation"])
def test_the_example_takes_nested_spaces_and_masks(tmp_path, name):
    export(prepared(SHAPES[name])[1], tmp_path / "policy.onnx")
    env = SHAPES[name]["env"]()  # it refuses an illegal action
    runpy.run_path(EXAMPLE)["play"](onnxruntime.InferenceSession(tmp_path / "policy.onnx"), env, 0)
    assert env.t == env.length


@pytest.mark.parametrize(
    ("network", "error", "said"),
    [
        (Branching, UsageError, r"test_export.py, line \d+: .*x.sum\(\) > 0"),
        slow(BatchBound, UsageError, "depends on the batch size"),
        (Forgetful, RunFailed, "its action differs"),
    ],
)
def test_a_network_that_cannot_be_traced_leaves_the_old_file(tmp_path, capfd, network, error, said):
    policy, path = prepared({"env": SHIFTED, "policy": network})[1], tmp_path / "policy.pt2"
    path.write_text("old")
    capfd.readouterr()
    with pytest.raises(error, match=said):
        export(policy, path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
    assert capfd.readouterr() == ("", "")


class CallsLen(Own):
    def forward(self, x):
        return super().forward(x.view(len(x), -1))


def test_a_network_that_calls_len_is_told_what_to_write(tmp_path):
    with pytest.raises(UsageError, match=r"x.shape\[0\] in place of len\(x\)"):
        export(prepared(SHAPES["own"] | {"policy": CallsLen})[1], tmp_path / "policy.pt2")
    assert not (tmp_path / "policy.pt2").exists()


def test_bad_input_is_refused(tmp_path, capsys, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    for run, out, said in [
        (PPO, "policy.pt", ".onnx or .pt2"),
        (PPO, "policy.onnx", "`onnx` extra"),
        (PPO, "file/policy.pt2", "cannot write"),
        (tmp_path / "nowhere", "policy.pt2", "no run folder"),
    ]:
        assert main(["export", str(run), "--out", str(tmp_path / out)]) == 2
        assert said in capsys.readouterr().err


@pytest.mark.parametrize(
    ("seen", "options"),
    [
        (box(3), {"core": "lstm", "transforms": ["stack=2"]}),
        (image(12, 12, 3), {}),
        (spaces.Dict(view=image(3, 12, 12), mode=spaces.Discrete(3)), {"core": "gru", "core_size": 8}),
    ],
    ids=["recurrent", "image", "dict"],
)
def test_stable_baselines_evaluates_our_policy(train, seen, options):
    pytest.importorskip("stable_baselines3")
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import DummyVecEnv

    make = partial(toys.Sampled, seen, box(2, low=1, high=3), score=np.sum, length=4)
    policy, envs, env = load_policy(train(env=make, **BRIEF, **options)), DummyVecEnv([make]), make()
    envs.seed(5)
    returns, _ = evaluate_policy(policy, envs, 2, return_episode_rewards=True, warn=False)
    assert returns == pytest.approx([played(policy, env, 5), played(policy, env, None)], abs=1e-5)
    assert 8 <= evaluate_policy(policy, DummyVecEnv([make] * 2), 3, deterministic=False, warn=False)[0] <= 24
