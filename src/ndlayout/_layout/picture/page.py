"""Places a picture's cells and words on a grid of characters."""

import math
from collections.abc import Callable

from ..form import Form
from . import tables
from .boxes import Box, Boxes, Role, beside, moved, one_line, size, stacked, words
from .cells import Cell, Kind
from .labels import PALETTE, Labels
from .tables import Picks, Table

_BETWEEN_PANELS = 5
_BREAK = 3
_NARROWEST = 40
_MEMORY_COLUMNS = 16, 8, 4  # each is tried


def arrange(form: Form, title: str, name: str | None, width: int, coloured: bool = True) -> Boxes:
    """It is wider than `width` only if the fewest columns of cells are."""
    width = max(width, _NARROWEST)
    head = stacked(words(title, Role.TITLE, width), words(_summary(form), Role.NOTE, width))
    if not form.size:
        return head
    labels = Labels(form, name, coloured)
    memories = [_memory(form, labels, width, most) for most in _MEMORY_COLUMNS]
    counts = [sum(box.cell is not None for box in memory) for memory in memories]
    planes, bodies = _Planes(form, labels, width), []
    for memory in (memory for memory, count in zip(memories, counts) if count == max(counts)):
        room = width - size(memory)[0] - _BETWEEN_PANELS
        if size(left := planes.panel(room))[0] <= room:
            bodies.append((False, beside([left, memory], _BETWEEN_PANELS)))
        bodies.append((True, stacked(planes.panel(width), memory, gap=1)))
    # The most compact one. Side by side is easier to read, which is worth some room.
    _, body = min(bodies, key=lambda one: math.prod(size(one[1])) * (1.25 if one[0] else 1))
    return stacked(head, body, _legend(labels, body), gap=1)


def _summary(form: Form) -> str:
    if not form.size:
        return "No elements, and no memory."
    padding = form.padded_size - form.size
    return (
        f"{form.size:,} element{'s' if form.size > 1 else ''}"
        + (f" and {padding:,} of padding" if padding else "")
        + f", in a span of {form.span:,}"
    )


class _Planes:
    """The logical array. Its planes share their rulers, and flow in lines like words."""

    def __init__(self, form: Form, labels: Labels, width: int) -> None:
        longest = str(max((axis.padded for axis in form.axes), default=0))
        room = width - max(len(longest), len(labels.corner())) - 1 - _BREAK
        # After broadcasting, a ruler's numbers may be longer than the cells'.
        chosen = tables.logical(form, room // _cell_width(str(form.span - 1), longest))
        shown = [table for table in chosen if table]
        rows, columns = shown[0].rows, shown[0].columns
        cell_width = _cell_width(str(form.span - 1), str(columns[-1]))
        self._gap = _BREAK + 2 if None in chosen else 2
        self._planes = []
        for table, following in zip(chosen, [*chosen[1:], shown[0]]):
            if table:
                caption = one_line(labels.plane(table.plane), Role.HEADING)
                grid = _grid(table, labels, cell_width, lambda cell: str(cell.offset))
                self._planes.append((stacked(caption, grid), following is None))
        top = size(self._planes[0][0])[1] - len(rows)
        numbered = rows if len(tables.long_axes(form)) > 1 else []
        self._ruler = moved(_ruler(labels.corner(), numbered), 0, top - 1)
        self._middle = top + (len(rows) - 1) // 2

    def panel(self, width: int) -> Boxes:
        """In lines of equal length, so that the planes also form columns."""
        planes, gap = self._planes, self._gap
        plane_width = max(size(plane)[0] for plane, _ in planes)
        fitting = max((width - size(self._ruler)[0]) // (plane_width + gap), 1)
        each = math.ceil(len(planes) / math.ceil(len(planes) / fitting))
        lines = []
        for first in range(0, len(planes), each):
            line: Boxes = []
            for number, (plane, broken) in enumerate(planes[first : first + each]):
                if broken:
                    plane = [*plane, Box(plane_width + 1, self._middle, _BREAK, Role.BREAK_ACROSS)]
                line += moved(plane, number * (plane_width + gap), 0)
            lines.append(beside([self._ruler, line], 1))
        return _panel("Logical array", "each cell gives its offset", stacked(*lines))


def _memory(form: Form, labels: Labels, width: int, most: int) -> Boxes:
    widest = labels.index([axis.extent - 1 for axis in form.axes])
    room = width - len(str(form.span)) - 1
    while True:  # a ruler's numbers may be longer than the cells', and depend on the columns
        table = tables.memory(form, most)
        cell_width = _cell_width(widest, f"+{table.columns[-1]}")
        fitting = max(room // cell_width, 1)
        if most <= fitting:
            break
        most = fitting
    grid = _grid(table, labels, cell_width, lambda cell: labels.index(cell.index), "+")
    note = f"each cell gives its index {labels.index_letters()}"
    return _panel("Memory", note, beside([_ruler("", table.rows), grid], 1))


def _ruler(corner: str, rows: Picks) -> Boxes:
    texts = [corner, *("" if row is None else str(row) for row in rows)]
    width = max(map(len, texts))
    return [Box(width - len(t), y, len(t), Role.RULER, t) for y, t in enumerate(texts) if t]


def _grid(
    table: Table, labels: Labels, width: int, text_of: Callable[[Cell], str], sign: str = ""
) -> Boxes:
    """The cells, under the numbers of their columns."""
    boxes, x = [], 0
    for column in table.columns:
        if column is None:
            shown = (y for y, row in enumerate(table.rows, 1) if row is not None)
            boxes += [Box(x, y, _BREAK, Role.BREAK_ACROSS) for y in shown]
            x += _BREAK
            continue
        boxes.append(Box(x, 0, width, Role.RULER, f"{sign}{column}"))
        for y, row in enumerate(table.rows, 1):
            if row is None:
                boxes.append(Box(x, y, width, Role.BREAK_DOWN))
            elif (cell := table.cell(row, column)) and cell.kind is Kind.ELEMENT:
                colour = labels.colour(cell.index)
                boxes.append(Box(x, y, width, cell.kind, text_of(cell), colour, cell))
            elif cell:
                boxes.append(Box(x, y, width, cell.kind, cell=cell))
        x += width
    return boxes


def _legend(labels: Labels, body: Boxes) -> Boxes:
    entries = []
    if labels.coloured is not None:
        swatches = [Box(n, 0, 1, Kind.ELEMENT, colour=PALETTE[n]) for n in range(3)]
        entries.append((swatches, f"colour by {labels.letters[labels.coloured]}"))
    present = {box.role for box in body}
    for kind in Kind.PADDING, Kind.GAP, Kind.UNKNOWN:
        if kind in present:
            entries.append(([Box(0, 0, 3, kind)], kind.value))
    keys = [beside([key, one_line(text, Role.NOTE)], 1) for key, text in entries]
    return beside(keys, 3)


def _cell_width(*texts: str) -> int:
    return max(2, *map(len, texts)) + 2


def _panel(heading: str, note: str, content: Boxes) -> Boxes:
    return stacked(one_line(heading, Role.TITLE), one_line(note, Role.NOTE), content)
