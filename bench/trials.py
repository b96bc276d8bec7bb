"""One measurement of one system, for throughput.py."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from measure import HERE, megabytes, rate, reports
from peers import Failed

PATIENCE = 120  # seconds for a system to start
# These free the others' shared memory and semaphores, and then end by themselves.
CLEANERS = ("resource_tracker", "torch_shm_manager")
# Otherwise every launch would compile its sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def importing(checkout: Path) -> dict[str, str]:
    """Returns the variables that measure this checkout, whichever is installed, and find the shared encoder."""
    return {"PYTHONPATH": os.pathsep.join([str(checkout), str(HERE / "peers")])}


@dataclass
class Process:
    popen: subprocess.Popen
    folder: Path
    launched: float
    memory: list[float] = field(default_factory=list)

    def wait_until(self, done: Callable[[], bool], seconds: float, weigh: bool = False) -> bool:
        """Whether that happened, or the process ended well, within so many seconds of its launch."""
        while not done():
            if code := self.popen.poll():
                raise Failed(f"exit code {code}: {self.last_line()}")
            if code == 0:
                return True
            if (age := time.time() - self.launched) > seconds:
                return False
            if weigh and age > 2 * (len(self.memory) + 1):  # rarely, as it stalls the processes that it reads
                self.memory.append(megabytes(self.popen.pid))
            time.sleep(0.25)
        return True

    def last_line(self) -> str:
        return (self.folder / "output").read_text(errors="replace").strip().rpartition("\n")[2]

    def kill(self) -> None:
        tree = set()
        with suppress(psutil.Error):
            tree.update(psutil.Process(self.popen.pid).children(recursive=True))
        for process in psutil.process_iter():  # orphans have left the tree, but not the session
            with suppress(OSError):
                if os.getsid(process.pid) == self.popen.pid:
                    tree.add(process)
        for process in tree:
            with suppress(psutil.Error):
                if not any(name in " ".join(process.cmdline()) for name in CLEANERS):
                    process.kill()
        self.popen.wait()


@contextmanager
def launch(command: Sequence[str | Path], environment: Mapping[str, str] | None = None) -> Iterator[Process]:
    """Runs it in a temporary folder, and ends its whole process tree afterwards."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, open(f"{folder}/output", "w") as output:
        places = {"TMPDIR": folder, "TRIAL_FOLDER": f"{folder}/run"}
        os.mkdir(places["TRIAL_FOLDER"])
        settings = {"cwd": folder, "env": {**os.environ, **places, **(environment or {})}, "start_new_session": True}
        launched = time.time()
        popen = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **settings)
        process = Process(popen, Path(folder), launched)
        try:
            yield process
        finally:
            process.kill()


def speed(
    process: Process, warm_up: float, seconds: float, weigh: bool, patience: float = PATIENCE
) -> dict[str, float]:
    """Over a window that begins and ends on an update, `warm_up` seconds after the first report."""

    def window() -> list[dict[str, float]]:
        rows = reports(process.folder / "run")
        return [row for row in rows if row["seconds"] >= rows[0]["seconds"] + warm_up]

    def full() -> bool:
        return bool(rows := window()) and rows[-1]["seconds"] - rows[0]["seconds"] >= seconds

    if not process.wait_until(full, patience + warm_up + seconds, weigh) or not full():
        raise Failed(f"too few updates to measure: {process.last_line()}")
    memory = [value for value in process.memory if not math.isnan(value)]
    return {"speed": rate(window(), 0)} | ({"memory": max(memory)} if memory else {})


def time_to_solve(process: Process, cap: float) -> dict[str, float]:
    """Until learning stops, so without anyone's last save or exit. Infinite if that is after the cap."""
    run = process.folder / "run"
    mark, summary = run / "solved", run / "summary.json"
    process.wait_until(lambda: mark.exists() or summary.exists(), cap)
    if summary.exists() and json.loads(summary.read_text())["stop_reason"] == "return":
        mark = run / "metrics.jsonl"  # ours writes its last report as it stops learning
    seconds = mark.stat().st_mtime - process.launched if mark.exists() else math.inf
    return {"seconds": seconds if seconds <= cap else math.inf}


def import_torch() -> dict[str, float]:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    return {"seconds": time.perf_counter() - began}


def stages(flags: str, device: str) -> dict[str, float]:
    command = [sys.executable, HERE / "stages.py", "--device", device, *flags.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | importing(HERE.parent))
    if done.returncode:
        raise Failed(done.stderr.strip().rpartition("\n")[2])
    return json.loads(done.stdout.splitlines()[-1])
