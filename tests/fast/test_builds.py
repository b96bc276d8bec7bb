"""How the kernels are built, and the same tests on builds that a run never uses."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from actorlearner.fast.native import binding, build

HERE = Path(__file__).parent


@pytest.fixture
def sources(tmp_path, monkeypatch):
    """A tiny library in place of the kernels."""
    (tmp_path / "kernels.c").write_text('#include "answer.h"\nint answer(void) { return ANSWER; }\n')
    (tmp_path / "answer.h").write_text("#define ANSWER 1\n")
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    return tmp_path


def test_a_library_is_built_once_and_again_when_any_source_changes(sources, monkeypatch):
    first = build.build("portable", sources)
    with monkeypatch.context() as without_compiler:
        without_compiler.setenv("CC", "no-such-compiler")
        assert build.build("portable", sources) == first
        (sources / "answer.h").write_text("#define ANSWER 2\n")
        with pytest.raises(build.BuildError, match="no C compiler named no-such-compiler"):
            build.build("portable", sources)
    second = build.build("portable", sources)
    assert binding.ctypes.CDLL(str(second)).answer() == 2
    assert list(sources.glob("*.so")) == [second]


def test_a_failed_build_says_why_and_leaves_nothing(sources):
    (sources / "answer.h").write_text("#error spoiled\n")
    with pytest.raises(build.BuildError, match="spoiled"):
        build.build("portable", sources)
    assert sorted(path.name for path in sources.iterdir()) == ["answer.h", "kernels.c"]


def test_a_struct_needs_every_field():
    with pytest.raises(TypeError, match="activation"):
        binding.STRUCTS["Mlp"](depth=0, layers=[])


def run_tests_on(library, flags, **environment):
    build.compile_to(library, flags)
    files = [
        str(HERE / f"test_{name}.py") for name in ("updates", "autograd", "acting", "screens", "soft_actor_critic")
    ]
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--capture=sys", "-p", "no:cacheprovider", *files]
    done = subprocess.run(command, env=os.environ | environment | {"KERNELS_UNDER_TEST": str(library)}, check=False)
    assert done.returncode == 0


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("tiles", [None, (16, 32), (4, 32)], ids=["this CPU", "AVX-512's tiles", "ARM's tiles"])
def test_the_sanitisers_find_nothing(tmp_path, tiles):
    compiler = shutil.which("gcc") or pytest.skip("needs gcc")
    runtimes = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # without the second, the first cannot follow torch's exceptions
    ]
    flags = [*build.INSTRUCTION_SETS[binding.instruction_sets()[-1]], "-O1", "-g", "-fno-sanitize-recover=all"]
    flags += ["-fsanitize=address,undefined,float-cast-overflow"]
    flags += [f"-DLANES={tiles[0]}", f"-DREGISTERS={tiles[1]}"] if tiles else []
    run_tests_on(tmp_path / "kernels.so", flags, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")
