"""Groups a nest's tiles into blocks that suit the caches, and orders the blocks.

A kernel call does a range of tasks, each of one or more blocks. Within a block, each dim's rows
come from a small table; from block to block, only the operands' base addresses move.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._layout.axis import Offsets
from ..._layout.index_maths import outer_sum
from ..expr import Expr, loads, reductions, shared_nodes
from ..target import CACHE_LINE, Target
from .nest import Loop, Nest
from .spec import Dim, KernelSpec, NoKernel
from .tile import Side, Tiler

BLOCK_BYTES = 16384  # of all operands together: this block and the next fit the first cache
LONGEST_TABLE = 1024
SHORT_RUN = 4 * CACHE_LINE  # bytes: too few for a core's own prefetcher to follow
STREAMED_RUN = 2 * CACHE_LINE  # memory takes lines in pairs
MOST_STACK_BYTES = 1 << 19  # for the totals of a reduction


class Sweep(NamedTuple):
    """How a block, and the blocks after it, run along one dim."""

    length: int  # indices in a block
    total: int  # indices in all blocks; the last block has what is left, which may be a little more
    valid: int  # of a block's indices, those that are not padding
    rows: tuple[Offsets | None, ...]  # for each operand without a constant stride
    blocks: Loop


class Schedule(NamedTuple):
    spec: KernelSpec
    nest: Nest
    sweeps: tuple[Sweep, ...]  # one for each dim
    outer: tuple[Loop, ...]  # the sweeps' loops over blocks, then the loops outside the tile
    order: tuple[int, ...]  # of `outer`, fastest first
    tasks: int  # a reduction's task has all blocks that add to the same results
    nbytes: int  # read and written

    @property
    def blocks(self) -> int:
        return math.prod(loop.extent for loop in self.outer)

    def describe(self) -> list[str]:
        loops = [str(loop) for loop in reversed(self.nest.loops)]
        loops += [f"{table.shape[1]}:offset table" for table in self.nest.tables]
        dims = [dim for dim in self.spec.dims if dim.size > 1]
        tile = "x".join(str(dim.size) for dim in dims) or "1"
        block = "x".join(str(sweep.length) for sweep in self.sweeps if sweep.length > 1) or "1"
        by_operand = list(zip(*(dim.strides for dim in dims))) if dims else [(None,)]
        scalar = any(
            None in strides and not any(strides) and 2 * self.nest.footprint(n) > self.nest.size
            for n, strides in enumerate(by_operand)
        )
        access = "element by element" if scalar else "vector loads and stores"
        return [
            f"loops {' '.join(loops) or 'none'}",
            f"  tile {tile}, {access}{', streaming' * self.spec.streams}; "
            f"blocks: {self.blocks} of {block}",
        ]


def schedule(
    nest: Nest,
    outputs: tuple[Expr, ...],
    itemsizes: tuple[int, ...],
    target: Target,
    phase: int | None = None,
) -> Schedule:
    """Destinations with a `phase` are large enough to stream, and start that far into a line."""
    total_bytes = sum(node.dtype.itemsize for node in reductions(outputs))
    spec = KernelSpec(outputs, itemsizes, (), reduces=total_bytes > 0, streams=phase is not None)
    shared = loads(shared_nodes(outputs))
    sharing = [spec.first_source + node.value for node in shared]
    overlaps = not target.masks_cheaply and _repeatable(spec, nest)
    tiler = Tiler(
        nest, itemsizes, spec.first_source, target, spec.reduces, sharing, spec.streams, overlaps
    )
    touched = {
        operand: nest.footprint(operand) * itemsizes[operand]
        for operand in range(spec.first_destination, len(itemsizes))
    }
    large = tuple(n for n, nbytes in touched.items() if 8 * nbytes > nest.size * itemsizes[n])
    if sum(touched.values()) >= target.cached_bytes:
        spec = spec._replace(prefetched=large)

    room = BLOCK_BYTES // max(sum(itemsizes[operand] for operand in large), 1)
    plan = _blocked(spec, nest, tiler, max(room, 1), max(sum(touched.values()), nest.size))
    while room > CACHE_LINE and _totals_in_block(plan, True) * total_bytes > BLOCK_BYTES:
        room //= 2
        plan = _blocked(spec, nest, tiler, room, plan.nbytes)
    if _totals_in_block(plan, False) * total_bytes > MOST_STACK_BYTES:
        raise NoKernel("the operands' blocks and steps make the kept axes too irregular")
    if phase is None:
        return plan
    pays = target.streams_well or len(large) > 2 or _run_written(plan) <= SHORT_RUN
    if pays and all(_stores_lines(plan, n, phase) for n in range(len(outputs))):
        return plan
    return schedule(nest, outputs, itemsizes, target)


def _repeatable(spec: KernelSpec, nest: Nest) -> bool:
    """Whether an element may be done twice: not in a sum, or if it could be done in place."""
    if len(spec.outputs) == 1 and spec.outputs[0].op == "load":
        return True
    walks = list(zip(spec.itemsizes, *(loop.strides for loop in nest.loops if loop.valid > 1)))
    first = spec.first_source
    return not spec.reduces and set(walks[:first]).isdisjoint(walks[first:])


def _blocked(spec: KernelSpec, nest: Nest, tiler: Tiler, room: int, nbytes: int) -> Schedule:
    """With blocks of about `room` elements."""
    sides, dims, rest = tiler.sides, tiler.dims(), list(tiler.rest)
    # Blocks follow the destination, whose lines are then finished while they are in the cache.
    # Streamed lines are never there, so then they follow the source.
    followed = sides[-1].runs_in if sides and spec.streams else 0

    def distance(loop: Loop) -> tuple[int, int]:
        return abs(loop.strides[followed]), loop.strides[0]

    lengths = _lengths(sides, dims, spec, room)
    sweeps = [_sweep(*each, bool(spec.prefetched)) for each in zip(sides, dims, lengths)]
    room //= math.prod(sweep.length for sweep in sweeps)

    rows, still = Dim(1, (None,) * len(spec.itemsizes)), Loop(1, (0,) * len(spec.itemsizes))
    for table in nest.tables:
        extent = table.shape[1]
        sweeps.append(Sweep(extent, extent, extent, tuple(table), still))
        dims.append(rows._replace(reduced=spec.reduces and not table[1].any()))
        room //= extent

    # Last dims walk over as many more loops as it takes to make the block worth finding.
    walks = {reduced: Side([]) for reduced in ([True, False] if spec.reduces else [False])}
    room, last = min(room, LONGEST_TABLE), None
    for loop in sorted(rest, key=distance):
        if room < 2 * math.prod(walk.extent for walk in walks.values()):
            break
        last = walks[tiler.is_reduced(loop)]
        last.loops.append(loop)
        rest.remove(loop)
    room //= math.prod(walk.extent for walk in walks.values() if walk is not last)
    for reduced, walk in walks.items():
        walk.loops = walk.loops or [still]
        sweeps.append(_sweep(walk, rows, room if walk is last else walk.extent))
        dims.append(rows._replace(reduced=reduced))

    outer = (*(sweep.blocks for sweep in sweeps), *rest)
    kept = [not dim.reduced for dim in dims] + [not tiler.is_reduced(loop) for loop in rest]
    order = tuple(sorted(range(len(outer)), key=lambda n: (kept[n], distance(outer[n]))))
    tasks = math.prod(loop.extent for loop, is_kept in zip(outer, kept) if is_kept)
    spread = [sweep.total > dim.size for sweep, dim in zip(sweeps, dims) if dim.reduced]
    tiles = [sweep.length / dim.size for sweep, dim in zip(sweeps, dims) if dim.loops]
    spec = spec._replace(
        dims=tuple(dims),
        # A loop of two steps would cost more to start than to run.
        swapped=tiler.overlaps and not spec.streams and len(tiles) > 1 and tiles[0] <= 2 < tiles[1],
        accumulates=any(spread) or not all(kept[len(dims) :]),
        ragged=any(
            dim.loops and not dim.overlaps and (sweep.length % dim.size or sweep.total % dim.size)
            for sweep, dim in zip(sweeps, dims)
        ),
    )
    return Schedule(spec, nest, tuple(sweeps), outer, order, tasks, nbytes)


def _totals_in_block(plan: Schedule, likely: bool) -> int:
    """How many a reduction keeps at once: at most, or given that reduced rows share theirs."""
    return plan.spec.accumulates * math.prod(
        (1 if likely and dim.strides[0] is None else dim.size)
        if dim.reduced
        else -(-sweep.length // dim.size) * dim.size
        for dim, sweep in zip(plan.spec.dims, plan.sweeps)
    )


def _lengths(sides: Sequence[Side], dims: Sequence[Dim], spec: KernelSpec, room: int) -> list[int]:
    """How many indices of each side a block should hold."""
    lengths = [side.extent if side.padding else dim.size for side, dim in zip(sides, dims)]
    free = [n for n, (side, dim) in enumerate(zip(sides, dims)) if dim.loops and not side.padding]
    # In a transposition, the side that blocks do not follow gets runs of just a few lines: each of
    # its indices is another stream for the other side.
    crossed = len(sides) - 1 - spec.streams if sides and sides[-1].runs_in else None
    for number in sorted(free, key=lambda number: number != crossed):
        side = sides[number]
        step = abs(side.loops[0].strides[side.runs_in]) * spec.itemsizes[side.runs_in]
        if number == crossed:
            wanted = (STREAMED_RUN if spec.streams else SHORT_RUN) // step
        else:
            taken = (min(n, other.extent) for n, other in zip(lengths, sides) if other is not side)
            wanted = room // math.prod(taken)
            if crossed is not None and step and len(spec.prefetched) > 2:
                wanted = max(wanted, SHORT_RUN // step)  # however many operands share the room
        wanted = max(wanted, side.size)
        if None in dims[number].strides:
            wanted = min(wanted, LONGEST_TABLE)
        lengths[number] = side.extent if 2 * side.extent <= 3 * wanted else wanted
    return lengths


def _sweep(side: Side, dim: Dim, wanted: int, prefetches: bool = False) -> Sweep:
    """Only the outermost loop of a chain is split, and if it can be, into whole tiles."""
    *inner, top = side.loops
    unit = math.prod(loop.extent for loop in inner)
    grain = dim.size // math.gcd(dim.size, unit)
    steps = wanted // (unit * grain) * grain
    if not steps and prefetches:  # the next block must be near, and a few spare lanes do no harm
        fewest = -(-dim.size // unit) if dim.overlaps else 1
        counts = range(max(wanted // unit, fewest), grain + 1)
        steps = next(n for n in counts if 8 * (-unit * n % dim.size) <= unit * n)
    steps = min(steps or grain, top.extent)
    if side.padding or wanted >= side.extent:
        steps = top.extent
    count, left = divmod(top.extent, steps)
    joined = left if dim.overlaps and unit * left < dim.size else 0  # too few for their own block
    count += left > joined
    loops = [*inner, top._replace(extent=steps + joined)]
    rows = tuple(
        _row_offsets(loops, operand) if stride is None else None
        for operand, stride in enumerate(dim.strides)
    )
    blocks = Loop(count, tuple(stride * steps * (count > 1) for stride in top.strides))
    return Sweep(unit * steps, side.extent, unit * steps - side.padding, rows, blocks)


def _row_offsets(loops: Sequence[Loop], operand: int) -> Offsets:
    offsets = np.zeros(1, np.int64)
    for loop in loops:
        steps = np.arange(loop.extent, dtype=np.int64) * loop.strides[operand]
        offsets = (steps[:, None] + offsets).reshape(-1)
    return offsets


def _run_written(plan: Schedule) -> int:
    """How many bytes of the first destination a block writes in a row, on average."""
    terms = [
        np.arange(sweep.length) * (dim.strides[0] or 0) if sweep.rows[0] is None else sweep.rows[0]
        for dim, sweep in zip(plan.spec.dims, plan.sweeps)
    ]
    offsets = np.sort(outer_sum(0, terms), axis=None)
    runs = 1 + int(np.count_nonzero(np.diff(offsets) > 1))
    return offsets.size * plan.spec.itemsizes[0] // runs


def _stores_lines(plan: Schedule, output: int, phase: int) -> bool:
    """Whether every row of a tile is whole cache lines. Streaming parts of one is far slower."""
    itemsize = plan.spec.itemsizes[output]
    lanes = [(d.strides[output] or 0, d.size) for d in plan.spec.dims if d.strides[output]]
    row = math.prod(size for _, size in lanes)
    if row != 1 + sum(stride * (size - 1) for stride, size in lanes):
        return False
    starts = [loop.strides[output] for loop in plan.outer]
    tables = [sweep.rows[output] for sweep in plan.sweeps]
    common = math.gcd(*starts, *(int(np.gcd.reduce(t)) for t in tables if t is not None))
    common = math.gcd(common * itemsize, phase + plan.nest.offsets[output] * itemsize)
    return math.gcd(row * itemsize, common) % CACHE_LINE == 0
