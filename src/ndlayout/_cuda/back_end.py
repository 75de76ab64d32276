"""The CUDA back end: from passes to launches of kernels, and starting those through the driver."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core import DEVICE
from .._llvm import kernel_cache
from .._llvm.guard import guarded
from .._llvm.target import Target
from .._lower.launches import PHASE_TABLE, Entry, Launch, Step
from .driver import Allocation, Kernel
from .plan import PHASES_WORD, launches_of, target_of
from .schedule import Schedule
from .spec import SYMBOL, KernelSpec

_Loaded = dict[int, tuple[Kernel, Allocation | None]]  # by a schedule's identity


class Cuda(NamedTuple):
    """An operand that is not on the device has at most eight bytes, and is passed by value."""

    device: Any = None  # a Device, unless the launches are only to be exported

    @property
    def name(self) -> str:
        return "cuda"

    def launches(self, steps: Sequence[Step], slabs: tuple[int, ...]) -> list[Launch]:
        return launches_of(*steps)

    def load(self, launches: Sequence[Launch], homes: Sequence[int]) -> Entry:
        dispatches = (each for launch in launches for each in launch.dispatches)
        loaded = {id(c): guarded(self._load, c) for each in dispatches for c in each.calls}
        return partial(self._execute, launches, homes, loaded), None

    def describe(self, launch: Launch, threads: int) -> str:
        return f"on {self.device}"

    def _load(self, schedule: Schedule) -> tuple[Kernel, Allocation | None]:
        device, tables = self.device, schedule.tables
        target, load = target_of(device.architecture), partial(Kernel, device, SYMBOL)
        kernel = kernel_cache.obtain(schedule.spec, target, _compile, load, device)
        return kernel, device.holding(tables) if tables else None

    def _execute(
        self,
        launches: Sequence[Launch],
        homes: Sequence[int],
        loaded: _Loaded,
        _code: None,
        _threads: int,
        refuse: Callable[[int, bytes], None],
        *given: Any,
    ) -> None:
        arrays, checks = dict(zip(homes, given)), 0

        def word(home: int, start: int) -> int:
            if home == PHASE_TABLE:
                return PHASES_WORD
            if arrays[home]._flags & DEVICE:
                return int(arrays[home]._address + start)
            return int.from_bytes(arrays[home]._memory, "little") >> 8 * start

        for launch in launches:
            with self.device:
                for _, _, places, schedules in launch.dispatches:
                    operands = [word(place.home, place.start) for place in places]
                    for schedule in schedules:
                        kernel, tables = loaded[id(schedule)]
                        words = [*schedule.operand_words(operands), tables.address if tables else 0]
                        kernel.launch(
                            schedule.blocks, schedule.spec.threads, [*words, *schedule.words]
                        )
            for place in launch.checks:
                fault = np.empty(place.nbytes, np.uint8)
                self.device.read([(fault.ctypes.data, word(place.home, place.start), place.nbytes)])
                refuse(checks, fault.tobytes())
                checks += 1


def _compile(spec: KernelSpec, target: Target) -> bytes:
    from .._llvm import compiler  # loads LLVM
    from .kernel import generate

    return compiler.emit_assembly(generate({SYMBOL: spec}, target), target).encode()
