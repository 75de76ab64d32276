"""`export`: a conversion, a function or a Preprocessor as an object file or PTX, and a C header."""

import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .._array.assignment import asarray
from .._dtypes import DTypeLike
from .._files.transaction import Transaction
from .._layout.c_header import check_identifier
from .._llvm import host
from .._llvm.target import Target
from .._lower import NoKernel
from .._lower.launches import WORKSPACE
from .._program.executable import compile_program, is_home
from .._program.runner import is_passed_by_value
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
    if not all(view.type.size for step in interface.program.passes for view in step.views):
        raise ValueError("export: an array is empty, so there is nothing to compile")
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
    from .._cpu.back_end import Cpu
    from .._cpu.object_file import BAD_ARGUMENT, Home, ObjectFile, Parameter, Temporary
    from .._program.rows import in_rows

    results = interface.program.results
    parameters = [
        Parameter(n < len(results), not own.type, own.item_bytes, own.default)
        for n, own in enumerate(interface.parameters)
    ]
    program = in_rows(interface.program, (), target.memory, in_parts=True)
    anywhere, aligned = (
        compile_program(program, Cpu(target), dict.fromkeys(results, alignment))
        for alignment in (None, 0)
    )
    homes: dict[int, Home] = {WORKSPACE: Temporary(anywhere.workspace_bytes)}
    for number, (slot, home) in enumerate(itertools.zip_longest(program.slots, interface.homes)):
        home = bytes(slot.value._memory) if slot.role == "constant" else home  # rows may add some
        homes[number] = Temporary(slot.type.nbytes) if home is None else home
    numbers = {own: n for n, (_, own) in enumerate(interface.all_errors(), BAD_ARGUMENT + 1)}
    codes = [numbers[refusal] for refusal, _ in anywhere.refusals(anywhere.launches())]
    launches = list(zip(anywhere.launches(), aligned.launches()))
    file = ObjectFile(target, parameters, interface.is_open, homes, launches, codes)
    code = file.compile(name)
    return code, header(name, interface, file.workspace_bytes, file.is_shared, target)


def _for_gpu(interface: Interface, name: str, target: Target) -> tuple[bytes, str]:
    from .._cuda.back_end import Cuda
    from .._cuda.ptx_file import PtxFile

    if interface.is_open:
        raise ValueError("export: for a GPU the batch cannot be left open; leave batch= out")
    slots, file = interface.program.slots, PtxFile(target, name)
    by_value = {
        number: home
        for number, home in enumerate(interface.homes)
        if isinstance(home, bytes) and is_passed_by_value(slots[number].type)
    }
    executable = compile_program(interface.program, Cuda(), dict.fromkeys(by_value))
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
