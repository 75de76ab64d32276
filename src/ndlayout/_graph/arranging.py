"""Reshaping, joining, padding, rolling and repeating, on symbolic values.

Each is a view of its sources if one exists, or else pieces that are views, or else a gather.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from .._dtypes import DType, NDArray, is_packed, size_of
from .._expr import Op
from .._layout import Layout, LayoutError, views
from .._layout.derived import dense_layout
from .._layout.errors import Shape
from .._layout.layout import wrap
from .._symbols import minimum
from . import gathers
from .elementwise import add_all, as_value, call, constant
from .values import (
    Interval,
    Piece,
    Term,
    Value,
    apply,
    assembled,
    leader,
    materialised,
    priority_of,
    stored,
    table,
    view,
    whole,
)

Widths = tuple[tuple[int, int], ...]  # before and after, for each axis

_MOST_PIECES = 27  # each is a pass


class _Typed(Protocol):
    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...


class _Run(NamedTuple):
    """A stretch of the result's axis, and the source's indices for it."""

    length: int
    first: int
    step: int  # 1, -1 or 0

    @property
    def source(self) -> slice:
        stop = self.first + (self.step * self.length or 1)
        return slice(self.first, None if stop < 0 else stop, self.step or 1)


def reshape(x: Term, shape: Shape, order: str = "C") -> Value:
    value = materialised(as_value(x))
    if shape == value.shape:
        return value
    if order == "F":
        return view(reshape(view(value, Layout.transpose), shape[::-1]), Layout.transpose)
    try:
        return view(value, partial(_regrouped, shape))
    except LayoutError:
        return view(stored(value), partial(_regrouped, shape))


def bit_cast(x: Term, dtype: DType) -> Value:
    """`ndarray.view`. Between sizes, the first of the narrow items is a wide one's lowest bits."""
    value = as_value(x)
    old, new = value.dtype.itemsize, dtype.itemsize
    if dtype == value.dtype:
        return value
    if is_packed(dtype) or is_packed(value.dtype) or max(old, new) > 8:
        if size_of(dtype) == size_of(value.dtype):
            return apply(Op.VIEW, dtype, value)
        raise TypeError(f"fuse: {value.dtype} cannot be viewed as {dtype}; do that outside")
    if old == new:
        return apply(Op.VIEW, dtype, value)
    if not value.shape or value.shape[-1] * old % new:
        raise ValueError(
            f"view: the last axis of shape {value.shape} must hold whole items of {dtype}"
        )
    bits, wanted = apply(Op.VIEW, np.dtype(f"u{old}"), value), np.dtype(f"u{new}")
    shape = (*value.shape[:-1], value.shape[-1] * old // new)
    if new < old:
        shifts = table(np.arange(0, 8 * old, 8 * new, dtype=bits.dtype))
        fields = call(np.right_shift, view(bits, lambda layout: layout[..., None]), shifts)
        return apply(Op.VIEW, dtype, reshape(fields.cast(wanted), shape))
    count, words = new // old, []
    for number in range(count):
        field = view(bits, partial(_sliced, (..., slice(number, None, count)))).cast(wanted)
        words.append(call(np.left_shift, field, constant(field, 8 * old * number)))
    return apply(Op.VIEW, dtype, add_all(*words))


def joined(parts: Sequence[_Typed], axis: int, dtype: DType | None) -> tuple[Shape, DType]:
    """The shape and dtype of a concatenation."""
    first = parts[0].shape
    for number, part in enumerate(parts):
        if len(part.shape) != len(first) or _with(part.shape, axis, first[axis]) != first:
            raise ValueError(
                f"concat: array {number} has shape {part.shape} and array 0 has {first}, "
                f"but they may differ only along axis {axis}"
            )
    dtypes = {part.dtype for part in parts}
    wanted = np.result_type(*dtypes) if dtype is None else dtype
    if not all(t == wanted or np.can_cast(t, wanted, "same_kind") for t in dtypes):
        names = sorted(map(str, dtypes))
        raise TypeError(f"concat: not all of {names} cast to {wanted} under the rule 'same_kind'")
    return _with(first, axis, sum([part.shape[axis] for part in parts])), wanted


def concat(*terms: Term, axis: int, dtype: DType | None = None) -> Value:
    values = list(map(as_value, terms))
    shape, wanted = joined(values, axis, dtype)
    pieces, start = [], 0
    for value in values:
        box = list(whole(shape))
        box[axis] = Interval(start, start := start + value.shape[axis])
        pieces.append(Piece(value.cast(wanted), tuple(box)))
    return _assembled(pieces, values[0], shape)


def pad_with(x: Term, *fills: Term, widths: Widths) -> Value:
    """`fills` has one for all sides, or two for each axis. The later axes fill the corners."""
    value = as_value(x)
    if not value.shape:
        return value
    inner = [Interval(before, before + n) for n, (before, _) in zip(value.shape, widths)]
    shape = tuple(side.stop + after for side, (_, after) in zip(inner, widths))
    pieces, sides = [Piece(value, tuple(inner))], itertools.cycle(fills)
    for axis, interval in enumerate(inner):
        for side in Interval(0, interval.start), Interval(interval.stop, shape[axis]):
            box = (*whole(shape[:axis]), side, *inner[axis + 1 :])
            pieces.append(Piece(as_value(next(sides)).cast(value.dtype), box))
    return _assembled(pieces, value, shape)


def pad(x: Term, widths: Widths, mode: str) -> Value:
    """With copies of its own elements."""
    value, runs = as_value(x), []
    for axis, (extent, (before, after)) in enumerate(zip(value.shape, widths)):
        if not extent and before + after:
            raise ValueError(f"pad: axis {axis} is empty, so only mode='constant' can extend it")
        runs.append(list(_padding_runs(extent, -before, extent + after, mode)))
    return _from_runs(value, runs)


def roll_flat(x: Term, shifts: tuple[int], shape: Shape) -> Value:
    """All elements in C order, which then take on `shape`."""
    return reshape(roll(reshape(x, (math.prod(shape),)), shifts), shape)


def roll(x: Term, shifts: tuple[int, ...]) -> Value:
    """`shifts` has one for each axis."""
    value = as_value(x)
    runs = [list(_padding_runs(n, -by, n - by, "wrap")) for n, by in zip(value.shape, shifts)]
    return _from_runs(value, runs)


def repeat(x: Term, times: int, axis: int | None) -> Value:
    value = as_value(x)
    if axis is None:
        value, axis = reshape(value, (math.prod(value.shape),)), 0
    return _repeated(value, axis, times, inner=True)


def tile(x: Term, times: tuple[int, ...]) -> Value:
    value = as_value(x)
    added = range(max(len(times) - len(value.shape), 0))
    value = view(value, lambda layout: layout.expand_dims(added))
    for axis, count in enumerate(times, len(value.shape) - len(times)):
        value = _repeated(value, axis, count, inner=False)
    return value


def _regrouped(shape: Shape, layout: Layout) -> Layout:
    form = views.reshape(layout._form, shape, "C")
    form = form or views.reshape(layout._form._replace(spacing=None), shape, "C", by_digits=True)
    if form is None:
        raise LayoutError
    return wrap(form)


def _repeated(value: Value, axis: int, times: int, inner: bool) -> Value:
    """An axis gains a digit that stands still: its lightest with `inner`, or else its heaviest."""
    extent, new = value.shape[axis], axis + 1 if inner else axis
    wide, shape = (
        (*value.shape[:new], times, *value.shape[new:]),
        _with(value.shape, axis, extent * times),
    )
    try:
        return view(value, lambda old: _regrouped(shape, old.expand_dims(new).broadcast_to(wide)))
    except LayoutError:
        return _taken(value, {axis: (np.repeat if inner else np.tile)(np.arange(extent), times)})


def _padding_runs(extent: int, first: int, stop: int, mode: str) -> Iterator[_Run]:
    """For the indices from `first` to `stop` of an axis that goes on for ever in both ways."""
    half = extent - 1 if mode == "reflect" else extent
    while first < stop:
        if 0 <= first < extent:
            run = _Run(extent - first, first, 1)
        elif mode == "edge" or extent == 1:
            run = _Run(-first, 0, 0) if first < 0 else _Run(stop - first, extent - 1, 0)
        elif mode == "wrap":
            run = _Run(extent - first % extent, first % extent, 1)
        elif (place := first % (2 * half)) < half:
            run = _Run(half - place, place, 1)
        else:
            run = _Run(2 * half - place, extent - 1 - (place - half), -1)
        yield (run := run._replace(length=minimum(run.length, stop - first)))
        first += run.length


def _from_runs(value: Value, runs: Sequence[Sequence[_Run]]) -> Value:
    shape = tuple(sum(run.length for run in axis_runs) for axis_runs in runs)
    if not math.prod(shape):
        return table(np.empty(shape, value.dtype))
    if math.prod(map(len, runs)) > _MOST_PIECES:
        indices = {
            axis: np.concatenate([run.first + run.step * np.arange(run.length) for run in along])
            for axis, along in enumerate(runs)
            if len(along) > 1
        }
        return _assembled([Piece(_taken(value, indices), whole(shape))], value, shape)
    places = []
    for axis_runs in runs:
        ends = itertools.accumulate((run.length for run in axis_runs), initial=0)
        places.append(list(zip(itertools.starmap(Interval, itertools.pairwise(ends)), axis_runs)))
    pieces = []
    for choice in itertools.product(*places):
        key = tuple(run.source for _, run in choice)
        pieces.append(Piece(view(value, partial(_sliced, key)), tuple(box for box, _ in choice)))
    return _assembled(pieces, value, shape) if shape else value


def _taken(value: Value, indices: dict[int, NDArray]) -> Value:
    """Each of these axes on its own, as `np.ix_` does."""
    first, last = min(indices), max(indices)
    positions = {
        axis: table(
            indices.get(axis, np.arange(value.shape[axis])).reshape(-1, *[1] * (last - axis))
        )
        for axis in range(first, last + 1)
    }
    return gathers.at(value, positions, first)


def _assembled(pieces: Sequence[Piece], model: Value, shape: Shape) -> Value:
    model = materialised(model)
    return assembled(pieces, dense_layout(leader(model, model.shape), shape), priority_of(model))


def _sliced(key: tuple[object, ...], layout: Layout) -> Layout:
    return layout[key]


def _with(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])
