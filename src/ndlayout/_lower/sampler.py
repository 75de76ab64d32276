"""What a "sample" node does: it decodes a frame's pixels, and filters them.

A Sampler is all that the code depends on. Sizes, pitches and boxes are in a *record* of int64 for
each image, so new ones need no new plan. The maths is given as expressions, whose loads are named:

    numbers                       a pixel's components, or its filtered channels
    extent, resized               the region's length along an axis, before and after resizing
    other_extent, other_resized   the same along the other axis
    place, index                  a pixel of the resized axis, and one of the region

The named ones are float64. Where no axis is meant, the first two are those of the width.
"""

from typing import NamedTuple

from .._dtypes import DType
from .._expr import Expr

FRACTION_BITS = 22  # of a weight in fixed point
# A smaller weight is 0 but for rounding. Its tap does not count, even if it is infinite or NaN.
LEAST_WEIGHT = 2.0**-32
WIDEST_WORD = 8  # bytes that a kernel may read for one pixel, unless the Sampler is narrow

# A record has these words for the tensor's y, and again for its x...
ORIGIN, EXTENT, FLIPPED, RESIZED, OFFSET, AXIS_WORDS = range(6)
# ...then the float64 matrix that takes a warp's pixels to the frame's...
MATRIX, PLANES = 2 * AXIS_WORDS, 2 * AXIS_WORDS + 6
# ...and these for each plane. Pixel (y, x) is at byte START + y * PITCH + BIAS + x * STEP. A row
# has WIDTH pixels within the ROOM bytes from its start, and the memory has END bytes.
START, PITCH, BIAS, STEP, WIDTH, ROOM, END, PLANE_WORDS = range(8)

# For each named length: whether it is the other axis', and its word.
FACTS = {
    "extent": (0, EXTENT),
    "resized": (0, RESIZED),
    "other_extent": (1, EXTENT),
    "other_resized": (1, RESIZED),
}


class Plane(NamedTuple):
    memory: int
    fields: tuple[int, ...]  # the byte of each component within a pixel
    step: int | None  # the record's, if it is small and positive
    shifts: tuple[int, int] = 0, 0  # how far it is subsampled along y and x, as powers of two


class Points(NamedTuple):
    """A few neighbouring pixels for each place. With two, only the second has a weight."""

    indices: tuple[Expr, ...]
    weights: tuple[Expr, ...]


class Windows(NamedTuple):
    """All pixels from `start` to `stop`, with weights that are divided by their sum.

    If the channels are uint8, the weights are in fixed point, and each axis rounds to uint8.
    """

    start: Expr
    stop: Expr
    weight: Expr
    reach: int  # to either side, in pixels of the region or of the result, whichever are larger
    y_first: Expr


class Warp(NamedTuple):
    """The nearest pixel, or two along each axis. Those beyond the frame are the fill."""

    taps: int


class Sampler(NamedTuple):
    planes: tuple[Plane, ...]
    dtype: DType  # of the components
    decode: tuple[Expr, ...]  # the channels that are filtered
    filter: Points | Windows | Warp
    finish: tuple[Expr, ...]  # the node's channels
    turned: bool  # whether the tensor's x runs along the frame's y
    narrow: bool  # whether a row has less ROOM than the widest word
    longest: int  # no frame has a longer side

    @property
    def record_words(self) -> int:
        return PLANES + PLANE_WORDS * len(self.planes)

    @property
    def real(self) -> DType:
        return self.finish[0].dtype

    @property
    def is_fixed_point(self) -> bool:
        return self.decode[0].dtype.kind == "u"
