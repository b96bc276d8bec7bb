"""Lets torch's threads spin while they have cores of their own, and has them sleep while they compete for cores.

Torch's threads meet after every operation, and GNU OpenMP has each spin there for milliseconds. That is fastest on free
cores. On busy ones a thread spins for one that has no core, and every operation takes a whole time slice.

The variables that set the spinning are read only as torch loads. But GNU OpenMP's manual says, under GOMP_SPINCOUNT,
that it all but stops spinning while there are more OpenMP threads than CPUs. So a team of idle threads turns spinning
off for as long as it lives. The number of threads that work stays the same, and with it every bit of the results.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from threadpoolctl import ThreadpoolController

_SETTINGS = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"}  # with one of these, the user has decided
_THREADS = Path("/proc/self/task")
_PERIOD_SECONDS = 0.2
_CONTENDED = 0.2  # the mean number of threads that wait for a core, from which spinning loses
_WAKING_SECONDS = 20e-6  # what a sleeping thread waits even for a free core


class Contention:
    """Measures how long this process's threads wait for a core, whether for other threads or for a cgroup's quota."""

    def __init__(self) -> None:
        self._time = time.monotonic()
        self._waited = _waited()

    def is_high(self) -> bool:
        """Says whether it has been high since the last call."""
        before = self._waited
        start = self._time
        self._waited = _waited()
        self._time = time.monotonic()
        waited = sum(max(0.0, seconds - before.get(thread, 0.0)) for thread, seconds in self._waited.items())
        return waited > _CONTENDED * (self._time - start)


@contextmanager
def only_on_free_cores() -> Iterator[None]:
    """Keeps torch's threads from spinning whenever cores are short. It needs Linux, where torch uses GNU OpenMP."""
    if _SETTINGS & os.environ.keys() or not _THREADS.exists():
        yield
        return
    stop = threading.Event()
    openmp = ThreadpoolController().select(prefix="libgomp")
    watcher = threading.Thread(target=_watch, args=(openmp, Contention().is_high, stop), name="spinning", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _watch(openmp: ThreadpoolController, is_contended: Callable[[], bool], stop: threading.Event) -> None:
    while not stop.wait(_PERIOD_SECONDS):
        if is_contended():
            with ThreadPoolExecutor(1, "idle-team") as leader:  # a team ends with the thread that started it
                leader.submit(_start_team, openmp).result()
                while not stop.wait(_PERIOD_SECONDS) and is_contended():
                    pass


def _start_team(openmp: ThreadpoolController) -> None:
    """Gives the calling thread a team of more threads than there are CPUs. The size holds for this thread alone."""
    torch.get_num_threads()  # torch sets a thread's size at its first call, which would undo the limit
    with openmp.limit(limits=len(os.sched_getaffinity(0)) + 1):
        torch.ones(2**17, device="cpu")  # large enough to be split among threads


def _waited() -> dict[str, float]:
    """Returns the seconds that each thread has been ready to run and had no core, beyond what waking up takes."""
    found = {}
    for thread in _THREADS.iterdir():
        with suppress(OSError, ValueError):  # it has just ended
            _, nanoseconds, turns = map(int, (thread / "schedstat").read_bytes().split())
            found[thread.name] = nanoseconds / 1e9 - turns * _WAKING_SECONDS
    return found
