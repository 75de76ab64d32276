"""Searches for the scales of GGUF's K and IQ4 types.

Each block tries several scales, rounds its values with each, and refits the scale to those codes by
least squares. The best scales are then rounded to the steps of their superblock, and the steps on
either side are tried too. Large values count for more, since their errors harm a model most.

Arrays have the axes (batch, trial, value, block). With blocks side by side, no sum crosses the
lanes of a vector, and a batch stays in the first cache for all its trials.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import NDArray
from .._graph.recipes import joined, lookup, narrow_sum, stored
from ._codec import nearest

_BATCH = 64  # blocks
# A trial must win by more than rounding can explain. Otherwise like blocks would choose unlike
# scales, which one step cannot all express.
_MARGIN = 2e-6
# How far above the first and the last code a block's least and greatest values are tried. The first
# two are exact for values that are quantised already, to an even or an odd number of levels.
_ENDS = (0, 0), (0, -1), (0, -0.5), (0, 0.5), (0.25, -0.3), (0.2, 0.3), (-0.4, -0.3), (-0.4, 0.4)


class Grid(NamedTuple):
    """The values that codes stand for: the whole numbers from `low` to `high`, or `levels`."""

    low: int
    high: int
    levels: NDArray | None = None

    def code(self, x: Any) -> Any:
        if self.levels is not None:
            return nearest(self.levels, x)
        return (self.rounded(x) + (2.0**23 - self.low)).view(np.int32) & 255

    def rounded(self, x: Any) -> Any:
        if self.levels is not None:
            return lookup(self.levels, nearest(self.levels, x))
        x = np.where(x > self.low, x, self.low)
        return np.rint(np.where(x < self.high, x, self.high))


def signed_peak(x: Any) -> Any:
    """Along the last axis, the first value of the largest magnitude; never -0.0."""
    bits, earlier = x.view(np.int32), np.arange(2 * x.shape[-1], 0, -2, dtype=np.int32)
    key = stored(joined(bits & 0x7FFFFFFF, earlier - (bits >> 31)).max(-1, keepdims=True))
    size = (key >> 32).astype(np.int32).view(np.float32)
    return np.where(key & 1, -size, size) + 0


class Blocks:
    """Those of `size` values along the last axis of `x`. Results have one entry for each."""

    def __init__(self, x: Any, size: int, grid: Grid) -> None:
        self.x, self.size, self.grid = x, size, grid
        self.shape = *x.shape[:-1], x.shape[-1] // size
        self.batch = math.gcd(x.size // size, _BATCH)
        self.values = stored(x.reshape(-1, 1, self.batch, size).mT)
        self.low, self.high = (end(self.values, 2, keepdims=True) for end in (np.min, np.max))
        self.peak = stored(np.where(self.high < -self.low, self.low, self.high))
        # The floor follows the block, so that an outlier outweighs its small neighbours.
        squares = stored(np.square(self.values * stored(_inverse(self.peak))))
        # With a minimum, all of a block's zeros can miss by the same amount, so it is higher.
        floor = (2.5 if grid.low == 0 else 2) / size
        self.weights = stored(squares + stored(np.maximum(_total(squares), 1) * floor))

    def best_scales(self, peaks: Sequence[float]) -> Any:
        """`peaks` are the places on the grid where a block's peak is tried."""
        levels = self.grid.rounded(self.values * stored(_trials(peaks) * _inverse(self.peak)))
        weighted = self.weights * levels
        along, square = _total(weighted * self.values), _total(weighted * levels)
        scales = along * _inverse(square)
        return self._best(-along * scales, scales)[0]

    def with_scales(self, peaks: Sequence[float], steps: Grid) -> tuple[Any, Any, Any]:
        """Each superblock's float16 step, the multiples of it that are scales, and the codes."""
        wanted = self.best_scales(peaks)
        step = _step(wanted, steps, steps.low)
        counts, scales = self._near(wanted, step, steps, [0, -1, 1])
        error = self.grid.rounded(self.values * stored(_inverse(scales))) * scales - self.values
        (count,) = self._best(_total(self.weights * error * error), counts)
        return step, count.astype(np.int32), self.codes(count * step.astype(np.float32))

    def with_minima(self, steps: Grid) -> tuple[Any, ...]:
        """For `scale * code - minimum`: the steps of the two, their multiples, and the codes."""
        wanted = self._best_lines()
        units = [_step(each, steps, steps.high) for each in wanted]
        counts, scales = self._near(wanted[0], units[0], steps, [0, 0, 0, 1, -1])
        lifts, minima = self._near(wanted[1], units[1], steps, [0, 1, -1, 0, 0])
        lifted = self.values + minima
        error = self.grid.rounded(lifted * stored(_inverse(scales))) * scales - lifted
        best = self._best(_total(self.weights * error * error), counts, lifts)
        scale, minimum = (count * unit.astype(np.float32) for count, unit in zip(best, units))
        return *units, *(count.astype(np.int32) for count in best), self.codes(scale, minimum)

    def codes(self, scale: Any, minimum: Any = None) -> Any:
        x = self.x if minimum is None else self.x + stored(minimum).repeat(self.size, -1)
        return self.grid.code(x * stored(_inverse(scale)).repeat(self.size, -1))

    def _best_lines(self) -> list[Any]:
        """Each block's scale and minimum.

        A superblock's minima share the sign of their step. So code 0 stands for 0 or less, unless
        the superblock has no negative value: then it stands for 0 or more.
        """
        one_sided = self._by_block(self.low.reshape(self.shape).min(-1, keepdims=True)) >= 0
        low = stored(np.where(one_sided, self.low, np.minimum(self.low, 0)))
        width = stored(self.high - low)
        # Lines are fitted to values from 0 to 1, so that an offset cancels no digits.
        values, weights = stored((self.values - low) * stored(_inverse(width))), self.weights
        zero = stored(-low * _inverse(width))
        below, above = map(_trials, zip(*_ENDS))
        codes = self.grid.rounded(values * (self.grid.high + above - below) + below)

        count, mean = stored(_total(weights)), stored(_total(weights * values))
        weighted = weights * codes
        first, second, along = _total(weighted), _total(weighted * codes), _total(weighted * values)
        variance = count * second - first * first
        slope = (count * along - first * mean) * _inverse(variance)
        start = (mean - slope * first) / count
        one_code = variance <= 1e-5 * count * second
        through_zero = one_code | np.where(one_sided, start < zero, start > zero)
        slope = np.where(through_zero, (along - zero * first) * _inverse(second), slope)
        start = np.where(through_zero, zero, start)
        error = slope * (slope * second - 2 * along)
        error = error + start * (start * count + 2 * (slope * first - mean))
        return self._best(error, slope * width, -low - start * width)

    def _by_block(self, of_superblocks: Any) -> Any:
        spread = stored(of_superblocks.astype(np.float32).broadcast_to(self.shape))
        return spread.reshape(-1, 1, 1, self.batch)

    def _near(self, wanted: Any, step: Any, steps: Grid, moves: list[int]) -> tuple[Any, Any]:
        """Whole numbers of steps near what is wanted, and the values that those stand for."""
        unit = self._by_block(step)
        counts = steps.rounded(wanted.reshape(unit.shape) * _inverse(unit) + _trials(moves))
        return stored(counts), stored(counts * unit)

    def _best(self, errors: Any, *tried: Any) -> list[Any]:
        """Of each, the first trial with the least error. NaN in the values stays."""
        errors, tried = stored(errors), tuple(map(stored, tried))
        least, best = errors[:, 0], [each[:, 0] for each in tried]
        for trial in range(1, errors.shape[1]):
            better = errors[:, trial] < least - abs(least) * _MARGIN
            least = np.where(better, errors[:, trial], least)
            best = [np.where(better, new[:, trial], old) for new, old in zip(tried, best)]
        return [stored(each + self.peak[:, 0] * 0).reshape(self.shape) for each in best]


def _step(wanted: Any, steps: Grid, end: int) -> Any:
    """A superblock's peak takes `end` steps, and the step is refitted to all the counts."""
    counts = stored(steps.rounded(wanted * stored(end * _inverse(signed_peak(wanted)))))
    along, square = (narrow_sum(counts * each, -1, keepdims=True) for each in (wanted, counts))
    return stored((along * _inverse(square)).astype(np.float16))


def _inverse(x: Any) -> Any:
    """0 where it might overflow. No float16 scale tells so small a value from 0."""
    return np.where(abs(x) < 1e-30, 0, 1 / x)


def _total(terms: Any) -> Any:
    return narrow_sum(terms, 2, keepdims=True)


def _trials(numbers: Any) -> NDArray:
    return np.array(numbers, np.float32)[:, None, None]
