import re
import runpy
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest

from tests.commands import ROOT, metrics, summary

EXAMPLES = ROOT / "examples"


@pytest.fixture
def script(monkeypatch, tmp_path, capsys):
    """Runs an example in this process, and gives what it printed."""

    def run(name, *flags):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *flags])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("example", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_every_example_has_a_test(example):
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))
    assert re.search(rf"""["'/]{example}(\.py|["'])""", tests), f"no test runs examples/{example}.py"


@pytest.mark.parametrize("to", ["console", "mlflow", "wandb"])
def test_the_tracker_is_given_every_report(script, monkeypatch, to):
    """MLflow and W&B are stand-ins."""
    monkeypatch.setenv("ACTORLEARNER_ACTORS", "0")
    monkeypatch.delenv("WANDB_MODE", raising=False)
    monkeypatch.setitem(sys.modules, "mlflow", mlflow := MagicMock())
    monkeypatch.setitem(sys.modules, "wandb", wandb := MagicMock())
    printed = script("tracker.py", f"--to={to}", "--steps=5000")
    rows = metrics(printed.split()[-1])
    assert rows
    for row in rows:
        if to == "console":
            assert f"step {row['env_steps']:,}: return {row.get('episode/return', 'not yet')}" in printed
        else:
            log = mlflow.log_metrics if to == "mlflow" else wandb.init.return_value.__enter__.return_value.log
            log.assert_any_call(row, step=row["env_steps"])
    assert to != "wandb" or wandb.init.call_args.kwargs["mode"] == "offline"


@pytest.mark.parametrize(
    ("name", "said"),
    [("own_env", "it walks right"), ("own_network", "it pushes right"), ("own_algorithm", "stopped by its return")],
)
def test_an_example_learns_and_its_command_runs(commands, tmp_path, name, said):
    path = EXAMPLES / f"{name}.py"
    assert said in commands.program(sys.executable, path).ends()
    (tmp_path / "examples").symlink_to(EXAMPLES)
    commands.run(re.search(r"^actorlearner (.*)", path.read_text(), re.MULTILINE)[1], "--steps=1", "--run-dir=run")
    assert summary(tmp_path / "run")["stop_reason"] == "steps"


def test_a_clone_plays_like_its_expert_and_fine_tuning_betters_it(script):
    untrained, cloned, tuned = map(int, re.findall(r": (\d+)", script("cloning.py")))
    assert untrained < 100 < cloned < tuned


def test_the_numba_game_trains_with_our_own_command(train):
    pytest.importorskip("numba")
    assert train(env=f"{EXAMPLES}/numba_game.py:make", actors=1, envs_per_actor=256, steps=100_000).episodes > 0


def test_the_frozen_resnet_sends_features(train):
    hub = pytest.importorskip("huggingface_hub")
    pytest.importorskip("transformers")
    if not isinstance(hub.try_to_load_from_cache("microsoft/resnet-50", "config.json"), str):
        pytest.skip("microsoft/resnet-50 has not been downloaded; the example does that")
    import actorlearner

    example = EXAMPLES / "frozen_resnet.py"
    result = train(env=f"{example}:Spot", frozen_encoder=f"{example}:ResNet50", envs_per_actor=2, steps=1)
    assert actorlearner.load_policy(result).leaves[0].shape == (2048,)


@pytest.mark.slow
def test_the_frozen_resnet_script_runs_on_a_stand_in(commands, tmp_path):
    (tmp_path / "transformers.py").write_text("""
import types, torch

class ResNetModel(torch.nn.Conv2d):
    from_pretrained = classmethod(lambda cls, name: cls(3, 2048, 1))

    def forward(self, images):
        return types.SimpleNamespace(pooler_output=super().forward(images.mean((2, 3), keepdim=True)))
""")
    variables = {"PYTHONPATH": f"{ROOT}:{tmp_path}", "ACTORLEARNER_THREADS": "1"}
    run = commands.program(sys.executable, EXAMPLES / "frozen_resnet.py", **variables)
    assert re.findall(r"in the (.*): \d+ steps/s", run.ends()) == ["actors", "learner too"]


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_an_mjlab_task_is_learned(train):
    pytest.importorskip("mjlab")
    options = {"algo": "ppo", "envs_per_actor": 64, "rollout_length": 32, "minibatch_size": 256, "lr": 1e-3}
    result = train(env=f"{EXAMPLES}/mjlab_task.py:make", env_backend="tensor", steps=200_000, **options)
    rewards = [row["reward/mean"] for row in metrics(result.run_dir) if "reward/mean" in row]
    assert rewards[-1] > 1.5 * rewards[len(rewards) // 8]


def test_the_dispatching_policy_beats_the_earliest_due_date_in_a_larger_shop_too(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / "dispatch.py"))["main"](steps=25_000, episodes=10)
    costs = {name: np.float64(each) for name, *each in map(str.split, capsys.readouterr().out.splitlines()[-4:])}
    assert (costs["policy"] < costs["earliest_due_date"]).all()


def test_the_clinic_beats_its_rule(monkeypatch, tmp_path):
    pytest.importorskip("simpy")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACTORLEARNER_ACTORS", "0")
    comparison = runpy.run_path(str(EXAMPLES / "simpy_clinic.py"))["main"](steps=30_000)
    assert comparison.difference("policy", "longest queue").mean > 0
