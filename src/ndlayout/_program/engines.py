"""Who runs a pass: NumPy or compiled kernels, and on a GPU always kernels.

Values never depend on timing or history. Where the two could differ in a bit, the signature alone
decides. Elsewhere NumPy serves until it has cost as much as the next step towards a kernel would.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Protocol

from .. import _settings
from .._core import ArrayType
from .._expr import Expr, anchors, gathered, has_one_answer, loads, reductions, samples
from .._layout import Layout
from .._layout.errors import broadcast_shapes
from .._llvm import host
from .._llvm.guard import guarded
from .._llvm.target import whole_lines
from .._lower import NoKernel
from .._settings import Settings
from . import devices
from .arrays import NO_AXES, Operand
from .launching import Launcher
from .numpy_backend import Interpreter
from .program import Pass, Program, cached
from .recording import observe, unrecorded

# From this many elements a kernel pays at once. An element of 8 bytes counts twice.
SMALL = 1 << 14
_INDEXING = 4  # and one that is indexed, this many times
LARGE_BYTES = 4 << 20  # a destination this large is never left to NumPy for a while
PLAN_NS, COMPILE_NS = 1_500_000, 60_000_000


class Runner(Protocol):
    def bind(self, operands: Sequence[Operand]) -> Callable[[], Any]:
        """Makes every check, and gives the function that does the work."""

    def explain(self, operands: Sequence[Operand]) -> tuple[str, Sequence[str]]: ...


class Engine:
    def __init__(
        self, outputs: tuple[Expr, ...], settings: Settings, place: int, *types: ArrayType
    ) -> None:
        self.outputs, self.settings, self.types = outputs, settings, types
        reduces, exact, weight = _traits(outputs)
        self.layouts = layouts = layouts_of(outputs, types)
        shapes = [layout._shape for layout in layouts]
        self.shape = (broadcast_shapes(shapes) or ()) if reduces else shapes[0]
        for layout in layouts[len(outputs) :]:
            if (
                layout._shape != self.shape
                and broadcast_shapes([layout._shape, self.shape]) != self.shape
            ):
                layout.broadcast_to(self.shape)  # raises
        size = math.prod(self.shape)
        work = size and weight * max(size, *[layout._padded for layout in layouts])

        if anchors(outputs):  # NumPy would compute an offset for each element
            work *= _INDEXING

        # `budget` has an entry for each call that NumPy may still serve.
        self.budget: Iterator[bool] | None = None
        self.small, self.planned = work < SMALL, False
        chosen = setting()
        self.current: Runner
        if place:
            self.current = _on_gpu(outputs, layouts, place)
        elif chosen == "numpy":
            self.current = self._interpreter("the engine is set to numpy")
        elif work and samples(outputs):  # its work depends on frames of any size
            self._compile()
        elif not work or (chosen == "auto" and self.small):
            self.current = self._interpreter("the array is small")
            if exact and work > weight:
                self._allow(PLAN_NS)
        elif (
            chosen == "auto"
            and exact
            and types[0].nbytes < LARGE_BYTES
            and _compiled(outputs, settings)
        ):
            self.current = self._interpreter("the shape is new")
            self._allow(PLAN_NS)
        else:
            self._compile()

    def runner(self, explaining: bool) -> Runner:
        """`explain` shows the kernels of any array that is not small."""
        while (budget := self.budget) and (
            (explaining and not self.small) or not observe(next, budget, False)
        ):
            unrecorded(self._promote)
        return self.current

    def _interpreter(self, reason: str) -> Interpreter:
        return Interpreter(self.outputs, self.types, self.shape, reason)

    def _allow(self, nanoseconds: int) -> None:
        assert isinstance(self.current, Interpreter)
        self.budget = itertools.repeat(True, int(nanoseconds / self.current.loss_ns()))

    def _promote(self) -> None:
        if not self.small:
            return self._compile()
        try:
            if self.planned or (host.is_known() and guarded(self._plan().is_at_hand)):
                return self._compile()
            self.planned = True
            self._allow(COMPILE_NS)
        except TimeoutError:  # a signal handler's, though it is an OSError
            raise
        except (NoKernel, ValueError, MemoryError, OSError):  # the first call did without, too
            self.budget = None
        return None

    def _plan(self) -> Any:
        return guarded(cached, _planned, self.outputs, self.settings, *self.layouts)

    def _compile(self) -> None:
        try:
            self.current = Launcher(self._plan().loaded())
            _compiled(self.outputs, self.settings)[:] = [None]
        except NoKernel as refusal:
            self.current = self._interpreter(str(refusal))
        self.budget = None


def setting() -> str:
    name = _settings.current().engine or "auto"
    if name not in _settings.ENGINES:
        raise ValueError(f"NDLAYOUT_ENGINE must be auto, jit or numpy, not {name!r}")
    return name


def layouts_of(outputs: tuple[Expr, ...], types: Sequence[ArrayType]) -> list[Layout]:
    """As the loops see them: what is gathered from stands still."""
    layouts = [type.layout for type in types]
    for number in gathered(outputs):
        layouts[len(outputs) + number] = NO_AXES
    return layouts


def _planned(outputs: tuple[Expr, ...], settings: Settings, *layouts: Layout) -> Any:
    from .._cpu.launch import Compiled

    return Compiled(outputs, layouts)


def rows_runner(program: Program, passes: Sequence[Pass]) -> Any:
    """For passes that share their rows. Its operands are the slots that are not local."""
    from .._cpu.rows import LOCAL, CompiledRows, Place, SlabPass

    homes, arrays, end = [], itertools.count(), 0
    for role, type, _ in program.slots:
        homes.append((LOCAL, end) if role == "local" else (next(arrays), 0))
        end += whole_lines(type.nbytes) if role == "local" else 0
    slabs = []
    for outputs, views, _, _, _ in passes:
        places = [
            Place(homes[slot][0], homes[slot][1] + start, type.nbytes, steps)
            for slot, start, type, steps in views
        ]
        slabs.append(SlabPass(outputs, layouts_of(outputs, [view.type for view in views]), places))
    assert passes[0].rows
    return Launcher(guarded(CompiledRows, slabs, passes[0].rows.counts))


def _on_gpu(outputs: tuple[Expr, ...], layouts: Sequence[Layout], place: int) -> Runner:
    from .._cuda.launch import Compiled

    return Launcher(Compiled(outputs, layouts, devices.gpu(place)))


@lru_cache(maxsize=512)
def _compiled(outputs: tuple[Expr, ...], settings: Settings) -> list[None]:
    """Not empty once these have had a kernel. The first large call compiles at once."""
    return []


@lru_cache(maxsize=512)
def _traits(outputs: tuple[Expr, ...]) -> tuple[bool, bool, int]:
    widest = max(node.dtype.itemsize for node in (*outputs, *loads(outputs)))
    return bool(reductions(outputs)), has_one_answer(outputs), max(widest // 4, 1)
