"""Encodes a message as one msgpack frame and a raw frame for each large array. Decoding runs no foreign code."""

import math
from collections.abc import Sequence
from typing import Any

import lz4.block
import msgpack
import numpy as np

PROTOCOL = 2
MAX_BYTES = 2**31 - 2**25  # of a frame, and of a message's arrays once decompressed; LZ4's own limit
MAX_FRAMES = 4096
MAX_ITEMS = 2**20  # of a list or a map
MAX_AXES = 16

Frame = bytes | bytearray | memoryview

_ARRAY = 1
# Smaller arrays travel inside the header, since each frame costs the queuer a turn at the GIL.
_OWN_FRAME = 2**16
_COMPRESS_FROM = 2**12
_DTYPES = {
    name: np.dtype(name)
    for name in ["|b1", "|u1", "|i1", "<f2", "<f4", "<f8"] + [f"<{k}{n}" for k in "ui" for n in (2, 4, 8)]
}


class BadMessage(ValueError):
    """A message was not valid. It is dropped and counted."""


def encode(message: object, compress: bool = False) -> list[Frame]:
    """Returns a message's frames. Its arrays must not change afterwards, since ZeroMQ does not copy large frames."""
    frames: list[Frame] = [b""]

    def pack(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, np.ndarray):
            raise TypeError(f"cannot send a {type(value).__name__}")
        data: Frame = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        squeezed = compress and value.dtype.itemsize == 1 and value.nbytes >= _COMPRESS_FROM
        if squeezed:
            data = lz4.block.compress(data, store_size=False)
        if len(data) >= _OWN_FRAME and len(frames) < MAX_FRAMES:
            frames.append(data)
            return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, squeezed, len(frames) - 1]))
        return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, squeezed, data]))

    frames[0] = msgpack.packb(message, default=pack)
    return frames


def decode(frames: Sequence[Frame], max_bytes: int = MAX_BYTES) -> Any:
    """Returns the message in a list of buffers. Its arrays are writable and aligned."""
    room = max_bytes

    def unpack(code: int, body: bytes) -> np.ndarray:
        nonlocal room
        name, shape, squeezed, data = msgpack.unpackb(body, max_array_len=MAX_AXES, max_map_len=0)
        if code != _ARRAY or not all(type(side) is int and side >= 0 for side in shape):
            raise ValueError("not an array")
        size = math.prod(shape) * _DTYPES[name].itemsize
        if (room := room - size) < 0:
            raise ValueError(f"its arrays hold more than {max_bytes:,} bytes")
        if type(data) is int and data > 0:
            data = frames[data]
        if squeezed:
            if size > 256 * len(data):
                raise ValueError("LZ4 cannot shrink data that far")
            data = lz4.block.decompress(data, uncompressed_size=size, return_bytearray=True)
        array = np.frombuffer(data, _DTYPES[name]).reshape(shape)
        if name == "|b1":  # torch takes any other byte than 0 and 1 badly
            return np.asarray(array.view(np.uint8) != 0)
        return array if array.flags.writeable and array.flags.aligned else array.copy()

    try:
        if not 0 < len(frames) <= MAX_FRAMES or sum(len(frame) for frame in frames) > 2 * max_bytes:
            raise ValueError("it is too large")
        return msgpack.unpackb(frames[0], ext_hook=unpack, max_array_len=MAX_ITEMS, max_map_len=MAX_ITEMS)
    except (ValueError, TypeError, KeyError, IndexError, OverflowError, lz4.block.LZ4BlockError) as error:
        raise BadMessage(f"cannot be decoded: {str(error)[:200] or type(error).__name__}") from None
