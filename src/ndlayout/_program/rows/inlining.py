"""On a GPU, a small pass costs a launch. So a later pass computes its values, or makes its check.

x[ids]    check ids; d = ids * stride; x[d]     becomes     x[ids * stride], unless ids are wrong
"""

import math

from ..._dtypes import is_packed
from ..._expr import EXPENSIVE, Expr, Op, anchors, gathered, load, loads, renumbered, rewrite, walk
from ..._layout import Layout
from ..arrays import array_type
from ..program import Pass, Program, View

_MOST_NODES = 32
_GIVEN = "argument", "scalar", "constant"


def inlined(program: Program, checks: bool) -> Program:
    """No `out` may overlap another slot. With `checks`, there must be no `out` at all."""
    passes = list(program.passes)
    for has_checks in (False, True) if checks else (False,):
        for number in reversed(range(len(passes))):
            if bool(passes[number].refusals) == has_checks:
                later = _merged(program, passes[number], passes[number + 1 :])
                passes = passes if later is None else passes[:number] + later
    return Program(program.slots, passes, program.results)


def _merged(program: Program, step: Pass, later: list[Pass]) -> list[Pass] | None:
    """The later passes, if they can do all of its work."""
    count, refusals = len(step.outputs), dict(step.refusals)
    destinations = step.views[:count]
    # A number needs no broadcasting.
    sources = tuple(
        view if (whole := program.slots[view.slot].type).shape else view._replace(type=whole)
        for view in step.views[count:]
    )
    if any(program.slots[view.slot].role not in _GIVEN for view in sources):
        return None
    for number, (output, destination) in enumerate(zip(step.outputs, destinations)):
        arrays = [view for node in loads([output]) if (view := sources[node.value]).type.shape]
        slot, merged = program.slots[destination.slot], None
        is_whole = slot.role == "temporary" and destination.type is slot.type
        if not (is_whole and arrays and all(_is_dense(view.type.layout) for view in arrays)):
            return None
        if number in refusals and len(arrays) == 1:
            merged = _checking(later, output, sources, arrays[0], refusals[number])
        elif number not in refusals and all(a.type.layout == slot.type.layout for a in arrays):
            merged = _computing(later, output, sources, destination.slot)
        if merged is None:
            return None
        later = merged
    return later


def _computing(
    passes: list[Pass], value: Expr, sources: tuple[View, ...], slot: int
) -> list[Pass] | None:
    """Its arrays lie as the temporary does, so the same views suit them."""
    result = []
    for step in passes:
        count, views = len(step.outputs), list(step.views)
        readers = [node for node in loads(step.outputs) if views[count + node.value].slot == slot]
        indexed = gathered(step.outputs) | anchors(step.outputs).keys()
        is_written = any(view.slot == slot for view in views[:count])
        if is_written or not _is_cheap(value) or any(node.value in indexed for node in readers):
            return None
        new = {
            node: _seen_as(value, sources, views[count + node.value], views, count)
            for node in readers
        }
        result.append(_with(step, rewrite(step.outputs, new.get), views) if new else step)
    return result


def _checking(
    passes: list[Pass], worst: Expr, sources: tuple[View, ...], array: View, refusal: object
) -> list[Pass] | None:
    """By the first elementwise pass that reads all of the same array."""
    (total,) = (node for node in walk([worst]) if node.combiner)
    fault = total.args[0]
    for number, step in enumerate(passes if _is_cheap(fault) else ()):
        count, views = len(step.outputs), list(step.views)
        indexed = gathered(step.outputs) | anchors(step.outputs).keys()
        for node in (
            () if any(node.combiner for node in walk(step.outputs)) else loads(step.outputs)
        ):
            view = views[count + node.value]
            is_same = (view.slot, view.start, view.type.nbytes) == (
                array.slot,
                array.start,
                array.type.nbytes,
            )
            if (
                is_same
                and node.value not in indexed
                and _is_dense(view.type.layout)
                and views[0].type.size
            ):
                flag = _seen_as(fault, sources, view._replace(start=0), views, count)
                checked = Expr(Op.UNLESS, node.dtype, node, flag, value=(refusal, worst.dtype))
                outputs = rewrite(step.outputs, {node: checked}.get)
                return [*passes[:number], _with(step, outputs, views), *passes[number + 1 :]]
    return None


def _seen_as(
    value: Expr, sources: tuple[View, ...], model: View, views: list[View], count: int
) -> Expr:
    """With its arrays viewed as `model` views its slot. They are added to a pass's `views`."""
    new = {}
    for node in loads([value]):
        view = sources[node.value]
        if view.type.shape:
            skipped = model.start // model.type.dtype.itemsize * node.dtype.itemsize
            view = View(view.slot, view.start + skipped, array_type(model.type.layout, node.dtype))
        views += [] if view in views[count:] else [view]
        new[node] = load(views.index(view, count) - count, node.dtype)
    return rewrite([value], new.get)[0]


def _with(step: Pass, roots: tuple[Expr, ...], views: list[View]) -> Pass:
    (outputs, used), count = renumbered(roots), len(roots)
    return step._replace(outputs=outputs, views=(*views[:count], *(views[count + n] for n in used)))


def _is_cheap(value: Expr) -> bool:
    nodes = walk([value])
    costly = (node.combiner or node.op in (*EXPENSIVE, Op.INDEX, Op.SAMPLE) for node in nodes)
    packed = (is_packed(node.dtype) for node in nodes)
    return len(nodes) <= _MOST_NODES and not any(costly) and not any(packed)


def _is_dense(layout: Layout) -> bool:
    """Whether it has every element of its span, however often it repeats them."""
    form = layout._form
    if any(axis.start or axis.step != 1 or axis.extent % axis.block for axis in form.axes):
        return False
    dims = sorted(
        (dim.stride, dim.extent) for dim in form.physical_axes() if dim.stride and dim.extent > 1
    )
    runs = [math.prod(extent for _, extent in dims[:n]) for n in range(len(dims) + 1)]
    is_padded = any(axis.padded > axis.extent for axis in form.axes)
    return [*(stride for stride, _ in dims), form.span] == runs and not is_padded
