"""From a nest to a kernel with its parameters.

Scheduling takes more paths than all else, so it has its own classes of shapes. The class of a
whole call then does not depend on its tiles and blocks.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from .._caches import budgeted
from .._core import packed_words
from .._expr import Expr
from .._layout import Layout
from .._llvm.target import Target
from .._lower.nest import Nest
from .._lower.stage import Stage
from .._symbols import Family, computed, fixed
from .blocks import Schedule, large_operands
from .codegen.parameters import buffer_bytes, encode, kept_tiles
from .kernels import Kernel, kernel_for
from .schedule import interleaving, pinned, row_collisions, schedule
from .spec import KernelSpec


class Prefetch(Enum):
    """What a pass that works slab by slab does about an operand."""

    NOTHING = auto()
    NEXT_SLAB = auto()
    NEXT_BLOCK = auto()  # a slab of it is too large to wait in the cache
    LEFT_TO_ANOTHER = auto()  # the same, but another pass asks for its next block


class Call(NamedTuple):
    kernel: Kernel
    words: bytes
    length: int  # of the words
    tasks: int
    nbytes: int  # read and written
    buffer_bytes: int
    kept_tiles: int = 0  # each needs a set of accumulators
    collisions: int = 0  # at least 1 if its rows evict each other
    describe: Callable[[], list[str]] = list

    def workspace_bytes(self, accumulator_bytes: int) -> int:
        return self.buffer_bytes + self.kept_tiles * accumulator_bytes


class _Problem(NamedTuple):
    """All that a schedule depends on but sizes."""

    outputs: tuple[Expr, ...]
    itemsizes: tuple[int, ...]
    target: Target
    alignment_offset: int | None
    prefetches: tuple[Prefetch, ...]


def call_for(
    nest: Nest,
    stage: Stage,
    target: Target,
    alignment_offset: int | None = None,
    prefetches: tuple[Prefetch, ...] = (),
    slab_steps: tuple[int, ...] = (),
) -> Call:
    problem = _Problem(stage.outputs, stage.itemsizes, target, alignment_offset, prefetches)
    family = _family(problem)
    facts = computed(partial(_facts, problem) if nest.tables else family, nest, slab_steps)
    return Call(*facts, lambda: _schedule(problem, nest, slab_steps).describe())  # type: ignore[call-arg]


def pinned_call(nest: Nest, stage: Stage, target: Target) -> Call:
    """For open extents. It is one kernel, whose parameters are part of the caller's trace."""
    plan = pinned(nest, stage.outputs, stage.itemsizes, target)
    work = plan.tasks, plan.nbytes, 0, kept_tiles(plan)
    return Call(kernel_for(fixed(plan.spec), target), *encode(plan), *work)


def sampling_call(output: Expr, layouts: Sequence[Layout], target: Target) -> Call:
    from .sampling import schedule as sampling

    return _call_of(sampling.schedule(output, layouts, target), target)


def nested_call(
    stage: Stage, target: Target, large_bytes: int, alignment_offset: int | None
) -> Call:
    from .nested import schedule as nested

    return _call_of(nested.schedule(stage, target, large_bytes, alignment_offset), target)


def _call_of(plan: Any, target: Target) -> Call:
    """For a schedule that has listed its kernel's words."""
    spec, words, tasks, nbytes, room, *_ = plan
    code = packed_words(*words)
    return Call(
        kernel_for(spec, target), code, len(words), tasks, nbytes, room, describe=plan.describe
    )


def product_calls(
    output: Expr, layouts: Sequence[Layout], target: Target, threads: int
) -> tuple[list[tuple[Stage, list[Call]]], int]:
    """Each stage with its call, and the scratch bytes that they share."""
    from .products import schedule as products

    parts, words, scratch_bytes = products.schedule(output, layouts, target, threads)
    code, stages = packed_words(*words), []
    for part in parts:
        title, operands, spec, *work = part
        call = Call(kernel_for(spec, target), code, len(words), *work, describe=part.describe)  # type: ignore[misc, arg-type]
        stages.append((Stage(title, operands, (output,), (), ()), [call]))
    return stages, scratch_bytes


@budgeted(512)
def _family(problem: _Problem) -> Family:
    return Family(partial(_facts, problem))


def _facts(problem: _Problem, nest: Nest, slab_steps: tuple[int, ...]) -> tuple[Any, ...]:
    plan, target = _schedule(problem, nest, slab_steps), problem.target
    work = plan.tasks, plan.nbytes, buffer_bytes(plan), kept_tiles(plan)
    collisions = 0 if plan.spec.reduces else row_collisions(plan, target.memory)
    variants = _variants(fixed(plan.spec._replace(ragged=0, swapped=0)), target)
    kernel = computed(operator.getitem, variants, 2 * plan.spec.swapped + plan.spec.ragged)
    return kernel, *encode(plan), *work, collisions


@budgeted(256)
def _variants(spec: KernelSpec, target: Target) -> list[Kernel]:
    flags = itertools.product((0, 1), repeat=2)
    return [kernel_for(spec._replace(swapped=a, ragged=b), target) for a, b in flags]


def _schedule(problem: _Problem, nest: Nest, slab_steps: tuple[int, ...]) -> Schedule:
    *arguments, prefetches = problem
    plan = schedule(nest, *arguments)  # type: ignore[arg-type]
    spec = plan.spec
    # What is stored past the cache is not fetched into it.
    first = spec.first_source if spec.streams or plan.buffer else 0
    operands = [n for n in large_operands(spec, nest) if n >= first] if prefetches else []
    wanted = [n for n in operands if prefetches[n] in (Prefetch.NEXT_SLAB, Prefetch.NEXT_BLOCK)]
    if not wanted:
        return interleaving(plan, problem.target)
    by_slabs = all(prefetches[n] in (Prefetch.NOTHING, Prefetch.NEXT_SLAB) for n in operands)
    spec = spec._replace(prefetched=tuple(wanted), prefetches_slab=by_slabs)
    return plan._replace(spec=spec, slab_steps=slab_steps)
