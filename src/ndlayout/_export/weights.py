"""An encoded weight among the examples. Its parameters are those of its tensors that are read."""

from typing import Any

from .. import _core
from .._array.assignment import asarray
from .._program.program import Program, Slot, View
from ..weights import Encoded


def with_tensors(
    weight: Encoded, program: Program, inputs: list[Any], args: list[int]
) -> tuple[Program, list[int]]:
    """The Program on those, which join the inputs, and the positions of all parameters."""
    fields = [n for n in args if any(inputs[n] is field for field in weight._fields.values())]
    fields, first = fields[: len(weight._fields)], len(inputs)  # it may be given twice
    inputs += map(asarray, weight.tensors.values())
    slots, starts = list(program.slots), {}
    for number, (role, type, position) in enumerate(program.slots):
        if role != "argument" or position not in fields:
            continue
        for tensor in range(first, len(inputs)):
            start, whole = _core.distance(inputs[position], inputs[tensor]), inputs[tensor]._type
            if start is not None and 0 <= start <= whole.nbytes - type.nbytes:
                slots[number], starts[number] = Slot(role, whole, tensor), start
                break
        else:
            raise TypeError(
                f"export: part of {weight!r} is unpacked when it is wrapped, so its tensors cannot "
                "be parameters; let the function use the weight from outside, which builds it in"
            )

    def moved(view: View) -> View:
        return view._replace(start=view.start + starts.get(view.slot, 0))

    passes = [step._replace(views=tuple(map(moved, step.views))) for step in program.passes]
    used = sorted({slots[number].value for number in starts})
    at = args.index(fields[0])
    others = [position for position in args[at:] if position not in fields]
    return Program(slots, passes, program.results), [*args[:at], *used, *others]
