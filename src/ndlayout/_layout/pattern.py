"""What a format says once it is parsed, and the way from it to a form and back."""

import math
from functools import lru_cache
from typing import NamedTuple

from .._symbols import fixed
from .axis import Axis, Digit
from .errors import MAX_BYTES, LayoutError, Shape
from .form import Form, Gap, Spacing

LETTERS = "abcdefghijklmnopqrstuvwxyz"
MAX_LENGTH = 256  # of a format


class TagEntry(NamedTuple):
    """One digit of a tag."""

    axis: int
    level: int = 0  # 0 for the axis' outermost digit, then 1, 2... for its blocks
    block: int = 0  # how many values a block has


class Pattern(NamedTuple):
    """A format with its letters bound to axes. `pads` and `gaps` have one entry for each."""

    entries: tuple[TagEntry, ...]  # slowest first
    pads: tuple[int | None, ...]
    gaps: tuple[Gap | None, ...]
    tail: int = 1
    sized: bool = False  # whether the item size chose the blocks

    @classmethod
    def plain(cls, order: range) -> "Pattern":
        return cls(tuple(map(TagEntry, order)), (None,) * len(order), (None,) * len(order))

    @property
    def ndim(self) -> int:
        return len(self.pads)

    @property
    def needs_itemsize(self) -> bool:
        return self.sized or self.tail > 1 or any(self.gaps)

    @property
    def pads_extents(self) -> bool:
        """Whether the logical shape cannot be read off the physical one."""
        return len(self.entries) > self.ndim or any(pad is not None for pad in self.pads)

    def weight(self, entry: TagEntry) -> int:
        """The product of the lighter blocks of its axis."""
        return math.prod(
            block
            for axis, level, block in self.entries
            if axis == entry.axis and level > entry.level
        )


def build(pattern: Pattern, shape: Shape, itemsize: float | None) -> Form:
    """Lays `shape` out from the fastest digit to the slowest."""
    if (sized := pattern.needs_itemsize) and itemsize is None:
        raise needs_dtype()
    unit = itemsize or 1
    blocks, entries = _weighed(pattern)
    padded = list(map(_padded_extent, range(len(shape)), shape, pattern.pads, blocks))

    digits: list[list[tuple[int, Digit]]] = [[] for _ in shape]
    run = 1
    for position, (axis, level, block), weight in entries:
        if level == 0 and (gap := pattern.gaps[axis]):
            run = _spaced(run, gap, unit, axis)
        digits[axis].append((level, Digit(weight, run, position)))
        run *= block or padded[axis] // blocks[axis] or 1
    run = _aligned(run, pattern.tail, unit) if pattern.tail > 1 else run
    if run * unit > MAX_BYTES:
        raise LayoutError(
            f"it takes {run * unit} {'bytes' if itemsize else 'elements'}; the limit is 2**63 - 1"
        )

    ordered = [(d[0][1],) if len(d) == 1 else tuple(dict(sorted(d)).values()) for d in digits]
    spacing = Spacing(unit, pattern.gaps, pattern.tail) if sized else None
    return Form(0, tuple(map(Axis, shape, padded, ordered)), 0 if 0 in shape else run, spacing)


@lru_cache(maxsize=256)
def _weighed(pattern: Pattern) -> tuple[list[int], list[tuple[int, TagEntry, int]]]:
    """Each axis' block; and each entry between its position and its weight, the fastest first."""
    entries = [(n, entry, pattern.weight(entry)) for n, entry in enumerate(pattern.entries)]
    return [pattern.weight(TagEntry(axis)) for axis in range(pattern.ndim)], entries[::-1]


def needs_dtype() -> LayoutError:
    return LayoutError("it depends on the item size; pass a dtype, as in dtype='float32'")


def dense_pattern(form: Form) -> Pattern:
    """The digit order and blocks of `form`, with nothing between them."""
    return _dense_pattern(*fixed([tuple([digit[::2] for digit in a.digits]) for a in form.axes]))


