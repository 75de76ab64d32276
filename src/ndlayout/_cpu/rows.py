"""The launch of passes that share their outer loops: a thread takes a slab through all of them."""

import math
from collections.abc import Sequence

from .._expr import reductions
from .._llvm.target import CACHE_LINE, Memory, Target, whole_lines
from .._lower.launches import LOCAL, Dispatch, Launch, Step
from .._lower.stage import Stage
from .._symbols import fixed, gcd, maximum
from .calls import Prefetch
from .cost import operations
from .plan import BURST_BYTES, Plan, large_bytes, plan_of

_IRREGULAR = 1  # as an alignment offset, it rules out all streaming but that from a buffer


def launch(steps: Sequence[Step], counts: tuple[int, ...], target: Target) -> Launch:
    """Raises NoKernel unless every pass has one."""
    slabs, dispatches = math.prod(counts), []
    plans = [plan_of(step.outputs, step.layouts, target) for step in steps]
    for step, plan in zip(steps, plans):
        offset = _alignment_offset(step, plan, steps, slabs)
        for number, stage in enumerate(plan.stages):
            places = step.places_of(stage, plan.scratch_bytes)
            prefetches = _prefetches(step, stage, steps, slabs, target.memory)
            slab_steps = tuple(
                place.steps[-1] if prefetch is Prefetch.NEXT_SLAB else 0
                for place, prefetch in zip(places, prefetches)
            )
            calls = plan.calls(number, offset, prefetches, slab_steps)
            dispatches.append(Dispatch(step.number, stage.title, places, calls))
    scratch_bytes = maximum(*[plan.scratch_bytes for plan in plans])
    local_bytes = whole_lines(steps[0].scratch.start + scratch_bytes)
    slab_bytes = sum([call.nbytes for dispatch in dispatches for call in dispatch.calls])
    burst = maximum(BURST_BYTES // slab_bytes, 1)
    return Launch(dispatches, slabs, slabs, counts, local_bytes, burst=burst)


def _alignment_offset(step: Step, plan: Plan, steps: Sequence[Step], slabs: int) -> int | None:
    """How far into a line each slab of a pass's destinations starts, if they are to stream."""
    written = step.places[: len(step.outputs)]
    read = {place.slot for other in steps for place in other.places[len(other.outputs) :]}
    if plan.reduces or any(place.alignment is None or place.slot in read for place in written):
        return None
    if slabs * step.layouts[0].size * step.outputs[0].dtype.itemsize < large_bytes(plan.target):
        return None
    if gcd(CACHE_LINE, *[moved for place in written for moved in place.steps]) != CACHE_LINE:
        return _IRREGULAR
    starts = {fixed(((place.alignment or 0) + place.start) % CACHE_LINE) for place in written}
    return starts.pop() if len(starts) == 1 else _IRREGULAR


def _prefetches(
    step: Step, stage: Stage, steps: Sequence[Step], slabs: int, memory: Memory
) -> tuple[Prefetch, ...]:
    """Of the passes that use an array, the busiest asks for its next slab meanwhile."""

    def prefetch(operand: int, itemsize: int) -> Prefetch:
        if operand < 0 or (place := step.places[operand]).home == LOCAL or not place.steps:
            return Prefetch.NOTHING
        nbytes = step.layouts[operand].size * itemsize
        if nbytes * slabs < memory.near_bytes:
            return Prefetch.NOTHING
        users = [other for other in steps if place in other.places]
        if 4 * nbytes > memory.second_cache:
            return Prefetch.NEXT_BLOCK if step is users[0] else Prefetch.LEFT_TO_ANOTHER
        return Prefetch.NEXT_SLAB if step is max(users, key=_busyness) else Prefetch.NOTHING

    prefetches = tuple(map(prefetch, stage.operands, stage.itemsizes))
    return prefetches if set(prefetches) - {Prefetch.NOTHING} else ()


def _busyness(step: Step) -> tuple[bool, int]:
    """A pass that writes to memory has no time to spare."""
    terms = tuple(node.args[0] for node in reductions(step.outputs))
    return bool(terms) or step.places[0].home == LOCAL, operations(terms or step.outputs)
