from typing import final

MAX_THREADS: int

@final
class Memory:
    """A range of bytes that keeps its owner alive. It exports itself as a flat buffer."""

    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def readonly(self) -> bool: ...
    def part(self, start: int, nbytes: int, readonly: bool = False, /) -> Memory:
        """A sub-range. It is read-only if this is, or if asked."""
    def overlaps(self, other: Memory, /) -> bool: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def allocate(nbytes: int, zeroed: bool = False, /) -> Memory:
    """New memory, aligned to 64 bytes."""

def borrow(exporter: object, /) -> Memory:
    """The bytes of a strided buffer, from its lowest address to its highest."""

def pooled_bytes() -> int:
    """How much freed memory is being kept for reuse."""

def launch(program: bytes, chunks: int, threads: int, /, *operands: Memory) -> None:
    """Runs a program of kernels (see `Program` in module.c) without the GIL. Checks nothing."""

def getenv(name: bytes, /) -> str:
    """A variable's value or "". Unlike `os.environ`, it is cheap enough for every call."""
