"""One logical axis of a layout: a function from an index to an offset."""

from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._symbols import fixed, gcd, maximum, minimum

Offsets = np.ndarray[Any, np.dtype[np.int64]]
_Index = TypeVar("_Index", int, Offsets)


class Digit(NamedTuple):
    """A mixed-radix digit of an axis. Channel 37 in blocks of 16 has the digits 2 and 5."""

    weight: int  # what one step of this digit counts for along the axis
    stride: int  # what one step of it moves in memory, in elements
    position: int  # its place among all digits of the layout, slowest first


class Axis(NamedTuple):
    """Index `i` is the number `start + step * i`, written in `digits`, heaviest first.

    A strided axis has one digit, start 0 and step 1. The indices from `extent` up to `padded`
    are the padding that the axis owns.
    """

    extent: int
    padded: int
    digits: tuple[Digit, ...]
    start: int = 0
    step: int = 1

    @classmethod
    def strided(cls, extent: int, stride: int, position: int) -> "Axis":
        return cls(extent, extent, (Digit(1, stride, position),))

    @property
    def blocked(self) -> bool:
        return len(self.digits) > 1

    @property
    def is_strided(self) -> bool:
        return len(self.digits) == self.step == 1 and not self.start

    @property
    def block(self) -> int:
        return self.digits[0].weight

    @property
    def period(self) -> int:
        """Moving by this many indices always moves by the same distance."""
        return self.block // gcd(self.block, self.step)

    def counts(self) -> list[int]:
        """How many values each digit takes, padding included."""
        last = maximum(self.start, self.start + self.step * (self.padded - 1))
        counts = [last // self.digits[0].weight + 1 if self.padded else 0]
        for heavy, light in pairwise(self.digits):
            counts.append(heavy.weight // light.weight)
        return counts

    def offset(self, index: _Index) -> _Index:
        number = self.start + self.step * index
        total = number * 0
        for weight, stride, _ in self.digits:
            value, number = divmod(number, weight)
            total = total + value * stride
        return total

    def offsets(self, first: int, stop: int) -> Offsets:
        indices = np.arange(first, stop, dtype=np.int64)
        return indices * self.digits[0].stride if self.is_strided else self.offset(indices)

    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest offset, padding included. The axis must not be empty."""
        if self.is_strided:
            reach = self.digits[0].stride * (self.padded - 1)
            return (0, reach) if self.digits[0].stride >= 0 else (reach, 0)
        if self._is_monotonic():
            ends = self.offset(0), self.offset(self.padded - 1)
            return minimum(*ends), maximum(*ends)
        if self.step == 1 and not self.start and not self.padded % self.block:
            reaches = [digit.stride * (n - 1) for digit, n in zip(self.digits, self.counts())]
            return sum([minimum(r, 0) for r in reaches]), sum([maximum(r, 0) for r in reaches])
        if abs(self.step) == 1:  # a block may be far too long to list
            last = self.start + self.step * (self.padded - 1)
            return _bounds(*fixed((self.digits, min(self.start, last), max(self.start, last))))
        period = min(self.period, self.padded)
        seen = np.append(self.offsets(0, period), self.offsets(self.padded - period, self.padded))
        return int(seen.min()), int(seen.max())

    def simplified(self) -> "Axis":
        """The same offsets, without the digits that merely continue the next lighter one."""
        if not self.blocked:
            return self
        kept = [self.digits[-1]]
        for digit, count in zip(self.digits[-2::-1], self.counts()[-2::-1]):
            if digit.weight == kept[-1].weight:  # blocks of one
                kept[-1] = digit
            elif digit.stride != kept[-1].stride * (digit.weight // kept[-1].weight) and (
                count > 1 or digit is not self.digits[0]
            ):
                kept.append(digit)
        return self._replace(digits=tuple(reversed(kept)))

    def _is_monotonic(self) -> bool:
        return all(
            heavy.stride >= light.stride * (heavy.weight // light.weight) >= 0
            for heavy, light in pairwise(self.digits)
        )


@lru_cache(maxsize=1024)  # without it, the recursion is exponential
def _bounds(digits: tuple[Digit, ...], low: int, high: int) -> tuple[int, int]:
    """The lowest and the highest offset of the numbers from `low` to `high`, both included."""
    if not digits:
        return 0, 0
    weight, stride, _ = digits[0]
    first, last = low // weight, high // weight
    offsets = []
    # Only the first and last block can be partial, and the whole ones between lie on a line.
    for value in {first, min(first + 1, last), max(last - 1, first), last}:
        start = value * weight
        inner = _bounds(digits[1:], max(low - start, 0), min(high - start, weight - 1))
        offsets += [value * stride + offset for offset in inner]
    return min(offsets), max(offsets)
