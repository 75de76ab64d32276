"""Stable sorts of ndarrays. NumPy's own are several times slower than its unstable ones."""

from typing import Any

import numpy as np

from .._dtypes import NDArray
from .._graph.calls import compute
from .._graph.recipes import joined, recipe
from .._graph.top_k import ranks

_LEAST = 1 << 12  # elements, from which the detour pays


def sort(x: NDArray, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Any:
    stable = stable and (x.size < _LEAST or _has_unlike_equals(x))
    if descending:  # reversing twice keeps equal elements in order
        return np.flip(np.sort(np.flip(x, axis), axis, stable=stable), axis).copy()
    return np.sort(x, axis, stable=stable)


def argsort(x: NDArray, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Any:
    if descending:
        from_the_end = argsort(np.flip(x, axis), axis, stable=stable)
        return from_the_end.shape[axis] - 1 - np.flip(from_the_end, axis)
    is_word = x.dtype in (np.float32, np.int32)
    if not (stable and is_word and axis is not None and _LEAST <= x.size < 1 << 31):
        return np.argsort(x, axis, stable=stable)
    # With its position below it, no two keys are equal.
    lines = np.moveaxis(x, axis, -1)
    keys = np.asarray(
        compute(_keys, (lines, np.arange(lines.shape[-1], dtype=np.int32)), None, "C")
    )
    keys.sort()
    keys &= (1 << 32) - 1
    return np.ascontiguousarray(np.moveaxis(keys, -1, axis))


@recipe
def _keys(x: Any, positions: Any) -> Any:
    return joined(compute(ranks, (x,)), positions)


def _has_unlike_equals(x: NDArray) -> bool:
    """Such as 0.0 and -0.0, or two NaNs. Without them, every sort gives the same."""
    if x.dtype.kind != "f" or x.dtype.itemsize not in (4, 8):
        return x.dtype.kind not in "iu" or x.dtype.itemsize < 4  # whose stable sort is the faster
    bits = x.view(f"i{x.dtype.itemsize}")
    return bool(bits.min() == np.iinfo(bits.dtype).min or np.isnan(x.max()))
