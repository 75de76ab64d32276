"""Between pixel values and a model's: `(pixel * scale - mean) / std`, and back."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import DType, NDArray, is_floating, is_integer, limits_of, name_of
from .._functions.quantization import QUANTISED, spread
from .._graph.elementwise import call
from .._graph.quantization import quantize, rounded
from .._graph.values import Value, table
from .._program.replay import guarded_copy
from .._symbols import fixed
from .._text import counted
from ._colours import Backdrop, per_channel
from ._formats import BYTE, ORDERS, Depth

Numbers = tuple[float, ...]

_FEW_LEVELS = 8  # ImageNet's std leaves about 5, and a quantised model's step 16 or more


class Levels(NamedTuple):
    """Each has one number, or one for each channel of the tensor. `scaled` supplies a scale."""

    scale: Numbers | None
    mean: Numbers
    std: Numbers

    def check(self, channels: int) -> None:
        for name, values in zip(self._fields, (self._scale, self.mean, self.std)):
            check_numbers(name, values, channels)
            if name != "mean" and not all(values):
                raise ValueError(f"{name} is {_shown(values)}, but it must not be zero")
        with np.errstate(all="ignore"):
            centre, gain = self._folded()
            if not np.isfinite(np.concatenate([centre, gain, 1 / gain]).astype(np.float32)).all():
                raise ValueError(f"{self} takes the pixels beyond what float32 can hold")

    def scaled(self, depth: Depth | None, dtype: DType) -> "Levels":
        """With the default scale, unless it has one, for pixels so deep and values of `dtype`."""
        if self.scale:
            return self
        if not depth:
            raise ValueError(
                "a frame of floats does not say how large white is; pass scale=1 if it is 1, or "
                "scale=1/255 if it is 255"
            )
        return self._replace(scale=(self._white(depth, dtype) / depth.white,))

    def _white(self, depth: Depth, dtype: DType) -> int:
        """What the default scale makes of it."""
        if not is_integer(dtype):
            return 1
        if any(self.mean) or set(self.std) != {1}:
            if (span := 1 / min(map(abs, self.std))) < _FEW_LEVELS:
                raise ValueError(
                    f"with this mean and std, black and white are {span:.3g} apart, and {dtype} "
                    "keeps only whole numbers; use a float dtype or quantize=, or pass scale=1 if "
                    "they count in pixel levels"
                )
            return 1
        white: int = 255 if dtype == BYTE else 2**depth.bits - 1
        if white > limits_of(dtype)[1]:
            raise ValueError(
                f"{dtype} cannot hold pixels from 0 to {white}; use uint8, or say how they fit "
                "with quantize=(scale, zero_point), or with scale= and mean="
            )
        return white

    def to_tensor(self, pixels: Value, dtype: DType) -> Value:
        centre, gain = self._folded()
        steps = [(np.subtract, centre, 0), (np.multiply, gain, 1)]
        return _through(pixels, steps, working_dtype(dtype), dtype)

    def to_pixels(self, tensor: Value) -> Value:
        centre, gain = self._folded()
        steps = [(np.multiply, 1 / gain, 1), (np.add, centre, 0)]
        return _through(tensor, steps, working_dtype(tensor.dtype), np.dtype(np.uint8))

    def _folded(self) -> tuple[NDArray, NDArray]:
        """As `(pixel - centre) * gain`, which rounds less and needs no division."""
        return np.divide(self.mean, self._scale), np.divide(self._scale, self.std)

    @property
    def _scale(self) -> Numbers:
        return (1,) if self.scale is None else self.scale


class Output(NamedTuple):
    """What becomes of the pixels."""

    order: str
    background: Backdrop | None
    fill: Numbers
    levels: Levels
    quantize: tuple[Numbers, Numbers] | None
    dtype: DType

    @property
    def real(self) -> DType:
        return working_dtype(self.dtype)

    @property
    def centre(self) -> Numbers:
        """The pixel that becomes 0, if it has a scale."""
        return _centre(self.levels)

    def of(self, pixels: Value, depth: Depth | None) -> Value:
        dtype = self.real if self.quantize else self.dtype
        values = self.levels.scaled(depth, dtype).to_tensor(pixels, dtype)
        return quantize(values, *self.parameters(), dtype=self.dtype) if self.quantize else values

    def parameters(self) -> list[Value]:
        """Those of `quantize`, checked."""
        assert self.quantize
        shape, values = (1, ORDERS[self.order], 1, 1), map(np.array, self.quantize)
        arrays = spread("quantize", shape, 1, None, *values, self.dtype, self.real)
        return [table(np.asarray(array)) for array in arrays]


@lru_cache(maxsize=64)
def _centre(levels: Levels) -> Numbers:
    return tuple(levels._folded()[0].tolist())


def check_output(output: Output) -> None:
    order, _, fill, levels, quantize, dtype = output
    if dtype.kind in "bc":
        raise TypeError(f"{dtype} cannot hold pixels; use a float or integer dtype")
    channels = channels_of("order", order)
    levels.check(channels)
    check_numbers("fill", fill, channels)
    if quantize:
        if name_of(dtype) not in QUANTISED:
            raise TypeError(f"quantize= needs a dtype such as int8 or uint8, not {dtype}")
        for name, values in zip(("quantize's scale", "quantize's zero point"), quantize):
            check_numbers(name, values, channels)
        output.parameters()


def numbers(name: str, value: Any) -> Numbers:
    try:
        value = guarded_copy(value) if value.__class__ is np.ndarray else fixed(value)
        if type(value) in (int, float):
            return (value,)
        entries = value if type(value) in (tuple, list) else np.ravel(value)
        if any(isinstance(entry, np.complexfloating) for entry in entries):
            raise TypeError  # as float() does for Python's, where for these it only warns
        return tuple(map(float, entries))
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be a real number, or one for each channel, not {value!r}"
        ) from None


def check_numbers(name: str, values: Numbers, channels: int) -> None:
    if len(values) not in (1, channels):
        raise ValueError(
            f"{name} has {len(values)} values, {values}, but the tensor has "
            f"{counted(channels, 'channel')}; give one value, or one for each channel"
        )
    if not all(map(math.isfinite, values)):
        raise ValueError(f"{name} is {_shown(values)}, but it must be finite")


def channels_of(name: str, order: str) -> int:
    if order not in ORDERS:
        raise ValueError(f"{name} must be one of {', '.join(ORDERS)}, not {order!r}")
    return ORDERS[order]


def working_dtype(dtype: DType) -> DType:
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def _through(
    value: Value, steps: Sequence[tuple[np.ufunc, NDArray, int]], real: DType, dtype: DType
) -> Value:
    """Steps that change nothing are left out. An integer result is rounded, and saturates."""
    if value.dtype == dtype and all(set(values) == {neutral} for _, values, neutral in steps):
        return value
    value = value.cast(real)
    for ufunc, values, neutral in steps:
        if set(values) != {neutral}:
            value = call(ufunc, value, per_channel(values, real))
    return value.cast(dtype) if is_floating(dtype) else rounded(value, dtype)


def _shown(values: Numbers) -> object:
    return values[0] if len(values) == 1 else values
