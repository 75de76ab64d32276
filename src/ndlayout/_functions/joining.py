"""Joining arrays, and splitting them, directly in their layouts."""

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._array.assignment import asarray
from .._dtypes import DTypeLike
from .._graph import arranging
from .._graph.calls import Out, Symbolic, compute
from .._layout import LayoutLike
from .._layout.derived import dense_layout
from .._layout.errors import IntsLike, as_ints, normalize_axes
from .._program.engines import SMALL
from .._program.replay import replayed
from .delegation import delegate

_MANY_PIECES = 64


@replayed
def concat(
    arrays: Iterable[Any],
    /,
    axis: SupportsIndex | None = 0,
    out: Out = None,
    *,
    dtype: DTypeLike | None = None,
    layout: LayoutLike | None = None,
) -> Array:
    """The arrays end to end along `axis`, in the first one's axis order and blocks.

    Each is converted straight into its place. With `axis=None` they are flattened first.
    """
    pieces = _pieces("concat", arrays)
    if axis is None:
        pieces, axis = [piece.reshape(-1) for piece in pieces], 0
    if not pieces[0].ndim:
        raise ValueError("concat: 0-d arrays have no axis to join along; use stack")
    (axis,) = normalize_axes(operator.index(axis), pieces[0].ndim)
    dtype = None if dtype is None else _dtypes.resolve(dtype)
    if len(pieces) > _MANY_PIECES and all(_is_on_host(piece) for piece in pieces):
        shape, dtype = arranging.joined(pieces, axis, dtype)
        if math.prod(shape) < len(pieces) * SMALL:
            # A pass for each piece would take longer than copying them all twice.
            layout = (
                dense_layout(pieces[0].layout, shape) if out is None and layout is None else layout
            )
            pieces = [delegate(np.concatenate, pieces, axis, dtype=dtype)]
    return compute(arranging.concat, pieces, out, layout, axis=axis, dtype=dtype)


def _is_on_host(piece: Array) -> bool:
    return not isinstance(piece, Symbolic) and piece.device == "cpu"


@replayed
def stack(
    arrays: Iterable[Any],
    /,
    axis: SupportsIndex = 0,
    out: Out = None,
    *,
    dtype: DTypeLike | None = None,
    layout: LayoutLike | None = None,
) -> Array:
    """Arrays of one shape side by side along a new axis, in the first one's order and blocks."""
    pieces = _pieces("stack", arrays)
    if any(piece.shape != pieces[0].shape for piece in pieces):
        shapes = sorted({piece.shape for piece in pieces})
        raise ValueError(f"stack: all arrays must have one shape, but there are {shapes}")
    axis = operator.index(axis)
    return concat([p.expand_dims(axis) for p in pieces], axis, out, dtype=dtype, layout=layout)


@replayed
def unstack(x: Any, /, *, axis: SupportsIndex = 0) -> tuple[Array, ...]:
    """A view for each index along `axis`."""
    array = asarray(x)
    (number,) = normalize_axes(operator.index(axis), array.ndim)
    return tuple(array[_along(number, index)] for index in range(array.shape[number]))


@replayed
def split(x: Any, /, indices_or_sections: IntsLike, axis: SupportsIndex = 0) -> list[Array]:
    """Views of `x` between these indices along `axis`, or this many views of equal length."""
    array = asarray(x)
    if _is_count(indices_or_sections):
        (number,) = normalize_axes(operator.index(axis), array.ndim)
        (count,) = as_ints(indices_or_sections, "indices_or_sections")
        if count > 0 and array.shape[number] % count:
            raise ValueError(
                f"split: axis {axis} of shape {array.shape} does not divide into {count} equal "
                "parts; use array_split"
            )
    return array_split(array, indices_or_sections, axis)


@replayed
def array_split(x: Any, /, indices_or_sections: IntsLike, axis: SupportsIndex = 0) -> list[Array]:
    """`split`, where a number of sections need not divide the axis: the first ones are longer."""
    array = asarray(x)
    (number,) = normalize_axes(operator.index(axis), array.ndim)
    cuts: Sequence[int] = as_ints(indices_or_sections, "indices_or_sections")
    if _is_count(indices_or_sections):
        if cuts[0] < 1:
            raise ValueError(f"split: the number of sections must be positive, not {cuts[0]}")
        length, longer = divmod(array.shape[number], cuts[0])
        cuts = [section * length + min(section, longer) for section in range(1, cuts[0])]
    ends = itertools.pairwise([None, *cuts, None])
    return [array[_along(number, slice(start, stop))] for start, stop in ends]


def _pieces(operation: str, arrays: Iterable[Any]) -> list[Array]:
    pieces = list(map(asarray, arrays))
    if not pieces:
        raise ValueError(f"{operation} needs at least one array")
    return pieces


def _is_count(indices_or_sections: IntsLike) -> bool:
    return not isinstance(indices_or_sections, Iterable) or not getattr(
        indices_or_sections, "ndim", 1
    )


def _along(axis: int, entry: int | slice) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, entry, ...)
