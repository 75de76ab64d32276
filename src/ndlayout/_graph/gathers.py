"""Indexing with integer arrays, on symbolic values.

A gather moves down to the sources of what it indexes, so only the chosen elements are computed.
Each source then has an *anchor*, its view at index 0 of the indexed axes, from which a
*displacement* leads to the element. Extents and strides are operands, and compile nothing.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import is_integer, is_packed, limits_of, unpacked
from .._expr import Expr, Op, gathered, loads, rewrite
from .._layout import Layout, views
from .._layout.axis import Axis
from .._layout.errors import Shape, broadcast_shapes, normalize_axes
from .._program.arrays import NO_AXES
from .._program.program import Refusal
from .._symbols import maximum
from .elementwise import add_all, as_value, call, constant, where
from .values import (
    Source,
    Term,
    Value,
    literal,
    loaded,
    materialised,
    stored,
    table,
    unless,
    view,
)

ARRAY = "array"  # stands for an index array among the words of a key

_INT8, _INT32, _INT64 = map(np.dtype, ("int8", "int32", "int64"))
_REUSED = 8  # a displacement that serves this many elements is worth a pass of its own


def take(x: Term, indices: Term, axis: int | None, mode: str = "raise") -> Value:
    value, chosen = materialised(as_value(x)), _integers("take", indices, "b")
    if axis is not None:
        (axis,) = normalize_axes(axis, max(len(value.shape), 1))
    if axis is not None and value.shape:
        return _select(value, {axis: chosen}, axis, mode)

    value = value if value.shape else view(value, lambda layout: layout[None])
    size = math.prod(value.shape)
    rest, positions = _position(chosen, size, 0, mode), []
    for extent in value.shape[:0:-1]:
        by = literal(maximum(extent, 1))
        positions.append(call(np.remainder, rest, by))
        rest = call(np.floor_divide, rest, by)
    result = at(value, dict(enumerate([rest, *positions[::-1]])), 0)
    return _checked(result, chosen, size, 0) if mode == "raise" else result


def take_along_axis(x: Term, indices: Term, axis: int | None) -> Value:
    value, chosen = materialised(as_value(x)), _integers("take_along_axis", indices)
    if len(chosen.shape) != (1 if axis is None else len(value.shape)):
        raise ValueError(
            f"take_along_axis: x has shape {value.shape} and indices {chosen.shape}, but they need "
            "the same number of axes; with axis=None, indices need one"
        )
    if axis is None:
        return take(value, chosen, None)
    (axis,) = normalize_axes(axis, len(value.shape))
    extent = value.shape[axis]
    return _checked(along(value, _position(chosen, extent, axis), axis), chosen, extent, axis)


class Reading(NamedTuple):
    """What a key with arrays asks for."""

    basic: tuple[Any, ...]  # the view of which the arrays choose
    axes: dict[int, int]  # for each array, its axis in the view and in the original
    place: int  # where their shape begins in the result


def reading_of(words: tuple[Any, ...], ndim: int) -> Reading:
    """The words are those of `views.words_of`, with ARRAY for each array."""
    key = views.key_of(words)
    spare = ndim - sum(entry is not None and entry is not ... for entry in key)
    axis, view_axis, axes, places = 0, 0, {}, []
    for number, entry in enumerate(key):
        if entry == ARRAY or isinstance(entry, int):
            places.append((number, axis))
        if entry == ARRAY:
            axes[axis] = view_axis
        axis += spare if entry is ... else not isinstance(entry, int)
        view_axis += spare if entry is ... else entry is not None
    # As in NumPy, the new axes come first if a slice parts the arrays and integers.
    together = places[-1][0] - places[0][0] < len(places)
    basic = tuple(slice(None) if entry == ARRAY else entry for entry in key)
    return Reading(basic, axes, places[0][1] if together else 0)


def index(x: Term, *arrays: Term, words: tuple[Any, ...]) -> Value:
    """`x[key]`."""
    whole = as_value(x)
    basic, axes, place = reading_of(words, len(whole.shape))
    indices = {axis: _integers("indexing", array) for axis, array in zip(axes, arrays)}
    return _select(view(whole, lambda layout: layout[basic]), indices, place, names=axes)


def at(value: Value, positions: dict[int, Value], place: int) -> Value:
    """These axes give way to the positions' shape, which begins at `place`. All are in range."""
    shapes = [position.shape for position in positions.values()]
    if (chosen := broadcast_shapes(shapes)) is None:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            + " ".join(map(str, shapes))
        )
    rest = [extent for axis, extent in enumerate(value.shape) if axis not in positions]
    shape = (*rest[:place], *chosen, *rest[place:])
    first = tuple(0 if axis in positions else slice(None) for axis in range(len(value.shape)))
    new, after = range(place, place + len(chosen)), (..., *[None] * (len(rest) - place))
    spread = {axis: view(p, lambda layout: layout[after]) for axis, p in positions.items()}
    return _gathered(value, spread, shape, lambda layout: layout[first].expand_dims(new))


def along(value: Value, positions: Value, axis: int) -> Value:
    """`take_along_axis` for positions that are in range."""
    first = (*[slice(None)] * axis, slice(1))
    line = (*value.shape[:axis], 1, *value.shape[axis + 1 :])
    if (shape := broadcast_shapes([line, positions.shape])) is None:
        raise IndexError(
            f"take_along_axis: shapes {value.shape} and {positions.shape} must broadcast along all "
            f"axes but {axis}"
        )
    return _gathered(value, {axis: positions}, shape, lambda layout: layout[first])


