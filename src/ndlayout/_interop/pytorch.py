"""PyTorch's tensors as Arrays. Its own DLPack export refuses some, and gets others wrong."""

import sys
from functools import cache
from typing import Any

from .. import _dtypes
from .._core import READ_ONLY, ArrayType, on_gpu, tensor_classes
from .._cuda import DeviceError, streams
from .._dtypes import DType
from .._program import devices, explain
from .._program.arrays import Array, type_of, view
from .._program.recording import derive, observe, spoil
from . import dlpack


def share(tensor: Any, copy: bool | None) -> Array:
    """Read-only where a write would be lost, or would go behind autograd's back."""
    if (type_and_flags := _on_gpu(tensor)) is not None:
        return _shared_on_gpu(tensor, *type_and_flags)
    _check(tensor)
    lazy = tensor.is_neg() or tensor.is_conj()
    if lazy:
        if copy is not None and not copy:
            raise BufferError(
                "the tensor is lazily negated or conjugated, so its values need a copy, but "
                "copy=False; leave it out to allow one"
            )
        explain.remark("copy: the tensor is lazily negated or conjugated")
        tensor = tensor.resolve_conj().resolve_neg()
    try:
        # A detached tensor holds the storage, even if the caller's is later given another.
        capsule = sys.modules["torch"].to_dlpack(tensor.detach())
        is_plain = tensor.is_cuda and _is_on_our_stream(tensor)
        array = dlpack.consume(capsule, legacy_is_readonly=False, is_plain=is_plain)
    except DeviceError:
        raise
    except (RuntimeError, BufferError, ValueError) as error:
        raise BufferError(
            f"PyTorch cannot share this {type(tensor).__name__} of {tensor.dtype}: {error}"
        ) from None
    return view(array, array.layout, array.dtype, True) if lazy or tensor.requires_grad else array


def _on_gpu(tensor: Any) -> tuple[ArrayType, int] | None:
    """Its type and flags, if it is a plain one there."""
    torch, kind = sys.modules["torch"], tensor.__class__
    if not tensor.is_cuda or kind not in (torch.Tensor, torch.nn.Parameter):
        return None
    _check(tensor)
    dtype = _dtype_of(tensor.dtype)
    if dtype is None or tensor.is_neg() or tensor.is_conj() or 0 in tensor.shape:
        return None
    tensor_classes.add(kind)
    steps = tensor.stride() if callable(tensor.stride) else tensor.stride  # a trace has them ready
    strides = tuple([step * dtype.itemsize for step in steps])
    devices.gpu(device_flags := devices.place_of_gpu(tensor.get_device()))
    array_type = type_of(tuple(tensor.shape), strides, dtype)
    return array_type and (array_type, device_flags | (READ_ONLY if tensor.requires_grad else 0))


def _shared_on_gpu(tensor: Any, array_type: ArrayType, flags: int) -> Array:
    """In steps that a replay can repeat without Python, if the tensor is in the signature."""
    if type(tensor) is (kind := tensor.__class__):
        spoil()
    is_chosen = observe(bool, derive(streams.chosen.get))
    is_plain = derive(_is_on_our_stream, tensor) if is_chosen else True
    owner, address = derive(kind.untyped_storage, tensor), derive(kind.data_ptr, tensor)
    return derive(on_gpu, owner, address, array_type, flags, is_plain)


def _is_on_our_stream(tensor: Any) -> bool:
    """If `nl.cuda.stream` has chosen another than PyTorch's, that is made to wait."""
    torch_stream = (
        sys.modules["torch"]._C._cuda_getCurrentRawStream(tensor.get_device()) or streams.LEGACY
    )
    device = devices.gpu(devices.place_of_gpu(tensor.get_device()))
    device.order(torch_stream, device.stream())
    return torch_stream == device.stream()


def _check(tensor: Any) -> None:
    """Before PyTorch is asked: on Windows, an export that fails corrupts its heap."""
    torch = sys.modules["torch"]
    if not (tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)):
        raise BufferError(f"the tensor is on device {tensor.device}; pass tensor.cpu()")
    if tensor.is_nested or tensor.layout is not torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise BufferError(
            f"the tensor is {kind}, not one strided array; pass tensor.to_dense(), or its parts"
        )
    _dtype_of(tensor.dtype)


@cache
def _dtype_of(dtype: object) -> DType | None:
    """None for pairs."""
    name = str(dtype).removeprefix("torch.")
    if name == "float4_e2m1fn_x2":
        return None
    try:
        resolved = _dtypes.resolve(name)
    except TypeError:
        raise BufferError(
            f"ndlayout has no dtype for {dtype}; pass tensor.dequantize() or tensor.int_repr() if "
            "it is quantised, and else a view or cast in another dtype"
        ) from None
    if _dtypes.is_packed(resolved):  # PyTorch would export this placeholder as bytes
        raise TypeError(
            f"{dtype} does not say how its items are packed; pass uint8 to nl.from_physical, "
            "with shape= and dtype="
        )
    return resolved
