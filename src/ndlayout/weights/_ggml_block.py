"""What a GGUF block type must say, and the expressions that the types share.

A block is a record, so each of its members is a strided view of one buffer. In the expressions, a
member has the shape (rows, blocks, items).
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import DType
from .._graph.recipes import narrow_sum, stored
from ._codec import Fields


class Block(NamedTuple):
    size: int  # in values
    members: str  # in order, each as `name:dtype*count`
    decode: Callable[[Fields], Any]
    # What it gives as "d" and "m" is finite if all went well. Or else why there is no encoder.
    encode: Callable[[Any], Fields] | str
    weighted: Callable[[Any, Any], Fields] | None = None  # the same, with each value's importance

    @property
    def record(self) -> DType:
        parts = (member.replace(":", "*").split("*") for member in self.members.split())
        return np.dtype([(name, dtype, (int(*count or "1"),)) for name, dtype, *count in parts])


def unpack(words: Any, width: int, run: int = 1, count: int | None = None) -> Any:
    """The fields of `width` bits: first the lowest of `run` words, then their next, and so on.

    A word has `count` fields; by default, as many as fit.
    """
    shifts = width * np.arange(count or 8 * words.dtype.itemsize // width, dtype=np.int32)[:, None]
    runs = words.astype(np.int32).reshape(*words.shape[:2], -1, 1, run)
    return (runs >> shifts & (1 << width) - 1).reshape(*words.shape[:2], -1)


def pack(codes: Any, width: int, run: int = 1, dtype: Any = np.uint8) -> Any:
    """The inverse of `unpack`."""
    shifts = np.arange(0, 8 * np.dtype(dtype).itemsize, width, dtype=np.int32)
    fields = (codes & (1 << width) - 1).reshape(*codes.shape[:2], -1, len(shifts), run)
    if run == 1:
        return narrow_sum(fields[..., 0].astype(np.int32) << shifts, -1).astype(dtype)
    parts = (fields[..., n, :] << int(shift) for n, shift in enumerate(shifts))
    return reduce(np.bitwise_or, parts).astype(dtype).reshape(*codes.shape[:2], -1)


def times(codes: Any, d: Any, counts: Any = None) -> Any:
    """The codes times their scales, which are `d`, or so many times that."""
    return codes.astype(np.float32) * spread(d, counts, codes.shape[-1])


def spread(d: Any, counts: Any, size: int) -> Any:
    scales = d.astype(np.float32)
    if counts is not None:
        scales = stored(scales * counts.astype(np.float32))
    return scales.repeat(size // scales.shape[-1], -1)
