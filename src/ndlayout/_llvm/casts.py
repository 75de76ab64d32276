"""Casts with NumPy's bits, and float to integer with saturation.

LLVM's own are not enough: its bfloat16 cast may flush subnormals, and its double to half and
saturating casts become one scalar call or branch for each lane.
"""

import numpy as np

from .._dtypes import DType, name_of
from .._expr import Expr
from . import neon, ptx
from .ir import Builder, Vector, like
from .narrow import FORMATS, narrowed, widened
from .target import Target

_ELEMENTS = {"float32": "float", "float64": "double"}


def element_of(dtype: DType) -> str:
    """How a register holds the dtype. bool is a byte, and narrow floats are their bits."""
    return _ELEMENTS.get(name_of(dtype)) or f"i{8 * dtype.itemsize}"


def cast(b: Builder, x: Vector, source: DType, to: DType, target: Target) -> Vector:
    if source.kind == "b":
        x = b.bytes_of(b.truth(x))
    elif name_of(source) == "bfloat16" and not x.is_float:
        x = b.convert("bitcast", b.op("shl", b.convert("zext", x, "i32"), 16), "float")
    elif name_of(source) in FORMATS:
        x = widened(b, x, FORMATS[name_of(source)], target)

    if to.kind == "b":
        return b.truth(x)
    if to.kind in "iu":
        if x.is_float:
            return _saturated(b, x, to, target)
        if (x.bits, to.itemsize) == (
            64,
            4,
        ):  # one shuffle for two registers, where trunc takes five
            return b.shuffle(b.reinterpret(x, "i32"), None, range(0, 2 * x.lanes, 2))
        widen = "sext" if source.kind == "i" else "zext"
        return b.convert("trunc" if x.bits > 8 * to.itemsize else widen, x, element_of(to))

    if not x.is_float:
        signed = source.kind == "i"
        # Rounding twice could break a tie the wrong way. (The others overflow before that matters.)
        exact = name_of(to) == "bfloat16" and x.bits > 16
        if exact and x.bits == 64:
            x = _to_53_bits(b, x, signed)
        x = int_to_float(b, x, signed, "double" if exact or to.itemsize == 8 else "float")
    if to.itemsize > 2:
        return b.convert("fpext" if to.itemsize == 8 else "fptrunc", x, element_of(to))
    x = _round_to_odd(b, x) if x.bits == 64 else x
    if ptx.rounds_pairs(name_of(to), target):
        return b.convert("trunc", ptx.rounded_pair(b, name_of(to), x, like(x, 0)), "i16")
    return (
        narrowed(b, x, FORMATS[name_of(to)], target) if name_of(to) in FORMATS else _to_bfloat(b, x)
    )


def as_stored(b: Builder, x: Vector, dtype: DType) -> Vector:
    """From however an operation has left a value, to the element that memory holds."""
    if x.is_float and dtype.itemsize == 2:
        return _high_halves(b, b.bits_of(x))
    return b.bytes_of(x)


def rounded_like_bfloat(b: Builder, x: Vector) -> Vector:
    """For a result of arithmetic on bfloat16: if it is NaN, its low half is zero, and it stays."""
    return b.convert("bitcast", b.op("and", _round_low_half(b, b.bits_of(x)), -(1 << 16)), "float")


def _round_low_half(b: Builder, bits: Vector) -> Vector:
    return b.op("add", b.op("add", bits, 0x7FFF), b.op("and", b.op("lshr", bits, 16), 1))


def _to_53_bits(b: Builder, x: Vector, signed: bool) -> Vector:
    """Folds the low bits of a large integer into one, so that a double holds it exactly."""
    large = b.compare("ugt", b.op("add", x, 2**52 if signed else 0), 2**53)
    sticky = b.op("add", b.op("and", x, 0x7FF), 0x7FF)
    return b.select(large, b.op("and", b.op("or", x, sticky), ~0x7FF), x)


