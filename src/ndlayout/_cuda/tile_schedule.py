"""Schedules a nest for a GPU. Each thread block takes one tile, a box of the nest's loops.

The tile grows until every large operand has long runs in it. Neighbouring threads take neighbouring
vectors of the destination. A source that lies in another order is first copied into shared memory,
by neighbouring threads too, so that global accesses are coalesced on both sides.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

from .._expr import Expr, Op, loads, walk
from .._lower.nest import Loop, Nest
from .._symbols import fixed, gcd, minimum
from .loops import Loops
from .schedule import Problem, Schedule, Strides, ceiling_power, dividing_by, instructions_of
from .spec import SECTOR, VECTOR_BYTES, WARP, Access, Dim, Parameter, TileSpec

TILE_BYTES = 16 << 10  # of the widest operand: enough loads in flight to hide their latency
STAGED_BYTES = 24 << 10  # of the 48 KiB that every GPU gives a block; the rest is for skewing
MOST_STAGED = 8
MOST_REPEATS = 16  # of a staged element, as of the word that holds several codes
MOST_THREADS = 256
MOST_STEPS = 8  # accesses of one thread to one operand
CACHED_ELEMENTS = 256  # a source with fewer stays in the first cache, however it is read
LONGEST_WHOLE = 256  # a longer extent is never built into a kernel
LEAST_TO_SPLIT = 1 << 16  # elements for which a second launch pays
LONG_EXPRESSION = 24  # nodes in each lane, from which a thread takes fewer to spare its registers
MOST_UNROLLED = 2000  # roughly instructions
MOST_PRELOADED = 64  # registers


def schedules(problem: Problem, nest: Nest) -> Iterator[Schedule]:
    """A last few elements that would rule out vectors get a kernel of their own."""
    tiler = _Tiler(problem, nest)
    if not tiler.uneven or nest.size < LEAST_TO_SPLIT:
        yield tiler.schedule()
        return
    loop, grain = tiler.uneven[0]
    rest = nest._replace(loops=tuple(other for other in nest.loops if other is not loop))
    even = loop.extent // grain * grain
    for first, count in (0, even), (even, loop.extent - even):
        part = Nest(tuple(first * stride for stride in loop.strides), (Loop(count, loop.strides),))
        yield from schedules(problem, rest.times(part).normalized())


class _Tiler:
    def __init__(self, problem: Problem, nest: Nest) -> None:
        self.outputs, self.itemsizes, self.alignments = problem
        self.nest, self.operands = nest, range(len(nest.offsets))
        self.offsets, self.loops, self.tables = self.flat = Loops.of(nest)
        self.strides = [
            [
                loop.strides[n] if self._extent(n, loop) > 1 or not loop.padding else 0
                for loop in self.loops
            ]
            for n in self.operands
        ]
        # For each anchor, the sources of its displacements.
        self.movers: dict[int, list[int]] = {}
        for node in (node for node in walk(self.outputs) if node.op == Op.INDEX):
            anchor, *sources = (
                len(self.outputs) + n.value for n in (node.args[1], *loads(node.args[2:]))
            )
            self.movers.setdefault(anchor, []).extend(sources)
        roles = [self._role(operand) for operand in self.operands]
        transposed = [operand for operand, role in enumerate(roles) if role == "transposed"]
        self.staged = transposed[:MOST_STAGED]
        self.light = [operand for operand, role in enumerate(roles) if role == "light"]
        self.direct = [
            n for n, role in enumerate(roles) if role and n not in self.staged + self.light
        ]

        # What is broadcast takes less than its item size for each element.
        weights = [fixed(-(-self._bytes(n) // nest.size)) for n in self.operands]
        room = TILE_BYTES // max(weights[n] for n in self.direct + self.staged)
        if self.staged:
            room = min(room, STAGED_BYTES // sum(weights[n] for n in self.staged))
        while (vectors := self._tile(room)) > MOST_STEPS * MOST_THREADS:
            room //= 2
        steps = -(-vectors // MOST_THREADS)
        self.threads = -(-vectors // (steps * WARP)) * WARP

    def _extent(self, operand: int, loop: Loop) -> int:
        return loop.extent if operand < len(self.outputs) else loop.valid

    def _bytes(self, operand: int) -> int:
        return self.nest.footprint(operand) * self.itemsizes[operand]

    def _role(self, operand: int) -> str | None:
        """None for a source that is broadcast or small, which each thread just reads. So it does a
        "light" one, whose short runs cost little beside the destination.
        """
        if operand < len(self.outputs):
            return "direct"
        steps, lead = self.strides[operand], self.strides[0]
        if operand in self.movers:
            return None
        moving = [number for number, stride in enumerate(steps) if stride]
        if (
            not self.alignments[operand]
            or self.nest.footprint(operand) < CACHED_ELEMENTS
            or not moving
        ):
            return None
        if (repeats := math.prod(loop.extent for loop in self.loops[: moving[0]])) > 1:
            return None if repeats >= WARP or steps[moving[0]] == 1 else "transposed"
        is_light = steps[0] == 1 and 2 * self._bytes(operand) <= self._bytes(0)
        if is_light and self.loops[0].valid * self.itemsizes[operand] >= VECTOR_BYTES:
            return "light"
        alike = itertools.takewhile(lambda number: steps[number] == lead[number], range(len(steps)))
        run = math.prod(self.loops[number].valid for number in alike) * self.itemsizes[operand]
        return "direct" if run >= SECTOR or steps == lead else "transposed"

    # The tile

    def _tile(self, room: int) -> int:
        """Chooses one of at most so many elements. Gives the most vectors of any operand in it."""
        self.sizes = [fixed(loop.extent) if loop.padding else 1 for loop in self.loops]
        for number, loop in enumerate(self.loops):  # so that what is staged is fetched only once
            is_repeated = any(not self.strides[operand][number] for operand in self.staged)
            if is_repeated and math.prod(self.sizes) * loop.extent <= min(MOST_REPEATS, room):
                self.sizes[number] = fixed(loop.extent)
        for doublings, operand in itertools.product(
            range(11), self.direct + self.staged + self.light
        ):
            grown = self._grown(operand, (VECTOR_BYTES << doublings) // self.itemsizes[operand])
            if math.prod(grown) <= room:
                self.sizes = grown

        self.uneven: list[tuple[Loop, int]] = []  # loops that a vector's steps do not divide
        tiled = [number for number, size in enumerate(self.sizes) if size > 1]
        most = VECTOR_BYTES // max(self.itemsizes[n] for n in self.direct)
        if len(self._lane_nodes(most)) > LONG_EXPRESSION:
            most = min(most, 4)
        self.lanes = min(self._width(operand, tiled, most) for operand in self.direct)
        self.widths = {n: self._width(n, self._staged_order(n), VECTOR_BYTES) for n in self.staged}
        counts = [math.prod(self.sizes) // self.lanes]
        for operand in self.staged:
            held = (self._size(operand, number) for number in self._staged_order(operand))
            counts.append(math.prod(held) // self.widths[operand])
        worth_a_split = list(self.uneven)
        self.repeats = dict.fromkeys(self.operands, 1)
        for operand in set(self.operands) - set(self.staged):
            order, size = tiled, self.sizes[0]
            is_still = not self.strides[operand][0] and operand not in self.movers
            if is_still and self._is_whole(0) and not (self.lanes % size or self.loops[0].padding):
                order, self.repeats[operand] = [number for number in tiled if number], size
            self.widths[operand] = self._width(operand, order, self.lanes // self.repeats[operand])
        self.uneven = worth_a_split
        return max(counts)

    def _lane_nodes(self, lanes: int) -> set[Expr]:
        """Those that differ between so many neighbouring elements."""
        spanned = [n for n in range(len(self.loops)) if math.prod(self.sizes[:n]) < lanes]
        nodes = set[Expr]()
        for node in walk(self.outputs):
            strides = self.strides[len(self.outputs) + node.value] if node.op == Op.LOAD else None
            if any(strides[n] for n in spanned) if strides else nodes.intersection(node.args):
                nodes.add(node)
        return nodes

    def _unrolls(self) -> bool:
        steps, each = (
            -(-math.prod(self.sizes) // (self.lanes * self.threads)),
            self._lane_nodes(self.lanes),
        )
        work = sum(
            instructions_of(node) * (self.lanes if node in each else 1)
            for node in walk(self.outputs)
        )
        registers = 0
        for node in loads(self.outputs):
            operand = len(self.outputs) + node.value
            if operand not in self.staged and self.nest.footprint(operand) >= CACHED_ELEMENTS:
                width = self.widths[operand]
                accesses = self.lanes // (width * self.repeats[operand]) if node in each else 1
                registers += accesses * -(-width * self.itemsizes[operand] // 4)
        fits = work * steps <= MOST_UNROLLED and registers * steps <= MOST_PRELOADED
        return fits and registers > 0 and not self.movers

    def _chain(self, operand: int) -> list[int]:
        """The loops along which it moves, from the fastest."""
        steps = self.strides[operand]
        return sorted((n for n, stride in enumerate(steps) if stride), key=lambda n: abs(steps[n]))

    def _grown(self, operand: int, wanted: int) -> list[int]:
        """The sizes that would hold so many elements in a row of this operand's own order."""
        sizes, steps, chain = list(self.sizes), self.strides[operand], self._chain(operand)
        for number, following in itertools.zip_longest(chain, chain[1:]):
            loop, extent = self.loops[number], self.loops[number].extent
            if wanted <= 1:
                break
            # An exact fit lets vectors run on into the next loop, and leaves no thread idle.
            span = abs(steps[number]) * self._extent(operand, loop)
            longest = (
                0 if following is None else LONGEST_WHOLE if abs(steps[following]) == span else WARP
            )
            if extent <= min(2 * wanted, longest) or self._is_whole(number):
                sizes[number] = extent = fixed(extent)
            else:
                needed = minimum(wanted, extent) if len(self.loops) > 1 else wanted
                sizes[number] = max(sizes[number], ceiling_power(needed, 2 * wanted))
            if sizes[number] < extent:
                break
            wanted = fixed(-(-wanted // self._extent(operand, loop)))
        return sizes

    def _is_whole(self, number: int) -> bool:
        loop = self.loops[number]
        fits = self.sizes[number] == loop.extent <= LONGEST_WHOLE
        return fits and (len(self.loops) > 1 or loop.padding > 0)

    def _size(self, operand: int, number: int) -> int:
        loop = self.loops[number]
        return fixed(self._extent(operand, loop)) if loop.padding else self.sizes[number]

    def _staged_order(self, operand: int) -> list[int]:
        chain = self._chain(operand) if operand in self.staged else []
        return [number for number in chain if self.sizes[number] > 1]

    def _flipped(self, operand: int) -> list[int]:
        steps = self.strides[operand]
        return [n for n in self._staged_order(operand) if steps[n] < 0 and self._is_whole(n)]

    def _forwards(self, operand: int) -> tuple[int, list[int]]:
        """Its offset and strides, where it reads the flipped loops from their lowest address."""
        offset, steps = self.offsets[operand], list(self.strides[operand])
        for number in self._flipped(operand):
            offset, steps[number] = (
                offset + steps[number] * (self.loops[number].valid - 1),
                -steps[number],
            )
        return offset, steps

    def _width(self, operand: int, order: Sequence[int], most: int) -> int:
        """How many elements, taken along these loops, are always one aligned vector."""
        (offset, others), itemsize = self._forwards(operand), self.itemsizes[operand]
        run, ragged = 1, None
        for number in order:
            if others[number] != run or self.tables[number] is not None:
                break
            if any(self.strides[source][number] for source in self.movers.get(operand, ())):
                break
            others[number], size = 0, self._size(operand, number)
            if not self._is_whole(number):
                ragged = self.loops[number], run
            has_holes = size < self.sizes[number] and operand not in self.staged
            run *= math.gcd(size, self.sizes[number]) if has_holes else size
            if ragged or has_holes:
                break
        others += self.flat.table_steps(operand)
        aligned = max((self.alignments[operand] or 0) // itemsize, 1)
        width = fixed(gcd(most, aligned, run, offset, *others))
        if not ragged:
            return width
        loop, inner = ragged
        grain = width // math.gcd(width, inner)
        if loop.extent % grain and loop.extent > WARP * grain:
            self.uneven.append((loop, grain))
        return fixed(gcd(width, loop.extent * inner))

    # The result

    def schedule(self) -> Schedule:
        dims = tuple(
            Dim(size, self._is_whole(number), loop.padding, table is not None)
            for number, (size, loop, table) in enumerate(zip(self.sizes, self.loops, self.tables))
        )
        offsets, steps = zip(*map(self._forwards, self.operands))
        strides, accesses = Strides(self.tables), []
        for operand, row in enumerate(steps):
            # What lies within a step of every long loop is the format's, and not the shape's.
            outer = [abs(stride) for stride, dim in zip(row, dims) if stride and not dim.whole]
            inner = minimum(LONGEST_WHOLE, *outer)
            known, like = strides.add(row, [d.whole and abs(s) < inner for s, d in zip(row, dims)])
            width, itemsize = self.widths[operand], self.itemsizes[operand]
            order, flipped = tuple(self._staged_order(operand)), tuple(self._flipped(operand))
            alignment = self.alignments[operand]
            alignment = alignment and min(alignment, width * itemsize)
            repeats = self.repeats[operand]
            accesses.append(
                Access(itemsize, known, like, width, alignment, order, flipped, repeats)
            )

        blocks, sizes = 1, dict[Parameter, int]()
        for number, (dim, loop) in enumerate(zip(dims, self.loops)):
            tiles = -(-loop.extent // dim.size)
            sizes["extent", number] = loop.extent
            if not dim.whole and not all(later.whole for later in dims[number + 1 :]):
                sizes |= dividing_by(tiles, number)
            blocks *= tiles
        spec = TileSpec(
            self.outputs,
            dims,
            tuple(accesses),
            self.threads,
            self.lanes,
            is_small=self.flat.is_small(self.itemsizes),
            is_even=not sum(loop.extent % dim.size for loop, dim in zip(self.loops, dims)),
            is_unrolled=self._unrolls(),
        )
        return Schedule.of(spec, self.nest, blocks, offsets, strides, sizes)
