"""Makes the benchmarks importable."""

from pathlib import Path

import pytest


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    monkeypatch.setattr("os.environ", {})  # importing the benchmarks edits it
