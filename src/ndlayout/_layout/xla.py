"""XLA's tiled layouts, such as `{1,0:T(8,128)(2,1)}`."""

import re

from .errors import LayoutError
from .grammar import positive
from .recipe import Piece, Recipe

_NUMBERS = r"[0-9]+(?:,[0-9]+)*"
# S(n) names a memory space and moves nothing.
_LAYOUT = re.compile(rf"\{{({_NUMBERS})?(?::(?:T((?:\({_NUMBERS}\))+))?(?:S\([0-9]+\))?)?\}}")

# A dimension of the tiled array: (axis, weight, extent). The count of tiles has extent 0.
_Dimension = tuple[int, int, int]


def parse_xla(text: str) -> Recipe:
    if "*" in text:
        raise LayoutError(
            "'*' merges axes before tiling, which a layout cannot say; reshape the array to "
            "merge them, and tile that"
        )
    match = _LAYOUT.fullmatch(text)
    if not match:
        raise LayoutError(
            f"cannot read {text!r}; write the axes from fastest to slowest and then any tiles, "
            "as in 'xla:{1,0:T(8,128)(2,1)}'"
        )
    fastest_first = [int(axis) for axis in re.findall(r"[0-9]+", match[1] or "")]
    ndim = len(fastest_first)
    if sorted(fastest_first) != list(range(ndim)):
        raise LayoutError(f"{{{match[1]}}} must name each of the axes 0 to {ndim - 1} once")

    dimensions = [(axis, 1, 0) for axis in reversed(fastest_first)]
    for tile in re.findall(r"\((.*?)\)", match[2] or ""):
        dimensions = _tiled(dimensions, [positive(size, f"({tile})") for size in tile.split(",")])

    dimensions = [dimension for dimension in dimensions if dimension[2] != 1]
    blocks = [(axis, weight) for axis, weight, extent in dimensions if extent]
    pieces = tuple(
        Piece(axis, sum(a == axis and w >= weight for a, w in blocks) if extent else 0, extent)
        for axis, weight, extent in dimensions
    )
    return Recipe.plain(range(ndim))._replace(pieces=pieces)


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
        outer.append((axis, weight * size, extent // size))
        inner.append((axis, weight, size))
    return outer + inner
