import datetime
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

from actorlearner import UsageError
from actorlearner.algorithms import DQN, PPO, Task, option, registry
from actorlearner.cli import COMMANDS, main
from actorlearner.config import loading, toml
from actorlearner.launch.request import complete
from tests import toys
from tests.commands import ROOT, checkpoint, same_weights
from tests.envs.test_spaces import BRIEF
from tests.parts import plan_for, trainer_for

CLEAN = 'env = "CartPole-v1"\nenvs_per_actor = 8\nsteps = 1000000\nlr = 0.001\nrun_dir = "my runs/café"\n'
SAVED = {
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "old Mac line ends": CLEAN.replace("\n", "\r").encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "dashes and capitals": CLEAN.replace("envs_per_actor", "Envs-Per-Actor").encode(),
    "1e6": CLEAN.replace("1000000", "1e6").encode(),
    "quoted numbers": CLEAN.replace("1000000", '"1M"').replace("0.001", '"1e-3"').encode(),
}


def read(tmp_path, data):
    (path := tmp_path / "my réglages.toml").write_bytes(data)
    return complete(loading.gather(path, {}))


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_read_as_the_clean_one(tmp_path, name):
    assert read(tmp_path, SAVED[name]) == read(tmp_path, CLEAN.encode())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('gamma = "0,99"', "ambiguous"),
        ('replay_size = "100.000"', "ambiguous"),
        ("envs-per-actor = 9", "twice"),
        ('key = "C:\\new\\keys"', "backslash"),
        ("gamme = 1", "Did you mean gamma"),
        ("[ppo]", "top-level"),
        ("[policy]", "top-level"),
        ("replay_size = 500.000", "ambiguous"),
        ('key = "~/x\\new"', "control character"),
    ],
)
def test_an_unclear_line_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(UsageError, match=f"line 6: .*{cause}"):
        read(tmp_path, (CLEAN + line).encode())


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", [CLEAN, "# steps\nsteps = 10\n# é", "steps = 10 # é"])
def test_another_encoding_is_refused_and_not_misread(tmp_path, encoding, text):
    with pytest.raises(UsageError, match="Save the file as UTF-8"):
        read(tmp_path, text.encode(encoding))


@pytest.mark.parametrize(("line", "cause"), [("algo = ppo", "quotes"), ("seed\xa0=\xa01", "no-break spaces")])
def test_a_line_that_is_not_toml_is_named(tmp_path, line, cause):
    with pytest.raises(UsageError, match=f"line 6, .*{cause}"):
        read(tmp_path, f"{CLEAN}{line}\n".encode())


def test_decimals_inside_a_table_stay_numbers(tmp_path):
    assert read(tmp_path, b"lr = 1.500\n[env_kwargs]\ng = 9.810") == {"lr": 1.5, "env_kwargs": {"g": 9.81}}


def test_a_flag_beats_the_environment_which_beats_the_source(monkeypatch):
    monkeypatch.setenv("ACTORLEARNER_STEPS", "2k")
    monkeypatch.setenv("ACTORLEARNER_ACTORS", "5")
    options = loading.gather("cartpole", {"actors": 3})
    assert (options["env"], options["steps"], options["actors"]) == ("CartPole-v1", 2000, 3)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("train --profile 1", True),
        ("train --Profile=no", False),
        ("train --profile off cartpole", False),
        ("actor --connect ipc://a --profile 1", Path("1")),
        ("actor --connect ipc://a --profile=off", Path("off")),
    ],
)
def test_only_a_switch_takes_a_word_for_true_or_false(monkeypatch, line, wanted):
    seen = []
    monkeypatch.setattr(COMMANDS[line.split()[0]], "run", seen.append)
    main(line.split())
    assert seen[0].profile == wanted


