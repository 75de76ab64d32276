"""An Executable is what a back end makes of a whole Program: plain data, to run or to export."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from .._core import ArrayType
from .._dtypes import DType, is_packed
from .._expr import dots, gathered, reductions
from .._layout import Layout
from .._layout.errors import Shape, broadcast_shapes
from .._llvm.target import whole_lines
from .._lower import NoKernel
from .._lower.launches import LOCAL, WORKSPACE, BackEnd, Launch, Place, Step
from .._symbols import maximum
from .arrays import NO_AXES
from .program import Pass, Program, Refusal, spelt


class OnNumPy(NamedTuple):
    step: Step
    reason: str


class Executable(NamedTuple):
    program: Program
    workspace_bytes: int  # for the temporaries, and the kernels' scratch
    work: Sequence[Launch | OnNumPy]  # in order

    def launches(self) -> list[Launch]:
        return [entry for entry in self.work if isinstance(entry, Launch)]

    def refusals(self, launches: Sequence[Launch]) -> Iterator[tuple[Refusal, DType]]:
        """For each check, with the dtype of what it finds."""
        for launch in launches:
            yield from launch.inner_checks
            if not launch.checks:
                continue
            step = self.program.passes[launch.dispatches[0].step]
            yield from ((refusal, step.views[n].type.dtype) for n, refusal in step.refusals)

    def __str__(self) -> str:
        slots = enumerate(self.program.slots)
        lines = [f"s{n} = {s.role}: {spelt(s.type)}" for n, s in slots if is_home(s.role, s.type)]
        lines.append(f"workspace: {self.workspace_bytes} bytes")
        for entry in self.work:
            if isinstance(entry, OnNumPy):
                lines.append(f"numpy {', '.join(map(str, entry.step.places))}: {entry.reason}")
                continue
            parts = f"{entry.slabs} slabs" if entry.slabs else f"{entry.chunks} chunks"
            lines.append(f"launch in {parts}, on at most {entry.most_threads} threads")
            for _, title, places, calls in entry.dispatches:
                lines.append(f"  {title}: {', '.join(map(str, places))}")
                lines += [f"    {line}" for call in calls for line in call.describe()]
            lines += [f"  refuse if {place}" for place in entry.checks]
        return "\n".join(lines)


def is_home(role: str, type: ArrayType) -> bool:
    """Whether a slot is an array of its own. A packed temporary needs zeros in its spare bits."""
    return role != "local" and (role != "temporary" or is_packed(type.dtype))


def compile_program(
    program: Program,
    back_end: BackEnd | None,
    alignments: Mapping[int, int | None],
    on_numpy: Mapping[int, str] | None = None,
) -> Executable:
    """`alignments` has the slots that are not known to start on a cache line.

    `on_numpy` has the passes that are left to NumPy, with the reasons. If it is given at all, so
    is any pass outside rows that has no kernel.
    """
    homes, ends = [], {LOCAL: 0, WORKSPACE: 0}
    for number, (role, type, _) in enumerate(program.slots):
        if is_home(role, type):
            homes.append(Place(number, 0, 0, (), alignments.get(number, 0), number))
            continue
        home = LOCAL if role == "local" else WORKSPACE
        homes.append(Place(home, ends[home], 0, (), None if home == LOCAL else 0, number))
        ends[home] += whole_lines(type.nbytes)

    def step_of(number: int) -> Step:
        step = program.passes[number]
        places = [
            homes[slot]._replace(start=homes[slot].start + start, nbytes=type.nbytes, steps=steps)
            for slot, start, type, steps in step.views
        ]
        home = LOCAL if step.rows else WORKSPACE
        scratch = Place(home, ends[home], 0, (), 0)
        return Step(number, step.outputs, layouts_of(step), tuple(places), scratch)

    work, workspace_bytes = list[Launch | OnNumPy](), ends[WORKSPACE]
    for numbers in _groups(program.passes):
        first, steps = program.passes[numbers[0]], list(map(step_of, numbers))
        try:
            if on_numpy and numbers[0] in on_numpy:
                raise NoKernel(on_numpy[numbers[0]])
            assert back_end
            launches = back_end.launches(steps, first.rows.counts if first.rows else ())
        except NoKernel as reason:
            if on_numpy is None or first.rows:
                raise
            work.append(OnNumPy(steps[0], str(reason)))
            continue
        if first.refusals:
            checks = tuple([steps[0].places[number] for number, _ in first.refusals])
            launches[-1] = launches[-1]._replace(checks=checks)
        work += launches
        places = (p for launch in launches for each in launch.dispatches for p in each.places)
        used = [place.start + place.nbytes for place in places if place.home == WORKSPACE]
        workspace_bytes = maximum(workspace_bytes, *used)
    return Executable(program, workspace_bytes, work)


def layouts_of(step: Pass) -> tuple[Layout, ...]:
    """As the loops see them: what is gathered from stands still. A product has its own loops."""
    layouts = [view.type.layout for view in step.views]
    for number in () if dots(step.outputs) else gathered(step.outputs):
        layouts[len(step.outputs) + number] = NO_AXES
    return tuple(layouts)


def shape_of(step: Pass) -> Shape:
    """What it runs over. It raises unless the sources broadcast to that."""
    layouts = layouts_of(step)[: 1 if dots(step.outputs) else None]
    shapes = [layout._shape for layout in layouts]
    shape = (broadcast_shapes(shapes) or ()) if reductions(step.outputs) else shapes[0]
    for layout in layouts[len(step.outputs) :]:
        if layout._shape != shape and broadcast_shapes([layout._shape, shape]) != shape:
            layout.broadcast_to(shape)
    return shape


def _groups(passes: Sequence[Pass]) -> Iterator[list[int]]:
    """The numbers of passes that share their rows, or of one that has none."""
    keys = [step.rows.number if step.rows else -1 - n for n, step in enumerate(passes)]
    return (list(numbers) for _, numbers in itertools.groupby(range(len(keys)), keys.__getitem__))
