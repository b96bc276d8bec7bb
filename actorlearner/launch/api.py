"""Defines `actorlearner.train`, and the functions that make, save and load a policy."""

import os
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actorlearner import processes
from actorlearner.config import imports, loading
from actorlearner.config.schema import EvalConfig, section
from actorlearner.errors import UsageError
from actorlearner.launch.cluster import slurm
from actorlearner.launch.local import PRELOAD, PRELOAD_WITHOUT_TORCH
from actorlearner.launch.request import Callback, Request, Result, gather
from actorlearner.runs.console import print_messages

if TYPE_CHECKING:
    from actorlearner.policy.policy import Policy


def train(
    source: str | os.PathLike[str] | None = None,
    /,
    *,
    callbacks: Callback | Iterable[Callback] | None = None,
    **options: object,
) -> Result:
    """Trains a policy, saves the run in a folder, and returns a `Result`.

    `source` is a preset or a TOML file. `options` are those of the command, with underscores, and override the source.

    Each of `callbacks` is given each row of metrics.jsonl as a dict, and stops the run by returning False.
    One that has a parameter named `run` is also given a `Run`, with which to call the envs, log and save.
    A run that is resumed without `callbacks` has those again that can be imported.

    On Ctrl-C or another signal to stop, the run is saved, and then the signal takes its usual course.
    """
    each = tuple(callbacks) if isinstance(callbacks, Iterable) else () if callbacks is None else (callbacks,)
    if not all(map(callable, each)):
        raise UsageError(f"callbacks takes a function of one report, or a list of them, not {callbacks!r}.")
    for callback in each:
        _require_arguments(callback)
    result = start(_gathered(source, options), "train", callbacks=None if callbacks is None else each)
    if "signal" in result.summary:
        signal.raise_signal(result.signal)
    return result


def _require_arguments(callback: Callback) -> None:
    for name, each in list(imports.parameters(callback).items())[1:]:
        if name != "run" and each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            raise UsageError(f"a callback is given the report, and the run if it has a parameter `run`, not `{name}`.")


def load_policy(
    run: "str | os.PathLike[str] | Result", /, name: str | None = None, *, best: bool | None = None, **objects: object
) -> "Policy":
    """Loads the policy of a run or of a checkpoint file, on the CPU.

    A run gives its last policy, unless an earlier one is clearly better. `best=True` takes the run's best checkpoint,
    and `best=False` its last. `name` picks one of a game's several policies.

    A class of your own that the checkpoint names is imported. One that has no import path is passed again here,
    under its option's name: `policy`, `encoder`, `encoders`, `transforms`, `frozen_encoder` or `distribution`.
    """
    from actorlearner.launch.policies import saved_policy
    from actorlearner.runs import checkpoints

    return saved_policy(checkpoints.chosen(path_of(run), best)[1], objects, name).eval()


def path_of(run: "str | os.PathLike[str] | Result") -> Path:
    return run.run_dir if isinstance(run, Result) else Path(run).expanduser()


def make_policy(source: str | os.PathLike[str] | None = None, /, **options: object) -> "Policy":
    """Returns the untrained policy that `train` would start from with these options, on the CPU."""
    from actorlearner.launch.policies import untrained_policy

    return untrained_policy(_gathered(source, options))


def save_policy(policy: "Policy", path: str | os.PathLike[str], /) -> None:
    """Writes a policy as a file that `load_policy`, `warm_start`, `eval` and `export` take."""
    from actorlearner.launch.policies import write_policy

    write_policy(policy, Path(path).expanduser())


def _gathered(source: str | os.PathLike[str] | None, options: dict[str, Any]) -> dict[str, object]:
    """Gathers options from Python, where `warm_start` may also be a result or a policy."""
    first = options.get("warm_start")
    if isinstance(first, Result):
        return gather(source, options | {"warm_start": first.run_dir})
    if first is None or isinstance(first, str | os.PathLike):
        return gather(source, options)
    from actorlearner.launch.policies import starting_from

    return starting_from(gather(source, options | {"warm_start": None}), first)


def start(
    options: dict[str, Any],
    mode: str,
    resume: Path | None = None,
    callbacks: tuple[Callback, ...] | None = None,
    pristine: bool = False,
) -> Result:
    """Runs a job here, or hands it to a cluster. `pristine` says that this process has run no code of the user's."""
    known = _saved_options(resume) | options
    print_messages(known.get("quiet", False))
    processes.reserve_files(known.get("actors") or 0)
    # torch reads this when it is imported. Its warnings about a lost rank are pages of C++ frames.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    options = options | {"launcher": known.get("launcher", "local")}
    is_sent = options["launcher"] != "local" and slurm.IN_JOB not in os.environ
    if is_sent and callbacks:
        raise UsageError(
            f"callbacks run in this process, and launcher={options['launcher']!r} trains in another. "
            "Drop them and read the run's metrics.jsonl, or use the local launcher."
        )
    if options.get("seeds"):
        if resume or mode != "train":
            raise UsageError("--seeds starts runs of its own: use `train`, or resume the folder that holds the seeds.")
        processes.preload(PRELOAD, pristine=pristine)
        from actorlearner.launch.studies.seeds import train_seeds

        return train_seeds(options, callbacks)
    if is_sent:
        from actorlearner.launch.cluster.submit import send

        return send(Request(options, mode, resume), known)
    scored = section(EvalConfig, known).wanted or known.get("eval_scenarios")
    several = known.get("learners", 1) > 1
    without_torch = mode == "train" and known.get("inference") == "central" and not several
    if without_torch:
        processes.preload(PRELOAD_WITHOUT_TORCH, pristine=pristine)
    if scored or (mode == "train" and (known.get("actors") != 0 or several) and not without_torch):
        processes.preload(PRELOAD, pristine=pristine)  # before this process imports torch
    from actorlearner.launch.cluster.ranks import launch
    from actorlearner.runs.random_state import keeping_random_state

    if not resume and _restarted(options.get("run_dir")):
        options = options | {"resume_if_exists": True}
    if "SLURM_STEP_ID" in os.environ and "learners" in known:  # srun's tasks are ranks only if these are asked for
        options = options | {"learners": known["learners"]}
    with keeping_random_state():
        return launch(Request(options, mode, resume, callbacks))


def _restarted(run_dir: str | None) -> bool:
    """Returns whether SLURM or torchrun has restarted this job. torchrun does so even after a refusal of the folder."""
    from actorlearner.runs import folder

    if int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) and not run_dir:
        raise UsageError("torchrun --max-restarts needs --run-dir, so that a restarted job finds its checkpoint.")
    if run_dir and int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)):
        return folder.was_begun_by_this_launch(Path(run_dir).expanduser())
    return bool(run_dir and int(os.environ.get("SLURM_RESTART_COUNT", 0)))


def _saved_options(run: Path | None) -> dict[str, Any]:
    """Returns enough of a run's options to choose its launcher. The checkpoint has the last word."""
    if run is not None:
        from actorlearner.runs.folder import home_of

        with suppress(UsageError):
            return loading.gather(home_of(run) / "config.toml", {})
    return {}
