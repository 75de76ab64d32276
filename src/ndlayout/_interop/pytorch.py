"""PyTorch's tensors as Arrays. Its own DLPack export refuses some, and gets others wrong."""

import sys
from functools import cache
from typing import Any

from .. import _dtypes
from .._cuda import DeviceError, streams
from .._program import devices, explain
from .._program.arrays import Array, view
from . import dlpack


def share(tensor: Any, copy: bool | None) -> Array:
    """Read-only where a write would be lost, or would go behind autograd's back."""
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
        is_plain = not (tensor.is_cuda and streams.chosen.get()) or _is_on_our_stream(tensor)
        array = dlpack.consume(capsule, legacy_is_readonly=False, is_plain=is_plain)
    except DeviceError:
        raise
    except (RuntimeError, BufferError, ValueError) as error:
        raise BufferError(
            f"PyTorch cannot share this {type(tensor).__name__} of {tensor.dtype}: {error}"
        ) from None
    return view(array, array.layout, array.dtype, True) if lazy or tensor.requires_grad else array


def _is_on_our_stream(tensor: Any) -> bool:
    """If `nl.cuda.stream` has chosen another than PyTorch's, that is made to wait."""
    theirs = sys.modules["torch"].cuda.current_stream(tensor.device).cuda_stream or streams.LEGACY
    device = devices.gpu(devices.place_of_gpu(tensor.device.index))
    device.order(theirs, device.stream())
    return theirs == device.stream()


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
    _check_dtype(tensor.dtype)


@cache
def _check_dtype(dtype: object) -> None:
    name = str(dtype).removeprefix("torch.")
    if name == "float4_e2m1fn_x2":
        return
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
