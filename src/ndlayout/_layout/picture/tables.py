"""Chooses the cells to show. What is too long keeps its ends and the places where it changes."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from .. import index_maths
from ..axis import Axis
from ..form import Form
from .cells import Cell, Finder, at_index

Picks = list[int | None]  # None stands for a run that is left out

_MOST_COLUMNS = 16
_MOST_ROWS = 20
_MOST_CELLS = 200  # in all planes together


class Table(NamedTuple):
    rows: Picks
    columns: Picks
    cell: Callable[[int, int], Cell | None]  # of a row and a column; None past the end
    plane: tuple[int, ...] = ()  # a logical table's index along the axes that it does not span


def long_axes(form: Form) -> list[int]:
    """The axes that are drawn. Along the others, the index is always 0."""
    return [number for number, axis in enumerate(form.axes) if axis.padded > 1]


def logical(form: Form, most_columns: int) -> list[Table | None]:
    """The planes of the last two long axes, with their padding."""
    spanned = long_axes(form)[-2:]
    leading = form.axes[: min(spanned, default=0)]
    shape = tuple(axis.padded for axis in leading)
    count = math.prod(shape)
    side = _MOST_COLUMNS if count == 1 else 8 if count <= 4 else 6
    down, across = [None, None, *spanned][-2:]

    def along(number: int | None, most: int) -> Picks:
        if number is None:
            return [0]
        axis = form.axes[number]
        return pick(axis.padded, [*_landmarks(axis), *range(side if count == 1 else 0)], most)

    rows, columns = along(down, side), along(across, min(side, most_columns))

    def table(plane: tuple[int, ...]) -> Table:
        def cell(row: int, column: int) -> Cell:
            index = dict([*enumerate(plane), (down, row), (across, column)])
            return at_index(form, [index.get(number, 0) for number in range(len(form.axes))])

        return Table(rows, columns, cell, plane)

    marks = [index_maths.ravel(index, shape) for index in _landmark_indices(leading)]
    most = min(max(_MOST_CELLS // (len(rows) * len(columns)), 10), _MOST_COLUMNS)
    planes = pick(count, marks, most)
    return [None if n is None else table(index_maths.unravel(n, shape)) for n in planes]


def memory(form: Form, most_columns: int) -> Table:
    """The span, in rows that are labelled by their first offset."""
    length, finder = _row_length(form, most_columns), Finder(form)
    marks = [index_maths.offset(form, index) for index in _landmark_indices(form.axes)]
    last = index_maths.offset(form, [axis.extent - 1 for axis in form.axes])
    marks = [index_maths.offset(form, [0] * len(form.axes)), last, *marks]
    rows = [*(mark // length for mark in marks), 2, 3]
    columns = [*(mark % length + after for mark in marks for after in (0, 1)), *range(most_columns)]

    def cell(row: int, column: int) -> Cell | None:
        return finder.at_offset(row + column) if row + column < form.span else None

    starts = [row and row * length for row in pick(-(-form.span // length), rows, _MOST_ROWS)]
    return Table(starts, pick(length, columns, most_columns), cell)


def pick(count: int, landmarks: Iterable[int], most: int) -> Picks:
    """All, or else both ends and as many landmarks as make `most` entries, breaks included."""
    if count <= most:
        return list(range(count))
    chosen = {0, count - 1}
    for wanted in chain([1], landmarks):
        if 0 <= wanted < count and len(_with_breaks(chosen | {wanted})) <= most:
            chosen.add(wanted)
    return _with_breaks(chosen)


def _with_breaks(chosen: set[int]) -> Picks:
    picks: Picks = []
    previous = -1
    for number in sorted(chosen):
        if number > previous + 1:  # a break takes as much room as the one entry that it would hide
            picks.append(previous + 1 if number == previous + 2 else None)
        picks.append(previous := number)
    return picks


def _landmarks(axis: Axis) -> list[int]:
    """Where the padding starts, and where each digit first turns over; the most telling first."""
    marks = [axis.extent - 1, axis.extent] if axis.padded > axis.extent else []
    for weight, _, _ in axis.digits:
        left = weight - axis.start % weight if axis.step > 0 else axis.start % weight + 1
        turn = -(-left // abs(axis.step))
        marks += [turn, turn - 1]
    return [mark for mark in dict.fromkeys([*marks, axis.extent - 1]) if 0 < mark < axis.padded]


def _landmark_indices(axes: Sequence[Axis]) -> list[tuple[int, ...]]:
    """Each is a landmark of one axis, and 0 along the others. The axes take turns, last first."""
    by_axis = [
        [(*[0] * number, mark, *[0] * (len(axes) - number - 1)) for mark in _landmarks(axis)]
        for number, axis in reversed(list(enumerate(axes)))
    ]
    return [index for turn in zip_longest(*by_axis) for index in turn if index]


def _row_length(form: Form, most: int) -> int:
    """A length at which the pattern repeats down the columns, if possible one that fits."""
    if most < 3:  # there is no room to leave columns out
        return 1
    strides = {abs(dim.stride) for dim in form.physical_axes() if dim.extent > 1} - {0, 1}

    def repeats(length: int) -> bool:
        inner = max((stride for stride in strides if stride <= length), default=0)
        outer = (stride for stride in strides if stride > length)
        return bool(inner) and not length % inner and not any(stride % length for stride in outer)

    fitting = list(filter(repeats, range(2, most + 1)))
    natural = [length for length in fitting if length in strides and length >= 4]
    longer = min((stride for stride in strides if stride > most), default=most)
    return min(max(natural or fitting or [longer]), form.span)
