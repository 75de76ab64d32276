"""Quantises or dequantises a tensor slab by slab."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._dtypes import DType
from .._functions.quantization import QUANTISED, spread
from .._graph import quantization
from .._graph.calls import compute
from .._layout.errors import Shape
from .._layout.slabs import Box


def is_quantised(dtype: DType) -> bool:
    return _dtypes.name_of(dtype) in QUANTISED


class Scaling(NamedTuple):
    """The rule and its parameters for one tensor, which have been checked."""

    rule: Callable[..., Any]
    parameters: list[Array]  # the scale and perhaps the zero point; they broadcast to the tensor
    dtype: DType

    def apply(self, box: Box, slab: Array, out: Array | None = None) -> Array:
        """`slab` is that box of the tensor."""
        return compute(self.rule, (slab, *self.parameters_of(box)), out, None, dtype=self.dtype)

    def parameters_of(self, box: Box) -> list[Array]:
        return [_part(parameter, box) for parameter in self.parameters]


class Scale(NamedTuple):
    """The arguments of `quantize` and `dequantize`, as a user gave them."""

    scale: Any
    zero_point: Any
    axis: int | None
    block_size: Any

    @classmethod
    def checked(
        cls, scale: Any, zero_point: Any, axis: int | None, block_size: Any
    ) -> "Scale | None":
        if scale is None:
            rest = {"zero_point": zero_point, "axis": axis, "block_size": block_size}
            for name, value in rest.items():
                if value is not None:
                    raise ValueError(f"there is no scale for {name}= to go with; pass scale=")
            return None
        if block_size is not None and axis is None and not np.ndim(block_size):
            raise ValueError(f"blocks of {block_size} lie along one axis; say which with axis=")
        return cls(scale, 0 if zero_point is None else zero_point, axis, block_size)

    def between(self, shape: Shape, source: DType, target: DType) -> Scaling:
        """Just one of the dtypes is quantised."""
        rule: Callable[..., Any]
        if is_quantised(source):
            rule, dtypes = quantization.dequantize, (source, target)
        else:
            rule, dtypes = quantization.quantize, (target, source)
        values = self.scale, self.zero_point, *dtypes
        parameters = spread(rule.__name__, shape, self.axis, self.block_size, *values)
        return Scaling(rule, parameters, target)


def _part(parameter: Array, box: Box) -> Array:
    axes = zip(box[len(box) - parameter.ndim :], parameter.shape)
    return parameter[(*(part if extent > 1 else slice(None) for part, extent in axes), ...)]
