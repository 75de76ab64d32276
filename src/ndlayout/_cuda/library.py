"""What a CPU's kernels leave to the C library, which a GPU lacks: fmod, and sin of huge numbers."""

from collections.abc import Callable
from functools import cache

from .._llvm.elementary import in_quadrant, multiply_add, negated
from .._llvm.ir import Builder, Vector, like

_HALF_PI = 1.5707963267948966, 6.123233995736766e-17
_LEAP = 48  # the bits of a quotient that one step of fmod finds
_LEAPS = 2100 // _LEAP + 1  # from the least double to the greatest
_HIGHEST = 1023 - 52  # the exponent of a double's last bit


class DeviceBuilder(Builder):
    """Its vectors have one lane."""

    def __init__(self) -> None:
        super().__init__()
        self.library: set[str] = set()

    def or_library(self, usual: Vector, hard: Vector, function: str, *args: Vector) -> Vector:
        self.library.add(function)
        result = self.variable(usual)
        with self.when(self.condition(hard), rare=True):
            wide = ", ".join(str(self.convert("fpext", arg, "double")) for arg in args)
            exact = Vector(
                self.fresh(f"call <1 x double> @ndlayout_{function}({wide})"), "double", 1
            )
            self.put(result, self.convert("fptrunc", exact, usual.element))
        return self.get(result)

    def convert(self, op: str, a: Vector, element: str) -> Vector:
        """LLVM would store part of a float's bits straight from its register. NVIDIA's assembler
        takes that for a conversion of its value, unless a move comes between.
        """
        result = super().convert(op, a, element)
        if op != "bitcast" or not a.is_float or result.is_float:
            return result
        kind = {16: "h", 32: "r", 64: "l"}[a.bits]
        move = f'asm "mov.b{a.bits} $0, $1;", "={kind},{kind}"({element} {self.lane(result)})'
        word = self.pure(f"call {element} {move} memory(none)")
        return result._replace(
            name=self.pure(f"insertelement {result.type} poison, {element} {word}, i32 0")
        )

    def mask(self, condition: str) -> Vector:
        return Vector(self.pure(f"insertelement <1 x i1> poison, i1 {condition}, i32 0"), "i1", 1)

    def where(self, condition: str, value: Vector, otherwise: Vector | float) -> Vector:
        return value if condition == "true" else self.select(self.mask(condition), value, otherwise)

    def condition(self, mask: Vector) -> str:
        return self.pure(f"extractelement {mask}, i32 0")


def definition(function: str) -> tuple[str, Builder, Vector]:
    """Its signature, its body and its result."""
    b, (emit, count) = Builder(), _FUNCTIONS[function]
    args = [Vector(f"%x{number}", "double", 1) for number in range(count)]
    signature = f"internal <1 x double> @ndlayout_{function}({', '.join(map(str, args))}) noinline"
    return signature, b, emit(b, *args)


def _fmod(b: Builder, x: Vector, y: Vector) -> Vector:
    """Long division. The divisor is scaled up, then down again; with FMA no step rounds."""
    size, least = (b.intrinsic("fabs", value) for value in (x, y))
    rest, unit = b.variable(size), b.variable(least)
    with b.loop(0, _LEAPS):
        larger = b.op("fmul", now := b.get(unit), 2.0**_LEAP)
        b.put(unit, b.select(b.compare("olt", larger, size), larger, now))
    with b.loop(0, _LEAPS):
        left, now = b.get(rest), b.get(unit)
        count = b.intrinsic("floor", b.op("fdiv", left, now))
        less = b.intrinsic("fma", negated(b, count), now, left)
        less = b.select(b.compare("olt", less, 0.0), b.op("fadd", less, now), less)
        b.put(rest, b.select(b.compare("olt", left, now), left, less))
        b.put(unit, b.select(b.compare("ogt", now, least), b.op("fmul", now, 2.0**-_LEAP), now))
    return b.intrinsic("copysign", b.get(rest), x)


def _sine(b: Builder, x: Vector, quarter_turns: int) -> Vector:
    """Payne and Hanek's reduction: of 2/pi, only 192 bits matter to any one exponent."""
    bits = b.bits_of(b.intrinsic("fabs", x))
    digits = b.op("or", b.op("and", bits, (1 << 52) - 1), 1 << 52)
    skipped = b.op("sub", like(bits, _HIGHEST + 1075), b.op("lshr", bits, 52))
    words = [like(bits, 0)] * 4
    for first in range(16):
        starts_here = b.compare("eq", b.op("lshr", skipped, 6), first)
        window = (_two_over_pi() >> 64 * (first + n) & (1 << 64) - 1 for n in range(4))
        words = [b.select(starts_here, new, old) for new, old in zip(window, words)]
    product, carry = [], like(b.convert("zext", bits, "i128"), 0)
    for low, high in zip(words, words[1:]):  # noqa: RUF007
        word = b.convert("zext", b.intrinsic("fshr", high, low, skipped), "i128")
        total = b.op("add", b.op("mul", word, b.convert("zext", digits, "i128")), carry)
        product.append(b.convert("trunc", total, "i64"))
        carry = b.op("lshr", total, 64)

    # The top two bits count quarter turns, and the rest is a signed fraction of one.
    quadrant = b.op("lshr", b.op("add", product[2], 1 << 61), 62)
    low, high = (b.intrinsic("fshl", product[n + 1], product[n], like(bits, 2)) for n in (0, 1))
    sign = b.op("ashr", high, 63)
    low, high = (b.op("xor", half, sign) for half in (low, high))
    head, middle, tail = (
        b.convert("uitofp", part, "double")
        for part in (b.op("and", high, -0x800), b.op("and", high, 0x7FF), low)
    )
    near, far = (part * 2.0**-64 for part in _HALF_PI)
    rest = multiply_add(b, multiply_add(b, tail, 2.0**-64, middle), near, b.op("fmul", head, far))
    r = multiply_add(b, head, near, rest)
    y = in_quadrant(
        b, b.select(b.truth(sign), negated(b, r), r), b.op("add", quadrant, quarter_turns)
    )
    if not quarter_turns:
        y = b.select(b.compare("olt", x, 0.0), negated(b, y), y)
    return b.op("fadd", y, b.op("fsub", x, x))  # NaN for an infinity


@cache
def _two_over_pi() -> int:
    """Down to the last bit that the greatest double needs. Machin's formula gives pi."""
    bits = _HIGHEST + 190
    one = 1 << bits + 64

    def arctangent(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    return (2 * one << bits) // (16 * arctangent(5) - 4 * arctangent(239))


_FUNCTIONS: dict[str, tuple[Callable[..., Vector], int]] = {
    "fmod": (_fmod, 2),
    "sin": (lambda b, x: _sine(b, x, 0), 1),
    "cos": (lambda b, x: _sine(b, x, 1), 1),
}
