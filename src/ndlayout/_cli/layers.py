"""Reads each pair of dumps for the library's `Comparer`, and guesses how if it is asked to."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from .. import _files
from .._array.array import Array
from .._compare.inputs import decoded, holds_codes
from .._compare.layers import Comparer
from .._compare.measuring import SEARCHES
from .._compare.reports import Comparisons, Row, Weight
from .._dtypes import bytes_for, is_integer
from .._files import raw, text
from .._files.describe import squeezed
from .._files.scaling import Scale, is_quantised
from .._files.tensors import Tensor
from .._guess import guess_like
from .._guess.channels import usual_channel_axes
from .._guess.reindexing import Reindexing
from .._guess.results import GOOD, LEAST_SCORE, Guess
from .._layout import Layout, LayoutError
from .adjustments import Adjustments
from .folders import Entry
from .inputs import Input
from .pairs import admits, as_codes, opened_entries, searched
from .terminal import BAD_INPUT, explained, progress_bar

_REMEMBERED = 4  # formats of earlier dumps
_STRAY = 4  # steps by which noise may move a fitted zero point


class DumpReader:
    """It remembers how the earlier dumps were read."""

    def __init__(
        self, comparer: Comparer, source: Input, adjustments: Adjustments, guessing: bool
    ) -> None:
        self._comparer, self._source = comparer, source
        self._adjustments, self._guessing = adjustments, guessing
        self._earlier: list[Guess] = []
        self._disagreements: dict[str, list[str]] = {}
        self._failures = 0  # most after the first few only follow from those

    def compare(self, a: Sequence[Entry], b: Sequence[Entry]) -> Comparisons:
        rows = self._comparer.rows
        if self._adjustments.scale and len(rows) > 1:
            raise ValueError(
                f"a scale belongs to one tensor, but {len(rows)} are chosen; use --only NAME, or "
                "give each its own with --scales"
            )
        in_a, in_b = ({entry.name: entry for entry in side} for side in (a, b))
        with progress_bar("Comparing", len(rows)) as advance:
            doubtful = []
            for number, row in enumerate(rows):
                self._read(row, in_a[row.name], in_b[str(row.partner)])
                if self._guessing and not self._is_sure and (row.read_as or row.failure):
                    doubtful.append(number)
                advance(1)
        # The first dumps may have been too broken to show how the device writes.
        for number in doubtful if self._is_sure else ():
            rows[number] = row = Row(
                rows[number].name, rows[number].partner, rows[number].is_placed
            )
            self._read(row, in_a[row.name], in_b[str(row.partner)])
        _fail_transposed(rows)
        report = self._comparer.report()
        for row in rows:  # in one that passes, noise has moved the fit
            if row.failure:
                row.notes += self._disagreements.get(row.name, ())
        return report

    @property
    def _is_sure(self) -> bool:
        return any(guess.score >= GOOD for guess in self._earlier)

    def _read(self, row: Row, a: Entry, b: Entry) -> None:
        source, declared = self._source.of_entry(a.path), self._comparer.layer(row).scale
        try:
            if error := a.error or b.error:
                raise error
            with opened_entries(source, a, b, self._guessing) as (x, y):
                self._compare(row, source, x, y, b, declared)
        except BAD_INPUT as problem:
            row.error = explained(problem)
            if isinstance(problem, LayoutError) and source.format is raw and not self._guessing:
                row.notes.append("--guess may find its layout and dtype")
        if row.failure:
            self._failures += 1

    def _compare(
        self, row: Row, source: Input, a: Tensor, b: Tensor, entry: Entry, declared: Scale | None
    ) -> None:
        if a.opaque or b.opaque:
            self._comparer.compare(row, a.values(), b.values())
            return
        adjustments, y = self._adjustments, b.values()
        scale = adjustments.scale if isinstance(adjustments.scale, Scale) else declared
        kind = _files.format_of(entry.path)
        if not b.weight and (source.format is text or holds_codes(a.dtype) or self._guessing):
            y = as_codes(kind, y, scale)
        if not (self._guessing and _is_unexplained(source, a, b)):
            x = a.values()
            if not source.from_dtype and (scale or (kind is text and holds_codes(y.dtype))):
                x = as_codes(source.format, x, scale)
        elif guessed := self._guessed(row, source, a, y := decoded(y), scale):
            row.read_as, x = guessed
            adjustments = _applicable(row, row.read_as, y, adjustments, declared)
            if declared and holds_codes(x.dtype) and not holds_codes(y.dtype):
                self._disagreements[row.name] = list(_disagreements(row.read_as, declared))
        else:
            return
        x = adjustments.arranged(decoded(x)) if adjustments.moves else x
        is_explained = row.read_as or adjustments.moves
        self._comparer.compare(row, x, y, adjustments.scale, hints=not is_explained)
        row.weights = _weight(a), _weight(b)  # `values` may have decoded them

    def _guessed(
        self, row: Row, source: Input, tensor: Tensor, reference: Array, declared: Scale | None
    ) -> tuple[Guess, Array] | None:
        """The dump in the layout and dtype that it seems to have."""
        dump, dtype = searched(source, tensor)
        if dtype:
            dump = dump if source.from_dtype else as_codes(source.format, dump, declared)
            dtype = source.from_dtype or dump.dtype
        earlier = [replace(guess, dtype=dtype or guess.dtype) for guess in self._earlier]
        # A layer of another rank is likely plain, and may be too small for a search to be sure.
        unlike = [g for g in earlier[:1] if len(g.layout.shape) != reference.ndim]
        plain = [replace(g, layout=Layout("C", g.layout.shape)) for g in unlike]
        familiar, hurried = [*earlier, *plain], self._failures >= SEARCHES
        suits = partial(admits, scale=declared)
        guesses = guess_like(familiar, dump, reference, dtype, source.offset or 0, hurried, suits)
        dtype = dtype or reference.dtype
        if not guesses and dump.storage.nbytes == bytes_for(reference.size, dtype):
            row.notes.append("nothing fits, so it is read as the reference is")
            layout = Layout("C", reference.shape)
            like = Guess(layout, dtype, 0, None, None, None, (), False)
            return like, like.read(dump)
        if not guesses:
            row.failure = f"nothing fits: {guesses.reason}"
            if declared and np.any(declared.zero_point):
                row.notes.append("only dtypes that hold its zero point were tried")
            return None
        best = guesses[0]
        if best.score < LEAST_SCORE and not best.tied:
            row.notes.append("nothing fits, so it is read as an earlier dump was")
        elif best.score >= GOOD or not self._earlier:
            sure = (guess for guess in self._earlier if guess.score >= GOOD)
            others = [g for g in sure if (g.format, g.dtype) != (best.format, best.dtype)]
            self._earlier = [best, *others][:_REMEMBERED]
        return best, replace(best, flipped=(), reordered=None).read(dump)


def _is_unexplained(source: Input, a: Tensor, b: Tensor) -> bool:
    is_bare = source.format in (raw, text) or holds_codes(a.dtype) != holds_codes(b.dtype)
    return is_bare or squeezed(a.layout.shape) != squeezed(b.layout.shape)


def _applicable(
    row: Row, guess: Guess, reference: Array, requested: Adjustments, declared: Scale | None
) -> Adjustments:
    """Of a guess, what a device may do on purpose. The rest may be a fault, and is only noted."""
    is_converted = holds_codes(guess.dtype) != holds_codes(reference.dtype)
    declared = declared if is_quantised(guess.dtype) or is_quantised(reference.dtype) else None
    if guess.axis not in (None, *usual_channel_axes(reference.shape)):
        if not (requested.scale or declared):
            row.notes.append(f"would fit with scales along axis {guess.axis}")
        zero_point = float(np.round(guess.zero_point or 0)) if is_integer(guess.dtype) else 0
        guess = replace(guess, axis=None, scales=(), zero_points=(), zero_point=zero_point)
    scale = requested.scale or Adjustments.of(guess, reference.dtype).scale
    if scale and not (requested.scale or declared or is_converted):
        row.notes.append(
            f"would fit with scale {guess.scale:.4g} and zero point {guess.zero_point:.4g}"
        )
        scale = None
    row.scale_is_fitted = bool(scale and not (requested.scale or declared))
    flips, order = requested.reindexing
    row.notes += [f"would fit with axis {a} flipped" for a in guess.flipped if a not in flips]
    if guess.reordered and not order:
        row.notes += Reindexing((), guess.reordered).phrases()
    return Adjustments(False, Reindexing(flips, order), scale)


def _disagreements(guess: Guess, declared: Scale) -> Iterator[str]:
    is_single = guess.axis is None and declared.scale.size == declared.zero_point.size == 1
    if not is_single or guess.score < GOOD:
        return
    scale, zero_point = declared.scale.item(), declared.zero_point.item()
    if not math.isclose(guess.scale or 1, scale, rel_tol=0.05):
        yield f"its scale is {scale:.4g}, but {guess.scale or 1:.4g} would fit"
    if abs((guess.zero_point or 0) - zero_point) > _STRAY:
        yield f"its zero point is {zero_point:g}, but {guess.zero_point or 0:.4g} would fit"


def _fail_transposed(rows: Sequence[Row]) -> None:
    """Columns before rows is a layout too, but a device does not use it for just a few layers."""
    by_columns = {}
    for row in rows:
        if row.read_as and len(shape := row.read_as.layout.shape) == 4 and min(shape[2:]) > 1:
            axes = [dim.axis for dim in row.read_as.layout._form.physical_axes() if not dim.level]
            by_columns[row.name] = axes.index(3) < axes.index(2)
    counts = Counter(by_columns.values())
    usual = counts[True] > counts[False]
    for row in rows:
        if by_columns.get(row.name, usual) != usual and len(counts) > 1:
            row.failure = row.failure or "its last two axes are swapped, unlike the other dumps'"


def _weight(tensor: Tensor) -> Weight | None:
    weight = tensor.weight
    return Weight.of(weight.scheme, tensor.nbytes, tensor.layout.size) if weight else None
