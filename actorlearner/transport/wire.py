"""Encodes a message as msgpack, with the bytes of its arrays beside it. Decoding runs no foreign code.

The first frame holds a prefix, a block of the small arrays in their order, and the msgpack. Each large array has a
frame of its own. A message without a block is plain msgpack, so that every protocol can read a hello and a refusal.
"""

import math
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import lz4.block
import msgpack
import numpy as np

PROTOCOL = 3
MAX_BYTES = 2**31 - 2**25  # of a frame, and of a message's arrays once decompressed; LZ4's own limit
MAX_FRAMES = 4096
MAX_ITEMS = 2**20  # of a list or a map
MAX_AXES = 16

Frame = bytes | bytearray | memoryview

_ARRAY = 1
_HAS_BLOCK = b"\xc1"  # the one byte that starts no msgpack
_PREFIX = struct.Struct("<cI")  # that byte, and the size of the block
_ALIGNMENT = 16  # of each array in the block
# Smaller arrays travel in the block, since each frame costs the queuer a turn at the GIL.
_OWN_FRAME = 2**16
COMPRESS_FROM = 2**12
DTYPES = {
    name: np.dtype(name)
    for name in ["|b1", "|u1", "|i1", "<f2", "<f4", "<f8"] + [f"<{k}{n}" for k in "ui" for n in (2, 4, 8)]
}
_DESCRIPTIONS = 4096  # of arrays, that are remembered


class BadMessage(ValueError):
    """A message was not valid. It is dropped and counted."""


class _Description(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    size: int  # in bytes
    compressed: int  # its size after LZ4, or 0
    frame: int  # 0 for an array in the block
    taken: int  # the bytes of the block that it takes
    is_bool: bool  # then it is read as bytes and cast, since torch takes any other byte than 0 and 1 badly


def encode(message: object, compress: bool = False) -> list[Frame]:
    """Returns a message's frames. Its arrays must not change afterwards, since ZeroMQ does not copy large frames."""
    frames: list[Frame] = [b""]
    block = bytearray()

    def pack(value: object) -> object:
        if not isinstance(value, np.ndarray):
            if isinstance(value, np.generic):
                return value.item()
            raise TypeError(f"cannot send a {type(value).__name__}")
        data = value.tobytes() if value.nbytes < _OWN_FRAME else np.ascontiguousarray(value).ravel().view(np.uint8).data
        compressed = 0
        if compress and value.itemsize == 1 and value.nbytes >= COMPRESS_FROM:
            data = lz4.block.compress(data, store_size=False)
            compressed = len(data)
        if len(data) >= _OWN_FRAME and len(frames) < MAX_FRAMES:
            frames.append(data)
            return _describe(value.dtype, value.shape, compressed, len(frames) - 1)
        block.extend(data)
        block.extend(bytes(-len(data) % _ALIGNMENT))
        return _describe(value.dtype, value.shape, compressed, 0)

    packed = msgpack.packb(message, default=pack)
    frames[0] = b"".join((_PREFIX.pack(_HAS_BLOCK, len(block)), block, packed)) if block else packed
    return frames


def decode(frames: Sequence[Frame], max_bytes: int = MAX_BYTES) -> Any:
    """Returns the message in a list of buffers. Its arrays are writable and aligned."""
    room = max_bytes
    offset = 0  # of the next array in the block

    def unpack(code: int, description: bytes) -> np.ndarray:
        nonlocal room, offset
        dtype, shape, size, compressed, frame, taken, is_bool = _read_description(code, description)
        if (room := room - size) < 0:
            raise ValueError(f"its arrays hold more than {max_bytes:,} bytes")
        if frame or compressed:
            data = frames[frame] if frame else block[offset : offset + compressed]
            array = _whole_array(data, dtype, shape, size if compressed else None)
        else:
            array = np.ndarray(shape, dtype, block, offset)
        offset += taken
        return array.astype(bool) if is_bool else array

    try:
        if not 0 < len(frames) <= MAX_FRAMES or sum(map(len, frames)) > 2 * max_bytes:
            raise ValueError("it is too large")
        block, packed = _split(memoryview(frames[0]))
        return msgpack.unpackb(packed, ext_hook=unpack, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS)
    except (ValueError, TypeError, LookupError, OverflowError, struct.error, lz4.block.LZ4BlockError) as error:
        raise BadMessage(f"cannot be decoded: {str(error)[:200] or type(error).__name__}") from None


# A run's messages repeat the same few descriptions, so each is written, read and checked once.
@lru_cache(maxsize=_DESCRIPTIONS)
def _describe(dtype: np.dtype, shape: tuple[int, ...], compressed: int, frame: int) -> msgpack.ExtType:
    return msgpack.ExtType(_ARRAY, msgpack.packb([dtype.str, shape, compressed, frame]))


@lru_cache(maxsize=_DESCRIPTIONS)
def _read_description(code: int, description: bytes) -> _Description:
    name, shape, compressed, frame = msgpack.unpackb(description, use_list=False, max_array_len=MAX_AXES, max_map_len=0)
    numbers = (*shape, compressed, frame)
    if code != _ARRAY or type(shape) is not tuple or not all(type(each) is int and each >= 0 for each in numbers):
        raise ValueError("not an array")
    is_bool = name == "|b1"
    dtype = DTYPES["|u1" if is_bool else name]
    size = math.prod(shape) * dtype.itemsize
    taken = 0 if frame else -(-(compressed or size) // _ALIGNMENT) * _ALIGNMENT
    return _Description(dtype, shape, size, compressed, frame, taken, is_bool)


def _split(frame: memoryview) -> tuple[bytearray, memoryview]:
    """Returns a first frame's block, as a copy that is writable and aligned, and its msgpack."""
    if frame[:1] != _HAS_BLOCK:
        return bytearray(), frame
    end = _PREFIX.size + _PREFIX.unpack_from(frame)[1]
    return bytearray(frame[_PREFIX.size : end]), frame[end:]


def _whole_array(data: Frame, dtype: np.dtype, shape: tuple[int, ...], uncompressed: int | None) -> np.ndarray:
    """Returns the array that fills `data`, which is compressed if its `uncompressed` size is given."""
    if uncompressed is not None:
        if uncompressed > 256 * len(data):
            raise ValueError("LZ4 cannot shrink data that far")
        data = lz4.block.decompress(data, uncompressed_size=uncompressed, return_bytearray=True)
    array = np.frombuffer(data, dtype).reshape(shape)
    return array if array.flags.writeable and array.flags.aligned else array.copy()
