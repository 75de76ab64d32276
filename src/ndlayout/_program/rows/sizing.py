"""How large slabs are on a CPU. They depend on types and the machine, and never on threads."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence

from ..._dtypes import size_of
from ..._expr import dots, samples
from ..._llvm.target import CACHE_LINE, Memory
from ..._lower.words import SLAB_LOOPS
from ..._symbols import computed, either, exceeds, gcd, maximum, minimum
from ..executable import shape_of
from ..program import Pass, Program, Slot
from .grouping import (
    Group,
    Loop,
    advance,
    axis_of,
    kept_axes,
    largest_bytes,
    moving_views,
    writes,
)

LEAST_BYTES = 1 << 20  # a smaller array stays in the cache as it is
LEAST_RUN = 1024  # bytes that a slab takes from memory in a row
TERMS_FOR_A_BYTE = 128  # a slab must be brief, also where broadcasting makes much work
SAMPLED_ROWS = 32  # a slab of resampled frames makes its tables, and reads its neighbours' rows


def may_pay(program: Program) -> bool:
    roles = (role for role, _, _ in program.slots)
    return "temporary" in roles and any(
        largest_bytes(step) >= LEAST_BYTES for step in program.passes
    )


def saved_bytes(group: Group) -> int:
    """Those that need not come from memory again."""
    first, *later = [largest_bytes(step) for step, _ in group.cuts] or [0]
    return sum(nbytes for nbytes in later if 4 * nbytes >= minimum(LEAST_BYTES, first))


def is_seed(step: Pass, slots: Sequence[Slot], least: int) -> bool:
    feeds = any(slots[view.slot].role == "temporary" for view in writes(step))
    return feeds and not (step.refusals or dots(step.outputs)) and largest_bytes(step) >= least


def ways_to_cut(passes: Sequence[Pass], memory: Memory) -> Iterator[tuple[Loop, ...]]:
    """Ways to cut the first pass: along its slowest axes, or sparing one for later reductions."""
    seed = passes[0]
    largest = max(moving_views(seed), key=lambda view: view.type.size * view.type.dtype.itemsize)
    shape, form = shape_of(seed), largest.type.layout._form
    kept = [axis for axis in kept_axes(seed) if axis_of(largest, axis)]
    kept.sort(key=lambda axis: -abs(form.axes[axis].digits[0].stride))
    if sampled := samples(seed.outputs):
        kept = [axis for axis in kept if axis in (-4, -2)]
    every = [a for step in passes for v in moving_views(step) for a in v.type.layout._form.axes]
    # A small pass that feeds a large one must still leave slabs for many threads.
    whole, seen = maximum(largest_bytes(seed), *[largest_bytes(step) // 4 for step in passes]), []
    whole = maximum(whole, math.prod(shape) // TERMS_FOR_A_BYTE)
    for spared in [None] if sampled else [None, *kept]:
        loops, nbytes = list[Loop](), whole * 1.0
        for axis in (axis for axis in kept if axis != spared):
            extent, along = shape[axis], form.axes[axis]
            unit = math.lcm(*(a.period for a in every if a.period > 1 and a.extent == extent))
            if sampled and axis == -2:
                unit = math.lcm(unit, SAMPLED_ROWS)
            pitch = abs(advance(along, unit)) * size_of(largest.type.dtype) / unit
            wanted = extent * memory.second_cache / 8 / nbytes
            wanted = maximum(wanted, LEAST_RUN / maximum(pitch, 1.0))
            if (length := _length(extent, wanted, unit, pitch)) < extent:
                loops.append(Loop(axis, length, extent))
                nbytes *= length / extent
            if length > unit:
                break
        fits = (sampled or nbytes <= memory.cached_bytes / 2) and 0 < len(loops) <= SLAB_LOOPS
        count = math.prod(loop.count for loop in loops)
        if fits and tuple(loops) not in seen and count >= (2 if sampled else 4):
            seen.append(tuple(loops))
            yield tuple(loops)


def _length(extent: int, wanted: float, unit: int, pitch: float) -> int:
    """Near what is wanted. If it can be, slabs start on cache lines and leave no remainder."""
    middle = maximum(round(wanted / unit), 1)
    if middle * unit >= extent:
        return extent
    grain = CACHE_LINE * 8 // gcd(math.floor(unit * pitch * 8), CACHE_LINE * 8)
    units = either(exceeds(extent % unit, 0), 0, extent // unit)  # with 0, all counts are alike
    return unit * computed(_near, middle, grain, units)


def _near(middle: int, grain: int, units: int) -> int:
    """A multiple of the grain that divides the units, as far as there is one."""
    least, most = max(-(-2 * middle // 3), middle - 64), min(3 * middle // 2, middle + 64)
    counts = range(-(-least // grain) * grain, most + 1, grain) or range(least, most + 1)
    even = list(itertools.filterfalse(units.__mod__, counts)) or counts
    above = bisect.bisect(even, middle)
    lower, upper = even[max(above - 1, 0)], even[min(above, len(even) - 1)]
    return lower if middle - lower <= upper - middle else upper
