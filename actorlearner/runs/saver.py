"""Saves checkpoints in a background thread, and deletes those that are no longer wanted."""

import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

from actorlearner.config.plain_data import plain
from actorlearner.errors import RunFailed
from actorlearner.processes import hardware
from actorlearner.runs import checkpoints
from actorlearner.runs.checkpoints import Checkpoint, Kept
from actorlearner.runs.judge import Judge, training_entry
from actorlearner.runs.live_run import LiveRun

log = logging.getLogger(__name__)


class Saver:
    """Writes the judge's best policy before each checkpoint, and with each what the judge has decided by then."""

    def __init__(self, run: LiveRun, folder: os.PathLike[str], judge: Judge) -> None:
        self.options = plain(run.config.options()) | {"resume_if_exists": False}
        del self.options["run_dir"]
        self._run = run
        self._folder = folder
        self._judge = judge
        self._saved_steps = run.progress.env_steps
        self._thread = threading.Thread()

    @property
    def best(self) -> Path | None:
        return self._listed().get(self._judge.best.step) if self._judge.best else None

    @property
    def chosen(self) -> Path | None:
        """Returns the checkpoint that the run stands behind."""
        return (self._judge.earlier and self.best) or next(reversed(self._listed().values()), None)

    def light_copy(self) -> Checkpoint:
        """Returns a copy of the run's state without the replay buffer, which is too large to copy often."""
        state = self._state()
        for policy in state["policies"].values():
            policy["feed"] = {name: part for name, part in policy["feed"].items() if name != "buffer"}
        return hardware.on_cpu(state)

    def save_later(self, epoch: bool) -> None:
        """Saves a copy in the background. While the last is being written, it does so only for an `epoch`."""

        def try_to_save() -> None:
            try:
                save()
            except RunFailed as error:
                log.warning(f"{error} The run goes on, and will try again.")

        if epoch or not self._thread.is_alive():
            save = self._saving(epoch, copy=True)
            self._thread = threading.Thread(target=try_to_save, name="saving")
            self._thread.start()

    def save_now(self, keep: bool = False) -> Path:
        """Saves at once, and returns the file. With `keep`, or at the start of an epoch, it is never deleted."""
        progress = self._run.progress
        epoch = keep or progress.has_passed(progress.config.checkpoint_epoch, self._saved_steps)
        self._saving(epoch, copy=False)()
        return Path(self._folder, "checkpoints", f"step-{progress.env_steps}.pt")

    def save_best_now(self) -> None:
        self.wait()
        self._write_best(self._judge.best_state, self._judge.kept())

    def amend(self, step: int, samples: bool) -> None:
        """Writes a checkpoint again, with how its policies play and with what the judge has decided since."""
        if path := self._listed().get(step):
            state = checkpoints.read(path)
            for policy in state["policies"].values():
                policy["samples"] = samples
            self._write(state, self._judge.kept())

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _state(self) -> Checkpoint:
        run = self._run
        state = Checkpoint(options=self.options, run=run.progress.state(), policies=run.trainers.state_dict())
        if run.league:
            state["league"] = run.league.state_dict()
        return state

    def _saving(self, epoch: bool, copy: bool) -> Callable[[], None]:
        """Returns the work of saving. It holds the judge's present decisions, so that another thread may do it."""
        self.wait()
        judge = self._judge
        judge.task_moves = bool(self._run.progress.env_calls)
        judge.returns_mislead = self._run.returns_mislead
        if judge.source == "training" and (entry := training_entry(self._run)):
            judge.offer(entry, self.light_copy)
        step = self._saved_steps = self._run.progress.env_steps
        state = hardware.on_cpu(self._state(), copy)
        best = judge.best_state
        if epoch:
            judge.epochs.append(step)
        kept = judge.kept()

        def save() -> None:
            if best and best["run"]["env_steps"] != step:
                self._write_best(best, kept)
            self._write(state, kept)
            wanted = {*kept["epochs"], kept["best"] and kept["best"]["step"]}
            for older, file in list(self._listed().items())[: -self._run.config.run.keep_checkpoints]:
                if older not in wanted:
                    file.unlink(missing_ok=True)

        return save

    def _write_best(self, state: Checkpoint | None, kept: Kept) -> None:
        if state and state["run"]["env_steps"] not in self._listed():  # a file that is there may hold more
            self._write(state, kept)

    def _write(self, state: Checkpoint, kept: Kept) -> None:
        path = Path("checkpoints", f"step-{state['run']['env_steps']}.pt")
        if checkpoints.has_nan(state):
            raise RunFailed(f"{path.name} was not saved: the weights hold a NaN. Earlier checkpoints are whole.")
        try:
            path = Path(self._folder, path)
            path.parent.mkdir(exist_ok=True)
            checkpoints.write(path, {**state, "kept": kept})
        except OSError as error:
            raise RunFailed(f"cannot save {path}: {error.strerror or error}. Earlier checkpoints are whole.") from None

    def _listed(self) -> dict[int, Path]:
        return checkpoints.listed(Path(self._folder))
