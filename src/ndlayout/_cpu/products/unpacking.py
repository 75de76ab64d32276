"""Unpacks one period of as many rows as a vector has lanes.

The rows' bytes are loaded in windows and transposed, so that a vector has the same word of each
row. From there on all lanes do the same: a column's shifts and masks are constants, and a scale is
worked out for all rows at once.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from ..._expr import Expr, Op
from ..._expr import walk as nodes_of
from ..._llvm import operations
from ..._llvm.casts import element_of
from ..._llvm.ir import Builder, Vector, constant
from ..._llvm.periods import PeriodEmitter, is_converted
from ..._lower.bits import WORD, FieldWord
from ..._lower.codes import BYTE
from ..._lower.dot import BLOCK, GROUPS
from ..codegen.gathers import gather
from .bytes import bit_for_each_byte, looked_up
from .spec import Word, shift_of
from .walk import Walk

_COUNTING = np.arange(16, dtype=np.float32).tobytes()  # a lookup in it needs no mask


class Unpacker(PeriodEmitter):
    """Columns beyond `columns` give zeros, and nothing of theirs is read."""

    def __init__(self, walk: Walk, rows: Sequence[str], number: str, columns: int) -> None:
        spec = walk.spec
        super().__init__(
            walk.b, walk.target, walk.lanes, spec.period, spec.accesses, number, columns
        )
        self.walk, self.spec, self.rows = walk, spec, rows
        self._words: dict[FieldWord, Vector] = {}

    def slot(self, block: int, number: int) -> Vector:
        """See `Record.slots`."""
        if not self.spec.record.digits:
            return self._of_column(BLOCK * block + number, self.spec.period.values, 1)
        codes, words = self.spec.codes, BLOCK // 4
        if number >= words:
            is_offset, group = divmod(number - words, BLOCK // codes.group)
            values = codes.offsets if is_offset else codes.scales
            return self._of_column(BLOCK * block + group * codes.group, values, codes.group)
        bits = codes.word(words * block + number, self.columns)
        shift = shift_of(codes.top, self.target)
        if steps := codes.steps and codes.steps[codes.order[BLOCK * block + 4 * number]]:
            done = {BYTE: self.b.reinterpret(self.gathered(bits), "i8")}
            for node in nodes_of([steps]):
                if node is not BYTE:
                    args = [done[arg] for arg in node.args]
                    done[node] = operations.compute(self.b, node, args, 4 * self.lanes, self.target)
            result = self.b.op("xor", done[steps], -128) if shift else done[steps]
            return self.b.reinterpret(result, "i32")
        if codes.table:
            table = [entry - shift for entry in codes.table]
            return looked_up(self.b, self.gathered(bits), table, self.target)
        return self.gathered(bits._replace(flips=bits.flips ^ 0x01010101 * shift))

    def _of_column(self, column: int, values: Sequence[Expr], each: int) -> Vector:
        if column >= self.columns:
            return constant("float", [0] * self.lanes)
        return self.value(values[column // each])

    # Expressions

    def computed(self, node: Expr) -> Vector:
        b = self.b
        if (
            is_converted(node)
            and self.target.vector_bytes == 64
            and self.provenance.of(node.args[0]).mask < 16
        ):
            node = Expr(Op.LOOKUP, node.dtype, *node.args, value=_COUNTING)
        if node.op != Op.LOOKUP:
            return super().computed(node)
        if len(node.value) != 16 * node.dtype.itemsize:
            return self._from_memory(node.value, self.integer(node.args[0]), element_of(node.dtype))
        index = self.gathered(self.provenance.of(node.args[0]).wrapped(4, False), ignored=~15)
        return operations.compute(b, node, [index], self.lanes, self.target)

    def _from_memory(self, table: bytes, index: Vector, element: str) -> Vector:
        b, name = self.b, f"@ndlayout.table.{hashlib.sha256(table).hexdigest()[:16]}"
        text = "".join(f"\\{byte:02x}" for byte in table)
        b.declarations.add(f'{name} = private constant [{len(table)} x i8] c"{text}", align 64')
        if not self.target.is_x86 or self.target.vector_bytes < 32:
            return gather(b, name, b.variable(index), element, element)
        result = Vector("poison", element, self.lanes)
        pointers = f"<{self.lanes} x ptr>", b.pure(f"getelementptr {element}, ptr {name}, {index}")
        rest = ("i32", "4"), (f"<{self.lanes} x i1>", "splat (i1 true)"), (result.type, "poison")
        function = f"llvm.masked.gather.{result.suffix}.v{self.lanes}p0"
        return result._replace(name=b.pure(b.call_text(result.type, function, pointers, *rest)))

    def moved(self, word: Vector, masks: dict[int, int], ignored: int) -> list[Vector]:
        lone = {
            mask.bit_length() - 1: left for left, mask in masks.items() if mask.bit_count() == 1
        }
        if [to // 8 for to in sorted(lone)] != [0, 1, 2, 3] or not self.target.byte_terms:
            return super().moved(word, masks, ignored)
        bits = bit_for_each_byte(self.b, word, {to: to - lone[to] for to in sorted(lone)})
        others = {left: mask for left, mask in masks.items() if left not in lone.values()}
        return [bits, *super().moved(word, others, ignored)]

    # Memory

    def word(self, word: FieldWord) -> Vector:
        if word not in self._words:
            b, access = self.b, self.spec.accesses[word.field]
            first, vectors = self._window(word)
            phases = [phase % 8 if access.is_by_bytes else phase for phase in access.phases]
            shifts = constant("i32", phases * (self.lanes // len(phases)))
            for number, vector in enumerate(vectors, first):
                moved = b.op("lshr", vector, shifts) if any(phases) else vector
                self._words.setdefault(word._replace(number=number), moved)
        return self._words[word]

    def _of_bytes(self, word: FieldWord) -> Vector:
        b, access = self.b, self.spec.accesses[word.field]
        count, last = len(access.phases), access.last - 1 if self.is_tail else word.run + 3
        nbytes = self.lanes // count * access.width
        runs = [self._run(word.field, min(word.run + n, last)) for n in range(4)]
        element = f"i{8 * min(nbytes, 8)}"
        parts = b.joined(
            [b.load(run, element, -(-nbytes // 8)) for run in runs], 4 * -(-nbytes // 8)
        )
        places = [
            n // count * access.width + access.phases[n % count] // 8 for n in range(self.lanes)
        ]
        order = [n * nbytes + place for place in places for n in range(4)]
        return b.reinterpret(b.shuffle(b.reinterpret(b.fenced(parts), "i8"), None, order), "i32")

    def _window(self, word: FieldWord) -> tuple[int, list[Vector]]:
        """Neighbouring words, among them this one, with the number of the first."""
        b, access = self.b, self.spec.accesses[word.field]
        if access.is_by_bytes:
            return 0, [self._of_bytes(word)]
        run = self._run(word.field, word.run)
        bundles = [lane // len(access.phases) for lane in range(self.lanes)]
        if access.width:
            words = b.load(run, f"i{8 * access.width}", bundles[-1] + 1)
            return 0, [b.shuffle(b.convert("zext", words, "i32"), None, bundles)]
        nbytes = self.run_bytes(word.field, word.run)
        pitch = b.scalar("mul", self.walk.pitch(word.field, "bundle"), self.walk.spread)

        def loads(start: int, element: str, count: int) -> list[Vector]:
            def at(bundle: int) -> str:
                """Four rows share a register, as x86 can add 0, 1, 2 or 3 pitches to it."""
                base = b.opaque(b.advance(run, b.scalar("mul", pitch, bundle // 4 * 4)))
                return b.advance(b.advance(base, b.scalar("mul", pitch, bundle % 4)), start)

            loaded = {
                bundle: b.load(at(bundle), element, count) for bundle in dict.fromkeys(bundles)
            }
            return [loaded[bundle] for bundle in bundles]

        whole, rest = divmod(nbytes, 4)
        if not whole:
            parts = [b.convert("zext", part, "i32") for part in loads(0, f"i{8 * rest}", 1)]
            return 0, [b.joined(parts, self.lanes)]
        if word.number >= whole:
            last = b.joined(loads(nbytes - 4, "i32", 1), self.lanes)
            return whole, [b.op("lshr", last, WORD - 8 * rest)]
        size = min(max(self.target.vector_bytes // 8, 4), 1 << whole.bit_length() - 1)
        if (first := word.number // size * size) + size > whole:
            size = 1 << (whole - first - 1).bit_length()
            first = whole - size
        windows = loads(4 * first, "i32", size)
        return first, transposed(b, [b.joined(windows[n::size], self.lanes) for n in range(size)])

    def group_of(self, column: str) -> str:
        groups = self.walk.extra(GROUPS, Word.GROUPS_FIRST)
        return self.walk.operands.number(self.b.advance(groups, self.b.scalar("mul", column, 4)))

    def _run(self, field: int, run: int) -> str:
        nbytes = self.b.scalar("mul", self.run_number(field, run), self.walk.pitch(field, "run"))
        return self.b.advance(self.rows[field], nbytes)


def transposed(b: Builder, vectors: Sequence[Vector]) -> list[Vector]:
    """Each square of as many lanes as there are vectors."""
    rows, lanes = [b.fenced(vector) for vector in vectors], vectors[0].lanes

    def exchange(span: int, lows: Sequence[int], moved: int) -> None:
        for n in range(len(rows)):
            if not n & span:
                pair = rows[n], rows[n + span]
                rows[n] = b.fenced(b.shuffle(*pair, lows))
                rows[n + span] = b.fenced(b.shuffle(*pair, [lane + moved for lane in lows]))

    done = 1
    if len(rows) >= 4:  # as the instructions that interleave do it
        exchange(2, [n // 4 * 4 + n % 4 // 2 + n % 2 * lanes for n in range(lanes)], 2)
        exchange(1, [n // 4 * 4 + n % 4 // 2 + n % 2 * lanes for n in range(lanes)], 2)
        done = 4
    while done < len(rows):
        exchange(done, [n - done + lanes if n & done else n for n in range(lanes)], done)
        done *= 2
    return rows
