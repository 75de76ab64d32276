"""Rules that one call of NumPy does sooner than a Program, while there is little work for it.

The result is the rule's, in C order as the rule gives it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core import DEVICE, SCALAR, scalar
from .._graph import arranging, gathers, reductions
from .._graph.calls import Out, Rule, compute
from .._layout import LayoutLike
from .._layout.errors import normalize_axes
from .._program import explain
from .._program.arrays import NO_AXES, Array, array_type
from .._program.conversion import values
from .._program.engines import SMALL, setting
from .._program.replay import tail_call
from .assignment import asarray

_THREADS_PAY = 16 << 20  # bytes


class _Call(NamedTuple):
    work: float  # the elements that NumPy would handle more slowly than a kernel
    function: Callable[..., Any]
    options: tuple[Any, ...]  # they follow the arrays
    scalar_dtype: Any = None  # if the result has no axes


def _take(x: Array, indices: Array, axis: int | None, mode: str) -> _Call:
    along = axis is not None and x.ndim > 0
    row = x.size // max(x.shape[normalize_axes(axis or 0, x.ndim)[0]], 1) if along else 1
    copied = 0 if x.layout.is_contiguous() else x.size  # NumPy begins with that
    has_axes = indices.ndim or (along and x.ndim > 1)
    return _Call(
        row * indices.size + copied,
        np.ndarray.take,
        (axis, None, mode),
        None if has_axes else x.dtype,
    )


def _take_along_axis(x: Array, indices: Array, axis: int | None) -> _Call:
    work = max(x.size, indices.size) if indices.dtype.kind in "iu" else math.inf
    return _Call(work, np.take_along_axis, (axis,))


def _repeat(x: Array, times: int, axis: int | None) -> _Call:
    return _Call(x.size * times, np.ndarray.repeat, (times, axis))


def _position(x: Array, ufunc: np.ufunc, axes: Any, keepdims: bool) -> _Call:
    is_last = axes is None or (x.ndim > 0 and axes in [(-1,), (x.ndim - 1,)])
    name = "argmax" if ufunc is np.maximum else "argmin"
    return _search(x, name, is_last and x.dtype.char in "bBhHiIlLqQfd", axes, keepdims, np.intp)


def _truth(x: Array, ufunc: np.ufunc, axes: Any, keepdims: bool) -> _Call:
    name = "any" if ufunc is np.maximum else "all"
    return _search(x, name, x.dtype == bool and axes is None, axes, keepdims, bool)


def _search(x: Array, name: str, fits: bool, axes: Any, keepdims: bool, dtype: Any) -> _Call:
    """Along contiguous memory, NumPy searches as fast as one core can read, or stops early."""
    is_quick = fits and x._type.strided and 0 < x._type.nbytes < _THREADS_PAY
    work = 0 if is_quick and x.layout.is_contiguous() else math.inf
    method = getattr(np.ndarray, name)
    function = functools.partial(method, keepdims=True) if keepdims else method
    reduced = x.ndim if axes is None else 1
    has_axes = x.ndim if keepdims else x.ndim - reduced
    return _Call(work, function, (axes and axes[0],), None if has_axes else np.dtype(dtype))


_EQUIVALENTS: dict[Rule, Callable[..., _Call]] = {
    gathers.take: _take,
    gathers.take_along_axis: _take_along_axis,
    arranging.repeat: _repeat,
    reductions.position: _position,
    reductions.truth: _truth,
}


def compute_or_ask_numpy(
    rule: Rule, args: Sequence[Any], out: Out, layout: LayoutLike | None, **options: Any
) -> Array:
    """`compute`, for rules that may be in the table."""
    is_plain = all(isinstance(arg, Array | np.ndarray) for arg in args)
    if rule in _EQUIVALENTS and is_plain and out is None and layout in (None, "C"):
        arrays = list(map(asarray, args))
        work, function, others, dtype = _EQUIVALENTS[rule](*arrays, **options)
        if suits_numpy(arrays[0], work) and not any(array._flags & DEVICE for array in arrays):
            explain.record("numpy", f"{rule.__name__}, by NumPy's own function")
            if dtype is None:
                return picked_by_numpy(function, *map(values, arrays), *others)
            as_scalar = scalar, array_type(NO_AXES, dtype), SCALAR
            return tail_call(function, *map(values, arrays), *others, then=[as_scalar])  # type: ignore[no-any-return]
    return compute(rule, args, out, layout, **options)


def suits_numpy(array: Array, work: float) -> bool:
    """The one threshold. A blocked array has to be copied first."""
    return work < SMALL and (array._type.strided or array.size < SMALL) and setting() == "auto"


def picked_by_numpy(function: Callable[..., Any], *args: Any) -> Array:
    """In C order, as a kernel's result is."""
    result: Array = tail_call(function, *args, then=[(np.asarray, None, "C"), (asarray,)])
    return result
