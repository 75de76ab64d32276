from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar, final

import numpy as np

from ._array.array import Array
from ._cuda.device import Device
from ._dtypes import DType, NDArray
from ._interop.buffer import Snapshots
from ._layout import Layout
from ._program.arrays import Kind

_T = TypeVar("_T")
_N = TypeVar("_N", bound=float)

MAX_THREADS: int
READ_ONLY: int
SCALAR: int  # an element or a computed 0-d result, which behaves as NumPy's scalars do
ZEROED: int  # only for `new`
DEVICE: int  # these bits hold 0 for the host, and otherwise FIRST_GPU times a GPU's number from 1
FIRST_GPU: int

# Memory

@final
class Memory:
    """A range of bytes that keeps its owner alive. It exports itself as a flat buffer."""

    address: int
    nbytes: int
    readonly: bool
    owner: object  # None unless the bytes belong to another object
    def __buffer__(self, flags: int, /) -> memoryview: ...

def borrow(exporter: object, /) -> Memory:
    """The bytes of a strided buffer, from its lowest address to its highest."""

def owned_by(owner: object, address: int, nbytes: int, /) -> Memory:
    """Writable bytes that live as long as `owner` does. Checks nothing."""

def pooled_bytes() -> int:
    """How much freed memory is being kept for reuse."""

# Arrays

@final
class ArrayType:
    """A layout that starts at its lowest byte, and a dtype. It is interned, so is compared by
    identity. One whose words have symbols is not, and only the verbs of a recording take it.
    """

    kind: Kind
    layout: Layout
    dtype: DType
    shape: tuple[int, ...]
    size: int
    nbytes: int  # of the span
    first: int  # the byte at which the first element lies, if it is strided
    strided: bool  # whether an ndarray can show it
    def __new__(cls, kind: Kind, words: tuple[int, ...], layout: Layout = ..., /) -> ArrayType: ...

class ArrayBase:
    """The struct behind an Array. Indexing looks up what `_transition(key)` said before, and leaves
    other keys to `_get(key)` and `_set(key, value)`. It assigns with `view._assign(value)`. A
    buffer that is not plainly strided comes from `_buffer_for(flags)`.
    """

    __slots__ = ()
    _type: ArrayType
    _flags: int
    _owner: Any  # of the bytes; on a GPU, an Allocation
    _native: Any
    _snapshots: Snapshots

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> DType: ...
    @property
    def layout(self) -> Layout: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def _address(self) -> int: ...
    @property
    def _memory(self) -> Memory:
        """Just the span. This, `_ndarray` and the buffer show the values, so spoil a recording.

        They refuse an array on a GPU, and so does every function here that touches the bytes.
        """
    def _ndarray(self) -> NDArray: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Array: ...
    def __setitem__(self, key: Any, value: Any, /) -> None: ...

def array_subclass(bases: tuple[type, ...], /) -> Any:
    """An empty subclass of ArrayBase, of which the core makes its instances from now on."""

def new(type: ArrayType, flags: int, /) -> Array:
    """Its memory is aligned to 64 bytes. A GPU that the flags name must be in `gpus`."""

def scalar(number: Any, type: ArrayType, flags: int, /) -> Array:
    """NumPy converts the number, and refuses an integer that does not fit."""

def view(base: Array | Memory | NDArray, start: int, type: ArrayType, flags: int, /) -> Array:
    """It checks that the bytes lie within `base`, unless that is an ndarray."""

def ndarray(array: Array, start: int, type: ArrayType, /) -> NDArray: ...
def distance(a: Array, b: Array, /) -> int | None:
    """How many bytes after `b` the span of `a` starts; None if they do not overlap."""

def alignment_offset(unit: int, /, *arrays: Array) -> int:
    """The union of their addresses' bits below a power of two."""

# Recording and replay: see docs/architecture.md

static_classes: set[type]  # their instances never change, and join a signature by identity
composite_classes: set[type]  # their instances join it as their slot `_parts` does
tensor_classes: set[type]  # PyTorch's: on a GPU, their instances join it as ndarrays do

trusted_packages: set[str]

