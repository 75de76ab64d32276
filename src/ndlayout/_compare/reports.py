"""What `compare` returns."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from .._guess.results import Guess
from .._layout.errors import Shape
from .._text import aligned, printable
from . import positions, table
from .criteria import Criteria

UNLIKE = "unsupported dtype; dtypes or shapes differ"


class Mismatch(NamedTuple):
    """One element of both arrays."""

    index: tuple[int, ...]  # type: ignore[assignment]
    a: complex
    b: complex
    error: float

    def to_dict(self) -> dict[str, Any]:
        """The same facts, fit for JSON."""
        numbers = {name: _plain(getattr(self, name)) for name in ("a", "b", "error")}
        return {"index": list(self.index), **numbers}

    def __str__(self) -> str:
        # As many digits as it takes to show a difference.
        for digits in 6, 9, 17:
            a, b = (str(x) if isinstance(x, int) else f"{x:.{digits}g}" for x in (self.a, self.b))
            if a != b:
                break
        return f"at {self.index}: {a} vs {b}"


@dataclass(frozen=True, repr=False)
class Comparison:
    """How two arrays differ. It is true if they are equal within the tolerances."""

    shapes: tuple[Shape, Shape]  # if they differ, no element was compared
    rtol: float
    atol: float
    mismatches: int = 0  # the elements beyond the tolerances
    nonfinite: int = 0  # the mismatches that have a NaN or an infinity
    largest: Mismatch | None = None  # of the errors between finite values, tolerated or not
    cosine: float | None = None  # over finite values; None if either side has only zeros
    first: tuple[Mismatch, ...] = ()  # the first few, in C order
    axes: tuple[tuple[range, ...], ...] = ()  # for each axis, the positions with a mismatch
    suspect_layout: bool = False  # whether `a` seems to hold the right values in other places
    guess: Guess | None = None  # a way to read `a`'s memory that does follow `b`
    min_atol: float | None = None  # if scales give each element its own; `atol` is the largest
    sqnr: float | None = None  # in dB, with `b` as the signal; infinite if there is no error
    rmse: float | None = None  # both are over finite values, and None if there are none
    saturated: int = 0  # the elements at a limit of their dtype, where the other side is beyond it
    gain: float | None = None  # the norm of `a` over that of `b`; None if there is no cosine
    offset: float = 0  # between codes with no scale, `b`'s mean: the cosine and SQNR start from it

    @property
    def equal(self) -> bool:
        """Whether the shapes are the same, and every element is within the tolerances."""
        return self.shapes[0] == self.shapes[1] and not self.mismatches

    @property
    def size(self) -> int:
        """The number of elements in `b`."""
        return math.prod(self.shapes[1])

    @property
    def max_error(self) -> float:
        """The largest `|a - b|` between finite values."""
        return self.largest.error if self.largest else 0.0

    @property
    def where(self) -> tuple[str, ...]:
        """A phrase for each axis that confines the mismatches."""
        shape, phrases = self.shapes[1], []
        for axis, runs in enumerate(self.axes):
            noun = "channel" if axis == 1 and len(shape) in (4, 5) else "position"
            if phrase := positions.describe(runs, shape[axis], noun):
                phrases.append(f"axis {axis}: {phrase}")
        return tuple(phrases)

    def to_dict(self) -> dict[str, Any]:
        """The same facts, fit for JSON. Each run of an axis is [start, stop]."""
        return {
            "equal": self.equal,
            "shapes": [list(shape) for shape in self.shapes],
            "rtol": self.rtol,
            "atol": self.atol,
            "min_atol": self.min_atol,
            "size": self.size,
            "mismatches": self.mismatches,
            "nonfinite": self.nonfinite,
            "max_error": _plain(self.max_error),
            "largest": self.largest and self.largest.to_dict(),
            "cosine": self.cosine,
            "gain": None if self.gain is None else _plain(self.gain),
            "offset": self.offset,
            "sqnr": None if self.sqnr is None else _plain(self.sqnr),
            "rmse": None if self.rmse is None else _plain(self.rmse),
            "saturated": self.saturated,
            "first": [mismatch.to_dict() for mismatch in self.first],
            "axes": [[[run.start, run.stop] for run in runs] for runs in self.axes],
            "where": list(self.where),
            "suspect_layout": self.suspect_layout,
            "guess": self.guess and self.guess.to_dict(),
        }

    def lines(self, guesser: str = "nl.guess_layout(a, b)") -> list[str]:
        """The verdict, and then the details. `guesser` is what to suggest for a wrong layout."""
        details = list(self._details())
        if self.guess:
            details.append(f"the first array follows the second if it is read as {self.guess}")
        if self.suspect_layout:
            details.append(f"this looks like a wrong layout or dtype; try {guesser}")
        return [self._verdict(), *(f"  {detail}" for detail in details)]

    def _verdict(self) -> str:
        if self.shapes[0] != self.shapes[1]:
            return f"Different: the shapes are {self.shapes[0]} and {self.shapes[1]}"
        atol = ("" if self.min_atol is None else f"{self.min_atol:.3g} to ") + f"{self.atol:.3g}"
        within = f" (rtol {self.rtol:.3g}, atol {atol})" if self.rtol or self.atol else ""
        if self.equal:
            how = f"match{within}" if self.largest else "are the same"
            return f"Equal: all {self.size:,} elements {how}"
        share = 100 * self.mismatches / self.size
        return f"Different: {self.mismatches:,} of {self.size:,} elements, {share:.3g}%{within}"

    def _details(self) -> Iterator[str]:
        if self.largest:
            yield f"largest error {self.largest.error:.6g} {self.largest}"
            if self.cosine is not None:
                about = f", about the mean of {self.offset:.4g}" if self.offset else ""
                yield f"cosine similarity {self.cosine:.6f}{about}"
            if self.sqnr is not None:
                yield f"SQNR {self.sqnr:.1f} dB, RMSE {self.rmse:.6g}"
        if self.saturated:
            yield f"saturated: {self.saturated:,}"
        if self.nonfinite:
            yield f"mismatches with a NaN or an infinity: {self.nonfinite:,}"
        if self.mismatches > len(self.first):  # or else the list says it all
            yield from self.where
        yield from map(str, self.first)

    def __bool__(self) -> bool:
        return self.equal

    def __repr__(self) -> str:
        return "\n".join(self.lines())


class Channel(NamedTuple):
    axis: int
    position: int
    sqnr: float


class Weight(NamedTuple):
    """How a quantised weight is stored."""

    scheme: str
    nbytes: int
    bits: float  # for each value, scales included

    @classmethod
    def of(cls, scheme: str, nbytes: int, size: int) -> "Weight":
        return cls(scheme, nbytes, 8 * nbytes / (size or 1))


@dataclass
class Row:
    """One pair among many tensors, and the verdict on it."""

    name: str
    partner: str | None
    is_placed: bool = False  # whether it is known to come after the rows before it
    report: Comparison | None = None
    failure: str | None = None  # why it does not pass, if it could be read
    error: str | None = None  # why it could not
    worst_channel: Channel | None = None
    drop: float | None = None  # in dB: its noise, over what its inputs and rounding account for
    drop_from: str | None = None  # the noisiest of those inputs
    weights: tuple[Weight | None, Weight | None] = None, None
    read_as: Guess | None = None
    scale_is_fitted: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether it could be read, and meets the criteria."""
        return not (self.failure or self.error)

    def to_dict(self) -> dict[str, Any]:
        """The same facts and those of its report, fit for JSON."""
        worst = self.worst_channel
        return ({} if self.report is None else self.report.to_dict()) | {
            "partner": self.partner,
            "passed": self.passed,
            "failure": self.failure or self.error,
            "worst_channel": worst and worst._asdict() | {"sqnr": _plain(worst.sqnr)},
            "drop": None if self.drop is None else _plain(self.drop),
            "drop_from": self.drop_from,
            "weights": [weight and weight._asdict() for weight in self.weights],
            "read_as": self.read_as and self.read_as.to_dict(),
            "scale_is_fitted": self.scale_is_fitted,
            "notes": self.notes,
        }


