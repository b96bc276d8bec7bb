import signal

import pytest

from tests.commands import accounted_for, metrics, summary, until


@pytest.mark.slow
def test_keyed_actors_train_through_a_partition_that_heals(commands, machines, tmp_path):
    (here, there), run = machines, tmp_path / "run"
    commands.run("keygen keys")
    commands.run("keygen other")
    address = f"tcp://{here.address}:5555"
    options = "--env tests.toys:Toy --steps 1G --actor-timeout 2 --report-seconds 0.2 --run-dir run"
    learner = commands.start(f"learner {options} --bind {address} --key keys/learner.key", prefix=here.prefix)
    learner.says("--connect")
    for key in ("", "--key other/actor.key"):
        stranger = commands.start(f"actor --connect {address} {key} --give-up 1", prefix=there.prefix)
        assert "gave up" in stranger.ends(1)
    assert "joined" not in learner.output
    actor = commands.start(f"actor --connect {address} --key keys/actor.key", prefix=there.prefix)
    until(lambda: metrics(run))
    there.ip("link set wire down")
    learner.says("actor 0 has made no progress")
    actor.says("joining again")
    steps = metrics(run)[-1]["env_steps"]
    there.ip("link set wire up")
    until(lambda: metrics(run)[-1]["env_steps"] > steps + 10_000)
    learner.send_signal(signal.SIGINT)
    learner.ends(130)
    assert accounted_for(summary(run))
