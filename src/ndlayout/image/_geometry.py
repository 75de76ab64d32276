"""Where a frame goes in a tensor, and which of its pixels each place there is made from."""

from typing import Any, NamedTuple

import numpy as np

from .._dtypes import NDArray
from .._layout.errors import IntsLike, as_ints

Size = tuple[int, int]  # height, width

FITS = "stretch", "letterbox", "crop"


class Placement(NamedTuple):
    """A point of the frame lies at `point * scale + offset` in the tensor. Pairs are (y, x).

    Coordinates count from the corner of the first pixel, as those of boxes do.
    """

    scale: tuple[float, float]
    offset: tuple[int, int]  # negative where the frame is cropped
    size: Size  # of the whole frame, once it is resized

    def to_frame(self, points: Any) -> NDArray:
        """The frame's coordinates for the tensor's. The last axis is x, y or x1, y1, x2, y2."""
        values, scale, offset = self._aligned(points)
        return np.asarray((values - offset) / scale)

    def to_tensor(self, points: Any) -> NDArray:
        """The inverse of `to_frame`."""
        values, scale, offset = self._aligned(points)
        return np.asarray(values * scale + offset)

    def _aligned(self, points: Any) -> tuple[NDArray, NDArray, NDArray]:
        values = np.asarray(points, np.float64)
        if not values.ndim or values.shape[-1] % 2:
            raise ValueError(
                f"the last axis must hold pairs of x and y, but the shape is {values.shape}; "
                "leave out scores and classes, as in boxes[:, :4]"
            )
        pairs = values.shape[-1] // 2
        return values, np.tile(self.scale[::-1], pairs), np.tile(self.offset[::-1], pairs)


def placement(frame_size: IntsLike, size: IntsLike, fit: str = "letterbox") -> Placement:
    """Where `to_tensor` puts a frame. Sizes are (height, width); a frame's `.shape` serves too.

    >>> where = placement((1080, 1920), (640, 640))
    >>> where.offset, where.size
    ((140, 0), (360, 640))
    >>> where.to_frame([0, 140, 320, 500])
    array([   0.,    0.,  960., 1080.])
    """
    extents = as_ints(frame_size, "frame_size")
    frame = as_size(extents[:2] if len(extents) == 3 and extents[2] <= 4 else extents, "frame_size")
    resized = tensor = as_size(size, "size")
    if fit not in FITS:
        raise ValueError(f"fit must be one of {', '.join(map(repr, FITS))}, not {fit!r}")
    if fit != "stretch":
        ratio = (min if fit == "letterbox" else max)(tensor[0] / frame[0], tensor[1] / frame[1])
        resized = max(round(frame[0] * ratio), 1), max(round(frame[1] * ratio), 1)
    top, left = (int((room - used) / 2) for room, used in zip(tensor, resized))
    return Placement((resized[0] / frame[0], resized[1] / frame[1]), (top, left), resized)


def as_size(size: IntsLike, name: str) -> Size:
    extents: Any = size
    if type(size) is not tuple or {*map(type, size)} != {int}:  # which is quicker to tell
        extents = as_ints(size, name)
    if len(extents) != 2 or min(extents) < 1:
        raise ValueError(f"{name} must be a positive (height, width), not {size!r}")
    return extents[0], extents[1]


class Taps(NamedTuple):
    """Along one axis: the one or two pixels behind each place, and the second one's share."""

    indices: tuple[NDArray, ...]
    weights: NDArray | None
    inside: NDArray | None  # which places lie on the frame, if that was asked for


def taps(extent: int, resized: int, shown: range, borders: bool) -> Taps:
    """Bilinear, with pixel centres at halves, for these places of the resized axis."""
    places = np.arange(shown.start, shown.stop)
    inside = (places >= 0) & (places < resized) if borders else None
    centres = ((places + 0.5) * extent / resized - 0.5).clip(0, extent - 1)
    first = centres.astype(np.int64)
    if (centres == first).all():
        return Taps((first,), None, inside)
    first = np.minimum(first, extent - 2)
    return Taps((first, first + 1), centres - first, inside)
