"""Runs a Program: binds its slots, settles how each pass will run, and only then writes."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

from .. import _core, _settings
from .._core import DEVICE
from .._llvm import host
from .._llvm.guard import guarded
from .._lower import NoKernel
from . import devices, explain
from .aliasing import Distances, lengths, overlaps, protected
from .arrays import Array, new
from .engines import Engine, rows_runner, setting
from .program import Pass, Program, Refusal, Slot, cached
from .recording import commit, constant, derive
from .replay import replayed_with_numbers

_Group = tuple[Sequence[Pass], Any]  # passes and the runner of their rows, or one pass and None


def bound(slot: Slot, inputs: Sequence[Any], outs: Sequence[Any], place: int = 0) -> Array:
    role, type, value = slot
    if role == "argument" or role == "out":
        return (inputs if role == "argument" else outs)[value]  # type: ignore[no-any-return]
    if role == "scalar":
        return derive(_core.scalar, inputs[value], type, 0)
    if role == "local":  # each thread has its own
        return None  # type: ignore[return-value]
    return constant(value) if role == "constant" else new(type, value | place)


def run_once(program: Program, inputs: Sequence[Any], outs: Sequence[Any] = ()) -> list[Array]:
    """`inputs` are Arrays and numbers."""
    place = _place(program, inputs, outs)
    distances = overlaps(program, inputs, outs) if outs else ()
    if distances:
        program = cached(protected, program, distances, lengths(program, inputs))
    settings, steps, work = _settings.current(), explain.steps.get(), list[tuple[Any, ...]]()
    groups = _singly(program.passes)
    if len(groups) > 1 and not place:
        program, groups = cached(_in_rows, program, distances, settings) or (program, groups)
    arrays = [bound(slot, inputs, outs, place) for slot in program.slots]
    if place:
        arrays = [_within_reach(array, place) for array in arrays]
    for passes, runner in groups:
        step = passes[0]
        try:
            if runner:
                operands = [(array, 0, array._type) for array in arrays if array is not None]
            else:
                operands = [(arrays[slot], start, type) for slot, start, type, _ in step.views]
                types = [view.type for view in step.views]
                runner = cached(Engine, step.outputs, settings, place, *types).runner(
                    steps is not None
                )
            work.append((passes, operands, runner, runner.bind(operands)))
        except NoKernel as reason:  # on the host, NumPy has stepped in
            raise devices.no_kernel(str(reason), place) from None
    if outs:
        commit()
    for passes, operands, runner, start in work:
        start()
        if steps is not None:
            told = runner.explain(operands)
            for step, own in zip(passes, told if passes[0].rows else [told]):
                explain.report(step, *own)
        for number, refusal in passes[0].refusals:
            derive(_core.check, partial(_refuse, refusal), operands[number][0])
    return [arrays[slot] for slot in program.results]


# With tapes of its own, for callers that have none.
run = replayed_with_numbers()(run_once)


def _in_rows(
    program: Program, distances: Distances, settings: _settings.Settings
) -> tuple[Program, list[_Group]] | None:
    if not any(role == "temporary" for role, _, _ in program.slots) or setting() == "numpy":
        return None
    from . import rows

    if not rows.may_pay(program):
        return None
    program = rows.in_rows(program, distances, guarded(host.target).memory)
    groups: list[_Group] = []
    try:
        for shared, own in itertools.groupby(program.passes, lambda step: step.rows):
            passes = list(own)
            groups += [(passes, rows_runner(program, passes))] if shared else _singly(passes)
    except NoKernel:
        return None
    return program, groups


def _singly(passes: Sequence[Pass]) -> list[_Group]:
    return [((step,), None) for step in passes]


def _place(program: Program, inputs: Sequence[Any], outs: Sequence[Any]) -> int:
    """Where it runs. A 0-d argument on the host counts as a number, and goes anywhere."""
    places = set()
    for role, type, value in program.slots:
        if role == "out":
            places.add(outs[value]._flags & DEVICE)
        elif role == "argument" and (type.shape or inputs[value]._flags & DEVICE):
            places.add(inputs[value]._flags & DEVICE)
        elif role == "result" and value & DEVICE:
            places.add(value & DEVICE)
    if len(places) > 1:
        *_, last = names = [devices.name_of(place) for place in sorted(places)]
        raise ValueError(
            f"the arrays are on {' and '.join(names)}, and nothing is copied between devices "
            f"unasked; move one with .to_device({last!r}) or nl.asarray(values, device={last!r})"
        )
    return places.pop() if places else 0


def _within_reach(array: Array, place: int) -> Array:
    """A number is a parameter of the kernel. A Program's own table is copied to the GPU."""
    if array._flags & DEVICE or (not array.shape and array._type.nbytes <= 8):
        return array
    return derive(devices.transferred, array, place)


def _refuse(refusal: Refusal, fault: Array) -> None:
    if fault:
        raise refusal.error(refusal.message.format(fault.item()))
