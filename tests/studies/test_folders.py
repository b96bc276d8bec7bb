from actorlearner.runs.seeds import seed_runs


def test_a_folder_of_seeds_lists_its_runs_in_order(tmp_path):
    for name in ("seed-10", "seed-2", "seed-2-continued", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "run.json").write_text("{}")
    (tmp_path / "seed-3").mkdir()  # it has not begun
    assert list(seed_runs(tmp_path).items()) == [(2, tmp_path / "seed-2"), (10, tmp_path / "seed-10")]
    assert not any(map(seed_runs, (tmp_path / "seed-2", tmp_path / "seed-2/run.json", tmp_path / "absent")))
