"""The description of a GPU kernel: all that its code depends on, and so its cache key."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from .._dtypes import DType
from .._expr import Expr, Op, walk
from .._lower import dot

SYMBOL = "ndlayout_kernel"
WARP = 32  # threads that run one instruction together
SECTOR = 32  # the bytes that a GPU fetches at a time
VECTOR_BYTES = 16  # the widest access of one thread

Parameter: TypeAlias = tuple[Any, ...]  # a name, then the numbers of an operand or a loop


class Dim(NamedTuple):
    """A loop of the nest. One thread block covers `size` steps of it."""

    size: int
    whole: bool  # the tile covers it exactly; otherwise its extent is a parameter
    padding: int = 0  # trailing steps of a whole loop, which read nothing and write zero
    tabulated: bool = False  # its offsets come from a table

    @property
    def filled(self) -> int:
        return self.size - self.padding


class Access(NamedTuple):
    """How the threads reach one operand."""

    itemsize: int
    strides: tuple[int | None, ...]  # None where it is a parameter
    like: int  # the first operand with the same strides, whose parameters it shares
    width: int  # the elements in one load or store
    alignment: int | None  # of that access; None for a few bytes that are themselves a parameter
    staged: tuple[int, ...] = ()  # if it goes through shared memory, its loops from the fastest
    flipped: tuple[int, ...] = ()  # those of them that it holds backwards
    repeats: int = 1  # the neighbouring lanes that get the same element


class Checks(NamedTuple):
    inner: int = 0  # the "unless" nodes, which are numbered first
    reports: tuple[int, ...] = ()  # the outputs that go into the failure record unless they are 0
    vetoes: tuple[int, ...] = ()  # each earlier check's bytes; unless all are 0, nothing is stored


class TileSpec(NamedTuple):
    """The operands are the destinations, one for each output, and then the sources."""

    outputs: tuple[Expr, ...]
    dims: tuple[Dim, ...]  # in the first destination's order, from the fastest
    accesses: tuple[Access, ...]
    threads: int
    lanes: int  # the neighbouring elements that a thread computes at once
    is_small: bool  # whether every offset fits in 32 bits
    is_even: bool  # whether the array is whole tiles
    is_unrolled: bool  # whether a thread's steps are, so that it loads for all of them at once
    checks: Checks = Checks()

    @property
    def elements(self) -> int:
        return math.prod(dim.size for dim in self.dims)

    @property
    def counted(self) -> list[int]:
        """The loops along which the grid has tiles."""
        return [number for number, dim in enumerate(self.dims) if not dim.whole]

    def sizes(self) -> Iterator[Parameter]:
        yield from (("extent", number) for number in self.counted)
        yield from _divisors(self.counted)


class ReductionSpec(NamedTuple):
    """The loops that are kept count a *row*, and those that are reduced its *terms*. Both count
    vectors along the fastest loop of all. Reductions may be nested, and outputs may have a value
    for each term.
    """

    outputs: tuple[Expr, ...]
    is_reduced: tuple[bool, ...]  # for each loop, from the fastest
    tabulated: tuple[bool, ...]
    accesses: tuple[Access, ...]
    lanes: int
    thread_bits: tuple[bool, ...]  # whether each bit of a thread's number chooses terms, or rows
    steps: int  # the vectors of terms that a thread takes in a round
    whole_steps: range  # those that need no masks
    # If rows do not start on vectors, this operand's aligned vectors are taken, with their ends
    # masked. So are those of the others that have a width. "terms" then counts elements.
    skewed: int | None
    is_resident: bool  # whether there is just one round, so that registers keep the row
    is_shared_out: bool  # whether the last loop counts shares, which take the rounds in turn
    is_small: bool
    checks: Checks = Checks()

    @property
    def threads(self) -> int:
        return 1 << len(self.thread_bits)

    @property
    def counters(self) -> list[int]:
        """The operands that have no memory, since only their offsets are wanted."""
        nodes = (node for node in walk(self.outputs) if node.op == Op.OFFSET)
        return [len(self.outputs) + node.args[0].value for node in nodes]

    def loops(self, reduced: bool) -> list[int]:
        return [number for number, kind in enumerate(self.is_reduced) if kind == reduced]

    def sizes(self) -> Iterator[Parameter]:
        yield from [("rows",), ("terms",), ("rounds",), ("shares",), ("skew",)]
        yield from (("first", operand) for operand in self.counters)
        yield from _divisors(self.loops(False))
        yield from _divisors(self.loops(True))


class ProductSpec(NamedTuple):
    """The operands are the result, and then the arguments of a "dot" node. A field's strides are
    in bytes, and lead to the next matrix, bundle and run.
    """

    period: dot.Period
    fields: tuple[dot.Access, ...]
    tail: int
    dtypes: tuple[DType, ...]  # of each operand
    extras: tuple[str, ...]
    accesses: tuple[Access, ...]
    strip: int  # a block's rows
    shares: int
    tile: int  # a block's tokens
    checks: Checks = Checks()

    @property
    def threads(self) -> int:
        return self.strip * self.shares

    @property
    def is_small(self) -> bool:
        return False

    def sizes(self) -> Iterator[Parameter]:
        yield from [("rows",), ("tokens",), ("tiles",), ("periods",)]


Spec: TypeAlias = TileSpec | ReductionSpec | ProductSpec


def _divisors(loops: Sequence[int]) -> Iterator[Parameter]:
    """To take a number apart along these loops."""
    return ((name, loop) for loop in loops[:-1] for name in ("count", "factor", "shift"))


def parameters(spec: Spec) -> list[Parameter]:
    """A kernel's one argument is an array of these, as 64-bit words. Addresses come first."""
    words: list[Parameter] = [("operand", number) for number in range(len(spec.accesses))]
    words += [("veto", number) for number in range(len(spec.checks.vetoes))]
    words += [("tables",), ("failure",), ("check",), *spec.sizes()]
    for operand, access in enumerate(spec.accesses):
        if access.like == operand:
            words += [("stride", operand, n) for n, s in enumerate(access.strides) if s is None]
    return words
