"""`quantize` and `dequantize`: their arguments, checked and spread over the array."""

import math
import operator
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.assignment import asarray
from .._caches import memoised
from .._dtypes import DType, DTypeLike, NDArray
from .._graph import quantization
from .._graph.calls import Out, Symbolic, compute, result_dtype
from .._graph.purity import pure
from .._graph.recipes import recipe
from .._layout import Layout, LayoutLike
from .._layout.axis import Axis, Digit
from .._layout.errors import IntsLike, Shape, as_ints, normalize_axes
from .._layout.form import assemble
from .._layout.layout import wrap
from .._program import devices
from .._program.conversion import moved
from .._program.conversion import values as ndarray_of
from .._program.replay import answer, contents, replayed, replayed_with_numbers, tail_call
from .._symbols import is_symbolic

QUANTISED = (
    *("int8", "uint8", "int16", "uint16", "int32", "int4", "uint4", "int2", "uint2"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e4m3b11fnuz"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn"),
)
_SCALARS = int, float, np.generic
_REMEMBERED = 1024  # scales: for more, the array takes longer than checking them does
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_PRECISIONS = "float16", "bfloat16", "float32", "float64"

# Exported code reads its scales and zero points when it runs, also those that are NumPy scalars.
exporting = ContextVar("exporting", default=False)


@pure
@replayed_with_numbers(1, 2, "scale", "zero_point")
def quantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    dtype: DTypeLike | None = None,
    axis: SupportsIndex | None = None,
    block_size: IntsLike | None = None,
    precision: DTypeLike | None = None,
    layout: LayoutLike | None = None,
    out: Out = None,
) -> Array:
    """`round(x / scale) + zero_point`, saturated, as ONNX's QuantizeLinear defines it.

    `dtype` is by default that of `out`, else that of `zero_point`, else int8. `scale` is one
    number; or with `axis`, one for each index of that axis; or with `block_size` too, an array like
    `x` that has one for each block along that axis. A tuple for `block_size` has an entry for each
    axis, and needs no `axis`. `zero_point` is one number, or has the shape of `scale`. `precision`
    is the dtype of the division: by default float32, or that of `x` if it is float64 or if `scale`
    has it too.

    >>> quantize([[-1.0, 0.26], [2.0, 99.0]], [0.1, 0.5], axis=0)
    Array([[-10,   3],
           [  4, 127]], dtype=int8)
    """
    array, wanted = asarray(x), quantised_dtype("quantize", dtype, out, zero_point)
    _check_among(QUANTISED, "quantize", wanted, "dtype")
    if array.dtype.kind == "c":
        raise TypeError(f"quantize: x is {array.dtype}; quantise its .real and .imag")
    narrow = None if precision is None else _dtypes.resolve(precision)
    if narrow is not None:
        _check_among(_PRECISIONS, "quantize", narrow, "precision")
    scale = _operand(scale)
    narrow = _default_precision(array.dtype, scale) if narrow is None else narrow
    parts = _parts_of("quantize", array.shape, axis, block_size)
    dtypes, options = (wanted, array.dtype, narrow), {"dtype": wanted, "precision": narrow}
    return _scaled(array, parts, scale, _operand(zero_point), dtypes, out, layout, options)


@pure
@replayed_with_numbers(1, 2, "scale", "zero_point")
def dequantize(
    x: Any,
    scale: Any,
    zero_point: Any = 0,
    *,
    dtype: DTypeLike | None = None,
    axis: SupportsIndex | None = None,
    block_size: IntsLike | None = None,
    layout: LayoutLike | None = None,
    out: Out = None,
) -> Array:
    """`(x - zero_point) * scale`, as ONNX's DequantizeLinear defines it.

    `dtype` is by default that of `out`, or float32. The other arguments are those of `quantize`.

    >>> dequantize(np.array([-118, 0], np.int8), 0.5, -128)
    Array([ 5., 64.], dtype=float32)
    """
    array, wanted = asarray(x), result_dtype("dequantize", dtype, out, "float32")
    _check_among(QUANTISED, "dequantize", array.dtype, "x")
    if not _dtypes.is_floating(wanted):
        raise TypeError(f"dequantize: the result must be floating, not {wanted}; use 'float32'")
    parts = _parts_of("dequantize", array.shape, axis, block_size)
    operands, dtypes = (_operand(scale), _operand(zero_point)), (array.dtype, wanted, None)
    return _scaled(array, parts, *operands, dtypes, out, layout, {"dtype": wanted})


