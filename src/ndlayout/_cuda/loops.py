"""A nest's loops and tables as one list, which is how a GPU's kernels go through them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._layout.axis import Offsets
from .._lower.nest import Loop, Nest
from .._symbols import maximum


class Loops(NamedTuple):
    """In the order of operand 0, from the fastest. There is at least one."""

    offsets: list[int]
    loops: list[Loop]
    tables: list[Offsets | None]  # for each loop, if it stands for one

    @classmethod
    def of(cls, nest: Nest) -> "Loops":
        """A table counts as a loop with its typical steps, and is made to start at 0."""
        offsets = list(nest.offsets)
        entries: list[tuple[Loop, Offsets | None]] = [(loop, None) for loop in nest.loops]
        for table in nest.tables:
            offsets = [a + b for a, b in zip(offsets, table[:, 0].tolist())]
            moves = (np.abs(steps[steps != 0]) for steps in np.diff(table))
            typical = tuple(int(np.median(steps)) if steps.size else 0 for steps in moves)
            entries.append((Loop(table.shape[1], typical), table - table[:, :1]))
        entries.sort(key=lambda entry: entry[0].strides[0])
        entries = entries or [(Loop(1, (1,) * len(offsets)), None)]
        return cls(offsets, [loop for loop, _ in entries], [table for _, table in entries])

    def table_steps(self, operand: int) -> list[int]:
        """For each table, a number that divides all its offsets."""
        return [int(np.gcd.reduce(table[operand])) for table in self.tables if table is not None]

    def is_small(self, itemsizes: Sequence[int]) -> bool:
        """Whether every operand lies within 2^31 bytes of its first element."""

        def reach(operand: int) -> int:
            return sum(
                abs(loop.strides[operand]) * loop.extent
                if table is None
                else int(np.abs(table[operand]).max())
                for loop, table in zip(self.loops, self.tables)
            )

        reaches = (reach(n) * size for n, size in enumerate(itemsizes))
        return maximum(*(loop.extent for loop in self.loops), *reaches) < 1 << 31
