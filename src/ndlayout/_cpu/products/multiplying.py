"""The innermost loops: some vectors of weights times a tile of tokens."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import TypeAlias

from ..._llvm.elementary import multiply_add
from ..._llvm.ir import Builder, Vector
from ..._llvm.target import Target
from ..._lower.dot import BLOCK
from .bytes import Dots, Sum
from .spec import BASE, VECTORS, ProductSpec, lanes_of

Weights: TypeAlias = Callable[[int], Vector]  # by slot
_SPARE = 4  # registers, for weights and activations


def tile_sizes(spec: ProductSpec, target: Target) -> list[int]:
    """The most tokens whose sums fit the registers, and then those for what is left."""
    registers = target.registers * target.vector_bytes // (4 * lanes_of(target)) - _SPARE
    digits = spec.record.digits * (2 if target.byte_terms == 1 else 1)
    most = max(registers // VECTORS // max(digits, 1), 1)
    sizes = [1 << n for n in reversed(range(most.bit_length()))]
    return sizes if digits or most == sizes[0] else [min(most, 12), *sizes]


class Multiplier:
    def __init__(self, b: Builder, spec: ProductSpec, target: Target) -> None:
        self.b, self.spec, self.target, self.lanes = b, spec, target, lanes_of(target)

    def floats(
        self, weights: Sequence[Weights], records: Sequence[str], column: int, totals: list[Vector]
    ) -> list[Vector]:
        """For each token and each of `weights`."""
        vectors = [weight(column) for weight in weights]
        xs = (self._splat(record, 4 * column, "float") for record in records)
        pairs = ((x, vector) for x in xs for vector in vectors)
        return [multiply_add(self.b, *pair, total) for pair, total in zip(pairs, totals)]

    def integers(
        self, weights: Sequence[Weights], records: Sequence[str], totals: Sequence[Vector]
    ) -> None:
        """Adds a block to the variables. The token's scale comes last, as it may be infinite."""
        b, record = self.b, self.spec.record
        groups, words = BLOCK // record.group, BLOCK // 4
        values: dict[tuple[int, int], Vector] = {}
        for group in range(groups):
            sums = self._sums(weights, records, group)
            scales = [weight(words + group) for weight in weights]
            offsets = [weight(words + groups + group) for weight in weights if record.has_sums]
            for token, vector in product(range(len(records)), range(len(weights))):
                whole, value = None, values.get((token, vector))
                for digit in reversed(range(record.digits)):
                    part = b.convert("sitofp", sums(token, digit, vector), "float")
                    whole = multiply_add(b, whole, 1 / BASE, part) if whole else part
                assert whole
                terms = [(whole, scales[vector])]
                if offsets:
                    terms += [
                        (self._splat(records[token], record.sum(group), "float"), offsets[vector])
                    ]
                for term in terms:
                    value = multiply_add(b, *term, value) if value else b.op("fmul", *term)
                assert value
                values[token, vector] = value
                if group == groups - 1:
                    total, scale = (
                        totals[token * len(weights) + vector],
                        self._splat(records[token], record.scale, "float"),
                    )
                    b.put(total, multiply_add(b, value, scale, b.get(total)))

    def _sums(
        self, weights: Sequence[Weights], records: Sequence[str], group: int
    ) -> Callable[[int, int, int], Vector]:
        record, dots = self.spec.record, Dots(self.b, self.spec.codes.top, self.target)
        rows, sums = list(product(range(len(records)), range(record.digits))), {}
        for word in range(first := group * record.group // 4, first + record.group // 4):
            vectors = [weight(word) for weight in weights]
            for token, digit in rows:
                if word == first:
                    at = record.start(group, digit)
                    start = Sum(self._splat(records[token], at, "i32") if record.zero else None)
                    sums |= {(token, digit, n): start for n in range(len(vectors))}
                x = self._splat(records[token], BLOCK * digit + 4 * word, "i32")
                for n, vector in enumerate(vectors):
                    sums[token, digit, n] = dots.add(sums[token, digit, n], vector, x)
        return lambda *key: dots.result(sums[key])

    def _splat(self, record: str, start: int, element: str) -> Vector:
        return self.b.shuffle(
            self.b.load(self.b.advance(record, start), element, 1), None, [0] * self.lanes
        )
