"""From indices to offsets and back, and the facts that follow from the mapping."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._caches import memoised
from .axis import Axis, Offsets
from .errors import MAX_BYTES, LayoutError, Shape
from .form import Form


class Unknown(NamedTuple):
    """A digit whose value is sought from an offset, and the reach of the finer ones after it."""

    axis: int
    weight: int
    stride: int
    extent: int
    rest_low: int
    rest_high: int

    def candidates(self, offset: int) -> range:
        """The values that leave a remainder within reach of the finer digits."""
        low, high = offset - self.rest_high, offset - self.rest_low
        if self.stride < 0:
            low, high = -high, -low
        stride = abs(self.stride)
        return range(max(-(-low // stride), 0), min(high // stride + 1, self.extent))


def offset(form: Form, index: Sequence[int]) -> int:
    return form.base + sum(map(Axis.offset, form.axes, index))


def offsets(form: Form) -> Offsets:
    # NumPy sizes even an empty array by its other extents.
    if math.prod(filter(None, form.shape)) * np.dtype(np.int64).itemsize > MAX_BYTES:
        raise LayoutError(
            f"offsets: NumPy has no int64 array of shape {form.shape}, whose non-zero extents "
            "multiply to 2**60 or more; slice the layout first, or use offset(index)"
        )
    if not form.size:
        return np.empty(form.shape, np.int64)
    return outer_sum(form.base, [axis.offsets(0, axis.extent) for axis in form.axes])


def outer_sum(base: int, terms: Sequence[Offsets]) -> Offsets:
    total = np.array(base, np.int64)
    for term in terms:
        total = total[..., None] + term
    return total


@memoised(256)
def unknowns(form: Form) -> tuple[Unknown, ...]:
    """The digits that move, from the longest stride to the shortest."""
    digits: list[Unknown] = []
    low = high = 0
    for dim in sorted(form.physical_axes(), key=lambda dim: abs(dim.stride)):
        if dim.extent > 1 and dim.stride:
            weight = form.axes[dim.axis].digits[dim.level].weight
            digits.append(Unknown(dim.axis, weight, dim.stride, dim.extent, low, high))
            reach = dim.stride * (dim.extent - 1)
            low, high = low + min(reach, 0), high + max(reach, 0)
    return tuple(digits[::-1])


def index_at(form: Form, offset: int) -> tuple[int, ...] | None:
    """An index with this offset, if there is one."""

    def solve(digits: Sequence[Unknown], rest: int, numbers: list[int]) -> Iterator[list[int]]:
        if not digits:
            if rest == 0:
                yield numbers
            return
        digit = digits[0]
        for value in digit.candidates(rest):
            more = numbers.copy()
            more[digit.axis] += value * digit.weight
            yield from solve(digits[1:], rest - value * digit.stride, more)

    for numbers in solve(unknowns(form), offset - form.base, [0] * len(form.axes)):
        steps = [divmod(number - axis.start, axis.step) for axis, number in zip(form.axes, numbers)]
        if all(0 <= i < axis.extent and not miss for axis, (i, miss) in zip(form.axes, steps)):
            return tuple(i for i, _ in steps)
    return None


def ravel(index: Sequence[int], shape: Shape) -> int:
    linear = 0
    for position, extent in zip(index, shape):
        linear = linear * extent + position
    return linear


def unravel(linear: int, shape: Shape) -> tuple[int, ...]:
    index = []
    for extent in reversed(shape):
        linear, position = divmod(linear, extent)
        index.append(position)
    return tuple(reversed(index))


def same_mapping(a: Form, b: Form) -> bool:
    if a.shape != b.shape:
        return False
    origin = [0] * len(a.axes)
    return not a.size or (
        offset(a, origin) == offset(b, origin) and all(map(_same_steps, a.axes, b.axes))
    )


def element_stride(form: Form, order: str) -> int | None:
    """The one distance between neighbours when all elements are visited in `order`."""
    stride, run = None, 1
    for axis in form.axes[:: -1 if order == "C" else 1] if form.size else ():
        if axis.extent == 1:
            continue
        step = axis.offset(1) - axis.offset(0)
        stride = step if stride is None else stride
        if step != stride * run:
            return None
        if not (axis.is_strided or _same_steps(axis, Axis.strided(axis.extent, step, 0))):
            return None
        run *= axis.extent
    return 1 if stride is None else stride


def overlaps_itself(form: Form) -> bool:
    if not form.size:
        return False
    if any(dim.extent > 1 and not dim.stride for dim in form.physical_axes()):
        return True
    digits = unknowns(form)
    if all(abs(digit.stride) > digit.rest_high - digit.rest_low for digit in digits):
        return False
    # Interleaved strides. Two indices collide if and only if, at the first digit where they
    # differ, value 0 collides with a later one. NumPy solves that without touching memory.
    probe = np.lib.stride_tricks.as_strided(
        np.empty(1, np.uint8), [d.extent for d in digits], [d.stride for d in digits]
    )
    for _ in digits:
        if np.shares_memory(probe[:1], probe[1:]):
            return True
        probe = probe[0, ...]
    return False


def _same_steps(a: Axis, b: Axis) -> bool:
    """Whether two axes of one extent differ by a constant. One common period decides it."""
    a, b = a.simplified(), b.simplified()
    if a.is_strided and b.is_strided:
        return a.extent == 1 or a.digits[0].stride == b.digits[0].stride
    if a.extent > 1 and a.offset(1) - a.offset(0) != b.offset(1) - b.offset(0):
        return False
    count = min(a.extent, math.lcm(a.period, b.period) + 1)
    difference = a.offsets(0, count) - b.offsets(0, count)
    return bool((difference == difference[0]).all())
