"""Adds up, slab by slab, what a comparison reports."""

import math

import numpy as np

from .._dtypes import NDArray
from .._layout.errors import Shape
from .._layout.slabs import Box
from .positions import AxisTally
from .reports import Mismatch
from .tolerance import Distances

_LISTED = 5
_SERIAL = 4096  # BLAS takes so many terms without its threads, which cost more than a slab's work


class Tally:
    """Its memory does not grow with the arrays. The slabs may come in any order."""

    def __init__(self, shape: Shape, offset: float) -> None:
        self._offset = offset  # the signal is measured from it
        self.mismatches = 0
        self.nonfinite = 0
        self.first: list[Mismatch] = []
        self.largest: Mismatch | None = None
        self.axes = [AxisTally(extent) for extent in shape]
        self.norms = 0.0, 0.0
        self.sums: tuple[complex, complex] = 0, 0
        self._cosine = 0.0
        self._noise = 0.0  # the norm of the errors
        self._finite = 0

    @property
    def cosine(self) -> float | None:
        defined = all(0 < norm < math.inf for norm in self.norms)
        return min(max(self._cosine, -1.0), 1.0) if defined else None

    @property
    def gain(self) -> float | None:
        return None if self.cosine is None else self.norms[0] / self.norms[1]

    @property
    def rmse(self) -> float | None:
        return self._noise / math.sqrt(self._finite) if self._finite else None

    @property
    def sqnr(self) -> float | None:
        signal, noise = self.norms[1], self._noise
        with np.errstate(all="ignore"):
            decibels = 20 * float(np.log10(signal) - np.log10(noise)) if noise else math.inf
        return decibels if self._finite and not math.isnan(decibels) else None

    @np.errstate(all="ignore")
    def add(
        self, box: Box, a: NDArray, b: NDArray, distances: Distances
    ) -> tuple[float, tuple[NDArray, NDArray, NDArray]]:
        """Gives the slab's largest error, which may not be finite, and its finite distances."""
        x, y, error, wrong = distances
        finite_error, worst = error, int(error.argmax())
        largest = float(error[worst])
        self._finite += error.size
        if not math.isfinite(largest):
            finite = np.isfinite(x) & np.isfinite(y)
            self._finite -= error.size - int(np.count_nonzero(finite))
            unlike = ~finite & (x != y) & ~(np.isnan(x) & np.isnan(y))
            self.nonfinite += int(np.count_nonzero(unlike))
            wrong = np.where(finite, wrong, unlike)
            x, y, finite_error = (np.where(finite, values, 0) for values in (x, y, error))
            worst = int(finite_error.argmax())

        def mismatch_at(linear: int) -> Mismatch:
            inside = np.unravel_index(linear, a.shape)
            index = tuple(part.start + int(i) for part, i in zip(box, inside))
            return Mismatch(index, a[inside].item(), b[inside].item(), float(error[linear]))

        if self._offset:
            x, y = x - self._offset, y - self._offset
        self._add_direction(x, y)
        if finite_error[worst]:
            overflows = finite_error[worst] == math.inf
            self._noise = math.hypot(
                self._noise, math.inf if overflows else _tamed(finite_error)[2]
            )
        if finite_error[worst] > (self.largest.error if self.largest else 0):
            self.largest = mismatch_at(worst)
        if count := int(np.count_nonzero(wrong)):
            self.mismatches += count
            if len(self.first) < _LISTED or tuple(p.start for p in box) < self.first[-1].index:
                mismatches = map(mismatch_at, np.flatnonzero(wrong)[:_LISTED])
                self.first = sorted([*self.first, *mismatches], key=lambda m: m.index)[:_LISTED]
            for axis, part, extent in zip(self.axes, box, a.shape):
                rows = wrong.reshape(extent, -1)
                axis.add(part.start + np.flatnonzero(rows.any(axis=1)))
                wrong = np.logical_or.reduce(rows, axis=0)
        return largest, (x, y, finite_error)

    def _add_direction(self, x: NDArray, y: NDArray) -> None:
        """Keeps norms and a cosine rather than sums of squares, which overflow and underflow."""
        self.sums = self.sums[0] + x.sum(), self.sums[1] + y.sum()
        (x, x_unit, x_norm), (y, y_unit, y_norm) = _tamed(x), _tamed(y)
        old_a, old_b = self.norms
        new_a = math.hypot(old_a, x_norm)
        new_b = math.hypot(old_b, y_norm)
        if new_a and new_b:
            self._cosine *= (old_a / new_a) * (old_b / new_b)
            if dot := _dot(x, y):
                self._cosine += dot * (x_unit / new_a) * (y_unit / new_b)
        self.norms = new_a, new_b


def _tamed(values: NDArray) -> tuple[NDArray, float, float]:
    """Numbers that are safe to multiply, their unit, and the norm."""
    unit, square = 1.0, _dot(values, values)
    if not 1e-200 < square < 1e200:
        unit = float(np.abs(values).max()) or 1.0
        values = values / unit
        square = _dot(values, values)
    return values, unit, unit * math.sqrt(square)


def _dot(x: NDArray, y: NDArray) -> float:
    whole = x.size - x.size % _SERIAL
    rows = np.vecdot(x[:whole].reshape(-1, _SERIAL), y[:whole].reshape(-1, _SERIAL))
    return float((rows.sum() + np.vecdot(x[whole:], y[whole:])).real)
