"""Compiles the kernels. The package's build hook loads this file too, so it imports only the standard library."""

import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

SOURCES = Path(__file__).parent
# Nothing here lets the compiler assume that numbers are finite: a NaN must reach the optimiser's check.
_FLAGS = ["-std=gnu11", "-O2", "-fopenmp-simd", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"]
_X86_FLAGS = {
    "avx2": ["-mavx2", "-mfma", "-mtune=haswell"],
    "avx512": ["-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mfma", "-mprefer-vector-width=512"],
}
# The compiler's flags for each instruction set of this architecture, slowest first.
INSTRUCTION_SETS = {
    "portable": list[str](),
    **(_X86_FLAGS if platform.machine().lower() in ("x86_64", "amd64") else {}),
}


class BuildError(Exception):
    """The kernels could not be compiled."""


def library_name(instruction_set: str) -> str:
    """Returns a file name that holds a digest of the sources and flags, so that no stale build is ever found."""
    digest = hashlib.sha256(repr([platform.system(), platform.machine(), _FLAGS, _X86_FLAGS]).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return f"kernels-{instruction_set}-{digest.hexdigest()[:16]}.so"


def build(instruction_set: str, folder: Path = SOURCES) -> Path:
    """Returns the library in `folder`. If it is not there yet, it is compiled and replaces those of older sources."""
    library = folder / library_name(instruction_set)
    if not library.exists():
        compile_to(library, INSTRUCTION_SETS[instruction_set])
        for other in set(folder.glob(f"kernels-{instruction_set}-*.so")) - {library}:
            other.unlink(missing_ok=True)
    return library


def compile_to(library: Path, flags: Sequence[str]) -> None:
    """Runs the compiler that CC names, or `cc`. The file appears whole, since several processes may build at once."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    try:
        with tempfile.TemporaryDirectory(prefix=".building-", dir=library.parent) as folder:
            draft = Path(folder, library.name)
            files = ["-shared", "-fPIC", "-pthread", str(SOURCES / "kernels.c"), "-o", str(draft), "-lm"]
            subprocess.run([*compiler, *_FLAGS, *flags, *files], check=True, capture_output=True, text=True)
            draft.replace(library)
    except subprocess.CalledProcessError as error:
        lines = [line for line in error.stderr.splitlines() if "error" in line] or [f"exit code {error.returncode}"]
        raise BuildError(f"{compiler[0]} failed: {lines[0]}") from error
    except OSError as error:
        missing = error.filename == compiler[0]
        raise BuildError(f"there is no C compiler named {compiler[0]}" if missing else str(error)) from error
