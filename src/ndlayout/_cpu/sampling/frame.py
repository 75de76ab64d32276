"""The code that reads one image's record, and its frame's pixels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._dtypes import is_floating
from ..._expr import Expr, Op, walk
from ..._llvm.casts import element_of
from ..._llvm.ir import Builder, Vector
from ..._llvm.operations import compute
from ..._llvm.target import CACHE_LINE, Target
from ..._lower import sampler as word
from ..._lower.sampler import LEAST_WEIGHT, WIDEST_WORD, Sampler
from ..codegen.gathers import gather
from ..codegen.shuffle import Registers

Y, X = range(2)


class Read(NamedTuple):
    """A word that holds some components of a pixel, or of two neighbours."""

    plane: int
    fields: tuple[int, ...]
    nbytes: int
    taps: int


class FrameReader:
    def __init__(
        self, b: Builder, sampler: Sampler, target: Target, record: str, memories: Sequence[str]
    ) -> None:
        self.b, self.sampler, self.target = b, sampler, target
        self.record, self.memories = record, memories
        self.size = sampler.dtype.itemsize

    # The record

    def axis(self, axis: int | str, number: int) -> str:
        first = self.b.scalar("mul", axis, word.AXIS_WORDS)
        return self.b.word(self.record, self.b.scalar("add", first, number))

    def plane(self, plane: int, number: int) -> str:
        return self.b.word(self.record, word.PLANES + plane * word.PLANE_WORDS + number)

    def preload(self) -> None:
        """LLVM would load these again after every store."""
        for plane in range(len(self.sampler.planes)):
            for number in range(word.PLANE_WORDS):
                self.plane(plane, number)
        self._facts(X, 1)

    def number(self, word: int, element: str, lanes: int) -> Vector:
        """One of the float64 words."""
        one = self.b.load(self.b.advance(self.record, 8 * word), "double", 1)
        return self.b.shuffle(self.b.convert("fptrunc", one, element), None, [0] * lanes)

    def real(self, scalar: str, lanes: int) -> Vector:
        one = self.b.convert("sitofp", self.b.splat(scalar, "i64", 1), "double")
        return self.b.shuffle(one, None, [0] * lanes)

    def evaluate(
        self, roots: Sequence[Expr], named: Mapping[Any, Vector], axis: int | str = X
    ) -> list[Vector]:
        lanes = next(iter(named.values())).lanes if named else 1
        inputs, values = {**self._facts(axis, lanes), **named}, dict[Expr, Vector]()
        for node in walk(roots):
            args = [values[arg] for arg in node.args]
            is_input = node.op == Op.LOAD
            values[node] = (
                inputs[node.value] if is_input else compute(self.b, node, args, lanes, self.target)
            )
        return [values[root] for root in roots]

    def weighted(self, values: Vector, weights: Vector) -> Vector:
        b = self.b
        terms = b.op("fmul", values, weights)
        if not is_floating(self.sampler.dtype):  # integers are finite
            return terms
        return b.select(b.compare("oge", b.intrinsic("fabs", weights), LEAST_WEIGHT), terms, 0)

    def coordinate(self, axis: int | str, index: Vector) -> Vector:
        """In the frame, of a float64 index in the region."""
        b, index = self.b, self.b.convert("fptosi", index, "i32")
        sign, first = self.direction(axis)
        first_lanes, signs = (b.splat(n, "i32", index.lanes) for n in (first, sign))
        return b.op("add", first_lanes, b.op("mul", index, signs))

    def direction(self, axis: int | str) -> tuple[str, str]:
        """Which way an axis runs through the frame, and where it starts."""
        b, flipped = self.b, self.axis(axis, word.FLIPPED)
        back = b.scalar("mul", flipped, b.scalar("sub", self.axis(axis, word.EXTENT), 1))
        sign = b.scalar("sub", 1, b.scalar("mul", flipped, 2))
        return sign, b.scalar("add", self.axis(axis, word.ORIGIN), back)

    def _facts(self, axis: int | str, lanes: int) -> dict[str, Vector]:
        return {
            name: self.real(self.axis(self.b.scalar("xor", axis, 1) if other else axis, n), lanes)
            for name, (other, n) in word.FACTS.items()
        }

    # Runs of a row

    def lines(self, y: str) -> list[str]:
        """Where each plane's part of a row starts."""
        b, starts = self.b, []
        for number, plane in enumerate(self.sampler.planes):
            down = b.scalar(
                "mul", b.scalar("lshr", y, plane.shifts[Y]), self.plane(number, word.PITCH)
            )
            start = b.advance(self.memories[plane.memory], self.plane(number, word.START))
            starts.append(b.advance(start, down))
        return starts

    def run(
        self, lines: Sequence[str], x: str, count: int, ahead: tuple[int, int] = (0, 0)
    ) -> list[Vector]:
        """The channels of so many pixels from an even `x` on. Those past the row's end are junk.

        The run that lies `ahead`, in rows and pixels, is prefetched.
        """
        b, size, components = self.b, self.size, list[Vector]()
        for number, (plane, line) in enumerate(zip(self.sampler.planes, lines)):
            step, (down, across) = plane.step or max(plane.fields) + size, plane.shifts
            pointer, nbytes = (
                self._packed(number, line, x, count >> across),
                (count >> across) * step,
            )
            if plane.step and any(ahead):
                rows = b.scalar("mul", self.plane(number, word.PITCH), ahead[Y] >> down)
                later = b.advance(b.advance(pointer, rows), (ahead[X] >> across) * step)
                for offset in range(0, nbytes, CACHE_LINE):
                    self.prefetch(b.advance(later, offset))
            piece, held = min(nbytes & -nbytes, self.target.vector_bytes), []
            for offset in range(0, nbytes, piece):
                vector = b.load(
                    b.advance(pointer, offset), element_of(self.sampler.dtype), piece // size
                )
                held.append((vector, tuple(range(offset, offset + piece, size))))
            for field in plane.fields:
                samples = Registers(b, held).take(tuple(range(field, nbytes, step)))
                components.append(b.shuffle(samples, None, [n >> across for n in range(count)]))
        return self.decoded(components)

    def prefetch(self, pointer: str) -> None:
        hints = (("i32", hint) for hint in "021")  # read, second cache, data
        self.b.do(self.b.call_text("void", "llvm.prefetch.p0", ("ptr", pointer), *hints))

    def _packed(self, number: int, line: str, x: str, count: int) -> str:
        """Where the pixels lie side by side: in the frame, or else in a copy."""
        b, plane, size = self.b, self.sampler.planes[number], self.size
        step, first = plane.step or max(plane.fields) + size, b.scalar("lshr", x, plane.shifts[X])
        own_step = plane.step or self.plane(number, word.STEP)
        pointer = b.advance(line, b.scalar("mul", first, own_step))
        copy, is_copied = b.stack_slot(count * step), "true"
        if plane.step:
            last = b.scalar("sub", self.plane(number, word.END), count * step)
            is_copied = b.pure(
                f"icmp sgt ptr {pointer}, {b.advance(self.memories[plane.memory], last)}"
            )
        else:
            pointer = b.advance(pointer, self.plane(number, word.BIAS))
        with b.when(is_copied, rare=True):
            left = b.scalar("sub", self.plane(number, word.WIDTH), first)
            with b.loop(0, b.scalar("smin", left, count)) as n:
                source = b.advance(pointer, b.scalar("mul", n, own_step))
                to = b.advance(copy, b.scalar("mul", n, step))
                for field in plane.fields:
                    b.store(
                        b.advance(to, field), b.load(b.advance(source, field), f"i{8 * size}", 1)
                    )
        return b.choose(is_copied, copy, pointer, "ptr")

    def decoded(self, components: Sequence[Vector]) -> list[Vector]:
        return self.evaluate(self.sampler.decode, dict(enumerate(components)))

    # Pixels here and there

    def reads(self, pairs: bool) -> list[Read]:
        """A load costs the same whatever it holds, so each takes as much as it can."""
        reads, size, narrow = [], self.size, self.sampler.narrow
        for number, plane in enumerate(self.sampler.planes):
            together = not narrow and max(plane.fields) + size <= WIDEST_WORD
            for fields in [plane.fields] if together else [(field,) for field in plane.fields]:
                span = max(fields) - min(fields) + size
                both = pairs and together and plane.step and span + plane.step <= WIDEST_WORD
                span += plane.step if both and plane.step else 0
                nbytes = size if narrow else 4 if span <= 4 else WIDEST_WORD
                reads.append(Read(number, fields, nbytes, 2 if both else 1))
        return reads

    def across(self, read: Read, xs: Sequence[Vector]) -> tuple[Vector, list[Vector]]:
        """Where in a row the word of these taps starts, and the bit at which each one lies."""
        b, plane, lanes = self.b, self.sampler.planes[read.plane], xs[0].lanes
        bias, step, room = (
            b.splat(self.plane(read.plane, n), "i64", lanes)
            for n in (word.BIAS, word.STEP, word.ROOM)
        )
        places = []
        for x in xs:
            offset = b.convert("zext", b.op("lshr", x, plane.shifts[X]), "i64")
            offset = (
                b.op("mul", offset, plane.step)
                if plane.step
                else b.op("add", b.op("mul", offset, step), bias)
            )
            places.append(b.op("add", offset, min(read.fields)))
        start = b.op("sub", room, read.nbytes)
        for place in places:
            start = b.intrinsic("smin", start, place)
        bits = (b.op("shl", b.op("sub", place, start), 3) for place in places)
        return start, [b.convert("trunc", bit, f"i{8 * read.nbytes}") for bit in bits]

    def down(self, read: Read, y: Vector) -> Vector:
        b, plane = self.b, self.sampler.planes[read.plane]
        row = b.convert("zext", b.op("lshr", y, plane.shifts[Y]), "i64")
        return b.op("mul", row, b.splat(self.plane(read.plane, word.PITCH), "i64", y.lanes))

    def gathered(
        self, read: Read, base: str, offsets: str, bits: Sequence[Vector]
    ) -> list[list[Vector]]:
        """For each tap, its components. `offsets` points to an i64 for each lane."""
        b, lanes = self.b, bits[0].lanes
        words = gather(b, base, Vector(offsets, "i64", lanes), f"i{8 * read.nbytes}")
        taps = []
        for shift in bits:
            pixel, low = b.op("lshr", words, shift), min(read.fields)
            if pixel.bits > 32 and max(read.fields) - low + self.size <= 4:
                pixel = b.shuffle(b.reinterpret(pixel, "i32"), None, range(0, 2 * lanes, 2))
            fields = (b.op("lshr", pixel, 8 * (field - low)) for field in read.fields)
            narrow = (b.convert("trunc", field, f"i{8 * self.size}") for field in fields)
            taps.append([b.convert("bitcast", v, element_of(self.sampler.dtype)) for v in narrow])
        return taps
