"""The description of a GPU kernel: all that its code depends on, and so its cache key."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._expr import Expr, Op, walk
from .._layout.axis import Offsets
from .._lower import NoKernel
from .._lower.nest import Nest

SYMBOL = "ndlayout_kernel"
WARP = 32  # threads that run one instruction together
VECTOR_BYTES = 16  # the widest access of one thread
MOST_PARAMETERS = 4096 // 8 - 16  # some are kept for checks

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
    vetoes: tuple[
        int, ...
    ] = ()  # the bytes of each earlier check; unless all are 0, none is stored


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


Spec: TypeAlias = TileSpec | ReductionSpec


def _divisors(loops: Sequence[int]) -> Iterator[Parameter]:
    """To take a number apart along these loops."""
    return ((name, loop) for loop in loops[:-1] for name in ("count", "factor", "shift"))


def dividing_by(count: int, loop: int) -> dict[Parameter, int]:
    """Multiplying by the factor and shifting divides any number below 2^31 by the count."""
    shift = 31 + (count - 1).bit_length()
    words = {"count": count, "factor": -(-(1 << shift) // count), "shift": shift}
    return {(name, loop): value for name, value in words.items()}


def parameters(spec: Spec) -> list[Parameter]:
    """A kernel's one argument is an array of these, as 64-bit words. Addresses come first."""
    words: list[Parameter] = [("operand", number) for number in range(len(spec.accesses))]
    words += [("veto", number) for number in range(len(spec.checks.vetoes))]
    words += [("tables",), ("failure",), ("check",), *spec.sizes()]
    for operand, access in enumerate(spec.accesses):
        if access.like == operand:
            words += [("stride", operand, n) for n, s in enumerate(access.strides) if s is None]
    return words


class Strides:
    """Sorts the operands' strides into those that a kernel knows, parameters, and tables."""

    def __init__(self, tables: Sequence[Offsets | None]) -> None:
        self.tables = tables  # for each loop, with a row for each operand
        self.values: dict[Parameter, int] = {}
        self.rows: list[Offsets] = []
        self._seen: list[Sequence[int]] = []

    def add(self, strides: Sequence[int], built_in: Sequence[bool]) -> tuple[Any, int]:
        """The next operand's `strides` and `like`. Strides of 0 and 1 are always built in."""
        operand, known = len(self._seen), list[int | None]()
        self._seen.append(strides)
        for number, (stride, table) in enumerate(zip(strides, self.tables)):
            is_known = table is None and (stride == 1 or built_in[number])
            known.append(stride if is_known or not stride else None)
            self.values["stride", operand, number] = stride
            if stride and table is not None:  # the place of its row stands for the stride
                self.values["stride", operand, number] = sum(map(len, self.rows))
                self.rows.append(table[operand])
        has_tables = any(table is not None for table in self.tables)
        return tuple(known), operand if has_tables else self._seen.index(strides)


class Schedule(NamedTuple):
    """One launch of a kernel."""

    spec: Spec
    nest: Nest
    blocks: int
    starts: tuple[int, ...]  # in bytes, of each operand's first element
    tables: bytes
    words: tuple[int, ...]  # the parameters that follow the addresses and the check
    check: int = 0  # the serial of the first that it reports

    @classmethod
    def of(
        cls,
        spec: Spec,
        nest: Nest,
        blocks: int,
        offsets: Sequence[int],
        strides: Strides,
        sizes: Mapping[Parameter, int],
    ) -> "Schedule":
        if len(keys := parameters(spec)) > MOST_PARAMETERS:
            raise NoKernel(f"{len(spec.accesses)} operands are more than a GPU kernel can be given")
        if blocks >= 1 << 31:
            raise NoKernel(f"{nest.size} elements are more than one launch can cover")
        values = {**strides.values, **sizes}
        starts = tuple(offset * access.itemsize for offset, access in zip(offsets, spec.accesses))
        tables = b"".join(row.astype(np.int64).tobytes() for row in strides.rows)
        return cls(
            spec, nest, blocks, starts, tables, tuple(values[k] for k in keys if k in values)
        )

    def describe(self) -> list[str]:
        spec = self.spec
        loops = [
            *map(str, self.nest.loops[::-1]),
            *(f"{t.shape[1]}:table" for t in self.nest.tables),
        ]
        if isinstance(spec, TileSpec):
            share = "tile " + ("x".join(str(d.size) for d in spec.dims if d.size > 1) or "1")
        else:
            share = f"threads to a row: {1 << sum(spec.thread_bits)}"
            share += ", in registers" if spec.is_resident else ""
            share += "" if spec.skewed is None else ", ends masked"
        accesses = (
            f"{access.width * access.itemsize}{' staged' if access.staged else ''}"
            if access.alignment
            else "by value"
            for access in spec.accesses
        )
        return [
            f"loops {' '.join(loops) or 'none'}",
            f"  {share}, bytes in an access: {', '.join(accesses)}; "
            f"blocks: {self.blocks} of {spec.threads} threads",
        ]
