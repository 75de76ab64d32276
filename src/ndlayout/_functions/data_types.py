"""The array API's dtype functions, and its description of this namespace."""

from typing import Any, NamedTuple, final

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.assignment import asarray
from .._caches import memoised
from .._cuda import DeviceError
from .._dtypes import DType, DTypeLike
from .._graph.tracer import python_kind
from .._layout import LayoutLike
from .._layout.errors import MAX_RANK
from .._program.devices import place_of
from .._program.replay import replayed


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@replayed
def astype(
    x: Any,
    dtype: DTypeLike,
    /,
    *,
    copy: bool = True,
    device: Any = None,
    layout: LayoutLike | None = None,
) -> Array:
    """The values in another dtype. With `copy=False`, `x` itself if it has that dtype."""
    return asarray(x, device=device).to(layout, dtype, copy=copy or None)


def can_cast(from_: Any, to: DTypeLike, /, casting: Any = "safe") -> bool:
    """Whether NumPy's rule allows the cast."""
    return bool(np.can_cast(_dtype_of(from_), _dtype_of(to), casting))


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that NumPy promotes these to."""
    return np.result_type(*map(_weak_or_dtype, arrays_and_dtypes))


def _weak_or_dtype(value: Any) -> Any:
    """A Python number takes on its partner's dtype, also as an argument of a fused function."""
    kind = python_kind(value)
    return _dtype_of(value) if kind is None else kind()


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of a complex one's parts."""
    return _float_info(_dtype_of(type))


@memoised(64)
def _float_info(dtype: DType) -> FloatInfo:
    describe: Any = np.finfo
    if _dtypes.is_from_ml_dtypes(dtype):
        from ml_dtypes import finfo as describe
    info = describe(dtype)
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make([info.bits, *limits, info.dtype])


def iinfo(type: Any, /) -> "np.iinfo[Any]":
    """The limits of an integer dtype."""
    dtype = _dtype_of(type)
    describe: Any = np.iinfo
    if _dtypes.is_packed(dtype):
        from ml_dtypes import iinfo as describe
    return describe(dtype)  # type: ignore[no-any-return]


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether `dtype` is of this kind, such as "real floating", or of any in a tuple."""
    if isinstance(kind, tuple):
        return any([isdtype(dtype, one) for one in kind])  # noqa: C419  # checks every kind
    actual = _dtype_of(dtype)
    if not isinstance(kind, str):
        return bool(actual == _dtype_of(kind))
    if _dtypes.is_from_ml_dtypes(actual):  # NumPy knows only its own
        actual = np.dtype("float32") if _dtypes.is_floating(actual) else _dtypes.unpacked(actual)
    return np.isdtype(actual, kind)


@final
class NamespaceInfo:
    """What the array API lets a program ask about this namespace."""

    def capabilities(self) -> dict[str, Any]:
        """The standard's optional features that are supported, and the largest rank."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        """Where new arrays lie unless `device` is given: the CPU."""
        return "cpu"

    def devices(self) -> tuple[str, ...]:
        """The CPU and each GPU. Asking loads CUDA's driver, if there is one."""
        from .._cuda import driver

        try:
            return ("cpu", *(f"cuda:{number}" for number in range(driver.device_count())))
        except DeviceError:
            return ("cpu",)

    def default_dtypes(self, *, device: Any = None) -> dict[str, Any]:
        """The default dtype of each kind. They are NumPy's, on every device."""
        place_of(device)
        return dict(np.__array_namespace_info__().default_dtypes())

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, Any]:
        """The standard's dtypes by name; with `kind`, only those of that kind."""
        place_of(device)
        return dict(np.__array_namespace_info__().dtypes(kind=kind))


def _dtype_of(value: Any) -> DType:
    dtype = getattr(value, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) else _dtypes.parse(value)
