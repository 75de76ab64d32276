"""Padding, rolling and repeating, directly in any layout. All can be used in `fuse`."""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, SupportsIndex

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._array.equivalents import compute_or_ask_numpy, suits_numpy
from .._dtypes import NDArray
from .._graph import arranging
from .._graph.calls import Out, Rule, Symbolic, compute
from .._graph.methods import Methods
from .._graph.tracer import untraceable
from .._layout import LayoutLike
from .._layout.errors import IntsLike, as_ints, normalize_axes
from .._program.arrays import of_number
from .._program.replay import replayed
from .._symbols import as_index, is_symbolic, maximum, peek
from .delegation import by_numpy
from .gathers import take

_COPYING_MODES = "edge", "reflect", "symmetric", "wrap"


@replayed
def pad(
    array: Any,
    pad_width: Any,
    mode: Any = "constant",
    *,
    out: Out = None,
    layout: LayoutLike | None = None,
    **kwargs: Any,
) -> Array:
    """`numpy.pad`, in the axis order and blocks of `array`.

    The modes "constant", "edge", "reflect", "symmetric" and "wrap" have kernels.

    >>> pad([1, 2, 3], (2, 1), "reflect")
    Array([3, 2, 1, 2, 3, 2], dtype=int64)
    """
    x = asarray(array)
    widths = _widths(pad_width, x.ndim)
    if mode == "constant" and kwargs.keys() <= {"constant_values"}:
        fills = _fills(kwargs.get("constant_values", 0), x)
        return compute(arranging.pad_with, (x, *fills), out, layout, widths=widths)
    even = {"reflect_type": "even"} if mode in ("reflect", "symmetric") else {}
    if mode in _COPYING_MODES and kwargs in ({}, even):
        return compute(arranging.pad, (x,), out, layout, widths=widths, mode=mode)
    if isinstance(x, Symbolic):
        options = "".join(f" and {name}={value!r}" for name, value in kwargs.items())
        raise untraceable(f"pad with mode={mode!r}{options}")
    return by_numpy(np.pad, out, layout, x, pad_width, mode, **kwargs)


@replayed
def roll(
    a: Any,
    shift: Any,
    axis: Any = None,
    *,
    out: Out = None,
    layout: LayoutLike | None = None,
) -> Array:
    """Moves elements along these axes, or in C order; those that leave one end enter the other.

    >>> roll([1, 2, 3, 4], 1)
    Array([4, 1, 2, 3], dtype=int64)
    """
    x = asarray(a)
    amounts = _with_symbols(np.asarray(peek(shift)), shift)
    amounts, axes = np.broadcast_arrays(amounts, 0 if axis is None else axis)
    if amounts.ndim > 1:
        raise ValueError(f"roll: shift and axis must be numbers or flat, not {shift} and {axis}")
    shifts = [0] * (1 if axis is None else x.ndim)
    for by, along in zip(amounts.ravel().tolist(), axes.ravel().tolist()):
        shifts[normalize_axes(along, len(shifts))[0]] += by if isinstance(by, int) else int(by)
    extents = [x.size] if axis is None else x.shape
    least = tuple(by % maximum(extent, 1) for by, extent in zip(shifts, extents))
    if axis is not None and isinstance(x, Array) and x._type.strided:
        return compute(arranging.roll, (x,), out, layout, shifts=least)
    if axis is None and out is None and layout is None and isinstance(x, Array):
        # Reshaping the result spares a temporary.
        return _in_c_order(
            arranging.roll_flat, x, None, None, shifts=least, shape=(x.size,)
        ).reshape(x.shape)
    if axis is None:
        return _in_c_order(arranging.roll_flat, x, out, layout, shifts=least, shape=x.shape)
    return _in_c_order(arranging.roll, x, out, layout, shifts=least)


@replayed
def repeat(
    a: Any,
    repeats: Any,
    axis: SupportsIndex | None = None,
    *,
    out: Out = None,
    layout: LayoutLike | None = None,
) -> Array:
    """Each slice along `axis`, or each element, so many times in a row: one count, or one for each.

    >>> repeat([1, 2], 2)
    Array([1, 1, 2, 2], dtype=int64)
    """
    x = asarray(a)
    if axis is not None:
        (axis,) = normalize_axes(operator.index(axis), max(x.ndim, 1))
    along, counts = axis if x.ndim else None, np.asarray(repeats)
    uneven = (
        counts.size != 1 or counts.ndim > 1 or counts.dtype.kind not in "iu" or counts.min() < 0
    )
    if uneven and isinstance(x, Array) and x.device == "cpu" and suits_numpy(x, 0):
        return by_numpy(np.repeat, out, layout, x, repeats, axis)
    if uneven:
        indices = np.repeat(np.arange(x.size if along is None else x.shape[along]), repeats)
        return take(x, indices, along, out, "clip", layout=layout)
    return _in_c_order(arranging.repeat, x, out, layout, times=counts.item(), axis=along)


@replayed
def tile(A: Any, reps: IntsLike, *, out: Out = None, layout: LayoutLike | None = None) -> Array:
    """The whole array so many times along each of its last axes.

    >>> tile([1, 2], 2)
    Array([1, 2, 1, 2], dtype=int64)
    """
    if min(times := as_ints(reps, "reps"), default=0) < 0:
        raise ValueError(f"tile: reps must not be negative, but they are {times}")
    return _in_c_order(arranging.tile, asarray(A), out, layout, times=times)


def _in_c_order(rule: Rule, x: Array, out: Out, layout: LayoutLike | None, **options: Any) -> Array:
    if out is None and layout is None and not isinstance(x, Symbolic):
        layout = "C"
    return compute_or_ask_numpy(rule, (x,), out, layout, **options)


def _widths(width: Any, ndim: int) -> arranging.Widths:
    if isinstance(width, dict):
        named = {normalize_axes(axis, ndim)[0]: width for axis, width in width.items()}
        width = [np.broadcast_to(named.get(axis, 0), 2) for axis in range(ndim)]
    numbers = np.asarray(peek(width))
    if numbers.dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width must be integers, not {width!r}")
    widths = _with_symbols(numbers, width)
    if any(width < 0 for width in widths.flat):
        raise ValueError(f"pad: pad_width must not be negative, but it is {width!r}; slice instead")
    return tuple((as_index(a), as_index(b)) for a, b in _pairs("pad_width", widths, ndim).tolist())


def _with_symbols(numbers: NDArray, width: Any) -> NDArray:
    """`numbers`, with the symbols of `width` back in their places. `np.asarray` would fix them."""
    if not is_symbolic(width):
        return numbers
    entries = np.empty(numbers.shape, object)
    for index in np.ndindex(numbers.shape):
        entries[index] = reduce(operator.getitem, index, width)
    return entries


def _fills(values: Any, x: Array) -> Sequence[Any]:
    if isinstance(values, Methods) and not values.ndim:
        return [values]
    numbers = np.asarray(values)
    numbers = numbers if not numbers.ndim else _pairs("constant_values", numbers, x.ndim)
    with np.errstate(all="ignore"):
        fills = numbers.astype(x.dtype).ravel()
    return [of_number(fill, x.dtype) for fill in fills]


def _pairs(name: str, values: Any, ndim: int) -> Any:
    """As NumPy reads them."""
    try:
        single = values.ndim < 3 and values.size <= 2 and values.shape != (2, 1)
        return np.broadcast_to(values.ravel() if single else values, (ndim, 2))
    except ValueError:
        raise ValueError(
            f"pad: {name} has shape {values.shape}, but {ndim} axes need one number, a pair, or "
            "a pair for each"
        ) from None
