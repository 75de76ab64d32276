"""What the IR of all GPU kernels shares: parameters, addresses, values and checks."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from .._dtypes import name_of
from .._expr import Expr, Op
from .._llvm import ptx
from .._llvm.casts import as_stored, element_of
from .._llvm.ir import Builder, Vector, constant
from .._llvm.operations import compute
from .._llvm.target import Target
from .library import DeviceBuilder
from .spec import ProductSpec, ReductionSpec, TileSpec, parameters

GLOBAL, SHARED = "ptr addrspace(1)", "ptr addrspace(3)"

_Spec = TypeVar("_Spec", TileSpec, ReductionSpec, ProductSpec)


class Kernel(Generic[_Spec]):
    """Offsets count elements, in integers of the type `integer`."""

    def __init__(self, spec: _Spec, target: Target, name: str) -> None:
        self.spec: _Spec = spec
        self.b, self.target, self.name = DeviceBuilder(), target, name
        self.places = {key: place for place, key in enumerate(parameters(spec))}
        self.argument = f"[{len(self.places)} x i64] %parameters"
        self.integer = "i32" if spec.is_small else "i64"
        self._reported: set[tuple[int, Vector]] = set()
        self.tables: dict[bytes, str] = {}  # the constants that it needs, with their names
        self.shared_bytes: dict[str, int] = {}  # of each variable
        self.may_store = self.b.every(list(map(self._has_passed, range(len(spec.checks.vetoes)))))

    # Integers

    def register(self, name: str) -> str:
        return self.b.pure(self.b.call_text("i32", f"llvm.nvvm.read.ptx.sreg.{name}.x"))

    def parameter(self, *key: object, kind: str = "i64") -> str:
        word = self.b.pure(f"extractvalue {self.argument}, {self.places[key]}")
        return word if kind == "i64" else self.b.pure(f"trunc i64 {word} to {kind}")

    def widened(self, count: str) -> str:
        """An i32 that is not negative, as an `integer`."""
        is_ready = count.isdigit() or self.integer == "i32"
        return count if is_ready else self.b.pure(f"zext i32 {count} to i64")

    def plus(self, x: str, y: str) -> str:
        if x.lstrip("-").isdigit() and y.lstrip("-").isdigit():
            return str(int(x) + int(y))
        return x if y == "0" else y if x == "0" else self.b.pure(f"add {self.integer} {x}, {y}")

    def times(self, x: str, y: str | int) -> str:
        if x.lstrip("-").isdigit() and isinstance(y, int):
            return str(int(x) * y)
        return x if x == "0" or y == 1 else self.b.pure(f"mul {self.integer} {x}, {y}")

    def apart(self, number: str, loops: Sequence[int]) -> dict[int, str]:
        """The digits of an i32, along loops whose counts are parameters."""
        b, digits = self.b, {}
        for loop in loops[:-1]:
            factor = b.pure(f"zext i32 {self.parameter('factor', loop, kind='i32')} to i64")
            product = b.scalar("mul", b.pure(f"zext i32 {number} to i64"), factor)
            rest = b.scalar("lshr", product, self.parameter("shift", loop))
            rest = b.pure(f"trunc i64 {rest} to i32")
            whole = b.pure(f"mul i32 {rest}, {self.parameter('count', loop, kind='i32')}")
            digits[loop], number = b.pure(f"sub i32 {number}, {whole}"), rest
        return digits | dict.fromkeys(loops[-1:], number)

    # Memory

    def stride(self, operand: int, loop: int) -> str | int:
        access = self.spec.accesses[operand]
        if (known := access.strides[loop]) is not None:
            return known
        return self.parameter("stride", access.like, loop, kind=self.integer)

    def tabulated(self, operand: int, loop: int, index: str) -> str:
        entry = self.plus(str(self.stride(operand, loop)), index)
        place = self._pointer(self.parameter("tables"), "i64", [f"{self.integer} {entry}"])
        word = self.b.pure(f"load i64, {place}, align 8")
        return word if self.integer == "i64" else self.b.pure(f"trunc i64 {word} to i32")

    def address(self, operand: int, offsets: Sequence[str], *displacement: str) -> str:
        typed: list[str] = [f"{self.integer} {offset}" for offset in offsets if offset != "0"]
        element = f"i{8 * self.spec.accesses[operand].itemsize}"
        return self._pointer(self.parameter("operand", operand), element, [*typed, *displacement])

    def _pointer(self, address: str, element: str, offsets: Sequence[str] = ()) -> str:
        pointer = self.b.pure(f"inttoptr i64 {address} to {GLOBAL}")
        for offset in offsets:
            pointer = self.b.pure(f"getelementptr {element}, {GLOBAL} {pointer}, {offset}")
        return f"{GLOBAL} {pointer}"

    def words(self, operand: int, offsets: Sequence[str]) -> Vector:
        """One access to a source."""
        b, access = self.b, self.spec.accesses[operand]
        if access.alignment is None:
            skipped = "0"
            for offset in offsets:
                skipped = self.plus(skipped, self.times(offset, 8 * access.itemsize))
            skipped = skipped if self.integer == "i64" else b.pure(f"zext i32 {skipped} to i64")
            bits = b.scalar("lshr", self.parameter("operand", operand), skipped)
            return b.splat(bits, f"i{8 * access.itemsize}", 1)
        place = f"{self.address(operand, offsets)}, align {access.alignment}"
        return loaded(b, place, access.width * access.itemsize, access.itemsize)

    def gathered(self, anchor: int, offsets: Sequence[str], moved: Vector, width: int) -> Vector:
        """So many neighbours, as one access if they turn out to be aligned."""
        b, access = self.b, self.spec.accesses[anchor]
        size, by = access.itemsize, f"{moved.element} {b.lane(moved)}"
        least = min(access.alignment or 1, size)

        def element(lane: int) -> Vector:
            place = self.address(anchor, offsets, by, f"i32 {lane}")
            return loaded(b, f"{place}, align {least}", size, size)

        if width == 1:
            return element(0)
        is_odd = b.condition(b.truth(b.op("and", moved, width - 1)))
        result = b.variable(Vector("poison", *_word_type(width * size, size)))
        with b.unless(is_odd):
            place = f"{self.address(anchor, offsets, by)}, align {access.alignment}"
            b.put(result, loaded(b, place, width * size, size))
        with b.when(is_odd, rare=True):
            b.put(result, joined(b, list(map(element, range(width)))))
        return b.get(result)

    def store(self, operand: int, offsets: Sequence[str], words: Vector, condition: str) -> None:
        b, alignment = self.b, self.spec.accesses[operand].alignment or 1
        alignment = min(alignment, words.lanes * words.bits // 8)
        with b.when(b.every([each for each in (condition, self.may_store) if each != "true"])):
            b.do(f"store {words}, {self.address(operand, offsets)}, align {alignment}")
            if operand in (checks := self.spec.checks).reports:
                self._report(checks.inner + checks.reports.index(operand), words)

    def barrier(self) -> None:
        self.b.do(self.b.call_text("void", "llvm.nvvm.barrier.cta.sync.aligned.all", ("i32", "0")))

    # Values

    def computed(self, node: Expr, args: Sequence[Vector]) -> Vector:
        if node.op == Op.UNLESS:
            self._report(node.value, self.b.bits_of(as_stored(self.b, args[1], node.args[1].dtype)))
            return args[0]
        if node.op == Op.LOOKUP:
            return self._looked_up(node, args[0])
        return args[0] if node.op == Op.SHARED else compute(self.b, node, args, 1, self.target)

    def _looked_up(self, node: Expr, index: Vector) -> Vector:
        """One load from the first cache, where choosing among registers would take 19 steps."""
        b, size = self.b, node.dtype.itemsize
        table = self.tables.setdefault(node.value, f"@{self.name}_table{len(self.tables)}")
        entry = b.op("and", b.convert("zext", index, "i32"), len(node.value) // size - 1)
        place = b.pure(f"getelementptr i{8 * size}, {GLOBAL} {table}, i32 {b.lane(entry)}")
        return self.as_value(loaded(b, f"{GLOBAL} {place}, align {size}", size, size), node)

    def packed(self, root: Expr, values: Sequence[Callable[[Expr], Vector] | None]) -> Vector:
        """An output's words, given each lane's values, or None for one that is zero."""
        b, name = self.b, name_of(root.dtype)
        is_rounded = root.op == Op.CAST and root.args[0].dtype == "f4" and not len(values) % 2
        if is_rounded and ptx.rounds_pairs(name, self.target):
            floats = [value(root.args[0]) if value else constant("float", [0]) for value in values]
            pairs = zip(floats[::2], floats[1::2])
            return joined(b, [ptx.rounded_pair(b, name, low, high) for low, high in pairs])
        zero = constant(f"i{8 * root.dtype.itemsize}", [0])
        stored = (value and b.bits_of(as_stored(b, value(root), root.dtype)) for value in values)
        return joined(b, [bits or zero for bits in stored])

    def as_value(self, bits: Vector, node: Expr) -> Vector:
        return self.b.convert("bitcast", bits, element_of(node.dtype))

    # Checks

    def _has_passed(self, veto: int) -> str:
        b, size = self.b, self.spec.checks.vetoes[veto]
        place = f"{self._pointer(self.parameter('veto', veto), 'i8')}, align {size}"
        return b.condition(b.compare("eq", loaded(b, place, size, size), 0))

    def _report(self, number: int, value: Vector) -> None:
        b = self.b
        if (number, value) in self._reported:  # as for all lanes that share an index
            return
        self._reported.add((number, value))
        with b.when(b.condition(b.truth(value)), rare=True):
            serial = b.splat(b.scalar("add", self.parameter("check"), number), "i64", 1)
            record = joined(b, [serial, b.convert("zext", value, "i64")])
            b.do(f"store {record}, {self._pointer(self.parameter('failure'), 'i8')}, align 16")


def _word_type(nbytes: int, itemsize: int) -> tuple[str, int]:
    """Narrow elements travel in registers of four bytes."""
    size = min(max(itemsize, 4), nbytes)
    return f"i{8 * size}", nbytes // size


def loaded(b: Builder, place: str, nbytes: int, itemsize: int) -> Vector:
    words = Vector("", *_word_type(nbytes, itemsize))
    return words._replace(name=b.pure(f"load {words.type}, {place}"))


def part(b: Builder, words: Vector, number: int, nbytes: int) -> Vector:
    """One of the pieces of this size."""
    word, skipped = divmod(8 * nbytes * number, words.bits)
    whole = b.shuffle(words, None, range(word, word + max(8 * nbytes // words.bits, 1)))
    if 8 * nbytes >= words.bits:
        return whole
    return b.convert("trunc", b.op("lshr", whole, skipped) if skipped else whole, f"i{8 * nbytes}")


def joined(b: Builder, elements: Sequence[Vector]) -> Vector:
    bits = elements[0].bits
    words = Vector("poison", *_word_type(len(elements) * bits // 8, bits // 8))
    element, count = words.element, words.bits // bits
    for number in range(words.lanes):
        word, *rest = (b.convert("zext", x, element) for x in elements[number * count :][:count])
        for place, piece in enumerate(rest, 1):
            word = b.op("or", word, b.op("shl", piece, place * bits))
        text = f"insertelement {words}, {element} {b.lane(word)}, i32 {number}"
        words = words._replace(name=b.pure(text))
    return words