def int_to_float(b: Builder, x: Vector, signed: bool, element: str) -> Vector:
    if x.bits < 32:  # every CPU converts signed 32-bit lanes
        x, signed = b.convert("sext" if signed else "zext", x, "i32"), True
    return b.convert("sitofp" if signed else "uitofp", x, element)


def _saturated(b: Builder, x: Vector, to: DType, target: Target) -> Vector:
    limits = np.iinfo(to)
    if target.is_arm:  # its conversions saturate, and make 0 of NaN
        wide = Vector("", f"i{max(x.bits, limits.bits)}", x.lanes)
        sign = "s" if limits.min or wide.bits > limits.bits else "u"
        return neon.narrowed(b, b.native(f"fpto{sign}i.sat.{wide.suffix}.{x.suffix}", wide, x), to)
    if limits.min or not target.is_x86:  # x86's maximum makes 0 of NaN
        x = b.select(b.compare("ord", x, x), x, 0.0)
    x = b.select(b.compare("ogt", x, limits.min), x, limits.min)
    if limits.bits <= 16:
        x = b.select(b.compare("olt", x, limits.max), x, limits.max)
        return b.convert("trunc", b.convert("fptosi", x, "i32"), element_of(to))
    # The largest integer may be no float, but the power of two after it is.
    whole = b.convert("fptosi" if limits.min else "fptoui", x, element_of(to))
    return b.select(b.compare("olt", x, float(limits.max + 1)), whole, limits.max)


def rounded(b: Builder, node: Expr, x: Vector, offset: Vector | None, target: Target) -> Vector:
    """See Expr's "round"."""
    if target.is_arm:  # each step saturates, so only NaN needs a maximum beforehand
        whole = neon.nearest(b, b.intrinsic("maximumnum", x, like(x, -(2.0**31))))
        if offset:
            whole = b.intrinsic("sadd.sat", whole, b.convert("fptosi", offset, "i32"))
        whole, sign = neon.narrowed(b, whole, node.dtype), "s" if node.dtype.kind == "i" else "u"
        whole = b.intrinsic(f"{sign}max", whole, like(whole, node.value[0]))
        return b.intrinsic(f"{sign}min", whole, like(whole, node.value[1]))
    low, high = (like(x, limit) for limit in node.value)
    if offset:
        low, high = (b.op("fsub", limit, offset) for limit in (low, high))
    x = b.select(b.compare("ogt", x, low), x, low)
    x = b.select(b.compare("olt", x, high), x, high)
    x = b.op("fadd", x, 1.5 * 2**23)  # rounds to even, and leaves the integer in the low bits
    x = b.op("fadd", x, offset) if offset else x
    return b.convert("trunc", b.bits_of(x), element_of(node.dtype))


def _to_bfloat(b: Builder, x: Vector) -> Vector:
    bits = b.bits_of(x)
    quiet = b.op("or", b.op("and", bits, 0x80000000), 0x7FC00000)
    chosen = b.select(b.compare("uno", x, x), quiet, _round_low_half(b, bits))
    return _high_halves(b, chosen)


def _high_halves(b: Builder, x: Vector) -> Vector:
    if x.lanes >= 32:  # with AVX-512, one shuffle serves two registers
        return b.shuffle(b.reinterpret(x, "i16"), None, range(1, 2 * x.lanes, 2))
    return b.convert("trunc", b.op("lshr", x, 16), "i16")


def _round_to_odd(b: Builder, x: Vector) -> Vector:
    """To float32, keeping in its last bit that something was lost, so that ties stay true."""
    near = b.convert("fptrunc", x, "float")
    back, size = b.intrinsic("fabs", b.convert("fpext", near, "double")), b.intrinsic("fabs", x)
    truncated = b.op("add", b.bits_of(near), b.convert("sext", b.compare("ogt", back, size), "i32"))
    sticky = b.convert("zext", b.compare("one", back, size), "i32")
    return b.convert("bitcast", b.op("or", truncated, sticky), "float")
