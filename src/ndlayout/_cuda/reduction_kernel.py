"""The LLVM IR of a GPU kernel with reductions.

A thread adds up its share of a row's terms, round by round, and then swaps totals with the others
until all have the whole. Reductions whose terms need those totals come next, and the outputs last.
The order is fixed, so the bits are too. A term beyond the row reads the row's first, and is masked.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from .._expr import Expr, Op, identity, reductions, walk
from .._llvm.ir import Vector, pairwise
from .._llvm.operations import bits_as
from .._llvm.target import Target
from . import wide_sums
from .exchange import Exchange, combined
from .kernel import Kernel, part
from .spec import ReductionSpec

_FETCHED_AHEAD = 32  # elements, when writing: more would not leave registers for the row

_Total = tuple[Expr, int]  # a reduction, and the lane of its row


class Term(NamedTuple):
    """A vector of a row's terms."""

    digits: dict[int, str]  # along the reduced loops
    ahead: int  # steps of the one reduced loop that the digits leave out
    masks: Sequence[str]  # for each lane, whether it is in the row
    values: dict[tuple[Expr, int], Vector]  # by node and lane


class ReductionKernel(Kernel[ReductionSpec]):
    def __init__(self, spec: ReductionSpec, target: Target, name: str) -> None:
        super().__init__(spec, target, name)
        b, self.exchange = self.b, Exchange(self)
        first = b.pure(f"mul i32 {self.register('ctaid')}, {self.exchange.row_threads}")
        row = b.pure(f"add i32 {first}, {self.exchange.row}")
        self.row_exists = b.pure(f"icmp ult i32 {row}, {self.parameter('rows', kind='i32')}")
        self.row = self.apart(b.choose(self.row_exists, row, "0", "i32"), spec.loops(False))
        self.whole_row = Term({}, 0, ["true"] * spec.lanes, {})  # for what all its terms share
        self.skew = "0"  # how many lanes of its first vector come before the row
        if spec.skewed is not None:
            start, _ = self._offsets(spec.skewed, self.whole_row, 0)
            start = start if self.integer == "i32" else b.pure(f"trunc i64 {start} to i32")
            start = b.pure(f"add i32 {start}, {self.parameter('skew', kind='i32')}")
            self.skew = b.pure(f"and i32 {start}, {spec.lanes - 1}")
        self.resident: dict[int, Term] = {}
        self.rows_of_lanes = [0 if spec.is_reduced[0] else lane for lane in range(spec.lanes)]
        self.levels: dict[Expr, int] = {}  # how many reductions deep each node is
        self.varies: dict[Expr, bool] = {}  # whether it differs between a row's terms
        for node in walk(spec.outputs):
            level = max((self.levels[arg] for arg in node.args), default=0)
            self.levels[node] = level + 1 if node.combiner else level
            self.varies[node] = not node.combiner and any(self.varies[a] for a in node.args)
            if node.op == Op.LOAD:
                self.varies[node] = self._moves(len(spec.outputs) + node.value)

    def emit(self) -> None:
        spec, nodes = self.spec, reductions(self.spec.outputs)
        for level in sorted({self.levels[node] for node in nodes}):
            self._reduce([node for node in nodes if self.levels[node] == level])
        of_terms = list(filter(self._moves, range(len(spec.outputs))))
        is_first = self.b.pure(f"icmp eq i32 {self.exchange.term}, 0")
        for operand in range(len(spec.outputs)):
            if operand not in of_terms:
                self._write(operand, self.whole_row._replace(masks=[is_first] * spec.lanes))

        def write(terms: Sequence[Term], _round: str, _totals: list[Vector]) -> list[Vector]:
            for number, term in enumerate(terms):
                if not number % (ahead := max(_FETCHED_AHEAD // spec.lanes, 1)):
                    self._fetch([spec.outputs[n] for n in of_terms], terms[number:][:ahead])
                for operand in of_terms:
                    self._write(operand, term)
            return []

        if of_terms:
            self._rounds([spec.outputs[operand] for operand in of_terms], [], write)

    # Where things are

    def _moves(self, operand: int) -> bool:
        strides = self.spec.accesses[operand].strides
        return any(strides[loop] != 0 for loop in self.spec.loops(True))

    def _term(self, step: str, ahead: int = 0, is_whole: bool = False) -> Term:
        """This thread's, at an i32 step and so many more."""
        b, spec, threads = self.b, self.spec, self.exchange.term_threads
        number = b.pure(f"add i32 {b.pure(f'mul i32 {step}, {threads}')}, {self.exchange.term}")
        loops, ahead, masks = spec.loops(True), ahead * threads, ["true"] * spec.lanes
        if is_whole and len(loops) == 1 and not spec.tabulated[loops[0]]:
            return Term({loops[0]: number}, ahead, masks, {})
        number, terms = b.pure(f"add i32 {number}, {ahead}"), self.parameter("terms", kind="i32")
        if is_whole:
            return Term(self.apart(number, loops), 0, masks, {})
        if spec.skewed is None:
            masks = [exists := b.pure(f"icmp ult i32 {number}, {terms}")] * spec.lanes
        else:
            first = b.pure(f"sub i32 {b.pure(f'mul i32 {number}, {spec.lanes}')}, {self.skew}")
            places = (b.pure(f"add i32 {first}, {lane}") for lane in range(spec.lanes))
            masks = [b.pure(f"icmp ult i32 {place}, {terms}") for place in places]
            exists = b.pure(f"icmp slt i32 {first}, {terms}")
        return Term(self.apart(b.choose(exists, number, "0", "i32"), loops), 0, masks, {})

    def _offsets(self, operand: int, term: Term, lane: int) -> list[str]:
        """The first is the same for all of a thread's terms, if it can be."""
        spec, varying, fixed = self.spec, "0", "0"
        for loop, digit in (self.row | term.digits).items():
            if (stride := self.stride(operand, loop)) == 0:
                continue
            index = self.widened(digit)
            if spec.tabulated[loop]:
                varying = self.plus(varying, self.tabulated(operand, loop, index))
                continue
            lanes = spec.lanes if loop == 0 else 1
            index = self.times(index, lanes)
            steps = (term.ahead * lanes if spec.is_reduced[loop] else 0) + (0 if loop else lane)
            if spec.skewed is not None and loop == 0:
                index = self.b.pure(f"sub {self.integer} {index}, {self.widened(self.skew)}")
                has_memory = operand not in spec.counters
                if spec.accesses[operand].width == 1 and term.masks[lane] != "true" and has_memory:
                    index = self.plus(index, str(steps))
                    index, steps = self.b.choose(term.masks[lane], index, "0", self.integer), 0
            varying = self.plus(varying, self.times(index, stride))
            fixed = self.plus(fixed, self.times(str(steps), stride))
        return [varying, fixed]

    # Values

    def value(self, root: Expr, term: Term, lane: int) -> Vector:
        def home(node: Expr) -> tuple[dict[tuple[Expr, int], Vector], tuple[Expr, int]]:
            if self.varies[node]:
                return term.values, (node, lane)
            return self.whole_row.values, (node, self.rows_of_lanes[lane])

        def known(node: Expr) -> Vector:
            values, key = home(node)
            return values[key]

        for node in walk([root], into_reductions=False):
            values, key = home(node)
            if key not in values:
                at = term if self.varies[node] else self.whole_row
                values[key] = self._node(node, list(map(known, node.args)), at, key[1])
        return known(root)

    def _node(self, node: Expr, args: Sequence[Vector], term: Term, lane: int) -> Vector:
        first = len(self.spec.outputs)
        if node.op == Op.LOAD:
            access = self.spec.accesses[operand := first + node.value]
            words = self.words(operand, self._offsets(operand, term, lane - lane % access.width))
            return self.as_value(part(self.b, words, lane % access.width, access.itemsize), node)
        if node.op == Op.OFFSET:
            offset, operand = "0", first + node.args[0].value
            for within in self._offsets(operand, term, lane):
                wide = within if self.integer == "i64" else self.b.pure(f"sext i32 {within} to i64")
                offset = self.b.scalar("add", offset, wide)
            offset = self.b.scalar("add", offset, self.parameter("first", operand))
            return self.b.splat(offset, f"i{8 * node.dtype.itemsize}", 1)
        if node.op == Op.INDEX:
            offsets = self._offsets(anchor := first + node.args[1].value, term, lane)
            return self.as_value(self.gathered(anchor, offsets, args[2], 1), node)
        return self.computed(node, args)

    def _fetch(self, roots: Sequence[Expr], terms: Sequence[Term]) -> None:
        """Before any branch or store, so that all of a round's loads are in flight at once."""
        for node in walk(roots, into_reductions=False):
            for term in terms if node.op == Op.LOAD else ():
                for lane in range(self.spec.lanes):
                    self.value(node, term, lane)

    def _write(self, operand: int, term: Term) -> None:
        root, access = self.spec.outputs[operand], self.spec.accesses[operand]
        lanes = range(self.spec.lanes if access.strides[0] != 0 else 1)
        for lane in lanes[:: access.width]:
            values = [partial(self.value, term=term, lane=lane + n) for n in range(access.width)]
            ends = dict.fromkeys(
                [self.row_exists, term.masks[lane], term.masks[lane + access.width - 1]]
            )
            is_whole = self.b.every([mask for mask in ends if mask != "true"])
            offsets = self._offsets(operand, term, lane)
            self.store(operand, offsets, self.packed(root, values), is_whole)
            if len(ends) > 2:
                with self.b.when(self.b.pure(f"xor i1 {is_whole}, {self.row_exists}"), rare=True):
                    for n, value in enumerate(values):
                        word = self.packed(root, [value])
                        self.store(operand, [*offsets, str(n)], word, term.masks[lane + n])

    # Reducing

    def _rounds(
        self,
        roots: Sequence[Expr],
        totals: list[Vector],
        body: Callable[[Sequence[Term], str, list[Vector]], list[Vector]],
    ) -> list[Vector]:
        """`body` gets each round's terms, its first step and the totals, and gives new totals."""
        b, steps, whole = self.b, range(self.spec.steps), self.spec.whole_steps
        for node in walk(roots, into_reductions=False):
            for lane in () if self.varies[node] else set(self.rows_of_lanes):
                self.value(node, self.whole_row, lane)
        if self.spec.is_resident:
            first = self._first_step("0")
            self.resident = self.resident or {n: self._term(first, n, n in whole) for n in steps}
            return body(list(self.resident.values()), first, totals)

        def one(number: str, totals: list[Vector]) -> list[Vector]:
            first = self._first_step(b.pure(f"trunc i64 {number} to i32"))
            if whole or (self.spec.is_reduced[0] and self.spec.skewed is None):
                return body([self._term(first, n, n in whole) for n in steps], first, totals)
            # A mask for each lane costs as much as its term, so only the row's ends get one.
            variables, is_inner = list(map(b.variable, totals)), self._is_inner(first)
            for is_whole in True, False:
                with b.when(is_inner) if is_whole else b.unless(is_inner):
                    terms = [self._term(first, n, is_whole) for n in steps]
                    for variable, total in zip(variables, body(terms, first, totals)):
                        b.put(variable, total)
            return list(map(b.get, variables))

        return b.fold(self.parameter("rounds"), totals, one)

    def _first_step(self, number: str) -> str:
        """Of this thread's round of that number."""
        b, spec = self.b, self.spec
        if spec.is_shared_out:
            earlier = b.pure(f"mul i32 {number}, {self.parameter('shares', kind='i32')}")
            number = b.pure(f"add i32 {earlier}, {self.row[len(spec.is_reduced) - 1]}")
        return b.pure(f"mul i32 {number}, {spec.steps}")

    def _is_inner(self, first: str) -> str:
        b, is_skewed = self.b, self.spec.skewed is not None
        size = self.exchange.term_threads * (self.spec.lanes if is_skewed else 1)
        end = b.pure(f"mul i32 {b.pure(f'add i32 {first}, {self.spec.steps}')}, {size}")
        ends_within = b.pure(f"icmp ule i32 {end}, {self.parameter('terms', kind='i32')}")
        return (
            b.every([b.pure(f"icmp ne i32 {first}, 0"), ends_within]) if is_skewed else ends_within
        )

    def _reduce(self, nodes: Sequence[Expr]) -> None:
        keys: list[_Total] = [(node, row) for node in nodes for row in set(self.rows_of_lanes)]
        roots = [node.args[0] for node in nodes]

        def add(terms: Sequence[Term], first: str, totals: list[Vector]) -> list[Vector]:
            self._fetch(roots, terms)
            shares = dict(self._shares(nodes, terms, first))
            return [
                combined(self.b, key[0], total, shares[key]) for key, total in zip(keys, totals)
            ]

        totals = self._rounds(roots, [self._identity(node) for node, _ in keys], add)
        totals = self.exchange.shared_by_all([node for node, _ in keys], totals)
        self.whole_row.values.update(zip(keys, totals))

    def _shares(
        self, nodes: Sequence[Expr], terms: Sequence[Term], first: str
    ) -> Iterator[tuple[_Total, Vector]]:
        """What one round adds to each total."""
        for row in set(self.rows_of_lanes):
            lanes = [lane for lane, own_row in enumerate(self.rows_of_lanes) if own_row == row]
            exactly = partial(self._term_by_term, first, lanes)
            run = wide_sums.Run(self, terms, lanes, exactly)
            shares = run.sums(nodes)
            for node in nodes:
                yield (node, row), shares.get(node) or self._share(node, terms, lanes)

    def _share(self, node: Expr, terms: Sequence[Term], lanes: Sequence[int]) -> Vector:
        values = [[self.value(node.args[0], term, lane) for lane in lanes] for term in terms]
        combine = partial(combined, self.b, node)
        return self.masked_total(combine, self._identity(node), terms, values)

    def masked_total(
        self,
        combine: Callable[[Vector, Vector], Vector],
        neutral: Vector | float,
        terms: Sequence[Term],
        values: Sequence[Sequence[Vector]],
    ) -> Vector:
        """Pairwise. `values` has those of each term's lanes that belong to one row."""
        totals = []
        for (_, _, masks, _), vector in zip(terms, values):
            if len(set(masks)) == 1:
                totals.append(self.b.where(masks[0], pairwise(combine, vector), neutral))
            else:
                totals.append(
                    pairwise(combine, [self.b.where(*pair, neutral) for pair in zip(masks, vector)])
                )
        return pairwise(combine, totals)

    def _term_by_term(
        self, first: str, lanes: Sequence[int], nodes: Sequence[Expr]
    ) -> list[Vector]:
        """The same shares by a short loop, which reads its terms again."""

        def add(step: str, totals: list[Vector]) -> list[Vector]:
            self.b.do(r'call void asm sideeffect ".pragma \22nounroll\22;", ""()')
            term = self._term(
                self.b.pure(f"add i32 {first}, {self.b.pure(f'trunc i64 {step} to i32')}")
            )
            return [
                combined(self.b, node, total, self._share(node, [term], lanes))
                for node, total in zip(nodes, totals)
            ]

        return self.b.fold(str(self.spec.steps), list(map(self._identity, nodes)), add)

    def _identity(self, node: Expr) -> Vector:
        return bits_as(self.b, int.from_bytes(identity(node).tobytes(), "little"), node.dtype, 1)
