"""Passes as one PTX file, and the C statements that launch its kernels through the driver API."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._expr import Expr
from .._layout import Layout
from .._llvm import compiler
from .._llvm.target import Target
from .._lower.stage import PHASES
from .kernel import generate
from .plan import PHASES_WORD, Plan
from .spec import VECTOR_BYTES, KernelSpec


class Place(NamedTuple):
    """Some bytes, from `start` on: at the address that a C variable holds, or else these."""

    base: str | bytes
    start: int = 0


class PtxFile:
    """The statements have `module`, `stream` and `status`. Addresses are aligned to 16 bytes."""

    def __init__(self, target: Target, name: str) -> None:
        self.target, self.name = target, name
        self.statements: list[str] = []
        self.cleanup: list[str] = []  # the last statements, which run after a failure too
        self._kernels: dict[KernelSpec, str] = {}
        self._globals: list[str] = []

    def constant(self, data: bytes) -> str:
        """The C variable that has its address."""
        variable = f"constant{len(self._globals)}"
        symbol, escaped = f"{self.name}_{variable}", "".join(f"\\{byte:02x}" for byte in data)
        self._globals.append(
            f"@{symbol} = addrspace(1) constant "
            f'[{len(data)} x i8] c"{escaped}", align {VECTOR_BYTES}'
        )
        self.statements += [
            f"CUdeviceptr {variable} = 0;",
            f'if (!status) status = cuModuleGetGlobal(&{variable}, NULL, module, "{symbol}");',
        ]
        return variable

    def flag(self) -> str:
        """The C variable with the address of a byte. Each call has its own, for other streams."""
        variable = f"flag{len(self.cleanup)}"
        self.statements += [
            f"CUdeviceptr {variable} = 0;",
            f"if (!status) status = cuMemAllocAsync(&{variable}, 1, stream);",
        ]
        self.cleanup.append(f"if ({variable}) cuMemFreeAsync({variable}, stream);")
        return variable

    def fail_if(self, flags: Sequence[str]) -> None:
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

    def add_pass(
        self, outputs: tuple[Expr, ...], layouts: Sequence[Layout], places: Sequence[Place]
    ) -> None:
        alignments = [
            math.gcd(VECTOR_BYTES, start) if isinstance(base, str) else None
            for base, start in places
        ]
        values = {PHASES: PHASES_WORD} | {
            number: start if isinstance(base, str) else int.from_bytes(base[start:], "little")
            for number, (base, start) in enumerate(places)
        }
        for _, numbers, schedule in Plan(outputs, layouts).launches(alignments):
            bases = [places[number].base if number != PHASES else b"" for number in numbers]
            offsets = schedule.operand_words([values[number] for number in numbers])
            words = [
                f"{base} + {word}u" if isinstance(base, str) else f"{word}u"
                for base, word in zip(bases, offsets)
            ]
            words.append(self.constant(schedule.tables) if schedule.tables else "0u")
            words += [f"{word}u" for word in schedule.words]
            spec = schedule.spec
            symbol = self._kernels.setdefault(spec, f"{self.name}_kernel{len(self._kernels)}")
            grid = f"{schedule.blocks}, 1, 1, {spec.threads}, 1, 1, 0, stream"
            self.statements += [
                "{",
                f"    uint64_t words[] = {{{', '.join(words)}}};",
                "    void *arguments[] = {words};",
                "    CUfunction kernel = NULL;",
                f'    if (!status) status = cuModuleGetFunction(&kernel, module, "{symbol}");',
                f"    if (!status) status = cuLaunchKernel(kernel, {grid}, arguments, NULL);",
                "}",
            ]

    def compile(self) -> bytes:
        kernels = {symbol: spec for spec, symbol in self._kernels.items()}
        text = generate(kernels, self.target, self._globals)
        return compiler.emit_assembly(text, self.target).encode()
