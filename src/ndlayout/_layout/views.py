"""Views: forms derived from forms, each in time proportional to the rank."""

import math
from collections.abc import Sequence
from itertools import islice, pairwise
from typing import Any

from .._symbols import as_index, fixed, maximum, minimum
from .axis import Axis, Digit
from .errors import (
    IntsLike,
    LayoutError,
    Shape,
    as_ints,
    as_shape,
    check_rank,
    normalize_axes,
    normalize_position,
)
from .form import Form, Gap, assemble
from .pattern import build, pattern_of

_PLAIN_WORDS = frozenset(map(type, [0, None, ...]))


class _View:
    """A form under construction, from the axes of a parent."""

    def __init__(self, parent: Form) -> None:
        self.parent = parent
        self.base = parent.base
        self.axes: list[Axis | None] = []  # None for a new axis, until its place is known
        self.gaps: list[Gap | None] = []
        self.new: dict[int, tuple[int, int | None]] = {}

    def keep(self, number: int, changed: Axis | None = None) -> None:
        self.axes.append(changed or self.parent.axes[number])
        self.gaps.append(self.parent.spacing.gaps[number] if self.parent.spacing else None)

    def drop(self, number: int, index: int = 0) -> None:
        self.base += self.parent.axes[number].offset(index)

    def add(self, extent: int = 1, stride: int | None = None) -> None:
        """A new axis. By default it has the stride that it would have in a dense array."""
        self.new[len(self.axes)] = extent, stride
        self.axes.append(None)
        self.gaps.append(None)

    def finish(self) -> Form:
        check_rank(len(self.axes))
        axes: list[Axis] = []
        for number, axis in enumerate(self.axes):
            axes.append(axis or self._placed(number, axes[-1] if axes else None))
        parent, spacing = self.parent, self.parent.spacing
        form = assemble(self.base, axes)
        if not spacing and form.span == parent.span:
            return form
        if form.padded_size == parent.padded_size and form.bounds() == parent.bounds():
            form = form._replace(span=max(form.span, parent.span))
        elif spacing:
            spacing = spacing._replace(tail=1)
        if not spacing:
            return form
        return self._with_last_gap(form._replace(spacing=spacing._replace(gaps=tuple(self.gaps))))

    def _placed(self, number: int, previous: Axis | None) -> Axis:
        """A new axis lies just inside its logical predecessor, so C order stays C order."""
        extent, stride = self.new[number]
        # `assemble` breaks ties between positions by axis number.
        position = previous.digits[0].position if previous else -1
        if stride is None:
            inner = [
                (digit.position, other, digit.stride * maximum(count, 1))
                for other, axis in enumerate(self.axes)
                if axis
                for digit, count in zip(axis.digits, axis.counts())
                if (digit.position, other) > (position, number)
            ]
            stride = min(inner)[2] if inner else 1
        return Axis.strided(extent, stride, position)

    def _with_last_gap(self, form: Form) -> Form:
        """A runtime expects the gap after the last row too, so keep it where the parent has it."""
        pattern = pattern_of(form)
        if pattern and form.spacing:
            end = form.base + build(pattern, form.shape, form.spacing.itemsize).span
            if end <= self.parent.span:
                return form._replace(span=end)
        return form


def is_basic(key: object) -> bool:
    """Whether indexing with `key` gives a view."""
    return all(map(_is_basic_entry, key if isinstance(key, tuple) else (key,)))


def words_of(entries: tuple[Any, ...]) -> list[Any] | None:
    """A key of Python's own integers, made hashable: a slice is `slice` and its three parts."""
    words: list[Any] = []
    for entry in entries:
        parts = (entry.start, entry.stop, entry.step) if type(entry) is slice else (entry,)
        if not _PLAIN_WORDS.issuperset([part.__class__ for part in parts]):
            return None
        words += (slice, *parts) if len(parts) > 1 else parts
    return words


def key_of(words: Sequence[Any]) -> tuple[Any, ...]:
    rest = iter(words)
    return tuple(slice(*islice(rest, 3)) if word is slice else word for word in rest)


