"""Lays a rollout's small arrays end to end in one record, and its episodes in one table.

A small array costs the queuer far more to decode, check and stack than its bytes do. Records are checked in a few
calls each, and a batch's records are stacked in one call for each array.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import msgpack
import numpy as np

from actorlearner.data.rollout import ArraySpec, Axes, RolloutSpec, join_episodes
from actorlearner.transport import wire

MAX_INFO_KEYS = 4096
_SMALL = 2**14  # bytes, from which copying an array twice more costs as much as a record saves
_NEEDED_COLUMNS = {"step", "slot", "return", "length"}
_ALL_BYTES = bytes(range(256))


class Place(NamedTuple):
    """Says where an array lies in a record."""

    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    size: int  # in bytes
    column_axis: int


class Layout:
    """Says which arrays of a policy's rollouts lie in the record, and where. The others are called loose."""

    def __init__(self, spec: RolloutSpec) -> None:
        stacks = {f"obs/{leaf.key}" for leaf in spec.leaves if leaf.frames > 1}  # they may be sent frame by frame
        self.places: dict[str, Place] = {}
        self.loose: dict[str, tuple[ArraySpec, tuple[int, ...]]] = {}
        self.finals: dict[str, ArraySpec] = {}  # which are loose too, if there are any
        self.size = 0
        for each, shape in sorted(spec.shapes(), key=lambda pair: _order(pair[0].dtype)):
            size = math.prod(shape) * each.dtype.itemsize
            if each.axes is Axes.FINAL:
                self.finals[each.name] = each
            elif each.field == "slots":  # the learner numbers them itself
                continue
            elif each.name in stacks or not _is_small(each.dtype, size):
                self.loose[each.name] = each, shape
            else:
                self.places[each.name] = Place(shape, each.dtype, self.size, size, each.axes.column_axis)
                self.size += size
        places = self.places.values()
        floats = [place for place in places if place.dtype.kind == "f"]
        self._floats = range(floats[0].offset, floats[-1].offset + floats[-1].size) if floats else range(0)
        self._first_bool = min((place.offset for place in places if place.dtype.kind == "b"), default=self.size)
        self.description = _describe(tuple((name, each.dtype, each.shape) for name, each in self.places.items()))

    def pack(self, arrays: Mapping[str, np.ndarray]) -> tuple[str, bytes]:
        """Returns the description of the small arrays as they really are, and their record."""
        found = [(name, arrays[name]) for name in self.places if name in arrays]
        description = _describe(tuple([(name, array.dtype, array.shape) for name, array in found]))
        return description, b"".join([array.tobytes() for _, array in found])

    def check(self, description: str, record: bytes) -> None:
        """Raises BadMessage unless the record has this layout, and bools that are 0 or 1, as torch needs them."""
        if description != self.description:
            pairs = zip(description.splitlines(), self.description.splitlines(), strict=False)
            theirs, ours = next(((theirs, ours) for theirs, ours in pairs if theirs != ours), ("other arrays", "these"))
            raise wire.BadMessage(f"has {theirs:.200}, not {ours}")
        if type(record) is not bytes or len(record) != self.size or record[self._first_bool :].translate(None, b"\0\1"):
            raise wire.BadMessage("has a record that does not fit its description")

    # These three screen a record with the methods of bytes, which keep the GIL and start far quicker than NumPy's.

    def is_surely_finite(self, record: bytes) -> bool:
        """Goes by the last byte of each float, which is 0x7F or 0xFF only from 1.7e38 on, or in a NaN."""
        last_bytes = record[self._floats.start + 3 : self._floats.stop : 4]
        return 0x7F not in last_bytes and 0xFF not in last_bytes

    def is_surely_below(self, record: bytes, name: str, limit: int) -> bool:
        """Says whether an int64 array is in the record, and each entry is one byte that is below `limit`."""
        if not (place := self.places.get(name)):
            return False
        data = record[place.offset : place.offset + place.size]
        first_bytes = data[::8]
        plain = bytearray(place.size)
        plain[::8] = first_bytes
        return plain == data and not first_bytes.translate(None, _ALL_BYTES[:limit])

    def count(self, record: bytes, name: str) -> int | None:
        """Counts the true entries of a bool array, if it is in the record."""
        place = self.places.get(name)
        return record.count(1, place.offset, place.offset + place.size) if place else None

    def stack(self, records: Sequence[bytes]) -> dict[str, np.ndarray]:
        """Returns each array by name, with the records' columns side by side."""
        joined = b"".join(records)
        count = len(records)
        found = {}
        for name, (shape, dtype, offset, size, axis) in self.places.items():
            rows = shape[0] if axis else 1
            block = np.ndarray((rows, count, size // rows), np.uint8, joined, offset, (size // rows, self.size, 1))
            found[name] = np.ndarray((*shape[:axis], count * shape[axis], *shape[axis + 1 :]), dtype, block.copy())
        return found


@lru_cache(maxsize=64)
def layout_of(spec: RolloutSpec) -> Layout:
    return Layout(spec)


def _order(dtype: np.dtype) -> tuple[int, bool, bool]:
    """Sorts arrays so that each is aligned, and so that the floats and the bools can each be checked at once."""
    return -dtype.itemsize, dtype.kind == "f", dtype.kind == "b"


def _is_small(dtype: np.dtype, size: int) -> bool:
    """Says whether an array belongs in the record, where nothing is compressed and all floats are float32."""
    return size < (wire.COMPRESS_FROM if dtype.itemsize == 1 else _SMALL) and (dtype.kind != "f" or dtype == np.float32)


@lru_cache(maxsize=64)
def _describe(arrays: tuple[tuple[str, np.dtype, tuple[int, ...]], ...]) -> str:
    return "\n".join(f"{name} as {dtype} {tuple(map(int, shape))}" for name, dtype, shape in arrays)


def pack_episodes(episodes: Mapping[str, np.ndarray]) -> tuple[bytes, bytes]:
    """Returns the names and dtypes of a table's columns, and its rows."""
    if not episodes:
        return b"", b""
    columns = msgpack.packb([(name, values.dtype.str) for name, values in episodes.items()])
    rows = np.empty(len(episodes["return"]), row_dtype(columns))
    for name, values in episodes.items():
        rows[name] = values
    return columns, rows.tobytes()


@lru_cache(maxsize=64)
def row_dtype(columns: bytes) -> np.dtype:
    """Returns the dtype of an episode, or raises BadMessage if these are no columns of a table of episodes."""
    pairs = msgpack.unpackb(columns, use_list=False)
    if len(pairs) > MAX_INFO_KEYS:
        raise wire.BadMessage("has too many info keys")
    if not _NEEDED_COLUMNS.issubset(name for name, _ in pairs):
        raise wire.BadMessage("has stray episodes")
    for name, dtype in pairs:
        named = name in _NEEDED_COLUMNS or name == "team_return" or name.startswith("info/")
        if not named or wire.DTYPES[dtype].kind not in "if":
            raise wire.BadMessage("has episodes of the wrong shape")
    return np.dtype(list(pairs))


def stack_episodes(tables: Iterable[tuple[bytes, bytes, int]]) -> dict[str, np.ndarray]:
    """Joins packed tables. Each comes with the first slot of its actor, from which its own slots count."""
    parts = []
    for columns, alike in groupby([table for table in tables if table[0]], key=lambda table: table[0]):
        dtype = row_dtype(columns)
        _, packed, first_slots = zip(*alike, strict=True)
        rows = np.frombuffer(b"".join(packed), dtype)
        starts = np.repeat(first_slots, [len(each) // dtype.itemsize for each in packed])
        parts.append({name: rows[name] for name in dtype.names or ()} | {"slot": rows["slot"] + starts})
    return join_episodes(parts)
