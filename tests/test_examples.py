import re
import sys

import pytest

from tests.commands import ROOT, summary

EXAMPLES = ROOT / "examples"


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
