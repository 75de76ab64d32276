"""Rows: passes that hand a temporary on run slab by slab, so the data makes one trip from memory.

softmax along c of nchw     for n, for some rows of h:  maximum, exp, sum, product
"""

from collections.abc import Iterator

from ..._expr import samples
from ..._llvm.target import Memory
from ..._symbols import minimum
from ..aliasing import Distances
from ..program import Builder, Program
from . import sizing
from .emitting import emit
from .grouping import Group, largest_bytes
from .nesting import in_nested_rows
from .sizing import is_seed, may_pay, saved_bytes, ways_to_cut


def rewritten(
    program: Program,
    distances: Distances,
    memory: Memory,
    nests: bool = True,
    in_parts: bool = False,
) -> Iterator[Program]:
    """What a CPU should try before the Program as it is, the best first."""
    is_large = may_pay(program)
    nested = in_nested_rows(program, distances) if nests else program
    views = [view for step in nested.passes if step.rows for view in step.views]
    # Slabs can take in the passes around a nest too, which saves a trip to memory.
    if views and not (is_large and any(nested.slots[v.slot].role == "temporary" for v in views)):
        yield nested
    if is_large or in_parts:
        yield in_rows(program, distances, memory, in_parts)


def in_rows(program: Program, distances: Distances, memory: Memory, in_parts: bool) -> Program:
    """With `in_parts`, slabs are all that threads can share, so small frames get some too."""
    # Outs that interleave, as a record's members do, are written whole and in order.
    interleaved = {slot for pair, apart in distances if apart for slot in pair}
    if any(program.slots[slot].role != "out" for slot in interleaved):
        return program
    homes = list(range(len(program.slots)))  # one number for all slots that overlap
    for (first, second), _ in distances:
        old, new = homes[first], homes[second]
        homes = [new if home == old else home for home in homes]
    uncut = {homes[slot] for slot in interleaved}

    builder, rest = Builder(program.slots), list(program.passes)
    while rest:
        budget, least, best = memory, sizing.LEAST_BYTES, None
        if in_parts and samples(rest[0].outputs):
            budget, least = (
                memory._replace(second_cache=minimum(memory.second_cache, largest_bytes(rest[0]))),
                0,
            )
        groups = (
            Group(program.slots, homes, uncut, rest, loops) for loops in ways_to_cut(rest, budget)
        )
        for group in groups if is_seed(rest[0], program.slots, least) else ():
            best = group if not best or saved_bytes(group) > saved_bytes(best) else best
            if saved_bytes(best) and not any(
                largest_bytes(step) >= sizing.LEAST_BYTES for step in best.after
            ):
                break
        if best and saved_bytes(best):
            builder.passes += best.before
            emit(builder, best, memory)
            rest = best.after
        else:
            builder.passes.append(rest.pop(0))
    return Program(builder.slots, builder.passes, program.results)
