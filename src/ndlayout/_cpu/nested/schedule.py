"""Cuts the rows of a nest into groups that stay in a near cache. A group is a task."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._expr import Expr, Op, walk
from ..._llvm.support import why_no_kernel
from ..._llvm.target import CACHE_LINE, LEAST_INTERLEAVED_RUN, Target, whole_lines
from ..._lower import NoKernel
from ..._lower.nest import Loop
from ..._lower.stage import Stage
from ..._symbols import fixed, gcd, maximum, minimum
from ..cost import operations
from .spec import FOLDED_ROWS, GROUP, ROW_VALUE_BYTES, AcrossSpec, Moves, NestedSpec, phases_of

MOST_OPERATIONS = 300  # for one vector: a longer expression is quicker to compile in passes
GROUP_BYTES = 8 << 10  # of the widest operand
RUN_BYTES = 512  # across a group: memory is slow to give shorter runs
_LEAST_ROW = 32  # elements: two of the widest vectors. Slabs are faster on shorter rows.
_GROUPS_HELD = 6  # in the second cache: the late one, this one, the next, what is kept, and slack
_BLOCKS = 2, 4, 8, 16, 32


class Schedule(NamedTuple):
    spec: NestedSpec
    words: list[int]
    tasks: int
    nbytes: int  # read and written
    workspace_bytes: int
    loops: Sequence[Loop]  # the innermost first

    def describe(self) -> list[str]:
        phases = len(phases_of(self.spec.outputs, self.spec.along).phases)
        vectors = "vectors across rows" if self.spec.across else "vector loads and stores"
        stores = ", streaming" if self.spec.streams else ""
        stores = ", buffered and streamed" if self.spec.buffered else stores
        groups = f"groups: {self.tasks} of {self.words[GROUP]} rows"
        return [
            f"loops {' '.join(map(str, reversed(self.loops)))}",
            f"  {phases} phases, {vectors}{stores}; {groups}",
        ]


class _Rows:
    """A nest's loops, told apart."""

    def __init__(self, stage: Stage) -> None:
        (nest,), self.outputs = stage.nests, stage.outputs
        # Operand 0 only gives the order, and the last stands still along a row.
        self.sizes, self.offsets = stage.itemsizes[1:], nest.offsets[1:-1]
        self.loops = [loop._replace(strides=loop.strides[1:-1]) for loop in nest.loops]
        self.is_reduced = [not loop.strides[-1] for loop in nest.loops]
        self.reduced = [loop for loop, reduced in zip(self.loops, self.is_reduced) if reduced]
        self.once = Loop(1, (0,) * len(self.sizes))
        kept = [loop for loop, reduced in zip(self.loops, self.is_reduced) if not reduced]
        self.inner, *self.outer = self.kept = kept or [self.once]

        operands = range(len(self.sizes))
        along = tuple([any(loop.strides[n] for loop in self.reduced) for n in operands])
        if not any(along[: len(self.outputs)]) or any(loop.padding for loop in self.loops):
            raise NoKernel("no whole rows are written")
        self.first = along.index(True)  # the destination that may go past the cache
        self.spec = NestedSpec(self.outputs, self.sizes, along, len(self.kept))
        self.phases = phases_of(self.outputs, along)
        widths = [self.sizes[n] for n in operands if along[n]]
        self.widest = max(widths + [node.dtype.itemsize for node in self.phases.kept])
        self.large = tuple([n for n in operands if along[n] and self.inner.strides[n]])
        self.elements = math.prod([loop.extent for loop in self.loops])
        self.nbytes = self.elements * max(sum([self.sizes[n] for n in self.large]), 1)

    def grain(self, alignment_offset: int, steps: Sequence[int]) -> int:
        """The alignment of the first destination's runs, which start so many elements apart."""
        counts = self.offsets[self.first], *steps
        return gcd(CACHE_LINE, alignment_offset, *[n * self.sizes[self.first] for n in counts])

    def scheduled(
        self, spec: NestedSpec, words: list[int], loops: Sequence[Loop], groups: int, workspace: int
    ) -> Schedule:
        words = words + _in_bytes(self.offsets, self.sizes)
        for extent, strides, _ in loops:
            words += [extent, *_in_bytes(strides, self.sizes)]
        tasks = groups * math.prod([loop.extent for loop in self.outer])
        return Schedule(spec, words, tasks, self.nbytes, whole_lines(workspace), self.loops)


def schedule(
    stage: Stage, target: Target, large_bytes: int, alignment_offset: int | None
) -> Schedule:
    """Raises NoKernel unless each operand is contiguous in a vector, or stands still.

    With an `alignment_offset`, which says that no destination is a source too, one of `large_bytes`
    may stream.
    """
    if len(stage.nests) > 1 or stage.nests[0].tables:
        raise NoKernel("the rows are not one box")
    _check(stage.outputs)
    rows = _Rows(stage)
    if not target.memory.streams_well or rows.elements * rows.sizes[rows.first] < large_bytes:
        alignment_offset = None
    if rows.nbytes >= target.memory.near_bytes:
        rows.spec = rows.spec._replace(prefetched=rows.large)
    is_one_run = rows.is_reduced[0] and len(rows.reduced) == 1
    return (_along if is_one_run else _across)(rows, target, alignment_offset)


