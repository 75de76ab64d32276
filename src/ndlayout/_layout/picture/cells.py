"""What lies at an index or at an offset, found in a time that does not depend on the size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from .. import index_maths
from ..axis import Axis
from ..form import Form

_PATIENCE = 200  # steps of one search; digits that nest take one each


class Kind(Enum):
    ELEMENT = "element"
    PADDING = "padding"
    GAP = "gap"
    UNKNOWN = "not found"


@dataclass(frozen=True)
class Cell:
    kind: Kind
    offset: int
    index: tuple[int, ...] = ()


def at_index(form: Form, index: Sequence[int]) -> Cell:
    """The index may reach into the padding."""
    inside = all(i < axis.extent for i, axis in zip(index, form.axes))
    kind = Kind.ELEMENT if inside else Kind.PADDING
    return Cell(kind, index_maths.offset(form, index), tuple(index))


class Finder:
    """`Layout.index`, which also tells padding from gaps, and gives up rather than take long.

    Where strides interleave, finding an index is a knapsack problem.
    """

    def __init__(self, form: Form) -> None:
        self._form = form
        self._digits = index_maths.unknowns(form)
        self._unit = math.gcd(*(digit.stride for digit in self._digits)) or 1

    def at_offset(self, offset: int) -> Cell:
        form, rest = self._form, offset - self._form.base
        if rest % self._unit:
            return Cell(Kind.GAP, offset)
        for step, numbers in enumerate(self._search(0, rest, [0] * len(form.axes))):
            if step > _PATIENCE:
                return Cell(Kind.UNKNOWN, offset)
            if numbers is not None:
                index = list(map(_index_of, form.axes, numbers))
                if min(index, default=0) >= 0:
                    return at_index(form, index)
        return Cell(Kind.GAP, offset)

    def _search(self, depth: int, rest: int, numbers: list[int]) -> Iterator[list[int] | None]:
        """Each axis' number for every solution, and None for every step on the way."""
        if depth == len(self._digits):
            yield None if rest else numbers
            return
        digit = self._digits[depth]
        for value in digit.candidates(rest):
            yield None
            more = numbers.copy()
            more[digit.axis] += value * digit.weight
            yield from self._search(depth + 1, rest - value * digit.stride, more)


def is_broadcast(axis: Axis) -> bool:
    return axis.extent > 1 and not any(digit.stride for digit in axis.digits)


def _index_of(axis: Axis, number: int) -> int:
    """Negative if the axis skips this number."""
    index, miss = divmod(number - axis.start, axis.step)
    return -1 if miss or index >= axis.padded else index
