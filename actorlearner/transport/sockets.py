"""Opens the two ends of the transport, and refuses addresses that are wrong or unsafe."""

import ipaddress
import re
import socket
import stat
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import zmq
from zmq.auth.thread import ThreadAuthenticator

from actorlearner.errors import UsageError
from actorlearner.transport.keys import Key
from actorlearner.transport.wire import MAX_BYTES, Frame

DEFAULT_BIND = "tcp://127.0.0.1:5555"
# These are plain integers, since combining pyzmq's enums takes as long as sending a frame.
_LAST_FRAME = int(zmq.NOBLOCK)
_MORE_FRAMES = int(zmq.NOBLOCK | zmq.SNDMORE)
_LEND_FROM = 2**19  # lending a frame costs a message to pyzmq's own thread, which is more than a smaller one's copy


def check_address(address: str, binding: bool) -> None:
    kind, _, place = address.partition("://")
    port = re.fullmatch(r".+:(\d+|\*)", place)
    if kind == "tcp" and port and (binding if port[1] in ("*", "0") else int(port[1]) < 2**16):
        return
    if kind == "ipc" and sys.platform == "win32":
        raise UsageError(f"{address} needs Linux or macOS. Write tcp://127.0.0.1:PORT.")
    if kind == "ipc" and len(place.encode()) > zmq.IPC_PATH_MAX_LEN > 0:
        raise UsageError(f"the path in {address} is longer than {zmq.IPC_PATH_MAX_LEN} bytes. Use a shorter one.")
    if kind not in ("ipc", "inproc") or not place:
        raise UsageError(f"{address!r} is not an address. Write tcp://HOST:PORT or ipc://PATH.")


class Listener:
    """Owns the learner's ROUTER socket. `local` is a second address, private to this user, that needs no key."""

    def __init__(
        self, address: str | None, key: Key | None = None, insecure: bool = False, local: str | None = None
    ) -> None:
        with ExitStack() as stack:
            # inproc needs the one context that actor threads can find too.
            shared = address and address.startswith("inproc")
            context = zmq.Context.instance() if shared else stack.enter_context(zmq.Context())
            self.socket = stack.enter_context(_open(context, zmq.ROUTER, address or "", None))
            self.socket.router_mandatory = True  # so that sending tells who has gone
            self.local = local and self._bind(local, stack)
            if key:  # it covers the addresses that are bound from here on
                authenticator = ThreadAuthenticator(context)
                authenticator.start()
                stack.callback(authenticator.stop)
                admitted = SimpleNamespace(callback=lambda domain, public_key: public_key == key.peer.encode())
                authenticator.configure_curve_callback("*", admitted)
                self.socket.curve_secretkey = key.secret_key.encode()
                self.socket.curve_server = True
            if address:
                check_address(address, binding=True)
            self.address = address and self._bind(numeric(address, key is not None or insecure), stack)
            self.close = stack.pop_all().close

    def _bind(self, address: str, stack: ExitStack) -> str:
        path = Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None
        if path and path.exists():  # ZeroMQ would take the path over without a word
            if not stat.S_ISSOCK(path.stat().st_mode):
                raise UsageError(f"cannot bind {address}: {path} exists and is not a socket. Choose another path.")
            with socket.socket(socket.AF_UNIX) as trial:
                if trial.connect_ex(str(path)) == 0:
                    raise UsageError(f"cannot bind {address}: the address is already in use. Choose another --bind.")
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            cause = zmq.strerror(error.errno or 0)
            raise UsageError(f"cannot bind {address}: {cause[:1].lower()}{cause[1:]}. Choose another --bind.") from None
        if path and path.exists():
            path.chmod(0o600)
            stack.callback(path.unlink, missing_ok=True)
        return self.socket.getsockopt_string(zmq.LAST_ENDPOINT)


def connect(address: str, key: Key | None) -> zmq.Socket:
    """Returns an actor's DEALER socket, connected to `address`."""
    check_address(address, binding=False)
    dealer = _open(zmq.Context.instance(), zmq.DEALER, address, key)
    if key:
        dealer.curve_serverkey = key.peer.encode()
    try:
        dealer.connect(address)
    except zmq.ZMQError as error:
        dealer.close(0)
        raise UsageError(f"cannot connect to {address}: {zmq.strerror(error.errno or 0)}.") from None
    return dealer


def send(sender: zmq.Socket, frames: Sequence[Frame]) -> None:
    """Sends a message without blocking, in a fraction of the time that `send_multipart` takes."""
    for frame in frames[:-1]:
        sender.send(frame, _MORE_FRAMES, len(frame) < _LEND_FROM)
    sender.send(frames[-1], _LAST_FRAME, len(frames[-1]) < _LEND_FROM)


def receive(receiver: zmq.Socket) -> list[memoryview] | None:
    """Returns the frames of a message without copying them, or None if no message waits."""
    try:
        frame = receiver.recv(_LAST_FRAME, False)
    except zmq.Again:
        return None
    frames = [frame.buffer]
    while frame.more:
        frame = receiver.recv(_LAST_FRAME, False)
        frames.append(frame.buffer)
    return frames


def reachable(address: str) -> str:
    """Returns a bound address as actors elsewhere would write it."""
    return re.sub(r"//(0\.0\.0\.0|\[::\]):", f"//{socket.gethostname()}:", address)


def _open(context: zmq.Context, kind: int, address: str, key: Key | None) -> zmq.Socket:
    opened = context.socket(kind)
    opened.linger = 500
    opened.maxmsgsize = MAX_BYTES
    opened.ipv6 = "[" in address
    if key:
        opened.curve_publickey = key.public_key.encode()
        opened.curve_secretkey = key.secret_key.encode()
    return opened


def numeric(address: str, may_be_public: bool) -> str:
    """Resolves the host's name, which ZeroMQ cannot bind, and refuses a public address unless it `may_be_public`."""
    if not address.startswith("tcp://"):
        return address
    host, _, port = address.removeprefix("tcp://").rpartition(":")
    if host != "*" and not host.startswith("[") and host not in dict(socket.if_nameindex()).values():
        try:
            host = socket.gethostbyname(host)
        except (OSError, UnicodeError):
            raise UsageError(f"cannot bind {address}: there is no host {host!r}.") from None
    loopback = host == "lo"
    with suppress(ValueError):
        loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    if not loopback and not may_be_public:
        raise UsageError(
            f"binding {address} would let anyone who can reach it train this policy and read its weights. "
            "Give --key (see `actorlearner keygen`), or --insecure on a network that you trust."
        )
    return f"tcp://{host}:{port}"
