"""The code for one tile: load, bring into one order, compute, store."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from ..._expr import EXPENSIVE, Expr, Op, anchors, loads, walk
from ..._llvm import casts
from ..._llvm.casts import as_stored, element_of
from ..._llvm.ir import Vector
from ..._llvm.operations import compute
from ..._llvm.target import Target
from ..spec import KernelSpec
from .access import Access, Address, Tile
from .gathers import Indexed
from .outlining import INPUTS, is_long, outlined
from .shuffle import Arrangement, Ids, Registers, packed

_INT32 = np.dtype(np.int32)


class TileBody:
    def __init__(
        self, tile: Tile, spec: KernelSpec, addresses: Sequence[Address], target: Target
    ) -> None:
        self.b, self.tile, self.spec, self.target = tile.b, tile, spec, target
        self.addresses = addresses

    def emit(self, stream: bool, reduced: Mapping[Expr, Registers] | None = None) -> None:
        """Stores the outputs. `reduced` has the values of the reductions that they use."""
        outputs, first = self.spec.outputs, self.spec.first_destination
        stores = [self.access(n, stores=True, node=node) for n, node in enumerate(outputs, first)]
        goal = packed(stores[0].rows(), stores[0].lanes)
        order = self._source_order(stores[0]) or goal
        known = {
            node: [vector for vector, _ in held.routed(held.arrangement(), order).held]
            for node, held in (reduced or {}).items()
        }
        for output, store, vectors in zip(outputs, stores, self.evaluate(outputs, order, known)):
            stored = (as_stored(self.b, vector, output.dtype) for vector in vectors)
            held = [(self._without_padding(vector, ids), ids) for vector, ids in zip(stored, order)]
            store.store(Registers(self.b, held).routed(order, goal), stream)

    def hoist(self, inner: int, kept_only: bool) -> None:
        for access in self._accesses(kept_only):
            access.hoist(inner)

    def hoist_rows(self, inner: int, kept_only: bool) -> None:
        for access in self._accesses(kept_only):
            access.hoist_rows(inner)

    def _accesses(self, kept_only: bool) -> Iterator[Access]:
        spec = self.spec
        for number in range(spec.first_destination, spec.first_source):
            yield self.access(number, stores=True)
        for node in walk(spec.outputs, into_reductions=not kept_only):
            if node.op == Op.LOAD:
                yield self.access(spec.first_source + node.value, False, node)

    def evaluate(
        self, roots: Sequence[Expr], order: Arrangement, known: dict[Expr, list[Vector]]
    ) -> list[list[Vector]]:
        """For each root, its values in the registers of `order`."""
        nodes = walk(roots, into_reductions=False, leaves=(Op.SHARED, Op.INDEX))
        inputs = (node for node in nodes if node.op in INPUTS)
        known |= (self._input(node, nodes, roots, order) for node in inputs)
        known |= self._shared([node for node in nodes if node.op == Op.SHARED], order)
        if is_long(nodes, len(order)) and len(set(map(len, order))) == 1:
            return outlined(self.b, roots, nodes, known, (len(order), len(order[0])), self.target)
        count, results = _interleaved(nodes, order, self.target), []
        for first in range(0, len(order), count):
            size = len(order[first])
            values = {
                node: self.b.joined(vectors[first : first + count], count * size)
                for node, vectors in known.items()
            }
            for node in nodes:
                if node not in values and node.op not in INPUTS:
                    args = [values[arg] for arg in node.args]
                    values[node] = compute(self.b, node, args, count * size, self.target)
            for part in (range(n * size, (n + 1) * size) for n in range(count)):
                results.append([self.b.shuffle(values[root], None, part) for root in roots])
        return [list(vectors) for vectors in zip(*results)]

    def access(self, operand: int, stores: bool, node: Expr | None = None) -> Access:
        element = element_of(node.dtype) if node else f"i{8 * self.spec.itemsizes[operand]}"
        return Access(self.tile, operand, element, self.addresses[operand], self.target, stores)

    def _source_order(self, store: Access) -> Arrangement | None:
        """That of the one full source, if results are narrower and so cheaper to transpose."""
        spec, elements = self.spec, sorted(chain(*store.rows()))
        if spec.reduces or len(spec.outputs) > 1 or anchors(spec.outputs):
            return None
        sources = (self.access(n, False) for n in range(spec.first_source, len(spec.itemsizes)))
        full = [source for source in sources if sorted(chain(*source.rows())) == elements]
        narrows = len(full) == 1 and full[0].itemsize > store.itemsize
        return packed(full[0].rows(), store.lanes) if narrows else None

    def _input(
        self, load: Expr, nodes: list[Expr], roots: Sequence[Expr], order: Arrangement
    ) -> tuple[Expr, list[Vector]]:
        """A source's values for each register of `order`, and the node that they stand for."""
        if load.op == Op.LOAD:
            access = self.access(self.spec.first_source + load.value, stores=False, node=load)
            registers = access.load()
        else:
            where = self.tile, self.spec, self.addresses, self.target
            indexed = Indexed(load, *where, lambda root, order: self.evaluate([root], order, {})[0])
            if not indexed.in_rows:
                return load, indexed.lanes(order)
            access, registers = indexed.access, indexed.rows()
        node, wanted = load, [tuple(map(access.representative, ids)) for ids in order]
        goal = _distinct(wanted)
        users = [user for user in nodes if load in user.args]
        cast = (
            users[0] if len(users) == 1 and load not in roots and users[0].op == Op.CAST else None
        )
        if cast and load.dtype.kind in "iu" and load.dtype.itemsize == 1 < cast.dtype.itemsize // 2:
            words = registers.widened(wanted, signed=load.dtype.kind == "i")
            if words:
                return cast, [casts.cast(self.b, v, _INT32, cast.dtype, self.target) for v in words]
        if (
            cast
            and self.target.is_arm
            and cast.dtype.itemsize > load.dtype.itemsize
            and registers.has_runs(wanted)
        ):
            # It widens either half of a register in one step, but has no vector of four bytes.
            wide = [
                (compute(self.b, cast, [v], v.lanes, self.target), ids) for v, ids in registers.held
            ]
            return cast, list(map(Registers(self.b, wide).take, wanted))
        sample = set(registers.held[0][1])
        if sum(not sample.isdisjoint(ids) for ids in goal) > 1 and len(goal[0]) > 1:
            # Narrowing first leaves fewer registers to transpose.
            if cast:
                node = min(load, cast, key=lambda node: node.dtype.itemsize)
            lanes = self.target.vector_bytes // node.dtype.itemsize
            start = packed(access.rows(), lanes)
            vectors = [registers.take(ids) for ids in start]
            if node is not load:
                vectors = [compute(self.b, node, [v], v.lanes, self.target) for v in vectors]
            registers = Registers(self.b, list(zip(map(self.b.bytes_of, vectors), start)))
            registers = registers.routed(start, packed(goal, lanes))
        return node, [registers.take(ids) for ids in wanted]

    def _shared(self, nodes: list[Expr], order: Arrangement) -> dict[Expr, list[Vector]]:
        """Each is computed for the elements that differ, then spread over the registers."""
        tile, groups = self.tile, dict[tuple[int, ...], list[Expr]]()
        for node in nodes:
            operands = [self.spec.first_source + load.value for load in loads([node])]
            moving = [any(dim.strides[n] != 0 for n in operands) for dim in tile.dims]
            groups.setdefault(tuple(n for n, moves in enumerate(moving) if moves), []).append(node)

        results = {}
        for dims, group in groups.items():
            wanted = [
                tuple(sum(tile.step(n, tile.index(e, n)) for n in dims) for e in ids)
                for ids in order
            ]
            elements = tuple(sorted({element for ids in wanted for element in ids}))
            unique = packed([elements], self.target.vector_bytes // group[0].dtype.itemsize)
            for node, vectors in zip(group, self.evaluate([n.args[0] for n in group], unique, {})):
                registers = Registers(self.b, list(zip(vectors, unique)))
                results[node] = [registers.take(ids) for ids in wanted]
        return results

    def _without_padding(self, vector: Vector, ids: tuple[int, ...]) -> Vector:
        tile = self.tile
        data = tuple(
            e if all(tile.index(e, n) < dim.filled for n, dim in enumerate(tile.dims)) else None
            for e in ids
        )
        limits = [v if dim.padding is None else None for dim, v in zip(tile.dims, tile.valids)]
        mask = tile.mask(data, limits)
        return self.b.select(mask, vector, 0) if mask else vector


def _interleaved(nodes: Sequence[Expr], order: Arrangement, target: Target) -> int:
    """How many registers to compute as one long vector. Their instructions then take turns, which
    hides the latency of a long chain.
    """
    if len(set(map(len, order))) > 1 or not any(node.op in EXPENSIVE for node in nodes):
        return 1
    lanes = 4 * target.vector_bytes // 4  # in four registers of float32
    return math.gcd(len(order), 4, max(lanes // len(order[0]), 1))


def _distinct(registers: Sequence[Ids]) -> Arrangement:
    """The same registers without repeats and empty lanes."""
    lanes = (tuple(dict.fromkeys(e for e in ids if e is not None)) for ids in registers)
    return [ids for ids in dict.fromkeys(lanes) if ids]
