"""Schedules a reduction's nest for a GPU. A few threads of one block share each row.

Neighbouring threads take neighbouring vectors, whether those are terms of one row or of several.
"""

import math
from collections.abc import Iterator

from .._expr import gathered, loads, reductions, walk
from .._lower import NoKernel
from .._lower.nest import Nest
from .._symbols import fixed, gcd, maximum, minimum
from .loops import Loops
from .schedule import Problem, Schedule, Strides, ceiling_power, dividing_by, instructions_of
from .spec import SECTOR, VECTOR_BYTES, WARP, Access, Parameter, ReductionSpec

THREADS = 256
MOST_THREADS = 512  # of a block that keeps its rows in registers
MOST_REREADING = 1024  # of one that reads them again, so that few are in the cache at a time
ENOUGH_THREADS, ENOUGH_BLOCKS = 1 << 16, 128  # to hide the memory's latency
LEAST_RUN_BYTES = 64  # that neighbouring threads read together
SHORT_SHARE_BYTES = 32  # of a short row for each thread, lest it do little but exchange totals
LEAST_KEPT_BYTES = 8  # in an access to several nested rows
LEAST_SKEWED = 128  # terms, of which the two ragged vectors are then a small part
ROUND_ELEMENTS = 32  # of one thread; twice as many if it need not keep them
ROUND_BYTES = 128
MOST_WORK = 4800  # roughly the instructions in a round
BRIEF = 1 << 16  # elements that take less time than a launch, and so get one of a few plain kernels
STEPS = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32


def schedules(problem: Problem, nest: Nest) -> Iterator[Schedule]:
    yield _Planner(problem, nest, ENOUGH_BLOCKS).schedule()


def blocks_of(problem: Problem, nest: Nest) -> int:
    return _Planner(problem, nest, 0).blocks


def _power(number: int) -> int:
    """More than a block's threads are all alike."""
    return ceiling_power(number, 2 * MOST_REREADING)


