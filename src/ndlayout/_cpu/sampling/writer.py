"""The loop over records, and the writing of the tensor's rows or tiles with their borders."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from ..._expr import Expr, loads
from ..._llvm.casts import as_stored, element_of
from ..._llvm.ir import Builder, Vector
from ..._llvm.target import CACHE_LINE, Target
from ..._lower import sampler as word
from ..._lower.sampler import Tiling
from ..codegen.shuffle import Registers
from .frame import FrameReader, X, Y
from .schedule import TASK_ROWS, Lanes, SamplingSpec, Word

# The filtered channels of a row from a column on, or junk where a border is.
Pixels: TypeAlias = Callable[[str, str], Sequence[Vector]]


class Writer:
    """Within `images`, rows `top` to `bottom` of an image or a grid of tiles are to be written."""

    def __init__(self, b: Builder, spec: SamplingSpec, target: Target) -> None:
        self.b, self.spec, self.target, self.sampler = b, spec, target, spec.sampler
        self.lanes, self.real = Lanes.of(spec.sampler, target), element_of(spec.sampler.real)
        self.words = [b.word("%parameters", number) for number in range(Word.SOURCES)]
        self.channels, self.size = range(len(spec.sampler.finish)), spec.output.dtype.itemsize
        self.patch = spec.sampler.tiling.patch if spec.sampler.tiling else 0
        self.count = min(self.lanes.count, 1 << (self.patch or self.lanes.count).bit_length() - 1)
        sources = [source for source in loads([spec.output]) if source.value != "pixel"]
        self.sources = [{s.value: self._splat(s, n) for s in sources} for n in self.channels]
        self.first_memory = Word.SOURCES + 2 * len(sources)

    @contextmanager
    def images(self) -> Iterator[FrameReader]:
        b, words, sampler = self.b, self.words, self.sampler
        tensor = b.advance(self._operand("0"), words[Word.FIRST])
        with (self._grids if sampler.tiling else self._images)(tensor) as self.record:
            first = b.scalar("add", b.word(self.record, word.MEMORY), self.first_memory)
            memories = [
                self._operand(b.word("%parameters", b.scalar("add", first, number)))
                for number in range(1 + max(plane.memory for plane in sampler.planes))
            ]
            self.frame = FrameReader(b, sampler, self.target, self.record, memories)
            self.frame.preload()
            columns = b.scalar("add", self.width, 2 * self.lanes.count)
            nbytes = b.scalar("mul", columns, self.lanes.pixel_bytes)
            self.pitch = b.scalar("and", b.scalar("add", nbytes, CACHE_LINE - 1), -CACHE_LINE)
            self.left, self.right = self.shown(X, "0", self.width)
            self.fill = [
                self.frame.number(word.FILL + n, self.real, self.count) for n in self.channels
            ]
            self.border = self._outputs(self.fill)
            yield self.frame

    @contextmanager
    def _images(self, tensor: str) -> Iterator[str]:
        b, words = self.b, self.words
        first_image, first_row = (
            b.pure(f"sext i32 {b.pure(f'load i32, ptr {self._operand(words[n])}')} to i64")
            for n in (Word.IMAGES, Word.ROWS)
        )
        first, last = (
            b.scalar("udiv", n, words[Word.TASKS]) for n in ("%first", b.scalar("sub", "%end", 1))
        )
        with b.loop(first, b.scalar("add", last, 1)) as image:
            before = b.scalar("mul", image, words[Word.TASKS])
            top, bottom = (
                b.scalar("mul", b.scalar("sub", n, before), TASK_ROWS) for n in ("%first", "%end")
            )
            self.top = b.scalar("add", first_row, b.scalar("smax", top, 0))
            self.bottom = b.scalar("add", first_row, b.scalar("smin", bottom, words[Word.HEIGHT]))
            skipped = b.scalar("mul", first_row, words[Word.ROW_STEP])
            self.image = b.advance(
                tensor, b.scalar("sub", b.scalar("mul", image, words[Word.IMAGE_STEP]), skipped)
            )
            self.width = words[Word.WIDTH]
            offset = b.scalar(
                "mul", b.scalar("add", first_image, image), 8 * self.sampler.record_words
            )
            yield b.advance(self._operand(words[Word.RECORDS]), offset)

    @contextmanager
    def _grids(self, tensor: str) -> Iterator[str]:
        """Tasks count the rows of all tiles, and a grid's row counts once for each tile across."""
        b, words = self.b, self.words
        bounds = b.scalar("mul", words[Word.RECORDS], 2)
        start, end = (b.word("%operands", b.scalar("add", bounds, n)) for n in range(2))
        with b.loop(0, b.scalar("sub", end, start), 8 * self.sampler.record_words) as offset:
            record = b.advance(self._operand(words[Word.RECORDS]), offset)
            self.grid = [
                b.word(record, self.sampler.first_tile_word + n) for n in range(word.TILE_WORDS)
            ]
            first, across = self.grid[word.FIRST_TILE], self.grid[word.ACROSS]

            def row_of(task: str) -> str:
                before = b.scalar("mul", first, words[Word.HEIGHT])
                rows = b.scalar("sub", b.scalar("mul", task, TASK_ROWS), before)
                rows = b.scalar("add", b.scalar("smax", rows, 0), b.scalar("sub", across, 1))
                height = b.scalar("mul", self.grid[word.DOWN], words[Word.HEIGHT])
                return b.scalar("smin", b.scalar("udiv", rows, across), height)

            self.top, self.bottom = row_of("%first"), row_of("%end")
            self.image = b.advance(tensor, b.scalar("mul", first, words[Word.IMAGE_STEP]))
            self.width = b.scalar("mul", across, words[Word.WIDTH])
            with b.when(b.scalar("icmp slt", self.top, self.bottom)):
                yield record

    def buffer(self, number: Word) -> str:
        return self.b.advance("%workspace", self.words[number])

    def shown(self, axis: int, first: str, end: str) -> tuple[str, str]:
        """The part of this range of the tensor that is no border."""
        b, offset = self.b, self.frame.axis(axis, word.OFFSET)
        beyond = b.scalar("add", offset, self.frame.axis(axis, word.RESIZED))
        return b.scalar("smax", first, offset), b.scalar("smin", end, beyond)

    def is_shown(self, row: str) -> str:
        b, place = self.b, self.b.scalar("sub", row, self.frame.axis(Y, word.OFFSET))
        return b.scalar("icmp ult", place, self.frame.axis(Y, word.RESIZED))

    def write(self, top: str, bottom: str, pixels: Pixels) -> None:
        """Each vector of `pixels` has `count` lanes."""
        b = self.b
        if not self.sampler.tiling:
            with b.loop(top, bottom) as row:
                self._row(self.image, row, "0", (self.left, self.right), pixels)
            return
        with self._tiles(self.sampler.tiling, top, bottom) as (tile, rows, column):
            beyond = b.scalar("add", column, self.words[Word.WIDTH])
            left, right = (
                b.scalar("sub", b.scalar("smin", b.scalar("smax", end, column), beyond), column)
                for end in (self.left, self.right)
            )
            is_whole = "false"
            if self.patch:
                ends = rows[0], b.scalar("sub", rows[1], 1)
                is_wide = b.scalar("icmp eq", b.scalar("sub", right, left), self.patch)
                is_whole = b.every([is_wide, *map(self.is_shown, ends)])
                with b.when(is_whole), b.loop(*rows) as row:
                    homes, last = self._lines(tile, row), self.patch - self.count
                    # No prefetcher foresees the jumps from patch to patch.
                    ahead = b.scalar(
                        "mul", self.words[Word.IMAGE_STEP], self.sampler.tiling.square**2
                    )
                    nbytes = self.patch * self.size * len(self.channels) // len(homes)
                    for home, offset in itertools.product(homes, range(0, nbytes, CACHE_LINE)):
                        self.frame.prefetch(b.advance(b.advance(home, ahead), offset))
                    for x in [*range(0, last, self.count), last]:
                        self._store(
                            self._pointers(homes, x), pixels(row, b.scalar("add", column, x))
                        )
            with b.unless(is_whole), b.loop(*rows) as row:
                self._row(tile, row, column, (left, right), pixels)

    @contextmanager
    def _tiles(
        self, tiling: Tiling, top: str, bottom: str
    ) -> Iterator[tuple[str, tuple[str, str], str]]:
        """Each copy of each tile: where it would have the grid's row 0, its rows, its column."""
        b, words, square, grid = self.b, self.words, tiling.square, self.grid
        height, across = words[Word.HEIGHT], grid[word.ACROSS]
        last = b.scalar("udiv", b.scalar("sub", bottom, 1), height)
        with b.loop(b.scalar("udiv", top, height), b.scalar("add", last, 1)) as y:
            start, in_y = b.scalar("mul", y, height), b.scalar("urem", y, square)
            rows = (
                b.scalar("smax", top, start),
                b.scalar("smin", bottom, b.scalar("add", start, height)),
            )
            above = b.scalar("mul", b.scalar("sub", y, in_y), across)
            above = b.scalar("add", above, b.scalar("mul", in_y, square))
            origin = b.advance(
                self.image, b.scalar("mul", start, b.scalar("sub", 0, words[Word.ROW_STEP]))
            )
            end = b.scalar("add", grid[word.FIRST_COPY], grid[word.COPIES])
            with b.loop(0, across) as x, b.loop(grid[word.FIRST_COPY], end) as copy:
                in_x = b.scalar("urem", x, square)
                number = b.scalar("add", b.scalar("mul", b.scalar("sub", x, in_x), square), in_x)
                offset = b.scalar("mul", b.scalar("add", above, number), words[Word.IMAGE_STEP])
                offset = b.scalar("add", offset, b.scalar("mul", copy, words[Word.COPY_STEP]))
                yield b.advance(origin, offset), rows, b.scalar("mul", x, words[Word.WIDTH])

    def _row(
        self, image: str, row: str, column: str, shown: tuple[str, str], pixels: Pixels
    ) -> None:
        """Of an image or a tile, which starts at `column`. `shown` counts from there."""
        b, count = self.b, self.count
        width, is_shown = self.words[Word.WIDTH], self.is_shown(row)
        lines, is_short = self._lines(image, row), b.scalar("icmp slt", width, count)
        pixel_bytes = self.size * len(self.channels) // len(lines)
        asides = [b.stack_slot(count * pixel_bytes) for _ in lines]
        homes = [b.choose(is_short, aside, line, "ptr") for aside, line in zip(asides, lines)]
        last = b.scalar("smax", b.scalar("sub", width, count), 0)
        is_shown = b.every([is_shown, b.scalar("icmp slt", *shown)])
        left, right = (b.choose(is_shown, end, width) for end in shown)

        @contextmanager
        def vectors(first: str, end: str) -> Iterator[tuple[str, list[str]]]:
            with b.loop(first, end, count) as start:
                x = b.scalar("smin", start, last)
                yield x, self._pointers(homes, x)

        first = b.choose(is_shown, b.scalar("and", left, -count), width)
        with vectors(first, right) as (x, pointers):
            self._store(pointers, pixels(row, b.scalar("add", column, x)))
        # The borders come afterwards, and leave that loop its registers.
        length = b.splat(b.scalar("sub", right, left), "i32", count)
        before = b.choose(is_shown, b.scalar("sub", left, count), width)
        for ends in ("0", left), (right, width):
            with vectors(*ends) as (x, pointers):
                meets = b.every([b.scalar("icmp sgt", x, before), b.scalar("icmp slt", x, right)])
                with b.when(meets, rare=True):
                    places = self._arranged(
                        [b.counted(b.scalar("sub", x, left), count)] * len(pointers)
                    )
                    for at, fill, place in zip(pointers, self.border, places):
                        inside = b.compare("ult", place, length)
                        b.store(at, b.select(inside, b.load(at, fill.element, count), fill))
                with b.unless(meets):
                    for at, fill in zip(pointers, self.border):
                        b.store(at, fill)
        with b.when(is_short, rare=True), b.loop(0, b.scalar("mul", width, pixel_bytes)) as byte:
            for aside, line in zip(asides, lines):
                b.store(b.advance(line, byte), b.load(b.advance(aside, byte), "i8", 1))

    def _lines(self, image: str, row: str) -> list[str]:
        """Where the row starts in each plane."""
        b, words = self.b, self.words
        line = b.advance(image, b.scalar("mul", row, words[Word.ROW_STEP]))
        planes = [0] if self.spec.interleaved else self.channels
        return [b.advance(line, b.scalar("mul", words[Word.CHANNEL_STEP], n)) for n in planes]

    def _pointers(self, lines: Sequence[str], x: str | int) -> list[str]:
        """For the vectors that hold the pixels from `x` on."""
        b = self.b
        if not self.spec.interleaved:
            return [b.advance(line, b.scalar("mul", x, self.size)) for line in lines]
        first = b.advance(lines[0], b.scalar("mul", x, self.size * len(self.channels)))
        return [b.advance(first, n * self.count * self.size) for n in self.channels]

    def _store(self, pointers: Sequence[str], filtered: Sequence[Vector]) -> None:
        channels = self.frame.evaluate(self.sampler.finish, dict(enumerate(filtered)))
        for pointer, value in zip(pointers, self._outputs(channels)):
            self.b.store(pointer, value)

    def _outputs(self, channels: Sequence[Vector]) -> list[Vector]:
        output = self.spec.output
        inputs = ({"pixel": channel, **sources} for channel, sources in zip(channels, self.sources))
        values = [self.frame.evaluate([output], named)[0] for named in inputs]
        return self._arranged([as_stored(self.b, value, output.dtype) for value in values])

    def _arranged(self, channels: Sequence[Vector]) -> list[Vector]:
        """As the tensor has them."""
        if not self.spec.interleaved:
            return list(channels)
        count, step = self.count, len(channels)
        held = [
            (channel, tuple(range(n, count * step, step))) for n, channel in enumerate(channels)
        ]
        registers = Registers(self.b, held)
        return [registers.take(tuple(range(n * count, (n + 1) * count))) for n in range(step)]

    def _operand(self, number: str) -> str:
        return self.b.word("%operands", self.b.scalar("mul", number, 2), "ptr")

    def _splat(self, source: Expr, channel: int) -> Vector:
        b, first = self.b, Word.SOURCES + 2 * source.value
        operand, step = (b.word("%parameters", first + n) for n in range(2))
        home = b.advance(self._operand(operand), b.scalar("mul", step, channel))
        return b.shuffle(b.load(home, element_of(source.dtype), 1), None, [0] * self.count)
