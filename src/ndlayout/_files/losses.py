"""Refuses a cast that destroys values. They are counted as they stream into a draft.

One value that overflows, saturates, wraps or loses its imaginary part is too many. Rounding is no
loss, and neither is a small value that becomes 0, unless much of the tensor does. Two kinds of
tensor are only ever added to activations: a mask, which means -inf, and a bias.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._dtypes import DType, NDArray
from .._functions.quantization import float_info
from .._layout.slabs import Box
from .errors import quoted
from .scaling import Scaling, is_quantised

_FEW, _MOST = 0.01, 0.5  # shares of a tensor's nonzero values
_TINY = 1e-3  # beside its largest value
_NO_BIAS = 1e-7  # float32 itself loses this beside 1
_CHUNK = 1 << 16  # values; several passes over so many stay in the cache


class _Range(NamedTuple):
    """What a dtype can stand for."""

    low: float  # these two are just outside it
    high: float
    flushed: float  # a magnitude below this becomes 0
    has_nan: bool
    has_infinity: bool


@dataclass
class Loss:
    """What one tensor's conversion to `dtype` has destroyed so far."""

    name: str | None
    dtype: DType
    scaling: Scaling | None
    count: int = 0
    outside: int = 0
    example: float = 0  # of those
    imaginary: int = 0
    nonzero: int = 0
    zeroed: int = 0
    largest: float = 0
    largest_zeroed: float = 0
    energy: float = 0  # the sum of squares, in steps of the scale
    energy_zeroed: float = 0

    @property
    def _quantises(self) -> bool:
        return self.scaling is not None and is_quantised(self.dtype)

    @property
    def _role(self) -> str:
        """The last part of its name, such as `weight`."""
        return (self.name or "").rpartition(".")[2].lower()

    def add(self, box: Box, array: Array) -> None:
        """`array` is that box of the source."""
        with np.errstate(all="ignore"):
            if self.scaling and self._quantises:
                return self._add_quantised(self.scaling, box, array)
            if self.scaling:
                array = self.scaling._replace(dtype=np.dtype(np.float64)).apply(box, array)
            values = _flat_values(array)
            if values.dtype.kind == "c" and self.dtype.kind == "c":
                values = values.view(values.real.dtype)
            elif values.dtype.kind == "c":
                self.imaginary += int(np.count_nonzero(values.imag))
                values = values.real
            for start in range(0, values.size, _CHUNK):
                self._add_cast(values[start : start + _CHUNK])
        return None

    def check(self) -> None:
        """Once all is added."""
        harms = []
        if self.outside:
            harms.append(
                f"{self._share_text(self.outside)} out of its range, such as {self.example:g}"
            )
        if self.imaginary:
            harms.append(f"{self._share_text(self.imaginary)} left without an imaginary part")
        if self._is_flushed():
            harms.append(f"{self._share_text(self.zeroed)} flushed to 0")
        if not harms:
            return
        fix = "another scale" if self.scaling else "a wider dtype"
        if not self.scaling and not self.imaginary and is_quantised(self.dtype):
            fix += " or a scale"
        tensor = "" if self.name is None else f"tensor {quoted(self.name)}: "
        raise ValueError(
            f"{tensor}in {self.dtype}, {' and '.join(harms)}; choose {fix}, or accept the loss "
            "with lossy=True"
        )

    def _share_text(self, count: int) -> str:
        return f"{count:,} of {self.count:,} values {'is' if count == 1 else 'are'}"

    def _is_flushed(self) -> bool:
        if self._quantises:  # a fitting scale may well round most of a softmax to 0
            return self.zeroed > 0 and self.energy_zeroed >= _MOST * self.energy
        # A bias that training cannot move, such as that of attention's keys, stays all but 0.
        if self._role.endswith("bias") and self.largest_zeroed < _NO_BIAS:
            return False
        if self.largest_zeroed <= _TINY * self.largest:
            return self.zeroed >= max(_MOST * self.nonzero, 1)
        return self.zeroed > _FEW * self.nonzero

    def _add_cast(self, values: NDArray) -> None:
        limits = _range_of(self.dtype, False)
        self.largest = max(self.largest, self._add_outside(values, values, limits))
        self.nonzero += values.size
        if values.dtype.kind == "f":
            magnitudes = np.abs(values)
            if magnitudes.min() >= limits.flushed > 0:
                return
            small = magnitudes[(magnitudes < limits.flushed) | (magnitudes == 0)]
            zeroed = int(np.count_nonzero(small))
            self.zeroed += zeroed
            self.nonzero -= small.size - zeroed
            self.largest_zeroed = max(self.largest_zeroed, float(small.max(initial=0)))

    def _add_quantised(self, scaling: Scaling, box: Box, array: Array) -> None:
        limits = _range_of(self.dtype, True)
        values = np.asarray(array.to("C", np.promote_types(_computable(array.dtype), np.float32)))
        scale, *zero_point = map(np.asarray, scaling.parameters_of(box))
        steps = values / scale
        codes = steps + zero_point[0] if zero_point and zero_point[0].any() else steps
        self._add_outside(np.ravel(codes), values.ravel(), limits)
        steps = np.ravel(steps)
        for start in range(0, steps.size, _CHUNK):
            chunk = steps[start : start + _CHUNK]
            squares, zeroed = np.square(chunk), (np.abs(chunk) < limits.flushed) & (chunk != 0)
            self.zeroed += int(np.count_nonzero(zeroed))
            self.energy += float(squares.sum())
            self.energy_zeroed += float((squares * zeroed).sum())

    def _add_outside(self, codes: NDArray, values: NDArray, limits: _Range) -> float:
        """`codes` are `values` before rounding. It gives their largest finite magnitude."""
        self.count += codes.size
        least, most = codes.min().item(), codes.max().item()
        if limits.low < least and most < limits.high:
            return float(max(-least, most))
        outside = (codes <= limits.low) | (codes >= limits.high)
        if self.dtype.kind == "b":
            outside = (codes != 0) & (codes != 1)
        elif _dtypes.is_integer(self.dtype):  # as a float, `low` may round up to the least integer
            outside &= codes != limits.low + 1
        if limits.has_infinity:
            outside &= ~np.isinf(codes)
            if "mask" in self._role:
                outside &= ~(codes < 0)
        if not limits.has_nan:
            outside |= np.isnan(codes)
        if outside.any():
            self.outside += int(np.count_nonzero(outside))
            self.example = values[outside.argmax()].item()
        return float(np.abs(codes[np.isfinite(codes)]).max(initial=0))


