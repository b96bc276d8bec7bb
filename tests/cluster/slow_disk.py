"""Importing these envs makes each save in the process take seconds, as on a busy network file system."""

import time

import torch

from tests.toys import Faulty, Slow

__all__ = ["Faulty", "Slow"]
_save = torch.save


def _save_slowly(*args, **kwargs):
    time.sleep(4)
    _save(*args, **kwargs)


torch.save = _save_slowly
