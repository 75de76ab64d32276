from collections.abc import Callable
from typing import Any, TypeVar, final

import numpy as np

from ._array.array import Array
from ._dtypes import DType, NDArray
from ._interop.buffer import Snapshots
from ._layout import Layout

_T = TypeVar("_T")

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
    """A layout that starts at its lowest byte, and a dtype. It is compared by identity."""

    layout: Layout
    dtype: DType
    shape: tuple[int, ...]
    size: int
    nbytes: int  # of the span
    first: int  # the byte at which the first element lies, if it is strided
    strided: bool  # whether an ndarray can show it

    def __new__(
        cls,
        layout: Layout,
        dtype: DType,
        shape: tuple[int, ...],
        byte_strides: tuple[int, ...],
        size: int,
        nbytes: int,
        first: int,
        movable_axes: int,
        strided: bool,
        packed: bool,
        buffer_format: bytes | None,
        /,
    ) -> ArrayType: ...

class ArrayBase:
    """The struct behind an Array. Indexing looks up what `_transition(key)` said before, and leaves
    other keys to `_get(key)` and `_set(key, value)`. It assigns with `view._assign(value)`. A
    buffer that is not plainly strided comes from `_buffer_for(flags)`.
    """

    __slots__ = ()
    _type: ArrayType
    _flags: int
    _owner: object  # of the bytes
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
    """Its memory is the host's, and aligned to 64 bytes."""

def scalar(number: Any, type: ArrayType, flags: int, /) -> Array:
    """NumPy converts the number, and refuses an integer that does not fit."""

def view(base: Array | Memory | NDArray, start: int, type: ArrayType, flags: int, /) -> Array:
    """It checks that the bytes lie within `base`, unless that is an ndarray."""

def ndarray(array: Array, start: int, type: ArrayType, /) -> NDArray: ...
def distance(a: Array, b: Array, /) -> int | None:
    """How many bytes after `b` the span of `a` starts; None if they do not overlap."""

def alignment_offset(unit: int, /, *arrays: Array) -> int:
    """The union of their addresses' bits below a power of two."""

def check(refuse: Callable[[Array], None], fault: Array, /) -> None:
    """Calls `refuse`, unless the array is on the host and all its bytes are 0."""

# Recording and replay: see docs/architecture.md

static_classes: set[type]  # their instances never change, and join a signature by identity
composite_classes: set[type]  # their instances join it as their slot `_parts` does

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
        cls, function: Callable[..., Any], numbers: int, number_names: frozenset[str], /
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
    """Drops every tape and transition, those too that other threads are recording."""

def tape_bytes() -> int:
    """What the tapes and transitions keep alive."""

# Running code. Each operand is three arguments: an array, a start in bytes, and a type.

def launch(stage: bytes, threads: int, /, *operands: Any) -> None:
    """Runs a `Stage` of launch.c. It checks only that the operands lie in their arrays."""

def inner_loop(ufunc: np.ufunc | None, number: int, length: int, /, *operands: Any) -> None:
    """Runs a ufunc's loop of that number, or without one `memmove`. Each operand has its step in
    bytes as a fourth argument, and the destination is last.
    """

def load_code(code: bytes | bytearray, /) -> tuple[int, object]:
    """The address of an executable copy, and an object with which that is unloaded."""

def symbol(name: str, /) -> int:
    """The address of a function of the C library, or 0."""

def cpu_identity() -> bytes:
    """Equal only for CPUs that run the same code; empty if the system does not tell."""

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
