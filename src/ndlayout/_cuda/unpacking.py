"""One thread unpacks one period of one row."""

from collections.abc import Callable

import numpy as np

from .._expr import Expr, Op
from .._llvm.elementary import negated
from .._llvm.ir import Vector, constant
from .._llvm.periods import PeriodEmitter, is_converted
from .._lower.bits import WORD, FieldWord
from .kernel import GLOBAL, Kernel, loaded
from .spec import VECTOR_BYTES, ProductSpec

_MANTISSA, _BIAS = 23, 127


class Unpacker(PeriodEmitter):
    def __init__(
        self,
        kernel: Kernel[ProductSpec],
        first_field: int,
        matrix: str,
        row: str,
        number: str,
        columns: int,
        group_of: Callable[[str], str],
    ) -> None:
        spec = kernel.spec
        super().__init__(kernel.b, kernel.target, 1, spec.period, spec.fields, number, columns)
        self.kernel, self.first_field, self.matrix, self.row = kernel, first_field, matrix, row
        self._group_of, self._runs = group_of, dict[tuple[int, int], list[Vector]]()

    def group_of(self, column: str) -> str:
        return self._group_of(column)

    def computed(self, node: Expr) -> Vector:
        b = self.b
        if is_converted(node) and (value := self._without_conversion(node.args[0])):
            return value
        if node.op == Op.LOOKUP:
            return self.kernel.computed(node, [self.integer(node.args[0])])
        if node.op in ("add", "subtract") and node.dtype == np.float32:
            product, term = node.args[0], self.value(node.args[1])
            if product.op == "multiply":
                term = term if node.op == "add" else negated(b, term)
                return b.intrinsic("fma", *map(self.value, product.args), term)
        return super().computed(node)

    def _without_conversion(self, node: Expr) -> Vector | None:
        """A code is masked into a float's mantissa, as near as can be to where it lies already."""
        zero = 0
        if node.op == "subtract" and node.dtype == np.int32 and node.args[1].op == Op.CONST:
            node, zero = node.args[0], node.args[1].value
        bits = self.provenance.of(node)
        if bits.mask >> WORD - 1 and node.dtype.kind == "i":
            middle = 1 << bits.signed_width - 1
            bits = bits.wrapped(bits.signed_width, False)
            bits, zero = bits._replace(flips=bits.flips ^ middle), zero + middle
        if bits.mask > 255 or zero > 255:
            return None
        left = bits.sources[0][1] % 16 if bits.sources[0] else 0
        b, exponent = self.b, _MANTISSA - left
        # An instruction takes one constant. With this one in a register, one does both steps.
        nothing = b.splat(b.scalar("lshr", self.kernel.parameter("tiles"), WORD), "i32", 1)
        power = b.op("add", nothing, (_BIAS + exponent << _MANTISSA) + (bits.flips << left))
        word = b.op("xor", self.gathered(bits._replace(flips=0).shifted(left)), power)
        return b.op("fsub", b.reinterpret(word, "float"), 2.0**exponent + zero)

    def word(self, word: FieldWord) -> Vector:
        b, key, phases = self.b, word[:2], self.accesses[word.field].phases
        if key not in self._runs:
            self._runs[key] = self._run(*key)
        if not any(phases):
            return self._runs[key][word.number]
        place = b.scalar("mul", b.scalar("urem", self.row, len(phases)), 8)
        shifts = b.scalar("lshr", int.from_bytes(bytes(phases), "little"), place)
        shift = b.splat(b.scalar("and", shifts, WORD - 1), "i32", 1)
        return b.op("lshr", self._runs[key][word.number], shift)

    def _run(self, field: int, run: int) -> list[Vector]:
        """Its words. They come in aligned vectors, which cannot reach into another page."""
        b, kernel, operand = self.b, self.kernel, self.first_field + field
        bundle = b.scalar("udiv", self.row, len(self.accesses[field].phases))
        start = kernel.parameter("operand", operand)
        for loop, index in enumerate([self.matrix, bundle, self.run_number(field, run)]):
            start = b.scalar("add", start, b.scalar("mul", index, kernel.stride(operand, loop)))
        nbytes, alignment = self.run_bytes(field, run), kernel.spec.accesses[operand].alignment or 1
        size = min(1 << (nbytes - 1).bit_length(), VECTOR_BYTES)

        def vector(address: str, more: int) -> list[Vector]:
            pointer = b.pure(f"inttoptr i64 {address} to {GLOBAL}")
            pointer = b.pure(f"getelementptr i8, {GLOBAL} {pointer}, i64 {more}")
            words = b.convert(
                "zext", loaded(b, f"{GLOBAL} {pointer}, align {size}", size, 1), "i32"
            )
            return [b.shuffle(words, None, [lane]) for lane in range(words.lanes)]

        if alignment >= size:
            return [word for at in range(0, nbytes, size) for word in vector(start, at)]
        size = max(size, 4)
        first = b.scalar("and", start, -size)
        words = [word for at in range(0, nbytes, size) for word in vector(first, at)]
        if nbytes + size - alignment > 4 * len(words):
            words += vector(b.scalar("and", b.scalar("add", start, nbytes - 1), -size), 0)
        words += [constant("i32", [0])] * 4
        for step in 8, 4:
            if alignment <= step < size:
                skips = kernel.b.mask(b.scalar("icmp ne", b.scalar("and", start, step), 0))
                words = [b.select(skips, *pair) for pair in zip(words[step // 4 :], words)]
        if alignment >= 4:
            return words
        shift = b.splat(b.scalar("shl", start, 3), "i32", 1)
        return [b.intrinsic("fshr", high, low, shift) for high, low in zip(words[1:], words)]
