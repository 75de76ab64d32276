"""From LLVM IR to an object file, or to assembly."""

from functools import cache
from typing import Any

from .binding import llvm, require_room
from .guard import sheltered
from .target import Target


def emit_object(text: str, target: Target) -> bytes:
    return bytes(sheltered(_emit, "emit_object", text, target))


def emit_assembly(text: str, target: Target) -> str:
    return str(sheltered(_emit, "emit_assembly", text, target))


def _emit(method: str, text: str, target: Target) -> Any:
    require_room(len(text))
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        if target.is_gpu:
            module.data_layout = str(machine(target).target_data)
        module.verify()
        return getattr(machine(target), method)(module)


@cache
def machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    if target.triple != llvm.get_process_triple():
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small"
    )
