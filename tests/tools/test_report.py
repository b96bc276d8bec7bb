import json
import os
import shutil
import subprocess
import sys
import tomllib
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import tomli_w
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from actorlearner import cli
from actorlearner.tools.report import charts, groups, records, tables
from tests.commands import ROOT

OLD = ROOT / "tests" / "fixtures" / "format-1"
MARKUP = "_<img src=x onerror=alert(1)> $\\nosuch$ {{7}} &amp;"


def make(folder, returns=(1, 2), extra=None, summary=None, **settings):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text('{"format": 1, "mode": "train"}')
    (folder / "config.toml").write_text(tomli_w.dumps({"env": "Toy", "algo": "ppo", "seed": 0} | settings))
    rows = [
        {"env_steps": 100 * n, "seconds": n, **({} if value is None else {"episode/return": value}), **(extra or {})}
        for n, value in enumerate(returns, 1)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if summary:
        (folder / "summary.json").write_text(json.dumps(summary))
    return folder


def gathered(*paths):
    return groups.gather([records.read(folder, name) for name, folder in records.find(paths).items()])


def report(out, *runs):
    return cli.main(["report", *map(str, runs), "--out", str(out)])


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.texts.append(data.strip())


def page_of(folder, *runs):
    assert report(folder / "out.html", *(runs or [folder])) == 0
    return Page((folder / "out.html").read_text(encoding="utf-8"))


def test_seeds_are_grouped_and_named_by_what_tells_them_apart(tmp_path):
    make(tmp_path / "a1", lr=0.1, hidden=[8], seed=1)
    make(tmp_path / "a2", lr=0.1, hidden=[8], seed=2, eval_episodes=3, quiet=True, max_seconds=5)
    make(tmp_path / "b1", lr=0.2, hidden=[16], seed=1)
    make(tmp_path / "b2", lr=0.2, hidden=[16], seed=1)
    make(tmp_path / "c", lr=0.2, hidden=[16], env_kwargs={"size": 3})
    found = gathered(tmp_path)
    assert [group.label for group in found] == [
        "ppo, lr=0.1 (2 seeds)",
        "ppo, lr=0.2 (2 runs)",
        "c",
    ]
    assert set(groups.differing(found[:2])) == {"seed", "lr", "hidden", "eval_episodes", "quiet", "max_seconds"}


def test_a_time_limit_that_ends_a_run_tells_it_apart(tmp_path):
    for name, seconds in ("a1", 5), ("a2", 5), ("b1", 50):
        make(tmp_path / name, summary={"stop_reason": "seconds"}, max_seconds=seconds, seed=int(name[1]))
    assert [len(group.runs) for group in gathered(tmp_path)] == [2, 1]


def test_a_run_from_before_an_option_existed_counts_as_having_its_default(train, tmp_path):
    old = shutil.copytree(train(env="CartPole-v1", algo="impala", envs_per_actor=2, steps=1).run_dir, tmp_path / "old")
    options = tomllib.loads((old / "config.toml").read_text())
    del options["tf32"], options["profile_updates"]
    (old / "config.toml").write_text(tomli_w.dumps(options))
    found = gathered(tmp_path)
    assert [group.label for group in found] == ["impala (2 runs)"] and not groups.differing(found)


def test_a_band_spans_the_seeds_and_a_short_run_leaves_it(tmp_path):
    make(tmp_path / "a", [0, 10, 20, 30])
    make(tmp_path / "b", [10, None, 40], seed=1)
    chart = charts.sections(gathered(tmp_path))["Return"][0]
    chart.draw(axes := Figure().subplots())
    thin, thick = axes.lines
    assert thin.get_xydata().tolist() == [[100, 5], [200, 17.5], [300, 30], [400, 30]]
    assert thick.get_ydata().tolist() == [5, 17.5, 30, None]
    corners = {tuple(point) for point in axes.collections[0].get_paths()[0].vertices}
    assert corners == {(100, 0), (100, 10), (200, 10), (200, 25), (300, 20), (300, 40), (400, 30)}


def test_seeds_that_end_at_nearly_the_same_step_end_together():
    _, mean, *_ = groups.band([np.array([[0, 1000], [0, 0]]), np.array([[0, 1001], [8, 8]])])
    assert mean.tolist() == [4, 4, 4]


def test_the_summary_comes_from_the_reports_where_a_run_was_killed(tmp_path):
    test = {"episodes": 5, "mean_return": 50, "interval": [45, 55]}
    ended = {"mean_return_100": 30, "stop_reason": "steps", "bottleneck": "learner", "test": test}
    make(tmp_path / "ended", summary=ended)
    killed = make(tmp_path / "killed", [5, 10, None], {"bottleneck/env": 0.7, "bottleneck/learner": 0.3}, seed=1)
    with (killed / "metrics.jsonl").open("ab") as file:
        file.write(b'[]\n\0\xff\n{"env_steps": 300, "seconds": 3, "episode/return": NaN}\n{"env_steps": 900, "sec')
    runs = gathered(tmp_path)[0].runs
    assert tables.row(runs[:1])["Final test"] == "50.0 [45.0, 55.0]"
    figures = tables.row(runs[1:])
    assert [figures[name] for name in ("Return", "Steps", "Steps/s", "Bottleneck")] == ["10.0", "300", "100", "env"]
    figures = tables.row(runs)
    assert (figures["Return"], figures["Ending"]) == ("20.0 ± 14.1", "step limit (1), unfinished (1)")


def test_an_evaluation_is_drawn_where_its_weights_were_taken(tmp_path):
    with (make(tmp_path / "a") / "metrics.jsonl").open("a") as file:
        for steps, seconds, taken, score in ((300, 3, 50, 7), (400, 9, 350, 8)):
            row = {"env_steps": steps, "seconds": seconds, "eval/env_steps": taken, "eval/return": score}
            file.write(json.dumps(row) + "\n")
    assert gathered(tmp_path)[0].curves("eval/return")[0].T.tolist() == [[50, 0.5, 7], [350, 6, 8]]


def test_a_score_that_only_some_seeds_have_says_so(tmp_path):
    make(tmp_path / "a", summary={"test": {"mean_return": 50}, "train_seconds": 0.3})
    make(tmp_path / "b", summary={"train_seconds": 0.5}, seed=1)
    assert {"50.0 (1 of 2)", "0.4 s"} <= set(tables.row(gathered(tmp_path)[0].runs).values())


def test_the_folder_of_the_output_is_made(tmp_path):
    assert report(tmp_path / "new" / "out.html", make(tmp_path / "a")) == 0
    assert "Return by steps" in Page((tmp_path / "new" / "out.html").read_text(encoding="utf-8")).texts


def test_a_long_file_is_averaged_down(tmp_path):
    run = gathered(make(tmp_path / "a", range(1, 20_001)))[0].runs[0]
    steps, _, values = run.curves["episode/return"]
    assert len(steps) == records.POINTS and values == pytest.approx(steps / 100)
    assert run.last["episode/return"] == 20_000


def test_runs_are_found_once_and_named_apart(tmp_path, monkeypatch):
    for name in ("x/run", "y/run", "y/deeper/10", "y/deeper/9"):
        make(tmp_path / name)
    assert list(records.find([tmp_path, tmp_path / "x" / "run"])) == ["x/run", "deeper/9", "deeper/10", "y/run"]
    monkeypatch.chdir(OLD / "ppo" / "checkpoints")
    assert list(records.find([Path("step-77.pt"), Path("..")])) == ["ppo"]


def test_each_env_has_its_own_returns_and_empty_runs_are_shown(tmp_path):
    make(tmp_path / "a", extra={"eval/return": 3, "bottleneck/env": 1})
    make(tmp_path / "b", [None], env="Other")
    (make(tmp_path / "c", env="Other", lr=1) / "metrics.jsonl").unlink()
    texts = page_of(tmp_path).texts
    assert {"Toy: Return by time", "Toy: Evaluation by steps", "Other: Return by steps"} <= set(texts)
    assert "Share of the time" in texts and "Other: Evaluation by steps" not in texts
    assert texts.count("No episode has ended yet") == 2


def test_old_folders_are_drawn_without_torch(tmp_path):
    script = "import sys; from actorlearner.cli import main; assert main() == 0 and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, "report", OLD, "--out", tmp_path / "out.html"], check=True, cwd=ROOT)
    page = Page((tmp_path / "out.html").read_text(encoding="utf-8"))
    assert {"dqn", "ppo", "14.3", "18.0", "loss/value", "learner/mean_q", "algo"} <= set(page.texts)
    assert "Bottleneck" not in page.texts
    assert page.links and all(link.startswith("#") for link in page.links)


def test_a_resumed_run_is_one_curve(train, tmp_path):
    options = {"env": "CartPole-v1", "envs_per_actor": 4, "report_seconds": 1e-3, "run_dir": tmp_path / "run"}
    train(steps=300, **options)
    train(steps=600, resume_if_exists=True, **options)
    (group,) = gathered(tmp_path)
    steps, seconds, _ = group.curves("loss/total")[0]
    assert steps[0] < 300 and steps[-1] >= 600 and min(*np.diff(steps), *np.diff(seconds)) > 0
    assert tables.row(group.runs)["Ending"] == "step limit"


@pytest.fixture
def awkward(tmp_path):
    make(tmp_path / MARKUP.replace("\\", ""), extra={f"info/{MARKUP}": 1, "info/得分\n": 2}, env=MARKUP)
    make(tmp_path / "plain", env=MARKUP, env_kwargs={MARKUP: "</td></table>"})
    return tmp_path


def check_that_names_are_text(page):
    names = {
        MARKUP,
        MARKUP.replace("\\", ""),
        f"info/{MARKUP}",
        f"env_kwargs.{MARKUP}",
        "</td></table>",
        "info/得分\\n",
    }
    assert names <= set(page.texts)
    assert not {"img", "script"} & set(page.tags) and page.tags.count("svg") == 4


def test_names_stay_text_on_the_page(awkward):
    check_that_names_are_text(page_of(awkward))


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_names_stay_text_in_a_browser(awkward, tmp_path_factory):
    page_of(awkward)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path_factory.mktemp('b')}"]
    shown = subprocess.run([*command, (awkward / "out.html").as_uri()], capture_output=True, check=True, timeout=120)
    check_that_names_are_text(Page(shown.stdout.decode()))


