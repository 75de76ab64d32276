"""`from_physical`: sees a buffer as the logical array that it holds."""

import operator
import os
from mmap import mmap
from typing import Any

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._core import READ_ONLY, Memory, borrow, view
from .._dtypes import DType, DTypeLike, NDArray, bytes_for, is_packed, size_of
from .._interop import foreign, importing
from .._layout import Layout, LayoutError, LayoutLike, formats
from .._layout.derived import with_strides
from .._layout.errors import IntsLike, RankError, Shape, as_shape, naming
from .._layout.layout import context, describe, resolve, wrap
from .._layout.wrong_size import readings_of_size
from .._program.arrays import on_ndarray, placed, viewed_like_an_ndarray
from .._program.replay import replayed, without_replay


@replayed
def from_physical(
    buffer: Any,
    layout: LayoutLike,
    shape: IntsLike | None = None,
    dtype: DTypeLike | None = None,
    *,
    offset: int | None = None,
) -> Array:
    """The array that `buffer` holds in `layout`. It never copies; `Array.physical` is its inverse.

    The buffer is flat, or has the physical shape. `shape` is the logical one, and is needed for a
    flat buffer or a format that pads. `dtype` reinterprets the bytes, and is needed for raw ones.
    A flat buffer must have just the right length, unless `offset` (in bytes) says where in it the
    array starts. It may lack the gap after the last element.

    >>> import numpy as np
    >>> pixels = np.zeros((1, 480, 640, 3), np.uint8)
    >>> from_physical(pixels, "nhwc").shape
    (1, 3, 480, 640)
    """
    if dtype is not None and buffer.__class__ in (bytes, bytearray, mmap):  # so that it is replayed
        return from_physical(np.frombuffer(buffer, np.uint8), layout, shape, dtype, offset=offset)
    if (on_gpu := _on_gpu(buffer)) is not None:
        return viewed_like_an_ndarray(
            on_gpu, lambda plain: from_physical(plain, layout, shape, dtype, offset=offset)
        )
    with naming("from_physical"):
        array, dtype = _typed(buffer, dtype)
        if shape is not None:
            shape = as_shape(shape)
        elif isinstance(layout, Layout):
            shape = layout.shape
        else:
            shape = _logical_shape(layout, array, dtype, offset)
        try:
            target = resolve(layout, shape, size_of(dtype))
        except RankError as error:
            if shape != array.shape:
                raise
            raise RankError(f"{error}. shape= is the logical shape, not the buffer's") from None
        # Packed bytes have no physical shape to check.
        flat = array.ndim == 1 or (is_packed(dtype) and array.flags.c_contiguous)
        if flat and (offset is not None or array.flags.c_contiguous):
            return _flat(array, target, dtype, offset)
        if offset is not None:
            raise LayoutError(
                f"offset= needs a flat buffer, not one of shape {array.shape}; slice it instead"
            )
        return _shaped(array, dtype, target, isinstance(layout, str))


def _on_gpu(buffer: Any) -> Array | None:
    """There a strided Array is a buffer too, since `physical` gives one."""
    if isinstance(buffer, np.ndarray) or not foreign.is_on_gpu(buffer):
        return None
    shared = buffer if isinstance(buffer, Array) else importing.take(buffer, None, False)[0]
    return shared if shared._type.strided else None


