"""`quantize` and `dequantize`: their arguments, checked and spread over the array."""

import operator
from functools import lru_cache
from typing import Any, SupportsIndex

import numpy as np

from .. import _dtypes
from .._dtypes import DType, DTypeLike, NDArray
from .._layout import Layout, LayoutLike
from .._layout.axis import Axis, Digit
from .._layout.errors import Shape, normalize_axes
from .._layout.form import assemble
from .._layout.layout import wrap
from .._trace import quantization
from .array import Array, asarray
from .calls import Out, Symbolic, compute, result_dtype

QUANTISED = (
    *("int8", "uint8", "int16", "uint16", "int32", "int4", "uint4"),
    *("float8_e4m3fn", "float8_e5m2"),
)
_SCALARS = int, float, np.generic
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def quantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    dtype: DTypeLike | None = None,
    axis: SupportsIndex | None = None,
    block_size: SupportsIndex | None = None,
    layout: LayoutLike | None = None,
    out: Out = None,
) -> Array:
    """`round(x / scale) + zero_point`, saturated, as ONNX's QuantizeLinear defines it.

    `dtype` is by default that of `out`, or int8. `scale` is one number; or with `axis`, one for
    each index of that axis; or with `block_size` too, an array like `x` that has one for each block
    along that axis. `zero_point` is one number, or has the shape of `scale`.

    >>> quantize([[-1.0, 0.26], [2.0, 99.0]], [0.1, 0.5], axis=0)
    Array([[-10,   3],
           [  4, 127]], dtype=int8)
    """
    array, wanted = asarray(x), result_dtype("quantize", dtype, out, "int8")
    _check_quantised("quantize", wanted, "dtype")
    if array.dtype.kind == "c":
        raise TypeError(f"quantize: x is {array.dtype}; quantise its .real and .imag")
    given = spread(
        "quantize", array.shape, axis, block_size, scale, zero_point, wanted, array.dtype
    )
    return compute(quantization.quantize, (array, *given), out, layout, dtype=wanted)


def dequantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    dtype: DTypeLike | None = None,
    axis: SupportsIndex | None = None,
    block_size: SupportsIndex | None = None,
    layout: LayoutLike | None = None,
    out: Out = None,
) -> Array:
    """`(x - zero_point) * scale`, as ONNX's DequantizeLinear defines it.

    `dtype` is by default that of `out`, or float32. The other arguments are those of `quantize`.

    >>> dequantize(np.array([-118, 0], np.int8), 0.5, -128)
    Array([ 5., 64.], dtype=float32)
    """
    array, wanted = asarray(x), result_dtype("dequantize", dtype, out, "float32")
    _check_quantised("dequantize", array.dtype, "x")
    if not _dtypes.is_floating(wanted):
        raise TypeError(f"dequantize: the result must be floating, not {wanted}; use 'float32'")
    given = spread(
        "dequantize", array.shape, axis, block_size, scale, zero_point, array.dtype, wanted
    )
    return compute(quantization.dequantize, (array, *given), out, layout, dtype=wanted)


def _check_quantised(operation: str, dtype: DType, what: str) -> None:
    if _dtypes.name_of(dtype) not in QUANTISED:
        raise TypeError(f"{operation}: {what} is {dtype}; it must be one of {', '.join(QUANTISED)}")


def spread(operation: str, shape: Shape, axis: Any, block: Any, *values: Any) -> list[Array]:
    """See `_Parameters.spread`. Checking two numbers takes longer than a small array does."""
    if axis is block is None and all(isinstance(value, _SCALARS) for value in values[:2]):
        return _per_tensor(operation, *values)
    return _Parameters(operation, shape, axis, block).spread(*values)


@lru_cache(maxsize=256, typed=True)
def _per_tensor(operation: str, *values: Any) -> list[Array]:
    return _Parameters(operation, (), None, None).spread(*values)


