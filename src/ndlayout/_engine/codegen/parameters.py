"""A kernel's run-time parameters: the one place that knows the order of their words.

    header   the number of loops over blocks; the blocks in a task; each operand's offset
    sweeps   for each dim: length, total, valid, its loop, and where each operand's table starts
    loops    for each loop over blocks, fastest first: its extent, each operand's stride, and how
             far each moves when this loop steps and all faster ones start again
    tables

Offsets and strides count bytes. The last loop never ends, and moves nothing.
"""

from typing import NamedTuple

import numpy as np

from ..._layout.axis import Offsets
from ..plan.schedule import Schedule
from ..plan.spec import KernelSpec

LOOP_COUNT, TASK_BLOCKS, OFFSETS = range(3)
LENGTH, TOTAL, VALID, LOOP, TABLES = range(5)
EXTENT, STRIDES = range(2)

MOST_LOOPS = 64  # each has two steps or more, and there are fewer than 2**63 blocks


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
        return OFFSETS + self.operands + dim * (TABLES + self.operands)

    def loop(self, number: int) -> int:
        return self.sweep(self.dims) + number * self.loop_size


def encode(plan: Schedule) -> Offsets:
    sizes = plan.spec.itemsizes
    order = [number for number in plan.order if plan.outer[number].extent > 1]
    words = [len(order) + 1, plan.blocks // plan.tasks]
    words += [offset * size for offset, size in zip(plan.nest.offsets, sizes)]
    tables: list[Offsets] = []
    end = Words.of(plan.spec).loop(len(order) + 1)
    for number, sweep in enumerate(plan.sweeps):
        words += [sweep.length, sweep.total, sweep.valid, [*order, number].index(number)]
        for operand, (rows, size) in enumerate(zip(sweep.rows, sizes)):
            words.append(end)
            if rows is not None:
                if (dim := plan.spec.dims[number]).repeats_last_row:
                    own = sweep.valid if operand >= plan.spec.first_source else sweep.length
                    rows = rows[np.minimum(np.arange(sweep.length + dim.size), own - 1)]
                tables.append(rows * size)
                end += len(rows)

    reached = [0] * len(sizes)
    for extent, strides, _ in (plan.outer[number] for number in order):
        steps = [stride * size for stride, size in zip(strides, sizes)]
        words += [extent, *steps, *(step - back for step, back in zip(steps, reached))]
        reached = [back + step * (extent - 1) for step, back in zip(steps, reached)]
    words += [2**63 - 1, *[0] * (2 * len(sizes))]
    return np.concatenate([np.array(words, np.int64), *tables])
