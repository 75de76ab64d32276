"""The CPU back end: from passes to launches of kernels."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from .. import _core
from .._llvm.target import CACHE_LINE, Target
from .._lower import NoKernel
from .._lower.launches import Dispatch, Entry, Launch, Refuse, Step
from .._lower.words import Linked, link
from .._symbols import computed, fixed, maximum, minimum
from .._text import counted
from . import rows
from .calls import nested_call
from .plan import CHUNK_BYTES, bursts_of, chunks_of, large_bytes, plan_of

_COARSE = 4  # usual chunks in one that samples frames
_LOADED = attrgetter("loaded")


class Cpu(NamedTuple):
    target: Target
    threads: int = 0  # the limit, if the Program has a pass without nests and is to run here
    is_open: bool = False  # whether it is for an export with open extents

    @property
    def name(self) -> str:
        return "jit"

    def launches(self, steps: Sequence[Step], slabs: tuple[int, ...]) -> list[Launch]:
        if slabs:
            return [rows.launch(steps, slabs, self.target)]
        return self._alone(*steps) if len(steps) == 1 else [self._nested(steps)]

    def load(
        self, launches: Sequence[Launch], homes: Sequence[int], refuse: Refuse | None
    ) -> Entry:
        return _core.execute, link(launches, homes, _linked)

    def describe(self, launch: Launch, threads: int) -> str:
        slabs = f"in {counted(launch.chunks, 'slab')}, " if launch.slabs else ""
        return f"{slabs}threads: {min(threads, launch.most_threads)}"

    def _nested(self, steps: Sequence[Step]) -> Launch:
        from .._lower.nesting import nested

        step, (stage, *padding) = nested(steps)
        if padding:
            raise NoKernel("a destination has padding")
        calls = [nested_call(stage, self.target, large_bytes(self.target), _alignment_offset(step))]
        chunks, dispatch = chunks_of(calls), Dispatch(step.number, stage.title, step.places, calls)
        burst = maximum(chunks // bursts_of(calls), 1)
        most = minimum(maximum(calls[0].nbytes // (2 * CHUNK_BYTES), 1), chunks)
        return Launch([dispatch], chunks, most, burst=burst)

    def _alone(self, step: Step) -> list[Launch]:
        plan = plan_of(step.outputs, step.layouts, self.target, self.is_open, self.threads)
        launches = []
        offset = _alignment_offset(step) if plan.may_stream() else None
        for number, stage in enumerate(plan.stages):
            calls = plan.calls(number, offset)
            chunks = fewest = chunks_of(calls)
            most, bursts = maximum(chunks // 2, 1), bursts_of(calls)
            if not plan.has_nests and self.threads:  # each chunk rereads rows, or all tokens
                rounds = maximum(chunks // (_COARSE * self.threads), 1)
                rounds = minimum(rounds, _COARSE) if plan.multiplies else rounds
                fewest = 1 if self.threads == 1 else self.threads * rounds
                most = minimum(chunks, self.threads)
            chunks = minimum(chunks, maximum(fewest, bursts))
            dispatch = Dispatch(
                step.number, stage.title, step.places_of(stage, plan.scratch_bytes), calls
            )
            launches.append(Launch([dispatch], chunks, most, burst=maximum(chunks // bursts, 1)))
        return launches


def _linked(call: Any) -> Linked:
    address, accumulator_bytes = computed(_LOADED, call.kernel)
    room = call.workspace_bytes(accumulator_bytes)
    return Linked(address, call.tasks, call.length, call.words, room)


def _alignment_offset(step: Step) -> int | None:
    """How far into a cache line all destinations start; None if they are not to be streamed."""
    offsets = {
        None if place.alignment is None else fixed((place.alignment + place.start) % CACHE_LINE)
        for place in step.places[: len(step.outputs)]
    }
    return offsets.pop() if len(offsets) == 1 else None
