"""Cuts the rows of a nest into groups that stay in the first cache. A group is a task."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._expr import Expr, Op, walk
from ..._llvm.support import why_no_kernel
from ..._llvm.target import CACHE_LINE, LEAST_INTERLEAVED_RUN, Target, whole_lines
from ..._lower import NoKernel
from ..._lower.nest import Loop
from ..._lower.stage import Stage
from ..._symbols import gcd, maximum, minimum
from ..cost import operations
from .spec import GROUP, ROW_VALUE_BYTES, NestedSpec, phases_of

MOST_OPERATIONS = 300  # for one vector: a longer expression is quicker to compile in passes
GROUP_BYTES = 8 << 10  # of the widest operand


class Schedule(NamedTuple):
    spec: NestedSpec
    words: list[int]
    tasks: int
    nbytes: int  # read and written
    workspace_bytes: int
    loops: Sequence[Loop]  # a row first

    def describe(self) -> list[str]:
        phases = len(phases_of(self.spec.outputs, self.spec.along).phases)
        stores = ", streaming" if self.spec.streams else ""
        stores = ", buffered and streamed" if self.spec.buffered else stores
        groups = f"groups: {self.tasks} of {self.words[GROUP]} rows"
        return [
            f"loops {' '.join(map(str, reversed(self.loops)))}",
            f"  {phases} phases, vector loads and stores{stores}; {groups}",
        ]


def schedule(
    stage: Stage, target: Target, large_bytes: int, alignment_offset: int | None
) -> Schedule:
    """Raises NoKernel unless each operand runs straight along the rows, or stands still.

    With an `alignment_offset`, a destination of `large_bytes` may stream.
    """
    if len(stage.nests) > 1 or stage.nests[0].tables:
        raise NoKernel("the rows are not one box")
    _check(stage.outputs)
    # Operand 0 only gives the order, and the last stands still along a row.
    sizes, offsets = stage.itemsizes[1:], stage.nests[0].offsets[1:-1]
    is_reduced = [not loop.strides[-1] for loop in stage.nests[0].loops]
    row, *loops = (loop._replace(strides=loop.strides[1:-1]) for loop in stage.nests[0].loops)
    if not is_reduced[0] or any(is_reduced[1:]) or any(loop.padding for loop in (row, *loops)):
        raise NoKernel("a row is not one innermost loop")
    along = tuple([stride == 1 for stride in row.strides])
    written = [n for n in range(len(stage.outputs)) if along[n]]
    if not written or any(stride for stride, moves in zip(row.strides, along) if not moves):
        raise NoKernel("a row is not contiguous")

    phases = phases_of(stage.outputs, along)
    moving = [n for n, moves in enumerate(along) if moves]
    widest = max([sizes[n] for n in moving] + [node.dtype.itemsize for node in phases.kept])
    # Tiles do better on less than four vectors, since they fold several rows at once.
    if not max(target.vector_bytes, 32) <= row.extent <= target.memory.second_cache // 4 // widest:
        raise NoKernel("a row is too short, or does not stay in the cache")
    inner, *outer = loops = loops or [Loop(1, (0,) * len(sizes))]
    group = minimum(maximum(GROUP_BYTES // (row.extent * widest), 1), inner.extent)
    elements = row.extent * math.prod([loop.extent for loop in loops])
    large = [n for n in moving if inner.strides[n]]
    nbytes = maximum(elements * sum([sizes[n] for n in large]), elements)

    spec, first = NestedSpec(stage.outputs, sizes, along, len(loops)), written[0]
    if (
        target.memory.streams_well
        and alignment_offset is not None
        and elements * sizes[first] >= large_bytes
    ):
        starts = offsets[first], row.extent, *[loop.strides[first] for loop in loops]
        grain = gcd(CACHE_LINE, alignment_offset, *[n * sizes[first] for n in starts])
        is_run = inner.strides[first] == row.extent
        # Narrow items have more arithmetic than a buffer could hide, and long rows leave the cache.
        overlaps = target.memory.buffers_well and sizes[first] >= 4 and is_run
        if grain != CACHE_LINE or (overlaps and row.extent * widest <= 2 * GROUP_BYTES):
            spec = spec._replace(buffered=is_run)
        else:
            spec = spec._replace(streams=True)
    if nbytes >= target.memory.near_bytes:
        spec = spec._replace(prefetched=tuple(large))
    if target.memory.interleaves_pages and nbytes >= target.memory.far_bytes:
        is_long = row.extent * inner.extent * widest >= LEAST_INTERLEAVED_RUN
        are_runs = all(inner.strides[n] == row.extent for n in large)
        spec = spec._replace(interleaved=is_long and are_runs)

    pitch = whole_lines(row.extent * widest)
    words = [row.extent, group, pitch, *_in_bytes(offsets, sizes)]
    for extent, strides, _ in loops:
        words += [extent, *_in_bytes(strides, sizes)]
    room = group * (pitch * (len(phases.kept) + 1) + ROW_VALUE_BYTES * len(phases.of_row))
    tasks = -(-inner.extent // group) * math.prod([loop.extent for loop in outer])
    return Schedule(spec, words, tasks, nbytes, whole_lines(room), (row, *loops))


def _check(outputs: tuple[Expr, ...]) -> None:
    if reason := why_no_kernel(outputs):
        raise NoKernel(reason)
    if operations(outputs) > MOST_OPERATIONS or any(n.op == Op.SHARED for n in walk(outputs)):
        raise NoKernel("the expression does better in passes")


def _in_bytes(counts: Sequence[int], itemsizes: Sequence[int]) -> list[int]:
    return [count * size for count, size in zip(counts, itemsizes)]
