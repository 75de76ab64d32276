"""Runs a pass on NumPy. Each call of NumPy is one step of a tape."""

import math
import operator
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ... import _caches, _core
from ..._core import ArrayType, alignment_offset
from ..._dtypes import (
    is_packed,
)
from ..._expr import Expr, Op, dots, gathered, identity, loads, reductions, walk, with_float64_sums
from ..._layout import Layout, index_maths
from ..._layout.axis import Offsets
from ..._layout.derived import paddings
from ..._layout.errors import Shape
from ..._layout.slabs import SLAB, Box, slabs
from ..._symbols import computed
from ..arrays import ANY_MEMORY, Operand, placed, put, span_type, take
from ..program import Pass
from ..recording import constant, derive, observe
from .operations import displaced, function_of, is_plain_cast

_Call: TypeAlias = Callable[..., Any]  # calls its first argument with the others

# `quiet().run(f)` calls f without floating-point warnings, in a tenth of the time of `np.errstate`.
_QUIET = Context()
_QUIET.run(np.seterr, all="ignore")
quiet = _QUIET.copy


class _Code(NamedTuple):
    """What depends on the expressions alone. Each node comes with its function."""

    terms: list[tuple[Expr, Any]]  # of the reductions
    totals: dict[Expr, list[int]]  # with the sources of each
    rest: list[tuple[Expr, Any]]
    gathered: frozenset[int]
    direct: bool  # whether one call of NumPy does it all, with no temporary
    loop: tuple[np.ufunc, int] | None  # the inner loop of that call


