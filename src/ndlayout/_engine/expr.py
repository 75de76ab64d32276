"""Expressions: what a kernel computes for each element."""

from __future__ import annotations

from collections.abc import Iterable
from typing import final
from weakref import WeakValueDictionary

from .._dtypes import DType, name_of


@final
class Expr:
    """A node of an expression. Nodes are interned, so equal ones are identical and hash fast.

    `value` is the operand's number for a "load", and the bits of a "const".
    """

    __slots__ = ("__weakref__", "args", "dtype", "op", "value")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: int

    def __new__(cls, op: str, dtype: DType, *args: Expr, value: int = 0) -> Expr:
        key = op, dtype, args, value
        node = _interned.get(key)
        if node is None:
            node = object.__new__(cls)
            node.op, node.dtype, node.args, node.value = key
            node = _interned.setdefault(key, node)
        return node

    def __repr__(self) -> str:
        """One assignment for each node, so shared parts are written once."""
        names: dict[Expr, str] = {}
        lines = []
        for node in walk([self]):
            text = f"{node.op}({', '.join(names[arg] for arg in node.args) or node.value})"
            names[node] = f"v{len(names)}"
            lines.append(f"{names[node]}: {name_of(node.dtype)} = {text}")
        return "; ".join(lines)


_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


def load(source: int, dtype: DType) -> Expr:
    return Expr("load", dtype, value=source)


def zero(dtype: DType) -> Expr:
    return Expr("const", dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Expr("cast", dtype, value)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Every node once, each after its arguments."""
    done: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        waiting = [arg for arg in reversed(stack[-1].args) if arg not in done]
        if waiting:
            stack += waiting
        else:
            done[stack.pop()] = None
    return list(done)
