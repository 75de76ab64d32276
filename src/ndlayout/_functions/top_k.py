"""`top_k`."""

import operator
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._dtypes import NDArray, is_packed
from .._graph import top_k as rules
from .._graph.calls import Symbolic, compute
from .._graph.purity import pure
from .._layout.errors import normalize_axes
from .._layout.slabs import SLAB, slabs
from .._program import explain
from .._program.devices import check_on_host
from .._program.replay import replayed, tail_call
from .gathers import take_along_axis

_MOST_ROUNDS = 8  # partitioning costs about as much


class TopK(NamedTuple):
    values: Array
    indices: Array


@pure
@replayed
def top_k(x: Any, k: SupportsIndex, axis: SupportsIndex = -1) -> TopK:
    """The `k` largest elements along `axis`, largest first, and their indices.

    Of equal elements the earlier comes first, and NaN counts as the largest.

    >>> top_k([3, 9, 1, 9], 3).indices
    Array([1, 3, 0], dtype=int64)
    """
    if axis is None:
        raise TypeError("top_k: axis must be one axis, not None; for all elements pass x.ravel()")
    array, count = asarray(x), operator.index(k)
    (axis,) = normalize_axes(operator.index(axis), array.ndim)
    if not 0 <= count <= array.shape[axis]:
        raise ValueError(
            f"top_k: k is {count}, but it must be from 0 to {array.shape[axis]}, the extent of "
            f"axis {axis} in shape {array.shape}"
        )
    if array.dtype.kind == "c" or is_packed(array.dtype):
        raise TypeError(f"top_k: {array.dtype} is not ordered here; cast it, or take its abs")
    if isinstance(array, Symbolic):
        return TopK(*compute(rules.top_k, (array,), k=count, axis=axis))
    if count <= _MOST_ROUNDS:
        largest = compute(rules.top_k, (array,), None, "C", k=count, axis=axis)
        return tail_call(TopK, *largest)  # type: ignore[no-any-return]
    check_on_host(array, f"top_k with k above {_MOST_ROUNDS}")
    return tail_call(_partitioned, array, count, axis)  # type: ignore[no-any-return]


def _partitioned(array: Array, count: int, axis: int) -> TopK:
    explain.record("numpy", "partitioning, slab by slab")
    indices = np.empty((*array.shape[:axis], count, *array.shape[axis + 1 :]), np.int64)
    lines, index_lines = array.moveaxis(axis, -1), np.moveaxis(indices, axis, -1)
    least = [*[1] * (array.ndim - 1), lines.shape[-1]]
    for box in slabs([lines.layout], least) if array.size else ():
        index_lines[box[:-1]] = _largest_in_parts(lines[box], count)
    return TopK(take_along_axis(array, indices, axis), asarray(indices))


def _largest_in_parts(lines: Array, k: int) -> NDArray:
    """The winners so far meet each next part of a long line."""
    length, step = lines.shape[-1], max(2 * SLAB, k)
    ranks = np.asarray(compute(rules.ranks, (lines[..., :step],), None, "C"))
    indices = places = _largest(ranks, k)
    for start in range(step, length, step):
        part = np.asarray(compute(rules.ranks, (lines[..., start : start + step],), None, "C"))
        ranks = np.concatenate([np.take_along_axis(ranks, places, -1), part], -1)
        places = _largest(ranks, k)
        earlier = np.take_along_axis(indices, np.minimum(places, k - 1), -1)
        indices = np.where(places < k, earlier, places + (start - k))
    return indices


def _largest(ranks: NDArray, k: int) -> NDArray:
    """Their indices along the last axis."""
    length = ranks.shape[-1]
    least = np.partition(ranks, length - k)[..., length - k, None]
    chosen = ranks >= least
    if np.count_nonzero(chosen) > least.size * k:  # of those that tie for last, the first
        tied = ranks == least
        room = k - np.count_nonzero(chosen ^ tied, axis=-1, keepdims=True)
        chosen ^= tied & (tied.cumsum(-1) > room)
    places = chosen.ravel().nonzero()[0].reshape(-1, k)
    order = np.argsort(~ranks.take(places), stable=True)
    indices: NDArray = np.take_along_axis(places, order, -1) % length
    return indices.reshape(*ranks.shape[:-1], k)
