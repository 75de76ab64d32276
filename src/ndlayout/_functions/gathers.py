"""Choosing elements by index. Time and memory are in proportion to the result."""

import operator
from typing import Any, SupportsIndex

import numpy as np

from .._array import masks
from .._array.array import Array
from .._array.assignment import asarray
from .._array.indexing import check_on_host, suits_numpy
from .._dtypes import is_packed
from .._graph import gathers
from .._graph.calls import Out, Symbolic, compute
from .._graph.keys import as_indices
from .._layout import LayoutLike
from .._program import explain
from .._program.conversion import values
from .._program.engines import SMALL, setting
from .._program.replay import replayed, replayed_with_numbers, tail_call
from .delegation import by_numpy, deliver

_MODES = {None: "raise", "raise": "raise", "wrap": "wrap", "clip": "clip"}


@replayed_with_numbers(1)
def take(
    a: Any,
    indices: Any,
    axis: SupportsIndex | None = None,
    out: Out = None,
    mode: Any = "raise",
    *,
    layout: LayoutLike | None = None,
) -> Array:
    """The slices of `a` at these indices along `axis`; without one, its elements in C order.

    An index that is out of range raises IndexError, or with `mode` "wrap" or "clip" is brought in.

    >>> take([10, 20, 30], [[2, 0], [-1, 1]])
    Array([[30, 10],
           [30, 20]], dtype=int64)
    """
    array, chosen = asarray(a), as_indices(indices)
    if not _traced(array, chosen):
        check_on_host(array)
        row = 1 if axis is None else array.size // max(_extent(array, axis), 1)
        # NumPy begins by making its source contiguous.
        size = row * chosen.size + (0 if array.layout.is_contiguous() else array.size)
        if mode not in _MODES or chosen.dtype.kind not in "biu":  # NumPy is lenient, or says why
            return by_numpy(np.take, out, layout, array, indices, axis, mode=mode)
        if suits_numpy(array, size):
            if (
                out is None
                and layout is None
                and (chosen.ndim or (axis is not None and array.ndim > 1))
            ):
                explain.record("numpy", "take")
                arrays = values(array), values(asarray(chosen))
                return tail_call(np.ndarray.take, *arrays, axis, None, mode, then=[(asarray,)])  # type: ignore[no-any-return]
            return by_numpy(np.take, out, layout, array, chosen, axis, mode=mode)
        few = row * chosen.size < SMALL and setting() == "auto" and chosen.ndim
        if (few or is_packed(array.dtype)) and array.ndim and axis is not None and mode == "raise":
            key = (
                *[slice(None)] * (operator.index(axis) % array.ndim),
                chosen.astype(np.intp) if chosen.dtype == bool else chosen,
            )
            return deliver(array[key], out, layout)  # type: ignore[no-any-return]
        layout = "C" if out is None and layout is None else layout
    if mode not in _MODES:
        raise ValueError(f"take: mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return compute(gathers.take, (array, chosen), out, layout, axis=_axis(axis), mode=_MODES[mode])


@replayed
def take_along_axis(
    x: Any,
    /,
    indices: Any,
    axis: SupportsIndex | None = -1,
    *,
    out: Out = None,
    layout: LayoutLike | None = None,
) -> Array:
    """From each line of `x` along `axis`, the elements that the same line of `indices` names.

    >>> take_along_axis([[1, 2], [3, 4]], [[1], [0]])
    Array([[2],
           [3]], dtype=int64)
    """
    array, chosen = asarray(x), as_indices(indices)
    if not _traced(array, chosen):
        check_on_host(array)
        layout = "C" if out is None and layout is None else layout
        if suits_numpy(array, max(chosen.size, array.size)) and chosen.dtype.kind in "iu":
            return by_numpy(np.take_along_axis, out, layout, array, chosen, axis)
    return compute(gathers.take_along_axis, (array, chosen), out, layout, axis=_axis(axis))


def nonzero(a: Any, *, out: Out = None, layout: LayoutLike | None = None) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero, in C order."""
    if out is not None:
        raise TypeError("nonzero: the values decide the size of the result, so it takes no out=")
    found = masks.nonzero(a)
    return found if layout is None else tuple(indices.to(layout) for indices in found)


def _traced(*args: Any) -> bool:
    return any(isinstance(arg, Symbolic) for arg in args)


def _axis(axis: SupportsIndex | None) -> int | None:
    return None if axis is None else operator.index(axis)


def _extent(array: Array, axis: SupportsIndex) -> int:
    return array.shape[array.layout.normalize_axes(axis)[0]] if array.ndim else 1
