"""The offsets of the elements that a key selects, for NumPy to write, or to read if packed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._dtypes import NDArray
from .._graph.gathers import reading_of
from .._layout import Layout
from .._layout.axis import Axis, Offsets
from .._layout.errors import broadcast_shapes
from .._layout.index_maths import outer_sum
from .._layout.slabs import SLAB, in_c_order
from .._program.arrays import Array, put, storage


class Selection:
    """For any index arrays with these words. An offset is a sum over the axes."""

    def __init__(self, layout: Layout, words: tuple[Any, ...]) -> None:
        basic, self.names, self.place = reading_of(words, layout.ndim)
        self.form = form = layout[basic]._form
        self.indexed = [form.axes[number] for number in self.names]
        self.others = [axis for n, axis in enumerate(form.axes) if n not in self.names]
        self.row = math.prod(axis.extent for axis in self.others)  # elements for each index

    def write(self, array: Array, indices: Sequence[NDArray], source: NDArray) -> None:
        """A slab at a time, and in order, so that of two equal indices the later wins."""
        shape = broadcast_shapes([index.shape for index in indices])
        if not shape or self.row * math.prod(shape) <= 2 * SLAB:
            return put(array, self.offsets(indices), source)
        for name, axis, index in zip(self.names.values(), self.indexed, indices):
            _offsets_along(name, axis, np.array([index.min(), index.max()]))  # may raise
        others = [axis.extent for axis in self.others]
        whole = (*others[: self.place], *shape, *others[self.place :])
        shared = np.may_share_memory(source, storage(array))
        source = source.reshape(source.shape[max(source.ndim - len(whole), 0) :])
        source = np.broadcast_to(source.copy() if shared else source, whole)
        indices = [np.broadcast_to(index.copy(), shape) for index in indices]
        for box in in_c_order(whole, SLAB):
            chosen, end = box[self.place : self.place + len(shape)], self.place + len(shape)
            parts = zip(self.others, (*box[: self.place], *box[end:]))
            anchors = outer_sum(self.form.base, [a.offsets(s.start, s.stop) for a, s in parts])
            put(array, self._placed(anchors, [index[chosen] for index in indices]), source[box])
        return None

    def offsets(self, indices: Sequence[NDArray]) -> Offsets:
        anchors = outer_sum(self.form.base, [axis.offsets(0, axis.extent) for axis in self.others])
        return self._placed(anchors, indices)

    def _placed(self, anchors: Offsets, indices: Sequence[NDArray]) -> Offsets:
        moved: Any = 0
        for name, axis, index in zip(self.names.values(), self.indexed, indices):
            try:
                share = _offsets_along(name, axis, index)
                moved = share if type(moved) is int else moved + share
            except IndexError:
                if all(other.size for other in indices):
                    raise
                moved = moved + np.zeros(index.shape, np.int64)
            except ValueError:
                raise IndexError(
                    "shape mismatch: indexing arrays could not be broadcast together with shapes "
                    + " ".join(str(other.shape) for other in indices)
                ) from None
        if self.place:
            anchors = np.expand_dims(anchors, tuple(range(self.place, self.place + moved.ndim)))
        return np.asarray(anchors + moved[..., *[None] * (len(self.others) - self.place)])


def _offsets_along(name: int, axis: Axis, indices: NDArray) -> Offsets:
    try:
        np.broadcast_to(False, axis.extent)[indices]  # NumPy checks them
    except IndexError as error:
        raise IndexError(str(error).replace("axis 0", f"axis {name}")) from None
    return axis.offset(indices.astype(np.int64) % axis.extent)
