"""Groups a nest's tiles into blocks, and orders the blocks.

A kernel call does a range of tasks, each of one or more blocks. Within a block, each dim's rows
come from a small table; from block to block, only the operands' base addresses move.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._layout.axis import Offsets
from .._llvm.target import CACHE_LINE
from .._lower.nest import Loop, Nest
from .._symbols import either, exceeds, gcd, maximum, minimum
from .buffering import Buffer
from .spec import Dim, KernelSpec
from .tile import Chain, Tiling

LONGEST_TABLE = 1024
SHORT_RUN = 4 * CACHE_LINE  # bytes: too few for a core's own prefetcher to follow


class Blocking(NamedTuple):
    """In a transposition, blocks follow one side, and give the other only short runs: each of its
    indices is another stream for the first."""

    nbytes: int  # of all operands together
    run: int  # bytes
    follows_source: bool


class Sweep(NamedTuple):
    """How a block, and the blocks after it, run along one dim."""

    length: int  # indices in a block
    total: int  # indices in all blocks; the last block has what is left, which may be a little more
    valid: int  # of a block's indices, those that are not padding
    blocks: Loop
    chain: tuple[Loop, ...] = ()  # the loops within a block, innermost first
    tables: tuple[Offsets, ...] = ()  # for each operand, what holds instead of the chain

    @property
    def last(self) -> int:
        """Indices in the last block."""
        return self.total - self.length * (self.blocks.extent - 1)


class Schedule(NamedTuple):
    spec: KernelSpec
    nest: Nest
    sweeps: tuple[Sweep, ...]  # one for each dim
    outer: tuple[Loop, ...]  # the sweeps' loops over blocks, then the loops outside the tile
    ranks: tuple[tuple[int, ...], ...]  # of `outer`: the lowest is the fastest
    tasks: int  # a reduction's task has all blocks that add to the same results
    choice: tuple[Tiling, Blocking]
    buffer: Buffer | None = None
    slab_steps: tuple[int, ...] = ()  # for each operand, the bytes to the slab that is prefetched

    @property
    def nbytes(self) -> int:
        """Read and written."""
        return maximum(touched_bytes(self.spec, self.nest), self.nest.size)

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
        if self.spec.streams:
            access += ", streaming"
        if self.spec.buffered:
            access += ", buffered and streamed"
        if self.spec.interleaved:
            access += ", pages in turn"
        return [
            f"loops {' '.join(loops) or 'none'}",
            f"  tile {tile}, {access}; blocks: {self.blocks} of {block}",
        ]


def touched_bytes(spec: KernelSpec, nest: Nest) -> int:
    operands = range(spec.first_destination, len(spec.itemsizes))
    footprints = [(nest.footprint(operand), spec.itemsizes[operand]) for operand in operands]
    # Numbers do not count, so that it makes no difference whether two equal ones are one operand.
    return sum([count * size for count, size in footprints if count != 1])


def large_operands(spec: KernelSpec, nest: Nest) -> tuple[int, ...]:
    """Those that are not, or hardly, broadcast."""
    operands = range(spec.first_destination, len(spec.itemsizes))
    return tuple(operand for operand in operands if 8 * nest.footprint(operand) > nest.size)


def blocked(spec: KernelSpec, nest: Nest, tiling: Tiling, blocking: Blocking) -> Schedule:
    chains, dims, rest = tiling.chains, list(tiling.dims), list(tiling.rest)
    followed = chains[-1].runs_in if chains and blocking.follows_source else 0
    element_bytes = sum(spec.itemsizes[operand] for operand in large_operands(spec, nest))
    room = max(blocking.nbytes // max(element_bytes, 1), 1)

    def distance(loop: Loop) -> tuple[int, int]:
        return abs(loop.strides[followed]), loop.strides[0]

    def is_reduced(loop: Loop) -> bool:
        return spec.reduces and not loop.strides[1]

    lengths = _lengths(chains, dims, spec, blocking, room)
    sweeps = [_sweep(*each, bool(spec.prefetched)) for each in zip(chains, dims, lengths)]
    room //= math.prod(sweep.length for sweep in sweeps)

    rows, still = Dim(1, (None,) * len(spec.itemsizes)), Loop(1, (0,) * len(spec.itemsizes))
    for table in nest.tables:
        extent = table.shape[1]
        sweeps.append(Sweep(extent, extent, extent, still, tables=tuple(table)))
        dims.append(rows._replace(reduced=spec.reduces and not table[1].any()))
        room //= extent

    # Last dims walk over as many more loops as it takes to make the block worth finding.
    walks = {reduced: Chain([]) for reduced in ([True, False] if spec.reduces else [False])}
    room, last = minimum(room, LONGEST_TABLE), None
    for loop in sorted(rest, key=distance):
        if last and room < 2 * math.prod(walk.extent for walk in walks.values()):
            break
        last = walks[is_reduced(loop)]
        last.loops.append(loop)
        rest.remove(loop)
    room //= math.prod(walk.extent for walk in walks.values() if walk is not last)
    for reduced, walk in walks.items():
        walk.loops = walk.loops or [still]
        sweeps.append(_sweep(walk, rows, room if walk is last else walk.extent))
        dims.append(rows._replace(reduced=reduced))

    outer = (*(sweep.blocks for sweep in sweeps), *rest)
    kept = [not dim.reduced for dim in dims] + [not is_reduced(loop) for loop in rest]
    ranks = tuple([(is_kept, *distance(loop)) for loop, is_kept in zip(outer, kept)])
    tasks = math.prod(loop.extent for loop, is_kept in zip(outer, kept) if is_kept)
    spread = [sweep.total > dim.size for sweep, dim in zip(sweeps, dims) if dim.reduced]
    looping = [(sweep, dim) for sweep, dim in zip(sweeps, dims) if dim.loops]
    long = [exceeds(sweep.length, 2 * dim.size) for sweep, dim in looping]
    cut = [s.length % dim.size + s.total % dim.size for s, dim in looping if not dim.overlaps]
    may_swap = tiling.overlaps and not spec.streams and len(long) > 1
    spec = spec._replace(
        dims=tuple(dims),
        # A loop of two steps would cost more to start than to run.
        swapped=(1 - long[0]) * long[1] if may_swap else 0,
        accumulates=any(spread) or not all(kept[len(dims) :]),
        ragged=minimum(sum(cut), 1),
    )
    return Schedule(spec, nest, tuple(sweeps), outer, ranks, tasks, (tiling, blocking))


def _lengths(
    chains: Sequence[Chain], dims: Sequence[Dim], spec: KernelSpec, blocking: Blocking, room: int
) -> list[int]:
    """How many indices of each chain a block of `room` elements should hold."""
    lengths = [chain.extent if chain.padding else dim.size for chain, dim in zip(chains, dims)]
    free = [
        n for n, (chain, dim) in enumerate(zip(chains, dims)) if dim.loops and not chain.padding
    ]
    crossed = None
    if chains and chains[-1].runs_in:
        crossed = len(chains) - (2 if blocking.follows_source else 1)
    for number in sorted(free, key=lambda number: number != crossed):
        chain = chains[number]
        step = abs(chain.loops[0].strides[chain.runs_in]) * spec.itemsizes[chain.runs_in]
        if number == crossed:
            wanted = blocking.run // step
        else:
            taken = (
                minimum(n, other.extent) for n, other in zip(lengths, chains) if other is not chain
            )
            wanted = room // math.prod(taken)
            if crossed is not None and step and len(spec.prefetched) > 2:
                wanted = maximum(wanted, SHORT_RUN // step)  # however many operands share the room
        wanted = maximum(wanted, dims[number].size)
        if None in dims[number].strides:
            wanted = minimum(wanted, LONGEST_TABLE)
        lengths[number] = either(exceeds(2 * chain.extent, 3 * wanted), wanted, chain.extent)
    return lengths


def _sweep(chain: Chain, dim: Dim, wanted: int, prefetches: bool = False) -> Sweep:
    """Only the outermost loop of a chain is split, and if it can be, into whole tiles."""
    *inner, top = chain.loops
    unit = math.prod(loop.extent for loop in inner)
    grain = dim.size // gcd(dim.size, unit) if dim.size > 1 else 1
    steps = wanted // (unit * grain) * grain
    if (
        prefetches and grain > 1 and not steps
    ):  # the next block must be near, and a few spare lanes do no harm
        fewest = -(-dim.size // unit) if dim.overlaps else 1
        steps = maximum(wanted // unit, fewest)
        while 8 * (-unit * steps % dim.size) > unit * steps:
            steps += 1
    else:
        steps = maximum(steps, grain)
    is_cut = 0 if chain.padding else exceeds(chain.extent, wanted)
    steps = either(is_cut, minimum(steps, top.extent), top.extent)
    count, left = divmod(top.extent, steps)
    # What is left joins the last block if it is less than a tile.
    apart = minimum(unit * left // dim.size if dim.overlaps else left, 1)
    count, joined = count + apart, left * (1 - apart)
    loops = [*inner, top._replace(extent=steps + joined)]
    blocks = Loop(count, tuple(stride * steps for stride in top.strides))
    return Sweep(unit * steps, chain.extent, unit * steps - chain.padding, blocks, tuple(loops))
