"""Where a frame goes in a tensor: cut to a box, turned, mirrored, resized and centred; or warped.

The arithmetic is array code, so that it serves one box, many, and those of a trace.
"""

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from .._caches import memoised
from .._dtypes import NDArray
from .._graph.calls import Symbolic
from .._layout.errors import as_ints
from .._symbols import fixed, maximum, minimum
from ._formats import Size

FITS = "stretch", "letterbox", "corner", "crop"
_ROUNDINGS = "even", "down", "truncate"
LONGEST_SIDE = 2**31 - 256  # kernels count pixels in 32 bits, and a vector past the end

Box = Sequence[Any]  # x1, y1, x2, y2


class Side(NamedTuple):
    """An axis of the tensor. These are the words of a Sampler's record."""

    origin: Any  # of the box, along the frame's axis that this one follows
    extent: Any
    flipped: bool
    resized: Any
    offset: Any


class Geometry(NamedTuple):
    size: Size | None
    fit: str
    shortest_edge: int | None
    resized: Size | None
    crop_rounding: str
    turns: int  # clockwise
    mirror: bool

    @property
    def is_turned(self) -> bool:
        return bool(self.turns % 2)

    def sides(self, box: Box) -> tuple[Side, Side]:
        """The tensor's y and x."""
        x1, y1, x2, y2 = box
        down, across = (y1, y2 - y1), (x1, x2 - x1)
        spans = (across, down) if self.is_turned else (down, across)
        flips = self.turns > 1, (self.turns in (1, 2)) != self.mirror
        resized = self.resized_of(spans[0][1], spans[1][1])
        y, x = (
            Side(*span, flipped, extent, self._offset(room - extent))
            for span, flipped, extent, room in zip(spans, flips, resized, self.size or resized)
        )
        return y, x

    def matrix(self, box: Box) -> list[Any]:
        """The 2 rows of 3 that take the frame's (x, y, 1) to the tensor's (x, y)."""
        rows = []
        for side, follows_x in zip(self.sides(box), (self.is_turned, not self.is_turned)):
            factor = side.resized / side.extent * (-1 if side.flipped else 1)
            start = side.origin + (1 if side.flipped else 0) * side.extent
            shift = side.offset - factor * start
            rows.append([factor, 0, shift] if follows_x else [0, factor, shift])
        return [*rows[1], *rows[0]]

    def resized_of(self, height: Any, width: Any) -> tuple[Any, ...]:
        xp = _maths_for(height, width)
        if edge := self.shortest_edge:
            return tuple([xp.floor(edge * n / xp.minimum(height, width)) for n in (height, width)])
        if self.resized or self.fit == "stretch" or not self.size:
            return self.resized or self.size or (height, width)
        ratios = self.size[0] / height, self.size[1] / width
        ratio = (xp.maximum if self.fit == "crop" else xp.minimum)(*ratios)
        return tuple([xp.maximum(xp.rint(n * ratio), 1) for n in (height, width)])

    def _offset(self, spare: Any) -> Any:
        if self.fit == "corner":
            return 0
        xp = _maths_for(spare)
        above, below = xp.maximum(spare, 0) / 2, xp.maximum(-spare, 0) / 2
        if not (self.shortest_edge or self.resized) or self.crop_rounding == "truncate":
            return xp.floor(above) - xp.floor(below)
        if self.crop_rounding == "down":
            return -xp.floor(-spare / 2)
        return xp.floor(above) - xp.rint(below)


_OF_NUMBERS = SimpleNamespace(floor=math.floor, rint=round, minimum=minimum, maximum=maximum)


def _maths_for(*values: Any) -> Any:
    """NumPy's functions would fix a symbol."""
    return _OF_NUMBERS if all(isinstance(value, int | float) for value in values) else np


def whole_numbers(numbers: Any, name: str) -> tuple[int, ...]:
    """One or several. Configs and `cv2.VideoCapture.get` write them as floats."""
    entries = numbers if isinstance(numbers, tuple | list) else np.ravel(numbers).tolist()
    return as_ints(
        [int(n) if isinstance(n, float | np.floating) and n.is_integer() else n for n in entries],
        name,
    )


def as_size(size: Any, name: str) -> Size:
    """One number is both."""
    extents = size
    if size.__class__ is int:
        extents = size, size
    elif not isinstance(size, tuple | list):
        extents = whole_numbers(size, name) * (1 if np.ndim(size) else 2)
    elif any(n.__class__ is not int for n in size):
        extents = whole_numbers(size, name)
    if len(extents) != 2 or minimum(*extents) < 1:
        raise ValueError(f"{name} must be a positive (height, width), not {size!r}")
    return extents[0], extents[1]


def geometry_of(size: Any, fit: str, shortest_edge: Any, resized: Any, *others: Any) -> Geometry:
    """The others are `crop_rounding`, `rotate` and `mirror`."""
    size = None if size is None else as_size(size, "size")
    resized = None if resized is None else as_size(resized, "resized")
    return _checked(size, fit, shortest_edge, resized, *fixed(others))


