"""Chooses the shape of slabs, so that they fit in memory and lie in few, long runs of each file.

A slab is a box of logical indices that holds whole blocks. Where two layouts agree on the slowest
axes it is one run in both. A transposition gets a square, whose rows are runs on one side and whose
columns are runs on the other, so each byte is still read once and written once. A large slab
is cut again into chunks, which are converted and written while they are in the cache.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._dtypes import DType, bytes_for
from .._layout import Layout
from .._layout.axis import Offsets
from .._layout.errors import Shape
from .._layout.form import Form, PhysicalAxis, assemble
from .._layout.layout import wrap
from .._layout.slabs import Box

CHUNK = 4 << 20  # bytes; a slab is no larger either, unless its runs would be short
LARGEST_SLAB = 128 << 20
LONG_RUN = 256 << 10  # bytes; a system call's own cost no longer shows
SMALL_GAP = 1024  # elements; passing over them costs less than another system call

# What it costs to start a run.
_IN_MEMORY, _READING, _WRITING = 1, 256, 512


class Endpoint(NamedTuple):
    """How one end of a transfer holds the tensor. Its layout has whole blocks and no base."""

    layout: Layout
    dtype: DType

    def nbytes(self, shape: Shape) -> int:
        """Of the buffer for a slab."""
        return bytes_for(_cut(self.layout._form, shape).span, self.dtype)


class FileRuns(NamedTuple):
    """Where a slab lies in a file. A buffer holds its runs back to back."""

    layout: Layout  # of that buffer
    starts: Offsets  # in elements

    @property
    def length(self) -> int:
        return self.layout.span // len(self.starts)


def slab_shape(source: Endpoint, target: Endpoint | None = None) -> Shape:
    """How much of `source` to read at once."""
    sides = [(source.layout, _READING), *([(target.layout, _WRITING)] if target else [])]

    def fits(shape: Shape, runs: int) -> bool:
        return source.nbytes(shape) <= min(max(CHUNK, runs * LONG_RUN), LARGEST_SLAB)

    return _grown(sides, fits)


def chunk_shape(slab: Endpoint, target: Endpoint) -> Shape:
    """How much of a slab to convert and write at once."""
    sides = [(slab.layout, _IN_MEMORY), (target.layout, _WRITING)]
    return _grown(sides, lambda shape, _: target.nbytes(shape) <= CHUNK)


def _grown(sides: Sequence[tuple[Layout, int]], fits: Callable[[Shape, int], bool]) -> Shape:
    """From whole blocks, it doubles one extent at a time: whichever makes the runs cheapest."""
    whole = sides[0][0].shape
    if 0 in whole or fits(whole, 1):
        return whole

    def runs(shape: Shape) -> list[int]:
        return [_cut(layout._form, shape).runs for layout, _ in sides]

    def cost(shape: Shape) -> int:
        each = sum(count * price for count, (_, price) in zip(runs(shape), sides))
        return each * math.prod(map(_parts, whole, shape))

    shape = tuple(
        min(extent, math.lcm(*(layout._form.axes[axis].block for layout, _ in sides)))
        for axis, extent in enumerate(whole)
    )
    while larger := [
        grown
        for layout, _ in sides
        if (grown := _doubled(layout, shape)) and fits(grown, max(runs(grown)))
    ]:
        shape = min(larger, key=cost)
    return shape


def within(outer: Box, inner: Box) -> Box:
    """`inner` counts from the corner of `outer`; the result from the tensor's."""
    return tuple(slice(o.start + i.start, o.start + i.stop) for o, i in zip(outer, inner))


def buffer_layout(layout: Layout, shape: Shape) -> Layout:
    """How a buffer holds a slab of this shape."""
    return _buffer_layout(layout._form, shape)


def runs_of(layout: Layout, box: Box) -> FileRuns:
    first = sum(axis.offset(part.start) for axis, part in zip(layout._form.axes, box))
    shape = tuple(part.stop - part.start for part in box)
    starts = np.array([first])
    for count, stride in _cut(layout._form, shape).steps:
        starts = np.add.outer(np.arange(count) * stride, starts).ravel()
    return FileRuns(buffer_layout(layout, shape), starts)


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


@lru_cache(maxsize=1024)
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
def _buffer_layout(form: Form, shape: Shape) -> Layout:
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
    return wrap(assemble(0, axes))


def _doubled(layout: Layout, shape: Shape) -> Shape | None:
    """`shape` grown along the fastest axis that it does not yet cover."""
    for axis in _fastest_axes(layout):
        if shape[axis] < layout.shape[axis]:
            return (*shape[:axis], min(2 * shape[axis], layout.shape[axis]), *shape[axis + 1 :])
    return None


@lru_cache(maxsize=64)
def _fastest_places(form: Form) -> list[PhysicalAxis]:
    return sorted(form.physical_axes(), key=lambda dim: dim.stride)


def _fastest_axes(layout: Layout) -> list[int]:
    return [place.axis for place in _fastest_places(layout._form) if not place.level]


def _parts(extent: int, part: int) -> int:
    return -(-extent // part)
