"""Finds out what this machine offers, and sets up a process that computes."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import DTypeLike
from threadpoolctl import ThreadpoolController

from actorlearner.errors import UsageError
from actorlearner.processes import resources, spinning

# A CUDA graph capture fails if another thread waits for the device meanwhile, so each holds this lock.
CAPTURE_LOCK = threading.Lock()
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def cpus() -> int:
    """Counts the CPUs that this process may use, by its affinity and its container's or job's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # of version 2, and of version 1
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
                count = min(count, max(1, quota // period)) if quota > 0 else count
    return count


def memory() -> int:
    """Returns the bytes that this process may use, within its container's, its job's or `ulimit`'s limit."""
    limits = [psutil.virtual_memory().total]
    if hasattr(psutil, "RLIMIT_AS") and (most := (process := psutil.Process()).rlimit(psutil.RLIMIT_AS)[0]) > 0:
        limits.append(max(0, most - process.memory_info().vms))  # what libraries have mapped counts against it too
    for folder in _cgroups("memory"):
        with suppress(OSError, ValueError):
            limits.append(int((folder / "memory.max").read_text()))
    return min(limits)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and of those above it, since a limit on any of them holds."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 has one tree, which names none
                group = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def card() -> str | None:
    """Returns the type of the GPU that torch sees, if any, without starting it."""
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


def device(name: str, option: str = "--device", turn: int = 0) -> torch.device:
    """Finds and tries a device. `auto` is a GPU if one works, and with a bare `cuda` the cards are taken in turn."""
    if name == "auto":
        name = seen if (seen := card()) and not fault_of(seen, turn) else "cpu"
    if cause := fault_of(name, turn):
        fix = "a build of torch that supports this GPU" if name.lower() == card() else "a GPU that is there"
        raise UsageError(f"{option} {name} cannot be used here ({cause}). Use cpu, or {fix}.")
    return _tried(name, turn)


def fault_of(name: str, turn: int = 0) -> str | None:
    """Says why a device cannot be used, if so. Torch also counts cards that its build has no code for."""
    try:
        _tried(name, turn)
    except (RuntimeError, AssertionError, ImportError) as error:
        return str(error).strip().splitlines()[0][:200]
    return None


def _tried(name: str, turn: int) -> torch.device:
    """Computes on a device, and returns it as its tensors name it."""
    index = f":{turn % max(1, torch.cuda.device_count())}" if name.lower() == "cuda" else ""
    (one := torch.ones(1, device=name.lower() + index)).add(1).item()
    return one.device


def has_bf16(where: torch.device) -> bool:
    """Says whether bf16 is faster than fp32 there, and not merely emulated."""
    if where.type == "cuda":
        return torch.cuda.get_device_capability(where)[0] >= 8
    return where.type == "cpu" and getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def precision(name: str, where: torch.device) -> str:
    """Decides `auto`, which a resolved config has only where bf16 would gain, for the device of this process."""
    return name if name != "auto" else "bf16" if has_bf16(where) else "fp32"


def acting_precision(learners: str, where: torch.device) -> str:
    """Returns the learner's precision if a device is fast at it. A CPU without the type takes several times as long."""
    is_fast = has_bf16(where) if learners == "bf16" else where.type != "cpu"
    return learners if is_fast else "fp32"


def dtype(kind: DTypeLike, where: torch.device) -> torch.dtype:
    """Returns torch's dtype for NumPy's. Only the CPU and CUDA get float64, since MPS has none."""
    narrow = kind == np.float64 and where.type not in ("cpu", "cuda")
    return torch.float32 if narrow else getattr(torch, np.dtype(kind).name)


def tensor(array: np.ndarray | torch.Tensor, where: torch.device) -> torch.Tensor:
    """Puts an array on a device, without waiting for a CUDA device to finish what it is doing."""
    found = torch.from_numpy(array) if isinstance(array, np.ndarray) else array
    if where.type == "cpu" and found.is_cpu:  # even a `to` that does nothing lets go of the GIL
        return found
    if where.type == "cpu" or not found.is_cpu:
        return found.to(where)
    found = found.to(dtype(np.float64, where)) if found.dtype == torch.float64 else found
    if where.type == "cuda":
        found = torch.empty(found.shape, dtype=found.dtype, pin_memory=True).copy_(found)
    return found.to(where, non_blocking=where.type != "mps")


def on_cpu(value: Any, copy: bool = True) -> Any:
    """Returns nested data with its tensors on the CPU. Without `copy`, those that are there already are shared."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=copy)
    if isinstance(value, Mapping):
        return {key: on_cpu(item, copy) for key, item in value.items()}
    return [on_cpu(item, copy) for item in value] if isinstance(value, list | tuple) else value


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Marks passes whose number of rows varies, since cuDNN would time its kernels again for each new shape."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def autocast_dtype(device: str) -> torch.dtype:
    """Returns the dtype in which hidden layers run on this type of device at the moment."""
    return torch.get_autocast_dtype(device) if device != "meta" and torch.is_autocast_enabled(device) else torch.float32


@contextmanager
def computing(threads: int) -> Iterator[None]:
    """Limits torch's and BLAS's threads, keeps torch's from spinning on busy cores, and keeps freed memory."""
    before = torch.get_num_threads()
    with resources.computing(threads), spinning.only_on_free_cores() if threads > 1 else nullcontext():
        torch.set_num_threads(threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)


@contextmanager
def learning(threads: int) -> Iterator[None]:
    """Sets up a learner's process, as `computing` does, and leaves its cores to torch and the kernels.

    OpenBLAS has a pool of its own, which spins long after each of a learner's few small products.
    """
    limit = None if "OPENBLAS_NUM_THREADS" in os.environ else 1
    with computing(threads), ThreadpoolController().select(threading_layer="pthreads").limit(limits=limit):
        yield


@contextmanager
def kernels(where: torch.device, autotune: bool, tf32: bool, deterministic: bool) -> Iterator[None]:
    """Sets torch's choice of kernels for a learner, and puts it back afterwards."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    settings: list[tuple[object, str, bool]] = [(cudnn, "benchmark", autotune and not deterministic)]
    if where.type == "cuda":
        torch.cuda.set_device(where)
        settings += [(cudnn, "allow_tf32", tf32), (matmul, "allow_tf32", tf32)]
    with ExitStack() as restore:
        for holder, name, value in settings:
            with suppress(RuntimeError):  # the user's script has made its own choice, through `fp32_precision`
                restore.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, value)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            restore.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
            torch.use_deterministic_algorithms(True)
        yield
