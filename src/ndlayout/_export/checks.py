"""Checks of values: those of what is built in are made now, and others before any result."""

from collections.abc import Sequence
from typing import Any

from .._graph.build import build
from .._graph.values import Term
from .._program.arrays import flat_type
from .._program.program import Program, Slot
from .._program.run import run_once


def checked_program(
    terms: Sequence[Term], layout: Any, inputs: Sequence[Any], parameters: Sequence[int]
) -> Program:
    """`parameters` are the positions of the inputs that come at run time."""
    program = _settled(build(terms, layout), inputs, parameters)
    if not any(step.refusals for step in program.passes):
        return program
    # As with `out=`, the memory is the caller's, so a call that fails must leave it alone.
    outs = tuple(program.slots[slot].type for slot in program.results)
    return _settled(build(terms, outs), inputs, parameters)


def _settled(program: Program, inputs: Sequence[Any], parameters: Sequence[int]) -> Program:
    """Without the checks that depend on no parameter. One that fails raises."""
    slots = program.slots
    varying = {n for n, s in enumerate(slots) if s.role == "argument" and s.value in parameters}
    varying.update(program.results)
    constant, remaining = [], []
    for step in program.passes:
        if varying.isdisjoint(view.slot for view in step.views):
            constant.append(step)
            if len(step.refusals) < len(step.outputs):
                remaining.append(step._replace(refusals=()))
        else:
            varying.update(view.slot for view in step.views[: len(step.outputs)])
            remaining.append(step)
    if any(step.refusals for step in constant):
        used = {view.slot for step in constant for view in step.views}
        unused = Slot("temporary", flat_type(1))
        needed = [slot if n in used else unused for n, slot in enumerate(slots)]
        run_once(Program(needed, constant, ()), inputs)
    return Program(slots, remaining, program.results)
