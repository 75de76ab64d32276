"""The candidates for a nest's register tile: the few loops along which whole vectors are moved.

The leading operand's lanes run along its innermost loop. If a source lies another way, the tile
also spans that source's innermost loop, and the kernel transposes it in registers:

    nchw to nhwc         [c: 16] [hw: 16]             a square
    hwc to chw, 3 wide   [c: 3, whole] [hw: 64]       three vectors in, three out
    nChw8c to nChw16c    [8, whole] [2, whole] [hw]   runs of 8 move as one item
    oihw to OIhw16i16o   [o: 16] [hw, i: 16]          short loops chain up to fill a vector

A transposition has several candidates, which differ in their sides and in what they take whole.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._expr import EXPENSIVE, Op, is_narrow_sum, loads, reductions, shared_nodes, walk
from .._llvm.target import CACHE_LINE, Target
from .._lower import NoKernel
from .._lower.nest import Loop, Nest
from .._symbols import fixed, gcd, minimum, peek
from .spec import Dim, KernelSpec

SHORT = 4  # extents and strides up to this become constants of the kernel
TILE_REGISTERS = 16  # larger tiles spill, and compile slowly
SCALAR_ROWS = 8  # elements of a tile that has to be gathered one by one
LONG_RUN = 1024  # bytes: enough for the prefetchers to work, whatever comes next
NARROWEST = 16  # bytes of a row that are worth a load or store of their own
LONG_SUM = 16  # terms for each result


@dataclass
class Chain:
    """A dim of the tile in the making: its loops, innermost first."""

    loops: list[Loop]
    size: int = 1
    whole: bool = False
    runs_in: int = 0  # the operand in which the chain is contiguous

    @property
    def extent(self) -> int:
        return math.prod([loop.extent for loop in self.loops])

    @property
    def padding(self) -> int:
        return sum([loop.padding for loop in self.loops])

    def stride(self, operand: int) -> int | None:
        """None if the chain is not evenly spaced in this operand."""
        pairs = zip(self.loops[1:], self.loops)
        even = len(self.loops) == 1 or all(
            outer.continues(inner, operand) for outer, inner in pairs
        )
        return self.loops[0].strides[operand] if even else None


class Tiling(NamedTuple):
    """A tile, and the loops that move it."""

    chains: Sequence[Chain]
    dims: Sequence[Dim]  # one for each chain
    rest: Sequence[Loop]
    overlaps: bool  # whether it may do some elements twice


def tilings(spec: KernelSpec, nest: Nest, target: Target) -> Iterator[Tiling]:
    tiler = _Tiler(spec, nest, target)
    yield from tiler.tilings()
    wholes = [chain for chain in tiler.chains if chain.whole]
    if tiler.sides and wholes and wholes[-1].extent > SHORT:
        yield from _Tiler(spec, nest, target, wholes[-1].loops[0]).tilings()


def refitted(tiling: Tiling, spec: KernelSpec, model: Nest, nest: Nest, target: Target) -> Tiling:
    """The same tile on a nest whose loops have other extents and strides than the model's."""
    tiler, loops = _Tiler(spec, model, target), dict(zip(model.loops, nest.loops))
    tiler.chains, tiler.overlaps = [], tiling.overlaps
    for chain, dim in zip(tiling.chains, tiling.dims):
        tiler.chains.append(
            new := Chain([loops[n] for n in chain.loops], dim.size, chain.whole, chain.runs_in)
        )
        # Each comparison is a guard. A chain's inner loops go into a table, which must stay short.
        inner = math.prod([loop.extent for loop in new.loops[:-1]])
        if (new.whole and new.extent != new.size) or inner > max(LONG_RUN, peek(inner)):
            raise NoKernel("the tile does not fit")
    return Tiling(tiler.chains, tiler._dims(), [loops[n] for n in tiling.rest], tiling.overlaps)


