import queue
import threading
from contextlib import closing
from types import SimpleNamespace

import pytest

from actorlearner.processes import liveness
from actorlearner.processes.liveness import Silence, Watchdog


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(liveness, "time", clock)
    return clock


def test_silence_grows_until_a_beat_or_a_change_of_progress(clock):
    silence = Silence()
    seen = []
    for beats, count in [(False, 7), (False, 7), (False, 7), (True, 7), (False, 7), (False, 8)]:
        clock.now += 1
        if beats:
            silence.beat()
        seen.append(silence.seconds(count))
    assert seen == [0, 1, 2, 0, 1, 0]


def test_a_pause_of_the_whole_job_is_no_silence(clock):
    silence = Silence()
    clock.now = 1
    assert silence.seconds() == 1
    clock.now = 3600
    assert silence.seconds() == 1 + liveness.LOOK_SECONDS


def test_a_watchdog_interrupts_through_another_and_gives_up_on_a_thread_that_stays_stuck(monkeypatch):
    monkeypatch.setattr(liveness, "LOOK_SECONDS", 0.01)
    waiting, said = threading.Event(), queue.SimpleQueue()
    outer = Watchdog("outer", waiting.is_set, lambda frame: 1 / 0, 0.5, lambda: said.put("gave up"))
    inner = Watchdog("inner", lambda: False, said.put, 0.5, lambda: said.put("the wrong one"))
    with closing(outer), closing(inner):
        with pytest.raises(ZeroDivisionError):
            waiting.set()
            threading.Event().wait(60)
        assert said.get(timeout=60) == "gave up"
