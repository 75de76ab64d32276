"""Chooses a nest's schedule: the cheapest tile and blocks, and whether to prefetch and stream."""

import itertools
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import numpy as np

from .._expr import Expr, reductions
from .._llvm.target import CACHE_LINE, INTERLEAVED_BYTES, LEAST_INTERLEAVED_RUN, Memory, Target
from .._lower import NoKernel
from .._lower.nest import Nest
from .._symbols import exceeds, gcd, maximum, minimum, peek
from .blocks import SHORT_RUN, Blocking, Schedule, blocked, large_operands, touched_bytes
from .buffering import Buffer
from .cost import blocking_cost, operations, tiling_cost
from .spec import KernelSpec
from .tile import LONG_RUN, Tiling, refitted, tilings

T = TypeVar("T")

MOST_TOTALS_BYTES = 1 << 19  # that a thread keeps at once in a reduction
MOST_BUFFER_BYTES = 1 << 17
BUFFER_BYTES = 1 << 16
LEAST_BUFFERED_RUN = 8 * CACHE_LINE  # its two ends go through the cache
LIGHT_LINE = 16  # operations for each line that is moved
COLLIDING_ROWS = 24  # in one set of the first cache


def schedule(
    nest: Nest,
    outputs: tuple[Expr, ...],
    itemsizes: tuple[int, ...],
    target: Target,
    alignment_offset: int | None = None,
) -> Schedule:
    """With an `alignment_offset`, the destinations may stream, and start that far into a line."""
    spec = KernelSpec(outputs, itemsizes, (), reduces=bool(reductions(outputs)))
    memory = target.memory
    if touched_bytes(spec, nest) >= memory.near_bytes:
        spec = spec._replace(prefetched=large_operands(spec, nest))
    if spec.reduces:
        return _reducing(spec, nest, target)
    if alignment_offset is not None and (plan := _streamed(spec, nest, target, alignment_offset)):
        return plan
    tiling = _tiling(spec, nest, target)
    plans = (blocked(spec, nest, tiling, each) for each in _blockings(spec, tiling, memory))
    plan = _cheapest(plans, partial(blocking_cost, target))
    if alignment_offset is not None and (memory.buffers_well or row_collisions(plan, memory)):
        return _buffered(spec, nest, target) or plan
    return plan


def pinned(
    nest: Nest, outputs: tuple[Expr, ...], itemsizes: tuple[int, ...], target: Target
) -> Schedule:
    """For open extents: what is best for their present values serves all for which it is valid."""
    model = schedule(peek(nest), outputs, itemsizes, target)
    tiling, blocking = model.choice
    plan = blocked(
        model.spec, nest, refitted(tiling, model.spec, model.nest, nest, target), blocking
    )
    return plan._replace(spec=plan.spec._replace(ragged=1, swapped=peek(plan.spec.swapped)))


def from_line_starts(nest: Nest, itemsize: int, alignment_offset: int) -> list[Nest]:
    """If all long runs start equally far into a cache line, their heads become a nest apart."""
    if nest.tables or not nest.loops:
        return [nest]
    run, *outer = nest.loops
    head, split_item = divmod(
        -(alignment_offset + nest.offsets[0] * itemsize) % CACHE_LINE, itemsize
    )
    long = run.strides[0] == 1 and not run.padding and run.extent * itemsize >= LONG_RUN
    if split_item or not (head and long):
        return [nest]
    if gcd(CACHE_LINE, *[loop.strides[0] * itemsize for loop in outer]) != CACHE_LINE:
        return [nest]
    skipped = Nest(tuple(head * stride for stride in run.strides))
    return [
        nest._replace(loops=(run._replace(extent=head), *outer)).normalized(),
        nest._replace(loops=(run._replace(extent=run.extent - head), *outer)).times(skipped),
    ]


