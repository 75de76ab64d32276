"""What the schedulers of tiles and of reductions share: their task, and their answer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._expr import EXPENSIVE, Expr
from .._layout.axis import Offsets
from .._lower import NoKernel
from .._lower.nest import Nest
from .._symbols import computed, fixed
from .spec import Parameter, ReductionSpec, TileSpec, parameters

MOST_PARAMETERS = 4096 // 8 - 16  # some are kept for checks


class Problem(NamedTuple):
    """All that a schedule depends on but sizes. A reduction's first operand only gives the order,
    and has no alignment.
    """

    outputs: tuple[Expr, ...]
    itemsizes: tuple[int, ...]
    alignments: tuple[int | None, ...]  # of the addresses, or None for what is passed by value


def instructions_of(node: Expr) -> int:
    """Roughly, for one element."""
    return 40 if node.op in EXPENSIVE else 1


def ceiling_power(number: int, most: int) -> int:
    """The least power of two that reaches it, or `most`. Comparisons keep its class wide."""
    power = 1
    while power < most and power < number:
        power *= 2
    return power


def dividing_by(count: int, loop: int) -> dict[Parameter, int]:
    """Multiplying by the factor and shifting divides any number below 2^31 by the count."""
    factor, shift = computed(_reciprocal, count)
    return {("count", loop): count, ("factor", loop): factor, ("shift", loop): shift}


def _reciprocal(count: int) -> tuple[int, int]:
    shift = 31 + (count - 1).bit_length()
    return -(-(1 << shift) // count), shift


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
            known.append(fixed(stride) if is_known or not stride else None)
            self.values["stride", operand, number] = stride
            if stride and table is not None:  # the place of its row stands for the stride
                self.values["stride", operand, number] = sum(map(len, self.rows))
                self.rows.append(table[operand])
        has_tables = any(table is not None for table in self.tables)
        return tuple(known), operand if has_tables else self._seen.index(strides)


class Schedule(NamedTuple):
    """One launch of a kernel."""

    spec: TileSpec | ReductionSpec
    nest: Nest
    blocks: int
    starts: tuple[int, ...]  # in bytes, of each operand's first element
    tables: bytes
    words: tuple[int, ...]  # the parameters that follow the addresses and the check

    @classmethod
    def of(
        cls,
        spec: TileSpec | ReductionSpec,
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
