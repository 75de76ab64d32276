"""Runs a back end's launches on one call's arrays, and records them."""

import operator
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

from .. import _core, _settings
from .._core import DEVICE, alignment_offset, distance
from .._cpu import threads
from .._lower.launches import Launches, Site
from .._lower.stage import PHASE_BYTES, PHASES, SCRATCH
from .arrays import Operand, flat_type
from .recording import constant, derive, observe


class Compiled(Protocol):
    def launches(self, site: Site) -> Launches: ...
    def explain(self, site: Site) -> Any: ...


class Launcher(NamedTuple):
    """The Runner of any back end that has kernels."""

    compiled: Compiled

    def bind(self, operands: Sequence[Operand]) -> Callable[[], Any]:
        launches, scratch_bytes, kernels = self.compiled.launches(_Site(operands))
        constant(kernels)
        views = dict(enumerate(operands))
        if scratch_bytes:
            views[SCRATCH] = derive(_core.new, type := flat_type(scratch_bytes), 0), 0, type
        if any(PHASES in launch.operands for launch in launches):
            views[PHASES] = constant(_phases()), 0, _phases()._type
        calls = [
            (function, *arguments, *[entry for number in used for entry in views[number]])
            for function, arguments, used in launches
        ]
        return partial(_start, calls)

    def explain(self, operands: Sequence[Operand]) -> Any:
        return self.compiled.explain(_Site(operands))


class _Site:
    def __init__(self, operands: Sequence[Operand]) -> None:
        self.operands, self.count = operands, len(operands)

    def is_on_gpu(self, operand: int) -> bool:
        return bool(self.operands[operand][0]._flags & DEVICE)

    def alignment_offset(self, operand: int, unit: int) -> int:
        array, start, _ = self.operands[operand]
        return (observe(alignment_offset, unit, array) + start) % unit

    def coincide(self, first: int, second: int) -> bool:
        (a, a_start, _), (b, b_start, _) = self.operands[first], self.operands[second]
        return observe(distance, a, b) == b_start - a_start

    def thread_limit(self) -> int:
        chosen = observe(partial(operator.getitem, threads.chosen, 0))
        limit = threads.get_num_threads()
        if not chosen:
            observe(partial(operator.getitem, _settings.latest, 0))
            if hasattr(os, "sched_getaffinity"):
                observe(len, derive(os.sched_getaffinity, 0))
        return limit


@cache
def _phases() -> Any:
    return _core.view(_core.borrow(PHASE_BYTES), 0, flat_type(len(PHASE_BYTES)), 0)


def _start(calls: Sequence[tuple[Any, ...]]) -> None:
    for call in calls:
        derive(*call)