def is_foreign(traceback: TracebackType | None, /) -> bool:
    """Whether it has a frame outside the trusted packages."""

def show_as_getter(function: Callable[..., Any], /) -> None:
    """Makes it `Replayed.__get__` for those who look. Python itself still binds methods in C."""

def has_signature(*args: Any) -> bool:
    """Whether a call with these arguments can be recorded."""

@final
class Replayed:
    """Bit n of `numbers` makes the numbers in argument n operands; -1 does that for all. So do
    `number_names` for keywords.
    """

    _function: Callable[..., Any]
    _numbers: int
    _number_names: frozenset[str]
    __name__: str

    def __new__(
        cls,
        function: Callable[..., Any],
        numbers: int,
        number_names: frozenset[str],
        has_classes: bool = ...,
        /,
    ) -> Replayed: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

class tape:
    """The verbs of a recording. They are reached through `_program/recording.py` alone."""

    @staticmethod
    def derive(function: Callable[..., _T], /, *args: Any) -> _T:
        """A call that every replay repeats. A result that is no new Array comes in a box."""

    @staticmethod
    def conclude(function: Callable[..., _T], /, *args: Any) -> _T:
        """`derive`, for a last step whose result can be anything."""

    @staticmethod
    def observe(function: Callable[..., _T], /, *args: Any) -> _T:
        """A guard: a replay goes on only if the call gives the same object, int or float."""

    @staticmethod
    def unrecorded(function: Callable[..., _T], /, *args: Any) -> _T:
        """A call that a replay does without, since the signature decides its result."""

    @staticmethod
    def constant(value: _T, /) -> _T:
        """The tape keeps it alive. An array may then be an operand, though it is no argument."""

    @staticmethod
    def commit() -> None:
        """What follows has effects, so the call cannot start again, and no guard may come."""

    @staticmethod
    def spoil() -> None:
        """No tape is stored. If there are boxes, it raises, and the call starts again without."""

    @staticmethod
    def recording() -> bool: ...

def apply(function: Callable[..., _T], args: tuple[Any, ...], kwargs: dict[str, Any], /) -> _T: ...
def pause_replay(paused: bool, /) -> None:
    """For all threads. Pauses nest."""

def forget() -> None:
    """Drops every tape, path and transition, those too that other threads are recording."""

def tape_bytes() -> int:
    """What the tapes and transitions keep alive."""

# Shape classes: see docs/architecture.md

@final
class Family:
    """A pure function of numbers, slices, array types and tuples of them, which gives the same.
    It is traced for each class of arguments. Other objects in its results are constants.
    """

    def __new__(cls, function: Callable[..., Any], is_for_export: bool = ..., /) -> Family: ...
    def __len__(self) -> int: ...
    def __getitem__(self, number: int, /) -> tuple[bytes, list[object]]:
        """A path: its instructions, as in csrc/trace.h, and the objects that they name."""

    def __call__(self, *args: Any) -> Any: ...

OPERATIONS: str  # the names of the instructions, with commas between

def node_of(symbol: object, /) -> int:
    """The instruction that gives it."""

def computed(function: Callable[..., _T], /, *args: Any) -> _T:
    """A call that a path makes for each new shape, on plain numbers. The numbers in its result are
    symbols again. Other objects can only be passed on.
    """

def minimum(first: _N, /, *others: _N) -> _N: ...
def maximum(first: _N, /, *others: _N) -> _N: ...
def gcd(first: int, second: int = ..., /, *others: int) -> int: ...
def as_index(value: Any, /) -> int:
    """`operator.index`, which leaves a symbol as it is."""

def fixed(value: _T, /) -> _T:
    """With plain numbers for its symbols. The class then has only shapes that give just these."""

def peek(value: _T, /) -> _T:
    """The same without a guard, for what no result depends on."""

def is_symbolic(value: object, /) -> bool:
    """Whether it has a symbol. Only tuples, lists, dicts, slices and array types are searched."""

def is_tracing() -> bool:
    """In any thread."""

def hashing(by_identity: bool, function: Callable[..., _T], /, *args: Any) -> _T:
    """A call during which symbols hash by their identity, or else refuse to."""

