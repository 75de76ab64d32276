"""Filters with a few taps, whose pixels are gathered: only those are decoded."""

from collections.abc import Sequence
from functools import partial

from ..._dtypes import is_floating
from ..._llvm.ir import Vector
from ..._lower import sampler as word
from ..._lower.sampler import Points, Warp
from .frame import FrameReader, Read, X, Y
from .schedule import Word
from .writer import Writer

_Taps = list[list[Vector]]  # the channels of each


class Resizing:
    """Each line of the frame that is needed is filtered once, and kept in a ring."""

    def __init__(self, writer: Writer, frame: FrameReader, points: Points) -> None:
        self.b, self.writer, self.frame, self.points = writer.b, writer, frame, points
        self.taps, self.turned = len(points.indices), writer.sampler.turned
        self.count, self.size = writer.lanes.count, writer.lanes.word_bytes
        reads = frame.reads(pairs=self.taps > 1 and not self.turned)
        self.words = [(read, first) for read in reads for first in range(0, self.taps, read.taps)]
        self.entries: dict[object, tuple[int, Vector]] = {}  # in one block of the table
        self.block_bytes = 0

    def emit(self) -> None:
        b, writer, frame, taps = self.b, self.writer, self.frame, self.taps
        is_exact = self._tabulate()
        held, needed = b.stack_slot(8 * taps), b.stack_slot(8 * taps)
        for slot in range(taps):
            b.write(b.advance(held, 8 * slot), "-1")
        with b.loop(writer.top, writer.bottom) as row:
            place = frame.real(b.scalar("sub", row, frame.axis(Y, word.OFFSET)), 1)
            coordinates, weights = self._taps(Y, place)
            lines = [b.lane(b.convert("sext", y, "i64")) for y in coordinates]
            for tap, line in enumerate(lines):
                b.write(b.advance(needed, 8 * tap), line)
            with b.when(writer.is_shown(row)), b.loop(0, 8 * taps, 8) as tap_at:
                line = b.read(b.advance(needed, tap_at))
                tag = b.advance(held, b.scalar("mul", b.scalar("and", line, taps - 1), 8))
                with b.when(b.scalar("icmp ne", b.read(tag), line)):
                    b.write(tag, line)
                    self._filter(line, is_exact)
            shares = [b.shuffle(weight, None, [0] * self.count) for weight in weights]
            pixels = partial(self._between, list(map(self._homes, lines)), shares)
            writer.write(row, b.scalar("add", row, 1), pixels)

    def _taps(self, axis: int, place: Vector) -> tuple[list[Vector], list[Vector]]:
        b, frame = self.b, self.frame
        values = frame.evaluate(
            [*self.points.indices, *self.points.weights], {"place": place}, axis
        )
        weights = [b.convert("fptrunc", v, self.writer.real) for v in values[self.taps :]]
        return [frame.coordinate(axis, index) for index in values[: self.taps]], weights

    def _homes(self, line: str) -> list[str]:
        """In the ring, for each channel."""
        b, channels = self.b, len(self.writer.sampler.decode)
        first = b.scalar("mul", b.scalar("and", line, self.taps - 1), channels)
        starts = (
            b.scalar("mul", b.scalar("add", first, n), self.writer.pitch) for n in range(channels)
        )
        return [b.advance(self.writer.buffer(Word.BAND), start) for start in starts]

    def _between(
        self, homes: Sequence[Sequence[str]], shares: Sequence[Vector], row: str, x: str
    ) -> list[Vector]:
        b, at = self.b, self.b.scalar("mul", x, self.size)
        lines = [
            [b.load(b.advance(home, at), self.writer.real, self.count) for home in line]
            for line in homes
        ]
        return _mixed(self.writer, lines, shares)

    # Along a line

    def _tabulate(self) -> str:
        """Writes a block for each vector of columns. Tells whether one tap suffices."""
        b, writer, frame = self.b, self.writer, self.frame
        mixes = b.counter("0")
        with b.loop(writer.left, writer.right, self.count) as x:
            column = b.intrinsic(
                "smin",
                b.counted(x, self.count),
                b.splat(b.scalar("sub", writer.right, 1), "i32", self.count),
            )
            place = b.op("sub", column, b.splat(frame.axis(X, word.OFFSET), "i32", self.count))
            coordinates, weights = self._taps(X, b.convert("sitofp", place, "double"))
            values: dict[object, Vector] = dict(enumerate(weights))
            for read, first in self.words:
                if self.turned:
                    values[read, first] = frame.down(read, coordinates[first])
                else:
                    values[read, first], bits = frame.across(read, coordinates[first:][: read.taps])
                    values |= {(read, first, n): bit for n, bit in enumerate(bits)}
            for key, value in values.items():
                self.entries[key] = self.block_bytes, value
                self.block_bytes += value.lanes * value.bits // 8
            for key, value in values.items():
                b.store(b.advance(self._block(x), self.entries[key][0]), value)
            if self.taps == 2:
                with b.when(b.reduced("or", b.truth(weights[0]))):
                    b.write(mixes, "1")
        return b.scalar("icmp eq", b.read(mixes), 0) if self.taps == 2 else "false"

    def _block(self, x: str) -> str:
        b, done = self.b, self.b.scalar("sub", x, self.writer.left)
        return b.advance(
            self.writer.buffer(Word.TABLE), b.scalar("mul", done, self.block_bytes // self.count)
        )

    def _entry(self, x: str, key: object) -> Vector:
        offset, model = self.entries[key]
        return self.b.load(self.b.advance(self._block(x), offset), model.element, self.count)

    def _filter(self, line: str, is_exact: str) -> None:
        b, writer, frame = self.b, self.writer, self.frame
        homes, starts = self._homes(line), frame.lines("0" if self.turned else line)

        def store(x: str, channels: Sequence[Vector]) -> None:
            for home, channel in zip(homes, channels):
                b.store(b.advance(home, b.scalar("mul", x, self.size)), channel)

        is_run = "false"
        if not self.turned:
            moved = b.scalar("sub", frame.axis(X, word.ORIGIN), frame.axis(X, word.OFFSET))
            is_odd = b.scalar(
                "and",
                b.scalar("add", writer.left, moved),
                max(p.shifts[X] for p in writer.sampler.planes),
            )
            same = b.scalar("icmp eq", frame.axis(X, word.EXTENT), frame.axis(X, word.RESIZED))
            is_run = b.every(
                [same, b.scalar("icmp eq", b.scalar("or", is_odd, frame.axis(X, word.FLIPPED)), 0)]
            )
            with b.when(is_run), b.loop(writer.left, writer.right, self.count) as x:
                store(x, frame.run(starts, b.scalar("add", x, moved), self.count))
        with b.unless(is_run):
            if self.taps == 2:
                with b.when(is_exact), b.loop(writer.left, writer.right, self.count) as x:
                    store(x, self._pixels(starts, line, x, 1)[0])
            with b.unless(is_exact), b.loop(writer.left, writer.right, self.count) as x:
                weights = [self._entry(x, n) for n in range(len(self.points.weights))]
                store(x, _mixed(writer, self._pixels(starts, line, x, self.taps), weights))

    def _pixels(self, starts: Sequence[str], line: str, x: str, taps: int) -> _Taps:
        b, frame = self.b, self.frame
        components: _Taps = [[] for _ in range(taps)]
        for read, first in (key for key in self.words if key[1] < taps):
            base, offsets = (
                starts[read.plane],
                b.advance(self._block(x), self.entries[read, first][0]),
            )
            if self.turned:
                start, (shift,) = frame.across(read, [b.splat(line, "i32", 1)])
                base, bits = (
                    b.advance(base, b.lane(start)),
                    [b.shuffle(shift, None, [0] * self.count)],
                )
            else:
                bits = [self._entry(x, (read, first, n)) for n in range(read.taps)]
            for tap, more in zip(components[first:], frame.gathered(read, base, offsets, bits)):
                tap += more
        return list(map(frame.decoded, components))


def warp(writer: Writer, frame: FrameReader, filter: Warp) -> None:
    b, count, reads = writer.b, writer.lanes.count, frame.reads(pairs=filter.taps > 1)
    matrix = [frame.number(word.MATRIX + n, "double", count) for n in range(6)]
    starts = frame.lines("0")

    def taps(axis: int, x: Vector, y: Vector) -> tuple[list[Vector], list[Vector], list[Vector]]:
        """Their coordinates within the frame, whether they were, and the second one's weight."""
        across, down, moved = matrix[3:] if axis == Y else matrix[:3]
        extent = frame.axis(axis, word.EXTENT)
        at = b.op("fadd", b.op("fmul", across, x), b.op("fadd", b.op("fmul", down, y), moved))
        at = b.select(b.compare("ogt", at, -2), at, -2)
        beyond = frame.real(b.scalar("add", extent, 1), count)
        at = b.select(b.compare("olt", at, beyond), at, beyond)
        whole = b.intrinsic("floor" if filter.taps > 1 else "rint", at)
        wanted = [b.op("add", b.convert("fptosi", whole, "i32"), n) for n in range(filter.taps)]
        last = b.splat(b.scalar("sub", extent, 1), "i32", count)
        inside = [
            b.intrinsic("smin", b.intrinsic("smax", index, b.splat("0", "i32", count)), last)
            for index in wanted
        ]
        share = b.convert("fptrunc", b.op("fsub", at, whole), writer.real)
        return (
            inside,
            [b.compare("eq", *pair) for pair in zip(wanted, inside)],
            [share] * (filter.taps - 1),
        )

    def gathered(read: Read, xs: Sequence[Vector], y: Vector) -> _Taps:
        start, bits = frame.across(read, xs)
        offsets = b.variable(b.op("add", start, frame.down(read, y))).name
        return frame.gathered(read, starts[read.plane], offsets, bits)

    def pixels(row: str, column: str) -> list[Vector]:
        at = b.convert("sitofp", b.counted(column, count), "double"), frame.real(row, count)
        (ys, rows_inside, down), (xs, columns_inside, across) = taps(Y, *at), taps(X, *at)
        lines = []
        for y, row_inside in zip(ys, rows_inside):
            components: _Taps = [[] for _ in xs]
            for read in reads:
                for first in range(0, len(xs), read.taps):
                    for tap, more in zip(
                        components[first:], gathered(read, xs[first:][: read.taps], y)
                    ):
                        tap += more
            filled = [
                [
                    b.select(b.op("and", row_inside, inside), *pair)
                    for pair in zip(frame.decoded(tap), writer.fill)
                ]
                for tap, inside in zip(components, columns_inside)
            ]
            lines.append(_mixed(writer, filled, across))
        return _mixed(writer, lines, down)

    writer.write(writer.top, writer.bottom, pixels)


def _mixed(writer: Writer, taps: _Taps, weights: Sequence[Vector]) -> list[Vector]:
    b, channels = writer.b, []
    for values in zip(*taps):
        total = values[0]
        if len(values) == 2:
            total = b.op("fadd", total, b.op("fmul", b.op("fsub", values[1], total), weights[0]))
            if is_floating(writer.sampler.dtype):  # with an infinity, that may be NaN
                both = b.op("fadd", *values)
                not_finite = b.select(b.compare("oeq", weights[0], 1), values[1], both)
                not_finite = b.select(b.truth(weights[0]), not_finite, values[0])
                total = b.select(b.compare("ord", total, total), total, not_finite)
        elif weights:
            total = writer.frame.weighted(total, weights[0])
            for value, weight in zip(values[1:], weights[1:]):
                total = b.op("fadd", total, writer.frame.weighted(value, weight))
        channels.append(total)
    return channels
