"""Makes and reads the CURVE key pair of a learner, and the one that its actors share."""

import os
import tomllib
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import tomli_w
import zmq
from zmq.utils import z85

from actorlearner.errors import UsageError, explain_os_error

Role = Literal["learner", "actor"]
_PEER = {"learner": "actor_public_key", "actor": "learner_public_key"}


@dataclass(frozen=True, repr=False)
class Key:
    public_key: str
    secret_key: str
    peer: str  # the other side's public key


def generate() -> dict[Role, Key]:
    learner, actor = ([half.decode() for half in zmq.curve_keypair()] for _ in range(2))
    return {"learner": Key(learner[0], learner[1], actor[0]), "actor": Key(actor[0], actor[1], learner[0])}


def write(folder: Path) -> None:
    keys = generate()
    for role in keys:
        if (path := folder / f"{role}.key").exists():
            raise UsageError(f"{path} exists, and runs may depend on it. Delete it or choose another folder.")
    with explain_os_error(f"write keys to {folder}"):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for role, key in keys.items():
            entries = {_PEER[role] if name == "peer" else name: value for name, value in asdict(key).items()}
            with open(os.open(folder / f"{role}.key", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
                file.write(tomli_w.dumps(entries))


def read(file: str, role: Role) -> Key:
    """Reads a role's key from `file`, which may also be the folder that holds both keys."""
    path = Path(file).expanduser()
    path = path / f"{role}.key" if path.is_dir() else path
    with explain_os_error(f"read the key {path}", "`actorlearner keygen DIR` makes keys."):
        data = path.read_bytes()
    with suppress(KeyError, ValueError, TypeError, AttributeError, zmq.ZMQError):
        entries = tomllib.loads(data.decode("utf-8-sig"))
        key = Key(entries["public_key"], entries["secret_key"], entries[_PEER[role]])
        if zmq.curve_public(key.secret_key.encode()) == key.public_key.encode() and len(z85.decode(key.peer)) == 32:
            return key
    raise UsageError(f"{path} is not the {role}.key that `actorlearner keygen` writes, or is damaged.")
