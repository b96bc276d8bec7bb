"""The other trainers. Each with_*.py runs in its own venv until it is killed, and reports through trial.py."""

import os
import secrets
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
_OLD = "gymnasium==0.29.1 numpy==1.26.4 ale-py==0.9.1 opencv-python-headless<4.12"


class Failed(Exception):
    """A system could not be installed or run. The benchmark says so and goes on."""


@dataclass(frozen=True)
class Peer:
    name: str
    script: str
    packages: str
    builder: str | None = None
    offline: bool = False
    with_torch: bool = True
    overrides: str = ""  # packages that replace what the others ask for

    def install(self, venvs: Path) -> None:
        venv, log = venvs / self.name, venvs / f"{self.name}.log"
        torch = f"torch=={version('torch').partition('+')[0]}" if self.with_torch else ""
        wanted, stamp = f"{torch} {self.packages} {self.overrides}".strip(), venv / "installed.txt"
        if stamp.exists() and stamp.read_text() == wanted:
            return
        print(f"installing {self.name}, see {log}", file=sys.stderr)
        venvs.mkdir(parents=True, exist_ok=True)
        python = venv / "bin/python"
        install = [python, "-m", "pip", "install"]
        steps = [[sys.executable, "-m", "venv", venv], [*install, *torch.split(), *self.packages.split()]]
        steps += [[*install, "--no-deps", *self.overrides.split()]] if self.overrides else []
        steps += [[python, HERE / self.builder]] if self.builder else []
        with log.open("w") as output:
            if any(subprocess.run(step, stdout=output, stderr=output).returncode for step in steps):
                raise Failed(f"it does not build, see {log}")
        stamp.write_text(wanted)

    def command(self, venvs: Path) -> list[str | Path]:
        return [*(_no_network() if self.offline else []), venvs / self.name / "bin/python", HERE / self.script]


def _no_network() -> list[str]:
    """Words that run a command with only a loopback interface."""
    words = ["unshare", "-rn" if os.geteuid() else "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    try:
        subprocess.run([*words, "true"], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", str(error)).strip()
        raise Failed(f"Ray asks cloud metadata addresses, and no network namespace could be made: {cause}") from None
    return words


def environment(**trial: object) -> dict[str, str]:
    return {
        **{f"TRIAL_{name}": str(value) for name, value in trial.items()},
        "PYTHONPATH": str(HERE),
        "WANDB_MODE": "disabled",
        "HF_HUB_OFFLINE": "1",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_worker_niceness": "0",  # or its workers yield to its own housekeeping
    }


SB3 = Peer("sb3", "with_sb3.py", "stable-baselines3==2.9.2 sb3-contrib==2.9.2 envpool==1.2.5")
SAMPLE_FACTORY = Peer("sample-factory", "with_sample_factory.py", f"sample-factory==2.1.1 {_OLD}")
RLLIB = Peer(
    "rllib",
    "with_rllib.py",
    "ray[rllib]==2.61.* gymnasium==1.2.2 ale-py opencv-python-headless pettingzoo==1.28.0 mpe2==1.2.0",
    offline=True,
)
PUFFERLIB = Peer(
    "pufferlib",
    "with_pufferlib.py",
    f"{_OLD} gym==0.23.0 pettingzoo==1.24.1 psutil pynvml rich rich-argparse pyro-ppl setuptools wheel",
    builder="build_pufferlib.py",
)
# Gymnax 1.x breaks Rejax, and RLtools' MKL clashes with torch's.
REJAX = Peer("rejax", "with_rejax.py", "rejax==0.1.3 jax==0.10.2", with_torch=False, overrides="gymnax==0.0.9")
RLTOOLS = Peer("rltools", "with_rltools.py", "rltools==2.2.1 mkl mkl-include gymnasium", with_torch=False)
