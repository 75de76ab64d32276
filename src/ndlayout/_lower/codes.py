"""Finds the integers in a period: `(code - zero) * scale + offset`, with codes of at most a byte.

They are put four to a word, in the order that takes the fewest shifts. The activations then follow
that order, so a weight is never shuffled.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from .._expr import Expr, Op, constant, load, rewrite, walk
from .bits import WORD, ZERO, Bits, Provenance, is_word
from .dot import BLOCK, Access, Period

_F32 = np.dtype(np.float32)
BYTE = load(-1, np.dtype(np.uint8))
_ONE = constant(1, _F32)
_FINEST_LEVEL = 8  # a table's entries may be multiples of one over this


class Codes(NamedTuple):
    """Of each column, unsigned. With a `table`, they are its entries, and `bits` the indices. With
    `steps`, they are those functions of BYTE, which `bits` then are.
    """

    bits: tuple[Bits, ...]
    table: tuple[int, ...]
    steps: tuple[Expr, ...]
    top: int
    zero: int
    group: int  # the columns that share a scale and an offset; it divides a block
    scales: tuple[Expr, ...]  # for each group
    offsets: tuple[Expr, ...]  # the same, or none at all
    order: tuple[int, ...]  # the columns, as words hold them

    def word(self, number: int, columns: int) -> Bits:
        """With zeros for those from `columns` on."""
        chosen = enumerate(self.order[4 * number : 4 * number + 4])
        return reduce(
            Bits.joined, [self.bits[c].shifted(8 * n) for n, c in chosen if c < columns], ZERO
        )


class _Line(NamedTuple):
    level: Expr
    scale: Expr
    offset: Expr | None


class _Code(NamedTuple):
    bits: Bits
    steps: Expr | None
    table: tuple[int, ...]
    zero: int
    unit: float


@lru_cache(maxsize=128)
def codes_of(period: Period, accesses: tuple[Access, ...]) -> Codes | None:
    uses = Counter(node for value in period.values for node in walk([value]))
    lines = [_line(value, uses) for value in period.values]
    scaling = [line[1:] for line in lines]
    group = math.gcd(BLOCK, *[n for n in range(1, len(lines)) if scaling[n] != scaling[n - 1]])
    if group < 4:
        return None
    provenance = Provenance(accesses)
    codes = [code for line in lines if (code := _code(line.level, provenance))]
    if len(codes) < len(lines) or len({code[2:] for code in codes}) > 1:
        return None
    bits, (*_, table, zero, unit) = tuple([code.bits for code in codes]), codes[0]
    steps = tuple([code.steps for code in codes if code.steps])
    top = max(table or list(map(_top, steps)) or [b.mask for b in bits])
    scales = tuple([_times(line.scale, constant(unit, _F32)) for line in lines[::group]])
    offsets = tuple([line.offset for line in lines[::group] if line.offset])
    groups = (range(first, first + group) for first in range(0, len(lines), group))
    order = tuple([column for columns in groups for column in _in_words(columns, codes)])
    if any(
        codes[column].steps is not codes[order[n // 4 * 4]].steps for n, column in enumerate(order)
    ):
        return None
    return Codes(bits, table, steps, top, zero, group, scales, offsets, order)


def _line(value: Expr, uses: Counter[Expr]) -> _Line:
    """Peels off what several columns have in common."""
    if value.op not in ("multiply", "add", "subtract") or uses[shared := value.args[1]] == 1:
        return _Line(value, _ONE, None)
    level, scale, offset = _line(value.args[0], uses)
    if value.op == "multiply":
        return _Line(level, _times(scale, shared), offset and _times(offset, shared))
    term = shared if value.op == "add" else Expr("negative", _F32, shared)
    return _Line(level, scale, Expr("add", _F32, offset, term) if offset else term)


def _times(x: Expr, y: Expr) -> Expr:
    return y if x is _ONE else x if y is _ONE else Expr("multiply", _F32, x, y)


def _code(level: Expr, provenance: Provenance) -> _Code | None:
    if level.op == Op.LOOKUP:
        entries = np.frombuffer(level.value, _F32)
        for parts in (1 << n for n in range(_FINEST_LEVEL.bit_length())):
            if not ((whole := entries * parts) % 1).any() and np.ptp(whole) < 256:
                index, table = provenance.of(level.args[0]), (whole - whole.min()).astype(int)
                return _Code(
                    index.wrapped(4, False), None, (*table.tolist(),), -int(whole.min()), 1 / parts
                )
    if level.op != Op.CAST or not is_word((node := level.args[0]).dtype):
        return None
    zero = 0
    if node.op == "subtract" and node.dtype == np.int32 and node.args[1].op == Op.CONST:
        node, zero = node.args[0], node.args[1].value
    if byte_code := _of_one_byte(node, provenance):
        return _Code(*byte_code, (), zero, 1)
    bits = provenance.of(node)
    if bits.mask >> WORD - 1 and node.dtype.kind == "i" and (width := bits.signed_width) <= 8:
        bits, middle = bits.wrapped(width, False), 1 << width - 1
        bits, zero = bits._replace(flips=bits.flips ^ middle), zero + middle
    return _Code(bits, None, (), zero, 1) if bits.mask < 256 and zero < 256 else None


def _of_one_byte(node: Expr, provenance: Provenance) -> tuple[Bits, Expr] | None:
    """If it is computed from one byte and in bytes, four of which fit a lane."""
    node = node.args[0] if node.op == Op.CAST else node
    if node.dtype != BYTE.dtype or not provenance.is_computed(node):
        return None
    nodes = walk([node])
    moved = [n for n in nodes if n.op == Op.LOAD]
    if len(moved) != 1 or any(n.dtype.itemsize > 1 for n in nodes) or moved[0].dtype != BYTE.dtype:
        return None
    return provenance.of(moved[0]), rewrite([node], {moved[0]: BYTE}.get)[0]


def _top(steps: Expr) -> int:
    if steps.op == Op.CAST and steps.args[0].dtype == bool:
        return 1
    return min(sum(map(_top, steps.args)), 255) if steps.op == "add" else 255


def _in_words(columns: range, codes: Sequence[_Code]) -> list[int]:
    """Codes that one shift brings to the four bytes of a word go together. Others keep their byte
    where they can.
    """
    alike: dict[object, dict[int, int]] = {}
    for column in columns:
        source, bit = next(filter(None, codes[column].bits.sources))
        alike.setdefault((source, bit % 8, codes[column].steps), {}).setdefault(bit // 8, column)
    words: list[dict[int, int]] = []
    for _, part in sorted(alike.items(), key=lambda entry: -len(entry[1])):
        if word := next((word for word in words if not word.keys() & part.keys()), None):
            word.update(part)
        elif len(words) < len(columns) // 4:
            words.append(part)
    words += [{}] * (len(columns) // 4 - len(words))
    placed = {column for word in words for column in word.values()}
    rest = (column for column in columns if column not in placed)
    return [word[byte] if byte in word else next(rest) for word in words for byte in range(4)]