def interleaving(plan: Schedule, target: Target) -> Schedule:
    """Operands that are too large for the cache, and one stream, are prefetched as several.
    A kernel that is busy with arithmetic would only lose the time to work out where.
    """
    spec, memory = plan.spec, target.memory
    if not memory.interleaves_pages or plan.nbytes < memory.far_bytes:
        return plan
    vectors = 4 * CACHE_LINE / target.vector_bytes  # of floats, for each 64 elements
    lines = sum(spec.itemsizes[operand] for operand in spec.prefetched)
    if operations(spec.outputs) * vectors > LIGHT_LINE * lines:
        return plan
    operands = tuple([n for n in plan.spec.prefetched if _is_one_stream(plan, n)])
    return plan._replace(spec=plan.spec._replace(interleaved=operands))


def _is_one_stream(plan: Schedule, operand: int) -> bool:
    """Whether a block takes a short run of it, and many blocks go on where the last one ended."""
    loops = [loop for sweep in plan.sweeps for loop in sweep.chain if loop.strides[operand]]
    run, itemsize = math.prod([loop.extent for loop in loops]), plan.spec.itemsizes[operand]
    reach = 1 + sum([loop.strides[operand] * (loop.extent - 1) for loop in loops])
    if plan.nest.tables or reach != run or run * itemsize > 2 * INTERLEAVED_BYTES:
        return False
    for number in sorted(range(len(plan.outer)), key=plan.ranks.__getitem__):
        extent, strides, _ = plan.outer[number]
        if extent > 1:
            if not 0 < strides[operand] <= run:
                break
            run = strides[operand] * extent
    return run * itemsize >= LEAST_INTERLEAVED_RUN


