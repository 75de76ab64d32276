"""Each node of an expression as a function of ndarrays."""

import operator
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..._dtypes import DType, NDArray, is_floating, is_integer, limits_of
from ..._expr import Expr, Op, walk
from ..._layout.axis import Offsets


def function_of(node: Expr) -> Any:
    match node.op:
        case Op.LOAD | Op.INDEX:
            return None
        case Op.MULTIPLY_ADD:
            return lambda x, y, z: x * y + z
        case Op.CONST:
            bits = node.value.to_bytes(node.dtype.itemsize, "little")
            return np.frombuffer(bits, node.dtype)[0, ...]
        case Op.CAST if not is_plain_cast(node):
            roomy = node.dtype.char in "ilq" and node.args[0].dtype.char in "fd"
            return partial(_usually_in_range if roomy else _saturated, node.dtype)
        case Op.CAST | Op.VIEW:
            return operator.methodcaller("astype" if node.op == Op.CAST else Op.VIEW, node.dtype)
        case Op.LOOKUP:
            table = np.frombuffer(node.value, node.dtype)  # mode="wrap" would subtract in a loop
            return lambda index: table.take(np.asarray(index, np.intp) % len(table))
        case Op.SAMPLE:
            from .sampling import sample

            return partial(sample, node.value, _evaluated)
        case Op.DOT:
            from .products import dot

            return partial(dot, node, _evaluated)
        case Op.ROUND:
            return partial(_rounded, node.dtype, *map(np.float32, node.value))
        case Op.JOIN:
            return lambda high, low: high.astype(np.int64) << 32 | low.astype(np.uint32)
    return np.asarray if node.op == Op.SHARED else getattr(np, node.op)


def _rounded(dtype: DType, low: Any, high: Any, x: Any, offset: Any = None) -> Any:
    x = np.rint(x) if offset is None else np.rint(x) + offset
    return np.fmin(np.fmax(x, low), high).astype(dtype)


def _evaluated(roots: Sequence[Expr], inputs: Mapping[Any, Any]) -> list[Any]:
    values: dict[Expr, Any] = {}
    for node in walk(roots):
        function, args = function_of(node), [values[arg] for arg in node.args]
        values[node] = (
            inputs[node.value] if node.op == Op.LOAD else function(*args) if args else function
        )
    return [values[root] for root in roots]


def displaced(first: int, memory: NDArray, anchors: Offsets, displacement: NDArray) -> Any:
    return memory[anchors + first + displacement]


def is_plain_cast(node: Expr) -> bool:
    if node.op != Op.CAST:
        return False
    source = node.args[0].dtype
    return not (is_integer(node.dtype) and (is_floating(source) or source.kind == "c"))


def _usually_in_range(dtype: DType, values: NDArray) -> NDArray:
    flat = values.ravel()
    return values.astype(dtype) if flat.dot(flat) < 2.0**60 else _saturated(dtype, values)


def _saturated(dtype: DType, values: NDArray) -> NDArray:
    """`astype` from float to integer, but it saturates, and NaN gives 0."""
    (low, high), wide = limits_of(dtype), values.astype(np.float64)
    too_high = wide >= float(high + 1)
    inside = np.where(too_high | np.isnan(wide), 0, np.maximum(wide, low))
    return np.where(too_high, dtype.type(high), inside.astype(dtype))