def test_an_unknown_key_gets_a_suggestion_wherever_it_is(train, monkeypatch, capsys):
    assert main(["train", "cartpole", "--rolout-length", "3"]) == 2
    assert "Did you mean --rollout-length?" in capsys.readouterr().err
    with pytest.raises(UsageError, match=r"Did you mean rollout_length\?"):
        train("cartpole", rolout_length=3)
    monkeypatch.setenv("ACTORLEARNER_ROLOUT_LENGTH", "3")
    with pytest.raises(UsageError, match=r"Did you mean ACTORLEARNER_ROLLOUT_LENGTH\?"):
        train("cartpole")


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("cartpole --gamma 2 --steps many --core rnn", ["3 problems", "--gamma", "--steps", "--core"]),
        ("cartpole --lag 0 --actors 2 --batch-rollouts 3 --publish-every 2", ["2 problems", "multiple of --actors"]),
        (
            "cartpole --gamma 2 --gama 1 --lag 0 --publish-every 2",
            ["3 problems", "--gama", "--gamma", "--publish-every"],
        ),
        ("--env CartPol-v1", ["unknown env", "CartPole"]),
        ("--env missing.py:make", ["no file"]),
        ("cartpol", ["Did you mean cartpole?"]),
        ("", ["--env"]),
        ("cartpole --algo pop", ["Did you mean ppo?"]),
        ("cartpole --device cuda:99", ["--device cuda:99"]),
        ("cartpole --envs-per-actor 1G", ["GB", "--envs-per-actor"]),
        ("cartpole --bind localhost", ["tcp://HOST:PORT"]),
        ("cartpole --hidden 1e6 1e6", ["4,000 GB"]),
        ("cartpole --wrappers gymnasium.wrappers:TimeLimit", ["max_episode_steps"]),
        ("cartpole --bind tcp://0.0.0.0:5555", ["--key", "--insecure"]),
        ("cartpole --env-kwargs colour=red", ["colour"]),
    ],
)
def test_bad_input_exits_2_with_its_cause_before_anything_starts(tmp_path, monkeypatch, capsys, line, named):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *line.split()]) == 2
    said = capsys.readouterr().err
    assert all(part in said for part in named), said
    assert not list(tmp_path.iterdir())


def test_a_runs_config_repeats_it(train):
    first = train(env="CartPole-v1", env_kwargs={"render_mode": None}, algo="ppo", seed=3, **BRIEF)
    assert same_weights(first.run_dir, train(first.run_dir / "config.toml").run_dir)


@pytest.mark.parametrize("name", loading.preset_names())
def test_a_preset_is_listed_prints_and_resolves(capsys, name):
    assert main(["presets"]) == main(["presets", name]) == 0
    assert capsys.readouterr().out.endswith((loading.PRESETS / f"{name}.toml").read_text())
    options = loading.gather(name, {})
    try:
        assert plan_for(**options).config.run.steps == options["steps"]
    except UsageError as error:
        if "extra" not in str(error) and "not installed" not in str(error):
            raise
        pytest.skip(str(error))


def test_help_imports_no_torch():
    code = "import sys, actorlearner.cli as cli; cli.main([]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).returncode == 0


def test_keyword_arguments_are_saved_whole_or_refused_by_name(tmp_path, train):
    given = {"a": {0: (1, [2])}, "b": np.eye(2, dtype="f4"), "c": torch.nn.ReLU, "d": Path("x"), "e": None}
    given |= {"f": AutoresetMode.SAME_STEP, "g": datetime.date(2020, 1, 1)}
    back = read(tmp_path, toml.dumps({"env_kwargs": given}).encode())["env_kwargs"]
    assert {key: repr(value) for key, value in back.items()} == {key: repr(value) for key, value in given.items()}
    run = train(env=lambda thing: toys.Toy(), env_kwargs={"thing": object()}, **BRIEF).run_dir
    with pytest.raises(UsageError, match="env_kwargs held a object"):
        train(run / "config.toml")


def test_options_that_nothing_reads_get_a_warning(messages):
    plan_for(env=toys.Toy, algo="impala", prioritised=True, target_kl=0.1)
    assert messages == [
        "--prioritised will have no effect without dqn or sac",
        "--target-kl will have no effect without appo or ppo",
    ]


