import subprocess
import sys

import pytest

from tests.commands import ROOT


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_cpu_form_of_the_gpu_benchmark_fills_its_table():
    done = subprocess.run([sys.executable, ROOT / "bench/gpu.py", "--device", "cpu"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout
    assert done.stdout.count(" steps/s") >= 6
