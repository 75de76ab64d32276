"""Where along one axis the mismatches lie, and how to say that briefly."""

import numpy as np

from .._dtypes import NDArray

_CELLS = 1 << 16
_RUNS_SHOWN = 6
_PERIODS = 2, 3, 4, 8, 16, 32, 64, 128


class AxisTally:
    """The positions that have a mismatch. A very long axis keeps only each stretch's outermost."""

    def __init__(self, extent: int) -> None:
        self._width = max(-(-extent // _CELLS), 1)
        self._first = np.full(-(-extent // self._width), extent)
        self._last = np.full_like(self._first, -1)

    def add(self, positions: NDArray) -> None:
        cells = positions // self._width
        np.minimum.at(self._first, cells, positions)
        np.maximum.at(self._last, cells, positions)

    def runs(self) -> tuple[range, ...]:
        used = self._last >= 0
        return _runs(self._first[used], self._last[used])


def describe(runs: tuple[range, ...], extent: int, noun: str) -> str | None:
    """As in "only channels 80-84 of 85"; None if they are all over the axis."""
    count = sum(map(len, runs))
    if count in (0, extent):
        return None
    noun += "s" if count > 1 else ""
    if len(runs) > 2 and extent <= _CELLS and (pattern := _periodic(runs, extent)):
        return f"only {noun} i with {pattern}"
    if len(runs) <= _RUNS_SHOWN:
        return f"only {noun} {_listed(runs)} of {extent}"
    return f"{len(runs)} stretches between {noun} {runs[0][0]} and {runs[-1][-1]} of {extent}"


def _periodic(runs: tuple[range, ...], extent: int) -> str | None:
    """A fault in some lanes of a vector or a block repeats with its length."""
    positions = np.concatenate([np.arange(run.start, run.stop) for run in runs])
    for period in _PERIODS:
        lanes = np.unique(positions % period)
        repeats = np.isin(np.arange(extent) % period, lanes).sum() == positions.size
        if repeats and 2 * period <= extent and len(spans := _runs(lanes, lanes)) <= _RUNS_SHOWN:
            return f"i % {period} {'in' if lanes.size > 1 else '='} {_listed(spans)}"
    return None


def _runs(firsts: NDArray, lasts: NDArray) -> tuple[range, ...]:
    """Joins the rising stretches that touch."""
    if not firsts.size:
        return ()
    breaks = firsts[1:] > lasts[:-1] + 1
    starts, ends = firsts[np.append(True, breaks)], lasts[np.append(breaks, True)]
    return tuple(map(range, starts.tolist(), (ends + 1).tolist()))


def _listed(runs: tuple[range, ...]) -> str:
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
