"""The order in which a search tries things, and which of its readings it believes.

Most layouts are first tried with the dump as it is, and then *disguised*: big-endian, packed,
flipped, with swapped channels, or scaled by channel. The rarest come last. A disguise is believed
only if it explains the dump clearly better than anything simpler does.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._array.array import Array
from .._dtypes import DType, NDArray, size_of
from .._layout import Layout
from .candidates import STAGES, Basis, Family, SearchStage
from .channels import ChannelFitter, channel_axes
from .fitting import WORTH_A_PARAMETER, Fit, Fitter
from .items import Items
from .reindexing import Reindexing, reindexings
from .results import GOOD, LEAST_SCORE
from .sampling import Sample, offsets_in
from .screening import Finalist, Screen

_MOST_CHANGES = 3  # axes that are flipped or reordered
_FITTED = 8  # of the finalists of many disguises
_DISGUISES_SHARE = 20
_FOR_ONE_DISGUISE = 4000  # layouts of each stage
_FOR_ONE_LOOK = 500  # so many layouts take as long as it takes to start on them


class Effort(NamedTuple):
    stages: tuple[SearchStage, ...]
    layouts: int  # about so many are tried at most
    disguised: tuple[tuple[SearchStage, ...], ...] = ()  # each gets a share of that again
    last: tuple[SearchStage, ...] = ()  # these come after the disguises
    must_settle: bool = False  # or else a fuller search follows


THOROUGH = Effort(STAGES[:8], 5_000_000, (STAGES[:3], STAGES[3:8]), STAGES[8:])
BRIEF = Effort(STAGES[:3], 1_000_000, (STAGES[:3],))
QUICK = Effort(STAGES[:3], 100_000)
GLANCE = Effort(STAGES[:2], 100_000, must_settle=True)


class Reading(NamedTuple):
    candidate: Finalist | Layout
    items: Items
    reindexing: Reindexing
    dtype: DType
    fit: Fit

    @property
    def disguise(self) -> tuple[int, bool, bool, int, Reindexing]:
        """Readings in the same one compete by their errors. It starts with its complexity."""
        packed, swapped = self.items.itemsize < 1, self.items.big_endian
        channels = self.fit.channels
        complexity = self.reindexing.changes + sum([packed, swapped, channels is not None])
        return complexity, packed, swapped, channels.axis if channels else -1, self.reindexing


class Search:
    def __init__(
        self, data: NDArray, reference: Array, pool: Sample, dtypes: Sequence[DType]
    ) -> None:
        self._shape, self._pool, self._basis = reference.shape, pool, Basis(reference.shape)
        self._fitter = Fitter(pool, reference)
        self._channels = ChannelFitter(self._fitter, reference)
        widths = sorted({*map(size_of, dtypes)}, reverse=True)
        each = [Items(data, tuple(d for d in dtypes if size_of(d) == width)) for width in widths]
        self._plain = [items for items in each if items.itemsize >= 1]
        self._foreign = [items._replace(big_endian=True) for items in each if items.itemsize != 1]
        self._foreign += [items for items in each if items.itemsize < 1]
        self._readings: list[Reading] = []
        self._fitted_keys: set[object] = set()
        self._refined: set[int] = set()
        self.tried, self.exhausted = 0, False

    @cached_property
    def _screen(self) -> Screen:
        return Screen(self._pool, self._basis)

    def run(self, effort: Effort) -> None:
        self._try_plainly(effort.stages, effort.layouts)
        left = effort.layouts - self.tried
        for stages in effort.disguised:
            self._refine()
            self._try_disguises(stages, effort.layouts // _DISGUISES_SHARE)
        if not self.is_settled:
            self._try_plainly(effort.last, self.tried + left)
        if effort.disguised or effort.must_settle:
            self._refine()

    def try_layout(self, layout: Layout, items: Items, axes: Sequence[int]) -> Reading:
        """The best reading in this one, however poorly it fits. Scales may vary along `axes`."""
        self.tried += 1
        reading = min(self._fitted(layout, items, Reindexing()), key=lambda r: r.fit.error)
        for axis in set(axes) & set(channel_axes(self._shape)):
            self._by_channel(reading, axis)
        best = self.believed()[:1]
        return best[0] if best else self._readings[0]

    def believed(self) -> list[Reading]:
        """The plausible readings in the disguise that the dump seems to have, best first."""
        groups: dict[object, list[Reading]] = {}
        for reading in sorted(self._readings, key=lambda reading: reading.fit.error):
            is_close = 1 - reading.fit.error >= LEAST_SCORE
            coarse = reading.items.itemsize < 1
            if is_close and self._fitter.is_beyond_chance(reading.fit, self.tried, coarse):
                groups.setdefault(reading.disguise, []).append(reading)
        best: list[Reading] = []
        least = np.inf
        for group in sorted(groups.values(), key=lambda g: (g[0].disguise[0], _residual(g))):
            if not best or _residual(group) < WORTH_A_PARAMETER * least:
                best, least = group, _residual(group)
        return best

    def in_order_of_trial(self, readings: list[Reading]) -> list[Reading]:
        chosen = {*map(id, readings)}
        return [reading for reading in self._readings if id(reading) in chosen]

    @property
    def is_settled(self) -> bool:
        return any(self._fitter.is_conclusive(r.fit, self.tried) for r in self.believed())

    @property
    def _is_good(self) -> bool:
        return any(1 - reading.fit.error >= GOOD for reading in self.believed()[:1])

    def _try_plainly(self, stages: Sequence[SearchStage], limit: int) -> None:
        def within_limit(families: Iterator[Family]) -> Iterator[Family]:
            for family in families:
                if self.tried >= limit:
                    self.exhausted = True
                    return
                self.tried += family.layouts
                yield family

        for stage in stages:
            for items in self._plain:
                families = within_limit(stage.families(self._shape, items.span, items.itemsize))
                for finalist in self._screen.finalists(families, items):
                    self._fitted(finalist, items, Reindexing())
            if self.is_settled:
                return

    def _try_disguises(self, stages: Sequence[SearchStage], budget: int) -> None:
        """A look at channels one by one finds what their different scales hide from the rest."""
        if self.is_settled and not _skips_items(self.believed()[0]):
            return
        everything = self._plain + self._foreign
        families = {
            width: [
                family
                for stage in stages
                for family in _first(stage.families(self._shape, items.span, width))
            ]
            for width, items in {items.itemsize: items for items in everything}.items()
        }
        axes = channel_axes(self._shape)
        # Looks by channel are many, and would leave nothing for a second flip.
        left = {"whole": budget, "by channel": budget}
        for changes in range(_MOST_CHANGES + 1):
            for axis in None, *axes:
                if axis is not None and self._is_good:
                    break
                looks, kind = [], "whole" if axis is None else "by channel"
                for reindexing in reindexings(self._shape, changes):
                    for items in everything if changes or axis is not None else self._foreign:
                        sized = families[items.itemsize]
                        if 0 < (count := sum(family.layouts for family in sized)) <= left[kind]:
                            self.tried += count
                            left[kind] -= count + _FOR_ONE_LOOK
                            finalists = self._screen.finalists(sized, items, reindexing, axis)
                            looks += [(finalist, items, reindexing) for finalist in finalists]
                looks.sort(key=lambda look: -look[0].agreement)
                for look in looks[:_FITTED]:
                    readings = self._fitted(*look, again=axis is not None)
                    if axis is not None and look[0].agreement > looks[0][0].agreement - 0.01:
                        for reading in readings:
                            self._by_channel(reading, axis)
                self._refine()
                if self.is_settled:
                    return

    def _fitted(
        self,
        candidate: Finalist | Layout,
        items: Items,
        reindexing: Reindexing,
        again: bool = False,
    ) -> list[Reading]:
        """Adds a reading for each dtype. With `again`, gives them even if they are not new."""
        key = (
            items[1:],
            reindexing,
            candidate if isinstance(candidate, Layout) else (*candidate.coefficients,),
        )
        is_new = key not in self._fitted_keys
        starts_mid_byte = isinstance(candidate, Finalist) and candidate.header * items.itemsize % 1
        if starts_mid_byte or not (is_new or again):
            return []
        self._fitted_keys.add(key)
        offsets = self._offsets(candidate, reindexing, self._fitter.indices)
        readings = [
            Reading(
                candidate, items, reindexing, dtype, self._fitter.fit(items.values(offsets, dtype))
            )
            for dtype in items.dtypes
        ]
        self._readings += readings if is_new else []
        return readings

    def _refine(self) -> None:
        """Tries the best readings so far with a scale for each channel."""
        single = (r for r in self._readings if not r.fit.channels and 1 - r.fit.error > LEAST_SCORE)
        for reading in sorted(single, key=lambda reading: reading.fit.residual)[:2]:
            if id(reading) not in self._refined:
                self._refined.add(id(reading))
                for axis in channel_axes(self._shape):
                    self._by_channel(reading, axis)

    def _by_channel(self, reading: Reading, axis: int) -> None:
        candidate, items, reindexing, dtype, single = reading

        def read(indices: NDArray) -> NDArray:
            return items.values(self._offsets(candidate, reindexing, indices), dtype)

        key = id(candidate), dtype, axis
        if key not in self._fitted_keys and (fit := self._channels.fit(read, axis, single)):
            self._fitted_keys.add(key)
            self._readings.append(reading._replace(fit=fit))

    def _offsets(
        self, candidate: Finalist | Layout, reindexing: Reindexing, indices: NDArray
    ) -> NDArray:
        indices = reindexing.stored_indices(indices, self._shape)
        if isinstance(candidate, Layout):
            return offsets_in(candidate, indices)
        return self._basis.offsets(candidate.coefficients, indices)


def _residual(readings: list[Reading]) -> float:
    return min(reading.fit.residual for reading in readings)


def _skips_items(reading: Reading) -> bool:
    """Then they may be only the leading bytes of wider, big-endian ones."""
    candidate = reading.candidate
    return (
        isinstance(candidate, Finalist)
        and np.gcd.reduce(candidate.coefficients.astype(np.int64)) > 1
    )


def _first(families: Iterator[Family]) -> Iterator[Family]:
    left = _FOR_ONE_DISGUISE
    for family in families:
        yield family
        if (left := left - family.layouts) <= 0:
            return
