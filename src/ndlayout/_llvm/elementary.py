"""exp, log, tanh, sin and their kin, within 4 ULP, on whole vectors.

LLVM would call the C library once for each lane. Each function here reduces its argument to a
short interval and sums a series there. The error bounds hold with and without FMA.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .ir import Builder, Vector, like

_ONE = 1 << 208  # the unit of these fixed-point numbers
_LN2 = 693147180559945309417232121458176568075500134360255254 * _ONE // 10**54
_HALF_PI = 1570796326794896619231321691639751442098584699687552910487472296 * _ONE // 10**63


class Precision(NamedTuple):
    """A float format, and how many terms of each series it needs."""

    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    sin_terms: int

    @property
    def whole(self) -> float:
        """Added to a small number, it leaves no bit for a fraction."""
        return 1.5 * 2.0**self.fraction_bits


SINGLE = Precision(23, 127, exp_terms=7, log_terms=4, sin_terms=4)
DOUBLE = Precision(52, 1023, exp_terms=13, log_terms=10, sin_terms=8)
# A minimax fit, which needs one term less than the series.
_SINGLE_EXP = 1, 1, 0.499999934, 0.166665206, 0.0416683881, 0.00836871698, 0.00138145986


def precision_of(x: Vector) -> Precision:
    return SINGLE if x.bits == 32 else DOUBLE


def exp(b: Builder, x: Vector, tail: Vector | None = None, avx512: bool = False) -> Vector:
    """e to the power of `x + tail`, where `tail` is far below `x`'s last digit."""
    p = precision_of(x)
    if avx512 and x.lanes * x.bits in (512, 1024, 2048):
        # Lanes that underflow are set aside, because subnormal arithmetic is slow.
        vanishes = b.compare("olt", x, -(p.bias + p.fraction_bits + 0.5) * math.log(2))
        x = b.select(vanishes, 0.0, at_most(b, x, (p.bias + 2) * math.log(2)))
        count, _, r = _multiples_of_ln2(b, x)
        return b.select(vanishes, 0.0, _scaled(b, _near_exp(b, r, tail, 1), count))

    # The series is lowered and 2^n raised, so that 2^n is normal, or zero where the result is.
    shift = p.fraction_bits + 2 | 1
    lowest, offset = -(p.bias + shift) * math.log(2), p.whole + p.bias + shift
    x = b.select(b.compare("olt", x, lowest), lowest, x)
    _, biased, r = _multiples_of_ln2(b, x, p.bias + shift)
    y = _near_exp(b, r, tail, 2.0**-shift)
    usual, highest = b.op("fmul", y, _power_of_two(b, biased)), offset + p.bias - shift

    def in_two_steps() -> list[Vector]:
        lowered = b.op("fmul", y, _power_of_two(b, b.op("fsub", biased, 2.0 * shift)))
        overflows = b.compare("ogt", biased, offset + p.bias + 1)
        huge = b.select(overflows, math.inf, b.op("fmul", lowered, 4.0**shift))
        return [b.select(b.compare("ogt", biased, highest), huge, usual)]

    # As integers, since a NaN would hide its neighbour.
    top = b.bits_of(biased)
    while top.lanes * top.bits > 256 and not top.lanes % 2:
        top = b.intrinsic("smax", *_halves(b, top))
    is_huge = b.compare("sgt", top, b.bits_of(b.shuffle(like(x, highest), None, range(top.lanes))))
    return b.mended(b.reduced("or", is_huge), [usual], in_two_steps)[0]


