"""Choosing elements by index. Time and memory are in proportion to the result."""

import operator
from typing import Any, SupportsIndex

import numpy as np

from .._array import masks
from .._array.array import Array
from .._array.assignment import asarray
from .._array.equivalents import compute_or_ask_numpy
from .._array.indexing import with_indices
from .._dtypes import is_packed
from .._graph import gathers
from .._graph.calls import Out, Rule, Symbolic
from .._graph.keys import as_indices
from .._layout import LayoutLike
from .._program.replay import replayed, replayed_with_numbers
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
        if mode not in _MODES or chosen.dtype.kind not in "biu":  # NumPy is lenient, or says why
            return by_numpy(np.take, out, layout, array, indices, axis, mode=mode)
        if is_packed(array.dtype) and array.ndim and axis is not None and mode == "raise":
            before = [slice(None)] * array.layout.normalize_axes(axis)[0]
            key = *before, chosen.astype(np.intp) if chosen.dtype == bool else chosen
            return deliver(array[key], out, layout)
        layout = "C" if out is None and layout is None else layout
    if mode not in _MODES:
        raise ValueError(f"take: mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    return _gathered(gathers.take, array, chosen, out, layout, axis=_axis(axis), mode=_MODES[mode])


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
        layout = "C" if out is None and layout is None else layout
    return _gathered(gathers.take_along_axis, array, chosen, out, layout, axis=_axis(axis))


def nonzero(a: Any, *, out: Out = None, layout: LayoutLike | None = None) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not zero, in C order."""
    if out is not None:
        raise TypeError("nonzero: the values decide the size of the result, so it takes no out=")
    per_axis = masks.nonzero(a)
    return per_axis if layout is None else tuple(indices.to(layout) for indices in per_axis)


def _gathered(
    rule: Rule, array: Array, chosen: Any, out: Out, layout: LayoutLike | None, **options: Any
) -> Array:
    def gather(indices: Any) -> Array:
        return compute_or_ask_numpy(rule, (array, indices), out, layout, **options)

    return gather(chosen) if _traced(array, chosen) else with_indices(gather, array, [chosen])


def _traced(*args: Any) -> bool:
    return any(isinstance(arg, Symbolic) for arg in args)


def _axis(axis: SupportsIndex | None) -> int | None:
    return None if axis is None else operator.index(axis)
