"""Compiles the native kernels into the wheel. Without a compiler the wheel is pure Python."""

import os
import platform
import runpy
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = "actorlearner/fast/native"


def platform_tag() -> str:
    """Names what the compiler builds for. On macOS that is one architecture, whatever Python itself was built for."""
    if platform.system() != "Darwin":
        return sysconfig.get_platform().replace("-", "_").replace(".", "_")
    major, minor, *_ = f"{os.environ.get('MACOSX_DEPLOYMENT_TARGET') or platform.mac_ver()[0]}.0".split(".")
    return f"macosx_{major}_{minor if major == '10' else 0}_{platform.machine()}"


class KernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, NATIVE, "build.py")))
        self._scratch = tempfile.TemporaryDirectory()
        editable = version == "editable"
        folder = Path(self.root, NATIVE) if editable else Path(self._scratch.name)
        with ThreadPoolExecutor() as pool:
            builds = {name: pool.submit(build["build"], name, folder) for name in build["INSTRUCTION_SETS"]}
        for name, done in builds.items():
            if done.exception():
                self.app.display_warning(f"the {name} kernels are left out: {done.exception()}")
            elif not editable:
                build_data["force_include"][str(done.result())] = f"{NATIVE}/{done.result().name}"
                # ctypes loads the library, so one wheel serves every version of Python.
                build_data.update(pure_python=False, tag=f"py3-none-{platform_tag()}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
