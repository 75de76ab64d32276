"""The LLVM IR of a GPU kernel: one thread block moves and computes one tile.

A load that would fall outside the array goes to the tile's first element instead, and its value is
never stored. So loads need no branch, and all of a thread's are in flight at once.
"""

from collections.abc import Iterator, Mapping, Sequence

from .._expr import EXPENSIVE, Expr, Op, walk
from .._llvm.casts import as_stored, element_of
from .._llvm.ir import Builder, Vector, constant
from .._llvm.operations import compute
from .._llvm.target import Target
from . import library
from .index import Index
from .library import DeviceBuilder
from .spec import KernelSpec
from .staging import Coordinates, Order, Twist, staging

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"

_MOST_UNROLLED = 2000  # roughly instructions
_MOST_PRELOADED = 64  # registers


def generate(kernels: Mapping[str, KernelSpec], target: Target, data: Sequence[str] = ()) -> str:
    """A module with a kernel of each name, and these definitions of global variables."""
    lines, builders = [f'target triple = "{target.triple}"', *data], list[Builder]()

    def define(signature: str, b: Builder, result: object) -> None:
        body = [*b.stack_slots, *b.lines, f"  ret {result}"]
        lines.extend([f"define {signature} {{", "entry:", *body, "}"])
        builders.append(b)

    needed: set[str] = set()
    for name, spec in kernels.items():
        kernel = _Kernel(spec, target, f"@{name}_tile")
        lines += kernel.emit()
        threads = f'"nvvm.reqntid"="{spec.threads}"'
        define(f"ptx_kernel void @{name}({kernel.argument}) nounwind {threads}", kernel.b, "void")
        needed |= kernel.b.library
    for function in sorted(needed):
        define(*library.definition(function))
    return "\n".join([*lines, *sorted(set().union(*(b.declarations for b in builders)))])


