"""Plans a pass that samples frames. A task is some rows of one image."""

import itertools
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from ..._expr import Expr, Op, rewrite, samples
from ..._layout import Layout
from ..._llvm.target import Target, whole_lines
from ..._lower.sampler import Points, Sampler, Windows
from ..._symbols import maximum, minimum

BAND_BYTES = 256 << 10  # of resized rows that wait to be written
MIDDLE_BYTES = 768 << 10  # of pixels that are filtered along one axis only
TASK_ROWS = 16
PIXEL_BYTES = 32  # that a plain copy moves in the time of one pixel

# A kernel's parameters. Then come the bytes between the channels of each source.
Word = IntEnum(
    "Word",
    "HEIGHT WIDTH TASKS FIRST IMAGE_STEP CHANNEL_STEP ROW_STEP BAND_ROWS BAND_PITCH STRIP_BYTES "
    "MIDDLE_BYTES BAND TABLE OTHER_TABLE WEIGHTS STRIPS MIDDLE SOURCES",
    start=0,
)


class SamplingSpec(NamedTuple):
    """All that the code depends on. In `output`, the load "pixel" stands for the node."""

    sampler: Sampler
    sources: tuple[int, ...]  # of the node's arguments
    output: Expr


class Lanes(NamedTuple):
    """How Windows are filtered: each lane is a line, and holds neighbouring pixels in one word."""

    count: int  # type: ignore[assignment]
    group: int  # pixels in a word
    word_bytes: int

    @classmethod
    def of(cls, sampler: Sampler, target: Target) -> "Lanes":
        dots = isinstance(sampler.filter, Windows) and sampler.is_fixed_point
        return cls(
            # NEON has the registers for two vectors at once, and narrows them in pairs.
            target.vector_bytes // 4 * (2 if target.is_arm else 1),
            target.dot_terms if dots else 1,
            sampler.real.itemsize if not dots else 4,
        )

    @property
    def run(self) -> int:
        """The pixels in a vector."""
        return self.count * self.group

    @property
    def nbytes(self) -> int:
        return self.count * self.word_bytes

    @property
    def pixel_bytes(self) -> int:
        return self.word_bytes // self.group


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
    (count, _, height, width), size = layouts[0].shape, output.dtype.itemsize
    strides, tasks = layouts[0].strides, -(-height // TASK_ROWS)
    assert strides and (strides[-1] == 1 or width == 1)
    words = [height, width, tasks, *(n * size for n in (layouts[0]._form.base, *strides[:3]))]
    facts, sizes = _buffers(sampler, Lanes.of(sampler, target), height, width)
    *starts, end = itertools.accumulate(map(whole_lines, sizes), initial=0)
    steps = [layout.shape[-3:] > (1, 1, 1) for layout in layouts[1:]]
    spec = SamplingSpec(
        sampler._replace(longest=0),
        tuple(arg.value for arg in node.args),
        rewrite([output], {node: Expr(Op.LOAD, node.dtype, value="pixel")}.get)[0],
    )
    nbytes = count * height * width * PIXEL_BYTES
    return Sampling(spec, [*words, *facts, *starts, *steps], count * tasks, nbytes, end)


def _buffers(
    sampler: Sampler, lanes: Lanes, height: int, width: int
) -> tuple[list[int], list[int]]:
    """The parameters from BAND_ROWS on, and the buffers' sizes. Vectors run past every end."""
    own, channels, columns = sampler.filter, len(sampler.decode), width + 2 * lanes.count
    pitch = whole_lines(columns * lanes.pixel_bytes)
    if isinstance(own, Points):
        taps, fields = len(own.indices), sum(len(plane.fields) for plane in sampler.planes)
        return [taps, pitch, 0, 0], [
            taps * channels * pitch,
            columns * taps * (8 + 16 * fields),
            0,
            0,
            0,
            0,
        ]
    if not isinstance(own, Windows):
        return [0] * 4, [0] * 6
    rows = maximum(BAND_BYTES // (channels * pitch) // lanes.count, 1) * lanes.count
    rows = minimum(rows, -(-height // lanes.count) * lanes.count)
    longest = sampler.longest + 2 * lanes.run
    # The places of a block all get as many weights as the one with the most.
    spare = (maximum(rows, width) + lanes.count) * (2 * own.reach + 2 * lanes.group + 5)
    table = ((2 * own.reach + lanes.count) * longest + spare) * lanes.word_bytes
    strip = longest // lanes.group * channels * lanes.nbytes
    middle = maximum(minimum(MIDDLE_BYTES, strip * -(-maximum(rows, width) // lanes.count)), strip)
    sizes = [(rows + lanes.count) * channels * pitch, table, table, 8 * lanes.count * longest]
    return [rows, pitch, strip, middle], [*sizes, (lanes.group + 1) * strip, middle + strip]
