"""The normal form that every layout has, and how strides are brought into it."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

from .._symbols import maximum
from .axis import Axis, Digit
from .errors import MAX_BYTES, LayoutError, Shape

_EXTENT, _PADDED = attrgetter("extent"), attrgetter("padded")


class Gap(NamedTuple):
    """How a format spaces out an axis' outermost digit."""

    option: str  # "align" rounds its stride up to `nbytes`; "stride" fixes it there
    nbytes: int


class Spacing(NamedTuple):
    """The byte rules behind a layout's gaps. They name its format and carry over to a cast."""

    itemsize: float  # less than 1 for packed items
    gaps: tuple[Gap | None, ...]  # one for each axis
    tail: int = 1  # the whole is rounded up to this many bytes


class PhysicalAxis(NamedTuple):
    """A digit as one axis of the physical array."""

    axis: int
    level: int  # 0 for the axis' outermost digit
    extent: int
    stride: int


class Form(NamedTuple):
    """An element's offset is `base` plus the sum of its axes' offsets."""

    base: int
    axes: tuple[Axis, ...]
    span: int
    spacing: Spacing | None = None

    @property
    def shape(self) -> Shape:
        return tuple(map(_EXTENT, self.axes))

    @property
    def size(self) -> int:
        return math.prod(map(_EXTENT, self.axes))

    @property
    def padded_size(self) -> int:
        return math.prod(map(_PADDED, self.axes)) if self.size else 0

    @property
    def is_dense(self) -> bool:
        """Whether its digits' order and its blocks say all: it has no gap, and no extra padding."""
        digits, run = [], 1
        for extent, padded, levels, start, step in self.axes:
            count = -(-extent // levels[0].weight)
            if start or step != 1 or not 0 < padded == count * levels[0].weight:
                return False
            digits.append((levels[0].position, levels[0].stride, count))
            for heavy, light in pairwise(levels):
                digits.append((light.position, light.stride, heavy.weight // light.weight))
        for _, stride, count in sorted(digits, reverse=True):
            if stride != run:
                return False
            run *= count
        return run == self.span and not self.base and not self.spacing

    @property
    def is_broadcast(self) -> bool:
        still = [axis for axis in self.axes for digit in axis.digits if not digit.stride]
        return bool(still and self.size) and any(
            dim.extent > 1 and not dim.stride for dim in self.physical_axes()
        )

    def physical_axes(self) -> list[PhysicalAxis]:
        """Every digit, in memory order."""
        ranked = [
            (digit.position, PhysicalAxis(number, level, count, digit.stride))
            for number, axis in enumerate(self.axes)
            for level, (digit, count) in enumerate(zip(axis.digits, axis.counts()))
        ]
        return [dim for _, dim in sorted(ranked)]

    def bounds(self) -> tuple[int, int]:
        """The lowest offset and the one past the highest, padding included."""
        low = high = self.base
        for axis in self.axes:
            if not axis.extent:
                return 0, 0
            least, most = axis.bounds()
            low, high = low + least, high + most
        return low, high + 1

    def identity(self) -> object:
        """What `==` compares: everything but strides that are never taken, and `spacing`."""
        used = self.size > 0
        return (
            self.base,
            self.span,
            tuple((axis.extent, axis.padded, axis.start, axis.step) for axis in self.axes),
            tuple(
                (
                    dim.axis,
                    dim.level,
                    dim.extent,
                    dim.stride if used and dim.extent > 1 else 0,
                )
                for dim in self.physical_axes()
            ),
        )


def assemble(base: int, axes: Iterable[Axis], spacing: Spacing | None = None) -> Form:
    """A form that ends with its last element. Positions need only be in the right order."""
    axes = tuple(axes)
    positions = sorted([digit.position for axis in axes for digit in axis.digits])
    if positions != list(range(len(positions))):
        order = sorted(
            (digit.position, number, level)
            for number, axis in enumerate(axes)
            for level, digit in enumerate(axis.digits)
        )
        digits = [list(axis.digits) for axis in axes]
        for rank, (_, number, level) in enumerate(order):
            weight, stride, _ = digits[number][level]
            digits[number][level] = Digit(weight, stride, rank)
        axes = tuple([Axis(*a[:2], tuple(ranked), *a[3:]) for a, ranked in zip(axes, digits)])
    _, end = Form(base, axes, 0).bounds()
    return Form(base if end else 0, axes, end, spacing)


def from_strides(shape: Shape, strides: Sequence[int], offset: int) -> Form:
    if len(strides) != len(shape):
        raise LayoutError(
            f"shape {shape} has {len(shape)} axes, but there are {len(strides)} strides: "
            f"{tuple(strides)}"
        )
    lowest = lowest_offset(shape, strides)
    if offset + lowest < 0:
        raise LayoutError(
            f"shape {shape} with strides {tuple(strides)} and offset {offset} reaches element "
            f"{offset + lowest}, before the start of its buffer; pass offset={-lowest} or more"
        )
    order = _memory_order(shape, strides)
    form = assemble(offset, map(Axis.strided, shape, strides, map(order.index, range(len(shape)))))
    if maximum(form.span, *map(abs, strides)) > MAX_BYTES:
        raise LayoutError(
            f"shape {shape} with strides {tuple(strides)} is too large: offsets must be below 2**63"
        )
    return form


def lowest_offset(shape: Shape, strides: Sequence[int]) -> int:
    """How far negative strides reach back from the first element."""
    if 0 in shape:
        return 0
    return sum([(extent - 1) * stride for extent, stride in zip(shape, strides) if stride < 0])


def _memory_order(shape: Shape, strides: Sequence[int]) -> list[int]:
    """The axes from slowest to fastest, as far as strides can tell."""
    axes = list(range(len(shape)))

    def by_stride(subset: list[int]) -> list[int]:
        # In a dense array, a unit axis has the stride of the axis just outside it.
        return sorted(subset, key=lambda axis: (-abs(strides[axis]), shape[axis] == 1))

    for arrange in list, reversed, by_stride:
        order, run = list(arrange(axes)), 1
        for axis in reversed(order):
            if strides[axis] != run:
                break
            run *= shape[axis]
        else:
            return order

    # Unit and broadcast axes say nothing: each follows its logical predecessor.
    order = by_stride([axis for axis in axes if shape[axis] > 1 and strides[axis]])
    for axis in axes:
        if axis not in order:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return order
