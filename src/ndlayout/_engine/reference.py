"""The NumPy engine: it defines the right answer, and serves where compiling cannot pay.

It shares nothing with the planner. Blocked operands are read and written through their offsets.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np

from .._dtypes import DType, NDArray, is_floating
from .._layout import Layout, index_maths
from .._layout.axis import Offsets
from .explain import Step, signature
from .expr import Expr, walk
from .operand import Operand

_SLAB = 1 << 16  # elements at a time, so that temporaries stay small


class Reference:
    def __init__(self, outputs: tuple[Expr, ...], layouts: Sequence[Layout], reason: str) -> None:
        self.outputs, self.layouts, self.reason = outputs, layouts, reason
        self.nodes = walk(outputs)
        forms = [layout._form for layout in layouts[: len(outputs)]]
        self.padded = [n for n, form in enumerate(forms) if form.padded_size > form.size]

    def __call__(self, operands: Sequence[Operand]) -> None:
        operands = [
            operand if operand.layout._shape == layout._shape else operand.view(layout)
            for operand, layout in zip(operands, self.layouts)
        ]
        count, first = len(self.outputs), self.layouts[0]
        for key in _slabs(first._shape) if first._size > _SLAB else [()]:
            values: dict[Expr, NDArray] = {}
            for node in self.nodes:
                if node.op == "load":
                    values[node] = read(operands[count + node.value], key)
                else:
                    values[node] = _compute(node, [values[arg] for arg in node.args])
            for output, destination in zip(self.outputs, operands):
                _write(destination, key, values[output])
        for number in self.padded:
            _zero_padding(operands[number])

    def explain(self, operands: Sequence[Operand]) -> Step:
        return Step("numpy", signature(operands, len(self.outputs)), [f"because {self.reason}"])


def read(operand: Operand, key: tuple[slice, ...] = ()) -> NDArray:
    view = operand.strided()
    if view is not None:
        return view[key] if key else view
    return operand.elements().take(_offsets(operand.layout, key))


def cast(values: NDArray, dtype: DType) -> NDArray:
    """`astype`, but from float to integer it saturates, and NaN gives 0."""
    with np.errstate(all="ignore"):
        if dtype.kind not in "iu" or not (is_floating(values.dtype) or values.dtype.kind == "c"):
            return values.astype(dtype)
        limits, wide = np.iinfo(dtype), values.astype(np.float64)
        too_high = wide >= float(limits.max + 1)
        inside = np.where(too_high | np.isnan(wide), 0, np.maximum(wide, limits.min))
        return np.where(too_high, dtype.type(limits.max), inside.astype(dtype))


def _compute(node: Expr, args: list[NDArray]) -> NDArray:
    if node.op == "const":
        return np.frombuffer(node.value.to_bytes(node.dtype.itemsize, "little"), node.dtype)[0, ...]
    return cast(args[0], node.dtype)


def _write(operand: Operand, key: tuple[slice, ...], values: NDArray) -> None:
    view = operand.strided()
    if view is not None:
        view[key] = values
    else:
        operand.elements()[_offsets(operand.layout, key)] = values


def _zero_padding(operand: Operand) -> None:
    form = operand.layout._form
    for number, axis in enumerate(form.axes):
        if axis.padded > axis.extent:
            starts = [axis.extent * (other == number) for other in range(len(form.axes))]
            terms = [a.offsets(start, a.padded) for a, start in zip(form.axes, starts)]
            for key in _slabs(tuple(map(len, terms))):
                chosen = [term[part] for term, part in zip(terms, key)] + terms[len(key) :]
                operand.elements()[index_maths.outer_sum(form.base, chosen)] = 0


def _offsets(layout: Layout, key: tuple[slice, ...]) -> Offsets:
    return layout[key].offsets() if key or layout.size > _SLAB // 4 else _small_offsets(layout)


@lru_cache(maxsize=32)
def _small_offsets(layout: Layout) -> Offsets:
    return layout.offsets()


def _slabs(shape: tuple[int, ...]) -> Iterator[tuple[slice, ...]]:
    split = next(n for n in range(len(shape) + 1) if math.prod(shape[n:]) <= _SLAB)
    steps = [1] * (split - 1) + [_SLAB // max(math.prod(shape[split:]), 1)] * (split > 0)
    for starts in itertools.product(*map(range, [0] * split, shape, steps)):
        yield tuple(slice(start, start + step) for start, step in zip(starts, steps))
