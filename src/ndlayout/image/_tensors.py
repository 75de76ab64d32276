"""`to_tensor`: a frame's pixels and the borders around them, each written once."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._array.array import Array, adopt
from .._array.calls import Out, destination, result_dtype
from .._dtypes import DType, DTypeLike, size_of
from .._engine import execute
from .._engine.operand import Operand, placed
from .._engine.runtime._native import allocate
from .._layout import Layout, LayoutLike
from .._layout.errors import IntsLike
from .._layout.layout import resolve, wrap
from .._trace.graph import Claim, Trace, Value
from .._trace.program import Given, Program
from ._colours import conversion
from ._frames import Planes, take_frame
from ._geometry import Size, as_size, placement, taps
from ._levels import Levels, Numbers, channels_of, check_numbers, numbers, working_dtype
from ._sampling import WIDEST_WORD, resampled, shared, table


class _Options(NamedTuple):
    order: str
    fit: str
    fill: Numbers
    levels: Levels
    dtype: DType


class _Region(NamedTuple):
    """A part of the tensor, as `placed` gives it, and the program that writes it."""

    layout: Layout
    start: int
    nbytes: int
    program: Program


def to_tensor(
    image: Any,
    *,
    pixel: str = "rgb",
    order: str = "rgb",
    size: IntsLike | None = None,
    fit: str = "stretch",
    fill: Any = 0,
    scale: Any = 1 / 255,
    mean: Any = 0,
    std: Any = 1,
    dtype: DTypeLike | None = None,
    layout: LayoutLike | None = None,
    out: Out = None,
) -> Array:
    """A tensor of shape (N, C, H, W) with the values `(pixel * scale - mean) / std`.

    `image` is a uint8 frame as OpenCV has it, a PIL image, a batch of frames, or a list of them.
    `pixel` is its format: rgb, bgr, rgba, bgra, gray, nv12, nv21 or i420. `order` names the
    tensor's channels, and `fill`, `scale`, `mean` and `std` may have a value for each of those.

    `size` is (height, width). The frame gets there by `fit`: "stretch", "crop", or "letterbox",
    whose borders have the pixel value `fill`. Resizing is bilinear and does not antialias.
    `dtype` and `layout` are by default those of `out`, or float32 and nchw.

    >>> frame = np.array([[[10, 20, 30], [40, 50, 60]]], np.uint8)
    >>> to_tensor(frame, pixel="bgr", scale=1, mean=(10, 20, 30), std=(2, 5, 10))[0, :, 0]
    Array([[10., 25.],
           [ 0.,  6.],
           [-2.,  1.]], dtype=float32)
    """
    wanted = result_dtype("to_tensor", dtype, out, "float32")
    try:
        images = image if type(image) in (list, tuple) else [image]
        frames = [take_frame(one, pixel) for one in images]
        levels = Levels(numbers("scale", scale), numbers("mean", mean), numbers("std", std))
        options = _Options(order, fit, numbers("fill", fill), levels, wanted)
        count = sum([planes.count for _, planes in frames])
        shape = count, channels_of("order", order), *_size(frames, size)
        tensor = _tensor(shape, wanted, layout, out)

        # Everything is checked, and whatever the tensor would overwrite is set aside, first.
        work, first = [], 0
        for frame, planes in frames:
            frame = _readable(frame, tensor)
            work.append(([frame], _regions(frame.layout, planes, options, tensor.layout, first)))
            first += planes.count
    except (ValueError, TypeError) as error:
        raise type(error)(f"to_tensor: {error}") from None

    for inputs, regions in work:
        for own, start, nbytes, program in regions:
            program(inputs, [Operand(tensor.memory.part(start, nbytes), own, wanted)])
    if len(work) > 1 or fit == "letterbox":
        for axis in 0, 2, 3:
            execute.zero_padding(tensor, axis)
    return adopt(tensor) if out is None else out  # type: ignore[return-value]


def _size(frames: list[tuple[Operand, Planes]], size: IntsLike | None) -> Size:
    if not frames:
        raise ValueError("the list has no frames")
    if size is not None:
        return as_size(size, "size")
    if len(sizes := {planes.size for _, planes in frames}) > 1:
        raise ValueError(f"the frames have the sizes {sorted(sizes)}; pass one size= for all")
    return sizes.pop()


def _tensor(shape: tuple[int, ...], dtype: DType, layout: LayoutLike | None, out: Out) -> Operand:
    if dtype.kind in "bc":
        raise TypeError(f"a tensor of {dtype} cannot hold pixels; use a float or integer dtype")
    if out is None:
        return Operand.new(
            resolve("nchw" if layout is None else layout, shape, size_of(dtype)), dtype
        )
    tensor = destination(out)
    if tensor.layout.shape != shape:
        raise ValueError(
            f"the result has shape {shape}, but out has {tensor.layout.shape}. Shapes are "
            "(N, C, H, W) in any layout: wrap other memory as in nl.from_physical(buffer, 'nhwc'), "
            "and pass size= to resize"
        )
    if layout is not None and not resolve(layout, shape, size_of(dtype)).same_mapping(
        tensor.layout
    ):
        raise TypeError(f"layout={layout!r} contradicts out, which has {tensor.layout!r}")
    execute.check_writable(tensor)
    return tensor


def _readable(frame: Operand, tensor: Operand) -> Operand:
    if frame.memory.nbytes < WIDEST_WORD:
        roomy = wrap(frame.layout._form._replace(span=WIDEST_WORD))
        copy = Operand(allocate(WIDEST_WORD, True), roomy, frame.dtype)
        copy.storage()[: frame.memory.nbytes] = frame.storage()
        return copy
    return execute.duplicate(frame) if frame.memory.overlaps(tensor.memory) else frame


@lru_cache(maxsize=256)
def _regions(
    frame: Layout, planes: Planes, options: _Options, tensor: Layout, first: int
) -> list[_Region]:
    """For frames that become the images from `first` on."""
    _, channels, *size = tensor.shape
    options.levels.check(channels)
    check_numbers("fill", options.fill, channels)
    execute.check_distinct(tensor)
    where = placement(planes.size, size, options.fit)
    covered = [
        range(max(offset, 0), min(offset + extent, room))
        for offset, extent, room in zip(where.offset, where.size, size)
    ]

    def region(rows: range, columns: range, pixels: Value) -> _Region:
        key = slice(first, first + planes.count), slice(None), _slice(rows), _slice(columns)
        layout, start, nbytes = placed(tensor[key], options.dtype)
        value = options.levels.to_tensor(pixels, options.dtype)
        return _Region(
            layout, start, nbytes, Program(value.trace, [value], [Given(layout, value.dtype)])
        )

    shown = [range(own.start - by, own.stop - by) for own, by in zip(covered, where.offset)]
    regions = [region(covered[0], covered[1], _pixels(frame, planes, options, where.size, shown))]
    for rows, columns in _borders(covered, size):
        regions.append(region(rows, columns, table(Trace(), options.fill, np.float64, 1)))
    return regions if planes.count else []


def _pixels(
    layout: Layout, planes: Planes, options: _Options, resized: Size, shown: list[range]
) -> Value:
    """The `shown` rows and columns of the resized frame."""
    trace = Trace()
    frame = trace.array(lambda inputs: inputs[0], layout, np.dtype(np.uint8), Claim.NONE)
    layouts, colours = conversion(planes, options.order)
    if resized == planes.size:
        key = ..., *map(_slice, shown)
        return colours([trace.through(frame, plane[key]) for plane in layouts])
    rows, columns = map(taps, planes.size, resized, shown)
    pixels = resampled(frame, layouts, rows, columns, colours, working_dtype(options.dtype))
    return shared(pixels) if pixels.shape[1] == 1 and options.order != "gray" else pixels


def _borders(covered: list[range], size: list[int]) -> Iterator[tuple[range, range]]:
    (rows, columns), (height, width) = covered, size
    for border in [
        (range(rows.start), range(width)),
        (range(rows.stop, height), range(width)),
        (rows, range(columns.start)),
        (rows, range(columns.stop, width)),
    ]:
        if all(border):
            yield border


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)
