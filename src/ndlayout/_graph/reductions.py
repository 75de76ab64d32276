"""NumPy's reductions on symbolic values, built from four: add, multiply, maximum and minimum.

Floats are added and multiplied in float64 and rounded once, at the end.
"""

import math

import numpy as np

from .._dtypes import DType, NDArray, is_floating, limits_of, unpacked
from .._expr import EXACTLY, Expr, Op
from .._layout.axis import Axis, Digit
from .._layout.errors import normalize_axes
from .._layout.form import assemble
from .._layout.layout import wrap
from .._symbols import maximum
from .elementwise import BOOL, add_all, as_value, call, constant, is_inexact, where
from .values import Term, Value, apply, literal, materialised, reduce, table_of, through, view

Axes = tuple[int, ...] | None

_UINT8, _INT32, _INT64, _UINT64 = map(np.dtype, ("uint8", "int32", "int64", "uint64"))
_FLOAT32, _FLOAT64, _COMPLEX128 = map(np.dtype, ("float32", "float64", "complex128"))
_LONGEST_RAMP = 4096
_LONGEST_ONE_PASS = 1 << 20  # terms of a variance


def total(x: Term, ufunc: np.ufunc, axes: Axes, keepdims: bool, dtype: DType | None) -> Value:
    """The sum or the product."""
    value = _terms(x)
    if dtype is None:
        dtype = {"b": _INT64, "i": _INT64, "u": _UINT64}.get(value.dtype.kind, value.dtype)
    if dtype == BOOL:
        return truth(value, np.maximum if ufunc is np.add else np.minimum, axes, keepdims)
    if ufunc is np.add:
        return wide_sum(value.cast(dtype), dtype, axes, keepdims).cast(dtype)
    return _reduce(ufunc, _widened(value.cast(dtype)), axes, keepdims).cast(dtype)


def wide_sum(terms: Value, precision: DType, axes: Axes, keepdims: bool) -> Value:
    """Of floats, in float64. A back end has some freedom if only a lower precision is needed."""
    result = _reduce(np.add, _widened(terms), axes, keepdims)
    if not is_floating(precision) or precision.itemsize > 4:
        return result
    return result._replace(expr=Expr(Op.WIDE_SUM, result.dtype, *result.expr.args))


def mean(x: Term, axes: Axes, keepdims: bool, dtype: DType | None) -> Value:
    value = _for_statistics(x, dtype)
    return _mean(value, axes, keepdims).cast(value.dtype)


def variance(
    x: Term, axes: Axes, keepdims: bool, dtype: DType | None, correction: float, root: bool
) -> Value:
    value = _for_statistics(x, dtype)
    wide, count = _widened(value), _count(value, axes)
    if is_floating(value.dtype) and value.dtype.itemsize <= 4 and 0 < count <= _LONGEST_ONE_PASS:
        # Measured from one of the terms, the sum of squares exceeds the answer by at most a factor
        # of their count. float64 has that many digits to spare.
        reduced = _axes(value, axes)
        first = tuple(slice(1 if axis in reduced else None) for axis in range(len(value.shape)))
        deviation = call(np.subtract, wide, view(wide, lambda layout: layout[first]))
        # The plain sum is the mean's too. It is exact where the terms are close enough to cancel.
        start = view(wide, lambda a: a[first] if keepdims else a[first].squeeze(reduced))
        starts = call(np.multiply, start, literal(count * 1.0))
        offset = call(np.subtract, wide_sum(wide, value.dtype, axes, keepdims), starts)
        excess = call(np.divide, call(np.square, offset), literal(count * 1.0))
        squares = wide_sum(call(np.square, deviation), value.dtype, axes, keepdims)
        squares = call(np.maximum, call(np.subtract, squares, excess), constant(squares, 0))
    else:
        whole = wide_sum(wide, value.dtype, axes, keepdims=True)
        exact = Expr(whole.expr.op, wide.dtype, *whole.expr.args, value=EXACTLY)
        whole = whole._replace(expr=exact)
        deviation = call(np.subtract, wide, call(np.divide, whole, literal(count * 1.0)))
        squares = wide_sum(_squared_size(deviation), value.dtype, axes, keepdims)
    result = call(np.divide, squares, literal(maximum(count - correction, 0) * 1.0))
    real = np.zeros((), value.dtype).real.dtype if dtype is None else dtype
    return (call(np.sqrt, result) if root else result).cast(real)


def extreme(x: Term, ufunc: np.ufunc, axes: Axes, keepdims: bool) -> Value:
    value = _terms(x)
    _check_not_empty(value, ufunc, axes)
    return _reduce(ufunc, comparable(value), axes, keepdims).cast(value.dtype)


def truth(x: Term, ufunc: np.ufunc, axes: Axes, keepdims: bool) -> Value:
    """`any` for np.maximum, and `all` for np.minimum."""
    return _reduce(ufunc, _terms(x).cast(BOOL).cast(_UINT8), axes, keepdims).cast(BOOL)


def count_nonzero(x: Term, axes: Axes, keepdims: bool) -> Value:
    return total(_terms(x).cast(BOOL), np.add, axes, keepdims, None)


