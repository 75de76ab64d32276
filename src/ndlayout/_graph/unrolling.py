"""Writes out a small value element by element, with all that is constant worked out."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from .._dtypes import NDArray
from .._expr import Expr, Op, walk
from .._program.numpy_backend.operations import function_of
from .values import Leaf, Value, within


def unrolled(value: Value) -> NDArray:
    """An expression for each element. A load's value is its argument's position and an offset. A
    "lookup" may have any number of entries.
    """

    @cache
    def memory(leaf: Leaf) -> NDArray:
        items = np.empty(leaf.type.layout.span, object)
        for piece, box in leaf.value:
            items[within(leaf.type.layout, box).offsets()] = elements(piece)
        return items

    def read(leaf: Leaf, offsets: Any) -> Any:
        dtype = leaf.type.dtype
        if leaf.role == "argument":
            return _each(lambda offset: Expr(Op.LOAD, dtype, value=(leaf.value, offset)), offsets)
        if leaf.role == "constant":
            bits = np.frombuffer(leaf.value, f"u{dtype.itemsize}")[offsets]
            return _each(lambda number: Expr(Op.CONST, dtype, value=int(number)), bits)
        return memory(leaf)[offsets]

    def indexed(leaf: Leaf, anchor: int, moved: Expr) -> Any:
        if moved.op == Op.CONST:
            return read(leaf, anchor + int(function_of(moved)))
        assert leaf.role == "constant" and not anchor
        return Expr(Op.LOOKUP, leaf.type.dtype, moved, value=leaf.value)

    def elements(value: Value) -> NDArray:
        done: dict[Expr, Any] = {}
        for node in walk([value.expr]):
            args = [done[arg] for arg in node.args]
            if node.op == Op.LOAD:
                done[node] = read(node.value.leaf, node.value.layout.offsets())
            elif node.op == Op.INDEX:
                leaf, anchor, _ = node.args[1].value
                done[node] = _each(partial(indexed, leaf), anchor.offsets(), args[2])
            elif node.combiner and value.domain:
                combine = np.frompyfunc(partial(_folded, Expr(node.combiner, node.dtype)), 2, 1)
                done[node] = np.broadcast_to(args[0], value.domain.shape)
                for axis in value.domain.axes:
                    done[node] = combine.reduce(done[node], axis, keepdims=True)
            else:
                done[node] = _each(partial(_folded, node), *args) if args else node
        result = np.asarray(done[value.expr])
        return result.reshape(value.shape) if value.domain else np.broadcast_to(result, value.shape)

    return elements(value)


def _each(function: Callable[..., Any], *arrays: Any) -> Any:
    return np.frompyfunc(cache(function), len(arrays), 1)(*arrays)


def _folded(model: Expr, *args: Expr) -> Expr:
    if model.op == Op.WHERE and args[0].op == Op.CONST:
        return args[1] if args[0].value else args[2]
    node = Expr(model.op, model.dtype, *args, value=model.value)
    if any(arg.op != Op.CONST for arg in args):
        return node
    number = np.asarray(function_of(node)(*map(function_of, args)), node.dtype)
    return Expr(Op.CONST, node.dtype, value=int.from_bytes(number.tobytes(), "little"))
