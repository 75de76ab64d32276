"""Loads and stores one operand's share of a tile, as rows of vectors."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ..._llvm import neon
from ..._llvm.ir import Builder, Vector, constant
from ..._llvm.target import INTERLEAVED_BYTES, Target
from ..spec import Dim
from .shuffle import Arrangement, Ids, Registers


class Tile:
    """A tile's elements, and where it stands in its block.

    `counts` and `valids` hold, for each dim, how many indices from the tile's first exist and how
    many hold data; None where all do.
    """

    def __init__(
        self,
        b: Builder,
        dims: Sequence[Dim],
        starts: Sequence[str],
        counts: Sequence[str | None],
        valids: Sequence[str | None],
    ) -> None:
        self.b, self.dims, self.starts, self.counts, self.valids = b, dims, starts, counts, valids
        self._widths = [(dim.size - 1).bit_length() for dim in dims]
        self._shifts = [sum(self._widths[:number]) for number in range(len(dims))]

    def step(self, dim: int, index: int) -> int:
        """What an index along one dim adds to an element's id."""
        return index << self._shifts[dim]

    def index(self, element: int, dim: int) -> int:
        return element >> self._shifts[dim] & (1 << self._widths[dim]) - 1

    def mask(self, ids: Ids, limits: Sequence[str | None]) -> Vector | None:
        """Which lanes hold an element that is below every limit; None if all must."""
        b, mask = self.b, None
        if None in ids:
            mask = constant("i1", [element is not None for element in ids])
        for number, limit in enumerate(limits):
            if limit is not None:
                indices = constant("i16", [self.index(element or 0, number) for element in ids])
                small = b.scalar("smax", b.scalar("smin", limit, self.dims[number].size), 0)
                below = b.compare("slt", indices, b.splat(small, "i16", len(ids)))
                mask = below if mask is None else b.op("and", mask, below)
        return mask


class Address(NamedTuple):
    """Where an operand is: its block, each dim's table of rows, and the ends of its memory."""

    block: str
    tables: Sequence[str | None]
    lowest: str
    end: str
    ahead: str | None = None  # how far it is to the next block, if that is to be prefetched
    interleaved: bool = False  # whether it is prefetched by `interleaved_ahead` instead


