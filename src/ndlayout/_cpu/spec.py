"""The description of a kernel: all that its code depends on, and so its cache key."""

from typing import NamedTuple

from .._expr import Expr


class Dim(NamedTuple):
    """One direction of the register tile, with the loop that moves the tile along it.

    An operand's stride is a constant where its elements lie close enough to share vectors. Where
    it is None, each index is a separate row, whose offset the kernel reads from a table.
    """

    size: int
    strides: tuple[int | None, ...]
    whole: bool = False  # the tile always covers it exactly, so it needs no loop
    padding: int | None = 0  # trailing indices that are written as zero; None: known at run time
    reduced: bool = False  # the destinations stand still along it
    short: bool = False  # one tile more than covers it, so it needs a mask but no loop
    overlaps: bool = False  # the last tile moves back to end with the block, so it needs no mask

    @property
    def loops(self) -> bool:
        return not (self.whole or self.short)

    @property
    def repeats_last_row(self) -> bool:
        """Whether the sources' tables repeat their last row of data up to the end of a tile."""
        return self.short or self.padding is None

    @property
    def filled(self) -> int:
        """How many indices may hold data."""
        return self.size - (self.padding or 0)


class KernelSpec(NamedTuple):
    """The operands are the destinations, one for each output, and then the sources.

    A reduction has one more before them, which is never touched. It gives the iteration order: the
    order of the lanes in which the terms are computed.
    """

    outputs: tuple[Expr, ...]
    itemsizes: tuple[int, ...]
    dims: tuple[Dim, ...]  # innermost loop first
    reduces: bool = False
    accumulates: bool = False  # whether a result's terms are spread over several tiles
    # These two are 0 or 1, since they vary most with sizes, and arithmetic narrows no class.
    ragged: int = 1  # whether a tile can be cut short, which takes a second, masked body
    swapped: int = 0  # whether the two innermost loops change places
    streams: bool = False  # whether whole tiles are stored past the cache
    buffered: bool = False  # whether whole blocks are, from a staging buffer
    prefetched: tuple[int, ...] = ()  # operands whose next block a tile asks for
    prefetches_slab: bool = False  # whether it asks for their next slab instead
    interleaved: tuple[int, ...] = ()  # of those, the ones that come from several pages at once

    @property
    def first_destination(self) -> int:
        return int(self.reduces)

    @property
    def first_source(self) -> int:
        return len(self.outputs) + (1 if self.reduces else 0)
