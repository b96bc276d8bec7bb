"""Submits a job to SLURM, and requeues it when its time is nearly up."""

import json
import logging
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from actorlearner.config import imports, loading, secrets
from actorlearner.config.plain_data import packed, plain
from actorlearner.config.schema import Config, flag
from actorlearner.errors import RunFailed, UsageError, explain_os_error
from actorlearner.launch.request import Request, Result
from actorlearner.processes import Child, ExitStatus

log = logging.getLogger(__name__)
IN_JOB = "SUBMITTED_BY_ACTORLEARNER"
_POLL_SECONDS = 5.0
_WARNINGS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


def submit(request: Request, config: Config, home: Path) -> Result:
    text = script(request, config, home)
    # The script is saved, so the job gets its secrets from the variables that sbatch passes on.
    with_secrets = packed(loading.options_with_secrets(request.options))
    variables = {loading.PREFIX + name.upper(): _text(value) for name, value in with_secrets.items()}
    if config.cluster.print_script:
        if variables:
            log.warning(f"the script leaves out secrets. Give them to the job in {', '.join(variables)}")
        print(text, end="")
        return Result(home, {})
    with explain_os_error(f"write to {home}", "Choose another --run-dir."):
        home.mkdir(parents=True, exist_ok=True)
        (home / "job.sh").write_text(text, "utf-8")
    if config.cluster.sbatch.get("wait"):
        log.info(f"waiting for the job to end; its output goes to {home / 'slurm.log'}")
    done = subprocess.run(
        ["sbatch", "--parsable"], input=text, capture_output=True, encoding="utf-8", env=os.environ | variables
    )
    job = done.stdout.strip().partition(";")[0]
    if done.returncode and not job:
        raise UsageError(f"sbatch refused the job: {done.stderr.strip()}\nSee --sbatch.")
    if done.returncode:
        raise RunFailed(f"job {job} ended with status {done.returncode}. See {home / 'slurm.log'}")
    log.info(f"submitted job {job}; its output goes to {home / 'slurm.log'}")
    return Result(home, {"job_id": job})


class Submitted(Child):
    """Is a job that a study waits for. One that an earlier start of the study has left in the queue is taken over."""

    def __init__(self, home: Path, submit: Callable[[], str]) -> None:
        note = home / "job.id"
        self._id = note.read_text() if note.is_file() else ""
        if not (self._id and self._is_queued()):
            note.write_text(job := submit())
            self._id = job
        self._asked = time.monotonic()
        self._has_ended = False

    def wait(self, seconds: float | None = 0) -> ExitStatus | None:
        if not self._has_ended and time.monotonic() - self._asked > _POLL_SECONDS:
            self._asked = time.monotonic()
            self._has_ended = not self._is_queued()
        return ExitStatus(f"ended as job {self._id}. See its slurm.log.") if self._has_ended else None

    def terminate(self) -> None:
        subprocess.run(["scancel", self._id], capture_output=True)

    kill = terminate

    def _is_queued(self) -> bool:
        """Says so too if SLURM does not answer."""
        listed = subprocess.run(["squeue", "--noheader", "--me", "--format=%i"], capture_output=True, text=True)
        return bool(listed.returncode) or self._id in listed.stdout.split()


def script(request: Request, config: Config, home: Path) -> str:
    actor = config.actor
    compute = config.compute
    devices = compute.device, actor.actor_device
    settings: dict[str, object] = {
        "job-name": "actorlearner",
        "ntasks": config.cluster.learners,
        "cpus-per-task": (request.mode == "train") * actor.actors * actor.actor_threads + compute.threads,
        **({"gpus-per-task": 1, "gpu-bind": "none"} if any(device.startswith("cuda") for device in devices) else {}),
        "signal": "USR1@90",
        "requeue": True,
        "output": "/dev/null",  # the script redirects it, since sbatch reads % and \ in a path as patterns
        **{name.lower().replace("_", "-").lstrip("-"): value for name, value in config.cluster.sbatch.items()},
    }
    if str(settings["ntasks"]) != str(config.cluster.learners):
        raise UsageError("each task is a learner: give --learners, and drop ntasks from --sbatch.")
    options = {name: value for name, value in request.options.items() if name != "print_script"}
    words = ["resume", str(home)] if request.resume else [request.mode]
    words += _flags(options | {"resume_if_exists": True})
    if request.resume and request.resume.is_file():
        raise UsageError("a requeued job must take the newest checkpoint: name the run's folder, not a file in it.")
    lines = [
        "#!/bin/sh",
        *(_directive(name, value) for name, value in settings.items() if value is not False),
        f"mkdir -p {shlex.quote(str(home))} || exit",
        *([f"exec >>{shlex.quote(str(home / 'slurm.log'))} 2>&1"] if settings["output"] == "/dev/null" else []),
        f"cd {shlex.quote(os.getcwd())} || exit",
        f"export {IN_JOB}=1 SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK",
        "export SLURM_KILL_BAD_EXIT=0 SLURM_WAIT=0",  # or srun may kill rank 0 in mid-save, once another rank has ended
        f"exec srun {shlex.join([sys.executable, '-m', 'actorlearner', *words])}",
    ]
    return "\n".join(lines) + "\n"


def requeue_if_due(number: int | None) -> None:
    """Requeues a job that the signal `number` has stopped, if that was a time warning or a preemption."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job or not (number in _WARNINGS or (number == signal.SIGTERM and _is_in_grace_time(job))):
        return
    log.info(f"requeueing job {job}")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(f"could not requeue job {job} ({error}). The run is saved: submit it again.")


def _is_in_grace_time(job: str) -> bool:
    """Returns whether the job has been preempted and still runs. SLURM does not requeue one that ends in that time."""
    with suppress(OSError, subprocess.SubprocessError):
        question = ["squeue", "--noheader", f"--jobs={job}", "--Format=State,PreemptTime"]
        return bool(re.match(rb"RUNNING\s+\d", subprocess.run(question, capture_output=True, timeout=30).stdout))
    return False


def _directive(name: str, value: object) -> str:
    text = str(value)
    if not re.fullmatch(r"[a-z][a-z-]*", name) or not text.isprintable():
        raise UsageError(f"--sbatch takes sbatch's long options with values on one line, not {name!r}={value!r}.")
    if secrets.hidden(text, name) != text:
        raise UsageError(
            f"--sbatch {name} would put a secret in the script. Export it in your shell, for sbatch to pass on."
        )
    if re.search(r"[^\w@%+=:,./-]", text):
        text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
    return f"#SBATCH --{name}" + ("" if value is True else f"={text}")


def _flags(options: Mapping[str, object]) -> Iterator[str]:
    for name, value in plain(options).items():
        if imports.UNIMPORTABLE in str(value):
            raise UsageError(
                f"a batch job cannot import {flag(name)}. Move it to a module, and name it as module:name."
            )
        if isinstance(value, bool):
            yield flag(name if value else f"no_{name}")
        else:
            yield f"{flag(name)}={_text(value)}"


def _text(value: object) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)