def _typed(buffer: Any, dtype: DTypeLike | None) -> tuple[NDArray, DType]:
    if isinstance(buffer, Array):
        raise TypeError(
            "from_physical: an Array has a layout already; pass its .storage or .physical"
        )
    if isinstance(buffer, np.ndarray):
        array = buffer if buffer.__class__ is np.ndarray else np.asarray(buffer)
    elif importer := foreign.importer(type(buffer)):  # type: ignore[arg-type]
        shared = importer(buffer, None if dtype is None else _dtypes.resolve(dtype), False)
        if not shared._type.strided:
            raise TypeError("from_physical: a packed Mat has a layout already; use nl.asarray")
        array = shared._ndarray()
    elif isinstance(buffer, str | os.PathLike):
        raise TypeError("from_physical: a path is not a buffer; nl.load opens a file")
    else:
        try:
            array = np.asarray(memoryview(buffer))
        except TypeError:
            raise TypeError(
                f"from_physical: {type(buffer).__name__} is not a buffer; pass an ndarray, bytes, "
                "or another object with the buffer protocol or __cuda_array_interface__"
            ) from None
        if dtype is None and array.dtype == np.uint8 and array.ndim == 1:
            raise LayoutError("raw bytes do not say what they hold; pass dtype=, as in 'float32'")
    if array.dtype.hasobject or not array.dtype.isnative:
        _dtypes.resolve(array.dtype)
    if is_packed(array.dtype):
        raise TypeError(
            f"from_physical: an ndarray of {array.dtype} has a byte for each item; use nl.asarray "
            "to pack it, or pass packed uint8 with dtype="
        )
    return array, _dtypes.resolve(array.dtype if dtype is None else dtype)


def _reinterpreted(array: NDArray, dtype: DType) -> NDArray:
    """It has the shape and strides of the buffer's items in that dtype."""
    if not is_packed(dtype) and dtype.itemsize == array.itemsize:
        return array
    if is_packed(dtype):
        raise LayoutError(f"{dtype} needs a contiguous buffer of packed bytes, and its shape=")
    try:
        return array.view(dtype)
    except ValueError:
        raise LayoutError(
            f"a {array.dtype} buffer of shape {array.shape} and strides {array.strides} cannot be "
            f"read as {dtype}: its last axis must be contiguous and hold whole items"
        ) from None


def _logical_shape(text: str, array: NDArray, dtype: DType, offset: int | None) -> Shape:
    """Read off the buffer, where that takes no guess."""
    if not isinstance(text, str):
        resolve(text, (), None)
    if offset is not None:
        raise LayoutError("offset= leaves the length open; pass the logical shape=")
    physical = _reinterpreted(array, dtype).shape
    fix = f"pass the logical shape= (the buffer has shape {physical})"
    try:
        with naming(context(text, physical)):
            # Three channels suit every format, and the extents do not change the axis order.
            pattern = formats.parse(text, (3,) * len(physical), dtype.itemsize)
    except RankError:
        raise RankError(f"{text!r} is blocked, or is not for {len(physical)} axes; {fix}") from None
    if pattern.pads_extents or (len(physical) == 1 and pattern.needs_itemsize):
        raise LayoutError(f"{text!r} may pad its axes, so their true extents are unknown; {fix}")
    extents = {entry.axis: extent for entry, extent in zip(pattern.entries, physical)}
    return tuple(extents[axis] for axis in range(len(physical)))


def _flat(array: NDArray, layout: Layout, dtype: DType, offset: int | None) -> Array:
    if not array.flags.c_contiguous:
        raise LayoutError(f"a flat buffer must be contiguous, but its stride is {array.strides[0]}")
    start, needed = operator.index(offset or 0), bytes_for(layout.span, dtype)
    if start < 0:
        raise LayoutError(f"offset={start} is negative; it counts bytes from the buffer's start")
    if array.nbytes - start < needed:
        # Producers often stop at the last element, as in a pitched frame's last row.
        trimmed = wrap(layout._form._replace(span=layout._form.bounds()[1]))
        needed = bytes_for(trimmed.span, dtype)
        if array.nbytes - start < needed:
            raise _wrong_length(layout, dtype, array.nbytes, offset)
        layout = trimmed
    elif offset is None and array.nbytes > needed:
        raise _wrong_length(layout, dtype, array.nbytes, offset)
    return _on(array, layout, dtype, start)


