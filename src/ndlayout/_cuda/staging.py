"""Where a staged source's tile lies in shared memory, so that no access has a bank conflict.

Shared memory has 32 banks of four bytes, and a warp waits if its threads want different words of
one bank. The tile is kept in the order of one side, its owner: the source or the destination. The
owner moves its vectors in words of 4 to 16 bytes. Word `r` of vector `q` lies at

    r * pitch + q + q // period * skew

The other side moves single elements, and its threads may each take their lanes in another order.
All these numbers are found by trying them on the positions that the warps will really access.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._dtypes import NDArray
from .spec import VECTOR_BYTES, WARP, Access, TileSpec

SHARED_BYTES = 48 << 10
_BANK_BYTES, _ROW_BYTES = 4, 128
_FINALISTS, _SAMPLES = 4, 6

Coordinates = Mapping[int, Any]  # for each loop: an Index in a kernel, an ndarray in the search


class Order(NamedTuple):
    """The elements of a tile, as one side's threads count them."""

    loops: tuple[int, ...]
    sizes: tuple[int, ...]
    width: int  # the elements that a thread takes at once

    @classmethod
    def of_destination(cls, spec: TileSpec) -> "Order":
        loops = tuple(number for number, dim in enumerate(spec.dims) if dim.size > 1)
        return cls(loops, tuple(spec.dims[number].size for number in loops), spec.lanes)

    @classmethod
    def of_source(cls, spec: TileSpec, access: Access) -> "Order":
        return cls(access.staged, tuple(spec.dims[n].filled for n in access.staged), access.width)

    @property
    def vectors(self) -> int:
        return math.prod(self.sizes) // self.width

    def coordinates(self, position: Any) -> Coordinates:
        """Beyond the tile, the slowest is too large."""
        coordinates = {}
        for number, size in zip(self.loops[:-1], self.sizes):
            position, coordinates[number] = divmod(position, size)
        return coordinates | dict.fromkeys(self.loops[-1:], position)

    def position(self, coordinates: Coordinates, flipped: tuple[int, ...]) -> Any:
        """Of the other side's coordinates. Padding stands for the last element before it."""
        total: Any = 0
        for number, size in zip(self.loops[::-1], self.sizes[::-1]):
            coordinate = coordinates[number].clip(None, size - 1)
            total = total * size + (size - 1 - coordinate if number in flipped else coordinate)
        return total


