"""The innermost loops: some vectors of weights times a tile of tokens."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import TypeAlias

from ..._llvm.elementary import multiply_add
from ..._llvm.ir import Vector
from ..._llvm.target import Target
from ..._lower.dot import BLOCK
from .bytes import Dots, Sum
from .spec import BASE, ProductSpec, registers_of
from .walk import Walk

Weights: TypeAlias = Callable[[int], Vector]  # by slot


def tile_sizes(spec: ProductSpec, target: Target) -> list[int]:
    """The most tokens whose sums fit the registers, and then those for what is left."""
    each = 1 + spec.record.digits * (2 if target.byte_terms == 1 else 1)
    most = max((registers_of(target) - spec.vectors - 2) // (spec.vectors * each), 1)
    return [most, *[1 << n for n in reversed(range((most - 1).bit_length()))]]


class Multiplier:
    """Sums are for each token, and each of `weights`."""

    def __init__(self, walk: Walk) -> None:
        self.b, self.spec, self.target, self.lanes = walk.b, walk.spec, walk.target, walk.lanes

    def floats(
        self, weights: Sequence[Weights], records: Sequence[str], column: int, sums: list[Vector]
    ) -> list[Vector]:
        vectors = [weight(column) for weight in weights]
        xs = (self._splat(record, 4 * column, "float") for record in records)
        pairs = ((x, vector) for x in xs for vector in vectors)
        return [multiply_add(self.b, *pair, total) for pair, total in zip(pairs, sums)]

    def integers(
        self, weights: Sequence[Weights], records: Sequence[str], sums: list[Vector]
    ) -> list[Vector]:
        """Adds a block. A token's scale comes last, as it may be infinite."""
        b, record = self.b, self.spec.record
        groups, words = BLOCK // record.group, BLOCK // 4
        values: dict[tuple[int, int], Vector] = {}
        for group in range(groups):
            whole = self._dots(weights, records, group)
            scales = [weight(words + group) for weight in weights]
            offsets = [weight(words + groups + group) for weight in weights if record.has_sums]
            for token, x in enumerate(records):
                total = self._splat(x, record.sum(group), "float") if offsets else None
                for vector, scale in enumerate(scales):
                    if group:
                        value = multiply_add(b, whole(token, vector), scale, values[token, vector])
                    else:
                        value = b.op("fmul", whole(token, vector), scale)
                    value = multiply_add(b, total, offsets[vector], value) if total else value
                    values[token, vector] = value
        scales = [self._splat(x, record.scale, "float") for x in records]
        return [
            multiply_add(b, value, scales[token], total)
            for ((token, _), value), total in zip(values.items(), sums)
        ]

    def _dots(
        self, weights: Sequence[Weights], records: Sequence[str], group: int
    ) -> Callable[[int, int], Vector]:
        """For a token and a vector, the sum of one group's codes times its digits."""
        b, record = self.b, self.spec.record
        dots, sums = Dots(b, self.spec.codes.top, self.target), dict[tuple[int, ...], Sum]()
        for word in range(first := group * record.group // 4, first + record.group // 4):
            vectors = [weight(word) for weight in weights]
            for token, digit in product(range(len(records)), range(record.digits)):
                if word == first:
                    at = record.start(group, digit)
                    start = Sum(self._splat(records[token], at, "i32") if record.zero else None)
                    sums |= {(token, n, digit): start for n in range(len(vectors))}
                x = self._splat(records[token], BLOCK * digit + 4 * word, "i32")
                for n, vector in enumerate(vectors):
                    sums[token, n, digit] = dots.add(sums[token, n, digit], vector, x)
            if not self.spec.is_direct:
                sums = dict(zip(sums, dots.in_step(list(sums.values()))))

        def whole(token: int, vector: int, digit: int = 0) -> Vector:
            value = b.convert("sitofp", dots.result(sums[token, vector, digit]), "float")
            if digit + 1 == record.digits:
                return value
            return multiply_add(b, whole(token, vector, digit + 1), 1 / BASE, value)

        return whole

    def _splat(self, record: str, start: int, element: str) -> Vector:
        one = self.b.load(self.b.advance(record, start), element, 1)
        return self.b.shuffle(one, None, [0] * self.lanes)
