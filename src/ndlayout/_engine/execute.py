"""The engine's front door: checks a call, makes it safe, and picks who runs it."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Protocol

from .._dtypes import DType, name_of
from .._layout import Layout
from .._layout.derived import dense_layout
from . import explain
from .expr import Expr, cast, load, walk
from .operand import Operand
from .reference import Reference
from .runtime._native import getenv

# Below this many elements NumPy takes some tens of microseconds, and a compilation never pays.
SMALL = 1 << 14


class Runner(Protocol):
    """One engine's way to do a call whose expression and layouts are fixed."""

    def __call__(self, operands: Sequence[Operand]) -> None: ...

    def explain(self, operands: Sequence[Operand]) -> explain.Step: ...


def run(outputs: tuple[Expr, ...], *operands: Operand) -> None:
    """Writes each output, and zeros for the padding, to its destination.

    The destinations come first. They have one shape, to which the sources broadcast.
    """
    count = len(outputs)
    for destination in operands[:count]:
        memory = destination.memory
        if memory.readonly:
            raise ValueError(
                f"the destination, of shape {destination.layout.shape}, is read-only; "
                "write to a copy"
            )
        for source in operands[count:]:
            if memory.overlaps(source.memory) and not _coincide(source, destination):
                explain.remark("copy: a source overlaps the destination, so it is set aside first")
                aside = converted(source, dense_layout(source.layout), source.dtype)
                sources = [aside if other is source else other for other in operands[count:]]
                return run(outputs, *operands[:count], *sources)

    settings = getenv(b"NDLAYOUT_ENGINE"), getenv(b"NDLAYOUT_CPU")
    runner = _runner(outputs, settings, *[operand.layout for operand in operands])
    runner(operands)
    if (steps := explain.steps.get()) is not None:
        steps.append(runner.explain(operands))
    return None


def copy_into(destination: Operand, source: Operand) -> None:
    run(_conversion(source.dtype, destination.dtype), destination, source)


def converted(source: Operand, layout: Layout, dtype: DType) -> Operand:
    result = Operand.new(layout, dtype)
    copy_into(result, source)
    return result


def check_distinct(layout: Layout) -> None:
    if layout.overlaps_itself:
        raise ValueError(
            f"the destination {layout!r} overlaps itself, so some writes would be lost; "
            "use a layout that gives each element its own place"
        )


@cache
def _conversion(source: DType, destination: DType) -> tuple[Expr]:
    return (cast(load(0, source), destination),)


def _coincide(source: Operand, destination: Operand) -> bool:
    """Whether each element is written just where it is read, which is safe."""
    return (
        source.memory.address == destination.memory.address
        and source.dtype.itemsize == destination.dtype.itemsize
        and (source.layout == destination.layout or source.layout.same_mapping(destination.layout))
    )


@lru_cache(maxsize=512)
def _runner(outputs: tuple[Expr, ...], settings: tuple[str, str], *layouts: Layout) -> Runner:
    """The plan cache."""
    for layout in layouts[: len(outputs)]:
        check_distinct(layout)
    layouts = tuple(layout.broadcast_to(layouts[0].shape) for layout in layouts)
    if reason := _why_numpy(outputs, layouts[0], settings[0] or "auto"):
        return Reference(outputs, layouts, reason)
    from .compiled import Compiled  # loads LLVM

    return Compiled(outputs, layouts)


def _why_numpy(outputs: tuple[Expr, ...], layout: Layout, engine: str) -> str | None:
    if engine not in ("auto", "jit", "numpy"):
        raise ValueError(f"NDLAYOUT_ENGINE must be auto, jit or numpy, not {engine!r}")
    if engine == "numpy":
        return "NDLAYOUT_ENGINE says so"
    if layout._form.padded_size < (SMALL if engine == "auto" else 1):
        return "the array is small"
    if len(outputs) == 1 and outputs[0].op == "load":
        return None
    for node in walk(outputs):
        if name_of(node.dtype).startswith(("complex", "float8")):
            return f"kernels only move {node.dtype}, and do not compute with it"
    return None
