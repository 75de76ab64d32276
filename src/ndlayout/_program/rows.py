"""Rows: passes that hand a temporary on run slab by slab, so the data makes one trip from memory.

    softmax along c of nchw     for n, for some rows of h:  maximum, exp, sum, product

The first pass of a group is cut along axes that it does not reduce. A later one joins if it can be
cut so that each slab reads just what that slab has written. That is judged by addresses, so views
and reshapes in between do no harm. Slabs depend on types and the machine, and never on threads.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._cpu.linking import SLAB_LOOPS
from .._dtypes import is_packed, packing_of, size_of
from .._expr import (
    EXPENSIVE,
    Expr,
    gathered,
    load,
    loads,
    reductions,
    renumbered,
    rewrite,
    samples,
    walk,
)
from .._layout.axis import Axis
from .._layout.derived import dense_layout, leading
from .._layout.errors import Shape, broadcast_shapes
from .._layout.form import Form, assemble
from .._layout.layout import wrap
from .._layout.views import narrow
from .._llvm.target import CACHE_LINE, Memory
from .._symbols import computed, either, exceeds, gcd, maximum, minimum
from .aliasing import Distances
from .arrays import array_type, flat_type, placed
from .program import Builder, Pass, Program, Rows, Slot, View, part

LEAST_BYTES = 1 << 20  # a smaller array stays in the cache as it is
LEAST_RUN = 1024  # bytes that a slab takes from memory in a row
SAMPLED_ROWS = 32  # a slab of resampled frames makes its tables, and reads its neighbours' rows


class _Loop(NamedTuple):
    axis: int  # counted from the end, as broadcasting does
    length: int  # of a slab
    extent: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return -(-self.extent // self.length)


class _Cut(NamedTuple):
    step: Pass
    loops: tuple[_Loop, ...]


class _Window(NamedTuple):
    """Slab i of a loop has the bytes whose address, modulo `period`, is in its i-th `step`."""

    step: int
    period: int


def may_pay(program: Program) -> bool:
    roles = (role for role, _, _ in program.slots)
    return "temporary" in roles and any(_bytes(step) >= LEAST_BYTES for step in program.passes)


def in_rows(
    program: Program, distances: Distances, memory: Memory, in_parts: bool = False
) -> Program:
    """With `in_parts`, slabs are all that threads can share, so small frames get some too."""
    # Outs that interleave, as a record's members do, are written whole and in order.
    interleaved = {slot for pair, apart in distances if apart for slot in pair}
    if any(program.slots[slot].role != "out" for slot in interleaved):
        return program
    homes = list(range(len(program.slots)))  # one number for all slots that overlap
    for (first, second), _ in distances:
        old, new = homes[first], homes[second]
        homes = [new if home == old else home for home in homes]
    uncut = {homes[slot] for slot in interleaved}

    builder, rest = Builder(program.slots), list(program.passes)
    while rest:
        own, least, best = memory, LEAST_BYTES, None
        if in_parts and samples(rest[0].outputs):
            own, least = (
                memory._replace(second_cache=minimum(memory.second_cache, _bytes(rest[0]))),
                0,
            )
        groups = (_Group(program.slots, homes, uncut, rest, loops) for loops in _slabs(rest, own))
        for group in groups if _is_seed(rest[0], program.slots, least) else ():
            best = group if not best or group.saved > best.saved else best
            if best.saved and not any(_bytes(step) >= LEAST_BYTES for step in best.after):
                break
        if best and best.saved:
            builder.passes += best.before
            _emit(builder, best, memory)
            rest = best.after
        else:
            builder.passes.append(rest.pop(0))
    return Program(builder.slots, builder.passes, program.results)


# Choosing slabs


def _is_seed(step: Pass, slots: Sequence[Slot], least: int) -> bool:
    feeds = any(slots[view.slot].role == "temporary" for view in _writes(step))
    return feeds and not step.refusals and _bytes(step) >= least


def _slabs(passes: Sequence[Pass], memory: Memory) -> Iterator[tuple[_Loop, ...]]:
    """Ways to cut the first pass: along its slowest axes, or sparing one for later reductions."""
    seed = passes[0]
    largest = max(_moving(seed), key=lambda view: view.type.size * view.type.dtype.itemsize)
    shape, form = _shape(seed), largest.type.layout._form
    kept = [axis for axis in _kept(seed) if _axis(largest, axis)]
    kept.sort(key=lambda axis: -abs(form.axes[axis].digits[0].stride))
    if sampled := samples(seed.outputs):
        kept = [axis for axis in kept if axis in (-4, -2)]
    every = [a for step in passes for v in _moving(step) for a in v.type.layout._form.axes]
    seen = []
    for spared in [None] if sampled else [None, *kept]:
        loops, nbytes = list[_Loop](), _bytes(seed) * 1.0
        for axis in (axis for axis in kept if axis != spared):
            extent, own = shape[axis], form.axes[axis]
            unit = math.lcm(*(it.period for it in every if it.period > 1 and it.extent == extent))
            if sampled and axis == -2:
                unit = math.lcm(unit, SAMPLED_ROWS)
            pitch = abs(_advance(own, unit)) * size_of(largest.type.dtype) / unit
            wanted = extent * memory.second_cache / 8 / nbytes
            wanted = maximum(wanted, LEAST_RUN / maximum(pitch, 1.0))
            if (length := _length(extent, wanted, unit, pitch)) < extent:
                loops.append(_Loop(axis, length, extent))
                nbytes *= length / extent
            if length > unit:
                break
        fits = (sampled or nbytes <= memory.cached_bytes / 2) and 0 < len(loops) <= SLAB_LOOPS
        count = math.prod(loop.count for loop in loops)
        if fits and tuple(loops) not in seen and count >= (2 if sampled else 4):
            seen.append(tuple(loops))
            yield tuple(loops)


def _length(extent: int, wanted: float, unit: int, pitch: float) -> int:
    """Near what is wanted. If it can be, slabs start on cache lines and leave no remainder."""
    middle = maximum(round(wanted / unit), 1)
    if middle * unit >= extent:
        return extent
    grain = CACHE_LINE * 8 // gcd(math.floor(unit * pitch * 8), CACHE_LINE * 8)
    units = either(exceeds(extent % unit, 0), 0, extent // unit)  # with 0, all counts are alike
    return unit * computed(_near, middle, grain, units)


def _near(middle: int, grain: int, units: int) -> int:
    """A multiple of the grain that divides the units, as far as there is one."""
    least, most = max(-(-2 * middle // 3), middle - 64), min(3 * middle // 2, middle + 64)
    counts = range(-(-least // grain) * grain, most + 1, grain) or range(least, most + 1)
    even = list(itertools.filterfalse(units.__mod__, counts)) or counts
    above = bisect.bisect(even, middle)
    lower, upper = even[max(above - 1, 0)], even[min(above, len(even) - 1)]
    return lower if middle - lower <= upper - middle else upper


class _Group:
    """Sorts passes into those that run before the first one's rows, in them, and after them."""

    def __init__(
        self,
        slots: Sequence[Slot],
        homes: Sequence[int],
        uncut: set[int],
        passes: Sequence[Pass],
        loops: tuple[_Loop, ...],
    ) -> None:
        self.slots, self.homes, self.uncut = slots, homes, uncut
        self.before, self.cuts, self.after = list[Pass](), list[_Cut](), list[Pass]()
        self.counts = tuple(loop.count for loop in loops)
        self.windows: dict[int, tuple[_Window, ...] | None] = {}  # for each home that is written
        self.uses: dict[int, list[tuple[View, _Cut]]] = {}  # of each home, while none is checked
        self.shared: set[int] = set()  # the homes that one pass writes and another uses
        seed, *later = passes
        joined, late, awaited = self._join(_Cut(seed, loops)), set[int](), set[int]()
        for step in later if joined else ():
            touched = {homes[view.slot] for view in step.views}
            is_out = any(slots[view.slot].role == "out" for view in _writes(step))
            written = {homes[view.slot] for view in _writes(step)}
            if not touched & late and not written & awaited and not (is_out and self.after):
                if not (touched & self.windows.keys() or written & self.uses.keys() or is_out):
                    self.before.append(step)
                    continue
                if not step.refusals and (cut := self._following(step)) and self._join(cut):
                    continue
            self.after.append(step)
            late, awaited = late | written, awaited | touched

    @property
    def saved(self) -> int:
        """The bytes that need not come from memory again."""
        sizes = [_bytes(step) for step, _ in self.cuts]
        return sum(own for own in sizes[1:] if 4 * own >= minimum(LEAST_BYTES, sizes[0]))

    def _following(self, step: Pass) -> _Cut | None:
        """The cut in which a view moves as what it reads has moved."""
        shape = _shape(step)
        for view in _moving(step):
            loops = []
            for window, count in zip(self.windows.get(self.homes[view.slot]) or (), self.counts):
                for axis in _kept(step):
                    own = _axis(view, axis)
                    pitch = own and _advance(own, own.period) * view.type.dtype.itemsize
                    if own and pitch and pitch > 0 and not window.step % pitch:
                        loop = _Loop(axis, window.step // pitch * own.period, shape[axis])
                        if loop.count == count:
                            loops.append(loop)
                            break
            if len({loop.axis for loop in loops}) == len(self.counts):
                return _Cut(step, tuple(loops))
        return None

    def _join(self, cut: _Cut) -> bool:
        step, homes = cut.step, self.homes
        if any(homes[view.slot] in self.uncut for view in step.views):
            return False
        if not all(_is_cut_evenly(view, cut.loops) for view in _moving(step)):
            return False
        windows = {homes[view.slot]: _windows(view, cut.loops) for view in _writes(step)}
        windows |= self.windows
        touched = {homes[view.slot] for view in step.views}
        shared = touched & windows.keys() & self.uses.keys()
        uses = [(view, cut) for view in step.views if homes[view.slot] in shared]
        uses += [use for home in shared - self.shared for use in self.uses[home]]
        if not all(_stays_within(view, own, windows[homes[view.slot]]) for view, own in uses):
            return False
        for view in step.views:
            self.uses.setdefault(homes[view.slot], []).append((view, cut))
        self.windows, self.shared = windows, self.shared | shared
        self.cuts.append(cut)
        return True


def _is_cut_evenly(view: View, loops: Sequence[_Loop]) -> bool:
    """Whether all slabs have one layout, and no two share a byte."""
    form = view.type.layout._form
    moves = [(own, loop.length) for loop in loops if (own := _axis(view, loop.axis))]
    if is_packed(view.type.dtype) and moves:
        strides = [place.stride for place in form.places() if place.extent > 1]
        steps = [_advance(own, length) for own, length in moves]
        starts = view.type.layout.offset([0] * len(form.axes)), *strides, *steps
        within = [n for n in starts if n % packing_of(view.type.dtype).items]
        if within != [1] or 1 in steps or 1 not in strides:
            return False
    return not any(length % own.period for own, length in moves)


def _windows(view: View, loops: Sequence[_Loop]) -> tuple[_Window, ...] | None:
    windows, size = [], view.type.dtype.itemsize
    for axis, length, _ in loops:
        own = view.type.layout._form.axes[axis]
        whole = -(-own.padded // own.period) * own.period
        windows.append(_Window(_advance(own, length) * size, _advance(own, whole) * size))
    return (
        tuple(windows)
        if all(window.step > 0 for window in windows) and not is_packed(view.type.dtype)
        else None
    )


def _stays_within(view: View, cut: _Cut, windows: Sequence[_Window] | None) -> bool:
    if not windows or view not in _moving(cut.step) or is_packed(view.type.dtype):
        return False
    form, size = view.type.layout._form, view.type.dtype.itemsize
    for (axis, length, _), (step, period) in zip(cut.loops, windows):
        if not (own := _axis(view, axis)) or _advance(own, length) * size != step or period % size:
            return False
        for region, room in (
            (narrow(form, axis % len(form.axes), slice(length)), step),
            (form, period),
        ):
            low, high = _folded(region, view.start // size, period // size, 0).bounds()
            if low < 0 or high * size > room:
                return False
    return True


def _folded(form: Form, start: int, period: int, pitch: int) -> Form:
    """The form for memory in which one period follows another after only `pitch` elements."""

    def moved(offset: int) -> int:
        return offset // period * pitch + offset % period

    axes = (
        axis._replace(
            digits=tuple(
                digit if digit.stride % period else digit._replace(stride=moved(digit.stride))
                for digit in axis.digits
            )
        )
        for axis in form.axes
    )
    return Form(moved(start + form.base), tuple(axes), 0)


# Writing the passes of a group


def _emit(builder: Builder, group: _Group, memory: Memory) -> None:
    cuts, windows = group.cuts, dict(group.windows)
    if _bytes(cuts[0].step) <= math.prod(group.counts) * memory.second_cache // 2:
        cuts = _computed_once(builder, cuts, windows)
    outside = {view.slot for step in (*builder.passes, *group.after) for view in step.views}
    local = {
        slot: own
        for slot, own in windows.items()
        if own and builder.slots[slot].role == "temporary" and slot not in outside
    }
    ends = dict.fromkeys(local, 0)

    # What is left over along a loop is a run of shorter slabs, with rows of its own.
    ragged = [
        any(own.loops[n].extent % own.loops[n].length for own in cuts)
        for n in range(len(group.counts))
    ]
    for lasts in itertools.product(*([False, True][: 1 + is_ragged] for is_ragged in ragged)):
        counts = [1 if last else n - cut for n, cut, last in zip(group.counts, ragged, lasts)]
        rows = Rows(len(builder.passes), tuple(counts))
        for step, loops in cuts:
            moving, views = _moving(step), []
            for view in step.views:
                own = _slab(view, loops, lasts, local.get(view.slot)) if view in moving else view
                if view.slot in local:
                    ends[view.slot] = maximum(ends[view.slot], own.start + own.type.nbytes)
                views.append(own)
            builder.passes.append(step._replace(views=tuple(views), rows=rows))
    for slot, end in ends.items():
        builder.slots[slot] = Slot("local", flat_type(end))
    for step, loops in cuts:
        for view, loop in itertools.product(_writes(step), loops):
            if builder.slots[view.slot].role in ("result", "out"):
                builder.zero_padding(view, loop.axis % len(view.type.shape))


def _slab(
    view: View, loops: Sequence[_Loop], lasts: Sequence[bool], local: Sequence[_Window] | None
) -> View:
    """The first slab, or along some loops the last. A local one lies where the first does."""
    form, size, steps = view.type.layout._form._replace(spacing=None), size_of(view.type.dtype), []
    for loop, last in zip(loops, lasts):
        own = _axis(view, loop.axis)
        steps.append(math.floor(_advance(own, loop.length) * size) if own else 0)
        if own:
            first = (loop.count - 1) * loop.length * last
            length = minimum(loop.length, loop.extent - first)
            first *= not local
            form = narrow(form, loop.axis % len(form.axes), slice(first, first + length))
    if not local:
        return part(view, wrap(form))._replace(steps=tuple(steps))
    form = form._replace(base=form.base + view.start // int(size))
    for step, period in sorted(local, key=lambda window: -window.period):
        form = _folded(form, 0, period // int(size), step // int(size))
    return View(view.slot, *placed(wrap(assemble(form.base, form.axes)), view.type.dtype))


def _computed_once(
    builder: Builder, cuts: list[_Cut], windows: dict[int, tuple[_Window, ...] | None]
) -> list[_Cut]:
    """A dear function that several passes need, as softmax does its exp, gets a pass of its own."""
    views = list[View]()  # a load's value is its place here, since a view's start may be a symbol
    roots = [_on_views(step, views) for step, _ in cuts]
    users: dict[tuple[Expr, int], list[int]] = {}
    domains = [(_shape(step), loops) for step, loops in cuts]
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
            windows[home.slot], new = _windows(home, loops), list(cuts)
            stand_in = {node: load(len(views), node.dtype)}
            views.append(home)
            for n in numbers:
                step = _numbered(rewrite(roots[n], stand_in.get), _writes(cuts[n].step), views)
                new[n] = _Cut(step, loops)
            new.insert(numbers[0], _Cut(_numbered([node], [home], views), loops))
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


# Facts of passes and views


def _writes(step: Pass) -> tuple[View, ...]:
    return step.views[: len(step.outputs)]


def _moving(step: Pass) -> list[View]:
    """All but those that are gathered from."""
    whole = gathered(step.outputs)
    return [view for n, view in enumerate(step.views, -len(step.outputs)) if n not in whole]


def _shape(step: Pass) -> Shape:
    return broadcast_shapes([view.type.shape for view in _moving(step)]) or ()


def _kept(step: Pass) -> list[int]:
    return [axis for axis in range(-len(_shape(step)), 0) if _axis(step.views[0], axis)]


def _bytes(step: Pass) -> int:
    """Of its largest operand."""
    types = [view.type for view in _moving(step)]
    return maximum(*[minimum(type.size * type.dtype.itemsize, type.nbytes) for type in types])


def _axis(view: View, axis: int) -> Axis | None:
    """None where it is broadcast."""
    axes = view.type.layout._form.axes
    return axes[axis] if -axis <= len(axes) and axes[axis].extent > 1 else None


def _advance(axis: Axis, indices: int) -> int:
    return axis.offset(indices) - axis.offset(0)
