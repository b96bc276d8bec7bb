import gymnasium as gym

from actorlearner.cli.eval import _table
from actorlearner.runs.evaluation.score import Score
from actorlearner.tools.report.tables import _scores
from tests import toys
from tests.faults.test_folder import SHORT


def tiny():
    return gym.wrappers.TransformReward(toys.Toy(length=1), lambda reward: 1e-7)


def test_a_run_prints_a_tiny_return_with_its_digits(train, messages):
    train(**SHORT | {"env": tiny}, steps=64)
    assert all(any(f"{start} 1e-07" in line for line in messages) for start in ("  return", "steps/s, mean return"))


def test_eval_and_report_print_a_tiny_return_with_its_digits():
    score = Score([1e-7, 1e-7], [1, 1])
    row = {"checkpoint": "", "env_steps": 1, **score.describe()}
    assert "mean return 1e-07 over 2 episodes (95% interval 1e-07 to 1e-07" in str(score)
    assert _table([row], row).count("1e-07") == 3
    assert _scores(1e-7, 0.5) == ["1e-07", "0.50"]
