"""A dump's bytes as items of one width and byte order."""

from typing import Any, NamedTuple

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._dtypes import DType, NDArray, is_packed, size_of
from .._functions.physical import from_physical
from .._program.arrays import storage


class Items(NamedTuple):
    data: NDArray  # bytes
    dtypes: tuple[DType, ...]  # what they may be; all have the same width
    big_endian: bool = False  # for 4-bit items: the first is in the high half of its byte

    @property
    def itemsize(self) -> float:
        return size_of(self.dtypes[0])

    @property
    def span(self) -> int:
        return int(self.data.size // self.itemsize)

    @property
    def kinds(self) -> str:
        """The ways in which their bits may be ordered: as floats, or as signed or unsigned."""
        kinds = {{"b": "u", "u": "u", "i": "i"}.get(_kind(dtype), "f") for dtype in self.dtypes}
        return "".join(sorted(kinds))

    def bits(self, offsets: NDArray) -> NDArray:
        """Of the items there, or of their real parts, with any sign in the top bit."""
        if self.itemsize < 1:
            return self._nibbles(offsets) << 4
        parts = 2 if any(dtype.kind == "c" for dtype in self.dtypes) else 1
        whole = self.data[: self.span * self.dtypes[0].itemsize]
        bits = whole.view(f"u{self.dtypes[0].itemsize // parts}")[::parts][offsets]
        return bits.byteswap() if self.big_endian else bits

    def values(self, offsets: NDArray, dtype: DType) -> NDArray:
        if self.itemsize < 1:
            return self._nibbles(offsets).view(dtype)
        items: NDArray = self.data[: self.span * dtype.itemsize].view(dtype)[offsets]
        return _swapped(items.view(np.uint8), dtype).view(dtype) if self.big_endian else items

    def _nibbles(self, offsets: NDArray) -> NDArray:
        first_half = 1 if self.big_endian else 0
        shifts = ((offsets.astype(np.uint8) & 1) ^ first_half) << 2
        nibbles: NDArray = self.data[offsets >> 1] >> shifts & 15
        return nibbles


def bytes_of(buffer: Any) -> tuple[NDArray, DType]:
    """A dump's bytes, and what it says that they hold."""
    if isinstance(buffer, Array):
        return storage(buffer), buffer.dtype
    try:
        flat = asarray(buffer).to("C")
    except TypeError as error:
        raise TypeError(
            f"guess_layout: cannot read a {type(buffer).__name__} as a dump; pass bytes or an "
            f"array ({error})"
        ) from None
    return storage(flat), flat.dtype


def byteswapped(array: Array) -> Array:
    """A copy of an array whose storage is big-endian, with the values that were meant."""
    if size_of(array.dtype) == 1:
        return array
    if is_packed(array.dtype) and size_of(array.dtype) != 0.5:
        raise TypeError(f"{array.dtype} has no big-endian form; only 4-bit and whole-byte items do")
    return from_physical(_swapped(storage(array), array.dtype), array.layout, dtype=array.dtype)


def _swapped(data: NDArray, dtype: DType) -> NDArray:
    if is_packed(dtype):
        return data << 4 | data >> 4
    return data.view(f"u{dtype.itemsize // (2 if dtype.kind == 'c' else 1)}").byteswap().view("u1")


def _kind(dtype: DType) -> str:
    return dtype.name[0] if is_packed(dtype) else dtype.kind
