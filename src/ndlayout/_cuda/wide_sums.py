"""Wide sums with little float64, which most GPUs compute 32 or 64 times slower than float32.

A *run* is the at most 64 terms that a thread has of one row in a round. It is added pairwise in
float32, so errs by at most 6 * 2^-24 of its magnitudes, and only its total is widened. Squares are
measured from the run's own mean, which leaves nothing to cancel. If float32 overflows or
underflows, the run is added again in float64.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from .._dtypes import is_floating
from .._expr import Expr, Op
from .._llvm.casts import cast
from .._llvm.elementary import multiply_add
from .._llvm.ir import Vector, constant

if TYPE_CHECKING:
    from .reduction_kernel import ReductionKernel, Term

_FLOAT32 = np.dtype(np.float32)
_LEAST_SQUARES = 2.0**-80  # from which those that underflow do not count


def _narrow(node: Expr) -> Expr | None:
    """What a float64 was cast from, if that is a narrower float."""
    is_widened = node.op == Op.CAST and is_floating(node.args[0].dtype)
    return node.args[0] if is_widened else None


class Run:
    """`exactly` gives the run's shares of some sums in float64."""

    def __init__(
        self,
        kernel: "ReductionKernel",
        terms: Sequence["Term"],
        lanes: Sequence[int],
        exactly: Callable[[Sequence[Expr]], list[Vector]],
    ) -> None:
        self.kernel, self.b, self.exactly = kernel, kernel.b, exactly
        self.terms, self.lanes = terms, lanes

    def sums(self, nodes: Sequence[Expr]) -> dict[Expr, Vector]:
        """The shares of the wide sums of narrow floats, and of their squared distances."""
        centres: dict[Expr, dict[Expr, Expr | None]] = {}  # by the narrow value, and then by sum
        for node in nodes:
            if node.op == Op.WIDE_SUM and (parts := self._parts(node.args[0])):
                centres.setdefault(parts[0], {})[node] = parts[1]
        shares: dict[Expr, Vector] = {}
        for value, sums in centres.items():
            quick, has_failed = self._quickly(value, list(sums.values()))
            variables = list(map(self.b.variable, quick))
            with self.b.when(self.b.condition(has_failed), rare=True):
                for variable, share in zip(variables, self.exactly(list(sums))):
                    self.b.put(variable, share)
            shares.update(zip(sums, map(self.b.get, variables)))
        return shares

    def _parts(self, term: Expr) -> tuple[Expr, Expr | None] | None:
        if term.op == "square" and term.args[0].op == "subtract":
            wide, centre = term.args[0].args
            value = None if self.kernel.varies[centre] else _narrow(wide)
            return value and (value, centre)
        return (value, None) if (value := _narrow(term)) else None

    def _quickly(self, node: Expr, centres: Sequence[Expr | None]) -> tuple[list[Vector], Vector]:
        b, kernel, wide = self.b, self.kernel, partial(self.b.convert, "fpext", element="double")
        values = [
            [
                cast(b, kernel.value(node, term, n), node.dtype, _FLOAT32, kernel.target)
                for n in self.lanes
            ]
            for term in self.terms
        ]
        total = self._total(values)
        if not any(centres):
            return [wide(total)], self._overflows(total)

        one = constant("float", [1])
        count = self._total([[one] * len(self.lanes) for _ in self.terms])
        mean = b.op("fmul", total, b.op("fdiv", one, b.intrinsic("maxnum", count, one)))
        distances = [[b.op("fsub", x, mean) for x in vector] for vector in values]
        first = self._total(distances)
        second = self._total([[b.op("fmul", x, x) for x in vector] for vector in distances])
        bits = self._total([list(map(b.bits_of, vector)) for vector in distances], "or")
        is_tiny = b.compare("olt", second, _LEAST_SQUARES)
        underflows = b.op("and", is_tiny, b.truth(b.op("shl", bits, 1)))
        shares = []
        for centre in centres:
            if centre is None:
                shares.append(multiply_add(b, wide(count), wide(mean), wide(first)))
                continue
            apart = b.op("fsub", wide(mean), kernel.value(centre, kernel.whole_row, self.lanes[0]))
            across = multiply_add(b, wide(count), apart, wide(b.op("fadd", first, first)))
            shares.append(multiply_add(b, apart, across, wide(second)))
        return shares, b.op("or", self._overflows(second), underflows)

    def _total(self, vectors: Sequence[Sequence[Vector]], op: str = "fadd") -> Vector:
        return self.kernel.masked_total(partial(self.b.op, op), 0, self.terms, vectors)

    def _overflows(self, total: Vector) -> Vector:
        return self.b.compare("uge", self.b.intrinsic("fabs", total), math.inf)
