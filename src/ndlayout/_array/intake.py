"""Takes foreign objects in as operands, sharing their memory wherever a layout can describe it."""

from typing import Any

import numpy as np

from .. import _dtypes
from .._dtypes import DType, NDArray
from .._engine import explain
from .._engine.operand import Operand
from .._layout import Layout


def share(array: NDArray) -> Operand | None:
    """None if it has a foreign byte order, or strides that are not whole elements."""
    if not array.dtype.isnative:
        return None
    return Operand.borrowing(array, _dtypes.resolve(array.dtype))


def native_copy(array: NDArray) -> Operand:
    explain.remark("copy: no layout describes this ndarray's byte order or strides")
    dtype = _dtypes.resolve(array.dtype.newbyteorder("="))
    result = Operand.new(Layout("F" if np.isfortran(array) else "C", array.shape), dtype)
    np.copyto(result.ndarray(), array)
    return result


def to_ndarray(obj: Any, dtype: DType | None, copy: bool | None = None) -> NDArray:
    """As NumPy reads `obj`. Only Python's own numbers are read directly as `dtype`.

    NumPy refuses an integer that does not fit, which is kept. Floats are left for our own cast.
    """
    if isinstance(obj, bytes):
        obj = memoryview(obj)
    array = np.asarray(obj, copy=copy)
    ours = dtype is not None and type(obj) in (bool, int, list, tuple, range)
    if ours and (array.dtype.kind in "biuO" or _has_only_ints(obj)):
        return np.asarray(obj, dtype)
    return array


def _has_only_ints(obj: object) -> bool:
    """NumPy reads a mix of small and very large integers as floats."""
    return all(map(_has_only_ints, obj)) if isinstance(obj, list | tuple) else isinstance(obj, int)
