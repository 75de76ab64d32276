"""What a tensor must meet to pass."""

import math
from typing import TYPE_CHECKING, NamedTuple

from .tolerance import Tolerance

if TYPE_CHECKING:
    from .reports import Comparison


class Criteria(NamedTuple):
    """The next three take the place of the default tolerances, but not of given ones."""

    rtol: float | None = None
    atol: float | None = None
    min_cosine: float | None = None
    min_sqnr: float | None = None
    allow_noise: bool = False
    ignore_unpaired: bool = False

    def check(self) -> None:
        """A bad option is no fault of each tensor in turn."""
        Tolerance.of(self.rtol, self.atol)
        if not -1 <= (self.min_cosine or 0) <= 1:
            raise ValueError(f"{self.min_cosine} is no cosine; give min_cosine= one such as 0.99")
        if math.isnan(self.min_sqnr or 0):
            raise ValueError("give min_sqnr= a number of decibels, such as 20")

    @property
    def is_statistical(self) -> bool:
        return self.min_cosine is not None or self.min_sqnr is not None or self.allow_noise

    @property
    def is_elementwise(self) -> bool:
        return not (self.is_statistical and self.rtol is None and self.atol is None)

    def failure(self, report: "Comparison") -> str | None:
        """All but what `allow_noise` finds, which takes the other tensors."""
        if report.shapes[0] != report.shapes[1]:
            return f"the shapes are {report.shapes[0]} and {report.shapes[1]}"
        if report.nonfinite:
            return f"mismatches with a NaN or an infinity: {report.nonfinite:,}"
        if self.min_cosine is not None and (failure := _beyond(self.min_cosine, report)):
            return failure
        if self.min_sqnr is not None and report.sqnr is not None and report.sqnr < self.min_sqnr:
            return f"its SQNR, {report.sqnr:.2f} dB, is below {self.min_sqnr:g}"
        if report.mismatches and self.is_elementwise:
            return f"{report.mismatches:,} of {report.size:,} elements are beyond the tolerances"
        return None


def _beyond(min_cosine: float, report: "Comparison") -> str | None:
    if not report.largest:
        return None
    if report.cosine is None or not report.gain:
        kind = "one value" if report.offset else "zeros"
        return f"one side has only {kind}" if report.mismatches else None
    if report.cosine < min_cosine:
        return f"its cosine, {report.cosine:.6f}, is below {min_cosine}"
    # A cosine is blind to size. So the sizes may cause as much error as the angle may, and no more.
    if report.mismatches and 2 / (report.gain + 1 / report.gain) < min_cosine:
        return f"it is {report.gain:.4g} times the size of the reference"
    return None
