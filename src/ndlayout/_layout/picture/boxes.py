"""Boxes on a grid of characters, and the ways to put them together."""

import textwrap
from collections.abc import Iterable
from enum import Enum, auto
from typing import NamedTuple

from .cells import Cell, Kind


class Role(Enum):
    """What a box is, if it is not a cell."""

    TITLE = auto()
    HEADING = auto()
    NOTE = auto()
    RULER = auto()  # the number of a row or a column
    BREAK_ACROSS = auto()
    BREAK_DOWN = auto()


class Box(NamedTuple):
    """One line high."""

    x: int
    y: int
    width: int
    role: Role | Kind
    text: str = ""
    colour: str | None = None
    cell: Cell | None = None


Boxes = list[Box]


def size(boxes: Boxes) -> tuple[int, int]:
    return (
        max((box.x + box.width for box in boxes), default=0),
        max((box.y + 1 for box in boxes), default=0),
    )


def printable(text: str) -> str:
    """A format may hold white space that neither XML nor a terminal should get."""
    return "".join(character if character.isprintable() else " " for character in text)


def words(text: str, role: Role, width: int) -> Boxes:
    return stacked(*(one_line(line, role) for line in textwrap.wrap(printable(text), width)))


def one_line(text: str, role: Role) -> Boxes:
    return [Box(0, 0, len(text), role, text)] if text else []


def stacked(*parts: Boxes, gap: int = 0) -> Boxes:
    whole: Boxes = []
    for part in parts:
        whole += moved(part, 0, size(whole)[1] + gap if whole else 0)
    return whole


def beside(parts: Iterable[Boxes], gap: int) -> Boxes:
    whole: Boxes = []
    for part in parts:
        whole += moved(part, size(whole)[0] + gap if whole else 0, 0)
    return whole


def moved(boxes: Boxes, right: int, down: int) -> Boxes:
    return [box._replace(x=box.x + right, y=box.y + down) for box in boxes]
