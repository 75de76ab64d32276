"""The arithmetic of reductions, on vectors of terms."""

import math
from collections.abc import Sequence
from functools import partial, reduce

from ..._expr import Expr, identity
from ..._llvm.ir import Builder, Vector, pairwise
from ..._llvm.operations import apply, bits_as


def combine(b: Builder, node: Expr, x: Vector, y: Vector) -> Vector:
    assert node.combiner
    if x.is_float and node.combiner in ("maximum", "minimum"):
        # NaN in `x` stays, and NaN in `y` sets every bit. A select would become a masked store.
        better = "ogt" if node.combiner == "maximum" else "olt"
        chosen = b.bits_of(b.select(b.compare(better, y, x), y, x))
        is_nan = b.convert("sext", b.compare("uno", y, y), chosen.element)
        return b.convert("bitcast", b.op("or", chosen, is_nan), x.element)
    return apply(b, node.combiner, node.dtype, x, y)


def tree(b: Builder, node: Expr, terms: Sequence[Vector]) -> Vector:
    return pairwise(partial(combine, b, node), terms)


def neutral(b: Builder, node: Expr, lanes: int) -> Vector:
    return bits_as(b, int.from_bytes(identity(node).tobytes(), "little"), node.dtype, lanes)


def widened_sums(b: Builder, node: Expr, groups: Sequence[Sequence[Vector]]) -> list[Vector]:
    """Each group of float32, pairwise, so that equal terms stay exact. A lane that overflows is
    added in float64. The others are not: their bits must not depend on padding or stale scratch.
    """
    sums = [pairwise(partial(b.op, "fadd"), group) for group in groups]
    shares = [b.convert("fpext", total, "double") for total in sums]
    overflows = [b.compare("uge", b.intrinsic("fabs", total), math.inf) for total in sums]
    flags = [b.reduced("or", lanes) for lanes in overflows]

    def widened_first() -> list[Vector]:
        wide = [tree(b, node, [b.convert("fpext", v, "double") for v in group]) for group in groups]
        return [b.select(*each) for each in zip(overflows, wide, shares)]

    return b.mended(reduce(lambda x, y: b.pure(f"or i1 {x}, {y}"), flags), shares, widened_first)
