"""Symbolic values. They are immutable and know where their operands will come from, so a step of a
trace is a pure function, and is remembered.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .. import _caches
from .._caches import memoised
from .._core import ArrayType
from .._dtypes import DType, NDArray, is_packed, unpacked
from .._expr import REDUCTIONS, Expr, Op, cast, gathered, loads, rewrite
from .._layout import Layout
from .._layout.derived import leading, reduced_layout
from .._layout.errors import Shape, broadcast_shapes
from .._program.arrays import NO_AXES, array_type
from .._program.program import Formula, Refusal, Role
from .._symbols import is_symbolic


class Priority(IntEnum):
    """Which operand gives the result its layout. The lowest wins."""

    ARRAY = 0
    NDARRAY = 1
    NONE = 2


class Leaf(NamedTuple):
    """What becomes a slot. `value` is an input's position, a constant's bytes or Formula, or the
    Pieces that fill a temporary.
    """

    role: Role
    type: ArrayType
    value: Any
    priority: Priority = Priority.NONE


class Source(NamedTuple):
    """What a "load" reads, until a Program numbers it: a leaf, or a view of one."""

    leaf: Leaf
    layout: Layout
    whole: bool = False  # whether it stands for all the leaf's memory, to gather from

    def __hash__(self) -> int:
        return hash((self.leaf, self.layout._hash, self.whole))  # the layout may have symbols


class Domain(NamedTuple):
    """What a reduction runs over."""

    shape: Shape
    axes: tuple[int, ...]
    keepdims: bool

    @property
    def result_shape(self) -> Shape:
        extents = [1 if axis in self.axes else extent for axis, extent in enumerate(self.shape)]
        return tuple(e for axis, e in enumerate(extents) if self.keepdims or axis not in self.axes)


class Value(NamedTuple):
    """An array that is yet to be computed.

    With a `domain`, the expression still holds reductions, and what is done to their results
    joins their kernel. Its sources then have the domain's axes.
    """

    expr: Expr
    shape: Shape
    domain: Domain | None = None

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    def cast(self, dtype: DType) -> Value:
        return Value(cast(self.expr, dtype), self.shape, self.domain)


class Number(NamedTuple):
    """A Python number, which takes on its partner's dtype. It reaches the kernel as an operand, so
    that another value compiles nothing.
    """

    kind: type
    position: int | None  # among the inputs; None for a rule's own
    known: Any = None  # all of a rule's own; of an input, what its rule has asked to know

    def cast(self, dtype: DType) -> Value:
        if self.position is None:
            return table_of((), dtype, np.array, self.known, dtype)
        return loaded(Leaf("scalar", array_type(NO_AXES, dtype), self.position))


class Interval(NamedTuple):
    """A `range` whose ends may be symbols."""

    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Piece(NamedTuple):
    """A value that broadcasts to a box of a larger array; or without a box, to all of it."""

    value: Value
    box: tuple[Interval, ...] | None = None

    def __hash__(self) -> int:
        return hash(self.value.expr)  # the sizes may be symbols


Term: TypeAlias = Value | Number


# Leaves


def loaded(leaf: Leaf, layout: Layout | None = None) -> Value:
    layout = layout or leaf.type.layout
    if is_symbolic(leaf.type):  # a hash cannot tell that two of its views are equal
        layouts = _views_of(leaf)
        layouts += [] if layout in layouts else [layout]
        layout = layouts[layouts.index(layout)]
    return Value(Expr(Op.LOAD, leaf.type.dtype, value=Source(leaf, layout)), layout._shape)


@memoised(256)
def _views_of(leaf: Leaf) -> list[Layout]:
    return [leaf.type.layout]


def argument(position: int, type: ArrayType, priority: Priority = Priority.NONE) -> Value:
    return loaded(Leaf("argument", type, position, priority))


def table(values: NDArray) -> Value:
    """A constant. Equal ones are one operand, so that what is computed from them is shared."""
    _caches.charge(values.nbytes)
    type = array_type(Layout("C", values.shape) if values.shape else NO_AXES, values.dtype)
    return loaded(Leaf("constant", type, values.tobytes()))


def table_of(shape: Shape, dtype: DType, function: Callable[..., NDArray], *args: Any) -> Value:
    """A constant that depends on sizes. The function gives it in C order, in any shape."""
    if not is_symbolic(args):
        return table(function(*args).reshape(shape))
    type = array_type(Layout("C", shape) if shape else NO_AXES, dtype)
    return loaded(Leaf("constant", type, Formula(function, args)))


def whole(shape: Shape) -> tuple[Interval, ...]:
    return tuple([Interval(0, extent) for extent in shape])


def literal(number: complex) -> Number:
    return Number(number.__class__, None, number)


def through(array: Value, layout: Layout) -> Value:
    """The memory of a leaf, seen through another layout."""
    return loaded(array.expr.value.leaf, layout)


# Operations


def apply(op: str, dtype: DType, *values: Value, value: object = 0) -> Value:
    if op not in (Op.WHERE, Op.VIEW) and any(is_packed(v.dtype) for v in values):
        # As ml_dtypes does it: in a wider dtype, and then rounded or wrapped.
        return apply(op, unpacked(dtype), *[v.cast(unpacked(v.dtype)) for v in values]).cast(dtype)
    shape = broadcast(op, [v.shape for v in values])
    pending = [(v.domain, v.shape) for v in values if v.domain]
    domain = pending[0][0] if pending else None
    if domain and all(pair == (domain, shape) for pair in pending):
        args = [_within(domain, v) for v in values]
        return Value(Expr(op, dtype, *args, value=value), shape, domain)
    return Value(Expr(op, dtype, *[materialised(v).expr for v in values], value=value), shape)


def reduce(combiner: str, value: Value, axes: tuple[int, ...], keepdims: bool) -> Value:
    value = value.cast(unpacked(value.dtype))
    domain = Domain(value.shape, tuple(sorted(axes)), keepdims)
    expr = Expr(REDUCTIONS[combiner], value.dtype, materialised(value).expr)
    return Value(expr, domain.result_shape, domain)


def view(value: Value, change: Callable[[Layout], Layout]) -> Value:
    """The view of a result is the result of its sources' views."""

    root = materialised(value).expr
    memories = gathered((root,))

    def viewed(node: Expr) -> Expr | None:
        if node.op != Op.LOAD or node.value in memories:
            return None
        leaf, layout, _ = node.value
        return loaded(leaf, change(layout.broadcast_to(value.shape))).expr

    shape = change(Layout("C", value.shape)).shape
    return Value(rewrite([root], viewed)[0], shape)


