"""What a tensor's values and padding are like, found slab by slab."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .. import _dtypes
from .._array.assignment import asarray
from .._dtypes import NDArray
from .._functions.physical import from_physical
from .._layout import Layout
from .decoded import Decoded
from .derived import Derived
from .slabs import slab_shape
from .sources import InFile, InMemory, SlabBuffer, TensorSource
from .streaming import Progress
from .tensors import Tensor


@dataclass
class Statistics:
    """The first three are of the finite values, or None. Complex ones count by magnitude."""

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    nans: int = 0
    infinities: int = 0
    dirty_padding: int = 0  # elements of padding and gaps with any bit set


def statistics(tensor: Tensor, progress: Progress) -> Statistics:
    stats, source, counted = Statistics(), tensor.source, 0
    padded = tensor.layout.span > tensor.layout.size
    for values in _values(source):
        progress(values.size)
        if padded:
            stats.dirty_padding -= _count_set(values)
        counted = _include(stats, counted, values)
    if padded:
        # Whatever is set in the storage, and is no element, is in padding or a gap.
        stats.dirty_padding += sum(map(_count_set, _storage(source)))
    return stats


def _include(stats: Statistics, counted: int, values: NDArray) -> int:
    """Adds `values` to the `counted` finite ones so far, and returns the new count."""
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c":
            values = np.abs(values, dtype=np.float64)
        elif _dtypes.is_floating(values.dtype) and values.itemsize < 4:
            values = np.asarray(asarray(values, dtype=np.float32))  # NumPy is slow on narrow ones
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            stats.nans += int(np.count_nonzero(np.isnan(values)))
            stats.infinities += int(np.count_nonzero(np.isinf(values)))
            if not (values := values[np.isfinite(values)]).size:
                return counted
            low, high = values.min().item(), values.max().item()
        mean = float(values.mean(dtype=np.float64))
        if not math.isfinite(mean):  # the sum overflowed
            mean = float((values / values.size).sum())
    share = values.size / (counted + values.size)
    stats.mean = (stats.mean or 0) * (1 - share) + mean * share
    stats.min = low if stats.min is None else min(stats.min, low)
    stats.max = high if stats.max is None else max(stats.max, high)
    return counted + values.size


def _values(source: TensorSource | Decoded | Derived) -> Iterator[NDArray]:
    """The elements in flat chunks, in no particular order."""
    for _, slab in source.slabs(slab_shape(source.endpoint), SlabBuffer()):
        dtype = _dtypes.unpacked(slab.dtype)
        dense = slab.to(None if slab.layout.span == slab.size else "C", dtype)
        yield dense.storage.view(dtype)


def _storage(source: TensorSource | Decoded | Derived) -> Iterator[NDArray]:
    if isinstance(source, InFile):
        return _values(replace(source, layout=Layout("C", source.layout.span)))
    array = source.whole()
    return _values(InMemory(from_physical(array.storage, "C", array.layout.span, array.dtype)))


def _count_set(values: NDArray) -> int:
    """By their bits, so that -0.0 counts."""
    if values.itemsize > 8:
        return int(np.count_nonzero(values.view(np.uint64).reshape(values.size, -1).any(axis=1)))
    return int(np.count_nonzero(values.view(f"u{values.itemsize}")))