def _wrong_length(layout: Layout, dtype: DType, nbytes: int, offset: int | None) -> LayoutError:
    pads = [
        f"axis {number} pads from {axis.extent} to {axis.padded}"
        for number, axis in enumerate(layout._form.axes)
        if axis.padded > axis.extent
    ]
    needed = bytes_for(layout.span, dtype)
    text = f"{describe(layout)} with shape {layout.shape} needs {needed} bytes of {dtype}"
    if pads:
        text += f" ({', '.join(pads)})"
    text += f", but the buffer has {nbytes}"
    if offset:
        return LayoutError(f"{text}, of which offset= skips {offset}")
    if is_packed(dtype):
        text += f". Each item takes {_dtypes.packing_of(dtype).bits} bits"
    elif readings := readings_of_size(layout, dtype.itemsize, nbytes):
        text += f". That is the size of {'; or of '.join(readings)}"
    elif nbytes < needed:
        text += ". No usual layout or dtype has that size: check the shape, and that it is whole"
    if nbytes > needed:
        text += ". If the array is only a part of it, pass offset="
    return LayoutError(text)


def _shaped(buffer: NDArray, dtype: DType, layout: Layout, own_strides: bool) -> Array:
    """With `own_strides`, an unblocked layout gives only the order, and the buffer the strides."""
    array, dims, itemsize = (
        _reinterpreted(buffer, dtype),
        layout._form.physical_axes(),
        dtype.itemsize,
    )
    if array.shape != layout.physical_shape:
        other_size = array.size != layout.span
        readings = readings_of_size(layout, itemsize, array.nbytes) if other_size else []
        raise LayoutError(
            f"{describe(layout)} with shape {layout.shape} needs a flat buffer or one of shape "
            f"{layout.physical_shape}, not {array.shape}"
            + (f". That is the size of {readings[0]}" if readings else "")
        )
    if not array.size:
        return _on(buffer, layout, dtype)
    moving = [(dim, step) for dim, step in zip(dims, array.strides) if dim.extent > 1]
    fits = all(dim.stride * itemsize == step for dim, step in moving)
    whole = all(step % itemsize == 0 for _, step in moving)
    if layout.format is None or not (
        fits or (own_strides and whole and layout.strides is not None)
    ):
        raise LayoutError(
            f"{describe(layout)} needs the byte strides "
            f"{tuple(dim.stride * itemsize for dim in dims)}, but the buffer has "
            f"{array.strides}; make it contiguous, or pass it flat"
        )
    if fits and not layout._form.base:
        if _reach(array) >= layout.span * itemsize:
            return _on(buffer, layout, dtype)
        if (roomy := _with_room(array, layout)) is not None:
            return roomy
    strides = [step // itemsize for step in array.strides]
    return _on(buffer, with_strides(layout, strides, itemsize), dtype)


def _reach(array: NDArray) -> int:
    """The bytes from its lowest address to its highest."""
    steps = zip(array.shape, array.strides)
    return array.itemsize + sum((extent - 1) * abs(stride) for extent, stride in steps)


def _on(buffer: NDArray, layout: Layout, dtype: DType, skipped: int = 0) -> Array:
    """`layout` counts from that many bytes after the buffer's lowest address."""
    start, type = placed(layout, dtype)
    return on_ndarray(buffer, skipped + start, type)


def _with_room(array: NDArray, layout: Layout) -> Array | None:
    """The buffer with the gap after its last row, if whatever owns it has that gap too."""
    without_replay()  # its owner is not in the signature
    owner: Any = array
    while isinstance(owner, memoryview) or getattr(owner, "base", None) is not None:
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    if not isinstance(owner, np.ndarray | Memory):
        return None
    memory, whole, (_, type) = borrow(array), borrow(owner), placed(layout, array.dtype)
    start, flags = memory.address - whole.address, READ_ONLY if memory.readonly else 0
    return view(whole, start, type, flags) if start + type.nbytes <= whole.nbytes else None
