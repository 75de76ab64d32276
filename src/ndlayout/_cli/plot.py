"""Plots in SVG: the error of each tensor as a bar, and a model's error against its size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree import ElementTree

from .._files.transaction import replacing
from .._text import printable

if TYPE_CHECKING:  # `convert` starts without it
    from .._compare.reports import Row

_LINE, _LETTER, _BARS, _MARGIN, _VALUES = 16, 7, 420, 12, 90  # pixels
_LONGEST_NAME = 60
_DECADES = -9, 3  # a bar shows no more
_INK, _RULE, _PASSED, _FAILED = "#1f2328", "#d0d7de", "#4477aa", "#cc3311"


def check_plot(path: Path) -> None:
    """Before the work, not after it."""
    if path.suffix.lower() != ".svg":
        raise ValueError(f"--plot writes SVG, not {path.name!r}; end the name with .svg")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {str(path.parent)!r}; make it first")


def write_plot(path: Path, rows: Sequence[Row], conclusion: str) -> None:
    _write(path, _drawn(rows, printable(conclusion)))


def write_tradeoff(path: Path, chosen: tuple[int, float], *curve: tuple[int, float]) -> None:
    """Each point has its bytes and its error."""
    points = [(nbytes, math.log10(max(error, 1e-9))) for nbytes, error in (chosen, *curve)]
    (sizes, errors), left, top = zip(*points), 6 * _LETTER + _MARGIN, _MARGIN + 2 * _LINE
    low, high, height = math.floor(min(errors)), math.floor(max(errors)) + 1, 2 * _BARS // 3

    def point_of(nbytes: float, error: float) -> tuple[float, float]:
        across = (nbytes - min(sizes)) / (max(sizes) - min(sizes) or 1)
        y = top + height * (high - error) / (high - low)
        return round(left + _BARS * across, 1), round(y, 1)

    svg = _canvas(
        left + _BARS + _VALUES, top + height + 2 * _LINE, "Estimated KL divergence against size"
    )
    for decade in range(low, high + 1):
        y = point_of(0, decade)[1]
        _add(svg, "line", x1=left, x2=left + _BARS, y1=y, y2=y, stroke=_RULE)
        _add(svg, "text", f"1e{decade}", x=left - 5, y=y + 4, text_anchor="end")
    for nbytes in (min(sizes) + (max(sizes) - min(sizes)) * n / 4 for n in range(5)):
        x = point_of(nbytes, 0)[0]
        _add(
            svg,
            "text",
            f"{nbytes / 1e6:,.4g} MB",
            x=x,
            y=top + height + _LINE,
            text_anchor="middle",
        )
    (x, y), *line = (point_of(*point) for point in points)
    _add(svg, "polyline", points=" ".join(f"{x},{y}" for x, y in line), fill="none", stroke=_PASSED)
    _add(svg, "circle", cx=x, cy=y, r=4, fill=_FAILED)
    _add(svg, "text", "chosen", x=x + 8, y=y - 6, fill=_FAILED)
    _write(path, svg)


def _write(path: Path, svg: ElementTree.Element) -> None:
    with replacing(path) as file:
        file.write(ElementTree.tostring(svg, "unicode").encode() + b"\n")


def _canvas(width: int, height: int, heading: str, title: str = "") -> ElementTree.Element:
    size, font = {"width": width, "height": height}, {"font_family": "monospace", "font_size": 11.5}
    svg = _add(
        None, "svg", xmlns="http://www.w3.org/2000/svg", role="img", **size, **font, fill=_INK
    )
    _add(svg, "title", title or heading)
    _add(svg, "rect", fill="white", **size)
    _add(svg, "text", heading, x=_MARGIN, y=_MARGIN + 10, font_weight="bold")
    return svg


def _drawn(rows: Sequence[Row], conclusion: str) -> ElementTree.Element:
    names = [_shortened(printable(row.name)) for row in rows]
    errors = [_log_error(row) for row in rows]
    decades = [min(max(e, _DECADES[0]), _DECADES[1]) for e in errors if e is not None] or [0]
    low, high = math.floor(min(decades) - 0.25), math.floor(max(decades)) + 1
    left, top = 2 * _MARGIN + _LETTER * max(map(len, names), default=0), _MARGIN + 4 * _LINE
    width = max(left + _BARS + _VALUES, 2 * _MARGIN + _LETTER * len(conclusion))
    bottom = top + _LINE * len(rows)

    def x_of(decade: float) -> float:
        return round(left + _BARS * (min(max(decade, low), high) - low) / (high - low), 1)

    heading = "RMSE over the reference's RMS, and SQNR"
    svg = _canvas(width, bottom + _MARGIN, heading, "The error of each tensor")
    _add(svg, "text", conclusion, x=_MARGIN, y=_MARGIN + 10 + _LINE)
    for decade in range(low, high + 1):
        x, label = x_of(decade), f"{10.0**decade:.0%}" if -2 <= decade <= 1 else f"1e{decade}"
        _add(svg, "line", x1=x, x2=x, y1=top, y2=bottom, stroke=_RULE)
        _add(svg, "text", label, x=x, y=top - 5, text_anchor="middle")
    for number, (row, name, error) in enumerate(zip(rows, names, errors)):
        y, is_bad = top + _LINE * number, row.failure or row.error
        group = _add(svg, "g", fill=_FAILED if is_bad else _INK)
        _add(group, "title", printable(row.name))
        _add(group, "text", name, x=left - _MARGIN, y=y + 12, text_anchor="end")
        end = left if error is None else x_of(error)
        bar = {"x": left, "y": y + 3, "width": round(end - left, 1), "height": _LINE - 5}
        _add(group, "rect", fill=_FAILED if is_bad else _PASSED, **bar)
        _add(group, "text", _label(row, error), x=end + 5, y=y + 12)
    return svg


def _log_error(row: Row) -> float | None:
    """None where there is no error to draw."""
    sqnr = None if row.report is None else row.report.sqnr
    return None if sqnr is None or sqnr == math.inf else -sqnr / 20


def _label(row: Row, error: float | None) -> str:
    if row.report is not None and row.report.nonfinite:
        return "not finite"
    if error is not None:
        return f"{-20 * error:.1f} dB"
    return "unreadable" if row.error else "not compared" if row.failure else "the same"


def _shortened(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def _add(
    parent: ElementTree.Element | None, tag: str, text: str | None = None, /, **attributes: object
) -> ElementTree.Element:
    element = ElementTree.Element(tag, {k.replace("_", "-"): str(v) for k, v in attributes.items()})
    element.text = text
    if parent is not None:
        parent.append(element)
    return element