class _Planner:
    """With fewer than `least_blocks`, narrow blocks are preferred to long runs."""

    def __init__(self, problem: Problem, nest: Nest, least_blocks: int) -> None:
        self.outputs, (_, *self.itemsizes), self.alignments = problem
        self.nest, self.least_blocks = nest, least_blocks
        self.is_nested = len(nest.offsets) > len(problem.itemsizes)
        self.is_brief = nest.size <= BRIEF
        self._order_loops()
        self._choose_lanes()
        self._count()
        # Fewer rows for each thread leave it more of their terms, and less to exchange.
        while (
            self.is_nested
            and not self.is_reduced[0]
            and self._most_steps() < self.terms <= 2 * ROUND_ELEMENTS
            and self.lanes * self.widest > LEAST_KEPT_BYTES
        ):
            self.lanes //= 2
            self._count()
        self._share_out()
        self.blocks = -(-self.rows // self.row_threads)

    def _order_loops(self) -> None:
        """That over the shares, along which the order stands still, goes last."""
        offsets, loops, tables = Loops.of(self.nest)
        self.shares = 1 if loops[0].strides[0] else loops[0].extent
        if self.shares > 1:
            loops, tables = loops[1:] + loops[:1], tables[1:] + tables[:1]
        totals = -1 if self.is_nested else 1  # the operand that says where they lie
        self.is_reduced = [not loop.strides[totals] for loop in loops]
        self.loops = Loops(
            offsets[1:],
            [loop._replace(strides=loop.strides[1:]) for loop in loops],
            [None if table is None else table[1:] for table in tables],
        )

    # Vectors

    def _choose_lanes(self) -> None:
        terms = [len(self.outputs) + node.value for node in loads(reductions(self.outputs))]
        sizes = [self.nest.footprint(1 + operand) for operand in terms]
        self.large = [n for n, size in zip(terms, sizes) if size == maximum(*sizes)]
        self.widest = max((self.itemsizes[operand] for operand in self.large), default=1)
        most = min(VECTOR_BYTES // self.widest, 16 if self.is_reduced[0] else 8)
        strides = self.loops.loops[0].strides[: len(self.outputs)] if self.is_nested else ()
        self.stored = max((n for n, stride in zip(self.itemsizes, strides) if stride), default=0)
        most = 1 if self.is_brief else min(most, SECTOR // max(self.stored, 1))
        self.lanes = max((self._width(operand, most) for operand in self.large), default=1)
        self.skewed: int | None = None  # the operand by whose addresses the vectors start
        is_one_run = self.is_reduced[0] and sum(self.is_reduced) == 1 and not gathered(self.outputs)
        if (
            self.lanes < most
            and is_one_run
            and LEAST_SKEWED <= self.loops.loops[0].extent < 1 << 30
        ):
            self.skewed = next((n for n in self.large if self._is_skewed_as(n, n, most)), None)
            self.lanes = self.lanes if self.skewed is None else most

    def _width(self, operand: int, most: int) -> int:
        """How many elements along the fastest loop are always one aligned vector."""
        (fastest, *others), size = self.loops.loops, self.itemsizes[operand]
        if fastest.strides[operand] != 1 or self.loops.tables[0] is not None:
            return 1
        aligned = max((self.alignments[operand] or 0) // size, 1)
        steps = [loop.strides[operand] for loop in others] + self.loops.table_steps(operand)
        return fixed(gcd(most, aligned, fastest.extent, self.loops.offsets[operand], *steps))

    def _is_skewed_as(self, operand: int, model: int, lanes: int) -> bool:
        """Whether each of its rows starts as far into an aligned vector as the model's does."""
        offsets, loops, tables = self.loops
        if loops[0].strides[operand] != 1 or any(table is not None for table in tables):
            return False
        apart = (row[operand] - row[model] for row in (offsets, *(loop.strides for loop in loops)))
        is_aligned = (self.alignments[operand] or 0) >= lanes * self.itemsizes[operand]
        return is_aligned and not any(distance % lanes for distance in apart)

    def _count(self) -> None:
        self.extents = [loop.extent for loop in self.loops.loops]
        self.extents[0] += 0 if self.skewed is None else 2 * (self.lanes - 1)
        self.extents[0] //= self.lanes
        self.rows, self.terms = (
            math.prod(e for e, kind in zip(self.extents, self.is_reduced) if kind == reduced)
            for reduced in (False, True)
        )

    # Threads

    def _most_steps(self, stretch: float = 1) -> int:
        work = sum(map(instructions_of, walk(self.outputs)))
        nbytes = max(sum(self.itemsizes[operand] for operand in self.large), 1)
        nbytes = nbytes if self.is_nested else max(nbytes, 2 * self.widest)
        elements = stretch * ROUND_ELEMENTS * (1 if self.is_nested else 2)
        elements = min(elements, MOST_WORK // work, 2 * ROUND_BYTES // nbytes)
        return max(steps for steps in STEPS if steps == 1 or steps * self.lanes <= elements)

    def _share_out(self) -> None:
        most_steps, terms = self._most_steps(), -(-self.terms // self.shares)
        for_one_round, vector_bytes = (
            _power(-(-terms // most_steps)),
            self.lanes * self.widest,
        )
        # So many neighbours must go along the fastest loop.
        least = min(
            LEAST_RUN_BYTES // vector_bytes, WARP, ceiling_power(self.extents[0] + 1, 2 * WARP) // 2
        )
        if self.is_reduced[0]:
            # The first cache gathers scattered loads, but not stores, so those weigh more.
            nbytes = terms * self.lanes * max(self.widest, 2, 4 * self.stored)
            least = min(least, _power(-(-nbytes // SHORT_SHARE_BYTES)))
            for_one_round, self.beside = max(for_one_round, least), 1
        else:
            self.beside = least if self.is_nested else ceiling_power(self.extents[0], WARP)
        while (
            self.rows < self.least_blocks * self.beside
            and self.beside * vector_bytes > SECTOR
            and self.beside * for_one_round > THREADS
        ):
            self.beside //= 2
        reduced = [loop for loop, kind in zip(self.loops.loops, self.is_reduced) if kind]
        sources = range(len(self.outputs), len(self.itemsizes))
        is_alone = sum(any(loop.strides[n] for loop in reduced) for n in sources) == 1
        if self.is_brief:
            most_steps = min(most_steps, 4)
            wide = ceiling_power(terms, THREADS // self.beside)
            self.term_threads = max(wide, WARP if self.is_reduced[0] and terms > 4 else 1)
        elif not self.is_nested:
            busy = max(_power(-(-ENOUGH_THREADS // self.rows)), WARP if self.is_reduced[0] else 0)
            self.term_threads = min(for_one_round, busy, THREADS // self.beside)
        elif for_one_round * self.beside <= MOST_THREADS:
            self.term_threads = for_one_round
        elif is_alone and terms * self.beside <= MOST_THREADS * (more := self._most_steps(2)):
            self.term_threads, most_steps = MOST_THREADS // self.beside, more
        else:
            self.term_threads = min(for_one_round, MOST_REREADING // self.beside)
            most_steps = self._most_steps(1 if is_alone else 1 / 2)
        wanted = max(self.beside, THREADS // self.term_threads)
        rows = wanted if self.is_brief else ceiling_power(self.rows, wanted)
        self.row_threads = max(rows, WARP // self.term_threads)
        each = -(-terms // self.term_threads)
        self.rounds = -(-each // most_steps)
        self.steps = next(steps for steps in STEPS if steps * self.rounds >= each)

    def _thread_bits(self) -> tuple[bool, ...]:
        """Along the fastest loop, then along those of the other kind, and then the rest."""
        kind = self.is_reduced[0]
        counts = {True: self.term_threads, False: self.row_threads}
        same, other = (counts[reduced].bit_length() - 1 for reduced in (kind, not kind))
        # Shuffles cost less than shared memory.
        together = counts[kind] if kind else max(self.beside, WARP // self.term_threads)
        first = min(same, ceiling_power(self.extents[0], together).bit_length() - 1)
        return (kind,) * first + (not kind,) * other + (kind,) * (same - first)

    # The result

    def _whole_steps(self, padded_terms: int) -> range:
        """Those in which every thread has a whole vector, in every round."""
        if self.is_brief:
            return range(0)
        if self.skewed is None and padded_terms == self.terms:
            return range(self.steps)
        if self.rounds > 1 or self.shares > 1:
            return range(0)
        vectors = self.terms if self.skewed is None else self.loops.loops[0].extent // self.lanes
        surely = max(steps for steps in (0, *STEPS) if steps < self.steps)  # so rows share code
        whole = fixed(minimum(vectors // self.term_threads, surely))
        return range(0 if self.skewed is None else 1, whole)

    def schedule(self) -> Schedule:
        padded_terms = self.rounds * self.steps * self.term_threads * self.shares
        if maximum(self.blocks * self.row_threads, padded_terms) >= 1 << 31:
            raise NoKernel(
                f"{self.nest.size // self.shares} elements are more than one launch can cover"
            )
        strides, accesses, offsets = Strides(self.loops.tables), [], list(self.loops.offsets)
        for operand, size in enumerate(self.itemsizes):
            steps = [loop.strides[operand] for loop in self.loops.loops]
            known, like = strides.add(steps, [False] * len(steps))
            width, alignment = self._width(operand, self.lanes), self.alignments[operand]
            if self.skewed is not None:
                width = self.lanes if self._is_skewed_as(operand, self.skewed, self.lanes) else 1
            alignment = alignment and min(alignment, width * size)
            accesses.append(Access(size, known, like, width, alignment))
        spec = ReductionSpec(
            self.outputs,
            tuple(self.is_reduced),
            tuple(table is not None for table in self.loops.tables),
            tuple(accesses),
            self.lanes,
            self._thread_bits(),
            self.steps,
            self._whole_steps(padded_terms),
            self.skewed,
            is_resident=self.rounds == 1,
            is_shared_out=self.shares > 1,
            is_small=self.loops.is_small(self.itemsizes),
        )
        sizes: dict[Parameter, int] = {
            ("rows",): self.rows,
            ("terms",): self.terms if self.skewed is None else self.loops.loops[0].extent,
            ("rounds",): self.rounds,
            ("shares",): self.shares,
            ("skew",): 0 if self.skewed is None else offsets[self.skewed],
        }
        for number in spec.loops(False)[:-1] + spec.loops(True)[:-1]:
            sizes |= dividing_by(self.extents[number], number)
        for operand in spec.counters:
            sizes["first", operand], offsets[operand] = offsets[operand], 0
        return Schedule.of(spec, self.nest, self.blocks, offsets, strides, sizes)
