"""Runs the command line as a user would, and reads what runs leave behind."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from actorlearner.runs import checkpoints

ROOT = Path(__file__).parent.parent


class Command(subprocess.Popen):
    def __init__(self, words, folder, log, variables):
        self.log = log
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": "", **variables}
        with log.open("w") as file:
            super().__init__(words, cwd=folder, env=environment, stdout=file, stderr=subprocess.STDOUT)

    @property
    def output(self):
        return self.log.read_text()

    def says(self, text):
        until(lambda: text in self.output or self.poll() is not None, lambda: f"{text!r} in:\n{self.output}")
        assert text in self.output, self.output
        return self.output

    def ends(self, status=0, seconds=150):
        with suppress(subprocess.TimeoutExpired):
            self.wait(seconds)
        assert self.returncode == status, self.output
        return self.output

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)


class Commands:
    def __init__(self, folder):
        self.folder, self._started = folder, []

    def program(self, *words, **variables):
        log = self.folder / f"command-{len(self._started)}.log"
        self._started.append(Command(list(map(str, words)), self.folder, log, variables))
        return self._started[-1]

    def start(self, line, *more, prefix=(), **variables):
        return self.program(*prefix, sys.executable, "-m", "actorlearner", *line.split(), *more, **variables)

    def run(self, line, *more, status=0, **variables):
        return self.start(line, *more, **variables).ends(status)

    def end(self):
        for command in self._started:
            if command.poll() is None:
                for process in [*command.family(), command]:
                    with suppress(psutil.Error):
                        process.kill()
                command.wait()


def until(condition, what=lambda: "a condition", seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what()}"
        time.sleep(0.02)
    return result


def alive(processes):
    def runs(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False

    return list(filter(runs, processes))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def metrics(run):
    path = Path(run) / "metrics.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def summary(run):
    return json.loads((Path(run) / "summary.json").read_text())


def actor_pids(run):
    path = Path(run) / "processes.json"
    return json.loads(path.read_text())["actors"] if path.exists() else []


def checkpoint(run):
    return checkpoints.newest(Path(run))[1]


def weights(run):
    saved = checkpoint(run)["policies"]["main"]["weights"]
    return {name: value for name, value in saved.items() if isinstance(value, torch.Tensor)}


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def accounted_for(result):
    counts = result["rollouts"]
    return counts["received"] == counts["trained"] + counts["dropped"] + counts["queued"]
