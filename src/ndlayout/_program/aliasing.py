"""The one aliasing rule: a call acts as if all arguments were read before any `out` is written.

A view that a pass would read after some of its bytes have been overwritten is copied first. That
spares a pass that writes each element just where it reads it, as `x += y` does.
"""

from collections.abc import Sequence
from typing import Any

from .._core import READ_ONLY, ArrayType, distance
from .._dtypes import size_of
from .._expr import Op, anchors, gathered
from .._layout.derived import dense_layout
from .arrays import ANY_MEMORY, Array, array_type, flat_type
from .program import Builder, Pass, Program, View
from .recording import observe

_SET_ASIDE = "copy: a source overlaps the destination, so it is set aside first"

Distances = tuple[tuple[tuple[int, int], int], ...]  # from an `out` slot to a slot that overlaps it


def overlaps(program: Program, inputs: Sequence[Any], outs: Sequence[Any]) -> Distances:
    """It raises if an `out` cannot be written."""
    slots, distances = list(enumerate(program.slots)), []
    for written, (its_role, _, position) in slots:
        if its_role == "out":
            check_writable(out := outs[position])
            for number, (role, _, value) in slots:
                if role == "argument" or (role == "out" and number < written):
                    other = inputs[value] if role == "argument" else outs[value]
                    apart = 0 if other is out else observe(distance, other, out)
                    if apart is not None:
                        distances.append(((written, number), apart))
    return tuple(distances)


def spans_overlap(first: Array, second: Array) -> bool:
    return observe(distance, first, second) is not None


def check_writable(destination: Array) -> None:
    if destination._flags & READ_ONLY:
        raise ValueError(
            f"the destination, of shape {destination.shape}, is read-only; write to its .copy(). "
            "If it is a reshape of a blocked array, write to that array or its .flat"
        )


def _set_aside(builder: Builder, view: View, gathers: bool) -> View:
    """Copies the elements densely, or else the bytes as they lie, whichever are fewer."""
    type = view.type
    dense = not gathers and type.size <= type.layout.span
    stored = array_type(dense_layout(type.layout), type.dtype) if dense else flat_type(type.nbytes)
    copy = builder.slot("temporary", stored)
    builder.copy(copy, view if dense else view._replace(type=stored), _SET_ASIDE)
    return copy if dense else copy._replace(type=type)


def lengths(program: Program, inputs: Sequence[Any]) -> tuple[tuple[int, int], ...]:
    """For each slot of any memory, the bytes that it has in this call."""
    slots = enumerate(program.slots)
    return tuple((n, inputs[at]._type.nbytes) for n, (_, type, at) in slots if type is ANY_MEMORY)


def protected(
    program: Program, distances: Distances, lengths: tuple[tuple[int, int], ...]
) -> Program:
    """The Program that is safe for arrays that overlap like this."""
    slots, apart = program.slots, dict(distances)
    for (first, second), nbytes in distances:
        a, b = slots[first].type, slots[second].type
        if slots[second].role == "out" and not nbytes and a.size and a.layout == b.layout:
            raise ValueError("out= names one array for two results, so one would be lost")

    def clobbers(write: View, read: View, at_once: bool) -> bool:
        if slots[read.slot].role != "argument" or (write.slot, read.slot) not in apart:
            return False
        start = apart[write.slot, read.slot] + read.start - write.start
        in_place = at_once and not start and _coincide(read.type, write.type)
        return -read.type.nbytes < start < write.type.nbytes and not in_place

    def is_idle(step: Pass) -> bool:
        """`x[key] += y` ends by assigning the view to itself."""
        write, read = step.views[0], step.views[-1]
        moves = len(program.passes) == len(step.outputs) == 1 and step.outputs[0].op == Op.LOAD
        unpadded = write.type.layout._padded == write.type.size
        return (
            moves and unpadded and clobbers(write, read, False) and not clobbers(write, read, True)
        )

    builder, passes, earlier = Builder(slots), [], list[View]()
    copies: dict[tuple[View, bool], View] = {}
    for step in program.passes:
        writes, reads = step.views[: len(step.outputs)], list(step.views[len(step.outputs) :])
        if is_idle(step):
            continue
        for number, read in enumerate(reads):
            anywhere = number in gathered(step.outputs)
            if number in anchors(step.outputs):
                continue
            if read.type is ANY_MEMORY:
                read = read._replace(type=flat_type(dict(lengths)[read.slot]))
            if any(clobbers(write, read, False) for write in earlier) or any(
                clobbers(write, read, not anywhere) for write in writes
            ):
                if (read, anywhere) not in copies:
                    copies[read, anywhere] = _set_aside(builder, read, anywhere)
                reads[number] = copies[read, anywhere]
        for anchor, whole in anchors(step.outputs).items():
            reads[anchor] = reads[anchor]._replace(slot=reads[whole].slot)
        earlier += [write for write in writes if slots[write.slot].role == "out"]
        passes.append(step._replace(views=(*writes, *reads)))
    return Program(builder.slots, builder.passes + passes, program.results)


def _coincide(source: ArrayType, destination: ArrayType) -> bool:
    return size_of(source.dtype) == size_of(destination.dtype) and (
        source.layout == destination.layout or source.layout.same_mapping(destination.layout)
    )
