"""Sets how a process that computes uses threads and memory. It imports no torch."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from threadpoolctl import threadpool_limits


@contextmanager
def computing(threads: int) -> Iterator[None]:
    """Limits BLAS's threads, and has freed memory kept for reuse."""
    if sys.platform == "linux":
        # glibc gives large blocks back to the kernel, so each rollout and activation would fault its pages in anew.
        with suppress(AttributeError, OSError):
            mallopt, trim_threshold, mmap_threshold, top_pad = ctypes.CDLL(None).mallopt, -1, -3, -2
            mallopt(mmap_threshold, 2**25)
            mallopt(trim_threshold, 2**28)
            mallopt(top_pad, 2**26)
    with threadpool_limits(threads, user_api="blas"):
        yield