def _halves(b: Builder, x: Vector) -> list[Vector]:
    return [b.shuffle(x, None, range(n, n + x.lanes // 2)) for n in (0, x.lanes // 2)]


def _near_exp(b: Builder, r: Vector, tail: Vector | None, factor: float) -> Vector:
    """`factor * e^(r + tail)`, for an `r` of at most half of log(2)."""
    p = precision_of(r)
    taylor = [1 / math.factorial(k) for k in range(p.exp_terms + 1)]
    series = [factor * term for term in (_SINGLE_EXP if p is SINGLE else taylor)]
    return polynomial(b, b.op("fadd", r, tail) if tail else r, series)


def _scaled(b: Builder, x: Vector, count: Vector) -> Vector:
    """`x * 2^count`, for which AVX-512 has an instruction."""
    if x.lanes * x.bits > 512:
        low, high = (_scaled(b, *each) for each in zip(_halves(b, x), _halves(b, count)))
        return b.shuffle(low, high, range(x.lanes))
    name = f"llvm.x86.avx512.mask.scalef.p{'s' if x.bits == 32 else 'd'}.512"
    args = [(x.type, v.name) for v in (x, count, x)]
    every_lane, usual_rounding = (f"i{x.lanes}", "-1"), ("i32", "4")
    return x._replace(name=b.pure(b.call_text(x.type, name, *args, every_lane, usual_rounding)))


def expm1(b: Builder, x: Vector) -> Vector:
    p = precision_of(x)
    highest = (p.bias + 1.4) * math.log(2)
    clamped = at_most(b, b.select(b.compare("olt", x, -40.0), -40.0, x), highest)
    _, biased, r = _multiples_of_ln2(b, clamped, p.bias - 1)
    series = [1 / math.factorial(k) for k in range(2, p.exp_terms + 2)]
    rest = multiply_add(b, b.op("fmul", r, r), polynomial(b, r, series), r)
    half = _power_of_two(b, biased)  # 2^n itself can overflow
    y = b.op("fmul", multiply_add(b, half, rest, b.op("fsub", half, 0.5)), 2.0)
    return _itself_if_tiny(b, x, y)


def tanh(b: Builder, x: Vector) -> Vector:
    size = at_most(b, b.intrinsic("fabs", x), 20.0)
    grown = expm1(b, b.op("fadd", size, size))
    return b.intrinsic("copysign", b.op("fdiv", grown, b.op("fadd", grown, 2.0)), x)


def log(b: Builder, x: Vector, tail: Vector | None = None) -> Vector:
    """The logarithm of `x`, plus a small `tail`."""
    exponent, f = split_exponent(b, x)
    # With s = f / (2 + f), log(1 + f) = 2s + 2s^3/3 + ..., and 2s = f - fs.
    s = b.op("fdiv", f, b.op("fadd", f, 2.0))
    square = b.op("fmul", s, s)
    series = [2 / (2 * k + 3) for k in range(precision_of(x).log_terms)]
    rest = b.op("fmul", s, multiply_add(b, square, polynomial(b, square, series), negated(b, f)))
    high, low = ln2_parts(x)
    rest = multiply_add(b, exponent, low, b.op("fadd", rest, tail) if tail else rest)
    return with_log_limits(b, x, multiply_add(b, exponent, high, b.op("fadd", f, rest)))


def log1p(b: Builder, x: Vector) -> Vector:
    rounded = b.op("fadd", x, 1.0)
    lost = b.op("fsub", x, b.op("fsub", rounded, 1.0))
    return _itself_if_tiny(b, x, log(b, rounded, b.op("fdiv", lost, rounded)))


def sin(b: Builder, x: Vector) -> Vector:
    return _itself_if_tiny(b, x, _sine(b, x, "sin"))


def cos(b: Builder, x: Vector) -> Vector:
    return _sine(b, x, "cos")


def _sine(b: Builder, x: Vector, function: str) -> Vector:
    wide = b.convert("fpext", x, "double")
    count, biased = _nearest(b, wide, _ONE / _HALF_PI)
    # Below 2^20, `count` times 33 bits is exact.
    for part in _parts(_HALF_PI, 33, 2 if x.bits == 32 else 4):
        wide = multiply_add(b, count, -part, wide)
    r = b.convert("fptrunc", wide, x.element)
    quadrant = b.op("add", b.convert("trunc", b.bits_of(biased), f"i{x.bits}"), function == "cos")
    y = in_quadrant(b, r, quadrant)
    return b.or_library(y, b.compare("oge", b.intrinsic("fabs", x), 2.0**20), function, x)


def in_quadrant(b: Builder, r: Vector, quadrant: Vector) -> Vector:
    """The sine of so many quarter turns and `r`, which is at most half of one."""
    square, terms = b.op("fmul", r, r), precision_of(r).sin_terms
    odd = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms + 1)]
    even = [(-1) ** k / math.factorial(2 * k) for k in range(terms + 2)]
    sine = multiply_add(b, b.op("fmul", r, square), polynomial(b, square, odd), r)
    y = b.select(b.compare("ne", b.op("and", quadrant, 1), 0), polynomial(b, square, even), sine)
    return b.select(b.compare("ne", b.op("and", quadrant, 2), 0), negated(b, y), y)


def multiply_add(b: Builder, x: Vector, y: Vector | float, z: Vector | float) -> Vector:
    """`x * y + z`, rounded once where the CPU can."""
    return b.intrinsic("fmuladd", x, like(x, y), like(x, z))


def negated(b: Builder, x: Vector) -> Vector:
    return x._replace(name=b.pure(f"fneg {x}"))


def at_most(b: Builder, x: Vector, limit: float) -> Vector:
    """NaN stays NaN."""
    return b.select(b.compare("ogt", x, limit), limit, x)


def polynomial(b: Builder, x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term comes first."""
    total = like(x, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(b, total, x, coefficient)
    return total


def split_exponent(b: Builder, x: Vector) -> tuple[Vector, Vector]:
    """`e` and `f` such that a positive x is 2^e (1 + f), where 1 + f is as near 1 as it can be."""
    p = precision_of(x)
    subnormal = b.compare("olt", x, 2.0 ** (1 - p.bias))
    bits = b.bits_of(b.select(subnormal, b.op("fmul", x, 2.0**p.fraction_bits), x))
    root_half = (p.bias - 2 << p.fraction_bits) + int(math.sqrt(2) * 2**p.fraction_bits)
    exponent = b.op("ashr", b.op("sub", bits, root_half), p.fraction_bits)
    mantissa = b.op("sub", bits, b.op("shl", exponent, p.fraction_bits))
    exponent = b.select(subnormal, b.op("sub", exponent, p.fraction_bits), exponent)
    return (
        b.convert("sitofp", b.convert("trunc", exponent, "i32"), x.element),
        b.op("fsub", b.convert("bitcast", mantissa, x.element), 1.0),
    )


def with_log_limits(b: Builder, x: Vector, y: Vector) -> Vector:
    """`y` where `x` is positive and finite, and elsewhere what its logarithm is."""
    y = b.select(b.compare("olt", x, math.inf), y, x)
    y = b.select(b.compare("oeq", x, 0.0), -math.inf, y)
    return b.select(b.compare("olt", x, 0.0), math.nan, y)


def ln2_parts(x: Vector) -> list[float]:
    """Any exponent of `x`'s format times the first part is exact."""
    return _parts(_LN2, 15 if x.bits == 32 else 41, 2)


def _parts(value: int, bits: int, count: int) -> list[float]:
    """Floats that add up to a fixed-point `value`. All but the last have only `bits` digits."""
    parts = []
    for _ in range(count - 1):
        rest = value % (1 << value.bit_length() - bits)
        parts.append((value - rest) / _ONE)
        value = rest
    return [*parts, value / _ONE]


def _nearest(b: Builder, x: Vector, factor: float, bias: int = 0) -> tuple[Vector, Vector]:
    """The whole number nearest to `x * factor`, and a float whose low bits are that plus an even
    bias."""
    offset = precision_of(x).whole + bias
    biased = multiply_add(b, x, factor, offset)
    return b.op("fsub", biased, offset), biased


def _multiples_of_ln2(b: Builder, x: Vector, bias: int = 0) -> tuple[Vector, Vector, Vector]:
    """`n` as `_nearest` gives it, and a small `r`, such that x = n log(2) + r."""
    count, biased = _nearest(b, x, _ONE / _LN2, bias)
    for part in ln2_parts(x):
        x = multiply_add(b, count, -part, x)
    return count, biased, x


def _power_of_two(b: Builder, biased: Vector) -> Vector:
    """The float whose exponent field has the low bits of this one."""
    bits = b.op("shl", b.bits_of(biased), precision_of(biased).fraction_bits)
    return b.convert("bitcast", bits, biased.element)


def _itself_if_tiny(b: Builder, x: Vector, y: Vector) -> Vector:
    """For functions with slope 1 at zero. It keeps subnormals and the sign of zero."""
    limit = 2.0 ** -(precision_of(x).fraction_bits + 2)
    return b.select(b.compare("olt", b.intrinsic("fabs", x), limit), x, y)
