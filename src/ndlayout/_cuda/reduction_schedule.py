"""Schedules a reduction's nest for a GPU. A few threads of one block share each row.

Neighbouring threads take neighbouring vectors, whether those are terms of one row or of several.
"""

import math
from collections.abc import Iterator, Sequence

from .._expr import EXPENSIVE, loads, reductions, walk
from .._lower import NoKernel
from .._lower.nest import Nest
from .._lower.stage import Stage
from .loops import Loops
from .spec import (
    VECTOR_BYTES,
    WARP,
    Access,
    Parameter,
    ReductionSpec,
    Schedule,
    Strides,
    dividing_by,
)

THREADS = 256
MOST_THREADS = 512  # of a block that is to keep its rows: more would have too few registers each
ENOUGH_THREADS = 1 << 17  # to hide the memory's latency
LEAST_RUN_BYTES = 64  # that neighbouring threads read together
ROUND_ELEMENTS = 32  # of one thread; twice as many if it need not keep them
ROUND_BYTES = 128
MOST_WORK = 2400  # roughly the instructions in a round
STEPS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32


def schedules(nest: Nest, stage: Stage, alignments: Sequence[int | None]) -> Iterator[Schedule]:
    """`alignments` are for the operands after the nest's first, which only gives the order."""
    yield _Rows(nest, stage, alignments).schedule()


def blocks_of(stage: Stage) -> int:
    alignments = [VECTOR_BYTES] * len(stage.operands)
    return sum(_Rows(nest, stage, alignments).blocks for nest in stage.nests)


def _ceiling_power(number: int) -> int:
    return 1 << (number - 1).bit_length()


class _Rows:
    def __init__(self, nest: Nest, stage: Stage, alignments: Sequence[int | None]) -> None:
        self.nest, self.outputs, self.alignments = nest, stage.outputs, alignments
        self.itemsizes, self.operands = stage.itemsizes[1:], range(len(stage.operands) - 1)
        # Where the totals lie: nested rows have an extra operand for that.
        totals = -1 if len(nest.offsets) > len(stage.operands) else 1
        offsets, loops, tables = Loops.of(nest)
        self.is_reduced = [not loop.strides[totals] for loop in loops]
        self.loops = Loops(
            offsets[1:],
            [loop._replace(strides=loop.strides[1:]) for loop in loops],
            [None if table is None else table[1:] for table in tables],
        )
        self.nested = totals == -1
        self._choose_lanes()
        self.extents = [loop.extent for loop in loops]
        self.extents[0] //= self.lanes
        self.rows, self.terms = (
            math.prod(e for e, kind in zip(self.extents, self.is_reduced) if kind == reduced)
            for reduced in (False, True)
        )
        self._share_out()
        self.blocks = -(-self.rows // self.row_threads)

    def _choose_lanes(self) -> None:
        first = len(self.outputs)
        terms = [first + node.value for node in loads(reductions(self.outputs))]
        sizes = [self._footprint(operand) for operand in terms]
        self.large = [n for n, size in zip(terms, sizes) if size == max(sizes)]
        self.widest = max((self.itemsizes[operand] for operand in self.large), default=1)
        most = min(VECTOR_BYTES // self.widest, 16 if self.is_reduced[0] else 8)
        self.lanes = max((self._width(operand, most) for operand in self.large), default=1)

    def _footprint(self, operand: int) -> int:
        return math.prod(loop.extent for loop in self.loops.loops if loop.strides[operand])

    def _width(self, operand: int, most: int) -> int:
        """How many elements along the fastest loop are always one aligned vector."""
        (fastest, *others), size = self.loops.loops, self.itemsizes[operand]
        if fastest.strides[operand] != 1 or self.loops.tables[0] is not None:
            return 1
        aligned = max((self.alignments[operand] or 0) // size, 1)
        steps = [loop.strides[operand] for loop in others] + self.loops.table_steps(operand)
        return math.gcd(most, aligned, fastest.extent, self.loops.offsets[operand], *steps)

    def _most_steps(self) -> int:
        work = sum(40 if node.op in EXPENSIVE else 1 for node in walk(self.outputs))
        nbytes = sum(self.itemsizes[operand] for operand in self.large)
        elements = ROUND_ELEMENTS if self.nested else 2 * ROUND_ELEMENTS
        elements = min(elements, MOST_WORK // work, 2 * ROUND_BYTES // max(nbytes, 2 * self.widest))
        return max(steps for steps in STEPS if steps == 1 or steps * self.lanes <= elements)

    def _share_out(self) -> None:
        most_steps, run = self._most_steps(), self.extents[0]
        for_one_round = _ceiling_power(-(-self.terms // most_steps))
        # So many neighbours must go along the fastest loop.
        least = min(
            LEAST_RUN_BYTES // (self.lanes * self.widest), WARP, _ceiling_power(run + 1) // 2
        )
        if self.is_reduced[0]:
            for_one_round, beside = max(for_one_round, least), 1
        else:
            beside = least if self.nested else min(WARP, _ceiling_power(run))
        if self.nested:  # a row that is read again should still be in the cache
            self.term_threads = min(for_one_round, MOST_THREADS // beside)
        else:
            busy = max(_ceiling_power(-(-ENOUGH_THREADS // self.rows)), WARP * self.is_reduced[0])
            self.term_threads = min(for_one_round, busy, THREADS // beside)
        wanted = max(beside, THREADS // self.term_threads)
        self.row_threads = max(min(wanted, _ceiling_power(self.rows)), WARP // self.term_threads)
        each = -(-self.terms // self.term_threads)
        self.steps = next(steps for steps in STEPS if steps >= min(each, most_steps))
        self.rounds = -(-each // self.steps)

    def _thread_bits(self) -> tuple[bool, ...]:
        """Along the fastest loop, then along those of the other kind, and then the rest."""
        kind = self.is_reduced[0]
        counts = {True: self.term_threads, False: self.row_threads}
        same, other = (counts[reduced].bit_length() - 1 for reduced in (kind, not kind))
        first = min(same, (self.extents[0] - 1).bit_length())
        return (kind,) * first + (not kind,) * other + (kind,) * (same - first)

    def schedule(self) -> Schedule:
        padded_terms = self.rounds * self.steps * self.term_threads
        if max(self.blocks * self.row_threads, padded_terms) >= 1 << 31:
            raise NoKernel(f"{self.nest.size} elements are more than one launch can cover")
        strides, accesses = Strides(self.loops.tables), []
        for operand, size in zip(self.operands, self.itemsizes):
            steps = [loop.strides[operand] for loop in self.loops.loops]
            known, like = strides.add(steps, [False] * len(steps))
            width, alignment = self._width(operand, self.lanes), self.alignments[operand]
            accesses.append(
                Access(size, known, like, width, alignment and min(alignment, width * size))
            )
        spec = ReductionSpec(
            self.outputs,
            tuple(self.is_reduced),
            tuple(table is not None for table in self.loops.tables),
            tuple(accesses),
            self.lanes,
            self._thread_bits(),
            self.steps,
            is_resident=self.rounds == 1,
            is_even=padded_terms == self.terms,
            is_small=self.loops.is_small(self.itemsizes),
        )
        sizes: dict[Parameter, int] = {
            ("rows",): self.rows,
            ("terms",): self.terms,
            ("rounds",): self.rounds,
        }
        for number, extent in enumerate(self.extents):
            sizes |= dividing_by(extent, number)
        return Schedule.of(spec, self.nest, self.blocks, self.loops.offsets, strides, sizes)
