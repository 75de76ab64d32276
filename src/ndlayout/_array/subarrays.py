"""The lazy sequence of an array's sub-arrays."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, SupportsIndex, final, overload

from .._layout import subarrays

if TYPE_CHECKING:
    from .array import Array


@final
class Subarrays(Sequence["Array"]):
    """What `Array.subarrays` returns. Each view is made when it is asked for."""

    def __init__(
        self, array: Array, axes: tuple[int, ...], keepdims: bool, numbers: range | None = None
    ) -> None:
        others = [extent for axis, extent in enumerate(array.shape) if axis not in axes]
        self._array, self._axes, self._keepdims = array, axes, keepdims
        self._numbers = range(math.prod(others)) if numbers is None else numbers

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, key: SupportsIndex) -> Array: ...
    @overload
    def __getitem__(self, key: slice) -> Subarrays: ...
    def __getitem__(self, key: SupportsIndex | slice) -> Array | Subarrays:
        if isinstance(key, slice):
            return Subarrays(self._array, self._axes, self._keepdims, self._numbers[key])
        if not -len(self) <= operator.index(key) < len(self):
            raise IndexError(f"sub-array {key} is out of bounds: there are {len(self)}")
        index = subarrays.key_of(self._array.shape, self._axes, self._numbers[key], self._keepdims)
        return self._array[(*index, ...)]

    def __iter__(self) -> Iterator[Array]:
        if self._numbers != range(len(self._numbers)) or self._keepdims:
            return super().__iter__()
        extents = enumerate(self._array.shape)
        choices = [[slice(None)] if axis in self._axes else range(n) for axis, n in extents]
        keys = itertools.product(*choices, [...])
        return map(self._array.__getitem__, itertools.islice(keys, len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} sub-arrays along axes {self._axes} of shape {self._array.shape}>"
