"""Records what the engine does during a call."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from .._core import pause_replay
from .._layout.layout import describe
from .program import Pass


class Step(NamedTuple):
    engine: str | None  # None for a remark between passes
    title: str
    details: Sequence[str] = ()

    def __str__(self) -> str:
        title = f"{self.engine}: {self.title}" if self.engine else self.title
        return "\n  ".join([title, *self.details])


steps: ContextVar[list[Step] | None] = ContextVar("steps", default=None)


class Explanation(str):
    """What `explain` returns: a string that a prompt shows without quotes."""

    __slots__ = ("engines",)
    engines: tuple[str, ...]
    """What ran each pass: "jit", "numpy", "cuda" or "onednn"."""

    def __repr__(self) -> str:
        return str(self)


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Calls `fn`, and says which engine ran it, with what loops, tiles and threads, and any copy.

    A loop is written `extent:(stride in each operand)`, with the destination first.
    """
    recorded: list[Step] = []
    token = steps.set(recorded)
    pause_replay(True)
    try:
        fn(*args, **kwargs)
    finally:
        pause_replay(False)
        steps.reset(token)
    text = Explanation("\n".join(map(str, recorded)) or "nothing ran: no data moved")
    text.engines = tuple(step.engine for step in recorded if step.engine)
    return text


def record(engine: str | None, title: str, details: Sequence[str] = ()) -> None:
    if (recorded := steps.get()) is not None:
        recorded.append(Step(engine, title, details))


def remark(text: str) -> None:
    record(None, text)


def report(step: Pass, engine: str, details: Sequence[str]) -> None:
    if step.remark:
        remark(step.remark)
    names = [f"{view.type.dtype} {describe(view.type.layout)}" for view in step.views]
    sides = ", ".join(names[len(step.outputs) :]), ", ".join(names[: len(step.outputs)])
    record(engine, f"{' -> '.join(sides)}, shape {step.views[0].type.shape}", details)
