"""How well a dump's items follow the reference, once a scale and a zero point are allowed for."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._array.array import Array
from .._dtypes import DType, NDArray, limits_of
from .._functions.quantization import float_info
from .sampling import Sample, as_real

_SAMPLES = 2048
_ROUNDING = 0.6  # of a step: a half, and some room for the error of the fitted scale
WORTH_A_PARAMETER = 0.85  # a scale or a zero point must shrink the error to this


class Channels(NamedTuple):
    """At position `c` along `axis`, an item is about `reference * gains[c] + zeros[c]`."""

    axis: int
    gains: NDArray
    zeros: NDArray


class Fit(NamedTuple):
    """The reference is about `(item - zero_point) * scale`."""

    errors: NDArray  # of each sample beyond rounding, where 1 is what chance gives on average
    worst: float  # the largest of them, in the reference's own units
    residual: float  # the mean distance in those units, with no allowance for rounding
    scale: float | None = None
    zero_point: float | None = None
    channels: Channels | None = None  # if so, the two above are their medians

    @property
    def error(self) -> float:
        return float(self.errors.mean())

    def ties_with(self, best: "Fit") -> bool:
        """Whether these samples cannot show that it is worse."""
        if not best.error:
            return not self.error
        excess = self.errors - best.errors
        return bool(excess.mean() <= 3 * excess.std() / math.sqrt(excess.size) + best.error / 100)


class Fitter:
    """Fits to samples that cover the reference's range, and scores on random ones as well."""

    def __init__(self, pool: Sample, reference: Array) -> None:
        spread = pool.spread(_SAMPLES)
        others = pool.take(slice(_SAMPLES if pool.values.size > _SAMPLES else 0))
        self.indices = np.hstack([spread.indices, others.indices])
        self._values = np.concatenate([spread.values, others.values])
        self._fitted = slice(spread.values.size)
        self._pool, self._reference = pool, reference
        self._telling = spread.telling
        self._epsilon = float(info.eps) if (info := float_info(reference.dtype)) else 0.0
        self._farthest = 3 * float(abs(self._values - np.median(self._values)).mean())
        count = self._values.size
        self._strangers = np.random.default_rng(0).integers(count, size=(2, _SAMPLES))

    @cached_property
    def _roughness(self) -> float:
        return self._pool.take(slice(_SAMPLES)).roughness(self._reference)

    def fit(self, items: NDArray) -> Fit:
        """The simplest map that explains `items`, which are the dump's at `indices`."""
        stored = as_real(items)
        with np.errstate(all="ignore"):
            best = Fit(*self._errors(1, 0, stored, items.dtype), self._residual(1, 0, stored))
            if not best.error:
                return best
            for gain, zero in _lines(self._values[self._fitted], stored[self._fitted], items.dtype):
                errors, worst = self._errors(gain, zero, stored, items.dtype)
                if errors.mean() < WORTH_A_PARAMETER * best.error:
                    best = Fit(
                        errors, worst / gain, self._residual(gain, zero, stored), 1 / gain, zero
                    )
        return best

    def by_channel(self, items: NDArray, channels: Channels, spread: float) -> Fit:
        """Here chance gives `spread`: that channels differ says nothing of the other axes."""
        stored, channel = as_real(items), self.indices[channels.axis]
        gain, zero = channels.gains[channel], channels.zeros[channel]
        with np.errstate(all="ignore"):
            predicted, step = self._predicted(gain, zero, stored, items.dtype)
            errors = np.maximum(abs(stored - predicted) - _ROUNDING * step, 0) / gain
            residual = self._residual(gain, zero, stored)
        scale, zero_point = np.median([1 / channels.gains, channels.zeros], axis=1).tolist()
        relative = np.fmin(errors / spread, 3)
        return Fit(relative, float(errors.max()), residual, scale, zero_point, channels)

    def is_beyond_chance(self, fit: Fit, tried: int, coarse: bool = False) -> bool:
        """Among many layouts of a tiny array, one will fit by luck: fully, if it is `coarse`."""
        free = self._telling if fit.scale is None else self._telling - 2
        evidence = -free * math.log(max(fit.error, 0.02 if coarse else 1e-6)) / 2
        return evidence > math.log(tried) + 2

    def is_conclusive(self, fit: Fit, tried: int) -> bool:
        """Whether no sample errs by as much as taking it for its neighbour would."""
        is_close = fit.error < 0.2 and fit.worst <= self._roughness / 2
        return is_close and self.is_beyond_chance(fit, tried)

    def _residual(self, gain: Any, zero: Any, stored: NDArray) -> float:
        return float(np.fmin(abs((stored - zero) / gain - self._values), self._farthest).mean())

    def _predicted(
        self, gain: Any, zero: Any, stored: NDArray, dtype: DType
    ) -> tuple[NDArray, NDArray]:
        """The items that the reference calls for, and the steps between their neighbours."""
        predicted = self._values * gain + zero
        if (info := float_info(dtype)) is None:
            # A quantiser may saturate short of the dtype's limits.
            predicted = predicted.clip(stored.min(), stored.max())
            step = np.maximum(1, self._epsilon * abs(predicted))
        else:
            predicted = predicted.clip(float(info.min), float(info.max))
            step = max(float(info.eps), self._epsilon) * (abs(predicted) + abs(zero))
            step += float(info.smallest_subnormal)
        return predicted, step

    def _errors(
        self, gain: float, zero: float, stored: NDArray, dtype: DType
    ) -> tuple[NDArray, float]:
        predicted, step = self._predicted(gain, zero, stored, dtype)
        rising = predicted[self._fitted]
        # Capped, so that a NaN or a wild item counts as just one wrong sample.
        cap = rising[-1 - rising.size // 10] - rising[rising.size // 10] or rising[-1] - rising[0]

        def between(in_reference: NDArray | slice, in_dump: NDArray | slice) -> Any:
            return np.maximum(
                abs(stored[in_dump] - predicted[in_reference]) - _ROUNDING * step[in_reference], 0
            )

        chance = np.fmin(between(*self._strangers), cap).mean()
        if not 0 < chance < np.inf:
            return np.ones_like(stored), math.inf
        errors = between(slice(None), slice(None))
        return np.fmin(errors, cap) / chance, float(errors.max())


def _lines(x: NDArray, y: NDArray, dtype: DType) -> list[tuple[float, float]]:
    """Rising lines (gain, zero) through most of the points: with a round zero, and with any."""
    usable, is_integer = np.isfinite(y), float_info(dtype) is None
    if is_integer:
        unsaturated = (y > y.min()) & (y < y.max())
        if np.unique(x[unsaturated]).size > 2:
            usable = unsaturated
    x, y = x[usable], y[usable]
    # Theil and Sen's median of slopes finds the line among outliers, and least squares refines it.
    half = x.size // 2
    run, rise = x[x.size - half :] - x[:half], y[x.size - half :] - y[:half]
    if not run.any():
        return []
    gain = np.median(rise[run > 0] / run[run > 0])
    zero, rounding = np.median(y - gain * x), 1 if is_integer else 0
    for _ in range(2):
        distance = abs(y - gain * x - zero)
        near = distance <= 6 * np.median(distance) + rounding
        if is_integer:
            # Near a limit only the noise that points inward was kept, which would flatten the line.
            middle, reach = (y.max() + y.min()) / 2, np.ptp(y) / 2 - 3 * np.median(distance)
            inside = near & (abs(gain * x + zero - middle) <= reach)
            near = inside if inside.sum() > max(near.sum() / 4, 32) else near
        if not near.any() or not np.ptp(x[near]):
            break
        x_near, y_near = x[near], y[near]
        centred = x_near - x_near.mean()
        gain = (centred * y_near).sum() / (centred * centred).sum()
        zero = y_near.mean() - gain * x_near.mean()
    if not (0 < gain < np.inf and np.isfinite(zero)):
        return []
    whole = round(zero) if is_integer else 0
    # After a ReLU the zero point is the lowest item, and noise may put the line's just below it.
    low, high = limits_of(dtype) if is_integer and dtype.kind != "b" else (whole, whole)
    x, y = x[near], y[near]
    lines: list[tuple[float, float]] = [
        (float((x * (y - float(pinned))).sum() / (x * x).sum()), pinned)
        for pinned in dict.fromkeys([min(max(whole, low), high), whole])
    ]
    lines.append((float(gain), float(zero)))
    return [line for line in lines if 0 < line[0] < np.inf]
