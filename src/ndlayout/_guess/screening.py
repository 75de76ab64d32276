"""Picks the few layouts, out of very many, that are worth fitting.

The samples are in rising order of the reference's value. In the right layout the dump's items rise
too, whatever their scale, rounding or saturation. Counting the pairs that do needs no fit, and no
junk value can outweigh the others. Each round looks at more samples in fewer layouts.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._dtypes import NDArray
from .candidates import Basis, Family
from .items import Items
from .reindexing import Reindexing
from .sampling import Sample

# Samples looked at, layouts kept, and the channels that they come from if each has its own scale.
_ROUNDS = (20, 2048, 2), (128, 96, 12), (2048, 8, 64)
_BATCH = 2048  # layouts, so that their samples stay in the cache
_HOPELESS = 0.15
_AS_IT_IS = Reindexing()


class Finalist(NamedTuple):
    family: Family
    outer: int
    tile: int
    coefficients: NDArray
    agreement: float

    @property
    def header(self) -> int:
        """In items."""
        return int(self.family.outers.bases[self.outer])


class _Round(NamedTuple):
    indices: NDArray
    lower: NDArray  # with `higher`, pairs of samples
    higher: NDArray
    survivors: int

    @classmethod
    def of(
        cls, pool: Sample, axis: int | None, count: int, survivors: int, channels: int
    ) -> "_Round":
        """With an `axis`, both of a pair have the same position along it."""
        sample = pool.spread(count) if axis is None else pool.by_channel(count, axis, channels)
        count = sample.values.size
        groups = np.zeros(count, np.intp) if axis is None else sample.indices[axis]
        longest = max(np.bincount(groups).max(initial=0) * 2 // 3, 1)
        lags = np.unique(np.geomspace(1, longest, 9).round().astype(int))
        lower = np.concatenate([np.arange(count - lag) for lag in lags])
        higher = np.concatenate([np.arange(lag, count) for lag in lags])
        rises = (sample.values[lower] < sample.values[higher]) & (groups[lower] == groups[higher])
        return cls(sample.indices, lower[rises], higher[rises], survivors)

    def agreement(self, offsets: NDArray, items: Items) -> NDArray:
        """Kendall's tau-b for each column of `offsets`, in whichever kind of number it is best."""
        bits = np.ascontiguousarray(items.bits(offsets.astype(np.intp)))
        total = np.min_scalar_type(self.lower.size)
        best = np.zeros(bits.shape[1], np.float32)
        for kind in items.kinds if self.lower.size else "":
            keys = _ordered_as(kind, bits)
            lower, higher = keys[self.lower], keys[self.higher]
            rising, falling = (
                pairs.view(np.uint8).sum(axis=0, dtype=total).astype(np.float32)
                for pairs in (lower < higher, lower > higher)
            )
            untied = np.maximum(rising + falling, 1)
            np.maximum(best, (rising - falling) / np.sqrt(untied * self.lower.size), out=best)
        return best


class Screen:
    """The rounds for one reference."""

    def __init__(self, pool: Sample, basis: Basis) -> None:
        self._pool, self._basis = pool, basis
        self._rounds: dict[int | None, list[_Round]] = {}

    def finalists(
        self,
        families: Iterable[Family],
        items: Items,
        reindexing: Reindexing = _AS_IT_IS,
        axis: int | None = None,
    ) -> list[Finalist]:
        """The likeliest layouts, in their given order. The scale may vary along `axis`."""
        if axis not in self._rounds:
            self._rounds[axis] = [_Round.of(self._pool, axis, *sizes) for sizes in _ROUNDS]
        first, *others = self._rounds[axis]

        def terms(round_: _Round) -> NDArray:
            return self._basis.terms(reindexing.stored_indices(round_.indices, self._basis.shape))

        screened, numbers = self._first_round(first, terms(first), families, items)
        if not numbers.size:
            return []
        starts = np.cumsum([0, *(family.layouts for family in screened)])
        owners = np.searchsorted(starts, numbers, side="right") - 1
        tile_counts = np.array([len(family.tiles) for family in screened])
        outers, tiles = np.divmod(numbers - starts[owners], tile_counts[owners])
        coefficients = np.concatenate(
            [
                screened[owner].outers.by_digit(outers[owners == owner])
                @ self._basis.digits(screened[owner])
                + self._basis.tiles(screened[owner])[tiles[owners == owner]]
                for owner in np.unique(owners)
            ]
        )
        # Many are other spellings of the same offsets. The first is the simplest.
        firsts = {row.tobytes(): n for n, row in reversed(list(enumerate(coefficients + 0.0)))}
        alive = np.sort(list(firsts.values()))
        for later in others:
            # Not BLAS: at this size its threads cost more than they save.
            offsets = np.einsum("st,lt->sl", terms(later), coefficients[alive])
            agreement = later.agreement(offsets, items)
            if not (best := _best(agreement, later.survivors)).size:
                return []
            alive, agreement = alive[best], agreement[best]
        return [
            Finalist(screened[owners[n]], int(outers[n]), int(tiles[n]), coefficients[n], score)
            for n, score in zip(alive, agreement.tolist())
        ]

    def _first_round(
        self, first: _Round, terms: NDArray, families: Iterable[Family], items: Items
    ) -> tuple[list[Family], NDArray]:
        """The families that it saw, and the best layouts, numbered through all of them."""
        screened = list[Family]()

        def offsets() -> Iterator[NDArray]:
            for family in families:
                screened.append(family)
                tiles = terms @ self._basis.tiles(family).T
                digits = terms @ self._basis.digits(family).T
                step = _BATCH // len(family.tiles)
                for start in range(0, len(family.outers.orders), step):
                    outers = digits @ family.outers.by_digit(slice(start, start + step)).T
                    yield (outers[:, :, None] + tiles[:, None, :]).reshape(len(outers), -1)

        agreements = [first.agreement(batch, items) for batch in _batched(offsets())]
        return screened, _best(
            np.concatenate([np.empty(0, np.float32), *agreements]), first.survivors
        )


def _batched(parts: Iterable[NDArray]) -> Iterator[NDArray]:
    waiting, columns = [], 0
    for part in parts:
        waiting.append(part)
        columns += part.shape[1]
        if columns >= _BATCH // 2:
            yield np.hstack(waiting)
            waiting, columns = [], 0
    if waiting:
        yield np.hstack(waiting)


def _best(agreement: NDArray, count: int) -> NDArray:
    """The indices of the highest, in their own order. Of equals, the earliest stay."""
    least = np.partition(agreement, -count)[-count] if agreement.size > count else 0
    indices = np.flatnonzero(agreement >= max(least, _HOPELESS))
    return np.sort(indices[np.argsort(-agreement[indices], kind="stable")[:count]])


def _ordered_as(kind: str, bits: NDArray) -> NDArray:
    """Integers in the order of the numbers that `bits` stand for. All floats order alike."""
    if kind == "u":
        return bits
    signed = bits.view(f"i{bits.itemsize}")
    if kind == "i":
        return signed
    keys: NDArray = signed ^ ((signed >> (8 * bits.itemsize - 1)) & np.iinfo(signed.dtype).max)
    return keys
