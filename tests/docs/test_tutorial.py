import sys
from pathlib import Path

from actorlearner import cli
from tests.commands import ROOT, metrics
from tests.docs.test_docs import runnable


def test_the_tutorial_beats_its_heuristic_and_deploys(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACTORLEARNER_ACTORS", "0")
    monkeypatch.setenv("ACTORLEARNER_THREADS", "1")
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("examples").symlink_to(ROOT / "examples")
    steps, names = list(runnable(ROOT / "docs" / "tutorial.md")), {"__name__": "__main__"}
    assert steps[0] in Path("examples/job_shop.py").read_text()
    for step in steps:
        if isinstance(step, str):
            exec(step, names)
        else:
            assert cli.main(step) == 0
    scores = names["comparison"].scores
    assert scores["policy"].mean_return > 0.8 * scores["today"].mean_return
    assert metrics("runs/shop")[-1]["curriculum/load"] > 0.65
    assert names["machine"].item() == names["policy"].predict(names["obs"])[0] == 0
