"""Filters that take in every pixel of a window, as antialiasing does.

Both axes are filtered in the same way. A *strip* has a lane for each of several lines, and a vector
for each word along them, so a weight is one number for all lanes, and any window is a plain loop.

    frame --decode, transpose--> strip --filter, transpose--> strips --filter--> band --> tensor
"""

from collections.abc import Callable, Sequence
from functools import partial

from ..._llvm.ir import Vector, like
from ..._lower.sampler import Windows
from .frame import FrameReader, X, Y
from .schedule import Word
from .strips import Strips
from .tables import Block, Table, Tables, greatest
from .tile import Tile
from .writer import Writer


class Filtering:
    def __init__(self, writer: Writer, frame: FrameReader, windows: Windows) -> None:
        self.b, self.writer, self.frame, self.windows = writer.b, writer, frame, windows
        self.lanes, self.fixed = writer.lanes, writer.sampler.is_fixed_point
        self.channels = len(writer.sampler.decode)
        self.tables = Tables(writer, windows)
        self.word, self.digits = self.tables.word, self.tables.digits
        self.pitch = self.channels * self.lanes.nbytes  # between the words of a strip
        self.tile = Tile(writer)
        self.strips = Strips(writer, self.tile)

    def emit(self) -> None:
        b, writer = self.b, self.writer
        y_first = b.lane(b.truth(self.frame.evaluate([self.windows.y_first], {})[0]))
        rows = b.scalar(
            "udiv", writer.words[Word.BAND_BYTES], b.scalar("mul", writer.pitch, self.channels)
        )
        rows = b.scalar("and", rows, -self.lanes.count)
        with b.loop(writer.top, writer.bottom, rows) as top:
            bottom = b.scalar("smin", b.scalar("add", top, rows), writer.bottom)
            ys, xs = writer.shown(Y, top, bottom), (writer.left, writer.right)
            with b.when(b.every([b.scalar("icmp slt", *ends) for ends in (ys, xs)])):
                self._band(y_first, ys, xs)
            writer.write(top, bottom, partial(self._filtered, ys[0]))

    def _in_band(self, row: str, x: str) -> str:
        b = self.b
        down = b.scalar("mul", b.scalar("mul", row, self.channels), self.writer.pitch)
        return b.advance(
            b.advance(self.writer.buffer(Word.BAND), down),
            b.scalar("mul", x, self.lanes.pixel_bytes),
        )

    def _filtered(self, top: str, row: str, x: str) -> list[Vector]:
        b, first = self.b, self._in_band(self.b.scalar("sub", row, top), x)
        homes = (
            b.advance(first, b.scalar("mul", self.writer.pitch, n)) for n in range(self.channels)
        )
        values = [b.load(home, self.tile.pixel, self.writer.count) for home in homes]
        if not self.fixed:
            return values
        return [b.convert("sitofp", b.convert("zext", v, "i32"), self.writer.real) for v in values]

    def _band(self, y_first: str, ys: Sequence[str], xs: Sequence[str]) -> None:
        """The first axis goes in as many pieces as the middle buffer needs."""
        b, writer, lanes = self.b, self.writer, self.lanes
        axis = b.choose(y_first, str(Y), str(X))
        first, end = (b.choose(y_first, *pair) for pair in zip(ys, xs))
        low, high = (b.choose(y_first, *pair) for pair in zip(xs, ys))
        second = self.tables.of(b.scalar("xor", axis, 1), low, high, Word.OTHER_TABLE)
        lines = b.scalar(
            "and",
            b.scalar("add", b.scalar("sub", second.high, second.low), lanes.count - 1),
            -lanes.count,
        )
        strip_bytes = b.scalar("mul", b.scalar("udiv", lines, lanes.group), self.pitch)
        most = b.scalar(
            "mul", b.scalar("udiv", writer.words[Word.MIDDLE_BYTES], strip_bytes), lanes.count
        )

        def strip_of(place: str) -> str:
            offset = b.scalar("mul", b.scalar("udiv", place, lanes.count), strip_bytes)
            return b.advance(writer.buffer(Word.MIDDLE), offset)

        with b.loop(first, end, most) as start:
            table = self.tables.of(
                axis, start, b.scalar("smin", b.scalar("add", start, most), end), Word.TABLE
            )
            along_x = b.scalar("icmp eq", axis, Y if writer.sampler.turned else X)
            self._first_axis(table, second, along_x, strip_of)
            with b.loop(0, table.places, lanes.count) as place:
                at = b.scalar("add", start, place)
                row, x = b.scalar("sub", at, ys[0]), at
                self._second_axis(
                    second, strip_of(place), y_first, row, b.choose(y_first, xs[0], x)
                )

    def _first_axis(
        self, table: Table, second: Table, along_x: str, strip_of: Callable[[str], str]
    ) -> None:
        b, lanes, writer = self.b, self.lanes, self.writer
        step = b.choose(along_x, str(lanes.count), str(lanes.run))
        with b.loop(second.low, second.high, step) as first:
            with b.unless(along_x):
                self.strips.of_columns(table, first)
            load = self.strips.of_rows(table, first, second.high, along_x)
            end = b.scalar("smin", b.scalar("add", first, step), second.high)
            with b.loop(first, end, lanes.count) as line:
                number = b.scalar("udiv", b.scalar("sub", line, first), lanes.count)
                offset = b.scalar("mul", number, writer.words[Word.STRIP_BYTES])
                down = b.scalar("udiv", b.scalar("sub", line, second.low), lanes.group)
                strip = b.advance(writer.buffer(Word.STRIPS), offset)
                with self.tables.blocks(table) as block:
                    self._filter(block, self._origin(load(block), strip))
                    self.tile.to_strip(
                        b.advance(strip_of(block.first), b.scalar("mul", down, self.pitch))
                    )

    def _second_axis(self, table: Table, strip: str, y_first: str, row: str, x: str) -> None:
        """The lanes are columns from `x` on; or if y came first, rows from `row` on."""
        b, pitch = self.b, self.writer.pitch
        row_pitch, origin = b.scalar("mul", pitch, self.channels), self._origin(table.low, strip)
        with self.tables.blocks(table) as block:
            self._filter(block, origin)
            with b.when(y_first):
                to = self._in_band(row, b.scalar("add", x, block.first))
                self.tile.to_band(to, row_pitch, pitch, transposed=True)
            with b.unless(y_first):
                self.tile.to_band(self._in_band(block.first, x), row_pitch, pitch, transposed=False)

    def _origin(self, first: str, strip: str) -> str:
        """Where a strip that starts at this coordinate would have the frame's first word."""
        words = self.b.scalar("udiv", first, self.lanes.group)
        return self.b.advance(strip, self.b.scalar("mul", words, -self.pitch))

    def _filter(self, block: Block, origin: str) -> None:
        """Into the tile."""
        b, lanes = self.b, self.lanes
        with b.loop(0, block.places) as n:
            entry = b.advance(block.pointer, b.scalar("mul", n, 4))
            start, length = (
                greatest(b, b.load(b.advance(entry, offset), "i32", 1))
                for offset in (0, lanes.nbytes)
            )
            pixels = b.advance(origin, b.scalar("mul", start, self.pitch))
            weights = b.advance(block.pointer, b.scalar("mul", n, lanes.word_bytes))
            # One length for all is foreseen, but among floats junk times 0 may be NaN.
            length = block.most if self.fixed else length
            self.tile.put(
                n, self._sums(pixels, b.advance(weights, 2 * lanes.nbytes), length, block.bits)
            )

    def _sums(self, pixels: str, weights: str, length: str, bits: str) -> list[Vector]:
        b, lanes, digits = self.b, self.lanes, self.digits
        zero = like(Vector("", self.word, lanes.count), 0)
        half = (
            b.splat(b.scalar("lshr", b.scalar("shl", 1, bits), 1), "i32", lanes.count)
            if self.fixed
            else zero
        )

        def add(n: str, totals: Sequence[Vector]) -> list[Vector]:
            at, taps = (
                b.advance(pixels, b.scalar("mul", n, self.pitch)),
                b.advance(weights, b.scalar("mul", n, digits * lanes.nbytes)),
            )
            values = [
                b.load(b.advance(at, c * lanes.nbytes), self.word, lanes.count)
                for c in range(self.channels)
            ]
            factors = [
                b.shuffle(
                    b.load(b.advance(taps, d * lanes.nbytes), self.word, 1), None, [0] * lanes.count
                )
                for d in range(digits)
            ]
            return [
                self._dot(total, values[k // digits], factors[k % digits])
                for k, total in enumerate(totals)
            ]

        totals = b.fold(length, [half, *[zero] * (digits - 1)] * self.channels, add)
        if not self.fixed:
            return totals
        results = []
        for first in range(0, len(totals), digits):
            total = totals[first]
            for digit in range(1, digits):
                total = b.op(
                    "add", total, b.op("shl", totals[first + digit], 32 // lanes.group * digit)
                )
            results.append(b.op("ashr", total, b.splat(bits, "i32", lanes.count)))
        return results

    def _dot(self, total: Vector, pixels: Vector, weights: Vector) -> Vector:
        b, bits = self.b, 8 * self.lanes.nbytes
        if not self.fixed:
            return b.op("fadd", total, self.frame.weighted(pixels, weights))
        if self.lanes.group == 1:
            return b.op("add", total, b.op("mul", pixels, weights))
        args = [b.reinterpret(v, self.tables.pixel) for v in (pixels, weights)]
        if self.lanes.group == 4:
            return b.native(f"x86.avx512.vpdpbusd.{bits}", total, total, *args)
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        return b.op("add", total, b.native(f"x86.{name}", total, *args))
