"""The layouts that a search tries, simplest first, as arrays rather than as objects.

There can be millions. Memory is a dense *tile* of blocks, and around it the remaining digits in
some order. A `Family` holds all orders and all tiles for one choice of block sizes, since those
vary independently. The size of the dump settles one gap, so a pitch is solved for, not tried.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

import numpy as np

from .._dtypes import NDArray
from .._layout.errors import Shape

_USUAL_BLOCKS = 16, 8, 4, 32, 64, 2, 128
_PAIRED_BLOCKS = *_USUAL_BLOCKS, 256, 3, 6, 12, 24, 48
_SINGLE_BLOCKS = *_PAIRED_BLOCKS, 5, 7, 10, 14, 96, 512, 1024
_SUB_BLOCKS = 2, 4, 8, 16
_ALIGNMENTS = 4, 8, 16, 32, 64, 128, 256, 512, 1024, 4096  # bytes
_PERMUTED = 6  # the digits before the last so many keep their order


class SearchDigit(NamedTuple):
    """Its value is `index[axis] // weight % extent`. An outermost digit has no `block`."""

    axis: int
    weight: int
    extent: int
    block: bool


InnerBlocks: TypeAlias = tuple[SearchDigit, ...]  # fastest first


class OuterLayouts(NamedTuple):
    """Ways to arrange digits around a tile, one in each row, with the fastest digit first."""

    orders: NDArray  # which digit
    strides: NDArray
    bases: NDArray  # the length of a header, in items

    def by_digit(self, selection: NDArray | slice) -> NDArray:
        """For each of those, the strides in the order of the digits, and then the base."""
        orders = self.orders[selection]
        rows = np.empty((len(orders), orders.shape[1] + 1))
        rows[np.arange(len(orders))[:, None], orders] = self.strides[selection]
        rows[:, -1] = self.bases[selection]
        return rows


class Family(NamedTuple):
    """The layouts made of any of `outers` around any of `tiles`."""

    digits: tuple[SearchDigit, ...]
    outers: OuterLayouts
    tiles: tuple[InnerBlocks, ...]

    @property
    def layouts(self) -> int:
        return len(self.outers.orders) * len(self.tiles)


class _Blocking(NamedTuple):
    sizes: dict[int, int]  # for each blocked axis, the product of its blocks
    tiles: tuple[InnerBlocks, ...]
    loose: tuple[SearchDigit, ...] = ()  # blocks that go among the outer digits


class _Room(NamedTuple):
    span: int
    itemsize: float


# From dense outer layouts, the counts of their digits and the room, those to try.
_Spacing: TypeAlias = Callable[[OuterLayouts, NDArray, _Room], OuterLayouts]


class SearchStage(NamedTuple):
    """A kind of layout."""

    blockings: Callable[[Shape], Iterator[_Blocking]]
    spacing: _Spacing
    fills: bool = False  # whether only a blocking that fills the dump is of use

    def families(self, shape: Shape, span: int, itemsize: float) -> Iterator[Family]:
        for sizes, tiles, loose in self.blockings(shape):
            counts = [-(-extent // sizes.get(axis, 1)) for axis, extent in enumerate(shape)]
            needed = math.prod(counts) * math.prod(sizes.values())
            if needed > span or (self.fills and needed < span):
                continue
            outer = (
                SearchDigit(axis, sizes.get(axis, 1), n, False) for axis, n in enumerate(counts)
            )
            digits = (*(digit for digit in outer if digit.extent > 1), *loose)
            orders = _orders(len(digits))
            ordered = np.array([digit.extent for digit in digits], np.int64)[orders]
            tile = math.prod(digit.extent for digit in tiles[0])
            strides = tile * np.cumprod(ordered, axis=1) // ordered
            outers = OuterLayouts(orders, strides, np.full(len(orders), span - needed))
            outers = self.spacing(outers, ordered, _Room(span, itemsize))
            if len(outers.orders):
                yield Family(digits, outers, tiles)


class Basis:
    """Every offset is linear in the terms `index[axis] // weight`, and a constant.

    So a layout is a vector of coefficients, and a product of matrices gives the offsets of many
    indices in many layouts. The terms are independent: equal offsets mean equal vectors.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        terms = [
            (axis, weight)
            for axis, extent in enumerate(shape)
            for weight in (1, *_SINGLE_BLOCKS)
            if weight < extent
        ]
        self._columns = {term: column for column, term in enumerate(terms)}
        self._tiles: dict[tuple[InnerBlocks, ...], NDArray] = {}

    def terms(self, indices: NDArray) -> NDArray:
        """A row for each index. Floats hold any offset exactly, and multiply much faster."""
        columns = [indices[axis] // weight for axis, weight in self._columns]
        return np.stack([*columns, np.ones(indices.shape[1])], axis=1)

    def offsets(self, coefficients: NDArray, indices: NDArray) -> NDArray:
        """In one layout, which needs few of the terms."""
        offsets = np.full(indices.shape[1], coefficients[-1], np.intp)
        for (axis, weight), coefficient in zip(self._columns, coefficients):
            if coefficient:
                offsets += indices[axis] // weight * int(coefficient)
        return offsets

    def digits(self, family: Family) -> NDArray:
        """A row of coefficients for a unit stride in each digit, and one for the base."""
        rows = np.zeros((len(family.digits) + 1, len(self._columns) + 1))
        for row, digit in zip(rows, family.digits):
            self._add(row, digit, 1)
        rows[-1, -1] = 1
        return rows

    def tiles(self, family: Family) -> NDArray:
        """A row of coefficients for each tile. A layout adds an outer one's to them."""
        if family.tiles not in self._tiles:
            rows = self._tiles[family.tiles] = np.zeros((len(family.tiles), len(self._columns) + 1))
            for row, tile in zip(rows, family.tiles):
                stride = 1
                for digit in tile:
                    self._add(row, digit, stride)
                    stride *= digit.extent
        return self._tiles[family.tiles]

    def _add(self, row: NDArray, digit: SearchDigit, stride: int) -> None:
        # i // w % n is i // w - n * (i // (w * n)), and a term without a column is always zero.
        if (column := self._columns.get((digit.axis, digit.weight))) is not None:
            row[column] += stride
        above = self._columns.get((digit.axis, digit.weight * digit.extent))
        if digit.block and above is not None:
            row[above] -= stride * digit.extent


# Blockings


def _unblocked(shape: Shape) -> Iterator[_Blocking]:
    yield _Blocking({}, ((),))


def _blocks_of(axes: Sequence[int], blocks: tuple[int, ...]) -> Iterator[_Blocking]:
    for block, axis in itertools.product(blocks, axes):
        yield _Blocking({axis: block}, ((SearchDigit(axis, 1, block, True),),))


def _one_block(shape: Shape) -> Iterator[_Blocking]:
    """A block of a unit axis is only a gap, which the stages with two gaps find."""
    return _blocks_of([axis for axis, extent in enumerate(shape) if extent > 1], _SINGLE_BLOCKS)


def _one_usual_block(shape: Shape) -> Iterator[_Blocking]:
    yield from _unblocked(shape)
    yield from _blocks_of(range(len(shape)), _USUAL_BLOCKS)


def _one_rare_block(shape: Shape) -> Iterator[_Blocking]:
    return _blocks_of(range(len(shape)), _SINGLE_BLOCKS[len(_USUAL_BLOCKS) :])


def _loose_block(shape: Shape) -> Iterator[_Blocking]:
    for sizes, (tile,), _ in _one_block(shape):
        yield _Blocking(sizes, ((),), tile)


def _two_blocks(shape: Shape, lengths: tuple[int, ...] = (2, 3)) -> Iterator[_Blocking]:
    blocks = _USUAL_BLOCKS if 4 in lengths else _PAIRED_BLOCKS
    for m, n in sorted(itertools.product(blocks, blocks), key=lambda p: max(map(blocks.index, p))):
        for x, y in itertools.combinations(range(len(shape)), 2):
            tiles = _tiles(x, m, y, n, lengths)
            if tiles and shape[x] * shape[y] > 1:
                yield _Blocking({x: m, y: n}, tiles)


def _both_split(shape: Shape) -> Iterator[_Blocking]:
    return _two_blocks(shape, (4,))


@cache
def _tiles(x: int, m: int, y: int, n: int, lengths: tuple[int, ...]) -> tuple[InnerBlocks, ...]:
    """The ways to interleave `m` of axis x with `n` of axis y, as in 16i16o and 4i16o4i."""

    def splits(axis: int, size: int) -> list[InnerBlocks]:
        return [(SearchDigit(axis, 1, size, True),)] + [
            (SearchDigit(axis, 1, sub, True), SearchDigit(axis, sub, size // sub, True))
            for sub in _SUB_BLOCKS
            if sub < size and size % sub == 0
        ]

    tiles = [
        (fast[0], slow[0], *fast[1:], *slow[1:])
        for pair in itertools.product(splits(y, n), splits(x, m))
        for fast, slow in (pair, pair[::-1])
        if len(fast) >= len(slow) and len(fast) + len(slow) in lengths
    ]
    return tuple(sorted(tiles, key=len))


@cache
def _orders(count: int) -> NDArray:
    fixed = max(count - _PERMUTED, 0)
    orders = [(*range(fixed), *rest)[::-1] for rest in itertools.permutations(range(fixed, count))]
    return np.array([*orders, tuple(range(count))] if fixed else orders, np.intp)


# Spacings


def _dense(outers: OuterLayouts, counts: NDArray, room: _Room) -> OuterLayouts:
    return outers


def _one_gap(outers: OuterLayouts, counts: NDArray, room: _Room) -> OuterLayouts:
    """What is left over lies between two digits, or after them all, or before them all."""
    if not outers.bases[0]:
        return outers
    return _joined(_filling(outers, counts, room), _without_header(outers), outers)


def _two_gaps(outers: OuterLayouts, counts: NDArray, room: _Room) -> OuterLayouts:
    """One stride is aligned or one extent is padded, and the rest is left over further out."""
    units = [int(nbytes // room.itemsize) for nbytes in _ALIGNMENTS if nbytes > room.itemsize]
    multiples = np.array(_USUAL_BLOCKS)
    variants = []
    for level in range(counts.shape[1]):
        dense = outers.strides[:, level, None]
        options = [-(-dense // units) * units]
        if level:
            count, stride = counts[:, level - 1, None], outers.strides[:, level - 1, None]
            options += [
                stride * -(-count // multiples) * multiples,
                stride * (count + np.arange(1, 5)),
            ]
        wider = np.sort(np.hstack(options), axis=1)
        is_new = np.diff(wider, axis=1, prepend=dense) > 0
        chosen, columns = np.nonzero(is_new & (wider <= _widest(counts, room)[:, level, None]))
        inner = _widened(outers, chosen, np.full(len(chosen), level), wider[chosen, columns])
        variants += [_filling(inner, counts[chosen], room, level + 1), inner]
    return _joined(*variants) if variants else outers


def _no_last_gap(outers: OuterLayouts, counts: NDArray, room: _Room) -> OuterLayouts:
    """What is left over lies between rows, and the dump ends with the last row's last element."""
    gaps = _steps(counts) - 1
    pitch, rest = np.divmod(room.span - outers.strides, gaps)
    chosen, levels = np.nonzero((rest == 0) & (pitch > outers.strides))
    return _widened(outers, chosen, levels, pitch[chosen, levels])


def _steps(counts: NDArray) -> NDArray:
    """How often each digit's stride fits in a dense layout: its count times the slower ones'."""
    return np.cumprod(counts[:, ::-1], axis=1)[:, ::-1]


def _widest(counts: NDArray, room: _Room) -> NDArray:
    """The longest stride that each digit can have."""
    return room.span // _steps(counts)


def _filling(outers: OuterLayouts, counts: NDArray, room: _Room, first: int = 0) -> OuterLayouts:
    """Each of them with each stride from level `first` on that can grow to just fill the room."""
    widest, rest = np.divmod(room.span, _steps(counts))
    fills = (rest == 0) & (widest > outers.strides)
    fills[:, :first] = False
    chosen, levels = np.nonzero(fills)
    return _widened(outers, chosen, levels, widest[chosen, levels])


def _widened(
    outers: OuterLayouts, chosen: NDArray, levels: NDArray, strides: NDArray
) -> OuterLayouts:
    """The chosen ones, each with a new stride at its level, which the slower digits follow."""
    old = outers.strides[chosen]
    scaled = old // outers.strides[chosen, levels][:, None] * strides[:, None]
    slower = np.arange(old.shape[1]) >= levels[:, None]
    return OuterLayouts(outers.orders[chosen], np.where(slower, scaled, old), np.zeros_like(chosen))


def _without_header(outers: OuterLayouts) -> OuterLayouts:
    return outers._replace(bases=np.zeros_like(outers.bases))


def _joined(*parts: OuterLayouts) -> OuterLayouts:
    return OuterLayouts(*map(np.concatenate, zip(*parts)))


STAGES = (
    SearchStage(_unblocked, _one_gap),
    SearchStage(_one_block, _dense, fills=True),
    SearchStage(_two_blocks, _dense, fills=True),
    SearchStage(_one_block, _one_gap),
    SearchStage(_both_split, _dense, fills=True),
    SearchStage(_loose_block, _dense, fills=True),
    SearchStage(_one_usual_block, _no_last_gap),
    SearchStage(_one_usual_block, _two_gaps),
    SearchStage(_two_blocks, _one_gap),
    SearchStage(_one_rare_block, _two_gaps),
)
