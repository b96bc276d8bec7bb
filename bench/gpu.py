"""Runs the CUDA tests and times the GPU path, in under ten minutes and with no network. Prints a table for the docs.

A row that fails or runs out of time says so, and the others go on. Exits 1 if there was one.
"""

import argparse
import importlib.util
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import tensor_envs
import torch
import trials
from measure import ACTORLEARNER, HERE
from peers import Failed

SECONDS = 570  # for everything
# The most seconds that the tests, a row that compiles and any other row may take.
TEST_SECONDS, COMPILE_SECONDS, ROW_SECONDS = 150, 100, 45
DEEP = ["--env", f"{HERE / 'screens.py'}:Screens", "--env-backend", "tensor", "--encoder", "resnet"]
SLOW = ["--env", f"{HERE / 'sleepy.py'}:Sleepy", "--env-kwargs", "seconds=0.005", "--envs-per-actor", "4"]
SWITCHES = {
    "fp32": "--precision fp32",
    "bf16": "--precision bf16",
    "fp32, compiled": "--precision fp32 --compile",
    "bf16, compiled": "--precision bf16 --compile",
    "fp32, CUDA graphs": "--precision fp32 --cuda-graphs",
    "bf16, CUDA graphs": "--precision bf16 --cuda-graphs",
}
# A row's title, its most seconds, and what measures it within so many.
Row = tuple[str, float, Callable[[float], str]]


def run_tests(on_gpu: bool, seconds: float) -> str:
    """Runs the tests that need a card or, without one, those that stand in for them on the meta device."""
    words = ["-m", "cuda", "-n", "4"] if on_gpu else ["-k", "meta"]
    command = [sys.executable, "-m", "pytest", "-q", "tests/algorithms/test_devices.py", *words]
    try:
        done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        raise Failed("out of time") from None
    verdict = done.stdout.strip().rpartition("\n")[2]
    if done.returncode:
        print(done.stdout, done.stderr, file=sys.stderr)
        raise Failed(verdict)
    return verdict


def train(words: list[str], window: float, seconds: float) -> str:
    endless = ["--steps", "1G", "--report-seconds", "0.25", "--quiet", "--run-dir", "run"]
    command = [*ACTORLEARNER, "train", "--algo", "impala", *words, *endless]
    with trials.launch(command, trials.importing(HERE.parent)) as process:
        figures = trials.speed(process, window / 2, window, weigh=False, patience=seconds - 1.5 * window)
    return f"{figures['speed']:,.0f} steps/s"


def hover(trainer: Callable[..., dict[str, float]], options: dict, seconds: float) -> str:
    figures = trainer(tensor_envs.EXAMPLE | options, seconds=seconds)
    return f"{figures['speed']:,.0f} steps/s, return {figures['return']:.0f}"


def rsl_rl(options: dict, seconds: float) -> str:
    if not importlib.util.find_spec("rsl_rl"):
        return "not installed"
    return hover(partial(tensor_envs.rsl_rl, python=sys.executable), options, seconds)


def rows(device: str) -> Iterator[Row]:
    """Yields the rows that compile last, since those are the likeliest to use up the time."""
    on_gpu, on_device = device != "cpu", ["--device", device]
    window, envs, actors = (4, 64, min(32, 2 * (os.cpu_count() or 1))) if on_gpu else (1, 2, 2)
    yield "Tests", TEST_SECONDS, partial(run_tests, on_gpu)
    for mode in ("actor", "central"):
        layout = f"--inference {mode} --actors {actors} --batch-rollouts {actors // 2} --hidden 2048 2048"
        title = f"{actors} slow actors and a large MLP, `--inference {mode}`"
        yield title, ROW_SECONDS, partial(train, [*SLOW, *layout.split(), *on_device], window)
    options = {"device": device, "seed": 0} | ({} if on_gpu else {"steps": 100_000})
    yield "PPO on the example tensor env", ROW_SECONDS, partial(hover, tensor_envs.ours, options)
    yield "The same in rsl_rl", ROW_SECONDS, partial(rsl_rl, options)
    for name in sorted(SWITCHES, key=lambda name: "compiled" in name):
        words = [*DEEP, *SWITCHES[name].split(), *f"--envs-per-actor {envs} --rollout-length 16".split(), *on_device]
        if on_gpu or name in ("fp32", "bf16", "fp32, compiled"):
            limit = COMPILE_SECONDS if "compiled" in name else ROW_SECONDS
            yield f"IMPALA with the deep encoder, {name}", limit, partial(train, words, window)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    device = parser.parse_args().device
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. Install its CUDA build, or give --device cpu.")
    name = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    deadline, failed = time.monotonic() + SECONDS, False
    print(f"| {name}, {os.cpu_count()} cores, torch {torch.__version__} | Result |\n|---|---|", flush=True)
    for title, limit, measure in rows(device):
        try:
            if (left := deadline - time.monotonic()) < 10:
                raise Failed("out of time")
            result = measure(min(limit, left))
        except Failed as error:
            result, failed = f"failed: {error}", True
        print(f"| {title} | {result} |", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
