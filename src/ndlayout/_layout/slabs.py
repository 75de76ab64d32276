"""Cuts a shape into slabs, so that no array has to be in memory, or in the cache, whole."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from .errors import Shape
from .layout import Layout

Box: TypeAlias = tuple[slice, ...]

SLAB = 1 << 16  # elements


def slabs(layouts: Sequence[Layout], least: Sequence[int] = ()) -> Iterator[Box]:
    """Covers their common shape, in long runs of each one's memory and with `least` extents."""
    extents = list(least) or [1] * layouts[0].ndim
    for axis, extent in itertools.chain.from_iterable(zip(*map(_doublings, layouts))):
        if math.prod(extents) >= SLAB:
            break
        extents[axis] = max(extents[axis], extent)
    return boxes(layouts[0], extents)


def in_c_order(shape: Shape, most: int) -> Iterator[Box]:
    """Covers the shape with boxes of about so many elements, each right after the one before."""
    extents = [max(most // max(math.prod(shape[axis + 1 :]), 1), 1) for axis in range(len(shape))]
    return boxes(Layout("C", shape), extents)


def boxes(layout: Layout, extents: Sequence[int]) -> Iterator[Box]:
    """Covers the shape with boxes of these extents, in the layout's memory order."""
    shape = layout.shape
    order = [dim.axis for dim in layout._form.physical_axes() if not dim.level]
    for starts in itertools.product(*(range(0, shape[a], max(extents[a], 1)) for a in order)):
        yield tuple(
            slice(start, min(start + extents[axis], shape[axis]))
            for axis, start in sorted(zip(order, starts))
        )


def _doublings(layout: Layout) -> Iterator[tuple[int, int]]:
    """Each (axis, extent) doubles the run of memory that a box holds."""
    form, reached = layout._form, [1] * layout.ndim
    for axis, level, count, _ in reversed(form.physical_axes()):
        goal = min(form.axes[axis].digits[level].weight * count, layout.shape[axis])
        while reached[axis] < goal:
            reached[axis] = min(2 * reached[axis], goal)
            yield axis, reached[axis]
