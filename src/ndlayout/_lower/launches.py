"""What a back end is given of a Program, and the plain data that it answers with."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from .._expr import Expr
from .._layout import Layout
from .stage import PHASE_BYTES, PHASES, SCRATCH, Stage

# Homes besides a Program's slots: each thread's own memory, the temporaries, and PHASE_BYTES.
LOCAL, WORKSPACE, PHASE_TABLE = -1, -2, -3
BURST = 256  # chunks of the usual size, which take well under a second


class Place(NamedTuple):
    """Some bytes of a home."""

    home: int
    start: int
    nbytes: int
    steps: tuple[int, ...] = ()  # by which each loop over slabs moves it, the slowest first
    # How far into a cache line its home starts. None if that is not known, if other arrays overlap
    # it, or if it is a number that a GPU gets by value.
    alignment: int | None = None
    slot: int | None = None

    def __str__(self) -> str:
        names = {LOCAL: "local", WORKSPACE: "workspace", PHASE_TABLE: "phases"}
        text = f"{names.get(self.home, f's{self.home}')}[{self.start}:{self.start + self.nbytes}]"
        return f"{text} by {self.steps}" if any(self.steps) else text


class Step(NamedTuple):
    """A pass, with the places of its operands."""

    number: int  # among the Program's passes
    outputs: tuple[Expr, ...]
    layouts: tuple[Layout, ...]
    places: tuple[Place, ...]
    scratch: Place  # where it may take as many bytes as it needs

    def places_of(self, stage: Stage, scratch_bytes: int = 0) -> tuple[Place, ...]:
        added = {
            SCRATCH: self.scratch._replace(nbytes=scratch_bytes),
            PHASES: Place(PHASE_TABLE, 0, len(PHASE_BYTES)),
        }
        return tuple([self.places[n] if n >= 0 else added[n] for n in stage.operands])


class Call(Protocol):
    """A kernel with its parameters, in the back end's own terms."""

    def describe(self) -> list[str]: ...


class Dispatch(NamedTuple):
    """The calls of one stage, which have the same operands."""

    step: int
    title: str
    places: tuple[Place, ...]
    calls: Sequence[Any]  # each a Call


class Launch(NamedTuple):
    """Work that starts when the launch before it has ended."""

    dispatches: Sequence[Dispatch]  # several take turns on each slab
    chunks: int = 1  # into which threads may split it
    most_threads: int = 1
    slabs: tuple[int, ...] = ()  # the counts of the loops over them, the slowest first
    local_bytes: int = 0
    checks: tuple[Place, ...] = ()  # the call fails unless these hold only zeros afterwards
    inner_checks: tuple[Any, ...] = ()  # what its "unless" nodes stand for, by their numbers
    burst: int = BURST  # the chunks of each thread, after which Ctrl-C may stop it


Refuse = Callable[[int, bytes], None]  # raises, given a failed check's number and its bytes
# A function and its first argument. Then come the thread limit, a Refuse and each home's array.
Entry = tuple[Callable[..., Any], Any]


class BackEnd(Protocol):
    @property
    def name(self) -> str:
        """Of the engine."""

    def launches(self, steps: Sequence[Step], slabs: tuple[int, ...]) -> list[Launch]:
        """For one pass, or for several that take turns on these slabs. It may raise NoKernel."""

    def load(
        self, launches: Sequence[Launch], homes: Sequence[int], refuse: Refuse | None
    ) -> Entry: ...

    def describe(self, launch: Launch, threads: int) -> str:
        """Where it runs."""