class Interpreter:
    def __init__(self, step: Pass, shape: Shape) -> None:
        self.step, self.shape, self.outputs = step, shape, with_float64_sums(step.outputs)
        self.types = types = [view.type for view in step.views]
        self.code, first = _code(self.outputs), types[0]
        self.axes = tuple([n for n, extent in enumerate(shape) if extent != first.shape[n]])
        self.padded = [t.layout._padded > t.size for t in types[: len(step.outputs)]]
        self.direct = self.code.direct and all(type.strided for type in types)
        self.steps = _steps(types) if self.code.loop else None

    def bind(self, operands: Sequence[Operand]) -> Callable[[], Any]:
        if self.steps and self.code.loop:
            (ufunc, number), (out, *args) = self.code.loop, zip(operands, self.steps)
            unit = min(max([type.dtype.itemsize for type in self.types]), 8)
            itemsize = self.types[0].dtype.itemsize
            moves = self.outputs[0].op == Op.LOAD and all(step == itemsize for step in self.steps)
            if moves or not observe(alignment_offset, unit, *[array for array, _, _ in operands]):
                flat = [entry for operand, step in (*args, out) for entry in (*operand, step)]
                loop = None if moves else ufunc, number, self.types[0].size
                return partial(derive, _core.inner_loop, *loop, *flat)
        if self.direct or math.prod(self.shape) <= SLAB or dots(self.outputs):
            return partial(self._at_once, operands)
        interpreter = computed(Interpreter, self.step, self.shape)
        return partial(derive, Interpreter._by_slabs, interpreter, operands)

    def loss_ns(self) -> float:
        """Roughly how much longer a call takes than a kernel would."""
        size, nbytes = math.prod(self.shape), sum([type.nbytes for type in self.types])
        # NumPy converts the narrow floats in software, one at a time.
        is_narrow = any(t.dtype.itemsize < 4 and t.dtype.kind in "fV" for t in self.types)
        casts = 3 * size if is_narrow else 0
        if self.steps:
            return 10 + casts + size * sum([type.dtype.itemsize for type in self.types]) / 50
        if self.direct and len({_inner_axis(type) for type in self.types} - {None}) <= 1:
            runs = size / self.shape[_inner_axis(self.types[0]) or -1]
            return 600 + casts + nbytes / 50 + 10 * runs
        calls = len(self.code.terms) + 3 * len(self.code.totals) + len(self.code.rest)
        calls += 4 * sum([not type.strided for type in self.types])
        return casts + calls * (400 + size / 2)

    def _at_once(self, operands: Sequence[Operand]) -> None:
        call, count = partial(derive, Context.run, derive(quiet)), len(self.outputs)
        sources = operands[count:]
        if self.direct and self.outputs[0].args and self.outputs[0].op != Op.CAST:
            out, *args = [derive(_core.ndarray, *operand) for operand in operands]
            call(_core.apply, self.code.rest[-1][1], tuple(args), {"out": out})
        else:
            totals = self._reduce(call, sources, self.shape) if self.code.totals else {}
            self._finish(call, operands[:count], sources, totals)
        if any(self.padded):
            self._zero_padding(call, operands)

    def _by_slabs(self, operands: Sequence[Operand]) -> None:
        """So that temporaries stay small."""
        call, count = quiet().run, len(self.outputs)

        def sources(box: Box) -> list[Operand]:
            return [
                source if number in self.code.gathered else _part(source, self.shape, box)
                for number, source in enumerate(operands[count:])
            ]

        for box in slabs([self.types[0].layout]):
            totals: dict[Expr, Any] = {}
            extents = [part.stop - part.start for part in box]
            whole = [self.shape[n] if n in self.axes else e for n, e in enumerate(extents)]
            for inner in slabs([Layout("C", whole)], extents) if self.code.totals else ():
                terms = tuple(inner[n] if n in self.axes else part for n, part in enumerate(box))
                shape = tuple(part.stop - part.start for part in terms)
                for node, share in self._reduce(call, sources(terms), shape).items():
                    combine = getattr(np, str(node.combiner))
                    totals[node] = call(combine, totals[node], share) if node in totals else share
            destinations = [_part(out, out[2].shape, box) for out in operands[:count]]
            self._finish(call, destinations, sources(box), totals)
        self._zero_padding(call, operands)

    def _reduce(self, call: _Call, sources: Sequence[Operand], shape: Shape) -> dict[Expr, Any]:
        values, totals = self._evaluate(call, self.code.terms, sources, {}), {}
        for node, used in self.code.totals.items():
            terms = values[node.args[0]]
            if shape not in [sources[number][2].shape for number in used]:
                terms = call(np.broadcast_to, terms, shape)
            options = self.axes, node.dtype, None, True, identity(node)[()]
            totals[node] = call(getattr(np, str(node.combiner)).reduce, terms, *options)
        return totals

    def _finish(
        self,
        call: _Call,
        destinations: Sequence[Operand],
        sources: Sequence[Operand],
        totals: dict[Expr, Any],
    ) -> None:
        nodes, outputs = self.code.rest, self.outputs
        if len(outputs) == 1 and is_plain_cast(outputs[0]):  # assigning does it
            nodes, outputs = nodes[:-1], outputs[0].args
        values = self._evaluate(call, nodes, sources, totals)
        results = [values[output] for output in outputs]
        if len(results) > 1:  # one may be a view of another's destination
            results = [call(np.array, result) for result in results]
        for destination, result in zip(destinations, results):
            _write(call, destination, result)

    def _evaluate(
        self,
        call: _Call,
        nodes: Sequence[tuple[Expr, Any]],
        sources: Sequence[Operand],
        values: dict[Expr, Any],
    ) -> dict[Expr, Any]:
        for node, function in nodes:
            if node.op == Op.LOAD:
                array, start, type = sources[node.value]
                whole = span_type(array._type) if type is ANY_MEMORY else type
                values[node] = _read(call, (array, start, whole))
            elif node.op == Op.CONST:
                values[node] = constant(function)
            elif node.op == Op.INDEX:
                memory, anchor, displacement = node.args
                (_, origin, _), (_, start, type) = sources[memory.value], sources[anchor.value]
                first = (start - origin) // node.dtype.itemsize
                places = _offsets(type), values[displacement]
                values[node] = call(displaced, first, values[memory], *places)
            elif node.op == Op.DOT:
                rows = call(function, *[values[arg] for arg in node.args])
                values[node] = call(np.ndarray.reshape, rows, self.shape)
            else:
                values[node] = call(function, *[values[arg] for arg in node.args])
        return values

    def _zero_padding(self, call: _Call, operands: Sequence[Operand]) -> None:
        for (array, start, type), padded in zip(operands, self.padded):
            for layout in paddings(type.layout) if padded else ():
                skip, padding = placed(layout, type.dtype)
                for box in slabs([padding.layout]) if padding.size > SLAB else [()]:
                    _write(call, _part((array, start + skip, padding), padding.shape, box), 0)


