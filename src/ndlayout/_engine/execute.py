"""The engine's front door: checks a call, makes it safe, and picks who runs it."""

from collections.abc import Sequence
from functools import cache, lru_cache
from types import ModuleType

from .._dtypes import DType, name_of
from .._layout import Layout
from .._layout.derived import dense_layout
from . import explain, reference
from .expr import Expr, cast, load, walk
from .operand import Operand
from .runtime._native import getenv

# Below this many elements NumPy takes some tens of microseconds, and a compilation never pays.
SMALL = 1 << 14


def run(outputs: tuple[Expr, ...], destinations: Sequence[Operand], sources: Sequence[Operand]) -> None:
    """Writes each output, and zeros for the padding, to its destination.

    The destinations have one shape, to which the sources broadcast. Every source is used.
    """
    for destination in destinations:
        check_writable(destination)
    shape = destinations[0].layout._shape
    sources = [_broadcast(_unentangled(source, destinations), shape) for source in sources]
    if 0 in shape:
        return

    explaining = explain.steps.get() is not None
    if reason := _why_numpy(outputs, destinations[0].layout):
        reference.run(outputs, destinations, sources)
        if explaining:
            explain.record_numpy(explain.signature(destinations, sources), reason)
    else:
        launches = _compiled().run(outputs, [*destinations, *sources])
        if explaining:
            explain.record_launches(explain.signature(destinations, sources), launches)


def copy_into(destination: Operand, source: Operand) -> None:
    run(_conversion(source.dtype, destination.dtype), (destination,), (source,))


def converted(source: Operand, layout: Layout, dtype: DType) -> Operand:
    result = Operand.new(layout, dtype)
    copy_into(result, source)
    return result


def check_writable(destination: Operand) -> None:
    if destination.memory.readonly:
        raise ValueError(
            f"the destination, of shape {destination.layout.shape}, is read-only; write to a copy"
        )
    check_distinct(destination.layout)


@lru_cache(maxsize=1024)
def check_distinct(layout: Layout) -> None:
    if layout.overlaps_itself:
        raise ValueError(
            f"the destination {layout!r} overlaps itself, so some writes would be lost; "
            "use a layout that gives each element its own place"
        )


@cache
def _conversion(source: DType, destination: DType) -> tuple[Expr]:
    return (cast(load(0, source), destination),)


def _unentangled(source: Operand, destinations: Sequence[Operand]) -> Operand:
    """A source may share memory with a destination only element for element."""
    for destination in destinations:
        if source.memory.overlaps(destination.memory) and not (
            source.memory.address == destination.memory.address
            and source.dtype.itemsize == destination.dtype.itemsize
            and source.layout.same_mapping(destination.layout)
        ):
            explain.remark("copy: a source overlaps the destination, so it is set aside first")
            return converted(source, dense_layout(source.layout, source.layout.shape), source.dtype)
    return source


def _broadcast(source: Operand, shape: tuple[int, ...]) -> Operand:
    if source.layout._shape == shape:
        return source
    return Operand(source.memory, _broadcast_layout(source.layout, shape), source.dtype)


@lru_cache(maxsize=1024)
def _broadcast_layout(layout: Layout, shape: tuple[int, ...]) -> Layout:
    return layout.broadcast_to(shape)


def _why_numpy(outputs: tuple[Expr, ...], layout: Layout) -> str | None:
    engine = getenv(b"NDLAYOUT_ENGINE") or "auto"
    if engine == "auto" and layout._size < SMALL:
        return "the array is small"
    if engine == "numpy":
        return "NDLAYOUT_ENGINE says so"
    if engine not in ("auto", "jit"):
        raise ValueError(f"NDLAYOUT_ENGINE must be auto, jit or numpy, not {engine!r}")
    return _missing_kernel(outputs)


@lru_cache(maxsize=1024)
def _missing_kernel(outputs: tuple[Expr, ...]) -> str | None:
    if len(outputs) == 1 and outputs[0].op == "load":
        return None
    for node in walk(outputs):
        if name_of(node.dtype).startswith(("complex", "float8")):
            return f"kernels only move {node.dtype}, and do not compute with it"
    return None


@cache
def _compiled() -> ModuleType:
    from . import compiled  # loads LLVM

    return compiled
