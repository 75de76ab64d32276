"""What a mask selects. The result's size depends on values, so NumPy packs it, slab by slab."""

from typing import Any

import numpy as np

from .._dtypes import NDArray, is_packed
from .._graph.calls import Symbolic
from .._graph.methods import dispatch
from .._graph.tracer import untraceable
from .._layout import Layout
from .._layout.slabs import SLAB, in_c_order
from .._program import explain
from .._program.arrays import Array, array_type, new
from .._program.conversion import values
from .._program.replay import replayed, tail_call
from .assignment import asarray

SLAB_BYTES = 1 << 20
_MOST_INDEX_BYTES = 2 << 20
_SPARSE = 8  # with fewer than one in this many, it is quicker to search flat and then divide


@replayed
def nonzero(array_like: Any) -> tuple[Array, ...]:
    if isinstance(array := asarray(array_like), Symbolic):
        raise untraceable("nonzero or indexing with a mask, whose values decide the shape,")
    if not array.ndim or array.device != "cpu" or is_packed(array.dtype):
        return tuple(dispatch.delegate(np.nonzero, array))
    explain.record("numpy", "nonzero")
    if array.size <= SLAB_BYTES:
        return tail_call(indices_of, values(array.to("C", bool)), then=[(_as_arrays,)])  # type: ignore[no-any-return]

    indices, done, seen = np.empty((array.ndim, _count(array)), np.intp), 0, 0
    for box in in_c_order(array.shape, SLAB_BYTES):
        truths = np.asarray(array[box].to("C", bool)).reshape(-1)
        for start in range(0, truths.size, SLAB):
            flat = truths[start : start + SLAB].nonzero()[0] + (seen + start)
            indices[:, done : done + flat.size] = np.unravel_index(flat, array.shape)
            done += flat.size
        seen += truths.size
    return tuple(map(asarray, indices))


def crowded(array: Array, key: Any) -> Array | None:
    """`array[mask]` for a mask of its whole shape; None if the indices take little memory."""
    mask, bytes_each = asarray(key), 8 * array.ndim
    plain = array._type.strided and mask._type.strided
    if plain or is_packed(array.dtype) or array.size * bytes_each <= _MOST_INDEX_BYTES:
        return None
    if (count := _count(mask)) * bytes_each <= _MOST_INDEX_BYTES:
        return None
    explain.record("numpy", "a mask, slab by slab")
    result, done = new(array_type(Layout("C", (count,)), array.dtype)), 0
    for box in in_c_order(array.shape, SLAB_BYTES // array.itemsize):
        chosen = np.asarray(array[box])[np.asarray(mask[box])]
        result._ndarray()[done : done + chosen.size] = chosen
        done += chosen.size
    return result


def assigned(array: Array, key: Any, value: Array) -> bool:
    """`array[mask] = value` for a mask of its whole shape; False if the indices are small."""
    mask = asarray(key)
    if array.size * 8 * array.ndim <= _MOST_INDEX_BYTES or value.shape != (_count(mask),):
        return False
    mask, value = (x.copy() if np.may_share_memory(x, array) else x for x in (mask, value))
    done, source = 0, values(value)
    for box in in_c_order(array.shape, SLAB_BYTES // array.itemsize):
        truths = np.asarray(mask[box])
        if count := int(np.count_nonzero(truths)):
            slab = np.array(array[box])
            slab[truths] = source[done : done + count]
            array[box] = slab
            done += count
    return True


def indices_of(truths: NDArray) -> tuple[NDArray, ...]:
    if truths.ndim == 1 or _SPARSE * np.count_nonzero(truths) >= truths.size:
        return truths.nonzero()
    return np.unravel_index(truths.ravel().nonzero()[0], truths.shape)


def _as_arrays(indices: tuple[NDArray, ...]) -> tuple[Array, ...]:
    return tuple(map(asarray, indices))


def _count(array: Array) -> int:
    return int(np.count_nonzero(array))