@pure
@replayed
def choose_scale(
    x: Any,
    dtype: DTypeLike = "int8",
    *,
    axis: SupportsIndex | None = None,
    block_size: IntsLike | None = None,
    symmetric: bool = True,
) -> tuple[Array, Array]:
    """The scale and zero point with which `quantize` covers the range of `x`, or of each part.

    `axis` and `block_size` are those of `quantize`. If `symmetric`, the largest magnitude gets the
    largest code. Otherwise the codes cover the least value, the greatest and 0.
    Values that are all 0 get a scale of 1.

    >>> choose_scale([[0.0, -254.0], [0.0, 0.0]], axis=0)
    (Array([2., 1.], dtype=float64), Array([0, 0], dtype=int8))
    """
    array, wanted = asarray(x), _dtypes.resolve(dtype)
    _check_among(QUANTISED, "choose_scale", wanted, "dtype")
    if array.dtype.kind == "c":
        raise TypeError(f"choose_scale: x is {array.dtype}; pass its .real and .imag")
    if not array.size:
        raise ValueError(f"choose_scale: shape {array.shape} has no values to take a range from")
    if not symmetric and _dtypes.is_floating(wanted):
        raise ValueError(f"choose_scale: {wanted} is symmetric about 0; leave symmetric= out")
    parts = _parts_of("choose_scale", array.shape, axis, block_size)
    blocks = parts.blocks or tuple(1 if a == parts.axis else n for a, n in enumerate(array.shape))
    options: Any = {"blocks": blocks, "shape": parts.expected_shape(), "symmetric": bool(symmetric)}
    layout = None if isinstance(array, Symbolic) else "C"
    return compute(quantization.choose_scale, (array,), None, layout, dtype=wanted, **options)  # type: ignore[return-value]


def float_info(dtype: DType) -> Any:
    """`np.finfo`, which also knows ml_dtypes' floats; None for an integer or bool."""
    if not _dtypes.is_from_ml_dtypes(dtype):
        return np.finfo(dtype) if dtype.kind in "fc" else None
    import ml_dtypes

    return None if _dtypes.is_integer(dtype) else ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def _operand(value: Any) -> Any:
    """A scale or a zero point, unread if it can be."""
    is_plain = isinstance(value, (*_SCALARS, Array)) or value.__class__ is np.ndarray
    return value if is_plain else _numbers(value)


def _scaled(
    x: Array,
    parts: "_Parts",
    scale: Any,
    zero_point: Any,
    dtypes: tuple[Any, ...],
    out: Out,
    layout: LayoutLike | None,
    options: dict[str, Any],
) -> Array:
    """Checking a few numbers takes longer than a small array does, so that is remembered."""
    result: Array
    if not isinstance(x, Symbolic) and (_is_unread(scale) or _is_unread(zero_point)):
        operands = scale, zero_point
        if not any(isinstance(operand, Symbolic) for operand in operands):
            return _checked_on_gpu(x, parts, operands, dtypes, out, layout, options)
    keys = _key_of(scale), _key_of(zero_point)
    args = parts.operation, x, out, layout, options
    has_no_key = any(key is None for key in keys) or (
        isinstance(x, Symbolic) and is_symbolic(parts)
    )
    # A cache would take a scale of -0.0 for 0.0.
    if has_no_key or (keys[0] is scale and not answer(bool, scale)):
        result = _computed(parts.spread(scale, zero_point, *dtypes), *args)
    else:
        known = parts, devices.place_of(x.device), *keys, *dtypes
        result = tail_call(_spread_once, *known, then=[(_computed, *args)], writes=out is not None)
    return result


