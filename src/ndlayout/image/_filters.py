"""The resampling filters, as expressions: OpenCV's, Pillow's and torchvision's."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from .._dtypes import DType
from .._expr import Expr, Op
from .._graph.recipes import recipe
from .._graph.values import Value
from .._lower.sampler import FACTS, Points, Windows

_RESAMPLINGS = "bilinear", "bicubic", "lanczos", "area", "nearest"
BACKENDS = "pillow", "torchvision", "torchvision-float"

_FLOAT64, _INT32 = np.dtype(np.float64), np.dtype(np.int32)


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, BACKENDS))}, not {backend!r}"
        )


def check_resample(resample: str) -> None:
    if resample not in _RESAMPLINGS:
        raise ValueError(f"resample must be one of {', '.join(_RESAMPLINGS)}, not {resample!r}")


def named(name: object, dtype: DType = _FLOAT64) -> Value:
    """An input of a Sampler's expressions."""
    return Value(Expr(Op.LOAD, dtype, value=name), ())


@cache
def filter_of(resample: str, antialias: bool, backend: str) -> Points | Windows:
    position, index, *facts = map(named, ("place", "index", *FACTS))

    def traced(function: Callable[..., Any], *args: Value, **options: Any) -> tuple[Expr, ...]:
        return tuple(value.expr for value in recipe(function)(*args, **options))

    if resample == "area":
        start, stop, weight, y_first = traced(_area, position, index, *facts)
        return Windows(start, stop, weight, 1, y_first)
    if resample == "nearest":
        return Points(traced(_nearest, position, *facts[:2]), ())
    if antialias:
        reach, kernel = ANTIALIASED[resample]
        start, stop, weight, y_first = traced(
            _stretched, position, index, *facts, reach=reach, kernel=kernel, backend=backend
        )
        return Windows(start, stop, weight, reach, y_first, short=backend == "torchvision")
    if resample == "bilinear":
        first, second, share = traced(_bilinear, position, *facts[:2])
        return Points((first, second), (share,))
    reach, kernel = FIXED[resample]
    roots = traced(_around, position, *facts[:2], reach=reach, kernel=kernel)
    return Points(roots[: 2 * reach], roots[2 * reach :])


# Kernels, of a distance that is not negative


def _triangle(x: Any) -> Any:
    return np.where(x < 1, 1 - x, 0)


def _cubic(x: Any, a: float = -0.5) -> Any:
    """Keys' convolution."""
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return np.where(x < 1, near, np.where(x < 2, far, 0))


def _lanczos(x: Any, lobes: int = 3) -> Any:
    near, far = x * np.pi, x / lobes * np.pi
    return np.where(x == 0, 1, np.where(x < lobes, np.sin(near) / near * (np.sin(far) / far), 0))


ANTIALIASED = {"bilinear": (1, _triangle), "bicubic": (2, _cubic), "lanczos": (3, _lanczos)}
FIXED = {
    "bilinear": (1, _triangle),
    "bicubic": (2, lambda x: _cubic(x, -0.75)),
    "lanczos": (4, lambda x: _lanczos(x, 4)),
}


# Which pixels make a position of the result


def _nearest(position: Any, extent: Any, resized: Any) -> tuple[Any]:
    return (_within(np.floor(position * (1 / (resized / extent))), 0, extent - 1),)


def _bilinear(position: Any, extent: Any, resized: Any) -> tuple[Any, ...]:
    centre = _within((position + 0.5) * extent / resized - 0.5, 0, extent - 1)
    last = np.where(extent == resized, extent - 1, np.maximum(extent - 2, 0))
    first = np.minimum(np.floor(centre), last)
    return first, np.ceil(centre), centre - first


def _around(position: Any, extent: Any, resized: Any, reach: int, kernel: Any) -> tuple[Any, ...]:
    """The pixels at the edge repeat."""
    centre = (position + 0.5) * (extent / resized) - 0.5
    taps = [np.floor(centre) + n for n in range(1 - reach, 1 + reach)]
    weights = [kernel(abs(tap - centre)) for tap in taps]
    total = sum(weights[1:], weights[0])
    return *(_within(tap, 0, extent - 1) for tap in taps), *(w / total for w in weights)


