"""A loop nest: a box of elements, with one stride per loop and operand. Operand 0 leads."""

import math
import operator
from typing import NamedTuple

from .._layout.axis import Offsets


class Loop(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    padding: int = 0  # how many of its last steps read nothing and write zero

    @property
    def valid(self) -> int:
        return self.extent - self.padding

    def continues(self, inner: "Loop", operand: int) -> bool:
        """Whether this loop carries on where `inner` ends."""
        return self.strides[operand] == inner.strides[operand] * inner.extent

    def __str__(self) -> str:
        padding = f"+{self.padding}" if self.padding else ""
        return f"{self.valid}{padding}:{self.strides}"


class Nest(NamedTuple):
    offsets: tuple[int, ...]  # of the first element, in each operand
    loops: tuple[Loop, ...] = ()
    tables: tuple[Offsets, ...] = ()  # loops without a stride: one row of offsets per operand

    @property
    def size(self) -> int:
        extents = [loop.extent for loop in self.loops] + [table.shape[1] for table in self.tables]
        return math.prod(extents)

    def footprint(self, operand: int) -> int:
        """How many different elements of an operand it touches."""
        extents = [loop.extent for loop in self.loops if loop.strides[operand]]
        for table in self.tables:
            extents.append(table.shape[1] if table[operand].any() else 1)
        return math.prod(extents)

    def times(self, other: "Nest") -> "Nest":
        """Every combination of an element of this and one of `other`."""
        offsets = tuple(map(operator.add, self.offsets, other.offsets))
        return Nest(offsets, self.loops + other.loops, self.tables + other.tables)

    def normalized(self) -> "Nest":
        """The fewest loops for the same elements, walking operand 0 forwards, innermost first.

        nchw to nhwc     8:(3136, 3136) 64:(1, 49) 7:(448, 7) 7:(64, 1)
        becomes          64:(1, 49) 49:(64, 1) 8:(3136, 3136)
        """
        offsets = self.offsets
        loops: list[Loop] = []
        for loop in sorted(self.loops, key=lambda loop: abs(loop.strides[0])):
            if loop.extent == 1:
                continue
            if loop.strides[0] < 0:
                offsets = tuple(o + s * (loop.extent - 1) for o, s in zip(offsets, loop.strides))
                loop = loop._replace(strides=tuple(-stride for stride in loop.strides))
            if loops and _mergeable(loop, loops[-1]):
                loops[-1] = Loop(loops[-1].extent * loop.extent, loops[-1].strides)
            else:
                loops.append(loop)
        return Nest(offsets, tuple(loops), self.tables)


def _mergeable(outer: Loop, inner: Loop) -> bool:
    return not inner.padding and outer.strides == tuple([s * inner.extent for s in inner.strides])
