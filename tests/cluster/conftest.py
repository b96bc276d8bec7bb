"""Ray, SLURM and torchrun listen on every interface, so they run in network namespaces with no route out."""

import os
import shutil
import subprocess
from dataclasses import dataclass

import pytest

from tests.commands import until


@dataclass
class Machine:
    address: str
    pid: int

    @property
    def prefix(self):
        return ["nsenter", f"--target={self.pid}", "--net"]

    def ip(self, line):
        subprocess.run([*self.prefix, "ip", *line.split()], check=True)


@pytest.fixture
def machines(commands):
    """Two namespaces, joined by a link named `wire` and to nothing else."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("network namespaces need util-linux and iproute2")
    if subprocess.run(["unshare", "--net", "ip", "link", "add", "type", "veth"], capture_output=True).returncode:
        pytest.skip("this user cannot make a network namespace with a veth link")
    pair = [Machine(f"10.77.0.{n}", commands.program("unshare", "--net", "sleep", "3600").pid) for n in (1, 2)]
    for machine in pair:
        until(lambda pid=machine.pid: os.readlink(f"/proc/{pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    pair[0].ip(f"link add wire type veth peer name wire netns {pair[1].pid}")
    for machine in pair:
        for line in ("link set lo up", f"address add {machine.address}/24 dev wire", "link set wire up"):
            machine.ip(line)
    return pair