def _along(rows: _Rows, target: Target, alignment_offset: int | None) -> Schedule:
    spec, (row,), inner, first = rows.spec, rows.reduced, rows.inner, rows.first
    memory, row_bytes = target.memory, row.extent * rows.widest
    if any(stride != 1 for stride, moves in zip(row.strides, spec.along) if moves):
        raise NoKernel("a row is not contiguous")
    if row.extent < _LEAST_ROW or row_bytes > memory.second_cache // 4:
        raise NoKernel("a row is too short, or does not stay in the cache")

    if alignment_offset is not None:
        steps = row.extent, *[loop.strides[first] for loop in rows.kept]
        is_run = inner.strides[first] == row.extent
        # Narrow items have more arithmetic than a buffer could hide, and long rows leave the cache.
        overlaps = memory.buffers_well and rows.sizes[first] >= 4 and is_run
        is_aligned = rows.grain(alignment_offset, steps) == CACHE_LINE
        if not is_aligned or (overlaps and row_bytes <= 2 * GROUP_BYTES):
            spec = spec._replace(buffered=is_run)
        else:
            spec = spec._replace(streams=True)
    if memory.interleaves_pages and rows.nbytes >= memory.far_bytes:
        is_long = row_bytes * inner.extent >= LEAST_INTERLEAVED_RUN
        are_runs = all(inner.strides[n] == row.extent for n in rows.large)
        spec = spec._replace(interleaved=is_long and are_runs)

    # Whole folds of short rows. Nothing hides a fold's latency, so long rows get more room.
    short, long = GROUP_BYTES // row_bytes, 3 * GROUP_BYTES // 2 // row_bytes
    group = maximum(short - short % FOLDED_ROWS, minimum(long, FOLDED_ROWS), 1)
    group = minimum(group, inner.extent)
    pitch, room = whole_lines(row_bytes), -(-group // FOLDED_ROWS) * FOLDED_ROWS
    workspace = room * ROW_VALUE_BYTES * rows.phases.row_words(target.vector_bytes // 4)
    workspace += group * pitch * (len(rows.phases.kept) + 1)  # the last is the staging buffer
    groups = -(-inner.extent // group)
    return rows.scheduled(spec, [row.extent, group, pitch, room], rows.kept, groups, workspace)


def _across(rows: _Rows, target: Target, alignment_offset: int | None) -> Schedule:
    spec, inner, first, phases = rows.spec, rows.inner, rows.first, rows.phases
    within, *others = rows.reduced if rows.is_reduced[0] else [rows.once, *rows.reduced]
    if len(others) != 1 or (rows.is_reduced[0] and within.extent not in _BLOCKS):
        raise NoKernel("a row is not one loop of blocks")
    block, (blocks,) = fixed(within.extent), others
    moves = tuple([_moves(*strides, block) for strides in zip(within.strides, inner.strides)])
    whole, single = Moves(int(block > 1), block), Moves(0, 1)
    if any(moves[n] != (whole if spec.along[n] else single) for n in range(len(rows.outputs))):
        raise NoKernel("a destination is not contiguous")

    narrowest = CACHE_LINE if spec.prefetched else target.vector_bytes
    lanes, shifted = max(block, narrowest // 4), False
    if alignment_offset is not None:
        size, run = rows.sizes[first], block * inner.extent
        steps = [loop.strides[first] for loop in (blocks, *rows.outer)]
        grain, whole_line = rows.grain(alignment_offset, steps), max(lanes, CACHE_LINE // size)
        is_aligned = grain == CACHE_LINE and not run % whole_line
        shifted = not is_aligned and grain >= block * size and run * size >= 4 * RUN_BYTES
        if is_aligned or shifted:
            spec, lanes = spec._replace(streams=True), whole_line
    across = AcrossSpec(block, lanes, moves, bool(block * inner.extent % lanes), shifted)
    least, block_bytes, cache = (
        across.least_rows(target),
        block * rows.widest,
        target.memory.second_cache,
    )
    if inner.extent < least or blocks.extent * max(least * block_bytes, RUN_BYTES) > 2 * cache:
        raise NoKernel("the rows are too few, or do not stay in the cache")
    streamed = first if spec.streams else None
    prefetched = tuple([n for n in spec.prefetched if moves[n] == whole and n != streamed])
    spec = spec._replace(across=across, prefetched=prefetched)

    width = minimum(maximum(cache // _GROUPS_HELD // blocks.extent, RUN_BYTES // 4), RUN_BYTES)
    width = maximum(width, GROUP_BYTES // blocks.extent)  # the bytes of one block of a group
    units = inner.extent // least
    groups = -(-units // maximum(width // (least * block_bytes), 1))
    group = -(-units // groups) * least  # all about as long
    groups = -(-units * least // group)
    longest = group + least
    pitch, room = whole_lines(longest * block_bytes), whole_lines(longest * ROW_VALUE_BYTES)
    workspace = room * phases.row_words(block) + blocks.extent * pitch * len(phases.kept)
    words = [blocks.extent, group, pitch, room // ROW_VALUE_BYTES]
    return rows.scheduled(spec, words, [*rows.kept, blocks], groups, workspace)


def _moves(in_block: int, in_rows: int, block: int) -> Moves:
    if in_block not in (0, 1) or in_rows not in (0, 1, block):
        raise NoKernel("the rows do not lie side by side")
    return Moves(fixed(in_block), fixed(in_rows))


def _check(outputs: tuple[Expr, ...]) -> None:
    if reason := why_no_kernel(outputs):
        raise NoKernel(reason)
    if operations(outputs) > MOST_OPERATIONS or any(n.op == Op.SHARED for n in walk(outputs)):
        raise NoKernel("the expression does better in passes")


def _in_bytes(counts: Sequence[int], itemsizes: Sequence[int]) -> list[int]:
    return [count * size for count, size in zip(counts, itemsizes)]
