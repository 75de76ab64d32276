"""Turns symbolic values into a Program with the fewest passes."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from .._core import SCALAR, ArrayType
from .._dtypes import DType, is_packed, size_of
from .._expr import Expr, Op, anchors, cast, dots, load, loads, rewrite, samples, walk
from .._layout import Layout, LayoutLike
from .._layout.derived import dense_layout
from .._layout.errors import Shape
from .._layout.layout import resolve
from .._program.arrays import array_type, from_bytes, span_type
from .._program.program import Builder, Pass, Program, Refusal, View, check_distinct, part
from .._symbols import is_tracing
from .elementwise import as_value
from .values import (
    Interval,
    Leaf,
    Piece,
    Source,
    Term,
    Value,
    leader,
    materialised,
    view,
    within,
)

Target: TypeAlias = ArrayType | LayoutLike | None  # the type of an `out=`, or a `layout=`


def build(terms: Sequence[Term], targets: Target | tuple[Target, ...]) -> Program:
    """Values share a pass if they run over the same indices and none needs another's result."""
    if not isinstance(targets, tuple):
        targets = (targets,) * len(terms)
    if len(targets) != len(terms):
        raise ValueError(
            f"there are {len(terms)} results, but out= or layout= has {len(targets)} entries"
        )
    values, builder = list(map(_in_place, map(_packable, terms, targets), targets)), _Passes()
    parts = [
        _in_pieces(value) if _is_filled(target, value) else [Piece(value)]
        for value, target in zip(values, targets)
    ]
    roots = [piece.value for pieces in parts for piece in pieces]
    levels = _levels(roots)
    last = max(levels.values(), default=-1) + 1
    if levels:
        builder.find_refusals([*roots, *(piece.value for leaf in levels for piece in leaf.value)])
    # A check of computed values would come between passes that could run as rows.
    defers = not any(isinstance(target, ArrayType) for target in targets)
    for leaf, level in levels.items():
        late = defers and level and leaf in builder.refusals
        builder.write(builder.home(leaf), leaf.value, last + 1 if late else level)

    results = []
    for number, (value, target) in enumerate(zip(values, targets)):
        if isinstance(target, ArrayType):
            check_out(value.shape, value.dtype, target, broadcasts=value.domain is None)
            result = builder.slot("out", target, number)
        else:
            type = array_type(_result_layout(value, target), value.dtype)
            result = builder.slot("result", type, 0 if value.shape else SCALAR)
        results.append(result)
        early = value.domain and levels and (defers or not builder.refusals)
        builder.write(result, parts[number], _level(value, levels) if early else last)
    return builder.finish(*results)


def check_out(shape: Shape, dtype: DType, out: ArrayType, broadcasts: bool = False) -> None:
    extents = zip(reversed(shape), reversed(out.shape))
    fits = len(shape) <= len(out.shape) and all(ours in (1, other) for ours, other in extents)
    if not (fits if broadcasts else shape == out.shape):
        raise ValueError(f"the result has shape {shape}, but its destination has shape {out.shape}")
    if not np.can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(
            f"the result is {dtype}, which cannot be cast to its destination's {out.dtype} "
            "under the rule 'same_kind'; use nl.copyto to cast it anyway"
        )
    check_distinct(out.layout)