def unless(fault: Value, refusal: Refusal, value: Value) -> Value:
    """`value`, but the call fails, and writes to no `out`, if any element of `fault` is not 0."""
    axes, bits = tuple(range(len(fault.shape))), np.dtype(f"u{fault.dtype.itemsize}")
    if fault.dtype == bool:
        flag = materialised(reduce("maximum", fault.cast(bits), axes, False))
    else:
        worst = reduce("maximum", apply(Op.VIEW, bits, fault), axes, False)
        flag = materialised(apply(Op.VIEW, fault.dtype, worst))
    value = materialised(value)
    return value._replace(expr=Expr(Op.UNLESS, value.dtype, value.expr, flag.expr, value=refusal))


def stored(value: Value) -> Value:
    """The same value, which an earlier pass writes to a temporary in C order."""
    type = array_type(Layout("C", value.shape), value.dtype)
    return loaded(Leaf("temporary", type, (Piece(materialised(value)),)))


def assembled(pieces: Sequence[Piece], layout: Layout, priority: Priority) -> Value:
    """A temporary, unless `build` finds that its users can go piece by piece."""
    filled = (piece for piece in pieces if piece.box and all(side.length for side in piece.box))
    parts = tuple(Piece(materialised(value), box) for value, box in filled)
    return loaded(Leaf("temporary", array_type(layout, pieces[0].value.dtype), parts, priority))


def within(layout: Layout, box: tuple[Interval, ...] | None) -> Layout:
    return layout if box is None else layout[tuple(slice(side.start, side.stop) for side in box)]


def materialised(value: Value) -> Value:
    """The same value without pending reductions: an earlier pass writes it to a temporary."""
    domain = value.domain
    if domain is None:
        return value
    if is_packed(value.dtype):  # a reduction's kernel writes whole bytes
        return materialised(value.cast(unpacked(value.dtype))).cast(value.dtype)
    layout = reduced_layout(leader(value, domain.shape), domain.axes)
    kept = Value(value.expr, layout.shape, domain._replace(keepdims=True))
    totals = loaded(Leaf("temporary", array_type(layout, value.dtype), (Piece(kept),)))
    return totals if domain.keepdims else view(totals, lambda layout: layout.squeeze(domain.axes))


def leader(value: Value, shape: Shape) -> Layout:
    """Of the sources with a priority, the first that leads; or else C order."""
    sources = [n.value for n in loads([value.expr]) if n.value.leaf.priority < Priority.NONE]
    sources.sort(key=lambda source: _precedence(source.leaf))
    return leading(map(_layout_to_follow, sources), shape) or Layout("C", shape)


def priority_of(value: Value) -> Priority:
    return min((node.value.leaf.priority for node in loads([value.expr])), default=Priority.NONE)


def _precedence(leaf: Leaf) -> tuple[Priority, int]:
    return leaf.priority, leaf.value if leaf.role == "argument" else -1


def _layout_to_follow(source: Source) -> Layout:
    """Not blocks that only a reshape has made."""
    layout, original = source.layout, source.leaf.type.layout
    if layout is original or layout._strides is not None:
        return layout
    weights = [digit.weight for axis in original._form.axes for digit in axis.digits]
    for axis in layout._form.axes:
        places = [digit.position for digit in axis.digits]
        if places != sorted(places) or any(d.weight not in weights for d in axis.digits):
            return NO_AXES
    return layout


def broadcast(operation: str, shapes: Sequence[Shape]) -> Shape:
    if (shape := broadcast_shapes(shapes)) is None:
        raise ValueError(
            f"{operation}: shapes {' and '.join(map(str, shapes))} do not broadcast: counting from "
            "the last axis, extents must be equal or 1. Shapes are logical, whatever the layout"
        )
    return shape


def _within(domain: Domain, value: Value) -> Expr:
    if value.domain or domain.keepdims or not value.shape:
        return value.expr
    shape = domain.result_shape
    return view(value, lambda layout: layout.broadcast_to(shape).expand_dims(domain.axes)).expr
