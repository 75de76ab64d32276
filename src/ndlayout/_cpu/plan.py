"""Plans a pass for a CPU: lowers it, and schedules each of its nests."""

from collections.abc import Sequence

from .._caches import budgeted
from .._dtypes import bytes_for
from .._expr import Expr, dots, is_narrow_sum, reductions, samples, with_float64_sums
from .._layout import Layout
from .._llvm.support import why_no_kernel
from .._llvm.target import LEAST_STREAM_BYTES, Target
from .._lower import NoKernel
from .._lower.elementwise import lower_elementwise
from .._lower.launches import BURST
from .._lower.stage import Stage
from .._symbols import maximum, minimum
from .calls import Call, Prefetch, call_for, pinned_call, product_calls, sampling_call
from .schedule import from_line_starts

CHUNK_BYTES = 1 << 17  # read and written at a go; less is not worth waking a thread for
BURST_BYTES = BURST * CHUNK_BYTES
STREAM_BYTES = 8 << 20  # an output this large would only push its own input out of the cache
ENOUGH_TASKS = 128  # two for each of 64 threads
SCRATCH_BYTES = 4 << 20  # for the totals of a reduction's shares


class Plan:
    """No layout is empty. Raises NoKernel if NumPy has to do the pass.
    With `is_open`, it is for an export whose sizes are symbols. `threads` is their limit, if known.

    Lowerings that most passes do without are imported on first need, to keep a first call short.
    """

    def __init__(
        self,
        outputs: tuple[Expr, ...],
        layouts: Sequence[Layout],
        target: Target,
        is_open: bool = False,
        threads: int = 0,
    ) -> None:
        if not all(map(is_narrow_sum, reductions(outputs))):  # a variance needs its sum exact
            outputs = with_float64_sums(outputs)
        if reason := why_no_kernel(outputs):
            raise NoKernel(reason)
        self.target, self.scratch_bytes, self.is_open = target, 0, is_open
        self.samples, self.reduces = bool(samples(outputs)), bool(reductions(outputs))
        self.multiplies = bool(dots(outputs))
        self.has_nests = not (self.samples or self.multiplies)
        self.written_bytes = bytes_for(layouts[0]._padded, outputs[0].dtype)
        self._cached: dict[int, tuple[Stage, list[Call]]] = {}  # by the stage's identity
        if self.samples:
            self.stages = [stage := Stage("pixels", tuple(range(len(layouts))), outputs, (), ())]
            self._cached[id(stage)] = stage, [sampling_call(outputs[0], layouts, target)]
        elif self.multiplies:
            planned, self.scratch_bytes = product_calls(outputs[0], layouts, target, threads)
            self.stages = [stage for stage, _ in planned]
            self._cached = {id(entry[0]): entry for entry in planned}
        elif self.reduces:
            from .._lower.reduction import Parallelism, Reduction

            parallelism = Parallelism(
                lambda stage: tasks_of(self._through_cache(stage)),
                ENOUGH_TASKS,
                CHUNK_BYTES,
                SCRATCH_BYTES,
                most_task_bytes=0 if is_open else 2 * BURST_BYTES,
            )
            if is_open:  # how terms are shared out would make many classes
                parallelism = parallelism._replace(tasks=1, scratch_bytes=1 << 62)
            lowered = Reduction(outputs, layouts, parallelism)
            self.stages, self.scratch_bytes = lowered.stages, lowered.scratch_bytes
        else:
            self.stages = lower_elementwise(outputs, layouts)

    def calls(
        self,
        number: int,
        alignment_offset: int | None = None,
        prefetches: tuple[Prefetch, ...] = (),
        slab_steps: tuple[int, ...] = (),
    ) -> list[Call]:
        """Of a stage. Destinations that start `alignment_offset` into a line may stream."""
        stage = self.stages[number]
        offset = alignment_offset if stage.overwrites else None
        if not self.has_nests or (offset is None and not prefetches):
            return self._through_cache(stage)
        nests = stage.nests
        if offset is not None:
            nests = [
                part for n in nests for part in from_line_starts(n, stage.itemsizes[0], offset)
            ]
        return [call_for(n, stage, self.target, offset, prefetches, slab_steps) for n in nests]

    def may_stream(self) -> bool:
        """Whether it does better past the cache."""
        nbytes, large = self.written_bytes, large_bytes(self.target)
        is_plain = self.has_nests and not (self.reduces or self.is_open)
        if not is_plain or nbytes < min(large, LEAST_STREAM_BYTES):
            return False
        if nbytes >= large or not self.target.memory.streams_well:
            return nbytes >= large
        calls = [call for stage in self.stages for call in self._through_cache(stage)]
        moved = sum([call.nbytes for call in calls])
        # One comparison, so that it makes only two classes. The first term is for eviction.
        reasons = [minimum(2 * nbytes // large, moved // (2 * large))]
        reasons += [minimum(call.collisions, 2 * call.nbytes // moved) for call in calls]
        return maximum(*reasons) > 0

    def _through_cache(self, stage: Stage) -> list[Call]:
        if id(stage) not in self._cached:
            make = pinned_call if self.is_open else call_for
            self._cached[id(stage)] = stage, [make(n, stage, self.target) for n in stage.nests]
        return self._cached[id(stage)][1]


plan_of = budgeted(256)(Plan)


def large_bytes(target: Target) -> int:
    return max(STREAM_BYTES, target.memory.cached_bytes)


def tasks_of(calls: Sequence[Call]) -> int:
    return maximum(*[call.tasks for call in calls])


def chunks_of(calls: Sequence[Call]) -> int:
    moved = sum([call.nbytes for call in calls])
    return minimum(maximum(moved // CHUNK_BYTES, 1), tasks_of(calls), 1 << 20)


def bursts_of(calls: Sequence[Call]) -> int:
    """How often one thread would look for Ctrl-C."""
    return maximum(sum([call.nbytes for call in calls]) // BURST_BYTES, 1)
