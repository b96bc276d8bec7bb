"""What the benchmarks share: running the command line, and reading what it leaves."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import psutil

HERE = Path(__file__).parent
ACTORLEARNER = [sys.executable, "-m", "actorlearner"]
# These would pin OpenBLAS to the kernels of an older CPU.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)


def reports(run: Path) -> list[dict[str, float]]:
    path = run / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def rate(rows: Sequence[dict[str, float]], warm_up: float) -> float:
    first, *_, last = (row for row in rows if row["seconds"] >= warm_up)
    return (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])


def steps_per_second(words: Sequence[str], warm_up: float, seconds: float) -> float:
    """Real env steps trained on, after the warm-up."""
    with tempfile.TemporaryDirectory() as run:
        limits = f"--steps 1G --max-seconds {warm_up + seconds} --report-seconds 1 --quiet"
        subprocess.run([*ACTORLEARNER, "train", *words, *limits.split(), "--run-dir", run], check=True)
        return rate(reports(Path(run)), warm_up)


def megabytes(pid: int) -> float:
    """Of a process and all below it, with shared pages counted once (PSS)."""
    try:
        root = psutil.Process(pid)
        return sum(process.memory_full_info().pss for process in [root, *root.children(recursive=True)]) / 1e6
    except psutil.Error:  # one ended meanwhile
        return float("nan")


def spread(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"
