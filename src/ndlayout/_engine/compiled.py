"""The compiled engine: plans a call once, then launches its kernels."""

import math
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._layout import Layout
from .._layout.axis import Axis, Digit
from .._layout.form import Form
from .codegen.parameters import encode
from .expr import Expr, load, walk, zero
from .operand import Operand
from .plan.cut import cut, cut_padding
from .plan.schedule import Schedule, schedule
from .runtime import compiler, host
from .runtime._native import getenv, launch
from .runtime.threads import get_num_threads
from .target import CACHE_LINE

CHUNK_BYTES = 1 << 17  # read and written at a go; less is not worth waking a thread for
STREAM_BYTES = int(os.environ.get("SB", 8 << 20))  # an output this large would only push its own input out of the cache


class Launch(NamedTuple):
    """Kernels that run together, on some of a call's operands."""

    operands: tuple[int, ...]
    schedules: tuple[Schedule, ...]
    kernels: tuple[compiler.Kernel, ...]
    program: bytes
    chunks: int

    def threads(self) -> int:
        return min(get_num_threads(), self.chunks // 2) if self.chunks > 3 else 1


def run(outputs: tuple[Expr, ...], operands: Sequence[Operand]) -> tuple[Launch, ...]:
    """The destinations come first. All operands have one shape, and it is not empty."""
    memories = [operand.memory for operand in operands]
    stream = all(
        memory.nbytes >= STREAM_BYTES and memory.address % CACHE_LINE == 0
        for memory in memories[: len(outputs)]
    )
    layouts = tuple([operand.layout for operand in operands])
    launches = _plan(outputs, layouts, stream, getenv(b"NDLAYOUT_CPU"))
    for step in launches:
        launch(step.program, step.chunks, step.threads(), *[memories[n] for n in step.operands])
    return launches


@lru_cache(maxsize=512)
def _plan(
    outputs: tuple[Expr, ...], layouts: tuple[Layout, ...], stream: bool, _cpu: str
) -> tuple[Launch, ...]:
    target = host.target()
    forms = [layout._form for layout in layouts]
    if len(outputs) == 1 and not outputs[0].args:
        outputs, forms = _as_words(outputs[0], forms)
    loads = sorted((node for node in walk(outputs) if node.op == "load"), key=lambda n: n.value)
    itemsizes = tuple(node.dtype.itemsize for node in (*outputs, *loads))

    nests, reached = cut(forms, pads=len(set(layouts[: len(outputs)])) == 1)
    schedules = [schedule(nest, outputs, itemsizes, target, stream) for nest in nests]
    launches = [_launch(tuple(range(len(forms))), schedules)]
    for number, size in enumerate(itemsizes[: len(outputs)]):
        fill = (zero(np.dtype(f"u{size}")),)
        nests = cut_padding(forms[number], reached)
        if schedules := [schedule(nest, fill, (size,), target, stream) for nest in nests]:
            launches.append(_launch((number,), schedules))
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


def _launch(operands: tuple[int, ...], schedules: Sequence[Schedule]) -> Launch:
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
