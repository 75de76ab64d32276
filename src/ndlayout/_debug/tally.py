"""Adds up, slab by slab, what a comparison reports."""

import math

import numpy as np

from .._dtypes import NDArray
from .._layout.errors import Shape
from .places import AxisTally
from .reports import Mismatch
from .slabs import Box
from .tolerance import Tolerance, Widened

_LISTED = 5


class Tally:
    """Its memory does not grow with the arrays. The slabs may come in any order."""

    def __init__(self, shape: Shape, tolerance: Tolerance) -> None:
        self._tolerance = tolerance
        self.mismatches = 0
        self.nonfinite = 0
        self.first: list[Mismatch] = []
        self.largest: Mismatch | None = None
        self.axes = [AxisTally(extent) for extent in shape]
        self.norms = 0.0, 0.0
        self.sums: tuple[complex, complex] = 0, 0
        self._cosine = 0.0

    @property
    def cosine(self) -> float | None:
        defined = all(0 < norm < math.inf for norm in self.norms)
        return min(max(self._cosine, -1.0), 1.0) if defined else None

    @np.errstate(all="ignore")
    def add(self, box: Box, a: NDArray, b: NDArray) -> None:
        wide_a, wide_b = Widened.of(a), Widened.of(b)
        x, y, error = wide_a.values, wide_b.values, wide_a.distance(wide_b)
        wrong = error > self._tolerance.atol + self._tolerance.rtol * np.abs(y)
        finite_error = error
        if not np.isfinite(error.max()):
            finite = np.isfinite(x) & np.isfinite(y)
            unlike = ~finite & (x != y) & ~(np.isnan(x) & np.isnan(y))
            self.nonfinite += int(np.count_nonzero(unlike))
            wrong = np.where(finite, wrong, unlike)
            x, y, finite_error = (np.where(finite, values, 0) for values in (x, y, error))

        def mismatch_at(linear: int) -> Mismatch:
            inside = np.unravel_index(linear, a.shape)
            index = tuple(part.start + int(i) for part, i in zip(box, inside))
            return Mismatch(index, a[inside].item(), b[inside].item(), float(error[linear]))

        self._add_direction(x, y)
        worst = int(finite_error.argmax())
        if finite_error[worst] > (self.largest.error if self.largest else 0):
            self.largest = mismatch_at(worst)
        if count := int(np.count_nonzero(wrong)):
            self.mismatches += count
            if len(self.first) < _LISTED or tuple(p.start for p in box) < self.first[-1].index:
                found = map(mismatch_at, np.flatnonzero(wrong)[:_LISTED])
                self.first = sorted([*self.first, *found], key=lambda m: m.index)[:_LISTED]
            for number, (axis, part) in enumerate(zip(self.axes, box)):
                others = tuple(other for other in range(a.ndim) if other != number)
                axis.add(part.start + np.flatnonzero(wrong.reshape(a.shape).any(axis=others)))

    def _add_direction(self, x: NDArray, y: NDArray) -> None:
        """Keeps norms and a cosine rather than sums of squares, which overflow and underflow."""
        self.sums = self.sums[0] + x.sum(), self.sums[1] + y.sum()
        (x, x_unit), (y, y_unit) = _tamed(x), _tamed(y)
        old_a, old_b = self.norms
        new_a = math.hypot(old_a, x_unit * math.sqrt(_dot(x, x)))
        new_b = math.hypot(old_b, y_unit * math.sqrt(_dot(y, y)))
        if new_a and new_b:
            self._cosine *= (old_a / new_a) * (old_b / new_b)
            if dot := _dot(x, y):
                self._cosine += dot * (x_unit / new_a) * (y_unit / new_b)
        self.norms = new_a, new_b


def _tamed(values: NDArray) -> tuple[NDArray, float]:
    """Numbers that are safe to square, and their unit."""
    peak = float(np.abs(values).max())
    return (values, 1.0) if peak == 0 or 1e-100 < peak < 1e100 else (values / peak, peak)


def _dot(x: NDArray, y: NDArray) -> float:
    # Not BLAS, whose threads cost more than a slab's work.
    return float(np.einsum("i,i", x.conj(), y).real)