@lru_cache(maxsize=256)
def _dense_pattern(*axes: tuple[tuple[int, ...], ...]) -> Pattern:
    """From the weight and the position of each digit."""
    entries = {
        position: TagEntry(axis, level, digits[level - 1][0] // weight if level else 0)
        for axis, digits in enumerate(axes)
        for level, (weight, position) in enumerate(digits)
    }
    nothing = (None,) * len(axes)
    return Pattern(tuple(map(entries.__getitem__, sorted(entries))), nothing, nothing)


def pattern_of(form: Form) -> Pattern | None:
    """The pattern that gives `form`, but for its base and trailing gap; None if there is none."""
    if any(axis.start or axis.step != 1 or axis.padded % axis.block for axis in form.axes):
        return None
    pads = tuple(
        axis.padded if axis.padded - axis.extent >= axis.block else None for axis in form.axes
    )
    pattern = dense_pattern(form)._replace(pads=fixed(pads))
    itemsize = None
    if form.spacing:
        itemsize, gaps, tail = form.spacing
        pattern = pattern._replace(gaps=gaps, tail=tail, sized=True)
    try:
        rebuilt = build(pattern, form.shape, itemsize)
    except LayoutError:
        return None
    same = rebuilt._replace(base=form.base, span=form.span).identity() == form.identity()
    return pattern if same else None


def spell(pattern: Pattern) -> str | None:
    """The positional spelling; None if there are more axes than letters, or it is too long."""
    if not 0 < pattern.ndim <= len(LETTERS):
        forward = range(pattern.ndim)
        orders = {Pattern.plain(forward[::-1]): "F", Pattern.plain(forward): "C"}
        if pattern.tail > 1 and (order := orders.get(pattern._replace(tail=1, sized=False))):
            return f"{order},tail={pattern.tail}"
        return orders.get(pattern)
    text = spell_with(pattern, LETTERS)
    return text if len(text) <= MAX_LENGTH else None


def spell_with(pattern: Pattern, letters: str) -> str:
    def word(entry: TagEntry) -> str:
        letter = letters[entry.axis]
        blocks = [other for other in pattern.entries if other.axis == entry.axis and other.level]
        if not entry.level:
            return letter.upper() if blocks else letter
        if blocks == sorted(blocks):
            return f"{entry.block}{letter}"
        return f"{entry.block}{letter}({pattern.weight(entry)})"

    parts = ["".join(map(word, pattern.entries))]
    parts += [
        f"pad={letter}:{pad}" for letter, pad in zip(letters, pattern.pads) if pad is not None
    ]
    parts += [
        f"{gap.option}={letter}:{gap.nbytes}" for letter, gap in zip(letters, pattern.gaps) if gap
    ]
    if pattern.tail > 1:
        parts.append(f"tail={pattern.tail}")
    return ",".join(parts)


def _padded_extent(axis: int, extent: int, pad: int | None, block: int) -> int:
    if pad is not None and pad < extent:
        raise LayoutError(
            f"pad={pad} is less than the extent of axis {axis}; make it {extent} or more"
        )
    # An empty array has no memory, so its physical shape must be empty too.
    return _round_up(pad or extent, block) if extent else 0


def _spaced(run: int, gap: Gap, itemsize: float, axis: int) -> int:
    if gap.option == "align":
        return _aligned(run, gap.nbytes, itemsize)
    stride, rest = divmod(8 * gap.nbytes, int(8 * itemsize))
    if rest:
        raise LayoutError(
            f"a stride of {gap.nbytes} bytes on axis {axis} is not a whole number of "
            f"{itemsize}-byte items"
        )
    if stride < run:
        raise LayoutError(
            f"a stride of {gap.nbytes} bytes on axis {axis} is too short for what lies inside "
            f"it; make it {math.ceil(run * itemsize)} or more"
        )
    return stride


def _aligned(elements: int, nbytes: int, itemsize: float) -> int:
    return _round_up(elements, 8 * nbytes // math.gcd(8 * nbytes, int(8 * itemsize)))


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
