"""An Executable as one object file: its kernels, its constants, and two functions that run it.

NAME takes the parameters, then a count of items if the batch is open, then a workspace if it needs
any. NAME_part has `part` and `parts` before the workspace. Both return 0, or the code of an error.

Parts never wait for each other. So each works out all temporaries for itself, and only the writing
of results is shared. Where even that cannot be, the first part of an item does it all.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._llvm.compiler import emit_object
from .._llvm.ir import Builder
from .._llvm.target import CACHE_LINE, Target, whole_lines
from .._lower.launches import LOCAL, PHASE_TABLE, Dispatch, Launch, Place
from .._lower.stage import PHASE_BYTES
from . import kernels
from .codegen import kernel
from .plan import tasks_of
from .spec import KernelSpec

BAD_ARGUMENT = 1
MOST_PARTS, MOST_ITEMS = 1 << 16, 2**31 - 1  # so that no product overflows
_WORKSPACE = "%workspace"


class Parameter(NamedTuple):
    is_result: bool = False
    is_number: bool = False  # an int64, where others are pointers
    item_bytes: int = 0  # by which an open batch moves it
    default: bytes = b""  # for a null pointer


class Temporary(NamedTuple):
    nbytes: int


Home = int | bytes | Temporary  # the number of a parameter, a constant, or part of the workspace


class ObjectFile:
    """Each launch comes twice: for results at any address, and for those on a cache line.
    `codes` has what each check returns if it fails.
    """

    def __init__(
        self,
        target: Target,
        parameters: Sequence[Parameter],
        is_open: bool,
        homes: Mapping[int, Home],
        launches: Sequence[tuple[Launch, Launch]],
        codes: Sequence[int],
    ) -> None:
        self.target, self.b, self.is_open = target, Builder(), is_open
        self.parameters = {f"%parameter{n}": own for n, own in enumerate(parameters)}
        self.launches, self._codes = launches, iter(codes)
        self._temporary_bytes = 0
        self._stack_bytes = self._buffer_bytes = 0  # the kernels' own workspace, small or large
        self._kernels: dict[kernels.AnySpec, tuple[str, Builder, int]] = {}
        self._globals: list[str] = []
        local = Temporary(max([launch.local_bytes for launch, _ in launches], default=0))
        every = {**homes, LOCAL: local, PHASE_TABLE: PHASE_BYTES}
        used = {p.home for launch, _ in launches for it in launch.dispatches for p in it.places}
        self._homes = {number: self._located(every[number]) for number in sorted(used)}
        self.is_shared = all(self._can_be_shared(launch) for launch, _ in launches)

    @property
    def workspace_bytes(self) -> int:
        """Once it is compiled. With room to start on a cache line."""
        used = self._temporary_bytes + self._buffer_bytes
        return used and used + CACHE_LINE

    def constant(self, data: bytes) -> str:
        name = f"@ndlayout.constant{len(self._globals)}"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        self._globals.append(
            f'{name} = private constant [{len(data)} x i8] c"{escaped}", align {CACHE_LINE}'
        )
        return name

    def _located(self, home: Home) -> tuple[str, int]:
        """A pointer, and how many bytes after that it starts."""
        if isinstance(home, Temporary):
            start = self._temporary_bytes
            self._temporary_bytes += whole_lines(home.nbytes)
            return _WORKSPACE, start
        return list(self.parameters)[home] if isinstance(home, int) else self.constant(home), 0

    def _can_be_shared(self, launch: Launch) -> bool:
        """Whether parts can share its work on one item."""
        read = (place for dispatch in launch.dispatches for place in _sides(dispatch)[1])
        kept = {self._is_result(place) for place in _written(launch) if place.home != LOCAL}
        return len(kept) <= 1 and not any(map(self._is_result, read))

    def compile(self, name: str) -> bytes:
        self._emit_item()
        pointers = ", ".join(f"ptr {own}" for own in (*self.parameters, _WORKSPACE))
        functions = {
            f"internal i32 @ndlayout.item({pointers}, i64 %low, i64 %high, i64 %parts)": self.b
        }
        functions |= (self._entry(name, in_parts) for in_parts in (False, True))
        functions |= {
            f"internal {kernel.signature(s)}": body for s, body, _ in self._kernels.values()
        }
        text = kernel.module(functions, self.target, self._globals)
        if name in ("memcpy", "memset", "memmove") or text.count(f"@{name}(") > 1:
            raise ValueError(f"the kernels call the C library's {name}; choose another name")
        return emit_object(text, self.target)

    def _entry(self, name: str, in_parts: bool) -> tuple[str, Builder]:
        """A part is a range of the batch, in units of one item over `parts`."""
        b, numbers = Builder(), ["%batch"] * self.is_open + ["%part", "%parts"] * in_parts
        declared = [
            f"{'i64' if own.is_number else 'ptr'} {p}" for p, own in self.parameters.items()
        ]
        declared += [f"i64 {own}" for own in numbers] + [f"ptr {_WORKSPACE}"] * bool(
            self.workspace_bytes
        )
        batch, part, parts = (
            n if n in numbers else usual
            for n, usual in (("%batch", "1"), ("%part", "0"), ("%parts", "1"))
        )
        sound = [b.scalar("icmp ule", *pair) for pair in ((batch, MOST_ITEMS), (parts, MOST_PARTS))]
        with b.unless(b.every([*sound, b.scalar("icmp ult", part, parts)])):
            b.leave(BAD_ARGUMENT)
        with b.when(b.scalar("icmp eq", batch, 0)):
            b.leave(0)
        needed = [p for p, own in self.parameters.items() if not (own.is_number or own.default)]
        needed += [_WORKSPACE] * bool(self.workspace_bytes)
        with b.unless(b.every([b.pure(f"icmp ne ptr {own}, null") for own in needed])):
            b.leave(BAD_ARGUMENT)
        workspace = "null"
        if self.workspace_bytes:
            below = b.scalar("sub", 0, b.pure(f"ptrtoint ptr {_WORKSPACE} to i64"))
            workspace = b.advance(_WORKSPACE, b.scalar("and", below, CACHE_LINE - 1))

        low = b.scalar("mul", part, batch)
        high = b.scalar("add", low, batch)
        end = b.scalar("add", b.scalar("udiv", b.scalar("sub", high, 1), parts), 1)
        with b.loop(b.scalar("udiv", low, parts), end) as item:
            arguments = [f"ptr {self._of_item(b, pointer, item)}" for pointer in self.parameters]
            first, last = (
                b.scalar("sub", own, b.scalar("mul", item, parts)) for own in (low, high)
            )
            share = b.scalar("smax", first, 0), b.scalar("smin", last, parts), parts
            arguments += [f"ptr {workspace}", *(f"i64 {own}" for own in share)]
            status = b.fresh(f"call i32 @ndlayout.item({', '.join(arguments)})")
            with b.when(b.pure(f"icmp ne i32 {status}, 0")):
                b.leave(status)
        return f"i32 @{name}{'_part' * in_parts}({', '.join(declared)})", b

    def _of_item(self, b: Builder, pointer: str, item: str) -> str:
        own = self.parameters[pointer]
        if own.is_number:
            return b.counter(pointer)
        moved = b.advance(pointer, b.scalar("mul", item, own.item_bytes))
        if not own.default:
            return moved
        return b.choose(
            b.pure(f"icmp eq ptr {pointer}, null"), self.constant(own.default), moved, "ptr"
        )

    def _is_result(self, place: Place) -> bool:
        return self.parameters.get(self._homes[place.home][0], Parameter()).is_result

    def _address(self, place: Place, indices: Sequence[str] = ()) -> str:
        b, (pointer, start) = self.b, self._homes[place.home]
        for index, step in zip(indices, place.steps):
            pointer = b.advance(pointer, b.scalar("mul", index, step))
        return b.advance(pointer, start + place.start)

    def _emit_item(self) -> None:
        b = self.b
        if not self.is_shared:
            with b.when(b.scalar("icmp ne", "%low", 0)):
                b.leave(0)
        for launch, if_aligned in self.launches:
            if _contents(launch) == _contents(if_aligned):
                self._emit_launch(launch)
            else:
                results = filter(self._is_result, _written(launch))
                pointers = dict.fromkeys(self._homes[place.home][0] for place in results)
                numbers = (b.pure(f"ptrtoint ptr {pointer} to i64") for pointer in pointers)
                low_bits = (b.scalar("and", number, CACHE_LINE - 1) for number in numbers)
                aligned = b.every([b.scalar("icmp eq", bits, 0) for bits in low_bits])
                with b.when(aligned):
                    self._emit_launch(if_aligned)
                with b.unless(aligned):
                    self._emit_launch(launch)
            for code, place in sorted([(next(self._codes), place) for place in launch.checks]):
                fault = b.load(self._address(place), f"i{8 * place.nbytes}", 1)
                with b.when(b.lane(b.truth(fault)), rare=True):
                    b.leave(code)
        b.stack_slot(self._stack_bytes, CACHE_LINE, "%kernels.stack")

    def _emit_launch(self, launch: Launch) -> None:
        """As `execute` runs it."""
        b, counts, first = self.b, launch.slabs, launch.dispatches[0]
        if counts:
            with b.loop(*self._share(launch.chunks, launch)) as slab:
                indices = [
                    b.scalar("urem", b.scalar("udiv", slab, math.prod(counts[n + 1 :])), count)
                    for n, count in enumerate(counts)
                ]
                for dispatch in launch.dispatches:
                    self._call(dispatch, self._operands(dispatch, indices), "0", "1", 1)
        elif isinstance(first.calls[0].kernel.spec, KernelSpec):
            operands = self._operands(first)
            with b.loop(*self._share(launch.chunks, launch)) as chunk:
                self._call(first, operands, chunk, b.scalar("add", chunk, 1), launch.chunks)
        else:  # frames are sampled in one go, for each call makes its tables
            tasks = tasks_of(first.calls)
            self._call(first, self._operands(first), *self._share(tasks, launch), tasks)

    def _share(self, count: int, launch: Launch) -> tuple[str, str]:
        """This part's range of so many pieces of work."""
        b = self.b
        if not (self.is_shared and any(map(self._is_result, _written(launch)))):
            return "0", str(count)
        first, end = (
            b.scalar("udiv", b.scalar("mul", own, count), "%parts") for own in ("%low", "%high")
        )
        return first, end

    def _operands(self, dispatch: Dispatch, indices: Sequence[str] = ()) -> str:
        b = self.b
        operands = b.stack_slot(16 * len(dispatch.places))
        for number, place in enumerate(dispatch.places):
            first = self._address(place, indices)
            for side, address in enumerate((first, b.advance(first, place.nbytes))):
                b.do(f"store ptr {address}, ptr {b.advance(operands, 8 * (2 * number + side))}")
        return operands

    def _call(self, dispatch: Dispatch, operands: str, low: str, high: str, chunks: int) -> None:
        b = self.b
        for call in dispatch.calls:
            if (spec := call.kernel.spec) not in self._kernels:
                symbol = f"ndlayout.kernel{len(self._kernels)}"
                self._kernels[spec] = symbol, *kernels.generate(spec, self.target)
            symbol, _, accumulator_bytes = self._kernels[spec]
            room = call.workspace_bytes(accumulator_bytes)
            if isinstance(spec, KernelSpec):
                workspace, self._stack_bytes = "%kernels.stack", max(self._stack_bytes, room)
            else:
                workspace = b.advance(_WORKSPACE, self._temporary_bytes)
                self._buffer_bytes = max(self._buffer_bytes, room)
            first, end = (
                b.scalar("udiv", b.scalar("mul", n, call.tasks), chunks) for n in (low, high)
            )
            arguments = f"ptr {self.constant(call.words)}, ptr {operands}"
            with b.when(b.scalar("icmp slt", first, end)):
                b.do(f"call void @{symbol}({arguments}, i64 {first}, i64 {end}, ptr {workspace})")


def _contents(launch: Launch) -> list[tuple[object, bytes]]:
    return [(call.kernel.spec, call.words) for each in launch.dispatches for call in each.calls]


def _written(launch: Launch) -> Iterator[Place]:
    return (place for dispatch in launch.dispatches for place in _sides(dispatch)[0])


def _sides(dispatch: Dispatch) -> tuple[Sequence[Place], Sequence[Place]]:
    """What it writes, and what it reads."""
    spec = dispatch.calls[0].kernel.spec
    first, end = (
        (spec.first_destination, spec.first_source) if isinstance(spec, KernelSpec) else (0, 1)
    )
    return dispatch.places[first:end], dispatch.places[end:]
