"""The code that takes a group of rows through all phases. Meanwhile, the busiest phase asks for the
next group, and sends the last one from the staging buffer to memory.

    for each group:  for each phase:  for each row:  along the row; fold; the values of the row

One row's folding and division then overlap with the next row's terms. No access is masked: the last
vector moves back to end with the row, and a total leaves out the lanes that it has seen.

The workspace has a group of rows for each kept node, the staging buffer, and the rows' values.
"""

from collections.abc import Sequence

import numpy as np

from ..._expr import Expr, Op
from ..._llvm.casts import as_stored, cast, element_of
from ..._llvm.ir import Builder, Vector, constant
from ..._llvm.operations import compute
from ..._llvm.target import CACHE_LINE, Target
from ..codegen.access import finish_streaming, interleaved_ahead, prefetch, store_past_cache
from ..codegen.buffer import Drain
from ..codegen.combining import combine, neutral, tree, widened_sums
from ..cost import instructions
from .spec import (
    GROUP,
    LENGTH,
    OFFSETS,
    PITCH,
    ROW_VALUE_BYTES,
    NestedSpec,
    Phase,
    needed,
    phases_of,
)

_FLOAT32 = np.dtype(np.float32)
_UNROLLED = 4  # vectors for each update of a total


def body(spec: NestedSpec, target: Target) -> Builder:
    _Kernel(b := Builder(), spec, target).emit()
    return b


