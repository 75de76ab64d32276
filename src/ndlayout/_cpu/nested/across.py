"""The kernel for rows that lie side by side, as the channels of the pixels of nchw or nChw16c do.
A vector has one block of each of a few rows. Without blocks, that is one element of each.

    for each group:  for each phase:  for each four blocks of a row:  across the group's rows

That is the order of memory, so the totals wait in the workspace. The last phase runs one group
late, within an earlier one, which also asks for the next group: loads, arithmetic and stores then
overlap. The last vector of a ragged group moves back, and leaves out the lanes that it has seen.

Only whole lines can stream. Where runs start within lines, each group also reduces a vector of the
next one, and writes each block *shifted* to its first line. Two threads may then write the same
values to the same place.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from ..._expr import Expr, Op
from ..._llvm.casts import as_stored, element_of
from ..._llvm.ir import Builder, Vector, constant
from ..._llvm.target import CACHE_LINE, Target
from ..codegen.access import finish_streaming, prefetch
from ..codegen.combining import combine, neutral
from .kernel import UNROLLED, Group, Kernel
from .spec import NestedSpec, Phase


class _Cursor(NamedTuple):
    """Where a vector starts."""

    group: Group
    turn: str  # which set of values is the group's
    row: str = "0"
    block: str = "0"
    is_new: Vector | None = None  # in a ragged group, its lanes that no earlier vector had
    is_due: str = "true"  # whether it is to be written


class Across(Kernel):
    def __init__(self, spec: NestedSpec, target: Target) -> None:
        super().__init__(spec, target)
        assert spec.across
        self.across = spec.across
        self.block, self.width = self.across.block, self.across.lanes
        self.step = self.width // self.block  # the rows of a vector
        self.least_rows = self.across.least_rows(target)
        self.strides = [self.loop_word(spec.loops, 1 + n) for n in self.operands]

    def emit(self) -> Builder:
        b, (*phases, _) = self.b, self.plan.phases
        # The late phase has to read what is kept before that is overwritten.
        host = next((phase for phase in phases if phase.kept), max(phases, key=self.work))
        with b.loop("%first", b.scalar("add", "%end", 1)) as task:
            late, now, following = (self._enter(b.scalar("add", task, n)) for n in (-1, 0, 1))
            if self.across.shifted:
                self._write_ends(late)
            self._finish(0, now)
            for number, phase in enumerate(phases):
                with b.loop(0, now.group.rows, self.step) as row:
                    for total in phase.totals:
                        b.store(self.total(total, row), neutral(b, total, self.width))
                for blocks in self._blocks():
                    with b.loop(0, now.group.rows, self.step) as row:
                        self._reduce(phase, now, row, blocks, late if phase is host else None)
                        if phase is host:
                            self._prefetch(now, following, row, blocks)
                    if phase is host:
                        self._write_rest(late, now.group.rows, blocks)
                self._finish(number + 1, now)
        if self.spec.streams:
            finish_streaming(b, self.target)
        return b

    def _enter(self, task: str) -> _Cursor:
        """The start of a task's group, which has no rows if the task is another call's."""
        b, group = self.b, self.locate(task, self.least_rows)
        rows = group.rows
        if self.across.shifted:
            rows = b.scalar("smin", b.scalar("add", rows, self.step), group.left)
        limits = b.scalar("icmp sge", task, "%first"), b.scalar("icmp slt", task, "%end")
        rows = b.choose(b.every(limits), rows, "0")
        return _Cursor(group._replace(rows=rows), b.scalar("and", task, 1))

    def _blocks(self) -> Iterator[list[str]]:
        """The loops along a row, each with the blocks that one of its steps takes."""
        b, whole = self.b, self.b.scalar("and", self.length, -UNROLLED)
        with b.loop(0, whole, UNROLLED) as first:
            yield [b.scalar("add", first, n) for n in range(UNROLLED)]
        with b.loop(whole, self.length) as first:
            yield [first]

    def _at(self, start: _Cursor, wanted: str, block: str = "0") -> _Cursor:
        if not self.across.ragged:
            return start._replace(row=wanted, block=block)
        b = self.b
        row = b.scalar("smin", wanted, b.scalar("sub", start.group.rows, self.step))
        seen = b.splat(b.scalar("sub", wanted, row), "i32", self.width)
        rows = constant("i32", [lane // self.block for lane in range(self.width)])
        return start._replace(row=row, block=block, is_new=b.compare("sge", rows, seen))

    def _on_a_line(self, start: _Cursor, wanted: str, block: str) -> _Cursor:
        b, first = self.b, self.written[0]
        address = b.pure(f"ptrtoint ptr {self._address(first, start._replace(block=block))} to i64")
        shift = b.scalar("and", b.scalar("sub", 0, address), CACHE_LINE - 1)
        shift = b.scalar("udiv", shift, self.block * self.spec.itemsizes[first])
        wanted, last = b.scalar("add", wanted, shift), b.scalar("sub", start.group.rows, self.step)
        is_due = b.scalar("icmp slt", wanted, last)
        return start._replace(row=b.scalar("smin", wanted, last), block=block, is_due=is_due)

    def _reduce(
        self, phase: Phase, now: _Cursor, row: str, blocks: Sequence[str], late: _Cursor | None
    ) -> None:
        b, terms = self.b, [list[Vector]() for _ in phase.totals]
        # Blocks are joined to a vector of a few registers, which then take turns.
        count = max(UNROLLED * self.lanes // self.width, 2)
        for batch in (blocks[first : first + count] for first in range(0, len(blocks), count)):
            cursors = [self._at(now, row, block) for block in batch]
            values = self._values(phase, cursors)
            for total, earlier, more in zip(
                phase.totals, terms, self.terms(phase, values, len(batch))
            ):
                earlier += more if phase.adds_narrowly else [self.share(phase, total, more)]
            # After the loads, which would wait for a store to the same place in another page.
            if late:
                with b.when(b.scalar("icmp slt", row, late.group.rows)):
                    self._write_late(late, row, batch)
            for node in phase.kept:
                parts = self.parts(as_stored(b, values[node], node.dtype), len(batch))
                for cursor, part in zip(cursors, parts):
                    b.store(self._kept(node, cursor), part)
        cursor = self._at(now, row)
        for total, vectors in zip(phase.totals, terms):
            share = self.share(phase, total, vectors)
            if cursor.is_new:
                share = b.select(cursor.is_new, share, neutral(b, total, self.width))
            home = share._replace(name=self.total(total, cursor.row))
            b.put(home, combine(b, total, b.get(home), share))

    def _finish(self, level: int, start: _Cursor) -> None:
        b, rows = self.b, self.lanes
        with b.loop(0, start.group.rows, rows) as wanted:
            row = b.scalar("smin", wanted, b.scalar("sub", start.group.rows, rows))
            cursor = start._replace(row=row)
            fetch = partial(self._load, cursor=cursor, rows=rows, block=1)
            self.finish(level, row, rows, fetch, start.turn)
            for n, output in self.row_outputs(level):
                b.store(self._address(n, cursor), self.input(output, rows, fetch))

    def _write_late(self, late: _Cursor, row: str, blocks: Sequence[str]) -> None:
        at = self._on_a_line if self.across.shifted else self._at
        self._write([at(late, row, block) for block in blocks], self.spec.streams)

    def _write_rest(self, late: _Cursor, rows: str, blocks: Sequence[str]) -> None:
        """What a group has beyond the `rows` of the one after it."""
        b = self.b
        done = b.scalar("and", b.scalar("add", rows, self.step - 1), -self.step)
        end = b.scalar("add", blocks[-1], 1)
        with b.loop(done, late.group.rows, self.step) as row, b.loop(blocks[0], end) as block:
            self._write_late(late, row, [block])

    def _write_ends(self, late: _Cursor) -> None:
        """What a shift leaves out: the first and the last vector of all rows."""
        b, (_, rows, before, left) = self.b, late.group
        last = b.scalar("sub", rows, self.step)
        for row, is_end in ("0", f"icmp eq i64 {before}, 0"), (last, f"icmp eq i64 {rows}, {left}"):
            is_due = b.every([b.pure(is_end), b.scalar("icmp sgt", rows, 0)])
            with b.when(is_due), b.loop(0, self.length) as block:
                self._write([late._replace(row=row, block=block)], streams=False)

    def _write(self, cursors: Sequence[_Cursor], streams: bool) -> None:
        b, phase = self.b, self.plan.phases[-1]
        values = self._values(phase, cursors)
        for n, root in zip(self.written, phase.roots):
            parts = self.parts(as_stored(b, values[root], root.dtype), len(cursors))
            for cursor, part in zip(cursors, parts):
                home = part._replace(name=self._address(n, cursor))
                if cursor.is_new:  # the others may have been computed from overwritten sources
                    part = b.select(cursor.is_new, part, b.get(home))
                with b.when(cursor.is_due):
                    (self.stream if streams and n == self.written[0] else b.store)(home.name, part)

    def _values(self, phase: Phase, cursors: Sequence[_Cursor]) -> dict[Expr, Vector]:
        lanes = self.width * len(cursors)

        def fetch(node: Expr) -> Vector:
            if node in self.plan.of_row:
                starts = [cursor._replace(block="0") for cursor in cursors]
            else:
                starts = list(cursors)
            places = {(at.row, at.block): at for at in starts}.items()
            vectors = {key: self._load(node, at, self.step, self.block) for key, at in places}
            return self.b.joined([vectors[at.row, at.block] for at in starts], lanes)

        return self.evaluate(phase, lanes, fetch)

    def _load(self, node: Expr, cursor: _Cursor, rows: int, block: int) -> Vector:
        """A vector with so many lanes for each of so many rows."""
        b, element = self.b, element_of(node.dtype)
        if node.op == Op.LOAD:
            operand = self.spec.first_source + node.value
            address, (in_block, in_rows) = (
                self._address(operand, cursor),
                self.across.moves[operand],
            )
        elif node in self.plan.of_row:
            address, in_block, in_rows = self.home(node, cursor.row, cursor.turn), 0, 1
        else:
            address, in_block, in_rows = self._kept(node, cursor), 1, block
        if in_rows > 1 and not in_block:
            apart = in_rows * node.dtype.itemsize
            items = [b.load(b.advance(address, row * apart), element, 1) for row in range(rows)]
            return b.shuffle(b.joined(items, rows), None, [n // block for n in range(rows * block)])
        lanes = [row * in_rows + lane * in_block for row in range(rows) for lane in range(block)]
        return b.shuffle(b.load(address, element, lanes[-1] + 1), None, lanes)

    def _prefetch(self, now: _Cursor, following: _Cursor, row: str, blocks: Sequence[str]) -> None:
        """The group that each operand needs next. A vector's first line is the last one's last."""
        b, line = self.b, self.target.memory.line
        for n in self.spec.prefetched:
            writes, nbytes = n < self.spec.first_source, self.width * self.spec.itemsizes[n]
            for block in blocks:
                cursor = (now if writes else following)._replace(row=row, block=block)
                for offset in range((nbytes - 1) % line, nbytes, line):
                    prefetch(b, b.advance(self._address(n, cursor), offset), self.target, writes)

    def _address(self, operand: int, cursor: _Cursor) -> str:
        b, nbytes = self.b, self.spec.itemsizes[operand] * self.across.moves[operand].in_rows
        along = b.scalar("mul", cursor.block, self.strides[operand])
        start = b.advance(cursor.group.starts[operand], along)
        return b.advance(start, b.scalar("mul", cursor.row, nbytes))

    def _kept(self, node: Expr, cursor: _Cursor) -> str:
        b = self.b
        before = b.scalar("mul", self.length, self.plan.kept.index(node))
        start = b.advance(
            self.areas, b.scalar("mul", b.scalar("add", before, cursor.block), self.pitch)
        )
        return b.advance(start, b.scalar("mul", cursor.row, self.block * node.dtype.itemsize))