@pytest.mark.filterwarnings("error::UserWarning", "ignore::DeprecationWarning")
def test_names_stay_text_in_the_picture(awkward, monkeypatch):
    drawn, draw = set(), Text.draw
    monkeypatch.setattr(Text, "draw", lambda text, renderer: (drawn.add(text.get_text()), draw(text, renderer)))
    with matplotlib.rc_context({"text.usetex": True}):
        assert report(awkward / "out.PNG", awkward) == 0
    assert {MARKUP, MARKUP.replace("\\", ""), "info/\\u5f97\\u5206\\n"} <= drawn
    with Image.open(awkward / "out.PNG") as picture:
        assert {(0x23, 0x69, 0xBD), (0xE8, 0x71, 0x0A)} <= {rgba[:3] for _, rgba in picture.getcolors(2**24)}


@pytest.mark.parametrize(
    "run, out, message",
    [
        ("run", "out.pdf", "End --out in .html or .png"),
        ("run", "old.html/out.html", "cannot write"),
        ("run", "folder.html", "cannot write"),
        ("missing", "old.html", "there is no"),
        ("folder.html", "old.html", "is no run folder, and holds none"),
        ("old.html", "old.html", "is not in a run folder"),
        ("damaged", "old.html", "config.toml is damaged"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(tmp_path, capsys, run, out, message):
    make(tmp_path / "run", [])
    (make(tmp_path / "damaged") / "config.toml").write_text("env =")
    (tmp_path / "folder.html").mkdir()
    (tmp_path / "old.html").write_text("old")
    before = set(tmp_path.rglob("*"))
    assert report(tmp_path / out, tmp_path / run) == 2
    assert message in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before and (tmp_path / "old.html").read_text() == "old"


def test_a_missing_extra_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert report(tmp_path / "out.html", OLD) == 2
    assert "pip install '.[report]'" in capsys.readouterr().err


def test_a_success_rate_and_a_logged_number_are_drawn_and_no_charts_overlap(tmp_path, monkeypatch):
    extra = {"eval/return": 1, "eval/success_rate": 0.5, "level": 2, "steps_per_second": 9, "loss/total": 1}
    run, saved = make(tmp_path / "run", [1, 2], extra=extra | {"episode/length": 3, "info/a": 1}), []
    save = Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *args, **kwargs: saved.append(self) or save(self, *args, **kwargs)
    )
    assert report(tmp_path / "out.png", run) == 0
    assert {"level", "eval/success_rate"} < {axes.get_title("left") for axes in saved[0].axes}
    assert not any(a.get_position().overlaps(b.get_position()) for a, b in combinations(saved[0].axes, 2))


def test_no_key_that_a_run_writes_itself_counts_as_logged(train):
    run = train(env="CartPole-v1", algo="ppo", steps=256, callbacks=lambda row, run: run.log("my/level", 1)).run_dir
    assert [chart.key for chart in charts.sections(gathered(run))["Logged"]] == ["my/level"]


def test_an_own_option_tells_runs_apart_whatever_its_name_starts_with(tmp_path):
    for seed, size in enumerate([8, 8, 64]):
        make(tmp_path / str(seed), seed=seed, key_size=size, key=f"{seed}.key", eval_env_kwargs={"level": seed})
    assert [len(group.runs) for group in gathered(tmp_path)] == [2, 1]


def test_an_old_run_with_other_algorithms_options_is_pooled_with_its_seeds(tmp_path):
    make(tmp_path / "old", algo="dqn", seed=0, entropy_coef=0.03, target_period=100, input_rules=2)
    make(tmp_path / "new", algo="dqn", seed=1)
    make(tmp_path / "other", algo="dqn", seed=2, target_period=7)
    assert sorted(len(group.runs) for group in gathered(tmp_path)) == [1, 2]
