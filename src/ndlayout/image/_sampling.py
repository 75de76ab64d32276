"""Reads a frame's planes at the places of a tensor, as symbolic values."""

from collections.abc import Callable, Sequence

import numpy as np

from .._dtypes import DType, DTypeLike, NDArray
from .._layout import Layout
from .._trace.elementwise import call, constant
from .._trace.graph import Trace, Value
from ._geometry import Taps

WIDEST_WORD = 8  # bytes that are read at once; a frame has at least as many

_INT32 = np.dtype(np.int32)

Colours = Callable[[Sequence[Value]], Value]  # from a pixel of each plane to the channels


def resampled(
    frame: Value, planes: Sequence[Layout], rows: Taps, columns: Taps, colours: Colours, real: DType
) -> Value:
    """Colours are worked out first and then mixed, as if the whole frame had been converted."""
    lines = []
    for indices in rows.indices:
        pixels = zip(*(_gathered(frame, plane, indices, columns) for plane in planes))
        lines.append(_mixed([colours(pixel).cast(real) for pixel in pixels], columns.weights, 3))
    return _mixed(lines, rows.weights, 2)


def shared(value: Value) -> Value:
    """For a value that all channels use."""
    return value.trace.apply("shared", value.dtype, value)


def table(trace: Trace, values: NDArray | Sequence[float], dtype: DTypeLike, axis: int) -> Value:
    """Numbers that run along one axis of (N, C, H, W)."""
    array = np.array(values, dtype)
    return trace.table(array.reshape(-1, *[1] * (3 - axis)) if np.ptp(array) else array[0, ...])


def _mixed(values: Sequence[Value], weights: NDArray, axis: int) -> Value:
    if len(values) == 1:
        return values[0]
    first, second = values
    share = table(first.trace, weights, first.dtype, axis)
    return call(np.add, first, call(np.multiply, call(np.subtract, second, first), share))


def _gathered(frame: Value, plane: Layout, rows: NDArray, columns: Taps) -> list[Value]:
    """The plane's pixels in these rows, for each tap of the columns.

    Reading a word costs the same whatever it holds. So one word serves all channels of a pixel if
    they lie close enough, and both of two pixels if those do.
    """
    trace, form = frame.trace, plane._form
    batch, channels, down, across = (axis.offsets(0, axis.extent) for axis in form.axes)
    starts = channels[[channels.argmin()]] if np.ptp(channels) < 4 else channels
    within = channels - starts
    lines = form.base + batch[:, None, None, None] + starts[:, None, None] + down[rows, None]
    kind = np.int32 if trace.sources[frame.expr.value].layout.span < 2**31 else np.int64
    # Parts of an offset can be negative, or wrap. Their sum does neither.
    line_starts = trace.table(lines.astype(kind))

    taps = [across[indices] for indices in columns.indices]
    lowest = np.minimum.reduce(taps)
    reach = int(np.ptp(taps, axis=0).max() + within.max()) + 1
    word = np.dtype(np.uint64 if 4 < reach <= WIDEST_WORD else np.uint32)
    pixels = []
    for tap in taps:
        start = lowest if reach <= WIDEST_WORD else tap
        index = call(np.add, line_starts, trace.table(start.astype(kind)))
        bits = shared(_shifted(trace.gather(frame, index, word), tap - start, 3).cast(_INT32))
        pixel = _shifted(bits, within, 1)
        pixel = call(np.bitwise_and, pixel, constant(pixel, 255))
        pixels.append(pixel._replace(shape=(len(batch), len(channels), len(rows), len(tap))))
    return pixels


def _shifted(words: Value, nbytes: NDArray, axis: int) -> Value:
    if np.ptp(nbytes):
        return call(np.right_shift, words, table(words.trace, 8 * nbytes, words.dtype, axis))
    return call(np.right_shift, words, constant(words, 8 * nbytes[0])) if nbytes[0] else words
