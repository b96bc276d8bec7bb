"""A live run's folder is moved or deleted, and another run starts under its name."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from actorlearner import load_policy
from actorlearner.cli import main
from actorlearner.runs.folder import Folder
from tests import toys
from tests.commands import summary

SHORT = {"env": toys.Toy, "envs_per_actor": 2, "rollout_length": 4, "report_seconds": 1e-6, "hidden": [4]}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("remove", "home"),
    [(lambda run: run.rename(run.with_name("old")), "old"), (shutil.rmtree, "run-continued")],
    ids=["moved", "deleted"],
)
def test_a_run_leaves_its_successor_alone_and_saves_where_it_says(train, tmp_path, messages, remove, home):
    run, other = tmp_path / "run", train(steps=16, **SHORT).run_dir
    theirs = {}

    def replace_folder(report):
        if not theirs:
            remove(run)
            theirs.update(contents(other.rename(run)))

    result = train(run_dir=run, steps=80, profile=True, callbacks=[replace_folder], **SHORT)
    assert contents(run) == theirs
    assert result.run_dir == tmp_path / home
    assert sum(f"goes on in {result.run_dir}" in line for line in messages) == 1
    assert not any("Full profiles" in line for line in messages)
    assert summary(result.run_dir)["env_steps"] == 80
    assert '"env_steps": 80' in (result.run_dir / "metrics.jsonl").read_text()
    assert load_policy(result).predict(toys.Toy().reset()[0])[0] in toys.Toy().action_space
    assert main(["resume", str(result.run_dir), "--steps", "96"]) == 0


def test_a_relative_folder_stays_put_when_the_working_directory_changes(tmp_path, monkeypatch, messages):
    monkeypatch.chdir(tmp_path)
    with closing(Folder(Path("run"))) as folder:
        folder.begin("train", "", 0)
        assert folder.path == Path("run")
        os.chdir("run/checkpoints")
        assert folder.path == tmp_path / "run"
    assert not messages


def test_a_folder_that_replaces_a_deleted_one_lists_the_processes(tmp_path):
    with closing(Folder(tmp_path / "run")) as folder:
        folder.begin("train", "", 0)
        folder.write("processes.json", {"learner": 7})
        shutil.rmtree(folder.path)
        assert '"learner": 7' in (folder.path / "processes.json").read_text()
