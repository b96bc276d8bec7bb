"""Opens the key-value store in which ranks meet. Rank 0 serves it, unless torchrun does."""

import logging
import os
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from torch import distributed as dist

from actorlearner.algorithms.group import RankLost
from actorlearner.errors import UsageError
from actorlearner.runs import files
from actorlearner.transport import routes

log = logging.getLogger(__name__)


def serve(interface: str, timeout: float) -> dist.TCPStore:
    """Serves a store on a free port. The socket is ours, since torch's own would listen on every interface."""
    if sys.platform == "win32":  # a socket there is no file descriptor, which is what torch takes
        raise UsageError("several learners need Linux or macOS. Use --learners 1.")
    listener = socket.create_server((interface, 0))
    port, limit = listener.getsockname()[1], timedelta(seconds=timeout)
    return dist.TCPStore(
        interface or "127.0.0.1", port, None, True, limit, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def reach(host: str, port: int, timeout: float, serves: bool = False) -> dist.TCPStore:
    try:
        return dist.TCPStore(host, port, None, serves, timedelta(seconds=timeout), wait_for_workers=False)
    except RuntimeError as error:
        cause = f"cannot listen on port {port}" if serves else f"rank 0 is missing: nothing answers at {host}:{port}"
        raise RankLost(f"{cause} ({str(error).splitlines()[0][:200]})") from None


def from_environment(rank: int, home: Path, timeout: float) -> tuple[dist.Store, str]:
    """Returns the store and its host, which is MASTER_ADDR. Under a bare srun, rank 0 leaves its address in `home`."""
    variables = os.environ
    if "MASTER_ADDR" in variables and "MASTER_PORT" in variables:
        host, port = variables["MASTER_ADDR"], int(variables["MASTER_PORT"])
        if rank:
            log.info(f"rank {rank} is looking for rank 0 at {host}:{port}")
        store = reach(host, port, timeout, rank == 0 and variables.get("TORCHELASTIC_USE_AGENT_STORE") != "True")
        return dist.PrefixStore(f"actorlearner/{variables.get('TORCHELASTIC_RESTART_COUNT', 0)}", store), host
    note = _address_file(home)
    if rank == 0:
        address = _own_address()
        store = serve(address if address == "127.0.0.1" else "", timeout)
        home.mkdir(parents=True, exist_ok=True)
        files.write_text(note, f"{address} {store.port}")
        return store, "127.0.0.1"
    log.info(f"rank {rank} is looking for rank 0's address in {note}")
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError):
            if note.name in os.listdir(home):  # listing it refreshes what NFS has cached
                host, number = note.read_text().split()
                return reach(host, int(number), timeout), host
        time.sleep(0.2)
    raise RankLost(f"rank 0 is missing after {timeout:g} s, or {home} is not on a file system that all nodes share.")


def forget_address(home: Path) -> None:
    """Removes rank 0's address, once the ranks have met."""
    with suppress(OSError):
        _address_file(home).unlink()


def _address_file(home: Path) -> Path:
    step = [os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID")]
    return home / "-".join([".ranks", *step])


def _own_address() -> str:
    """Returns this node's address on the way to the node where srun runs."""
    if os.environ.get("SLURM_NNODES", "1") == "1":
        return "127.0.0.1"
    with suppress(KeyError, OSError):
        if not routes.is_loopback(address := routes.address_towards(os.environ["SLURM_LAUNCH_NODE_IPADDR"])):
            return address
    return socket.gethostname()
