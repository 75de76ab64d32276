"""Applies what a user says that a file holds."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._array.array import Array
from .._dtypes import DType, NDArray, is_packed, size_of
from .._functions.physical import from_physical
from .._layout import Layout, LayoutError, LayoutLike
from .._layout.derived import with_strides
from .._layout.errors import IntsLike, RankError, Shape
from .._platform import blank_pages
from .sources import InFile
from .tensors import Contents, Tensor


class Description(NamedTuple):
    """The arguments of `from_physical`, where they were given."""

    layout: LayoutLike | None = None
    shape: IntsLike | None = None
    dtype: DType | None = None
    offset: int | None = None

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in self)


def described(contents: Contents, description: Description, names: Collection[str]) -> Contents:
    """`description` is of those in `names`. Among many, a layout is for those of its rank."""
    tensors = dict(contents.tensors)
    many = len(names) != 1
    if many and description.dtype is not None and _only_names_items(contents, description.dtype):
        description = description._replace(dtype=None)
    if description.is_empty:
        return contents
    if many and (description.shape is not None or description.dtype is not None):
        raise ValueError(
            f"a shape or dtype describes one tensor, but it has {len(names)}; leave them out"
        )
    fitted = False
    for name in names:
        if weight := tensors[name].weight:
            if many:
                continue
            raise ValueError(f"it is encoded as {weight.scheme}; do not give it a layout or dtype")
        if opaque := tensors[name].opaque:
            if many:
                continue
            raise opaque.unreadable()
        try:
            tensors[name], fitted = as_physical(tensors[name], description), True
        except RankError:
            if not many:
                raise
    if not fitted:
        raise LayoutError(
            f"none of its {len(names)} tensors has the rank of {description.layout!r}"
        )
    return replace(contents, tensors=tensors)


def as_physical(tensor: Tensor, description: Description) -> Tensor:
    """The tensor whose physical array or storage is `tensor`."""
    layout, shape, dtype, _ = description
    dtype = tensor.dtype if dtype is None else dtype
    if tensor.layout not in (Layout(order, tensor.layout.shape) for order in "CF"):
        shape = tensor.layout.shape if shape is None else shape
        if dtype == tensor.dtype and Layout(layout or tensor.layout, shape, dtype) == tensor.layout:
            return tensor
        raise LayoutError(f"it records its own layout, {tensor.layout!r}; do not give it another")
    if layout is None and shape is None and dtype == tensor.dtype:
        return tensor

    tensor = _with_unit_axes(tensor, description)
    source = tensor.source
    if isinstance(source, InFile) and is_packed(tensor.dtype):
        return _of_packed(tensor, source, description._replace(dtype=dtype))
    if is_packed(tensor.dtype):  # `from_physical` takes such items only as bytes
        return Tensor.of(
            _wrapped(tensor.fetch().to("C").storage, description._replace(dtype=dtype))
        )
    if isinstance(source, InFile):
        blank = _blank(tensor)
        wrapped = _wrapped(blank, description)
        target, in_order = wrapped.layout, tensor.layout.is_contiguous("C")
        skipped = wrapped.storage.ctypes.data - blank.ctypes.data if target.size else 0
        start = source.start + skipped
        same_items = size_of(dtype) == tensor.dtype.itemsize
        same_words = same_items and (dtype.kind == "c") == (tensor.dtype.kind == "c")
        if target.format and (same_words or (in_order and not source.swapped)):
            strides = tensor.layout.strides or ()
            in_file = target if in_order else with_strides(target, strides, dtype.itemsize)
            source = replace(source, start=start, layout=in_file, dtype=dtype, bytewise=False)
            return Tensor(source, target, dtype)
    # No layout over the file's own bytes says this, so they are put in order first.
    return Tensor.of(_wrapped(np.asarray(tensor.fetch().to("C")), description))


def _with_unit_axes(tensor: Tensor, description: Description) -> Tensor:
    """A picture, for one, lacks the batch axis of the physical array that it is said to be."""
    stored = tensor.layout
    if (
        description.layout is None
        or description.shape is None
        or stored.ndim < 2
        or not stored.is_contiguous("C")
    ):
        return tensor
    physical_shape = Layout(
        description.layout, description.shape, description.dtype or tensor.dtype
    ).physical_shape
    if stored.shape == physical_shape or squeezed(stored.shape) != squeezed(physical_shape):
        return tensor
    layout = Layout("C", physical_shape)
    if isinstance(tensor.source, InFile):
        return replace(tensor, source=replace(tensor.source, layout=layout), layout=layout)
    return Tensor.of(tensor.fetch().reshape(physical_shape))


def squeezed(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def _of_packed(tensor: Tensor, source: InFile, description: Description) -> Tensor:
    """`from_physical` takes packed items only as bytes, but these have a shape of their own."""
    layout, shape, dtype, _ = description
    if dtype is None or size_of(dtype) != size_of(tensor.dtype):
        raise TypeError(f"it holds {tensor.dtype}, which cannot be read as {dtype}; drop dtype=")
    if shape is None:
        stand_in = replace(tensor, dtype=np.dtype(np.uint8))
        full_layout = isinstance(layout, Layout) and layout
        shape = (full_layout or _wrapped(_blank(stand_in), Description(layout))).shape
    target = Layout("C" if layout is None else layout, shape, dtype)
    result = Tensor(
        replace(source, layout=target, dtype=dtype), target, dtype, bytewise=source.bytewise
    )
    if not target.format or tensor.layout.shape not in (result.stored_shape, (target.span,)):
        raise LayoutError(
            f"{target!r} is stored with shape {result.stored_shape}, but it has shape "
            f"{tensor.layout.shape}; check the format and shape="
        )
    if tensor.layout.is_contiguous("C"):
        return result
    in_file = with_strides(target, tensor.layout.strides or (), 1)
    return replace(result, source=replace(source, layout=in_file, dtype=dtype))


def _wrapped(stored: NDArray, description: Description) -> Array:
    layout = "C" if description.layout is None else description.layout
    try:
        return from_physical(
            stored, layout, description.shape, description.dtype, offset=description.offset
        )
    except LayoutError as error:
        raise type(error)(str(error).removeprefix("from_physical: ")) from None


def _blank(tensor: Tensor) -> NDArray:
    """A stand-in to check a description against. Read-only pages of zeros take no memory."""
    zeros = blank_pages(tensor.nbytes or 1)
    return np.ndarray(tensor.layout.shape, tensor.dtype, zeros)


def _only_names_items(contents: Contents, dtype: DType) -> bool:
    """Whether `dtype` has served to say what a file's untyped items are."""
    sources = (tensor.source for tensor in contents.tensors.values())
    return {s.dtype for s in sources if isinstance(s, InFile) and s.untyped} == {dtype}
