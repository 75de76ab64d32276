"""The LLVM IR of a GPU kernel: one thread block moves and computes one tile.

A load that would fall outside the array goes to the tile's first element instead, and its value is
never stored. So loads need no branch, and all of a thread's are in flight at once.
"""

from collections.abc import Callable, Iterator, Sequence

from .._expr import Expr, Op, walk
from .._llvm.ir import Vector
from .._llvm.target import Target
from .index import Index
from .kernel import SHARED, Kernel, loaded, part
from .spec import TileSpec
from .staging import Coordinates, Order, Twist, staging


class TileKernel(Kernel[TileSpec]):
    def __init__(self, spec: TileSpec, target: Target, name: str) -> None:
        super().__init__(spec, target, name)
        self.nodes, self.order = walk(spec.outputs), Order.of_destination(spec)
        self.sources = range(len(spec.outputs), len(spec.accesses))
        self.stagings = {
            operand: staging(spec, access)
            for operand, access in enumerate(spec.accesses)
            if access.staged
        }
        self.shared_bytes = {f"@{name}_tile{n}": s.nbytes for n, s in self.stagings.items()}
        self.thread = Index.variable(self.b, self.register("tid"), spec.threads - 1)
        tiles = self.apart(self.register("ctaid"), spec.counted)
        # Where this block's tile starts along each loop.
        self.origins = {n: self.times(self.widened(t), spec.dims[n].size) for n, t in tiles.items()}

    def emit(self) -> None:
        b, spec = self.b, self.spec
        steps = -(-self.order.vectors // spec.threads)
        staged = [list(self._fetch(operand)) for operand in self.stagings]
        direct = [operand for operand in self.sources if operand not in self.stagings]
        unrolled = spec.is_unrolled
        vectors = [self.thread + step * spec.threads for step in range(steps)] if unrolled else []
        for vector in vectors:
            for operand in direct:
                for lane in self._lanes_with_data(vector):
                    self._load(operand, vector, lane)
        for operand, fetched in zip(self.stagings, staged):
            for vector, words in fetched:
                self._stage(operand, vector, words)
        if staged:
            self.barrier()
        for vector in vectors:
            self._compute(vector)
        if not unrolled:
            with b.loop(0, steps) as step:
                number = Index.variable(b, b.pure(f"trunc i64 {step} to i32"), steps - 1)
                self._compute(self.thread + number * spec.threads)

    # Where things are

    def _below(self, index: Index, bound: int) -> list[str]:
        return [] if index.most < bound else [self.b.pure(f"icmp ult i32 {index.value()}, {bound}")]

    def _inside(self, operand: int, at: Coordinates) -> str:
        """Whether the array has this element, or for a destination this padding."""
        b, conditions, is_source = self.b, [], operand in self.sources
        for number, coordinate in at.items():
            dim = self.spec.dims[number]
            if is_source and self.spec.accesses[operand].strides[number] == 0:
                continue
            if dim.whole:
                conditions += self._below(coordinate, dim.filled if is_source else dim.size)
                continue
            if not self.spec.is_even:
                conditions.append(
                    b.pure(f"icmp ult i32 {coordinate.value()}, {self._count(number)}")
                )
            else:
                conditions += self._below(coordinate, dim.size)
        return b.every(conditions)

    def _count(self, loop: int) -> str:
        """Of this tile's steps along a loop that lie in the array."""
        b, kind = self.b, self.integer
        left = b.pure(
            f"sub {kind} {self.parameter('extent', loop, kind=kind)}, {self.origins[loop]}"
        )
        args = (kind, left), (kind, str(self.spec.dims[loop].size))
        count = b.pure(b.call_text(kind, f"llvm.smin.{kind}", *args))
        return count if kind == "i32" else b.pure(f"trunc i64 {count} to i32")

    def _offsets(self, operand: int, at: Coordinates, inside: str) -> list[str]:
        """For a source, their sum is that of the tile's first element unless `inside`."""
        tile = varying = fixed = "0"
        for number, dim in enumerate(self.spec.dims):
            if (stride := self.stride(operand, number)) == 0:
                continue
            origin, coordinate = self.origins.get(number, "0"), at.get(number, Index(self.b))
            if dim.tabulated:
                index = self._or_zero(inside, self.plus(origin, self.widened(coordinate.value())))
                varying = self.plus(varying, self.tabulated(operand, number, index))
                continue
            parts = origin, self.widened(coordinate.varying()), str(coordinate.constant)
            tile, varying, fixed = (
                self.plus(total, self.times(count, stride))
                for total, count in zip((tile, varying, fixed), parts)
            )
        if inside == "true" or operand not in self.sources:
            return [self.plus(tile, varying), fixed]
        return [self.plus(tile, self._or_zero(inside, self.plus(varying, fixed)))]

    def _or_zero(self, condition: str, value: str) -> str:
        return value if condition == "true" else self.b.choose(condition, value, "0", self.integer)

    def _shared(self, operand: int, position: Index, nbytes: int) -> str:
        address, pointer = self.stagings[operand].address(position), f"@{self.name}_tile{operand}"
        for offset in address.varying(), address.constant:
            pointer = self.b.pure(f"getelementptr i8, {SHARED} {pointer}, i32 {offset}")
        return f"{SHARED} {pointer}, align {nbytes}"

    # Reading

    def _words(self, operand: int, at: Coordinates) -> Vector:
        return self.words(operand, self._offsets(operand, at, self._inside(operand, at)))

    def _load(self, operand: int, vector: Index, lane: int) -> Vector:
        """The words that hold a lane of a source that is not staged."""
        access = self.spec.accesses[operand]
        first = lane - lane % (access.width * access.repeats)
        return self._words(operand, self.order.coordinates(vector * self.spec.lanes + first))

    def _fetch(self, operand: int) -> Iterator[tuple[Index, Vector]]:
        order = Order.of_source(self.spec, self.spec.accesses[operand])
        for first in range(0, order.vectors, self.spec.threads):
            vector = self.thread + first
            yield vector, self._words(operand, order.coordinates(vector * order.width))

    def _stage(self, operand: int, vector: Index, words: Vector) -> None:
        b, access, staged = self.b, self.spec.accesses[operand], self.stagings[operand]
        order, size = Order.of_source(self.spec, access), access.itemsize
        nbytes = min(staged.word_bytes, access.width * size) if staged.by_source else size
        lanes = range(0, access.width, nbytes // size)
        parts = [part(b, words, number, nbytes) for number in range(len(lanes))]
        twist = Twist() if staged.by_source else staged.twist
        with b.when(b.every(self._below(vector, order.vectors))):
            for lane, piece in zip(lanes, self._twisted(parts, twist)):
                position = vector * access.width + (twist.of(self.thread) ^ lane)
                if not staged.by_source:
                    position = staged.owner.position(order.coordinates(position), access.flipped)
                b.do(f"store {piece}, {self._shared(operand, position, nbytes)}")

    def _elements(self, operand: int, vector: Index, lanes: Sequence[int]) -> dict[int, Vector]:
        """These lanes of a source, as integers."""
        b, access, count = self.b, self.spec.accesses[operand], self.spec.lanes
        size, staged = access.itemsize, self.stagings.get(operand)
        if staged is None:
            places = {n: n // access.repeats % access.width for n in lanes}
            return {n: part(b, self._load(operand, vector, n), places[n], size) for n in lanes}

        def read(position: Index, nbytes: int) -> Vector:
            return loaded(b, self._shared(operand, position, nbytes), nbytes, size)

        if not staged.by_source:
            nbytes = min(staged.word_bytes, count * size)
            words = [read(vector * count + first, nbytes) for first in staged.first_lanes()]
            return {
                n: part(b, words[staged.place_of(n)[0]], staged.place_of(n)[1], size) for n in lanes
            }
        lanes = range(count) if staged.twist.kinds > 1 else lanes
        positions = (vector * count + (staged.twist.of(self.thread) ^ lane) for lane in lanes)
        ats = (staged.owner.position(self.order.coordinates(p), access.flipped) for p in positions)
        return dict(zip(lanes, self._twisted([read(at, size) for at in ats], staged.twist)))

    def _twisted(self, lanes: list[Vector], twist: Twist) -> list[Vector]:
        """Swaps a thread's lanes as the twist says. Doing it again undoes it."""
        b = self.b
        for bit in (twist.step << n for n in range(twist.kinds.bit_length() - 1)):
            masked = b.pure(f"and i32 {twist.of(self.thread).value()}, {bit}")
            swaps = b.mask(b.pure(f"icmp ne i32 {masked}, 0"))
            lanes = [b.select(swaps, lanes[n ^ bit], lane) for n, lane in enumerate(lanes)]
        return lanes

    # Computing and writing

    def _lanes_with_data(self, vector: Index) -> list[int]:
        """Only the fastest loop can have padding."""
        lanes, dim = range(self.spec.lanes), self.spec.dims[0]
        if not dim.padding:
            return list(lanes)
        ats = (self.order.coordinates(vector * len(lanes) + lane) for lane in lanes)
        return [lane for lane, at in zip(lanes, ats) if at[0].constant < dim.filled]

    def _compute(self, vector: Index) -> None:
        b, spec = self.b, self.spec
        with b.when(b.every(self._below(vector, self.order.vectors))):
            lanes = self._lanes_with_data(vector)
            sources = [self._elements(operand, vector, lanes) for operand in self.sources]
            gathers: dict[tuple[Expr, int], Vector] = {}
            values = {
                lane: self._values(vector, lane, [source[lane] for source in sources], gathers)
                for lane in lanes
            }
            for operand, root in enumerate(spec.outputs):
                width = spec.accesses[operand].width
                for first in range(0, spec.lanes, width):
                    at = self.order.coordinates(vector * spec.lanes + first)
                    words = self.packed(root, list(map(values.get, range(first, first + width))))
                    inside = self._inside(operand, at)
                    self.store(operand, self._offsets(operand, at, inside), words, inside)

    def _values(
        self,
        vector: Index,
        lane: int,
        sources: Sequence[Vector],
        gathers: dict[tuple[Expr, int], Vector],
    ) -> Callable[[Expr], Vector]:
        """Of one lane, or zeros if it is padding. `gathers` has what index nodes have loaded."""
        b, spec, values = self.b, self.spec, dict[Expr, Vector]()
        for node in self.nodes:
            if node.op == Op.LOAD:
                values[node] = self.as_value(sources[node.value], node)
            elif node.op == Op.INDEX:
                access = spec.accesses[anchor := self.sources[node.args[1].value]]
                if (node, first := lane - lane % access.width) not in gathers:
                    at = self.order.coordinates(vector * spec.lanes + first)
                    offsets = self._offsets(anchor, at, self._inside(anchor, at))
                    moved = values[node.args[2]]
                    gathers[node, first] = self.gathered(anchor, offsets, moved, access.width)
                bits = part(b, gathers[node, first], lane - first, access.itemsize)
                values[node] = self.as_value(bits, node)
            else:
                values[node] = self.computed(node, [values[arg] for arg in node.args])
        is_data = "true"
        if spec.dims[0].padding:
            at = self.order.coordinates(vector * spec.lanes + lane)
            is_data = b.every(self._below(at[0], spec.dims[0].filled))
        return lambda node: b.where(is_data, values[node], 0)
