"""The values and the passes that make a tensor of frames."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._core import ArrayType
from .._dtypes import DType, NDArray, is_packed, size_of
from .._expr import Expr, Op
from .._graph.build import build
from .._graph.elementwise import where
from .._graph.values import (
    Interval,
    Piece,
    Priority,
    Source,
    Value,
    argument,
    assembled,
    stored,
    table,
    table_of,
    through,
    view,
    whole,
)
from .._layout import Layout, LayoutLike
from .._layout.axis import Axis, Digit
from .._layout.errors import Shape
from .._layout.form import assemble
from .._layout.layout import resolve, wrap
from .._lower.sampler import MOST_COPIES, Sampler
from .._program.arrays import ANY_MEMORY, NO_AXES, array_type, flat_type
from .._program.program import Builder, Program, View, cached, part
from .._program.rows.sizing import LEAST_BYTES
from ._colours import channels, from_yuv, per_channel
from ._fits import Side
from ._formats import ORDERS, Depth, Size
from ._levels import Output
from ._pixels import Grid, Planes

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


class Sampled(NamedTuple):
    """Images that a Sampler makes. Nothing here depends on the size of their frames."""

    sampler: Sampler
    depth: Depth | None
    memories: int
    count: int  # type: ignore[assignment]

    def is_like(self, other: "Sampled") -> bool:
        return self.sampler == other.sampler and self.depth == other.depth

    def value(self, memories: Sequence[Value], records: Value, output: Output, size: Size) -> Value:
        """It can only be written to contiguous rows, and has no views."""
        shape = self.count, len(self.sampler.finish), *size
        return output.of(sample(self.sampler, shape, records, memories), self.depth)


class Converted(NamedTuple):
    """Images that need no resampling, so that views of their frames serve."""

    planes: Planes
    types: tuple[ArrayType, ...]
    sides: tuple[Side, Side]
    turned: bool

    @property
    def count(self) -> int:  # type: ignore[override]
        return self.planes.count

    def value(self, memories: Sequence[Value], output: Output, size: Size) -> Value:
        boxes = [
            Interval(max(s.offset, 0), min(s.offset + s.extent, n))
            for s, n in zip(self.sides, size)
        ]
        pixels = view(_pixels(memories, self.planes, output), lambda full: self._shown(full, boxes))
        shape = self.count, ORDERS[output.order], *size
        if tuple(box.length for box in boxes) != size:
            fill, real = per_channel(output.fill, output.real), output.real
            parts = [(pixels.cast(real), boxes), *((fill, box) for box in _borders(boxes, size))]
            pieces = [Piece(value, (*whole(shape[:2]), *box)) for value, box in parts]
            pixels = assembled(pieces, Layout("C", shape), Priority.NONE)
        return output.of(pixels, self.planes.depth)._replace(shape=shape)

    def _shown(self, layout: Layout, boxes: Sequence[Interval]) -> Layout:
        layout = layout.transpose((0, 1, 3, 2)) if self.turned else layout
        for axis, (side, box) in enumerate(zip(self.sides, boxes), 2):
            before = [slice(None)] * axis
            layout = layout[(*before, slice(side.origin, side.origin + side.extent))]
            layout = layout.flip(axis) if side.flipped else layout
            layout = layout[(*before, slice(box.start - side.offset, box.stop - side.offset))]
        return layout


def sample(sampler: Sampler, shape: Shape, records: Value, memories: Sequence[Value]) -> Value:
    def counting(axis: int) -> Value:
        axis_shape = shape[axis], *[1] * (-1 - axis)
        return table_of(axis_shape, _INT32, np.arange, 0, shape[axis], 1, _INT32)

    images = (
        table_of((*shape[:2], 1, 1, 1), _INT32, _copies, *shape[:2])
        if sampler.tiling
        else counting(-4)
    )
    args = _whole(records), images, *map(counting, (-3, -2, -1)), *map(_whole, memories)
    return Value(Expr(Op.SAMPLE, sampler.real, *(arg.expr for arg in args), value=sampler), shape)


def _copies(tiles: int, copies: int) -> NDArray:
    return np.arange(tiles * MOST_COPIES, dtype=_INT32).reshape(tiles, -1)[:, :copies].copy()


def program_of(
    parts: tuple[Sampled | Converted, ...],
    output: Output,
    size: Size,
    layout: LayoutLike | None,
    out: ArrayType | None,
) -> Program:
    """Its arguments are each part's memories, and then all the records."""
    shape = sum(p.count for p in parts), ORDERS[output.order], *size
    builder, tensor_layout = Builder(), layout_of(shape, output.dtype, layout, out and out.layout)
    tensor = builder.slot("out" if out else "result", array_type(tensor_layout, output.dtype))
    types = [[ANY_MEMORY] * p.memories if isinstance(p, Sampled) else p.types for p in parts]
    whole_type = records_type(parts)
    records = (
        builder.slot("argument", whole_type, sum(map(len, types))) if whole_type.size else tensor
    )
    # Small images take turns in one temporary. Large ones become rows, with one for each thread.
    small = all(p.count == 1 for p in parts) and tensor.type.nbytes < LEAST_BYTES * len(parts)
    temporaries: dict[object, View] | None = {} if small and not is_packed(output.dtype) else None
    first = position = 0
    for images, part_types in zip(parts, types):
        inputs = [builder.slot("argument", type, position + n) for n, type in enumerate(part_types)]
        if isinstance(images, Sampled):
            type = records_type([images])
            inputs.append(records._replace(type=type))
            records = records._replace(start=records.start + type.nbytes)
        if images.count:
            region = (
                tensor
                if images.count == shape[0]
                else part(tensor, tensor_layout[first : first + images.count])
            )
            program = cached(_program, images, output, region.type)
            builder.inline(program, inputs, region, temporaries)
        first, position = first + images.count, position + len(part_types)
    if len(parts) > 1:
        builder.zero_padding(tensor, 0)
    return builder.finish(tensor)


