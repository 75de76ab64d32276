"""An Executable as one PTX file, and the C statements that launch it through the driver API."""

from collections.abc import Mapping, Sequence

from .._llvm import compiler
from .._llvm.target import Target
from .._lower.launches import PHASE_TABLE, Launch
from .._lower.stage import PHASE_BYTES
from .module import constant_bytes, generate
from .spec import Spec


class PtxFile:
    """The statements have `module`, `stream` and `status`. Addresses are aligned to 16 bytes."""

    def __init__(self, target: Target, name: str) -> None:
        self.target, self.name = target, name
        self.statements: list[str] = []
        self.cleanup: list[str] = []  # the last statements, which run after a failure too
        self._kernels: dict[Spec, str] = {}
        self._globals: list[str] = []

    def constant(self, data: bytes) -> str:
        """The C variable that has its address."""
        variable = f"constant{len(self._globals)}"
        symbol = f"{self.name}_{variable}"
        self._globals.append(constant_bytes(f"@{symbol}", data))
        self.statements += [
            f"CUdeviceptr {variable} = 0;",
            f'if (!status) status = cuModuleGetGlobal(&{variable}, NULL, module, "{symbol}");',
        ]
        return variable

    def temporary(self, nbytes: int) -> str:
        """The C variable with its address. Each call has its own, for other streams."""
        variable = f"temporary{len(self.cleanup)}"
        self.statements += [
            f"CUdeviceptr {variable} = 0;",
            f"if (!status) status = cuMemAllocAsync(&{variable}, {nbytes}u, stream);",
        ]
        self.cleanup.append(f"if ({variable}) cuMemFreeAsync({variable}, stream);")
        return variable

    def _fail_if(self, flags: Sequence[str]) -> None:
        """Waits for the stream. If one of these is raised, nothing more is launched."""
        for flag in flags:
            self.statements += [
                "{",
                "    uint8_t words[1] = {0};",
                f"    if (!status) status = cuMemcpyDtoHAsync(words, {flag}, 1, stream);",
                "    if (!status) status = cuStreamSynchronize(stream);",
                "    if (!status && words[0]) status = CUDA_ERROR_INVALID_VALUE;",
                "}",
            ]

    def add(self, launch: Launch, homes: Mapping[int, str | bytes]) -> None:
        """A home is the C variable that holds its address, or its bytes if it goes by value."""
        ((_, _, places, calls),) = launch.dispatches
        bases = [PHASE_BYTES if home == PHASE_TABLE else homes[home] for home, *_ in places]
        for call in calls:
            words = []
            for base, place, offset in zip(bases, places, call.starts):
                start = place.start + offset
                words.append(
                    f"{base!s} + {start}u"
                    if isinstance(base, str)
                    else f"{int.from_bytes(base[start:], 'little')}u"
                )
            words += self.constant(call.code.tables) if call.code.tables else "0u", "0u", "0u"
            words += [f"{word}u" for word in memoryview(call.words).cast("Q")]
            spec = call.code.spec
            symbol = self._kernels.setdefault(spec, f"{self.name}_kernel{len(self._kernels)}")
            grid = f"{call.blocks}, 1, 1, {spec.threads}, 1, 1, 0, stream"
            self.statements += [
                "{",
                f"    uint64_t words[] = {{{', '.join(words)}}};",
                "    void *arguments[] = {words};",
                "    CUfunction kernel = NULL;",
                f'    if (!status) status = cuModuleGetFunction(&kernel, module, "{symbol}");',
                f"    if (!status) status = cuLaunchKernel(kernel, {grid}, arguments, NULL);",
                "}",
            ]
        self._fail_if([f"{homes[place.home]!s} + {place.start}" for place in launch.checks])

    def compile(self) -> bytes:
        kernels = {symbol: spec for spec, symbol in self._kernels.items()}
        text = generate(kernels, self.target, self._globals)
        return compiler.emit_assembly(text, self.target).encode()
