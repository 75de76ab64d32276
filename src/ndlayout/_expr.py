"""Expressions: what a kernel computes for each element."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from enum import StrEnum, auto
from typing import Any, final
from weakref import WeakValueDictionary

import numpy as np

from ._caches import budgeted
from ._dtypes import DType, NDArray, is_floating, name_of


class Op(StrEnum):
    """The operations that are no ufunc of NumPy's. A node's `value` is 0 unless it is named."""

    LOAD = auto()  # `value` is the source: in a pass, its number
    CONST = auto()  # `value` has the bits
    CAST = auto()
    WHERE = auto()
    VIEW = auto()  # the same bits as another dtype
    JOIN = auto()  # the high and the low half of an int64
    # A float32 rounded to even, plus a whole one if there is a second, within the limits in
    # `value`, which have at most 16 bits. NaN gives the lower.
    ROUND = auto()
    SAMPLE = auto()  # a frame's resampled pixel; `value` is a Sampler of `_lower/sampler.py`
    # In the memory of its first load's source, the element that lies a *displacement* away from
    # that of its second load, the *anchor*. It always exists.
    INDEX = auto()
    DOT = auto()  # tokens times a packed matrix; `value` is a Dot of `_lower/dot.py`
    LOOKUP = auto()  # the entry that an int32's low bits name; `value` has the bytes of all 16
    MULTIPLY_ADD = auto()  # `x * y + z`, rounded once or twice
    SHARED = auto()  # its argument, computed once for all elements to which that is broadcast
    # Its first argument, but the call fails with the Refusal in `value` if the second is not 0.
    # It is only in a trace, and in a GPU's kernel.
    UNLESS = auto()
    OFFSET = auto()  # where its argument, a load, would read. It is only in a GPU's kernel.
    SUM = auto()
    # A float64 sum on the way to a narrower result. A back end may add it in any way within the
    # bound that the manual gives.
    WIDE_SUM = auto()
    PRODUCT = auto()
    LARGEST = auto()
    SMALLEST = auto()


EXACTLY = "exactly"  # the value of a wide sum of which a CPU widens every term
REDUCTIONS = {"add": Op.SUM, "multiply": Op.PRODUCT, "maximum": Op.LARGEST, "minimum": Op.SMALLEST}
_COMBINERS: dict[str, str] = {op: ufunc for ufunc, op in REDUCTIONS.items()} | {Op.WIDE_SUM: "add"}


@final
class Expr:
    """A node of an expression. Nodes are interned, so equal ones are identical and hash fast.

    `op` is an Op, or the name of a NumPy ufunc whose arguments already have the dtypes of its loop.
    """

    __slots__ = ("__weakref__", "args", "combiner", "dtype", "op", "value")
    op: str
    dtype: DType
    args: tuple[Expr, ...]
    value: Any
    combiner: str | None  # the ufunc that a reduction applies

    def __new__(cls, op: str, dtype: DType, *args: Expr, value: Any = 0) -> Expr:
        key = op, dtype, args, value
        node = _interned.get(key)
        if node is None:
            node = object.__new__(cls)
            node.op, node.dtype, node.args, node.value = key
            node.combiner = _COMBINERS.get(op)
            node = _interned.setdefault(key, node)
        return node

    def __repr__(self) -> str:
        return "; ".join(assignments([self]))


_FUNCTIONS = {"exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "power"}
EXPENSIVE = _FUNCTIONS | {"floor_divide", "remainder", "fmod"}  # these take tens of instructions
# The last four can give either zero for two zeros.
_APPROXIMATE = _FUNCTIONS | {Op.DOT, Op.MULTIPLY_ADD, "maximum", "minimum", "fmax", "fmin"}
# The arguments of a "sample". Its coordinates are int32 that count up along their own axis.
RECORDS, IMAGE, CHANNEL, ROW, COLUMN, MEMORIES = range(6)
_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


def load(source: int, dtype: DType) -> Expr:
    return Expr(Op.LOAD, dtype, value=source)


def zero(dtype: DType) -> Expr:
    return Expr(Op.CONST, dtype)


def constant(number: float, dtype: DType) -> Expr:
    return Expr(Op.CONST, dtype, value=int.from_bytes(np.array(number, dtype).tobytes(), "little"))


def cast(value: Expr, dtype: DType) -> Expr:
    return value if value.dtype == dtype else Expr(Op.CAST, dtype, value)


def identity(reduction: Expr) -> NDArray:
    """The value that leaves a reduction's result as it is."""
    dtype = reduction.dtype
    if reduction.combiner in ("add", "multiply"):
        return np.array(reduction.combiner == "multiply", dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array(limits.min if reduction.combiner == "maximum" else limits.max, dtype)
    far = -np.inf if reduction.combiner == "maximum" else np.inf
    return np.array(complex(far, far) if dtype.kind == "c" else far, dtype)


def walk(
    roots: Iterable[Expr],
    into_reductions: bool = True,
    into_conditions: bool = True,
    leaves: Container[str] = (),
) -> list[Expr]:
    """Every node once, each after its arguments. Those of the operations `leaves` are left out."""
    done: dict[Expr, None] = {}
    stack = list(roots)[::-1]
    while stack:
        node = stack[-1]
        args = node.args
        if (not into_reductions and node.combiner) or node.op in leaves:
            args = ()
        elif not into_conditions and node.op == Op.UNLESS:
            args = args[:1]
        if args and (waiting := [arg for arg in args[::-1] if arg not in done]):
            stack += waiting
        else:
            done[stack.pop()] = None
    return list(done)


def assignments(roots: Sequence[Expr]) -> list[str]:
    """One for each node, so shared parts are written once."""
    names: dict[Expr, str] = {}
    lines = []
    for node in walk(roots):
        parts = [names[arg] for arg in node.args]
        if node.value or not node.args:
            parts.append(str(node.value))
        text = f"{node.op}({', '.join(parts)})"
        names[node] = f"v{len(names)}"
        lines.append(f"{names[node]}: {name_of(node.dtype)} = {text}")
    return lines


def has_one_answer(roots: Iterable[Expr]) -> bool:
    """Whether every back end gives the same bits, whatever its order and its approximations."""
    return not any(
        (node.combiner or node.op in _APPROXIMATE) and is_floating(node.dtype)
        for node in walk(roots)
    )


@budgeted(256)
def gathered(roots: tuple[Expr, ...]) -> frozenset[Any]:
    """The sources that are read at computed places."""
    wholes = [node.args[0] for node in walk(roots) if node.op in (Op.INDEX, Op.SAMPLE)]
    wholes += [memory for node in samples(roots) for memory in node.args[MEMORIES:]]
    wholes += [operand for node in dots(roots) for operand in node.args]
    return frozenset(whole.value for whole in wholes)


@budgeted(256)
def anchors(roots: tuple[Expr, ...]) -> dict[Any, Any]:
    """For each source that is an anchor, the one that stands for all of its memory."""
    return {n.args[1].value: n.args[0].value for n in walk(roots) if n.op == Op.INDEX}


def reductions(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in _nodes(*roots) if node.combiner]


def samples(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in _nodes(*roots) if node.op == Op.SAMPLE]


def dots(roots: Iterable[Expr]) -> list[Expr]:
    """Such a node is all that its pass does."""
    return [root for root in roots if root.op == Op.DOT]


def shared_nodes(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in _nodes(*roots) if node.op == Op.SHARED]


def loads(roots: Iterable[Expr]) -> list[Expr]:
    return [node for node in _nodes(*roots) if node.op == Op.LOAD]


@budgeted(128)
def _nodes(*roots: Expr) -> list[Expr]:
    return walk(roots)


def rewrite(roots: Sequence[Expr], replace: Callable[[Expr], Expr | None]) -> tuple[Expr, ...]:
    """The same expressions, but for the nodes to which `replace` has an answer."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = (new[arg] for arg in node.args)
        new[node] = replace(node) or Expr(node.op, node.dtype, *args, value=node.value)
    return tuple(new[root] for root in roots)


@budgeted(256)
def is_narrow_sum(node: Expr) -> bool:
    """Whether a few terms at a time may be added in float32, before they are widened."""
    term = node.args[0]
    is_widened = term.op == Op.CAST and is_floating(term.args[0].dtype)
    return node.op == Op.WIDE_SUM and node.value != EXACTLY and is_widened


def with_float64_sums(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """For a back end that widens each term of a wide sum."""

    def plain(node: Expr) -> Expr | None:
        return Expr(Op.SUM, node.dtype, *node.args) if node.op == Op.WIDE_SUM else None

    return rewrite(roots, plain)


def renumbered(roots: Sequence[Expr]) -> tuple[tuple[Expr, ...], list[Any]]:
    """The expressions with their sources counted from 0, and what those were."""
    new = {old: load(number, old.dtype) for number, old in enumerate(loads(roots))}
    return rewrite(roots, new.get), [old.value for old in new]
