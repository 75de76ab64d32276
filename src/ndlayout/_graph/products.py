"""The product of tokens and a packed matrix, on symbolic values."""

import math
from collections.abc import Sequence

import numpy as np

from .._dtypes import DType, unpacked
from .._expr import Expr, Op, loads, rewrite, walk
from .._layout import Layout
from .._layout.errors import Shape
from .._layout.layout import strided
from .._lower.dot import BIAS, BY_TABLE, EXPERTS, GROUPS, Dot, Field, Period, access_of
from .._program.program import Refusal
from .arranging import reshape
from .elementwise import call, constant, where
from .values import (
    Piece,
    Priority,
    Source,
    Value,
    assembled,
    literal,
    materialised,
    stored,
    unless,
    whole,
)

_I32, _I64, _U64 = map(np.dtype, ("int32", "int64", "uint64"))


def dot(
    x: Value,
    *others: Value,
    period: Period,
    shape: Shape,
    extras: tuple[str, ...],
    along_rows: bool,
    is_coarse: bool,
    dtype: DType,
) -> Value:
    """For a weight of shape (matrices, rows, columns). There is an expert for each token."""
    tokens, (matrices, rows, columns) = math.prod(x.shape[:-1]), shape
    count = len(period.fields)
    fields = [reshape(field, (matrices, rows, field.shape[-1])) for field in others[:count]]
    if GROUPS in extras:
        period, fields = _by_table(period, fields)
    operands = [_contiguous(reshape(x, (tokens, x.shape[-1])))]
    operands += map(_readable, fields, period.fields)
    for name, value in zip(extras, others[count:]):
        value = reshape(value, (tokens,)) if name == EXPERTS else value
        operands.append(_contiguous(value if name == BIAS else value.cast(_I32)))
    node = Dot(period, columns, extras, along_rows, is_coarse)
    args = (Expr(Op.LOAD, v.dtype, value=v.expr.value._replace(whole=True)) for v in operands)
    result = (*x.shape[:-1], columns if along_rows else rows)
    return stored(Value(Expr(Op.DOT, dtype, *args, value=node), result))


def checked_indices(indices: Value, count: int, message: str) -> Value:
    """A negative index is refused: some runtimes mean "none" by it, and NumPy the last."""
    index = materialised(indices).cast(_I64)
    inside = call(np.less, index.cast(_U64), literal(count).cast(_U64))
    zero = constant(index, 0)
    refusal = Refusal(IndexError, message, (count,))
    return unless(where(inside, zero, index), refusal, where(inside, index, zero))


def _layout_of(value: Value) -> Layout | None:
    """If it lies in memory."""
    source: Source = value.expr.value
    return (
        source.layout if value.expr.op == Op.LOAD and source.layout.shape == value.shape else None
    )


def _contiguous(value: Value) -> Value:
    """Along its last axis."""
    strides = (layout := _layout_of(value)) and layout.strides
    return value if strides and strides[-1] == 1 else stored(value)


def _readable(value: Value, field: Field) -> Value:
    layout = _layout_of(value)
    if layout and access_of(layout, value.dtype, field):
        return value
    return stored(value.cast(unpacked(value.dtype)))


def _by_table(period: Period, fields: Sequence[Value]) -> tuple[Period, list[Value]]:
    """What depends on a group alone is computed beforehand, for each column would repeat it."""

    def field_of(node: Expr) -> int | None:
        numbers = {load.value[0] for load in loads([node])}
        is_own = len(numbers) == 1 and period.fields[min(numbers)].every == BY_TABLE
        return min(numbers) if is_own else None

    kinds, values, tables = list(period.fields), list(fields), dict[Expr, int]()
    for user in walk(period.values[:1]):
        for node in user.args if field_of(user) is None else ():
            if (number := field_of(node)) is not None:
                field = fields[number].cast(unpacked(fields[number].dtype))
                (expr,) = rewrite([node], dict.fromkeys(loads([node]), field.expr).get)
                values[number], tables[node] = _rows_together(field._replace(expr=expr)), number

    def in_column(value: Expr, column: int) -> Expr:
        new = {load: Expr(Op.LOAD, load.dtype, value=(n, column)) for load, n in tables.items()}
        return rewrite([value], new.get)[0]

    return Period(
        tuple(map(in_column, period.values, range(len(period.values)))), tuple(kinds)
    ), values


def _rows_together(field: Value) -> Value:
    """Groups lie an odd number of cache lines apart, which spreads them over the cache's sets."""
    _, rows, groups = field.shape
    pitch = (rows // 16 + 1) // 2 * 32 + 16
    layout = strided(field.shape, (groups * pitch, 1, pitch), 0)
    return assembled([Piece(field, whole(field.shape))], layout, Priority.NONE)
