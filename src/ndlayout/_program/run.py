"""Runs a Program: finds what its Executable depends on in this call, and hands it to its runner."""

from collections.abc import Iterator, Sequence
from typing import Any

from .. import _settings
from .._core import DEVICE, alignment_offset
from .._expr import dots, samples
from .._llvm.target import CACHE_LINE, LEAST_STREAM_BYTES
from . import devices
from .aliasing import Distances, lengths, overlaps, protected
from .arrays import Array
from .engines import Engines, Situation
from .program import Program, cached
from .recording import observe
from .replay import replayed
from .runner import is_passed_by_value, thread_limit


def run_once(program: Program, inputs: Sequence[Any], outs: Sequence[Any] = ()) -> list[Array]:
    """`inputs` are Arrays and numbers."""
    device = _device(program, inputs, outs)
    distances = overlaps(program, inputs, outs) if outs else ()
    if distances:
        program = cached(protected, program, distances, lengths(program, inputs))
    alignments: tuple[tuple[int, int | None], ...] = ()
    if device:
        alignments = tuple(_on_gpu(program, inputs, outs))
    elif outs:
        alignments = tuple(_of_outs(program, outs, distances))
    is_coarse = any(samples(step.outputs) or dots(step.outputs) for step in program.passes)
    threads = thread_limit() if is_coarse else 0
    situation = Situation(_settings.current(), device, distances, alignments, threads)
    return cached(Engines, program, situation).runner().run(inputs, outs)


# With tapes of its own, for callers that have none. A Program has its sizes, so has no class.
run = replayed(run_once, numbers=-1, has_classes=False)


def _of_outs(
    program: Program, outs: Sequence[Any], distances: Distances
) -> Iterator[tuple[int, int | None]]:
    """It matters only to what may stream, and what is read is cached anyway."""
    read = {first for (first, second), _ in distances if program.slots[second].role != "out"}
    for number, (role, type, position) in enumerate(program.slots):
        if role == "out" and (number in read or type.nbytes < LEAST_STREAM_BYTES):
            yield number, None
        elif role == "out":
            yield number, observe(alignment_offset, CACHE_LINE, outs[position])


def _on_gpu(
    program: Program, inputs: Sequence[Any], outs: Sequence[Any]
) -> Iterator[tuple[int, int | None]]:
    from .._cuda.spec import VECTOR_BYTES

    for number, (role, type, position) in enumerate(program.slots):
        array = {"argument": inputs, "out": outs}.get(role)
        if array and array[position]._flags & DEVICE:
            yield number, observe(alignment_offset, VECTOR_BYTES, array[position])
        elif role in ("argument", "scalar", "constant") and is_passed_by_value(type):
            yield number, None


def _device(program: Program, inputs: Sequence[Any], outs: Sequence[Any]) -> int:
    """Where it runs. A 0-d argument on the host counts as a number, and goes anywhere."""
    places = set[int]()
    for role, type, value in program.slots:
        if role == "out":
            places.add(outs[value]._flags & DEVICE)
        elif role == "argument" and (type.shape or inputs[value]._flags & DEVICE):
            places.add(inputs[value]._flags & DEVICE)
        elif role == "result" and value & DEVICE:
            places.add(value & DEVICE)
    if len(places) > 1:
        *_, last = names = [devices.name_of(device) for device in sorted(places)]
        raise ValueError(
            f"the arrays are on {' and '.join(names)}, and nothing is copied between devices "
            f"unasked; move one with .to_device({last!r}) or nl.asarray(values, device={last!r})"
        )
    unread = (x._flags & DEVICE for x in inputs if isinstance(x, Array))
    return places.pop() if places else max(unread, default=0)
