"""When two numbers count as equal."""

import math
from typing import NamedTuple

import numpy as np

from .._dtypes import DType, NDArray
from .limits import finfo


class Tolerance(NamedTuple):
    """`a` matches `b` if `|a - b| <= atol + rtol * |b|`."""

    rtol: float
    atol: float

    @classmethod
    def of(cls, rtol: float | None, atol: float | None, *dtypes: DType) -> "Tolerance":
        """By default none for integers, and otherwise `np.allclose`'s or one rounding."""
        floats = list(filter(None, map(finfo, dtypes)))
        if rtol is None:
            rtol = max((max(float(info.eps), 1e-5) for info in floats), default=0)
        if atol is None:
            atol = max((max(float(info.smallest_subnormal), 1e-8) for info in floats), default=0)
        for name, value in ("rtol", rtol), ("atol", atol):
            if not 0 <= value < math.inf:
                raise ValueError(f"compare: {name}={value} must be a finite number, 0 or more")
        return cls(float(rtol), float(atol))


class Widened(NamedTuple):
    """Flat values as float64 or complex128, and what that rounded off 64-bit integers."""

    values: NDArray
    remainder: NDArray | None = None

    @classmethod
    def of(cls, array: NDArray) -> "Widened":
        values = array.astype(complex if array.dtype.kind == "c" else float, order="C").ravel()
        if array.dtype.kind not in "iu" or array.itemsize < 8:
            return cls(values)
        low = array.ravel() & 0xFFFFFFFF  # each half fits a float exactly
        return cls(values, ((array.ravel() - low).astype(float) - values) + low)

    def distance(self, other: "Widened") -> NDArray:
        """It is zero only where they are equal."""
        difference = self.values - other.values
        if self.remainder is not None or other.remainder is not None:
            own, others = (0 if x.remainder is None else x.remainder for x in (self, other))
            difference += own - others
        return np.abs(difference)  # type: ignore[no-any-return]
