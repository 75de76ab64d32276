"""Plans a pass that samples frames. A task is some rows of one image, or of its tiles."""

import itertools
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ..._expr import IMAGE, MEMORIES, RECORDS, ROW, Expr, Op, load, loads, rewrite, samples
from ..._layout import Layout
from ..._llvm.target import Target, whole_lines
from ..._lower.sampler import Points, Sampler, Windows
from ..._symbols import maximum, minimum

BAND_BYTES = 256 << 10  # of resized rows that wait to be written
MIDDLE_BYTES = 768 << 10  # of pixels that are filtered along one axis only
TASK_ROWS = 16
PIXEL_BYTES = 32  # that a plain copy moves in the time of one pixel

# A kernel's parameters. RECORDS, IMAGES and ROWS are numbers of operands. From SOURCES on, each
# source of the output has its operand and the bytes between its channels. Then come the memories'.
Word = IntEnum(
    "Word",
    "HEIGHT WIDTH TASKS FIRST IMAGE_STEP COPY_STEP CHANNEL_STEP ROW_STEP BAND_BYTES "
    "STRIP_BYTES MIDDLE_BYTES BAND TABLE OTHER_TABLE WEIGHTS STRIPS MIDDLE "
    "RECORDS IMAGES ROWS SOURCES",
    start=0,
)


class SamplingSpec(NamedTuple):
    """All that the code depends on. In `output`, the load "pixel" stands for the node."""

    sampler: Sampler
    output: Expr
    interleaved: bool  # whether a pixel's channels lie side by side


class Lanes(NamedTuple):
    """How Windows are filtered: each lane is a line, and holds neighbouring pixels in one word."""

    count: int  # type: ignore[assignment]
    group: int  # pixels in a word
    word_bytes: int
    pixel_bytes: int  # in the band

    @classmethod
    def of(cls, sampler: Sampler, target: Target) -> "Lanes":
        dots = isinstance(sampler.filter, Windows) and sampler.is_fixed_point
        most = 2 if sampler.has_short_weights else 4  # such a weight is one digit of 16 bits
        return cls(
            # NEON has the registers for two vectors at once, and narrows them in pairs.
            target.vector_bytes // 4 * (2 if target.is_arm else 1),
            min(target.dot_terms, most) if dots else 1,
            4 if dots else sampler.real.itemsize,
            1 if dots else sampler.real.itemsize,
        )

    @property
    def run(self) -> int:
        """The pixels in a vector."""
        return self.count * self.group

    @property
    def nbytes(self) -> int:
        return self.count * self.word_bytes

    def pitch(self, width: int) -> int:
        """Between the rows of the band. `Writer.images` has the same for its own width."""
        return whole_lines((width + 2 * self.count) * self.pixel_bytes)


class Sampling(NamedTuple):
    spec: SamplingSpec
    words: list[int]
    tasks: int
    nbytes: int  # as if it moved them
    buffer_bytes: int

    def describe(self) -> list[str]:
        taps = "windows of any length"
        if not isinstance(filter := self.spec.sampler.filter, Windows):
            count = len(filter.indices) if isinstance(filter, Points) else filter.taps
            taps = f"{count}x{count} pixels"
        return [f"samples {taps}, in {self.tasks} tasks of {TASK_ROWS} rows"]


def schedule(output: Expr, layouts: Sequence[Layout], target: Target) -> Sampling:
    """The destination's rows are contiguous, and other sources differ only between channels."""
    (node,) = samples((output,))
    sampler: Sampler = node.value
    (count, *_, channels, height, width), size = layouts[0].shape, output.dtype.itemsize
    strides, lanes = layouts[0].strides, Lanes.of(sampler, target)
    assert strides
    interleaved = channels > 1 and strides[-1] == channels and strides[-3] == 1
    assert interleaved or strides[-1] == 1 or width == 1
    steps = layouts[0]._form.base, strides[0], strides[-4], *strides[-3:-1]
    operands = [1 + arg.value for arg in node.args]
    if sampler.tiling:
        tasks = counted = -(-count * height // TASK_ROWS)
        facts, sizes = _buffers(sampler, lanes, sampler.longest, sampler.longest)
    else:
        tasks = count * (counted := -(-height // TASK_ROWS))
        facts, sizes = _buffers(sampler, lanes, height, width)
    words = [height, width, counted, *(n * size for n in steps)]
    *starts, end = itertools.accumulate(map(whole_lines, sizes), initial=0)
    words += [*facts, *starts, operands[RECORDS], operands[IMAGE], operands[ROW]]

    output = rewrite([output], {node: Expr(Op.LOAD, node.dtype, value="pixel")}.get)[0]
    renamed: dict[Expr, Expr] = {}  # so that the code does not depend on the number of frames
    for source in loads([output]):
        if source.value != "pixel":
            renamed[source] = load(len(renamed), source.dtype)
            varies = layouts[1 + source.value].shape[-3:] > (1, 1, 1)
            words += [1 + source.value, source.dtype.itemsize if varies else 0]
    spec = SamplingSpec(sampler._replace(longest=0), rewrite([output], renamed.get)[0], interleaved)
    nbytes = count * height * width * PIXEL_BYTES
    return Sampling(spec, [*words, *operands[MEMORIES:]], tasks, nbytes, end)


def _buffers(
    sampler: Sampler, lanes: Lanes, height: int, width: int
) -> tuple[list[int], list[int]]:
    """The parameters from BAND_BYTES on, and the buffers' sizes. Vectors run past every end."""
    filter, channels = sampler.filter, len(sampler.decode)
    row_bytes = channels * lanes.pitch(width)
    if isinstance(filter, Points):
        taps, fields = len(filter.indices), sum(len(plane.fields) for plane in sampler.planes)
        table = (width + 2 * lanes.count) * taps * (8 + 16 * fields)
        return [0] * 3, [taps * row_bytes, table, 0, 0, 0, 0]
    if not isinstance(filter, Windows):
        return [0] * 3, [0] * 6
    band = minimum(BAND_BYTES, -(-height // lanes.count) * lanes.count * row_bytes)
    band = maximum(band, lanes.count * row_bytes)
    places = maximum(band // (channels * lanes.pitch(1) if sampler.tiling else row_bytes), width)
    longest = sampler.longest + 2 * lanes.run
    # The places of a block all get as many weights as the one with the most.
    spare = (places + lanes.count) * (2 * filter.reach + 2 * lanes.group + 5)
    table = ((2 * filter.reach + lanes.count) * longest + spare) * lanes.word_bytes
    strip = longest // lanes.group * channels * lanes.nbytes
    middle = maximum(minimum(MIDDLE_BYTES, strip * -(-places // lanes.count)), strip)
    sizes = [band + lanes.count * row_bytes, table, table, 8 * lanes.count * longest]
    return [band, strip, middle], [*sizes, (lanes.group + 1) * strip, middle + strip]
