"""Where a tensor's values are: in memory or in a file. Either gives them whole or slab by slab."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._dtypes import DType, NDArray, bytes_for, is_packed
from .._functions.physical import from_physical
from .._layout import Layout
from .._layout.derived import dense_layout
from .._layout.errors import Shape
from .._layout.slabs import Box, boxes
from .reader import Bytes
from .regions import Region, stored_bytes
from .slabs import Endpoint, is_one_run, runs_of

Slabs: TypeAlias = Generator[tuple[Box, Array], None, None]


class SlabBuffer:
    """One block for slab after slab. It is NumPy's, as our own pool would keep outgrown ones."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def holding(self, layout: Layout, dtype: DType) -> Array:
        """It has whatever the last slab left, in its padding too."""
        nbytes = bytes_for(layout.span, dtype)
        if nbytes > self._bytes.size:
            block = np.empty(nbytes + 64, np.uint8)
            self._bytes = block[-block.ctypes.data % 64 :]
        return from_physical(self._bytes[:nbytes], layout, dtype=dtype)


@dataclass(slots=True)
class InMemory:
    array: Array

    @property
    def layout(self) -> Layout:
        return self.array.layout

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(dense_layout(self.array.layout), self.array.dtype)

    def whole(self) -> Array:
        return self.array

    def slabs(self, shape: Shape, buffer: SlabBuffer, order: Layout | None = None) -> Slabs:
        for box in boxes(order or self.endpoint.layout, shape):
            yield box, self.array[(*box, ...)]


@dataclass(slots=True)
class InFile:
    data: Bytes
    start: int
    layout: Layout
    dtype: DType
    swapped: bool = False  # it has the foreign byte order
    untyped: bool = False  # the file gave only the item size, and the user the dtype
    bytewise: bool = False  # see `Region`

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.layout, self.dtype)

    def whole(self) -> Array:
        nbytes = stored_bytes(self.layout.span, self.dtype, self.bytewise)
        stored = self.data.bytes_at(self.start, nbytes)
        if self.bytewise and is_packed(self.dtype):
            stored = asarray(stored.view(self.dtype)).storage
        if self.swapped:
            stored = stored if stored.flags.writeable else stored.copy()
            self._swap(stored)
        return from_physical(stored, self.layout, dtype=self.dtype)

    def slabs(self, shape: Shape, buffer: SlabBuffer, order: Layout | None = None) -> Slabs:
        """Each is valid until the next. If reads are scattered anyway, they come in `order`."""
        if not self.layout.size:
            return
        # Slabs of packed items may share a byte, which is then read twice.
        in_order = is_one_run(self.layout, shape) and (self.bytewise or not is_packed(self.dtype))
        region = Region(self.start, self.dtype, self.bytewise)
        with self.data.gathering(in_order) as gather:
            for box in boxes(self.layout if in_order else order or self.layout, shape):
                runs = runs_of(self.layout, box)
                slab = buffer.holding(runs.layout, self.dtype)
                region.read(gather, slab.storage, runs)
                if self.swapped:
                    self._swap(slab.storage)
                yield box, slab

    def _swap(self, stored: NDArray) -> None:
        # A cast in place is several times as fast as `byteswap`. Integers keep a NaN's bits.
        words = np.dtype(f"u{self.dtype.itemsize // (2 if self.dtype.kind == 'c' else 1)}")
        np.copyto(stored.view(words), stored.view(words.newbyteorder()))


TensorSource: TypeAlias = InMemory | InFile
