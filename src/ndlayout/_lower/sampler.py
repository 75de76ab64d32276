"""What a "sample" node does: it decodes a frame's pixels, and filters them.

A Sampler is all that the code depends on. Sizes, pitches and boxes are in a *record* of int64 for
each image, so new ones need no new plan. The maths is given as expressions, whose loads are named:

    numbers                       a pixel's components, or its filtered channels
    extent, resized               the region's length along an axis, before and after resizing
    other_extent, other_resized   the same along the other axis
    place, index                  a pixel of the resized axis, and one of the region

The named ones are float64. Where no axis is meant, the first two are those of the width.

The node's shape is (images, channels, height, width), and each image has its record. With a Tiling
it is (tiles, copies, channels, height, width). A record then fills a grid of tiles, which may be
of any size, so pictures that all differ share one pass. The records must cover every tile once.
"""

from typing import NamedTuple

from .._dtypes import DType
from .._expr import Expr

FRACTION_BITS = 22  # of a weight in fixed point
SHORT_WEIGHT = 2**15  # short weights are below this
# A smaller weight is 0 but for rounding. Its tap does not count, even if it is infinite or NaN.
LEAST_WEIGHT = 2.0**-32
WIDEST_WORD = 8  # bytes that a kernel may read for one pixel, unless the Sampler is narrow

# A record has these words for the tensor's y, and again for its x...
ORIGIN, EXTENT, FLIPPED, RESIZED, OFFSET, AXIS_WORDS = range(6)
# ...in float64, the matrix that takes a warp's pixels to the frame's, and each channel's fill...
MATRIX, FILL = 2 * AXIS_WORDS, 2 * AXIS_WORDS + 6
# ...the number of the frame's first memory, among the node's...
MEMORY, PLANES = FILL + 4, FILL + 5
# ...these for each plane. Pixel (y, x) is at byte START + y * PITCH + BIAS + x * STEP. A row has
# WIDTH pixels within the ROOM bytes from its start, and the memory has END bytes...
START, PITCH, BIAS, STEP, WIDTH, ROOM, END, PLANE_WORDS = range(8)
# ...and with a Tiling, where its tiles start, their grid, which copies it fills, and their size.
FIRST_TILE, DOWN, ACROSS, FIRST_COPY, COPIES, TILE_HEIGHT, TILE_WIDTH, TILE_WORDS = range(8)
MOST_COPIES = 16  # the node's first coordinate is this times the tile, plus the copy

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
    If they are `short`, they have only as many fraction bits as the axis' largest leaves in int16.
    """

    start: Expr
    stop: Expr
    weight: Expr
    reach: int  # to either side, in pixels of the region or of the result, whichever are larger
    y_first: Expr
    short: bool = False


class Warp(NamedTuple):
    """The nearest pixel, or two along each axis. Those beyond the frame are the fill."""

    taps: int


class Tiling(NamedTuple):
    """A grid's tiles are numbered by rows of squares, and by rows within each square."""

    square: int = 1  # tiles along its side
    patch: int = 0  # the width of a tile, if it is small and to be built into the kernel


class Sampler(NamedTuple):
    planes: tuple[Plane, ...]
    dtype: DType  # of the components
    decode: tuple[Expr, ...]  # the channels that are filtered
    filter: Points | Windows | Warp
    finish: tuple[Expr, ...]  # the node's channels
    turned: bool  # whether the tensor's x runs along the frame's y
    narrow: bool  # whether a row has less ROOM than the widest word
    longest: int  # no frame has a longer side, and no grid of tiles is wider
    tiling: Tiling | None = None

    @property
    def first_tile_word(self) -> int:
        return PLANES + PLANE_WORDS * len(self.planes)

    @property
    def record_words(self) -> int:
        return self.first_tile_word + (TILE_WORDS if self.tiling else 0)

    @property
    def has_short_weights(self) -> bool:
        return isinstance(self.filter, Windows) and self.filter.short and self.is_fixed_point

    @property
    def real(self) -> DType:
        return self.finish[0].dtype

    @property
    def is_fixed_point(self) -> bool:
        return self.decode[0].dtype.kind == "u"
