"""The stored form of a layout: plain tuples behind a version number."""

from typing import Any

from .axis import Axis, Digit
from .errors import LayoutError
from .form import Form, Gap, Spacing

VERSION = 1


def dump(form: Form) -> tuple[Any, ...]:
    axes = tuple(
        (axis.extent, axis.padded, tuple(map(tuple, axis.digits)), axis.start, axis.step)
        for axis in form.axes
    )
    spacing = None
    if form.spacing:
        gaps = [(gap.option, gap.nbytes) if gap else None for gap in form.spacing.gaps]
        spacing = form.spacing.itemsize, tuple(gaps), form.spacing.tail
    return VERSION, form.base, axes, form.span, spacing


def restore(state: tuple[Any, ...]) -> Form:
    if state[0] != VERSION:
        raise LayoutError(
            f"this layout was pickled in version {state[0]!r} of the format, and this ndlayout "
            f"reads version {VERSION}; upgrade ndlayout"
        )
    _, base, axes, span, spacing = state
    form = Form(
        base,
        tuple(
            Axis(extent, padded, tuple(Digit(*digit) for digit in digits), start, step)
            for extent, padded, digits, start, step in axes
        ),
        span,
        spacing and Spacing(spacing[0], tuple(gap and Gap(*gap) for gap in spacing[1]), spacing[2]),
    )
    lowest, end = form.bounds()
    if lowest < 0 or end > span:
        raise LayoutError(f"a pickled layout reaches offsets {lowest} to {end}, outside its {span}")
    return form
