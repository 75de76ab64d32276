"""Binds an Executable to one call's arrays, and runs it."""

import itertools
import operator
import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from .. import _core, _settings
from .._core import DEVICE, ArrayType
from .._cpu import threads
from .._dtypes import DType
from .._lower.launches import LOCAL, PHASE_TABLE, WORKSPACE, BackEnd, Entry, Launch, Refuse
from .._lower.stage import PHASE_BYTES
from .._symbols import computed, maximum
from . import devices, explain
from .arrays import Array, flat_type, new
from .executable import Executable, OnNumPy, is_home, shape_of
from .numpy_backend import Interpreter
from .program import Formula, Refusal, Slot
from .recording import commit, constant, derive, observe, unrecorded


class _Native(NamedTuple):
    """Launches that follow each other, and so run in one call of the core."""

    launches: Sequence[Launch]
    homes: Sequence[int]
    entry: Entry
    refuse: Refuse | None
    is_parallel: bool


class Runner:
    def __init__(self, executable: Executable, back_end: BackEnd | None, device: int) -> None:
        self.executable, self.back_end, self.device = executable, back_end, device
        program = executable.program
        self.slots = {n: s for n, s in enumerate(program.slots) if is_home(s.role, s.type)}
        self.parts: list[_Native | tuple[OnNumPy, Interpreter]] = []
        homes: set[int] = set()
        for kind, entries in itertools.groupby(executable.work, type):
            group: list[Any] = list(entries)
            if kind is Launch:
                self.parts.append(native := self._native(group))
                homes.update(native.homes)
                continue
            for entry in group:
                step = program.passes[entry.step.number]
                self.parts.append((entry, Interpreter(step, shape_of(step))))
                homes.update(place.home for place in entry.step.places)
        if WORKSPACE in homes:
            self.slots[WORKSPACE] = Slot("temporary", flat_type(executable.workspace_bytes))
        if device:
            self.slots = {
                home: _resident(slot, device)
                for home, slot in self.slots.items()
                if home in homes or home in program.results
            }
        if PHASE_TABLE in homes:
            self.slots[PHASE_TABLE] = Slot("constant", _phases()._type, _phases())
        # Their code is unloaded when nothing holds them.
        dispatches = (each for launch in executable.launches() for each in launch.dispatches)
        self.kernels = () if device else tuple([c.kernel for d in dispatches for c in d.calls])

    def run(self, inputs: Sequence[Any], outs: Sequence[Any]) -> list[Array]:
        """Everything that can fail but a check comes before the first write."""
        arrays = {home: bound(slot, inputs, outs, self.device) for home, slot in self.slots.items()}
        for home, (role, type, _) in self.slots.items() if self.device else ():
            # A complex number is too large for a parameter.
            is_large = not (type.shape or is_passed_by_value(type) or role == "constant")
            if is_large and not arrays[home]._flags & DEVICE:
                arrays[home] = derive(devices.transferred, arrays[home], self.device)
        constant(self.kernels)
        is_parallel = any(isinstance(part, _Native) and part.is_parallel for part in self.parts)
        limit = thread_limit() if is_parallel else 1
        starts = [self._bind(part, arrays, limit) for part in self.parts]
        if outs:
            commit()
        for part, start in zip(self.parts, starts):
            if explain.steps.get() is not None:
                self._explain(part, limit)
            start()
        return [arrays[slot] for slot in self.executable.program.results]

    def _native(self, launches: Sequence[Launch]) -> _Native:
        assert self.back_end
        places = (p for launch in launches for each in launch.dispatches for p in each.places)
        homes = sorted({place.home for place in places} - {LOCAL})
        refusals = tuple(self.executable.refusals(launches))
        refuse = computed(partial, _refuse, refusals) if refusals else None
        is_parallel = maximum(*[launch.most_threads for launch in launches]) > 1
        return _Native(
            launches, homes, self.back_end.load(launches, homes, refuse), refuse, is_parallel
        )

    def _bind(self, part: Any, arrays: dict[int, Array], limit: int) -> Callable[[], Any]:
        if isinstance(part, _Native):
            operands = map(arrays.get, part.homes)
            return partial(derive, *part.entry, limit, part.refuse, *operands)
        (step, _), interpreter = part
        source = self.executable.program.passes[step.number]
        views = [(arrays[p.home], p.start, v.type) for p, v in zip(step.places, source.views)]
        start = interpreter.bind(views)
        if not source.refusals:
            return start  # type: ignore[no-any-return]

        def checked() -> None:
            start()
            for number, refusal in source.refusals:
                derive(_check, refusal, derive(_core.ndarray, *views[number]))

        return checked

    def _explain(self, part: Any, limit: int) -> None:
        passes = self.executable.program.passes
        if not isinstance(part, _Native):
            (step, reason), _ = part
            return explain.report(passes[step.number], "numpy", [f"because {reason}"])
        assert self.back_end
        lines: dict[int, list[str]] = {}
        for launch in part.launches:
            for step, title, _, calls in launch.dispatches:
                heading = f"{title}, {self.back_end.describe(launch, limit)}"
                details = [f"  {line}" for call in calls for line in call.describe()]
                lines.setdefault(step, []).extend([heading, *details])
        for step, details in lines.items():
            explain.report(passes[step], self.back_end.name, details)
        return None


def bound(slot: Slot, inputs: Sequence[Any], outs: Sequence[Any], device: int = 0) -> Array:
    role, type, value = slot
    if role == "argument" or role == "out":
        return (inputs if role == "argument" else outs)[value]  # type: ignore[no-any-return]
    if role == "scalar":
        return derive(_core.scalar, inputs[value], type, 0)
    if isinstance(value, Formula):
        value = computed(_core.view, computed(value.function, *value.args), 0, type, 0)
    return constant(value) if role == "constant" else new(type, value | device)


def thread_limit() -> int:
    """A replay must find the same."""
    chosen = observe(partial(operator.getitem, threads.chosen, 0))
    limit = threads.get_num_threads()
    if not chosen:
        observe(partial(operator.getitem, _settings.latest, 0))
        if hasattr(os, "sched_getaffinity"):
            observe(len, derive(os.sched_getaffinity, 0))
    return limit


@cache
def _phases() -> Array:
    return _core.view(_core.borrow(PHASE_BYTES), 0, flat_type(len(PHASE_BYTES)), 0)


def _resident(slot: Slot, device: int) -> Slot:
    """A number is a parameter of the kernel. A Program's own table is copied to the GPU, once."""
    if slot.role != "constant" or is_passed_by_value(slot.type):
        return slot
    return slot._replace(value=unrecorded(devices.constant, slot.value, device))


def is_passed_by_value(type: ArrayType) -> bool:
    """To a GPU, if it is on the host."""
    return not type.shape and type.nbytes <= 8


def _refuse(refusals: Sequence[tuple[Refusal, DType]], number: int, fault: bytes) -> None:
    refusal, dtype = refusals[number]
    _check(refusal, np.frombuffer(fault, dtype, 1))


def _check(refusal: Refusal, fault: Any) -> None:
    if value := fault.item():
        raise refusal.error(refusal.text(value))