@memoised(256)
def _checked(
    size: Size | None,
    fit: str,
    edge: Any,
    resized: Size | None,
    rounding: str,
    rotate: Any,
    mirror: Any,
) -> Geometry:
    if fit not in FITS:
        raise ValueError(f"fit must be one of {', '.join(map(repr, FITS))}, not {fit!r}")
    if edge is not None and (edge := whole_numbers([edge], "shortest_edge")[0]) < 1:
        raise ValueError(f"shortest_edge must be positive, not {edge}")
    if (edge and resized) or ((edge or resized) and fit in ("letterbox", "corner")):
        raise ValueError("shortest_edge=, resized= and fit= each say how to resize; pass only one")
    if rounding not in _ROUNDINGS:
        raise ValueError(
            f"crop_rounding must be one of {', '.join(map(repr, _ROUNDINGS))}, not {rounding!r}"
        )
    if not isinstance(rotate, int | float | np.integer | np.floating) or rotate % 90:
        raise ValueError(f"rotate must be a multiple of 90 degrees, not {rotate!r}; or use affine=")
    if mirror not in (False, True):
        raise ValueError(f"mirror must be True or False, not {mirror!r}; it swaps left and right")
    return Geometry(size, fit, edge, resized, rounding, int(rotate // 90 % 4), bool(mirror))


# Boxes


def boxes_of(roi: Any) -> Any:
    """Of shape (4,) or (N, 4), in whole pixels."""
    boxes: Any = roi if isinstance(roi, Symbolic) else _numbers("roi", roi)
    if boxes.shape == (0,):
        return boxes.reshape(0, 4)
    if boxes.ndim not in (1, 2) or boxes.shape[-1] != 4:
        raise ValueError(
            f"roi must be (x1, y1, x2, y2) or N of them, but its shape is {boxes.shape}; leave out "
            "scores and classes, as in boxes[:, :4]"
        )
    return np.rint(boxes.astype(np.float64))


def box_faults(box: Box, size: Size) -> tuple[Any, Any]:
    """Whether it leaves the frame, as a NaN does; and whether it is empty."""
    x1, y1, x2, y2 = box
    inside = (x1 >= 0) & (y1 >= 0) & (x2 <= size[1]) & (y2 <= size[0])
    return np.logical_not(inside), (x2 <= x1) | (y2 <= y1)


def check_boxes(boxes: NDArray, size: Size) -> None:
    for number, box in enumerate(boxes.reshape(-1, 4).tolist()):
        x1, y1, x2, y2 = box
        if not (0 <= x1 < x2 <= size[1] and 0 <= y1 < y2 <= size[0]):
            index = f"[{number}]" if boxes.ndim > 1 else ""
            name = f"roi{index} = ({', '.join(f'{n:g}' for n in box)})"
            if box_faults(box, size)[0]:
                raise ValueError(
                    f"{name} leaves the frame, which is {size[1]} wide and {size[0]} high; a box "
                    f"is (x1, y1, x2, y2), so clip it to (0, 0, {size[1]}, {size[0]})"
                )
            raise ValueError(f"{name} is empty; a box is (x1, y1, x2, y2), rounded to whole pixels")


# Warps


def matrices_of(affine: Any, geometry: Geometry, roi: Any) -> Any:
    """Of shape (6,) or (N, 6)."""
    plain = geometry.fit == "stretch" and not (geometry.shortest_edge or geometry.resized)
    if roi is not None or geometry.turns or geometry.mirror or not plain:
        raise ValueError(
            "affine= says where every pixel goes, so it takes no roi, rotate, mirror, fit, resized "
            "or shortest_edge; put them into the matrix"
        )
    matrices: Any = affine if isinstance(affine, Symbolic) else _numbers("affine", affine)
    if matrices.ndim not in (2, 3) or matrices.shape[-2:] != (2, 3):
        raise ValueError(f"affine must have the shape (2, 3) or (N, 2, 3), not {matrices.shape}")
    return matrices.astype(np.float64).reshape(*matrices.shape[:-2], 6)


def inverse(matrix: Sequence[Any]) -> tuple[list[Any], Any]:
    """With whether it has none, as far as rounding lets one tell."""
    a, b, x, c, d, y = matrix
    with np.errstate(all="ignore"):
        determinant = a * d - b * c
        is_sound = abs(determinant) > 2.0**-48 * (abs(a * d) + abs(b * c))
        a, b, c, d = (n / determinant for n in (d, -b, -c, a))
        x, y = -a * x - b * y, -c * x - d * y
        return [a, b, x, c, d, y], ~(is_sound & np.isfinite(x) & np.isfinite(y))


def checked_inverse(matrices: NDArray) -> list[Any]:
    entries, singular = inverse(list(matrices.T))
    if singular.any():
        number = int(singular.argmax())
        index = f"[{number}]" if matrices.ndim > 1 else ""
        raise ValueError(
            f"affine{index} = {matrices.reshape(-1, 2, 3)[number].tolist()} is singular or not "
            "finite, so the tensor's pixels have no place in the frame"
        )
    return entries


def _numbers(name: str, value: Any) -> NDArray:
    try:
        return np.asarray(value, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None
