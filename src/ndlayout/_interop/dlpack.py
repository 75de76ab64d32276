"""DLPack, in both directions. The capsules themselves are native: see `_core.pyi`."""

import atexit
import math
import struct
from functools import lru_cache
from typing import Any

from .. import _dtypes
from .._core import (
    DEVICE,
    READ_ONLY,
    ArrayType,
    from_capsule,
    stop_deleters,
    to_capsule,
    view,
)
from .._layout import Layout, LayoutError
from .._layout.derived import dense_layout
from .._layout.errors import MAX_BYTES, as_shape
from .._layout.form import lowest_offset
from .._layout.layout import describe, strided
from .._program import devices
from .._program.arrays import Array, array_type
from .._program.conversion import converted, moved
from .._program.recording import conclude, derive
from . import cuda

CPU = 1, 0  # the device's type and number
CUDA, MANAGED = 2, 13

_VERSION = 1, 1
_LEGACY, _READ_ONLY, _COPIED = -1, 1, 2
_TYPES = {
    **{f"int{bits}": (0, bits) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"uint{bits}": (1, bits) for bits in (2, 4, 8, 16, 32, 64)},
    **{f"float{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"complex{bits}": (5, bits) for bits in (64, 128)},
    "bfloat16": (4, 16),
    "bool": (6, 8),
    "float8_e4m3b11fnuz": (9, 8),
    "float8_e4m3fn": (10, 8),
    "float8_e4m3fnuz": (11, 8),
    "float8_e5m2": (12, 8),
    "float8_e5m2fnuz": (13, 8),
    "float8_e8m0fnu": (14, 8),
    "float6_e2m3fn": (15, 6),
    "float6_e3m2fn": (16, 6),
    "float4_e2m1fn": (17, 4),
}
_NAMES = {code: name for name, code in _TYPES.items()}

atexit.register(stop_deleters)


def export(
    array: Array,
    stream: Any,
    max_version: tuple[int, int] | None,
    device: tuple[int, int] | None,
    copy: bool | None,
) -> object:
    device_flags = (
        array._flags & DEVICE if device is None else _device_flags(array, tuple(device), copy)
    )
    if stream is not None and not device_flags:
        raise BufferError(f"the CPU has no streams, so stream must be None, not {stream!r}")
    copy = copy or device_flags != array._flags & DEVICE
    layout = array.layout
    if copy:
        layout = Layout("C", layout.shape) if layout.strides is None else dense_layout(layout)
        array = moved(converted(array, layout, array.dtype), device_flags)
    readonly, versioned = array._flags & READ_ONLY, max_version is not None and max_version[0] >= 1
    description = _description(array._type, versioned)
    if device_flags:
        derive(cuda.hand_over, array, stream)
    if versioned:
        access = _READ_ONLY if readonly else 0
        return conclude(to_capsule, array, description, _COPIED if copy else access)
    if readonly:
        raise BufferError(
            "the array is read-only, which a legacy DLPack capsule cannot say; "
            "ask for max_version=(1, 0), or pass a copy"
        )
    return conclude(to_capsule, array, description, _LEGACY)


def device_of(flags: int) -> tuple[int, int]:
    return (CUDA, devices.ordinal_of(flags)) if flags & DEVICE else CPU


def device_type(producer: Any) -> int | None:
    return producer.__dlpack_device__()[0] if hasattr(producer, "__dlpack_device__") else None


def share(producer: Any, options: dict[str, Any]) -> Array:
    """`options` are further keywords for `__dlpack__`, which an old producer does without."""
    kind = None if "dl_device" in options else device_type(producer)
    order = {"stream": cuda.current_stream(producer.__dlpack_device__()[1])} if kind == CUDA else {}
    if kind == MANAGED:  # so that the producer finishes its work before the host reads
        options = options | {"dl_device": CPU}
    try:
        capsule = producer.__dlpack__(max_version=_VERSION, **order, **options)
    except TypeError:
        capsule = producer.__dlpack__(**order)
    return consume(capsule)


def consume(capsule: object, legacy_is_readonly: bool = True, is_plain: bool = False) -> Array:
    """A legacy capsule cannot say whether it may be written. `is_plain` is for `cuda.borrowed`."""
    memory, description = from_capsule(capsule, legacy_is_readonly)
    type, ordinal = _described(description)
    if ordinal is None:
        return view(memory, 0, type, 0)
    return cuda.borrowed(memory.owner, memory.address, type, memory.readonly, ordinal, is_plain)


def _device_flags(array: Array, device: tuple[int, ...], copy: bool | None) -> int:
    """Of the devices that a consumer may ask for, only the array's own and the CPU are served."""
    current = device_of(array._flags)
    if device != current and (device != CPU or (copy is not None and not copy)):
        where = devices.name_of(array._flags) if current != CPU else "the CPU"
        raise BufferError(
            f"the array is on {where}, {current}, and cannot be exported to {device}; "
            "move it with .to_device() first"
        )
    return array._flags & DEVICE if device == current else 0


def _description(type: ArrayType, versioned: bool) -> bytes:
    layout, dtype, shape, strides = type.layout, type.dtype, type.shape, type.layout.strides
    # A consumer that asks for no version, such as JAX, does not pass its own `copy=` on.
    copy = "pass copy=True" if versioned else "export the copy that .to('C') makes"
    if _dtypes.is_packed(dtype) and not versioned:
        raise BufferError(
            f"before version 1.1, DLPack does not say how {dtype} is packed; export .storage"
        )
    if _dtypes.is_packed(dtype) and layout._form.base:
        raise BufferError(f"DLPack cannot describe {dtype} that starts within a byte; {copy}")
    if strides is None:
        raise BufferError(
            f"DLPack cannot describe the blocks of {describe(layout)}; export .physical to share "
            f"the memory, or {copy}"
        )
    if layout.size and any(stride < 0 and extent > 1 for stride, extent in zip(strides, shape)):
        raise BufferError(
            f"the strides {strides} run backwards, on which PyTorch aborts; flip the array back, "
            f"or {copy}"
        )
    header = 0, 0, *_TYPES[_dtypes.name_of(dtype)], 1, type.first  # the array says its device
    return struct.pack(f"{6 + 2 * len(shape)}q", *header, *shape, *map(abs, strides))


@lru_cache(maxsize=1024)
def _described(description: bytes) -> tuple[ArrayType, int | None]:
    """With the number of its GPU, if it is on one."""
    device, number, code, bits, lanes, packs, *words = memoryview(description).cast("q")
    if device not in (CPU[0], CUDA, 3, 11, MANAGED):  # the CPU can use pinned memory too
        raise BufferError(f"the tensor is on a device of DLPack type {device}; move it to the CPU")
    ordinal = number if device == CUDA else None
    if ordinal is not None and not 0 <= ordinal < 10_000:
        raise BufferError(f"the tensor claims to be on cuda:{ordinal}")
    pairs = (code, bits, lanes) == (*_TYPES["float4_e2m1fn"], 2)  # as PyTorch has them
    if (lanes != 1 and not pairs) or (code, bits) not in _NAMES:
        raise BufferError(
            f"DLPack's dtype of code {code}, {bits} bits and {lanes} lanes is not supported; "
            f"cast to one of {', '.join(_TYPES)}"
        )
    dtype, ndim = _dtypes.resolve(_NAMES[code, bits]), len(words) // 2
    shape, strides = as_shape(words[:ndim]), tuple(words[ndim:])
    if pairs:
        if shape and shape[-1] > 1 and strides[-1] != 1:
            raise BufferError(f"pairs of {dtype} must be neighbours, but the strides are {strides}")
        shape = (*shape[:-1], 2 * math.prod(shape[-1:]))
        strides = (*(2 * s for s in strides[:-1]), 1)
    elif bits < 8 and not packs:
        raise BufferError(
            f"the producer does not say that its {dtype} is packed; pass its bytes to "
            "nl.from_physical, or an ndarray of ml_dtypes to nl.asarray"
        )
    if bits < 8 and min(strides, default=0) < 0:
        raise BufferError(f"{dtype} cannot run backwards, but the strides are {strides}")
    if 0 in shape:
        return array_type(Layout("C", shape), dtype), ordinal
    layout = strided(shape, strides, -lowest_offset(shape, strides))
    if layout.span * dtype.itemsize > MAX_BYTES:
        raise LayoutError(f"shape {shape} with strides {strides} spans 2**63 bytes or more")
    return array_type(layout, dtype), ordinal
