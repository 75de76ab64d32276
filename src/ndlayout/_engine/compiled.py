"""The compiled engine: plans a call once, then launches its kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._layout import Layout
from .._layout.axis import Axis, Digit
from .._layout.form import Form
from .codegen.parameters import encode
from .explain import Step, signature
from .expr import Expr, load, walk, zero
from .operand import Operand
from .plan.cut import cut, cut_padding
from .plan.schedule import Schedule, schedule
from .runtime import compiler, host
from .runtime._native import launch
from .runtime.threads import get_num_threads
from .target import CACHE_LINE

CHUNK_BYTES = 1 << 17  # read and written at a go; less is not worth waking a thread for
STREAM_BYTES = 8 << 20  # an output this large would only push its own input out of the cache


class Launch(NamedTuple):
    """Kernels that run together, on some of a call's operands."""

    operands: slice
    schedules: tuple[Schedule, ...]
    kernels: tuple[compiler.Kernel, ...]
    program: bytes
    chunks: int

    def threads(self) -> int:
        return min(get_num_threads(), self.chunks // 2) if self.chunks > 3 else 1


class Compiled:
    """The layouts have one shape, which is not empty."""

    def __init__(self, outputs: tuple[Expr, ...], layouts: Sequence[Layout]) -> None:
        self.outputs, self.layouts = outputs, layouts
        self.large = layouts[0]._form.padded_size * outputs[0].dtype.itemsize >= STREAM_BYTES
        self.plans: dict[bool, tuple[Launch, ...]] = {}

    def __call__(self, operands: Sequence[Operand]) -> None:
        memories = [operand.memory for operand in operands]
        for step in self._launches(operands):
            launch(step.program, step.chunks, step.threads(), *memories[step.operands])

    def explain(self, operands: Sequence[Operand]) -> Step:
        lines = []
        for number, step in enumerate(self._launches(operands)):
            lines.append(f"{'padding' if number else 'elements'}, threads: {step.threads()}")
            lines += [f"  {line}" for plan in step.schedules for line in plan.describe()]
        return Step("jit", signature(operands, len(self.outputs)), lines)

    def _launches(self, operands: Sequence[Operand]) -> tuple[Launch, ...]:
        stream = self.large and not any(
            operand.memory.address % CACHE_LINE for operand in operands[: len(self.outputs)]
        )
        if stream not in self.plans:
            self.plans[stream] = _plan(self.outputs, self.layouts, stream)
        return self.plans[stream]


def _plan(outputs: tuple[Expr, ...], layouts: Sequence[Layout], stream: bool) -> tuple[Launch, ...]:
    target = host.target()
    forms = [layout._form for layout in layouts]
    if len(outputs) == 1 and not outputs[0].args:
        outputs, forms = _as_words(outputs[0], forms)
    loads = sorted((node for node in walk(outputs) if node.op == "load"), key=lambda n: n.value)
    itemsizes = tuple(node.dtype.itemsize for node in (*outputs, *loads))

    nests, reached = cut(forms, pads=len(set(layouts[: len(outputs)])) == 1)
    schedules = [schedule(nest, outputs, itemsizes, target, stream) for nest in nests]
    launches = [_launch(slice(None), schedules)]
    for number, size in enumerate(itemsizes[: len(outputs)]):
        fill = (zero(np.dtype(f"u{size}")),)
        nests = cut_padding(forms[number], reached)
        if schedules := [schedule(nest, fill, (size,), target, stream) for nest in nests]:
            launches.append(_launch(slice(number, number + 1), schedules))
    return tuple(launches)


def _as_words(move: Expr, forms: list[Form]) -> tuple[tuple[Expr, ...], list[Form]]:
    """A pure move knows only the item size. Items of 16 bytes become a last axis of two words."""
    words = math.ceil(move.dtype.itemsize / 8)
    dtype = np.dtype(f"u{move.dtype.itemsize // words}")

    def widened(axis: Axis) -> Axis:
        return axis._replace(digits=tuple(Digit(w, s * words, p) for w, s, p in axis.digits))

    if words > 1:
        item = Axis.strided(words, 1, 0)
        forms = [Form(f.base * words, (*map(widened, f.axes), item), f.span * words) for f in forms]
    return (load(0, dtype) if move.op == "load" else Expr(move.op, dtype, value=move.value),), forms


def _launch(operands: slice, schedules: Sequence[Schedule]) -> Launch:
    """Lays out the `Program` of module.c: a count, the steps, then their parameters."""
    kernels = tuple(compiler.kernel(plan.spec, host.target()) for plan in schedules)
    parameters = [encode(plan) for plan in schedules]
    header, start = [len(schedules)], 1 + 3 * len(schedules)
    for plan, kernel, words in zip(schedules, kernels, parameters):
        header += [kernel.address, plan.blocks, start]
        start += len(words)
    program = np.concatenate([np.array(header, np.int64), *parameters]).tobytes()
    moved = sum(plan.nest.size * sum(plan.spec.itemsizes) for plan in schedules)
    chunks = min(max(moved // CHUNK_BYTES, 1), max(plan.blocks for plan in schedules), 1 << 20)
    return Launch(operands, tuple(schedules), kernels, program, chunks)