class _Tiler:
    """Moves loops from `rest` into `chains`. The loop `split` is not taken whole.

    In a reduction, operand 0 only gives the iteration order, and the loops that do not move
    operand 1 are reduced.
    """

    def __init__(
        self, spec: KernelSpec, nest: Nest, target: Target, split: Loop | None = None
    ) -> None:
        self.rest, self.split = list(nest.loops), split
        self.chains: list[Chain] = []
        self.sides: list[tuple[int, ...]] = []  # of a transposition: sizes for the open chains
        self.itemsizes, self.stored, self.target = spec.itemsizes, spec.first_source, target
        self.streams, self.reduces, self.repeatable = (
            spec.streams,
            spec.reduces,
            _repeatable(spec, nest),
        )
        # A long chain of instructions needs four registers of floats to keep a core busy.
        self.is_expensive = any(node.op in EXPENSIVE for node in walk(spec.outputs))
        self.overlaps = self.repeatable and not target.masks_cheaply
        # The results of a long reduction are written so seldom that they get no say.
        terms = nest.size // nest.footprint(1) if spec.reduces else 1
        rare = range(1, self.stored) if terms >= LONG_SUM else ()
        self.operands = [operand for operand in range(len(self.itemsizes)) if operand not in rare]
        # For each operand, how many elements one row of the tile reaches over so far.
        self.windows = [1 for _ in self.itemsizes]
        if shared := [self.stored + node.value for node in loads(shared_nodes(spec.outputs))]:
            self._share(shared)
        self._choose()
        if spec.reduces:
            self.sides.clear()
            self._unroll(terms, _has_quick_steps(spec))

    def tilings(self) -> Iterator[Tiling]:
        open_chains = [chain for chain in self.chains if not chain.whole]
        for sides in self.sides or [()]:
            for chain, size in zip(open_chains, sides):
                chain.size = size
            yield Tiling(self.chains, self._dims(), self.rest, self.overlaps)

    def _dims(self) -> list[Dim]:
        strides = zip(*map(self._constant_strides, range(len(self.itemsizes))))
        return [
            Dim(
                chain.size,
                steps,
                chain.whole,
                self._padding(chain),
                self.is_reduced(chain.loops[0]),
                short=chain.extent < chain.size,
                overlaps=self.overlaps
                and 1 < chain.size <= chain.extent
                and not chain.whole
                and not (self.streams and any(steps[: self.stored])),  # those stores are aligned
            )
            for chain, steps in zip(self.chains, strides)
        ]

    def is_reduced(self, loop: Loop) -> bool:
        return self.reduces and not loop.strides[1]

    def _unroll(self, terms: int, is_quick: bool) -> None:
        """Enlarges a reduction's tile, so that each update of the totals takes in more terms."""
        enough = self.target.vector_bytes  # elements, which fill eight registers of wide totals
        if not any(self.is_reduced(chain.loops[0]) and not chain.whole for chain in self.chains):
            loop = next(filter(self.is_reduced, self.rest), None)
            if loop and self._elements() <= enough:
                self._take(loop).size = SHORT if loop.extent >= SHORT else 2
        for chain in self.chains:  # if one tile has all the terms, no totals need be kept
            few = chain.extent == terms <= 2 * TILE_REGISTERS and _is_power_of_two(terms)
            if (
                few
                and not chain.whole
                and self.is_reduced(chain.loops[0])
                and self._elements() // chain.size <= enough // 4
            ):
                chain.size = fixed(terms)
        for chain in sorted(self.chains, key=lambda chain: not self.is_reduced(chain.loops[0])):
            close = self._adjacent(chain.stride(0) or 0, self.windows[0], 0)
            self._grow(chain, enough if close else SCALAR_ROWS, enough)
            # Quick steps would wait for the update, so they take up to eight registers of terms.
            is_quick_run = is_quick and close and self.is_reduced(chain.loops[0])
            if is_quick_run and chain.extent >= 16 * enough:
                most = enough * (4 if self.itemsizes[0] == 2 and chain.extent >= 32 * enough else 2)
                self._grow(chain, most, most)
            # Folding lanes is a large part of a short sum, and is cheaper for several at once.
            if not self.is_reduced(chain.loops[0]) and terms <= SHORT * enough:
                self._grow(chain, SHORT, SHORT * enough)

    def _grow(self, chain: Chain, most: int, elements: int) -> None:
        most = 0 if chain.whole else minimum(most, chain.extent)
        while 2 * chain.size <= most and self._elements() < elements:
            if chain.size >= 32 and 5 * (-chain.extent % (2 * chain.size)) > chain.extent:
                break  # too many spare lanes
            chain.size *= 2

    def _share(self, shared: Sequence[int]) -> None:
        """Takes in a short loop along which shared values repeat, so they are computed once."""
        for loop in self.rest[1:]:
            if loop.extent <= SHORT and not any(loop.strides[operand] for operand in shared):
                return self._take_whole(loop)
        return None

    def _choose(self) -> None:
        while self.rest:
            along = self.rest[0]
            transposed, across = self._transposed_operand(along)
            if across is None:
                if not (self._packs(along, 0) and len(self.rest) > 1):
                    return self._straight(along)
                self._take_whole(along)
            elif across.continues(along, 0) and self._goes_whole(along, 0, across, transposed):
                self._take_whole(along)
            elif self._follows(along, across, transposed) and self._goes_whole(
                across, transposed, along, 0
            ):
                self._take_whole(across)
            else:
                return self._transposing(along, across, transposed)
        return None

    def _transposed_operand(self, along: Loop) -> tuple[int, Loop | None]:
        """The largest operand whose vectors lie along another loop, and that loop."""
        for operand in sorted(self.operands[1:], key=self._footprint, reverse=True):
            across = self._innermost(operand)
            if across is None or across is along or not along.strides[operand]:
                continue
            if self._adjacent(across.strides[operand], self.windows[operand], operand):
                return operand, across
        return 0, None

    def _straight(self, along: Loop) -> None:
        """All operands run along one loop, or have no direction that would suit them."""
        chain = self._take(along)
        moving = [operand for operand in self.operands if along.strides[operand]]
        close = [o for o in moving if self._adjacent(along.strides[o], self.windows[o], o)]
        wholes = [other.loops[0] for other in self.chains[:-1]]
        interleaves = close == moving and any(
            self.windows[o] != self.windows[0] and all(loop.strides[o] for loop in wholes)
            for o in moving
        )
        self.overlaps |= self.repeatable and interleaves
        chain.size = max((self._filling(o, CACHE_LINE) for o in close), default=1)
        if any(self.windows[operand] == 1 for operand in set(moving) - set(close)):
            chain.size = min(chain.size, SCALAR_ROWS)
        if self.is_expensive and close == moving and chain.extent >= 8 * self.target.vector_bytes:
            while 2 * self._elements() <= self.target.vector_bytes:
                chain.size *= 2
        chain.size = self._narrowed(chain, chain.size)
        if chain.size < chain.extent < 2 * chain.size and close == moving and not self.overlaps:
            chain.size *= 2  # one masked tile, in place of a whole one and a masked one
        while not self._fits(self._elements()) and chain.size > 1:
            chain.size //= 2

        # Treat each short contiguous run as one element, and tile as for a transpose.
        run = chain.extent * self.windows[0] * self.itemsizes[0]
        if run < LONG_RUN and self.rest and len(self.operands) > 1:
            source = max(self.operands[1:], key=self._footprint)
            across, rows = self._innermost(source), self._take(self.rest[0])
            # A sum's tile had better grow along its terms, which then share their totals.
            long_sum = self.is_reduced(along) and chain.extent >= 4 * chain.size
            is_paired = chain.size == chain.extent and rows.extent == 2
            rereads = is_paired and not rows.loops[0].strides[source]  # as for two nibbles
            if across in self.rest and not rereads:
                self._lengthen(rows, self._take(across, source), run)
            narrow = self._elements() * max(self.itemsizes) <= 2 * CACHE_LINE
            if narrow and rows.extent >= SHORT and not long_sum:
                rows.size = SHORT
            elif is_paired and rows.extent == 2 and rows is self.chains[-1]:
                self._unroll_pairs(rows)
        if interleaves:
            self.sides = [(chain.size >> n,) for n in range(2) if chain.size >> n]

    def _unroll_pairs(self, rows: Chain) -> None:
        """Around a run of one tile, loops of two steps would cost more than the work in them."""
        if self.reduces:  # `_unroll` sees to those
            return
        most = TILE_REGISTERS // 2 * self.target.vector_bytes // max(self.itemsizes)
        while not rows.extent % 2 and not rows.padding and 2 * self._elements() <= most:
            rows.size, rows.whole = 2, rows.extent == 2
            if not (rows.whole and self.rest):
                break
            rows = self._take(self.rest[0])

    def _transposing(self, along: Loop, across: Loop, transposed: int) -> None:
        written, read = self._take(along), self._take(across, transposed)
        self._lengthen(written, read, self.windows[0] * self.itemsizes[0])
        self.overlaps = self.repeatable
        scattered = not self._adjacent(along.strides[0], self.windows[0], 0)
        # Items of three lanes do not halve, so each output is merged from all its inputs.
        odd = not _is_power_of_two(math.prod(s.extent - s.padding for s in self.chains[:-2]))
        item = self._elements()
        widths = self._sizes(written, 1 if scattered else 16 if odd else CACHE_LINE)
        heights = self._sizes(read, SHORT if odd else CACHE_LINE)
        fitting = [s for s in itertools.product(widths, heights) if self._fits(item * s[0] * s[1])]
        if self.streams:  # only whole lines can
            line = self._filling(0, CACHE_LINE)
            fitting = [sides for sides in fitting if sides[0] >= line] or fitting
        most = max((w * h for w, h in fitting), default=1)
        self.sides = [(w, h) for w, h in fitting if 2 * w * h >= most] or [(1, 1)]
        written.size, read.size = min(self.sides, key=lambda s: (-s[0] * s[1], max(s)))

    def _sizes(self, chain: Chain, most: int) -> list[int]:
        """From rows of two vectors, or of a line if it streams, down."""
        row = max(2 * self.target.vector_bytes, CACHE_LINE if self.streams else 0)
        largest = self._narrowed(chain, min(self._filling(chain.runs_in, row), most))
        return [largest >> n for n in range(largest.bit_length())]

    def _lengthen(self, written: Chain, read: Chain, item_bytes: int) -> None:
        """Lengthens both chains with the loops that continue them, the shorter run first."""
        growing = [chain for chain in (written, read) if not chain.padding]
        while growing:
            chain = min(growing, key=lambda chain: chain.extent * self.itemsizes[chain.runs_in])
            loop = next((loop for loop in self.rest if self._lengthens(chain, loop, read)), None)
            run = chain.extent * item_bytes * self.itemsizes[chain.runs_in] // self.itemsizes[0]
            if loop is None or run >= LONG_RUN:
                growing = [other for other in growing if other is not chain]
            else:
                self.rest.remove(loop)
                chain.loops.append(loop)

    def _lengthens(self, chain: Chain, loop: Loop, read: Chain) -> bool:
        """Whether `loop` continues the chain, and breaks up no third operand's vectors."""
        last = chain.loops[-1]
        others = [
            operand
            for operand in self.operands
            if operand not in (0, read.runs_in)
            and abs(last.strides[operand]) <= self.windows[operand]
        ]
        return self.is_reduced(loop) == self.is_reduced(last) and all(
            loop.continues(last, operand) for operand in (chain.runs_in, *others)
        )

    def _take(self, loop: Loop, runs_in: int = 0) -> Chain:
        self.rest.remove(loop)
        self.chains.append(Chain([loop], runs_in=runs_in))
        return self.chains[-1]

    def _take_whole(self, loop: Loop) -> None:
        chain = self._take(loop)
        chain.size, chain.whole = fixed(loop.extent), True
        for operand, stride in enumerate(loop.strides):
            if self._adjacent(stride, self.windows[operand], operand):
                self.windows[operand] += abs(fixed(stride)) * (self._reach(chain, operand) - 1)

    def _packs(self, loop: Loop, operand: int) -> bool:
        """Whether several runs of this loop can share one of the operand's vectors."""
        stride = loop.strides[operand]
        return (
            loop is not self.split
            and self._adjacent(stride, self.windows[operand], operand)
            and abs(stride) * loop.extent * self.itemsizes[operand] <= CACHE_LINE
            and self._elements() * loop.extent <= CACHE_LINE
            and (loop.extent <= SHORT or _is_power_of_two(loop.extent))
            and (
                loop.extent <= SHORT
                or loop.extent <= self._filling(operand, self.target.vector_bytes)
            )
        )

    def _goes_whole(self, loop: Loop, operand: int, other: Loop, its_operand: int) -> bool:
        """Whether to take all of a loop in a transposition, so that its runs share vectors.

        Beyond a few indices, that must leave the other operand long enough rows.
        """
        if not self._packs(loop, operand):
            return False
        rows = self._filling(its_operand, self.target.vector_bytes)
        fits = self._elements() * loop.extent * rows * max(self.itemsizes) <= self._most_bytes()
        row_bytes = other.extent * self.windows[its_operand] * self.itemsizes[its_operand]
        return loop.extent <= SHORT or (row_bytes >= NARROWEST and (fits or loop.extent <= 16))

    def _narrowed(self, chain: Chain, size: int) -> int:
        """A power of two, halved until the chain has two tiles that overlap, or one masked one."""
        masked = chain.runs_in and self.itemsizes[chain.runs_in] in self.target.masked_itemsizes
        overlaps = self.overlaps and not masked and not self.target.masks_cheaply
        while size > 1 and (size > chain.extent if overlaps else size >= 2 * chain.extent):
            size //= 2
        return size

    def _most_bytes(self) -> int:
        """Of the widest operand. To stream whole lines of a narrow one, it may spill a little."""
        return (2 if self.streams else 1) * TILE_REGISTERS * self.target.vector_bytes

    def _follows(self, outer: Loop, inner: Loop, operand: int) -> bool:
        window = self.windows[operand] + abs(inner.strides[operand]) * (inner.extent - 1)
        return self._adjacent(outer.strides[operand], window, operand)

    def _adjacent(self, stride: int, window: int, operand: int) -> bool:
        """Whether a loop with this stride extends a row that is `window` long."""
        skips = operand >= self.stored or self.itemsizes[operand] in self.target.masked_itemsizes
        if operand < self.stored and stride < 0:
            return False
        return window <= abs(stride) <= (max(window, SHORT) if skips else window)

    def _constant_strides(self, operand: int) -> list[int | None]:
        strides = [chain.stride(operand) for chain in self.chains]
        constants = [0 if stride == 0 else None for stride in strides]
        window = 1
        for distance, number in sorted((abs(s), n) for n, s in enumerate(strides) if s):
            chain = self.chains[number]
            if chain.size > 1 and self._adjacent(strides[number] or 0, window, operand):
                constants[number] = fixed(strides[number])
                window += fixed(distance) * (self._reach(chain, operand) - 1)
                if not chain.whole:
                    break
        return constants

    def _reach(self, chain: Chain, operand: int) -> int:
        """How many of a chain's indices exist in an operand: sources have no padding."""
        is_source = operand >= self.stored
        return chain.size - (self._padding(chain) or 0) if is_source else chain.size

    def _padding(self, chain: Chain) -> int | None:
        is_known = not chain.padding or (chain.whole and chain.size <= SHORT)
        return fixed(chain.padding) if is_known else None

    def _filling(self, operand: int, nbytes: int) -> int:
        """How many rows as they stand add up to whole vectors."""
        lanes = nbytes // self.itemsizes[operand]
        return lanes // math.gcd(lanes, self.windows[operand])

    def _innermost(self, operand: int) -> Loop | None:
        moving = [loop for loop in self.rest if loop.strides[operand]]
        return min(moving, key=lambda loop: abs(loop.strides[operand]), default=None)

    def _footprint(self, operand: int) -> int:
        extents = [loop.extent for loop in self.rest if loop.strides[operand]]
        return math.prod(extents) * self.itemsizes[operand]

    def _elements(self) -> int:
        return math.prod([chain.size for chain in self.chains])

    def _fits(self, elements: int) -> bool:
        sizes = [self.itemsizes[operand] for operand in self.operands]
        # Streamed rows are whole lines, even where that takes several vectors.
        room = TILE_REGISTERS * max(self.target.vector_bytes, CACHE_LINE if self.streams else 0)
        return elements * min(sizes) <= room and elements * max(sizes) <= self._most_bytes()


def _repeatable(spec: KernelSpec, nest: Nest) -> bool:
    """Whether an element may be done twice: not in a sum, or if it could be done in place."""
    if len(spec.outputs) == 1 and spec.outputs[0].op == Op.LOAD:
        return True
    if spec.reduces:
        return False
    walks = list(zip(spec.itemsizes, *(loop.strides for loop in nest.loops if loop.valid > 1)))
    return not any(walk in walks[spec.first_source :] for walk in walks[: spec.first_source])


def _has_quick_steps(spec: KernelSpec) -> bool:
    totals = reductions(spec.outputs)
    compares = all(n.combiner in ("maximum", "minimum") and not n.args[0].args for n in totals)
    return compares or all(is_narrow_sum(n) and not n.args[0].args[0].args for n in totals)


def _is_power_of_two(value: int) -> bool:
    return gcd(value, 1 << 62) == value
