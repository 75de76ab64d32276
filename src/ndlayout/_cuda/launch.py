"""The CUDA back end: plans a pass once, then launches its kernels."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from .._core import DEVICE
from .._expr import Expr
from .._layout import Layout
from .._llvm import kernel_cache
from .._llvm.guard import guarded
from .._llvm.target import Target
from .._lower.launches import Launch, Launches, Site
from .._lower.stage import PHASES
from . import plan
from .driver import Allocation, Device, Kernel
from .plan import PHASES_WORD, Plan, target_of
from .spec import SYMBOL, VECTOR_BYTES, KernelSpec


class _Loaded(NamedTuple):
    launch: plan.Launch
    kernel: Kernel
    tables: Allocation | None


class Compiled:
    """An operand that is not on the device has at most eight bytes, and is passed by value."""

    def __init__(self, outputs: tuple[Expr, ...], layouts: Sequence[Layout], device: Device):
        self.plan, self.device = Plan(outputs, layouts), device
        self.loaded: dict[tuple[int | None, ...], list[_Loaded]] = {}

    def launches(self, site: Site) -> Launches:
        launch = Launch(self._start, (self._at(site),), range(site.count))
        return Launches([launch])

    def explain(self, site: Site) -> tuple[str, Sequence[str]]:
        lines = []
        for (title, _, schedule), _, _ in self._at(site):
            lines += [f"{title}, on {self.device}", *(f"  {line}" for line in schedule.describe())]
        return "cuda", lines

    def _at(self, site: Site) -> list[_Loaded]:
        alignments = tuple(
            math.gcd(VECTOR_BYTES, site.alignment_offset(number, VECTOR_BYTES))
            if site.is_on_gpu(number)
            else None
            for number in range(site.count)
        )
        if alignments not in self.loaded:
            self.loaded[alignments] = guarded(self._load, alignments)
        return self.loaded[alignments]

    def _load(self, alignments: Sequence[int | None]) -> list[_Loaded]:
        device, loaded = self.device, []
        target, load = target_of(device.architecture), partial(Kernel, device, SYMBOL)
        for launch in self.plan.launches(alignments):
            spec, tables = launch.schedule.spec, launch.schedule.tables
            kernel = kernel_cache.obtain(spec, target, _compile, load, device)
            loaded.append(_Loaded(launch, kernel, device.holding(tables) if tables else None))
        return loaded

    def _start(self, loaded: Sequence[_Loaded], *views: Any) -> None:
        operands = {PHASES: PHASES_WORD}
        for number, (array, start) in enumerate(zip(views[::3], views[1::3])):
            if array._flags & DEVICE:
                operands[number] = array._address + start
            else:
                operands[number] = int.from_bytes(array._memory, "little") >> 8 * start
        with self.device:
            for (_, numbers, schedule), kernel, tables in loaded:
                words = schedule.operand_words([operands[number] for number in numbers])
                words += [tables.address if tables else 0, *schedule.words]
                kernel.launch(schedule.blocks, schedule.spec.threads, words)


def _compile(spec: KernelSpec, target: Target) -> bytes:
    from .._llvm import compiler  # loads LLVM
    from .kernel import generate

    return compiler.emit_assembly(generate({SYMBOL: spec}, target), target).encode()
