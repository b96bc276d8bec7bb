"""Calls the user's callbacks, and gives them the `run` with which they steer it."""

import io
import logging
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import summary

from actorlearner.config import imports
from actorlearner.data.spaces.conversion import as_array
from actorlearner.envs import calls
from actorlearner.envs.calls import EnvCall
from actorlearner.errors import UsageError
from actorlearner.learner.hooks import Hook
from actorlearner.policy.policy import Policy
from actorlearner.runs.reporting import Reporter
from actorlearner.runs.writer import RunWriter

log = logging.getLogger(__name__)


class Run:
    """Lets a callback steer the run. It is given to a callback that has a parameter named `run`."""

    def __init__(self, writer: RunWriter) -> None:
        self._progress = writer.run.progress
        self._trainers = writer.run.trainers
        self._writer = writer
        self._logged: set[str] = set()
        self._copies: tuple[int, dict[str, Policy]] | None = None

    @property
    def run_dir(self) -> Path:
        """Returns the run folder."""
        return self._writer.folder.path

    @property
    def policy(self) -> Policy:
        """Returns a copy of the present policy, on the CPU."""
        if len(self._trainers) > 1:
            raise UsageError(f"this run has the policies {', '.join(self._trainers)}. Use run.policies[NAME].")
        return next(iter(self.policies.values()))

    @property
    def policies(self) -> dict[str, Policy]:
        """Returns such a copy of each of a game's policies, by name."""
        if self._copies is None or self._copies[0] != self._progress.version:
            self._copies = self._progress.version, {name: each.policy_copy() for name, each in self._trainers.items()}
        return self._copies[1]

    def call_envs(self, method: str, /, *args: object, **kwargs: object) -> None:
        """Has a method called on every training env, and on those that are made later. It does not wait for that."""
        self._progress.env_calls += (calls.encode(method, args, kwargs),)

    def log(self, name: str, value: object) -> None:
        """Adds a number to this report, or puts text, an image or a Matplotlib figure in TensorBoard."""
        row = self._writer.row
        if not isinstance(name, str) or (name in row and name not in self._logged):
            raise UsageError(f"run.log needs a name that the run does not use itself, not {name!r}.")
        if not row:
            raise UsageError("run.log works only while a callback that was given `run` is being called.")
        if not isinstance(converted := _converted(name, value), float):
            self._writer.metrics.add(converted, self._progress.env_steps)
        elif math.isfinite(converted):
            self._logged.add(name)
            row[name] = converted

    def save(self) -> Path:
        """Saves a checkpoint that is never deleted, and returns its path."""
        return self._writer.saver.save_now(keep=True)


class Callbacks(Hook):
    """Gives each new row to the user's callbacks on rank 0, and tells every rank what they have decided."""

    def __init__(
        self,
        callbacks: Sequence[Callable[..., object]],
        run: Run | None,
        reporter: Reporter,
        send_calls: Callable[[tuple[EnvCall, ...]], None],
    ) -> None:
        """Only rank 0 has a `run`. `send_calls` takes all the calls to this rank's envs so far."""
        self._callbacks = [(each, {"run": run} if _asks_for_run(each) else {}) for each in callbacks]
        self._reporter = reporter
        self._progress = reporter.progress
        self._group = reporter.group
        self._send_calls = send_calls
        self._seen = reporter.env_steps
        self._sent = len(self._progress.env_calls)
        reporter.holds_rows = any(extra for _, extra in self._callbacks)

    def run(self, due: bool) -> None:
        if self._reporter.env_steps <= self._seen:
            return
        progress = self._progress
        stops, new = self._group.gather((self._call(), progress.env_calls[self._sent :]))[0]
        if new:
            progress.env_calls = (*progress.env_calls[: self._sent], *new)
            self._sent = len(progress.env_calls)
            self._send_calls(progress.env_calls)
        if stops:
            progress.stop("callback")

    def finish(self) -> None:
        if self._reporter.env_steps > self._seen:
            self._call()

    def _call(self) -> bool:
        """Calls them, and says whether one wants the run to stop."""
        self._seen = self._reporter.env_steps
        row = self._reporter.row
        try:
            with self._group.without_timeout():
                answers = [callback(dict(row), **extra) for callback, extra in self._callbacks if row]
        finally:
            self._reporter.release_row()
        return any(map(_is_false, answers))


def restored(names: Sequence[str]) -> list[Callable[..., object]]:
    """Imports the callbacks that a resumed run had, and warns of each that it must do without."""
    callbacks = []
    for name in names:
        if name.startswith(imports.UNIMPORTABLE):
            problem = "it was defined on the spot, and has no import path."
        else:
            try:
                callbacks.append(imports.load(name, "callback"))
                log.info(f"the callback {name} is called as before")
                continue
            except UsageError as error:
                problem = str(error)
        log.warning(
            f"the run goes on without its callback {name.removeprefix(imports.UNIMPORTABLE)}: {problem} "
            "To keep it, call `train` with `callbacks`, the same `run_dir` and `resume_if_exists=True`."
        )
    return callbacks


def _asks_for_run(callback: Callable[..., object]) -> bool:
    """Says whether it has a parameter `run` beside the report's, for which it has no value of its own."""
    parameters = imports.parameters(callback)
    if "run" not in list(parameters)[1:] or (run := parameters["run"]).kind is run.POSITIONAL_ONLY:
        return False
    return run.default is None or run.default is run.empty


def _is_false(answer: object) -> bool:
    """Says whether an answer is False as Python, NumPy or torch has it. None and 0 are not."""
    is_boolean = isinstance(answer, bool) or str(getattr(answer, "dtype", "")) in ("bool", "torch.bool")
    return is_boolean and np.prod(getattr(answer, "shape", ())) == 1 and not answer


def _converted(name: str, value: object) -> float | Summary:
    """Turns what a callback logs into a number, or into a summary for TensorBoard."""
    if isinstance(value, str):
        return summary.text(name, value)
    if hasattr(value, "savefig"):
        value.savefig(png := io.BytesIO(), format="png")
        value = Image.open(png)
    array = np.asarray(value.convert("RGBA")) if isinstance(value, Image.Image) else as_array(value)
    if array.size == 1 and array.ndim < 2 and array.dtype.kind in "biuf":
        return float(array.item())
    return summary.image(name, _pixels(name, array), dataformats="HWC")


def _pixels(name: str, array: np.ndarray) -> np.ndarray:
    """Returns an image as bytes, [H, W, C]."""
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.dtype.kind not in "biuf" or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)):
        raise UsageError(
            f"run.log({name!r}) takes a number, text, a Matplotlib figure, or an image with 1, 3 or 4 channels, "
            f"not {array.dtype} values of shape {array.shape}."
        )
    scale = 1 if array.dtype.kind in "iu" else 255
    if not 0 <= array.min() <= array.max() <= 255 / scale:
        raise UsageError(
            f"run.log({name!r}): an image holds integers from 0 to 255 or floats from 0 to 1, "
            f"not {array.dtype} values from {array.min()} to {array.max()}."
        )
    return np.atleast_3d(np.round(array.astype(float) * scale).astype(np.uint8))
