"""The dtypes that an array may have. ml_dtypes is imported only when one of its own is named."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike as DTypeLike
else:
    DTypeLike = Any  # importing numpy.typing is slow

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, DType]

NUMBERS = frozenset([bool, int, float, complex])  # Python's own, which have no dtype

_NUMPY_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_ML_FLOATS = (
    *("bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
)
_PACKED_LIMITS = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}
ML_NAMES = (*_ML_FLOATS, *_PACKED_LIMITS)
_ABBREVIATIONS = {
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    "bf16": "bfloat16",
}


class Packing(NamedTuple):
    """So many elements of so many bits fill whole bytes, each from its lowest bit up."""

    bits: int
    items: int
    nbytes: int

    def bytes_of(self, phase: int) -> range:
        """Those that hold the group's element of that number."""
        return range(phase * self.bits // 8, ((phase + 1) * self.bits + 7) // 8)


_PACKINGS = {
    **dict.fromkeys(["int2", "uint2"], Packing(2, 4, 1)),
    **dict.fromkeys(["int4", "uint4", "float4_e2m1fn"], Packing(4, 2, 1)),
    **dict.fromkeys(["float6_e2m3fn", "float6_e3m2fn"], Packing(6, 4, 3)),
}

# `dtype.name` is computed in Python on every access, so names are looked up instead.
_names: dict[DType, str] = {np.dtype(name): name for name in _NUMPY_NAMES}


def resolve(dtype: DTypeLike) -> DType:
    """The supported dtype that `dtype` stands for."""
    parsed = parse(dtype)
    if parsed not in _names:
        _admit(parsed)
    return parsed


def parse(dtype: DTypeLike) -> DType:
    """`np.dtype`, which also knows ml_dtypes' names, the usual abbreviations and PyTorch's."""
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    if isinstance(dtype, str):
        dtype = _ABBREVIATIONS.get(dtype, dtype)
        if dtype in ML_NAMES:
            import ml_dtypes

            dtype = getattr(ml_dtypes, dtype)
    try:
        return np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise _unsupported(repr(dtype)) from None


def name_of(dtype: DType) -> str:
    return _names.get(dtype) or dtype.name


def is_supported(dtype: DType) -> bool:
    return dtype in _names or dtype.name in ML_NAMES


def is_from_ml_dtypes(dtype: DType) -> bool:
    return name_of(dtype) in ML_NAMES


def is_floating(dtype: DType) -> bool:
    return dtype.kind == "f" or name_of(dtype) in _ML_FLOATS


def is_packed(dtype: DType) -> bool:
    """Whether its elements take less than a byte in an Array. An ndarray gives each a whole one."""
    return dtype.kind == "V" and name_of(dtype) in _PACKINGS


def packing_of(dtype: DType) -> Packing:
    if is_packed(dtype):
        return _PACKINGS[name_of(dtype)]
    return Packing(8 * dtype.itemsize, 1, dtype.itemsize)


def unpacked(dtype: DType) -> DType:
    """One of NumPy's own that holds all values of a packed dtype; any other as it is."""
    if not is_packed(dtype):
        return dtype
    return np.dtype("float32" if is_floating(dtype) else "int8" if limits_of(dtype)[0] else "uint8")


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or (dtype.kind == "V" and name_of(dtype) in _PACKED_LIMITS)


def limits_of(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer dtype."""
    if is_packed(dtype):
        return _PACKED_LIMITS[name_of(dtype)]
    return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)


def size_of(dtype: DType) -> float:
    """The bytes that an element takes in an Array."""
    return packing_of(dtype).bits / 8 if is_packed(dtype) else dtype.itemsize


def bytes_for(count: int, dtype: DType) -> int:
    """The whole bytes that this many elements take in an Array."""
    return (count * packing_of(dtype).bits + 7) // 8 if is_packed(dtype) else count * dtype.itemsize


def _admit(dtype: DType) -> None:
    if not dtype.isnative and dtype.kind in "iufc":
        raise TypeError(
            f"dtype {dtype.str!r} has a foreign byte order; "
            "nl.asarray converts such an array to the native one"
        )
    if dtype.name not in ML_NAMES:
        raise _unsupported(str(dtype))
    _names[dtype] = dtype.name


def _unsupported(what: str) -> TypeError:
    return TypeError(
        f"dtype {what} is not supported; use one of {', '.join(_NUMPY_NAMES + ML_NAMES)}"
    )
