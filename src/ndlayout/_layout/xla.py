"""XLA's tiled layouts, such as `{1,0:T(8,128)(2,1)}`."""

import math
import re
from itertools import dropwhile
from typing import NamedTuple

from .errors import LayoutError
from .form import Gap
from .grammar import positive
from .pattern import Pattern, TagEntry, needs_dtype

_NUMBERS = r"[0-9]+(?:,[0-9]+)*"
_LAYOUT = re.compile(
    rf"\{{(?P<order>{_NUMBERS})?(?::"
    rf"(?:T(?P<tiles>(?:\({_NUMBERS}\))+))?"
    r"(?:L\((?P<tail>[0-9]+)\))?"
    r"(?:E\((?P<bits>[0-9]+)\))?"
    r"(?:S\([0-9]+\))?"  # a memory space, which moves nothing
    r")?\}"
)
_ABSENT = -1  # XLA gives the array leading unit axes where a tile has more entries than it has


class _Dimension(NamedTuple):
    """Of the tiled array."""

    axis: int
    weight: int = 1
    extent: int = 0  # 0 for a count of tiles


def parse_xla(text: str, itemsize: float | None) -> Pattern:
    if re.search(r"[(,]\*[,)]", text):
        raise LayoutError(
            "'*' merges axes before tiling, which a layout cannot say; reshape the array to "
            "merge them, and tile that"
        )
    match = _LAYOUT.fullmatch(text)
    if not match:
        raise LayoutError(
            f"cannot read {text!r}; write the axes from fastest to slowest, and then any of T, L, "
            "E and S in that order, as in 'xla:{1,0:T(8,128)(2,1)}'"
        )
    fastest_first = [int(axis) for axis in re.findall(r"[0-9]+", match["order"] or "")]
    ndim = len(fastest_first)
    if sorted(fastest_first) != list(range(ndim)):
        raise LayoutError(f"{{{match['order']}}} must name each of the axes 0 to {ndim - 1} once")
    _check_bits(int(match["bits"] or 0), itemsize)

    tiles = [
        [positive(size, f"({tile})") for size in tile.split(",")]
        for tile in re.findall(r"\((.*?)\)", match["tiles"] or "")
    ]
    absent = [_ABSENT] * (len(tiles[0]) - ndim if tiles else 0)
    dimensions = [_Dimension(axis) for axis in absent + fastest_first[::-1]]
    for tile in tiles:
        dimensions = _tiled(dimensions, tile)
    counts = [TagEntry(axis) for axis, _, extent in dimensions if not extent and axis != _ABSENT]
    inside = [dimension for dimension in dimensions if dimension.extent > 1]
    pattern = Pattern.plain(range(ndim))._replace(entries=(*counts, *_blocks(inside)))

    tail = positive(match["tail"], f"L({match['tail']})") if match["tail"] else 1
    if any(dimension.axis == _ABSENT for dimension in inside):
        # The array fills only the start of each tile.
        items = math.prod(dimension.extent for dimension in inside)
        if ndim:
            gap = Gap("align", _nbytes(items, itemsize))
            gaps = [gap if axis == fastest_first[0] else None for axis in range(ndim)]
            pattern = pattern._replace(gaps=tuple(gaps))
        else:
            tail *= -(-items // tail)
    return pattern._replace(tail=_nbytes(tail, itemsize)) if tail > 1 else pattern


def _tiled(dimensions: list[_Dimension], tile: list[int]) -> list[_Dimension]:
    """Splits the last dimensions by `tile` and moves their inner parts to the end."""
    if len(tile) > len(dimensions):
        raise LayoutError(
            f"tile {tuple(tile)} has more entries than the {len(dimensions)} axes it could cover"
        )
    outer, inner = dimensions[: -len(tile)], []
    for (axis, weight, extent), size in zip(dimensions[-len(tile) :], tile):
        if not extent and weight > 1 and size > 1:
            raise LayoutError(
                f"tile {tuple(tile)} reaches past the tile before it, into the count of tiles; "
                "only tiles within tiles are supported"
            )
        if extent % size:
            raise LayoutError(
                f"tile {tuple(tile)} does not divide the tile before it ({size} into {extent}); "
                "a layout cannot pad inside a block"
            )
        outer.append(_Dimension(axis, weight * size, extent // size))
        inner.append(_Dimension(axis, weight, size))
    return outer + inner


def _blocks(inside: list[_Dimension]) -> list[TagEntry]:
    blocks = list(dropwhile(lambda dimension: dimension.axis == _ABSENT, inside))
    if any(block.axis == _ABSENT for block in blocks):
        raise LayoutError(
            "its tiles interleave the items with an axis that the array lacks; give the shape "
            "and the axis order a leading axis of extent 1"
        )
    return [
        TagEntry(
            axis, sum(other.axis == axis and other.weight >= weight for other in blocks), extent
        )
        for axis, weight, extent in blocks
    ]


def _check_bits(bits: int, itemsize: float | None) -> None:
    """E(0) is XLA's way to say nothing."""
    if bits and itemsize and bits != 8 * itemsize:
        raise LayoutError(
            f"E({bits}) says that an item takes {bits} bits, but this dtype takes "
            f"{8 * itemsize:g}; pass a dtype of that width, or leave E out"
        )


def _nbytes(items: int, itemsize: float | None) -> int:
    if itemsize is None:
        raise needs_dtype()
    nbytes, rest = divmod(items * int(8 * itemsize), 8)
    if rest:
        raise LayoutError(
            f"it pads to {items} items of {8 * itemsize:g} bits; that must be whole bytes"
        )
    return nbytes
