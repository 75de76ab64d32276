"""Groups the passes that one kernel can do: a reduction, and what follows along its rows."""

import math
from collections.abc import Sequence

from ..._dtypes import is_packed
from ..._expr import Op, gathered, reductions, walk
from ..._layout.errors import Shape
from ..._symbols import maximum
from ..aliasing import Distances
from ..executable import shape_of
from ..program import Pass, Program, Rows, View

# A row is one thread block's. Fewer rows do not keep a GPU busy, unless they are soon done.
_ENOUGH_ROWS, _SHORT_ROW = 128, 1 << 16


def in_nested_rows(program: Program, distances: Distances) -> Program:
    """Their `rows` have no loops, and the temporaries that only they use become locals."""
    passes, slots, first = list(program.passes), list(program.slots), 0
    while first < len(passes):
        end = first + 1
        while end < len(passes) and _may_nest(passes[first : end + 1], distances):
            end += 1
        if end > first + 1:
            passes[first:end] = [step._replace(rows=Rows(first, ())) for step in passes[first:end]]
            elsewhere = {view.slot for step in passes[:first] + passes[end:] for view in step.views}
            for view in _written(passes[first:end]):
                if slots[view.slot].role == "temporary" and view.slot not in elsewhere:
                    slots[view.slot] = slots[view.slot]._replace(role="local")
        first = end
    return Program(slots, passes, program.results)


def _may_nest(passes: Sequence[Pass], distances: Distances) -> bool:
    shape, totals = shape_of(passes[0]), passes[0].views[0].type.shape
    rows, terms = math.prod(totals), math.prod(shape) // maximum(math.prod(totals), 1)
    if not reductions(passes[0].outputs) or terms < 2:
        return False
    if rows < _ENOUGH_ROWS and terms > _SHORT_ROW:
        return False
    for step in passes:
        shapes = shape_of(step), step.views[0].type.shape
        allowed = [(shape, totals)] if reductions(step.outputs) else [(shape,) * 2, (totals,) * 2]
        is_checked = step.refusals or any(node.op == Op.UNLESS for node in walk(step.outputs))
        is_plain = not (is_checked or gathered(step.outputs))
        if (
            shapes not in allowed
            or not is_plain
            or any(is_packed(v.type.dtype) for v in step.views)
        ):
            return False
    written = _written(passes)
    views = [view for step in passes for view in step.views]
    return len({view.slot for view in written}) == len(written) and all(
        _is_same(destination, view, shape, distances) in (True, None)
        for destination in written
        for view in views
    )


def _written(passes: Sequence[Pass]) -> list[View]:
    return [view for step in passes for view in step.views[: len(step.outputs)]]


def _is_same(destination: View, view: View, shape: Shape, distances: Distances) -> bool | None:
    """Whether each element meets only itself, or None if the two share no memory."""
    pairs = dict(distances)
    apart = pairs.get((destination.slot, view.slot), pairs.get((view.slot, destination.slot)))
    if view.slot != destination.slot:
        if apart is None:
            return None
        # A thread may overwrite the terms that it has read, but not what its neighbours read too.
        if apart or destination.type.shape != shape:
            return False
    first, second = (each.type.layout.broadcast_to(shape) for each in (destination, view))
    return (destination.start, destination.type.dtype, first) == (
        view.start,
        view.type.dtype,
        second,
    )
