"""An open batch: the function is compiled for one item, and called for each.

That is right only if no item depends on another. So it is also traced for a prime number of items,
which no other extent is a multiple of, and every pass must take each item to itself.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import _core
from .._array.array import Array
from .._array.assignment import asarray
from .._core import ArrayType
from .._dtypes import size_of
from .._expr import MEMORIES, dots, gathered, samples
from .._layout.axis import Axis
from .._layout.form import assemble
from .._layout.layout import describe, wrap
from .._lower.dot import EXPERTS
from .._program.arrays import array_type
from .._program.program import Program, View

_LEAST_PRIME = 23  # above the lengths of tables that rules make


def refusal(why: str) -> ValueError:
    return ValueError(f"export: the batch cannot be left open, for {why}; leave batch= out")


def chosen(examples: Sequence[Any], batch: Any) -> list[int]:
    """The positions of those whose first axis is the batch."""
    shapes = [x.shape if isinstance(x, Array | np.ndarray) else () for x in examples]
    if batch is True:
        model = max(shapes, key=len, default=())
        batch = [n for n, s in enumerate(shapes) if (len(s), s[:1]) == (len(model), model[:1])]
    positions = list(map(operator.index, batch if np.ndim(batch) else [batch]))
    if not positions or not all(0 <= n < len(shapes) and shapes[n] for n in positions):
        raise ValueError(f"export: batch={batch!r} must name examples that are arrays with an axis")
    return positions


def resized(examples: Sequence[Any], positions: Sequence[int], count: int | None) -> list[Any]:
    """With arrays of so many items, or of a prime number, whose memory is never touched."""
    extents = [n for example in examples for n in getattr(example, "shape", ())]
    primes = (n for n in itertools.count(_LEAST_PRIME) if all(n % k for k in range(2, n)))
    count = count or next(n for n in primes if all(abs(e - n) > 2 and e % n for e in extents if e))
    result = list(examples)
    for position in positions:
        array = asarray(examples[position])
        (first, *others), base = array.layout._form.axes, array.layout._form.base
        step = first.offset(1) - first.offset(0) if first.extent > 1 else array.layout.span
        if first.blocked or step < array.layout[:1].span - array.layout[:1]._form.bounds()[0]:
            raise refusal(f"the items of example {position}, {describe(array.layout)}, are mixed")
        axis = Axis.strided(count, step, first.digits[0].position)
        layout = wrap(assemble(base + first.offset(0), [axis, *others]))
        result[position] = _core.new(array_type(layout, array.dtype), 0)
    return result


def item_bytes(type: ArrayType, count: int) -> int:
    if type.shape[:1] != (count,):
        raise refusal("a result does not have the batch for its first axis")
    first, item = type.layout._form.axes[0], array_type(type.layout[:1], type.dtype)
    step = _advance(first, type)
    if first.blocked or step < item.nbytes or step % 1:
        raise refusal(f"the items of {type.dtype} {describe(type.layout)} are mixed or share bytes")
    return int(step)


def check_items_are_apart(program: Program, steps: Mapping[int, int], count: int) -> None:
    """`steps` has the bytes between the items of the inputs that have any."""
    slots = enumerate(program.slots)
    moves: dict[int, float] = {
        n: steps[at] for n, (role, _, at) in slots if role == "argument" and at in steps
    }
    for outputs, views, refusals, _, _ in program.passes:
        writes, reads = views[: len(outputs)], views[len(outputs) :]
        if refusals and len(refusals) == len(outputs):
            continue
        direct = [view for n, view in enumerate(reads) if n not in gathered(outputs)]
        motions = [_moving(view, count) for view in (*writes, *direct)]
        for node in samples(outputs):  # whose records step from frame to frame
            is_batch = all(reads[arg.value].slot in moves for arg in node.args[MEMORIES:])
            direct = []
            motions = motions[: len(writes)] if is_batch else [None] * len(writes) + motions[:1]
        for node in dots(outputs):  # whose tokens are the items, end to end
            by_token = [node.args[0], *(node.args[-1:] if EXPERTS in node.value.extras else ())]
            actual = [moves.get(reads[arg.value].slot) for arg in node.args]
            expected = [
                _per_item(reads[arg.value], count) if arg in by_token and motions[0] else None
                for arg in node.args
            ]
            if actual != expected or (motions[0] and motions[0][0] != -len(writes[0].type.shape)):
                raise refusal("the function mixes its items, or multiplies by them")
        axes = {axis for axis, _ in filter(None, motions)}
        is_right = all(
            (move and move[1]) == moves.get(view.slot)
            for view, move in zip(direct, motions[len(writes) :])
        )
        if not is_right or len(axes) > 1 or (axes and None in motions[: len(writes)]):
            raise refusal("the function mixes its items, or reshapes that axis")
        for view, move in zip(writes, motions):
            if move and moves.setdefault(view.slot, move[1]) != move[1]:
                raise refusal("the function mixes its items")


def _moving(view: View, count: int) -> tuple[int, float] | None:
    """The axis of the items, counted from the end, and the bytes between them."""
    for number, axis in enumerate(view.type.layout._form.axes, -len(view.type.shape)):
        if axis.extent == count and (step := _advance(axis, view.type)):
            return number, step
    return None


def _per_item(view: View, count: int) -> float:
    first = view.type.layout._form.axes[0]
    return _advance(first, view.type) * first.extent / count


def _advance(axis: Axis, type: ArrayType) -> float:
    return (axis.offset(1) - axis.offset(0)) * size_of(type.dtype)
