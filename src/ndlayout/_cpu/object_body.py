"""An Executable as the body of an exported function, which runs it as `execute` would.

Parts never wait for each other. So each works out all temporaries for itself, and only the writing
of results is shared. Where even that cannot be, the first part of an item does it all.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .._core import node_of
from .._dtypes import DType
from .._llvm.ir import Builder
from .._llvm.target import CACHE_LINE, Target, whole_lines
from .._lower import NoKernel
from .._lower.launches import LOCAL, PHASE_TABLE, Dispatch, Launch, Place
from .._lower.stage import PHASE_BYTES
from .._symbols import is_symbolic, maximum
from . import kernels
from .nested.spec import NestedSpec
from .plan import tasks_of
from .size_program import SizeProgram
from .spec import KernelSpec

WORKSPACE_POINTER = "%workspace"


class Temporary(NamedTuple):
    nbytes: int


class Size(NamedTuple):
    """A number that depends on open extents."""

    value: float
    dtype: DType


Home = int | bytes | Temporary | Size  # an int is the number of a parameter


class Module:
    """What the bodies of one file share."""

    def __init__(self, target: Target) -> None:
        self.target, self.constants = target, list[str]()
        # Each with its symbol, its body, and the bytes that the totals of one tile take.
        self.kernels: dict[kernels.AnySpec, tuple[str, Builder, int]] = {}

    def constant(self, data: bytes) -> str:
        name = f"@ndlayout.constant{len(self.constants)}"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        self.constants.append(
            f'{name} = private constant [{len(data)} x i8] c"{escaped}", align {CACHE_LINE}'
        )
        return name

    def kernel(self, spec: kernels.AnySpec) -> tuple[str, Builder, int]:
        if spec not in self.kernels:
            symbol = f"ndlayout.kernel{len(self.kernels)}"
            self.kernels[spec] = symbol, *kernels.generate(spec, self.target)
        return self.kernels[spec]


class Body:
    """The first `results` parameters are written. Each launch comes twice: for results at any
    address, and for those on a cache line. `codes` has what each check returns if it fails.

    Its sizes may be symbols. They are then its parameters, and `told` has those for the caller.
    """

    def __init__(
        self,
        module: Module,
        results: int,
        homes: Mapping[int, Home],
        launches: Sequence[tuple[Launch, Launch]],
        codes: Sequence[int],
        told: Sequence[int] = (),
    ) -> None:
        self.module, self.b, self._codes = module, Builder(), iter(codes)
        self._results = {f"%parameter{number}" for number in range(results)}
        self._temporary_bytes = 0
        self._stack_bytes = self._buffer_bytes = 0  # the kernels' own workspace, small or large
        self._sizes: dict[int, str] = {}  # the types of the symbols that it uses, by their nodes
        local = Temporary(maximum(0, *[launch.local_bytes for launch, _ in launches]))
        every = {**homes, LOCAL: local, PHASE_TABLE: PHASE_BYTES}
        dispatches = [dispatch for launch, _ in launches for dispatch in launch.dispatches]
        used = {place.home for dispatch in dispatches for place in dispatch.places}
        self._homes = {number: self._located(every[number]) for number in sorted(used)}
        calls = (call for dispatch in dispatches for call in dispatch.calls)
        late = {id(call): call for call in calls if is_symbolic(call.words)}
        self._late = {key: self._reserved(8 * call.length) for key, call in late.items()}
        # The nodes that give parameters at run time, and where those go.
        self._words = [
            (node_of(late[key].words), self._number(at)) for key, at in self._late.items()
        ]
        self.is_shared = all(self._can_be_shared(launch) for launch, _ in launches)
        self._emit(launches)
        used_bytes = self._temporary_bytes + self._buffer_bytes
        # With room to start on a cache line.
        self.workspace_bytes = used_bytes + CACHE_LINE if told or used_bytes else 0
        self._told = list(map(self._number, (*told, self.workspace_bytes)))

    def emit_sizes(self, program: SizeProgram) -> dict[str, str]:
        """Checks the class, and tells the sizes or makes the kernels' parameters. It gives the
        argument for each of the body's further parameters.
        """
        b, values = program.b, {}
        program.check_guards()
        for node, kind in self._sizes.items():
            values[f"%size{node}"] = program.integer(node) if kind == "i64" else program.real(node)
        with b.unless(b.pure("icmp eq ptr %sizes, null")):
            for number, size in enumerate(self._told):
                b.write(b.advance("%sizes", 8 * number), values.get(str(size), str(size)))
            b.leave(0)
        for node, start in self._words:
            program.write_words(node, b.advance(WORKSPACE_POINTER, values.get(str(start), start)))
        kinds = self._sizes.values()
        return {f"{kind} {name}": f"{kind} {values[name]}" for kind, name in zip(kinds, values)}

    def _number(self, size: float) -> int | str:
        if not is_symbolic(size):
            return int(size)
        self._sizes[node_of(size)] = "i64" if isinstance(size, int) else "double"
        return f"%size{node_of(size)}"

    def _reserved(self, nbytes: int) -> int:
        start = self._temporary_bytes
        self._temporary_bytes += whole_lines(nbytes)
        return start

    def _located(self, home: Home) -> tuple[str, int]:
        """A pointer, and how many bytes after that it starts."""
        if isinstance(home, Temporary):
            return WORKSPACE_POINTER, self._reserved(home.nbytes)
        if isinstance(home, Size):
            return self._stored(*home), 0
        return f"%parameter{home}" if isinstance(home, int) else self.module.constant(home), 0

    def _stored(self, size: float, dtype: DType) -> str:
        b, value = self.b, self._number(size)
        if dtype.kind in "iu" and isinstance(size, int) and dtype.itemsize >= 4:
            # Python refuses a number that does not fit, so the class must not have one.
            if not np.iinfo(dtype).min <= size <= np.iinfo(dtype).max:
                raise ValueError(f"export: {size} does not fit {dtype}")
            return b.counter(str(value))  # its low bytes come first
        if dtype.char not in "fd":
            raise NoKernel(f"an open extent is used as a number of {dtype}; cast the array first")
        value = b.pure(f"sitofp i64 {value} to double") if isinstance(size, int) else value
        kind = "double" if dtype.char == "d" else "float"
        value = value if kind == "double" else b.pure(f"fptrunc double {value} to float")
        b.do(f"store {kind} {value}, ptr {(slot := b.stack_slot(8))}")
        return slot

    def _can_be_shared(self, launch: Launch) -> bool:
        """Whether parts can share its work on one item."""
        read = (place for dispatch in launch.dispatches for place in _sides(dispatch)[1])
        kept = {self._is_result(place) for place in _written(launch) if place.home != LOCAL}
        return len(kept) <= 1 and not any(map(self._is_result, read))

    def _is_result(self, place: Place) -> bool:
        return self._homes[place.home][0] in self._results

    def _address(self, place: Place, indices: Sequence[str] = ()) -> str:
        b, (pointer, start) = self.b, self._homes[place.home]
        for index, step in zip(indices, place.steps):
            pointer = b.advance(pointer, b.scalar("mul", index, step))
        return b.advance(pointer, self._number(start + place.start))

    def _emit(self, launches: Sequence[tuple[Launch, Launch]]) -> None:
        b = self.b
        if not self.is_shared:
            with b.when(b.scalar("icmp ne", "%low", 0)):
                b.leave(0)
        for launch, if_aligned in launches:
            if launch is if_aligned or _contents(launch) == _contents(if_aligned):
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
        else:  # in one go, for each call makes its tables or rereads all tokens
            tasks = tasks_of(first.calls)
            self._call(first, self._operands(first), *self._share(tasks, launch), tasks)

    def _share(self, count: int, launch: Launch) -> tuple[str, str]:
        """This part's range of so many pieces of work."""
        b = self.b
        if not (self.is_shared and any(map(self._is_result, _written(launch)))):
            return "0", str(self._number(count))
        first, end = (
            b.scalar("udiv", b.scalar("mul", bound, self._number(count)), "%parts")
            for bound in ("%low", "%high")
        )
        return first, end

    def _operands(self, dispatch: Dispatch, indices: Sequence[str] = ()) -> str:
        b = self.b
        operands = b.stack_slot(16 * len(dispatch.places))
        for number, place in enumerate(dispatch.places):
            first = self._address(place, indices)
            for side, address in enumerate((first, b.advance(first, self._number(place.nbytes)))):
                b.do(f"store ptr {address}, ptr {b.advance(operands, 8 * (2 * number + side))}")
        return operands

    def _call(self, dispatch: Dispatch, operands: str, low: str, high: str, chunks: int) -> None:
        b = self.b
        for call in dispatch.calls:
            symbol, _, accumulator_bytes = self.module.kernel(spec := call.kernel.spec)
            room = call.workspace_bytes(accumulator_bytes)
            if isinstance(spec, KernelSpec) and not is_symbolic(room):
                workspace, self._stack_bytes = "%kernels.stack", max(self._stack_bytes, room)
            else:
                workspace = b.advance(WORKSPACE_POINTER, self._number(self._temporary_bytes))
                self._buffer_bytes = maximum(self._buffer_bytes, room)
            tasks, parts = self._number(call.tasks), self._number(chunks)
            first, end = (b.scalar("udiv", b.scalar("mul", n, tasks), parts) for n in (low, high))
            if id(call) in self._late:
                words = b.advance(WORKSPACE_POINTER, self._number(self._late[id(call)]))
            else:
                words = self.module.constant(call.words)
            arguments = f"ptr {words}, ptr {operands}"
            with b.when(b.scalar("icmp slt", first, end)):
                b.do(f"call void @{symbol}({arguments}, i64 {first}, i64 {end}, ptr {workspace})")


def _contents(launch: Launch) -> list[tuple[object, bytes]]:
    return [(call.kernel.spec, call.words) for each in launch.dispatches for call in each.calls]


def _written(launch: Launch) -> Iterator[Place]:
    return (place for dispatch in launch.dispatches for place in _sides(dispatch)[0])


def _sides(dispatch: Dispatch) -> tuple[Sequence[Place], Sequence[Place]]:
    """What it writes, and what it reads."""
    spec = dispatch.calls[0].kernel.spec
    is_listed = isinstance(spec, KernelSpec | NestedSpec)
    first, end = (spec.first_destination, spec.first_source) if is_listed else (0, 1)
    return dispatch.places[first:end], dispatch.places[end:]