def index(form: Form, key: Any) -> Form:
    entries = list(key) if isinstance(key, tuple) else [key]
    if not all(map(_is_basic_entry, entries)):
        raise IndexError(
            f"only integers, slices, Ellipsis and None give a view of a layout, not {key!r}"
        )
    ellipses = [place for place, entry in enumerate(entries) if entry is Ellipsis]
    used = sum(entry is not None for entry in entries) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > len(form.axes):
        raise IndexError(
            f"too many indices: shape {form.shape} is {len(form.axes)}-dimensional, "
            f"but {used} were indexed"
        )
    rest = ellipses[0] if ellipses else len(entries)
    entries[rest : rest + 1] = [slice(None)] * (len(form.axes) - used)

    view, number = _View(form), 0
    for entry in entries:
        if entry is None:
            view.add(stride=0)
            continue
        axis = form.axes[number]
        if type(entry) is slice and entry.start is entry.stop is entry.step is None:
            view.keep(number)
        elif isinstance(entry, slice):
            moved, part = _sliced(axis, entry)
            view.base += moved
            view.keep(number, part)
        else:
            view.drop(number, normalize_position(as_index(entry), axis.extent, number))
        number += 1
    return view.finish()


def with_axes(form: Form, axes: Sequence[Axis], moved: int) -> Form:
    """A view with each axis replaced by a part of itself."""
    view = _View(form)
    view.base += moved
    for number, axis in enumerate(axes):
        view.keep(number, axis)
    return view.finish()


def narrow(form: Form, axis: int, part: slice) -> Form:
    """A slice along one axis."""
    moved, sliced = _sliced(form.axes[axis], part)
    axes = (*form.axes[:axis], sliced, *form.axes[axis + 1 :])
    if form.spacing or sliced.padded == form.axes[axis].padded:
        return with_axes(form, axes, moved)
    return assemble(form.base + moved, axes)


def transpose(form: Form, axes: IntsLike | None) -> Form:
    ndim = len(form.axes)
    order = tuple(reversed(range(ndim))) if axes is None else as_ints(axes, "axes")
    if len(order) != ndim:
        raise ValueError(f"axes {order} do not match shape {form.shape}; name all {ndim} of them")
    view = _View(form)
    for number in normalize_axes(order, ndim):
        view.keep(number)
    return view.finish()


def moveaxis(form: Form, source: IntsLike, destination: IntsLike) -> Form:
    ndim = len(form.axes)
    sources, destinations = normalize_axes(source, ndim), normalize_axes(destination, ndim)
    if len(sources) != len(destinations):
        raise ValueError(
            f"source {source} and destination {destination} must name the same number of axes"
        )
    order = [number for number in range(ndim) if number not in sources]
    for to, number in sorted(zip(destinations, sources)):
        order.insert(to, number)
    return transpose(form, order)


def flip(form: Form, axis: IntsLike | None) -> Form:
    numbers = range(len(form.axes))
    flipped = numbers if axis is None else normalize_axes(axis, len(numbers))
    return index(form, tuple(slice(None, None, -1 if n in flipped else 1) for n in numbers))


def squeeze(form: Form, axis: IntsLike | None) -> Form:
    units = [number for number, extent in enumerate(form.shape) if extent == 1]
    chosen = units if axis is None else normalize_axes(axis, len(form.axes))
    for number in set(chosen) - set(units):
        raise ValueError(
            f"cannot squeeze axis {number} of shape {form.shape}: its size is not equal to one"
        )
    return index(form, tuple(0 if n in chosen else slice(None) for n in range(len(form.axes))))


def expand_dims(form: Form, axis: IntsLike) -> Form:
    axes = as_ints(axis, "an axis")
    ndim = len(form.axes) + len(axes)
    added, old = normalize_axes(axes, ndim), iter(range(len(form.axes)))
    view = _View(form)
    for number in range(ndim):
        if number in added:
            view.add()
        else:
            view.keep(next(old))
    return view.finish()


