"""Casts between float32 and the floats with another exponent: float16, and all narrower ones."""

from typing import NamedTuple

from .ir import Builder, Vector, like
from .target import Target


class Format(NamedTuple):
    width: int
    fraction_bits: int
    bias: int
    overflow: int  # the pattern for too large a number: infinity, else NaN, else the largest
    nan: int  # 0 if there is none; if it is the sign bit alone, there is no -0.0

    @property
    def sign(self) -> int:
        return 1 << self.width - 1


_HALF, _EXPONENT = Format(16, 10, 15, 0x7C00, 0x7E00), Format(8, 0, 127, 0xFF, 0xFF)
FORMATS = {
    "float16": _HALF,
    "float8_e4m3fn": Format(8, 3, 7, 0x7F, 0x7F),
    "float8_e5m2": Format(8, 2, 15, 0x7C, 0x7E),
    "float8_e4m3fnuz": Format(8, 3, 8, 0x80, 0x80),
    "float8_e5m2fnuz": Format(8, 2, 16, 0x80, 0x80),
    "float8_e4m3b11fnuz": Format(8, 3, 11, 0x80, 0x80),
    "float8_e8m0fnu": _EXPONENT,
    "float6_e2m3fn": Format(6, 3, 1, 0x1F, 0),
    "float6_e3m2fn": Format(6, 2, 3, 0x1F, 0),
    "float4_e2m1fn": Format(4, 1, 1, 0x7, 0),
}


def narrowed(b: Builder, x: Vector, to: Format, target: Target) -> Vector:
    """The bits of a float32 in that format, rounded to nearest even, as ml_dtypes gives them."""
    if to is _HALF and target.converts_half:
        return b.bits_of(b.convert("fptrunc", x, "half"))
    if to is _EXPONENT:  # ties go up
        nearest = b.op("lshr", b.op("add", b.bits_of(x), 1 << 22), 23)
        nearest = b.select(
            b.compare("olt", x, 1.5 * 2.0**-127),
            0,
            b.intrinsic("umin", nearest, like(nearest, 255)),
        )
        return b.convert("trunc", b.select(b.compare("ogt", x, 0.0), nearest, 255), "i8")
    size, dropped = b.intrinsic("fabs", x), 23 - to.fraction_bits
    bits = b.bits_of(size)
    # Adding this power of two leaves a subnormal's rounded significand in the low bits.
    magic = 1 - to.bias + dropped
    subnormal = b.op("sub", b.bits_of(b.op("fadd", size, 2.0**magic)), magic + 127 << 23)
    odd = b.op("and", b.op("lshr", bits, dropped), 1)
    rebiased = b.op("sub", bits, (127 - to.bias << 23) - (1 << dropped - 1) + 1)
    normal = b.op("lshr", b.op("add", rebiased, odd), dropped)
    normal = b.intrinsic("umin", normal, like(normal, to.overflow))
    result = b.select(b.compare("olt", size, 2.0 ** (1 - to.bias)), subnormal, normal)
    sign = b.op("and", b.op("lshr", b.bits_of(x), 32 - to.width), to.sign)
    if to.nan == to.sign:
        sign = b.select(b.truth(result), sign, 0)
    if not to.nan:  # NaN gives the zero of the other sign
        result = b.select(b.compare("uno", x, x), to.sign, result)
    elif to.nan != to.overflow:
        result = b.select(b.compare("uno", x, x), to.nan, result)
    result = b.op("or" if to.nan else "xor", result, sign)
    return b.convert("trunc", result, f"i{max(to.width, 8)}")


def widened(b: Builder, x: Vector, fmt: Format, target: Target) -> Vector:
    """The float32 that these bits stand for."""
    if fmt is _HALF:
        return _from_half(b, x, target)
    if fmt is _EXPONENT:
        bits = b.op("shl", b.convert("zext", x, "i32"), 23)
        ends = b.compare("ule", b.op("add", x, 1), 1)  # 2^-127 is subnormal, and 255 is NaN
        return b.convert("bitcast", b.select(ends, b.op("or", bits, 1 << 22), bits), "float")
    # By way of float16, whose fields have room for those of the others.
    wide = b.convert("zext", x, "i16")
    size, shift = b.op("and", wide, fmt.sign - 1), _HALF.fraction_bits - fmt.fraction_bits
    half, scale = b.op("shl", size, shift), 2.0 ** (_HALF.bias - fmt.bias)
    if (fmt.overflow << shift) > _HALF.overflow:  # its last exponent would mean infinity there
        halved = b.op("sub", half, 1 << _HALF.fraction_bits)
        half, scale = (
            b.select(b.compare("ult", half, 0x800), b.op("lshr", half, 1), halved),
            2 * scale,
        )
    if fmt.nan == fmt.sign:
        half = b.select(b.compare("eq", wide, fmt.nan), _HALF.nan, half)
    elif fmt.nan:
        half = b.select(b.compare("sgt", size, min(fmt.overflow, fmt.nan - 1)), _HALF.nan, half)
    sign = b.op("and", b.op("shl", wide, 16 - fmt.width), -0x8000)
    value = _from_half(b, b.op("or", half, sign), target)
    return b.op("fmul", value, scale) if scale != 1 else value


def _from_half(b: Builder, x: Vector, target: Target) -> Vector:
    if target.converts_half:
        return b.convert("fpext", b.convert("bitcast", x, "half"), "float")
    wide = b.convert("zext", x, "i32")
    size = b.op("and", wide, 0x7FFF)
    shifted = b.op("shl", size, 13)
    subnormal = b.bits_of(b.op("fmul", b.convert("sitofp", size, "float"), 2.0**-24))
    bits = b.select(b.compare("slt", size, 0x400), subnormal, b.op("add", shifted, 112 << 23))
    bits = b.select(b.compare("sge", size, 0x7C00), b.op("or", shifted, 0x7F800000), bits)
    sign = b.op("shl", b.op("and", wide, 0x8000), 16)
    return b.convert("bitcast", b.op("or", bits, sign), "float")