def _checked_on_gpu(
    x: Array,
    parts: "_Parts",
    operands: tuple[Any, Any],
    dtypes: tuple[Any, ...],
    out: Out,
    layout: LayoutLike | None,
    options: dict[str, Any],
) -> Array:
    """The host does not wait for a check, so only one within the same Program can protect `out`."""
    known = tuple(
        [answer(operator.pos, v) if v.__class__ in (int, float) else None for v in operands]
    )
    arrays = [
        operand if _is_unread(operand) else asarray(operand, device=x.device)
        for operand, number in zip(operands, known)
        if number is None
    ]
    settings: Any = {"known": known, "dtypes": dtypes, "options": tuple(options.items())}
    return compute(_with_checks, (x, *arrays), out, layout, parts=parts, **settings)


@recipe
def _with_checks(
    x: Any, *arrays: Any, parts: "_Parts", known: Any, dtypes: Any, options: Any
) -> Any:
    remaining = iter(arrays)
    scale, zero_point = (next(remaining) if number is None else number for number in known)
    parameters = parts.spread(scale, zero_point, *dtypes)
    return compute(getattr(quantization, parts.operation), (x, *parameters), **dict(options))


def _key_of(operand: Any) -> Any:
    if isinstance(operand, _SCALARS):
        return operand
    is_small = not _is_unread(operand) and operand.size <= _REMEMBERED
    if not (is_small and _dtypes.is_supported(operand.dtype)):
        return None
    return contents(ndarray_of(operand) if isinstance(operand, Array) else operand)


@lru_cache(maxsize=256, typed=True)
def _spread_once(
    parts: "_Parts", place: int, scale: Any, zero_point: Any, *dtypes: Any
) -> list[Array]:
    operands = [np.ndarray(*key) if type(key) is tuple else key for key in (scale, zero_point)]
    arrays = parts.spread(operands[0], operands[1], *dtypes)
    return [devices.constant(array, place) if place and array.shape else array for array in arrays]


@replayed
def _computed(
    parameters: list[Array],
    operation: str,
    x: Array,
    out: Out,
    layout: LayoutLike | None,
    options: dict[str, Any],
) -> Array:
    """Scales and zero points are parameters of the call, so those on the host go to `x`."""
    if x.device != "cpu":
        parameters = [
            moved(one, devices.place_of(x.device))
            if isinstance(one, Array) and one.shape and one.device == "cpu"
            else one
            for one in parameters
        ]
    return compute(getattr(quantization, operation), (x, *parameters), out, layout, **options)


def _is_unread(values: Any) -> bool:
    """Whether only the kernel will see these values, so that a pass must check them."""
    return isinstance(values, Symbolic) or (isinstance(values, Array) and values.device != "cpu")


def _always_fits(dtype: DType, quantised: DType) -> bool:
    """Whether every value of this dtype is a zero point of that one."""
    if not (_dtypes.is_integer(dtype) and _dtypes.is_integer(quantised)):
        return _dtypes.is_integer(dtype)
    (least, most), (low, high) = _dtypes.limits_of(dtype), _dtypes.limits_of(quantised)
    return low <= least and most <= high


def _check_among(names: tuple[str, ...], operation: str, dtype: DType, what: str) -> None:
    if _dtypes.name_of(dtype) not in names:
        raise TypeError(f"{operation}: {what} is {dtype}; it must be one of {', '.join(names)}")