class Twist(NamedTuple):
    """Thread `t` takes its lane `n ^ self.of(t)` in the turn of lane `n`."""

    threads: int = 1
    kinds: int = 1
    step: int = 1

    def of(self, thread: Any) -> Any:
        return divmod(thread // self.threads, self.kinds)[1] * self.step


class Staging(NamedTuple):
    owner: Order
    by_source: bool  # whether the owner is the source
    itemsize: int
    word_bytes: int
    twist: Twist
    dealt: bool  # whether a vector's lanes go to its words in turn, as cards do
    period: int = 1
    skew: Any = 0
    pitch: Any = 0

    @property
    def words(self) -> int:
        """In one of the owner's vectors."""
        return -(-self.owner.width * self.itemsize // self.word_bytes)

    @property
    def row(self) -> Any:
        """The least pitch."""
        count = -(-math.prod(self.owner.sizes) * self.itemsize // (self.word_bytes * self.words))
        return count + (count - 1) // self.period * self.skew

    @property
    def nbytes(self) -> Any:
        return ((self.words - 1) * self.pitch + self.row) * self.word_bytes

    def place_of(self, lane: Any) -> tuple[Any, Any]:
        """Its word, and its place in that."""
        if self.dealt:
            return divmod(lane, self.words)[1], lane // self.words
        word, place = divmod(lane, self.word_bytes // self.itemsize)
        return word, place

    def first_lanes(self) -> list[int]:
        """Of each word."""
        return [lane for lane in range(self.owner.width) if not self.place_of(lane)[1]]

    def address(self, position: Any) -> Any:
        """In bytes, of a position in the owner's order."""
        q, lane = divmod(position, self.words * self.word_bytes // self.itemsize)
        r, within = self.place_of(lane)
        word = r * self.pitch + q + q // self.period * self.skew
        return word * self.word_bytes + within * self.itemsize


_Accesses = list[tuple[int, NDArray]]  # the bytes in an access, and the positions of each turn


def staging(spec: TileSpec, access: Access) -> Staging:
    """The first without conflicts, or else the one with the fewest."""
    sizes = [_tile_bytes(spec, other) for other in spec.accesses if other.staged]
    room = _tile_bytes(spec, access) + (SHARED_BYTES - sum(sizes)) // (2 * len(sizes))
    best: tuple[int, Staging] | None = None
    for candidates, accesses in _candidates(spec, access):
        fits = np.flatnonzero(candidates.nbytes <= room)
        sample = [
            (size, at[np.linspace(0, len(at) - 1, _SAMPLES, dtype=int)]) for size, at in accesses
        ]
        rough = _conflicts(_chosen(candidates, fits), sample)
        if best and rough.min() * len(accesses[0][1]) > 2 * best[0] * _SAMPLES:
            continue
        finalists = fits[np.argsort(rough, kind="stable")[:_FINALISTS]]
        conflicts = _conflicts(_chosen(candidates, finalists), accesses)
        if best is None or conflicts.min() < best[0]:
            winner = _chosen(candidates, finalists[conflicts.argmin()])
            best = (
                conflicts.min(),
                winner._replace(skew=winner.skew.item(), pitch=winner.pitch.item()),
            )
        if not best[0]:
            break
    assert best is not None
    return best[1]


def _tile_bytes(spec: TileSpec, access: Access) -> int:
    return math.prod(spec.dims[number].size for number in access.staged) * access.itemsize


def _candidates(spec: TileSpec, access: Access) -> Iterator[tuple[Staging, _Accesses]]:
    """From the cheapest kind. Each has arrays of skews and pitches, from the tightest."""
    source, destination = Order.of_source(spec, access), Order.of_destination(spec)
    sides, size = [(source, destination)], access.itemsize
    # Otherwise one element of the source would need several places.
    if set(source.loops) == set(destination.loops) and not (
        access.flipped and spec.dims[0].padding
    ):
        sides.append((destination, source))
    kinds = (VECTOR_BYTES, False), (_BANK_BYTES, False), (VECTOR_BYTES, True)
    for twist, (most, dealt), (owner, other) in itertools.product(_TWISTS, kinds, sides):
        word_bytes = max(min(most, owner.width * size), size, _BANK_BYTES)
        plain = Staging(owner, owner is source, size, word_bytes, twist, dealt)
        if twist.kinds * twist.step > other.width or (twist.kinds > 1 and most < VECTOR_BYTES):
            continue
        if dealt and plain.words == 1:
            continue
        single = other.coordinates(_positions(other, size, range(other.width), twist))
        accesses = [
            (size, owner.position(single, access.flipped)),
            (word_bytes, _positions(owner, word_bytes, plain.first_lanes(), Twist())),
        ]
        banks, vector = _ROW_BYTES // word_bytes, plain.words * word_bytes // size
        skew, gap = np.indices((banks, banks if plain.words > 1 else 1)).reshape(2, -1, 1, 1)
        rows = itertools.accumulate(owner.sizes[:-1], operator.mul)
        lengths = [banks, *(row // math.gcd(row, vector) for row in rows)]
        for period in sorted({length << n for length in lengths for n in range(7)}, reverse=True):
            if period == banks or period < plain.row:
                skewed = plain._replace(period=period, skew=skew)
                yield skewed._replace(pitch=skewed.row + gap), accesses


def _positions(order: Order, nbytes: int, lanes: Sequence[int], twist: Twist) -> NDArray:
    """A row for the threads that share a turn at the banks. Idle ones repeat the last."""
    threads = _ROW_BYTES // max(nbytes, _BANK_BYTES)
    vectors = np.arange(-(-order.vectors // threads) * threads).clip(None, order.vectors - 1)
    vectors = vectors.reshape(-1, 1, threads)
    twisted = np.array(lanes)[:, None] ^ twist.of(vectors)
    return np.reshape(vectors * order.width + twisted, (-1, threads))


def _chosen(candidates: Staging, numbers: Any) -> Staging:
    return candidates._replace(skew=candidates.skew[numbers], pitch=candidates.pitch[numbers])


def _conflicts(candidates: Staging, accesses: _Accesses) -> NDArray:
    """For each candidate, how many words find their bank taken by another."""
    total: Any = 0
    for nbytes, positions in accesses:
        size = max(nbytes, _BANK_BYTES)
        words = np.sort(_chosen(candidates, 0).address(positions) // size)
        banks = candidates.address(positions) // size % (_ROW_BYTES // size)
        used = np.bitwise_count(np.bitwise_or.reduce(1 << banks, axis=-1))
        total += len(words) + np.count_nonzero(np.diff(words)) - used.sum(-1, np.int64)
    return np.asarray(total)


_TWISTS = [Twist()] + [
    Twist(threads, count, step)
    for count in (2, 4)
    for threads in (16, 8, 4, 2)
    for step in (1, 2, 4, 8)
    if threads * count <= WARP
]
