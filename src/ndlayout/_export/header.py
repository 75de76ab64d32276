"""The C header of an exported function."""

import re
from collections.abc import Iterable, Iterator, Sequence

from .._core import ArrayType
from .._dtypes import DType, name_of
from .._layout.c_header import is_identifier
from .._layout.layout import describe, wrap
from .._llvm.target import Target
from .interface import Interface, Parameter

_RESERVED = """
    alignas alignof and asm bool catch class constexpr decltype delete explicit export false
    friend linux main mutable namespace new noexcept not nullptr operator or private protected
    public template this throw true try typeid typename unix using virtual xor
"""
RESERVED = frozenset(_RESERVED.split())
# Ours, and what the C library's headers may define.
_TAKEN = (
    r"(in|out|constant|temporary)\d+|batch|parts?|workspace|module|stream|status|words|arguments"
)
_TAKEN += r"|kernel|errno|std(in|out|err)|complex|assert|.*_t"
_C_TYPES = {"float32": "float", "float64": "double", "complex64": "float", "complex128": "double"}
_OUTPUTS = "   Outputs overlap nothing. Their padding is zeroed; gaps between strides are not."


def with_c_names(interface: Interface, function: str) -> Interface:
    """A result's name is the user's text. If C cannot take it, it gets an ending, or its label."""
    parameters, used_names = list(interface.parameters), set[str]()
    for number, result in enumerate(parameters[: len(interface.program.results)]):
        name = re.sub(r"\W+", "_", result.name, flags=re.ASCII).strip("_").lower()
        if re.fullmatch(_TAKEN, name) or name in RESERVED or not is_identifier(name):
            name = f"out_{name}_" if name else result.label
        name = result.label if name in used_names or name == function else name
        used_names.add(name)
        parameters[number] = result._replace(name=name)
    return interface._replace(parameters=parameters)


def with_extents(interface: Interface, names: Sequence[str], function: str) -> Interface:
    taken = {function, "sizes", *RESERVED, *(p.name for p in interface.parameters)}
    for name in names:
        if (
            name in taken
            or not is_identifier(name)
            or re.fullmatch(_TAKEN.replace("batch|", ""), name)
        ):
            raise ValueError(f"export: {name!r} cannot name an extent in C; choose another name")
    added = [Parameter(name, None, "an open extent, from 1 on") for name in names]
    arrays = [
        p._replace(note=f"{name_of(p.type.dtype)}, {describe(wrap(p.type.layout._form))}")
        for p in interface.parameters
        if p.type
    ]
    return interface._replace(parameters=[*arrays, *added], extents=len(names))


def header(
    name: str, interface: Interface, workspace_bytes: int, is_shared: bool, target: Target
) -> str:
    results, notes = len(interface.program.results), list(_notes(interface.parameters))
    declared = [_declaration(p, n >= results) for n, p in enumerate(interface.parameters)]
    numbers = [] if interface.extents else [*interface.constants, *_sizes(interface.parameters)]
    if interface.is_open:
        declared.append("int64_t batch")
        moving = (f"{p.name} ({p.item_bytes} bytes)" for p in interface.parameters if p.item_bytes)
        notes.append(f"   batch: how many of these follow each other: {', '.join(moving)}")
    has_workspace = bool(workspace_bytes or interface.extents)
    last = ["void *workspace"] if has_workspace else []
    numbers += [("WORKSPACE_BYTES", workspace_bytes)] if workspace_bytes else []
    if has_workspace:
        notes.append("   workspace: any bytes, which no other call is using")

    errors = [(code, refusal.text("...")) for code, refusal in interface.all_errors()]
    can_fail = bool(errors) or interface.is_open or interface.extents
    errors.insert(0, ("BAD_ARGUMENT", "a pointer is null, or a count is out of range"))
    sharing = "Each part works out all temporary arrays for itself." if has_workspace else ""
    if not is_shared:
        sharing = "The work on one item cannot be shared, so some parts may do nothing."
    body = [
        "/* What the functions return, if it is not 0. */",
        *(f"#define {name}_{code} {n}" for n, (code, _) in enumerate(errors, 1)),
        "",
        f"static inline const char *{name}_message(int status) {{",
        *(f'    if (status == {name}_{code}) return "{_in_c(text)}";' for code, text in errors),
        '    return status ? "unknown status" : "no error";',
        "}",
        "",
        "#ifdef __cplusplus",
        'extern "C" {',
        "#endif",
        "",
        *_sizes_function(name, interface),
        "/* Runs on the calling thread. Each pointer is the lowest address of its array.",
        *notes,
        "*/",
        f"{'int' if can_fail else 'void'} {name}({', '.join(declared + last)});",
        "",
        "/* Does one of `parts` shares of that, counted from 0. Call it for each, on any thread,",
        f"   with the same arguments{' but its own workspace' if has_workspace else ''}.",
        *([f"   {sharing}"] if sharing else []),
        "*/",
        f"int {name}_part({', '.join([*declared, 'int64_t part', 'int64_t parts', *last])});",
        "",
        "#ifdef __cplusplus",
        "}",
        "#endif",
    ]
    return _file(
        name, f"{target.triple}, CPU {target.cpu}. Link with -lm", ["stdint.h"], numbers, body
    )


