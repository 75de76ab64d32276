"""The Array."""

from __future__ import annotations

import operator
import re
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, SupportsIndex, TypeVar, cast, final

import numpy as np

from .. import _dtypes
from .._caches import memoised
from .._core import DEVICE, SCALAR, ArrayBase, ArrayType, array_subclass
from .._dtypes import DTypeLike, NDArray, is_packed, size_of
from .._graph.methods import Methods, dispatch, unpacked
from .._interop import pickling
from .._layout import Layout, LayoutError, LayoutLike, views
from .._layout.derived import copy_layout
from .._layout.errors import IntsLike, Shape, check_order
from .._layout.layout import Order, describe, resolve, strided, wrap
from .._layout.pattern import pattern_of
from .._program import devices
from .._program.arrays import (
    BYTE,
    NO_AXES,
    host_double,
    in_bytes,
    storage,
    view,
    viewed_like_an_ndarray,
)
from .._program.conversion import converted, moved
from .._program.replay import replayed, replayed_with_numbers
from . import indexing, masks
from .assignment import asarray, copyto
from .exporting import Exporter
from .subarrays import Subarrays

_T = TypeVar("_T")

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")


@memoised(256)
def _physical(type: ArrayType) -> tuple[Shape, int, Shape]:
    """Its extents, and its start and strides in bytes."""
    if is_packed(type.dtype):
        raise TypeError(f"physical: no ndarray packs {type.dtype} as an Array does; use .storage")
    if pattern_of(form := type.layout._form) is None:
        raise LayoutError(
            f"physical: no format names {type.layout!r}; use .storage with .layout.offsets(), or "
            ".copy() for an array that has one"
        )
    dims, size = form.physical_axes(), type.dtype.itemsize
    strides = tuple([in_bytes(dim.stride, size) for dim in dims])
    return tuple([dim.extent for dim in dims]), form.base * size, strides


def _made_by_the_core(statement: type[_T]) -> type[_T]:
    made: type[_T] = array_subclass(statement.__bases__)
    # Assigning `__eq__` connects all comparisons, which a class with a C base does not inherit.
    for name, value in {**vars(statement), "__eq__": Methods.__eq__}.items():
        setattr(made, name, value)
    return made