def records_type(parts: Sequence[Sampled | Converted]) -> ArrayType:
    words = [part.count * part.sampler.record_words for part in parts if isinstance(part, Sampled)]
    return flat_type(sum(words), _INT64)


def layout_of(shape: Shape, dtype: DType, layout: LayoutLike | None, out: Layout | None) -> Layout:
    if isinstance(layout, str):  # a Mat of four axes would take the batch for its channels
        layout = re.sub(r"(?i)^ncnn(?=,|$)", "ncnn:batch", layout.replace("ncnn:pack", "ncnn,pack"))
    named = resolve("nchw" if layout is None else layout, shape, size_of(dtype))
    if out and out.shape != shape:
        raise ValueError(
            f"the result has shape {shape}, but out has {out.shape}. Shapes are (N, C, H, W) in "
            "any layout: wrap other memory as in nl.from_physical(buffer, 'nhwc'), and pass size= "
            "to resize"
        )
    if out and layout is not None and not named.same_mapping(out):
        raise TypeError(f"layout={layout!r} contradicts out, which has {out!r}")
    return out or named


def writable(sampled: Value, to: Layout | None) -> Value:
    """As it is if its kernel can write that layout, or else by way of a temporary."""
    if is_packed(sampled.dtype):
        return stored(sampled._replace(expr=sampled.expr.args[0])).cast(sampled.dtype)
    is_contiguous = to and to.strides and to.strides[-1] == 1 and to._padded == to.size
    return sampled if is_contiguous else stored(sampled)


def _program(images: Sampled | Converted, output: Output, region: ArrayType) -> Program:
    size = region.shape[2], region.shape[3]
    if isinstance(images, Converted):
        return build(
            [images.value([argument(*pair) for pair in enumerate(images.types)], output, size)],
            region,
        )
    memories = [argument(n, ANY_MEMORY) for n in range(images.memories)]
    records = argument(len(memories), records_type([images]))
    return build([writable(images.value(memories, records, output, size), region.layout)], region)


def _whole(array: Value) -> Value:
    """The memory of a leaf, which may come with conditions."""
    node = array.expr
    if node.op == Op.UNLESS:
        first = _whole(array._replace(expr=node.args[0])).expr
        return Value(Expr(Op.UNLESS, node.dtype, first, node.args[1], value=node.value), ())
    return Value(Expr(Op.LOAD, node.dtype, value=Source(node.value.leaf, NO_AXES, whole=True)), ())


def _pixels(memories: Sequence[Value], planes: Planes, output: Output) -> Value:
    """Of shape (N, C, H, W), or with one channel that stands for all."""
    format, order, size = planes.colours.format, output.order, planes.dtype.itemsize
    is_composited = output.background and "a" in format.components
    is_plain_colour = order != "gray" and format.components != "y" and not is_composited

    def grid_view(grid: Grid, first: int, channel_axis: Axis) -> Value:
        axes = [Axis.strided(planes.count, grid.image_step // size, 0), channel_axis]
        for extent, stride, shift in zip(planes.size, (grid.pitch, grid.step), grid.shifts):
            repeated = (Digit(2, stride // size, len(axes)), Digit(1, 0, 4 + len(axes)))
            axes.append(
                Axis(extent, extent, repeated)
                if shift
                else Axis.strided(extent, stride // size, len(axes))
            )
        return through(memories[grid.memory], wrap(assemble((grid.first + first) // size, axes)))

    if is_plain_colour and len(planes.grids) == 1:  # one view has all the channels
        (grid,) = planes.grids
        step = (grid.offsets[1] - grid.offsets[0]) // size
        positions = [format.components.index(name) for name in order]
        way = 1 if (positions[1] - positions[0]) % 4 == 1 else -1
        if positions[-1] - positions[0] == way * (len(order) - 1):
            return grid_view(
                grid, grid.offsets[positions[0]], Axis.strided(len(order), way * step, 1)
            )
        # Alpha is at the other end. From RGBA to BGRA, the channels are 6, 5, 4, 3, modulo 4.
        wrapping = Digit(4, 0, -1), Digit(1, step, 1)
        start = positions[0] if way > 0 else positions[0] + 4
        return grid_view(grid, grid.offsets[0], Axis(4, 4, wrapping, start, way))
    components = [
        grid_view(grid, offset, Axis.strided(1, 0, 1))
        for grid in planes.grids
        for offset in grid.offsets
    ]
    if is_plain_colour and format.is_yuv and len(order) == 3:
        return from_yuv(components, planes.colours, order, output.real)
    pixels, *others = channels(components, planes.colours, order, output.background, output.real)
    for number, channel in enumerate(others, 1):
        pixels = where(table(np.arange(len(order)).reshape(-1, 1, 1) == number), channel, pixels)
    return pixels


def _borders(covered: Sequence[Interval], size: Size) -> Iterator[tuple[Interval, Interval]]:
    (rows, columns), (height, width) = covered, size
    yield Interval(0, rows.start), Interval(0, width)
    yield Interval(rows.stop, height), Interval(0, width)
    yield rows, Interval(0, columns.start)
    yield rows, Interval(columns.stop, width)
