"""Starts one run of a study, on this machine or on a cluster, and follows it by the files that it writes."""

import logging
import os
import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from actorlearner import processes
from actorlearner.envs.make import Registration
from actorlearner.errors import RunFailed, UsageError
from actorlearner.launch.cluster import slurm
from actorlearner.launch.local import PRELOAD
from actorlearner.launch.local.children import start_child
from actorlearner.launch.local.signals import Signals
from actorlearner.launch.request import Callback, Request
from actorlearner.runs import files
from actorlearner.runs.console import log

_TAIL = 2**16  # bytes of a run's metrics


@dataclass(eq=False)
class Job:
    name: str
    folder: Path
    options: Mapping[str, Any]  # beside those that all share
    is_heard: bool = True  # whether its warnings are shown
    figures: dict[str, float] = field(default_factory=dict)  # the newest of each that the run has reported
    error: UsageError | RunFailed | None = None
    was_stopped: bool = False
    starts: int = 0

    @property
    def summary(self) -> dict[str, Any]:
        with suppress(OSError):
            return files.json_object((self.folder / "summary.json").read_bytes())
        return {}

    @property
    def is_finished(self) -> bool:
        return "test" in self.summary

    def read_figures(self) -> None:
        with suppress(OSError), (self.folder / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            for line in file.read().splitlines()[-8:]:
                self.figures |= files.json_object(line)

    def start(self, shared: Mapping[str, Any], callbacks: tuple[Callback, ...] | None) -> processes.Child:
        self.starts += 1
        place = {"run_dir": str(self.folder.absolute()), "resume_if_exists": True, "quiet": True}
        request = Request({**shared, **self.options, **place}, callbacks=callbacks, is_one_of_many=True)
        if shared.get("launcher") == "slurm":
            from actorlearner.launch.cluster.submit import send

            return slurm.Submitted(self.folder, lambda: send(request, request.options).job_id)
        sent = cloudpickle.dumps((Registration(request.options.get("env")), request))
        return start_child(partial(_train, sent), self.name)


class _Forwarder(logging.Handler):
    """Sends a run's warnings to the study, which says whose they are."""

    def __init__(self, pipe: Connection) -> None:
        super().__init__(logging.WARNING)
        self._pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):
            self._pipe.send(record.getMessage())


def _train(sent: bytes, pipe: Connection) -> None:
    processes.preload(PRELOAD, pristine=True)  # before any code of the user's has been loaded
    log.handlers[:] = [_Forwarder(pipe)]
    _, request = pickle.loads(sent)
    from actorlearner.launch.cluster import ranks, submit

    if request.options.get("launcher", "local") != "local":
        submit.send(request, request.options)
        return
    with Signals(second_exits=False) as signals:
        ranks.launch(request, signals)
