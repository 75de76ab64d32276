"""A reduction's running totals. They live in the workspace, one set for each kept tile of a block.

Tiles are added in lane by lane, just as they lie in memory. Only when a result is complete are the
lanes that belong to it folded together.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ..._dtypes import name_of
from ..._expr import Expr, is_narrow_sum, reductions
from ..._llvm.casts import cast, element_of
from ..._llvm.ir import Vector, constant, like
from ..._llvm.target import whole_lines
from .body import TileBody
from .combining import combine, neutral, tree, widened_sums
from .shuffle import Registers, packed

_FLOAT32 = np.dtype(np.float32)


class Accumulators:
    """The totals of one tile. Registers whose lanes serve the same results share one."""

    def __init__(self, body: TileBody) -> None:
        self.b, self.body, self.nodes = body.b, body, reductions(body.spec.outputs)
        leading = body.access(0, stores=False)
        self.order = packed(leading.rows(), leading.lanes)
        self.groups: dict[tuple[int, ...], list[int]] = {}  # from results to registers
        for number, ids in enumerate(self.order):
            self.groups.setdefault(tuple(map(self._result_of, ids)), []).append(number)

        self.offsets: dict[tuple[Expr, tuple[int, ...]], int] = {}
        self.nbytes = 0
        for node in self.nodes:
            for results in self.groups:
                self.offsets[node, results] = self.nbytes
                self.nbytes += whole_lines(len(results) * node.dtype.itemsize)

    def reset(self, at: str) -> None:
        for node in self.nodes:
            for total in self._totals(node, at):
                self.b.put(total, neutral(self.b, node, total.lanes))

    def add(self, at: str) -> None:
        for node, shares in self._shares().items():
            for total, share in zip(self._totals(node, at), shares):
                total = total._replace(lanes=share.lanes)
                self.b.put(total, combine(self.b, node, self.b.get(total), share))

    def results(self, at: str) -> dict[Expr, Registers]:
        return {n: self._folded(n, list(map(self.b.get, self._totals(n, at)))) for n in self.nodes}

    def of_this_tile(self) -> dict[Expr, Registers]:
        """The results, if the tile holds all their terms and so nothing need be kept."""
        results = {}
        for node, shares in self._shares().items():
            folded = self._folded(node, shares).held
            if node.combiner == "add":  # a sum starts from 0.0, so it is never -0.0
                folded = [(combine(self.b, node, v, like(v, 0)), ids) for v, ids in folded]
            results[node] = Registers(self.b, folded)
        return results

    def _shares(self) -> dict[Expr, list[Vector]]:
        """What this tile adds to each total."""
        b, tile, shares = self.b, self.body.tile, {}
        limits = [count if dim.reduced else None for dim, count in zip(tile.dims, tile.counts)]
        masks = [tile.mask(ids, limits) for ids in self.order]
        sizes = {len(group) for group in self.groups.values()}
        if sizes <= {2, 4, 8, 16} and all(_adds_narrow(node, any(masks)) for node in self.nodes):
            terms = self.body.evaluate([n.args[0].args[0] for n in self.nodes], self.order, {})
            terms = [[b.select(m, v, 0) if m else v for v, m in zip(vs, masks)] for vs in terms]
            return {node: self._in_float32(node, parts) for node, parts in zip(self.nodes, terms)}
        terms = self.body.evaluate([node.args[0] for node in self.nodes], self.order, {})
        for node, vectors in zip(self.nodes, terms):
            vectors = [
                b.select(mask, vector, neutral(self.b, node, vector.lanes)) if mask else vector
                for vector, mask in zip(vectors, masks)
            ]
            groups = ([vectors[number] for number in group] for group in self.groups.values())
            shares[node] = [tree(b, node, group) for group in groups]
        return shares

    def _in_float32(self, node: Expr, terms: Sequence[Vector]) -> list[Vector]:
        b, dtype = self.b, node.args[0].args[0].dtype
        if name_of(dtype) == "bfloat16" and self._takes_pairs(terms):
            # Each half of a word is widened where it lies. Only half of the totals' lanes are used.
            words = [b.reinterpret(term, "i32") for term in terms]
            halves = ((b.op("shl", word, 16), b.op("and", word, -1 << 16)) for word in words)
            floats = [[b.reinterpret(half, "float") for half in pair] for pair in halves]
        else:
            floats = [[cast(b, term, dtype, _FLOAT32, self.body.target)] for term in terms]
        groups = [[v for number in group for v in floats[number]] for group in self.groups.values()]
        return widened_sums(self.b, node, groups)

    def _takes_pairs(self, terms: Sequence[Vector]) -> bool:
        """Whether all lanes of a register serve one result, and twice the terms are still a run."""
        is_plain = all(not term.is_float and term.lanes % 2 == 0 for term in terms)
        groups = self.groups.items()
        fits = all(len(set(results)) == 1 and len(group) <= 8 for results, group in groups)
        return self.body.spec.accumulates and is_plain and fits

    def _folded(self, node: Expr, totals: Sequence[Vector]) -> Registers:
        """Halves each result's lanes, of all results at once, until one is left."""
        b, held, owners = self.b, [], list[int]()
        for results, total in zip(self.groups, totals):
            held.append((total, tuple(range(len(owners), len(owners) + len(results)))))
            owners += results
        shares: dict[int, list[int]] = {}
        for lane, owner in enumerate(owners):
            shares.setdefault(owner, []).append(lane)

        width = self.body.target.vector_bytes // node.dtype.itemsize
        while any(len(lanes) > 1 for lanes in shares.values()):
            registers, partners = Registers(b, held), dict[int, int]()
            for lanes in shares.values():
                half = (len(lanes) + 1) // 2
                partners |= zip(lanes, lanes[half:])
                del lanes[half:]
            left = tuple(sorted(lane for lanes in shares.values() for lane in lanes))
            held = []
            for ids in packed([left], width):
                mine, others = registers.take(ids), tuple(map(partners.get, ids))
                paired = constant("i1", [other is not None for other in others])
                held.append(
                    (
                        b.select(paired, combine(self.b, node, mine, registers.take(others)), mine),
                        ids,
                    )
                )
        return Registers(b, [(vector, tuple(owners[lane] for lane in ids)) for vector, ids in held])

    def _totals(self, node: Expr, at: str) -> Iterator[Vector]:
        for results in self.groups:
            pointer = self.b.advance(at, self.offsets[node, results])
            yield Vector(pointer, element_of(node.dtype), len(results))

    def _result_of(self, element: int) -> int:
        tile = self.body.tile
        kept = (number for number, dim in enumerate(tile.dims) if not dim.reduced)
        return sum(tile.step(number, tile.index(element, number)) for number in kept)


def _adds_narrow(node: Expr, is_masked: bool) -> bool:
    """A mask leaves any number of equal terms. Only those of 16 bits still add up exactly."""
    return is_narrow_sum(node) and (not is_masked or node.args[0].args[0].dtype.itemsize == 2)
