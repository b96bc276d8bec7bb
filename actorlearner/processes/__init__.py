"""Starts, watches and ends child processes. Actors, evaluations, local ranks and env workers all go through here."""

from actorlearner.processes.child import STOP_SIGNALS, ExitStatus, error_of, seed_globals
from actorlearner.processes.parent import Child, Process, end, preload, removed_if_killed, reserve_files

__all__ = [
    "STOP_SIGNALS",
    "Child",
    "ExitStatus",
    "Process",
    "end",
    "error_of",
    "preload",
    "removed_if_killed",
    "reserve_files",
    "seed_globals",
]
