import multiprocessing
import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError, ResetNeeded

from actorlearner.envs import ProcessVectorEnv
from actorlearner.errors import RunFailed
from tests.commands import until
from tests.envs.pool_envs import Troubled

ACTIONS = [0] * 4
FOREVER = 600.0
SCRIPT = """
import sys
from functools import partial
from actorlearner.envs import ProcessVectorEnv
from tests.envs.pool_envs import Troubled
env = ProcessVectorEnv(partial(Troubled, sys.argv[1]), 2, 2)
env.reset()
"""


@pytest.fixture
def env(tmp_path):
    with closing(ProcessVectorEnv(partial(Troubled, tmp_path), 2, 2)) as env:
        env.reset()
        yield env


def script(ending, folder):
    command = [sys.executable, "-c", SCRIPT + ending, str(folder)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True)


def closed_envs(folder):
    return len(list(folder.iterdir()))


def test_an_error_comes_back_with_its_traceback_and_a_reset_recovers(env):
    env.set_attr("trouble", [None, None, None, "raise"])
    with pytest.raises(RunFailed, match=r"(?s)pool_envs.py.*ZeroDivisionError: the reactor is empty.*env 3"):
        env.step(ACTIONS)
    with pytest.raises(ResetNeeded):
        env.step(ACTIONS)
    env.set_attr("trouble", None)
    env.reset()
    assert env.step(ACTIONS)[0].tolist() == [[1, 1]] * 4


def test_a_failed_start_closes_the_envs_that_were_made(tmp_path):
    made = []

    def second_fails():
        made.append(Troubled(tmp_path))
        return made[-1] if len(made) == 1 else 1 / 0

    with pytest.raises(RunFailed, match="ZeroDivisionError"):
        ProcessVectorEnv(second_fails, 1, 2)
    assert closed_envs(tmp_path) == 1


def test_a_worker_that_dies_is_an_error_while_another_is_stuck(env):
    env.set_attr("trouble", [FOREVER, None, "exit", None])
    with pytest.raises(RunFailed, match=r"worker 1 .* exited with status 7"):
        env.step(ACTIONS)
    env.close(timeout=0.1)
    assert all(process.wait() for process in env.processes)


def test_a_worker_killed_between_steps_is_an_error_from_then_on(env):
    env.processes[0].kill()
    for attempt in (partial(env.step, ACTIONS), env.reset):
        with pytest.raises(RunFailed, match=r"worker 0 .* killed by SIGKILL"):
            attempt()


def test_calls_out_of_order_are_refused(env):
    with pytest.raises(NoAsyncCallError):
        env.step_wait()
    env.step_async(ACTIONS)
    for attempt in (partial(env.step_async, ACTIONS), partial(env.get_attr, "level")):
        with pytest.raises(AlreadyPendingCallError):
            attempt()
    assert env.reset()[0].tolist() == [[1, 0]] * 4
    env.close()
    with pytest.raises(ClosedEnvironmentError):
        env.step(ACTIONS)


def test_a_step_can_be_awaited_again_after_a_timeout(env):
    env.set_attr("trouble", [0.5, None, None, None])
    env.step_async(ACTIONS)
    with pytest.raises(multiprocessing.TimeoutError):
        env.step_wait(timeout=0)
    assert env.step_wait()[0].tolist() == [[0, 1]] * 4


def test_close_in_mid_step_and_twice_closes_each_env(env, tmp_path):
    env.set_attr("trouble", 0.1)
    env.step_async(ACTIONS)
    env.close()
    env.close()
    assert closed_envs(tmp_path) == 4
    assert [process.wait().exitcode for process in env.processes] == [0, 0]


def test_slow_closes_finish_and_an_endless_one_is_cut_off(tmp_path):
    env = ProcessVectorEnv(partial(Troubled, tmp_path), 2, 12)
    env.set_attr("close_seconds", [FOREVER] + [0.5] * 23)
    env.close()
    assert closed_envs(tmp_path) == 23
    assert [process.wait().exitcode for process in env.processes] == [-signal.SIGKILL, 0]


def test_a_child_process_that_forgets_close_still_exits(tmp_path):
    def actor():
        sys.kept = ProcessVectorEnv(partial(Troubled, tmp_path), 1, 2)

    child = multiprocessing.get_context("fork").Process(target=actor)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    until(lambda: closed_envs(tmp_path) == 2)


def test_a_script_that_forgets_close_still_exits(tmp_path):
    with script("", tmp_path) as parent:
        assert parent.wait(60) == 0
    assert closed_envs(tmp_path) == 4


def test_close_after_an_interrupt(tmp_path):
    ending = """
import signal
env.set_attr("trouble", 0.3)
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    env.step([0] * 4)
except KeyboardInterrupt:
    env.close()
    print([process.wait().exitcode for process in env.processes])
"""
    assert script(ending, tmp_path).communicate(timeout=60)[0].strip() == "[0, 0]"
    assert closed_envs(tmp_path) == 4


def test_nothing_outlives_a_killed_parent_even_with_a_stuck_env(tmp_path):
    ending = f"""
env.set_attr("trouble", [{FOREVER}, None, None, None])
env.step_async([0] * 4)
print("stepping", flush=True)
env.step_wait()
"""
    with script(ending, tmp_path) as parent:
        parent.stdout.readline()
        process = psutil.Process(parent.pid)
        children = process.children(recursive=True)
        mapped = [region.path for region in process.memory_maps()] if sys.platform == "linux" else []
        os.kill(parent.pid, signal.SIGKILL)
        parent.communicate(timeout=60)  # every descendant holds the output open until it ends
    assert len(children) >= 2
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, 1)[1])
    assert not [path for path in mapped if path.startswith("/dev/shm")]
    assert closed_envs(tmp_path) == 2
