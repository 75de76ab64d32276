"""Streams a destination whose tiles do not fill whole cache lines.

Each block is put together in a staging buffer, which holds its runs one after another. The
runs are then copied out, and all but their first and last lines go past the cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._llvm.target import CACHE_LINE
from .._lower.nest import Loop


class Runs(NamedTuple):
    """What one block copies out, in elements."""

    length: int
    loops: list[tuple[int, int, int]]  # over them: the extent, and the strides there and here


class Buffer:
    """`chains` has the loops of each dim within a block, innermost first."""

    def __init__(self, chains: Sequence[Sequence[Loop]], itemsize: int) -> None:
        self.chains = chains
        places = [(d, n) for d, chain in enumerate(chains) for n in range(len(chain))]
        places.sort(key=lambda place: chains[place[0]][place[1]].strides[0])
        self.pitches: dict[tuple[int, int], int] = {}
        self.joined: set[tuple[int, int]] = set()  # the loops within a run
        self.run = self.size = 1
        line = CACHE_LINE // itemsize
        for d, n in places:
            loop = chains[d][n]
            if loop.extent == 1 or loop.strides[0] == self.run == self.size:
                self.joined.add((d, n))
                self.run *= loop.extent
            elif self.size == self.run:
                self.size = (-(-self.run // line) // 2 * 2 + 1) * line  # odd, to use every set
            self.pitches[d, n] = self.size
            self.size *= loop.extent

    def runs(self, counts: Sequence[int]) -> Runs:
        """Of a block with this many indices along each dim."""
        length, loops = 1, []
        for (d, n), pitch in self.pitches.items():
            *inner, _ = chain = self.chains[d]
            extent = chain[n].extent
            if n == len(inner):
                extent = counts[d] // math.prod(loop.extent for loop in inner)
            if (d, n) in self.joined:
                length *= extent
            else:
                loops.append((extent, chain[n].strides[0], pitch))
        return Runs(length, loops)