def broadcast_to(form: Form, shape: Shape) -> Form:
    added = len(shape) - len(form.axes)
    if added < 0 or any(old not in (1, new) for old, new in zip(form.shape, shape[added:])):
        raise LayoutError(
            f"cannot broadcast shape {form.shape} to {shape}: counting from the last axis, "
            "each extent must be 1 or equal to the target's"
        )
    view = _View(form)
    for extent in shape[:added]:
        view.add(extent, 0)
    for number, (axis, extent) in enumerate(zip(form.axes, shape[added:])):
        if axis.extent != extent:
            view.drop(number)
            axis = Axis.strided(extent, 0, axis.digits[0].position)
        view.keep(number, axis)
    return view.finish()


def resolve_shape(shape: IntsLike, old: Shape) -> Shape:
    """The target of a reshape, with its -1 worked out."""
    target, size = as_ints(shape, "a shape"), math.prod(old)
    if target.count(-1) > 1 or minimum(0, *target) < -1:
        raise LayoutError(f"shape {target} can have one unknown extent, -1, and no other negative")
    known = math.prod(extent for extent in target if extent != -1)
    if (not known or size % known) if -1 in target else known != size:
        raise LayoutError(f"cannot reshape {old} into {target}: it has {size} elements")
    return as_shape([size // known if extent == -1 else extent for extent in target])


def reshape(form: Form, shape: Shape, order: str, by_digits: bool = False) -> Form | None:
    """None where there is no such view. `shape` has the right size.

    With `by_digits`, axes that are no strided run become the digits of a blocked one, and back.
    """
    if shape == form.shape:
        return form
    if order == "F":
        mirrored = reshape(transpose(form, None), shape[::-1], "C", by_digits)
        return mirrored and transpose(mirrored, None)
    if not form.size:
        strides = [math.prod(filter(None, shape[number + 1 :])) for number in range(len(shape))]
        return assemble(0, map(Axis.strided, shape, strides, range(len(shape))))

    view, extents, old, new = _View(form), form.shape, 0, 0
    regroup = _regroup_digits if by_digits else _regroup
    while old < len(form.axes) or new < len(shape):
        # Past its end, a shape has extent 0, which equals nothing here.
        have, want = (extents[old:] or (0,))[0], (shape[new:] or (0,))[0]
        if have == want and not (have == 1 and _later_unit_is_blocked(form, old, shape, new)):
            view.keep(old)
            old, new = old + 1, new + 1
        elif have == 1:
            view.drop(old)
            old += 1
        elif want == 1:
            view.add()
            new += 1
        else:
            old_end, new_end = _equal_products(extents, old, shape, new)
            if not regroup(view, range(old, old_end), shape[new:new_end]):
                return None
            old, new = old_end, new_end
    return view.finish()


def _later_unit_is_blocked(form: Form, old: int, shape: Shape, new: int) -> bool:
    """Whether the last unit axis on offer had better go to a blocked one that follows."""
    following = form.axes[old + 1 : old + 2]
    return shape[new + 1 : new + 2] != (1,) and any(a.extent == 1 and a.blocked for a in following)


def _equal_products(old: Shape, old_start: int, new: Shape, new_start: int) -> tuple[int, int]:
    """The ends of the shortest runs of axes that hold the same number of elements."""
    old_end, new_end = old_start + 1, new_start + 1
    while difference := math.prod(old[old_start:old_end]) - math.prod(new[new_start:new_end]):
        if difference < 0:
            old_end += 1
        else:
            new_end += 1
    return old_end, new_end


def _regroup(view: _View, numbers: range, extents: Sequence[int]) -> bool:
    """Merges these axes and splits them into `extents`, if they are one strided run."""
    run = [view.parent.axes[number] for number in numbers if view.parent.axes[number].extent > 1]
    if any(axis.blocked for axis in run) or any(
        outer.digits[0].stride != inner.digits[0].stride * inner.extent
        for outer, inner in pairwise(run)
    ):
        return False
    for number in numbers:
        view.drop(number)
    _, stride, position = run[-1].digits[0]
    for place, extent in enumerate(extents):
        axis = Axis.strided(extent, stride * math.prod(extents[place + 1 :]), position)
        view.keep(numbers[-1], axis)
    # Only the innermost new axis has the stride that the gap rule gave.
    view.gaps[-len(extents) : -1] = [None] * (len(extents) - 1)
    return True


def _regroup_digits(view: _View, numbers: range, extents: Sequence[int]) -> bool:
    """The same, if every cut falls between digits or divides one evenly."""
    run = [view.parent.axes[number] for number in numbers if view.parent.axes[number].extent > 1]
    digits, size = list[Digit](), 1
    for number in reversed(range(len(run))):
        axis = run[number]._replace(padded=run[number].extent).simplified()
        if not axis.blocked:
            axis = Axis.strided(axis.extent, axis.offset(1) - axis.offset(0), axis.digits[0][2])
        if axis.start or axis.step != 1 or (number and axis.extent % axis.block):
            return False
        digits[:0] = [digit._replace(weight=digit.weight * size) for digit in axis.digits]
        size *= axis.extent
    digits, axes = list(Axis(size, size, tuple(digits)).simplified().digits), list[Axis]()
    for extent in extents[:0:-1]:
        heavy = [digit for digit in digits if digit.weight > extent]
        weight, stride, position = digits[len(heavy)]
        if extent % weight or (heavy and heavy[-1].weight % extent):
            return False
        light = tuple(digit for digit in digits if digit.weight < extent)
        axes.append(Axis(extent, extent, light) if light else Axis.strided(1, stride, position))
        digits = [digit._replace(weight=digit.weight // extent) for digit in heavy]
        digits.append(Digit(1, stride * (extent // weight), position))
    axes.append(Axis(extents[0], extents[0], tuple(digits)))
    for number in numbers:
        view.drop(number)
    for axis in reversed(axes):
        view.keep(numbers[-1], axis.simplified())
    return True


def chosen(part: slice, extent: int) -> tuple[int, int, int]:
    """The first index of a slice, its step and its length: what a `range` cannot say in symbols."""
    step = 1 if part.step is None else fixed(as_index(part.step))
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, extent) if step > 0 else (-1, extent - 1)

    def clipped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        if not hasattr(bound, "__index__"):
            raise TypeError(f"slice indices must be integers or None, not {bound!r}")
        position = as_index(bound)
        if position < 0:
            return low if position + extent <= low else position + extent
        return high if position >= high else position

    start, stop = (low, high) if step > 0 else (high, low)
    start, stop = clipped(part.start, start), clipped(part.stop, stop)
    return start, step, max(-((start - stop) // step), 0)


def _sliced(axis: Axis, part: slice) -> tuple[int, Axis]:
    """How far the base moves, and the axis of the chosen indices."""
    first, step, count = chosen(part, axis.extent)
    if count <= 1:
        first, step = first if count else 0, 1
    if step == 1 and count == axis.extent:
        return 0, axis
    if not axis.blocked:
        _, stride, position = axis.digits[0]
        return first * stride, Axis(count, count, (Digit(1, stride * step, position),))
    start, step = axis.start + axis.step * first, axis.step * step if count > 1 else 1
    # Whole blocks below the lowest number go into the base, so that equal views are equal.
    skipped = (start if step > 0 else start + step * (count - 1)) // axis.block
    start = fixed(start - skipped * axis.block) if step > 0 else start - skipped * axis.block
    return skipped * axis.digits[0].stride, Axis(count, count, axis.digits, start, step)


def _is_basic_entry(entry: object) -> bool:
    """A bool, and an array even of one element, select as masks and index arrays do."""
    if entry is None or entry is Ellipsis or isinstance(entry, (slice, int)):
        return not isinstance(entry, bool)
    kind = getattr(getattr(entry, "dtype", None), "kind", "i")
    return kind in "iu" and getattr(entry, "ndim", 0) == 0 and hasattr(entry, "__index__")
