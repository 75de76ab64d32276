"""The offsets of the elements that a key selects, for NumPy to read or write."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _caches
from .._dtypes import NDArray, is_packed
from .._graph.gathers import reading_of
from .._layout import Layout
from .._layout.axis import Axis, Offsets
from .._layout.errors import broadcast_shapes
from .._layout.index_maths import outer_sum
from .._layout.slabs import SLAB, boxes
from .._program.arrays import Array, put, storage, take
from .._program.engines import SMALL


class Selection:
    """For any index arrays with these words. An offset is a sum over the axes."""

    def __init__(self, layout: Layout, words: tuple[Any, ...]) -> None:
        basic, self.names, self.place = reading_of(words, layout.ndim)
        self.form = form = layout[basic]._form
        self.indexed = [form.axes[number] for number in self.names]
        self.others = [axis for n, axis in enumerate(form.axes) if n not in self.names]
        self.row = math.prod(axis.extent for axis in self.others)  # elements for each index
        self.tables = [a.offsets(0, a.extent) if a.extent < SMALL else None for a in self.indexed]
        self.run = self._run()
        self.firsts = self._anchors(self.run) if self.row < SMALL else None
        _caches.charge(sum(t.nbytes for t in (*self.tables, self.firsts) if t is not None))

    def read(self, array: Array, indices: Sequence[NDArray]) -> NDArray:
        """Where it can, it takes a block of the last axis as one item."""
        size = array.dtype.itemsize
        if self.run == 1 or self.firsts is None or is_packed(array.dtype):
            return take(array, self.offsets(indices))
        memory: Any = array._memory
        runs = np.ndarray((memory.nbytes // size // self.run,), f"V{self.run * size}", memory)
        items = runs.take(self._placed(self.firsts, indices) // self.run)
        return items.view(array.dtype)[..., : self.others[-1].extent]

    def write(self, array: Array, indices: Sequence[NDArray], source: NDArray) -> None:
        """A slab at a time, and in order, so that of two equal indices the later wins."""
        shape = broadcast_shapes([own.shape for own in indices])
        if not shape or self.row * math.prod(shape) <= 2 * SLAB:
            return put(array, self.offsets(indices), source)
        for name, axis, own in zip(self.names.values(), self.indexed, indices):
            _offsets_along(name, axis, None, np.array([own.min(), own.max()]))  # may raise
        others = [axis.extent for axis in self.others]
        whole = (*others[: self.place], *shape, *others[self.place :])
        shared = np.may_share_memory(source, storage(array))
        source = source.reshape(source.shape[max(source.ndim - len(whole), 0) :])
        source = np.broadcast_to(source.copy() if shared else source, whole)
        indices = [np.broadcast_to(own.copy(), shape) for own in indices]
        extents = [max(SLAB // math.prod(whole[n + 1 :]), 1) for n in range(len(whole))]
        for box in boxes(Layout("C", whole), extents):
            chosen, end = box[self.place : self.place + len(shape)], self.place + len(shape)
            parts = zip(self.others, (*box[: self.place], *box[end:]))
            anchors = outer_sum(self.form.base, [a.offsets(s.start, s.stop) for a, s in parts])
            put(array, self._placed(anchors, [own[chosen] for own in indices]), source[box])
        return None

    def offsets(self, indices: Sequence[NDArray]) -> Offsets:
        kept = self.firsts if self.run == 1 else None
        return self._placed(self._anchors(1) if kept is None else kept, indices)

    def _placed(self, anchors: Offsets, indices: Sequence[NDArray]) -> Offsets:
        moved: Any = 0
        for name, axis, table, own in zip(self.names.values(), self.indexed, self.tables, indices):
            try:
                share = _offsets_along(name, axis, table, own)
                moved = share if type(moved) is int else moved + share
            except IndexError:
                if all(other.size for other in indices):
                    raise
                moved = moved + np.zeros(own.shape, np.int64)
            except ValueError:
                raise IndexError(
                    "shape mismatch: indexing arrays could not be broadcast together with shapes "
                    + " ".join(str(other.shape) for other in indices)
                ) from None
        if self.place:
            anchors = np.expand_dims(anchors, tuple(range(self.place, self.place + moved.ndim)))
        return np.asarray(anchors + moved[..., *[None] * (len(self.others) - self.place)])

    def _anchors(self, run: int) -> Offsets:
        """The offsets at index 0 of the indexed axes, for the first of each `run` elements."""
        terms = [axis.offsets(0, axis.extent) for axis in self.others]
        return outer_sum(self.form.base, [*terms[:-1], *(last[::run] for last in terms[-1:])])

    def _run(self) -> int:
        """How many of the result's neighbours lie side by side, its padding included."""
        last = self.others[-1] if self.place < len(self.others) else None
        if (
            not last
            or not last.blocked
            or (last.start, last.step, last.digits[-1].stride) != (0, 1, 1)
        ):
            return 1
        block = last.digits[-2].weight
        steps = [digit.stride for axis in self.form.axes for digit in axis.digits]
        steps.remove(1)
        whole = not math.gcd(last.padded, self.form.base, *steps) % block
        return block if whole and self.form.size else 1


selection_of = _caches.budgeted(64)(Selection)


def _offsets_along(name: int, axis: Axis, table: Offsets | None, indices: NDArray) -> Offsets:
    try:
        if table is not None:
            return table[indices]
        np.broadcast_to(False, axis.extent)[indices]  # NumPy checks them
    except IndexError as error:
        raise IndexError(str(error).replace("axis 0", f"axis {name}")) from None
    return axis.offset(indices.astype(np.int64) % axis.extent)
