"""Reductions over any axes. Each takes `out=` or `layout=`, and can be used in `fuse`."""

from functools import partial
from typing import Any

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.assignment import asarray
from .._core import SCALAR, scalar
from .._dtypes import DType, DTypeLike
from .._graph import reductions as rules
from .._graph.calls import Out, Rule, compute
from .._layout import LayoutLike
from .._layout.errors import IntsLike, as_ints
from .._program import explain
from .._program.arrays import NO_AXES, array_type
from .._program.conversion import values
from .._program.engines import setting
from .._program.replay import replayed, tail_call

Axis = IntsLike | None
Target = LayoutLike | None

_THREADS_PAY = 16 << 20  # bytes
_NUMPYS_OWN: dict[tuple[Rule, Any], Any] = {
    (rules.position, np.minimum): np.ndarray.argmin,
    (rules.position, np.maximum): np.ndarray.argmax,
    (rules.truth, np.minimum): np.ndarray.all,
    (rules.truth, np.maximum): np.ndarray.any,
}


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
    axes = None if axis is None else as_ints(axis, "an axis")
    own = _NUMPYS_OWN.get((rule, options.get("ufunc")))
    if own and out is None and layout is None and _suits_numpy(own, x, axes):
        return _by_numpy(own, x, axes and axes[0], bool(keepdims))
    return compute(rule, (x,), out, layout, axes=axes, keepdims=bool(keepdims), **options)


def _suits_numpy(function: Any, x: Any, axes: tuple[int, ...] | None) -> bool:
    """Along contiguous memory, NumPy searches as fast as one core can read, or stops early."""
    if not isinstance(x, Array) or not x._type.strided or not 0 < x._type.nbytes < _THREADS_PAY:
        return False
    if function in (np.ndarray.any, np.ndarray.all):
        fits = x.dtype == bool and axes is None
    else:
        fits = x.dtype.char in "bBhHiIlLqQfd" and (
            axes is None or (x.ndim > 0 and axes in [(-1,), (x.ndim - 1,)])
        )
    return fits and x.device == "cpu" and x.layout.is_contiguous() and setting() == "auto"


def _by_numpy(function: Any, x: Array, axis: Any, keepdims: bool) -> Array:
    explain.record("numpy", f"{function.__name__}, along contiguous memory")
    dtype = np.dtype(bool if function in (np.ndarray.any, np.ndarray.all) else np.intp)
    reduced = x.ndim if axis is None else 1
    result_ndim = x.ndim if keepdims else x.ndim - reduced
    as_array = (asarray,) if result_ndim else (scalar, array_type(NO_AXES, dtype), SCALAR)
    function = partial(function, keepdims=True) if keepdims else function
    return tail_call(function, values(x), axis, then=[as_array])  # type: ignore[no-any-return]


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
