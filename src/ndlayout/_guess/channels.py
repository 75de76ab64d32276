"""A scale and a zero point for each position along one axis, by least squares."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from .._array.array import Array
from .._dtypes import NDArray
from .._functions.quantization import float_info
from .._layout.errors import Shape
from .fitting import WORTH_A_PARAMETER, Channels, Fit, Fitter
from .reindexing import colour_axes
from .sampling import Sample, as_real

_MOST_CHANNELS = 4096  # more would not fit on a command line
_FEWEST, _ROUGH, _FINE = 16, 64, 1024  # samples of each channel: needed, to decide, and to report
_MOST_SAMPLES = 1 << 20
_WORTH_MANY_PARAMETERS, _WORTH_A_FEW = 0.25, 0.6  # they must shrink the error to this


def channel_axes(shape: Shape) -> list[int]:
    """Where weights and activations have their channels."""
    axes = (axis for axis in dict.fromkeys([1, 0, len(shape) - 1]) if axis < len(shape))
    most = min(_MOST_CHANNELS, math.prod(shape) // _FEWEST)
    return [axis for axis in axes if 1 < shape[axis] <= most]


def usual_channel_axes(shape: Shape) -> list[int]:
    """Where devices have a scale for each position on purpose: in weights and in pictures."""
    return [0, *colour_axes(shape)]


class ChannelFitter:
    def __init__(self, fitter: Fitter, reference: Array) -> None:
        self._fitter, self._reference = fitter, reference
        self._samples: dict[int, Sample] = {}

    def fit(self, read: Callable[[NDArray], NDArray], axis: int, single: Fit) -> Fit | None:
        """None unless it is far better than `single`. `read` gives the dump's items at indices."""
        if np.count_nonzero(single.errors) < single.errors.size / 100:
            return None
        items, extent = read(self._fitter.indices), self._reference.shape[axis]
        gain, zero = np.full((2, extent), [[1 / (single.scale or 1)], [single.zero_point or 0]])
        is_colour = axis in colour_axes(self._reference.shape)
        best, worth = None, _WORTH_A_FEW if is_colour else _WORTH_MANY_PARAMETERS
        for each, share in (_ROUGH, 2 * worth), (_FINE, worth):
            sample = self._sample(min(each * extent, _MOST_SAMPLES))
            if not (spread := _spread_within(sample, axis, extent)):
                return None
            rival = self._fitter.by_channel(items, Channels(axis, gain, zero), spread)
            best = None
            for lines in _lines(sample, read(sample.indices), axis, extent):
                fit = self._fitter.by_channel(items, lines, spread)
                if best is None or fit.residual < WORTH_A_PARAMETER * best.residual:
                    best = fit
            if best is None or not best.error < share * min(rival.error, 1):
                return None
        return best

    def _sample(self, count: int) -> Sample:
        count = min(1 << (count - 1).bit_length(), self._reference.size)
        if count not in self._samples:
            self._samples[count] = Sample.of(self._reference, count)
        return self._samples[count]


@np.errstate(all="ignore")
def _spread_within(sample: Sample, axis: int, extent: int) -> float:
    """About the mean distance between two values of one channel."""
    channels = sample.indices[axis]
    means = np.bincount(channels, sample.values, extent) / np.bincount(channels, None, extent)
    return math.sqrt(2) * float(abs(sample.values - means[channels]).sum()) / (channels.size or 1)


def _lines(sample: Sample, items: NDArray, axis: int, extent: int) -> Iterator[Channels]:
    """Rising lines, simplest first: with one round zero, with a round zero each, and with any."""
    stored, is_integer = as_real(items), float_info(items.dtype) is None
    finite = np.isfinite(stored)
    x, y, channels = sample.values[finite], stored[finite], sample.indices[axis][finite]
    if not x.size:
        return
    # What may have saturated counts only in a channel that has nothing else.
    weights = np.where(is_integer & ((y == y.min()) | (y == y.max())), 1e-6, 1)

    def mean(terms: NDArray) -> NDArray:
        totals = np.bincount(channels, weights, extent)
        return np.bincount(channels, weights * terms, extent) / np.where(totals, totals, 1)

    def slopes(run: NDArray, rise: NDArray) -> NDArray:
        """A constant channel suits any, and gets the usual one."""
        squares = mean(run * run)
        gains = mean(run * rise) / squares
        rising = (gains > 0) & (gains < np.inf) & (squares > 1e-20 * mean(x * x))
        return np.where(rising, gains, np.median(gains[rising]) if rising.any() else np.nan)

    rounding = 1 if is_integer else 0
    with np.errstate(all="ignore"):
        for _ in range(2):  # the second time without outliers
            x_mean, y_mean = mean(x), mean(y)
            gain = slopes(x - x_mean[channels], y - y_mean[channels])
            zero = y_mean - gain * x_mean
            distance = abs(y - gain[channels] * x - zero[channels])
            weights = weights * (distance <= 6 * mean(distance)[channels] + rounding)
        round_zeros = [np.full(extent, np.median(zero).round()), zero.round()]
        pinned = [
            (slopes(x, y - whole[channels]), whole + 0.0)
            for whole in (round_zeros if is_integer else [np.zeros(extent)])
        ]
    for line in *pinned, (gain, zero):
        if np.isfinite(line).all():
            yield Channels(axis, *line)
