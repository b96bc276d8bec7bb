"""Child processes: what they report, and that nothing of them is left behind."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from actorlearner import RunFailed, UsageError, processes
from actorlearner.errors import EnvFault
from tests.commands import alive, until

PARENT = """
import os, sys, time
from actorlearner import processes

def stuck(connection):
    import ctypes, subprocess
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    connection.send(None)
    while True:
        ctypes.PyDLL(None).sleep(600)  # holds the GIL

os.setpgid(0, 0)
os.mkdir("private")
with processes.removed_if_killed(os.path.abspath("private")):
    child = processes.Process(stuck, name="stuck")
    child.connection.recv()
    print("ready", flush=True)
    time.sleep(600)
"""


def start(target, *args):
    return processes.Process(target, *args, name="child")


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (UsageError("no such env"), UsageError, "actor 1: no such env"),
        (EnvFault("env 5: a NaN"), EnvFault, "actor 1, env 5: a NaN"),
        (KeyError("lidar"), RunFailed, "actor 1 raised:\nTraceback"),
    ],
)
def test_an_error_arrives_with_its_type_although_a_thread_never_ends(error, kind, text):
    def fail(connection):
        if kind is RunFailed:
            threading.Thread(target=time.sleep, args=[600]).start()
        raise error

    ending = start(fail).wait(60)
    assert isinstance(ending.error, kind) and ending.describe("actor 1").startswith(text)


def test_a_crash_names_its_line():
    def crash(connection):
        ctypes.string_at(0)

    text = start(crash).wait(60).describe("it")
    assert "killed by SIGSEGV" in text and f"line {crash.__code__.co_firstlineno + 1} in crash" in text


def test_a_child_has_the_parents_present_folder_and_variables(tmp_path, monkeypatch):
    start(lambda connection: None).wait(60)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LEVEL", "3")
    child = start(lambda connection: connection.send((os.getcwd(), os.environ["LEVEL"], "torch" in sys.modules)))
    assert child.connection.recv() == (str(tmp_path), "3", False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process adopt orphans")
def test_a_killed_childs_programs_end_with_it_and_anothers_do_not():
    def simulate(connection):
        forked = multiprocessing.Process(target=lambda: time.sleep(600))
        forked.start()
        plain = subprocess.Popen(["sleep", "600"], env={"PATH": os.defpath})
        session = subprocess.Popen(["sleep", "600"], start_new_session=True)
        daemon = int(subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True))
        unmarked = subprocess.Popen(["sleep", "600"], env={"PATH": os.defpath}, start_new_session=True)
        connection.send([forked.pid, plain.pid, session.pid, daemon, unmarked.pid])
        time.sleep(600)

    children = [start(simulate), start(simulate)]
    first, second = ([psutil.Process(pid) for pid in child.connection.recv()] for child in children)
    os.kill(children[0].pid, signal.SIGKILL)
    assert children[0].wait(60).how == "was killed by SIGKILL."
    until(lambda: not alive(first[:4]), seconds=10)
    assert alive(second) == second
    assert not processes.end(children)
    until(lambda: not alive(first + second), seconds=10)


def test_a_killed_server_takes_its_children_and_their_programs_along_and_is_replaced():
    def simulate(connection):
        connection.send((os.getppid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
        time.sleep(600)

    child = start(simulate)
    server, program = child.connection.recv()
    family = [psutil.Process(child.pid), psutil.Process(program)]
    os.kill(server, signal.SIGKILL)
    assert child.wait(60).exitcode == -signal.SIGKILL
    until(lambda: not alive(family), seconds=10)
    assert start(lambda connection: sys.exit(3)).wait(60).how == "exited with status 3."


def test_nothing_outlives_a_parent_whose_whole_group_is_killed(commands, tmp_path):
    parent = commands.program(sys.executable, "-c", PARENT)
    parent.says("ready")
    family = parent.family()
    os.killpg(parent.pid, signal.SIGKILL)
    until(lambda: not alive(family), lambda: f"the end of {alive(family)}", 20)
    assert len(family) == 3 and not (tmp_path / "private").exists()
