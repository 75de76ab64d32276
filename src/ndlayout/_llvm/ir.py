"""A small writer of LLVM IR text, for vectors and structured loops.

No optimisation pass runs on the result, so the writer itself reuses equal instructions.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import zip_longest
from typing import NamedTuple

FLOAT_BITS = {"half": 16, "float": 32, "double": 64}


class Vector(NamedTuple):
    name: str
    element: str  # "i1", "i8"... or a key of FLOAT_BITS
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.element}>"

    @property
    def bits(self) -> int:
        return FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def is_float(self) -> bool:
        return self.element in FLOAT_BITS

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        return f"v{self.lanes}{'f' if self.is_float else 'i'}{self.bits}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def constant(element: str, values: Sequence[float]) -> Vector:
    items = [f"{element} {_literal(element, value)}" for value in values]
    text = f"splat ({items[0]})" if len(set(items)) == 1 else f"<{', '.join(items)}>"
    return Vector(text, element, len(items))


def like(vector: Vector, value: "Vector | float") -> Vector:
    """`value` as a vector of the same type."""
    if isinstance(value, Vector):
        return value
    return vector._replace(name=f"splat ({vector.element} {_literal(vector.element, value)})")


def pairwise(combine: Callable[[Vector, Vector], Vector], values: Sequence[Vector]) -> Vector:
    if len(values) == 1:
        return values[0]
    half = len(values) // 2
    return combine(pairwise(combine, values[:half]), pairwise(combine, values[half:]))


def _literal(element: str, value: float) -> str:
    if element == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    if element in FLOAT_BITS:
        return f"0x{struct.pack('>d', value).hex()}"
    return str(int(value))


class Builder:
    """Writes one function. Scalars are i64 or ptr values, held as their names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.stack_slots: list[str] = []
        self.declarations: set[str] = set()
        self.helpers: dict[str, Builder] = {}  # the body for each signature
        self._block = "entry"
        self._count = 0
        self._known: dict[str, str] = {}

    # Instructions

    def do(self, text: str) -> None:
        self.lines.append(f"  {text}")

    def fresh(self, text: str) -> str:
        """An instruction whose result may differ from one time to the next."""
        name = f"%{self._name('v')}"
        self.do(f"{name} = {text}")
        return name

    def pure(self, text: str) -> str:
        if text not in self._known:
            self._known[text] = self.fresh(text)
        return self._known[text]

    def stack_slot(self, nbytes: int, alignment: int = 16, name: str = "") -> str:
        name = name or f"%{self._name('slot')}"
        self.stack_slots.append(f"  {name} = alloca [{nbytes} x i8], align {alignment}")
        return name

    def counter(self, initial: str) -> str:
        """The address of an i64, for `read` and `write`."""
        self.write(place := self.stack_slot(8), initial)
        return place

    def read(self, place: str) -> str:
        return self.fresh(f"load i64, ptr {place}")

    def write(self, place: str, value: str) -> None:
        self.do(f"store i64 {value}, ptr {place}")

    def variable(self, initial: Vector) -> Vector:
        """A vector in memory, for `get` and `put`. Its name is its address."""
        place = initial._replace(name=self.stack_slot(initial.lanes * initial.bits // 8))
        self.put(place, initial)
        return place

    def get(self, place: Vector) -> Vector:
        return self.load(place.name, place.element, place.lanes)

    def put(self, place: Vector, value: Vector) -> None:
        self.store(place.name, value)

    def load(self, pointer: str, element: str, lanes: int) -> Vector:
        return Vector(
            self.fresh(f"load <{lanes} x {element}>, ptr {pointer}, align 1"), element, lanes
        )

    def store(self, pointer: str, value: Vector) -> None:
        self.do(f"store {value}, ptr {pointer}, align 1")

    def call_text(self, returns: str, function: str, *args: tuple[str, str]) -> str:
        """The text of a call with (type, value) arguments; the function gets declared."""
        self.declarations.add(f"declare {returns} @{function}({', '.join(t for t, _ in args)})")
        return f"call {returns} @{function}({', '.join(f'{t} {v}' for t, v in args)})"

    def call_helper(self, body: "Builder", pointers: dict[str, str]) -> None:
        """Calls a function of the same module. `pointers` has a value for each parameter."""
        import hashlib  # loads OpenSSL, which a process with cached kernels does without

        text, parameters = (
            "".join(body.stack_slots + body.lines),
            ", ".join(f"ptr {p}" for p in pointers),
        )
        name = f"@ndlayout.{hashlib.sha256((parameters + text).encode()).hexdigest()[:32]}"
        self.helpers[f"internal void {name}({parameters})"] = body
        self.do(f"call void {name}({', '.join(f'ptr {p}' for p in pointers.values())})")

    # Scalars

    def scalar(self, op: str, a: str | int, b: str | int) -> str:
        if (op, str(b)) in (("add", "0"), ("sub", "0"), ("mul", "1")):
            return str(a)
        if (op, str(a)) == ("add", "0"):
            return str(b)
        if op in ("smin", "smax"):
            return self.pure(
                self.call_text("i64", f"llvm.{op}.i64", ("i64", f"{a}"), ("i64", f"{b}"))
            )
        return self.pure(f"{op} i64 {a}, {b}")

    def advance(self, pointer: str, nbytes: str | int) -> str:
        if str(nbytes) == "0":
            return pointer
        return self.pure(f"getelementptr i8, ptr {pointer}, i64 {nbytes}")

    def opaque(self, pointer: str) -> str:
        """Stops LLVM from taking a shared sum apart and redoing it for every address."""
        return self.pure(f'call ptr asm "", "=r,0"(ptr {pointer}) memory(none)')

    def word(self, table: str, index: str | int, kind: str = "i64") -> str:
        """An entry of a table that nothing writes to."""
        address = self.pure(f"getelementptr i64, ptr {table}, i64 {index}")
        return self.pure(f"load {kind}, ptr {address}")

    def choose(self, condition: str, a: str, b: str, kind: str = "i64") -> str:
        return self.pure(f"select i1 {condition}, {kind} {a}, {kind} {b}")

    def every(self, conditions: Sequence[str]) -> str:
        result = conditions[0] if conditions else "true"
        for condition in conditions[1:]:
            result = self.pure(f"and i1 {result}, {condition}")
        return result

    # Vectors

    def op(self, op: str, a: Vector, b: Vector | float) -> Vector:
        return a._replace(name=self.pure(f"{op} {a}, {like(a, b).name}"))

    def compare(self, predicate: str, a: Vector, b: Vector | float) -> Vector:
        text = f"{'fcmp' if a.is_float else 'icmp'} {predicate} {a}, {like(a, b).name}"
        return Vector(self.pure(text), "i1", a.lanes)

    def select(self, mask: Vector, a: Vector | float, b: Vector | float) -> Vector:
        model = a if isinstance(a, Vector) else b
        assert isinstance(model, Vector)
        return model._replace(name=self.pure(f"select {mask}, {like(model, a)}, {like(model, b)}"))

    def convert(self, op: str, a: Vector, element: str) -> Vector:
        if a.element == element:
            return a
        return Vector(self.pure(f"{op} {a} to <{a.lanes} x {element}>"), element, a.lanes)

    def reinterpret(self, a: Vector, element: str) -> Vector:
        """The same bits in lanes of another type, which may be of another width."""
        result = Vector("", element, a.lanes * a.bits // Vector("", element, 1).bits)
        return (
            a
            if a.element == element
            else result._replace(name=self.pure(f"bitcast {a} to {result.type}"))
        )

    def bits_of(self, a: Vector) -> Vector:
        return self.convert("bitcast", a, f"i{a.bits}")

    def truth(self, a: Vector) -> Vector:
        """A mask of the lanes that are not zero."""
        return a if a.bits == 1 else self.compare("une" if a.is_float else "ne", a, 0)

    def bytes_of(self, a: Vector) -> Vector:
        """A mask as memory holds it. Any other vector stays as it is."""
        return self.convert("zext", a, "i8") if a.bits == 1 else a

    def intrinsic(self, name: str, *args: Vector) -> Vector:
        typed = [(arg.type, arg.name) for arg in args]
        text = self.call_text(args[0].type, f"llvm.{name}.{args[0].suffix}", *typed)
        return args[0]._replace(name=self.pure(text))

    def native(self, name: str, model: Vector, *args: Vector) -> Vector:
        """One target's own intrinsic, whose result is like `model`."""
        typed = [(arg.type, arg.name) for arg in args]
        return model._replace(name=self.pure(self.call_text(model.type, f"llvm.{name}", *typed)))

    def reduced(self, op: str, a: Vector) -> str:
        return self.pure(
            self.call_text(a.element, f"llvm.vector.reduce.{op}.{a.suffix}", (a.type, a.name))
        )

    def lane(self, a: Vector, number: int = 0) -> str:
        return self.pure(f"extractelement {a}, i32 {number}")

    def counted(self, first: str, lanes: int) -> Vector:
        """The i32 numbers from an i64 scalar on."""
        return self.op("add", self.splat(first, "i32", lanes), constant("i32", range(lanes)))

    def shuffle(self, a: Vector, b: Vector | None, lanes: Sequence[int | None]) -> Vector:
        """Lanes of `a`, then of `b`, by number. None is a lane whose value does not matter."""
        if len(lanes) == a.lanes and all(lane in (None, i) for i, lane in enumerate(lanes)):
            return a
        mask = ", ".join(f"i32 {'poison' if lane is None else lane}" for lane in lanes)
        other = b or a._replace(name="poison")
        text = f"shufflevector {a}, {other}, <{len(lanes)} x i32> <{mask}>"
        return Vector(self.pure(text), a.element, len(lanes))

    def joined(self, parts: Sequence[Vector], lanes: int) -> Vector:
        """The first lanes of these vectors, end to end."""
        while len(parts) > 1:
            both = range(2 * parts[0].lanes)
            pairs = zip_longest(parts[::2], parts[1::2])
            parts = [self.shuffle(low, high, both) for low, high in pairs]
        return self.shuffle(parts[0], None, range(lanes))

    def fenced(self, a: Vector) -> Vector:
        """Keeps LLVM from searching through a chain of shuffles, which is slow and finds little."""
        if a.lanes * a.bits not in (128, 256, 512) or a.bits == 1:
            return a
        floats = self.intrinsic("arithmetic.fence", self.reinterpret(a, "float"))
        return self.reinterpret(floats, a.element)

    def splat(self, scalar: str, element: str, lanes: int) -> Vector:
        """An i64 scalar, narrowed to `element`, in every lane."""
        narrow = scalar if element == "i64" else self.pure(f"trunc i64 {scalar} to {element}")
        one = self.pure(f"insertelement <1 x {element}> poison, {element} {narrow}, i32 0")
        return self.shuffle(Vector(one, element, 1), None, [0] * lanes)

    def or_library(self, usual: Vector, hard: Vector, function: str, *args: Vector) -> Vector:
        """`usual`, but the C library's `function` in the lanes that are `hard`, which is rare."""
        element = usual.element

        def call_library() -> list[Vector]:
            result, *places = map(self.variable, (usual, *args))
            with self.loop(0, usual.lanes) as lane:
                to, *froms = (
                    self.pure(f"getelementptr {element}, ptr {place.name}, i64 {lane}")
                    for place in (result, *places)
                )
                values = [(element, self.fresh(f"load {element}, ptr {at}")) for at in froms]
                symbol = f"{function}f" if element == "float" else function
                call = self.call_text(element, symbol, *values)
                self.do(f"store {element} {self.fresh(call)}, ptr {to}")
            return [self.select(hard, self.get(result), usual)]

        return self.mended(self.reduced("or", hard), [usual], call_library)[0]

    # Control flow

    @contextmanager
    def loop(self, start: str | int, stop: str | int, step: str | int = 1) -> Iterator[str]:
        """`for index in range(start, stop, step)`."""
        before, body, latch, after = self._block, *map(self._name, ("loop", "latch", "after"))
        self.do(f"br i1 {self.scalar('icmp slt', start, stop)}, label %{body}, label %{after}")
        with self._scope(body):
            index = self.fresh(f"phi i64 [{start}, %{before}], [%{latch}.next, %{latch}]")
            yield index
            self.do(f"br label %{latch}")
        with self._scope(latch):
            self.do(f"%{latch}.next = add i64 {index}, {step}")
            again = self.scalar("icmp slt", f"%{latch}.next", stop)
            self.do(f"br i1 {again}, label %{body}, label %{after}")
        self._enter(after)

    def fold(
        self,
        count: str,
        initial: Sequence[Vector],
        step: Callable[[str, list[Vector]], list[Vector]],
        may_skip: bool = False,
    ) -> list[Vector]:
        """Takes values that stay in registers through `count` steps: one at least, unless it may
        skip.
        """
        before, body, after = self._block, self._name("fold"), self._name("after")
        if may_skip:
            self.do(f"br i1 {self.scalar('icmp sgt', count, 0)}, label %{body}, label %{after}")
        else:
            self.do(f"br label %{body}")
        self._enter(body)
        at, index, outside = len(self.lines), f"%{body}.index", dict(self._known)
        values = [v._replace(name=f"%{body}.{n}") for n, v in enumerate(initial)]
        results = step(index, values)
        self.do(f"%{body}.next = add i64 {index}, 1")
        again = self.scalar("icmp slt", f"%{body}.next", count)
        self.do(f"br i1 {again}, label %{body}, label %{after}")
        last = self._block

        def phi(kind: str, first: str, later: str) -> str:
            return f"phi {kind} [{first}, %{before}], [{later}, %{last}]"

        phis = [phi(a.type, a.name, z.name) for a, z in zip(initial, results)]
        self.lines[at:at] = [
            f"  {index} = {phi('i64', '0', f'%{body}.next')}",
            *(f"  {value.name} = {text}" for value, text in zip(values, phis)),
        ]
        self._enter(after)
        if not may_skip:
            return results
        self._known = outside
        return [value._replace(name=self.fresh(text)) for value, text in zip(values, phis)]

    @contextmanager
    def counting(self) -> Iterator[tuple[str, Callable[[str], None]]]:
        """Counts from 0 while the body, which has no branches and ends with that call, says so."""
        before, body, after = self._block, self._name("count"), self._name("after")

        def go_on_if(condition: str) -> None:
            self.do(f"%{body}.next = add i64 {index}, 1")
            self.do(f"br i1 {condition}, label %{body}, label %{after}")

        self.do(f"br label %{body}")
        self._enter(body)
        index = self.fresh(f"phi i64 [0, %{before}], [%{body}.next, %{body}]")
        yield index, go_on_if
        self._enter(after)

    @contextmanager
    def when(self, condition: str, rare: bool = False) -> Iterator[None]:
        if condition == "true":
            yield
            return
        body, after = self._name("then"), self._name("after")
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
        self.do(f"br i1 {condition}, label %{body}, label %{after}{weights}")
        with self._scope(body):
            yield
            self.do(f"br label %{after}")
        self._enter(after)

    def mended(
        self, condition: str, usual: Sequence[Vector], mend: Callable[[], list[Vector]]
    ) -> list[Vector]:
        """`usual`, but what `mend` gives if the condition holds, which is rare."""
        before = self._block
        with self.when(condition, rare=True):
            rare, last = mend(), self._block
        return [
            a._replace(name=self.fresh(f"phi {a.type} [{a.name}, %{before}], [{z.name}, %{last}]"))
            for a, z in zip(usual, rare)
        ]

    def leave(self, status: str | int) -> None:
        """Returns an i32. What follows is never reached."""
        self.do(f"ret i32 {status}")
        self._enter(self._name("never"))

    def unless(self, condition: str) -> AbstractContextManager[None]:
        return self.when(self.pure(f"xor i1 {condition}, true"))

    @contextmanager
    def _scope(self, block: str) -> Iterator[None]:
        """What is computed inside cannot be reused after it."""
        outside = dict(self._known)
        self._enter(block)
        yield
        self._known = outside

    def _enter(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"
