"""The largest elements along an axis, on symbolic values: one round of reductions for each."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from .._dtypes import limits_of
from .._expr import Op
from . import gathers
from .arranging import concat
from .elementwise import as_value, call, constant, where
from .reductions import comparable, index_of, rank_of
from .values import Term, Value, apply, materialised, reduce, table

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)


def ranks(x: Term) -> Value:
    return rank_of(comparable(materialised(as_value(x))), np.maximum)


def top_k(x: Term, k: int, axis: int) -> tuple[Value, Value]:
    value = materialised(as_value(x))
    rank = ranks(value)
    if not k:
        indices = table(np.empty((*value.shape[:axis], 0, *value.shape[axis + 1 :]), _INT64))
    else:
        narrow = rank.dtype == _INT32 and value.shape[axis] <= 2**31
        rounds = (_by_keys if narrow else _by_rank_then_index)(rank, axis)
        indices = concat(*islice(rounds, k), axis=axis)
    return gathers.along(value, indices, axis), indices


def _by_keys(rank: Value, axis: int) -> Iterator[Value]:
    """A key has the rank, and below that the index, so no two are equal."""
    left = keys = apply(Op.JOIN, _INT64, rank, index_of(rank, (axis,), _INT32, backwards=True))
    while True:
        best = materialised(reduce("maximum", left, (axis,), True))
        yield call(np.invert, best.cast(_INT32)).cast(_INT64)
        left = where(call(np.less, keys, best), keys, constant(keys, -(2**63)))


def _by_rank_then_index(rank: Value, axis: int) -> Iterator[Value]:
    index = index_of(rank, (axis,), _INT64, backwards=False)
    left = call(np.greater_equal, index, constant(index, 0))
    while True:
        others = where(left, rank, constant(rank, limits_of(rank.dtype)[0]))
        best = materialised(reduce("maximum", others, (axis,), True))
        tied = call(np.equal, rank, best)
        among = where(call(np.logical_and, left, tied), index, constant(index, 2**63 - 1))
        yield (first := materialised(reduce("minimum", among, (axis,), True)))
        later = call(np.logical_and, tied, call(np.greater, index, first))
        left = call(np.logical_or, call(np.less, rank, best), later)
