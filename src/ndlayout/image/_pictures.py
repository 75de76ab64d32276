"""Pictures that are resized, cut and padded in thought, and the tiles that they are to fill."""

import math
from typing import Any, NamedTuple

from .._layout.errors import Shape
from .._lower.sampler import MOST_COPIES, Tiling
from ._formats import Size
from ._levels import Numbers

BLACK = (0.0,)
_MOST_PIXELS = 1 << 28  # of a picture after any step; three times what Pillow opens
_WIDEST_PATCH = 64


class Picture(NamedTuple):
    """What one record can say: a box of the source, resized, at an offset in a canvas of `size`.

    Whatever one record cannot say starts another Picture, whose source is this one.
    """

    source: Any
    corner: Size
    extent: Size
    resized: Size
    offset: Size
    size: Size
    fill: Numbers | None  # of red, green and blue; None for whatever is normalised to 0

    @classmethod
    def of(cls, source: Any, size: Size) -> "Picture":
        return cls(source, (0, 0), size, size, (0, 0), size, None)

    @property
    def is_box(self) -> bool:
        return self.extent == self.resized == self.size and self.offset == (0, 0)

    def stored(self) -> "Picture":
        return Picture.of(self, self.size)

    def resize(self, size: Size) -> "Picture":
        if size == self.size:
            return self
        if min(size) < 1:
            raise ValueError(
                self._becomes(size, "has no pixels; pad or crop it to less of a sliver")
            )
        base = self if self.is_box else self.checked().stored()
        return base._replace(resized=size, size=size)

    def on_canvas(
        self, size: Size, offset: Size = (0, 0), fill: Numbers | None = None
    ) -> "Picture":
        """The new canvas crops or pads it."""
        if size == self.size and offset == (0, 0):
            return self
        if min(size) < 1:
            raise ValueError(self._becomes(size, "has no pixels; pass a larger picture"))
        pads = not _covers(offset, self.size, size)
        if self.is_box and not pads:
            corner = self.corner[0] - offset[0], self.corner[1] - offset[1]
            return self._replace(corner=corner, extent=size, resized=size, size=size)
        is_cropped = not _covers((-self.offset[0], -self.offset[1]), self.size, self.resized)
        has_borders = not _covers(self.offset, self.resized, self.size)
        base = (
            self.stored() if pads and (is_cropped or (has_borders and fill != self.fill)) else self
        )
        offset = base.offset[0] + offset[0], base.offset[1] + offset[1]
        return base._replace(offset=offset, size=size, fill=fill if pads else base.fill)

    def centred(self, size: Size, fill: Numbers | None, rounds_up: bool = False) -> "Picture":
        """A crop starts at the pixel before a half. So does padding end, unless it `rounds_up`."""
        spare = size[0] - self.size[0], size[1] - self.size[1]
        y, x = (-(-n // 2) if rounds_up or n < 0 else n // 2 for n in spare)
        return self.on_canvas(size, (y, x), fill)

    def cut(self, tile: Size) -> list["Picture"]:
        """By rows. Those at the edges may be smaller."""
        (height, width), (rows, columns) = self.size, tile
        return [
            self.on_canvas((min(rows, height - y), min(columns, width - x)), (-y, -x))
            for y in range(0, height, rows)
            for x in range(0, width, columns)
        ]

    def checked(self) -> "Picture":
        if math.prod(self.size) > max(_MOST_PIXELS, math.prod(self.extent)):
            raise ValueError(self._becomes(self.size, "is too large; crop it to less of a sliver"))
        return self

    def _becomes(self, size: Size, fault: str) -> str:
        return (
            f"a picture {self.extent[0]} high and {self.extent[1]} wide would become {size[0]} by "
            f"{size[1]}, which {fault}"
        )


def _covers(offset: Size, size: Size, canvas: Size) -> bool:
    return (
        max(offset) <= 0 and offset[0] + size[0] >= canvas[0] and offset[1] + size[1] >= canvas[1]
    )


class Grid(NamedTuple):
    """The tiles that one picture fills. Without a picture they are zeros."""

    picture: Picture | None
    first: int
    down: int
    across: int
    first_copy: int
    copies: int


class Tiles:
    """A tensor to be, of shape (tiles, channels, copies, height, width) before it gets its own.

    If it is `interleaved`, the channels come last. Tiles of a `square` above 0 are patches.
    """

    def __init__(self, tile: Size, square: int = 0, copies: int = 1, interleaved: bool = False):
        if copies > MOST_COPIES:
            raise ValueError(f"patches of {copies} frames are too deep; the most is {MOST_COPIES}")
        self.tile, self.copies, self.interleaved = tile, copies, interleaved
        self.tiling = Tiling(square or 1, tile[1] if square and tile[1] <= _WIDEST_PATCH else 0)
        self.grids: list[Grid] = []
        self.count = 0
        self.shape: Shape = ()

    def add(self, *frames: Picture) -> Size:
        """Each frame fills one copy, and the last the rest. Returns the grid's rows and columns."""
        (height, width), square = frames[0].checked().size, self.tiling.square
        unit = self.tile[0] * square, self.tile[1] * square
        if height % unit[0] or width % unit[1]:
            raise ValueError(
                f"a picture {height} high and {width} wide is no whole number of patches of "
                f"{unit[0]} by {unit[1]}; leave do_resize on"
            )
        down, across = height // self.tile[0], width // self.tile[1]
        for copy, frame in enumerate(frames):
            copies = self.copies - copy if copy == len(frames) - 1 else 1
            self.grids.append(Grid(frame, self.count, down, across, copy, copies))
        self.count += down * across
        return down, across

    def pad_to(self, count: int) -> None:
        if count > self.count:
            self.grids.append(Grid(None, self.count, count - self.count, 1, 0, self.copies))
            self.count = count

    def shaped(self, *shape: int) -> "Tiles":
        self.shape = shape or (self.count, 3, *self.tile)
        return self
