"""Traces a function for export."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._core import ArrayType
from .._cpu.object_body import Size
from .._dtypes import DTypeLike
from .._functions.quantization import exporting
from .._graph.fuse import Run, containers, flatten
from .._graph.tracer import Trace
from .._lower import NoKernel
from .._program.arrays import array_type
from .._program.devices import transferred
from .._program.program import Formula, Program
from .._program.runner import bound
from .._symbols import is_symbolic
from ..weights import Encoded
from . import batches
from .checks import checked_program
from .interface import Interface, Parameter
from .weights import with_tensors


class _Traced(NamedTuple):
    program: Program
    trace: Trace
    example_inputs: list[int]  # the positions of the inputs that are the examples' arrays
    names: list[str]  # of the results, where they have any

    @property
    def results(self) -> list[ArrayType]:
        return [self.program.slots[slot].type for slot in self.program.results]

    def type_of(self, position: int) -> ArrayType:
        array = self.trace.inputs[position]
        return self.trace.open_types.get(id(array), array._type)

    def built_in(self) -> list[bytes]:
        constants = (x for n, x in enumerate(self.trace.inputs) if n not in self.example_inputs)
        return [_bytes_of(x) if isinstance(x, Array) else repr(x).encode() for x in constants]


def interface_of(
    function: Callable[..., Any],
    examples: Sequence[Any],
    layout: Any,
    dtype: DTypeLike | None,
    batch: Any,
    open_types: Mapping[int, ArrayType] | None,
) -> Interface:
    """`open_types` has, by position, those of the examples that have open extents."""
    steps: dict[int, int] = {}  # of an open batch, for the results and the inputs
    if batch is False:
        traced, result_steps = _traced(function, examples, layout, dtype, open_types or {}), []
    else:
        chosen = batches.chosen(examples, batch)
        many = _traced(function, resized := batches.resized(examples, chosen, None), layout, dtype)
        count, arrays = len(resized[chosen[0]]), [resized[n] for n in chosen]
        positions = [
            n for n in many.example_inputs if any(many.trace.inputs[n] is x for x in arrays)
        ]
        steps = {n: batches.item_bytes(many.trace.inputs[n]._type, count) for n in positions}
        batches.check_items_are_apart(many.program, steps, count)
        result_steps = [batches.item_bytes(type, count) for type in many.results]
        layouts = tuple(array_type(type.layout[:1], type.dtype).layout for type in many.results)
        traced = _traced(function, batches.resized(examples, chosen, 1), layouts, dtype)
        if traced.built_in() != many.built_in():
            raise batches.refusal("it uses the size of the batch")

    program, trace, args, names = traced
    if needed := sorted(trace.needed.intersection(args)):
        raise TypeError(
            f"export: the function needs the value of example {needed[0]}, "
            f"{np.asarray(trace.inputs[needed[0]])[()]!r}, so that cannot be a parameter; use it "
            "only as an array, or pass a Python number, which is built in"
        )
    parameters = [
        Parameter(name, type, label=f"out{n}", item_bytes=result_steps[n] if steps else 0)
        for n, (name, type) in enumerate(zip(names, traced.results))
    ]
    parameters += [
        Parameter(f"in{n}", traced.type_of(at), label=f"in{n}", item_bytes=steps.get(at, 0))
        for n, at in enumerate(args)
    ]
    return Interface(program, parameters, list(homes_of(program, trace.inputs, args)), bool(steps))


def homes_of(
    program: Program, inputs: Sequence[Any], args: Sequence[int]
) -> Iterator[int | bytes | Size | None]:
    for number, slot in enumerate(program.slots):
        if number in program.results:
            yield program.results.index(number)
        elif slot.role == "argument" and slot.value in args:
            yield len(program.results) + args.index(slot.value)
        elif slot.role == "scalar" and is_symbolic(inputs[slot.value]):
            yield Size(inputs[slot.value], slot.type.dtype)
        elif slot.role == "constant" and isinstance(slot.value, Formula):
            if slot.value.function is not np.array:
                raise NoKernel("the function needs a table as long as an open extent")
            yield Size(slot.value.args[0], slot.type.dtype)
        else:
            yield None if slot.role == "temporary" else _bytes_of(bound(slot, inputs, ()))


def _traced(
    function: Callable[..., Any],
    examples: Sequence[Any],
    layout: Any,
    dtype: DTypeLike | None,
    open_types: Mapping[int, ArrayType] = MappingProxyType({}),
) -> _Traced:
    # Each is an object of its own, even if one array was given twice.
    examples = [
        (x if isinstance(x, np.ndarray) else asarray(x))[...] if n in open_types else x
        for n, x in enumerate(examples)
    ]
    trace = Trace(for_export=True)
    trace.open_types = {id(examples[n]): type for n, type in open_types.items()}
    leaves: list[Any] = []
    nesting = flatten((tuple(examples), {}), leaves)
    run = Run(nesting, leaves, trace, for_scalars=True)
    args = [n for n, x in enumerate(run.trace.inputs) if isinstance(x, Array)]
    names: list[str] = []

    def with_cast(*args: Any) -> list[Any]:
        results: list[Any] = []
        names.extend(_names(flatten(function(*args), results)))
        return results if dtype is None else [asarray(result, dtype=dtype) for result in results]

    token = exporting.set(True)
    try:
        run.call(with_cast)
    finally:
        exporting.reset(token)
    layout = tuple(layout) if isinstance(layout, list) else layout
    program = checked_program(run.terms, layout, run.trace.inputs, args)
    for weight in (entry for entry in containers(examples) if isinstance(entry, Encoded)):
        program, args = with_tensors(weight, program, run.trace.inputs, args)
    return _Traced(program, run.trace, args, names)


def _names(nesting: Any, path: str = "") -> Iterator[str]:
    """For each leaf, the keys and the fields that lead to it."""
    if nesting is None:
        yield path
        return
    kind, keys, entries = nesting
    if isinstance(kind, type):
        keys = keys or getattr(kind, "_fields", ())
    else:
        keys = getattr(kind, "names", ())
    for number, entry in enumerate(entries):
        position = str(number) if path else ""
        key = str(keys[number]) if keys else position
        yield from _names(entry, f"{path}_{key}" if path else key)


def _bytes_of(array: Array) -> bytes:
    return bytes((array if array.device == "cpu" else transferred(array, 0))._memory)
