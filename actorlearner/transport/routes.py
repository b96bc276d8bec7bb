"""Finds the address and the interface by which this machine reaches rank 0."""

import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def resolve(host: str) -> str:
    """Returns the address that this machine takes `host` for, preferring IPv4."""
    return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0] != socket.AF_INET)[4][0])


def address_towards(address: str) -> str:
    """Returns this machine's own address on the way to another. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return probe.getsockname()[0]


@contextmanager
def gloo_interface(addresses: Sequence[str]) -> Iterator[None]:
    """Has gloo use the interface that reaches rank 0, given rank 0's address as each rank knows it.

    Left to itself, gloo goes by the host's name, which often resolves to loopback. Ranks on rank 0's own machine may
    know it only as loopback too, so any other address counts first.
    """
    names = []
    with suppress(OSError):
        own = address_towards(min(addresses, key=is_loopback))
        names = [name for name, entries in psutil.net_if_addrs().items() if own in [each.address for each in entries]]
    if "GLOO_SOCKET_IFNAME" in os.environ or not names:
        yield
        return
    os.environ["GLOO_SOCKET_IFNAME"] = names[0]
    try:
        yield
    finally:
        del os.environ["GLOO_SOCKET_IFNAME"]
