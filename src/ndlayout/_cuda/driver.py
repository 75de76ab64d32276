"""The CUDA driver, through NVIDIA's bindings: starting it, calling it, and wording its errors."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from .. import _core
from . import DeviceError
from .streams import chosen

NOT_READY = 600

_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_ADVICE = {
    3: "; CUDA does not survive a fork, so start worker processes with 'spawn'",
    222: "; update NVIDIA's driver",
}
_VERSION = 11020  # the first with all the functions that the core calls


@cache
def api() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise DeviceError("CUDA needs NVIDIA's bindings: pip install 'ndlayout[cuda]'") from None
    try:
        (status,) = driver.cuInit(0)
        names = [] if status else _core.DRIVER_FUNCTIONS.encode().split(b",")
        addresses = [int(driver.cuGetProcAddress(name, _VERSION, 0)[1] or 0) for name in names]
    except RuntimeError as error:
        raise DeviceError(
            f"NVIDIA's driver is not installed, or is too old ({error}); it must support CUDA 12"
        ) from None
    if status == _NO_DEVICE:
        raise DeviceError("the driver finds no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES")
    if status:
        raise DeviceError(f"NVIDIA's driver does not start: {status.name}; check nvidia-smi")
    if not all(addresses):
        raise _too_old(names[addresses.index(0)].decode())
    _core.use_driver(_core.packed_words(*addresses), chosen.get)
    return driver


def attempt(function: str, *args: Any) -> Any:
    """Its status, and then its results."""
    try:
        return getattr(api(), function)(*args)
    except DeviceError:
        raise
    except RuntimeError:  # how the bindings say that the driver lacks it
        raise _too_old(function) from None


def call(function: str, *args: Any) -> Any:
    status, *results = attempt(function, *args)
    if status:
        raise error_of(function, status)
    return results[0] if results else None


def error_of(function: str, status: int) -> Exception:
    if status == _OUT_OF_MEMORY:
        return MemoryError(f"the GPU has no memory left for {function}")
    advice = _ADVICE.get(status, "")
    return DeviceError(f"{function} failed with {api().CUresult(status).name}{advice}")


@contextlib.contextmanager
def beside_captures() -> Iterator[None]:
    """Otherwise allocating, freeing or waiting would end any graph's capture, on any stream."""
    relaxed = api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        attempt("cuThreadExchangeStreamCaptureMode", mode)


def is_capturing(stream: int) -> bool:
    """The legacy stream counts as that if using it would end another stream's capture."""
    return any(attempt("cuStreamIsCapturing", stream))


def device_count() -> int:
    return int(call("cuDeviceGetCount"))


def ordinal_of(address: int) -> int:
    attribute = api().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    status, ordinal = attempt("cuPointerGetAttribute", attribute, address)
    if status:
        raise DeviceError(f"{address:#x} is no address of CUDA memory: {status.name}")
    return int(ordinal)


def ordinal_of_stream(stream: int) -> int:
    call("cuCtxPushCurrent", context := call("cuStreamGetCtx", stream))
    try:
        ordinal = int(call("cuCtxGetDevice"))
    finally:
        attempt("cuCtxPopCurrent")
    primary = call("cuDevicePrimaryCtxRetain", ordinal)
    if int(primary) != int(context):
        raise DeviceError(
            f"stream {stream:#x} must belong to the primary context of cuda:{ordinal}"
        )
    return ordinal


def _too_old(function: str) -> DeviceError:
    return DeviceError(f"NVIDIA's driver is too old: it lacks {function}; update it")
