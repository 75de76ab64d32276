"""Who runs each pass of a Program: NumPy or compiled kernels, and on a GPU always kernels.

Values never depend on timing or history. Where the two could differ in a bit, the signature alone
decides. Elsewhere NumPy serves until it has cost as much as the next step towards a kernel would.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from .. import _settings
from .._expr import Expr, anchors, dots, has_one_answer, loads, samples
from .._layout.errors import Shape
from .._llvm import host
from .._llvm.guard import guarded
from .._lower import NoKernel
from .._lower.launches import BackEnd
from .._settings import Settings
from .._symbols import computed, fixed, maximum
from . import devices
from .aliasing import Distances
from .arrays import Array, from_bytes
from .executable import Executable, compile_program, layouts_of, shape_of
from .numpy_backend import Interpreter
from .program import Formula, Pass, Program, Slot
from .recording import observe, unrecorded
from .runner import Runner, is_passed_by_value

# From this many elements a kernel pays at once. An element of 8 bytes counts twice.
SMALL = 1 << 14
_INDEXING = 4  # and one that is indexed, this many times
PLAN_NS, COMPILE_NS = 1_500_000, 60_000_000


class Situation(NamedTuple):
    """What an Executable depends on besides its Program."""

    settings: Settings
    device: int
    distances: Distances
    alignments: tuple[tuple[int, int | None], ...]  # of the slots that the caller gives
    threads: int  # if the Program samples frames, or has a product


class Engines:
    def __init__(self, program: Program, situation: Situation) -> None:
        self.program, self.situation = program, situation
        # It has an entry for each call that NumPy may still serve.
        self.budget: Iterator[bool] | None = None
        self.has_planned, engine = False, setting()
        passes = dict(enumerate(program.passes))
        shapes = [shape_of(step) for step in program.passes]
        if situation.device:
            self.on_numpy = {}
        elif engine == "numpy":
            self.on_numpy = dict.fromkeys(passes, "the engine is set to numpy")
        elif engine == "auto" and all(map(_is_small, program.passes, shapes)):
            self.on_numpy = dict.fromkeys(passes, "the array is small")
        else:
            self.on_numpy = {n: "the array is empty" for n in passes if not math.prod(shapes[n])}
        self.current = self._loaded(*self._compiled(self.on_numpy))
        # Those that move to kernels if the call repeats.
        exact = [n for n in self.on_numpy if engine == "auto" and _traits(passes[n].outputs)[0]]
        sizes = {n: math.prod(shapes[n]) for n in exact}
        has_work = any(size > 1 for size in sizes.values())  # else NumPy is as quick
        self.waiting = [n for n in exact if has_work and sizes[n]]
        self.loss_ns = sum([Interpreter(passes[n], shapes[n]).loss_ns() for n in self.waiting])
        if self.waiting:
            self._allow(PLAN_NS)

    def runner(self) -> Runner:
        while (budget := self.budget) is not None and not observe(next, budget, False):
            unrecorded(self._promote)
        return self.current

    def _allow(self, nanoseconds: int) -> None:
        self.budget = computed(itertools.repeat, True, math.floor(nanoseconds / self.loss_ns) + 1)

    def _promote(self) -> None:
        self.budget = None
        if not (self.has_planned or host.is_known()):
            self.has_planned = True
            return self._allow(COMPILE_NS)
        staying = {n: reason for n, reason in self.on_numpy.items() if n not in self.waiting}
        try:
            executable, back_end = self._compiled(staying)
            calls = (
                c
                for launch in executable.launches()
                for each in launch.dispatches
                for c in each.calls
            )
            if self.has_planned or all(call.kernel.is_at_hand() for call in calls):
                self.current = self._loaded(executable, back_end)
            else:
                self.has_planned = True
                self._allow(COMPILE_NS)
        except TimeoutError:  # a signal handler's, though it is an OSError
            raise
        except (ValueError, MemoryError, OSError):  # the first call did without, too
            pass
        return None

    def _compiled(self, on_numpy: dict[int, str]) -> tuple[Executable, BackEnd | None]:
        if len(on_numpy) == len(self.program.passes) and not self.situation.device:
            return compile_program(self.program, None, {}, on_numpy), None
        return guarded(self._with_kernels, on_numpy)

    def _with_kernels(self, on_numpy: dict[int, str]) -> tuple[Executable, BackEnd]:
        program, (_, device, distances, aligned, threads) = self.program, self.situation
        alignments = dict(aligned)
        if device:
            try:
                return compiled_for_gpu(program, devices.gpu(device), alignments, distances)
            except NoKernel as reason:
                raise devices.no_kernel(str(reason), device) from None
        from .._cpu.back_end import Cpu

        cpu = Cpu(host.target(), threads)
        if len(program.passes) > 1 and any(slot.role == "temporary" for slot in program.slots):
            from . import rows

            small = {id(program.passes[number]): why for number, why in on_numpy.items()}
            for cut in rows.rewritten(program, distances, cpu.target.memory, nests=not on_numpy):
                kept = {n: small[id(p)] for n, p in enumerate(cut.passes) if id(p) in small}
                with suppress(NoKernel):
                    return compile_program(cut, cpu, alignments, kept), cpu
        return compile_program(program, cpu, alignments, on_numpy), cpu

    def _loaded(self, executable: Executable, back_end: BackEnd | None) -> Runner:
        return Runner(executable, back_end, self.situation.device)


def compiled_for_gpu(
    program: Program,
    device: object,
    alignments: Mapping[int, int | None],
    distances: Distances = (),
) -> tuple[Executable, BackEnd]:
    from .._cuda.back_end import Cuda
    from .rows.inlining import inlined
    from .rows.nesting import in_nested_rows

    slots = list(enumerate(program.slots))
    outs = frozenset(number for number, slot in slots if slot.role == "out")
    program = _with_plain_tables(program)
    constants = ((n, s) for n, s in enumerate(program.slots) if s.role == "constant")
    tables = {
        n: unrecorded(Array._ndarray, s.value)
        for n, s in constants
        if s.type.shape and s.type.strided
    }
    gpu = Cuda.of(device, outs, tables)
    if not distances:
        program = inlined(program, checks=device is not None and not outs)
    with suppress(NoKernel):
        return compile_program(in_nested_rows(program, distances), gpu, alignments), gpu
    return compile_program(program, gpu, alignments), gpu


def _with_plain_tables(program: Program) -> Program:
    """A table is copied to the GPU once, so a class has only the shapes that give the same."""
    slots = list(program.slots)
    for number, (role, type, value) in enumerate(slots):
        if isinstance(value, Formula) and not is_passed_by_value(type):
            table = value.function(*fixed(value.args)).tobytes()
            slots[number] = Slot(role, fixed(type), unrecorded(from_bytes, table, type))
    return Program(slots, program.passes, program.results)


def setting() -> str:
    name = _settings.current().engine or "auto"
    if name not in _settings.ENGINES:
        raise ValueError(f"NDLAYOUT_ENGINE must be auto, jit or numpy, not {name!r}")
    return name


def _is_small(step: Pass, shape: Shape) -> bool:
    if not math.prod(shape):
        return True
    # Sampling depends on frames of any size. NumPy needs a table to gather from a blocked array.
    anchored = (step.views[len(step.outputs) + number] for number in anchors(step.outputs))
    if (
        samples(step.outputs)
        or dots(step.outputs)
        or not all(view.type.strided for view in anchored)
    ):
        return False
    elements = maximum(math.prod(shape), *[layout._padded for layout in layouts_of(step)])
    return _traits(step.outputs)[1] * elements < SMALL


@lru_cache(maxsize=512)
def _traits(outputs: tuple[Expr, ...]) -> tuple[bool, int]:
    """Whether it is exact, and how many times an element counts."""
    widest = max(node.dtype.itemsize for node in (*outputs, *loads(outputs)))
    # NumPy would compute an offset for each element that is indexed.
    return has_one_answer(outputs), max(widest // 4, 1) * (_INDEXING if anchors(outputs) else 1)
