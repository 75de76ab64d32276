"""DLPack, through NumPy's own capsules."""

from typing import Any

import numpy as np

from .._layout.layout import describe
from .array import Array, asarray, check_device

CPU = 1, 0  # DLPack's device type and number


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array on the memory of any object that has `__dlpack__`."""
    check_device(device)
    if isinstance(x, Array):
        return x.copy() if copy else x[...]
    return asarray(np.from_dlpack(x, copy=copy))


def capsule(array: Array, stream: Any, max_version: Any, device: Any, copy: bool | None) -> Any:
    """DLPack cannot describe blocks, and PyTorch aborts on negative strides."""
    strides = array.layout.strides
    if strides is None or any(s < 0 and extent > 1 for s, extent in zip(strides, array.shape)):
        if not copy:
            raise BufferError(
                f"DLPack cannot share {describe(array.layout)}; pass copy=True, or export "
                '.physical or .to("C")'
            )
        array = array.to("C")
    values = array._values()
    return values.__dlpack__(stream=stream, max_version=max_version, dl_device=device, copy=copy)
