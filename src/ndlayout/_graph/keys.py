"""Reads a key that has arrays or masks in it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import is_integer
from .._layout import views
from .._layout.errors import Shape
from .._symbols import as_index
from .calls import Symbolic, take_in
from .gathers import ARRAY
from .methods import Methods


class Key(NamedTuple):
    words: tuple[Any, ...]  # with ARRAY for each index array, and for each axis of a mask
    arrays: list[Any]  # index arrays and masks


def parse_or_refuse(key: Any, shape: Shape) -> Key:
    """For where NumPy cannot be left to judge."""
    if (parsed := parse(key, shape)) is None:
        raise IndexError(
            f"cannot index with {key!r}; use integers, slices, and arrays of integers or bools"
        )
    return parsed


def parse(key: Any, shape: Shape) -> Key | None:
    """None for a key that NumPy has to judge."""
    entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    masks = [entry for entry in entries if _is_array(entry) and not is_integer(entry.dtype)]
    if any(mask.dtype != bool or not mask.ndim for mask in masks):
        return None
    used = sum(entry is not None and entry is not ... for entry in entries)
    spare = len(shape) - used - sum(mask.ndim - 1 for mask in masks)
    words, arrays, axis = list[Any](), list[Any](), 0
    for entry in entries:
        if not _is_array(entry):
            words += views.words_of((entry,)) or ()
            axis += spare if entry is ... else entry is not None
            continue
        if entry.dtype == bool and entry.shape != shape[axis : axis + entry.ndim]:
            if spare < 0 or not entry.size:
                return None
            raise IndexError(
                f"boolean index did not match indexed array: the mask has shape {entry.shape}, "
                f"but from axis {axis} on the array has {shape[axis:]}"
            )
        count = entry.ndim if entry.dtype == bool else 1
        words += [ARRAY] * count
        arrays.append(entry)
        axis += count
    return Key(tuple(words), arrays)


def unmasked(arrays: Sequence[Any], nonzero: Callable[[Any], Sequence[Any]]) -> list[Any]:
    """One array of integers for each ARRAY."""
    return [index for one in arrays for index in (nonzero(one) if one.dtype == bool else [one])]


def as_indices(entry: Any) -> Any:
    """An array, or its stand-in. An empty list counts as integers."""
    if isinstance(entry, Methods | np.ndarray):
        return entry
    array = take_in(entry)[0]
    empty = isinstance(entry, list | tuple | range) and not array.size
    return np.empty(array.shape, np.intp) if empty else array


def _entry(entry: Any) -> Any:
    if isinstance(entry, slice):
        parts = entry.start, entry.stop, entry.step
        return slice(*(None if part is None else as_index(part) for part in parts))
    if entry is None or entry is ...:
        return entry
    if isinstance(entry, Symbolic):
        entry = entry._concrete() if entry._is_known else entry
    if views.is_basic(entry) and not isinstance(entry, tuple | Symbolic):
        return as_index(entry)
    try:
        return as_indices(entry)
    except TypeError:
        return np.array(None)  # of no dtype that indexes


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Methods | np.ndarray)
