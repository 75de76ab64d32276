"""From a kernel's description to machine code in this process, through both caches."""

import marshal
from typing import TYPE_CHECKING, Any, TypeAlias, final
from weakref import WeakValueDictionary

from .._llvm import kernel_cache, linker
from .._llvm.guard import guarded
from .._llvm.target import Target
from .spec import KernelSpec

if TYPE_CHECKING:
    from .._llvm.ir import Builder
    from .nested.spec import NestedSpec
    from .products.spec import AnySpec as ProductSpec
    from .sampling.schedule import SamplingSpec

AnySpec: TypeAlias = "KernelSpec | NestedSpec | SamplingSpec | ProductSpec"


@final
class Code:
    """It is unloaded when it is dropped."""

    __slots__ = ("__weakref__", "accumulator_bytes", "address", "mapping")

    def __init__(self, stored: bytes) -> None:
        self.accumulator_bytes, *blob = marshal.loads(stored)
        self.address, self.mapping = linker.load(linker.Blob(*blob))


@final
class Kernel:
    """Its code is loaded when `loaded` is first read, and stays for as long as it does."""

    __slots__ = ("__weakref__", "code", "loaded", "spec", "target")
    loaded: tuple[int, int]  # its address, and the bytes that the totals of one tile take

    def __init__(self, spec: AnySpec, target: Target) -> None:
        self.spec, self.target, self.code = spec, target, list[Code]()

    def is_at_hand(self) -> bool:
        """Whether it is loaded or on disk."""
        return bool(self.code or guarded(find, self.spec, self.target))

    def __getattr__(self, name: str) -> Any:
        if name != "loaded":
            raise AttributeError(name)
        code = guarded(load, self.spec, self.target)
        self.code.append(code)  # another thread may have handed out other code meanwhile
        self.loaded = code.address, code.accumulator_bytes
        return self.loaded


_kernels: WeakValueDictionary[tuple[AnySpec, Target], Kernel] = WeakValueDictionary()


def kernel_for(spec: AnySpec, target: Target) -> Kernel:
    return _kernels.get((spec, target)) or _kernels.setdefault((spec, target), Kernel(spec, target))


def find(spec: AnySpec, target: Target) -> Code | None:
    """Without LLVM. The kernel that can also cut tiles short serves just as well."""
    code: Code | None = kernel_cache.loaded(spec, target)
    if not code and isinstance(spec, KernelSpec):
        code = kernel_cache.loaded(spec._replace(ragged=1), target)
    return code or kernel_cache.obtain(spec, target, None, Code)


def load(spec: AnySpec, target: Target) -> Code:
    return find(spec, target) or kernel_cache.obtain(spec, target, _compile, Code)


def generate(spec: AnySpec, target: Target) -> tuple["Builder", int]:
    """Its body, and the bytes that the totals of one tile take."""
    if isinstance(spec, KernelSpec):
        from .codegen.kernel import accumulator_bytes, body

        return body(spec, target), accumulator_bytes(spec, target)
    from .nested.spec import NestedSpec

    if isinstance(spec, NestedSpec):
        from .nested.across import Across
        from .nested.along import Along

        return (Across if spec.across else Along)(spec, target).emit(), 0
    from .sampling.schedule import SamplingSpec

    if isinstance(spec, SamplingSpec):
        from .sampling import kernel as sampling

        return sampling.body(spec, target), 0
    from .products import kernel as products

    return products.body(spec, target), 0


def _compile(spec: AnySpec, target: Target) -> bytes:
    from .._llvm import compiler  # loads LLVM
    from .codegen.kernel import SYMBOL, module, signature

    body, accumulator_bytes = generate(spec, target)
    code = compiler.emit_object(module({signature(SYMBOL): body}, target), target)
    return marshal.dumps((accumulator_bytes, *linker.link(code, SYMBOL)))
