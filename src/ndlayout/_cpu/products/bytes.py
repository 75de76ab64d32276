"""Each CPU's instructions on the four bytes of a word: dot products, tables and tests."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..._llvm.ir import Builder, Vector, constant, like
from ..._llvm.target import Target
from .spec import TOP_DIGIT, shift_of

_X86 = {
    "pairs": ("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"),
    "widen": ("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512"),
    "table": ("ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512"),
    "sign": ("ssse3.psign.b.128", "avx2.psign.b", ""),
    "quads": tuple(f"avx512.vpdpbusd.{bits}" for bits in (128, 256, 512)),
}
_ARM = {"table": "tbl1.v16i8", "quads": "sdot.v4i32.v16i8"}


class Sum(NamedTuple):
    wide: Vector | None
    narrow: Vector | None = None  # in 16 bits, for as long as that cannot overflow
    steps: int = 0


class Dots:
    """Of codes up to `top`, and digits."""

    def __init__(self, b: Builder, top: int, target: Target) -> None:
        self.b, self.target, self.is_signed = b, target, shift_of(top, target) > 0
        self.most_steps = 32767 // (min(top, 128) * TOP_DIGIT * target.byte_terms)

    def add(self, total: Sum, codes: Vector, digits: Vector) -> Sum:
        b, target = self.b, self.target
        x, y = b.reinterpret(codes, "i8"), b.reinterpret(digits, "i8")
        if target.byte_terms == 4:
            return Sum(_native(b, "quads", "i32", target, total.wide or like(codes, 0), x, y))
        if target.byte_terms == 1:
            products = b.op("mul", b.convert("sext", x, "i16"), b.convert("sext", y, "i16"))
        else:
            if self.is_signed:  # the instruction wants one side unsigned
                x, y = b.intrinsic("smax", x, b.op("sub", like(x, 0), x)), self._with_sign(y, x)
            products = _native(b, "pairs", "i16", target, x, y)
        # Fenced, or LLVM would put off the additions and spill their terms.
        narrow = b.fenced(b.op("add", total.narrow, products)) if total.narrow else products
        total = Sum(total.wide, narrow, total.steps + 1)
        return Sum(self.result(total)) if total.steps == self.most_steps else total

    def in_step(self, totals: list[Sum]) -> list[Sum]:
        """Nothing that follows starts before these are there. Otherwise LLVM finishes one sum after
        the other, and spills what they share.
        """
        b, size = self.b, self.target.vector_bytes
        parts = [_registers(b, total.narrow or self.result(total), size) for total in totals]
        flat = [register for registers in parts for register in registers]
        kind, letter = (
            f"{{{', '.join([v.type for v in flat])}}}",
            "v" if self.target.is_x86 else "w",
        )
        rules = ",".join([f"={letter}"] * len(flat) + list(map(str, range(len(flat)))))
        tied = b.fresh(f'call {kind} asm sideeffect "", "{rules}"({", ".join(map(str, flat))})')
        names = (b.pure(f"extractvalue {kind} {tied}, {n}") for n in range(len(flat)))
        results = []
        for total, registers in zip(totals, parts):
            lanes = len(registers) * registers[0].lanes
            whole = b.joined([v._replace(name=next(names)) for v in registers], lanes)
            results.append(total._replace(narrow=whole) if total.narrow else Sum(whole))
        return results

    def result(self, total: Sum) -> Vector:
        b, (wide, narrow, _) = self.b, total
        if narrow and self.target.is_x86:
            narrow = _native(b, "widen", "i32", self.target, narrow, like(narrow, 1))
        elif narrow:
            narrow = b.convert("sext", narrow, "i32")
            for _ in range(2):
                halves = (b.shuffle(narrow, None, range(n, narrow.lanes, 2)) for n in range(2))
                narrow = b.op("add", *halves)
        result = b.op("add", wide, narrow) if wide and narrow else wide or narrow
        assert result
        return result

    def _with_sign(self, y: Vector, x: Vector) -> Vector:
        b = self.b
        if self.target.vector_bytes < 64:
            return _native(b, "sign", "i8", self.target, y, x)
        return b.select(b.compare("slt", x, 0), b.op("sub", like(y, 0), y), y)


def looked_up(b: Builder, indices: Vector, table: Sequence[int], target: Target) -> Vector:
    entries = constant("i8", [*table] * (indices.lanes // 4))
    values = _native(b, "table", "i8", target, entries, b.reinterpret(indices, "i8"))
    return b.reinterpret(values, "i32")


def bit_for_each_byte(b: Builder, words: Vector, sources: Mapping[int, int]) -> Vector:
    """`sources` has, for one bit of each byte, the bit that goes there. Testing the four at once
    takes fewer steps than shifting each.
    """
    order = [4 * lane + bit // 8 for lane in range(words.lanes) for bit in sources.values()]
    tested, marks = (
        constant("i8", [1 << bit % 8 for bit in bits] * words.lanes)
        for bits in (sources.values(), sources)
    )
    chosen = b.op("and", b.shuffle(b.reinterpret(words, "i8"), None, order), tested)
    return b.reinterpret(b.select(b.compare("eq", chosen, tested), marks, 0), "i32")


def _native(b: Builder, job: str, element: str, target: Target, *args: Vector) -> Vector:
    """One register at a time."""
    size = target.vector_bytes
    name = f"x86.{_X86[job][size // 32]}" if target.is_x86 else f"aarch64.neon.{_ARM[job]}"
    model = Vector("", element, 8 * size // Vector("", element, 1).bits)
    parts = [b.native(name, model, *each) for each in zip(*[_registers(b, x, size) for x in args])]
    return b.joined(parts, len(parts) * model.lanes)


def _registers(b: Builder, x: Vector, size: int) -> list[Vector]:
    lanes = 8 * size // x.bits
    return [b.shuffle(x, None, range(n, n + lanes)) for n in range(0, x.lanes, lanes)]
