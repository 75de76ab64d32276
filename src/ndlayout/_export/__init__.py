"""`export`: a conversion, a function or a Preprocessor as an object file or PTX, and a C header."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._array.assignment import asarray
from .._dtypes import DTypeLike
from .._files.transaction import Transaction
from .._layout import Layout
from .._layout.c_header import check_identifier
from .._llvm import host
from .._llvm.target import Target
from .._lower import NoKernel
from .._program.engines import layouts_of
from .._program.program import Pass
from . import functions
from .header import RESERVED, gpu_header, header, with_c_names
from .interface import Interface


class Exported(NamedTuple):
    object_file: Path
    header: Path


def export(
    path: str | os.PathLike[str],
    /,
    *examples: Any,
    function: Callable[..., Any] | None = None,
    layout: Any = None,
    dtype: DTypeLike | None = None,
    name: str | None = None,
    target: str | None = None,
    cpu: str | None = None,
    batch: bool | Sequence[int] = False,
    any_size: bool = False,
) -> Exported:
    """Writes `path`.o and `path`.h, which need nothing but the C library to run.

    The C function, by default named after the file, does `function(*examples)`, or without
    `function` converts its one example. The examples give only layouts, shapes and dtypes, but
    Python numbers among them are built in. `layout` and `dtype` are those of the results.
    `target` is an LLVM triple and `cpu` an LLVM CPU name; by default they are this machine's.

    With `batch=True` the C function takes any number of items along the examples' first axis;
    a list names the examples that have that axis. A `nl.image.Preprocessor` as the function has a
    frame for its example, and takes its planes, pitches and regions at run time. With
    `any_size=True` it takes the frame's size then too, and tells where it has put the frame.

    With `target="nvptx64-nvidia-cuda"`, it writes `path`.ptx, and a header that launches that
    through CUDA's driver API. `cpu` is then the oldest GPU to run on, such as "sm_87".
    """
    machine = _target(target, cpu)
    suffixes = ".ptx" if machine.is_gpu else ".o", ".h"
    stem = Path(path).with_suffix("") if Path(path).suffix in suffixes else Path(path)
    name = stem.name if name is None else name
    check_identifier("export", name)
    if name in RESERVED or name.endswith("_t"):
        raise ValueError(f"export: C or C++ already gives {name!r} a meaning; pass another name=")
    if function is None and (len(examples) != 1 or callable(examples[0])):
        raise TypeError("export: a conversion takes one example array; for more, pass function=")

    interface = _interface(function or asarray, examples, layout, dtype, batch, any_size)
    interface = with_c_names(interface, name)
    try:
        code, text = (_for_gpu if machine.is_gpu else _for_cpu)(interface, name, machine)
    except NoKernel as refusal:
        raise TypeError(f"export: {refusal}, and exported code has no NumPy to do it") from None

    files = Exported(*(stem.with_name(stem.name + suffix) for suffix in suffixes))
    with Transaction(stem.parent) as transaction:
        for output, content in zip(files, (code, text.encode())):
            with transaction.draft(output) as file:
                file.write(content)
    return files


def _target(triple: str | None, cpu: str | None) -> Target:
    from .._cuda import plan
    from .._llvm.binding import llvm  # loads LLVM
    from .._llvm.cpu_features import named_target

    if triple in (plan.TRIPLE, "nvptx64"):
        return plan.named_target(cpu)
    if str(cpu).startswith("sm_"):
        raise ValueError(f"export: cpu={cpu!r} is a GPU; pass target={plan.TRIPLE!r} too")
    if triple is None and cpu is None:  # in the system's own kind of object file
        return host.target()._replace(triple=llvm.get_process_triple())
    return named_target(triple, cpu)


def _interface(
    function: Callable[..., Any],
    examples: Sequence[Any],
    layout: Any,
    dtype: DTypeLike | None,
    batch: Any,
    any_size: bool,
) -> Interface:
    from ..image import Preprocessor
    from . import preprocessors

    if not isinstance(function, Preprocessor):
        if any_size:
            raise TypeError("export: any_size= is for the frames of a Preprocessor; see batch=")
        return functions.interface_of(function, examples, layout, dtype, batch)
    if len(examples) != 1:
        raise TypeError(f"export: a Preprocessor takes one example frame, not {len(examples)}")
    return preprocessors.interface_of(
        function, examples[0], layout, dtype, batch is not False, any_size
    )


def _for_cpu(interface: Interface, name: str, target: Target) -> tuple[bytes, str]:
    from .._cpu.object_file import BAD_ARGUMENT, ObjectFile, Parameter, Span, Step
    from .._program.rows import in_rows

    results = len(interface.program.results)
    parameters = [
        Parameter(n < results, not own.type, own.item_bytes, own.default)
        for n, own in enumerate(interface.parameters)
    ]
    file = ObjectFile(target, parameters, interface.is_open)
    program, homes = in_rows(interface.program, (), target.memory, in_parts=True), []
    for slot, home in itertools.zip_longest(program.slots, interface.homes):
        home = bytes(slot.value._memory) if slot.role == "constant" else home  # rows may add some
        if home is None:
            homes.append(file.temporary(slot.type.nbytes, slot.role == "local"))
        elif isinstance(home, int):
            homes.append(Span(list(file.parameters)[home], 0, 0))
        else:
            homes.append(Span(file.constant(home), 0, 0))
    codes = {own: n for n, (_, own) in enumerate(interface.all_errors(), BAD_ARGUMENT + 1)}

    def step_of(step: Pass) -> Step:
        spans = [
            homes[slot]._replace(start=homes[slot].start + start, nbytes=type.nbytes, steps=steps)
            for slot, start, type, steps in step.views
        ]
        checks = [(spans[n], codes[own]) for n, own in step.refusals]
        return Step(step.outputs, _layouts(step), spans, sorted(checks, key=lambda own: own[1]))

    for rows, passes in itertools.groupby(program.passes, lambda own: own.rows):
        steps = list(map(step_of, passes))
        for group in [steps] if rows else ([step] for step in steps):
            file.add(group, rows.counts if rows else None)
    code = file.compile(name)
    return code, header(name, interface, file.workspace_bytes, file.is_shared, target)


def _for_gpu(interface: Interface, name: str, target: Target) -> tuple[bytes, str]:
    from .._cuda.ptx_file import Place, PtxFile

    if interface.is_open:
        raise ValueError("export: for a GPU the batch cannot be left open; leave batch= out")
    file, homes = PtxFile(target, name), list[str | bytes]()
    passes = interface.program.passes
    flags = {step.views[n].slot for step in passes for n, _ in step.refusals}
    for number, (slot, home) in enumerate(zip(interface.program.slots, interface.homes)):
        if isinstance(home, bytes):
            homes.append(file.constant(home) if slot.type.shape or len(home) > 8 else home)
        elif home is not None:
            homes.append(interface.parameters[home].name)
        else:
            homes.append(file.flag() if number in flags else "")
    for step in passes:
        places = [Place(homes[slot], start) for slot, start, *_ in step.views]
        file.add_pass(step.outputs, _layouts(step), places)
        file.fail_if([str(places[n].base) for n, _ in step.refusals])
    if any(homes[view.slot] == "" for step in passes for view in step.views):
        raise NoKernel("the function needs a temporary array, for which a GPU's header has no room")
    return file.compile(), gpu_header(name, interface, [*file.statements, *file.cleanup], target)


def _layouts(step: Pass) -> list[Layout]:
    if not all(view.type.size for view in step.views):
        raise ValueError("export: an array is empty, so there is nothing to compile")
    return layouts_of(step.outputs, [view.type for view in step.views])
