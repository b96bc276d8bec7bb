"""The commands, as separate processes."""

import json
import os
import pty
import re
import signal
import socket
import stat
import subprocess
import sys
import tomllib

import pytest

from tests.commands import ROOT, accounted_for, free_port, metrics, same_weights, summary, until

TOY = "--env tests.toys:Toy --envs-per-actor 4 --rollout-length 8"


def test_the_quick_start_reaches_its_stated_return(commands, tmp_path):
    said = commands.run("train cartpole")
    (run,) = (tmp_path / "runs").iterdir()
    assert re.search(r"steps +\S+/s +ETA \S+ +return \S+ +lag \S+ +actors 1", said)
    assert summary(run)["mean_return_100"] >= 475
    assert accounted_for(summary(run))
    assert not (run / "processes.json").exists()
    scored = json.loads(commands.run("eval --json --episodes 5", run))
    assert scored["episodes"] == len(scored["returns"]) == 5
    assert scored["mean_return"] >= 475


def test_separate_commands_over_tcp_give_the_weights_of_train(commands, tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"
    options = "--env tests.integration.test_commands:picture --transforms stack=2 --wrappers tests.toys:Jitter"
    options += " --envs-per-actor 4 --rollout-length 8 --steps 640 --actors 2 --lag 1"
    early = commands.start(f"actor --connect {address}")
    early.says("waiting")
    learner = commands.start(f"learner {options} --bind {address} --run-dir apart")
    learner.says(f"actorlearner actor --connect {address}")
    for command in (commands.start(f"actor --connect {address}"), early, learner):
        command.ends()
    commands.run(f"train {options} --run-dir together")
    assert same_weights(tmp_path / "apart", tmp_path / "together")


def picture():
    from tests import toys

    return toys.Sampled(toys.image(36, 36, 1), score=float)


@pytest.mark.slow
def test_an_actor_outlives_its_learner_and_a_mismatched_one_is_refused(commands, tmp_path):
    address = f"tcp://127.0.0.1:{free_port()}"
    commands.run("keygen keys")
    actor = commands.start(f"actor --connect {address} --key keys/actor.key")
    options = f"{TOY} --policy tests.policy.test_custom:Whole --steps 1G --checkpoint-seconds 0.2"
    learner = commands.start(f"learner {options} --bind {address} --key keys/learner.key --run-dir run")
    until(lambda: list(tmp_path.glob("run/checkpoints/step-*")))
    stranger = f"actor --connect {address} --key keys/actor.key --env CartPole-v1"
    assert "--allow tests.policy.test_custom" in commands.run(stranger, status=1)
    assert "other spaces" in commands.run(f"{stranger} --allow tests.policy.test_custom", status=1)
    learner.says("refused an actor: its env has other spaces")
    learner.kill()
    steps = metrics(tmp_path / "run")[-1]["env_steps"] + 320
    assert "joined" in commands.run(f"resume run --steps {steps}")
    assert "the learner has finished" in actor.ends()
    assert summary(tmp_path / "run")["env_steps"] == steps


def test_ipc_and_profiles_work_for_separate_commands(commands, tmp_path):
    learner = commands.start(f"learner {TOY} --steps 640 --bind ipc://socket --run-dir run")
    commands.run("actor --connect ipc://socket --profile profiles")
    learner.ends()
    assert (tmp_path / "profiles" / "actor-0.html").exists()
    assert not (tmp_path / "socket").exists()


@pytest.mark.slow
def test_a_learner_with_no_actors_says_so_and_an_actor_with_no_learner_gives_up(commands):
    learner = commands.start(f"learner {TOY} --bind tcp://127.0.0.1:*")
    assert "gave up after 1 s" in commands.run("actor --connect ipc://nowhere --give-up 1", status=1)
    learner.says("no actors are connected")
    learner.send_signal(signal.SIGTERM)
    learner.ends(143)


def test_an_address_in_use_exits_2(commands, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        said = commands.run(f"learner {TOY} --bind tcp://127.0.0.1:{taken.getsockname()[1]}", status=2)
    assert "already in use" in said
    assert not (tmp_path / "runs").exists()


def test_keys_are_private_and_never_overwritten(commands, tmp_path):
    commands.run("keygen keys")
    assert {stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "keys").iterdir()} == {0o600}
    assert tomllib.loads((tmp_path / "keys/actor.key").read_text()).keys() == {
        "public_key",
        "secret_key",
        "learner_public_key",
    }
    assert "exists" in commands.run("keygen keys", status=2)


def test_profiles_cover_the_learner_the_queuer_and_each_actor(train, messages):
    result = train("cartpole", actors=2, lag=1, steps=50_000, profile=True)
    pages = {path.name for path in (result.run_dir / "profile").glob("*.html")}
    assert pages == {"learner.html", "queuer.html", "actor-0.html", "actor-1.html"}
    assert re.search(r"learner, [\d.]+ s:\n +\d+%", messages[-1])


def test_a_profile_and_its_trace_cover_only_their_window(train):
    window = {"profile_start": 10, "profile_updates": 3, "profile_torch": True}
    result = train("cartpole", actors=1, steps=40_000, fast=False, **window)
    folder = result.run_dir / "profile"
    assert {path.name for path in folder.glob("*.html")} == {"learner.html", "queuer.html", "actor-0.html"}
    events = json.loads((folder / "learner.trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#Adam.step" for event in events) == 3


def test_a_run_that_ends_before_the_profiles_window_says_so(train, messages):
    result = train("cartpole", steps=5_000, profile_start=100)
    assert "lower --profile-start" in messages[-1]
    assert not (result.run_dir / "profile").exists()


def test_a_terminal_gets_a_live_display(tmp_path):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "actorlearner", "train", *TOY.split(), "--actors", "0", "--max-seconds", "1"]
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(words, cwd=tmp_path, env=variables, stdout=theirs) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError, match="Input/output"):
            while True:
                shown += os.read(ours, 4096)
    assert process.returncode == 0
    assert "━" in shown.decode()
    assert b"return 5.00" in shown


def test_counts_follow_the_cpus_that_the_process_may_use(commands, tmp_path):
    if not hasattr(os, "sched_getaffinity"):
        pytest.skip("no CPU affinity here")
    cpu = min(os.sched_getaffinity(0))
    command = commands.start("train --env tests.toys:Large --steps 1G --run-dir run", prefix=["taskset", "-c", cpu])
    until(lambda: metrics(tmp_path / "run"))
    config = tomllib.loads((tmp_path / "run/config.toml").read_text())
    assert (config["actors"], config["threads"], config["actor_threads"]) == (1, 1, 1)
    assert all(process.cpu_affinity() == [cpu] for process in command.family())
