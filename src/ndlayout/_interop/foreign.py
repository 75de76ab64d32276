"""Objects that NumPy cannot read, or crashes on. A peer counts only if it is already imported."""

import contextlib
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from .._dtypes import DType
from .._program.arrays import Array
from . import cuda, dlpack, mat, pytorch

Importer: TypeAlias = Callable[[Any, DType | None, bool | None], Array]  # object, dtype, copy


@lru_cache(maxsize=256)
def importer(kind: type) -> Importer | None:
    """None if NumPy reads objects of this type well."""
    if is_tensor(kind):
        return lambda tensor, dtype, copy: pytorch.share(tensor, copy)
    if issubclass(kind, getattr(sys.modules.get("ncnn"), "Mat", ())):
        return _from_mat
    if issubclass(kind, getattr(sys.modules.get("tvm_ffi"), "Tensor", ())) or (
        kind.__module__ == f"{__package__}.tvm"
    ):
        from . import tvm

        return lambda obj, dtype, copy: tvm.from_object(obj)
    if hasattr(kind, "__dlpack__") and not hasattr(kind, "__array__"):
        return lambda producer, dtype, copy: dlpack.share(producer, {})
    return None


def is_on_gpu(obj: Any) -> bool:
    """For an object that has no `importer`. An array that is spread over several devices is not."""
    if isinstance(obj, np.ndarray | np.generic):
        return False
    with contextlib.suppress(BufferError):
        if (kind := dlpack.device_type(obj)) not in (None, dlpack.MANAGED):
            return kind == dlpack.CUDA
        return hasattr(obj, "__cuda_array_interface__")
    return False


def share_from_gpu(obj: Any) -> Array:
    return dlpack.share(obj, {}) if dlpack.device_type(obj) == dlpack.CUDA else cuda.share(obj)


@lru_cache(maxsize=256)
def is_tensor(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ()))


def _from_mat(source: Any, dtype: DType | None, copy: bool | None) -> Array:
    """`dtype` is a cast's. Only two-byte items, which have no default, take it as their own."""
    names_it = dtype is not None and dtype.itemsize == mat.itemsize(source) == 2
    return mat.share(source, dtype if names_it else None, copy)
