"""From a frame to strips, whose lanes are its rows or its columns."""

from collections.abc import Callable, Sequence

from ..._expr import Op
from ..._llvm.ir import Vector
from ..._llvm.target import CACHE_LINE
from ..._lower import sampler as word
from ..codegen.shuffle import Registers
from .schedule import Word
from .tables import Table
from .tile import Tile
from .writer import Writer

_PIECE = 16  # bytes, within which x86 shuffles cheaply


class Strips:
    """Where bytes need no decoding, they go straight from pieces of the rows into words."""

    def __init__(self, writer: Writer, tile: Tile) -> None:
        self.b, self.writer, self.frame, self.tile = writer.b, writer, writer.frame, tile
        self.lanes, sampler = writer.lanes, writer.sampler
        self.pixel = f"i{32 // self.lanes.group}" if tile.fixed else writer.real
        self.planes = sampler.planes
        components = [(n, field) for n, plane in enumerate(self.planes) for field in plane.fields]
        self.is_plain = (
            self.lanes.group == 2
            and all(channel.op == Op.LOAD for channel in sampler.decode)
            and all(plane.step and not any(plane.shifts) for plane in self.planes)
        )
        # Each channel's plane and field.
        self.homes = [components[channel.value] for channel in sampler.decode if self.is_plain]

    def of_rows(self, table: Table, top: str, bottom: str, loaded: str) -> Callable[[str], None]:
        """What loads it only as far as is needed next, so that it is still in the first cache."""
        b, lanes, last = self.b, self.lanes, self.b.scalar("sub", bottom, 1)
        if self.is_plain:
            rows = [b.scalar("smin", b.scalar("add", top, n), last) for n in range(lanes.count)]
            lines = list(map(self.frame.lines, rows))
            safe = self._safe(lines[0], lines[-1])

        def load(end: str) -> None:
            with b.loop(b.read(loaded), b.scalar("smin", end, table.high), lanes.run) as x:
                b.write(loaded, b.scalar("add", x, lanes.run))
                to, is_direct = self._word_of(table, x), "false"
                if self.is_plain:
                    with b.when(is_direct := b.scalar("icmp slt", x, safe)):
                        self._plain_rows(lines, x, to)
                with b.unless(is_direct):
                    with b.loop(0, lanes.count) as n:
                        y = b.scalar("smin", b.scalar("add", top, n), last)
                        self._run(y, x, (lanes.count, 0), n)
                    self.tile.transposed(to)

        return load

    def of_columns(self, table: Table, x: str) -> None:
        """A run of columns makes as many strips as a word has pixels."""
        b, lanes, last = self.b, self.lanes, self.b.scalar("sub", table.high, 1)
        is_direct = "false"
        if self.is_plain:
            safe = self._safe(self.frame.lines(table.low), self.frame.lines(last))
            is_direct = b.scalar("icmp slt", x, safe)
            with b.when(is_direct), b.loop(table.low, table.high, 2) as top:
                rows = top, b.scalar("smin", b.scalar("add", top, 1), last)
                self._plain_columns(list(map(self.frame.lines, rows)), x, self._word_of(table, top))
        start = [tuple(range(n * lanes.run, (n + 1) * lanes.run)) for n in range(lanes.group)]
        words = [entry for column in zip(*start) for entry in column]
        goal = [tuple(words[ids[0] :][: lanes.run]) for ids in start]
        with b.unless(is_direct), b.loop(table.low, table.high, lanes.group) as top:
            with b.loop(0, lanes.group) as n:
                self._run(b.scalar("smin", b.scalar("add", top, n), last), x, (0, lanes.run), n)
            for channel in range(self.tile.channels):
                held = [
                    (b.load(self.tile.at(n, channel), self.pixel, lanes.run), ids)
                    for n, ids in enumerate(start)
                ]
                to = b.advance(self._word_of(table, top), channel * lanes.nbytes)
                for number, (vector, _) in enumerate(Registers(b, held).routed(start, goal).held):
                    b.store(self._in_strip(to, number), vector)

    def _run(self, y: str, x: str, ahead: tuple[int, int], row: str) -> None:
        """Into a row of the tile."""
        channels = self.frame.run(self.frame.lines(y), x, self.lanes.run, ahead)
        if self.tile.fixed:
            channels = [self.b.convert("zext", channel, self.pixel) for channel in channels]
        self.tile.put(row, channels)

    def _word_of(self, table: Table, coordinate: str) -> str:
        b = self.b
        words = b.scalar("udiv", b.scalar("sub", coordinate, table.low), self.lanes.group)
        return b.advance(self.writer.buffer(Word.STRIPS), b.scalar("mul", words, self.tile.pitch))

    def _in_strip(self, first: str, number: int) -> str:
        return self.b.advance(
            first, self.b.scalar("mul", self.writer.words[Word.STRIP_BYTES], number)
        )

    def _safe(self, *lines: Sequence[str]) -> str:
        """The first column from which the pieces of a run might leave the memory, in these rows."""
        b, safe = self.b, str(2**62)
        for number, plane in enumerate(self.planes):
            end = b.advance(self.frame.memories[plane.memory], self.frame.plane(number, word.END))
            for starts in lines:
                room = b.scalar(
                    "sub", *(b.pure(f"ptrtoint ptr {it} to i64") for it in (end, starts[number]))
                )
                pixels = b.scalar("sdiv", b.scalar("sub", room, _PIECE), plane.step or 1)
                safe = b.scalar("smin", safe, b.scalar("sub", pixels, self.lanes.run))
        return safe

    def _pieces(self, pointers: Sequence[str]) -> Vector:
        loads = [self.b.load(pointer, "i8", _PIECE) for pointer in pointers]
        return self.b.fenced(self.b.joined(loads, _PIECE * len(loads)))

    def _plain_rows(self, lines: Sequence[Sequence[str]], x: str, to: str) -> None:
        """A piece of each row is sorted into fours of one channel, and those are transposed."""
        b, lanes = self.b, self.lanes
        order = 0, 2, 1, 3  # a mask and a shift part the pairs
        for number, plane in enumerate(self.planes):
            step = plane.step or 1
            pixels = min(_PIECE // step & -4, lanes.run)
            fours = [
                (channel, first, field)
                for first in range(0, pixels, 4)
                for channel, (home, field) in enumerate(self.homes)
                if home == number
            ]
            if not fours:
                continue
            places = [(first + n) * step + field for _, first, field in fours for n in order]
            spare = [None] * (_PIECE - len(places))
            sorting = [
                n
                for at in range(0, lanes.nbytes, _PIECE)
                for n in (*(at + p for p in places), *spare)
            ]
            starts = [b.advance(line[number], b.scalar("mul", x, step)) for line in lines]
            ahead = b.scalar("mul", self.frame.plane(number, word.PITCH), lanes.count)
            for start in starts:
                for offset in range(0, lanes.run * step, CACHE_LINE):
                    self.frame.prefetch(b.advance(b.advance(start, ahead), offset))
            for done in range(0, lanes.run, pixels):
                held = []
                for row in range(4):
                    vector = self._pieces(
                        [b.advance(start, done * step) for start in starts[row::4]]
                    )
                    vector = b.fenced(b.reinterpret(b.shuffle(vector, None, sorting), "i32"))
                    held.append(
                        (
                            vector,
                            tuple(4 * y + n for y in range(row, lanes.count, 4) for n in range(4)),
                        )
                    )
                registers = Registers(b, held)
                goal = [tuple(range(n, 4 * lanes.count, 4)) for n in range(4)]
                columns = registers.routed(registers.arrangement(), goal).held
                for (channel, first, _), (vector, _) in zip(fours, columns):
                    pairs = b.reinterpret(b.fenced(vector), "i16")
                    words = b.op("and", pairs, 255), b.op("lshr", pairs, 8)
                    for n, value in enumerate(words, (done + first) // lanes.group):
                        b.store(b.advance(to, n * self.tile.pitch + channel * lanes.nbytes), value)

    def _plain_columns(self, lines: Sequence[Sequence[str]], x: str, to: str) -> None:
        """Of two rows, with four pixels in each piece."""
        b, lanes = self.b, self.lanes
        for strip in range(2):
            rows: dict[int, list[Vector]] = {}
            for channel, (number, field) in enumerate(self.homes):
                step = self.planes[number].step or 1
                if number not in rows:
                    starts = [b.advance(line[number], b.scalar("mul", x, step)) for line in lines]
                    fours = range(strip * lanes.count, (strip + 1) * lanes.count, 4)
                    rows[number] = [
                        self._pieces([b.advance(start, n * step) for n in fours])
                        for start in starts
                    ]
                    self.frame.prefetch(b.advance(starts[strip], 2 * CACHE_LINE))
                places = [n // 4 * _PIECE + n % 4 * step + field for n in range(lanes.count)]
                sorting = [n for at in places for n in (at, None, lanes.nbytes + at, None)]
                upper, lower = rows[number]
                pairs = b.reinterpret(b.shuffle(upper, lower, sorting), "i16")
                b.store(
                    b.advance(self._in_strip(to, strip), channel * lanes.nbytes),
                    b.op("and", pairs, 255),
                )