def test_a_run_keeps_only_its_own_algorithms_options(train):
    options = {"env": toys.Toy, "algo": "ppo", "tau": 0.5, **BRIEF}
    run = train(**options).run_dir
    seen = vars(trainer_for(plan_for(**options)).algorithm.config)
    for kept in (checkpoint(run)["options"], toml.read(run / "config.toml")[0], seen):
        assert kept.keys() & registry.all_options().keys() == registry.own_options(PPO).keys()


def test_an_old_config_with_other_algorithms_options_trains_as_it_did():
    given = complete(loading.gather(ROOT / "tests/fixtures/format-2/dqn/config.toml", {}))
    options = plan_for(**given).config.options()
    own = registry.own_options(DQN)
    assert "clip" in given and "clip" not in options
    assert {name: options[name] for name in own} == {name: given[name] for name in own}


class Filed(PPO):
    class Options(PPO.Options):
        loud: bool = option(False, "A switch.")
        table: str = option("", "A file.")


@pytest.mark.parametrize(
    ("flags", "source", "own"),
    [
        ("--no-duelling cartpole", "cartpole", {"no-duelling": True}),
        ("--clip 0.1 mine.toml", "mine.toml", {"clip": "0.1"}),
        ("--loud cartpole", "cartpole", {"loud": True}),
        ("--table mine.toml", None, {"table": "mine.toml"}),
    ],
)
def test_the_source_may_follow_an_algorithms_flag(monkeypatch, flags, source, own):
    seen = []
    monkeypatch.setattr(COMMANDS["train"], "run", seen.append)
    main(["train", *flags.split(), "--algo", f"{__name__}:Filed"])
    assert (seen[0].source, seen[0].algorithm_options) == (source, own)


def test_another_word_after_an_algorithms_switch_is_refused_with_the_fix(capsys):
    assert main(["train", "--no-duelling", "settings.txt"]) == 2
    assert "Name a preset or file first" in capsys.readouterr().err


def test_central_inference_holds_no_noise_even_if_it_is_asked_for(messages):
    central = {"env": toys.Steered, "algo": "ppo", "actors": 1, "inference": "central"}
    assert plan_for(**central).config.actor.held_noise_steps == 0 and not messages
    assert plan_for(**central, held_noise_steps=77).config.actor.held_noise_steps == 0
    assert messages == ["--held-noise-steps will have no effect without --inference actor"]


def test_defaults_hold_over_the_parents_and_under_a_subclasss_own():
    class Parent(PPO):
        defaults = {"lr": 0.1, "clip": 0.3, "gamma": 0.5}

    class Child(Parent):
        defaults = {"gamma": 0.6}

        @classmethod
        def default_options(cls, task):
            return super().default_options(task) | {"lr": 0.2}

    class Borrowing(Child):
        defaults = "a2c"

    found = registry.defaults(Child, Task())
    assert (found["lr"], found["clip"], found["gamma"], found["lag"]) == (0.2, 0.3, 0.6, 0)
    assert registry.defaults(Borrowing, Task()) == registry.defaults(registry.find("a2c"), Task())
    assert "default_options" not in vars(Parent)


def test_a_subclass_sees_its_parents_defaults_and_may_set_them_back():
    usual = PPO.default_options(Task())["lr"]

    class Parent(PPO):
        defaults = {"lr": 0.1, "clip": 0.3}

    class Child(Parent):
        @classmethod
        def default_options(cls, task):
            inherited = super().default_options(task)
            return inherited | {"lr": usual, "clip": inherited["clip"] / 2}

    found = registry.defaults(Child, Task())
    assert (found["lr"], found["clip"]) == (usual, 0.15)


def test_an_algorithms_own_time_takes_a_unit():
    class Patient(PPO):
        class Options(PPO.Options):
            wait_seconds: float = option(1.0, "How long to wait.")

    assert complete(loading.gather(None, {"algo": Patient, "wait_seconds": "5m"}))["wait_seconds"] == 300
