"""Cuts arrays into boxes that fit the cache, so that no array is ever in memory whole."""

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from .._array.array import Array
from .._dtypes import NDArray
from .._layout import Layout

Box: TypeAlias = tuple[slice, ...]

SLAB = 1 << 16  # elements


def boxes(*layouts: Layout) -> Iterator[Box]:
    """Covers their common shape in the first one's order, in long runs of each one's memory."""
    shape = layouts[0].shape
    if 0 in shape:
        return
    extents = [1] * len(shape)
    for axis, extent in itertools.chain.from_iterable(zip(*map(_doublings, layouts))):
        if math.prod(extents) >= SLAB:
            break
        extents[axis] = max(extents[axis], extent)

    order = [place.axis for place in layouts[0]._form.places() if not place.level]
    for starts in itertools.product(*(range(0, shape[axis], extents[axis]) for axis in order)):
        yield tuple(
            slice(start, min(start + extents[axis], shape[axis]))
            for axis, start in sorted(zip(order, starts))
        )


def read(array: Array, box: Box) -> NDArray:
    """The logical values in `box`, with at least one axis."""
    return np.atleast_1d(np.asarray(array[(*box, ...)]))


def _doublings(layout: Layout) -> Iterator[tuple[int, int]]:
    """Each (axis, extent) doubles the run of memory that a box holds."""
    form, reached = layout._form, [1] * layout.ndim
    for axis, level, count, _ in reversed(form.places()):
        goal = min(form.axes[axis].digits[level].weight * count, layout.shape[axis])
        while reached[axis] < goal:
            reached[axis] = min(2 * reached[axis], goal)
            yield axis, reached[axis]
