"""Rules that are written as plain array code, and the few steps that only they may take."""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np

from .. import _expr as expr
from .._dtypes import NUMBERS, NDArray
from .._expr import Op
from .._layout.errors import broadcast_shapes
from . import gathers, values
from .calls import Rule, compute
from .elementwise import as_value
from .tracer import Trace, Tracer
from .values import Term, Value


def recipe(function: Callable[..., Any]) -> Rule:
    """The function's numbers become part of the kernel's code, and its ndarrays constants.

    With the option `recomputes`, `stored` does nothing. That suits a GPU, where a thread's
    arithmetic costs less than another pass.
    """

    @wraps(function)
    def rule(*terms: Term, recomputes: bool = False, **options: Any) -> Any:
        trace = _Recomputing() if recomputes else _Closed()
        result = function(*(Tracer(trace, as_value(term)) for term in terms), **options)
        return tuple(tracer._term for tracer in result) if type(result) is tuple else result._term

    return rule


def stored(x: Any) -> Any:
    """Computed once, by a pass of its own, into a temporary in C order."""
    is_cheap = type(x) is Tracer and type(x._trace) is _Recomputing
    return x if is_cheap else compute(values.stored, (x,))


def hoisting(x: Any) -> Any:
    """The same. From there on, what is computed and then broadcast is `stored` in between."""
    return Tracer(_Hoisting(), x._term)


def multiply_add(x: Any, y: Any, z: Any) -> Any:
    """`x * y + z` in float32, rounded once or twice."""
    return compute(_multiply_add, (x, y, z))


def lookup(table: NDArray, index: Any) -> Any:
    """From 16 float32 or int32, which stay in registers. `index` is int32, and counts modulo 16."""
    return compute(_lookup, (index,), dtype=table.dtype, entries=table.tobytes())


def taken(table: NDArray, index: Any) -> Any:
    """From a constant vector of any length, in memory. An index past its end gives the last."""
    return compute(gathers.take, (table, index), axis=0, mode="clip")


def narrow_sum(x: Any, axis: int, keepdims: bool = False) -> Any:
    """Added up in its own dtype."""
    return compute(_narrow_sum, (x,), axis=axis % x.ndim, keepdims=keepdims)


def joined(high: Any, low: Any) -> Any:
    """Two int32 as one int64."""
    return compute(_joined, (high, low))


def _lookup(index: Value, dtype: Any, entries: bytes) -> Value:
    index = values.materialised(index)
    return index._replace(expr=expr.Expr(Op.LOOKUP, dtype, index.expr, value=entries))


def _multiply_add(*terms: Value) -> Value:
    return values.apply(Op.MULTIPLY_ADD, terms[0].dtype, *terms)


def _narrow_sum(x: Value, axis: int, keepdims: bool) -> Value:
    return values.reduce("add", x, (axis,), keepdims)


def _joined(high: Value, low: Value) -> Value:
    return values.apply(Op.JOIN, np.dtype(np.int64), high, low)


class _Closed(Trace):
    """It has no inputs of its own."""

    def terms_of(self, args: Sequence[Any]) -> Sequence[Any]:
        dtypes = [arg.dtype for arg in args if type(arg) is Tracer and arg.dtype != bool]
        numbers: list[Any] = [arg for arg in args if arg.__class__ in NUMBERS]
        dtype = np.result_type(*dtypes, *numbers) if numbers else None

        def term(arg: Any) -> Any:
            if type(arg) is Tracer:
                return arg._term
            if dtype is None or not any(arg is number for number in numbers):
                return values.table(np.asarray(arg))
            return Value(expr.constant(arg, dtype), ())

        return list(map(term, args))

    def origins_of(self, term: Term) -> frozenset[int]:
        return frozenset()


class _Recomputing(_Closed):
    pass


class _Hoisting(_Closed):
    def terms_of(self, args: Sequence[Any]) -> Sequence[Any]:
        terms = super().terms_of(args)
        size = math.prod(broadcast_shapes([term.shape for term in terms]) or ())
        return [
            values.stored(term) if term.expr.args and math.prod(term.shape) < size else term
            for term in terms
        ]
