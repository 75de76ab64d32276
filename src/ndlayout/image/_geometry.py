"""`placement`: between a frame's coordinates and those of its tensor."""

import math
from functools import partial
from typing import Any, final

import numpy as np

from .._caches import memoised
from .._dtypes import NDArray
from .._layout.errors import IntsLike
from ._fits import (
    Geometry,
    as_size,
    boxes_of,
    check_boxes,
    checked_inverse,
    geometry_of,
    matrices_of,
    whole_numbers,
)
from ._formats import Size, colours_of
from ._frames import take_frame
from ._opening import Opened, opens
from ._pictures import Picture
from ._pixels import MOST_CHANNELS
from ._planes import size_of

_POINTS_IN_A_ROW = 32


@final
class Placement:
    """Where a frame lies in its tensor. Coordinates count from the corner of the first pixel.

    `matrix` is the whole mapping, with any box, turn, mirror or warp. By default it is that of the
    resize alone, which `scale`, `offset` and `size` describe in pairs of (y, x). `frame` is the
    (height, width) that `to_frame` clips to.
    """

    __slots__ = ("_entries", "_frame", "_offset", "_scale", "_size")
    _entries: tuple[float, ...]
    _frame: Size | None
    _offset: tuple[int, int]
    _scale: tuple[float, float]
    _size: Size

    # Pickles of the tuple that it once was call only `__new__`, and then `__setstate__`.
    def __new__(
        cls,
        scale: tuple[float, float],
        offset: tuple[int, int],
        size: Size,
        matrix: Any = None,
        frame: Size | None = None,
    ) -> "Placement":
        self = super().__new__(cls)
        (tall, wide), (top, left), (height, width) = scale, offset, size
        self._scale, self._offset, self._size = (tall, wide), (top, left), (height, width)
        self._frame = frame
        self._entries = _entries([[wide, 0, left], [0, tall, top]] if matrix is None else matrix)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._entries = _entries(state.get("matrix", self.matrix))

    def __reduce__(self) -> tuple[Any, ...]:
        return Placement, (self.scale, self.offset, self.size, self.matrix.tolist(), self._frame)

    @property
    def scale(self) -> tuple[float, float]:
        """How much the resize enlarges the picture."""
        return self._scale

    @property
    def offset(self) -> tuple[int, int]:
        """Where the resized picture starts in the tensor. It is negative where that is cropped."""
        return self._offset

    @property
    def size(self) -> Size:
        """Of the resized picture, before any crop."""
        return self._size

    @property
    def matrix(self) -> NDArray:
        """Of shape (2, 3): it takes the frame's (x, y, 1) to the tensor's (x, y)."""
        return np.reshape(self._entries, (2, 3))

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Placement) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return (
            f"Placement(scale={self.scale}, offset={self.offset}, size={self.size}, "
            f"matrix={self.matrix.tolist()})"
        )

    def _key(self) -> tuple[object, ...]:
        return self._scale, self._offset, self._size, self._entries

    def to_frame(self, points: Any, *, clip: bool = False) -> NDArray:
        """Maps points (x, y) or boxes (x1, y1, x2, y2) of the tensor back to the frame.

        A box becomes the least one around it. With `clip`, all end up within the frame.
        """
        mapped = self._mapped(points, back=True)
        if not clip:
            return mapped
        if self._frame is None:
            raise ValueError(
                "this Placement does not know its frame's size; get it from placement()"
            )
        return mapped.clip(0, np.resize(self._frame[::-1], mapped.shape[-1]))

    def to_tensor(self, points: Any) -> NDArray:
        """The inverse of `to_frame`."""
        return self._mapped(points, back=False)

    def _mapped(self, points: Any, back: bool) -> NDArray:
        values = np.array(points, np.float64, order="C")
        if values.shape == (0,):
            return values
        if values.shape[-1:] not in ((2,), (4,)):
            raise ValueError(
                f"the last axis must be a point (x, y) or a box (x1, y1, x2, y2), but the shape is "
                f"{values.shape}; leave out scores and classes, as in boxes[:, :4], and reshape "
                "landmarks to (..., 2)"
            )
        wide, skew, left, shear, tall, top = self._entries
        if wide > 0 and tall > 0 and not (skew or shear):
            # As rows of many points, since NumPy is slow along a short axis.
            count = math.gcd(values.size // 2, _POINTS_IN_A_ROW)
            scale, shift = np.array([[wide, tall] * count, [left, top] * count])
            rows = values.reshape(-1, 2 * count)
            if back:
                rows -= shift
                rows /= scale
            else:
                rows *= scale
                rows += shift
            return values
        linear, shift = np.array([[wide, shear], [skew, tall]]), np.array([left, top])
        pairs = values[..., None, :]
        if is_box := values.shape[-1] == 4:
            pairs = values[..., [[0, 1], [2, 1], [0, 3], [2, 3]]]
        pairs = (pairs - shift) @ np.linalg.inv(linear) if back else pairs @ linear + shift
        return (
            np.concatenate([pairs.min(-2), pairs.max(-2)], -1)
            if is_box
            else np.reshape(pairs, values.shape)
        )


class Placements(list[Placement]):
    """A list with the Placement of each image of a batch."""

    def to_frame(self, points: Any, *, clip: bool = False) -> NDArray:
        """`Placement.to_frame` of `points[n]`, for each image `n`."""
        return self._each(partial(Placement.to_frame, clip=clip), points)

    def to_tensor(self, points: Any) -> NDArray:
        """The inverse of `to_frame`."""
        return self._each(Placement.to_tensor, points)

    def _each(self, method: Any, points: Any) -> NDArray:
        values = np.asarray(points, np.float64)
        if values.ndim < 2 or len(values) != len(self):
            raise ValueError(
                f"there are {len(self)} images, but the points have the shape {values.shape}; give "
                "some for each, or pick an image with placements[n]"
            )
        return np.reshape(list(map(method, self, values)), values.shape)


def placement(
    frame_size: Any,
    size: IntsLike | None = None,
    fit: str = "stretch",
    *,
    pixel: str | None = None,
    exif: bool | None = None,
    shortest_edge: int | None = None,
    resized: IntsLike | None = None,
    crop_rounding: str = "even",
    roi: Any = None,
    rotate: int = 0,
    mirror: bool = False,
    affine: Any = None,
) -> Any:
    """Where `to_tensor` puts a frame: a Placement, or for N boxes or matrices, Placements.

    `frame_size` is a frame or its file, its (height, width), or the shape of an array with
    channels. A gray or YUV array needs `pixel`. The rest is as for `to_tensor`.

    >>> where = placement((1080, 1920), (640, 640), "letterbox")
    >>> where.offset, where.size
    ((140, 0), (360, 640))
    >>> where.to_frame([0, 140, 320, 500])
    array([   0.,    0.,  960., 1080.])
    """
    frame = frame_size_of(frame_size, pixel, exif)
    geometry = geometry_of(size, fit, shortest_edge, resized, crop_rounding, rotate, mirror)
    if roi is None and affine is None:
        return _placed((0.0, 0.0, *map(float, frame[::-1])), geometry, frame)
    if affine is not None:
        checked_inverse(regions := matrices_of(affine, geometry, roi))
        placements = [_warped(m, geometry.size or frame, frame) for m in regions.reshape(-1, 2, 3)]
    else:
        check_boxes(regions := boxes_of(roi), frame)
        placements = [
            _placed(tuple(box), geometry, frame) for box in regions.reshape(-1, 4).tolist()
        ]
    return Placements(placements) if regions.ndim > 1 else placements[0]


def frame_size_of(frame: Any, pixel: str | None, exif: bool | None) -> Size:
    if frame.__class__ is tuple and len(frame) == 2 and pixel is None:
        return as_size(frame, "frame_size")
    if opens(frame):
        return Opened(frame, exif).size
    if not isinstance(frame, tuple | list) and getattr(frame, "ndim", 2) > 1:
        if pixel is not None or len(getattr(frame, "shape", ())) < 3:
            return take_frame(frame, pixel or "rgb")[1].size
        frame = frame.shape
    extents = whole_numbers(frame, "frame_size")
    if pixel is not None and len(extents) > 2:
        return size_of(extents, colours_of(pixel))
    if pixel is not None and (format := colours_of(pixel).format).is_yuv and format.groups[1:]:
        raise ValueError(
            f"placement: {extents} could be the size of a {pixel} picture, or the shape of its "
            "array; pass the frame itself, or its (height, width) with pixel=None"
        )
    has_channels = len(extents) == 3 and extents[2] <= MOST_CHANNELS
    return as_size(extents[:2] if has_channels else extents, "frame_size")


@memoised(256)
def _placed(box: tuple[float, ...], geometry: Geometry, frame: Size) -> Placement:
    y, x = geometry.sides(box)
    scale = float(y.resized / y.extent), float(x.resized / x.extent)
    offset, size = (int(y.offset), int(x.offset)), (int(y.resized), int(x.resized))
    return Placement(scale, offset, size, np.reshape(geometry.matrix(box), (2, 3)), frame)


def placed(picture: Picture, frame: Size) -> Placement:
    """Where its first source lies in it."""
    matrix = np.eye(3)
    while picture:
        scales = np.divide(picture.resized, picture.extent)
        (tall, wide), (top, left) = scales, picture.offset - scales * picture.corner
        matrix, picture = matrix @ [[wide, 0, left], [0, tall, top], [0, 0, 1]], picture.source
    scale, (left, top) = (matrix[1, 1].item(), matrix[0, 0].item()), matrix[:2, 2].tolist()
    size = round(frame[0] * scale[0]), round(frame[1] * scale[1])
    return Placement(scale, (round(top), round(left)), size, matrix[:2], frame)


def _warped(matrix: NDArray, size: Size, frame: Size) -> Placement:
    """A warp's matrix counts from the centre of the first pixel."""
    shift = matrix[:, 2] + (1 - matrix[:, :2].sum(1)) / 2
    return Placement((1.0, 1.0), (0, 0), size, np.column_stack([matrix[:, :2], shift]), frame)


def _entries(matrix: Any) -> tuple[float, ...]:
    if np.shape(matrix) != (2, 3):
        raise ValueError(f"Placement: matrix must have the shape (2, 3), not {np.shape(matrix)}")
    return tuple(float(entry) for row in matrix for entry in row)
