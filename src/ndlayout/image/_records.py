"""The Sampler for a frame, and the record of each image: see `_lower/sampler.py`."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._caches import memoised
from .._core import packed_words
from .._dtypes import DType
from .._graph.recipes import recipe
from .._graph.tracer import Tracer
from .._graph.values import Value, stored, unless
from .._lower.sampler import FILL, MATRIX, MEMORY, WIDEST_WORD, Plane, Sampler, Warp, Windows
from .._program.program import Refusal
from .._symbols import computed, fixed, maximum, minimum
from . import _filters as filters
from ._colours import Backdrop, channels
from ._fits import LONGEST_SIDE, Box, Geometry, box_faults, inverse
from ._formats import BYTE, ORDERS, Colours
from ._levels import Numbers
from ._pixels import Grid, Planes

USUAL_SIDE = 4096  # frames up to this share a workspace, and so a Program
_MOST_ITEMS = 4  # in a step that is built into a kernel

OUTLYING = Refusal(ValueError, "to_tensor: a box leaves the frame")
EMPTY = Refusal(ValueError, "to_tensor: a box is empty")
SINGULAR = Refusal(ValueError, "to_tensor: a matrix is singular or not finite")


class Filtering(NamedTuple):
    order: str
    background: Backdrop | None
    resample: str
    antialias: bool
    backend: str
    real: DType


class Late(NamedTuple):
    """What an export learns of a frame only when it runs."""

    pitches: Sequence[Value] = ()  # each memory's, and its end
    size: Sequence[Value] = ()


@memoised(256)
def sampled(
    planes: Planes, filtering: Filtering, turned: bool, warps: bool
) -> tuple[Sampler, Planes]:
    """With the frame's grids as the Sampler's planes are."""
    size, grids = planes.dtype.itemsize, list[Grid]()
    is_luma = filtering.order == "gray" and planes.colours.format.components == "yuv"
    for grid in planes.grids[:1] if is_luma else planes.grids:
        if max(grid.offsets) < _MOST_ITEMS * size:
            grids.append(grid)
        else:
            grids += [
                grid._replace(first=grid.first + offset, offsets=(0,)) for offset in grid.offsets
            ]
    sampler_planes = tuple(
        Plane(
            g.memory,
            fixed(g.offsets),
            fixed(g.step) if max(g.offsets) < g.step <= _MOST_ITEMS * size else None,
            g.shifts,
        )
        for g in grids
    )
    planes = planes._replace(grids=tuple(grids))
    narrow = minimum(*[_row(grid, planes)[1] for grid in grids]) < WIDEST_WORD
    longest = longest_for(maximum(*planes.size))
    sampler = _sampler(
        sampler_planes, planes.dtype, planes.colours, filtering, turned, warps, narrow, longest
    )
    return sampler, planes


def longest_for(side: int) -> int:
    longest = USUAL_SIDE
    while longest < side:
        longest *= 2
    return longest


@memoised(256)
def _sampler(
    planes: tuple[Plane, ...],
    dtype: DType,
    colours: Colours,
    filtering: Filtering,
    turned: bool,
    warps: bool,
    narrow: bool,
    longest: int,
) -> Sampler:
    order, background, resample, antialias, backend, real = filtering
    if backend == "torchvision" and dtype != BYTE:
        backend = "torchvision-float"
    if warps and (antialias or resample not in ("bilinear", "nearest")):
        raise ValueError("affine= needs antialias=False, and resample='bilinear' or 'nearest'")
    warp_taps = 2 if resample == "bilinear" else 1
    filter = Warp(warp_taps) if warps else filters.filter_of(resample, antialias, backend)
    components = [filters.named(n, dtype) for n in range(sum(len(p.fields) for p in planes))]
    decode = channels(components, colours, order, background, real)
    copies = ORDERS[order] // len(decode)
    if warps:  # each channel has its own fill
        decode, copies = decode * copies, 1
    finish = [filters.named(n, real) for n in range(len(decode))]
    has_windows = isinstance(filter, Windows)
    is_rounded = dtype == BYTE and not (antialias and backend == "torchvision-float")
    is_fixed_point = has_windows and is_rounded and resample != "area"
    if is_fixed_point and len(decode) == 4 and backend == "pillow":
        decode, finish = filters.premultiplied(decode), filters.unpremultiplied(finish)
    elif is_rounded and not is_fixed_point and resample not in ("bilinear", "nearest"):
        finish = filters.rounded(finish, area=resample == "area")
    return Sampler(
        planes,
        dtype,
        tuple(c.cast(BYTE if is_fixed_point else real).expr for c in decode),
        filter,
        tuple(c.expr for c in finish * copies),
        turned,
        narrow and not has_windows,
        longest if has_windows else 0,
    )


def records(
    planes: Planes,
    count: int,
    geometry: Geometry,
    box: Box,
    matrix: Sequence[Any] | None,
    fill: Numbers,
    memory: int,
) -> bytes:
    """The box's entries, and those of a warp's inverse, are numbers or one for each image."""
    if count != 1 or matrix or not isinstance(box[0], int | float):
        return computed(_several_records, planes, count, geometry, box, matrix, fill, memory)
    sides = [math.floor(word) for side in geometry.sides(box) for word in side]
    check_length(maximum(*sides))
    return packed_words(*sides, *words_after_sides(planes, None, fill, memory, 0))


def _several_records(
    planes: Planes,
    count: int,
    geometry: Geometry,
    box: Box,
    matrix: Sequence[Any] | None,
    fill: Numbers,
    memory: int,
) -> bytes:
    (y, x), image = geometry.sides(box), np.arange(count) if planes.count > 1 else 0
    matrix = matrix and [entry.view(np.int64) for entry in matrix]
    words = [*y, *x, *words_after_sides(planes, matrix, fill, memory, image)]
    table = np.empty((count, len(words)), np.int64)
    table[:] = [0 if type(word) is np.ndarray else int(word) for word in words]
    for number, word in enumerate(words):
        if type(word) is np.ndarray:
            table[:, number] = word
    check_length(table[:, :MATRIX].max(initial=0))
    return table.tobytes()


def check_length(longest: int) -> None:
    if longest > LONGEST_SIDE:
        raise ValueError(
            f"a side of {longest} pixels is too long to resize; the most is {LONGEST_SIDE}"
        )


def traced_records(
    regions: Value,
    late: Late,
    planes: Planes,
    count: int,
    geometry: Geometry,
    warps: bool,
    fill: Numbers,
) -> Value:
    """For boxes or matrices that are not known yet."""
    options = {"planes": planes, "count": count, "geometry": geometry, "warps": warps, "fill": fill}
    table, *faults = recipe(_traced)(
        regions, *late.size, *late.pitches, has_size=bool(late.size), **options
    )
    table = stored(table)
    for fault, refusal in zip(faults, [SINGULAR] if warps else [OUTLYING, EMPTY]):
        table = unless(fault, refusal, table)
    return table


def _traced(
    regions: Any,
    *late: Any,
    planes: Planes,
    count: int,
    geometry: Geometry,
    warps: bool,
    fill: Numbers,
    has_size: bool,
) -> tuple[Any, ...]:
    """The records keep within the frame whatever is given, for its check may come later."""
    entries = [regions[..., n, None] for n in range(regions.shape[-1])]
    if has_size:
        planes, late = planes._replace(size=(late[0], late[1])), late[2:]
    (height, width), matrix = planes.size, None
    if warps:
        matrix, *faults = inverse(entries)
        box, matrix = (0, 0, width, height), [entry.view(np.int64) for entry in matrix]
    else:
        faults = list(box_faults(entries, planes.size))
        x1, y1 = (np.fmin(np.fmax(v, 0), n - 1) for v, n in zip(entries, (width, height)))
        x2, y2 = (
            np.fmin(np.fmax(*pair), n)
            for *pair, n in zip(entries[2:], (x1 + 1, y1 + 1), (width, height))
        )
        box = x1, y1, x2, y2
    if late:
        grids = (
            g._replace(pitch=late[2 * g.memory], end=late[2 * g.memory + 1]) for g in planes.grids
        )
        planes = planes._replace(grids=tuple(grids))
    image = np.arange(count)[:, None] if planes.count > 1 else np.zeros((count, 1), int)
    y, x = geometry.sides(box)
    words = [*y, *x, *words_after_sides(planes, matrix, fill, 0, image)]
    return side_by_side(words, count, np.dtype(np.int64)), *faults


def side_by_side(columns: Sequence[Any], count: int, dtype: DType) -> Any:
    """A traced table of so many rows, which one pass computes. Only some columns are traced."""
    table, numbers = np.zeros((count, len(columns)), dtype), np.arange(len(columns))
    for number, column in enumerate(columns):
        if not isinstance(column, Tracer):
            table[:, number : number + 1] = column
    for number, column in enumerate(columns):
        if isinstance(column, Tracer):
            table = np.where(numbers == number, column.astype(dtype), table)
    return table


def words_after_sides(
    planes: Planes, matrix: Sequence[Any] | None, fill: Numbers, memory: int, image: Any
) -> list[Any]:
    words = [*(matrix or [0] * 6), *_fill_words(fill), memory]
    for grid in planes.grids:
        width, room = _row(grid, planes)
        bias = maximum(-grid.step, 0) * (width - 1)
        start = grid.first - bias + grid.image_step * image
        words += [start, grid.pitch, bias, grid.step, width, room, grid.end]
    return words


@lru_cache(maxsize=64)
def _fill_words(fill: Numbers) -> list[int]:
    words: list[int] = np.resize(np.array(fill, np.float64), MEMORY - FILL).view(np.int64).tolist()
    return words


def _row(grid: Grid, planes: Planes) -> tuple[int, int]:
    """Its pixels, and the bytes that they span."""
    width = -(-planes.size[1] >> grid.shifts[1])
    return width, (width - 1) * abs(grid.step) + max(grid.offsets) + planes.dtype.itemsize