def quantised_dtype(operation: str, dtype: DTypeLike | None, out: Out, zero_point: Any) -> DType:
    """By default the zero point's, as in ONNX. Python's integers, and lists of them, have none."""
    if isinstance(zero_point, list | tuple) and all(hasattr(one, "dtype") for one in zero_point):
        zero_point = np.asarray(zero_point)
    name = str(getattr(zero_point, "dtype", "")).removeprefix("torch.")
    if name == "int32" and dtype is None and out is None:
        raise TypeError(
            f"{operation}: the zero point is int32, as PyTorch's are for codes of any dtype, so it "
            "does not say which is meant; pass dtype='int8', 'uint8' or 'int32'"
        )
    return result_dtype(operation, dtype, out, name if name in QUANTISED else "int8")


def _default_precision(x: DType, scale: Any) -> DType | None:
    """ONNX divides in the scale's dtype, which is that of `x`."""
    is_narrow = _dtypes.name_of(x) in ("float16", "bfloat16")
    return x if is_narrow and getattr(scale, "dtype", None) == x else None


def _numbers(value: Any) -> NDArray:
    """A scale or zero point as an ndarray; or if only the kernel reads it, as it is."""
    if isinstance(value, Symbolic):
        is_array = asarray(value, dtype=value.dtype) is value  # and not a Python number
        if is_array and (exporting.get() or not value._is_known):
            return value  # type: ignore[return-value]
    plain = value is None or isinstance(value, (*_SCALARS, str, np.ndarray, Symbolic))
    values = value if plain else asarray(value)
    return values if isinstance(values, Array) and _is_unread(values) else np.asarray(values)  # type: ignore[return-value]


def spread(operation: str, shape: Shape, axis: Any, block: Any, *values: Any) -> list[Array]:
    """See `_Parts.spread`."""
    return _parts_of(operation, shape, axis, block).spread(*values)


def _parts_of(operation: str, shape: Shape, axis: SupportsIndex | None, block: Any) -> "_Parts":
    number = None if axis is None else normalize_axes(operator.index(axis), len(shape))[0]
    blocks = None if block is None else as_ints(block, "block_size")
    if blocks is not None and len(blocks) == 1 and axis is not None:
        blocks = tuple(blocks[0] if a == number else 1 for a in range(len(shape)))
    elif blocks is not None and (axis is not None or np.shape(block) != (len(shape),)):
        raise ValueError(
            f"{operation}: block_size={block} needs an axis= to cut; or with no axis=, an "
            f"entry for each axis of shape {shape}"
        )
    if min(blocks or [1]) < 1:
        raise ValueError(f"{operation}: block_size={block} must be positive")
    return _Parts(operation, shape, number, blocks)


