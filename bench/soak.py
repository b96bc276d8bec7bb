"""Trains one run through many faults of its actors, envs, learners and folder, resuming it whenever it ends.

Each start with actors has local or central inference, by chance. The task `shop` has a pick among entities, a core, a
limit, a teacher and steps of uneven duration.
It signals only the processes of the run that it started. Exits 1 if a check fails.
"""

import argparse
import json
import math
import os
import random
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil
from measure import ACTORLEARNER, HERE, megabytes, reports

from actorlearner.runs import checkpoints
from actorlearner.runs.files import UNFINISHED

PERIOD = 5.0
TIMEOUT = 3.0
REPORT = 0.2
FLAGS = (
    "--rollout-length 8 --batch-rollouts 2 --steps 1G --lr 5e-4 "
    f"--checkpoint-seconds {PERIOD} --actor-timeout {TIMEOUT} --report-seconds {REPORT} --max-restarts 100 "
    "--resume-if-exists --no-double-buffer"
)
ENVS = shlex.quote(str(HERE / "troubled.py"))
# Each task's flags, which end with the env's keywords.
TASKS = {
    "plain": (  # A target for the entropy would keep the policy uncertain, so early in so large a budget.
        f"--env {ENVS}:Troubled --algo impala --entropy-target none --envs-per-actor 32 --episode-window 1000 "
        "--env-kwargs seconds=0.01"
    ),
    "shop": (
        f"--env {ENVS}:TroubledShop --teacher {ENVS}:most_urgent --picks jobs --limit wear=5 --duration-key duration "
        "--algo appo --hidden 32 --core gru --core-size 32 --envs-per-actor 8 --env-kwargs seconds=0.0005"
    ),
}
# The faults that a run lives through, with their weights.
MINOR = {
    "kill an actor": 30,
    "terminate an actor": 8,
    "pause an actor": 8,
    "freeze an actor": 3,
    "env: segfault": 20,
    "env: raise": 10,
    "env: exit": 10,
    "env: hang": 3,
    "kill the process server": 0.5,
    "move the folder": 4,
    "delete the folder": 0.5,
}
# The faults that end it, each with its learners, its actors for each, and the exit status that it must give.
FATAL = {
    "kill the learner": (1, 2, -9),
    "kill it in mid-save": (1, 2, -9),
    "terminate every process": (1, 2, 143),
    "kill rank 0": (2, 1, -9),
    "kill rank 1": (2, 1, 1),
    "inline env: exit": (1, 0, 1),
    "inline env: hang": (1, 0, 1),
    "inline env: chdir": (1, 0, 143),
}
SURROUNDINGS = ["", "exec >&-", "ulimit -Sn 24", 'export TMPDIR="$LONG"']


