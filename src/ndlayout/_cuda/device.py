"""A GPU's memory, and the order of the work on it, where csrc/gpu.c does not suffice.

An Allocation remembers its *streams*: that of its last write, and then those that have read it
since. Another stream first waits for them. Each stream but the legacy one has an event that is
recorded after all our work on it, so none has to exist any longer for that.
"""

import collections
import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, final

from .. import _core
from .._core import Allocation, DeviceBase
from . import DeviceError, driver
from .driver import attempt, beside_captures, call, is_capturing
from .failures import Failures
from .spec import VECTOR_BYTES
from .streams import LEGACY, UNKNOWN

OLDEST, NEWEST = 50, 90  # architectures. A newer GPU's driver compiles the PTX of an older one.
SPARE_SHARE = 16  # the part of its memory that the pool, or what has been dropped, may hold
MOST_RETIRED = 1024

_NON_BLOCKING, _NO_TIMING, _MOVE, _NO_SYNC = 1, 2, 1, 1  # the driver's flags
_lock = threading.RLock()


def device(ordinal: int) -> "Device":
    if ordinal not in _core.gpus:
        with _lock:
            _core.gpus[ordinal] = _core.gpus.get(ordinal) or Device(ordinal)
    return _core.gpus[ordinal]


class _Events(dict[int, int]):
    def __missing__(self, stream: int) -> int:
        return self.setdefault(stream, _new_event())


class _Retired(NamedTuple):
    """What no array refers to any more, but queued work may. `owner` is None for the pool's."""

    address: int
    nbytes: int
    owner: object
    event: int = 0  # that follows all such work


class _Backlog:
    """The collector may run at any time and add to it, so an entry is taken before it is used."""

    def __init__(self, most_bytes: int) -> None:
        self.entries: collections.deque[_Retired] = collections.deque()
        self.nbytes, self.most_bytes = 0, most_bytes

    def add(self, entry: _Retired, first: bool = False) -> None:
        self.nbytes += entry.nbytes
        (self.entries.appendleft if first else self.entries.append)(entry)

    def take(self) -> _Retired | None:
        with suppress(IndexError):
            entry = self.entries.popleft()
            self.nbytes -= entry.nbytes
            return entry
        return None

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= MOST_RETIRED or self.nbytes > self.most_bytes


