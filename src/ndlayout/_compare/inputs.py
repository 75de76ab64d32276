"""Turns the stored items on each side of a comparison into values."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._dtypes import DType, NDArray, is_floating, is_integer, limits_of
from .._files.scaling import Scale, Scaling, is_quantised
from .._functions.quantization import float_info
from .._functions.views import broadcast_to
from .._graph.recipes import recipe
from .._layout import Layout
from .._layout.errors import Shape
from .._layout.slabs import Box, slabs
from ..weights import Encoded
from .channels import Extremes
from .tolerance import Distances

Operand: TypeAlias = Array | Encoded


def operand(tensor: Any) -> Operand:
    return tensor if isinstance(tensor, Encoded) else asarray(tensor)


def decoded(tensor: Operand) -> Array:
    return tensor.decode() if isinstance(tensor, Encoded) else tensor


def dtype_of(tensor: Operand) -> DType:
    return np.dtype(np.float32) if isinstance(tensor, Encoded) else tensor.dtype


def holds_codes(dtype: DType) -> bool:
    return is_integer(dtype) or is_quantised(dtype)


class Affine(NamedTuple):
    """The first array, of any real dtype, stands for `item * scale + bias`."""

    scale: NDArray
    bias: NDArray
    axis: int | None

    def spread(self, shape: Shape) -> list[NDArray]:
        """Both, in shapes that broadcast."""
        along = [1] * len(shape)
        if self.axis is not None:
            if not -len(shape) <= self.axis < len(shape):
                raise ValueError(f"shape {shape} has no axis {self.axis}; count them from 0")
            along[self.axis] = shape[self.axis]
        arrays = []
        for name, numbers in ("scale", self.scale), ("bias", self.bias):
            if numbers.size not in (1, np.prod(along)) or not np.isfinite(numbers).all():
                raise ValueError(
                    f"the {name} has {numbers.size} numbers; for shape {shape} give one finite "
                    "number, or one for each position along axis="
                )
            arrays.append(numbers.astype(float).reshape(() if numbers.size == 1 else along))
        return arrays


class Slab(NamedTuple):
    items: NDArray  # as they are stored
    values: NDArray


class ComparedArray(NamedTuple):
    array: Operand
    scaling: Scaling | None = None
    step: tuple[float, float] = 0, 0  # the least and the largest between neighbouring values
    stepping: tuple[Array, float] | None = None  # each element's own is their product
    bounds: tuple[float, float] | None = None  # of a ReLU that its values have yet to go through

    @classmethod
    def pair(
        cls,
        a: Operand,
        b: Operand,
        scale: Scale | Affine | None,
        activation: tuple[float, float] | None = None,
    ) -> tuple[Self, Self]:
        if isinstance(scale, Affine):
            return cls._mapped(decoded(a), scale, dtype_of(b)), cls(b)
        if scale and not (is_quantised(dtype_of(a)) or is_quantised(dtype_of(b))):
            raise TypeError(
                f"compare: a scale is for quantised sides, but of {dtype_of(a)} and {dtype_of(b)} "
                "neither is; leave it out, or check the dtypes"
            )

        def side(tensor: Operand, other: Operand) -> Any:
            if scale and is_quantised(dtype_of(tensor)):
                return cls._dequantised(decoded(tensor), scale, dtype_of(other))
            is_real = is_floating(dtype_of(tensor))
            return cls(tensor, bounds=activation if is_real else None)

        return side(a, b), side(b, a)

    @classmethod
    def _dequantised(cls, array: Array, scale: Scale, other: DType) -> Self:
        real = other if other == np.float64 else np.dtype(np.float32)
        scaling = scale.between(array.shape, array.dtype, real)
        unit = _least_step(array.dtype)
        step = _range(_steps(np.asarray(asarray(scale.scale)), unit))
        if array.size and not step[1]:
            raise ValueError("compare: a scale of 0 would make any codes equal; pass the real one")
        return cls(array, scaling, step, (scaling.parameters[0], unit))

    @classmethod
    def _mapped(cls, array: Array, affine: Affine, other: DType) -> Self:
        if array.dtype.kind == "c":
            raise TypeError(f"compare: a bias is for real numbers, not {array.dtype}; leave it out")
        scale, bias = affine.spread(array.shape)
        # A value near 0 is the difference of two large ones, and has their rounding.
        infos = filter(None, map(float_info, (array.dtype, other)))
        epsilon = max((float(info.eps) for info in infos), default=0)
        steps = abs(scale) * _least_step(array.dtype) + abs(bias) * max(epsilon, 1e-6)
        steps = np.asarray(np.maximum(steps, 1 if is_integer(other) else 1e-8))
        scaling = Scaling(_multiply_add, [asarray(scale), asarray(bias)], np.dtype(np.float64))
        return cls(array, scaling, _range(steps), (asarray(steps), 1))

    @property
    def dtype(self) -> DType:
        return dtype_of(self.array)

    @property
    def integer_step(self) -> float:
        """The largest between its values, if they come from integers; otherwise 0."""
        if not is_integer(self.dtype):
            return 0
        return self.step[1] if self.scaling else 1

    def read(self, box: Box) -> Slab:
        items = _values_in(self.array, box)
        if self.bounds:
            return Slab(items, np.where(np.isfinite(items), items.clip(*self.bounds), items))
        if not self.scaling:
            return Slab(items, items)
        stored = asarray(items if box else items[0])
        return Slab(items, _values_in(self.scaling.apply(box, stored), ()))

    def extremes(self, slab: Slab) -> Extremes:
        resting = slab.values.ravel() == 0
        if not is_integer(self.dtype):
            return Extremes(resting, np.zeros_like(resting))
        (low, high), items = limits_of(self.dtype), slab.items.ravel()
        resting = resting if self.scaling else items == low
        return Extremes(resting, ((items == low) | (items == high)) & ~resting)

    def steps(self, box: Box) -> NDArray:
        """Each element's own step."""
        assert self.stepping
        scales, unit = self.stepping
        return _steps(_values_in(broadcast_to(scales, self.array.shape), box), unit)

    def saturated(self, box: Box, items: NDArray, distances: Distances) -> int:
        """How many items are at their dtype's limit, with the other side over a step beyond it."""
        (values, expected, error, _), dtype = distances, self.dtype
        if "c" in (dtype.kind, expected.dtype.kind) or dtype.kind == "b":
            return 0
        if info := float_info(dtype):
            low, high = float(info.min), float(info.max)
        else:
            low, high = limits_of(dtype)
            # A symmetric quantiser stops at -127.
            low += 1 if low and self.scaling and len(self.scaling.parameters) == 1 else 0
        items = items.ravel()
        if info and items.itemsize < 4:  # NumPy is slow on narrow floats
            items = np.asarray(asarray(items, dtype=np.float32))
        top, bottom = items >= high, items <= low
        if not (top.any() or bottom.any()):
            return 0
        wants_more = expected > values
        if info:  # an overflow has passed both the limit and what was wanted
            wants_more ^= np.isinf(items) & np.isfinite(expected)
        if self.scaling and (scales := self.scaling.parameters[0]).size > 1:
            wants_more ^= _values_in(broadcast_to(scales, self.array.shape), box).ravel() < 0
        elif self.scaling and scales.item() < 0:
            top, bottom = bottom, top
        step = self.steps(box).ravel() if self.step[0] < self.step[1] else self.step[0]
        return int(np.count_nonzero((top & wants_more | bottom & ~wants_more) & (error > step)))