class Soak:
    def __init__(self, home: Path, task: str, rng: random.Random) -> None:
        self.home = home
        self.task = task
        self.rng = rng
        self.run = home / "run"
        self.log = (home / "output.log").open("a")
        self.lost: list[float] = []  # seconds of training, at each end of the learner
        self.counts: Counter[str] = Counter()  # of what went wrong, and of saves that were cut short
        self.decoys: list[Path] = []
        self.setting = self.doing = ""  # for the message of a failure
        (home / "orders").mkdir()
        (home / ("long" * 40)).mkdir()

    def start(self, learners: int, actors: int) -> None:
        self.learners = learners
        self.actor_count = learners * actors
        inference = self.rng.choice(["actor", "central"]) if actors else "actor"
        self.setting = f"--inference={inference} --learners={learners} --actors={actors}"
        self.doing = "the start"
        words = ["train", *FLAGS.split(), *self.setting.split(), "--run-dir", self.run.name]
        words += shlex.split(TASKS[self.task])
        shell = ["sh", "-c", f'{self.rng.choice(SURROUNDINGS)}\nexec "$@"', "sh"]
        self.learner = subprocess.Popen(
            [*shell, *ACTORLEARNER, *words, f"orders={self.home / 'orders'}"],
            cwd=self.home,
            env=os.environ | {"LONG": str(self.home / ("long" * 40))},
            stdout=self.log,
            stderr=self.log,
        )
        self.wait(lambda: self.listed().get("learner") == self.learner.pid)
        self.await_health()
        self.wait(lambda: checkpoints.listed(self.run))

    def listed(self) -> dict:
        path = self.run / "processes.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def actors(self) -> list[psutil.Process]:
        """Returns the live actors. Those of a process server that was killed are no longer among them."""
        listed = self.listed().get("actors", [])
        return [child for child in psutil.Process(self.learner.pid).children(recursive=True) if child.pid in listed]

    def wait(self, condition: Callable[[], object], pause: float = 0.1) -> None:
        deadline = time.monotonic() + 300
        while not condition():
            if self.learner.poll() is not None or time.monotonic() > deadline:
                self.fail("the run ended or stalled")
            time.sleep(pause)

    def fail(self, reason: str) -> None:
        sys.exit(f"{reason} ({self.setting}; {self.doing}):\n{(self.home / 'output.log').read_text()[-3000:]}")

    def await_health(self) -> None:
        """Waits for two more reports in which every actor has delivered."""
        path = self.run / "metrics.jsonl"
        self.wait(lambda: path.exists() and len(self.actors()) == self.actor_count)
        size = path.stat().st_size

        def all_deliver() -> bool:
            with path.open() as file:
                file.seek(size)
                return sum(line.count("actor_steps_per_second/") == self.actor_count for line in file) >= 2

        self.wait(all_deliver)

    def order(self, pid: int, fault: str) -> None:
        (self.home / "order").write_text(fault.rpartition(" ")[2])
        (self.home / "order").rename(self.home / "orders" / str(pid))

    def harm_actor(self, fault: str) -> None:
        actors = self.actors()
        if fault == "kill the process server" and self.learners > 1:
            # Rank 0's server holds rank 1 too, whose death ends the run and is a fault of its own.
            actors = [actor for actor in actors if actor.parent().ppid() != self.learner.pid]
        actor = self.rng.choice(actors)
        family = [actor, *actor.children(recursive=True)]
        if fault == "pause an actor":
            actor.suspend()
            time.sleep(self.rng.uniform(0.1, TIMEOUT / 4))
            return actor.resume()
        if fault == "kill the process server":
            server = actor.parent()
            family = server.children(recursive=True)
            server.kill()
        elif fault.startswith("env"):
            self.order(actor.pid, fault)
        else:
            actor.send_signal(
                {"kill": signal.SIGKILL, "terminate": signal.SIGTERM}.get(fault.split()[0], signal.SIGSTOP)
            )
        self.wait(lambda: actor.pid not in self.listed()["actors"])
        self.count_strays(family)

    def harm_folder(self, fault: str) -> None:
        """Takes the folder away, and puts an empty one under its name, which the run must leave alone."""
        before = self.run
        moved = before.rename(self.home / f"run-{len(self.decoys)}")
        self.run = moved
        if fault.startswith("delete"):
            self.await_health()
            before = moved
            self.run = moved.with_name(f"{moved.name}-continued")
            (moved / "run.json").unlink()
            shutil.rmtree(moved, ignore_errors=True)
            self.wait(lambda: checkpoints.listed(self.run))
            shutil.rmtree(moved, ignore_errors=True)
        before.mkdir()
        self.decoys.append(before)

    def end(self, fault: str) -> None:
        learner = psutil.Process(self.learner.pid)
        family = learner.children(recursive=True)
        if fault.startswith("inline"):
            self.order(learner.pid, fault)
            if fault.endswith("chdir"):
                self.wait(lambda: learner.cwd() == "/")
                self.await_health()
                learner.terminate()
        elif fault == "terminate every process":
            for process in [*family, learner]:
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        elif fault == "kill rank 1":
            os.kill(self.listed()["ranks"][1], signal.SIGKILL)
        else:
            if fault.endswith("mid-save"):
                self.wait(self.is_saving, 0.001)
            learner.kill()
        if (status := self.learner.wait(300)) != FATAL[fault][2]:
            self.fail(f"after {fault!r} the exit status was {status}")
        self.counts["cut saves"] += self.is_saving()
        saved = checkpoints.newest(self.run)[1]["run"]
        self.lost.append(reports(self.run)[-1]["seconds"] - saved["seconds"])
        rollouts = self.rollouts = saved["counts"]
        accounted = sum(rollouts.get(name, 0) for name in ("trained", "dropped", "queued"))
        self.counts["unbalanced"] += rollouts["received"] != accounted
        self.count_strays(family)

    def is_saving(self) -> bool:
        return any((self.run / "checkpoints").glob(UNFINISHED + "*"))

    def count_strays(self, family: Sequence[psutil.Process]) -> None:
        for process in psutil.wait_procs(family, 10)[1]:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    print(f"stray: {process.cmdline()}", flush=True)
                    self.counts["strays"] += 1
                    process.kill()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=TASKS, default="plain")
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--between", type=int, default=49, help="Faults between two ends of a run with actors.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    done: Counter[str] = Counter()
    memory = []
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), arguments.task, rng)
        try:
            while done.total() < arguments.faults:
                for fatal in rng.sample(list(FATAL), len(FATAL)):
                    soak.start(*FATAL[fatal][:2])
                    for fault in rng.choices(
                        list(MINOR), list(MINOR.values()), k=arguments.between * bool(soak.actor_count)
                    ):
                        soak.doing = fault
                        (soak.harm_folder if fault.endswith("folder") else soak.harm_actor)(fault)
                        soak.await_health()
                        done[fault] += 1
                    if FATAL[fatal][:2] == (1, 2) and math.isfinite(size := megabytes(soak.learner.pid)):
                        memory.append(size)
                    soak.doing = fatal
                    soak.end(fatal)
                    done[fatal] += 1
                    print(f"{done.total()} faults, the last of them: {fatal}", flush=True)
        finally:
            soak.learner.kill()
        rows = reports(soak.run)
        touched = sum(any(decoy.iterdir()) for decoy in soak.decoys)
    half = len(memory) // 2
    early = statistics.median(memory[:half])
    late = statistics.median(memory[half:])
    steps = [row["env_steps"] for row in rows]
    last = next(row for row in reversed(rows) if "episode/return" in row)
    share = last["episode/return"] / last["episode/length"]
    lost = max(soak.lost)
    print(f"{done.total()} faults: {dict(done)}; {soak.counts['cut saves']} saves were cut short")
    checks = {
        f"it takes the best action in {share:.1%} of steps (random play: 25%) after {steps[-1]:,}": share > 0.9,
        f"every rollout is accounted for: {soak.rollouts}": not soak.counts["unbalanced"],
        f"at most {lost:.1f} s was lost at a time, with a checkpoint every {PERIOD:g} s": lost <= PERIOD + 2 * REPORT,
        f"memory went from {early:.0f} to {late:.0f} MB": late < 1.1 * early,
        f"{soak.counts['strays']} processes outlived their actor or learner": not soak.counts["strays"],
        f"the run wrote into {touched} of the {len(soak.decoys)} folders that took its name": not touched,
        "the metrics have no overlap": steps == sorted(set(steps)),
    }
    for text, passed in checks.items():
        print("ok    " if passed else "FAILED", text)
    return int(not all(checks.values()))


if __name__ == "__main__":
    sys.exit(main())
