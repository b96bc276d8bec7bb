import json
import os
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageGrab, ImageSequence

import actorlearner
from actorlearner.cli import main
from actorlearner.runs import checkpoints
from actorlearner.runs.evaluation.score import Score
from tests.commands import ROOT
from tests.evaluation.drawn import Drawn

CARTPOLE = ROOT / "tests/fixtures/format-1/ppo"
DRAWN = "tests.evaluation.drawn:"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    small = {"actors": 0, "envs_per_actor": 4, "rollout_length": 8, "steps": 96, "checkpoint_epoch": 32}
    return actorlearner.train(env="tests.toys:Toy", run_dir=tmp_path_factory.mktemp("a") / "run", **small).run_dir


@pytest.fixture
def score(run, capsys):
    def scored(line, *more, run=run):
        capsys.readouterr()
        assert main(["eval", str(run), "--json", *line.split(), *map(str, more)]) == 0
        return json.loads(capsys.readouterr().out)

    return scored


def test_short_episodes_are_not_favoured(score):
    found = score(f"--env {DRAWN}Uneven --episodes 301 --envs 200")
    assert found["episodes"] == len(found["returns"]) == 301
    assert found["mean_return"] == pytest.approx(20.5, abs=4)
    assert found["interval"][0] < found["mean_return"] < found["interval"][1]


@pytest.mark.parametrize("how", ["", "--stochastic"])
def test_a_seed_gives_the_same_episodes(score, how):
    first, again, other = (score(f"--seed {seed} {how}", run=CARTPOLE) for seed in (1, 1, 2))
    assert first["returns"] == again["returns"] != other["returns"]
    assert first["returns"] == first["lengths"]  # a vector env's filler steps are not counted


@pytest.mark.parametrize(("count", "student"), [(2, 12.7062), (6, 2.5706), (20, 2.0930), (1001, 1.9623)])
def test_the_interval_is_students(count, student):
    low, high = Score(returns := list(map(float, range(count)))).interval
    assert (high - low) / 2 / (np.std(returns, ddof=1) / count**0.5) == pytest.approx(student, abs=1e-3)
    assert Score([1.0]).interval is None


def test_endless_episodes_are_capped_and_counted(score, messages):
    found = score(f"--env {DRAWN}Uneven --env-kwargs long=1000000000 --episodes 21 --envs 4 --max-episode-steps 25")
    assert found["episodes"] == 21 and set(found["returns"]) == {1, 25}
    assert found["capped"] == found["returns"].count(25)
    assert "capped at 25 steps" in messages[-1]
    assert score("--max-episode-steps 5")["capped"] == 0  # they end at just that step
    assert score("--max-episode-steps 3 --episodes 11", run=CARTPOLE)["returns"] == [3] * 11


def test_keywords_are_changed_or_all_dropped(train, score):
    run = train(env=f"{DRAWN}Uneven", env_kwargs={"long": 3}, actors=0, envs_per_actor=4, rollout_length=8, steps=32)
    assert set(score("--env-kwargs long=5", run=run.run_dir)["returns"]) == {1, 5}
    assert set(score("--env-kwargs", run=run.run_dir)["returns"]) == {1, 40}


def test_all_marks_the_best_and_passes_over_a_damaged_checkpoint(run, score, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "run")
    for step, path in checkpoints.listed(copy).items():
        state = checkpoints.read(path)
        state["policies"]["main"]["weights"]["network.output.bias"][int(step == 64)] = 1e3
        checkpoints.write(path, state | {"kept": {"best": {"step": 64}, "chosen": None}})
    paid = "--env tests.toys:Slow --env-kwargs seconds=0 --episodes 2"  # for action 1
    found = score(f"--all {paid}", run=copy)
    rows = [(row["env_steps"], row["mean_return"], row["best"]) for row in found["checkpoints"]]
    assert rows == [(32, 0, False), (64, 5, True), (96, 0, False)]
    assert found["mean_return"] == score(f"--best {paid}", run=copy)["mean_return"] == 5
    checkpoints.listed(copy)[32].write_bytes(b"cut short")
    assert main(["eval", str(copy), "--all", *paid.split()]) == 0
    assert ["best" in line for line in capsys.readouterr().out.splitlines()] == [False, True, False]


@pytest.mark.parametrize("env", ["Drawn", "Drawn-v0", "asked", "vector"])
def test_a_gif_has_each_frame_of_each_episode(score, tmp_path, env):
    score(f"--env {DRAWN}{env} --episodes 2 --video", tmp_path / "a.gif")
    with Image.open(tmp_path / "a.gif") as film:
        assert (film.size, film.info["duration"]) == ((47, 33), 40)
        reds = [frame.convert("RGB").getpixel((5, 5))[0] for frame in ImageSequence.Iterator(film)]
    assert reds == ([0, 40, 80, 120, 160, 200] * 2)[: 11 if env == "vector" else 12]


def test_an_mp4_is_padded_to_even_sides(score, tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    score(f"--env {DRAWN}Drawn --episodes 2 --video", tmp_path / "new" / "a.mp4")
    about, *frames = ffmpeg.read_frames(str(tmp_path / "new" / "a.mp4"))
    assert (about["size"], about["fps"]) == ((48, 34), 25)
    assert [frame[0] for frame in frames] == pytest.approx([0, 40, 80, 120, 160, 200] * 2, abs=6)


@pytest.mark.slow
def test_atari_is_filmed_in_colour(train, score, tmp_path):
    pytest.importorskip("ale_py")
    run = train(env="ALE/Pong-v5", envs_per_actor=2, rollout_length=4, steps=8).run_dir
    score("--episodes 1 --max-episode-steps 20 --video", tmp_path / "a.gif", run=run)
    with Image.open(tmp_path / "a.gif") as film:
        assert (film.size, film.n_frames) == ((160, 210), 20)


@pytest.mark.parametrize(
    ("line", "words"),
    [("--video a.gif", "cannot draw"), ("--video a.avi", ".mp4 or .gif"), ("--all --best", "Drop either")],
)
def test_a_refusal_leaves_an_older_video_whole(run, tmp_path, monkeypatch, capsys, line, words):
    (tmp_path / "a.gif").write_text("older")
    monkeypatch.chdir(tmp_path)
    assert main(["eval", str(run), *line.split()]) == 2
    assert words in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.gif": "older"}


@pytest.mark.skipif(not shutil.which("Xvfb"), reason="needs Xvfb")
def test_render_opens_a_window_or_says_that_there_is_no_display(run, monkeypatch, capsys):
    pytest.importorskip("pygame")
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    words = ["eval", str(run), "--env", f"{DRAWN}Drawn", "--episodes", "1", "--render"]
    assert main(words) == 2
    assert "needs a display" in capsys.readouterr().err

    seen = []

    def look(env, action):
        screen = ImageGrab.grab(xdisplay=os.environ["DISPLAY"])
        seen.append(screen.getpixel((screen.width // 2, screen.height // 2)))
        return 0.0

    monkeypatch.setattr(Drawn, "reward", look)
    with subprocess.Popen(
        ["Xvfb", "-displayfd", "1", "-noreset", "-nolisten", "tcp"], stdout=subprocess.PIPE
    ) as server:
        try:
            monkeypatch.setenv("DISPLAY", f":{os.fsdecode(server.stdout.readline()).strip()}")
            assert main(words) == 0
        finally:
            server.terminate()
    assert seen == [(red, 0, 200) for red in range(0, 200, 40)]
