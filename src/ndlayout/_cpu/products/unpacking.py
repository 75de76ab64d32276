"""Unpacks one period of as many rows as a vector has lanes.

The rows' bytes are loaded in windows and transposed, so that a vector has the same word of each
row. From there on all lanes do the same: a column's shifts and masks are constants, and a scale is
worked out for all rows at once.
"""

import hashlib
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from ..._expr import Expr, Op
from ..._expr import walk as nodes_of
from ..._llvm import operations
from ..._llvm.casts import element_of
from ..._llvm.ir import Builder, Vector, constant, like
from ..._lower.bits import WORD, Bits, Provenance, is_word
from ..._lower.bits import Word as FieldWord
from ..._lower.codes import BYTE
from ..._lower.dot import BLOCK, BY_TABLE, GROUPS, NEVER
from ..codegen.gathers import gather
from .bytes import bit_for_each_byte, looked_up
from .spec import Word, is_signed
from .walk import Walk

_COUNTING = np.arange(16, dtype=np.float32).tobytes()  # a lookup in it needs no mask


class Unpacker:
    """Of the period's first `columns`. The others give zeros, and nothing of theirs is read."""

    def __init__(self, walk: Walk, rows: Sequence[str], period: str, columns: int) -> None:
        self.b, self.walk, self.spec, self.target = walk.b, walk, walk.spec, walk.target
        self.rows, self.period, self.columns = rows, period, columns
        self.lanes, self.provenance = walk.lanes, Provenance(walk.spec.accesses)
        self._is_tail = columns < walk.length
        self._words, self._values = dict[FieldWord, Vector](), dict[Expr, Vector]()

    def slot(self, block: int, number: int) -> Vector:
        """See `Record.slots`."""
        if not self.spec.record.digits:
            return self._of_column(BLOCK * block + number, self.spec.period.values, 1)
        codes, words = self.spec.codes, BLOCK // 4
        if number >= words:
            is_offset, group = divmod(number - words, BLOCK // codes.group)
            values = codes.offsets if is_offset else codes.scales
            return self._of_column(BLOCK * block + group * codes.group, values, codes.group)
        bits, flip = (
            codes.word(words * block + number, self.columns),
            is_signed(codes.top, self.target),
        )
        if steps := codes.steps and codes.steps[codes.order[BLOCK * block + 4 * number]]:
            done = {BYTE: self.b.reinterpret(self._gathered(bits), "i8")}
            for node in nodes_of([steps]):
                if node is not BYTE:
                    args = [done[arg] for arg in node.args]
                    done[node] = operations.compute(self.b, node, args, 4 * self.lanes, self.target)
            result = self.b.op("xor", done[steps], -128) if flip else done[steps]
            return self.b.reinterpret(result, "i32")
        if codes.table:
            table = [entry - 128 * flip for entry in codes.table]
            return looked_up(self.b, self._gathered(bits), table, self.target)
        return self._gathered(bits._replace(flips=bits.flips ^ 0x80808080 * flip))

    def _of_column(self, column: int, values: Sequence[Expr], each: int) -> Vector:
        if column >= self.columns:
            return constant("float", [0] * self.lanes)
        return self._value(values[column // each])

    # Expressions

    def _value(self, node: Expr) -> Vector:
        b, element = self.b, element_of(node.dtype)
        if node.op == Op.LOAD or (is_word(node.dtype) and not self.provenance.is_computed(node)):
            narrow = b.convert("trunc", self._integer(node), f"i{8 * node.dtype.itemsize}")
            return b.convert("bitcast", narrow, element)
        if node not in self._values:
            self._values[node] = self._computed(node)
        return self._values[node]

    def _computed(self, node: Expr) -> Vector:
        b = self.b
        if node.op == Op.CAST and node.dtype == np.float32 and is_word(node.args[0].dtype):
            if self.target.vector_bytes == 64 and self.provenance.of(node.args[0]).mask < 16:
                return self._computed(Expr(Op.LOOKUP, node.dtype, *node.args, value=_COUNTING))
            op = "uitofp" if node.args[0].dtype == np.uint32 else "sitofp"
            return b.convert(op, self._integer(node.args[0]), "float")
        if node.op == Op.LOOKUP and len(node.value) == 16 * node.dtype.itemsize:
            index = self._gathered(self.provenance.of(node.args[0]).wrapped(4, False), ignored=~15)
            return operations.compute(b, node, [index], self.lanes, self.target)
        if node.op == Op.LOOKUP:
            return self._from_memory(
                node.value, self._integer(node.args[0]), element_of(node.dtype)
            )
        return operations.compute(
            b, node, list(map(self._value, node.args)), self.lanes, self.target
        )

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

    def _integer(self, node: Expr) -> Vector:
        bits = self.provenance.of(node)
        if not bits.sources[-1] or not (spare := WORD - bits.signed_width):
            return self._gathered(bits)
        return self.b.op("ashr", self._gathered(bits.shifted(spare)), spare)

    def _gathered(self, bits: Bits, ignored: int = 0) -> Vector:
        """The `ignored` bits may be anything."""
        b, moves = self.b, dict[FieldWord | Expr, dict[int, int]]()
        for to, source in enumerate(bits.sources):
            if source:
                masks = moves.setdefault(source[0], {})
                masks[to - source[1]] = masks.get(to - source[1], 0) | 1 << to
        parts = []
        for origin, masks in moves.items():
            if isinstance(origin, Expr):
                word = b.convert("zext", b.bytes_of(self._value(origin)), "i32")
            else:
                word = self._word(origin)
            lone = {
                mask.bit_length() - 1: left for left, mask in masks.items() if mask.bit_count() == 1
            }
            if [to // 8 for to in sorted(lone)] == [0, 1, 2, 3] and self.target.byte_terms:
                parts.append(bit_for_each_byte(b, word, {to: to - lone[to] for to in sorted(lone)}))
                masks = {left: mask for left, mask in masks.items() if left not in lone.values()}
            for left, mask in masks.items():
                moved = b.op("shl" if left > 0 else "lshr", word, abs(left)) if left else word
                parts.append(moved if mask | ignored == -1 else b.op("and", moved, mask))
        flips = constant("i32", [bits.flips] * self.lanes)
        result = reduce(partial(b.op, "or"), parts) if parts else like(flips, 0)
        return b.op("xor", result, flips) if bits.flips else result

    # Memory

    def _word(self, word: FieldWord) -> Vector:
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
        count, last = len(access.phases), access.last - 1 if self._is_tail else word.run + 3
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
        items = access.run
        if self._is_tail and items > 1:
            items = min(items, access.last - word.run * items)
        nbytes, pitch = (
            access.nbytes(items),
            b.scalar("mul", self.walk.pitch(word.field, "bundle"), self.walk.spread),
        )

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

    def _run(self, field: int, run: int) -> str:
        b, walk, (items, every) = self.b, self.walk, self.spec.period.fields[field]
        if every == BY_TABLE:
            groups = walk.extra(GROUPS, Word.GROUPS_FIRST)
            first = b.advance(groups, b.scalar("mul", self.period, 4 * walk.length))
            index = walk.given.number(b.advance(first, 4 * run))
        else:
            steps = "0" if every == NEVER else b.scalar("udiv", self.period, every)
            runs = items // self.spec.accesses[field].run
            index = b.scalar("add", b.scalar("mul", steps, runs), run)
        return b.advance(self.rows[field], b.scalar("mul", index, walk.pitch(field, "run")))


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
