"""From a frame to strips, whose lanes are its rows or its columns."""

from collections.abc import Callable, Sequence

from ..._expr import Op
from ..._llvm.ir import Vector
from ..._llvm.target import CACHE_LINE
from ..._lower import sampler as word
from ..codegen.shuffle import Registers
from .schedule import Word
from .tables import Block, Table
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

    def of_rows(self, table: Table, top: str, bottom: str, is_used: str) -> Callable[[Block], str]:
        """What loads each block's pixels in turn, and gives the coordinate of the strip's start.

        The strip starts again where it would outgrow the first cache.
        """
        b, lanes, last = self.b, self.lanes, self.b.scalar("sub", bottom, 1)
        start, loaded = b.counter(table.low), b.counter(b.choose(is_used, table.low, table.high))
        room = self.writer.target.memory.first_cache // 2 // self.tile.pitch * lanes.group
        if self.is_plain:
            lines = self.frame.lines(top)
            safe = self._safe(lines, self.frame.lines(b.scalar("add", top, lanes.count - 1)))

        def load(block: Block) -> str:
            low, first = b.scalar("and", block.low, -2), b.read(start)
            is_full = b.scalar("icmp ugt", b.scalar("sub", block.high, first), room)
            is_outside = b.pure(f"or i1 {is_full}, {b.scalar('icmp slt', low, first)}")
            with b.when(b.every([is_used, is_outside])):
                b.write(start, low)
                b.write(loaded, low)
            first = b.read(start)
            with b.loop(b.read(loaded), b.scalar("smin", block.high, table.high), lanes.run) as x:
                b.write(loaded, b.scalar("add", x, lanes.run))
                to, is_direct = self._word_of(first, x), "false"
                if self.is_plain:
                    with b.when(is_direct := b.scalar("icmp slt", x, safe)):
                        self._plain_rows(lines, x, to)
                with b.unless(is_direct):
                    with b.loop(0, lanes.count) as n:
                        y = b.scalar("smin", b.scalar("add", top, n), last)
                        self._run(y, x, (lanes.count, 0), n)
                    self.tile.transposed(to)
            return first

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
                self._plain_columns(
                    list(map(self.frame.lines, rows)), x, self._word_of(table.low, top)
                )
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
                to = b.advance(self._word_of(table.low, top), channel * lanes.nbytes)
                for number, (vector, _) in enumerate(Registers(b, held).routed(start, goal).held):
                    b.store(self._in_strip(to, number), vector)

    def _run(self, y: str, x: str, ahead: tuple[int, int], row: str) -> None:
        """Into a row of the tile."""
        channels = self.frame.run(self.frame.lines(y), x, self.lanes.run, ahead)
        if self.tile.fixed:
            channels = [self.b.convert("zext", channel, self.pixel) for channel in channels]
        self.tile.put(row, channels)

    def _word_of(self, first: str, coordinate: str) -> str:
        b = self.b
        words = b.scalar("udiv", b.scalar("sub", coordinate, first), self.lanes.group)
        return b.advance(self.writer.buffer(Word.STRIPS), b.scalar("mul", words, self.tile.pitch))

    def _in_strip(self, first: str, number: int) -> str:
        return self.b.advance(
            first, self.b.scalar("mul", self.writer.words[Word.STRIP_BYTES], number)
        )

    def _safe(self, *lines: Sequence[str]) -> str:
        """The first column from which a run's pieces might leave the memory, between these rows."""
        b, safe = self.b, str(2**62)
        for number, plane in enumerate(self.planes):
            end = b.advance(self.frame.memories[plane.memory], self.frame.plane(number, word.END))
            for starts in lines:
                room = b.scalar(
                    "sub", *(b.pure(f"ptrtoint ptr {p} to i64") for p in (end, starts[number]))
                )
                pixels = b.scalar("sdiv", b.scalar("sub", room, _PIECE), plane.step or 1)
                is_inside = b.pure(
                    f"icmp sge ptr {starts[number]}, {self.frame.memories[plane.memory]}"
                )
                safe = b.scalar(
                    "smin", safe, b.choose(is_inside, b.scalar("sub", pixels, self.lanes.run), "0")
                )
        return safe

    def _pieces(self, pointers: Sequence[str]) -> Vector:
        loads = [self.b.load(pointer, "i8", _PIECE) for pointer in pointers]
        return self.b.fenced(self.b.joined(loads, _PIECE * len(loads)))

    def _plain_rows(self, lines: Sequence[str], x: str, to: str) -> None:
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
            pitch = self.frame.plane(number, word.PITCH)
            start = b.advance(lines[number], b.scalar("mul", x, step))
            fourths = [
                b.opaque(b.advance(start, b.scalar("mul", pitch, n)))
                for n in range(0, lanes.count, 4)
            ]
            starts = [
                b.advance(fourth, b.scalar("mul", pitch, n)) for fourth in fourths for n in range(4)
            ]
            # Each run asks for a stretch of one row of the next strip.
            turn = b.scalar("urem", b.scalar("udiv", x, lanes.run), lanes.count)
            down = b.scalar("mul", pitch, b.scalar("add", turn, lanes.count))
            later = b.advance(start, b.scalar("sub", down, b.scalar("mul", turn, lanes.run * step)))
            for offset in range(0, lanes.count * lanes.run * step, CACHE_LINE):
                self.frame.prefetch(b.advance(later, offset))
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
