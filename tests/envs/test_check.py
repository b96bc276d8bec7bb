import pytest

from actorlearner.cli import main


def test_a_good_env_is_described_and_timed(capsys):
    assert main(["check", "--env", "CartPole-v1"]) == 0
    said = capsys.readouterr().out
    assert all(part in said for part in ("Discrete(2)", "NEXT_STEP", "steps/s", "random play", "no problems"))


@pytest.mark.parametrize(
    ("fault", "named"),
    [("numbers", "observation holds inf"), ("shape", "has shape (3,)"), ("raise", "the simulator broke")],
)
def test_faults_are_named(commands, fault, named):
    assert named in commands.run(f"check --env tests.toys:Faulty --env-kwargs fault={fault} at=3", status=1)
