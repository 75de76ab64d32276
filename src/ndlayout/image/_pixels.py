"""Where the components of a frame lie in its memory."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._dtypes import DType
from .._layout.errors import Shape
from ._formats import FORMATS, Colours, Depth, Group, Size

MOST_CHANNELS = 4  # a last axis so short is taken for channels, and not for the width of a batch


class Strided(NamedTuple):
    """A strided array in some memory. All but the shape counts bytes."""

    memory: int
    shape: Shape
    strides: tuple[int, ...]
    first: int
    end: int


class Grid(NamedTuple):
    """Components that share their steps. Their `offsets` count from a pixel's first byte."""

    memory: int
    first: int
    image_step: int
    pitch: Any  # an export takes this and `end` when it runs
    step: int
    offsets: tuple[int, ...]
    shifts: tuple[int, int]
    end: Any


class Planes(NamedTuple):
    """The components are in the order of their format's."""

    colours: Colours
    dtype: DType
    count: int  # type: ignore[assignment]
    size: Size
    grids: tuple[Grid, ...]

    @property
    def depth(self) -> Depth | None:
        return self.colours.format.depth(self.dtype)


def grids_of(pixel: str, planes: Sequence[Strided]) -> tuple[Grid, ...]:
    """Each plane has the axes (image, row, column, item). A group may take several columns."""
    format = FORMATS[pixel]
    grids = [named for pair in zip(format.groups, planes) for named in _grids(*pair)]
    grids.sort(key=lambda named: format.components.index(named[0]))
    return tuple(grid for _, grid in grids)


def _grids(group: Group, plane: Strided) -> Iterator[tuple[str, Grid]]:
    """Each with the name of its first component."""
    (image_step, pitch, column, item), names = plane.strides, group.items
    if plane.shape[3] < len(names) and column < 0:
        raise ValueError(
            "the frame's columns are reversed, which swaps the items of a pixel; pass the frame as "
            "it lies, and mirror=True"
        )
    *positions, step = (
        n // plane.shape[3] * column + n % plane.shape[3] * item for n in range(len(names) + 1)
    )
    shifts = group.down, group.across
    used = [position for name, position in zip(names, positions) if name != "0"]
    parts = [(names.replace("0", ""), used, step, shifts)]
    if names.count("y") > 1:
        parts = [("y", [positions[names.index("y")]], step // 2, (0, 0))]
        parts.append(("u", [positions[names.index(name)] for name in "uv"], step, shifts))
    elif names == "vu":
        parts = [("u", positions[::-1], step, shifts)]
    for name, starts, step, shifts in parts:
        low = min(starts)
        offsets = tuple([start - low for start in starts])
        yield (
            name[0],
            Grid(
                plane.memory, plane.first + low, image_step, pitch, step, offsets, shifts, plane.end
            ),
        )
