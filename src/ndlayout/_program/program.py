"""A Program is plain data: slots of memory, and passes that run expressions over views of them."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar, final

from .. import _caches
from .._core import ArrayType, hashing
from .._dtypes import DType, NDArray
from .._expr import Expr, assignments, cast, load
from .._layout import Layout
from .._layout.derived import padding_of
from .._layout.layout import describe
from .._symbols import peek
from .arrays import NO_AXES, array_type, from_bytes, placed
from .recording import unrecorded
from .replay import static

_T = TypeVar("_T")
_PASS_BYTES = 1024  # about what a pass and its views take
Role: TypeAlias = Literal["argument", "scalar", "constant", "temporary", "local", "result", "out"]


class Slot(NamedTuple):
    """Memory that a call is given or makes.

    `value` is the position among the inputs of an "argument" or a "scalar", the position among the
    destinations of an "out", the array or Formula of a "constant", and the flags of what the call
    makes. A "local" is a temporary of one slab, of which each thread has its own.
    """

    role: Role
    type: ArrayType
    value: Any = 0


class Formula(NamedTuple):
    """The call that gives a constant which depends on symbols."""

    function: Callable[..., NDArray]
    args: tuple[Any, ...]

    def __hash__(self) -> int:
        return hashing(True, hash, self.args)


class View(NamedTuple):
    slot: int
    start: int  # in bytes
    type: ArrayType
    steps: tuple[int, ...] = ()  # the bytes by which each loop of its pass's `rows` moves it


class Refusal(NamedTuple):
    """What is raised if a check finds a value that is not 0."""

    error: type[Exception]
    message: str  # to be formatted with that value, and then the details
    details: tuple[object, ...] = ()

    def __hash__(self) -> int:
        return hash(self.message)  # the details may be symbols

    def text(self, value: object) -> str:
        return self.message.format(value, *self.details)


class Rows(NamedTuple):
    """Outer loops that neighbouring passes share: all of them do one slab, then the next."""

    number: int  # tells it from its neighbours
    counts: tuple[int, ...]  # from the slowest


class Pass(NamedTuple):
    """Writes each output, and zeros for the padding, to its destination.

    The destinations are the first views. They have one shape, to which the sources broadcast. If
    the outputs contain reductions, these run along the axes where only the destinations have
    extent 1. A source that is gathered from is flat, and of any length. Under `rows`, the views
    are those of the first slab.
    """

    outputs: tuple[Expr, ...]
    views: tuple[View, ...]
    refusals: tuple[tuple[int, Refusal], ...] = ()  # each with the number of its view
    remark: str | None = None
    rows: Rows | None = None


@final
@static
class Program:
    """It is never changed, and is compared by identity."""

    __slots__ = ("passes", "results", "slots")

    def __init__(self, slots: Sequence[Slot], passes: Sequence[Pass], results: Sequence[int]):
        self.slots, self.passes, self.results = tuple(slots), tuple(passes), tuple(results)
        constants = sum([slot.type.nbytes for slot in slots if slot.role == "constant"])
        _caches.charge(peek(constants) + _PASS_BYTES * len(passes))

    def __repr__(self) -> str:
        def named(view: View) -> str:
            whole = view.type is self.slots[view.slot].type
            return f"s{view.slot}" + ("" if whole else f"[+{view.start}: {spelt(view.type)}]")

        lines = []
        for number, (role, type, value) in enumerate(self.slots):
            position = f" {value}" if role in ("argument", "scalar", "out") else ""
            lines.append(f"s{number} = {role}{position}: {spelt(type)}")
        for outputs, views, refusals, _, rows in self.passes:
            names = list(map(named, views))
            sides = f"{', '.join(names[len(outputs) :])} -> {', '.join(names[: len(outputs)])}"
            lines.append(f"pass {sides}" + (f", in {rows.counts} slabs" if rows else ""))
            lines += [f"  {line}" for line in assignments(outputs)]
            lines += [f"  refuse if {names[number]}" for number, _ in refusals]
        return "\n".join([*lines, f"return {', '.join(f's{slot}' for slot in self.results)}"])


def spelt(type: ArrayType) -> str:
    return f"{type.dtype} {describe(type.layout)} {type.shape}"


@_caches.budgeted(4096)
def cached(build: Callable[..., _T], *key: Any) -> _T:
    """The one cache: for the steps of traces, for Programs, and for who runs a pass."""
    return unrecorded(build, *key)


def cached_for_layouts(build: Callable[..., _T], *key: Any) -> _T:
    """For a key with the user's `layout=`. Equal layouts can differ in name and alignments."""
    entries = [entry for part in key for entry in (part if type(part) is tuple else [part])]
    if Layout not in map(type, entries):
        return cached(build, *key)
    identities = tuple([id(entry) for entry in entries if type(entry) is Layout])
    return cached(_ignoring, identities, build, *key)  # type: ignore[no-any-return]


def _ignoring(identities: object, build: Callable[..., _T], *key: Any) -> _T:
    return build(*key)


class Builder:
    def __init__(self, slots: Sequence[Slot] = ()) -> None:
        self.slots = list(slots)
        self.passes: list[Pass] = []

    def slot(self, role: Role, type: ArrayType, value: Any = 0) -> View:
        if role in ("result", "out"):
            check_distinct(type.layout)
        self.slots.append(Slot(role, type, value))
        return View(len(self.slots) - 1, 0, type)

    def copy(self, destination: View, source: View, remark: str | None = None) -> None:
        outputs = _conversion(source.type.dtype, destination.type.dtype)
        self.passes.append(Pass(outputs, (destination, source), remark=remark))

    def zero_padding(self, whole: View, axis: int) -> None:
        """For an array that is written in slices, none of which owns the padding of that axis."""
        if whole.type.layout._padded > whole.type.size and (
            padding := padding_of(whole.type.layout, axis)
        ):
            type = array_type(NO_AXES, whole.type.dtype)
            zero = self.slot("constant", type, from_bytes(bytes(type.nbytes), type))
            self.copy(part(whole, padding), zero)

    def inline(
        self, program: Program, inputs: Sequence[View], out: View, reused: dict[object, View] | None
    ) -> None:
        """Adds the passes of a Program whose arguments and one destination are these views.

        With `reused`, Programs that are alike take turns in their temporaries.
        """

        def home_of(number: int, slot: Slot) -> View:
            if slot.role in ("out", "argument"):
                return out if slot.role == "out" else inputs[slot.value]
            if slot.role == "temporary" and reused is not None:
                key = number, slot  # a type counts by its identity
                return reused.get(key) or reused.setdefault(key, self.slot(*slot))
            return self.slot(*slot)

        homes = [home_of(*pair) for pair in enumerate(program.slots)]

        def moved(view: View) -> View:
            home = homes[view.slot]
            if view.type is program.slots[view.slot].type:
                return home
            return View(home.slot, home.start + view.start, view.type)

        self.passes += [p._replace(views=tuple(map(moved, p.views))) for p in program.passes]

    def finish(self, *results: View) -> Program:
        return Program(self.slots, self.passes, [result.slot for result in results])


def part(whole: View, layout: Layout) -> View:
    """`layout` is a view of the whole's."""
    start, type = placed(layout, whole.type.dtype)
    return View(whole.slot, whole.start + start, type)


@lru_cache(maxsize=512)
def _conversion(source: DType, to: DType) -> tuple[Expr]:
    return (cast(load(0, source), to),)


def check_distinct(layout: Layout) -> None:
    if layout.overlaps_itself:
        raise ValueError(
            f"the destination {layout!r} overlaps itself, so some writes would be lost; "
            "use a layout that gives each element its own place"
        )
