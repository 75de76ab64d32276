"""`export`: a conversion, a function or a Preprocessor as an object file or PTX, and a C header."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._array.assignment import asarray
from .._cpu.back_end import Cpu
from .._cpu.object_body import Body, Home, Module, Temporary
from .._cpu.object_file import BAD_ARGUMENT, ObjectFile, Parameter
from .._dtypes import DTypeLike
from .._files.transaction import Transaction
from .._layout.c_header import check_identifier
from .._llvm import host
from .._llvm.guard import sheltered
from .._llvm.target import Target
from .._lower import NoKernel
from .._lower.launches import WORKSPACE
from .._program.engines import compiled_for_gpu
from .._program.executable import compile_program, is_home
from .._program.program import Program
from .._program.runner import is_passed_by_value
from . import functions
from .extents import OpenExtents
from .header import RESERVED, gpu_header, header, with_c_names, with_extents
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
    extents: Mapping[int, str] | Sequence[Mapping[int, str] | None] | None = None,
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

    `extents` leaves any axes open, and names the parameters that give them at run time:
    `{2: "height", 3: "width"}`, or a list with such a dict for each example.

    With `target="nvptx64-nvidia-cuda"`, it writes `path`.ptx, and a header that launches that
    through CUDA's driver API. `cpu` is then the oldest GPU to run on, such as "sm_87".
    """
    machine = sheltered(_target, target, cpu)
    suffixes = ".ptx" if machine.is_gpu else ".o", ".h"
    stem = Path(path).with_suffix("") if Path(path).suffix in suffixes else Path(path)
    name = stem.name if name is None else name
    check_identifier("export", name)
    if name in RESERVED or name.endswith("_t"):
        raise ValueError(f"export: C or C++ already gives {name!r} a meaning; pass another name=")
    if function is None and (len(examples) != 1 or callable(examples[0])):
        raise TypeError("export: a conversion takes one example array; for more, pass function=")

    interface_for = partial(
        _interface, function or asarray, examples, dtype, batch, any_size, name, layout=layout
    )
    try:
        if extents is None:
            compiled = _for_gpu if machine.is_gpu else _for_cpu
            code, text = compiled(_not_empty(interface_for()), name, machine)
        elif machine.is_gpu or batch is not False or any_size:
            raise TypeError(
                "export: extents= is for a CPU, and takes the place of batch= and any_size="
            )
        else:
            code, text = _with_open_extents(
                interface_for, OpenExtents(examples, extents), name, machine
            )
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
    dtype: DTypeLike | None,
    batch: Any,
    any_size: bool,
    name: str,
    layout: Any,
    open_types: Any = None,
) -> Interface:
    from ..image import Preprocessor
    from . import preprocessors

    if not isinstance(function, Preprocessor):
        if any_size:
            raise TypeError("export: any_size= is for the frames of a Preprocessor; see batch=")
        interface = functions.interface_of(function, examples, layout, dtype, batch, open_types)
        return with_c_names(interface, name)
    if len(examples) != 1:
        raise TypeError(f"export: a Preprocessor takes one example frame, not {len(examples)}")
    if open_types:
        raise TypeError("export: a Preprocessor takes any_size=True, and not extents=")
    return preprocessors.interface_of(
        function, examples[0], layout, dtype, batch is not False, any_size
    )


def _for_cpu(interface: Interface, name: str, target: Target) -> tuple[bytes, str]:
    from .._program.rows import rewritten

    module = Module(target)
    for program in rewritten(interface.program, (), target.memory, in_parts=True):
        with suppress(NoKernel):
            body = _body(module, interface, program)
            break
    else:
        body = _body(module, interface, interface.program)
    code = _object_file(module, interface).compile(name, body)
    return code, header(name, interface, body.workspace_bytes, body.is_shared, target)


