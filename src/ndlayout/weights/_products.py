"""Products with a weight that stays packed.

A codec's `decode` is traced for one *period* of a row, after which its fields repeat. That gives an
expression for each column, from which a back end makes its kernels.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

import numpy as np

from .._dtypes import DType, is_integer, unpacked
from .._graph import products
from .._graph.calls import compute
from .._graph.recipes import recipe
from .._graph.unrolling import unrolled
from .._graph.values import Value, argument, table
from .._layout import Layout
from .._layout.errors import Shape, broadcast_shapes
from .._lower.dot import BIAS, BLOCK, BY_TABLE, EXPERTS, GROUPS, NEVER, Field, Period
from .._program.arrays import array_type
from .._symbols import fixed
from ._codec import FLOATS, RECORDS, Codec, Fields
from ._devices import with_codes

_F32 = np.dtype(np.float32)
_PERIODS = 128, 64, 32  # a longer one has wider loads, and more code
_LONGEST_PERIOD = 256
_NO_EXPERT = "expert {} is out of range: the weight has {} matrices, counted from 0"
_NO_GROUP = "g_idx has {}, but the weight has {} groups, counted from 0"
Spans = Mapping[str, Fraction | None]


@recipe
def product(
    x: Any,
    *arrays: Any,
    codec: Codec,
    names: Sequence[str],
    shape: Shape,
    along_rows: bool,
    is_coarse: bool,
    dtype: DType | None,
    has_kernel: bool,
) -> Any:
    """`names` are those of the fields, and then of BIAS and EXPERTS if they are given."""
    fields = dict(zip(names, arrays))
    bias, experts = fields.pop(BIAS, None), fields.pop(EXPERTS, None)
    (*stack, rows, columns), operation = shape, "x @ w" if along_rows else "linear"
    _check(operation, x, bias, experts, shape, along_rows)
    dtype, matrices = dtype or x.dtype, math.prod(stack)
    x, experts = _with_experts(operation, x, experts, tuple(stack))
    if bias is not None:
        bias = (bias if bias.dtype.name in FLOATS else bias.astype(_F32)).reshape(-1, rows)
    if not (has_kernel and x.size):
        weight = _decoded(codec, fields, shape)
        return _summed(x, weight, bias, experts, along_rows).astype(dtype)

    if codec.matrix(shape)[1] != columns:
        codec, fields = _Dense(), {"values": _decoded(codec, fields, shape).reshape(-1, columns)}
    spans = codec.spans(fields, columns := fixed(columns))
    length = _length(spans, codec.units()[1], columns)
    kinds = {name: _field(span, length) for name, span in spans.items()}
    extras = {GROUPS: None, BIAS: bias, EXPERTS: experts}
    if GROUPS in fields:
        groups = max(fields[name].shape[1] for name in spans if not spans[name])
        extras[GROUPS] = _checked(fields[GROUPS][0], groups, _NO_GROUP)
    for name, span in spans.items():
        if span and kinds[name].every == BY_TABLE:
            extras[GROUPS] = np.arange(columns, dtype=np.int32) // int(span)
    extras = {name: value for name, value in extras.items() if value is not None}
    period = _period(
        codec, length, tuple([(n, unpacked(fields[n].dtype), kinds[n]) for n in spans])
    )
    options: Any = {"along_rows": along_rows, "is_coarse": is_coarse, "extras": tuple(extras)}
    args = x, *[fields[name] for name in spans], *extras.values()
    shape = matrices, rows, columns
    return compute(products.dot, args, period=period, shape=shape, dtype=dtype, **options)


@dataclass(frozen=True)
class _Dense(Codec):
    """For a weight whose blocks run on from row to row, once it is decoded."""

    def spans(self, fields: Fields, columns: int) -> dict[str, Fraction | None]:
        return {"values": Fraction(1)}

    def decode(self, fields: Fields, columns: int) -> Any:
        return fields["values"]


def _check(operation: str, x: Any, bias: Any, experts: Any, shape: Shape, along_rows: bool) -> None:
    if x.dtype.name not in FLOATS:
        raise TypeError(f"{operation}: x is {x.dtype}; cast it to float32, bfloat16 or float16")
    inner, outer = shape[-2:] if along_rows else shape[:-3:-1]
    if x.shape[-1:] != (inner,):
        fix = f"; for its {outer}, use {'x @ w.T' if along_rows else 'x @ w'}"
        raise ValueError(
            f"{operation}: x has shape {x.shape}, but a weight of shape {shape} needs a last axis "
            f"of {inner}{fix if x.shape[-1:] == (outer,) else ''}"
        )
    if bias is not None and bias.shape not in (shape[-2:-1], shape[:-1]):
        each = f", or {shape[:-1]} for each matrix" if shape[2:] else ""
        raise ValueError(
            f"{operation}: the bias has shape {bias.shape}, but a weight of shape {shape} needs "
            f"{shape[-2:-1]}{each}"
        )
    if bias is not None and bias.dtype.kind == "c":
        raise TypeError(f"{operation}: the bias is {bias.dtype}; pass real numbers")
    if experts is not None and len(shape) != 3:
        raise ValueError(f"{operation}: experts= needs a weight of (experts, out, in), not {shape}")
    if experts is not None and not is_integer(experts.dtype):
        raise TypeError(f"{operation}: experts is {experts.dtype}; pass integer indices")


def _with_experts(operation: str, x: Any, experts: Any, stack: Shape) -> tuple[Any, Any]:
    """One for each token. Without any, a stack broadcasts with x as in `matmul`."""
    if experts is not None:
        other, fix = f"experts, {experts.shape}", "for several of each token, pass x[..., None, :]"
        experts = _checked(experts, stack[0], _NO_EXPERT)
    elif stack:
        other, fix = f"the stack, {stack}", "to choose a matrix for each token, pass experts="
        experts = compute(_numbers, (x,), shape=(*stack, 1) if x.ndim > 1 else stack)
    else:
        return x, None
    if (leading := broadcast_shapes([x.shape[:-1], experts.shape])) is None:
        raise ValueError(
            f"{operation}: x has shape {x.shape}, which does not broadcast with {other}; {fix}"
        )
    return np.broadcast_to(x, (*leading, x.shape[-1])), np.broadcast_to(experts, leading)


def _checked(indices: Any, count: int, message: str) -> Any:
    return compute(products.checked_indices, (indices,), count=count, message=message)


def _numbers(x: Value, shape: Shape) -> Value:
    return table(np.arange(math.prod(shape := fixed(shape)), dtype=np.int32).reshape(shape))


def _decoded(codec: Codec, fields: Fields, shape: Shape) -> Any:
    fields = codec.members(fields[RECORDS]) if RECORDS in fields else with_codes(fields)
    return codec.decode(fields, codec.matrix(shape)[1]).astype(_F32).reshape(-1, *shape[-2:])


def _summed(x: Any, weight: Any, bias: Any, experts: Any, along_rows: bool) -> Any:
    """As any fused function would."""
    weight = weight.mT if along_rows else weight
    if experts is None:
        weight, bias = weight[0], None if bias is None else bias[0]
    else:
        weight, bias = weight[experts], None if bias is None else bias[experts % len(bias)]
    result = (x.astype(_F32)[..., None, :] * weight).sum(-1)
    return result if bias is None else result + bias.astype(_F32)


def _length(spans: Spans, unit: int, columns: int) -> int:
    """Of a period: the longest that suits all fields, and if possible leaves no tail."""
    regular = [span for span in spans.values() if span]
    shortest = math.lcm(BLOCK, unit, *[span.numerator for span in regular])
    lengths = [
        length
        for length in (*_PERIODS, shortest)
        if length <= _LONGEST_PERIOD
        and not length % unit
        and all(_field(span, length).every != BY_TABLE for span in regular)
    ]
    return min(lengths or [BLOCK], key=lambda length: columns % length > 0)


def _field(span: Fraction | None, length: int) -> Field:
    if span is None:
        return Field(1, NEVER)
    if span and not length % span:
        return Field(length // span, 1)
    return Field(1, span // length if span and not span % length else BY_TABLE)


@lru_cache(maxsize=128)
def _period(codec: Codec, length: int, fields: tuple[tuple[str, DType, Field], ...]) -> Period:
    names, dtypes, kinds = zip(*fields)
    types = (array_type(Layout("C", (1, kind.items)), dtype) for kind, dtype in zip(kinds, dtypes))
    arguments = [argument(number, type) for number, type in enumerate(types)]
    values = unrolled(_of_period(*arguments, codec=codec, names=names, columns=length))
    return Period(tuple(values.ravel()), kinds)


@recipe
def _of_period(*fields: Any, codec: Codec, names: Sequence[str], columns: int) -> Any:
    return _decoded(codec, dict(zip(names, fields)), (1, columns))
