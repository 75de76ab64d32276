"""A report on many tensors in words: the verdict, a row for each, and the conclusion."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from .._text import counted

if TYPE_CHECKING:
    from .reports import Comparisons, Row

_LISTED = 5


def verdict(report: "Comparisons") -> str:
    rows, is_statistical = report.rows, report.criteria.is_statistical
    if bad := sum(not row.passed for row in rows) + report.unpaired:
        word = "Failed" if is_statistical else "Different"
        return f"{word}: {bad:,} of {counted(len(rows) + report.unpaired, 'tensor')}"
    every = "the one tensor" if len(rows) == 1 else f"all {len(rows):,} tensors"
    if is_statistical:
        return f"Passed: {every}"
    if largest := max((each.max_error for each in report.tensors.values()), default=0):
        verb = "matches" if len(rows) == 1 else "match"
        return f"Equal: {every} {verb}, with errors up to {largest:.6g}"
    return f"Equal: {every} {'is' if len(rows) == 1 else 'are'} the same"


def cells(row: "Row") -> dict[str, str]:
    """By heading. A column that is empty in every row is left out."""
    figures = dict.fromkeys(["cosine", "SQNR dB", "RMSE", "max error", "saturated"], "-")
    notes = row.notes
    if (report := row.report) is not None and report.shapes[0] != report.shapes[1]:
        notes = [*notes, str(row.failure)]
    elif report is not None:
        numbers = (
            (report.cosine, ".6f"),
            (report.sqnr, ".1f"),
            (report.rmse, ".3g"),
            (report.max_error, ".3g"),
            (report.saturated / (report.size or 1), ".2%"),
        )
        figures = {k: "-" if n is None else format(n, f) for k, (n, f) in zip(figures, numbers)}
        notes = [*notes, f"{report.nonfinite:,} not finite"] if report.nonfinite else notes
    worst, guess, read_as = row.worst_channel, row.read_as, ""
    if guess:
        read_as = f"{guess.format} {guess.dtype}{' big-endian' if guess.big_endian else ''}"
    weights: dict[str, str] = {}
    for prefix, weight in zip(("", "reference's "), row.weights):
        sizes = (weight.scheme, f"{weight.nbytes:,}", f"{weight.bits:.2f}") if weight else ("",) * 3
        weights |= {prefix + key: text for key, text in zip(("scheme", "bytes", "bits"), sizes)}
    return {
        "tensor": row.name,
        **figures,
        "worst channel": f"{worst.position} at {worst.sqnr:.1f} dB" if worst else "",
        "result": "unreadable" if row.error else "FAIL" if row.failure else "ok",
        **weights,
        "read as": read_as,
        "note": "; ".join(notes),
    }


def details(report: "Comparisons", guesser: "Callable[[Row], str]") -> list[str]:
    """What comes after the rows. `guesser` gives what to suggest for a wrong layout."""
    lines = [f"{name!r}: only in the first" for name in report.only_in_a]
    lines += [f"{name!r}: only in the second" for name in report.only_in_b]
    lines += [f"{r.name!r}: {r.error or r.failure}" for r in report.rows if r.report is None]
    if unused := report.unused_scales:
        lines.append(f"In the scales, but not compared: {_listed(unused)}.")
    shown = next((row for row in report.rows if row.failure), None)
    if shown and shown.report is not None:
        is_elementwise = report.criteria.is_elementwise
        comparison = shown.report if is_elementwise else replace(shown.report, first=(), axes=())
        first, *rest = comparison.lines(guesser(shown))
        first = first.removeprefix("Different: ") if is_elementwise else ""
        lines += [f"{shown.name!r}: {first}".rstrip(), *rest]
    if fitted := sum(row.scale_is_fitted for row in report.rows):
        lines.append(
            f"The size of {counted(fitted, 'tensor')} is unchecked: the scale was fitted, and "
            "--scales would give it."
        )
    if row := report.largest_drop:
        source = f", from {row.drop_from!r}" if row.drop_from else ""
        amount = f"{row.drop:.1f} dB" if (row.drop or 0) > 0 else "no more than rounding explains"
        lines.append(f"The largest drop is at {row.name!r}{source}: {amount}.")
    return [*lines, conclusion(report)]


def conclusion(report: "Comparisons") -> str:
    rows = report.rows
    if first := report.first_failure:
        unread = sum(bool(row.error) for row in rows[: rows.index(first)])
        doubt = f" {counted(unread, 'tensor')} before it could not be read." if unread else ""
        return f"The first to fail is {first.name!r}: {first.failure}.{doubt}"
    if failed := [row for row in rows if row.failure]:
        return (
            f"No order of the layers is known; number their names, or give the ONNX model as the "
            f"scales. Failing: {_listed(tuple(row.name for row in failed))}."
        )
    unread = sum(bool(row.error) for row in rows)
    counts = {"Unreadable": unread, "Without a partner": len(report.only_in_a + report.only_in_b)}
    rest = "".join(f" {label}: {count:,}." for label, count in counts.items() if count)
    return f"{'No compared tensor fails' if len(rows) > unread else 'Nothing was compared'}.{rest}"


def _listed(names: tuple[str, ...]) -> str:
    more = f" and {len(names) - _LISTED:,} more" if len(names) > _LISTED else ""
    return ", ".join(map(repr, names[:_LISTED])) + more
