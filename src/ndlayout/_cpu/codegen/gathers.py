"""Loads at computed places: lane by lane, or a row of vectors for each displacement."""

from collections.abc import Callable, Sequence

from ..._expr import Expr, loads
from ..._llvm.casts import element_of
from ..._llvm.ir import Builder, Vector
from ..._llvm.target import Target
from ..spec import KernelSpec
from .access import Access, Address, Tile
from .shuffle import Arrangement, Registers, packed

_SHORTEST_ROW = 4  # elements that are worth a load of their own


class Indexed:
    """An "index" node in one tile. `evaluate` gives an expression's values in an arrangement."""

    def __init__(
        self,
        node: Expr,
        tile: Tile,
        spec: KernelSpec,
        addresses: Sequence[Address],
        target: Target,
        evaluate: Callable[[Expr, Arrangement], list[Vector]],
    ) -> None:
        memory, anchor, self.displacement = node.args
        self.b, self.tile, self.evaluate = tile.b, tile, evaluate
        whole, operand = (spec.first_source + load.value for load in (memory, anchor))
        at = addresses[operand]._replace(lowest=addresses[whole].lowest, end=addresses[whole].end)
        sources = [spec.first_source + load.value for load in loads([self.displacement])]
        self.moving = [
            number
            for number, dim in enumerate(tile.dims)
            if dim.size > 1 and any(dim.strides[source] != 0 for source in sources)
        ]
        element = element_of(node.dtype)
        self.access = Access(tile, operand, element, at, target, False)
        self.in_rows = not self.moving or (
            len(self.access.window) >= _SHORTEST_ROW
            and not any(self.access.strides[number] for number in self.moving)
        )
        if self.in_rows:
            self.access = Access(tile, operand, element, at, target, False, self.moving)

    def rows(self) -> Registers:
        """If each row of the tile has one displacement."""
        b, tile, access = self.b, self.tile, self.access
        elements = {
            row: sum(tile.step(number, tile.index(row, number)) for number in self.moving)
            for row in access.row_ids
        }
        lanes = access.target.vector_bytes // self.displacement.dtype.itemsize
        order = packed([tuple(sorted(set(elements.values())))], lanes)
        nbytes = {}
        for vector, ids in zip(self.evaluate(self.displacement, order), order):
            wide = b.convert("sext", vector, "i64")
            for lane, element in enumerate(ids):
                count = b.pure(f"extractelement {wide}, i32 {lane}")
                nbytes[element] = b.scalar("mul", count, access.itemsize)
        return access.load(
            {
                row: b.pure(f"select i1 {access.exists(row)}, i64 {nbytes[element]}, i64 0")
                for row, element in elements.items()
            }
        )

    def lanes(self, order: Arrangement) -> list[Vector]:
        b, access, vectors = self.b, self.access, []
        anchors = access.offsets(element_of(self.displacement.dtype))
        for moved, ids in zip(self.evaluate(self.displacement, order), order):
            index = b.op("add", anchors.take(tuple(map(access.representative, ids))), moved)
            vectors.append(_load_lanes(b, access.at, index, access.element))
        return vectors


def _load_lanes(b: Builder, at: Address, index: Vector, element: str) -> Vector:
    """Whatever a spare lane holds, it reads within the memory."""
    words = Vector("poison", element, index.lanes)
    start, end = (b.pure(f"ptrtoint ptr {pointer} to i64") for pointer in (at.lowest, at.end))
    last = b.scalar("sub", b.scalar("sub", end, start), words.bits // 8)
    if shift := (words.bits // 8).bit_length() - 1:
        last = b.scalar("lshr", last, shift)
    index = index._replace(name=b.pure(f"freeze {index}"))
    inside = b.intrinsic("umin", index, b.splat(last, index.element, index.lanes))
    return gather(b, at.lowest, b.variable(inside), element, element)


def gather(b: Builder, base: str, offsets: Vector, element: str, unit: str = "i8") -> Vector:
    """`offsets` is a vector in memory. Gather instructions are slower than these loads on most
    CPUs, and far slower on patched ones.
    """
    words, table = Vector("poison", element, offsets.lanes), b.opaque(offsets.name)
    for lane in range(offsets.lanes):
        place = b.advance(table, lane * offsets.bits // 8)
        offset = b.fresh(f"load {offsets.element}, ptr {place}")
        pointer = b.pure(f"getelementptr {unit}, ptr {base}, {offsets.element} {offset}")
        word = b.fresh(f"load {element}, ptr {pointer}, align 1")
        words = words._replace(name=b.pure(f"insertelement {words}, {element} {word}, i32 {lane}"))
    return words
