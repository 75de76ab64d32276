"""NumPy's elementwise operations on symbolic values: its promotion, and its special cases."""

import bisect
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _dtypes
from .. import _expr as expr
from .._dtypes import DType, is_floating
from .._expr import Op
from .._program.program import Refusal
from .values import Number, Term, Value, apply, literal, unless

BOOL = np.dtype(bool)
_SIMPLE_EXPONENTS = {exponent: exponent for exponent in (-1, 0.5, 2, 3)}  # need no logarithm
# Between two of these, all integers fit the same dtypes.
_LIMITS = sorted(
    [0, *(-(2**n) for n in (7, 15, 31, 63)), *(2**n for n in (7, 8, 15, 16, 31, 32, 63, 64))]
)

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
_NEGATIVE_POWER = "integers to negative integer powers are not allowed; cast the base to a float"


def call(ufunc: np.ufunc, *terms: Term, dtype: DType | None = None) -> Value:
    """What `ufunc(*terms, dtype=dtype)` gives."""
    if Value not in map(type, terms):
        terms = tuple(map(as_value, terms))
    if ufunc in _COMPARISONS and Number in map(type, terms):  # which may not fit a packed dtype
        terms = tuple(t.cast(_dtypes.unpacked(t.dtype)) if type(t) is Value else t for t in terms)
    mixed = ufunc in _COMPARISONS and set(map(_kind, terms)) in ({"i", int}, {"u", int})
    if mixed and (answer := _compare_beyond_limits(ufunc, *terms)) is not None:
        return answer
    if ufunc in _LOGICAL:
        terms = tuple(term.cast(BOOL) for term in terms)

    *loop, result = _loop(ufunc, terms, dtype)
    if ufunc is np.power and result.kind == "i":
        terms = terms[0], _not_negative(terms[1])
    args = [term.cast(wanted) for term, wanted in zip(terms, loop)]
    value = apply(ufunc.__name__, result, *args)
    if ufunc is np.expm1 and result.kind == "c":  # NumPy misses the array API's special values
        plainly = call(np.subtract, call(np.exp, *args), literal(1))
        return where(call(np.isfinite, *args), value, plainly)
    return value


def divmod_(x: Term, y: Term, dtype: DType | None = None) -> tuple[Value, Value]:
    return call(np.floor_divide, x, y, dtype=dtype), call(np.remainder, x, y, dtype=dtype)


def power(x: Term, y: Term, dtype: DType | None = None) -> Value:
    exponent = y.known if isinstance(y, Number) else None
    if dtype is not None or exponent is None or exponent not in _SIMPLE_EXPONENTS:
        return call(np.power, x, y, dtype=dtype)
    terms = as_value(x), y
    dtype = _loop(np.power, terms, None)[-1]
    base = terms[0].cast(dtype)
    if exponent == 2:
        return call(np.square, base)
    if exponent == 3 and (dtype.kind in "iu" or (dtype.kind == "f" and dtype.itemsize > 2)):
        return call(np.multiply, call(np.square, base), base)
    if exponent < 1 and dtype.kind in "fc":
        return call(np.sqrt if exponent == 0.5 else np.reciprocal, base)
    return call(np.power, *terms)


def where(condition: Term, x: Term, y: Term) -> Value:
    dtype = result_type([x, y])
    return apply(Op.WHERE, dtype, condition.cast(BOOL), x.cast(dtype), y.cast(dtype))


def clip(x: Term, *bounds: Term, ufuncs: tuple[np.ufunc, ...]) -> Value:
    """`ufuncs` has np.maximum for a lower bound and np.minimum for an upper one."""
    value = as_value(x)
    value = value.cast(result_type([value, *bounds]))
    for ufunc, bound in zip(ufuncs, bounds):
        # A bound beyond the dtype's range on its own side binds nothing.
        side = (
            isinstance(bound, Number) and value.dtype.kind in "iu" and _beyond(bound, value.dtype)
        )
        if side != (-1 if ufunc is np.maximum else 1):
            value = call(ufunc, value, bound.cast(value.dtype))
    return value


