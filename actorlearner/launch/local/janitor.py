"""A tiny process that outlives the learner, even one that is killed, and clears up after it.

It runs as a script, with the standard library alone. It reads `+PID` and `-PID` lines until its input closes.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time

_GRACE_SECONDS = 3.0


class Janitor:
    def __init__(self, folders: list[str]) -> None:
        command = [sys.executable, "-I", "-S", __file__, *folders]
        # Windows has no sessions. There a group of its own keeps the terminal's Ctrl-C from it.
        flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
            creationflags=flags,
        )

    def tell(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())

    def close(self) -> None:
        """The learner is ending in good order, and clears up by itself."""
        self.tell("done")
        self._process.communicate()


def signal_family(pid: int, number: int) -> bool:
    """Signals a child, and the processes that it has started. Says whether there were any."""
    for send in (getattr(os, "killpg", os.kill), os.kill):  # it may not lead its own group yet
        with contextlib.suppress(OSError):
            send(pid, number)
            return True
    return False


def _main(folders: list[str]) -> None:
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    pids: set[int] = set()
    for line in sys.stdin:
        if line == "done\n":
            return
        (pids.add if line[0] == "+" else pids.discard)(int(line[1:]))
    pids = {pid for pid in pids if signal_family(pid, signal.SIGTERM)}
    deadline = time.monotonic() + _GRACE_SECONDS
    while os.name == "posix" and pids and time.monotonic() < deadline:
        time.sleep(0.05)
        pids = {pid for pid in pids if signal_family(pid, 0)}
    for pid in pids:
        signal_family(pid, getattr(signal, "SIGKILL", signal.SIGTERM))
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(folder)


if __name__ == "__main__":
    _main(sys.argv[1:])
