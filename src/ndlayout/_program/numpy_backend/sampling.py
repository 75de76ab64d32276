"""A "sample" node in NumPy, which defines its values."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ..._dtypes import NDArray, is_floating
from ..._expr import MEMORIES, Expr
from ..._lower import sampler as word
from ..._lower.sampler import (
    FRACTION_BITS,
    LEAST_WEIGHT,
    SHORT_WEIGHT,
    Points,
    Sampler,
    Warp,
    Windows,
)

Evaluate: TypeAlias = Callable[[Sequence[Expr], Mapping[Any, Any]], list[Any]]
_Y, _X = range(2)


def sample(sampler: Sampler, evaluate: Evaluate, *args: NDArray) -> NDArray:
    records, images, channels, rows, columns = args[:MEMORIES]
    records = records.reshape(-1, sampler.record_words)
    # A slab's coordinates come broadcast.
    cs, ys, xs = (np.unique(a).astype(np.int64) for a in (channels, rows, columns))
    if sampler.tiling:
        return _tiles(sampler, evaluate, records, images, ys, xs, args[MEMORIES:])[:, :, cs]
    frames = [_Image(sampler, evaluate, r, args[MEMORIES:]) for r in records[np.unique(images)]]
    return np.stack([frame.pixels(ys, xs)[cs] for frame in frames])


def _tiles(
    sampler: Sampler,
    evaluate: Evaluate,
    records: NDArray,
    numbers: NDArray,
    ys: NDArray,
    xs: NDArray,
    memories: Sequence[NDArray],
) -> NDArray:
    assert sampler.tiling
    square = sampler.tiling.square
    tiles, copies = map(np.unique, np.divmod(numbers[..., 0, 0, 0], word.MOST_COPIES))
    shape = len(tiles), len(copies), len(sampler.finish), len(ys), len(xs)
    result = np.zeros(shape, sampler.real)
    for record in records:
        first, down, across, first_copy, count, height, width = record[sampler.first_tile_word :]
        is_own = (first <= tiles) & (tiles < first + down * across)
        own_copies = (first_copy <= copies) & (copies < first_copy + count)
        if not (is_own.any() and own_copies.any()):
            continue
        grid = down // square, across // square, square, square
        y, x, in_y, in_x = np.unravel_index(tiles[is_own] - first, grid)
        (rows, row), (columns, column) = (
            np.unique(at, return_inverse=True) for at in (y * square + in_y, x * square + in_x)
        )
        pixels = _Image(sampler, evaluate, record, memories).pixels(
            np.ravel(rows[:, None] * height + ys), np.ravel(columns[:, None] * width + xs)
        )
        pixels = pixels.reshape(-1, len(rows), len(ys), len(columns), len(xs))
        result[np.ix_(is_own, own_copies)] = pixels[:, row, :, column][:, None]
    return result


class _Image:
    def __init__(
        self, sampler: Sampler, evaluate: Evaluate, record: NDArray, memories: Sequence[NDArray]
    ) -> None:
        self.sampler, self.evaluate = sampler, evaluate
        self.memories = memories[record[word.MEMORY] :]
        self.axes = record[: word.MATRIX].reshape(2, -1).tolist()
        self.matrix = record[word.MATRIX : word.FILL].view(np.float64).reshape(2, 3)
        fill = record[word.FILL :][: len(sampler.finish)].view(np.float64)
        self.fill = fill.astype(sampler.real).reshape(-1, 1, 1)
        planes = record[word.PLANES : sampler.first_tile_word]
        self.planes = planes.reshape(len(sampler.planes), -1).tolist()

    def pixels(self, ys: NDArray, xs: NDArray) -> NDArray:
        """Of shape (channels, ys, xs)."""
        if isinstance(self.sampler.filter, Warp):
            return self.warped(self.sampler.filter, ys, xs)
        result = np.array(np.broadcast_to(self.fill, (len(self.fill), len(ys), len(xs))))
        places = [at - axis[word.OFFSET] for at, axis in zip((ys, xs), self.axes)]
        shown = [(at >= 0) & (at < axis[word.RESIZED]) for at, axis in zip(places, self.axes)]
        if all(map(np.any, shown)):
            result[:, *np.ix_(*shown)] = self.resized([at[mask] for at, mask in zip(places, shown)])
        return result

    def resized(self, places: Sequence[NDArray]) -> NDArray:
        kind = self.sampler.filter
        assert not isinstance(kind, Warp)
        values = (
            self._points(kind, places) if isinstance(kind, Points) else self._windows(kind, places)
        )
        return self._channels(self.sampler.finish, list(values.astype(self.sampler.real)))

    def warped(self, warp: Warp, ys: NDArray, xs: NDArray) -> NDArray:
        extents = [axis[word.EXTENT] for axis in self.axes]
        y, x = (
            np.fmin(np.fmax(a * xs + (b * ys[:, None] + c), -2), extent + 1)
            for (a, b, c), extent in zip(self.matrix[::-1], extents)
        )

        def tap(*at: NDArray) -> NDArray:
            inside = [np.clip(i, 0, n - 1).astype(np.int64) for i, n in zip(at, extents)]
            return np.where(
                (inside[0] == at[0]) & (inside[1] == at[1]), self._at(*inside), self.fill
            )

        if warp.taps == 1:
            return tap(np.rint(y), np.rint(x))
        top, left = np.floor(y), np.floor(x)
        lines = [
            self._mixed([tap(row, left), tap(row, left + 1)], [x - left]) for row in (top, top + 1)
        ]
        return self._mixed(lines, [y - top])

    def _points(self, points: Points, places: Sequence[NDArray]) -> NDArray:
        (ys, down), (xs, across) = (
            [self._along(axis, roots, place=place) for roots in points]
            for axis, place in enumerate((places[_Y][:, None], places[_X]))
        )
        return self._mixed([self._mixed([self._at(y, x) for x in xs], across) for y in ys], down)

    def _mixed(self, values: Sequence[NDArray], weights: Sequence[NDArray]) -> NDArray:
        shares = [weight.astype(self.sampler.real) for weight in weights]
        if len(values) == 2:
            (first, second), (share,) = values, shares
            mixed = first + (second - first) * share
            not_finite = np.where(share == 0, first, np.where(share == 1, second, first + second))
            return np.where(np.isnan(mixed), not_finite, mixed)
        terms = list(map(self._weighted, values, shares)) or values
        return sum(terms[1:], terms[0])

    def _weighted(self, values: NDArray, weights: NDArray) -> NDArray:
        terms = values * weights
        if not is_floating(self.sampler.dtype):
            return terms
        return np.where(abs(weights) < LEAST_WEIGHT, 0, terms)

    def _windows(self, windows: Windows, places: Sequence[NDArray]) -> NDArray:
        bounds = [self._bounds(windows, axis, places[axis]) for axis in (_Y, _X)]
        ys, xs = (np.arange(start.min(), stop.max()) for start, stop in bounds)
        values = self._at(ys[:, None], xs)
        for axis in (_Y, _X) if self._along(_X, [windows.y_first])[0] else (_X, _Y):
            (start, stop), bits = bounds[axis], self._fraction_bits(windows, axis)
            index, weights = self._weights(windows, axis, places[axis])
            if fixed := self.sampler.is_fixed_point:
                weights = (weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
            lines, total = (
                np.moveaxis(values, axis + 1, -1),
                np.zeros(1, np.int32 if fixed else values.dtype),
            )
            for tap, weight in zip(index, weights.astype(total.dtype)):
                terms = self._weighted(lines[..., np.minimum(tap, stop - 1) - start.min()], weight)
                total = total + np.where(tap < stop, terms, 0)
            if fixed:
                total = np.clip(total + (1 << bits - 1) >> bits, 0, 255)
            values = np.moveaxis(total, -1, axis + 1)
        return values

    def _bounds(self, windows: Windows, axis: int, places: NDArray) -> list[NDArray]:
        return [bound.astype(np.int64) for bound in self._along(axis, windows[:2], place=places)]

    def _weights(self, windows: Windows, axis: int, places: NDArray) -> tuple[NDArray, NDArray]:
        """With their pixels. Both have the shape (taps, places)."""
        start, stop = self._bounds(windows, axis, places)
        index = start + np.arange((stop - start).max())[:, None]
        (weights,) = self._along(axis, [windows.weight], place=places, index=index)
        weights = np.where(index < stop, weights, 0)
        return index, weights / np.add.accumulate(weights)[-1]

    def _fraction_bits(self, windows: Windows, axis: int) -> int:
        if not self.sampler.has_short_weights:
            return FRACTION_BITS
        largest = self._weights(windows, axis, np.arange(self.axes[axis][word.RESIZED]))[1].max()
        return sum(largest * 2**n + 0.5 < SHORT_WEIGHT for n in range(1, FRACTION_BITS + 1))

    def _at(self, *indices: NDArray) -> NDArray:
        """The channels of these pixels of the region."""
        coordinates = [
            axis[word.ORIGIN] + (axis[word.EXTENT] - 1 - i if axis[word.FLIPPED] else i)
            for axis, i in zip(self.axes, (i.astype(np.int64) for i in indices))
        ]
        y, x = coordinates[::-1] if self.sampler.turned else coordinates
        components, dtype = [], self.sampler.dtype
        for plane, words in zip(self.sampler.planes, self.planes):
            at = words[word.START] + words[word.BIAS] + (y >> plane.shifts[_Y]) * words[word.PITCH]
            at = at + (x >> plane.shifts[_X]) * words[word.STEP]
            memory = self.memories[plane.memory].view(dtype)
            components += [memory[(at + field) // dtype.itemsize] for field in plane.fields]
        return self._channels(self.sampler.decode, components)

    def _channels(self, roots: Sequence[Expr], values: Sequence[NDArray]) -> NDArray:
        return np.stack(self.evaluate(roots, {**dict(enumerate(values)), **self._facts(_X)}))

    def _along(self, axis: int, roots: Sequence[Expr], **named: NDArray) -> list[Any]:
        reals = {name: value.astype(np.float64) for name, value in named.items()}
        return self.evaluate(roots, self._facts(axis) | reals)

    def _facts(self, axis: int) -> dict[str, Any]:
        return {
            name: np.float64(self.axes[axis ^ other][n]) for name, (other, n) in word.FACTS.items()
        }
