"""A "dot" node's values: slabs of the weight are decoded, and multiplied in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..._dtypes import NDArray
from ..._expr import Expr, loads
from ..._lower.dot import BIAS, BY_TABLE, EXPERTS, GROUPS, Dot

_SLAB = 1 << 22  # values


def dot(node: Expr, evaluated: Callable[..., list[Any]], x: NDArray, *operands: NDArray) -> NDArray:
    spec: Dot = node.value
    fields = operands[: len(spec.period.fields)]
    extras = dict(zip(spec.extras, operands[len(fields) :]))
    (_, rows, _), columns = fields[0].shape, spec.columns
    x, height = x.astype(np.float32), max(_SLAB // columns, 1)
    result = np.zeros((len(x), columns if spec.along_rows else rows), np.float32)
    experts = extras.get(EXPERTS, np.zeros(len(x), int))
    for matrix in np.unique(experts):
        tokens = np.flatnonzero(experts == matrix)
        for part in (slice(first, first + height) for first in range(0, rows, height)):
            slab = [field[matrix, part] for field in fields]
            inputs = _inputs(spec, slab, extras.get(GROUPS))
            weight = np.stack(evaluated(spec.period.values, inputs), -1)
            weight = weight.reshape(len(weight), -1)[:, :columns]
            if spec.along_rows:
                result[tokens] += x[tokens, part] @ weight
            else:
                result[tokens, part] = x[tokens] @ weight.T
    if BIAS in extras:
        result += extras[BIAS][experts % len(extras[BIAS])]
    return result.astype(node.dtype)


def _inputs(spec: Dot, fields: Sequence[NDArray], groups: Any) -> dict[Any, NDArray]:
    """For each load, its item of each row and period. Columns past the end repeat the last."""
    values, kinds = spec.period
    periods, inputs = np.arange(-(-spec.columns // len(values))), {}
    for load in loads(values):
        (number, item), (count, every) = load.value, kinds[load.value[0]]
        if every == BY_TABLE:
            items = groups.take(periods * len(values) + item, mode="clip")
        else:
            items = periods // (every or len(periods)) * count + item
        inputs[load.value] = fields[number].take(items, 1, mode="clip").astype(load.dtype)
    return inputs