class _Parameters:
    def __init__(
        self, operation: str, shape: Shape, axis: SupportsIndex | None, block: SupportsIndex | None
    ) -> None:
        self.operation, self.shape = operation, shape
        self.axis = None if axis is None else normalize_axes(operator.index(axis), len(shape))[0]
        self.block = None if block is None else operator.index(block)
        if self.block is not None and (self.block < 1 or axis is None):
            raise ValueError(
                f"{operation}: block_size={self.block} must be positive, and needs an axis= to cut"
            )

    def spread(self, scale: Any, zero_point: Any, quantised: DType, real: DType) -> list[Array]:
        """The scale, and the zero point unless it is 0, as arrays that broadcast to the shape."""
        working = _FLOAT64 if real == _FLOAT64 else _FLOAT32
        scales, zeros = self._numbers("scale", scale), self._numbers("zero_point", zero_point)
        with np.errstate(all="ignore"):
            rounded = scales.astype(working, copy=False)
        if not (usable := np.isfinite(rounded) & (rounded != 0)).all():
            raise ValueError(
                f"{self.operation}: a scale must be finite and not zero in {working}, but "
                f"{_first('scale', scales, ~usable)}"
            )
        if not zeros.any():
            return [self._laid_out(rounded)]
        # float32 cannot hold every int32.
        zeros = zeros.astype(_FLOAT64 if quantised.itemsize > 2 else working)
        self._check_fits(zeros, quantised)
        return [self._laid_out(rounded), self._laid_out(zeros)]

    def _numbers(self, name: str, given: Any) -> NDArray:
        if isinstance(given, Symbolic) and given.shape:
            raise TypeError(
                f"{self.operation}: {name} is checked at once, so it cannot be an argument of a "
                "fused function; let the function close over it"
            )
        plain = given is None or isinstance(given, (*_SCALARS, str, np.ndarray))
        values = np.asarray(given if plain or isinstance(given, Symbolic) else asarray(given))
        if values.dtype.kind == "c" or not _dtypes.is_supported(values.dtype.newbyteorder("=")):
            raise TypeError(f"{self.operation}: {name} must be real numbers, not {given!r}")
        if values.size != 1 and values.shape != (expected := self._expected_shape()):
            if self.axis is None:
                need = "one number; pass axis= for one along an axis"
            elif self.block is None:
                need = f"shape {expected}: one for each index of axis {self.axis}"
            else:
                need = f"shape {expected}: one for each {self.block} along axis {self.axis}"
            raise ValueError(
                f"{self.operation}: {name} has shape {values.shape}, but x of shape {self.shape} "
                f"needs {need}"
            )
        return values

    def _check_fits(self, zeros: NDArray, quantised: DType) -> None:
        fits, kind = np.isfinite(zeros), "finite"
        if _dtypes.is_integer(quantised):
            low, high = _dtypes.limits_of(quantised)
            fits = (zeros == np.rint(zeros)) & (low <= zeros) & (zeros <= high)
            kind = f"a whole number from {low} to {high}"
        if not fits.all():
            raise ValueError(
                f"{self.operation}: a zero point of {quantised} must be {kind}, but "
                f"{_first('zero_point', zeros, ~fits)}"
            )

    def _expected_shape(self) -> Shape:
        if self.axis is None:
            return ()
        if self.block is None:
            return (self.shape[self.axis],)
        return tuple(-(-n // self.block) if a == self.axis else n for a, n in enumerate(self.shape))

    def _laid_out(self, values: NDArray) -> Array:
        if values.size == 1 or self.axis is None:
            return asarray(values.reshape(()))
        if self.block is None:
            return asarray(values.reshape(-1, *[1] * (len(self.shape) - self.axis - 1)))
        array = asarray(values)
        return array._view(_repeated(array.layout, self.axis, self.block, self.shape[self.axis]))


@lru_cache(maxsize=256)
def _repeated(layout: Layout, axis: int, times: int, extent: int) -> Layout:
    """A strided layout in which each index of one axis stands `times` in a row."""
    axes = list(layout._form.axes)
    (digit,) = axes[axis].digits
    axes[axis] = Axis(extent, extent, (digit._replace(weight=times), Digit(1, 0, len(axes))))
    return wrap(assemble(layout._form.base, axes))


def _first(name: str, values: NDArray, wrong: NDArray) -> str:
    index = tuple(np.argwhere(wrong)[0].tolist())
    return f"{name}{list(index) or ''} is {float(values[index]):g}"
