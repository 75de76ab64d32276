"""The CUDA back end: from passes to launches of kernels, and to the words that queue them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _core
from .._core import FIRST_GPU
from .._dtypes import NDArray
from .._llvm import kernel_cache
from .._llvm.guard import guarded
from .._llvm.target import Target
from .._lower.launches import Dispatch, Entry, Launch, Place, Refuse, Step
from .._lower.words import Linked, link
from .counters import Ramp, ramp_of
from .plan import launches_of, target_of
from .spec import SYMBOL, Checks, Schedule, Spec

if TYPE_CHECKING:
    from .device import Device


class _Code(bytes):
    """An Executable's words. It holds the kernels and tables whose addresses they have."""

    held: list[object]


class Cuda(NamedTuple):
    """An operand that is not on the device has at most eight bytes, and is passed by value."""

    device: Any = None  # a Device, unless the launches are only to be exported
    outs: frozenset[int] = frozenset()  # the slots that a failed check must leave as they are
    ramps: Mapping[int, Ramp] = {}  # by slot

    @classmethod
    def of(cls, device: Any, outs: frozenset[int], constants: Mapping[int, NDArray]) -> "Cuda":
        ramps = {slot: ramp for slot, table in constants.items() if (ramp := ramp_of(table))}
        return cls(device, outs, ramps)

    @property
    def name(self) -> str:
        return "cuda"

    def launches(self, steps: Sequence[Step], slabs: tuple[int, ...]) -> list[Launch]:
        return launches_of(steps, self.ramps)

    def load(
        self, launches: Sequence[Launch], homes: Sequence[int], refuse: Refuse | None
    ) -> Entry:
        held: list[object] = [refuse]
        if refuse:
            launches = self._reporting(launches, self.device.failures.register(refuse))
        linked = partial(guarded, _linked, self.device, held)
        code = _Code(link(launches, homes, linked, (self.device.ordinal + 1) * FIRST_GPU))
        code.held = held
        return _core.execute, code

    def describe(self, launch: Launch, threads: int) -> str:
        return f"on {self.device}"

    def _reporting(self, launches: Sequence[Launch], serial: int) -> list[Launch]:
        """The host does not wait for a check, so its kernel reports, and later ones heed it."""
        result, earlier = [], list[Place]()
        for launch in launches:
            ((step, title, places, schedules),) = launch.dispatches
            written = places[: len(schedules[0].spec.outputs)] if schedules else ()
            vetoes = earlier if any(place.slot in self.outs for place in written) else []
            reports = tuple(map(written.index, launch.checks))
            first = serial if reports or launch.inner_checks else 0
            serial += len(launch.inner_checks) + len(reports)
            checks = Checks(len(launch.inner_checks), reports, tuple(it.nbytes for it in vetoes))
            calls = [
                s._replace(spec=s.spec._replace(checks=checks), check=first) for s in schedules
            ]
            result.append(Launch([Dispatch(step, title, (*places, *vetoes), calls)]))
            earlier = [*earlier, *launch.checks]
        return result


def _linked(device: "Device", held: list[object], schedule: Schedule) -> Linked:
    from .device import Kernel

    spec, target = schedule.spec, target_of(device.architecture)
    kernel = kernel_cache.obtain(spec, target, _compile, partial(Kernel, device, SYMBOL), device)
    tables = device.constant(schedule.tables) if schedule.tables else None
    held += kernel, tables
    starts = *schedule.starts, *[0] * len(spec.checks.vetoes)
    addresses = tables.address if tables else 0, device.failures.address
    words = spec.threads, len(starts), len(spec.outputs), *starts, *addresses, schedule.check
    return Linked(
        kernel.function, schedule.blocks, len(words + schedule.words), words + schedule.words
    )


def _compile(spec: Spec, target: Target) -> bytes:
    from .._llvm import compiler  # loads LLVM
    from .module import generate

    return compiler.emit_assembly(generate({SYMBOL: spec}, target), target).encode()
