"""Filters that take in every pixel of a window, as antialiasing does.

Both axes are filtered in the same way. A *strip* has a lane for each of several lines, and a vector
for each word along them, so a weight is one number for all lanes, and any window is a plain loop.

    frame --decode, transpose--> strip --filter, transpose--> strips --filter--> band --> tensor

A *table* has a block for as many places as there are lanes: the word at which each one's window
starts, its length in words, and then each word's weights. A weight in fixed point is cut into
digits as narrow as the pixels, for the CPU's dot products.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ..._llvm.ir import Builder, Vector, like
from ..._lower import sampler as word
from ..._lower.sampler import FRACTION_BITS, Windows
from ..codegen.shuffle import Registers
from .frame import Frame, X, Y
from .schedule import Word
from .writer import Writer


class _Table(NamedTuple):
    pointer: str
    places: str
    low: str  # the frame's coordinates that its windows cover, from a word's start
    high: str


class _Block(NamedTuple):
    pointer: str
    origin: str  # where the strip would have the frame's first word
    first: str
    places: str
    most: str  # words in a window
    high: str


class Filtering:
    def __init__(self, writer: Writer, frame: Frame, windows: Windows) -> None:
        self.b, self.writer, self.frame, self.windows = writer.b, writer, frame, windows
        self.lanes, self.fixed = writer.lanes, writer.sampler.is_fixed_point
        self.channels = len(writer.sampler.decode)
        self.word = "i32" if self.fixed else writer.real
        self.pixel = f"i{32 // self.lanes.group}" if self.fixed else writer.real
        self.digits = -(-(FRACTION_BITS + 2) * self.lanes.group // 32)
        self.pitch = self.channels * self.lanes.nbytes  # between the words of a strip
        self.tile = self.b.stack_slot(self.lanes.count * self.pitch, self.lanes.count * 4)

    def emit(self) -> None:
        b, writer = self.b, self.writer
        y_first = b.lane(b.truth(self.frame.evaluate([self.windows.y_first], {})[0]))
        with b.loop(writer.top, writer.bottom, writer.words[Word.BAND_ROWS]) as top:
            bottom = b.scalar(
                "smin", b.scalar("add", top, writer.words[Word.BAND_ROWS]), writer.bottom
            )
            shown = writer.shown(Y, top, bottom)
            with b.when(b.scalar("icmp slt", *shown)):
                self._band(y_first, shown, (writer.left, writer.right))
            with b.loop(top, bottom) as row:
                writer.write(row, partial(self._filtered, b.scalar("sub", row, shown[0])))

    def _in_band(self, row: str, x: str) -> str:
        b = self.b
        down = b.scalar(
            "mul", b.scalar("mul", row, self.channels), self.writer.words[Word.BAND_PITCH]
        )
        return b.advance(
            b.advance(self.writer.buffer(Word.BAND), down),
            b.scalar("mul", x, self.lanes.pixel_bytes),
        )

    def _filtered(self, row: str, x: str) -> list[Vector]:
        b, pitch = self.b, self.writer.words[Word.BAND_PITCH]
        homes = (
            b.advance(self._in_band(row, x), b.scalar("mul", pitch, n))
            for n in range(self.channels)
        )
        values = [b.load(home, self.pixel, self.lanes.count) for home in homes]
        if not self.fixed:
            return values
        return [
            b.convert("sitofp", b.convert("zext", own, "i32"), self.writer.real) for own in values
        ]

    def _band(self, y_first: str, ys: Sequence[str], xs: Sequence[str]) -> None:
        """The first axis goes in as many pieces as the middle buffer needs."""
        b, writer, lanes = self.b, self.writer, self.lanes
        axis = b.choose(y_first, str(Y), str(X))
        first, end = (b.choose(y_first, *pair) for pair in zip(ys, xs))
        low, high = (b.choose(y_first, *pair) for pair in zip(xs, ys))
        second = self._tabulated(b.scalar("xor", axis, 1), low, high, Word.OTHER_TABLE)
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
            table = self._tabulated(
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
        self, table: _Table, second: _Table, along_x: str, strip_of: Callable[[str], str]
    ) -> None:
        b, lanes, writer = self.b, self.lanes, self.writer
        words = lanes.count // lanes.group
        step = b.choose(along_x, str(lanes.count), str(lanes.run))
        with b.loop(second.low, second.high, step) as first:
            loaded = b.counter(b.choose(along_x, table.low, table.high))
            with b.unless(along_x):
                self._strips_of_columns(table, first)
            load = partial(self._strip_of_rows, table, first, second.high, loaded)
            end = b.scalar("smin", b.scalar("add", first, step), second.high)
            with b.loop(first, end, lanes.count) as line:
                number = b.scalar("udiv", b.scalar("sub", line, first), lanes.count)
                offset = b.scalar("mul", number, writer.words[Word.STRIP_BYTES])
                down = b.scalar("udiv", b.scalar("sub", line, second.low), lanes.group)
                strip = b.advance(writer.buffer(Word.STRIPS), offset)
                with self._blocks(table, strip) as block:
                    load(block.high)
                    self._filter(block, *self._in_tile(words * lanes.word_bytes))
                    to = b.advance(strip_of(block.first), b.scalar("mul", down, self.pitch))
                    self._transposed(self.word, words, to, str(self.pitch), str(lanes.nbytes))

    def _second_axis(self, table: _Table, strip: str, y_first: str, row: str, x: str) -> None:
        """The lanes are columns from `x` on; or if y came first, rows from `row` on."""
        b, lanes, pitch = self.b, self.lanes, self.writer.words[Word.BAND_PITCH]
        row_pitch, nbytes = b.scalar("mul", pitch, self.channels), lanes.count * lanes.pixel_bytes

        with self._blocks(table, strip) as block:
            homes = self._in_tile(nbytes), (self._in_band(block.first, x), row_pitch, pitch)
            self._filter(block, *map(partial(b.choose, y_first), *homes, ("ptr", "i64", "i64")))
            with b.when(y_first):
                to = self._in_band(row, b.scalar("add", x, block.first))
                self._transposed(self.pixel, lanes.count, to, row_pitch, pitch)

    # Strips

    def _in_tile(self, nbytes: int) -> tuple[str, str, str]:
        return self.tile, str(nbytes), str(self.lanes.count * nbytes)

    def _transposed(
        self, element: str, length: int, to: str, pitch: str, channel_pitch: str
    ) -> None:
        """The tile has a row of this length for each lane. Each of its columns becomes a vector."""
        b, count = self.b, self.lanes.count
        size = Vector("", element, 1).bits // 8
        held = min(max(count, 16 // size), count * length)
        start = [tuple(range(first, first + held)) for first in range(0, count * length, held)]
        columns = [tuple(range(column, count * length, length)) for column in range(length)]
        goal = [sum(columns[n : n + held // count], ()) for n in range(0, length, held // count)]
        with b.loop(0, self.channels) as channel:
            tile = b.advance(self.tile, b.scalar("mul", channel, count * length * size))
            vectors = [
                (b.load(b.advance(tile, ids[0] * size), element, held), ids) for ids in start
            ]
            routed = Registers(b, vectors).routed(start, goal)
            home = b.advance(to, b.scalar("mul", channel, channel_pitch))
            for number, ids in enumerate(columns):
                b.store(b.advance(home, b.scalar("mul", pitch, number)), routed.take(ids))

    def _run(self, y: str, x: str, ahead: tuple[int, int], slot: str) -> None:
        """Into a row of the tile."""
        b, lanes = self.b, self.lanes
        home = b.advance(self.tile, b.scalar("mul", slot, lanes.nbytes))
        for number, channel in enumerate(self.frame.run(self.frame.lines(y), x, lanes.run, ahead)):
            value = b.convert("zext", channel, self.pixel) if self.fixed else channel
            b.store(b.advance(home, number * lanes.count * lanes.nbytes), value)

    def _word_of(self, table: _Table, coordinate: str) -> str:
        b = self.b
        words = b.scalar("udiv", b.scalar("sub", coordinate, table.low), self.lanes.group)
        return b.advance(self.writer.buffer(Word.STRIPS), b.scalar("mul", words, self.pitch))

    def _strip_of_rows(self, table: _Table, top: str, bottom: str, loaded: str, end: str) -> None:
        """Only as far as is needed next, so that it is still in the first cache."""
        b, lanes, last = self.b, self.lanes, self.b.scalar("sub", bottom, 1)
        with b.loop(b.read(loaded), b.scalar("smin", end, table.high), lanes.run) as x:
            b.write(loaded, b.scalar("add", x, lanes.run))
            with b.loop(0, lanes.count) as n:
                self._run(b.scalar("smin", b.scalar("add", top, n), last), x, (lanes.count, 0), n)
            self._transposed(
                self.word, lanes.count, self._word_of(table, x), str(self.pitch), str(lanes.nbytes)
            )

    def _strips_of_columns(self, table: _Table, x: str) -> None:
        """A run of columns makes as many strips as a word has pixels."""
        b, lanes, last = self.b, self.lanes, self.b.scalar("sub", table.high, 1)
        start = [tuple(range(n * lanes.run, (n + 1) * lanes.run)) for n in range(lanes.group)]
        words = [own for column in zip(*start) for own in column]
        goal = [tuple(words[ids[0] :][: lanes.run]) for ids in start]
        with b.loop(table.low, table.high, lanes.group) as top:
            with b.loop(0, lanes.group) as n:
                self._run(b.scalar("smin", b.scalar("add", top, n), last), x, (0, lanes.run), n)
            for channel in range(self.channels):
                homes = (
                    b.advance(self.tile, (channel * lanes.count + n) * lanes.nbytes)
                    for n in range(lanes.group)
                )
                held = [
                    (b.load(home, self.pixel, lanes.run), ids) for home, ids in zip(homes, start)
                ]
                to = b.advance(self._word_of(table, top), channel * lanes.nbytes)
                for number, (vector, _) in enumerate(Registers(b, held).routed(start, goal).held):
                    b.store(
                        b.advance(to, b.scalar("mul", self.writer.words[Word.STRIP_BYTES], number)),
                        vector,
                    )

    # Filtering

    @contextmanager
    def _blocks(self, table: _Table, strip: str) -> Iterator[_Block]:
        b, lanes = self.b, self.lanes
        skipped = b.scalar("mul", b.scalar("udiv", table.low, lanes.group), -self.pitch)
        origin, passed = b.advance(strip, skipped), b.counter("0")
        with b.loop(0, table.places, lanes.count) as first:
            pointer = b.advance(table.pointer, offset := b.read(passed))
            homes = pointer, b.advance(pointer, lanes.nbytes)
            last, most = (_greatest(b, b.load(own, "i32", lanes.count)) for own in homes)
            b.write(passed, b.scalar("add", offset, self._block_bytes(b, most)))
            places = b.scalar("smin", b.scalar("sub", table.places, first), lanes.count)
            high = b.scalar("mul", b.scalar("add", last, most), lanes.group)
            yield _Block(pointer, origin, first, places, most, high)

    def _block_bytes(self, b: Builder, most: str) -> str:
        vectors = b.scalar("add", b.scalar("mul", most, self.digits), 2)
        return b.scalar("mul", vectors, self.lanes.nbytes)

    def _filter(self, block: _Block, to: str, step: str, channel_step: str) -> None:
        b, lanes = self.b, self.lanes
        with b.loop(0, block.places) as n:
            own = b.advance(block.pointer, b.scalar("mul", n, 4))
            start, length = (
                _greatest(b, b.load(b.advance(own, offset), "i32", 1))
                for offset in (0, lanes.nbytes)
            )
            pixels = b.advance(block.origin, b.scalar("mul", start, self.pitch))
            weights = b.advance(block.pointer, b.scalar("mul", n, lanes.word_bytes))
            # One length for all is foreseen, but among floats junk times 0 may be NaN.
            length = block.most if self.fixed else length
            home = b.advance(to, b.scalar("mul", n, step))
            for number, value in enumerate(
                self._sums(pixels, b.advance(weights, 2 * lanes.nbytes), length)
            ):
                b.store(b.advance(home, b.scalar("mul", channel_step, number)), value)

    def _sums(self, pixels: str, weights: str, length: str) -> list[Vector]:
        b, lanes, digits = self.b, self.lanes, self.digits
        zero = like(Vector("", self.word, lanes.count), 0)
        half = like(zero, 1 << FRACTION_BITS - 1) if self.fixed else zero

        def add(n: str, totals: Sequence[Vector]) -> list[Vector]:
            at, own = (
                b.advance(pixels, b.scalar("mul", n, self.pitch)),
                b.advance(weights, b.scalar("mul", n, digits * lanes.nbytes)),
            )
            values = [
                b.load(b.advance(at, c * lanes.nbytes), self.word, lanes.count)
                for c in range(self.channels)
            ]
            factors = [
                b.shuffle(
                    b.load(b.advance(own, d * lanes.nbytes), self.word, 1), None, [0] * lanes.count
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
            whole = b.intrinsic("smax", b.op("ashr", total, FRACTION_BITS), zero)
            results.append(
                b.convert("trunc", b.intrinsic("umin", whole, like(zero, 255)), self.pixel)
            )
        return results

    def _dot(self, total: Vector, pixels: Vector, weights: Vector) -> Vector:
        b, bits = self.b, 8 * self.lanes.nbytes
        if not self.fixed:
            return b.op("fadd", total, self.frame.weighted(pixels, weights))
        if self.lanes.group == 1:
            return b.op("add", total, b.op("mul", pixels, weights))
        args = [b.reinterpret(own, self.pixel) for own in (pixels, weights)]
        if self.lanes.group == 4:
            return b.native(f"x86.avx512.vpdpbusd.{bits}", total, total, *args)
        name = {128: "sse2.pmadd.wd", 256: "avx2.pmadd.wd", 512: "avx512.pmaddw.d.512"}[bits]
        return b.op("add", total, b.native(f"x86.{name}", total, *args))

    # Tables

    def _tabulated(self, axis: str, first: str, end: str, buffer: Word) -> _Table:
        """For this range of the tensor. Both axes call one function, to compile it once."""
        b, writer = self.b, self.writer
        numbers, table = b.stack_slot(24), writer.buffer(buffer)
        for number, value in enumerate((axis, first, end)):
            b.write(b.advance(numbers, 8 * number), value)
        pointers = {"%record": self.frame.record, "%numbers": numbers, "%table": table}
        b.call_helper(self._tabulating(), pointers | {"%weights": writer.buffer(Word.WEIGHTS)})
        low = b.scalar("and", b.read(numbers), -max(self.lanes.group, 2))  # as chroma needs
        return _Table(table, b.scalar("sub", end, first), low, b.read(b.advance(numbers, 8)))

    def _tabulating(self) -> Builder:
        """It leaves the least and the greatest coordinate in its first two numbers."""
        b, lanes, count = Builder(), self.lanes, self.lanes.count
        frame = Frame(b, self.writer.sampler, self.writer.target, "%record", [])
        axis, first, end = (b.read(b.advance("%numbers", 8 * n)) for n in range(3))
        sign, origin = (b.splat(own, "i32", count) for own in frame.direction(axis))
        offset, last = (
            b.splat(own, "i32", count)
            for own in (frame.axis(axis, word.OFFSET), b.scalar("sub", end, 1))
        )
        lows, highs = b.variable(like(sign, 2**31 - 1)), b.variable(like(sign, 0))
        written, shift = b.counter("0"), lanes.group.bit_length() - 1
        with b.loop(first, end, count) as x:
            place = b.convert(
                "sitofp",
                b.op("sub", b.intrinsic("smin", b.counted(x, count), last), offset),
                "double",
            )
            start, stop = frame.evaluate(self.windows[:2], {"place": place}, axis)
            ends = frame.coordinate(axis, start), frame.coordinate(axis, b.op("fsub", stop, 1))
            low, high = b.intrinsic("smin", *ends), b.intrinsic("smax", *ends)
            b.put(lows, b.intrinsic("smin", b.get(lows), low))
            b.put(highs, b.intrinsic("smax", b.get(highs), high))
            low, high = b.op("lshr", low, shift), b.op("lshr", high, shift)
            lengths = b.op("add", b.op("sub", high, low), 1)
            block = b.advance("%table", done := b.read(written))
            b.store(block, low)
            b.store(b.advance(block, lanes.nbytes), lengths)
            most = _greatest(b, lengths)

            def weigh(n: str, totals: Sequence[Vector]) -> list[Vector]:
                at = b.op("add", b.op("shl", low, shift), b.splat(n, "i32", count))
                index = b.convert("sitofp", b.op("mul", b.op("sub", at, origin), sign), "double")
                (weight,) = frame.evaluate(
                    [self.windows.weight], {"place": place, "index": index}, axis
                )
                weight = b.select(
                    b.op("and", b.compare("oge", index, start), b.compare("olt", index, stop)),
                    weight,
                    0,
                )
                b.store(b.advance("%weights", b.scalar("mul", n, 8 * count)), weight)
                return [b.op("fadd", totals[0], weight)]

            (total,) = b.fold(b.scalar("mul", most, lanes.group), [like(place, 0)], weigh)
            with b.loop(0, most) as n:
                raw = b.advance("%weights", b.scalar("mul", n, 8 * lanes.run))
                weights = [
                    b.op("fdiv", b.load(b.advance(raw, 8 * count * k), "double", count), total)
                    for k in range(lanes.group)
                ]
                to = b.advance(block, b.scalar("mul", n, self.digits * lanes.nbytes))
                for number, vector in enumerate(self._words(b, weights), 2):
                    b.store(b.advance(to, number * lanes.nbytes), vector)
            b.write(written, b.scalar("add", done, self._block_bytes(b, most)))
        bounds = b.reduced("smin", b.get(lows)), b.reduced("smax", b.op("add", b.get(highs), 1))
        for number, bound in enumerate(bounds):
            b.write(b.advance("%numbers", 8 * number), b.pure(f"zext i32 {bound} to i64"))
        return b

    def _words(self, b: Builder, weights: Sequence[Vector]) -> list[Vector]:
        """For each digit, that of all these neighbours in one word."""
        if not self.fixed:
            return [b.convert("fptrunc", weights[0], self.word)]
        bits = 32 // self.lanes.group
        # With half added to each, digits are plain fields. Flipping their top bits takes it off.
        halves = sum(1 << bits * n - 1 for n in range(1, self.digits + 1)) * (bits < 32)
        wholes = []
        for weight in weights:
            rounded = b.op(
                "fadd",
                b.op("fmul", weight, 2**FRACTION_BITS),
                b.intrinsic("copysign", like(weight, 0.5), weight),
            )
            whole = b.op("xor", b.op("add", b.convert("fptosi", rounded, "i32"), halves), halves)
            wholes.append(b.reinterpret(whole, self.pixel))
        ids = [
            tuple(range(n * self.lanes.run, (n + 1) * self.lanes.run)) for n in range(len(wholes))
        ]
        registers, lanes = (
            Registers(b, list(zip(wholes, ids))),
            range(0, self.lanes.run, self.lanes.group),
        )
        return [
            registers.take(tuple(own[lane + digit] for lane in lanes for own in ids))
            for digit in range(self.digits)
        ]


def _greatest(b: Builder, numbers: Vector) -> str:
    return b.pure(f"zext i32 {b.reduced('smax', numbers)} to i64")
