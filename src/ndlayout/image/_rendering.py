"""From Pictures to the tensor of their Tiles, in one launch for all that have one format."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._core import ArrayType, packed_words
from .._dtypes import DType, NDArray, is_floating
from .._functions.creation import empty
from .._graph.build import build
from .._graph.values import argument
from .._layout.layout import strided
from .._lower.sampler import Sampler
from .._program.arrays import ANY_MEMORY
from .._program.program import Builder, Program, cached, part
from .._program.replay import replayed, static
from .._program.run import run
from . import _pillow as pillow
from ._filters import ANTIALIASED
from ._formats import BYTE, Colours, Size
from ._levels import Levels, Output
from ._opening import Opened
from ._pictures import Grid, Picture, Tiles
from ._pixels import Planes, Strided
from ._planes import of_ndarray, of_strided
from ._programs import sample
from ._records import Filtering, check_length, longest_for, sampled, words_after_sides

_CHANNELS = 3
_WAITING_BYTES = 16 << 20
_ROW_GRAIN = 4  # a kernel reads the rows of a whole word


class Source(NamedTuple):
    """One image of some frames."""

    memories: Sequence[Any]
    planes: Planes
    image: int = 0
    # transformers lays such a one over a background with Pillow, whatever the back end.
    is_pillows: bool = False


@static
@dataclass(frozen=True, eq=False)
class _Job:
    """What a launch depends on but sizes."""

    sampler: Sampler
    output: Output
    copies: int
    interleaved: bool


_job = lru_cache(maxsize=64)(_Job)


def render(tiles: Tiles, filtering: Filtering, output: Output) -> Array:
    """Pictures that have to be decoded or copied first go a few at a time, to bound the memory."""
    tensor, waiting, nbytes = empty(tiles.shape, dtype=output.dtype), list[Grid](), 0
    for grid, following in itertools.zip_longest(tiles.grids, tiles.grids[1:]):
        waiting.append(grid)
        nbytes += _copied_bytes(grid.picture)
        if not following or (nbytes > _WAITING_BYTES and _starts_anew(following, waiting)):
            _render(tensor, tiles, waiting, filtering, output)
            for root in (_root(grid.picture) for grid in waiting if following):
                if isinstance(root, Opened):
                    root.close()
            waiting, nbytes = [], 0
    return tensor


def _root(picture: Any) -> Any:
    while isinstance(picture, Picture):
        picture = picture.source
    return picture


def _copied_bytes(picture: Picture | None) -> int:
    """Roughly."""
    if not picture or isinstance(source := picture.source, Source):
        return 0
    is_shared = (
        isinstance(source, Opened) and not source.is_file and pillow.is_borrowed(source.image)
    )
    return 0 if is_shared else 4 * math.prod(source.size)


def _starts_anew(grid: Grid, before: Sequence[Grid]) -> bool:
    root = _root(grid.picture)
    return bool(root) and not grid.first_copy and root is not _root(before[-1].picture)


def _render(
    tensor: Array, tiles: Tiles, grids: Sequence[Grid], filtering: Filtering, output: Output
) -> None:
    sources: dict[int, Source] = {}
    grids = [_resolved(grid, filtering, sources) for grid in grids]
    runs = _runs(grids, filtering)
    if any(members[0][0].first_copy for _, members in runs):  # a video's format changes in a patch
        grids = [grid._replace(picture=grid.picture and grid.picture.stored()) for grid in grids]
        runs = _runs([_resolved(grid, filtering, sources) for grid in grids], filtering)
    for sampler, members in runs:
        _launch(tensor, tiles, sampler, members, output)


def _resolved(grid: Grid, filtering: Filtering, sources: dict[int, Source]) -> Grid:
    """With a Source. `sources` has those made so far, by the identity of what they were made of."""
    picture = grid.picture
    if not picture or isinstance(origin := picture.source, Source):
        return grid
    if id(origin) not in sources:
        if isinstance(origin, Picture):
            sources[id(origin)] = _stored(origin, filtering)
        elif picture.extent == origin.size and shrinks_in_strips(origin.decoded(), picture.resized):
            source = _interleaved(in_strips(origin.decoded(), picture.resized, filtering), "rgb")
            return grid._replace(picture=picture._replace(source=source, extent=picture.resized))
        else:
            sources[id(origin)] = _interleaved(*pillow.pil_memory(origin.decoded()))
    return grid._replace(picture=picture._replace(source=sources[id(origin)]))


def _runs(
    grids: Sequence[Grid], filtering: Filtering
) -> list[tuple[Sampler, list[tuple[Grid, Planes]]]]:
    """Neighbours that one Sampler reads."""
    runs: list[tuple[Sampler, list[tuple[Grid, Planes]]]] = []
    model = next(grid.picture for grid in grids if grid.picture)
    for grid in grids:
        model = grid.picture or model
        reading = filtering
        if model.source.is_pillows and filtering.background:
            reading = filtering._replace(background=filtering.background._replace(truncates=False))
        sampler, planes = sampled(model.source.planes, reading, False, False)
        sampler = sampler._replace(longest=0)
        if not runs or runs[-1][0] != sampler:
            runs.append((sampler, []))
        # Zeros are a picture of no rows, which is all border.
        picture = grid.picture or model._replace(resized=(0, 0), fill=None)
        runs[-1][1].append((grid._replace(picture=picture), planes))
    return runs


def _launch(
    tensor: Array,
    tiles: Tiles,
    sampler: Sampler,
    members: Sequence[tuple[Grid, Planes]],
    output: Output,
) -> None:
    words, memories, firsts, longest = list[int](), list[Any](), dict[int, int](), 0
    (height, width), first, last = tiles.tile, members[0][0].first, members[-1][0]
    for (picture, start, *counts), planes in members:
        assert picture
        source, (y, x), (down, across) = picture.source, picture.corner, picture.offset
        if id(source.memories) not in firsts:
            firsts[id(source.memories)] = len(memories)
            memories += source.memories
        fill = output.centre if picture.fill is None else picture.fill
        fill = fill[::-1] if picture.fill and output.order == "bgr" else fill
        words += y, picture.extent[0], 0, picture.resized[0], down
        words += x, picture.extent[1], 0, picture.resized[1], across
        words += words_after_sides(planes, None, fill, firsts[id(source.memories)], source.image)
        words += start - first, *counts, height, width
        longest = max(longest, *planes.size, counts[1] * width)
        check_length(max(*picture.resized, *picture.size, longest))
    sampler = sampler._replace(longest=longest_for(longest), tiling=tiles.tiling)
    job, count = _job(sampler, output, tiles.copies, tiles.interleaved), last.down * last.across
    records = np.frombuffer(packed_words(*words), np.int64)
    _fill(job, tensor, first, last.first + count - first, height, width, records, *memories)


@replayed
def _fill(
    job: _Job, tensor: Array, first: int, count: int, height: int, width: int, *operands: Any
) -> None:
    """The operands are the records, and the memories that they number."""
    arrays = list(map(asarray, operands))
    types = tensor._type, arrays[0]._type
    run(cached(_program, job, *types, first, count, height, width, len(arrays)), arrays, [tensor])


def _program(job: _Job, whole: ArrayType, records: ArrayType, *sizes: int) -> Program:
    first, count, height, width, operands = sizes
    shape, area = (count, job.copies, _CHANNELS, height, width), height * width
    tile = _CHANNELS * job.copies * area
    inner = (1, _CHANNELS * width, _CHANNELS) if job.interleaved else (job.copies * area, width, 1)
    builder, types = Builder(), [records, *[ANY_MEMORY] * (operands - 1)]
    region = part(builder.slot("out", whole), strided(shape, (tile, area, *inner), first * tile))
    table, *memories = [argument(*entry) for entry in enumerate(types)]
    value = job.output.of(sample(job.sampler, shape, table, memories), None)
    inputs = [builder.slot("argument", type, position) for position, type in enumerate(types)]
    builder.inline(build([value], region.type), inputs, region, None)
    return builder.finish(region)


# Pictures between two steps


def _stored(picture: Picture, filtering: Filtering) -> Source:
    filtering = filtering._replace(order="rgb")
    tiles = Tiles(picture.size)
    tiles.add(picture)
    root = _root(picture)
    has_floats = isinstance(root, Source) and is_floating(root.planes.dtype)
    output = _raw(filtering.real if has_floats else BYTE)
    return _planar(render(tiles.shaped(), filtering, output))


def shrinks_in_strips(image: Any, size: Size, would_wait: bool = False) -> bool:
    """Whether a PIL image does better to be resized strip by strip than to be held whole."""
    is_costly = would_wait or pillow.is_in_blocks(image)
    return is_costly and 2 * math.prod(size) < image.width * image.height


def in_strips(image: Any, size: Size, filtering: Filtering) -> NDArray:
    """Its pixels at that size. A strip has the rows that some of the result's are made of."""
    filtering, extent = filtering._replace(order="rgb"), (image.height, image.width)
    output = _raw(filtering.real if filtering.backend == "torchvision-float" else BYTE)
    scale = extent[0] / size[0]
    margin = math.ceil(ANTIALIASED[filtering.resample][0] * max(scale, 1)) + 1
    rows = math.ceil(max(pillow.STRIP_BYTES / (4 * extent[1]), 8 * margin) / scale)
    tiles, count = Tiles((rows, size[1]), interleaved=True), -(-size[0] // rows)
    tensor = empty((count * rows, size[1], _CHANNELS), dtype=output.dtype)
    for number in range(count):
        top = max(math.floor(number * rows * scale) - margin, 0) & -_ROW_GRAIN
        bottom = min(math.ceil((number + 1) * rows * scale) + margin, extent[0])
        source = _interleaved(*pillow.rows_of(image, top, bottom))
        picture = Picture(source, (0, 0), extent, size, (-number * rows, 0), tiles.tile, None)
        # The record has the whole picture, and starts where its first row would be.
        (grid,) = source.planes.grids
        planes = source.planes._replace(
            size=extent, grids=(grid._replace(first=-top * grid.pitch),)
        )
        picture = picture._replace(source=source._replace(planes=planes))
        ((sampler, members),) = _runs([Grid(picture, number, 1, 1, 0, 1)], filtering)
        _launch(tensor, tiles, sampler, members, output)
    return np.asarray(tensor)[: size[0]]


def _raw(dtype: DType) -> Output:
    return Output("rgb", None, (0,), Levels((1,), (0,), (1,)), None, dtype)


def _planar(tensor: Array) -> Source:
    (height, width), size = tensor.shape[-2:], tensor.itemsize
    strides = width * size, size, height * width * size
    array = Strided(0, (height, width, _CHANNELS), strides, 0, tensor.nbytes)
    return Source([tensor], of_strided(array, tensor.dtype, Colours("rgb")))


def _interleaved(pixels: NDArray, pixel: str) -> Source:
    return Source([pixels], of_ndarray(pixels, Colours(pixel)), is_pillows=True)
