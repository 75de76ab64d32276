"""What a conversion did."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .._text import aligned, printable

HEADINGS = "tensors", "from", "to", "note"


class Change(NamedTuple):
    """Of one tensor. Each side is a scheme, or a dtype and a layout."""

    before: str
    after: str
    note: str


@dataclass(frozen=True)
class Conversion:
    """What `convert` returns. It prints as the command's report."""

    tensors: Mapping[str, Change] = field(default_factory=dict)
    """By name: `.before`, `.after`, and a `.note` such as "lossless" or why it was kept."""
    remarks: tuple[str, ...] = ()
    """What was written, dropped or left out."""
    tradeoff: tuple[tuple[int, float], ...] = ()
    """With `size=`: the bytes and estimated divergence of the choice, and then of others."""

    def _rows(self) -> list[list[str]]:
        return [
            [str(count), *change] for change, count in Counter(self.tensors.values()).most_common()
        ]

    def __repr__(self) -> str:
        table = aligned([list(HEADINGS), *self._rows()]) if self.tensors else []
        return "\n".join(map(printable, [*table, *self.remarks]))
