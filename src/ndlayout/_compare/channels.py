"""Adds up, slab by slab, how each channel of one array follows that of another."""

import math
from typing import NamedTuple

import numpy as np

from .._dtypes import NDArray
from .._layout.errors import Shape
from .._layout.slabs import Box

_MOST_CHANNELS = 1 << 18
_LOST = 1e-10  # of a sum of squares: a smaller variance is its rounding


def usual_axis(shape: Shape) -> int | None:
    """Where activations of this shape have their channels. Pictures are mostly square."""
    if len(shape) == 3:
        return 0 if shape[0] > 1 and shape[1] == shape[2] else 2
    if len(shape) == 4 and shape[1] == shape[2] != shape[3]:
        return 3
    return 1 if len(shape) > 1 else None


class Moments(NamedTuple):
    """Sums over each channel's elements."""

    size: NDArray
    a: NDArray
    b: NDArray
    aa: NDArray
    bb: NDArray
    errors: NDArray  # squared

    def pooled(self) -> "Moments":
        """As one channel."""
        return Moments(*(sums.sum(keepdims=True) for sums in self))

    def centred(self) -> "Moments":
        """About each channel's own means."""
        size, zeros = np.maximum(self.size, 1), np.zeros_like(self.a)
        squares = (self.aa, self.a), (self.bb, self.b), (self.errors, self.a - self.b)
        about_mean = ((whole - total * total / size, whole) for whole, total in squares)
        return Moments(
            self.size, zeros, zeros, *(np.where(s > _LOST * w, s, 0) for s, w in about_mean)
        )

    @property
    def ab(self) -> NDArray:
        products: NDArray = (self.aa + self.bb - self.errors) / 2
        return products


class Extremes(NamedTuple):
    """Which elements of a slab say nothing of their channel's gain."""

    resting: NDArray  # at zero, or at the lowest code, as after a ReLU
    clipped: NDArray  # at another limit of the codes


class ChannelTally:
    def __init__(self, shape: Shape, axis: int | None, finds_faults: bool) -> None:
        self.finds_faults = finds_faults  # whether to add to more than `every`
        self.axis = None if axis is None or shape[axis] > _MOST_CHANNELS else axis
        channels = 1 if self.axis is None else shape[self.axis]
        self.every, self.linear = (Moments(*np.zeros((6, channels))) for _ in range(2))
        # Of the elements that are not at rest on both sides, nor clipped.
        self.active, self.active_errors, self.active_offsets = np.zeros((3, channels))

    @np.errstate(all="ignore")
    def add(
        self, box: Box, a: NDArray, b: NDArray, error: NDArray, extremes: list[Extremes]
    ) -> None:
        """The arrays are flat and finite. Without `extremes`, only `every` is added to."""
        part, shape = slice(0, 1), (1, 1, -1)
        if self.axis is not None:
            part = box[self.axis]
            outer = math.prod(run.stop - run.start for run in box[: self.axis])
            shape = outer, part.stop - part.start, -1
        a, b, error = (values.reshape(shape) for values in (a, b, error))
        _add(self.every, part, a.size // a.shape[1], a, b, error)
        if extremes:
            (a_rests, a_clips), (b_rests, b_clips) = extremes
            unclipped = ~(a_clips | b_clips).reshape(shape)
            linear = ~(a_rests | b_rests).reshape(shape) & unclipped
            _add(self.linear, part, linear.sum((0, 2)), a * linear, b * linear, error * linear)
            # Clipping explains an error only where the other side lies further out.
            beyond = (a_clips.reshape(shape) & (abs(b) > abs(a))) & ~b_clips.reshape(shape)
            active = ~(a_rests & b_rests).reshape(shape) & ~beyond
            self.active[part] += active.sum((0, 2))
            differences = (a - b) * active
            self.active_errors[part] += _products(differences, differences)
            self.active_offsets[part] += np.einsum("icj->c", differences)


def _add(moments: Moments, part: slice, size: object, a: NDArray, b: NDArray, e: NDArray) -> None:
    sums = np.einsum("icj->c", a), np.einsum("icj->c", b)
    for total, more in zip(moments, (size, *sums, *(_products(x, x) for x in (a, b, e)))):
        total[part] += more


def _products(x: NDArray, y: NDArray) -> NDArray:
    sums: NDArray = np.einsum("icj,icj->c", x, y)
    return sums
