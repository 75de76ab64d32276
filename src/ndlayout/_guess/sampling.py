"""The few elements of a reference that a search looks at."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._array.array import Array
from .._dtypes import NDArray
from .._layout import Layout, slabs
from .._program.arrays import take

_POOL = 1 << 15
_ENOUGH = 64  # elements that differ from the commonest value


class Sample(NamedTuple):
    """Finite values, in random order unless `spread` chose them."""

    indices: NDArray  # (ndim, count)
    values: NDArray  # float64

    @classmethod
    def of(cls, reference: Array, count: int = _POOL) -> Sample:
        rng = np.random.default_rng(0)
        chosen = rng.choice(reference.size, min(reference.size, count), replace=False)
        pool = cls._at(reference, chosen)
        if reference.size > count and pool.telling < _ENOUGH:
            # Almost all of it is one value, so chance found too few of the others.
            usual = np.median(pool.values) if pool.values.size else np.nan
            rare = _other_than(usual, reference)
            pool = cls._at(reference, rng.permutation(np.union1d(chosen, rare)))
        return pool

    @classmethod
    def _at(cls, reference: Array, linear: NDArray) -> Sample:
        indices = np.array(np.unravel_index(linear, reference.shape), np.int64)
        values = _values_at(reference, indices)
        return cls(indices, values).take(np.flatnonzero(np.isfinite(values)))

    @property
    def telling(self) -> int:
        """How many differ from the commonest value. Only those tell one layout from another."""
        return self.values.size - int(np.unique_counts(self.values).counts.max(initial=0))

    def take(self, selection: NDArray | slice) -> Sample:
        return Sample(self.indices[:, selection], self.values[selection])

    def spread(self, count: int) -> Sample:
        """Up to `count` in rising order, repeating a value only when there are too few others."""
        rising = self.take(np.argsort(self.values, kind="stable"))
        if self.values.size <= count:
            return rising
        repeat = np.arange(self.values.size) - np.searchsorted(rising.values, rising.values)
        allowed = np.flatnonzero(repeat <= np.partition(repeat, count - 1)[count - 1])
        return rising.take(allowed[np.arange(count) * (allowed.size - 1) // (count - 1)])

    def by_channel(self, count: int, axis: int, channels: int) -> Sample:
        """About `count` from a few positions along `axis`, each of which is spread on its own."""
        positions = self.indices[axis]
        usual = np.zeros(positions.max() + 1)
        usual[positions] = self.values
        varying = np.bincount(positions, self.values != usual[positions])
        chosen = np.flatnonzero(varying >= min(varying.max(), count // channels))
        chosen = np.random.default_rng(0).permutation(chosen)[:channels]
        parts = [
            self.take(np.flatnonzero(positions == c)).spread(count // len(chosen)) for c in chosen
        ]
        return Sample(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts)))

    def roughness(self, reference: Array) -> float:
        """The mean difference between neighbours along the smoothest axis."""
        means = []
        for axis in np.flatnonzero(np.array(reference.shape) > 1):
            beside = self.indices.copy()
            beside[axis] = abs(beside[axis] - 1)
            with np.errstate(over="ignore"):
                steps = abs(_values_at(reference, beside) - self.values)
                means.append(np.where(np.isfinite(steps), steps, 0).mean())
        return float(min(means))


def as_real(values: NDArray) -> NDArray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return values.real.astype(np.float64)


def offsets_in(layout: Layout, indices: NDArray) -> NDArray:
    form = layout._form
    return np.asarray(form.base + sum(axis.offset(i) for axis, i in zip(form.axes, indices)))


def _values_at(reference: Array, indices: NDArray) -> NDArray:
    return as_real(take(reference, offsets_in(reference.layout, indices)))


def _other_than(usual: float, reference: Array) -> NDArray:
    """The linear indices of some finite elements with another value, from all over the array."""
    parts = []
    most = max(_POOL * slabs.SLAB // reference.size, 1)
    for box in slabs.slabs([reference.layout]):
        values = as_real(np.asarray(reference[box]))
        inside = np.argwhere(np.isfinite(values) & (values != usual))
        indices = inside[:: len(inside) // most + 1] + [part.start for part in box]
        parts.append(np.ravel_multi_index(tuple(indices.T), reference.shape))
    return np.concatenate(parts)
