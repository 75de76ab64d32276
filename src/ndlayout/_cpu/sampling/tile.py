"""A square of words for each channel, through which filtered pixels change direction."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..._llvm.ir import Vector, like
from ..codegen.shuffle import Registers
from .writer import Writer

_PACKS = {  # by the bits of a vector: to unsigned words, to signed words, and to unsigned bytes
    128: ("sse41.packusdw", "sse2.packssdw.128", "sse2.packuswb.128"),
    256: ("avx2.packusdw", "avx2.packssdw", "avx2.packuswb"),
    512: ("avx512.packusdw.512", "avx512.packssdw.512", "avx512.packuswb.512"),
}
_Held = list[tuple[Vector, tuple[int, ...]]]  # with the number of each lane's entry, by rows


class Tile:
    """Sums in fixed point lie in it unclamped: several rows are clamped and narrowed at once."""

    def __init__(self, writer: Writer) -> None:
        self.b, self.lanes, self.is_x86 = writer.b, writer.lanes, writer.target.is_x86
        self.fixed, self.channels = writer.sampler.is_fixed_point, len(writer.sampler.decode)
        self.word, self.pixel = ("i32", "i8") if self.fixed else (writer.real, writer.real)
        self.pitch = self.channels * self.lanes.nbytes  # between the words of a strip
        self.memory = self.b.stack_slot(self.lanes.count * self.pitch, self.lanes.count * 4)

    def put(self, row: str, channels: Sequence[Vector]) -> None:
        for number, channel in enumerate(channels):
            self.b.store(self.at(row, number), channel)

    def at(self, row: str | int, channel: int) -> str:
        first = self.b.advance(self.memory, self.b.scalar("mul", row, self.pitch))
        return self.b.advance(first, channel * self.lanes.nbytes)

    def transposed(self, to: str) -> None:
        """Each column becomes a word of a strip, as it is."""
        with self._channels() as (channel, rows):
            self._to_words(to, channel, Registers(self.b, rows), self.lanes.count)

    def to_strip(self, to: str) -> None:
        """The columns are neighbouring pixels, so several become one word."""
        b, group = self.b, self.lanes.group
        length = self.lanes.count // group
        with self._channels() as (channel, rows):
            held = [
                (b.reinterpret(vector, self.word), tuple(n // group for n in ids[::group]))
                for vector, ids in self._narrowed(rows, group)
            ]
            registers = Registers(b, held)
            if group == 2:  # one shuffle each gathers four rows in every 128 bits
                pairs = [(first, second) for (_, first), (_, second) in zip(held[::2], held[1::2])]
                registers = registers.arranged(
                    [_unzipped(*pair, n) for pair in pairs for n in (0, 1)]
                )
            self._to_words(to, channel, registers, length)

    def to_band(self, to: str, row_pitch: str, channel_pitch: str, transposed: bool) -> None:
        b, count = self.b, self.lanes.count
        steps = (1, count) if transposed else (count, 1)
        lines = [tuple(n * steps[0] + k * steps[1] for k in range(count)) for n in range(count)]
        with self._channels() as (channel, rows):
            registers = Registers(b, self._narrowed(rows, joined := 4 if self.fixed else 1))
            goal = [sum(lines[n : n + joined], ()) for n in range(0, count, joined)]
            if transposed:
                registers = registers.routed(registers.arrangement(), goal)
            registers = Registers(b, [(b.fenced(registers.take(ids)), ids) for ids in goal])
            home = b.advance(to, b.scalar("mul", channel, channel_pitch))
            for number, ids in enumerate(lines):
                b.store(b.advance(home, b.scalar("mul", row_pitch, number)), registers.take(ids))

    @contextmanager
    def _channels(self) -> Iterator[tuple[str, _Held]]:
        b, count = self.b, self.lanes.count
        with b.loop(0, self.channels) as channel:
            first = b.advance(self.memory, b.scalar("mul", channel, self.lanes.nbytes))
            rows = [
                b.load(b.advance(first, n * self.pitch), self.word, count) for n in range(count)
            ]
            yield (
                channel,
                [(row, tuple(range(n * count, (n + 1) * count))) for n, row in enumerate(rows)],
            )

    def _to_words(self, to: str, channel: str, registers: Registers, length: int) -> None:
        b, entries = self.b, self.lanes.count * length
        columns = [tuple(range(column, entries, length)) for column in range(length)]
        home = b.advance(to, b.scalar("mul", channel, self.lanes.nbytes))
        for number, (vector, _) in enumerate(
            registers.routed(registers.arrangement(), columns).held
        ):
            b.store(b.advance(home, number * self.pitch), vector)

    def _narrowed(self, rows: _Held, joined: int) -> _Held:
        """So many rows in each vector, from 0 to 255."""
        b = self.b
        if not self.fixed:
            return rows
        if joined == 1 or not self.is_x86:
            held = []
            for first in range(0, len(rows), joined):
                vectors, ids = zip(*rows[first : first + joined])
                whole = b.joined(vectors, joined * self.lanes.count)
                whole = b.intrinsic(
                    "smin", b.intrinsic("smax", whole, like(whole, 0)), like(whole, 255)
                )
                held.append((b.convert("trunc", whole, f"i{32 // joined}"), sum(ids, ())))
            return held
        to_unsigned, to_signed, to_bytes = _PACKS[8 * self.lanes.nbytes]
        if joined == 4:
            return self._packed(to_bytes, self._packed(to_signed, rows))
        words = self._packed(to_unsigned, rows)
        return [(b.intrinsic("umin", vector, like(vector, 255)), ids) for vector, ids in words]

    def _packed(self, name: str, held: _Held) -> _Held:
        """Two vectors into one, which takes 128 bits of each in turn."""
        packed = []
        for (first, first_ids), (second, second_ids) in zip(held[::2], held[1::2]):
            model, step = Vector("", f"i{first.bits // 2}", 2 * first.lanes), 128 // first.bits
            parts = (
                first_ids[n : n + step] + second_ids[n : n + step]
                for n in range(0, first.lanes, step)
            )
            packed.append((self.b.native(f"x86.{name}", model, first, second), sum(parts, ())))
        return packed


def _unzipped(first: tuple[int, ...], second: tuple[int, ...], odd: int) -> tuple[int, ...]:
    """In each four lanes, every other one of both."""
    parts = ((first[n : n + 4] + second[n : n + 4])[odd::2] for n in range(0, len(first), 4))
    return sum(parts, ())
