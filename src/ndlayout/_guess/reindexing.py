"""What no layout can say: that an axis runs backwards, or that channels have changed places."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._array.array import Array
from .._dtypes import NDArray
from .._layout.errors import Shape

_COLOURS = "RGBA"
_ORDERS: dict[int, list[tuple[int, ...]]] = {
    3: [(2, 1, 0), (1, 0, 2), (0, 2, 1), (1, 2, 0), (2, 0, 1)],
    4: [(2, 1, 0, 3), (3, 2, 1, 0), (1, 2, 3, 0), (3, 0, 1, 2)],
}


class Reindexing(NamedTuple):
    """It takes an array as it is stored to the one that is meant."""

    flipped: tuple[int, ...] = ()
    reordered: tuple[int, tuple[int, ...]] | None = None  # an axis, and the positions to take

    @property
    def changes(self) -> int:
        return len(self.flipped) + (1 if self.reordered else 0)

    def stored_indices(self, indices: NDArray, shape: Shape) -> NDArray:
        stored = indices.copy()
        if self.reordered:
            axis, order = self.reordered
            stored[axis] = np.array(order)[indices[axis]]
        for axis in self.flipped:
            stored[axis] = shape[axis] - 1 - stored[axis]
        return stored

    def apply(self, array: Array) -> Array:
        for axis in self.flipped:
            array = array[_along(axis, slice(None, None, -1), array.shape)]
        if self.reordered:
            axis, order = self.reordered
            key = _along(axis, list(order), array.shape)
            if sorted(order) != list(range(array.shape[axis])):
                raise ValueError(
                    f"the order {order} must name each of the {array.shape[axis]} positions along "
                    f"axis {axis} of shape {array.shape} once"
                )
            array = array[key]
        return array

    def phrases(self) -> Iterator[str]:
        if self.reordered:
            axis, order = self.reordered
            stored = "".join(_COLOURS[order.index(position)] for position in range(len(order)))
            original = _COLOURS[: len(order)]
            yield f"the channels along axis {axis} are swapped, as {stored} is for {original}"
        for axis in self.flipped:
            yield f"axis {axis} is flipped"


def colour_axes(shape: Shape) -> list[int]:
    """Those of three or four channels, before or after the rows and columns of a picture."""
    first, last = 1 if len(shape) > 3 else 0, len(shape) - 1
    sides = {first: shape[-2:], last: shape[-3:-1]}
    return [
        axis
        for axis, extents in sides.items()
        if extents and shape[axis] in _ORDERS and min(extents) > max(_ORDERS)
    ]


def reindexings(shape: Shape, changes: int) -> Iterator[Reindexing]:
    """All that flip or reorder so many axes. Rows and columns, the likeliest, come first."""
    colours = colour_axes(shape)
    others = [axis for axis, extent in enumerate(shape) if extent > 1 and axis not in colours]
    for axis in colours if changes else []:
        for order in _ORDERS[shape[axis]]:
            for flipped in [*itertools.combinations(others, changes - 1)][::-1]:
                yield Reindexing(flipped, (axis, order))
    yield from map(Reindexing, [*itertools.combinations(others, changes)][::-1])


def _along(axis: int, key: slice | list[int], shape: Shape) -> tuple[slice | list[int], ...]:
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"shape {shape} has no axis {axis}; count them from 0")
    return (*[slice(None)] * (axis % len(shape)), key)