def path_bytes() -> int: ...
def watch_traces(at_once: bool, listener: Callable[[str, Any], None] | None, /) -> None:
    """For tests. `at_once` traces a function's first shape too. The listener is told when a symbol
    is "fixed" and why a trace fails, with the error if there is one.
    """

# Running code

def packed_words(*parts: Any) -> bytes:
    """Integers as int64, and bytes as they are, also within tuples. It takes symbols."""

def offsets(count: int, last: int, columns: int, loops: tuple[tuple[int, ...], ...], /) -> bytes:
    """A table of int64: where each step of these loops lies, up to step `last`, which then repeats.
    A loop is its extent and a stride for each column. The innermost comes first.
    """

def execute(
    code: bytes, threads: int, refuse: Callable[[int, bytes], None] | None, /, *arrays: Array
) -> None:
    """Runs the launches of launch.c, after checking that their places lie in the arrays. Those for
    a GPU are only queued, and `refuse` then says only whether they have checks.
    """

def on_team(team: int, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    """Calls the function, whose launches run on this thread's OpenMP team and not on the pool.

    `team` is the address of a Team of workers.h. Without its `GOMP_parallel`, in a forked child
    and on Windows, they run on the pool.
    """

def inner_loop(ufunc: np.ufunc | None, number: int, length: int, /, *operands: Any) -> None:
    """Runs a ufunc's loop of that number, or without one `memmove`. Each operand is an array, a
    start in bytes, a type and a step in bytes. The destination is last.
    """

def load_code(code: bytes | bytearray, /) -> tuple[int, object]:
    """The address of an executable copy, and an object with which that is unloaded."""

def symbol(name: str, /) -> int:
    """The address of a function of the C library, or 0."""

def cpu_identity() -> bytes:
    """Equal only for CPUs that run the same code; empty if the system does not tell."""

# GPUs: see _cuda/device.py

DRIVER_FUNCTIONS: str  # those that the core calls, with commas between
RAISE_FLAG: int  # the address of a C function that sets the byte to which it is given a pointer
gpus: dict[int, Device]

def use_driver(addresses: bytes, chosen: Callable[[], dict[int | None, int]], /) -> None:
    """Takes those functions, and one that gives the streams which `nl.cuda.stream` has chosen."""

class DeviceBase:
    """The core calls its subclass's `allocate`, `acquire`, `captured`, `retire`, `fail`, and
    `collect` if it `has_retired`, and `raise_failure` if the word at `failure` is not 0.
    """

    ordinal: int
    context: int
    pool: int  # or 0
    failure: int
    events: dict[int, int]  # by stream
    has_retired: bool
    def stream(self) -> int:
        """The handle of the current one."""

@final
class Allocation:
    """A GPU's memory: its pool's, or else that of `owner`. When it is dropped it is retired,
    unless it `is_plain`: then all work on it is on its one stream, in whose order it is freed.
    """

    device: Device
    address: int
    owner: object
    streams: tuple[int, ...]
    has_escaped: bool  # whether it may be in use on any stream, and so is not plain
    is_plain: bool
    def __new__(
        cls, device: Device, address: int, nbytes: int, owner: object, streams: tuple[int, ...], /
    ) -> Allocation: ...

def on_gpu(owner: object, address: int, type: ArrayType, flags: int, is_plain: bool, /) -> Array:
    """Another library's memory, which is ready on the current stream. Checks nothing."""

# DLPack

def to_capsule(array: Array, description: bytes, flags: int, /) -> object:
    """A DLPack capsule that keeps the memory alive: a legacy one if `flags` is negative.

    A description is int64 words: the device's type and number, the dtype's code, bits and lanes,
    the byte in the span of the first element, then the shape and the strides.
    """

def from_capsule(capsule: object, legacy_is_readonly: bool, /) -> tuple[Memory, bytes]:
    """Consumes a DLPack capsule. The memory is sound only if the description is."""

def stop_deleters() -> None:
    """To be called at exit: from then on, releasing a capsule's tensor does not touch Python."""
