"""Where each bit of an integer expression comes from.

A codec cuts its codes out of bytes with shifts, masks and casts. Seen as moves of bits, the codes
of several columns can be cut out together, whatever steps the codec took.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from .._dtypes import DType
from .._expr import Expr, Op
from .dot import Access

WORD = 32
_ALL = (1 << WORD) - 1


class FieldWord(NamedTuple):
    """32 bits of each row, in a field's run."""

    field: int
    run: int
    number: int


Source: TypeAlias = (
    tuple[FieldWord | Expr, int] | None
)  # a bit of a word or of a computed node, or 0


class Bits(NamedTuple):
    """An int32 in two's complement, from its lowest bit."""

    sources: tuple[Source, ...]
    flips: int = 0

    def at(self, bit: int) -> tuple[Source, int]:
        return self.sources[bit], self.flips >> bit & 1

    @property
    def mask(self) -> int:
        """The bits that can be set."""
        return self.flips | sum(1 << n for n, source in enumerate(self.sources) if source)

    @property
    def signed_width(self) -> int:
        """The bits up to the sign, which all higher ones repeat."""
        return next((n for n in range(WORD - 1, 0, -1) if self.at(n - 1) != self.at(n)), 0) + 1

    def taken(self, bits: Sequence[int | None]) -> "Bits":
        """These bits, and then zeros."""
        pairs = [(None, 0) if bit is None else self.at(bit) for bit in bits]
        sources = (*[source for source, _ in pairs], *[None] * (WORD - len(bits)))
        return Bits(sources, sum(flip << n for n, (_, flip) in enumerate(pairs)))

    def wrapped(self, width: int, is_signed: bool) -> "Bits":
        return self.taken([*range(width), *[width - 1] * (WORD - width if is_signed else 0)])

    def shifted(self, left: int, is_signed: bool = False) -> "Bits":
        top = WORD - 1 if is_signed else None
        bits = (n - left for n in range(WORD))
        return self.taken([None if n < 0 else n if n < WORD else top for n in bits])

    def joined(self, other: "Bits") -> "Bits":
        """With one that has none of the same bits."""
        sources = tuple([a or b for a, b in zip(self.sources, other.sources)])
        return Bits(sources, self.flips | other.flips)


ZERO = Bits((None,) * WORD)


class Provenance:
    def __init__(self, accesses: Sequence[Access]) -> None:
        self.accesses, self._known = accesses, dict[Expr, Bits]()

    def of(self, node: Expr) -> Bits:
        """Of a load, or of an integer of at most 32 bits."""
        if node not in self._known:
            bits = self._moved(node) or Bits(tuple([(node, n) for n in range(WORD)]))
            self._known[node] = bits.wrapped(8 * node.dtype.itemsize, node.dtype.kind == "i")
        return self._known[node]

    def is_computed(self, node: Expr) -> bool:
        """Whether it is more than a move of bits."""
        return self.of(node).sources[0] == (node, 0)

    def _moved(self, node: Expr) -> Bits | None:
        if node.op == Op.CONST:
            return ZERO._replace(flips=node.value)
        if node.op == Op.LOAD:
            field, item = node.value
            access = self.accesses[field]
            run, place = divmod(item, access.run)
            number, first = divmod(place * access.step, WORD)
            if access.is_by_bytes:
                run, first = item // 4 * 4, item % 4 * 8
            word = Bits(tuple([(FieldWord(field, run, number), n) for n in range(WORD)]))
            return word.shifted(-first).wrapped(access.bits, node.dtype.kind == "i")
        if not all(is_word(arg.dtype) for arg in node.args):
            return None
        x, *others = map(self.of, node.args)
        if node.op in (Op.CAST, Op.VIEW):
            return x
        if len(others) != 1:
            return None
        y = others[0]
        if node.op in ("add", "bitwise_or", "bitwise_xor") and not x.mask & y.mask:
            return x.joined(y)
        if node.op in ("multiply", "bitwise_and", "bitwise_xor") and not any(x.sources):
            x, y = y, x
        return None if any(y.sources) else _with_constant(node, x, y.flips)


def is_word(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize <= 4


def _with_constant(node: Expr, x: Bits, number: int) -> Bits | None:
    match node.op:
        case "bitwise_and":
            return x.taken([n if number >> n & 1 else None for n in range(WORD)])
        case "bitwise_xor":
            return x._replace(flips=x.flips ^ number)
        case "left_shift":
            return x.shifted(number)
        case "right_shift":
            return x.shifted(-number, node.dtype.kind == "i")
        case "multiply" if number.bit_count() == 1:
            return x.shifted(number.bit_length() - 1)
        case "maximum" if not number and x.mask <= _ALL >> 1:
            return x
        case "minimum" if x.mask <= number <= _ALL >> 1:
            return x
    return None
