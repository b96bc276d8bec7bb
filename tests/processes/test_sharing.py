"""How a process shares its machine."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from threadpoolctl import ThreadpoolController

from actorlearner.processes import hardware, spinning

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
# A thread that spins is still running a moment after an operation, and one that sleeps is not.
SCRIPT = """
import time, torch, psutil
from actorlearner.processes import hardware, spinning
from tests.commands import until

def spins():
    torch.ones(2**17)
    time.sleep(0.0003)
    return psutil.Process(worker).status() == psutil.STATUS_RUNNING

def threads():
    return {thread.id for thread in psutil.Process().threads()}

contended = False
spinning._PERIOD_SECONDS = 0.01
spinning.Contention.is_high = lambda self: contended
values = torch.rand(2**20)
with hardware.computing(2):
    earlier = threads()
    total = values.sum()
    (worker,) = threads() - earlier
    for contended in (False, True, False):
        until(lambda: (len(threads() - earlier) > 1) == contended, seconds=30)
        until(lambda: all(spins() != contended for _ in range(5)), seconds=30)
        assert torch.get_num_threads() == 2 and values.sum() == total
"""


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "spinning"]


@pytest.mark.skipif(hardware.cpus() < 2, reason="OpenMP never spins on one CPU")
def test_torch_spins_only_while_cores_are_free_though_it_was_imported_first():
    variables = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("setting", "threads", "watched"), [(None, 2, 1), (None, 1, 0), *((s, 2, 0) for s in SETTINGS)]
)
def test_the_users_own_setting_wins_and_nothing_is_left_behind(monkeypatch, setting, threads, watched):
    for name in SETTINGS:
        monkeypatch.delenv(name, raising=False)
    if setting:
        monkeypatch.setenv(setting, "0")
    with hardware.computing(threads):
        assert len(watchers()) == watched
    assert not watchers()
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize(("given", "threads"), [(False, 1), (True, 2)])
def test_a_learner_has_one_blas_thread_unless_the_user_has_set_a_number(monkeypatch, given, threads):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    if given:
        monkeypatch.setenv("OPENBLAS_NUM_THREADS", "2")
    if not (pools := ThreadpoolController().select(threading_layer="pthreads")):
        pytest.skip("NumPy has another BLAS")
    with hardware.learning(2):
        assert {pool["num_threads"] for pool in pools.info()} == {threads}
        assert torch.get_num_threads() == 2


def test_only_waiting_for_a_core_is_contention(monkeypatch, tmp_path):
    def is_high_after(**threads):
        for name, (seconds, turns) in threads.items():
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "schedstat").write_text(f"0 {int(seconds * 1e9)} {turns}\n")
        return contention.is_high()

    monkeypatch.setattr(spinning, "_THREADS", tmp_path)
    (tmp_path / "ended").mkdir()
    contention = spinning.Contention()
    assert not is_high_after(main=(0, 1))
    assert is_high_after(worker=(1000, 10))
    assert not is_high_after(worker=(1000, 20))
    assert not is_high_after(worker=(2000, 10**9))  # it has only woken often


@pytest.mark.parametrize(
    ("own", "files", "count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/jobs/7", {"jobs/cpu.max": "400000 100000", "jobs/7/cpu.max": "max 100000"}, 4),
        ("2:cpu,cpuacct:/a\n0::/", {"cpu,cpuacct/cpu.cfs_quota_us": "250", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
    ],
)
def test_a_quota_on_any_cgroup_above_the_process_limits_its_cpus(monkeypatch, tmp_path, own, files, count):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    assert hardware.cpus() == count
