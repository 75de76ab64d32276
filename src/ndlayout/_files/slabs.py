"""Cuts a tensor into slabs that fit in memory and lie in few, long runs of each file.

A slab is a box of logical indices that holds whole blocks. Where two layouts agree on the slowest
axes it is one run in both. A transposition gets a square, whose rows are runs on one side and whose
columns are runs on the other, so each byte is still read once and written once.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from .._dtypes import DType
from .._layout import Layout
from .._layout.axis import Offsets
from .._layout.errors import Shape
from .._layout.form import Form, Place, assemble
from .._layout.layout import wrap
from .sizes import byte_count

Box: TypeAlias = tuple[slice, ...]

# In bytes, for all sides of a slab together. It stays near the first, in the cache, unless its runs
# would be short.
USUAL_SLAB, LARGEST_SLAB = 4 << 20, 64 << 20
LONG_RUN = 256 << 10  # bytes; a system call's own cost no longer shows
SMALL_GAP = 1024  # elements; passing over them costs less than another system call


class Side(NamedTuple):
    """How one end of a transfer holds the tensor. Its layout has whole blocks and no base."""

    layout: Layout
    dtype: DType
    call_cost: int = 1  # of one run, against the other sides'


class Runs(NamedTuple):
    """Where a slab lies in a file. A buffer holds its runs back to back."""

    layout: Layout  # of that buffer
    starts: Offsets  # in elements


def slab_shape(sides: Sequence[Side]) -> Shape:
    """Doubles one extent at a time: whichever leaves the fewest system calls."""
    whole = sides[0].layout.shape
    if sum(byte_count(side.layout.span, side.dtype) for side in sides) <= USUAL_SLAB:
        return whole

    def nbytes(shape: Shape) -> int:
        return sum(byte_count(_cut(side.layout._form, shape).span, side.dtype) for side in sides)

    def calls(shape: Shape) -> int:
        return sum(side.call_cost * _cut(side.layout._form, shape).runs for side in sides)

    def all_calls(shape: Shape) -> int:
        return calls(shape) * math.prod(map(_parts, whole, shape))

    shape = tuple(
        min(extent, math.lcm(*(side.layout._form.axes[axis].block for side in sides)))
        for axis, extent in enumerate(whole)
    )
    while nbytes(shape) < max(USUAL_SLAB, calls(shape) * LONG_RUN):
        larger = [
            grown
            for side in sides
            if (grown := _doubled(side.layout, shape)) and nbytes(grown) <= LARGEST_SLAB
        ]
        if not larger:
            break
        shape = min(larger, key=all_calls)
    return shape


def boxes(layout: Layout, shape: Shape) -> Iterator[Box]:
    """The slabs of this shape, in the order in which `layout` holds them."""
    if not layout.size:
        return
    order, whole = _fastest_axes(layout)[::-1], layout.shape
    for corner in itertools.product(*(range(0, whole[axis], shape[axis]) for axis in order)):
        yield tuple(
            slice(start, min(start + shape[axis], whole[axis]))
            for axis, start in sorted(zip(order, corner))
        )


def runs_of(layout: Layout, box: Box) -> Runs:
    first = sum(axis.offset(part.start) for axis, part in zip(layout._form.axes, box))
    buffer, starts = _runs(layout._form, tuple(part.stop - part.start for part in box))
    return Runs(buffer, starts + first)


def is_one_run(layout: Layout, shape: Shape) -> bool:
    """If so, `boxes` goes through the file from start to end."""
    return _cut(layout._form, shape).runs == 1


class _Cut(NamedTuple):
    span: int  # of the buffer
    strides: dict[tuple[int, int], int]  # in the buffer, by axis and level
    steps: list[tuple[int, int]]  # the count and file stride of each digit that is outside a run

    @property
    def runs(self) -> int:
        return math.prod(count for count, _ in self.steps)


def _cut(form: Form, shape: Shape) -> _Cut:
    span, strides, steps, joined = 1, {}, [], True
    for place in _fastest_places(form):
        axis = form.axes[place.axis]
        count = place.extent if place.level else _parts(shape[place.axis], axis.block)
        stride = span
        if count > 1 and joined and place.stride <= 2 * span + SMALL_GAP:
            stride = place.stride
        elif count > 1:
            steps.append((count, place.stride))
            joined = False
        strides[place.axis, place.level] = stride
        span += (count - 1) * stride
        if not place.level and count < _parts(axis.extent, axis.block):
            joined = False  # another slab's elements come next
    return _Cut(span, strides, steps)


@lru_cache(maxsize=64)
def _runs(form: Form, shape: Shape) -> Runs:
    cut = _cut(form, shape)
    axes = [
        axis._replace(
            extent=extent,
            padded=_parts(extent, axis.block) * axis.block,
            digits=tuple(
                digit._replace(stride=cut.strides[number, level])
                for level, digit in enumerate(axis.digits)
            ),
        )
        for number, (axis, extent) in enumerate(zip(form.axes, shape))
    ]
    starts = np.zeros(1, np.int64)
    for count, stride in cut.steps:
        starts = np.add.outer(np.arange(count) * stride, starts).ravel()
    return Runs(wrap(assemble(0, axes)), starts)


def _doubled(layout: Layout, shape: Shape) -> Shape | None:
    """`shape` grown along the fastest axis that it does not yet cover."""
    for axis in _fastest_axes(layout):
        if shape[axis] < layout.shape[axis]:
            return (*shape[:axis], min(2 * shape[axis], layout.shape[axis]), *shape[axis + 1 :])
    return None


@lru_cache(maxsize=64)
def _fastest_places(form: Form) -> list[Place]:
    return sorted(form.places()[::-1], key=lambda place: place.stride)


def _fastest_axes(layout: Layout) -> list[int]:
    return [place.axis for place in _fastest_places(layout._form) if not place.level]


def _parts(extent: int, part: int) -> int:
    return -(-extent // part)