@_made_by_the_core
@final
class Array(ArrayBase, Exporter, Methods):
    """An n-dimensional array in any layout. Make one with `asarray`, `from_physical` or `zeros`.

    Its shape and indices are logical: they do not depend on the layout.

    >>> import ndlayout as nl
    >>> x = nl.asarray([[1, 2, 3], [4, 5, 6]]).to("Ba2b", "int8")
    >>> x
    Array([[1, 2, 3],
           [4, 5, 6]], dtype=int8, layout='Ba2b')
    >>> x.storage
    array([1, 2, 4, 5, 3, 0, 6, 0], dtype=uint8)
    """

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Array:
        raise TypeError("make an Array with nl.asarray, nl.from_physical, nl.zeros or the like")

    @property
    def strides(self) -> tuple[int, ...]:
        """The strides in bytes, as in NumPy. A blocked array raises AttributeError."""
        if self._type.strided:
            return (host_double(self) if self._flags & DEVICE else self)._ndarray().strides
        if self.layout.strides is None:
            raise AttributeError(f"{self.layout!r} is blocked, so it has no strides; see .physical")
        raise AttributeError(f"{self.dtype} has no strides in bytes; see .layout.strides")

    @property
    def physical(self) -> NDArray:
        """The same memory as an ndarray, with its axes and blocks in memory order.

        On a GPU it is a strided Array, which other libraries take through DLPack. So is `storage`.
        """
        shape, start, strides = _physical(self._type)
        if self._flags & DEVICE:
            offset, *steps = (nbytes // self.dtype.itemsize for nbytes in (start, *strides))
            return cast(NDArray, self._view(strided(shape, tuple(steps), offset)))
        memory: Any = self._memory
        return np.ndarray(shape, self.dtype, memory, start, strides or None)

    @property
    def storage(self) -> NDArray:
        """The bytes that the layout spans, from the lowest address: a flat uint8 view."""
        if self._flags & DEVICE:
            return cast(NDArray, view(self, Layout("C", (self._type.nbytes,)), BYTE))
        return storage(self)

    @property
    def base(self) -> NDArray:
        """The same as `storage`. It is never None, so Dask and others treat an Array as a view."""
        return self.storage

    # Converting

    @replayed
    def to(
        self,
        layout: LayoutLike | None = None,
        dtype: DTypeLike | None = None,
        *,
        copy: bool | None = None,
    ) -> Array:
        """The same values in another layout or dtype, converted in one pass.

        By default it copies only if it must; `copy=True` always does, and `copy=False` raises
        instead. Without `layout`, a copy keeps the axis order, blocks and alignment.

        >>> asarray([[1, 2, 3], [4, 5, 6]]).to("ba", "uint8").storage
        array([1, 4, 2, 5, 3, 6], dtype=uint8)
        """
        dtype = self.dtype if dtype is None else _dtypes.resolve(dtype)
        may_share = not copy and dtype == self.dtype
        if layout is None:
            if may_share:
                return self
            target = copy_layout(self.layout, size_of(dtype))
        elif layout.__class__.__module__ == "torch":
            raise TypeError(
                f"to takes a layout, not {layout!r}: this is an Array, which PyTorch takes with "
                "torch.from_dlpack(x). A model's inputs are tensors with return_tensors='pt'"
            )
        else:
            try:
                target = resolve(layout, self.shape, size_of(dtype))
            except LayoutError as error:
                if str(layout).partition(":")[0] in ("cpu", "cuda"):
                    raise LayoutError(f"to takes a layout; use .to_device('{layout}')") from None
                if re.fullmatch(r"(b?float|u?int|complex)\d\w*|bool", str(layout)):
                    raise LayoutError(
                        f"to takes a layout first; use .to(dtype={layout!r})"
                    ) from None
                raise LayoutError(f"to: {error}") from None
            if may_share and _is_relabelling(self.layout, target):
                # `save` keeps an order of axes only if it was asked for by name.
                unnamed = not self.layout._name and not self.layout.is_contiguous("C")
                same = target._form == self.layout._form and not (target._name and unnamed)
                return self if same else self._view(target)
        if copy is not None and not copy:
            raise ValueError(
                f"to: going from {self.dtype} {describe(self.layout)} to {dtype} "
                f"{describe(target)} needs a copy, but copy=False; leave it out to allow one"
            )
        return converted(self, target, dtype, self._flags & SCALAR)

    @replayed
    def copy(self, order: str = "K") -> Array:
        """A copy in "C" or "F" order, or by default with the same order, blocks and alignment."""
        return self.to(None if order == "K" else self._order(order), copy=True)

    @replayed
    def astype(
        self, dtype: DTypeLike, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Array:
        """The values in another dtype, and by default the same format. See `to`."""
        wanted = _dtypes.resolve(dtype)
        if casting != "unsafe" and not np.can_cast(self.dtype, wanted, casting):
            raise TypeError(f"astype: {self.dtype} to {wanted} is no {casting!r} cast")
        return self.to(None if order == "K" else self._order(order), wanted, copy=copy or None)

    @replayed
    def flatten(self, order: str = "C") -> Array:
        """`ravel`, always as a copy."""
        if order != "K":
            return self.reshape(-1, order=self._order(order), copy=True)
        return self.ravel(order).copy()

    def _order(self, order: str) -> Order:
        if order == "A":
            return self.layout.order or "C"
        check_order(order)
        return "C" if order == "C" else "F"

    @replayed
    def view(self, dtype: DTypeLike | None = None) -> Array:
        """The same bytes as another dtype. A blocked array cannot change its item size."""
        wanted = self.dtype if dtype is None else _dtypes.resolve(dtype)
        if size_of(wanted) == size_of(self.dtype):
            return view(self, self.layout, wanted)
        if is_packed(self.dtype) or is_packed(wanted):
            raise LayoutError(
                f"view: {self.dtype} and {wanted} differ in size; use .storage and from_physical"
            )
        if not self._type.strided:
            raise LayoutError(
                f"view: {self.layout!r} is blocked, so it cannot go from {self.dtype} to "
                f"{wanted}; use .physical.view(dtype)"
            )
        return viewed_like_an_ndarray(self, lambda plain: asarray(plain.view(wanted)))

    def item(self, *index: Any) -> Any:
        """One element as a Python number."""
        if self._type.strided and not self._flags & DEVICE:
            return self._ndarray().item(*index)
        if index:
            key = unpacked(index)
            if not isinstance(key, tuple):
                key = self.flat._coordinates(key)[: self.ndim]
            return self[key].item()
        return self._as_number().item()

    # Views

    def _view(self, layout: Layout) -> Array:
        return view(self, layout, self.dtype)

    def _viewed(self, change: Callable[..., Layout], *args: Any, readonly: bool = False) -> Array:
        return view(self, change(self.layout, *args), self.dtype, readonly)

    # The core indexes, with the help of these. Basic indexing gives a view; a single element,
    # arrays and masks give a copy.

    def _transition(self, key: Any) -> tuple[int, ArrayType, bool, bool]:
        return indexing.transitions(self._type.kind)(self._type, key)  # type: ignore[no-any-return]

    @replayed
    def _get(self, key: Any) -> Array:
        if not views.is_basic(key) or indexing.is_traced(key):
            return indexing.gather(self, key)
        part = self._view(self.layout[key])
        is_element = indexing.is_element(part.layout, key)
        return converted(part, NO_AXES, self.dtype, SCALAR) if is_element else part

    @replayed_with_numbers(2)
    def _set(self, key: Any, value: Any) -> None:
        if views.is_basic(key):
            copyto(self._view(self.layout[key]), value)
        else:
            indexing.scatter(self, key, value)

    _assign = copyto

    def __iter__(self) -> Iterator[Array]:
        return map(self.__getitem__, range(len(self)))

    @property
    def flat(self) -> indexing.Flat:
        """The elements in C order, to iterate over, read and write."""
        return indexing.Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[...] = values

    @replayed
    def ravel(self, order: str = "C") -> Array:
        """The elements along one axis: a view if they are evenly spaced; see `reshape`."""
        if order == "K":
            return dispatch.delegate(np.ravel, self, order)  # type: ignore[no-any-return]
        return self.reshape(-1, order=self._order(order))

    @replayed
    def reshape(self, *shape: Any, order: Order = "C", copy: bool | None = None) -> Array:
        """The same elements in another shape, where one extent may be -1.

        It is a view if the blocked axes are untouched and NumPy could view the rest, and otherwise
        a copy in C order. That of a blocked array is read-only, since a write to it would be lost.
        `copy=True` always gives a writable copy, and `copy=False` raises instead.
        """
        check_order(order)
        if copy is not None and not copy:
            return self._view(self.layout.reshape(unpacked(shape), order))
        target = views.resolve_shape(unpacked(shape), self.shape)
        if not copy and (form := views.reshape(self.layout._form, target, order)):
            return self._view(wrap(form))
        dense = self.to(order, copy=True)
        result = dense._view(dense.layout.reshape(target, order)).to("C")
        if copy or self.layout.strides is not None:
            return result
        return view(result, result.layout, self.dtype, readonly=True)

    def subarrays(self, axes: IntsLike, *, keepdims: bool = False) -> Subarrays:
        """The views that span `axes`, as a lazy sequence in C order of the other axes.

        The order of `axes` does not matter. `keepdims` keeps the other axes, with extent 1.
        """
        return Subarrays(self, self.layout.normalize_axes(axes), keepdims)

    # What only an array that exists can do

    @replayed_with_numbers(1)
    def fill(self, value: Any) -> None:
        """Sets every element."""
        copyto(self, value)

    def sort(self, *args: Any, **kwargs: Any) -> None:
        """Sorts in place, as `ndarray.sort` does."""
        dispatch.delegate(np.ndarray.sort, self, *args, **kwargs)

    def partition(self, *args: Any, **kwargs: Any) -> None:
        """Partitions in place, as `ndarray.partition` does."""
        dispatch.delegate(np.ndarray.partition, self, *args, **kwargs)

    def put(self, indices: Any, values: Any, mode: Any = "raise") -> None:
        """Sets the elements at these flat indices, as `ndarray.put` does."""
        dispatch.delegate(np.put, self, indices, values, mode)

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Array:
        """The slices for which `condition` holds, as `ndarray.compress` gives them."""
        return dispatch.delegate(np.compress, condition, self, *args, **kwargs)  # type: ignore[no-any-return]

    def nonzero(self) -> tuple[Array, ...]:
        """For each axis, the indices of the elements that are not zero."""
        return masks.nonzero(self)

    # Protocols

    @property
    def _is_scalar(self) -> bool:
        return bool(self._flags & SCALAR)

    def _operate(self, ufunc: np.ufunc, *args: Any) -> Any:
        return dispatch.operate(ufunc, args)

    def _update(self, ufunc: np.ufunc, other: Any) -> Any:
        return dispatch.operate(ufunc, (self, other), None if self._is_scalar else self)

    def __hash__(self) -> int:
        if not self._is_scalar:
            raise TypeError("unhashable type: 'Array'; only elements and reductions' results hash")
        number = self.item()
        return hash(number) if number == number else object.__hash__(self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The `ndlayout` module, as the array API's namespace."""
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(f"array API version {api_version!r} is not one of {API_VERSIONS}")
        return sys.modules["ndlayout"]

    @property
    def device(self) -> str:
        """Where it lies: "cpu", or a GPU such as "cuda:0"."""
        return devices.name_of(self._flags)

    @replayed
    def to_device(self, device: Any, /, *, stream: Any = None) -> Array:
        """A copy on `device`: "cpu", "cuda" or "cuda:N". If it is there already, the array itself.

        The copy has the layout that `copy` gives, and is complete when the call returns.
        """
        place = devices.place_of(device)
        if stream is not None:
            raise ValueError(
                f"to_device waits for its copy, so stream must be None, not {stream!r}"
            )
        return moved(self, place)

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __round__(self, ndigits: int | None = None) -> Any:
        return round(self.item()) if ndigits is None else self.round(ndigits)

    def __reduce_ex__(self, protocol: SupportsIndex, /) -> tuple[Any, ...]:
        if self._is_scalar:
            return operator.getitem, (self[...], ())
        return pickling._unpickle_array, pickling.dump(self, operator.index(protocol))

    def __copy__(self) -> Array:
        return self.copy()

    def __deepcopy__(self, memo: object) -> Array:
        return self.copy()


def _is_relabelling(old: Layout, new: Layout) -> bool:
    """Whether the same bytes serve: `new` may claim no padding or gap that `old` does not own."""
    return old == new or (old.span == new.span == new.size and old.same_mapping(new))
