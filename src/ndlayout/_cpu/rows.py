"""Launches passes that share their outer loops: a thread takes a slab through all of them."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from .. import _core
from .._expr import Expr, reductions
from .._layout import Layout
from .._llvm import host
from .._llvm.guard import guarded
from .._llvm.target import CACHE_LINE, whole_lines
from .._lower.launches import Launch, Launches, Site
from .._lower.stage import PHASE_BYTES, PHASES, SCRATCH
from .blocks import Schedule, large_operands
from .cost import operations
from .launch import link, sampling_threads, workspace_of
from .plan import AnySchedule, Plan, Scheduled

MOST_LOOPS = 4  # ROW_LOOPS in launch.c
LOCAL = -1
_IRREGULAR = 1  # as an alignment offset, it rules out all streaming but that from a buffer


class Place(NamedTuple):
    """Where an operand's slabs lie."""

    home: int  # the number of an array, or LOCAL for the thread's own memory
    start: int
    nbytes: int
    steps: tuple[int, ...] = ()  # the slowest loop first


class SlabPass(NamedTuple):
    outputs: tuple[Expr, ...]
    layouts: Sequence[Layout]
    places: Sequence[Place]


class CompiledRows:
    """Raises NoKernel unless every pass has one. Its operands are whole arrays."""

    def __init__(self, passes: Sequence[SlabPass], counts: tuple[int, ...]) -> None:
        self.passes, self.counts, self.slabs = passes, counts, math.prod(counts)
        self.target = host.target()
        plan = cache(partial(Plan, target=self.target))
        self.plans = [plan(own.outputs, tuple(own.layouts)) for own in passes]
        self.linked: dict[tuple[int | None, ...], tuple[Any, bytes, list[list[Scheduled]]]] = {}

    def launches(self, site: Site) -> Launches:
        kernels, code, _ = self._at(site)
        launch = Launch(
            _core.launch, (code, self._threads(site, code)), (*range(site.count), PHASES)
        )
        return Launches([launch], kernels=kernels)

    def explain(self, site: Site) -> list[tuple[str, list[str]]]:
        """For each pass."""
        told, (_, code, all_stages) = [], self._at(site)
        threads = self._threads(site, code)
        for stages in all_stages:
            lines = []
            for stage in stages:
                lines.append(f"{stage.title}, in {self.slabs} slabs, threads: {threads}")
                lines += [f"  {line}" for plan in stage.schedules for line in plan.describe()]
            told.append(("jit", lines))
        return told

    def _threads(self, site: Site, code: bytes) -> int:
        most = self.slabs
        if any(plan.samples for plan in self.plans):
            most = min(most, sampling_threads(workspace_of(code)))
        return min(site.thread_limit(), most)

    def _at(self, site: Site) -> tuple[Any, bytes, list[list[Scheduled]]]:
        offsets = tuple(self._alignment_offset(n, site) for n in range(len(self.passes)))
        if offsets not in self.linked:
            self.linked[offsets] = guarded(self._compile, offsets, site.count)
        return self.linked[offsets]

    def _alignment_offset(self, number: int, site: Site) -> int | None:
        """How far into a line each slab of a pass's destinations starts, if they are to stream."""
        outputs, layouts, places = self.passes[number]
        written = places[: len(outputs)]
        read = {place.home for own in self.passes for place in own.places[len(own.outputs) :]}
        nbytes = self.slabs * layouts[0].size * outputs[0].dtype.itemsize
        if nbytes < self.plans[number].large_bytes or reductions(outputs):
            return None
        if any(
            place.home == LOCAL or any(site.coincide(place.home, n) for n in read - {LOCAL})
            for place in written
        ):
            return None
        starts = {
            (site.alignment_offset(home, CACHE_LINE) + start) % CACHE_LINE
            for home, start, _, _ in written
        }
        regular = not any(step % CACHE_LINE for place in written for step in place.steps)
        return starts.pop() if regular and len(starts) == 1 else _IRREGULAR

    def _compile(
        self, offsets: Sequence[int | None], arrays: int
    ) -> tuple[Any, bytes, list[list[Scheduled]]]:
        stages = [
            [
                stage._replace(
                    schedules=tuple(self._prefetching(n, stage, s) for s in stage.schedules)
                )
                for stage in (plan.cached if offset is None else plan.streamed(offset))
            ]
            for n, (plan, offset) in enumerate(zip(self.plans, offsets))
        ]
        everywhere = (place for own in self.passes for place in own.places)
        ends = [place.start + place.nbytes for place in everywhere if place.home == LOCAL]
        scratch = whole_lines(max(ends, default=0)), max(plan.scratch_bytes for plan in self.plans)
        extra = {SCRATCH: Place(LOCAL, *scratch), PHASES: Place(arrays, 0, len(PHASE_BYTES))}

        calls, operands = list[tuple[AnySchedule, int]](), list[Place]()
        for own, its_stages in zip(self.passes, stages):
            for stage in its_stages:
                calls += [(plan, len(operands)) for plan in stage.schedules]
                operands += [own.places[n] if n >= 0 else extra[n] for n in stage.operands]
        addresses = whole_lines(16 * len(operands))
        rows = [*_fastest_first(self.counts, 1), len(operands)]
        for home, start, nbytes, steps in operands:
            first = start + addresses if home == LOCAL else start
            rows += [home, first, nbytes, *_fastest_first(steps, 0)]
        reserved = addresses + whole_lines(sum(scratch))
        return *link(calls, self.slabs, self.target, rows, reserved), stages

    def _prefetching(self, number: int, stage: Scheduled, plan: AnySchedule) -> AnySchedule:
        """Of the passes that use an array, the busiest asks for its next slab meanwhile."""
        if not isinstance(plan, Schedule):
            return plan
        own, memory = self.passes[number], self.target.memory
        wanted, steps, too_large = [], [0] * len(stage.operands), False
        for operand in large_operands(plan.spec, plan.nest):
            index = stage.operands[operand]
            if index < 0 or (index < len(own.outputs) and (plan.spec.streams or plan.buffer)):
                continue
            place = own.places[index]
            nbytes = own.layouts[index].size * plan.spec.itemsizes[operand]
            if place.home == LOCAL or nbytes * self.slabs < memory.near_bytes:
                continue
            users = [n for n, other in enumerate(self.passes) if place in other.places]
            if 4 * nbytes > memory.second_cache:  # to wait there, so the next block has to do
                too_large = True
                wanted += [operand] * (number == users[0])
            elif number == max(users, key=self._busyness):
                wanted.append(operand)
                steps[operand] = place.steps[-1]
        if not wanted:
            return plan
        spec = plan.spec._replace(prefetched=tuple(wanted), prefetches_slab=not too_large)
        return plan._replace(spec=spec, slab_steps=tuple(steps))

    def _busyness(self, number: int) -> tuple[bool, int]:
        """A pass that writes to memory has no time to spare."""
        outputs, _, places = self.passes[number]
        terms = tuple(node.args[0] for node in reductions(outputs))
        return bool(terms) or places[0].home == LOCAL, operations(terms or outputs)


def _fastest_first(values: Sequence[int], fill: int) -> list[int]:
    return [*values[::-1], *[fill] * (MOST_LOOPS - len(values))]
