"""A product's kernels. They are called as those of `codegen.kernel` are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from ..._llvm.casts import as_stored, cast
from ..._llvm.ir import Builder, Vector, constant
from ..._llvm.target import Target
from ..._lower.dot import BIAS, BLOCK, EXPERTS
from . import activations
from .multiplying import Multiplier, tile_sizes
from .operands import Operands, copy
from .spec import (
    FLOAT_STEP,
    VECTORS,
    ActivationSpec,
    AnySpec,
    ProductSpec,
    SortingSpec,
    Word,
    lanes_of,
)
from .unpacking import FIRST_FIELD, Unpacker, prefetch, rows_at, transposed


def body(spec: AnySpec, target: Target) -> Builder:
    if isinstance(spec, SortingSpec):
        return activations.sorting()
    if isinstance(spec, ActivationSpec):
        return activations.records(spec, target)
    return _Product(spec, target).emit()


class _Product:
    """The loops are drawn in `schedule.py`. The workspace has the panel, and then the totals: for
    each strip and token, its vectors. A panel has, for each block and slot, a strip's vectors.
    """

    matrix: str
    token: str  # the position of the first in this block
    tokens: str
    first_unit: str

    def __init__(self, spec: ProductSpec, target: Target) -> None:
        self.b, self.spec, self.target = Builder(), spec, target
        self.given, self.multiplier = Operands(self.b, 1), Multiplier(self.b, spec, target)
        self.lanes, self.length = lanes_of(target), len(spec.period.values)
        self.zero = constant("float", [0] * self.lanes)
        self.vector_bytes, self.strip_bytes = 4 * self.lanes, 4 * self.lanes * VECTORS
        self.strips = self.length // (VECTORS * self.lanes) if spec.along_rows else 1  # of a unit

    def emit(self) -> Builder:
        b, given, spec = self.b, self.given, self.spec
        with self._blocks() as end_unit:
            strips = b.scalar("mul", b.scalar("sub", end_unit, self.first_unit), self.strips)
            nbytes = b.scalar("mul", b.scalar("mul", strips, self.tokens), self.strip_bytes)
            with b.loop(0, nbytes, self.vector_bytes) as at:
                b.store(b.advance(self._totals(self.first_unit), at), self.zero)
            steps = (
                given[Word.ROWS]
                if spec.along_rows
                else b.scalar("add", given[Word.PERIODS], int(spec.tail > 0))
            )
            with b.loop(0, steps, given[Word.CHUNK]) as first:
                end = b.scalar("smin", b.scalar("add", first, given[Word.CHUNK]), steps)
                with b.loop(self.first_unit, end_unit) as unit:
                    way = self._along_rows if spec.along_rows else self._through_panel
                    (self._direct if spec.is_direct else way)(unit, first, end)
            self._write(strips)
        return b

    @contextmanager
    def _blocks(self) -> Iterator[str]:
        """Of tokens and units. It gives the end of the latter."""
        b, given = self.b, self.given
        units, block, most = given[Word.UNITS], given[Word.TOKEN_BLOCK], given[Word.UNIT_BLOCK]
        last = b.scalar("udiv", b.scalar("sub", "%end", 1), units)
        with b.loop(b.scalar("udiv", "%first", units), b.scalar("add", last, 1)) as share:
            before = b.scalar("mul", share, units)
            low = b.scalar("smax", b.scalar("sub", "%first", before), 0)
            high = b.scalar("smin", b.scalar("sub", "%end", before), units)
            with b.loop(0, given[Word.MATRICES]) as self.matrix:
                start, stop = "0", given[Word.TOKENS]
                if EXPERTS in self.spec.extras:
                    start, stop = (
                        given.number(given.start(b.scalar("add", self.matrix, n))) for n in (0, 1)
                    )
                start = b.scalar("add", start, b.scalar("mul", share, block))
                with b.loop(start, stop, b.scalar("mul", given[Word.SHARES], block)) as self.token:
                    self.tokens = b.scalar("smin", b.scalar("sub", stop, self.token), block)
                    with b.loop(low, high, most) as self.first_unit:
                        yield b.scalar("smin", b.scalar("add", self.first_unit, most), high)

    # One chunk of one unit

    def _direct(self, unit: str, first: str, end: str) -> None:
        b, spec = self.b, self.spec

        def multiply(period: str, columns: int) -> None:
            unpacker = Unpacker(self.given, spec, self.target, rows, period, columns)
            sums = [
                b.variable(b.get(total)),
                *[b.variable(self.zero) for _ in range(0 if spec.record.digits else 3)],
            ]
            values = [b.get(it) for it in sums]
            for block in range(-(-columns // BLOCK)):
                number = b.scalar("add", b.scalar("mul", period, self.length // BLOCK), block)
                prefetch(self.given, spec, following, self.lanes, number)
                operands = [partial(unpacker.slot, block)], [self._record(number, "0")]
                if spec.record.digits:
                    self.multiplier.integers(*operands, [total])
                    continue
                for column in range(BLOCK):  # into several sums, which do not wait for each other
                    values = values[1:] + self.multiplier.floats(*operands, column, values[:1])
            if not spec.record.digits:
                b.put(total, b.op("fadd", b.op("fadd", *values[:2]), b.op("fadd", *values[2:])))

        with b.loop(0, VECTORS) as vector:
            row = self._first_row(b.scalar("add", b.scalar("mul", unit, VECTORS), vector))
            rows, following = self._rows(row), self._rows(b.scalar("add", row, self.lanes))
            total = self._variable(self._totals(unit), b.scalar("mul", vector, self.vector_bytes))
            self._periods(first, end, multiply)

    def _through_panel(self, unit: str, first: str, end: str) -> None:
        b, spec, blocks = self.b, self.spec, self.length // BLOCK
        block_bytes = spec.record.slots * self.strip_bytes

        def fill(period: str, columns: int) -> None:
            unpacker = Unpacker(self.given, spec, self.target, rows, period, columns)
            to = b.advance(
                panel, b.scalar("mul", b.scalar("sub", period, first), blocks * block_bytes)
            )
            for block in range(-(-columns // BLOCK)):
                for slot in range(spec.record.slots):
                    at = block * block_bytes + slot * self.strip_bytes
                    b.store(b.advance(to, at), unpacker.slot(block, slot))

        with b.loop(0, VECTORS) as vector:
            rows = self._rows(
                self._first_row(b.scalar("add", b.scalar("mul", unit, VECTORS), vector))
            )
            panel = b.advance("%workspace", b.scalar("mul", vector, self.vector_bytes))
            self._periods(first, end, fill)
        following = self._rows(b.scalar("mul", b.scalar("add", unit, 1), VECTORS * self.lanes))
        ahead = partial(prefetch, self.given, spec, following, VECTORS * self.lanes)
        columns = (b.scalar("mul", period, self.length) for period in (first, end))
        self._multiply("%workspace", self._totals(unit), *columns, ahead)

    def _along_rows(self, unit: str, first: str, end: str) -> None:
        """Each strip has a panel, with room before it for rows that the last vector repeats."""
        b, spec, lanes = self.b, self.spec, self.lanes
        pitch = b.scalar("mul", b.scalar("add", self.given[Word.CHUNK], lanes), self.strip_bytes)

        def place(vector: int, row: str) -> str:
            strip = b.advance("%workspace", b.scalar("mul", pitch, vector // VECTORS))
            moved = b.scalar(
                "mul", b.scalar("add", b.scalar("sub", row, first), lanes), self.strip_bytes
            )
            return b.advance(b.advance(strip, moved), vector % VECTORS * self.vector_bytes)

        def fill(period: str, columns: int) -> None:
            with b.loop(first, end, lanes) as wanted:
                row = self._first_row(b.scalar("udiv", wanted, lanes))
                unpacker = Unpacker(self.given, spec, self.target, self._rows(row), period, columns)
                for vector in range(self.length // lanes):
                    square = [unpacker.slot(0, vector * lanes + n) for n in range(lanes)]
                    for n, values in enumerate(transposed(b, square)):
                        b.store(b.advance(place(vector, row), n * self.strip_bytes), values)

        self._periods(unit, b.scalar("add", unit, 1), fill)
        with b.loop(end, b.scalar("and", b.scalar("add", end, BLOCK - 1), -BLOCK)) as row:
            for vector in range(self.length // lanes):
                b.store(place(vector, row), self.zero)
        with b.loop(0, self.strips) as strip:
            panel = b.advance(place(0, first), b.scalar("mul", pitch, strip))
            self._multiply(panel, self._totals(unit, strip), first, end, None)

    def _periods(self, first: str, end: str, emit: Callable[[str, int], None]) -> None:
        b, whole = self.b, self.given[Word.PERIODS]
        with b.loop(first, b.scalar("smin", end, whole)) as period:
            emit(period, self.length)
        if self.spec.tail:
            with b.when(b.scalar("icmp sgt", end, whole)):
                emit(whole, self.spec.tail)

    def _multiply(
        self, panel: str, totals: str, first: str, end: str, ahead: Callable[[str], None] | None
    ) -> None:
        """A panel with those indices of the inner axis, by all tokens of the block."""
        b, record, done = self.b, self.spec.record, "0"
        end = b.scalar("add", b.scalar("smin", end, self.given[Word.INNER]), BLOCK - 1)
        first = b.scalar("udiv", first, BLOCK)
        count = b.scalar("sub", b.scalar("udiv", end, BLOCK), first)

        def operands(block: str, column: str) -> tuple[list[Callable[[int], Vector]], list[str]]:
            def weight(vector: int, slot: int) -> Vector:
                element = "i32" if record.digits and slot < BLOCK // 4 else "float"
                at = slot * self.strip_bytes + vector * self.vector_bytes
                return b.load(b.advance(weights, at), element, self.lanes)

            slot = b.scalar("add", b.scalar("mul", block, record.slots), column)
            weights = b.opaque(b.advance(panel, b.scalar("mul", slot, self.strip_bytes)))
            x = b.advance(
                self._record(b.scalar("add", first, block), token), b.scalar("mul", column, 4)
            )
            records = [b.advance(b.opaque(x), n * record.nbytes) for n in range(size)]
            return [partial(weight, vector) for vector in range(VECTORS)], records

        def of_floats(block: str, values: list[Vector]) -> list[Vector]:
            def step(number: str, values: list[Vector]) -> list[Vector]:
                weights, records = operands(block, b.scalar("mul", number, FLOAT_STEP))
                for column in range(FLOAT_STEP):
                    values = self.multiplier.floats(weights, records, column, values)
                return values

            if ahead:
                ahead(b.scalar("add", first, block))
            return b.fold(str(BLOCK // FLOAT_STEP), values, step)

        for size in tile_sizes(self.spec, self.target):
            left = b.scalar("sub", self.tokens, done)
            stop = b.scalar("sub", self.tokens, b.scalar("urem", left, size))
            with b.loop(done, stop, size) as token:
                own = b.opaque(b.advance(totals, b.scalar("mul", token, self.strip_bytes)))
                places = [self._variable(own, n * self.vector_bytes) for n in range(size * VECTORS)]
                if record.digits:
                    with b.loop(0, count) as block:
                        if ahead:
                            ahead(b.scalar("add", first, block))
                        self.multiplier.integers(*operands(block, "0"), places)
                else:
                    for place, value in zip(
                        places, b.fold(count, list(map(b.get, places)), of_floats)
                    ):
                        b.put(place, value)
            done = stop

    # Results

    def _write(self, strips: str) -> None:
        """Strips of rows end with a whole vector, and those of columns may not."""
        b, given, spec, size = self.b, self.given, self.spec, self.spec.dtype.itemsize
        spare = b.stack_slot(self.vector_bytes)
        with b.loop(0, self.tokens) as token:
            position = b.scalar("add", self.token, token)
            row = given.number(given.listed(position)) if EXPERTS in spec.extras else position
            row = b.scalar("mul", b.scalar("mul", row, given[Word.OUTPUTS]), size)
            row = given.address(0, b.scalar("add", given[Word.OUT_FIRST], row))
            with b.loop(0, b.scalar("mul", strips, VECTORS)) as vector:
                totals = self._totals(self.first_unit, b.scalar("udiv", vector, VECTORS))
                at = b.scalar(
                    "add", b.scalar("mul", token, VECTORS), b.scalar("urem", vector, VECTORS)
                )
                value = b.get(self._variable(totals, b.scalar("mul", at, self.vector_bytes)))
                number = b.scalar(
                    "add", b.scalar("mul", self.first_unit, self.strips * VECTORS), vector
                )
                first = (
                    b.scalar("mul", number, self.lanes)
                    if spec.along_rows
                    else self._first_row(number)
                )
                if BIAS in spec.extras:
                    value = b.op("fadd", value, b.load(self._bias(first), "float", self.lanes))
                value = as_stored(
                    b, cast(b, value, np.dtype(np.float32), spec.dtype, self.target), spec.dtype
                )
                to, left = (
                    b.advance(row, b.scalar("mul", first, size)),
                    b.scalar("sub", given[Word.OUTPUTS], first),
                )
                is_short = b.scalar("icmp slt", left, self.lanes)
                b.store(b.choose(is_short, spare, to, "ptr"), value)
                with b.when(is_short, rare=True):
                    copy(b, to, spare, b.scalar("mul", left, size))

    # Addresses

    def _first_row(self, vector: str) -> str:
        """At a ragged end, the last vector overlaps the one before it."""
        b = self.b
        return b.scalar(
            "smin",
            b.scalar("mul", vector, self.lanes),
            b.scalar("sub", self.given[Word.ROWS], self.lanes),
        )

    def _rows(self, row: str) -> list[str]:
        return rows_at(self.given, self.spec, self.matrix, row)

    def _record(self, block: str, token: str) -> str:
        return self.given.record(
            block, self.b.scalar("add", self.token, token), self.spec.record.nbytes
        )

    def _totals(self, unit: str, strip: str = "0") -> str:
        b = self.b
        strips = b.scalar(
            "add", b.scalar("mul", b.scalar("sub", unit, self.first_unit), self.strips), strip
        )
        nbytes = b.scalar("mul", b.scalar("mul", strips, self.tokens), self.strip_bytes)
        return b.advance(b.advance("%workspace", self.given[Word.TOTALS]), nbytes)

    def _variable(self, pointer: str, nbytes: str | int) -> Vector:
        return self.zero._replace(name=self.b.advance(pointer, nbytes))

    def _bias(self, row: str) -> str:
        b, given = self.b, self.given
        operand = FIRST_FIELD + len(self.spec.accesses) + self.spec.extras.index(BIAS)
        first = b.scalar(
            "add", given[Word.BIAS_FIRST], b.scalar("mul", self.matrix, given[Word.BIAS_PITCH])
        )
        return b.advance(given.address(operand, first), b.scalar("mul", row, 4))