def may_lose(source: DType, target: DType) -> bool:
    """NumPy's rule, which ml_dtypes does not keep."""
    is_numpys = not (_dtypes.is_from_ml_dtypes(source) or _dtypes.is_from_ml_dtypes(target))
    return source != target and not (is_numpys and np.can_cast(source, target))


def _flat_values(array: Array) -> NDArray:
    """In no particular order, and in a dtype that NumPy is fast on."""
    dtype = _computable(array.dtype)
    dense = array.to(None if array.layout.span == array.size else "C", dtype)
    return dense.storage.view(dtype)


def _computable(dtype: DType) -> DType:
    if _dtypes.is_floating(dtype) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    return _dtypes.unpacked(dtype)


@cache
def _range_of(dtype: DType, scaled: bool) -> _Range:
    """A scale of max / 128 clips the largest value by a step, which is still only rounding."""
    if dtype.kind == "b":  # no range: each value must be looked at
        return _Range(0, 0, 0, False, False)
    if not (info := float_info(dtype)):
        low, high = _dtypes.limits_of(dtype)
        if scaled:
            return _Range(low - 1.5, high + 1.5, 0.5, False, False)
        return _Range(low - 1, high + 1, 1, False, False)
    most, least = float(info.max), float(info.smallest_subnormal)
    step = 2.0 ** (math.frexp(most)[1] - 1) * float(info.eps)
    above = most + (step if scaled else step / 2)
    nan, infinity = np.array([np.nan, np.inf]).astype(dtype).astype(np.complex128).real
    has_nan, has_infinity = bool(np.isnan(nan)), bool(np.isinf(infinity)) and not scaled
    if float(info.min) > 0:  # powers of two, with neither a sign nor 0
        return _Range(least / 2, above, 0, has_nan, has_infinity)
    return _Range(-above, above, least / 2 * (1 + 2**-20), has_nan, has_infinity)