def round_(x: Term, decimals: int) -> Value:
    value = as_value(x)
    whole = value.dtype.kind in "iu"
    if whole and decimals >= 0:
        return value
    if not decimals:
        return call(np.rint, value)
    scale = literal(float(f"1e{abs(decimals)}"))
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    return call(back, call(np.rint, call(there, value, scale)), scale).cast(value.dtype)


def axpby(a: Term, x: Term, b: Term, y: Term) -> Value:
    return call(np.add, call(np.multiply, a, x), call(np.multiply, b, y))


def add_all(first: Term, *others: Term) -> Value:
    return as_value(functools.reduce(lambda x, y: call(np.add, x, y), others, first))


def as_value(term: Term) -> Value:
    """A number on its own gets NumPy's default dtype for its type."""
    return term if isinstance(term, Value) else term.cast(np.dtype(term.kind))


def constant(model: Value, number: float) -> Value:
    """A number of `model`'s dtype that is part of the kernel's code."""
    return Value(expr.constant(number, model.dtype), ())


def result_type(terms: Sequence[Term]) -> DType:
    return np.result_type(*(t.dtype if isinstance(t, Value) else t.kind() for t in terms))


def is_inexact(dtype: DType) -> bool:
    return is_floating(dtype) or dtype.kind == "c"


def _loop(ufunc: np.ufunc, terms: Sequence[Term], dtype: DType | None) -> list[DType]:
    kinds = [t.dtype if isinstance(t, Value) else BOOL if t.kind is bool else t.kind for t in terms]
    signature: dict[str, Any] = (
        {} if dtype is None else {"signature": (*[None] * len(kinds), dtype)}
    )
    try:
        return list(map(_dtypes.resolve, ufunc.resolve_dtypes((*kinds, None), **signature)))
    except TypeError as error:
        names = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
        raise TypeError(f"{ufunc.__name__} of {names}: {error}") from None


def _kind(term: Term) -> object:
    return term.dtype.kind if isinstance(term, Value) else term.kind


def _beyond(number: Number, dtype: DType) -> int:
    """-1 if it lies below the range of an integer dtype, 1 if above, and otherwise 0."""
    if number.kind is not int:
        return 0
    low, high = _dtypes.limits_of(dtype)
    return (number.known > _magnitude(high)) - (number.known < _magnitude(low))  # type: ignore[no-any-return]


def _compare_beyond_limits(ufunc: np.ufunc, x: Term, y: Term) -> Value | None:
    """If a Python integer lies outside the array's dtype, all answers are the same."""
    array, number = (x, y) if isinstance(x, Value) else (y, x)
    assert isinstance(array, Value) and isinstance(number, Number)
    if not (side := _beyond(number, array.dtype)):
        return None
    return call(np.equal if ufunc(0, side if array is x else -side) else np.not_equal, array, array)


def _not_negative(exponent: Term) -> Term:
    if isinstance(exponent, Number):
        if exponent.kind is int and exponent.known < 0:
            raise ValueError(f"power: the exponent is {exponent.known}, but {_NEGATIVE_POWER}")
        return exponent
    if exponent.dtype.kind != "i":
        return exponent
    negative = call(np.less, exponent, constant(exponent, 0))
    message = f"power: an exponent is negative, but {_NEGATIVE_POWER}"
    return unless(negative, Refusal(ValueError, message), exponent)


_magnitude = functools.partial(bisect.bisect, _LIMITS)

# What these rules must know of a number of each type. The answer becomes its `known`.
QUESTIONS: dict[object, dict[type, Any]] = {
    **{rule: {int: _magnitude} for rule in (*_COMPARISONS, clip)},
    np.power: {int: operator.pos, float: _SIMPLE_EXPONENTS.get},
}
