"""A kernel's run-time parameters: the one place that knows the order of their words.

    header   the number of loops over blocks; the blocks in a task; where the buffer's record
             starts; each operand's offset; and each one's step to the next slab
    sweeps   for each dim: length, total, valid, its loop, and where each operand's table starts
    loops    for each loop over blocks, fastest first: its extent, each operand's stride, and how
             far each moves when this loop steps and all faster ones start again
    tables
    buffer   if any: for each kind of block, its runs' length, and where their list starts and
             ends; then the lists, with each run's place in the destination and in the buffer

A block's kind has a bit for each dim that loops, the first the highest: whether it ends that dim.
Offsets and strides count bytes. The last loop never ends, and moves nothing.
"""

import itertools
import math
from typing import Any, NamedTuple

from ..._core import offsets, packed_words
from ..._llvm.target import whole_lines
from ..._symbols import computed, is_symbolic
from ..blocks import Schedule
from ..buffering import Buffer
from ..spec import KernelSpec

LOOP_COUNT, TASK_BLOCKS, BUFFER, OFFSETS = range(4)
LENGTH, TOTAL, VALID, LOOP, TABLES = range(5)
EXTENT, STRIDES = range(2)
RUN_BYTES, FIRST_RUN, RUNS_END, KIND_SIZE = range(4)

MOST_LOOPS = 64  # a nest's loops have two steps or more, so no call that can end has so many


class Words(NamedTuple):
    """Where the records start."""

    operands: int
    dims: int

    @classmethod
    def of(cls, spec: KernelSpec) -> "Words":
        return cls(len(spec.itemsizes), len(spec.dims))

    @property
    def jumps(self) -> int:
        return STRIDES + self.operands

    @property
    def loop_size(self) -> int:
        return self.jumps + self.operands

    def sweep(self, dim: int) -> int:
        return OFFSETS + 2 * self.operands + dim * (TABLES + self.operands)

    def loop(self, number: int) -> int:
        return self.sweep(self.dims) + number * self.loop_size


def encode(plan: Schedule) -> tuple[bytes, int]:
    """With how many words there are."""
    sizes = plan.spec.itemsizes
    # A loop of one step does no harm, so a symbol is not asked whether it is one.
    extents = [loop.extent for loop in plan.outer]
    order = [n for n, extent in enumerate(extents) if is_symbolic(extent) or extent > 1]
    order.sort(key=plan.ranks.__getitem__)
    words = [len(order) + 1, plan.blocks // plan.tasks, 0]
    words += [offset * size for offset, size in zip(plan.nest.offsets, sizes)]
    words += plan.slab_steps or [0] * len(sizes)
    tables: list[Any] = []
    end = Words.of(plan.spec).loop(len(order) + 1)
    for number, sweep in enumerate(plan.sweeps):
        words += [sweep.length, sweep.total, sweep.valid, [*order, number].index(number)]
        for operand in range(len(sizes)):
            words.append(end)
            if plan.spec.dims[number].strides[operand] is None:
                table, length = _table(plan, number, operand)
                tables.append(table)
                end += length
    if plan.buffer:
        words[BUFFER] = end
        end = _add_buffer_record(tables, plan, plan.buffer, end)
    reached = [0] * len(sizes)
    for extent, strides, _ in (plan.outer[number] for number in order):
        steps = [stride * size for stride, size in zip(strides, sizes)]
        words += [extent, *steps, *(step - back for step, back in zip(steps, reached))]
        reached = [back + step * (extent - 1) for step, back in zip(steps, reached)]
    words += [2**63 - 1, *[0] * (2 * len(sizes))]
    return packed_words(*words, *tables), end


def buffer_bytes(plan: Schedule) -> int:
    return whole_lines(plan.buffer.size * plan.spec.itemsizes[0]) if plan.buffer else 0


def kept_tiles(plan: Schedule) -> int:
    """Of a block. In a reduction, the workspace holds a set of accumulators for each."""
    along = zip(plan.sweeps, plan.spec.dims)
    return math.prod([-(-s.length // d.size) for s, d in along if d.loops and not d.reduced])


def _table(plan: Schedule, number: int, operand: int) -> tuple[bytes, int]:
    """Where each index of a block lies along a dim, and how many there are."""
    sweep, dim, size = plan.sweeps[number], plan.spec.dims[number], plan.spec.itemsizes[operand]
    if sweep.tables:
        return (sweep.tables[operand] * size).tobytes(), sweep.length
    strides = [loop.strides[operand] for loop in sweep.chain]
    if plan.buffer and not operand:
        strides = [plan.buffer.pitches[number, n] for n in range(len(strides))]
    count = rows = math.prod([loop.extent for loop in sweep.chain])
    if dim.repeats_last_row:
        count = sweep.length + dim.size
        rows = sweep.valid if operand >= plan.spec.first_source else sweep.length
    chain = tuple([(loop.extent, stride * size) for loop, stride in zip(sweep.chain, strides)])
    return computed(offsets, count, rows - 1, 1, chain), count


def _add_buffer_record(tables: list[Any], plan: Schedule, buffer: Buffer, start: int) -> int:
    """It gives where the record ends."""
    size = plan.spec.itemsizes[0]
    counts = (
        (sweep.length, sweep.last) if dim.loops else (sweep.total,)
        for sweep, dim in zip(plan.sweeps, plan.spec.dims)
    )
    kinds = list(map(buffer.runs, itertools.product(*counts)))
    lists, end = [], start + KIND_SIZE * len(kinds)
    for length, loops in kinds:
        runs = math.prod([extent for extent, _, _ in loops])
        chain = tuple([(extent, there * size, here * size) for extent, there, here in loops])
        lists.append(computed(offsets, runs, runs, 2, chain))
        tables += [length * size, end, end := end + 2 * runs]
    tables += lists
    return end
