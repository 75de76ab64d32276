"""The layers: what their arguments mean, and the shapes that follow."""

import operator
from typing import Any, final

from .._array.assignment import asarray
from .._layout.errors import IntsLike, as_ints, as_shape
from ._descriptors import dims
from ._primitive import FORWARD_INFERENCE, Primitive

_DIRECT = 1


@final
class Conv2d(Primitive):
    """A convolution of inputs of shape (N, C, H, W), with the arguments of PyTorch's `conv2d`.

    The weights have shape (O, C / groups, kh, kw). With groups, `weights_layout` has one axis more:
    (groups, O / groups, C / groups, kh, kw).
    """

    __module__ = "ndlayout.onednn"

    def __init__(
        self,
        weights: Any,
        bias: Any = None,
        *,
        input_shape: IntsLike,
        stride: IntsLike = 1,
        padding: IntsLike = 0,
        dilation: IntsLike = 1,
        groups: int = 1,
    ) -> None:
        filters, shape, groups = asarray(weights), as_shape(input_shape), operator.index(groups)
        if filters.ndim != 4 or len(shape) != 4:
            raise ValueError(
                f"Conv2d: the weights {filters.shape} must be (O, I, kh, kw) and input_shape "
                f"{shape} must be (N, C, H, W), whatever their layouts"
            )
        outputs, inputs, *kernel = filters.shape
        if groups < 1 or outputs % groups or inputs * groups != shape[1]:
            raise ValueError(
                f"Conv2d: weights of shape {filters.shape} in {groups} groups do not fit "
                f"{shape[1]} input channels: C must be I * groups, and groups must divide O"
            )
        steps, margins = _pair("stride", stride, 1), _pair("padding", padding, 0)
        spacings = _pair("dilation", dilation, 1)
        planes = [
            (size + 2 * margin - spacing * (taps - 1) - 1) // step + 1
            for size, taps, step, margin, spacing in zip(
                shape[2:], kernel, steps, margins, spacings
            )
        ]
        if min(planes) < 1:
            raise ValueError(
                f"Conv2d: a kernel of {tuple(kernel)} with dilation {spacings} is larger than the "
                f"input's {shape[2:]} with padding {margins}"
            )
        if groups > 1:
            filters = filters.reshape(groups, outputs // groups, inputs, *kernel)
        holes = [spacing - 1 for spacing in spacings]
        self._prepare(
            "convolution_forward_primitive_desc_create",
            ((FORWARD_INFERENCE, _DIRECT), tuple(map(dims, (steps, holes, margins, margins)))),
            filters,
            bias,
            (shape, (shape[0], outputs, *planes)),
        )


@final
class Linear(Primitive):
    """`x @ weights.T + bias`, for inputs of shape (N, I) and weights of shape (O, I)."""

    __module__ = "ndlayout.onednn"

    def __init__(self, weights: Any, bias: Any = None, *, input_shape: IntsLike) -> None:
        matrix, shape = asarray(weights), as_shape(input_shape)
        if matrix.ndim != 2 or shape[1:] != matrix.shape[1:]:
            raise ValueError(
                f"Linear: the weights {matrix.shape} must be (O, I), and input_shape {shape} (N, I)"
            )
        self._prepare(
            "inner_product_forward_primitive_desc_create",
            ((FORWARD_INFERENCE,), ()),
            matrix,
            bias,
            (shape, (shape[0], matrix.shape[0])),
        )


def _pair(name: str, value: IntsLike, least: int) -> tuple[int, ...]:
    values = as_ints(value, name)
    if len(values) not in (1, 2) or not least <= min(values) <= max(values) < 2**31:
        raise ValueError(f"Conv2d: {name} is one or two integers of at least {least}, not {value}")
    return values * (2 // len(values))