def _select(
    value: Value,
    indices: dict[int, Value],
    place: int,
    mode: str = "raise",
    names: dict[int, int] | None = None,
) -> Value:
    """`names` has the number by which an error calls each axis."""
    names = names or {axis: axis for axis in indices}
    positions = {a: _position(i, value.shape[a], names[a], mode) for a, i in indices.items()}
    result = at(value, positions, place)
    # NumPy checks only the indices that are used.
    used = all(math.prod(i.shape) for i in indices.values())
    for axis, i in indices.items() if mode == "raise" and used else ():
        result = _checked(result, i, value.shape[axis], names[axis])
    return result


def _integers(operation: str, indices: Term, also: str = "") -> Value:
    value = materialised(as_value(indices))
    if value.dtype.kind not in also and not is_integer(value.dtype):
        error = TypeError if operation == "take" else IndexError
        raise error(f"{operation}: indices must be integers, not {value.dtype}; cast them")
    return value if value.dtype.kind in "iu" else stored(value.cast(_INT8))


def _widened(indices: Value, extent: int) -> Value:
    narrow = np.can_cast(indices.dtype, _INT32) and extent < 2**30
    return indices.cast(_INT32 if narrow else _INT64)


def _position(indices: Value, extent: int, axis: int, mode: str = "raise") -> Value:
    """From 0 to the extent less one, whatever the indices are, so that no kernel reads astray."""
    value = _widened(indices, extent)
    if not extent:
        if math.prod(indices.shape):
            raise IndexError(f"axis {axis} has size 0, so every index is out of bounds for it")
        return value
    low, high = limits_of(indices.dtype)
    if not low and high < extent:
        return value
    if mode == "wrap":
        return call(np.remainder, value, literal(extent))
    if mode == "clip":
        value = call(np.maximum, value, constant(value, 0))
    elif low:
        negative = call(np.less, value, constant(value, 0))
        value = where(negative, call(np.add, value, literal(extent)), value)
    elif indices.dtype.itemsize == 8:
        return _position(value, extent, axis)
    unsigned = value.cast(np.dtype(f"u{value.dtype.itemsize}"))
    return call(np.minimum, unsigned, literal(extent - 1)).cast(value.dtype)


def _checked(result: Value, indices: Value, extent: int, axis: int) -> Value:
    low, high = limits_of(indices.dtype)
    if (-extent <= low and high < extent) or not math.prod(indices.shape):
        return result
    value = _widened(indices, extent)
    moved = call(np.add, value, literal(extent)).cast(np.dtype(f"u{value.dtype.itemsize}"))
    inside = call(np.less, moved, literal(2 * extent).cast(moved.dtype))
    fault = where(inside, constant(value, 0), value)
    message = "index {} is out of bounds for axis {} with size {}"
    return unless(fault, Refusal(IndexError, message, (axis, extent)), result)


def _gathered(
    value: Value, positions: dict[int, Value], shape: Shape, anchor_of: Callable[[Layout], Layout]
) -> Value:
    """`anchor_of` makes a view of the value's shape one that broadcasts to `shape`."""
    size = math.prod(shape)
    if not size:
        return table(np.empty(shape, value.dtype))
    value = materialised(value)
    if is_packed(value.dtype):
        wide = stored(value.cast(unpacked(value.dtype)))
        return _gathered(wide, positions, shape, anchor_of).cast(value.dtype)
    is_table = bool(value.expr.args) and math.prod(value.shape) < size
    narrow = any(is_packed(node.dtype) for node in loads([value.expr]))
    if is_table or narrow or gathered((value.expr,)):
        value = stored(value)

    def chosen(node: Expr) -> Expr | None:
        if node.op != Op.LOAD:
            return None
        leaf, layout = node.value.leaf, node.value.layout.broadcast_to(value.shape)
        axes = layout._form.axes
        reach = maximum(leaf.type.layout.span, *(a.start + abs(a.step) * a.extent for a in axes))
        terms = [
            term
            for number, pos in positions.items()
            for term in _displacement(axes[number], pos.cast(_INT32 if reach < 2**31 else _INT64))
        ]
        anchor = anchor_of(layout)
        if not terms:
            return loaded(leaf, anchor.broadcast_to(shape)).expr
        moved = add_all(*terms)
        if moved.expr.args and _REUSED * math.prod(moved.shape) <= size:
            moved = stored(moved)
        if broadcast_shapes([anchor.shape, moved.shape]) != shape:
            anchor = anchor.broadcast_to(shape)
        memory = Expr(Op.LOAD, node.dtype, value=Source(leaf, NO_AXES, whole=True))
        return Expr(Op.INDEX, node.dtype, memory, loaded(leaf, anchor).expr, moved.expr)

    return Value(rewrite([value.expr], chosen)[0], shape)


def _displacement(axis: Axis, position: Value) -> Sequence[Value]:
    """Terms whose sum is how far that index lies from index 0. They may wrap; the sum does not."""
    digits = axis.simplified().digits
    if axis.extent == 1 or not any(digit.stride for digit in digits):
        return []

    def number(value: int) -> Term:
        wraps = position.dtype == _INT32
        return literal((value + 2**31) % 2**32 - 2**31 if wraps else value)

    def times(value: Value, factor: int) -> Value:
        return value if factor == 1 else call(np.multiply, value, number(factor))

    if len(digits) == 1:
        return [times(position, axis.step * digits[0].stride)]
    whole = times(position, axis.step)
    whole = call(np.add, whole, number(axis.start)) if axis.start else whole
    terms = [times(whole, digits[-1].stride)]
    for (weight, stride, _), light in pairwise(digits):
        if weight.bit_count() == 1:
            blocks = call(np.right_shift, whole, constant(whole, weight.bit_length() - 1))
        else:
            blocks = call(np.floor_divide, whole, number(weight))
        terms.append(times(blocks, stride - light.stride * (weight // light.weight)))
    if axis.start:
        terms[0] = call(np.subtract, terms[0], number(axis.offset(0)))
    return terms
