"""Where an array lies, and copies between the host and a GPU.

A place is the DEVICE bits of an array's flags: 0 for the host. Types and Programs have none, so the
same ones serve everywhere.
"""

import re
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _core
from .._core import DEVICE, FIRST_GPU, READ_ONLY, SCALAR

if TYPE_CHECKING:
    from .._array.array import Array
    from .._cuda.device import Device
    from .._layout.axis import Offsets

_READ_WHOLE = 4 << 20  # bytes that are copied sooner than a thousand single elements


def place_of(device: Any) -> int:
    """None is the host. PyTorch's devices print as the names that are meant here."""
    if device is None or (name := str(device)) == "cpu":
        return 0
    if not (match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", name)):
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or None, not {device!r}")
    return place_of_gpu(int(match[1] or 0))


def place_of_gpu(ordinal: int) -> int:
    return (ordinal + 1) * FIRST_GPU


def ordinal_of(flags: int) -> int:
    return (flags & DEVICE) // FIRST_GPU - 1


def name_of(flags: int) -> str:
    return f"cuda:{ordinal_of(flags)}" if flags & DEVICE else "cpu"


def gpu(flags: int) -> "Device":
    from .._cuda.device import device

    return device(ordinal_of(flags))


def no_kernel(what: str, flags: int) -> TypeError:
    return TypeError(
        f"{what}, and the array is on {name_of(flags)}; compute on a copy from .to_device('cpu')"
    )


def check_on_host(array: "Array", operation: str) -> None:
    if array._flags & DEVICE:
        raise TypeError(
            f"{operation}: the array is on {array.device}; copy it with .to_device('cpu')"
        )


def constant(array: "Array", place: int) -> "Array":
    """A copy of the host's bytes, which every stream may read."""
    allocation = gpu(place).constant(array._memory)
    memory = _core.owned_by(allocation, allocation.address, array._type.nbytes)
    return _core.view(memory, 0, array._type, place | READ_ONLY)


def transferred(array: "Array", place: int) -> "Array":
    """A copy of the bytes as they lie. Between two GPUs, it goes by way of the host."""
    type, flags = array._type, array._flags & SCALAR
    if array._flags & DEVICE:
        source, array = array, _core.new(type, flags)
        runs = [(array._address, source._address, type.nbytes)]
        gpu(source._flags).copy(source._owner, runs, to_host=True)
    if place:
        device, source, array = gpu(place), array, _core.new(type, flags | place)
        device.copy(array._owner, [(array._address, source._address, type.nbytes)])
    return array


def fetch(array: "Array", places: "Offsets", size: int) -> Any:
    """From a GPU, the items of this size at these places in the span."""
    if array._type.nbytes <= _READ_WHOLE or places.size * 4096 > array._type.nbytes:
        return np.frombuffer(memoryview(transferred(array, 0)._memory), f"V{size}").take(places)
    items = np.empty(places.shape, f"V{size}")
    to, first = items.ctypes.data, array._address
    runs = [
        (to + n * size, first + at * size, size) for n, at in enumerate(places.ravel().tolist())
    ]
    gpu(array._flags).copy(array._owner, runs, to_host=True)
    return items
