"""A path of the core as IR, so that exported code works out its own sizes. See csrc/trace.h."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

from .._core import OPERATIONS, offsets
from .._llvm.ir import Builder
from .._lower import NoKernel

OUTSIDE = -1  # the status for extents that are of another class
_NAMES = [name.strip() for name in OPERATIONS.split(",")]
_INTEGERS = {
    "ADD": "add",
    "SUBTRACT": "sub",
    "MULTIPLY": "mul",
    "MINIMUM": "smin",
    "MAXIMUM": "smax",
}
_REALS = {"ADD": "fadd", "SUBTRACT": "fsub", "MULTIPLY": "fmul", "DIVIDE": "fdiv"}
_RELATIONS = {"LESS": "lt", "AT_MOST": "le", "EQUAL": "eq", "UNEQUAL": "ne"}
_LARGEST_PRODUCT = 2.0**56  # so that no sum of such overflows either


class SizeProgram:
    """Values are emitted when they are first needed, which must be outside any branch."""

    def __init__(
        self,
        b: Builder,
        code: bytes,
        objects: Sequence[object],
        extents: Sequence[str],
        constant: Callable[[bytes], str],
    ) -> None:
        self.b, self.extents, self.constant = b, extents, constant
        self.code: list[tuple[str, int, int]] = [
            (_NAMES[op], a, b) for op, a, b in struct.iter_unpack("3i", code)
        ]
        self.objects = {id(obj): obj for obj in objects}
        self.values: dict[int, str] = {}

    def check_guards(self) -> None:
        for name, x, y in self.code:
            relation = _RELATIONS.get(name.removeprefix("REAL_"))
            if relation and name.startswith("REAL_"):
                self._require(
                    self.b.pure(f"fcmp o{relation} double {self.real(x)}, {self.real(y)}")
                )
            elif relation:
                predicate = f"s{relation}" if relation[0] == "l" else relation
                self._require(self.b.scalar(f"icmp {predicate}", self.integer(x), self.integer(y)))

    def integer(self, node: int) -> str:
        if node not in self.values:
            self.values[node] = self._integer(*self.code[node])
        return self.values[node]

    def real(self, node: int) -> str:
        b, (name, x, y) = self.b, self.code[node]
        if name == "CONSTANT":
            return f"0x{_bits(x, y) % 2**64:016X}"
        if name == "TO_REAL":
            return self._below(b.pure(f"sitofp i64 {self.integer(x)} to double"), 2.0**53)
        first, second, name = self.real(x), self.real(y), name.removeprefix("REAL_")
        if name in _REALS:
            return self._below(b.pure(f"{_REALS[name]} double {first}, {second}"), math.inf)
        is_less = b.pure(f"fcmp olt double {first}, {second}")
        pair = (first, second) if name == "MINIMUM" else (second, first)
        return b.choose(is_less, *pair, "double")

    def write_words(self, node: int, to: str) -> None:
        b = self.b
        for entry, is_bytes in self._entries(node):
            if not is_bytes:
                b.do(f"store i64 {self.integer(entry)}, ptr {to}")
                nbytes: int | str = 8
            elif self.code[entry][0] == "CONSTANT":
                nbytes = len(data := self._object(entry))
                source = self.constant(data)
                with b.loop(0, nbytes, 8) as at:
                    word = b.fresh(f"load i64, ptr {b.advance(source, at)}")
                    b.do(f"store i64 {word}, ptr {b.advance(to, at)}")
            else:
                nbytes = self._write_offsets(entry, to)
            to = b.advance(to, nbytes)

    def _integer(self, name: str, x: int, y: int) -> str:
        b = self.b
        if name == "CONSTANT":
            return str(_bits(x, y))
        if name == "INTEGER_OF":
            item, whole, number = self.code[x]
            if item == "ITEM" and self.code[whole][0] == "ARGUMENT":
                return self.extents[number]
        if name in ("FLOOR", "RINT"):
            function = f"llvm.{'floor' if name == 'FLOOR' else 'roundeven'}.f64"
            whole_real = b.pure(b.call_text("double", function, ("double", self.real(x))))
            return b.pure(f"fptosi double {self._below(whole_real, 2.0**53)} to i64")
        if name not in (*_INTEGERS, "GCD", "FLOOR_DIVIDE", "REMAINDER"):
            raise NoKernel("a size is worked out by Python from an open extent")
        first, second = self.integer(x), self.integer(y)
        if name == "MULTIPLY":
            factors = (b.pure(f"sitofp i64 {factor} to double") for factor in (first, second))
            self._below(b.pure(f"fmul double {', '.join(factors)}"), _LARGEST_PRODUCT)
        if name in _INTEGERS:
            return b.scalar(_INTEGERS[name], first, second)
        if name == "GCD":
            return self._gcd(first, second)
        if self.code[y][0] != "CONSTANT":
            self._require(b.scalar("icmp ne", second, 0))
        rest = b.scalar("srem", first, second)
        differ = b.scalar("icmp slt", b.scalar("xor", rest, second), 0)
        is_above = b.every([b.scalar("icmp ne", rest, 0), differ])  # where C rounds towards 0
        if name == "REMAINDER":
            return b.choose(is_above, b.scalar("add", rest, second), rest)
        return b.scalar("sub", b.scalar("sdiv", first, second), b.choose(is_above, "1", "0"))

    def _gcd(self, first: str, second: str) -> str:
        b = self.b
        larger, smaller = b.counter(first), b.counter(second)
        with b.counting() as (_, go_on_if):
            x, y = b.read(larger), b.read(smaller)
            goes_on = b.scalar("icmp ne", y, 0)
            b.write(larger, b.choose(goes_on, y, x))
            b.write(smaller, b.scalar("srem", x, b.choose(goes_on, y, "1")))
            go_on_if(goes_on)
        divisor = b.read(larger)
        return b.scalar("smax", divisor, b.scalar("sub", 0, divisor))

    def _write_offsets(self, node: int, to: str) -> str:
        """As `_core.offsets` does, for one column. It gives their bytes."""
        b, (_, function, arguments) = self.b, self.code[node]
        assert self._object(function) is offsets
        count, last, _, loops = self._numbers(arguments)
        with b.loop(0, count) as index:
            rest, offset = b.scalar("smin", index, last), "0"
            for number, (extent, stride) in enumerate(loops, 1):
                step = rest if number == len(loops) else b.scalar("urem", rest, extent)
                offset = b.scalar("add", offset, b.scalar("mul", step, stride))
                rest = b.scalar("udiv", rest, extent)
            b.do(f"store i64 {offset}, ptr {b.advance(to, b.scalar('mul', index, 8))}")
        return b.scalar("mul", count, 8)

    def _numbers(self, node: int) -> Any:
        """Of an integer object, or of tuples of them."""
        name, number, _ = self.code[node]
        if name == "FROM_INTEGER":
            return self.integer(number)
        return [self._numbers(entry) for entry, _ in self._entries(node)]

    def _entries(self, node: int) -> list[tuple[int, int]]:
        return [(entry, flag) for _, entry, flag in self.code[node - self.code[node][2] : node]]

    def _object(self, node: int) -> Any:
        return self.objects[_bits(*self.code[node][1:])]

    def _below(self, real: str, limit: float) -> str:
        """Beyond it, Python would raise or give another number."""
        size = self.b.pure(self.b.call_text("double", "llvm.fabs.f64", ("double", real)))
        self._require(self.b.pure(f"fcmp olt double {size}, 0x{struct.pack('>d', limit).hex()}"))
        return real

    def _require(self, condition: str) -> None:
        with self.b.unless(condition):
            self.b.leave(OUTSIDE)


def _bits(first: int, second: int) -> int:
    return int(struct.unpack("q", struct.pack("2i", first, second))[0])
