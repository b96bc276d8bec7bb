"""A secret reaches the user's code, and nothing that is saved or shown. Every secret here is made up."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import pytest
from torch import nn

import actorlearner
from actorlearner import RunFailed, UsageError, errors
from actorlearner.actor.loop import Actor
from actorlearner.algorithms import A2C
from actorlearner.cli import main
from actorlearner.config import loading
from actorlearner.config.schema import Config
from actorlearner.launch.api import start
from actorlearner.transport import keys
from tests import toys
from tests.cluster.test_slurm import stand_in
from tests.commands import ROOT, checkpoint, free_port, summary

MADE_UP = "madeUp-77b1e0c5"
SMALL = {"algo": "a2c", "envs_per_actor": 2, "rollout_length": 8, "steps": 32, "test_episodes": 0, "threads": 1}
PLANT = {"env": f"{__name__}:Plant"}


class Plant(toys.Toy):
    def __init__(self, token, length=5, breaks=False):
        assert token == MADE_UP
        super().__init__(length)
        self.breaks = breaks

    def reward(self, action):
        if self.breaks:
            raise ConnectionError(f"the server refused {MADE_UP}")
        return 1.0


class Logged(gym.Wrapper):
    def __init__(self, env, url):
        assert url == f"db://me:{MADE_UP}@db.invalid"
        super().__init__(env)


class Pretrained(nn.Linear):
    def __init__(self, observation_space, hf_token):
        assert hf_token == MADE_UP
        super().__init__(1, 4)


class Tracked(A2C):
    class Options(A2C.Options):
        tracker_password: str = ""

    def __init__(self, policy, optimiser, config, api_key):
        assert api_key == config.tracker_password == MADE_UP
        super().__init__(policy, optimiser, config)


@pytest.fixture(autouse=True)
def as_in_a_new_process(monkeypatch):
    monkeypatch.setattr(errors, "_concealed", {})
    monkeypatch.setattr(loading, "_trained_with", {})
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)


def leaks(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and MADE_UP.encode() in path.read_bytes()]


@pytest.mark.parametrize("secret", [MADE_UP, "{env:PLANT_TOKEN}"])
def test_no_byte_that_is_saved_or_shown_holds_a_secret(train, tmp_path, monkeypatch, capsys, secret):
    monkeypatch.setenv("PLANT_TOKEN", MADE_UP)
    options = SMALL | PLANT | {"algo": Tracked, "algo_kwargs": {"api_key": secret}, "tracker_password": secret}
    options |= {"env_kwargs": {"token": secret, "length": 3}, "eval_env_kwargs": {"token": secret}}
    options |= {"wrappers": [{"wrapper": Logged, "url": f"db://me:{secret}@db.invalid"}]}
    run = train(**options, encoder=Pretrained, policy_kwargs={"hf_token": secret}).run_dir
    assert actorlearner.evaluate(run, episodes=2).returns == pytest.approx([3, 3])
    actorlearner.save_policy(actorlearner.load_policy(run), tmp_path / "policy.pt")
    again = ["--tracker-password", secret, "--env-kwargs", f"token={secret}", "length=4"]
    assert main(["resume", str(run), "--steps", "64", *again]) == 0
    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    assert checkpoint(run)["options"]["env_kwargs"] == {"token": secret.replace(MADE_UP, "<secret>"), "length": 4}
    assert not leaks(tmp_path) and MADE_UP not in str(capsys.readouterr())


def test_a_later_command_asks_for_the_secret_and_keeps_the_other_keywords(train, tmp_path, monkeypatch, capsys):
    run = train(**SMALL, **PLANT, env_kwargs={"token": MADE_UP, "length": 3}).run_dir
    loading._trained_with.clear()
    assert main(["resume", str(run), "--steps", "64"]) == 2
    assert "--env-kwargs token held a secret" in capsys.readouterr().err
    repeated = loading.gather(run / "config.toml", {"env_kwargs": [f"token={MADE_UP}"]})
    assert repeated["env_kwargs"] == {"token": MADE_UP, "length": 3}
    monkeypatch.setenv("ACTORLEARNER_ENV_KWARGS", f"token={MADE_UP}")
    assert actorlearner.evaluate(run, episodes=1).mean_return == 3


def test_a_remembered_secret_goes_only_where_it_went_before():
    def restored(env, **kwargs):
        return loading.restore({"env": env, "env_kwargs": {"token": "<secret>", **kwargs}})["env_kwargs"]["token"]

    def remember(token):
        loading.remember_secrets(Config.of({"env": "a:A", "env_kwargs": {"token": token}}).options())

    remember(MADE_UP)
    assert [restored("a:A"), restored("b:B"), restored("a:A", host="other")] == [MADE_UP, "<secret>", "<secret>"]
    remember("another-token")
    assert restored("a:A") == "<secret>"


def test_an_envs_error_is_saved_and_printed_without_the_secret(tmp_path, capsys):
    words = f"train --env {PLANT['env']} --env-kwargs token={MADE_UP} breaks=yes --actors 0 --run-dir {tmp_path}"
    with pytest.raises(ConnectionError) as caught:
        main(words.split())
    sys.excepthook(caught.type, caught.value, caught.tb)
    assert "the server refused <secret>" in capsys.readouterr().err
    assert summary(tmp_path)["error"] == "the server refused <secret>"
    assert not leaks(tmp_path)


def test_a_report_hides_the_secret_that_an_old_run_has_saved(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format-2/ppo", run := tmp_path / "run")
    (run / "config.toml").write_text(f'env = "Toy"\nalgo = "ppo"\nenv_kwargs = {{ token = "{MADE_UP}" }}\n')
    assert main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    assert leaks(tmp_path) == ["config.toml"]


@pytest.mark.parametrize(
    ("secret", "keyed", "allowed", "refusal"),
    [
        ("{env:PLANT_TOKEN}", False, None, None),
        ("{env:PLANT_TOKEN}", False, ("PLANT_TOKEN",), None),
        ("{env:PLANT_TOKEN}", False, (), "add --allow PLANT_TOKEN"),
        (MADE_UP, True, None, None),
        (MADE_UP, False, None, "nor sent without a --key"),
    ],
)
def test_a_remote_actor_gets_a_secret_by_its_variable_or_with_a_key(
    tmp_path, monkeypatch, secret, keyed, allowed, refusal
):
    monkeypatch.setenv("PLANT_TOKEN", MADE_UP)
    monkeypatch.setattr(loading, "remember_secrets", lambda options: None)  # the actor is a thread of this process
    address, key = f"tcp://127.0.0.1:{free_port()}", None
    options = SMALL | PLANT | {"env_kwargs": {"token": secret}, "bind": address, "actors": 1, "device": "cpu"}
    if keyed:
        assert main(["keygen", str(tmp_path / "keys")]) == 0
        options["key"], key = tmp_path / "keys/learner.key", keys.read(str(tmp_path / "keys/actor.key"), "actor")
    with ThreadPoolExecutor(2) as threads:
        actor = threads.submit(Actor(address, key, give_up=30, allowed=allowed).run)
        threads.submit(
            lambda: actor.exception() and Actor(address, key, 30, own={"env_kwargs": {"token": MADE_UP}}).run()
        )
        assert (
            start(loading.gather(None, options | {"run_dir": tmp_path / "run"}), "learner").summary["env_steps"] == 32
        )
    if refusal:
        with pytest.raises((RunFailed, UsageError), match=refusal):
            actor.result()
    else:
        assert actor.result() is None


def test_a_batch_job_gets_its_secret_through_sbatchs_variables_and_not_its_script(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PATH", stand_in(tmp_path, "sbatch", f'echo "$ACTORLEARNER_ENV_KWARGS" >{tmp_path}/passed; echo 7')
    )
    words = (
        f"train --env {PLANT['env']} --env-kwargs token={MADE_UP} length=3 --launcher slurm --run-dir {tmp_path}/run"
    )
    assert main(words.split()) == 0
    assert leaks(tmp_path) == ["passed"]
    flags = json.dumps({"token": "<secret>", "length": 3})
    assert f"--env-kwargs={flags}" in (tmp_path / "run/job.sh").read_text()
    assert main([*words.split(), "--print-script", "--sbatch", f"export=ALL,TOKEN={MADE_UP}"]) == 2
    monkeypatch.setenv("ACTORLEARNER_ENV_KWARGS", (tmp_path / "passed").read_text())
    assert loading.gather(None, {"env_kwargs": flags})["env_kwargs"] == {"token": MADE_UP, "length": 3}
