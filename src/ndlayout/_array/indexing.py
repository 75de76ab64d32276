"""Indexing with arrays and masks, and `.flat`."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, final

import numpy as np

from .._core import DEVICE, ArrayType
from .._dtypes import NDArray, is_packed, unpacked
from .._graph import elementwise, gathers, keys
from .._graph.calls import Symbolic, compute
from .._interop import importing
from .._layout import Layout
from .._program import devices, explain
from .._program.aliasing import check_writable
from .._program.arrays import NO_AXES, Array, Kind, array_type, placed, put, take
from .._program.conversion import moved, values
from .._program.replay import replayed, tail_call, without_replay
from .._symbols import Family
from . import masks
from .assignment import as_source, asarray
from .equivalents import picked_by_numpy, suits_numpy
from .selection import Selection


def is_element(view: Layout, key: Any) -> bool:
    entries = key if isinstance(key, tuple) else (key,)
    return not view.ndim and not any(entry is Ellipsis for entry in entries)


@lru_cache(maxsize=256)
def transitions(kind: Kind) -> Family:
    return Family(_transition)


def _transition(parent: ArrayType, key: Any) -> tuple[int, ArrayType, bool, bool]:
    """The view, whether it is an element, and whether NumPy stores a float there as we do."""
    start, type = placed(parent.layout[key], dtype := parent.dtype)
    is_one = is_element(type.layout, key)
    return start, array_type(NO_AXES, dtype) if is_one else type, is_one, dtype.char in "fd"


def is_traced(key: Any) -> bool:
    """Whether it depends on the arrays of a fused function."""
    entries = key if isinstance(key, tuple) else (key,)
    return any(isinstance(entry, Symbolic) and not entry._is_known for entry in entries)


def gather(array: Array, key: Any) -> Array:
    """A copy, in C order."""
    if is_traced(key):
        words, arrays = keys.parse_or_refuse(key, array.shape)
        return _by_kernels(array, words, None, *keys.unmasked(arrays, masks.nonzero))
    if array._flags & DEVICE:
        return _on_gpu(array, key)
    if _is_mask_of(key, array) and (chosen := masks.crowded(array, key)) is not None:
        return chosen
    entries = key if isinstance(key, tuple) else (key,)
    if _is_quick_for_numpy(array, entries) or not (parsed := keys.parse(key, array.shape)):
        explain.record("numpy", "indexing with arrays")
        return picked_by_numpy(operator.getitem, values(array), _for_numpy(key))
    words, arrays = parsed
    if is_packed(array.dtype):
        return tail_call(_by_offsets, array, words, *map(_values, arrays))  # type: ignore[no-any-return]
    if any(entry.dtype == bool for entry in arrays):  # whose values decide the shape
        return tail_call(_by_masks, array, words, *arrays)  # type: ignore[no-any-return]
    return _by_kernels(array, words, "C", *arrays)


@replayed
def _by_kernels(array: Array, words: tuple[Any, ...], layout: str | None, *indices: Any) -> Array:
    return compute(gathers.index, (array, *indices), None, layout, words=words)


def _on_gpu(array: Array, key: Any) -> Array:
    parsed = keys.parse_or_refuse(key, array.shape)

    def nonzero(mask: Any) -> Sequence[Any]:
        if isinstance(mask, Array) and mask._flags & DEVICE:
            raise devices.no_kernel("indexing with a mask has no GPU kernel", mask._flags)
        without_replay()
        return masks.nonzero(mask)

    indices = keys.unmasked(parsed.arrays, nonzero)
    return with_indices(partial(_by_kernels, array, parsed.words, "C"), array, indices)


def with_indices(function: Callable[..., Array], array: Array, indices: Sequence[Any]) -> Array:
    """Calls it with the indices where the array is. Those from the host are checked at once."""
    if not (place := array._flags & DEVICE):
        return function(*indices)
    parts = list(map(asarray, indices))
    if all(entry._flags & DEVICE for entry in parts):
        return function(*parts)
    without_replay()
    result = function(*[entry if entry._flags & DEVICE else moved(entry, place) for entry in parts])
    devices.gpu(place).wait()
    return result


def _by_masks(array: Array, words: tuple[Any, ...], *arrays: Any) -> Array:
    return _by_kernels(array, words, "C", *keys.unmasked(arrays, masks.nonzero))


def _by_offsets(array: Array, words: tuple[Any, ...], *arrays: Any) -> Array:
    """A kernel would unpack the whole array first."""
    explain.record("numpy", "indexing with arrays")
    offsets = Selection(array.layout, words).offsets(keys.unmasked(arrays, masks.indices_of))
    return asarray(np.asarray(take(array, offsets), order="C"))


def _values(indices: Any) -> Any:
    if not isinstance(indices, Array):
        return indices
    return values(indices.to(dtype=unpacked(indices.dtype)))


def _is_quick_for_numpy(array: Array, entries: tuple[Any, ...]) -> bool:
    """The size is a guess, as if the entries stood for the leading axes. NumPy is good at masks."""
    arrays = [entry for entry in entries if isinstance(entry, Array | np.ndarray | list)]
    if any(getattr(entry, "dtype", None) == np.bool for entry in arrays):
        plain = all(suits_numpy(entry, 0) for entry in arrays if isinstance(entry, Array))
        copied_again = _keeps(entries[0]) and array.nbytes > 4 * masks.SLAB_BYTES
        return plain and suits_numpy(array, 0) and not copied_again
    count = max([len(a) if isinstance(a, list) else a.size for a in arrays], default=1)
    whole = [n for n, entry in zip(array.shape, (*entries, *[...] * array.ndim)) if _keeps(entry)]
    # After a slice, NumPy's result is not in C order, and would be copied again.
    weight = 4 if entries and _keeps(entries[0]) else 1
    return suits_numpy(array, weight * count * math.prod(whole))


def _keeps(entry: Any) -> bool:
    return entry is None or entry is ... or type(entry) is slice


def scatter(array: Array, key: Any, value: Any) -> None:
    check_writable(array)
    value = as_source(value, array.dtype).to(dtype=array.dtype)
    if _is_mask_of(key, array) and not value.ndim and not array.layout.overlaps_itself:
        compute(elementwise.where, (key, value, array), array)
        return
    if array._flags & DEVICE:
        raise devices.no_kernel("assigning by indexing with arrays has no GPU kernel", array._flags)
    explain.record("numpy", "indexing with arrays")
    if array._type.strided:
        tail_call(operator.setitem, values(array), _for_numpy(key), values(value), writes=True)
        return
    without_replay()
    if _is_mask_of(key, array) and masks.assigned(array, key, value):
        return
    if parsed := keys.parse(key, array.shape):
        indices = keys.unmasked(list(map(_values, parsed.arrays)), masks.indices_of)
        Selection(array.layout, parsed.words).write(array, indices, values(value))
    else:
        put(array, array.layout.offsets()[_for_numpy(key)], values(value))


def _compared(ufunc: np.ufunc) -> Any:
    return lambda flat, other: ufunc(flat.base.ravel(), other)


@final
class Flat:
    """What `Array.flat` returns: the elements in C order, to iterate over, read and write."""

    def __init__(self, array: Array) -> None:
        self.base = array
        self._position = 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Array]:
        return self

    def __next__(self) -> Array:
        if self._position >= len(self):
            raise StopIteration
        self._position += 1
        return self[self._position - 1]

    def __getitem__(self, key: Any) -> Array:
        array = self.base
        if type(key) is not int or not array.ndim or not -array.size <= key < array.size:
            return self._at_least_1d()[self._coordinates(key)]
        coordinates = []
        for extent in array.shape[::-1]:
            coordinates.append(key % extent)
            key //= extent
        return array[*coordinates[::-1]]

    def __setitem__(self, key: Any, value: Any) -> None:
        """As in NumPy, too few values are repeated."""
        coordinates = self._coordinates(key)
        source = as_source(value, self.base.dtype)._values()
        if source.size:
            self._at_least_1d()[coordinates] = np.resize(source, np.shape(coordinates[0]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return np.asarray(self.base.flatten(), dtype)

    def copy(self) -> Array:
        return self.base.flatten()

    __eq__, __ne__ = _compared(np.equal), _compared(np.not_equal)
    __lt__, __le__ = _compared(np.less), _compared(np.less_equal)
    __gt__, __ge__ = _compared(np.greater), _compared(np.greater_equal)

    def _at_least_1d(self) -> Array:
        return self.base if self.base.ndim else self.base[None]

    def _coordinates(self, key: Any) -> tuple[Any, ...]:
        size = len(self)
        if isinstance(key, slice) or key is Ellipsis:
            numbers = np.arange(*(slice(None) if key is Ellipsis else key).indices(size))
        else:
            numbers = np.asarray(key)
            np.broadcast_to(0, size)[numbers if numbers.size else []]  # NumPy checks the key
            numbers = np.flatnonzero(numbers) if numbers.dtype == bool else numbers.astype(np.intp)
        if not size:
            return (numbers,) * self.base.ndim
        return np.unravel_index(numbers % size, self.base.shape or (1,))


def _for_numpy(key: Any) -> tuple[Any, ...]:
    entries = key if isinstance(key, tuple) else (key,)
    return tuple(
        values(entry) if isinstance(entry, Array) else importing.readable(entry)
        for entry in entries
    )


def _is_mask_of(key: Any, array: Array) -> bool:
    return isinstance(key, (Array, np.ndarray)) and key.dtype == bool and key.shape == array.shape
