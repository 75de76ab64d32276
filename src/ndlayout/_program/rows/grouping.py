"""Which passes may take turns on slabs.

The first pass of a group is cut along axes that it does not reduce. A later one joins if it can be
cut so that each slab reads just what that slab has written. That is judged by addresses, so views
and reshapes in between do no harm.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ..._dtypes import is_packed, packing_of
from ..._expr import (
    gathered,
)
from ..._layout.axis import Axis
from ..._layout.form import Form
from ..._layout.views import narrow
from ..._symbols import maximum, minimum
from ..executable import shape_of
from ..program import Pass, Slot, View


class Loop(NamedTuple):
    axis: int  # counted from the end, as broadcasting does
    length: int  # of a slab
    extent: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return -(-self.extent // self.length)


class Cut(NamedTuple):
    step: Pass
    loops: tuple[Loop, ...]


class Window(NamedTuple):
    """Slab i of a loop has the bytes whose address, modulo `period`, is in its i-th `step`."""

    step: int
    period: int


class Group:
    """Sorts passes into those that run before the first one's rows, in them, and after them."""

    def __init__(
        self,
        slots: Sequence[Slot],
        homes: Sequence[int],
        uncut: set[int],
        passes: Sequence[Pass],
        loops: tuple[Loop, ...],
    ) -> None:
        self.slots, self.homes, self.uncut = slots, homes, uncut
        self.before, self.cuts, self.after = list[Pass](), list[Cut](), list[Pass]()
        self.counts = tuple(loop.count for loop in loops)
        self.windows: dict[int, tuple[Window, ...] | None] = {}  # for each home that is written
        self.uses: dict[int, list[tuple[View, Cut]]] = {}  # of each home, while none is checked
        self.shared: set[int] = set()  # the homes that one pass writes and another uses
        seed, *later = passes
        joined, late, awaited = self._join(Cut(seed, loops)), set[int](), set[int]()
        for step in later if joined else ():
            touched = {homes[view.slot] for view in step.views}
            is_out = any(slots[view.slot].role == "out" for view in writes(step))
            written = {homes[view.slot] for view in writes(step)}
            if not touched & late and not written & awaited and not (is_out and self.after):
                if not (touched & self.windows.keys() or written & self.uses.keys() or is_out):
                    self.before.append(step)
                    continue
                if not step.refusals and (cut := self._following(step)) and self._join(cut):
                    continue
            self.after.append(step)
            late, awaited = late | written, awaited | touched

    def _following(self, step: Pass) -> Cut | None:
        """The cut in which a view moves as what it reads has moved."""
        shape = shape_of(step)
        for view in moving_views(step):
            loops = []
            for window, count in zip(self.windows.get(self.homes[view.slot]) or (), self.counts):
                for axis in kept_axes(step):
                    along = axis_of(view, axis)
                    pitch = along and advance(along, along.period) * view.type.dtype.itemsize
                    if along and pitch and pitch > 0 and not window.step % pitch:
                        loop = Loop(axis, window.step // pitch * along.period, shape[axis])
                        if loop.count == count:
                            loops.append(loop)
                            break
            if len({loop.axis for loop in loops}) == len(self.counts):
                return Cut(step, tuple(loops))
        return None

    def _join(self, cut: Cut) -> bool:
        step, homes = cut.step, self.homes
        if any(homes[view.slot] in self.uncut for view in step.views):
            return False
        if not all(_is_cut_evenly(view, cut.loops) for view in moving_views(step)):
            return False
        windows = {homes[view.slot]: windows_of(view, cut.loops) for view in writes(step)}
        windows |= self.windows
        touched = {homes[view.slot] for view in step.views}
        shared = touched & windows.keys() & self.uses.keys()
        uses = [(view, cut) for view in step.views if homes[view.slot] in shared]
        uses += [use for home in shared - self.shared for use in self.uses[home]]
        if not all(_stays_within(view, user, windows[homes[view.slot]]) for view, user in uses):
            return False
        for view in step.views:
            self.uses.setdefault(homes[view.slot], []).append((view, cut))
        self.windows, self.shared = windows, self.shared | shared
        self.cuts.append(cut)
        return True


def _is_cut_evenly(view: View, loops: Sequence[Loop]) -> bool:
    """Whether all slabs have one layout, and no two share a byte."""
    form = view.type.layout._form
    moves = [(axis, loop.length) for loop in loops if (axis := axis_of(view, loop.axis))]
    if is_packed(view.type.dtype) and moves:
        strides = [dim.stride for dim in form.physical_axes() if dim.extent > 1]
        steps = [advance(axis, length) for axis, length in moves]
        starts = view.type.layout.offset([0] * len(form.axes)), *strides, *steps
        within = [n for n in starts if n % packing_of(view.type.dtype).items]
        if within != [1] or 1 in steps or 1 not in strides:
            return False
    return not any(length % axis.period for axis, length in moves)


def windows_of(view: View, loops: Sequence[Loop]) -> tuple[Window, ...] | None:
    windows, size = [], view.type.dtype.itemsize
    for axis, length, _ in loops:
        along = view.type.layout._form.axes[axis]
        whole = -(-along.padded // along.period) * along.period
        windows.append(Window(advance(along, length) * size, advance(along, whole) * size))
    return (
        tuple(windows)
        if all(window.step > 0 for window in windows) and not is_packed(view.type.dtype)
        else None
    )


def _stays_within(view: View, cut: Cut, windows: Sequence[Window] | None) -> bool:
    if not windows or view not in moving_views(cut.step) or is_packed(view.type.dtype):
        return False
    form, size = view.type.layout._form, view.type.dtype.itemsize
    for (axis, length, _), (step, period) in zip(cut.loops, windows):
        if not (a := axis_of(view, axis)) or advance(a, length) * size != step or period % size:
            return False
        for region, room in (
            (narrow(form, axis % len(form.axes), slice(length)), step),
            (form, period),
        ):
            low, high = folded(region, view.start // size, period // size, 0).bounds()
            if low < 0 or high * size > room:
                return False
    return True


def folded(form: Form, start: int, period: int, pitch: int) -> Form:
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


# Facts of passes and views


def writes(step: Pass) -> tuple[View, ...]:
    return step.views[: len(step.outputs)]


def moving_views(step: Pass) -> list[View]:
    """All but those that are gathered from."""
    whole = gathered(step.outputs)
    return [view for n, view in enumerate(step.views, -len(step.outputs)) if n not in whole]


def kept_axes(step: Pass) -> list[int]:
    return [axis for axis in range(-len(shape_of(step)), 0) if axis_of(step.views[0], axis)]


def largest_bytes(step: Pass) -> int:
    """Of its largest operand."""
    types = [view.type for view in moving_views(step)]
    return maximum(*[minimum(type.size * type.dtype.itemsize, type.nbytes) for type in types])


def axis_of(view: View, axis: int) -> Axis | None:
    """None where it is broadcast."""
    axes = view.type.layout._form.axes
    return axes[axis] if -axis <= len(axes) and axes[axis].extent > 1 else None


def advance(axis: Axis, indices: int) -> int:
    return axis.offset(indices) - axis.offset(0)
