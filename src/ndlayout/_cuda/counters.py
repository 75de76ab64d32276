"""`argmax` and its kin count with tables of evenly spaced numbers. A GPU computes those instead.

Loading them would cost more than loading the terms, and their two digits would cut a row in pieces.
"""

from collections.abc import Mapping

import numpy as np

from .._dtypes import NDArray
from .._expr import Expr, Op, constant, load, renumbered, rewrite
from .._layout import Layout
from .._layout.errors import Shape
from .._layout.layout import strided
from .._lower.launches import PHASE_TABLE, Place, Step

Ramp = tuple[int, int]  # its first number, and its step


def ramp_of(table: NDArray) -> Ramp | None:
    if table.ndim != 1 or table.dtype not in ("i4", "i8") or not table.size:
        return None
    steps = np.diff(table)
    return None if (steps != steps[:1]).any() else (int(table[0]), int(steps[:1].sum()))


def counted(step: Step, shape: Shape, ramps: Mapping[int, Ramp]) -> Step:
    """Each sum of ramps that is linear becomes an "offset" in a layout that has no memory."""
    count, layouts, places = len(step.outputs), list(step.layouts), list(step.places)

    def parts(node: Expr) -> list[int] | None:
        if node.op == "add":
            first, second = map(parts, node.args)
            return first and second and first + second
        is_ramp = node.op == Op.LOAD and places[count + node.value].slot in ramps
        return [count + node.value] if is_ramp else None

    def counter(node: Expr) -> Expr | None:
        if not (operands := parts(node)):
            return None
        terms = []
        for number in operands:
            first, by = ramps[places[number].slot or 0]
            skipped = places[number].start // node.dtype.itemsize
            terms.append((first + by * skipped, by, layouts[number].broadcast_to(shape)))
        if (line := _line(terms, shape)) is None:
            return None
        first, strides = line
        sign = -1 if min(strides, default=0) < 0 else 1
        if any(sign * stride < 0 for stride in strides):
            return None
        layouts.append(strided(shape, tuple(sign * stride for stride in strides), 0))
        places.append(Place(PHASE_TABLE, 0, 0))
        offset = Expr(Op.OFFSET, node.dtype, load(len(places) - 1 - count, node.dtype))
        return Expr(
            "add" if sign > 0 else "subtract", node.dtype, constant(first, node.dtype), offset
        )

    outputs = rewrite(step.outputs, counter)
    return step if outputs == step.outputs else only_used(step, outputs, layouts, places)


def only_used(
    step: Step, roots: tuple[Expr, ...], layouts: list[Layout], places: list[Place]
) -> Step:
    """The step with these outputs, and those of these operands that they need."""
    outputs, sources = renumbered(roots)
    used = [*range(len(outputs)), *(len(outputs) + number for number in sources)]
    kept = tuple(layouts[n] for n in used), tuple(places[n] for n in used)
    return Step(step.number, outputs, *kept, step.scratch)


def _line(terms: list[tuple[int, int, Layout]], shape: Shape) -> tuple[int, list[int]] | None:
    """The sum's first value and its step along each axis, if all its digits keep to that."""
    forms, strides = [(by, layout._form) for _, by, layout in terms], []
    for number, extent in enumerate(shape):
        axes = [(by, form.axes[number]) for by, form in forms]
        weights = sorted({1, *(digit.weight for _, axis in axes for digit in axis.digits)})
        moves = [sum(by * axis.offset(weight) for by, axis in axes) for weight in weights]
        nests = all(heavy % light == 0 for light, heavy in zip(weights, weights[1:]))  # noqa: RUF007
        if not nests or any(axis.start or axis.step != 1 for _, axis in axes):
            return None
        if any(
            move != weight * moves[0] for move, weight in zip(moves, weights) if weight < extent
        ):
            return None
        strides.append(moves[0] if extent > 1 else 0)
    return sum(first + by * layout._form.base for first, by, layout in terms), strides