class _Kernel:
    def __init__(self, b: Builder, spec: NestedSpec, target: Target) -> None:
        self.b, self.spec = b, spec
        self.target = target._replace(memory=target.memory._replace(prefetch_level=2))
        self.plan, self.lanes = phases_of(spec.outputs, spec.along), target.vector_bytes // 4
        self.operands = range(len(spec.itemsizes))
        self.length, self.group, self.pitch = map(self._word, (LENGTH, GROUP, PITCH))
        self.strides = [self._loop_word(0, 1 + n) for n in self.operands]
        self.ahead = [b.scalar("mul", self.group, stride) for stride in self.strides]
        self.written = spec.along.index(True)  # the destination that may go past the cache
        self.streamed = self.written if spec.streams else None
        self.buffered = self.written if spec.buffered else None

        each, kept = b.scalar("mul", self.group, self.pitch), self.plan.kept
        *areas, self.staging, self.row_values = (
            b.advance("%workspace", b.scalar("mul", each, n)) for n in range(len(kept) + 2)
        )
        self.areas = dict(zip(kept, areas))
        self.drain = Drain(b, self.staging, self.target) if spec.buffered else None
        self.stored: set[Expr] = set()  # the kept nodes of earlier phases
        self.starts: list[str] = []  # of the group, in each operand
        self.row = "0"
        self.uniform: dict[Expr, Vector] = {}  # the row's values that a phase uses

    def emit(self) -> None:
        b, phases = self.b, self.plan.phases
        may_write = self.spec.streams and self.spec.interleaved  # and fetch at the same time
        busiest = max(phases if may_write else phases[:-1], key=self._work)
        with b.loop("%first", "%end") as task:
            rows = self._enter(task)
            for number, phase in enumerate(phases):
                if self.drain and not phase.totals:
                    self.drain.finish()
                with b.loop(0, rows) as self.row:
                    if not number:
                        self._finish_row(0, {})
                    if phase.totals:
                        self._finish_row(number + 1, self._reduce(phase, phase is busiest))
                    else:
                        self._write(phase, phase is busiest)
                self.stored.update(phase.kept)
            if self.drain:
                nbytes = b.scalar("mul", rows, self.strides[self.written])
                self.drain.start(self.starts[self.written], nbytes, self.ahead[self.written])
        if self.drain:
            self.drain.finish()
        if self.spec.streams or self.spec.buffered:
            finish_streaming(b, self.target)

    def _enter(self, task: str) -> str:
        """Finds a group, and gives its count of rows."""
        b, extent = self.b, self._loop_word(0, 0)
        groups = b.scalar(
            "udiv", b.scalar("add", extent, b.scalar("sub", self.group, 1)), self.group
        )
        indices = []
        for count in [groups, *(self._loop_word(n, 0) for n in range(1, self.spec.loops))][:-1]:
            indices.append(b.scalar("urem", task, count))
            task = b.scalar("udiv", task, count)
        first, *outer = *indices, task
        first = b.scalar("mul", first, self.group)
        self.starts = []
        for n in self.operands:
            start = b.advance(b.word("%operands", 2 * n, "ptr"), self._word(OFFSETS + n))
            for loop, index in enumerate([first, *outer]):
                start = b.advance(start, b.scalar("mul", index, self._loop_word(loop, 1 + n)))
            self.starts.append(start)
        return b.scalar("smin", self.group, b.scalar("sub", extent, first))

    def _reduce(self, phase: Phase, is_busiest: bool) -> dict[Expr, Vector]:
        b, lanes, nodes = self.b, self.lanes, phase.totals
        self._read_row_values(phase)
        step = lanes * _UNROLLED
        steps = b.scalar("udiv", self.length, step)
        whole = b.scalar("mul", steps, step)

        def terms(position: str, count: int) -> list[list[Vector]]:
            if is_busiest:
                self._prefetch_sources(position, count * lanes)
            # As one long vector, its registers take turns, which hides their latencies.
            values = self._values(phase, position, count * lanes)
            # After the loads, which would wait for a store to the same place in another page.
            if is_busiest and self.drain:
                self.drain.step(count * lanes * self.spec.itemsizes[self.written])
            if phase.adds_narrowly:
                dtypes = [root.dtype for root in phase.roots]
                values = [cast(b, *each, _FLOAT32, self.target) for each in zip(values, dtypes)]
            parts = [range(n * lanes, (n + 1) * lanes) for n in range(count)]
            return [[b.shuffle(value, None, part) for part in parts] for value in values]

        def add_step(index: str, totals: list[Vector]) -> list[Vector]:
            groups = zip(nodes, terms(b.scalar("mul", index, step), _UNROLLED))
            shares = [
                widened_sums(b, node, [group])[0] if phase.adds_narrowly else tree(b, node, group)
                for node, group in groups
            ]
            return [combine(b, *each) for each in zip(nodes, totals, shares)]

        def add_rest(index: str, totals: list[Vector]) -> list[Vector]:
            wanted = b.scalar("add", whole, b.scalar("mul", index, lanes))
            position = b.scalar("smin", wanted, b.scalar("sub", self.length, lanes))
            seen = b.splat(b.scalar("sub", wanted, position), "i32", lanes)
            is_new = b.compare("sge", constant("i32", range(lanes)), seen)
            results = []
            for node, total, (term,) in zip(nodes, totals, terms(position, 1)):
                term = b.convert("fpext", term, "double") if phase.adds_narrowly else term
                share = b.select(is_new, term, neutral(b, node, lanes))
                results.append(combine(b, node, total, share))
            return results

        rest = b.scalar(
            "udiv", b.scalar("add", b.scalar("sub", self.length, whole), lanes - 1), lanes
        )
        totals = b.fold(steps, [neutral(b, node, lanes) for node in nodes], add_step, may_skip=True)
        totals = b.fold(rest, totals, add_rest, may_skip=True)
        return {node: self._folded(node, total) for node, total in zip(nodes, totals)}

    def _folded(self, node: Expr, total: Vector) -> Vector:
        while (half := total.lanes // 2) > 0:
            halves = (self.b.shuffle(total, None, range(n, n + half)) for n in (0, half))
            total = combine(self.b, node, *halves)
        return total

    def _finish_row(self, level: int, totals: dict[Expr, Vector]) -> None:
        """Computes and stores the values of the row that are known after so many phases."""
        b, of_row, values = self.b, self.plan.of_row, dict(totals)
        nodes = [node for node in of_row if of_row[node] == level and node.args]
        for node in nodes:
            if node not in totals:
                args = [values.get(arg) or self._of_row(arg) for arg in node.args]
                values[node] = compute(b, node, args, 1, self.target)
            b.store(self._home(node), as_stored(b, values[node], node.dtype))
        for n, output in enumerate(self.spec.outputs):
            if not self.spec.along[n] and of_row[output] == level:
                b.store(self._address(n), self._of_row(output))

    def _write(self, phase: Phase, is_busiest: bool) -> None:
        """The last vector is computed first, since a destination may be a source too."""
        b, lanes = self.b, 2 * self.lanes
        self._read_row_values(phase)
        written = [n for n in range(self.spec.first_source) if self.spec.along[n]]

        def store(position: str, values: Sequence[Vector]) -> None:
            if is_busiest:
                self._prefetch_sources(position, lanes)
            for n, root, value in zip(written, phase.roots, values):
                address, value = self._address(n, position), as_stored(b, value, root.dtype)
                if n == self.streamed:
                    line = min(lanes, CACHE_LINE // root.dtype.itemsize)
                    for first in range(0, lanes, line):
                        part = b.shuffle(value, None, range(first, first + line))
                        store_past_cache(b, part, b.advance(address, first * root.dtype.itemsize))
                    continue
                if n in self.spec.prefetched and n != self.buffered:
                    self._prefetch(n, position, lanes)
                b.store(address, value)

        last = b.scalar("sub", self.length, lanes)
        ends = self._values(phase, last, lanes)
        with b.loop(0, last, lanes) as position:
            store(position, self._values(phase, position, lanes))
        store(last, ends)

    def _values(self, phase: Phase, position: str, lanes: int) -> list[Vector]:
        """Of a phase's roots. It stores what the phase keeps."""
        b = self.b
        values = {node: b.shuffle(one, None, [0] * lanes) for node, one in self.uniform.items()}
        for node in self._inputs(phase):
            if node.op == Op.CONST:
                values[node] = compute(b, node, [], lanes, self.target)
            elif node in self.stored:
                values[node] = b.load(self._kept(node, position), element_of(node.dtype), lanes)
        for node in self._nodes(phase):
            if node.op == Op.LOAD:
                address = self._address(self.spec.first_source + node.value, position)
                values[node] = b.load(address, element_of(node.dtype), lanes)
            else:
                values[node] = compute(b, node, [values[a] for a in node.args], lanes, self.target)
        for node in phase.kept:
            b.store(self._kept(node, position), as_stored(b, values[node], node.dtype))
        return [values[root] for root in phase.roots]

    def _read_row_values(self, phase: Phase) -> None:
        wanted = (node for node in self._inputs(phase) if node in self.plan.of_row)
        self.uniform = {node: self._of_row(node) for node in wanted if node.op != Op.CONST}

    def _of_row(self, node: Expr) -> Vector:
        if node.op == Op.CONST:
            return compute(self.b, node, [], 1, self.target)
        is_source = node.op == Op.LOAD
        home = self._address(self.spec.first_source + node.value) if is_source else self._home(node)
        return self.b.load(home, element_of(node.dtype), 1)

    def _nodes(self, phase: Phase) -> list[Expr]:
        return needed(phase.roots, {*self.plan.of_row, *self.stored})

    def _inputs(self, phase: Phase) -> list[Expr]:
        """What its nodes take from elsewhere."""
        nodes = self._nodes(phase)
        used = dict.fromkeys([*phase.roots, *(arg for node in nodes for arg in node.args)])
        return [node for node in used if node not in nodes]

    def _work(self, phase: Phase) -> int:
        return sum(map(instructions, self._nodes(phase)))

    def _prefetch_sources(self, position: str, elements: int) -> None:
        for operand in self.spec.prefetched:
            if operand >= self.spec.first_source:
                self._prefetch(operand, position, elements)

    def _prefetch(self, operand: int, position: str, elements: int) -> None:
        b, size = self.b, self.spec.itemsizes[operand]
        first = b.advance(self._address(operand, position), self.ahead[operand])
        for offset in range(0, elements * size, self.target.memory.line):
            line = b.advance(first, offset)
            line = interleaved_ahead(b, line) if self.spec.interleaved else line
            prefetch(b, line, self.target, operand < self.spec.first_source)

    def _address(self, operand: int, position: str = "0") -> str:
        b, start = self.b, self.staging if operand == self.buffered else self.starts[operand]
        row = b.advance(start, b.scalar("mul", self.row, self.strides[operand]))
        return b.advance(row, b.scalar("mul", position, self.spec.itemsizes[operand]))

    def _kept(self, node: Expr, position: str) -> str:
        b = self.b
        row = b.advance(self.areas[node], b.scalar("mul", self.row, self.pitch))
        return b.advance(row, b.scalar("mul", position, node.dtype.itemsize))

    def _home(self, node: Expr) -> str:
        b, of_row = self.b, list(self.plan.of_row)
        row = b.advance(self.row_values, b.scalar("mul", self.row, ROW_VALUE_BYTES * len(of_row)))
        return b.advance(row, ROW_VALUE_BYTES * of_row.index(node))

    def _loop_word(self, loop: int, number: int) -> str:
        return self._word(OFFSETS + len(self.operands) + loop * (1 + len(self.operands)) + number)

    def _word(self, index: int) -> str:
        return self.b.word("%parameters", index)
