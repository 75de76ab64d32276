"""Emits a period's expressions from the words of its fields. Each back end loads those its way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from .._expr import Expr, Op
from .._lower.bits import WORD, Bits, FieldWord, Provenance, is_word
from .._lower.dot import BY_TABLE, NEVER, Access, Period
from . import operations
from .casts import element_of
from .ir import Builder, Vector, constant, like
from .target import Target


class PeriodEmitter(ABC):
    """Of the first `columns` of the period with that `number`. Each lane is a row."""

    def __init__(
        self,
        b: Builder,
        target: Target,
        lanes: int,
        period: Period,
        accesses: Sequence[Access],
        number: str,
        columns: int,
    ) -> None:
        self.b, self.target, self.lanes = b, target, lanes
        self.period, self.accesses, self.number, self.columns = period, accesses, number, columns
        self.provenance, self.is_tail = Provenance(accesses), columns < len(period.values)
        self._values: dict[Expr, Vector] = {}

    @abstractmethod
    def word(self, word: FieldWord) -> Vector: ...

    @abstractmethod
    def group_of(self, column: str) -> str: ...

    def run_number(self, field: int, run: int) -> str:
        """Of one of the period's runs, within the whole row."""
        b, (items, every) = self.b, self.period.fields[field]
        if every == BY_TABLE:
            first = b.scalar("mul", self.number, len(self.period.values))
            return self.group_of(b.scalar("add", first, run))
        steps = "0" if every == NEVER else b.scalar("udiv", self.number, every)
        return b.scalar("add", b.scalar("mul", steps, items // self.accesses[field].run), run)

    def run_bytes(self, field: int, run: int) -> int:
        """Those that may be read."""
        access = self.accesses[field]
        if self.is_tail and access.run > 1:
            return access.nbytes(min(access.run, access.last - run * access.run))
        return access.nbytes(access.run)

    def value(self, node: Expr) -> Vector:
        b = self.b
        if node.op == Op.LOAD or (is_word(node.dtype) and not self.provenance.is_computed(node)):
            narrow = b.convert("trunc", self.integer(node), f"i{8 * node.dtype.itemsize}")
            return b.convert("bitcast", narrow, element_of(node.dtype))
        if node not in self._values:
            self._values[node] = self.computed(node)
        return self._values[node]

    def computed(self, node: Expr) -> Vector:
        if is_converted(node):
            op = "uitofp" if node.args[0].dtype == np.uint32 else "sitofp"
            return self.b.convert(op, self.integer(node.args[0]), "float")
        args = list(map(self.value, node.args))
        return operations.compute(self.b, node, args, self.lanes, self.target)

    def integer(self, node: Expr) -> Vector:
        bits = self.provenance.of(node)
        if not bits.sources[-1] or not (spare := WORD - bits.signed_width):
            return self.gathered(bits)
        return self.b.op("ashr", self.gathered(bits.shifted(spare)), spare)

    def gathered(self, bits: Bits, ignored: int = 0) -> Vector:
        """The `ignored` bits may be anything."""
        b, moves = self.b, dict[FieldWord | Expr, dict[int, int]]()
        for to, source in enumerate(bits.sources):
            if source:
                masks = moves.setdefault(source[0], {})
                masks[to - source[1]] = masks.get(to - source[1], 0) | 1 << to
        parts = []
        for origin, masks in moves.items():
            if isinstance(origin, Expr):
                word = b.convert("zext", b.bytes_of(self.value(origin)), "i32")
            else:
                word = self.word(origin)
            parts += self.moved(word, masks, ignored)
        flips = constant("i32", [bits.flips] * self.lanes)
        result = reduce(partial(b.op, "or"), parts) if parts else like(flips, 0)
        return b.op("xor", result, flips) if bits.flips else result

    def moved(self, word: Vector, masks: dict[int, int], ignored: int) -> list[Vector]:
        """For each shift to the left, the bits that are kept after it."""
        b, parts = self.b, []
        for left, mask in masks.items():
            moved = b.op("shl" if left > 0 else "lshr", word, abs(left)) if left else word
            parts.append(moved if mask | ignored == -1 else b.op("and", moved, mask))
        return parts


def is_converted(node: Expr) -> bool:
    """Whether it is an integer as a float32."""
    return node.op == Op.CAST and node.dtype == np.float32 and is_word(node.args[0].dtype)