def _steps(types: Sequence[ArrayType]) -> list[int] | None:
    """Each operand's step in bytes, if one loop goes through them all."""
    first, steps = types[0], []
    dense = 0 < first.size == first.layout.span and not first.first
    if not dense and (not first.size or first.size not in first.shape or not first.strided):
        return None
    for type in types:
        if type.size == 1:
            steps.append(type.dtype.itemsize if first.size == 1 else 0)
        elif dense and _alike(type, first):
            steps.append(type.dtype.itemsize)
        elif (
            type.strided and first.strided and first.size in first.shape and type.size == first.size
        ):
            steps.append(type.layout.strides[type.shape.index(type.size)] * type.dtype.itemsize)  # type: ignore[index]
        else:
            return None
    return steps if first.layout._padded == first.size else None


def _alike(a: ArrayType, b: ArrayType) -> bool:
    return a.layout is b.layout or (
        a.shape == b.shape and a.layout.span == b.layout.span and _moves(a) == _moves(b)
    )


def _moves(type: ArrayType) -> object:
    form = type.layout._form
    if type.layout._strides is None:
        return type.layout
    return form.base, [s for s, extent in zip(type.layout._strides, type.shape) if extent > 1]


def _inner_axis(type: ArrayType) -> int | None:
    """Counted from the end, as broadcasting does."""
    if type.shape[-1:] > (1,) and (type.layout._strides or (0,))[-1] == 1:
        return -1
    steps = zip(type.layout._strides or (), type.shape, range(-len(type.shape), 0))
    return min(
        [(abs(s), axis) for s, extent, axis in steps if s and extent > 1], default=(0, None)
    )[1]


# Operands


def _part(operand: Operand, shape: Shape, box: Box) -> Operand:
    array, start, type = operand
    skip, part = placed(type.layout.broadcast_to(shape)[box], type.dtype)
    return array, start + skip, part


def _read(call: _Call, operand: Operand) -> Any:
    array, start, type = operand
    if type.strided:
        return derive(_core.ndarray, *operand)
    if is_packed(type.dtype):
        return call(take, derive(_core.view, *operand, 0), _offsets(type))
    elements = derive(_core.ndarray, array, start, span_type(type))
    return call(np.ndarray.take, elements, _offsets(type))


def _write(call: _Call, operand: Operand, values: Any) -> None:
    array, start, type = operand
    if type.strided:
        call(operator.setitem, derive(_core.ndarray, *operand), ..., values)
    elif is_packed(type.dtype):
        call(put, derive(_core.view, *operand, 0), _offsets(type), values)
    else:
        elements = derive(_core.ndarray, array, start, span_type(type))
        call(operator.setitem, elements, _offsets(type), values)


def _offsets(type: ArrayType) -> Offsets:
    """A tape looks them up, for they are too large for every tape to keep."""
    return derive(_kept_offsets if type.size <= SLAB // 4 else _new_offsets, type)


def _new_offsets(type: ArrayType) -> Offsets:
    return index_maths.offsets(type.layout._form)


@_caches.budgeted(64)
def _kept_offsets(type: ArrayType) -> Offsets:
    _caches.charge(8 * type.size)
    return _new_offsets(type)


# Expressions


@lru_cache(maxsize=512)
def _code(outputs: tuple[Expr, ...]) -> _Code:
    totals = {node: [load.value for load in loads([node])] for node in reductions(outputs)}
    root, *others = outputs
    terms = walk(node.args[0] for node in totals)
    rest = [node for node in walk(outputs, into_reductions=False) if not node.combiner]
    function = function_of(root) if not root.combiner else None
    direct = (
        not others
        and not any(is_packed(node.dtype) for node in rest)
        and all(arg.op == Op.LOAD and arg.value == n for n, arg in enumerate(root.args))
        and (root.op == Op.LOAD or is_plain_cast(root) or isinstance(function, np.ufunc))
    )
    steps = ([(node, function_of(node)) for node in nodes] for nodes in (terms, rest))
    loop = _inner_loop(root, function) if direct else None
    return _Code(next(steps), totals, next(steps), gathered(outputs), direct, loop)


def _inner_loop(node: Expr, function: Any) -> tuple[np.ufunc, int] | None:
    dtypes = [each.dtype for each in (*node.args, node)]
    if node.op == Op.CAST or node.dtype.itemsize > 8:
        return None
    if node.op == Op.LOAD:  # which copies an integer's bits
        function, dtypes = np.positive, [np.dtype(f"u{node.dtype.itemsize}")] * 2
    for number, codes in enumerate(function.types):
        if list(map(np.dtype, codes.replace("->", ""))) == dtypes:
            return function, number
    return None
