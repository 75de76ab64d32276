"""What both kinds of nested kernel do: find a group of rows, and compute a phase's nodes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..._expr import Expr, Op
from ..._llvm.casts import as_stored, cast, element_of
from ..._llvm.ir import Builder, Vector
from ..._llvm.operations import compute
from ..._llvm.target import CACHE_LINE, Target
from ..codegen.access import store_past_cache
from ..codegen.combining import combine, tree, widened_sums
from ..cost import instructions
from .spec import (
    GROUP,
    LENGTH,
    OFFSETS,
    PITCH,
    ROOM,
    ROW_VALUE_BYTES,
    NestedSpec,
    Phase,
    needed,
    phases_of,
)

UNROLLED = 4  # terms for each update of a total
_FLOAT32 = np.dtype(np.float32)

Fetch = Callable[[Expr], Vector]  # for a source, a kept node or a value of the row


class Group(NamedTuple):
    starts: list[str]  # in each operand
    rows: str
    before: str  # the rows of its loop that come before it
    left: str  # and all others


class Kernel:
    def __init__(self, spec: NestedSpec, target: Target) -> None:
        self.b, self.spec = Builder(), spec
        self.target = target._replace(memory=target.memory._replace(prefetch_level=2))
        self.plan, self.lanes = phases_of(spec.outputs, spec.along), target.vector_bytes // 4
        self.operands = range(len(spec.itemsizes))
        self.length, self.group, self.pitch = map(self.word, (LENGTH, GROUP, PITCH))
        self.written = [n for n in range(spec.first_source) if spec.along[n]]
        self.total_lanes = spec.across.block if spec.across else self.lanes  # for each row
        # The workspace has the rows' totals, two sets of their values, and what is kept.
        self.value_bytes = self.b.scalar("mul", self.word(ROOM), ROW_VALUE_BYTES)  # of one node
        before = self.b.scalar("mul", self.value_bytes, self.plan.row_words(self.total_lanes))
        self.areas = self.b.advance("%workspace", before)

    def locate(self, task: str, least_rows: int = 1) -> Group:
        """The last group of a loop also takes a rest of less than `least_rows`."""
        b, extent = self.b, self.loop_word(0, 0)
        rounded = b.scalar("add", extent, b.scalar("sub", self.group, least_rows))
        counts = [self.loop_word(n, 0) for n in range(1, self.spec.loops)]
        indices = []
        for count in [b.scalar("udiv", rounded, self.group), *counts][:-1]:
            indices.append(b.scalar("urem", task, count))
            task = b.scalar("udiv", task, count)
        first, *outer = *indices, task
        first = b.scalar("mul", first, self.group)
        starts = []
        for n in self.operands:
            start = b.advance(b.word("%operands", 2 * n, "ptr"), self.word(OFFSETS + n))
            for loop, index in enumerate([first, *outer]):
                start = b.advance(start, b.scalar("mul", index, self.loop_word(loop, 1 + n)))
            starts.append(start)
        left = b.scalar("sub", extent, first)
        is_last = b.scalar("icmp slt", left, b.scalar("add", self.group, least_rows))
        return Group(starts, b.choose(is_last, left, self.group), first, left)

    def evaluate(self, phase: Phase, lanes: int, fetch: Fetch) -> dict[Expr, Vector]:
        values = {node: self.input(node, lanes, fetch) for node in self.inputs(phase)}
        for node in self.nodes(phase):
            if node.op == Op.LOAD:
                values[node] = fetch(node)
            else:
                args = [values[arg] for arg in node.args]
                values[node] = compute(self.b, node, args, lanes, self.target)
        return values

    def terms(self, phase: Phase, values: dict[Expr, Vector], count: int) -> list[list[Vector]]:
        """For each total, cut into so many vectors."""
        terms = [values[root] for root in phase.roots]
        if phase.adds_narrowly:
            pairs = zip(terms, phase.roots)
            terms = [cast(self.b, term, root.dtype, _FLOAT32, self.target) for term, root in pairs]
        return [self.parts(term, count) for term in terms]

    def parts(self, vector: Vector, count: int) -> list[Vector]:
        lanes = vector.lanes // count
        firsts = range(0, vector.lanes, lanes)
        return [self.b.shuffle(vector, None, range(first, first + lanes)) for first in firsts]

    def share(self, phase: Phase, total: Expr, terms: Sequence[Vector]) -> Vector:
        if not phase.adds_narrowly:
            return tree(self.b, total, terms)
        if len(terms) == 1:
            return self.b.convert("fpext", terms[0], "double")
        return widened_sums(self.b, total, [terms])[0]

    def total(self, node: Expr, row: str) -> str:
        """Where a row's total waits to be folded."""
        b, lanes = self.b, self.total_lanes
        before = b.scalar("mul", self.value_bytes, lanes * self.plan.totals.index(node))
        start = b.advance("%workspace", before)
        return b.advance(start, b.scalar("mul", row, lanes * node.dtype.itemsize))

    def home(self, node: Expr, row: str, turn: str = "0") -> str:
        """Where a value of a row is, in one of the two sets."""
        b, of_row = self.b, list(self.plan.of_row)
        before = self.total_lanes * len(self.plan.totals) + of_row.index(node)
        nodes = b.scalar("add", b.scalar("mul", turn, len(of_row)), before)
        start = b.advance("%workspace", b.scalar("mul", self.value_bytes, nodes))
        return b.advance(start, b.scalar("mul", row, node.dtype.itemsize))

    def finish(self, level: int, row: str, rows: int, fetch: Fetch, turn: str = "0") -> None:
        """Computes and stores the values of `rows` rows that are known after `level` phases."""
        b, of_row, values = self.b, self.plan.of_row, dict[Expr, Vector]()
        for node in [node for node in of_row if of_row[node] == level and node.args]:
            if node.combiner:
                lanes = b.load(
                    self.total(node, row), element_of(node.dtype), rows * self.total_lanes
                )
                values[node] = self._folded(node, lanes, rows)
            else:
                args = [values.get(arg) or self.input(arg, rows, fetch) for arg in node.args]
                values[node] = compute(b, node, args, rows, self.target)
            b.store(self.home(node, row, turn), as_stored(b, values[node], node.dtype))

    def row_outputs(self, level: int) -> list[tuple[int, Expr]]:
        outputs, of_row = enumerate(self.spec.outputs), self.plan.of_row
        return [(n, node) for n, node in outputs if n not in self.written and of_row[node] == level]

    def stream(self, address: str, vector: Vector) -> None:
        lines = max(vector.lanes * vector.bits // 8 // CACHE_LINE, 1)
        for number, line in enumerate(self.parts(vector, lines)):
            store_past_cache(self.b, line, self.b.advance(address, number * CACHE_LINE))

    def nodes(self, phase: Phase) -> list[Expr]:
        earlier = self.plan.phases[: self.plan.phases.index(phase)]
        return needed(phase.roots, {*self.plan.of_row, *(n for p in earlier for n in p.kept)})

    def inputs(self, phase: Phase) -> list[Expr]:
        """What its nodes take from elsewhere."""
        nodes = self.nodes(phase)
        used = dict.fromkeys([*phase.roots, *(arg for node in nodes for arg in node.args)])
        return [node for node in used if node not in nodes]

    def work(self, phase: Phase) -> int:
        return sum(map(instructions, self.nodes(phase)))

    def loop_word(self, loop: int, number: int) -> str:
        return self.word(OFFSETS + len(self.operands) + loop * (1 + len(self.operands)) + number)

    def word(self, index: int) -> str:
        return self.b.word("%parameters", index)

    def input(self, node: Expr, lanes: int, fetch: Fetch) -> Vector:
        return compute(self.b, node, [], lanes, self.target) if node.op == Op.CONST else fetch(node)

    def _folded(self, total: Expr, vector: Vector, rows: int) -> Vector:
        """One lane for each of so many equal runs of lanes."""
        b = self.b
        while (half := vector.lanes // rows // 2) > 0:
            lower = [2 * half * row + lane for row in range(rows) for lane in range(half)]
            halves = (b.shuffle(vector, None, [n + shift for n in lower]) for shift in (0, half))
            vector = combine(b, total, *halves)
        return vector