def _with_open_extents(
    interface_for: Callable[..., Interface], extents: OpenExtents, name: str, target: Target
) -> tuple[bytes, str]:
    module, usual = Module(target), with_extents(interface_for(), extents.names, name)
    usual = usual._replace(program=_without_details(usual.program))

    # The header names these, so they must not follow another operand where an extent is 1.
    results = usual.parameters[: len(usual.program.results)]
    formats = tuple([p.type and (p.type.layout.format or "C") for p in results])

    def interface_at(*sizes: int) -> Interface:
        return _not_empty(interface_for(layout=formats, open_types=extents.types(sizes)))

    def planned(interface: Interface) -> Body:
        types = [p.type for p in interface.parameters if p.type]
        usual_ranks = [len(p.type.shape) for p in usual.parameters if p.type]
        if [len(type.shape) for type in types] != usual_ranks:
            raise ValueError("export: the number of results or of their axes depends on an extent")
        reported_sizes = [size for type in types for size in (type.nbytes, *type.shape)]
        return _body(
            module,
            usual._replace(homes=interface.homes),
            _without_details(interface.program),
            reported_sizes,
        )

    classes: list[Any] = extents.classes(interface_at, planned)
    code = _object_file(module, usual).compile_classes(name, classes)
    return code, header(name, usual, 0, all(body.is_shared for body, _, _ in classes), target)


def _body(
    module: Module, interface: Interface, program: Program, reported_sizes: Sequence[int] = ()
) -> Body:
    back_end, results = Cpu(module.target, is_open=bool(reported_sizes)), program.results
    anywhere = aligned = compile_program(program, back_end, dict.fromkeys(results))
    if not reported_sizes:
        aligned = compile_program(program, back_end, {})
    homes: dict[int, Home] = {WORKSPACE: Temporary(anywhere.workspace_bytes)}
    for number, (slot, home) in enumerate(itertools.zip_longest(program.slots, interface.homes)):
        if home is None:  # rows may add slots
            home = (
                bytes(slot.value._memory)
                if slot.role == "constant"
                else Temporary(slot.type.nbytes)
            )
        homes[number] = home
    refusals = [refusal for _, refusal in interface.all_errors()]
    codes = [
        BAD_ARGUMENT + 1 + refusals.index(refusal)
        for refusal, _ in anywhere.refusals(anywhere.launches())
    ]
    return Body(
        module,
        len(results),
        homes,
        list(zip(anywhere.launches(), aligned.launches())),
        codes,
        reported_sizes,
    )


def _without_details(program: Program) -> Program:
    """With messages that name no size, so that all classes have the same."""
    passes = [
        step._replace(
            refusals=tuple(
                [(n, r._replace(details=("...",) * len(r.details))) for n, r in step.refusals]
            )
        )
        for step in program.passes
    ]
    return Program(program.slots, passes, program.results)


def _object_file(module: Module, interface: Interface) -> ObjectFile:
    parameters = [Parameter(not p.type, p.item_bytes, p.default) for p in interface.parameters]
    return ObjectFile(module, parameters, interface.is_open, interface.extents)


def _not_empty(interface: Interface) -> Interface:
    if not all(view.type.size for step in interface.program.passes for view in step.views):
        raise ValueError("export: an array is empty, so there is nothing to compile")
    return interface


def _for_gpu(interface: Interface, name: str, target: Target) -> tuple[bytes, str]:
    from .._cuda.ptx_file import PtxFile

    if interface.is_open:
        raise ValueError("export: for a GPU the batch cannot be left open; leave batch= out")
    slots, file = interface.program.slots, PtxFile(target, name)
    by_value = {
        number: home
        for number, home in enumerate(interface.homes)
        if isinstance(home, bytes) and is_passed_by_value(slots[number].type)
    }
    executable, _ = compiled_for_gpu(interface.program, None, dict.fromkeys(by_value))
    homes: dict[int, str | bytes] = dict(by_value)
    for number, (slot, home) in enumerate(zip(slots, interface.homes)):
        if isinstance(home, int):
            homes[number] = interface.parameters[home].name
        elif home is not None and number not in by_value:
            homes[number] = file.constant(home)
        elif home is None and is_home(slot.role, slot.type):
            homes[number] = file.temporary(slot.type.nbytes)
    if executable.workspace_bytes:
        homes[WORKSPACE] = file.temporary(executable.workspace_bytes)
    for launch in executable.launches():
        file.add(launch, homes)
    return file.compile(), gpu_header(name, interface, [*file.statements, *file.cleanup], target)