class _Parts(NamedTuple):
    """Those of an array that each have a scale."""

    operation: str
    shape: Shape
    axis: int | None
    blocks: Shape | None

    def spread(
        self,
        scale: Any,
        zero_point: Any,
        quantised: DType,
        real: DType,
        precision: DType | None = None,
    ) -> list[Array]:
        """The scale, and the zero point unless it is 0, as arrays that broadcast to the shape."""
        working = _FLOAT64 if (real if precision is None else precision) == _FLOAT64 else _FLOAT32
        scales, zeros = self._take("scale", scale), self._take("zero_point", zero_point)
        with np.errstate(all="ignore"):
            rounded = scales.astype(working if precision is None else precision, copy=False)
        if not _is_unread(scales):
            self._check_scales(scales, rounded)
        else:
            options: Any = {"dtype": rounded.dtype, "operation": self.operation}
            rounded = compute(quantization.checked_scale, (scales,), **options)  # type: ignore[assignment]
        rounded = rounded.astype(working, copy=False)
        if not _is_unread(zeros) and not zeros.any():
            return [self._laid_out(rounded)]
        fits = _is_unread(zeros) and _always_fits(zeros.dtype, quantised)
        # float32 cannot hold every int32.
        zeros = zeros.astype(_FLOAT64 if quantised.itemsize > 2 else working)
        if not _is_unread(zeros):
            self._check_fits(zeros, quantised)
        elif not fits:
            zeros = compute(quantization.checked_zero_point, (zeros,), dtype=quantised)  # type: ignore[assignment]
        return [self._laid_out(rounded), self._laid_out(zeros)]

    def _take(self, name: str, value: Any) -> NDArray:
        values = _numbers(value)
        if values.dtype.kind == "c" or not _dtypes.is_supported(values.dtype.newbyteorder("=")):
            raise TypeError(f"{self.operation}: {name} must be real numbers, not {value!r}")
        if values.size != 1 and not self._is_expected(values.shape):
            expected = self.expected_shape()
            if self.blocks is not None and self.axis is None:
                need = f"shape {expected}: one for each block of {self.blocks}"
            elif self.axis is None:
                need = "one number; pass axis= for one along an axis"
            elif self.blocks is None:
                need = f"shape {expected}: one for each index of axis {self.axis}"
            else:
                block = self.blocks[self.axis]
                need = f"shape {expected}: one for each {block} along axis {self.axis}"
            raise ValueError(
                f"{self.operation}: {name} has shape {values.shape}, but x of shape {self.shape} "
                f"needs {need}"
            )
        return values

    def _check_scales(self, scales: NDArray, rounded: NDArray) -> None:
        if (usable := np.isfinite(rounded) & (rounded != 0)).all():
            return
        # A pruned channel has a scale of 0, which one can multiply by but not divide by.
        if (wrong := ~usable & (scales != 0)).any():
            raise ValueError(
                f"{self.operation}: a scale must be finite and not round to zero in "
                f"{rounded.dtype}, but {_first('scale', scales, wrong)}"
            )
        if self.operation == "quantize":
            raise ValueError(
                f"quantize: x is divided by a scale, so that must be finite and not zero in "
                f"{rounded.dtype}, but {_first('scale', scales, ~usable)}; for values that are "
                "all 0, use a scale of 1"
            )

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

    def _is_expected(self, shape: Shape) -> bool:
        if self.axis is None or self.blocks is not None or len(shape) < 2:
            return shape == self.expected_shape()
        # Checkpoints keep axes of 1 around the channels, which then must lie where `axis` does.
        kept = tuple(n if a == self.axis else 1 for a, n in enumerate(self.shape))
        return math.prod(shape) == math.prod(kept) and shape in (
            kept[: len(shape)],
            kept[-len(shape) :],
        )

    def expected_shape(self) -> Shape:
        if self.blocks is not None:
            return tuple(-(-extent // block) for extent, block in zip(self.shape, self.blocks))
        return () if self.axis is None else (self.shape[self.axis],)

    def _laid_out(self, values: NDArray) -> Array:
        if values.size == 1:
            return asarray(values.reshape(()))
        if self.blocks is None:
            return asarray(values.reshape(-1, *[1] * (len(self.shape) - (self.axis or 0) - 1)))
        return over_blocks(asarray(values), self.blocks, self.shape)


def over_blocks(values: Array, blocks: Shape, shape: Shape) -> Array:
    """A view that broadcasts to `shape`, in which each value stands for a block."""
    for axis, (block, extent) in enumerate(zip(blocks, shape)):
        if block == 1 or values.shape[axis] == 1:
            continue
        if isinstance(values, Symbolic):
            values = values.repeat(block, axis)[(*[slice(None)] * axis, slice(extent))]
        else:
            values = values if len(values.layout._form.axes[axis].digits) == 1 else values.to("C")
            values = values._view(_repeated(values.layout, axis, block, extent))
    return values


@memoised(256)
def _repeated(layout: Layout, axis: int, times: int, extent: int) -> Layout:
    """Each index of a strided axis stands `times` in a row."""
    axes = list(layout._form.axes)
    (digit,), last = axes[axis].digits, sum(len(a.digits) for a in axes)
    axes[axis] = Axis(extent, extent, (digit._replace(weight=times), Digit(1, 0, last)))
    return wrap(assemble(layout._form.base, axes))


def _first(name: str, values: NDArray, wrong: NDArray) -> str:
    index = tuple(np.argwhere(wrong)[0].tolist())
    return f"{name}{list(index) or ''} is {float(values[index]):g}"