def position(x: Term, ufunc: np.ufunc, axes: Axes, keepdims: bool) -> Value:
    """Where the first extreme or NaN is, counting in C order over the reduced axes."""
    value = comparable(materialised(_terms(x)))
    _check_not_empty(value, ufunc, axes)
    if value.dtype.itemsize > 4 or _count(value, axes) > 2**31:
        index = index_of(value, axes, _INT64, backwards=False)
        best = _reduce(ufunc, value, axes, keepdims=True)
        hits = call(np.logical_or, call(np.equal, value, best), call(np.isnan, value))
        return _reduce(np.minimum, where(hits, index, constant(index, 2**63 - 1)), axes, keepdims)

    # One pass does it if an integer has room for the value, and below that for the index.
    backwards = ufunc is np.maximum
    keys = apply(Op.JOIN, _INT64, rank_of(value, ufunc), index_of(value, axes, _INT32, backwards))
    index = _reduce(ufunc, keys, axes, keepdims).cast(_INT32)
    return (call(np.invert, index) if backwards else index).cast(_INT64)


def rank_of(value: Value, ufunc: np.ufunc) -> Value:
    """int32 or int64 that are ordered as `comparable` values are, with NaN as the extreme."""
    dtype = _INT64 if value.dtype.itemsize > 4 else _INT32
    least, most = limits_of(dtype)
    if not is_floating(value.dtype):
        rank = value.cast(dtype)
        wraps = value.dtype.kind == "u" and value.dtype.itemsize == dtype.itemsize
        return call(np.bitwise_xor, rank, constant(rank, least)) if wraps else rank
    bits = apply(Op.VIEW, dtype, call(np.add, value, constant(value, 0)))  # no -0.0
    sign = call(np.right_shift, bits, constant(bits, 8 * dtype.itemsize - 1))
    rank = call(np.bitwise_xor, bits, call(np.bitwise_and, sign, constant(bits, most)))
    far = most if ufunc is np.maximum else least
    return where(call(np.isnan, value), constant(rank, far), rank)


def index_of(value: Value, axes: Axes, dtype: DType, backwards: bool) -> Value:
    """Each element's flat index over `axes`, or -1 minus that: a sum of small broadcast tables."""
    ramps = []
    weight, start = (-1, -1) if backwards else (1, 0)
    for axis in sorted(_axes(value, axes), reverse=True):
        extent = value.shape[axis]
        units = [Axis.strided(1, 0, place) for place in range(1, len(value.shape) - axis)]
        for digits, length, step in _counters(extent):
            ramp = table_of((length,), dtype, _ramp, start, length, step * weight, dtype)
            layout = wrap(assemble(0, [Axis(extent, extent, digits), *units]))
            ramps.append(through(ramp, layout))
            start = 0
        weight *= extent
    return add_all(*ramps) if ramps else constant(value.cast(dtype), start)


def _ramp(start: int, length: int, step: int, dtype: DType) -> NDArray:
    return (start + np.arange(length) * step).astype(dtype)


def _counters(extent: int) -> list[tuple[tuple[Digit, ...], int, int]]:
    """The digits, length and step of each table that counts along an axis."""
    if extent <= _LONGEST_RAMP:
        return [((Digit(1, 1, 0),), extent, 1)]
    # A long axis is counted in two digits. Each has a table, which the other one leaves still.
    low = _LONGEST_RAMP // 4
    while 2 * low * low <= extent:
        low *= 2
    return [
        ((Digit(low, 0, -1), Digit(1, 1, 0)), low, 1),
        ((Digit(low, 1, -1), Digit(1, 0, 0)), -(-extent // low), low),
    ]


def _terms(x: Term) -> Value:
    """A packed dtype would hold hardly any total."""
    value = as_value(x)
    return value.cast(unpacked(value.dtype))


def _reduce(ufunc: np.ufunc, value: Value, axes: Axes, keepdims: bool) -> Value:
    return reduce(ufunc.__name__, value, _axes(value, axes), keepdims)


def _squared_size(value: Value) -> Value:
    if value.dtype.kind != "c":
        return call(np.square, value)
    return apply("real", _FLOAT64, call(np.multiply, value, call(np.conjugate, value)))


def _mean(value: Value, axes: Axes, keepdims: bool) -> Value:
    count = literal(_count(value, axes) * 1.0)
    return call(np.divide, wide_sum(value, value.dtype, axes, keepdims), count)


def _for_statistics(x: Term, dtype: DType | None) -> Value:
    value = _terms(x)
    if dtype is None:
        return value if is_inexact(value.dtype) else value.cast(_FLOAT64)
    return value.cast(dtype)


def _widened(value: Value) -> Value:
    if value.dtype.kind == "c":
        return value.cast(_COMPLEX128)
    return value.cast(_FLOAT64) if is_floating(value.dtype) else value


def comparable(value: Value) -> Value:
    """In a dtype that kernels can reduce."""
    if is_floating(value.dtype) and value.dtype.itemsize < 4:
        return value.cast(_FLOAT32)
    return value.cast(_UINT8) if value.dtype == BOOL else value


def _axes(value: Value, axes: Axes) -> tuple[int, ...]:
    ndim = len(value.shape)
    return tuple(range(ndim)) if axes is None else normalize_axes(axes, ndim)


def _count(value: Value, axes: Axes) -> int:
    return math.prod(value.shape[axis] for axis in _axes(value, axes))


def _check_not_empty(value: Value, ufunc: np.ufunc, axes: Axes) -> None:
    if not _count(value, axes):
        raise ValueError(
            f"there is no {ufunc.__name__} of no elements: shape {value.shape} is empty along "
            f"axes {_axes(value, axes)}"
        )
