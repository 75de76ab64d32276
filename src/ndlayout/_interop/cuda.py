"""Other libraries' CUDA memory: the CUDA array interface, and the order of their work and ours."""

import operator
from typing import Any

import numpy as np

from .. import _dtypes
from .._core import READ_ONLY, ArrayType, on_gpu
from .._cuda.streams import LEGACY, UNKNOWN
from .._layout import Layout
from .._layout.errors import as_shape
from .._layout.layout import describe
from .._program import devices
from .._program.arrays import Array, array_type, new, type_of


def current_stream(ordinal: int) -> int:
    return devices.gpu(devices.place_of_gpu(ordinal)).stream()


def borrowed(
    owner: object,
    address: int,
    type: ArrayType,
    readonly: bool,
    ordinal: int,
    is_plain: bool = False,
) -> Array:
    """It is ready on the current stream. `owner` lives until our last kernel on its memory is done,
    unless it `is_plain`: reused only in that stream's order.
    """
    devices.gpu(device_flags := devices.place_of_gpu(ordinal))
    if not type.nbytes:  # its address may be anything
        return new(type, device_flags)
    return on_gpu(owner, address, type, device_flags | (READ_ONLY if readonly else 0), is_plain)


def hand_over(array: Array, stream: Any) -> None:
    """Makes a DLPack consumer's stream wait for our work."""
    stream = LEGACY if stream is None else stream
    if not isinstance(stream, int) or not (stream == UNKNOWN or 0 < stream < 1 << 64):
        raise BufferError(
            f"stream={stream!r} is not a CUDA stream: pass its handle, 1 or None for the legacy "
            "default stream, 2 for the thread's, or -1 for no ordering"
        )
    array._owner.device.hand_over(array._owner, stream)


def interface(array: Array) -> dict[str, Any]:
    """Version 3. The consumer waits for the stream that it names."""
    type, dtype = array._type, array.dtype
    if _dtypes.is_from_ml_dtypes(dtype):
        raise AttributeError(f"the CUDA array interface has no name for {dtype}; use DLPack")
    if not type.strided:
        raise BufferError(
            f"the CUDA array interface cannot describe the blocks of {describe(array.layout)}; "
            "pass .physical to share the memory, or .to('C')"
        )
    hand_over(array, stream := current_stream(devices.ordinal_of(array._flags)))
    return {
        "version": 3,
        "shape": type.shape,
        "typestr": dtype.str,
        "data": (array._address + type.first if type.size else 0, bool(array._flags & READ_ONLY)),
        "strides": None if array.layout.is_contiguous("C") else array.strides,
        "stream": stream,
    }


def share(producer: Any) -> Array:
    """By its `__cuda_array_interface__`."""
    from .._cuda import driver

    spec = producer.__cuda_array_interface__
    try:
        shape, dtype = as_shape(spec["shape"]), np.dtype(spec["typestr"])
        first, readonly = spec["data"]
        strides = spec.get("strides")
        stream = spec.get("stream")
        first, strides = operator.index(first), strides and tuple(map(operator.index, strides))
    except (KeyError, TypeError, ValueError) as error:
        raise BufferError(f"__cuda_array_interface__ is malformed ({error!r}): {spec}") from None
    if spec.get("mask") is not None:
        raise BufferError("the CUDA array has a mask, which an Array cannot hold; pass its data")
    if stream == 0:
        raise BufferError(
            "__cuda_array_interface__ has stream 0, which is ambiguous; the default stream is 1"
        )
    type = type_of(shape, strides, dtype) if strides and len(strides) == len(shape) else None
    if not strides and dtype.isnative:
        type = array_type(Layout("C", shape), _dtypes.resolve(dtype))
    if type is None:
        raise BufferError(
            f"no layout describes a CUDA array of {dtype} with shape {shape} and byte strides "
            f"{strides}; pass a contiguous copy"
        )
    ordinal = driver.ordinal_of(first) if type.nbytes else 0
    if stream is not None:
        device = devices.gpu(devices.place_of_gpu(ordinal))
        device.order(stream, device.stream())
    return borrowed(producer, first - type.first, type, readonly, ordinal)
