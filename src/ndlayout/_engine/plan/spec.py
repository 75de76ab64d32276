"""The description of a kernel: all that its code depends on, and so its cache key."""

from typing import NamedTuple

from ..expr import Expr


class Dim(NamedTuple):
    """One direction of the register tile, with the loop that moves the tile along it.

    An operand's stride is a constant where its elements lie close enough to share vectors. Where
    it is None, each index is a separate row, whose offset the kernel reads from a table.
    """

    size: int
    strides: tuple[int | None, ...]
    whole: bool = False  # the tile always covers it exactly, so it needs no loop
    padding: int | None = 0  # trailing indices that are written as zero; None: known at run time

    @property
    def filled(self) -> int:
        """How many indices may hold data."""
        return self.size - (self.padding or 0)


class KernelSpec(NamedTuple):
    """The destinations are the first operands, one for each output; the sources follow."""

    outputs: tuple[Expr, ...]
    itemsizes: tuple[int, ...]
    dims: tuple[Dim, ...]  # innermost loop first
    streams: bool = False  # whether whole tiles are stored past the cache
    prefetches: bool = False  # whether each tile asks for its counterpart in the next block