class Access:
    def __init__(
        self,
        tile: Tile,
        operand: int,
        element: str,
        at: Address,
        target: Target,
        stores: bool,
        apart: Container[int] = (),
    ) -> None:
        """Along the dims `apart`, each index is a row of its own even where they are broadcast."""
        self.b, self.tile, self.element, self.at, self.stores = tile.b, tile, element, at, stores
        self.target = target
        self.itemsize = Vector("", element, 1).bits // 8
        self.lanes = target.vector_bytes // self.itemsize
        self.strides = [
            dim.strides[operand] or None if number in apart else dim.strides[operand]
            for number, dim in enumerate(tile.dims)
        ]
        self.sizes = [dim.size if stores else dim.filled for dim in tile.dims]
        self.limits = tile.counts if stores else tile.valids

        window = {0: 0}  # from the distance within a row to the id
        for number, (stride, size) in enumerate(zip(self.strides, self.sizes)):
            if stride:
                window = {
                    distance + stride * index: element + tile.step(number, index)
                    for index in range(size)
                    for distance, element in window.items()
                }
        self.first = min(window)
        self.window = tuple(map(window.get, range(self.first, max(window) + 1)))
        # An odd length that is known beforehand can be stored in plain pieces.
        plain = stores and None not in self.window and not any(self._lane_limits())
        self.masks = self.itemsize in target.masked_itemsizes and (
            target.masks_cheaply or not plain
        )
        self.fields = self._fields()
        steps = [
            [tile.step(number, index) for index in range(size)]
            for number, (stride, size) in enumerate(zip(self.strides, self.sizes))
            if stride is None
        ]
        self.row_ids = [sum(choice) for choice in itertools.product(*reversed(steps))]

    def rows(self) -> Arrangement:
        """The elements of each row in memory order, or those of each of its fields."""
        fields = [self.window[first :: self.fields] for first in range(self.fields)]
        return [
            tuple(row + e for e in ids if e is not None) for row in self.row_ids for ids in fields
        ]

    def representative(self, element: int) -> int | None:
        """The element that stands for `element` here: broadcasts share one, padding has none."""
        for number, stride in enumerate(self.strides):
            index = self.tile.index(element, number)
            if index >= self.sizes[number]:
                return None
            if stride == 0:
                element -= self.tile.step(number, index)
        return element

    def hoist(self, inner: int) -> None:
        """Computes what stays the same along a dim, so that the loop over that reuses it."""
        outer = [number for number in range(len(self.strides)) if number > inner]
        self._row_pointer(0, clamp=False, dims=outer)
        for _, ids in self._vectors() if self.masks else ():
            self._mask(ids)
        if not self.stores and self.strides[inner] == 0 and self._is_small():
            self.load()

    def hoist_rows(self, inner: int) -> None:
        """Reads the offsets of the rows that stay the same along a dim."""
        for number, size in enumerate(self.sizes):
            if number != inner and self.at.tables[number] and not self.limits[number]:
                for index in range(size):
                    self._row_offset(number, index)

    def load(self, moves: Mapping[int, str] | None = None) -> Registers:
        """`moves` has the bytes by which each row is displaced."""
        held: list[tuple[Vector, Ids]] = []
        for row in self.row_ids:
            pointer = self.b.advance(self._row_pointer(row, clamp=True), moves[row] if moves else 0)
            for distance, ids in self._vectors():
                vectors = self._load(self.b.advance(pointer, distance * self.itemsize), ids)
                self._prefetch(pointer, distance, len(ids))
                held += zip(vectors, self._split(_in_row(ids, row)))
        return Registers(self.b, held)

    def offsets(self, element: str) -> Registers:
        """How many elements after the start of its memory each one lies."""
        b, held = self.b, []
        for row in self.row_ids:
            pointers = self._row_pointer(row, clamp=True), self.at.lowest
            start, lowest = (b.pure(f"ptrtoint ptr {pointer} to i64") for pointer in pointers)
            first = b.scalar("ashr", b.scalar("sub", start, lowest), self.itemsize.bit_length() - 1)
            for distance, ids in self._vectors():
                for n, field_ids in enumerate(self._split(ids), distance):
                    lanes = constant(element, range(n, distance + len(ids), self.fields))
                    vector = b.op("add", b.splat(first, element, len(field_ids)), lanes)
                    held.append((vector, _in_row(field_ids, row)))
        return Registers(b, held)

    def exists(self, row: int) -> str:
        """Whether that row holds data."""
        return self.b.every(
            [
                self.b.scalar("icmp sgt", limit, index)
                for number, (stride, limit) in enumerate(zip(self.strides, self.limits))
                if stride is None and limit and (index := self.tile.index(row, number))
            ]
        )

    def store(self, registers: Registers, stream: bool) -> None:
        b = self.b
        masks = [self._mask(ids) if self.masks else None for _, ids in self._vectors()]
        self._row_pointer(0, clamp=False)  # what the rows share is computed before they branch
        for row in self.row_ids:
            parts = (self._split(_in_row(ids, row)) for _, ids in self._vectors())
            vectors = [list(map(registers.take, fields)) for fields in parts]
            with b.when(self.exists(row)):
                start = self._row_pointer(row, clamp=False)
                for (distance, ids), (vector, *more), mask in zip(self._vectors(), vectors, masks):
                    pointer = b.advance(start, distance * self.itemsize)
                    if not stream:
                        self._prefetch(start, distance, len(ids))
                    if more:
                        neon.store_fields(b, pointer, [vector, *more])
                    elif mask:
                        function = f"llvm.masked.store.{vector.suffix}.p0"
                        args = (vector.type, vector.name), ("ptr", pointer), (mask.type, mask.name)
                        b.do(b.call_text("void", function, *args))
                    elif any(self._lane_limits()):
                        self._store_prefix(vector, pointer, distance)
                    elif stream:
                        store_past_cache(b, vector, pointer)
                    else:
                        b.do(f"store {vector}, ptr {pointer}, align 1")

    def _prefetch(self, row: str, distance: int, length: int) -> None:
        """For each line that starts among these elements."""
        line = self.target.memory.line // self.itemsize
        first = distance + (self.first - distance) % line
        for start in range(first, distance + length, line) if self.at.ahead else ():
            pointer = self.b.advance(row, start * self.itemsize)
            if self.at.interleaved:
                pointer = interleaved_ahead(self.b, pointer)
            else:
                pointer = self.b.advance(pointer, self.at.ahead or 0)
            prefetch(self.b, pointer, self.target, self.stores)

    def _fields(self) -> int:
        """How many interleaved channels each load is to split, or each store to join.

        That pays if another operand does not hold them in the same way.
        """
        dims, lanes = self.tile.dims, [n for n, stride in enumerate(self.strides) if stride]
        if self.target.fields == 1 or not lanes or any(dim.reduced for dim in dims):
            return 1
        along = max(lanes, key=lambda number: abs(self.strides[number] or 0))
        count, size = abs(self.strides[along] or 0), self.sizes[along]
        whole = len(self.window) == count * size and not any(self._lane_limits())
        fits = count <= self.target.fields and size > 1 and size * self.itemsize % 8 == 0
        ways = zip(dims[along].strides, *(dims[number].strides for number in lanes))
        return count if whole and fits and len({way for way in ways if way[0] != 0}) > 1 else 1

    def _split(self, ids: Ids) -> list[Ids]:
        return [ids[first :: self.fields] for first in range(self.fields)]

    def _vectors(self) -> list[tuple[int, Ids]]:
        """A row as it is loaded or stored: where each part starts, and its ids in row 0."""
        vectors, step = [], self.lanes * self.fields
        if self.fields > 1:
            return [
                (self.first + n, self.window[n:][:step]) for n in range(0, len(self.window), step)
            ]
        for start in range(0, len(self.window), step):
            ids = self.window[start : start + step]
            if self.masks:
                ids += (None,) * ((1 << (len(ids) - 1).bit_length()) - len(ids))
            elif not self.stores and len(ids) > 4 and len(ids).bit_count() > 1:
                # LLVM would load an odd length lane by lane, so two even ones overlap.
                half = 1 << len(ids).bit_length() - 1
                vectors.append((self.first + start, ids[:half]))
                rest = 1 << (len(ids) - half - 1).bit_length()
                start, ids = start + len(ids) - rest, ids[-rest:]
            vectors.append((self.first + start, ids))
        return vectors

    def _is_small(self) -> bool:
        """Whether one vector serves the tile and its neighbours, as a value for each channel does.

        It is then broadcast, so no store can change it before it is read.
        """
        dims = zip(self.tile.dims, self.strides)
        fixed = all(stride == 0 or dim.size == 1 or not dim.loops for dim, stride in dims)
        still = any(stride == 0 and dim.loops for dim, stride in zip(self.tile.dims, self.strides))
        return fixed and still and len(self.row_ids) == 1 and len(self.window) <= self.lanes

    def _row_pointer(self, row: int, clamp: bool, dims: Sequence[int] | None = None) -> str:
        """With `clamp`, a row that does not exist stands on the last that does."""
        b, pointer, varying = self.b, self.at.block, []
        for number in reversed(range(len(self.strides)) if dims is None else dims):
            start, table, limit = (
                self.tile.starts[number],
                self.at.tables[number],
                self.limits[number],
            )
            if table:
                index: str | int = self.tile.index(row, number)
                if clamp and limit and not self.tile.dims[number].repeats_last_row:
                    index = b.scalar("smin", index, b.scalar("sub", limit, 1))
                offset = self._row_offset(number, index)
                if self.sizes[number] > 1:
                    varying.append(offset)
                else:
                    pointer = b.advance(pointer, offset)
            elif stride := self.strides[number]:
                pointer = b.advance(pointer, b.scalar("mul", start, stride * self.itemsize))
        for offset in varying:
            pointer = b.advance(b.opaque(pointer), offset)
        return pointer

    def _row_offset(self, dim: int, index: str | int) -> str:
        table, start = self.at.tables[dim], self.tile.starts[dim]
        return self.b.word(self.b.pure(f"getelementptr i64, ptr {table}, i64 {start}"), index)

    def _lane_limits(self) -> list[str | None]:
        return [limit if stride else None for stride, limit in zip(self.strides, self.limits)]

    def _mask(self, ids: Ids) -> Vector | None:
        return self.tile.mask(ids, self._lane_limits())

    def _load(self, pointer: str, ids: Ids) -> list[Vector]:
        b, vector = self.b, Vector("zeroinitializer", self.element, len(ids) // self.fields)
        if self.fields > 1:
            return neon.load_fields(b, pointer, vector, self.fields)
        limited, emit = any(self._lane_limits()), b.pure if self._is_small() else b.fresh
        if self.masks and (limited or ids[-1] is None) and (mask := self._mask(ids)):
            args = ("ptr", pointer), (mask.type, mask.name), (vector.type, vector.name)
            text = b.call_text(vector.type, f"llvm.masked.load.{vector.suffix}.p0", *args)
            return [vector._replace(name=emit(text))]
        if limited:
            pointer = self._readable(pointer, len(ids) * self.itemsize)
        return [vector._replace(name=emit(f"load {vector.type}, ptr {pointer}, align 1"))]

    def _readable(self, pointer: str, nbytes: int) -> str:
        """Without masks, spare lanes are read too, unless they lie outside the operand's memory."""
        b = self.b
        start, lowest, end = (
            b.pure(f"ptrtoint ptr {p} to i64") for p in (pointer, self.at.lowest, self.at.end)
        )
        before, after = b.scalar("sub", lowest, start), b.scalar("sub", end, start)
        inside = b.every([b.scalar("icmp sle", before, 0), b.scalar("icmp sge", after, nbytes)])
        copy = b.stack_slot(nbytes)
        with b.when(b.pure(f"xor i1 {inside}, true"), rare=True):
            first, stop = b.scalar("smax", before, 0), b.scalar("smin", after, nbytes)
            copy_bytes(
                b, b.advance(copy, first), b.advance(pointer, first), b.scalar("sub", stop, first)
            )
        return b.pure(f"select i1 {inside}, ptr {pointer}, ptr {copy}")

    def _store_prefix(self, vector: Vector, pointer: str, distance: int) -> None:
        """Without masks, rows have no holes and only their outermost dim can end early."""
        b = self.b
        ((stride, limit),) = [(s, n) for s, n in zip(self.strides, self._lane_limits()) if s and n]
        count = b.scalar(
            "smin", b.scalar("sub", b.scalar("mul", limit, stride), distance), vector.lanes
        )
        copy = b.stack_slot(vector.lanes * self.itemsize)
        b.do(f"store {vector}, ptr {copy}, align 1")
        copy_bytes(b, pointer, copy, b.scalar("mul", count, self.itemsize))


def copy_bytes(b: Builder, to: str, source: str, nbytes: str) -> None:
    args = ("ptr", to), ("ptr", source), ("i64", b.scalar("smax", nbytes, 0)), ("i1", "false")
    b.do(b.call_text("void", "llvm.memcpy.p0.p0.i64", *args))


def store_past_cache(b: Builder, vector: Vector, pointer: str) -> None:
    align = vector.lanes * vector.bits // 8
    b.do(f"store {vector}, ptr {pointer}, align {align}, !nontemporal !{{i32 1}}")


def finish_streaming(b: Builder, target: Target) -> None:
    """On x86, other threads may otherwise see stores past the cache late."""
    if target.is_x86:
        b.do(b.call_text("void", "llvm.x86.sse.sfence"))


def prefetch(b: Builder, pointer: str, target: Target, writes: bool) -> None:
    # x86 has a prefetch for writing only into the first cache.
    for_writing, locality = (
        writes and target.memory.prefetch_level == 1,
        4 - target.memory.prefetch_level,
    )
    hints = (("i32", str(hint)) for hint in (int(for_writing), locality, 1))  # 1: data
    b.do(b.call_text("void", "llvm.prefetch.p0", ("ptr", pointer), *hints))


def interleaved_ahead(b: Builder, pointer: str) -> str:
    """What to prefetch for a run that has come to here: the next four pages, 256 bytes of each in
    turn. A core's own prefetcher follows each page apart, and so has more lines under way.
    """
    pieces = INTERLEAVED_BYTES - 256  # the six bits that number them, which rotate by two
    address = b.scalar("add", b.pure(f"ptrtoint ptr {pointer} to i64"), INTERLEAVED_BYTES)
    piece = b.scalar("and", address, pieces)
    rotated = b.scalar("and", b.scalar("lshr", b.scalar("mul", piece, 65), 2), pieces)
    moved = b.scalar("or", b.scalar("xor", address, piece), rotated)
    return b.pure(f"inttoptr i64 {moved} to ptr")


def _in_row(ids: Ids, row: int) -> Ids:
    return tuple(None if element is None else element + row for element in ids)
