"""Takes foreign objects in as Arrays, sharing their memory wherever a layout can describe it."""

import sys
from typing import Any

import numpy as np

from .. import _dtypes
from .._core import DEVICE
from .._dtypes import NUMBERS, DType, NDArray
from .._layout import Layout
from .._program import explain
from .._program.arrays import Array, array_type, borrowing, new, of_number
from .._program.conversion import packed
from .._program.recording import derive, observe
from . import foreign

_FLOAT32, _FITS_FLOAT32 = np.dtype(np.float32), (2.0**127).__gt__
_PYTHONS = {list, tuple, bytes, bytearray, memoryview}
_FITS_INT64 = range(-(2**63), 2**63).__contains__


def take(obj: Any, dtype: DType | None, copy: bool | None = None) -> tuple[Array, bool]:
    """`obj` as an Array, and whether that is a copy. Only Python numbers become `dtype`."""
    if (kind := obj.__class__) is not np.ndarray:
        if importer := foreign.importer(kind):
            return importer(obj, dtype, copy), False
        if (copy or copy is None) and (number_dtype := _number_dtype(obj, dtype)) is not None:
            return of_number(obj, number_dtype), True
        if kind not in _PYTHONS and foreign.is_on_gpu(obj):
            return foreign.share_from_gpu(obj), False
        obj = to_ndarray(obj, dtype, None if copy else copy)
    if (shared := borrowing(obj)) is not None:
        return shared, False
    if copy is not None and not copy:
        raise ValueError(
            f"asarray: no layout describes dtype {obj.dtype} with byte strides "
            f"{obj.strides}, so it needs a copy, but copy=False; leave it out to allow one"
        )
    return native_copy(obj), True


def destination(out: Any, name: str) -> Array | None:
    """Memory to write to, as an Array. None for an ndarray that no layout describes."""
    if isinstance(out, Array):
        return out
    if isinstance(out, np.ndarray):
        return borrowing(out)
    if not foreign.is_tensor(out.__class__):
        if foreign.is_on_gpu(out):
            return foreign.share_from_gpu(out)
        raise TypeError(
            f"{name} must be an Array, an ndarray or a tensor, not {out.__class__.__name__}"
        )
    if out.requires_grad:
        raise ValueError(f"{name} needs grad, and autograd would not see the write; pass .detach()")
    array = take(out, None, False)[0]
    # So that a backward pass that has saved it raises, as after PyTorch's own writes.
    derive(sys.modules["torch"].autograd.graph.increment_version, out)
    return array


def readable(obj: Any) -> Any:
    """`obj` with the values of the Arrays, tensors and Mats in it. NumPy can crash on a Mat."""
    if isinstance(obj, list | tuple):
        if set(map(type, obj)) <= NUMBERS:
            return obj
        if any(isinstance(entry, Array) and entry._flags & DEVICE for entry in obj):
            raise TypeError(
                "NumPy cannot read a list of arrays on a GPU; join them there with nl.stack, or "
                "copy each with .to_device('cpu')"
            )
        return (tuple if isinstance(obj, tuple) else list)(map(readable, obj))
    if isinstance(obj, Array):
        return obj._values()
    if importer := foreign.importer(type(obj)):  # type: ignore[arg-type]
        return importer(obj, None, None)._values()
    return obj


def native_copy(array: NDArray) -> Array:
    if _dtypes.is_packed(array.dtype):
        explain.remark("copy: this ndarray has a byte for each packed item")
        return packed(array)
    explain.remark("copy: no layout describes this ndarray's byte order or strides")
    dtype = _dtypes.resolve(array.dtype.newbyteorder("="))
    result = new(array_type(Layout("F" if array.flags.fnc else "C", array.shape), dtype))
    np.copyto(result._ndarray(), array)
    return result


def to_ndarray(obj: Any, dtype: DType | None, copy: bool | None = None) -> NDArray:
    """As NumPy reads `obj`. Only Python's own numbers are read directly as `dtype`.

    NumPy refuses an integer that does not fit, which is kept. Floats are left for our own cast.
    """
    if isinstance(obj, memoryview):
        return derive(np.asarray, obj)
    if isinstance(obj, bytes | bytearray):
        return np.asarray(memoryview(obj))
    array = np.asarray(readable(obj), copy=copy)
    if type(obj) is complex and dtype is not None and dtype.kind not in "cb":
        raise TypeError(f"the complex number {obj} cannot be stored as {dtype}; pass its .real")
    reads_directly = dtype is not None and type(obj) in (bool, int, list, tuple, range)
    if reads_directly and (array.dtype.kind in "biuO" or _has_only_ints(obj)):
        return np.asarray(obj, dtype)
    return array


def _number_dtype(obj: Any, dtype: DType | None) -> DType | None:
    """What `to_ndarray` gives for a number, without a look at its value; else None."""
    kind = obj.__class__
    if kind is float and dtype == _FLOAT32 and observe(_FITS_FLOAT32, derive(abs, obj)):
        return dtype  # which spares a pass
    if kind is float or (kind is complex and (dtype is None or dtype.kind in "cb")):
        return np.dtype(kind)
    if kind is bool or (kind is int and (dtype is not None or observe(_FITS_INT64, obj))):
        return np.dtype(kind) if dtype is None else dtype
    return _dtypes.resolve(obj.dtype) if isinstance(obj, np.number | np.bool) else None


def _has_only_ints(obj: object) -> bool:
    """NumPy reads a mix of small and very large integers as floats."""
    return all(map(_has_only_ints, obj)) if isinstance(obj, list | tuple) else isinstance(obj, int)