class _Kernel:
    def __init__(self, spec: KernelSpec, target: Target, shared: str) -> None:
        self.b, self.spec, self.target, self.shared = DeviceBuilder(), spec, target, shared
        self.places = {key: place for place, key in enumerate(spec.parameters())}
        self.argument = f"[{len(self.places)} x i64] %parameters"
        self.nodes, self.order = walk(spec.outputs), Order.of_destination(spec)
        self.sources = range(len(spec.outputs), len(spec.accesses))
        self.stagings = {
            operand: staging(spec, access)
            for operand, access in enumerate(spec.accesses)
            if access.staged
        }
        self.thread = Index.variable(self.b, self._register("tid"), spec.threads - 1)
        self.origins = self._origins()

    def emit(self) -> list[str]:
        """Gives the definitions of its shared memory."""
        b, spec = self.b, self.spec
        steps = -(-self.order.vectors // spec.threads)
        staged = [list(self._fetch(operand)) for operand in self.stagings]
        direct = [operand for operand in self.sources if operand not in self.stagings]
        unrolled = self._unrolls(steps, direct)
        vectors = [self.thread + step * spec.threads for step in range(steps)] if unrolled else []
        for vector in vectors:
            for operand in direct:
                for lane in self._lanes_with_data(vector):
                    self._load(operand, vector, lane)
        for operand, fetched in zip(self.stagings, staged):
            for vector, words in fetched:
                self._stage(operand, vector, words)
        if staged:
            b.do(b.call_text("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", "0")))
        for vector in vectors:
            self._compute(vector)
        if not unrolled:
            with b.loop(0, steps) as step:
                number = Index.variable(b, b.pure(f"trunc i64 {step} to i32"), steps - 1)
                self._compute(self.thread + number * spec.threads)
        return [
            f"{self.shared}{operand} = internal addrspace(3) global "
            f"[{own.nbytes} x i8] undef, align 16"
            for operand, own in self.stagings.items()
        ]

    def _unrolls(self, steps: int, direct: Sequence[int]) -> bool:
        lanes, accesses = self.spec.lanes, [self.spec.accesses[operand] for operand in direct]
        work = sum(40 if node.op in EXPENSIVE else 1 for node in self.nodes) * lanes * steps
        registers = sum(
            lanes // a.width * -(-a.width * a.itemsize // 4)
            for a in accesses
            if any(a.strides) or None in a.strides
        )
        return work <= _MOST_UNROLLED and registers * steps <= _MOST_PRELOADED

    # Where things are

    def _register(self, name: str) -> str:
        return self.b.pure(self.b.call_text("i32", f"llvm.nvvm.read.ptx.sreg.{name}.x"))

    def _parameter(self, *key: object) -> str:
        return self.b.pure(f"extractvalue {self.argument}, {self.places[key]}")

    def _wide(self, value: str) -> str:
        return value if value.isdigit() else self.b.pure(f"zext i32 {value} to i64")

    def _origins(self) -> dict[int, str]:
        """Where this block's tile starts along each loop."""
        b, counted, origins = self.b, self.spec.counted, {}
        rest = self._wide(self._register("ctaid"))
        for number in counted:
            tile = rest
            if number != counted[-1]:
                product = b.scalar("mul", tile, self._parameter("factor", number))
                rest = b.scalar("lshr", product, self._parameter("shift", number))
                tile = b.scalar(
                    "sub", tile, b.scalar("mul", rest, self._parameter("tiles", number))
                )
            origins[number] = b.scalar("mul", tile, self.spec.dims[number].size)
        return origins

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
            left = b.scalar("sub", self._parameter("extent", number), self.origins[number])
            count = b.pure(f"trunc i64 {b.scalar('smin', left, dim.size)} to i32")
            conditions.append(b.pure(f"icmp ult i32 {coordinate.value()}, {count}"))
        return b.every(conditions)

    def _offsets(self, operand: int, at: Coordinates, inside: str) -> tuple[str, str]:
        """In elements: of the tile, and within it. Unless `inside`, the second is 0."""
        b, access = self.b, self.spec.accesses[operand]
        tile = varying = fixed = "0"
        for number, (dim, known) in enumerate(zip(self.spec.dims, access.strides)):
            if known == 0:
                continue
            stride = known or self._parameter("stride", access.like, number)
            origin, coordinate = self.origins.get(number, "0"), at.get(number, Index(b))
            if dim.tabulated:
                entry = self._or_zero(
                    inside, b.scalar("add", origin, self._wide(coordinate.value()))
                )
                place = self._pointer(
                    self._parameter("tables"), "i64", b.scalar("add", stride, entry)
                )
                varying = b.scalar("add", varying, b.pure(f"load i64, {place}, align 8"))
                continue
            parts = origin, self._wide(coordinate.varying()), str(coordinate.constant)
            tile, varying, fixed = (
                total if part == "0" else b.scalar("add", total, b.scalar("mul", part, stride))
                for total, part in zip((tile, varying, fixed), parts)
            )
        return tile, self._or_zero(inside, b.scalar("add", varying, fixed))

    def _or_zero(self, condition: str, value: str) -> str:
        return (
            value
            if condition == "true"
            else self.b.pure(f"select i1 {condition}, i64 {value}, i64 0")
        )

    def _pointer(self, address: str, element: str, *offsets: str) -> str:
        pointer = self.b.pure(f"inttoptr i64 {address} to {GLOBAL}")
        for offset in offsets:
            pointer = self.b.pure(f"getelementptr {element}, {GLOBAL} {pointer}, i64 {offset}")
        return f"{GLOBAL} {pointer}"

    def _global(self, operand: int, *offsets: str) -> str:
        """The end of a load or store: its address and alignment."""
        access, address = self.spec.accesses[operand], self._parameter("operand", operand)
        pointer = self._pointer(address, f"i{8 * access.itemsize}", *offsets)
        return f"{pointer}, align {access.alignment}"

    def _shared(self, operand: int, position: Index, nbytes: int) -> str:
        address, pointer = self.stagings[operand].address(position), f"{self.shared}{operand}"
        for offset in address.varying(), address.constant:
            pointer = self.b.pure(f"getelementptr i8, {SHARED} {pointer}, i32 {offset}")
        return f"{SHARED} {pointer}, align {nbytes}"

    # Reading

    def _words(self, operand: int, at: Coordinates) -> Vector:
        b, access = self.b, self.spec.accesses[operand]
        offsets = self._offsets(operand, at, self._inside(operand, at))
        if access.alignment is None:
            skipped = b.scalar("mul", b.scalar("add", *offsets), 8 * access.itemsize)
            bits = b.scalar("lshr", self._parameter("operand", operand), skipped)
            return b.splat(bits, f"i{8 * access.itemsize}", 1)
        place = self._global(operand, *offsets)
        return _loaded(b, place, access.width * access.itemsize, access.itemsize)

    def _load(self, operand: int, vector: Index, lane: int) -> Vector:
        """The words that hold a lane of a source that is not staged."""
        first = lane - lane % self.spec.accesses[operand].width
        return self._words(operand, self.order.coordinates(vector * self.spec.lanes + first))

    def _fetch(self, operand: int) -> Iterator[tuple[Index, Vector]]:
        order = Order.of_source(self.spec, self.spec.accesses[operand])
        for first in range(0, order.vectors, self.spec.threads):
            vector = self.thread + first
            yield vector, self._words(operand, order.coordinates(vector * order.width))

    def _stage(self, operand: int, vector: Index, words: Vector) -> None:
        b, access, own = self.b, self.spec.accesses[operand], self.stagings[operand]
        order, size = Order.of_source(self.spec, access), access.itemsize
        nbytes = min(own.word_bytes, access.width * size) if own.by_source else size
        lanes = range(0, access.width, nbytes // size)
        parts = [_part(b, words, number, nbytes) for number in range(len(lanes))]
        twist = Twist() if own.by_source else own.twist
        with b.when(b.every(self._below(vector, order.vectors))):
            for lane, part in zip(lanes, self._twisted(parts, twist)):
                position = vector * access.width + (twist.of(self.thread) ^ lane)
                if not own.by_source:
                    position = own.owner.position(order.coordinates(position), access.flipped)
                b.do(f"store {part}, {self._shared(operand, position, nbytes)}")

    def _elements(self, operand: int, vector: Index, lanes: Sequence[int]) -> dict[int, Vector]:
        """These lanes of a source, as integers."""
        b, access, count = self.b, self.spec.accesses[operand], self.spec.lanes
        size, own = access.itemsize, self.stagings.get(operand)
        if own is None:
            return {
                n: _part(b, self._load(operand, vector, n), n % access.width, size) for n in lanes
            }

        def read(position: Index, nbytes: int) -> Vector:
            return _loaded(b, self._shared(operand, position, nbytes), nbytes, size)

        if not own.by_source:
            nbytes = min(own.word_bytes, count * size)
            words = [read(vector * count + first, nbytes) for first in own.first_lanes()]
            return {n: _part(b, words[own.place_of(n)[0]], own.place_of(n)[1], size) for n in lanes}
        lanes = range(count) if own.twist.kinds > 1 else lanes
        positions = (vector * count + (own.twist.of(self.thread) ^ lane) for lane in lanes)
        ats = (own.owner.position(self.order.coordinates(p), access.flipped) for p in positions)
        return dict(zip(lanes, self._twisted([read(at, size) for at in ats], own.twist)))

    def _twisted(self, lanes: list[Vector], twist: Twist) -> list[Vector]:
        """Swaps a thread's lanes as the twist says. Doing it again undoes it."""
        b = self.b
        for bit in (twist.step << n for n in range(twist.kinds.bit_length() - 1)):
            own = b.pure(f"and i32 {twist.of(self.thread).value()}, {bit}")
            swaps = b.mask(b.pure(f"icmp ne i32 {own}, 0"))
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
            zeros = [constant(f"i{8 * output.dtype.itemsize}", [0]) for output in spec.outputs]
            results = [zeros] * spec.lanes
            lanes = self._lanes_with_data(vector)
            sources = [self._elements(operand, vector, lanes) for operand in self.sources]
            for lane in lanes:
                results[lane] = self._outputs(vector, lane, [own[lane] for own in sources])
            for operand, elements in enumerate(zip(*results)):
                width = 1 if spec.raises_flags else spec.accesses[operand].width
                for lane in range(0, spec.lanes, width):
                    at = self.order.coordinates(vector * spec.lanes + lane)
                    self._store(operand, at, _joined(b, elements[lane : lane + width]))

    def _outputs(self, vector: Index, lane: int, sources: Sequence[Vector]) -> list[Vector]:
        b, spec, values = self.b, self.spec, dict[Expr, Vector]()
        for node in self.nodes:
            if node.op == Op.LOAD:
                values[node] = b.convert("bitcast", sources[node.value], element_of(node.dtype))
            elif node.op == Op.SHARED:
                values[node] = values[node.args[0]]
            else:
                values[node] = compute(b, node, [values[arg] for arg in node.args], 1, self.target)
        results = [b.bits_of(as_stored(b, values[root], root.dtype)) for root in spec.outputs]
        if spec.dims[0].padding:
            at = self.order.coordinates(vector * spec.lanes + lane)
            for is_data in self._below(at[0], spec.dims[0].filled):
                results = [b.select(b.mask(is_data), result, 0) for result in results]
        return results

    def _store(self, operand: int, at: Coordinates, words: Vector) -> None:
        b, inside = self.b, self._inside(operand, at)
        if self.spec.raises_flags:
            flag = self._pointer(self._parameter("operand", operand), "i8")
            with b.when(b.every([inside, b.condition(b.truth(words))])):
                b.do(f"store {words}, {flag}, align 1")
            return
        with b.when(inside):
            b.do(f"store {words}, {self._global(operand, *self._offsets(operand, at, 'true'))}")


def _word_bytes(nbytes: int, itemsize: int) -> int:
    """Narrow elements travel in registers of four bytes."""
    return min(max(itemsize, 4), nbytes)


def _loaded(b: Builder, place: str, nbytes: int, itemsize: int) -> Vector:
    size = _word_bytes(nbytes, itemsize)
    words = Vector("", f"i{8 * size}", nbytes // size)
    return words._replace(name=b.pure(f"load {words.type}, {place}"))


def _part(b: Builder, words: Vector, number: int, nbytes: int) -> Vector:
    """One of the pieces of this size."""
    word, skipped = divmod(8 * nbytes * number, words.bits)
    whole = b.shuffle(words, None, range(word, word + max(8 * nbytes // words.bits, 1)))
    if 8 * nbytes >= words.bits:
        return whole
    return b.convert("trunc", b.op("lshr", whole, skipped) if skipped else whole, f"i{8 * nbytes}")


def _joined(b: Builder, elements: Sequence[Vector]) -> Vector:
    bits = elements[0].bits
    element = f"i{8 * _word_bytes(len(elements) * bits // 8, bits // 8)}"
    count = int(element[1:]) // bits
    words = Vector("poison", element, len(elements) // count)
    for number in range(words.lanes):
        word, *rest = (
            b.convert("zext", own, element) for own in elements[number * count :][:count]
        )
        for place, part in enumerate(rest, 1):
            word = b.op("or", word, b.op("shl", part, place * bits))
        scalar = b.pure(f"extractelement {word}, i32 0")
        words = words._replace(
            name=b.pure(f"insertelement {words}, {element} {scalar}, i32 {number}")
        )
    return words
