"""Moves the elements of a tile between registers.

Each element has an integer id, with a field of bits for each dim of the tile. An arrangement
lists the ids in each register. Any arrangement can be had from any other by merging lanes; where
both are regular, a butterfly gets there with one shuffle per register for each bit that moves.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

from ..._llvm.ir import Builder, Vector, like

Ids: TypeAlias = tuple[int | None, ...]  # None is a lane that holds nothing
Arrangement: TypeAlias = Sequence[tuple[int, ...]]

# x86 shuffles are cheap within 128 bits, and between whole groups of 128.
_GROUP_BITS = 128


class Registers:
    """Some vectors, and which element is in which lane."""

    def __init__(self, b: Builder, held: Sequence[tuple[Vector, Ids]]) -> None:
        self.b, self.held = b, held
        self.home = {
            element: number
            for number, (_, ids) in enumerate(held)
            for element in ids
            if element is not None
        }

    def arrangement(self) -> Arrangement:
        return [tuple(element for element in ids if element is not None) for _, ids in self.held]

    def has_runs(self, wanted: Sequence[Ids]) -> bool:
        """Whether each of these is an aligned part of one vector."""
        step = len(wanted[0])
        runs = {ids[n : n + step] for _, ids in self.held for n in range(0, len(ids), step)}
        return runs.issuperset(wanted)

    def take(self, wanted: Ids) -> Vector:
        """A vector of these elements."""
        numbers = dict.fromkeys(self.home[element] for element in wanted if element is not None)
        parts = [self.held[number] for number in numbers or [0]]
        while len(parts) > 2:
            merged = [self._merge(pair, wanted) for pair in zip(parts[::2], parts[1::2])]
            parts = merged + parts[2 * len(merged) :]
        return self._pick(parts, wanted)

    def widened(self, wanted: Sequence[Ids], signed: bool) -> list[Vector] | None:
        """Bytes in another order as 32-bit lanes; None unless a few registers hold each vector.

        Moving bytes between 128-bit groups is dear. So whole words go to the groups that need one
        of their bytes, and each byte then only moves within its group.
        """
        b, pitch = self.b, max(vector.lanes for vector, _ in self.held)
        places = {
            element: number * pitch + lane
            for number, (_, ids) in enumerate(self.held)
            for lane, element in enumerate(ids)
            if element is not None
        }
        vectors = [[None if e is None else places[e] for e in ids] for ids in wanted]
        sources = max(len({p // pitch for p in v if p is not None}) for v in vectors)
        in_order = all(p is not None and p + 1 == q for v in vectors for p, q in pairwise(v))
        odd = any(len(v) % 4 for v in (*vectors, *(ids for _, ids in self.held)))
        if sources > 4 or in_order or odd:
            return None

        held = []
        for number, (vector, _) in enumerate(self.held):
            first, count = number * pitch // 4, vector.lanes // 4
            held.append((b.reinterpret(vector, "i32"), tuple(range(first, first + count))))
        words, results = Registers(b, held), []
        for positions in vectors:
            chosen: list[int | None] = []
            lanes = [4 * len(positions)] * (4 * len(positions))  # zeros
            for start in range(0, len(positions), 4):
                group = positions[start : start + 4]
                needed = sorted({place // 4 for place in group if place is not None})
                chosen += [*needed, *[None] * (4 - len(needed))]
                for lane, place in enumerate(group, start):
                    if place is not None:
                        word = start + needed.index(place // 4)
                        lanes[4 * lane + (3 if signed else 0)] = 4 * word + place % 4
            moved = b.reinterpret(b.fenced(words.take(tuple(chosen))), "i8")
            result = b.reinterpret(b.shuffle(moved, like(moved, 0), lanes), "i32")
            results.append(b.op("ashr", result, 24) if signed else result)
        return results

    def arranged(self, arrangement: Arrangement) -> "Registers":
        return Registers(self.b, [(self.take(ids), ids) for ids in arrangement])

    def routed(self, start: Arrangement, goal: Arrangement) -> "Registers":
        """From the arrangement that this has to `goal`."""
        registers = self
        for stage in _butterfly(start, goal, _GROUP_BITS // self.held[0][0].bits):
            held = [(self.b.fenced(registers.take(ids)), ids) for ids in stage]
            registers = Registers(self.b, held)
        return registers.arranged(goal)

    def _merge(self, pair: Sequence[tuple[Vector, Ids]], wanted: Ids) -> tuple[Vector, Ids]:
        present = {element for _, ids in pair for element in ids} - {None}
        kept = tuple(dict.fromkeys(element for element in wanted if element in present))
        kept += (None,) * ((1 << (len(kept) - 1).bit_length()) - len(kept))
        return self._pick(pair, kept), kept

    def _pick(self, parts: Sequence[tuple[Vector, Ids]], wanted: Ids) -> Vector:
        width = max(vector.lanes for vector, _ in parts)
        lanes = {
            element: number * width + lane
            for number, (_, ids) in enumerate(parts)
            for lane, element in enumerate(ids)
            if element is not None
        }
        first, *second = (
            self.b.shuffle(vector, None, [*range(vector.lanes), *[None] * (width - vector.lanes)])
            for vector, _ in parts
        )
        chosen = [None if element is None else lanes[element] for element in wanted]
        half = width // 2
        if (
            second
            and width * first.bits == _GROUP_BITS
            and chosen == [*range(half), *range(width, width + half)]
        ):
            # For Arm, LLVM would copy one register and then insert into it.
            low, high = (self.b.reinterpret(half, "double") for half in (first, *second))
            return self.b.reinterpret(self.b.shuffle(low, high, [0, 2]), first.element)
        return self.b.shuffle(first, second[0] if second else None, chosen)


def packed(rows: Arrangement, lanes: int) -> Arrangement:
    """Rows cut or joined into registers of about `lanes`.

    Rows that are far apart are joined: in a transpose they belong to different 128-bit groups of
    the result, so joining them saves the shuffles that cross groups.
    """
    joined = min(1 << (max(lanes // len(rows[0]), 1).bit_length() - 1), len(rows))
    if joined == 1:
        return [row[start : start + lanes] for row in rows for start in range(0, len(row), lanes)]
    count = -(-len(rows) // joined)
    return [sum(rows[number::count], ()) for number in range(count)]


def _butterfly(start: Arrangement, goal: Arrangement, group: int) -> list[Arrangement]:
    """The arrangements on the way. Each brings one of the goal's lane bits into the lanes."""
    have, want = _lane_bits(start), _lane_bits(goal)
    if have is None or want is None or len(have) != len(want):
        return []
    elements = sorted(element for ids in start for element in ids)
    inside = min(group.bit_length() - 1, len(have))  # lane bits within a group
    stages = []
    for bit in [bit for bit in want if bit not in have][:-1]:
        place = want.index(bit)
        leaving = [other for other in have if other not in want]
        if place < inside and have[inside - 1] in leaving:  # interleave within groups
            have = [*have[:place], bit, *have[place : inside - 1], *have[inside:]]
        elif place >= inside and have[inside] in leaving:  # even groups and odd groups
            have = [*have[:inside], *have[inside + 1 :], bit]
        else:
            out = have[place] if have[place] in leaving else leaving[0]
            have = [bit if other == out else other for other in have]
        lanes, mask = _lane_ids(have), sum(have)
        stages.append([tuple(e | lane for lane in lanes) for e in elements if not e & mask])
    known = set(elements)
    regular = all(known.issuperset(ids) for stage in stages for ids in stage)
    return stages if regular else []  # type: ignore[return-value]


def _lane_bits(arrangement: Arrangement) -> list[int] | None:
    """The id bit behind each bit of the lane number, if that describes every register."""
    first = arrangement[0]
    bits = [first[1 << n] ^ first[0] for n in range(len(first).bit_length() - 1)]
    if any(bit.bit_count() != 1 for bit in bits):
        return None
    lanes = _lane_ids(bits)
    regular = all([element ^ ids[0] for element in ids] == lanes for ids in arrangement)
    return bits if regular else None


def _lane_ids(bits: Sequence[int]) -> list[int]:
    lanes = [0]
    for bit in bits:
        lanes += [lane | bit for lane in lanes]
    return lanes
