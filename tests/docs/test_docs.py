"""The docs are true: links lead somewhere, every command parses, and those that one machine can run do run."""

import glob
import re
import runpy
import shlex
import shutil
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest

import actorlearner
from actorlearner import cli
from actorlearner.algorithms import registry
from actorlearner.cli.flags import options_in
from actorlearner.config import loading
from actorlearner.config.schema import OPTIONS, flag
from actorlearner.launch.request import complete
from tests.commands import ROOT

PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")] + sorted(ROOT.glob("docs/*.md"))
# The other pages are run by `pytest -m slow`.
QUICK = {
    "README.md",
    "python.md",
    "runs.md",
    "teachers.md",
    "own-environment.md",
    "migrating.md",
    "algorithms.md",
    "own-algorithm.md",
    "scaling.md",
    "several-agents.md",
}
# Only Python blocks and `actorlearner` commands are run: never pip, torchrun, a server or a script, and examples have
# tests of their own. Nor are those that need another host, a cluster, a GPU or a screen, or that choose an address.
# A search has a time limit of its own.
NEVER_RUN = re.compile(r"^(learner|actor) |(--|\b(?=\w+ ?=))(bind|launcher|render)\b|\bcuda\b|tcp://|runs/search")


def steps(page):
    """In order: ("python", code), ("toml", text), and ("sh", words) for each simple command."""
    for language, block in re.findall(r"(?ms)^ *```(\w*)\n(.*?)^ *```", page.read_text()):
        if language in ("python", "toml"):
            yield language, textwrap.dedent(block)
        elif language in ("sh", "bash", "shell"):
            yield from (("sh", words) for words in simple_commands(block))


def simple_commands(script):
    def unrolled(loop):
        return "\n".join(re.sub(rf"\$\{{?{loop[1]}\b\}}?", value, loop[3]) for value in loop[2].split())

    script = re.sub(r"(?s)\bfor (\w+) in ([^;\n]+)[;\s]+do\b(.*?)\bdone\b", unrolled, script.replace("\\\n", " "))
    for line in script.splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, commands = True, [[]]
        for word in lexer:
            if word in ("&&", "||", ";", "|", "&", ">", ">>"):
                commands.append([])
            else:
                commands[-1].append(word)
        yield from filter(None, commands)


def ours(words):
    """What follows `actorlearner`, also behind a variable or a launcher."""
    found = "actorlearner" in words and not {"pip", "cd"} & set(words)
    return words[words.index("actorlearner") + 1 :] if found else None


def runnable(page):
    for language, step in steps(page):
        if language == "python" and not NEVER_RUN.search(step):
            yield step
        elif language == "sh" and step[0] == "actorlearner" and not NEVER_RUN.search(" ".join(step[1:])):
            yield step[1:]


def load_options(arguments):
    source = getattr(arguments, "source", None)
    if hasattr(arguments, "source") or hasattr(arguments, "algorithm_options"):
        # A file would be one that the reader has made.
        options = loading.gather(None if str(source).endswith(".toml") else source, options_in(arguments), True)
        if "env" in options:
            assert not registry.problems(registry.provisional(complete(options)))
    return 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page, monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    for command in cli.COMMANDS.values():
        monkeypatch.setattr(command, "run", load_options, raising=False)
    for language, step in steps(page):
        if language == "python":
            compile(step, page.name, "exec")
        elif language == "toml":
            (tmp_path / "block.toml").write_text(step)
            loading.gather(tmp_path / "block.toml", {})
        else:
            for script in re.findall(r"\b(?:bench|docs|examples)/\w+\.py", " ".join(step)):
                assert (ROOT / script).exists(), step
            assert not ours(step) or "--help" in step or cli.main(ours(step)) == 0, step


def test_what_reaches_beyond_this_machine_is_never_run(tmp_path):
    (page := tmp_path / "page.md").write_text("""
        ```sh
        pip install actorlearner && actorlearner presets > list  # a comment
        actorlearner learner pong; actorlearner actor --connect ADDRESS
        actorlearner train pong --bind ADDRESS
        actorlearner train pong \\
            --launcher slurm
        torchrun -m actorlearner train ddppo
        for seed in 1 2; do actorlearner train cartpole --seed $seed; done
        ```
        ```python
        actorlearner.train("pong", launcher="ray")
        ```""")
    assert list(runnable(page)) == [["presets"], *(["train", "cartpole", "--seed", seed] for seed in "12")]


@pytest.fixture(scope="module")
def earlier_run(tmp_path_factory):
    return actorlearner.train("cartpole", actors=0, steps=1, run_dir=tmp_path_factory.mktemp("earlier")).run_dir


@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=() if p.name in QUICK else pytest.mark.slow) for p in PAGES if any(runnable(p))],
)
def test_commands_run(page, earlier_run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ACTORLEARNER_THREADS", "1")  # more would wait for each other on a busy machine
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", [*sys.path])
    for folder in ("bench", "examples"):
        Path(folder).symlink_to(ROOT / folder)
    names = {"__name__": "__main__"}
    for number, step in enumerate(runnable(page), 1):
        # The clock of a resumed run goes on, so each step is allowed a little more.
        monkeypatch.setenv("ACTORLEARNER_MAX_SECONDS", str(0.05 * number))
        text = step if isinstance(step, str) else " ".join(step)
        # A run that a page uses without making it stands for one that the reader has.
        for run in re.findall(r"\bruns/[\w-]+(?![\w.*-])", text):
            if not Path(run).exists() and not re.search(r"run[-_]dir[ =]", text):
                shutil.copytree(earlier_run, run)
        if isinstance(step, str):
            exec(compile(step, page.name, "exec"), names)
        elif "--help" not in step:
            assert cli.main([path for word in step for path in sorted(glob.glob(word)) or [word]]) == 0, text


def test_the_changelog_begins_with_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text())[0] == version


def test_the_contents_and_the_site_list_every_page_in_one_order():
    contents = re.findall(r"(?m)^- \[[^]]+\]\(([\w-]+\.md)\)", (ROOT / "docs" / "index.md").read_text())
    menu = re.findall(r"(?m): ([\w-]+\.md)$", (ROOT / "mkdocs.yml").read_text())
    assert menu == ["index.md", *contents]
    assert sorted(menu) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def test_the_python_reference_has_every_public_name():
    listed = re.findall(r"(?m)^::: actorlearner\.(\w+)$", (ROOT / "docs" / "python.md").read_text())
    assert sorted(listed) == sorted(actorlearner.__all__)


def test_the_option_reference_is_current():
    written = runpy.run_path(ROOT / "docs" / "write_options.py")["page"]()
    assert (ROOT / "docs" / "options.md").read_text() == written, "run `python docs/write_options.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_flags_exist(page):
    text = page.read_text()
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", text)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]  # as GitHub
    scripts = [*ROOT.glob("actorlearner/cli/*.py"), *ROOT.glob("bench/*.py"), *ROOT.glob("examples/*.py")]
    known = {name for script in scripts for name in re.findall(r'"(--[a-z-]+)"', script.read_text())}
    negated = r'"--([a-z-]+)", action=BooleanOptionalAction'
    known |= {f"--no-{name}" for script in scripts for name in re.findall(negated, script.read_text())}
    known |= {flag(prefix + name) for name in OPTIONS | registry.all_options() for prefix in ("", "no_")}
    known |= {flag(name) for script in scripts for name in re.findall(r"(\w+): .* = option\(", script.read_text())}
    known |= {"--no-", "--no-index", "--check", "--logdir", "--nproc-per-node", "--signal", "--kill-on-bad-exit"}
    known |= {"--strict"}
    assert set(re.findall(r"--[a-z][a-z0-9-]+", text)) <= known