@dataclass(frozen=True, repr=False)
class Comparisons:
    """How two sets of named tensors differ. It is true if they pass."""

    rows: tuple[Row, ...]  # in the order of execution, as far as that is known
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    unused_scales: tuple[str, ...] = ()  # names in a table of scales that no row has
    criteria: Criteria = Criteria()  # noqa: RUF009

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "rows" not in state:  # version 1 had only each tensor's report, under any key
            rows = [
                Row(str(name), str(name), report=report, failure=Criteria().failure(report))
                for name, report in state.pop("tensors").items()
            ]
            unlike = map(str, state.pop("incomparable", ()))
            rows += [Row(name, name, failure=UNLIKE) for name in unlike]
            state |= {side: tuple(map(str, state[side])) for side in ("only_in_a", "only_in_b")}
            state["rows"] = tuple(rows)
        vars(self).update(state)

    @property
    def tensors(self) -> Mapping[str, Comparison]:
        """The report on each tensor that could be compared."""
        return self._by_name

    @cached_property
    def _by_name(self) -> dict[str, Comparison]:
        return {row.name: row.report for row in self.rows if row.report is not None}

    @property
    def incomparable(self) -> tuple[str, ...]:
        """The names that have a partner but no report, as for an unsupported dtype."""
        return tuple(row.name for row in self.rows if row.report is None and not row.error)

    @property
    def equal(self) -> bool:
        """Whether every tensor has a partner, and every element is within the tolerances."""
        return not (self.only_in_a or self.only_in_b) and all(row.report for row in self.rows)

    @property
    def passed(self) -> bool:
        """Whether every tensor meets the criteria, and has a partner if it must."""
        return not self.unpaired and all(row.passed for row in self.rows)

    @property
    def unpaired(self) -> int:
        """How many tensors fail for want of a partner. If none has one, all do."""
        are_forgiven = self.criteria.ignore_unpaired and self.rows
        return 0 if are_forgiven else len(self.only_in_a) + len(self.only_in_b)

    @property
    def first_failure(self) -> Row | None:
        """None if no row fails, or if their order is not known."""
        first = next((row for row in self.rows if row.failure), None)
        return first if first and first.is_placed else None

    @property
    def largest_drop(self) -> Row | None:
        """The row whose noise grows the most; None if all are exact, or no order is known."""
        rows = [row for row in self.rows if row.drop is not None and len(self.rows) > 1]
        return max(rows, key=lambda row: row.drop or 0, default=None)

    def to_dict(self) -> dict[str, Any]:
        """The same facts, fit for JSON."""
        first, dropping = self.first_failure, self.largest_drop
        unreported = [row for row in self.rows if row.report is None]
        return {
            "equal": self.equal,
            "passed": self.passed,
            "ordered": all(row.is_placed for row in self.rows if row.partner is not None),
            "first_failure": first and first.name,
            "largest_drop": dropping and dropping.name,
            "tensors": {row.name: row.to_dict() for row in self.rows if row.report is not None},
            "only_in_a": list(self.only_in_a),
            "only_in_b": list(self.only_in_b),
            "unused_scales": list(self.unused_scales),
            "incomparable": list(self.incomparable),
            "unreadable": [row.name for row in unreported if row.error],
            "problems": {row.name: row.error or row.failure for row in unreported},
        }

    def lines(self, guesser: str = "nl.guess_layout") -> list[str]:
        """The verdict, a row for each tensor, and the details of the first that fails."""
        cells = list(map(table.cells, self.rows))
        headings = [key for key in (cells or [{}])[0] if any(r[key] for r in cells)]
        rows = [headings, *([printable(row[key]) for key in headings] for row in cells)]
        details = table.details(self, lambda _: guesser)
        return [table.verdict(self), *aligned(rows if cells else []), *map(printable, details)]

    def __getitem__(self, name: str) -> Comparison:
        return self.tensors[name]

    __iter__ = None  # iterate over `rows` or `tensors`

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(self.lines())


def _plain(number: complex) -> complex | str:
    """JSON has no NaN, no infinity and no complex numbers."""
    return str(number) if isinstance(number, complex) or not math.isfinite(number) else number
