"""Elementwise functions. Each takes `out=` or `layout=`, and can be used in `fuse`."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, Protocol, SupportsIndex

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._graph import elementwise as rules
from .._graph.calls import Out, apply_ufunc, compute
from .._layout import LayoutLike
from .._program.arrays import viewed_like_an_ndarray
from .._program.replay import replayed, replayed_with_numbers
from .creation import zeros_like
from .delegation import by_numpy, delegate

_MOST_TERMS = 32  # in one kernel: more streams than this defeat the prefetchers


class Unary(Protocol):
    def __call__(
        self, x: Any, /, *, out: Out = None, layout: LayoutLike | None = None
    ) -> Array: ...


class Binary(Protocol):
    def __call__(
        self, x1: Any, x2: Any, /, *, out: Out = None, layout: LayoutLike | None = None
    ) -> Array: ...


def _unary(ufunc: np.ufunc) -> Unary:
    def function(x: Any, /, *, out: Out = None, layout: LayoutLike | None = None) -> Any:
        return apply_ufunc(ufunc, (x,), out, layout)

    return _named(function, ufunc)  # type: ignore[no-any-return]


def _binary(ufunc: np.ufunc) -> Binary:
    def function(x1: Any, x2: Any, /, *, out: Out = None, layout: LayoutLike | None = None) -> Any:
        return apply_ufunc(ufunc, (x1, x2), out, layout)

    return _named(function, ufunc)  # type: ignore[no-any-return]


def _named(function: Any, ufunc: np.ufunc) -> Any:
    function.__name__ = function.__qualname__ = ufunc.__name__
    function.__doc__ = f"`numpy.{ufunc.__name__}` of each element, for operands in any layouts."
    return replayed(function, numbers=-1)


abs = _unary(np.absolute)
acos = _unary(np.arccos)
acosh = _unary(np.arccosh)
asin = _unary(np.arcsin)
asinh = _unary(np.arcsinh)
atan = _unary(np.arctan)
atanh = _unary(np.arctanh)
bitwise_invert = _unary(np.invert)
ceil = _unary(np.ceil)
conj = _unary(np.conjugate)
cos = _unary(np.cos)
cosh = _unary(np.cosh)
exp = _unary(np.exp)
expm1 = _unary(np.expm1)
floor = _unary(np.floor)
isfinite = _unary(np.isfinite)
isinf = _unary(np.isinf)
isnan = _unary(np.isnan)
log = _unary(np.log)
log1p = _unary(np.log1p)
log2 = _unary(np.log2)
log10 = _unary(np.log10)
logical_not = _unary(np.logical_not)
negative = _unary(np.negative)
positive = _unary(np.positive)
reciprocal = _unary(np.reciprocal)
rint = _unary(np.rint)
sign = _unary(np.sign)
signbit = _unary(np.signbit)
sin = _unary(np.sin)
sinh = _unary(np.sinh)
sqrt = _unary(np.sqrt)
square = _unary(np.square)
tan = _unary(np.tan)
tanh = _unary(np.tanh)
trunc = _unary(np.trunc)

add = _binary(np.add)
atan2 = _binary(np.arctan2)
bitwise_and = _binary(np.bitwise_and)
bitwise_left_shift = _binary(np.left_shift)
bitwise_or = _binary(np.bitwise_or)
bitwise_right_shift = _binary(np.right_shift)
bitwise_xor = _binary(np.bitwise_xor)
copysign = _binary(np.copysign)
divide = _binary(np.divide)
equal = _binary(np.equal)
floor_divide = _binary(np.floor_divide)
greater = _binary(np.greater)
greater_equal = _binary(np.greater_equal)
hypot = _binary(np.hypot)
less = _binary(np.less)
less_equal = _binary(np.less_equal)
logaddexp = _binary(np.logaddexp)
logical_and = _binary(np.logical_and)
logical_or = _binary(np.logical_or)
logical_xor = _binary(np.logical_xor)
maximum = _binary(np.maximum)
minimum = _binary(np.minimum)
multiply = _binary(np.multiply)
nextafter = _binary(np.nextafter)
not_equal = _binary(np.not_equal)
pow = _binary(np.power)
remainder = _binary(np.remainder)
subtract = _binary(np.subtract)


@replayed_with_numbers()
def where(
    condition: Any, x1: Any, x2: Any, /, *, out: Out = None, layout: LayoutLike | None = None
) -> Array:
    """`x1` where `condition` holds, and `x2` elsewhere."""
    return compute(rules.where, (condition, x1, x2), out, layout)


@replayed_with_numbers()
def clip(
    x: Any,
    /,
    min: Any = None,
    max: Any = None,
    out: Out = None,
    *,
    layout: LayoutLike | None = None,
) -> Array:
    """`x` limited to the range from `min` to `max`. NaN in any of them gives NaN."""
    bounds = {np.maximum: min, np.minimum: max}
    limits = {ufunc: bound for ufunc, bound in bounds.items() if bound is not None}
    return compute(rules.clip, (x, *limits.values()), out, layout, ufuncs=tuple(limits))


@replayed
def round(
    x: Any, /, decimals: SupportsIndex = 0, out: Out = None, *, layout: LayoutLike | None = None
) -> Array:
    """`x` rounded to `decimals` places. Ties go to the even digit."""
    if decimals and isinstance(x, Array) and x.dtype.kind == "c":  # each part on its own
        return by_numpy(np.round, out, layout, x, decimals)
    return compute(rules.round_, (x,), out, layout, decimals=operator.index(decimals))


@replayed
def real(x: Any, /) -> Array:
    """The real part. It is a view, unless `x` is both complex and blocked."""
    array = asarray(x)
    return _part(np.real, array) if array.dtype.kind == "c" else array


@replayed
def imag(x: Any, /) -> Array:
    """The imaginary part. If `x` is complex and not blocked, it is a view."""
    array = asarray(x)
    if array.dtype.kind == "c":
        return _part(np.imag, array)
    return zeros_like(array).broadcast_to(array.shape)  # read-only: a write would be lost


def _part(function: Callable[[Any], Any], array: Array) -> Array:
    if isinstance(array, Array) and array.device != "cpu" and array._type.strided:
        return viewed_like_an_ndarray(array, lambda plain: asarray(function(plain)))
    return delegate(function, array)  # type: ignore[no-any-return]


@replayed_with_numbers()
def axpby(
    a: Any, x: Any, b: Any, y: Any, out: Out = None, *, layout: LayoutLike | None = None
) -> Array:
    """`a * x + b * y` in one pass, with the same bits. `out=y` updates `y` in place.

    >>> import ndlayout as nl
    >>> nl.axpby(2, nl.asarray([1, 2]), 10, nl.asarray([3, 4]))
    Array([32, 44], dtype=int64)
    """
    return compute(rules.axpby, (a, x, b, y), out, layout)


@replayed_with_numbers()
def add_n(arrays: Iterable[Any], /, *, out: Out = None, layout: LayoutLike | None = None) -> Array:
    """The sum of many arrays, added from left to right. One pass takes up to 32 of them."""
    terms = list(arrays)
    if not terms:
        raise ValueError("add_n needs at least one array")
    while len(terms) > _MOST_TERMS:
        terms[:_MOST_TERMS] = [compute(rules.add_all, terms[:_MOST_TERMS])]
    return compute(rules.add_all, terms, out, layout)
