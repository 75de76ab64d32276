"""ONNX's QuantizeLinear and DequantizeLinear on symbolic values.

The scale and the zero point already broadcast to `x`, and have the dtype to compute in.
"""

import itertools
import operator

import numpy as np

from .._dtypes import DType, is_floating, limits_of, unpacked
from .._expr import Op
from .._layout.errors import Shape
from .._program.program import Refusal
from .arranging import concat, reshape
from .elementwise import as_value, call, constant, where
from .values import Term, Value, apply, materialised, reduce, table, unless, view

_FLOAT32 = np.dtype(np.float32)


def quantize(
    x: Term,
    scale: Value,
    zero_point: Value | None = None,
    *,
    dtype: DType,
    precision: DType | None = None,
) -> Value:
    # float32 has over twice the digits of a 16-bit float, so rounding its quotient again is exact.
    real, narrow = scale.dtype, scale.dtype if precision is None else precision
    value = call(np.divide, x.cast(narrow).cast(real), scale).cast(narrow).cast(real)
    if not is_floating(dtype):
        return rounded(value, dtype, zero_point)
    if zero_point is not None:
        value = call(np.add, value, zero_point)
    largest = _largest(dtype)
    value = call(np.maximum, value, constant(value, -largest))
    return call(np.minimum, value, constant(value, largest)).cast(dtype)


def checked_scale(value: Value, dtype: DType, operation: str) -> Value:
    """In the dtype to compute in. One can multiply by 0, but not divide."""
    value = materialised(value)
    narrow = value.cast(dtype)
    scale = narrow.cast(narrow.dtype if narrow.dtype.itemsize > 2 else _FLOAT32)
    vanishes, rule = call(np.equal, scale, constant(scale, 0)), "finite and not zero"
    if operation == "dequantize":
        vanishes = call(np.logical_and, vanishes, value)
        rule = "finite and not round to zero"
    wrong = call(np.logical_or, vanishes, call(np.logical_not, call(np.isfinite, scale)))
    message = (
        f"{operation}: a scale must be {rule} in {narrow.dtype}, but one is not; for "
        "values that are all 0 or have a NaN, write nl.where(scale > 0, scale, 1)"
    )
    return unless(wrong, Refusal(ValueError, message), narrow)


def checked_zero_point(value: Value, dtype: DType) -> Value:
    zeros = materialised(value)
    fits, kind = call(np.isfinite, zeros), "finite"
    if not is_floating(dtype):
        low, high = limits_of(dtype)
        least = call(np.maximum, call(np.rint, zeros), constant(zeros, low))
        fits = call(np.equal, zeros, call(np.minimum, least, constant(zeros, high)))
        kind = f"a whole number from {low} to {high}"
    message = f"a zero point of {dtype} must be {kind}, but one is not; round and clip it"
    return unless(call(np.logical_not, fits), Refusal(ValueError, message), zeros)


def rounded(value: Value, dtype: DType, offset: Value | None = None) -> Value:
    """`rint(value) + offset`, saturated to an integer dtype. NaN gives its least value."""
    limits = limits_of(dtype)
    if value.dtype == np.float32 and dtype.itemsize <= 2:
        offsets = [] if offset is None else [offset]
        return apply(Op.ROUND, unpacked(dtype), value, *offsets, value=limits).cast(dtype)
    value = call(np.rint, value)
    value = value if offset is None else call(np.add, value, offset)
    return where(call(np.isnan, value), constant(value, limits[0]), value).cast(dtype)


def dequantize(x: Term, scale: Value, zero_point: Value | None = None, *, dtype: DType) -> Value:
    value = as_value(x)
    if zero_point is not None:
        value = call(np.subtract, value.cast(zero_point.dtype), zero_point)
    return call(np.multiply, value.cast(scale.dtype), scale).cast(dtype)


def choose_scale(
    x: Term, dtype: DType, blocks: Shape, shape: Shape, symmetric: bool
) -> tuple[Value, Value]:
    """The scale and zero point of each block, in that shape. A range always takes in 0."""
    value = materialised(as_value(x))
    value = value.cast(value.dtype if value.dtype == np.float64 else _FLOAT32)
    low, high = (-_largest(dtype), _largest(dtype)) if is_floating(dtype) else limits_of(dtype)
    nothing, middle = constant(value, 0), 0 if low else (high + 1) // 2
    if symmetric:
        span, steps = of_blocks("maximum", call(np.absolute, value), blocks), high - middle
    else:
        least = call(np.minimum, of_blocks("minimum", value, blocks), nothing)
        most = call(np.maximum, of_blocks("maximum", value, blocks), nothing)
        span, steps = call(np.subtract, most, least), high - low
    scale = call(np.divide, span, constant(value, steps))
    scale = materialised(where(call(np.equal, scale, nothing), constant(value, 1), scale))
    if symmetric:
        zero = view(
            table(np.array(middle, unpacked(dtype))), lambda old: old.broadcast_to(scale.shape)
        )
        zero = zero.cast(dtype)
    else:
        zero = rounded(
            call(np.subtract, constant(value, low), call(np.divide, least, scale)), dtype
        )
    return reshape(scale, shape), reshape(zero, shape)


def of_blocks(combiner: str, value: Value, blocks: Shape) -> Value:
    """One total for each block. The last along an axis may be short."""
    for axis, (extent, block) in enumerate(zip(value.shape, blocks)):
        if extent > block and extent % block:
            cut = extent - extent % block
            keys = ((*[slice(None)] * axis, part) for part in (slice(cut), slice(cut, None)))
            parts = (view(value, operator.itemgetter(key)) for key in keys)
            return concat(*(of_blocks(combiner, part, blocks) for part in parts), axis=axis)
    pairs = (
        (-(-extent // block), min(block, extent)) for extent, block in zip(value.shape, blocks)
    )
    split = reshape(value, tuple(itertools.chain(*pairs)))
    return reduce(combiner, split, tuple(range(1, len(split.shape), 2)), False)


def _largest(dtype: DType) -> float:
    import ml_dtypes

    return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
