"""`from_tensor`: from a model's values back to interleaved pixels."""

from typing import Any

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._caches import memoised
from .._functions.creation import empty
from .._graph.calls import Out, Symbolic, compute, destination
from .._graph.values import Value, table, view
from .._layout import Layout
from .._program.devices import check_on_host
from .._program.replay import replayed, tail_call
from ._formats import BYTE, WORD, Depth
from ._levels import Levels, channels_of, numbers


@replayed
def from_tensor(
    tensor: Any,
    *,
    pixel: str = "rgb",
    order: str = "rgb",
    scale: Any = None,
    mean: Any = 0,
    std: Any = 1,
    out: Out = None,
) -> Any:
    """The inverse of `to_tensor`: uint8 pixels `(value * std + mean) / scale`, rounded, saturated.

    A tensor of shape (N, C, H, W) gives an ndarray of shape (N, H, W, channels), and one of shape
    (C, H, W) a single frame. Gray frames have no axis for channels. Alpha that the tensor lacks
    is 255. The default `scale` is that of `to_tensor` for a frame of uint8.

    >>> from_tensor(np.array([-3, 127.6, 300], np.float32).reshape(3, 1, 1), scale=1, pixel="bgr")
    array([[[255, 128,   0]]], dtype=uint8)
    """
    array = asarray(tensor)
    if isinstance(array, Symbolic):
        raise TypeError("from_tensor cannot be fused or exported; call it on the function's result")
    if out is None:
        check_on_host(array, "from_tensor makes an ndarray unless out= is on the GPU too")
    try:
        scale = None if scale is None else numbers("scale", scale)
        levels = Levels(scale, numbers("mean", mean), numbers("std", std))
        shape = _frame_shape(array.shape, pixel, order, levels)
        if scale is None and array.dtype == WORD:
            raise ValueError(
                "a tensor of uint16 does not say how large white is; pass scale=257 if it is "
                "65535, or scale=1 if it is 255"
            )
        levels = levels.scaled(Depth(8, 255), array.dtype)
        if array.dtype.kind == "c":
            raise TypeError(f"a tensor of {array.dtype} has no pixels; pass its .real")
        dst = None if out is None else destination(out)
        if dst is not None and (dst.shape, dst.dtype) != (shape, BYTE):
            raise ValueError(
                f"the result is uint8 of shape {shape}, but out is {dst.dtype} of shape {dst.shape}"
            )
    except (ValueError, TypeError) as error:
        raise type(error)(f"from_tensor: {error}") from None

    frames: Array = empty(shape, dtype=BYTE) if out is None else asarray(out)
    planes = frames._view(_as_planes(frames.layout, array.ndim, pixel))
    outs: Any = (planes[:, :3], planes[:, 3:]) if planes.shape[1] > 3 else (planes,)
    compute(
        _pixels,
        [array],
        outs,
        levels=levels,
        way=1 if order[0] == pixel[0] else -1,
        alpha=len(outs) > 1,
    )
    return tail_call(Array._ndarray, frames) if out is None else out


def _pixels(tensor: Value, levels: Levels, way: int, alpha: bool) -> tuple[Value, ...]:
    pixels = levels.to_pixels(tensor)
    colours = view(pixels, lambda layout: layout[..., :3, :, :][..., ::way, :, :])
    if not alpha:
        return (colours,)
    if tensor.shape[-3] < 4:
        return colours, table(np.array(255, BYTE))
    return colours, view(pixels, lambda layout: layout[..., 3:, :, :])


@memoised(256)
def _frame_shape(shape: tuple[int, ...], pixel: str, order: str, levels: Levels) -> tuple[int, ...]:
    channels, per_pixel = channels_of("order", order), channels_of("pixel", pixel)
    if len(shape) not in (3, 4) or shape[-3] != channels:
        raise ValueError(
            f"order={order!r} needs shape (N, {channels}, H, W) or ({channels}, H, W), not "
            f"{shape}; pass order='gray' for one channel, or wrap other memory as in "
            "nl.from_physical(array, 'nhwc')"
        )
    if pixel == "gray" and order != "gray":
        raise ValueError(f"pixel='gray' needs a tensor with order='gray', not {order!r}")
    levels.check(channels)
    channel_axis = () if pixel == "gray" else (per_pixel,)
    return *shape[:-3], *shape[-2:], *channel_axis


@memoised(256)
def _as_planes(frames: Layout, ndim: int, pixel: str) -> Layout:
    layout = frames.expand_dims(-1) if pixel == "gray" else frames
    return (layout if ndim == 4 else layout.expand_dims(0)).transpose((0, 3, 1, 2))