class _Passes(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.homes: dict[Leaf, View] = {}
        self.refusals: dict[Leaf, Refusal] = {}
        # By level, shape, reduced axes and box.
        self.groups: dict[tuple[Any, ...], list[tuple[Expr, View]]] = {}
        self.keys: list[Any] | None = [] if is_tracing() else None
        self.in_pieces: list[tuple[View, Sequence[Piece]]] = []

    def find_refusals(self, values: Sequence[Value]) -> None:
        nodes = (node for node in walk([value.expr for value in values]) if node.op == Op.UNLESS)
        self.refusals = {node.args[1].value.leaf: node.value for node in nodes}

    def home(self, leaf: Leaf) -> View:
        if (home := self.homes.get(leaf)) is None:
            role, type, value, _ = leaf
            if role == "constant" and isinstance(value, bytes):
                value = from_bytes(value, type)
            home = self.homes[leaf] = self.slot(role, type, 0 if role == "temporary" else value)
        return home

    def write(self, whole: View, pieces: Sequence[Piece], level: int) -> None:
        for (expr, _, domain), box in pieces:
            to = whole if box is None else part(whole, within(whole.type.layout, box))
            key: Any = level, to.type.shape, None, box
            if domain:
                key = level, domain.shape, domain.axes, None
                if not domain.keepdims:
                    to = part(to, to.type.layout.expand_dims(domain.axes))
            if is_packed(to.type.dtype) or samples([expr]) or dots([expr]):  # it is written alone
                key = *key[:3], to
            self.groups.setdefault(self._key(key), []).append((cast(expr, to.type.dtype), to))
        if pieces and pieces[0].box:
            self.in_pieces.append((whole, pieces))

    def _key(self, key: tuple[Any, ...]) -> tuple[Any, ...]:
        """One that can be hashed. In a trace, only comparing can tell that sizes are equal."""
        if self.keys is None:
            return key
        self.keys += [] if key in self.keys else [key]
        return key[0], self.keys.index(key)

    def finish(self, *results: View) -> Program:
        for key in sorted(self.groups, key=lambda key: key[0]):
            self._add(self.groups[key])
        for whole, pieces in self.in_pieces:
            for axis, extent in enumerate(whole.type.shape):
                cut = any(box and box[axis].length < extent for _, box in pieces)
                if cut and self.slots[whole.slot].role != "temporary":
                    self.zero_padding(whole, axis)
        return super().finish(*results)

    def _add(self, writes: Sequence[tuple[Expr, View]]) -> None:
        """Numbers the sources. A condition is checked by the pass that writes it."""
        roots, views = [expr for expr, _ in writes], [view for _, view in writes]
        checks = {self.homes[leaf].slot: refusal for leaf, refusal in self.refusals.items()}
        refusals = tuple([(n, checks[v.slot]) for n, v in enumerate(views) if v.slot in checks])
        new: dict[Expr, Expr] = {}
        for node in walk(roots, into_conditions=False):
            if node.op == Op.LOAD:
                leaf, layout, whole = node.value
                new[node] = load(len(views) - len(roots), node.dtype)
                home = self.home(leaf)
                if whole and not dots(roots):
                    views.append(home._replace(type=span_type(home.type)))
                else:
                    views.append(home if layout is leaf.type.layout else part(home, layout))
            elif node.op == Op.UNLESS:
                new[node] = new[node.args[0]]
            else:
                args = [new[arg] for arg in node.args]
                new[node] = Expr(node.op, node.dtype, *args, value=node.value)
        self.passes.append(Pass(tuple([new[root] for root in roots]), tuple(views), refusals))


def _packable(term: Term, target: Target) -> Value:
    """A reduction's kernel writes whole bytes, so a packed result takes another pass."""
    value = as_value(term)
    if value.domain and is_packed(target.dtype if isinstance(target, ArrayType) else value.dtype):
        return materialised(value)
    return value


def _in_place(value: Value, target: Target) -> Value:
    """A product goes to a temporary in C order, unless the result is just such an array."""
    if value.expr.op != Op.LOAD:
        return value
    leaf, layout, _ = value.expr.value
    if leaf.role != "temporary" or not leaf.value or not dots([leaf.value[0].value.expr]):
        return value
    if isinstance(target, ArrayType):
        fits = target.dtype == value.dtype and target.layout.same_mapping(layout)
    else:
        fits = _result_layout(value, target) == layout
    return leaf.value[0].value if fits and layout == leaf.type.layout else value


def _is_filled(target: Target, value: Value) -> bool:
    """Whether the value has the result's shape, and is not broadcast to it."""
    return not isinstance(target, ArrayType) or target.shape == value.shape


def _in_pieces(value: Value) -> Sequence[Piece]:
    """What is done to each element of a joined array is done to its pieces, with no temporary."""
    if value.domain or not value.shape:
        return [Piece(value)]
    node = next((n for n in loads([value.expr]) if _is_joined(n.value, value)), None)
    if node is None:
        return [Piece(value)]
    pieces = []
    for item, box in node.value.leaf.value:
        # The piece takes the place of the load once all other sources are cut to its box.
        marker = Expr(Op.CONST, node.dtype, value="piece")
        marked = value._replace(expr=rewrite([value.expr], {node: marker}.get)[0])
        rest = view(marked, partial(within, box=box))
        item = view(item, partial(Layout.broadcast_to, shape=rest.shape)) if item.shape else item
        rest = rest._replace(expr=rewrite([rest.expr], {marker: item.expr}.get)[0])
        for inner, sub in _in_pieces(rest):
            pieces.append(Piece(inner, box if sub is None else tuple(map(_shifted, box, sub))))
    return pieces


def _is_joined(source: Source, user: Value) -> bool:
    leaf, layout, _ = source
    joined = leaf.role == "temporary" and leaf.value and leaf.value[0].box
    whole = joined and layout == leaf.type.layout and layout.shape == user.shape
    return bool(whole) and source not in anchors((user.expr,))


def _shifted(outer: Interval, inner: Interval) -> Interval:
    return Interval(outer.start + inner.start, outer.start + inner.stop)


def _result_layout(value: Value, target: LayoutLike | None) -> Layout:
    if target is not None:
        return resolve(target, value.shape, size_of(value.dtype))
    if value.domain and not value.domain.keepdims:
        return Layout("C", value.shape)
    return dense_layout(leader(value, (value.domain or value).shape), value.shape)


def _levels(values: Sequence[Value]) -> dict[Leaf, int]:
    """For each temporary that is needed, how many passes must come before its own."""
    levels: dict[Leaf, int] = {}
    stack = [leaf for value in values for leaf in _temporaries(value)][::-1]
    while stack:
        if stack[-1] in levels:
            stack.pop()
        elif waiting := [
            leaf for v, _ in stack[-1].value for leaf in _temporaries(v) if leaf not in levels
        ]:
            stack += waiting[::-1]
        else:
            levels[stack[-1]] = max((_level(v, levels) for v, _ in stack[-1].value), default=0)
    return levels


def _level(value: Value, levels: dict[Leaf, int]) -> int:
    return 1 + max((levels[leaf] for leaf in _temporaries(value)), default=-1)


def _temporaries(value: Value) -> list[Leaf]:
    return [n.value.leaf for n in loads([value.expr]) if n.value.leaf.role == "temporary"]
