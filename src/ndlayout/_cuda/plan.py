"""Plans passes for a GPU: lowers them as the CPU does, and schedules each of their nests."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from .._expr import Expr, constant, identity, reductions, renumbered, rewrite, samples
from .._layout.errors import broadcast_shapes
from .._llvm.support import why_no_kernel
from .._llvm.target import Target
from .._lower import NoKernel
from .._lower.elementwise import lower_elementwise
from .._lower.launches import Dispatch, Launch, Place, Step
from .._lower.nesting import nested
from .._lower.reduction import Parallelism, Reduction
from .._lower.stage import Stage
from . import reduction_schedule, tile_schedule
from .spec import VECTOR_BYTES, Schedule

TRIPLE = "nvptx64-nvidia-cuda"
ARCHITECTURES = (50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)

# The same for every GPU, so that a sum's bits are too.
_PARALLELISM = Parallelism(
    reduction_schedule.blocks_of, tasks=1024, task_bytes=64 << 10, scratch_bytes=16 << 20, grain=32
)


def target_of(architecture: int) -> Target:
    return Target(TRIPLE, f"sm_{architecture}", "", 16, (), converts_half=True)


def named_target(cpu: str | None) -> Target:
    """PTX also runs on newer GPUs than it names."""
    names = [f"sm_{number}" for number in ARCHITECTURES]
    if cpu not in (None, *names):
        raise ValueError(f"cpu={cpu!r} is not a GPU that LLVM knows; use one of {', '.join(names)}")
    return target_of(int((cpu or "sm_75")[3:]))


def launches_of(steps: Sequence[Step]) -> list[Launch]:
    """Several steps become one kernel. Raises NoKernel if a GPU cannot do that."""
    for step in steps:
        if reason := why_no_kernel(step.outputs):
            raise NoKernel(reason)
        if samples(step.outputs):
            raise NoKernel("resampling an image has no GPU kernel")
    if len(steps) > 1:
        step, stages = nested(steps)
        return _launches(step, stages)
    (step,) = steps
    if not step.layouts[0].size:
        return []
    if not reductions(step.outputs):
        return _launches(step, lower_elementwise(step.outputs, step.layouts))
    if 0 in (broadcast_shapes([layout.shape for layout in step.layouts]) or ()):
        return launches_of([_without_terms(step)])
    reduction = Reduction(step.outputs, step.layouts, _PARALLELISM)
    return _launches(step, reduction.stages, reduction.scratch_bytes)


def _without_terms(step: Step) -> Step:
    def of_nothing(node: Expr) -> Expr | None:
        return constant(identity(node).item(), node.dtype) if node.combiner else None

    outputs, sources = renumbered(rewrite(step.outputs, of_nothing))
    used = [*range(len(outputs)), *(len(outputs) + number for number in sources)]
    layouts, places = (tuple(own[n] for n in used) for own in (step.layouts, step.places))
    return Step(step.number, outputs, layouts, places, step.scratch)


def _launches(step: Step, stages: Sequence[Stage], scratch_bytes: int = 0) -> list[Launch]:
    launches = []
    for stage in stages:
        places = step.places_of(stage, scratch_bytes)
        schedules: Callable[..., Iterable[Schedule]] = tile_schedule.schedules
        if reductions(stage.outputs):
            places, schedules = places[1:], reduction_schedule.schedules
        scheduled = partial(schedules, stage=stage, alignments=list(map(_alignment, places)))
        calls = [call for nest in stage.nests for call in scheduled(nest)]
        launches.append(Launch([Dispatch(step.number, stage.title, places, calls)]))
    return launches


def _alignment(place: Place) -> int | None:
    """None for an operand that is passed by value."""
    if place.alignment is None:
        return None
    return math.gcd(VECTOR_BYTES, place.alignment + place.start)
