"""Lowers a pass in which every destination has an element for each index."""

import math
from collections.abc import Sequence

import numpy as np

from .._dtypes import is_packed
from .._expr import Expr, Op, load, walk
from .._layout import Layout
from .._layout.axis import Axis, Digit
from .._layout.form import Form
from .cut import cut
from .stage import Stage, itemsizes_of, padding_stages


def lower_elementwise(outputs: tuple[Expr, ...], layouts: Sequence[Layout]) -> list[Stage]:
    layouts = [layout.broadcast_to(layouts[0].shape) for layout in layouts]
    forms = [layout._form for layout in layouts]
    packed = any(is_packed(node.dtype) for node in walk(outputs))
    if len(outputs) == 1 and not outputs[0].args and not packed:
        outputs, forms = _as_words(outputs[0], forms)
    alike = all(layout == layouts[0] for layout in layouts[1 : len(outputs)])
    nests, reached = cut(forms, pads=alike and not packed)
    elements = Stage("elements", tuple(range(len(forms))), outputs, itemsizes_of(outputs), nests)
    stages = [elements, *padding_stages(outputs, forms, reached)]
    if packed:
        from .fields import in_bytes  # few passes need it

        return [part for stage in stages for part in in_bytes(stage)]
    return stages


def _as_words(move: Expr, forms: list[Form]) -> tuple[tuple[Expr, ...], list[Form]]:
    """A pure move knows only the item size. Items of 16 bytes become a last axis of two words."""
    words = math.ceil(move.dtype.itemsize / 8)
    dtype = np.dtype(f"u{move.dtype.itemsize // words}")

    def widened(axis: Axis) -> Axis:
        return axis._replace(digits=tuple(Digit(w, s * words, p) for w, s, p in axis.digits))

    if words > 1:
        item = Axis.strided(words, 1, 0)
        forms = [Form(f.base * words, (*map(widened, f.axes), item), f.span * words) for f in forms]
    return (
        load(0, dtype) if move.op == Op.LOAD else Expr(move.op, dtype, value=move.value),
    ), forms