def row_collisions(plan: Schedule, memory: Memory) -> int:
    """At least 1 if a block's rows lie near a power of two apart, and so evict each other while
    they are unfinished. It is all arithmetic, and so narrows no class of shapes.
    """
    way, size = memory.first_cache // memory.ways, plan.spec.itemsizes[0]
    lines = sets = 1
    for sweep, dim in zip(plan.sweeps, plan.spec.dims):
        for extent, strides, _ in sweep.chain if dim.strides[0] is None else ():
            pitch, line = strides[0] * size, memory.line
            drift = minimum(pitch % way, -pitch % way)
            lines *= minimum(extent, (extent - 1) * pitch // line + 1)
            period = way // maximum(gcd(pitch, way), line)
            sets *= minimum(extent, period, (extent - 1) * drift // line + 1)
    fullest = lines // minimum(sets, way // memory.line)
    return fullest // maximum(COLLIDING_ROWS, 8 * lines * memory.line // way)


def _tiling(spec: KernelSpec, nest: Nest, target: Target) -> Tiling:
    return _cheapest(tilings(spec, nest, target), partial(tiling_cost, spec, nest, target))


def _blockings(spec: KernelSpec, tiling: Tiling, memory: Memory) -> list[Blocking]:
    """The candidates for stores through the cache."""
    crossed = bool(tiling.chains and tiling.chains[-1].runs_in)
    # A block that is prefetched into the first cache has to share it with the one before.
    if not (memory.prefetch_level > 1 if spec.prefetched else crossed):
        return [_small_blocks(memory)]
    nbytes = memory.first_cache * (1 if spec.prefetched else 2)
    choices = itertools.product((LONG_RUN, SHORT_RUN), (False, True))
    return [Blocking(nbytes, *choice) for choice in choices][: None if crossed else 1]


def _small_blocks(memory: Memory) -> Blocking:
    """They follow the destination, whose lines are then finished while they are in the cache."""
    return Blocking(1 << (memory.first_cache // 2).bit_length() - 1, SHORT_RUN, False)


def _cheapest(candidates: Iterable[T], cost: Callable[[T], float]) -> T:
    """The first of equals. Only comparisons with the winner narrow a class of shapes."""
    if len(candidates := list(candidates)) == 1:
        return candidates[0]
    least = minimum(*(costs := list(map(cost, candidates))))
    return candidates[costs.index(least)]


def _streamed(
    spec: KernelSpec, nest: Nest, target: Target, alignment_offset: int
) -> Schedule | None:
    spec = spec._replace(streams=True)
    # Streamed lines are never cached, so blocks follow the source. Memory takes lines in pairs.
    blocking = _small_blocks(target.memory)._replace(run=2 * CACHE_LINE, follows_source=True)
    plan = blocked(spec, nest, _tiling(spec, nest, target), blocking)
    many = len(large_operands(spec, nest)) > 2
    pays = target.memory.streams_well or many or _run_written(plan) <= SHORT_RUN
    whole_lines = (
        _stores_lines(plan, output, alignment_offset) for output in range(len(spec.outputs))
    )
    return plan if pays and all(whole_lines) else None


def _buffered(spec: KernelSpec, nest: Nest, target: Target) -> Schedule | None:
    if not target.memory.streams_well or len(spec.outputs) > 1 or nest.tables:
        return None
    spec, itemsize = spec._replace(buffered=True), spec.itemsizes[0]
    tiling = _tiling(spec, nest, target)
    larger = Blocking(BUFFER_BYTES, 2 * LEAST_BUFFERED_RUN, follows_source=True)
    smaller = Blocking(BUFFER_BYTES // 2, LEAST_BUFFERED_RUN, follows_source=True)
    for blocking, most_bytes in (larger, BUFFER_BYTES), (smaller, MOST_BUFFER_BYTES):
        plan = blocked(spec, nest, tiling, blocking)
        buffer = Buffer([sweep.chain for sweep in plan.sweeps], itemsize)
        if buffer.size * itemsize <= most_bytes:
            long = buffer.run * itemsize >= LEAST_BUFFERED_RUN
            return plan._replace(buffer=buffer) if long else None
    return None


def _reducing(spec: KernelSpec, nest: Nest, target: Target) -> Schedule:
    """Blocks shrink until their totals fit the first cache."""
    total_bytes = sum(node.dtype.itemsize for node in reductions(spec.outputs))
    least = CACHE_LINE * sum(spec.itemsizes[operand] for operand in large_operands(spec, nest))
    tiling, blocking = _tiling(spec, nest, target), _small_blocks(target.memory)
    plan, room = blocked(spec, nest, tiling, blocking), blocking.nbytes
    while (
        blocking.nbytes > max(least, CACHE_LINE)
        and _totals_in_block(plan, True) * total_bytes > room
    ):
        blocking = blocking._replace(nbytes=blocking.nbytes // 2)
        plan = blocked(spec, nest, tiling, blocking)
    if _totals_in_block(plan, False) * total_bytes > MOST_TOTALS_BYTES:
        raise NoKernel("the operands' blocks and steps make the kept axes too irregular")
    return plan


def _totals_in_block(plan: Schedule, likely: bool) -> int:
    """How many a reduction keeps at once: at most, or given that reduced rows share theirs."""
    if not plan.spec.accumulates:
        return 0
    return math.prod(
        (1 if likely and dim.strides[0] is None else dim.size)
        if dim.reduced
        else -(-sweep.length // dim.size) * dim.size
        for dim, sweep in zip(plan.spec.dims, plan.sweeps)
    )


def _run_written(plan: Schedule) -> int:
    """How many bytes of the first destination a block writes in a row."""
    run, loops = 1, (loop for sweep in plan.sweeps for loop in sweep.chain)
    for stride, extent in sorted([(loop.strides[0], loop.extent) for loop in loops]):
        run *= extent if stride == run else 1
    return run * plan.spec.itemsizes[0]


def _stores_lines(plan: Schedule, output: int, alignment_offset: int) -> bool:
    """Whether every row of a tile is whole cache lines. Streaming parts of one is far slower."""
    itemsize = plan.spec.itemsizes[output]
    lanes = [(d.strides[output] or 0, d.size) for d in plan.spec.dims if d.strides[output]]
    row = math.prod(size for _, size in lanes)
    if row != 1 + sum(stride * (size - 1) for stride, size in lanes):
        return False
    starts = [loop.strides[output] * exceeds(loop.extent, 1) for loop in plan.outer]
    for sweep, dim in zip(plan.sweeps, plan.spec.dims):
        if sweep.tables:
            starts.append(int(np.gcd.reduce(sweep.tables[output])))
        elif dim.strides[output] is None:
            starts += [loop.strides[output] * exceeds(loop.extent, 1) for loop in sweep.chain]
    first = alignment_offset + plan.nest.offsets[output] * itemsize
    return gcd(CACHE_LINE, first, gcd(row, *starts) * itemsize) == CACHE_LINE
