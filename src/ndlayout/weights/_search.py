"""Searches for the scales of blocks of codes.

Each block tries several scales, rounds its values with each, and refits the scale to those codes by
weighted least squares. In a superblock, the best scales are then rounded to its steps, and the
steps on either side are tried too.

Arrays have the axes (batch, trial, value, block). With blocks side by side, no sum crosses the
lanes of a vector, and a batch stays in the first cache for all its trials.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import NDArray
from .._graph.recipes import hoisting, joined, lookup, multiply_add, narrow_sum, stored
from ._codec import nearest

_BATCH = 64  # blocks
# A trial must win by more than rounding can explain. Otherwise like blocks would choose unlike
# scales, which one step cannot all express.
_MARGIN = 2e-6
_LEAST_IMPORTANCE = 1e-4  # of a block's greatest: a column that was idle may yet be used
# How far above the first and the last code a block's least and greatest values are tried. The first
# two are exact for values that are quantised already, to an even or an odd number of levels.
_ENDS = (0, 0), (0, -1), (0, -0.5), (0, 0.5), (0.25, -0.3), (0.2, 0.3), (-0.4, -0.3), (-0.4, 0.4)
# With importance a few values count most, and many trials give those a chance to meet their codes.
_MORE_ENDS = *_ENDS, *itertools.product((-0.6, -0.2, 0.3, 0.8), (-1.1, -0.7, -0.25, 0.25, 0.7))
# Steps from the nearest scale, and then from the nearest minimum.
_MOVES = (0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)
_WHOLE = 1.5 * 2**23  # adding it rounds to a whole number, which is then in the low bits


class Grid(NamedTuple):
    """The values that codes stand for: the whole numbers from `low` to `high`, or `levels`."""

    low: int
    high: int
    levels: NDArray | None = None

    def code(self, x: Any) -> Any:
        if self.levels is not None:
            return nearest(self.levels, x)
        return (self.rounded(x) + (2.0**23 - self.low)).view(np.int32) & 255

    def near_ends(self) -> list[float]:
        """The lowest level and places around it; then a few around the highest, if it differs."""
        step = 1 if self.levels is None else float(self.levels[1] - self.levels[0])
        inward = min(1.2 * step + abs(self.low) / 12, abs(self.low) / 3, 5 * step)
        places = [self.low, *np.linspace(self.low - 1.3 * step, self.low + inward, 12).tolist()]
        others = np.linspace(self.high + step / 2, self.high - inward / 2, 4).tolist()
        return places + (others if self.high != -self.low else [])

    def rounded(self, x: Any) -> Any:
        """Of `levels`, the nearest but very near a tie, since a polynomial gives its index."""
        x = np.where(x > self.low, x, self.low)
        x = np.where(x < self.high, x, self.high)
        if self.levels is None:
            return np.rint(x)
        middles = (self.levels[1:] + self.levels[:-1]) / 2
        index, *others = np.polyfit(middles, np.arange(len(middles)) + 0.5, 5).tolist()
        for coefficient in others:
            index = multiply_add(x, index, coefficient)
        return lookup(self.levels, (index + _WHOLE).view(np.int32))


def signed_peak(x: Any) -> Any:
    """Along the last axis, the first value of the largest magnitude; never -0.0."""
    bits, earlier = x.view(np.int32), np.arange(2 * x.shape[-1], 0, -2, dtype=np.int32)
    key = stored(joined(bits & 0x7FFFFFFF, earlier - (bits >> 31)).max(-1, keepdims=True))
    size = (key >> 32).astype(np.int32).view(np.float32)
    return np.where(key & 1, -size, size) + 0


class Blocks:
    """Those of `size` values along the last axis of `x`. Results have one entry for each.

    Large values count for more, since their errors harm a model most. `importance`, which has the
    shape of `x`, weighs them further.
    """

    def __init__(self, x: Any, size: int, grid: Grid, importance: Any = None) -> None:
        self.x, self.size, self.grid, self.is_weighted = x, size, grid, importance is not None
        self.shape = *x.shape[:-1], x.shape[-1] // size
        self.batch = math.gcd(x.size // size, _BATCH)
        self.values = self._side_by_side(x)
        self.low, self.high = (end(self.values, 2, keepdims=True) for end in (np.min, np.max))
        self.peak = np.where(self.high < -self.low, self.low, self.high)
        squares = np.square(self.values * _inverse(self.peak))
        # The floor follows the block, so that an outlier outweighs its small neighbours. With a
        # minimum, all of a block's zeros can miss by the same amount, so it is higher.
        floor = np.maximum(_total(squares), 1) * ((2.5 if grid.low == 0 else 2) / size)
        self.weights = squares + floor
        if self.is_weighted:
            importance = self._side_by_side(importance)
            share = importance * _inverse(importance.max(2, keepdims=True))
            self.mass = stored(_total(importance) + 1e-12).reshape(self.shape)
            self.weights = np.sqrt(self.weights) * np.maximum(share, _LEAST_IMPORTANCE)

    def best_scales(self, peaks: Sequence[float] = ()) -> Any:
        """`peaks` are the places on the grid where a block's peak is tried, without importance."""
        peaks = self.grid.near_ends() if self.is_weighted else peaks
        levels = self.grid.rounded(self.values * (_trials(peaks) * _inverse(self.peak)))
        return self._best(*self._through_zero(levels))[0]

    def best_zeros(self, allowed: Grid) -> list[Any]:
        """For `scale * (code - zero)`: each block's positive scale, and its whole zero point."""
        below, above = map(_trials, zip(*_MORE_ENDS))
        low, high = np.minimum(self.low, 0), np.maximum(self.high, 0)
        if allowed.low == allowed.high:
            low, high = -abs(self.peak), abs(self.peak)
        inverse = np.maximum(self.grid.high + 2 * (above - below), 0.5) * _inverse(high - low)
        zeros = allowed.rounded(below - low * inverse)
        levels = self.grid.rounded(multiply_add(self.values, inverse, zeros)) - zeros
        return self._best(*self._through_zero(levels), zeros)

    def best_lines(self, any_sign: bool = False) -> list[Any]:
        """For `scale * code - minimum`: each block's scale, minimum and mean code.

        Without `any_sign`, a superblock's minima share the sign of their step. So code 0 stands for
        0 or less, unless the superblock has no negative value: then it stands for 0 or more.
        """
        low = self.low
        if not any_sign:
            one_sided = self._by_block(low.reshape(self.shape).min(-1, keepdims=True)) >= 0
            low = np.where(one_sided, low, np.minimum(low, 0))
        # Lines are fitted to values from 0 to 1, so that an offset cancels no digits.
        width, weights = self.high - low, self.weights
        values, zero = (self.values - low) * _inverse(width), -low * _inverse(width)
        below, above = map(_trials, zip(*(_MORE_ENDS if self.is_weighted else _ENDS)))
        codes = self.grid.rounded(multiply_add(values, self.grid.high + above - below, below))

        count, mean = _total(weights), _total(weights * values)
        weighted = weights * codes
        first, second, along = _total(weighted), _total(weighted * codes), _total(weighted * values)
        variance = count * second - first * first
        slope = (count * along - first * mean) * _inverse(variance)
        start = (mean - slope * first) / count
        is_pinned, pin = variance <= 1e-5 * count * second, 0 if any_sign else zero
        if not any_sign:
            is_pinned = is_pinned | np.where(one_sided, start < zero, start > zero)
        slope = np.where(is_pinned, (along - pin * first) * _inverse(second), slope)
        start = np.where(is_pinned, pin, start)
        error = slope * (slope * second - 2 * along)
        error = error + start * (start * count + 2 * (slope * first - mean))
        return self._best(error, slope * width, -low - start * width, first / count)

    def with_scales(self, peaks: Sequence[float], steps: Grid) -> tuple[Any, Any, Any]:
        """Each superblock's float16 step, the multiples of it that are scales, and the codes."""
        wanted = self.best_scales(peaks)
        step = self._step(wanted, steps, steps.low)
        counts, scales = self._near(self._by_block(wanted), step, steps, [0, -1, 1])
        (count,) = self._best(self._error(self.values, scales), counts)
        return step, count.astype(np.int32), self.codes(count * step.astype(np.float32))

    def with_minima(self, steps: Grid) -> tuple[Any, ...]:
        """For `scale * code - minimum`: the steps of the two, their multiples, and the codes."""
        *wanted, middle = self.best_lines()
        units = [self._step(each, steps, steps.high) for each in wanted]
        turns, moves = zip(*_MOVES)
        counts, scales = self._near(self._by_block(wanted[0]), units[0], steps, turns)
        # A line whose slope is rounded still goes through the middle of its values.
        lift = multiply_add(
            scales - self._by_block(wanted[0]), *map(self._by_block, (middle, wanted[1]))
        )
        lifts, minima = self._near(lift, units[1], steps, moves)
        best = self._best(self._error(self.values + minima, scales), counts, lifts)
        scale, minimum = (count * unit.astype(np.float32) for count, unit in zip(best, units))
        return *units, *(count.astype(np.int32) for count in best), self.codes(scale, minimum)

    def codes(self, scale: Any, minimum: Any = None) -> Any:
        x = self.x if minimum is None else self.x + stored(minimum).repeat(self.size, -1)
        return self.grid.code(x * stored(_inverse(scale)).repeat(self.size, -1))

    def _side_by_side(self, x: Any) -> Any:
        return hoisting(stored(x.reshape(-1, 1, self.batch, self.size).mT))

    def _by_block(self, results: Any) -> Any:
        """From one for each block or superblock."""
        if results.shape != self.shape:
            results = stored(results.astype(np.float32).broadcast_to(self.shape))
        return hoisting(results.reshape(-1, 1, 1, self.batch))

    def _step(self, wanted: Any, steps: Grid, end: int) -> Any:
        """A superblock's peak takes `end` steps, and the step is refitted to all the counts."""
        counts = steps.rounded(wanted * (end * _inverse(signed_peak(wanted))))
        weighted = counts * self.mass if self.is_weighted else counts
        along, square = (
            narrow_sum(weighted * each, -1, keepdims=True) for each in (wanted, counts)
        )
        return stored((along * _inverse(square)).astype(np.float16))

    def _through_zero(self, levels: Any) -> tuple[Any, Any]:
        """The errors, but for a constant, and the scales that fit those levels best."""
        weighted = self.weights * levels
        along, square = _total(weighted * self.values), _total(weighted * levels)
        scales = along * _inverse(square)
        return -along * scales, scales

    def _error(self, values: Any, scales: Any) -> Any:
        error = multiply_add(self.grid.rounded(values * _inverse(scales)), scales, -values)
        return _total(self.weights * error * error)

    def _near(self, wanted: Any, step: Any, steps: Grid, moves: Sequence[int]) -> tuple[Any, Any]:
        """Whole numbers of steps near what is wanted, and the values that those stand for."""
        unit = self._by_block(step)
        counts = steps.rounded(_inverse(unit) * wanted + _trials(moves))
        return counts, counts * unit

    def _best(self, errors: Any, *tried: Any) -> list[Any]:
        """Of each, the first trial with the least error. NaN in the values stays."""
        errors, *tried = map(stored, (errors, *tried))  # type: ignore[assignment]
        least, best = errors[:, 0], [each[:, 0] for each in tried]
        for trial in range(1, errors.shape[1]):
            better = errors[:, trial] < least - abs(least) * _MARGIN
            least = np.where(better, errors[:, trial], least)
            best = [np.where(better, new[:, trial], old) for new, old in zip(tried, best)]
        return [
            stored(each + (self.high - self.low)[:, 0] * 0).reshape(self.shape) for each in best
        ]


def _inverse(x: Any) -> Any:
    """0 where it might overflow. No float16 scale tells so small a value from 0."""
    return np.where(abs(x) < 1e-30, 0, 1 / x)


def _total(terms: Any) -> Any:
    return narrow_sum(terms, 2, keepdims=True)


def _trials(numbers: Any) -> NDArray:
    return np.array(numbers, np.float32)[:, None, None]
