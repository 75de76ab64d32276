"""`asarray` and `copyto`: taking values in."""

from typing import Any

import numpy as np

from .. import _dtypes
from .._dtypes import DType, DTypeLike, NDArray
from .._graph.methods import Methods
from .._interop import importing
from .._program import devices
from .._program.arrays import Array
from .._program.conversion import copy_into
from .._program.replay import replayed_with_numbers, without_replay


@replayed_with_numbers(0)
def asarray(
    obj: Any, /, *, dtype: DTypeLike | None = None, device: Any = None, copy: bool | None = None
) -> Array:
    """`obj` as an Array of the same shape, sharing its memory if it has any.

    `obj` may be an ndarray, any buffer, a PyTorch tensor, an ncnn Mat, a DLPack producer, a CUDA
    array, or numbers. It copies only for another dtype, byte order or `device`, or strides that are
    not whole items; `copy=True` always copies, and `copy=False` raises instead.
    """
    if device is not None:
        return _on_device(obj, dtype, devices.place_of(device), copy)
    if not isinstance(obj, Methods):
        obj, copied = importing.take(obj, None if dtype is None else _dtypes.resolve(dtype), copy)
        copy = None if copied else copy
    result: Any = obj if dtype is None and not copy else obj.to(dtype=dtype, copy=copy)
    return result  # type: ignore[no-any-return]  # in a fused function, a stand-in


def _on_device(obj: Any, dtype: DTypeLike | None, place: int, copy: bool | None) -> Array:
    """A cast is done on the host's side of a transfer, where every cast can be done."""
    name = devices.name_of(place)
    if not isinstance(obj, Methods):
        wanted = None if dtype is None else _dtypes.resolve(dtype)
        obj, copied = importing.take(obj, wanted, copy)
        copy = None if copied else copy
    if obj.device == name:
        return asarray(obj, dtype=dtype, copy=copy)
    if copy is not None and not copy:
        raise ValueError(
            f"asarray: going from {obj.device} to {name} needs a copy, but copy=False; "
            "leave it out to allow one"
        )
    return (
        asarray(obj, dtype=dtype).to_device(name)
        if place
        else asarray(obj.to_device(name), dtype=dtype)
    )


def as_source(obj: Any, dtype: DType) -> Array:
    """`obj` on its way into an array of `dtype`. The cast is left to the copy."""
    return obj if isinstance(obj, Array) else importing.take(obj, dtype)[0]


@replayed_with_numbers(1)
def copyto(dst: "Array | NDArray", src: Any) -> None:
    """Writes `src` into `dst`, broadcasting and casting it, in one pass.

    Either may be an Array, an ndarray or a tensor, and they may overlap. The padding that `dst`
    owns is zeroed; the gaps between its strides are left alone.
    """
    if (destination := importing.destination(dst, "copyto: the destination")) is None:
        without_replay()
        assert isinstance(dst, np.ndarray)
        copyto(stand_in := importing.native_copy(dst), src)
        return np.copyto(dst, stand_in._values())

    source = as_source(src, destination.dtype)
    try:
        return copy_into(destination, fitted(source, destination.ndim))
    except ValueError as error:
        raise type(error)(f"copyto: {error}") from None


def fitted(source: Array, ndim: int) -> Array:
    """Without the leading unit axes that its destination lacks."""
    extra = source.ndim - ndim
    return (
        source.squeeze(range(extra))
        if extra > 0 and source.shape[:extra] == (1,) * extra
        else source
    )
