"""The weights of Windows, which a kernel works out for the places that it is about to filter.

A *table* has a block for as many places as there are lanes: the word at which each one's window
starts, its length in words, and then each word's weights. A weight in fixed point is cut into
digits as narrow as the pixels, for the CPU's dot products.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from ..._llvm.ir import Builder, Vector, constant, like
from ..._lower import sampler as word
from ..._lower.sampler import FRACTION_BITS, SHORT_WEIGHT, Windows
from ..codegen.shuffle import Registers
from .frame import FrameReader, X, Y
from .schedule import Word
from .writer import Writer

# What a buffer was last filled for, and what came of it. With no BITS, only LARGEST does.
_Fact = IntEnum("_Fact", "AXIS FIRST END BITS LOW HIGH LARGEST", start=0)


class Table(NamedTuple):
    pointer: str
    places: str
    low: str  # the frame's coordinates that its windows cover, from a word's start
    high: str
    bits: str  # in the fraction of a weight in fixed point


class Block(NamedTuple):
    pointer: str
    first: str
    places: str
    most: str  # words in a window
    low: str
    high: str
    bits: str


class Tables:
    """Those of one image."""

    def __init__(self, writer: Writer, windows: Windows) -> None:
        self.b, self.writer, self.windows = writer.b, writer, windows
        self.lanes, self.fixed = writer.lanes, writer.sampler.is_fixed_point
        self.word = "i32" if self.fixed else writer.real
        self.pixel = f"i{32 // self.lanes.group}" if self.fixed else writer.real
        self.short = writer.sampler.has_short_weights
        self.digits = 1 if self.short else -(-(FRACTION_BITS + 2) * self.lanes.group // 32)
        self.facts = {
            buffer: self.b.stack_slot(8 * len(_Fact)) for buffer in (Word.TABLE, Word.OTHER_TABLE)
        }
        self.bits = [self._fraction_bits(axis) for axis in (Y, X)]
        for facts in self.facts.values():
            self.b.write(_at(self.b, facts, _Fact.AXIS), "-1")

    def of(self, axis: str, first: str, end: str, buffer: Word) -> Table:
        """For this range of the tensor. The next band may find it still there."""
        b, facts = self.b, self.facts[buffer]
        bits = b.choose(b.scalar("icmp eq", axis, Y), *self.bits) if self.short else self.bits[X]
        same = [
            b.scalar("icmp eq", b.read(_at(b, facts, fact)), value)
            for fact, value in zip(_Fact, (axis, first, end))
        ]
        with b.unless(b.every(same)):
            self._fill(buffer, axis, first, end, bits)
        low, high = (b.read(_at(b, facts, fact)) for fact in (_Fact.LOW, _Fact.HIGH))
        low = b.scalar("and", low, -max(self.lanes.group, 2))  # as chroma needs
        return Table(self.writer.buffer(buffer), b.scalar("sub", end, first), low, high, bits)

    @contextmanager
    def blocks(self, table: Table) -> Iterator[Block]:
        b, lanes = self.b, self.lanes
        passed = b.counter("0")
        with b.loop(0, table.places, lanes.count) as first:
            pointer = b.advance(table.pointer, offset := b.read(passed))
            # Windows move one way, so the first and the last are the extremes.
            *ends, most = (
                greatest(b, b.load(b.advance(pointer, at), "i32", count))
                for at, count in ((0, 1), (4 * lanes.count - 4, 1), (lanes.nbytes, lanes.count))
            )
            b.write(passed, b.scalar("add", offset, self._block_bytes(b, most)))
            places = b.scalar("smin", b.scalar("sub", table.places, first), lanes.count)
            words = b.scalar("smin", *ends), b.scalar("add", b.scalar("smax", *ends), most)
            low, high = (b.scalar("mul", word, lanes.group) for word in words)
            yield Block(pointer, first, places, most, low, high, table.bits)

    def _block_bytes(self, b: Builder, most: str) -> str:
        vectors = b.scalar("add", b.scalar("mul", most, self.digits), 2)
        return b.scalar("mul", vectors, self.lanes.nbytes)

    def _fraction_bits(self, axis: int) -> str:
        """The largest weight counts even if its place is cropped away."""
        if not self.short:
            return str(FRACTION_BITS)
        b, frame = self.b, self.writer.frame
        first = frame.axis(axis, word.OFFSET)
        self._fill(
            Word.TABLE,
            str(axis),
            first,
            b.scalar("add", first, frame.axis(axis, word.RESIZED)),
            "0",
        )
        largest = b.load(_at(b, self.facts[Word.TABLE], _Fact.LARGEST), "double", 1)
        powers = constant("double", [2.0**n for n in range(1, FRACTION_BITS + 1)])
        scaled = b.op("fmul", b.shuffle(largest, None, [0] * powers.lanes), powers)
        fits = b.convert("zext", b.compare("olt", b.op("fadd", scaled, 0.5), SHORT_WEIGHT), "i64")
        return b.reduced("add", fits)

    def _fill(self, buffer: Word, *facts: str) -> None:
        """All tables call one function, to compile it once."""
        b, writer = self.b, self.writer
        for fact, value in zip(_Fact, facts):
            b.write(_at(b, self.facts[buffer], fact), value)
        pointers = {"%record": writer.record, "%facts": self.facts[buffer]}
        pointers |= {"%table": writer.buffer(buffer), "%weights": writer.buffer(Word.WEIGHTS)}
        b.call_helper(self._filling(), pointers)

    def _filling(self) -> Builder:
        b, lanes, count = Builder(), self.lanes, self.lanes.count
        frame = FrameReader(b, self.writer.sampler, self.writer.target, "%record", [])
        axis, first, end, bits = (b.read(_at(b, "%facts", fact)) for fact in range(_Fact.LOW))
        sign, origin = (b.splat(scalar, "i32", count) for scalar in frame.direction(axis))
        offset, last = (
            b.splat(scalar, "i32", count)
            for scalar in (frame.axis(axis, word.OFFSET), b.scalar("sub", end, 1))
        )
        one = frame.real(b.scalar("shl", 1, bits), count)
        lows, highs = b.variable(like(sign, 2**31 - 1)), b.variable(like(sign, 0))
        largest = b.variable(like(one, 0))
        written, shift = b.counter("0"), lanes.group.bit_length() - 1
        with b.loop(first, end, count) as x:
            place = b.op("sub", b.intrinsic("smin", b.counted(x, count), last), offset)
            place = b.convert("sitofp", place, "double")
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
            most = greatest(b, lengths)

            def weigh(n: str, totals: Sequence[Vector]) -> list[Vector]:
                at = b.op("add", b.op("shl", low, shift), b.splat(n, "i32", count))
                index = b.convert("sitofp", b.op("mul", b.op("sub", at, origin), sign), "double")
                named = {"place": place, "index": index}
                (weight,) = frame.evaluate([self.windows.weight], named, axis)
                inside = b.op("and", b.compare("oge", index, start), b.compare("olt", index, stop))
                weight = b.select(inside, weight, 0)
                b.store(b.advance("%weights", b.scalar("mul", n, 8 * count)), weight)
                return [
                    b.op("fadd", totals[0], weight),
                    *(_larger(b, total, weight) for total in totals[1:]),
                ]

            zeros = [like(place, 0)] * (2 if self.short else 1)
            total, *peak = b.fold(b.scalar("mul", most, lanes.group), zeros, weigh)
            if peak:
                b.put(largest, _larger(b, b.get(largest), b.op("fdiv", peak[0], total)))
            with b.when(b.scalar("icmp ne", bits, 0) if self.short else "true"):
                with b.loop(0, most) as n:
                    raw = b.advance("%weights", b.scalar("mul", n, 8 * lanes.run))
                    weights = [
                        b.op("fdiv", b.load(b.advance(raw, 8 * count * k), "double", count), total)
                        for k in range(lanes.group)
                    ]
                    to = b.advance(block, b.scalar("mul", n, self.digits * lanes.nbytes))
                    for number, vector in enumerate(self._words(b, weights, one), 2):
                        b.store(b.advance(to, number * lanes.nbytes), vector)
                b.write(written, b.scalar("add", done, self._block_bytes(b, most)))
        bounds = b.reduced("smin", b.get(lows)), b.reduced("smax", b.op("add", b.get(highs), 1))
        for fact, bound in zip((_Fact.LOW, _Fact.HIGH), bounds):
            b.write(_at(b, "%facts", fact), b.pure(f"zext i32 {bound} to i64"))
        if self.short:  # floats that are not negative have the order of their bits
            b.write(_at(b, "%facts", _Fact.LARGEST), b.reduced("smax", b.bits_of(b.get(largest))))
        return b

    def _words(self, b: Builder, weights: Sequence[Vector], one: Vector) -> list[Vector]:
        """For each digit, that of all these neighbours in one word."""
        if not self.fixed:
            return [b.convert("fptrunc", weights[0], self.word)]
        bits = 32 // self.lanes.group
        # With half added to each, digits are plain fields. Flipping their top bits takes it off.
        halves = sum(1 << bits * n - 1 for n in range(1, self.digits + 1)) if bits < 32 else 0
        wholes = []
        for weight in weights:
            rounded = b.op(
                "fadd",
                b.op("fmul", weight, one),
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
            registers.take(tuple(tap[lane + digit] for lane in lanes for tap in ids))
            for digit in range(self.digits)
        ]


def greatest(b: Builder, numbers: Vector) -> str:
    return b.pure(f"zext i32 {b.reduced('smax', numbers)} to i64")


def _larger(b: Builder, first: Vector, second: Vector) -> Vector:
    return b.select(b.compare("ogt", first, second), first, second)


def _at(b: Builder, facts: str, fact: int) -> str:
    return b.advance(facts, 8 * fact)
