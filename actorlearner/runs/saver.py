"""Saves checkpoints in a background thread, and deletes those that are no longer wanted."""

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from actorlearner.config.schema import RunConfig
from actorlearner.errors import RunFailed
from actorlearner.runs import checkpoints
from actorlearner.runs.judge import Judge, has_nan

log = logging.getLogger(__name__)


class Saver:
    """Writes the judge's best policy before each checkpoint, and with each what the judge has decided by then."""

    def __init__(self, folder: os.PathLike[str], config: RunConfig, judge: Judge, epochs: Sequence[int] = ()) -> None:
        """`epochs` are the steps whose checkpoints are kept for good."""
        self._folder = folder
        self._config = config
        self._judge = judge
        self._epochs = list(epochs)
        self._thread = threading.Thread()

    @property
    def busy(self) -> bool:
        return self._thread.is_alive()

    @property
    def best(self) -> Path | None:
        return self._listed().get(self._judge.best.step) if self._judge.best else None

    @property
    def chosen(self) -> Path | None:
        """Returns the checkpoint that the run stands behind."""
        return (self._judge.earlier and self.best) or next(reversed(self._listed().values()), None)

    def save_later(self, state: Mapping[str, Any], epoch: bool) -> None:
        def try_to_save() -> None:
            try:
                save()
            except RunFailed as error:
                log.warning(f"{error} The run goes on, and will try again.")

        self.wait()
        save = self._saving(copied(state), epoch)
        self._thread = threading.Thread(target=try_to_save, name="saving")
        self._thread.start()

    def save_now(self, state: Mapping[str, Any], epoch: bool) -> None:
        self.wait()
        self._saving(copied(state, copy=False), epoch)()

    def save_best_now(self) -> None:
        self.wait()
        self._write_best(self._judge.best_state, self._judge.describe())

    def amend(self, step: int, samples: bool) -> None:
        """Writes a checkpoint again, with how its policies play and with what the judge has decided since."""
        if path := self._listed().get(step):
            state = checkpoints.read(path)
            for policy in state["policies"].values():
                policy["samples"] = samples
            self._write(state, self._judge.describe(), self._epochs)

    def wait(self) -> None:
        if self.busy:
            self._thread.join()

    def _saving(self, state: Mapping[str, Any], epoch: bool) -> Callable[[], None]:
        """Returns the work of saving. It holds the judge's present decisions, so that another thread may do it."""
        best, decided, step = self._judge.best_state, self._judge.describe(), state["run"]["env_steps"]

        def save() -> None:
            if best and best["run"]["env_steps"] != step:
                self._write_best(best, decided)
            self._write(state, decided, epochs := self._epochs + [step] * epoch)
            self._epochs = epochs
            wanted = {*epochs, decided["best"] and decided["best"][1]}
            for older, file in list(self._listed().items())[: -self._config.keep_checkpoints]:
                if older not in wanted:
                    file.unlink(missing_ok=True)

        return save

    def _write_best(self, state: Mapping[str, Any] | None, decided: Mapping[str, Any]) -> None:
        if state and state["run"]["env_steps"] not in self._listed():  # a file that is there may hold more
            self._write(state, decided, self._epochs)

    def _write(self, state: Mapping[str, Any], decided: Mapping[str, Any], epochs: list[int]) -> None:
        path = Path("checkpoints", f"step-{state['run']['env_steps']}.pt")
        if has_nan(state):
            raise RunFailed(f"{path.name} was not saved: the weights hold a NaN. Earlier checkpoints are whole.")
        try:
            path = Path(self._folder, path)
            path.parent.mkdir(exist_ok=True)
            checkpoints.write(path, {**state, "kept": {**decided, "epochs": epochs}})
        except OSError as error:
            raise RunFailed(f"cannot save {path}: {error.strerror or error}. Earlier checkpoints are whole.") from None

    def _listed(self) -> dict[int, Path]:
        return checkpoints.listed(Path(self._folder))


def copied(value: Any, copy: bool = True) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=copy)
    if isinstance(value, Mapping):
        return {key: copied(item, copy) for key, item in value.items()}
    return [copied(item, copy) for item in value] if isinstance(value, list | tuple) else value
