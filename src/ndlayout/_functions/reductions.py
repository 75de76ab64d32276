"""Reductions over any axes. Each takes `out=` or `layout=`, and can be used in `fuse`."""

from typing import Any

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.equivalents import compute_or_ask_numpy
from .._dtypes import DType, DTypeLike
from .._graph import reductions as rules
from .._graph.calls import Out, Rule
from .._layout import LayoutLike
from .._layout.errors import IntsLike, as_axes
from .._program.replay import replayed

Axis = IntsLike | None
Target = LayoutLike | None


@replayed
def sum(
    x: Any,
    /,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    *,
    layout: Target = None,
) -> Array:
    """The sum. Floats are added in float64, and the bits do not depend on the thread count."""
    return _reduce(
        rules.total,
        x,
        axis,
        keepdims,
        out,
        layout,
        ufunc=np.add,
        dtype=_dtype(x, dtype, out, "fiu"),
    )


@replayed
def prod(
    x: Any,
    /,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    *,
    layout: Target = None,
) -> Array:
    """The product. Floats are multiplied in float64."""
    return _reduce(
        rules.total,
        x,
        axis,
        keepdims,
        out,
        layout,
        ufunc=np.multiply,
        dtype=_dtype(x, dtype, out, "fiu"),
    )


@replayed
def mean(
    x: Any,
    /,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    keepdims: bool = False,
    *,
    layout: Target = None,
) -> Array:
    """The mean. That of integers is float64."""
    return _reduce(rules.mean, x, axis, keepdims, out, layout, dtype=_dtype(x, dtype, out))


@replayed
def var(
    x: Any,
    /,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
    layout: Target = None,
) -> Array:
    """The variance. Its divisor is the count less `correction`, which NumPy calls `ddof`."""
    options = {"dtype": _dtype(x, dtype, out), "correction": _correction(ddof, correction)}
    return _reduce(rules.variance, x, axis, keepdims, out, layout, root=False, **options)


@replayed
def std(
    x: Any,
    /,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    out: Out = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float | None = None,
    layout: Target = None,
) -> Array:
    """The square root of `var`."""
    options = {"dtype": _dtype(x, dtype, out), "correction": _correction(ddof, correction)}
    return _reduce(rules.variance, x, axis, keepdims, out, layout, root=True, **options)


@replayed
def min(
    x: Any, /, axis: Axis = None, out: Out = None, keepdims: bool = False, *, layout: Target = None
) -> Array:
    """The smallest element, or NaN if there is one."""
    return _reduce(rules.extreme, x, axis, keepdims, out, layout, ufunc=np.minimum)


@replayed
def max(
    x: Any, /, axis: Axis = None, out: Out = None, keepdims: bool = False, *, layout: Target = None
) -> Array:
    """The largest element, or NaN if there is one."""
    return _reduce(rules.extreme, x, axis, keepdims, out, layout, ufunc=np.maximum)


@replayed
def argmin(
    x: Any, /, axis: Axis = None, out: Out = None, keepdims: bool = False, *, layout: Target = None
) -> Array:
    """The index of the first smallest element or NaN. Several axes count as one, in C order."""
    return _reduce(rules.position, x, axis, keepdims, out, layout, ufunc=np.minimum)


@replayed
def argmax(
    x: Any, /, axis: Axis = None, out: Out = None, keepdims: bool = False, *, layout: Target = None
) -> Array:
    """The index of the first largest element or NaN. Several axes count as one, in C order."""
    return _reduce(rules.position, x, axis, keepdims, out, layout, ufunc=np.maximum)


@replayed
def any(
    x: Any, /, axis: Axis = None, out: Out = None, keepdims: bool = False, *, layout: Target = None
) -> Array:
    """Whether any element is true, which means not zero."""
    return _reduce(rules.truth, x, axis, keepdims, out, layout, ufunc=np.maximum)


@replayed
def all(
    x: Any, /, axis: Axis = None, out: Out = None, keepdims: bool = False, *, layout: Target = None
) -> Array:
    """Whether all elements are true, which means not zero."""
    return _reduce(rules.truth, x, axis, keepdims, out, layout, ufunc=np.minimum)


@replayed
def count_nonzero(
    x: Any, /, axis: Axis = None, *, keepdims: bool = False, out: Out = None, layout: Target = None
) -> Array:
    """How many elements are not zero."""
    return _reduce(rules.count_nonzero, x, axis, keepdims, out, layout)


def _reduce(
    rule: Rule, x: Any, axis: Axis, keepdims: bool, out: Out, layout: Target, **options: Any
) -> Array:
    axes = as_axes(axis)
    options |= {"axes": axes, "keepdims": bool(keepdims)}
    return compute_or_ask_numpy(rule, (x,), out, layout, **options)


def _dtype(x: Any, dtype: DTypeLike | None, out: Out, kinds: str = "f") -> DType | None:
    """As in NumPy, an `out` of one of these kinds that can hold the terms decides."""
    if dtype is not None:
        return _dtypes.resolve(dtype)
    ours, theirs = getattr(x, "dtype", None), getattr(out, "dtype", None)
    if not (isinstance(ours, np.dtype) and isinstance(theirs, np.dtype) and theirs.kind in kinds):
        return None
    if theirs.kind == "f" and ours.kind in "biu":
        return np.dtype(np.float64)
    return theirs if np.can_cast(ours, theirs) else None


def _correction(ddof: float, correction: float | None) -> float:
    if correction is not None and float(ddof):
        raise ValueError(f"pass ddof or correction, not both: they are {ddof} and {correction}")
    return float(ddof if correction is None else correction)
