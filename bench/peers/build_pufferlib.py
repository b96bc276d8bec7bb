"""Builds PufferLib 3.0 and its C CartPole into the running interpreter, with nothing fetched from GitHub."""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import numpy as np


def edit(path: Path, pattern: str, replacement: str) -> None:
    text, count = re.subn(pattern, replacement, path.read_text(), flags=re.DOTALL)
    if not count:
        sys.exit(f"{path.name} has no {pattern}")
    path.write_text(text)


def pip(*words: str | Path, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", *words, "--no-deps", "--no-build-isolation"]
    subprocess.run(command, check=True, env={**os.environ, "NO_OCEAN": "1", **environment})


def build(folder: Path) -> None:
    # NO_OCEAN stops the downloads in setup.py, which then uses a name that it has not defined.
    (folder / "sitecustomize.py").write_text("import builtins\nbuiltins.c_extension_paths = []\n")
    pip("download", "pufferlib==3.0.0", "--dest", folder, PYTHONPATH=str(folder), NO_TRAIN="1")
    with tarfile.open(folder / "pufferlib-3.0.0.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    source = folder / "pufferlib-3.0.0"
    # It takes any nvcc to mean that torch has CUDA.
    edit(source / "setup.py", r'if shutil\.which\("nvcc"\)', 'if CUDA_HOME and shutil.which("nvcc")')
    pip("install", source, PYTHONPATH=str(folder))

    cartpole = Path("pufferlib/ocean/cartpole")
    edit(source / cartpole / "cartpole.h", r'#include "raylib.h"', "")
    edit(source / cartpole / "cartpole.h", r"const Color .*EndDrawing\(\);", "void c_render(Cartpole* env) {")
    includes = [f"-I{path}" for path in (sysconfig.get_path("include"), np.get_include())]
    library = sysconfig.get_path("platlib") / cartpole / "binding.so"
    # If this fails, only the trials of the C env do.
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", *includes, source / cartpole / "binding.c", "-lm", "-o", library])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        build(Path(temporary))
