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
from .._symbols import computed
from .calls import Call, Code
from .counters import Ramp, ramp_of
from .plan import launches_of, target_of
from .spec import SYMBOL, Checks, Spec

if TYPE_CHECKING:
    from .device import Device


class _Words(bytes):
    """An Executable's. It holds the kernels and tables whose addresses it has."""

    held: tuple[object, ...]

    def __new__(cls, words: bytes, *held: object) -> "_Words":
        self = super().__new__(cls, words)
        self.held = held
        return self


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
        if refuse is not None:
            launches = self._reporting(launches, computed(self.device.failures.register, refuse))
        linked = partial(_linked, self.device, held)
        words = link(launches, homes, linked, (self.device.ordinal + 1) * FIRST_GPU)
        return _core.execute, computed(_Words, words, *held)

    def describe(self, launch: Launch, threads: int) -> str:
        return f"on {self.device}"

    def _reporting(self, launches: Sequence[Launch], serial: int) -> list[Launch]:
        """The host does not wait for a check, so its kernel reports, and later ones heed it."""
        result, earlier = [], list[Place]()
        for launch in launches:
            ((step, title, places, calls),) = launch.dispatches
            written = places[: calls[0].destinations] if calls else ()
            vetoes = earlier if any(place.slot in self.outs for place in written) else []
            reports = tuple(map(written.index, launch.checks))
            first = serial if reports or launch.inner_checks else 0
            serial += len(launch.inner_checks) + len(reports)
            checks = Checks(len(launch.inner_checks), reports, tuple(v.nbytes for v in vetoes))
            calls = [call._replace(checks=checks, serial=first) for call in calls]
            result.append(Launch([Dispatch(step, title, (*places, *vetoes), calls)]))
            earlier = [*earlier, *launch.checks]
        return result


def _linked(device: "Device", held: list[object], call: Call) -> Linked:
    load = partial(guarded, _loaded, device, call.checks)
    function, threads, tables, kept = computed(load, call.code)
    held.append(kept)
    starts = *call.starts, *[0] * len(call.checks.vetoes)
    head = (
        threads,
        len(starts),
        call.destinations,
        *starts,
        tables,
        device.failures.address,
        call.serial,
    )
    return Linked(function, call.blocks, len(head) + call.length, (head, call.words))


def _loaded(device: "Device", checks: Checks, code: Code) -> tuple[int, int, int, object]:
    """The kernel's handle and threads, the address of its tables, and what keeps both."""
    from .device import Kernel

    spec, target = code.spec._replace(checks=checks), target_of(device.architecture)
    kernel = kernel_cache.obtain(spec, target, _compile, partial(Kernel, device, SYMBOL), device)
    if not code.tables:
        return kernel.function, spec.threads, 0, kernel
    tables = device.constant(code.tables)
    return kernel.function, spec.threads, tables.address, frozenset([kernel, tables])


def _compile(spec: Spec, target: Target) -> bytes:
    from .._llvm import compiler  # loads LLVM
    from .module import generate

    return compiler.emit_assembly(generate({SYMBOL: spec}, target), target).encode()
