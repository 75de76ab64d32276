"""A kernel's run-time parameters: the one place that knows the order of their words.

    header   the number of loops over blocks; the blocks in a task; each operand's offset
    sweeps   for each dim: length, total, valid, and where each operand's table starts
    loops    for each loop over blocks: blocks per step, extent, and each operand's stride
    tables

Offsets and strides count bytes. The first loops are those of the dims.
"""

from typing import NamedTuple

import numpy as np

from ..._layout.axis import Offsets
from ..plan.schedule import Schedule
from ..plan.spec import KernelSpec

LOOP_COUNT, TASK_BLOCKS, OFFSETS = range(3)
LENGTH, TOTAL, VALID, TABLES = range(4)
DIVISOR, EXTENT, STRIDES = range(3)


class Words(NamedTuple):
    """Where the records start."""

    operands: int
    dims: int

    @classmethod
    def of(cls, spec: KernelSpec) -> "Words":
        return cls(len(spec.itemsizes), len(spec.dims))

    @property
    def loop_size(self) -> int:
        return STRIDES + self.operands

    def sweep(self, dim: int) -> int:
        return OFFSETS + self.operands + dim * (TABLES + self.operands)

    def loop(self, number: int) -> int:
        return self.sweep(self.dims) + number * self.loop_size


def encode(plan: Schedule) -> Offsets:
    sizes = plan.spec.itemsizes
    words = [len(plan.outer), plan.blocks // plan.tasks]
    words += [offset * size for offset, size in zip(plan.nest.offsets, sizes)]
    tables: list[Offsets] = []
    end = Words.of(plan.spec).loop(len(plan.outer))
    for sweep in plan.sweeps:
        words += [sweep.length, sweep.total, sweep.valid]
        for rows, size in zip(sweep.rows, sizes):
            words.append(end)
            if rows is not None:
                tables.append(rows * size)
                end += len(rows)

    divisors, blocks = {}, 1
    for number in plan.order:
        divisors[number] = blocks
        blocks *= plan.outer[number].extent
    for number, loop in enumerate(plan.outer):
        words += [divisors[number], loop.extent, *(s * z for s, z in zip(loop.strides, sizes))]
    return np.concatenate([np.array(words, np.int64), *tables])
