"""Makes up observations on which the kernels are tried beside the Python."""

import numpy as np

from actorlearner.data.spaces.observations import Leaf
from actorlearner.data.spaces.storage.sequence import SequenceLeaf

_MOST_ENTITIES = 5


def observations(leaf: Leaf, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """Returns [*shape, *leaf.shape] values as a rollout stores them."""
    size = (*shape, *leaf.shape)
    values: np.ndarray
    if leaf.sizes:
        values = (rng.integers(leaf.sizes, size=(*shape, len(leaf.sizes))) + leaf.starts).reshape(size)
    elif leaf.dtype.kind == "f":
        values = rng.normal(1, 2, size)
        values[(-1,) * len(shape)] *= 20  # beyond the normaliser's clip
    else:
        values = rng.integers(2, size=size)
    if isinstance(leaf, SequenceLeaf):
        values[..., -1] = 1
        values *= np.arange(leaf.shape[0])[:, None] < rng.integers(_MOST_ENTITIES + 1, size=(*shape, 1, 1))
    return values.astype(leaf.dtype)