def _stretched(
    position: Any,
    index: Any,
    extent: Any,
    resized: Any,
    height: Any,
    new_height: Any,
    reach: int,
    kernel: Any,
    backend: str,
) -> tuple[Any, ...]:
    """The kernel widens as the picture shrinks. Each step rounds as the back end's does."""

    def as_backend_rounds(number: Any) -> Any:
        is_single = backend == "torchvision-float"
        return number.astype(np.float32).astype(np.float64) if is_single else number

    scale = as_backend_rounds(extent / resized)
    centre, width = as_backend_rounds((position + 0.5) * scale), np.maximum(scale, 1)
    radius = np.where(extent == resized, 0.5, reach * width)  # the other taps would weigh 0
    start = _within(np.floor(centre - radius + 0.5), 0, extent - 1)
    stop = _within(np.floor(centre + radius + 0.5), start + 1, extent)
    y_first = (height > new_height) & (height - new_height > 2 * (extent - resized))
    weight = kernel(abs((index - centre + 0.5) * (1 / width)))
    return start, stop, weight, y_first if backend == "pillow" else extent < 0


def _area(
    position: Any, index: Any, extent: Any, resized: Any, height: Any, new_height: Any
) -> tuple[Any, ...]:
    """The share of each pixel that a position covers. If either axis grows, OpenCV takes two."""
    growth = resized / extent
    low = position * (1 / growth)
    high = (position + 1) * (1 / growth)
    grows = (resized > extent) | (new_height > height)
    start = _within(np.floor(low), 0, extent - 1)
    stop = _within(np.where(grows, start + 2, np.ceil(high)), start + 1, extent)
    second = np.maximum(position + 1 - (start + 1) * growth, 0).astype(np.float32)
    second = second - np.floor(second)
    covered = np.maximum(np.minimum(high, index + 1) - np.maximum(low, index), 0)
    weight = np.where(grows, np.where(index == start, 1 - second, second), covered)
    return start, stop, weight, extent < 0


def _within(x: Any, low: Any, high: Any) -> Any:
    x = np.where(x > low, x, low)
    return np.where(x < high, x, high)


# Before and after filtering 8 bits


def rounded(channels: Sequence[Value], area: bool) -> list[Value]:
    return list(recipe(_rounded)(*map(named, FACTS), *channels, area=area))


def premultiplied(channels: Sequence[Value]) -> list[Value]:
    """So that the colour of transparent pixels does not show. An unchanged size is a plain copy."""
    return list(recipe(_premultiplied)(*map(named, FACTS), *(c.cast(_INT32) for c in channels)))


def unpremultiplied(channels: Sequence[Value]) -> list[Value]:
    return list(recipe(_unpremultiplied)(*map(named, FACTS), *channels))


def _rounded(
    extent: Any, resized: Any, height: Any, new_height: Any, *channels: Any, area: bool
) -> tuple[Any, ...]:
    if area:  # OpenCV halves in integers, which rounds a tie up
        halves = ((extent == 2 * resized) & (height == 2 * new_height)).astype(channels[0].dtype)
        channels = tuple(c + halves * 0.125 for c in channels)
    return tuple(_within(np.rint(c), 0, 255) for c in channels)


def _premultiplied(
    extent: Any, resized: Any, height: Any, new_height: Any, *channels: Any
) -> tuple[Any, ...]:
    factor = np.where((extent == resized) & (height == new_height), 255, channels[-1])
    products = (c * factor + 128 for c in channels[:-1])
    return *((p >> 8) + p >> 8 for p in products), channels[-1]


def _unpremultiplied(
    extent: Any, resized: Any, height: Any, new_height: Any, *channels: Any
) -> tuple[Any, ...]:
    alpha = channels[-1]
    divisor = np.where(((extent == resized) & (height == new_height)) | (alpha == 0), 255, alpha)
    return *(np.minimum(np.floor(c * 255 / divisor), 255) for c in channels[:-1]), alpha
