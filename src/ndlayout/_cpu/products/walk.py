"""The outer loops of a product, which `schedule.py` draws, and the addresses within them.

The workspace has the panel, and then the totals: for each strip and token, its vectors.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from ..._llvm.ir import Builder, Vector, constant
from ..._llvm.target import Target
from ..._lower.dot import EXPERTS, Pitches
from .operands import Operands
from .spec import ProductSpec, Word

_FIRST_FIELD = 2  # among the operands


class Walk:
    matrix: str
    token: str  # the position of the first in this block
    tokens: str
    first_unit: str
    end_unit: str
    strips: int  # of a unit
    spread: str  # the rows from one lane to the next
    _run: str  # the first of the units that are spread together

    def __init__(self, b: Builder, spec: ProductSpec, target: Target) -> None:
        self.b, self.spec, self.target, self.operands = b, spec, target, Operands(b, 1)
        self.lanes, self.length = spec.lanes, len(spec.period.values)
        self.zero = constant("float", [0] * self.lanes)
        self.vector_bytes, self.strip_bytes = 4 * self.lanes, 4 * self.lanes * spec.vectors
        self.strips = self.length // (spec.vectors * self.lanes) if spec.along_rows else 1

    @contextmanager
    def blocks(self) -> Iterator[None]:
        """Of tokens and units, for the kernel's tasks."""
        b, args = self.b, self.operands
        units, block, most = args[Word.UNITS], args[Word.TOKEN_BLOCK], args[Word.UNIT_BLOCK]
        last = b.scalar("udiv", b.scalar("sub", "%end", 1), units)
        with b.loop(b.scalar("udiv", "%first", units), b.scalar("add", last, 1)) as share:
            before = b.scalar("mul", share, units)
            low = b.scalar("smax", b.scalar("sub", "%first", before), 0)
            high = b.scalar("smin", b.scalar("sub", "%end", before), units)
            with b.loop(0, args[Word.MATRICES]) as self.matrix:
                start, stop = "0", args[Word.TOKENS]
                if EXPERTS in self.spec.extras:
                    start = args.number(args.start(self.matrix))
                    stop = args.number(args.start(b.scalar("add", self.matrix, 1)))
                with b.loop(start, stop, block) as self.token, b.when(self._is_in(share)):
                    self.tokens = b.scalar("smin", b.scalar("sub", stop, self.token), block)
                    with (
                        self._runs(low, high) as end,
                        b.loop(self._run, end, most) as self.first_unit,
                    ):
                        following = b.scalar("add", self.first_unit, most)
                        self.end_unit = b.scalar("smin", following, end)
                        yield

    def _is_in(self, share: str) -> str:
        """Shares are equal parts of all tokens. A block belongs to that of its first."""
        b, args = self.b, self.operands
        scaled = b.scalar("mul", self.token, args[Word.SHARES])
        return b.scalar("icmp eq", b.scalar("udiv", scaled, args[Word.TOKENS]), share)

    @contextmanager
    def _runs(self, low: str, high: str) -> Iterator[str]:
        """In a run, each lane goes through rows of its own, which follow each other in memory. Many
        such streams come faster than one. An odd length keeps them in different sets of the cache.
        """
        b, self._run, self.spread = self.b, low, "1"
        if not self.spec.spreads:
            yield high
            return
        count, most = b.scalar("sub", high, low), self.operands[Word.SPREAD]
        odd = b.scalar("or", b.scalar("sub", b.scalar("smin", count, most), 1), 1)
        self._spreads = b.scalar("icmp ne", most, 0)
        step = b.choose(self._spreads, odd, count)
        with b.loop(low, high, step) as self._run:
            length = b.scalar("smin", step, b.scalar("sub", high, self._run))
            self.spread = b.choose(self._spreads, b.scalar("mul", length, self.spec.vectors), "1")
            yield b.scalar("add", self._run, length)

    def first_row(self, unit: str, vector: str | int) -> str:
        """At a ragged end, the last rows overlap those before them."""
        b, vectors = self.b, self.spec.vectors

        def moved_back(first: str, count: str | int) -> str:
            end = b.scalar("smin", b.scalar("add", first, count), self.operands[Word.ROWS])
            return b.scalar("sub", end, count)

        number = b.scalar("add", b.scalar("mul", unit, vectors), vector)
        plain = moved_back(b.scalar("mul", number, self.lanes), self.lanes)
        if not self.spec.spreads:
            return plain
        before = b.scalar("mul", self._run, vectors)
        start = moved_back(
            b.scalar("mul", before, self.lanes), b.scalar("mul", self.spread, self.lanes)
        )
        return b.choose(
            self._spreads, b.scalar("add", start, b.scalar("sub", number, before)), plain
        )

    def pitch(self, field: int, name: str) -> str:
        return self.operands[
            Word.FIELDS + len(Pitches._fields) * field + Pitches._fields.index(name)
        ]

    def rows(self, row: str) -> list[str]:
        """Where each field has that row."""
        b, pointers = self.b, []
        for field, access in enumerate(self.spec.accesses):
            steps = {"matrix": self.matrix, "bundle": b.scalar("udiv", row, len(access.phases))}
            moves = [b.scalar("mul", n, self.pitch(field, name)) for name, n in steps.items()]
            first = self.operands.address(_FIRST_FIELD + field, self.pitch(field, "first"))
            pointers.append(reduce(b.advance, moves, first))
        return pointers

    def extra(self, name: str, first: Word) -> str:
        operand = _FIRST_FIELD + len(self.spec.accesses) + self.spec.extras.index(name)
        return self.operands.address(operand, self.operands[first])

    def record(self, block: str, token: str) -> str:
        position = self.b.scalar("add", self.token, token)
        return self.operands.record(block, position, self.spec.record.nbytes)

    def totals(self, unit: str, strip: str = "0", token: str = "0") -> str:
        b = self.b
        strips = b.scalar("mul", b.scalar("sub", unit, self.first_unit), self.strips)
        tokens = b.scalar(
            "add", b.scalar("mul", b.scalar("add", strips, strip), self.tokens), token
        )
        first = b.advance("%workspace", self.operands[Word.TOTALS])
        return b.advance(first, b.scalar("mul", tokens, self.strip_bytes))

    def variable(self, totals: str, vector: str | int) -> Vector:
        nbytes = (
            vector * self.vector_bytes
            if isinstance(vector, int)
            else self.b.scalar("mul", vector, self.vector_bytes)
        )
        return self.zero._replace(name=self.b.advance(totals, nbytes))
