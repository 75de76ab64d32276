"""Compares one pair of arrays, slab by slab."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from .._array.array import Array
from .._dtypes import is_integer
from .._files.scaling import Scale, is_quantised
from .._guess import quick_search
from .._guess.results import Guess
from ..weights import Encoded
from .channels import ChannelTally
from .inputs import Affine, ComparedArray, Operand, decoded, slabs_of
from .reports import Comparison
from .tally import Tally
from .tolerance import Gauge, Tolerance

SEARCHES = 3  # of many tensors, so many get a search for their layout
_CONVINCING = 0.8
_LARGEST_DECODED = 1 << 22  # elements; a search needs a weight decoded whole


def compared(
    a: Operand,
    b: Operand,
    rtol: float | None,
    atol: float | None,
    scale: Scale | Affine | None,
) -> Comparison:
    """All of the report but its `guess`."""
    sides = ComparedArray.pair(a, b, scale)
    return measured(sides, rtol, atol, any(is_quantised(side.dtype) for side in sides))


def measured(
    sides: tuple[ComparedArray, ComparedArray],
    rtol: float | None,
    atol: float | None,
    has_codes: bool,
    gauge: Gauge | None = None,
    channels: ChannelTally | None = None,
) -> Comparison:
    """It also adds to `channels`. One `gauge` may serve many comparisons."""
    a, b = sides
    scaled = a if a.scaling else b
    unscaled = Tolerance.of(rtol, atol, a.dtype, b.dtype)
    # Two sets of codes have no rounding between them to forgive.
    steps = (0, 0) if a.scaling and b.scaling else scaled.step
    # Where the scale is 0 there is no step, and the floats' own tolerance holds.
    least, largest = ((step if atol is None else 0) or unscaled.atol for step in steps)
    tolerance = unscaled._replace(atol=largest)
    varies = atol is None and steps[0] < steps[1]
    shapes = a.array.shape, b.array.shape
    report = Comparison(shapes, *tolerance, min_atol=least if varies else None)
    if shapes[0] != shapes[1]:
        return report
    # The other side may hold codes too, as floats or in a wider integer.
    lacks_zero = has_codes and not scaled.scaling and (is_integer(a.dtype) or is_integer(b.dtype))
    lacks_zero &= "c" not in (a.dtype.kind, b.dtype.kind)
    offset = _mean(b) if lacks_zero else 0
    tally, saturated, gauge = Tally(shapes[0], offset), 0, gauge or Gauge()
    for box in slabs_of(sides):
        allowed: Any = tolerance.atol
        if varies:
            allowed = scaled.steps(box).ravel()
            allowed[allowed == 0] = unscaled.atol
        x, y = a.read(box), b.read(box)
        distances = gauge.measure(x.values, y.values, tolerance.rtol, allowed)
        largest, finite = tally.add(box, x.values, y.values, distances)
        if channels:
            extremes = [a.extremes(x), b.extremes(y)] if channels.finds_faults else []
            channels.add(box, *finite, extremes)
        if largest <= scaled.step[0]:
            continue
        if scaled is b and b.scaling:
            saturated += b.saturated(box, y.items, distances._replace(a=distances.b, b=distances.a))
        else:
            saturated += a.saturated(box, x.items, distances)
    return replace(
        report,
        mismatches=tally.mismatches,
        nonfinite=tally.nonfinite,
        largest=tally.largest,
        cosine=tally.cosine,
        gain=tally.gain,
        sqnr=tally.sqnr,
        rmse=tally.rmse,
        offset=offset,
        saturated=saturated,
        first=tuple(tally.first),
        axes=tuple(axis.runs() for axis in tally.axes),
        suspect_layout=_is_shuffled(tally, tolerance),
    )


def _mean(side: ComparedArray) -> float:
    """Of all zero points, this one flatters a comparison least."""
    slabs = (side.read(box).values for box in slabs_of([side]))
    total = sum(float(slab.sum(dtype=np.float64, where=np.isfinite(slab))) for slab in slabs)
    return total / (side.array.size or 1)


class Hinter:
    """Searches for the layouts of the first few tensors that are far off."""

    def __init__(self) -> None:
        self._left = SEARCHES

    def hinted(self, report: Comparison, a: Operand, b: Operand, scaled: bool) -> Comparison:
        is_costly = any(isinstance(x, Encoded) and x.size > _LARGEST_DECODED for x in (a, b))
        if is_costly or not (self._left and _is_far_off(report)):
            return report
        self._left -= 1
        guess = _better_reading(decoded(a), decoded(b), scaled)
        return replace(report, guess=guess, suspect_layout=report.suspect_layout or bool(guess))


def _is_shuffled(tally: Tally, tolerance: Tolerance) -> bool:
    """Moving elements about changes their direction, but neither their norm nor their sum."""
    slack = min(max(tolerance.rtol, 1e-9), 1e-3)
    return (
        tally.mismatches > len(tally.first)
        and tally.cosine is not None
        and tally.cosine < 1 - slack
        and math.isclose(*tally.norms, rel_tol=slack)
        and bool(abs(tally.sums[0] - tally.sums[1]) <= 4 * slack * tally.norms[1])
    )


def _is_far_off(report: Comparison) -> bool:
    """Whether it is more than noise or a few bad elements."""
    if report.shapes[0] != report.shapes[1] or report.suspect_layout:
        return True
    worst = report.largest
    is_gross = report.nonfinite > 0 or (worst is not None and worst.error > abs(worst.b) / 10)
    return is_gross and report.mismatches > report.size / 100


def _better_reading(a: Array, b: Array, scaled: bool) -> Guess | None:
    guesses = quick_search(a, b)
    if not guesses or guesses[0].score < _CONVINCING:
        return None
    for guess in guesses.ties or guesses[:1]:
        as_read = guess.dtype == a.dtype and (scaled or guess.scale is None)
        if as_read and guess.layout.same_mapping(a.layout):
            return None
    return guesses[0]
