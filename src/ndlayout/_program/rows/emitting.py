"""Writes the passes of a group, on the views of its first slab."""

import itertools
import math
from collections.abc import Sequence

from ..._dtypes import size_of
from ..._expr import (
    EXPENSIVE,
    Expr,
    gathered,
    load,
    loads,
    reductions,
    renumbered,
    rewrite,
    walk,
)
from ..._layout.derived import dense_layout, leading
from ..._layout.form import assemble
from ..._layout.layout import wrap
from ..._layout.views import narrow
from ..._llvm.target import Memory
from ..._symbols import maximum, minimum
from ..arrays import array_type, flat_type, placed
from ..executable import shape_of
from ..program import Builder, Pass, Rows, Slot, View, part
from .grouping import (
    Cut,
    Group,
    Loop,
    Window,
    advance,
    axis_of,
    folded,
    largest_bytes,
    moving_views,
    windows_of,
    writes,
)


def emit(builder: Builder, group: Group, memory: Memory) -> None:
    cuts, windows = group.cuts, dict(group.windows)
    if largest_bytes(cuts[0].step) <= math.prod(group.counts) * memory.second_cache // 2:
        cuts = _computed_once(builder, cuts, windows)
    outside = {view.slot for step in (*builder.passes, *group.after) for view in step.views}
    local = {
        slot: window
        for slot, window in windows.items()
        if window and builder.slots[slot].role == "temporary" and slot not in outside
    }
    ends = dict.fromkeys(local, 0)

    # What is left over along a loop is a run of shorter slabs, with rows of its own.
    ragged = [
        any(cut.loops[n].extent % cut.loops[n].length for cut in cuts)
        for n in range(len(group.counts))
    ]
    whole = [count - 1 if rest else count for count, rest in zip(group.counts, ragged)]
    for lasts in itertools.product(*([False, True] if rest else [False] for rest in ragged)):
        counts = [1 if last else count for count, last in zip(whole, lasts)]
        rows = Rows(len(builder.passes), tuple(counts))
        for step, loops in cuts:
            moving, views = moving_views(step), []
            for view in step.views:
                slab = _slab(view, loops, lasts, local.get(view.slot)) if view in moving else view
                if view.slot in local:
                    ends[view.slot] = maximum(ends[view.slot], slab.start + slab.type.nbytes)
                views.append(slab)
            builder.passes.append(step._replace(views=tuple(views), rows=rows))
    for slot, end in ends.items():
        builder.slots[slot] = Slot("local", flat_type(end))
    for step, loops in cuts:
        for view, loop in itertools.product(writes(step), loops):
            if builder.slots[view.slot].role in ("result", "out"):
                builder.zero_padding(view, loop.axis % len(view.type.shape))


def _slab(
    view: View, loops: Sequence[Loop], lasts: Sequence[bool], local: Sequence[Window] | None
) -> View:
    """The first slab, or along some loops the last. A local one lies where the first does."""
    form, size, steps = view.type.layout._form._replace(spacing=None), size_of(view.type.dtype), []
    for loop, last in zip(loops, lasts):
        axis = axis_of(view, loop.axis)
        steps.append(math.floor(advance(axis, loop.length) * size) if axis else 0)
        if axis:
            first = (loop.count - 1) * loop.length if last else 0
            length = minimum(loop.length, loop.extent - first)
            first *= not local
            form = narrow(form, loop.axis % len(form.axes), slice(first, first + length))
    if not local:
        return part(view, wrap(form))._replace(steps=tuple(steps))
    form = form._replace(base=form.base + view.start // int(size))
    for step, period in sorted(local, key=lambda window: -window.period):
        form = folded(form, 0, period // int(size), step // int(size))
    return View(view.slot, *placed(wrap(assemble(form.base, form.axes)), view.type.dtype))


def _computed_once(
    builder: Builder, cuts: list[Cut], windows: dict[int, tuple[Window, ...] | None]
) -> list[Cut]:
    """A dear function that several passes need, as softmax does its exp, gets a pass of its own."""
    views = list[View]()  # a load's value is its place here, since a view's start may be a symbol
    roots = [_on_views(step, views) for step, _ in cuts]
    users: dict[tuple[Expr, int], list[int]] = {}
    domains = [(shape_of(step), loops) for step, loops in cuts]
    for number, ((step, _), outputs) in enumerate(zip(cuts, roots)):
        for node in walk(outputs) if not gathered(step.outputs) else ():
            if node.op in EXPENSIVE and not reductions([node]):
                users.setdefault((node, domains.index(domains[number])), []).append(number)
    for (node, first), numbers in reversed(users.items()):
        layouts, (shape, loops) = (
            [views[n.value].type.layout for n in loads([node])],
            domains[first],
        )
        if len(numbers) > 1 and (model := leading(layouts, shape)):
            home = builder.slot("temporary", array_type(dense_layout(model), node.dtype))
            windows[home.slot], new = windows_of(home, loops), list(cuts)
            stand_in = {node: load(len(views), node.dtype)}
            views.append(home)
            for n in numbers:
                step = _numbered(rewrite(roots[n], stand_in.get), writes(cuts[n].step), views)
                new[n] = Cut(step, loops)
            new.insert(numbers[0], Cut(_numbered([node], [home], views), loops))
            return _computed_once(builder, new, windows)
    return cuts


def _on_views(step: Pass, views: list[View]) -> tuple[Expr, ...]:
    """Its outputs with sources that count among `views`, so that two passes can be compared."""
    sources = step.views[len(step.outputs) :]
    for source in sources:
        views += [] if source in views else [source]
    new = {n: load(views.index(sources[n.value]), n.dtype) for n in loads(step.outputs)}
    return rewrite(step.outputs, new.get)


def _numbered(roots: Sequence[Expr], destinations: Sequence[View], views: Sequence[View]) -> Pass:
    outputs, sources = renumbered(roots)
    return Pass(outputs, (*destinations, *[views[number] for number in sources]))
