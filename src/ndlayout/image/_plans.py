"""The passes that make a tensor of frames: their pixels and the borders, each written once."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._dtypes import DType, size_of
from .._engine import execute
from .._engine.operand import placed
from .._layout import Layout, LayoutLike
from .._layout.errors import IntsLike, Shape
from .._layout.layout import resolve
from .._trace.graph import Claim, Trace, Value
from .._trace.program import Given, Program
from ._colours import conversion
from ._frames import Planes, planes_of
from ._geometry import Size, as_size, placement, taps
from ._levels import Levels, Numbers, channels_of, check_numbers, working_dtype
from ._sampling import resampled, shared, table


class Options(NamedTuple):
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


class Plan(NamedTuple):
    layout: Layout
    regions: list[list[_Region]]  # for each frame
    cut_padding: list[int]  # axes whose padding no region owns


@lru_cache(maxsize=256)
def plan_of(
    frames: tuple[tuple[Layout, str], ...],
    size: IntsLike | None,
    options: Options,
    layout: LayoutLike | None,
    out: Layout | None,
) -> Plan:
    """`frames` has each one's layout and pixel format."""
    if options.dtype.kind in "bc":
        raise TypeError(f"{options.dtype} cannot hold pixels; use a float or integer dtype")
    planes = [planes_of(*frame) for frame in frames]
    channels = channels_of("order", options.order)
    shape = sum(own.count for own in planes), channels, *_size(planes, size)
    options.levels.check(channels)
    check_numbers("fill", options.fill, channels)
    tensor = _layout(shape, options.dtype, layout, out)

    regions, first = [], 0
    for (frame, _), own in zip(frames, planes):
        regions.append(_regions(frame, own, options, tensor, first))
        first += own.count
    whole = sum(map(len, regions)) == 1
    padded = [n for n in (0, 2, 3) if tensor._form.axes[n].padded > shape[n]]
    return Plan(tensor, regions, [] if whole else padded)


def _size(planes: list[Planes], size: IntsLike | None) -> Size:
    if not planes:
        raise ValueError("the list has no frames")
    if size is not None:
        return as_size(size, "size")
    if len(sizes := {own.size for own in planes}) > 1:
        raise ValueError(f"the frames have the sizes {sorted(sizes)}; pass one size= for all")
    return sizes.pop()


def _layout(shape: Shape, dtype: DType, layout: LayoutLike | None, out: Layout | None) -> Layout:
    named = resolve("nchw" if layout is None else layout, shape, size_of(dtype))
    if out and out.shape != shape:
        raise ValueError(
            f"the result has shape {shape}, but out has {out.shape}. Shapes are (N, C, H, W) in "
            "any layout: wrap other memory as in nl.from_physical(buffer, 'nhwc'), and pass size= "
            "to resize"
        )
    if out and layout is not None and not named.same_mapping(out):
        raise TypeError(f"layout={layout!r} contradicts out, which has {out!r}")
    execute.check_distinct(out or named)
    return out or named


@lru_cache(maxsize=256)
def _regions(
    frame: Layout, planes: Planes, options: Options, tensor: Layout, first: int
) -> list[_Region]:
    """For frames that become the images from `first` on."""
    size = tensor.shape[2:]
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
    layout: Layout, planes: Planes, options: Options, resized: Size, shown: list[range]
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


def _borders(covered: list[range], size: Shape) -> Iterator[tuple[range, range]]:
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
