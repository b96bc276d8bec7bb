"""An actor that has lost its learner, and finds another at the same address."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from actorlearner import RunFailed
from actorlearner.actor.loop import Actor
from actorlearner.config import loading
from actorlearner.launch.api import start
from actorlearner.transport import link
from tests.commands import free_port, metrics

SOURCE = """
from tests.toys import Toy

class Pay(Toy):
    def reward(self, action):
        return 1.0

class Fine(Toy):
    def reward(self, action):
        return -1.0
"""
SMALL = {"algo": "impala", "actors": 1, "envs_per_actor": 2, "rollout_length": 8, "steps": 64, "test_episodes": 0}


@pytest.mark.parametrize(
    ("pinned", "second", "edit", "refusal"),
    [
        (True, "Pay", "", None),
        (False, "Fine", "", None),
        (True, "Fine", "", "the learner there now trains on .*Fine"),
        (False, "Pay", "Pay = Fine", "envs.py has changed since this actor loaded it"),
    ],
)
def test_an_actor_never_steps_another_env_than_the_run_has(tmp_path, monkeypatch, pinned, second, edit, refusal):
    (file := tmp_path / "envs.py").write_text(SOURCE)
    address, take = f"tcp://127.0.0.1:{free_port()}", link.Link._take
    was_lost, first_has_gone = Event(), Event()

    def lose_the_first_learner(self, message):
        if message["kind"] == "stop" and not was_lost.is_set():
            was_lost.set()
            first_has_gone.wait(20)
            file.write_text(SOURCE + edit)
            raise link.Lost("the learner was interrupted")
        take(self, message)

    def learn(env, name, **more):
        options = SMALL | {"env": f"{file}:{env}", "bind": address, "run_dir": tmp_path / name, "device": "cpu"}
        return start(loading.gather(None, options | more), "learner")

    monkeypatch.setattr(link.Link, "_take", lose_the_first_learner)
    with ThreadPoolExecutor(2) as threads:
        actor = threads.submit(Actor(address, give_up=30, own={"env": f"{file}:Pay"} if pinned else {}).run)
        learn("Pay", "first")
        first_has_gone.set()
        if refusal:  # the run needs another actor, once the first has left
            threads.submit(lambda: actor.exception() and Actor(address, give_up=30).run())
        learn(second, "second")
    if refusal:
        with pytest.raises(RunFailed, match=refusal):
            actor.result()
    else:
        assert actor.result() is None
        assert metrics(tmp_path / "second")[-1]["episode/return"] == (5 if second == "Pay" else -5)