def slabs_of(sides: Sequence[ComparedArray]) -> Iterator[Box]:
    """A weight is decoded by whole rows."""
    arrays = [side.array for side in sides]
    layouts = [Layout("C", x.shape) if isinstance(x, Encoded) else x.layout for x in arrays]
    shape = arrays[0].shape
    if not any(isinstance(x, Encoded) for x in arrays):
        return slabs(layouts)
    return slabs(layouts, (1, *shape[1:]) if len(shape) == 2 else (1, 1, *shape[2:]))


@recipe
def _multiply_add(x: Any, scale: Any, bias: Any, dtype: DType) -> Any:
    return x.astype(dtype) * scale + bias


def _least_step(dtype: DType) -> float:
    return float(info.smallest_subnormal) if (info := float_info(dtype)) else 1


def _steps(scales: NDArray, unit: float) -> NDArray:
    steps: NDArray = np.abs(scales.astype(np.float64)) * unit
    return steps


def _range(steps: NDArray) -> tuple[float, float]:
    largest = float(steps.max(initial=0))
    return float(steps.min(initial=largest)), largest


def _values_in(array: Operand, box: Box) -> NDArray:
    """The logical values in `box`, with at least one axis."""
    return np.atleast_1d(np.asarray(array[(*box, ...)]))
