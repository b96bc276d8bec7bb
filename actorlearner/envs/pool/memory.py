"""Shared memory with no name, so that the kernel frees it when its last user ends, however that happens."""

import os
import tempfile

_CHUNK = 1 << 20


def reserve(size: int) -> int:
    """A file descriptor for `size` bytes, or an OSError.

    Every page is claimed now: one that is found missing on first use is a bus error.
    """
    descriptor = _nameless_file()
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:
            written = 0
            while written < size:
                written += os.write(descriptor, bytes(min(_CHUNK, size - written)))
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def _nameless_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("actorlearner-envs")  # not counted against a container's small /dev/shm
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
