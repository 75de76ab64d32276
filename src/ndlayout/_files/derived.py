"""A source whose values are another's, transposed or changed, and computed slab by slab."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray, copyto
from .._dtypes import NDArray
from .._layout import Layout
from .._layout.derived import dense_layout
from .._layout.errors import Shape
from .._layout.slabs import Box, boxes
from .decoded import Decoded, mapped
from .slabs import Endpoint
from .sources import InFile, InMemory, SlabBuffer, Slabs


@dataclass(slots=True)
class Derived:
    """`change` gets a box of the source and its float32 values, before they are transposed."""

    source: "InFile | InMemory | Decoded | Derived | Stacked"
    transposed: bool = False
    change: Callable[[Box, NDArray], NDArray] | None = None

    @property
    def layout(self) -> Layout:
        layout = dense_layout(self.source.layout)
        return layout.moveaxis(-1, -2) if self.transposed else layout

    @property
    def endpoint(self) -> Endpoint:
        dtype = np.dtype(np.float32) if self.change else self.source.endpoint.dtype
        return Endpoint(self.layout, dtype)

    def whole(self) -> Array:
        return self.reader()(tuple(slice(0, extent) for extent in self.layout.shape))

    def slabs(self, shape: Shape, buffer: SlabBuffer, order: Layout | None = None) -> Slabs:
        read = self.reader()
        for box in boxes(order or self.layout, shape):
            yield box, read(box)

    def reader(self) -> Callable[[Box], Array]:
        """For brief use."""
        read = reader_of(self.source)

        def derived(box: Box) -> Array:
            box = (*box[:-2], box[-1], box[-2]) if self.transposed else box
            values = read(box)
            if self.change:
                values = asarray(self.change(box, np.asarray(values.to("C", np.float32))))
            return values.mT if self.transposed else values

        return derived


@dataclass(slots=True)
class Stacked:
    """Matrices of one shape as a stack, in which `depth` of them lie one below the other."""

    matrices: Sequence[InFile | InMemory | Decoded | Derived]
    depth: int

    @property
    def layout(self) -> Layout:
        rows, columns = self.matrices[0].layout.shape
        return Layout("C", (len(self.matrices) // self.depth, self.depth * rows, columns))

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.layout, np.dtype(np.float32))

    def reader(self) -> Callable[[Box], Array]:
        height = self.matrices[0].layout.shape[0]
        opened = lru_cache(self.depth)(lambda number: reader_of(self.matrices[number]))

        def read(box: Box) -> Array:
            layers, rows, columns = (range(n)[key] for n, key in zip(self.layout.shape, box))
            values = np.empty((len(layers), len(rows), len(columns)), np.float32)
            for (out, layer), level in product(zip(values, layers), range(self.depth)):
                top = level * height
                first, last = max(rows.start, top), min(rows.stop, top + height)
                if first < last:
                    read_matrix = opened(layer * self.depth + level)
                    part = read_matrix((slice(first - top, last - top), box[2]))
                    copyto(out[first - rows.start : last - rows.start], part.astype(np.float32))
            return asarray(values)

        return read


def reader_of(source: InFile | InMemory | Decoded | Derived | Stacked) -> Callable[[Box], Array]:
    if isinstance(source, Derived | Stacked):
        return source.reader()
    values: Any = source.borrowed() if isinstance(source, Decoded) else mapped(source).whole()
    return values.__getitem__  # type: ignore[no-any-return]
