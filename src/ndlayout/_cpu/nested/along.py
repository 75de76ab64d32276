"""The kernel for contiguous rows. While it takes a group through all phases, the busiest asks for
the next group, and sends the last one from the staging buffer to memory.

    for each group:  for each phase:  along each row; then, for eight rows at once, their values

No access is masked: the last vector moves back to end with the row, and a total leaves out the
lanes that it has seen.
"""

from functools import partial

from ..._expr import Expr, Op
from ..._llvm.casts import as_stored, element_of
from ..._llvm.ir import Builder, Vector, constant
from ..._llvm.target import Target
from ..codegen.access import finish_streaming, interleaved_ahead, prefetch
from ..codegen.buffer import Drain
from ..codegen.combining import combine, neutral
from .kernel import UNROLLED, Kernel
from .spec import FOLDED_ROWS, NestedSpec, Phase


class Along(Kernel):
    def __init__(self, spec: NestedSpec, target: Target) -> None:
        super().__init__(spec, target)
        b = self.b
        self.strides = [self.loop_word(0, 1 + n) for n in self.operands]
        self.ahead = [b.scalar("mul", self.group, stride) for stride in self.strides]
        self.streamed = self.written[0] if spec.streams else None
        self.buffered = self.written[0] if spec.buffered else None

        each, kept = b.scalar("mul", self.group, self.pitch), self.plan.kept
        *areas, self.staging = (
            b.advance(self.areas, b.scalar("mul", each, n)) for n in range(len(kept) + 1)
        )
        self.kept = dict(zip(kept, areas))
        self.drain = Drain(b, self.staging, self.target) if spec.buffered else None
        self.starts: list[str] = []  # of the group, in each operand
        self.row = "0"
        self.uniform: dict[Expr, Vector] = {}  # the row's values that a phase uses

    def emit(self) -> Builder:
        b, phases, first = self.b, self.plan.phases, self.written[0]
        may_write = self.spec.streams and self.spec.interleaved  # and fetch at the same time
        busiest = max(phases if may_write else phases[:-1], key=self.work)
        with b.loop("%first", "%end") as task:
            self.starts, rows, *_ = self.locate(task)
            for number, phase in enumerate(phases):
                self._finish(number, rows)
                if self.drain and not phase.totals:
                    self.drain.finish()
                with b.loop(0, rows) as self.row:
                    (self._reduce if phase.totals else self._write)(phase, phase is busiest)
            if self.drain:
                nbytes = b.scalar("mul", rows, self.strides[first])
                self.drain.start(self.starts[first], nbytes, self.ahead[first])
        if self.drain:
            self.drain.finish()
        if self.spec.streams or self.spec.buffered:
            finish_streaming(b, self.target)
        return b

    def _reduce(self, phase: Phase, is_busiest: bool) -> None:
        b, lanes, nodes = self.b, self.lanes, phase.totals
        self._read_row_values(phase)
        step = lanes * UNROLLED
        steps = b.scalar("udiv", self.length, step)
        whole = b.scalar("mul", steps, step)

        def shares(position: str, count: int) -> list[Vector]:
            if is_busiest:
                self._prefetch_sources(position, count * lanes)
            # As one long vector, its registers take turns, which hides their latencies.
            values = self._values(phase, position, count * lanes)
            # After the loads, which would wait for a store to the same place in another page.
            if is_busiest and self.drain:
                self.drain.step(count * lanes * self.spec.itemsizes[self.written[0]])
            return [
                self.share(phase, *each) for each in zip(nodes, self.terms(phase, values, count))
            ]

        def add_step(index: str, totals: list[Vector]) -> list[Vector]:
            added = shares(b.scalar("mul", index, step), UNROLLED)
            return [combine(b, *each) for each in zip(nodes, totals, added)]

        def add_rest(index: str, totals: list[Vector]) -> list[Vector]:
            wanted = b.scalar("add", whole, b.scalar("mul", index, lanes))
            position = b.scalar("smin", wanted, b.scalar("sub", self.length, lanes))
            seen = b.splat(b.scalar("sub", wanted, position), "i32", lanes)
            is_new = b.compare("sge", constant("i32", range(lanes)), seen)
            return [
                combine(b, node, total, b.select(is_new, share, neutral(b, node, lanes)))
                for node, total, share in zip(nodes, totals, shares(position, 1))
            ]

        rest = b.scalar(
            "udiv", b.scalar("add", b.scalar("sub", self.length, whole), lanes - 1), lanes
        )
        totals = b.fold(steps, [neutral(b, node, lanes) for node in nodes], add_step, may_skip=True)
        totals = b.fold(rest, totals, add_rest, may_skip=True)
        for node, total in zip(nodes, totals):
            b.store(self.total(node, self.row), total)

    def _finish(self, level: int, rows: str) -> None:
        """Lanes beyond the group's rows compute on what the workspace happens to hold."""
        b = self.b
        with b.loop(0, rows, FOLDED_ROWS) as first:

            def fetch(node: Expr) -> Vector:
                if node.op != Op.LOAD:
                    return b.load(self.home(node, first), element_of(node.dtype), FOLDED_ROWS)
                wanted = (b.scalar("add", first, n) for n in range(FOLDED_ROWS))
                numbers = (b.scalar("smin", row, b.scalar("sub", rows, 1)) for row in wanted)
                return b.joined([self._of_row(node, row) for row in numbers], FOLDED_ROWS)

            self.finish(level, first, FOLDED_ROWS, fetch)
        for n, output in self.row_outputs(level):
            with b.loop(0, rows) as row:
                value = self.input(output, 1, partial(self._of_row, row=row))
                b.store(self._address(n, row), value)

    def _write(self, phase: Phase, is_busiest: bool) -> None:
        """The last vector is computed first, since a destination may be a source too."""
        b, lanes = self.b, 2 * self.lanes
        self._read_row_values(phase)

        def store(position: str, values: dict[Expr, Vector]) -> None:
            if is_busiest:
                self._prefetch_sources(position, lanes)
            for n, root in zip(self.written, phase.roots):
                address, value = (
                    self._address(n, self.row, position),
                    as_stored(b, values[root], root.dtype),
                )
                if n == self.streamed:
                    self.stream(address, value)
                    continue
                if n in self.spec.prefetched and n != self.buffered:
                    self._prefetch(n, position, lanes)
                b.store(address, value)

        last = b.scalar("sub", self.length, lanes)
        ends = self._values(phase, last, lanes)
        with b.loop(0, last, lanes) as position:
            store(position, self._values(phase, position, lanes))
        store(last, ends)

    def _values(self, phase: Phase, position: str, lanes: int) -> dict[Expr, Vector]:
        """It stores what the phase keeps."""
        b = self.b

        def fetch(node: Expr) -> Vector:
            if node in self.uniform:
                return b.shuffle(self.uniform[node], None, [0] * lanes)
            if node.op == Op.LOAD:
                address = self._address(self.spec.first_source + node.value, self.row, position)
            else:
                address = self._kept(node, position)
            return b.load(address, element_of(node.dtype), lanes)

        values = self.evaluate(phase, lanes, fetch)
        for node in phase.kept:
            b.store(self._kept(node, position), as_stored(b, values[node], node.dtype))
        return values

    def _read_row_values(self, phase: Phase) -> None:
        wanted = (node for node in self.inputs(phase) if node in self.plan.of_row)
        self.uniform = {
            node: self._of_row(node, self.row) for node in wanted if node.op != Op.CONST
        }

    def _of_row(self, node: Expr, row: str) -> Vector:
        if node.op == Op.LOAD:
            address = self._address(self.spec.first_source + node.value, row)
        else:
            address = self.home(node, row)
        return self.b.load(address, element_of(node.dtype), 1)

    def _prefetch_sources(self, position: str, elements: int) -> None:
        for operand in self.spec.prefetched:
            if operand >= self.spec.first_source:
                self._prefetch(operand, position, elements)

    def _prefetch(self, operand: int, position: str, elements: int) -> None:
        b, size = self.b, self.spec.itemsizes[operand]
        first = b.advance(self._address(operand, self.row, position), self.ahead[operand])
        for offset in range(0, elements * size, self.target.memory.line):
            line = b.advance(first, offset)
            line = interleaved_ahead(b, line) if self.spec.interleaved else line
            prefetch(b, line, self.target, operand < self.spec.first_source)

    def _address(self, operand: int, row: str, position: str = "0") -> str:
        b, start = self.b, self.staging if operand == self.buffered else self.starts[operand]
        start = b.advance(start, b.scalar("mul", row, self.strides[operand]))
        return b.advance(start, b.scalar("mul", position, self.spec.itemsizes[operand]))

    def _kept(self, node: Expr, position: str) -> str:
        b = self.b
        row = b.advance(self.kept[node], b.scalar("mul", self.row, self.pitch))
        return b.advance(row, b.scalar("mul", position, node.dtype.itemsize))
