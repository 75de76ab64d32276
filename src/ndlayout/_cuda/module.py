"""The LLVM module of some GPU kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._llvm.ir import Builder
from .._llvm.target import Target
from . import library
from .product_kernel import ProductKernel
from .reduction_kernel import ReductionKernel
from .spec import ProductSpec, ReductionSpec, Spec, TileSpec
from .tile_kernel import TileKernel

_KERNELS: dict[type, Any] = {
    TileSpec: TileKernel,
    ReductionSpec: ReductionKernel,
    ProductSpec: ProductKernel,
}


def constant_bytes(name: str, data: bytes, linkage: str = "") -> str:
    escaped = "".join(f"\\{byte:02x}" for byte in data)
    return f'{name} = {linkage} addrspace(1) constant [{len(data)} x i8] c"{escaped}", align 64'


def generate(kernels: Mapping[str, Spec], target: Target, variables: Sequence[str] = ()) -> str:
    """With a kernel of each name, and these definitions of global variables."""
    lines, builders = [f'target triple = "{target.triple}"', *variables], list[Builder]()

    def define(signature: str, b: Builder, result: object) -> None:
        body = [*b.stack_slots, *b.lines, f"  ret {result}"]
        lines.extend([f"define {signature} {{", "entry:", *body, "}"])
        builders.append(b)

    needed: set[str] = set()
    for name, spec in kernels.items():
        kernel = _KERNELS[type(spec)](spec, target, name)
        kernel.emit()
        lines += [constant_bytes(table, data, "internal") for data, table in kernel.tables.items()]
        for variable, nbytes in kernel.shared_bytes.items():
            lines.append(
                f"{variable} = internal addrspace(3) global [{nbytes} x i8] undef, align 16"
            )
        threads = f'"nvvm.reqntid"="{spec.threads}"'
        define(f"ptx_kernel void @{name}({kernel.argument}) nounwind {threads}", kernel.b, "void")
        needed |= kernel.b.library
    for function in sorted(needed):
        define(*library.definition(function))
    return "\n".join([*lines, *sorted(set().union(*(b.declarations for b in builders)))])
