"""What a candidate costs on a machine, in the time of one shuffle. Only the order matters."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from .._dtypes import is_floating
from .._expr import EXPENSIVE, Expr, Op, walk
from .._llvm.target import Target
from .._lower.nest import Nest
from .._symbols import either, exceeds, gcd, maximum, minimum
from .blocks import Schedule, large_operands
from .spec import Dim, KernelSpec
from .tile import Tiling


def tiling_cost(spec: KernelSpec, nest: Nest, target: Target, tiling: Tiling) -> float:
    """Of a transposition's instructions, spare lanes included."""
    chains, dims, rest, _ = tiling
    costs, memory, width = target.costs, target.memory, target.vector_bytes
    elements = math.prod([dim.size for dim in dims])
    registers = max(elements * min(spec.itemsizes) / width, 1)
    cost = costs.tile + costs.spill * max(registers - target.registers / 2, 0)
    cost += (
        costs.operation * operations(spec.outputs) * max(elements * max(spec.itemsizes) / width, 1)
    )

    for operand in large_operands(spec, nest):
        size, stores = spec.itemsizes[operand], operand < spec.first_source
        lanes, rows, masked = 1, 1, False
        starts, pitch = gcd(0, *[loop.strides[operand] for loop in rest]), 0
        for chain, dim in zip(chains, dims):
            stride = dim.strides[operand]
            if stride is None:
                rows *= minimum(dim.size, chain.extent) if stores else dim.size
                reach = 1
                for loop in chain.loops:
                    starts = gcd(starts, loop.strides[operand])
                    pitch = gcd(pitch, loop.strides[operand] * exceeds(dim.size, reach))
                    reach *= loop.extent
            elif stride:
                lanes, masked = max(lanes, abs(stride) * dim.size), masked or dim.short
                starts = gcd(starts, stride * dim.size if dim.loops else 0)
        straddling = maximum(min(lanes * size, width) - gcd(starts * size, memory.line), 0)
        each = (costs.store if stores else costs.load) * (1 + 0.75 * straddling / memory.line)
        cost += rows * -(-lanes * size // width) * (each + (costs.mask if masked else 0))
        direct = not stores or not (spec.streams or spec.buffered)
        if direct and operand in spec.prefetched:
            cost += rows * -(-lanes * size // memory.line) * costs.load
        # A line that is read in parts has to outlast the rows of the next few tiles.
        needed = rows * (1 if stores else max(memory.line // (lanes * size), 1))
        if direct:
            held = memory.rows_held(memory.first_cache, pitch * size)
            cost += rows * costs.eviction * exceeds(needed, held)

        if not stores:
            # Each stage of shuffles halves the number of registers that a result draws on.
            room = min(width // min(size, spec.itemsizes[0]), elements)
            common = map(min, _in_a_register(dims, 0, room), _in_a_register(dims, operand, room))
            cost += registers * max(math.log2(room / math.prod(common)), 0)

    tiles = [-(-chain.extent // dim.size) for chain, dim in zip(chains, dims)]
    # Two tiles leave lines half done, and make a loop that costs more to start than to run.
    cost += costs.line * sum([exceeds(count, 1) * exceeds(3, count) for count in tiles])
    return cost * math.prod(tiles) * math.prod([loop.extent for loop in rest])


def blocking_cost(target: Target, plan: Schedule) -> float:
    """Of what differs between the ways to group one kind of tile."""
    spec, costs, memory = plan.spec, target.costs, target.memory
    along = [
        (sweep.blocks.extent - 1) * -(-sweep.length // dim.size) + -(-sweep.last // dim.size)
        for sweep, dim in zip(plan.sweeps, spec.dims)
    ]
    tiles = math.prod(along) * math.prod([loop.extent for loop in plan.outer[len(along) :]])
    inner = [number for number, dim in enumerate(spec.dims) if dim.loops][:2]
    each = [tiles // along[number] * plan.sweeps[number].blocks.extent for number in inner]
    starts = either(spec.swapped, each[-1], each[0])
    cost = costs.block * plan.blocks + costs.loop * starts

    loops = [loop for sweep in plan.sweeps for loop in sweep.chain]
    elements = math.prod([dim.size for dim in spec.dims])
    blocks = plan.nest.size / math.prod([sweep.length for sweep in plan.sweeps])
    for operand in large_operands(spec, plan.nest):
        size, run, runs, pitch = spec.itemsizes[operand], 1, 1, 0
        moves = [
            (abs(loop.strides[operand]), loop.extent) for loop in loops if loop.strides[operand]
        ]
        for stride, extent in sorted(moves, key=lambda move: move[0]):
            jumps = exceeds(abs(stride - run) + runs, 1) * exceeds(extent, 1)
            run, runs = run * either(jumps, 1, extent), runs * either(jumps, extent, 1)
            pitch = gcd(pitch, stride * jumps)
        evicted = exceeds(runs, memory.rows_held(memory.second_cache, pitch * size))
        cost += blocks * runs * (costs.run + costs.eviction * evicted)
        cost += costs.line * tiles * elements * size / memory.line
    return cost


def _in_a_register(dims: Sequence[Dim], operand: int, lanes: int) -> list[float]:
    """How many indices of each dim. Short rows are joined."""
    counts, left = [1.0] * len(dims), float(lanes)
    for _, n in sorted([(abs(d.strides[operand] or lanes << 10), n) for n, d in enumerate(dims)]):
        counts[n] = min(dims[n].size, left)
        left /= counts[n]
    return counts


@lru_cache(maxsize=256)
def operations(roots: Iterable[Expr]) -> int:
    """Roughly, the instructions for one vector."""
    return sum(instructions(node) for node in walk(roots) if node.args)


def instructions(node: Expr) -> int:
    rounds = is_floating(node.dtype) and node.dtype.itemsize < 4 and node.dtype.kind != "f"
    return 20 if node.op in EXPENSIVE else 7 if rounds or node.op == Op.ROUND else 1
