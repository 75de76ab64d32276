"""What a back end asks about one call, and the data that it answers with."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol


class Site(Protocol):
    """The operands of a call, by number. Each answer becomes a guard of the call's tape."""

    @property
    def count(self) -> int: ...

    def is_on_gpu(self, operand: int) -> bool: ...

    def alignment_offset(self, operand: int, unit: int) -> int:
        """How far past a multiple of `unit` bytes it starts."""

    def coincide(self, first: int, second: int) -> bool:
        """Whether they start at one address."""

    def thread_limit(self) -> int: ...


class Launch(NamedTuple):
    """`function(*arguments, ...)`, with an array, a start in bytes and a type for each operand."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    operands: Sequence[int]  # the call's, or SCRATCH or PHASES


class Launches(NamedTuple):
    """To be run in order."""

    launches: Sequence[Launch]
    scratch_bytes: int = 0
    kernels: object = None  # they are unloaded when nothing holds them
