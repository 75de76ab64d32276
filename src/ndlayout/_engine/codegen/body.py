"""The code for one tile: load, bring into the destination's order, compute, store."""

from collections.abc import Sequence

from ..expr import Expr, walk
from ..plan.spec import KernelSpec
from ..target import Target
from .access import Access, Address, Tile
from .casts import cast, element_of
from .ir import Vector, constant
from .shuffle import Arrangement, Ids, Registers, packed


class TileBody:
    def __init__(
        self, tile: Tile, spec: KernelSpec, addresses: Sequence[Address], target: Target
    ) -> None:
        self.b, self.tile, self.spec, self.target = tile.b, tile, spec, target
        self.addresses = addresses

    def emit(self, stream: bool) -> None:
        outputs = self.spec.outputs
        stores = [self._access(n, output, stores=True) for n, output in enumerate(outputs)]
        order = packed(stores[0].rows(), stores[0].lanes)
        nodes = walk(outputs)
        inputs = dict(self._input(node, nodes, order) for node in nodes if node.op == "load")

        results = []
        for number, ids in enumerate(order):
            values = {node: vectors[number] for node, vectors in inputs.items()}
            for node in nodes:
                if node not in values and node.op != "load":
                    values[node] = self._compute(node, [values[arg] for arg in node.args], len(ids))
            results.append([self._without_padding(values[output], ids) for output in outputs])
        for store, vectors in zip(stores, zip(*results)):
            store.store(Registers(self.b, list(zip(vectors, order))), stream)

    def _access(self, operand: int, node: Expr, stores: bool) -> Access:
        at = self.addresses[operand]
        return Access(self.tile, operand, element_of(node.dtype), at, self.target, stores)

    def _input(
        self, load: Expr, nodes: list[Expr], order: Arrangement
    ) -> tuple[Expr, list[Vector]]:
        """A source's values for each register of `order`, and the node that they stand for."""
        access = self._access(len(self.spec.outputs) + load.value, load, stores=False)
        registers, node = access.load(), load
        wanted = [tuple(map(access.own, ids)) for ids in order]
        goal = _distinct(wanted)
        sample = set(registers.held[0][1])
        if sum(not sample.isdisjoint(ids) for ids in goal) > 1:
            # Narrowing first leaves fewer registers to transpose.
            users = [user for user in nodes if load in user.args]
            if len(users) == 1 and load not in self.spec.outputs and users[0].op == "cast":
                node = min(load, users[0], key=lambda node: node.dtype.itemsize)
            lanes = self.target.vector_bytes // node.dtype.itemsize
            start = packed(access.rows(), lanes)
            vectors = [registers.take(ids) for ids in start]
            if node is not load:
                vectors = [self._compute(node, [vector], vector.lanes) for vector in vectors]
            registers = Registers(self.b, list(zip(vectors, start)))
            registers = registers.routed(start, packed(goal, lanes))
        return node, [registers.take(ids) for ids in wanted]

    def _compute(self, node: Expr, args: list[Vector], lanes: int) -> Vector:
        if node.op == "const":
            bits = constant(f"i{8 * node.dtype.itemsize}", [node.value] * lanes)
            return self.b.convert("bitcast", bits, element_of(node.dtype))
        return cast(self.b, args[0], node.args[0].dtype, node.dtype, self.target)

    def _without_padding(self, vector: Vector, ids: tuple[int, ...]) -> Vector:
        tile = self.tile
        data = tuple(
            e if all(tile.index(e, n) < dim.filled for n, dim in enumerate(tile.dims)) else None
            for e in ids
        )
        limits = [v if dim.padding is None else None for dim, v in zip(tile.dims, tile.valids)]
        mask = tile.mask(data, limits)
        return self.b.select(mask, vector, 0) if mask else vector


def _distinct(registers: Sequence[Ids]) -> Arrangement:
    """The same registers without repeats and empty lanes."""
    lanes = (tuple(dict.fromkeys(e for e in ids if e is not None)) for ids in registers)
    return [ids for ids in dict.fromkeys(lanes) if ids]