def gpu_header(name: str, interface: Interface, statements: Sequence[str], target: Target) -> str:
    names = [parameter.name for parameter in interface.parameters]
    parameters = ", ".join(f"CUdeviceptr {n}" for n in names)
    checks = [f"     {refusal.text('...')}" for _, refusal in interface.all_errors()]
    if checks:
        checks.insert(0, "   It waits for `stream`, and gives CUDA_ERROR_INVALID_VALUE for these:")
    body = [
        "/* Queues the work on `stream`. `module` is the .ptx file, as cuModuleLoad gives it.",
        "   Each pointer is the lowest address of its array, and a multiple of 16.",
        *_notes(interface.parameters),
        *checks,
        "*/",
        f"static inline CUresult {name}(CUmodule module, CUstream stream, {parameters}) {{",
        "    CUresult status = CUDA_SUCCESS;",
        f"    if (({' | '.join(names)}) % 16) return CUDA_ERROR_INVALID_VALUE;",
        *(f"    {statement}" for statement in statements),
        "    return status;",
        "}",
    ]
    title = f"{target.triple}, {target.cpu} or newer. Link with -lcuda"
    return _file(
        name, title, ["cuda.h", "stddef.h", "stdint.h"], _sizes(interface.parameters), body
    )


def _sizes_function(name: str, interface: Interface) -> Iterator[str]:
    if not interface.extents:
        return
    yield "typedef struct {"
    for p in interface.parameters:
        if p.type:
            shape = f", {p.name}_shape[{len(p.type.shape)}]" if p.type.shape else ""
            yield f"    int64_t {p.name}_bytes{shape};"
    yield from ("    int64_t workspace_bytes;", f"}} {name}_sizes_t;", "")
    extents = "".join(f"int64_t {p.name}, " for p in interface.parameters if not p.type)
    yield "/* Tells the sizes. It fails if the functions below do not take these extents. */"
    yield from (f"int {name}_sizes({extents}{name}_sizes_t *sizes);", "")


def _sizes(parameters: Sequence[Parameter]) -> Iterator[tuple[str, int]]:
    for p in parameters:
        for name in dict.fromkeys([p.label, p.name]) if p.type and p.label else ():
            yield f"{name.upper().rstrip('_')}_BYTES", max(p.type.nbytes, p.item_bytes)  # type: ignore[union-attr]


def _notes(parameters: Sequence[Parameter]) -> Iterator[str]:
    yield from (_OUTPUTS, "")
    for name, type, note, *_ in parameters:
        yield f"   {name}: {note or (type and describe_type(type))}"


def describe_type(type: ArrayType) -> str:
    """A layout's own name is the user's text, so only its form is told."""
    return f"{name_of(type.dtype)}, shape {type.shape}, {describe(wrap(type.layout._form))}"


def _in_c(message: str) -> str:
    return re.sub(r'["\\]', r"\\\g<0>", message.removeprefix("to_tensor: "))


def _file(
    name: str,
    title: str,
    includes: Sequence[str],
    numbers: Iterable[tuple[str, int]],
    body: Sequence[str],
) -> str:
    lines = [
        f"/* Generated by ndlayout for {title}. */",
        f"#ifndef NDLAYOUT_EXPORT_{name}_H",
        f"#define NDLAYOUT_EXPORT_{name}_H",
        "",
        *(f"#include <{include}>" for include in includes),
        "",
        *(f"#define {name}_{label} INT64_C({number})" for label, number in numbers),
        "",
        *body,
        "",
        "#endif",
    ]
    return "\n".join(lines) + "\n"


def _declaration(parameter: Parameter, is_input: bool) -> str:
    if not parameter.type:
        return f"int64_t {parameter.name}"
    qualifier = "const " if is_input else ""
    return f"{qualifier}{_c_type(parameter.type.dtype)} *{parameter.name}"


def _c_type(dtype: DType) -> str:
    """Narrow floats are their bits, and complex numbers are pairs."""
    integer = "int" if dtype.kind == "i" else "uint"
    return _C_TYPES.get(name_of(dtype)) or f"{integer}{8 * dtype.itemsize}_t"
