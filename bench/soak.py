"""Trains while actors are killed and paused, and the learner is killed and resumed, also in the middle of a save.

It signals only the processes of the run that it started. Exits 1 if a check fails.
"""

import argparse
import json
import math
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
from measure import ACTORLEARNER, HERE, megabytes, reports

from actorlearner.runs import checkpoints
from actorlearner.runs.files import UNFINISHED

PERIOD, TIMEOUT, REPORT = 5.0, 3.0, 0.25
FAULTS = {
    "kill an actor": 4,
    "pause an actor": 2,
    "freeze an actor": 2,
    "kill the learner": 1,
    "kill it in mid-save": 1,
}
FLAGS = (
    "--env-kwargs seconds=0.004 --actors 2 --envs-per-actor 32 --steps 1G --lr 5e-4 --episode-window 1000 --quiet "
    f"--checkpoint-seconds {PERIOD} --actor-timeout {TIMEOUT} --report-seconds {REPORT} --resume-if-exists"
)


class Soak:
    def __init__(self, run: Path, rng: random.Random) -> None:
        self.run, self.rng, self.log = run, rng, (run / "output.log").open("a")
        self.lost: list[float] = []  # seconds of training, at each death of the learner
        self.strays, self.unbalanced, self.cut_saves = 0, 0, 0
        self.start()

    def start(self) -> None:
        words = ["train", "--env", f"{HERE / 'sleepy.py'}:Sleepy", *FLAGS.split(), "--run-dir", str(self.run)]
        self.learner = subprocess.Popen([*ACTORLEARNER, *words], stdout=self.log, stderr=self.log)
        self.wait(lambda: (self.run / "processes.json").exists() and self.actors())

    def actors(self) -> list[psutil.Process]:
        listed = json.loads((self.run / "processes.json").read_text())["actors"]
        return [child for child in psutil.Process(self.learner.pid).children(recursive=True) if child.pid in listed]

    def wait(self, condition: Callable[[], object], pause: float = 0.1) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if self.learner.poll() is not None or time.monotonic() > deadline:
                self.learner.kill()
                sys.exit(f"the run ended or stalled:\n{(self.run / 'output.log').read_text()[-3000:]}")
            time.sleep(pause)

    def await_health(self) -> None:
        size = (self.run / "metrics.jsonl").stat().st_size

        def both_deliver() -> bool:
            with (self.run / "metrics.jsonl").open() as file:
                file.seek(size)
                return sum(line.count("actor_steps_per_second/") == 2 for line in file) >= 2

        self.wait(both_deliver)

    def inflict(self, fault: str) -> None:
        if fault.endswith("actor"):
            with suppress(psutil.NoSuchProcess):
                actor = self.rng.choice(self.actors())
                actor.send_signal(signal.SIGKILL if fault.startswith("kill") else signal.SIGSTOP)
                time.sleep(TIMEOUT + 1 if fault.startswith("freeze") else self.rng.uniform(0.2, TIMEOUT / 2))
                if fault.startswith("pause"):
                    actor.resume()
            return
        family = psutil.Process(self.learner.pid).children(recursive=True)
        if fault.endswith("mid-save"):
            self.wait(self.is_saving, 0.0005)
        self.learner.kill()
        self.learner.wait()
        self.cut_saves += self.is_saving()
        saved = checkpoints.newest(self.run)[1]["run"]
        self.lost.append(reports(self.run)[-1]["seconds"] - saved["seconds"])
        self.audit(saved["counts"])
        self.strays += sum(each.status() != psutil.STATUS_ZOMBIE for each in psutil.wait_procs(family, 6)[1])
        self.start()

    def is_saving(self) -> bool:
        return any((self.run / "checkpoints").glob(UNFINISHED + "*"))

    def audit(self, counts: dict[str, int]) -> None:
        self.unbalanced += counts["received"] != sum(counts.get(name, 0) for name in ("trained", "dropped", "queued"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run, rng, done, memory = Path(folder), random.Random(arguments.seed), Counter[str](), []
        soak, end = Soak(run, rng), time.monotonic() + 60 * arguments.minutes
        try:
            soak.wait(lambda: checkpoints.listed(run))
            while time.monotonic() < end:
                time.sleep(rng.uniform(0, 3))
                memory += [size] if math.isfinite(size := megabytes(soak.learner.pid)) else []
                soak.inflict(fault := rng.choices(list(FAULTS), list(FAULTS.values()))[0])
                done[fault] += 1
                soak.await_health()
        finally:
            soak.learner.terminate()
            soak.learner.wait()
        summary, rows = json.loads((run / "summary.json").read_text()), reports(run)
    soak.audit(summary["rollouts"])
    quarter, steps = max(1, len(memory) // 4), [row["env_steps"] for row in rows]
    early, late = statistics.median(memory[:quarter]), statistics.median(memory[-quarter:])
    last = next(row for row in reversed(rows) if "episode/return" in row)
    share, lost = last["episode/return"] / last["episode/length"], max(soak.lost, default=0)
    checks = {
        f"{done.total()} faults: {dict(done)}; {soak.cut_saves} saves were cut short": done.total()
        >= 5 * arguments.minutes,
        f"it takes the best action in {share:.1%} of steps (random play: 25%) after {steps[-1]:,}": share > 0.9,
        f"every rollout is accounted for: {summary['rollouts']}": not soak.unbalanced,
        f"at most {lost:.1f} s was lost at a time, with a checkpoint every {PERIOD:g} s": lost <= PERIOD + 2 * REPORT,
        f"memory went from {early:.0f} to {late:.0f} MB": late < 1.1 * early,
        f"{soak.strays} processes outlived their learner": not soak.strays,
        "the metrics have no overlap": steps == sorted(set(steps)),
    }
    for text, passed in checks.items():
        print("ok    " if passed else "FAILED", text)
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
