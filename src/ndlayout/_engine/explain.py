"""Records what the engine does during a call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from .._layout.layout import describe
from .operand import Operand

if TYPE_CHECKING:
    from .compiled import Launch
    from .plan.schedule import Schedule


class Step(NamedTuple):
    engine: str | None  # None for a remark between runs
    text: str


steps: ContextVar[list[Step] | None] = ContextVar("steps", default=None)


class Explanation(str):
    """Text that shows as itself at a prompt. `engines` has "jit" or "numpy" for each pass."""

    __slots__ = ("engines",)
    engines: tuple[str, ...]

    def __repr__(self) -> str:
        return str(self)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls `fn`, and says which engine ran it, with what loops, tiles and threads, and any copy.

    A loop is written `extent:(stride in each operand)`, with the destination first.
    """
    recorded: list[Step] = []
    token = steps.set(recorded)
    try:
        fn(*args, **kwargs)
    finally:
        steps.reset(token)
    text = Explanation("\n".join(step.text for step in recorded) or "nothing ran: no data moved")
    text.engines = tuple(step.engine for step in recorded if step.engine)
    return text


def _record(step: Step) -> None:
    if (recorded := steps.get()) is not None:
        recorded.append(step)


def remark(text: str) -> None:
    _record(Step(None, text))


def record_numpy(what: str, reason: str) -> None:
    _record(Step("numpy", f"numpy: {what}\n  because {reason}"))


def record_launches(what: str, launches: Sequence[Launch]) -> None:
    lines = [f"jit: {what}"]
    for number, launch in enumerate(launches):
        threads = launch.threads()
        lines.append(f"  {'padding' if number else 'elements'} on {threads} thread{'s' * (threads > 1)}")
        lines += [f"    {line}" for plan in launch.schedules for line in _schedule_lines(plan)]
    _record(Step("jit", "\n".join(lines)))


def signature(destinations: Sequence[Operand], sources: Sequence[Operand]) -> str:
    def listed(operands: Sequence[Operand]) -> str:
        return ", ".join(f"{operand.dtype} {describe(operand.layout)}" for operand in operands)

    return f"{listed(sources)} -> {listed(destinations)}, shape {destinations[0].layout.shape}"


def _schedule_lines(plan: Schedule) -> list[str]:
    loops = [str(loop) for loop in reversed(plan.nest.loops)]
    loops += [f"{table.shape[1]}:offset table" for table in plan.nest.tables]
    dims = [dim for dim in plan.spec.dims if dim.size > 1]
    tile = "x".join(str(dim.size) for dim in dims) or "1"
    block = "x".join(str(sweep.length) for sweep in plan.sweeps if sweep.length > 1) or "1"
    by_operand = zip(*(dim.strides for dim in dims)) if dims else [(None,)]
    scalar = any(None in strides and not any(strides) for strides in by_operand)
    access = "element by element" if scalar else "vector loads and stores"
    return [
        f"loops {' '.join(loops) or 'none'}",
        f"  tile {tile}, {access}{', streaming' * plan.spec.streams}; "
        f"{plan.blocks} block{'s' * (plan.blocks > 1)} of {block}",
    ]