@final
class Device(DeviceBase):
    """Within `with`, its context is the thread's. Afterwards the thread has its own again."""

    def __init__(self, ordinal: int) -> None:
        if ordinal >= (count := driver.device_count()):
            raise DeviceError(f"there is no cuda:{ordinal}: the driver finds {count} GPUs")
        self.ordinal, self.handle = ordinal, call("cuDeviceGet", ordinal)
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{n}") for n in ("MAJOR", "MINOR"))
        if 10 * major + minor < OLDEST:
            raise DeviceError(
                f"{self} has compute capability {major}.{minor}, "
                f"and kernels need {OLDEST / 10} or more"
            )
        self.architecture = min(10 * major + minor, NEWEST)
        self.context, self.events = int(call("cuDevicePrimaryCtxRetain", self.handle)), _Events()
        # For each graph's capture: a flag that the graph's end raises, and what it refers to.
        self.graphs: dict[int, tuple[ctypes.c_bool, list[object]]] = {}
        with self, beside_captures():
            spare = call("cuDeviceTotalMem", self.handle) // SPARE_SHARE
            # What waits for an event, and what has to wait for all streams, and so does in batches.
            self.fenced, self.quarantine = _Backlog(spare), _Backlog(spare // 4)
            self.uploads, self.releases = (
                int(call("cuStreamCreate", _NON_BLOCKING)) for _ in range(2)
            )
            self.failures = Failures()
            self.failure = self.failures.host_address
            with suppress(DeviceError, MemoryError):  # some systems say that they have pools
                self.pool = self._pool(spare) if self._attribute("MEMORY_POOLS_SUPPORTED") else 0

    def __str__(self) -> str:
        return f"cuda:{self.ordinal}"

    def __enter__(self) -> None:
        call("cuCtxPushCurrent", self.context)

    def __exit__(self, *error: object) -> None:
        attempt("cuCtxPopCurrent")

    def fail(self, function: str, status: int) -> None:
        raise driver.error_of(function, status)

    def raise_failure(self) -> None:
        self.failures.raise_any()

    def _attribute(self, name: str) -> int:
        attribute = getattr(driver.api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", attribute, self.handle))

    def _pool(self, kept_bytes: int) -> int:
        """Our own, so that it can keep some freed memory without changing anyone else's."""
        api = driver.api()
        properties = api.CUmemPoolProps()
        properties.allocType = api.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = api.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        pool = call("cuMemPoolCreate", properties)
        threshold = api.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        call("cuMemPoolSetAttribute", pool, threshold, api.cuuint64_t(kept_bytes))
        return int(pool)

    # Getting memory

    def allocate(self, nbytes: int, stream: int) -> Allocation:
        """It can be used on any stream at once, and so also by a graph."""
        with self, beside_captures():
            memory = self._memory(nbytes, stream)
            if memory is None and not is_capturing(self.stream()):
                self.empty_cache()
                if torch := sys.modules.get("torch"):
                    torch.cuda.empty_cache()
                memory = self._memory(nbytes, stream)
            if memory is None:
                free = call("cuMemGetInfo")
                raise MemoryError(
                    f"cannot allocate {nbytes} bytes on {self}, which has {free} free"
                )
        return memory

    def _memory(self, nbytes: int, stream: int) -> Allocation | None:
        """A pool can be missing, or limited to less than the device has."""
        size = -(-max(nbytes, 1) // VECTOR_BYTES) * VECTOR_BYTES  # as in gpu.c
        with suppress(MemoryError):
            if self.pool:
                address = int(call("cuMemAllocFromPoolAsync", size, self.pool, self.uploads))
                call("cuStreamSynchronize", self.uploads)
                return Allocation(self, address, nbytes, None, (stream,))
        with suppress(MemoryError):
            address = int(call("cuMemAlloc", size))
            owner = Releaser(self, "cuMemFree", address)
            memory = Allocation(self, address, nbytes, owner, (stream,))
            memory.has_escaped = True  # freeing it waits for the device anyway
            return memory
        return None

    def constant(self, data: Any) -> Allocation:
        """A copy of a flat buffer that is only read, on any stream and without a wait."""
        source = _core.borrow(data)
        memory = self.allocate(source.nbytes, self.uploads)
        memory.streams, memory.has_escaped = (), True
        with self, beside_captures():
            call("cuMemcpyHtoDAsync", memory.address, source.address, source.nbytes, self.uploads)
            call("cuStreamSynchronize", self.uploads)
        return memory

    def copy(
        self, memory: Allocation, runs: Sequence[tuple[int, int, int]], to_host: bool = False
    ) -> None:
        """Each run is the address to write, the one to read, and a length. It waits."""
        function = "cuMemcpyDtoHAsync" if to_host else "cuMemcpyHtoDAsync"
        with self, beside_captures():
            if is_capturing(stream := self.stream()):
                raise DeviceError(
                    f"a CUDA graph is being captured, so nothing can be copied between {self} and "
                    "the host; do that before or after, and use only arrays on the GPU in between"
                )
            self.acquire(memory, stream, not to_host)
            for destination, source, nbytes in runs:
                if nbytes:
                    call(function, destination, source, nbytes, stream)
        self.wait()

    def wait(self) -> None:
        """For the current stream."""
        with self, beside_captures():
            call("cuStreamSynchronize", self.stream())
        if self.has_retired or self.graphs:
            self.collect()
        self.raise_failure()

    # Order

    def acquire(self, memory: Allocation, stream: int, writes: bool) -> None:
        """Makes a stream wait for the work that must come before it reads or writes there."""
        streams = memory.streams
        if not streams or streams == (stream,) or (stream in streams and not writes):
            return
        for earlier in streams if writes else streams[:1]:
            self._wait(stream, earlier)
        self._record(stream)
        memory.streams, memory.is_plain = (stream,) if writes else (*memory.streams, stream), False

    def hand_over(self, memory: Allocation, stream: int) -> None:
        """To another library, which starts on that stream, and may go on to any other."""
        self.raise_failure()
        memory.has_escaped = True
        if stream != UNKNOWN and memory.streams != (stream,):
            with self:
                for earlier in () if is_capturing(stream) else memory.streams:
                    self._wait(stream, earlier)

    def order(self, first: int, then: int) -> None:
        """What is queued on `then` from now on waits for what is on `first`. Both must exist."""
        with self:
            if first == then or (
                is_capturing(then) and (first == LEGACY or not is_capturing(first))
            ):
                return  # a graph cannot wait for what is outside it
            event = _new_event()
            try:
                if status := attempt("cuEventRecord", event, first)[0]:
                    raise DeviceError(
                        f"cuEventRecord failed with {status.name}; stream {first:#x} must belong "
                        f"to the primary context of {self}"
                    )
                call("cuStreamWaitEvent", then, event, 0)
            finally:
                call("cuEventDestroy", event)

    def synchronize(self) -> None:
        with self:
            self._drain()
        self.raise_failure()

    def _record(self, stream: int) -> None:
        call("cuEventRecord", self.events[stream], stream)

    def _wait(self, stream: int, earlier: int) -> None:
        if earlier != stream:
            if earlier == LEGACY:
                self._record(LEGACY)
            call("cuStreamWaitEvent", stream, self.events[earlier], 0)

    def captured(self, stream: int, needed: object) -> None:
        """The graph that is being captured keeps it alive, unless it is another library's."""
        if isinstance(needed, Allocation) and not isinstance(needed.owner, Releaser | None):
            return
        status, _, number, graph, *_ = attempt("cuStreamGetCaptureInfo", stream)
        if status or not graph:
            raise DeviceError("the capture of a CUDA graph has failed already")
        if int(number) not in self.graphs:
            self._forget_graphs()
            flag = ctypes.c_bool()
            self.graphs[int(number)] = flag, []
            watcher = call(
                "cuUserObjectCreate", ctypes.addressof(flag), _core.RAISE_FLAG, 1, _NO_SYNC
            )
            call("cuGraphRetainUserObject", graph, watcher, 1, _MOVE)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(flag))  # a graph can outlive Python
        self.graphs[int(number)][1].append(needed)

    # Giving memory back

    def retire(
        self,
        address: int,
        nbytes: int,
        owner: object,
        streams: tuple[int, ...],
        has_escaped: bool,
        is_finalizing: Callable[[], bool] = sys.is_finalizing,
    ) -> None:
        """It never waits."""
        if is_finalizing():
            return
        entry = _Retired(address, nbytes, owner)
        # After a fork or a fault, the context is gone, and all that it held.
        with suppress(DeviceError):
            if not has_escaped:
                with self, beside_captures():
                    if not (LEGACY in streams and is_capturing(LEGACY)):
                        for stream in streams:
                            self._wait(self.releases, stream)
                        self._release([entry], is_counted=owner is not None)
                        return
            self.quarantine.add(entry)
            self.has_retired |= self.quarantine.is_full

    def collect(self) -> None:
        """It waits only if the host is so far ahead that too much has piled up."""
        with self, beside_captures():
            if not is_capturing(self.stream()):
                self._forget_graphs()
                if self.quarantine.is_full:
                    self._end_quarantine(self._follow_everything)
                self._let_go()

    def empty_cache(self) -> None:
        with self:
            self._drain()
            if self.pool:
                call("cuMemPoolTrimTo", self.pool, 0)

    def _release(self, entries: Sequence[_Retired], is_counted: bool = True) -> None:
        """Once `releases` has got this far."""
        for entry in entries:
            if entry.owner is None:
                call("cuMemFreeAsync", entry.address, self.releases)
        if is_counted:
            call("cuEventRecord", event := _new_event(), self.releases)
            self.fenced.add(_Retired(0, sum(entry.nbytes for entry in entries), entries, event))
            self.has_retired = True

    def _let_go(self) -> None:
        while entry := self.fenced.take():
            if attempt("cuEventQuery", entry.event)[0] == driver.NOT_READY:
                if not self.fenced.is_full:
                    self.fenced.add(entry, first=True)
                    break
                call("cuEventSynchronize", entry.event)
            call("cuEventDestroy", entry.event)
        self.has_retired = bool(self.fenced.entries) or self.quarantine.is_full

    def _end_quarantine(self, wait: Callable[[], None]) -> None:
        entries = list(iter(self.quarantine.take, None))
        try:
            wait()
        except BaseException:
            for entry in entries:
                self.quarantine.add(entry)
            raise
        self._release(entries)

    def _follow_everything(self) -> None:
        """Makes `releases` wait for every stream. Before CUDA 12.5, only the host can."""
        try:
            call("cuCtxRecordEvent", self.context, self.events[UNKNOWN])
            call("cuStreamWaitEvent", self.releases, self.events[UNKNOWN], 0)
        except DeviceError:
            call("cuCtxSynchronize")

    def _drain(self) -> None:
        self._forget_graphs()
        self._end_quarantine(partial(call, "cuCtxSynchronize"))
        call("cuStreamSynchronize", self.releases)
        self._let_go()

    def _forget_graphs(self) -> None:
        for number, (has_ended, _) in list(self.graphs.items()):
            if has_ended:
                self.graphs.pop(number, None)


@final
class Releaser:
    """Calls a function of the driver when it is dropped."""

    def __init__(self, device: Device, function: str, handle: Any) -> None:
        self.device, self.function, self.handle = device, function, handle

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with suppress(DeviceError), self.device:
                call(self.function, self.handle)


@final
class Kernel:
    """The driver compiles the PTX, and keeps a cache of its own."""

    def __init__(self, device: Device, symbol: str, ptx: bytes) -> None:
        with device, beside_captures():
            module = call("cuModuleLoadData", ptx + b"\0")
            # It is unloaded as a constant is freed: after all that is queued.
            self.code = Allocation(device, 0, 0, Releaser(device, "cuModuleUnload", module), ())
            self.code.has_escaped = True
            self.function = int(call("cuModuleGetFunction", module, symbol.encode()))


def _new_event() -> int:
    return int(call("cuEventCreate", _NO_TIMING))
