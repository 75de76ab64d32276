"""Moves elements to and from runs of a file, which for packed items may start and end mid-byte."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from .. import _platform
from .._dtypes import DType, NDArray, Packing, bytes_for, packing_of
from .._layout.axis import Offsets
from .slabs import FileRuns

BATCH = 1 << 18  # packed items; so many are spread out at a time, within the cache

# Fills a buffer with runs of equal length, which begin at these bytes.
Gather: TypeAlias = Callable[[NDArray, Offsets], None]


def stored_bytes(count: int, dtype: DType, bytewise: bool) -> int:
    return count * dtype.itemsize if bytewise else bytes_for(count, dtype)


class Region(NamedTuple):
    """The part of a file that holds a tensor's storage."""

    start: int  # in bytes
    dtype: DType
    bytewise: bool  # a packed item has a byte of its own, as in an ndarray

    def read(self, gather: Gather, storage: NDArray, runs: FileRuns) -> None:
        """Fills the storage of an Array in the layout of `runs`."""
        if (starts := self._as_in_memory(runs)) is not None:
            return gather(storage, starts)
        packing = packing_of(self.dtype)
        for packed, batch in _batches(storage, runs, packing):
            items = np.empty((len(batch), runs.length), np.uint8)
            for chosen, starts, skipped in self._alike(batch):
                nbytes = stored_bytes(skipped + runs.length, self.dtype, self.bytewise)
                rows = np.empty((len(starts), nbytes), np.uint8)
                gather(rows.reshape(-1), starts)
                spread = rows if self.bytewise else _spread(rows, packing)
                items[chosen] = spread[:, skipped : skipped + runs.length]
            packed[:] = _packed(items.reshape(1, -1), 0, packing)[0]
        return None

    def write(self, descriptor: int, storage: NDArray, runs: FileRuns) -> None:
        """The runs must still be zeros in the file. A byte's other fields are kept."""
        if (starts := self._as_in_memory(runs)) is not None:
            return write_runs(descriptor, storage, starts)
        packing = packing_of(self.dtype)
        for packed, batch in _batches(storage, runs, packing):
            flat = _spread(packed[None], packing)[0]
            items = flat[: len(batch) * runs.length].reshape(len(batch), -1)
            for chosen, starts, skipped in self._alike(batch):
                rows = items[chosen]
                if not self.bytewise:
                    first = skipped * packing.bits // 8  # the bytes before it are another run's
                    rows, starts = _packed(rows, skipped, packing)[:, first:].copy(), starts + first
                    for edge, shared in (0, skipped), (rows.shape[1] - 1, skipped + runs.length):
                        if shared % packing.items:
                            existing = np.empty(len(starts), np.uint8)
                            read_runs(descriptor, existing, starts + edge)
                            rows[:, edge] |= existing
                write_runs(descriptor, rows.reshape(-1), starts)
        return None

    def _as_in_memory(self, runs: FileRuns) -> Offsets | None:
        """The runs' first bytes, if the file has them just as an Array does."""
        _, count, nbytes = packing_of(self.dtype)
        if count > 1 and (self.bytewise or runs.length % count or (runs.starts % count).any()):
            return None
        return self.start + runs.starts // count * nbytes

    def _alike(self, starts: Offsets) -> Iterator[tuple[NDArray, Offsets, int]]:
        """Runs that start alike: which they are, their first groups, and the items to skip there.

        Neighbours may share a byte, and so never come together.
        """
        _, count, nbytes = (8, 1, 1) if self.bytewise else packing_of(self.dtype)
        for skipped, turn in itertools.product(range(count), range(2)):
            if (chosen := np.flatnonzero(starts % count == skipped)[turn::2]).size:
                yield chosen, self.start + starts[chosen] // count * nbytes, skipped


def _batches(
    storage: NDArray, runs: FileRuns, packing: Packing
) -> Iterator[tuple[NDArray, Offsets]]:
    """Some runs' part of the storage, which is whole groups, and their starts."""
    groups = max(BATCH // (packing.items * runs.length), 1)
    nbytes, count = groups * runs.length * packing.nbytes, groups * packing.items
    for number, first in enumerate(range(0, len(runs.starts), count)):
        yield storage[number * nbytes :][:nbytes], runs.starts[first : first + count]


def _spread(rows: NDArray, pack: Packing) -> NDArray:
    """A byte for each item."""
    groups = np.pad(rows, ((0, 0), (0, -rows.shape[1] % pack.nbytes))).reshape(-1, pack.nbytes)
    items = np.zeros((len(groups), pack.items), np.uint8)
    for phase in range(pack.items):
        for byte in pack.bytes_of(phase):
            items[:, phase] |= _shifted(groups[:, byte], 8 * byte - phase * pack.bits)
    return (items & (1 << pack.bits) - 1).reshape(len(rows), -1)


def _packed(items: NDArray, skipped: int, pack: Packing) -> NDArray:
    """Each row packed, after `skipped` zeros."""
    end = skipped + items.shape[1]
    fields = np.pad(items & (1 << pack.bits) - 1, ((0, 0), (skipped, -end % pack.items)))
    fields = fields.reshape(-1, pack.items)
    groups = np.zeros((len(fields), pack.nbytes), np.uint8)
    for phase in range(pack.items):
        for byte in pack.bytes_of(phase):
            groups[:, byte] |= _shifted(fields[:, phase], phase * pack.bits - 8 * byte)
    return groups.reshape(len(items), -1)[:, : (end * pack.bits + 7) // 8]


def _shifted(values: NDArray, left: int) -> NDArray:
    return values << left if left > 0 else values >> -left


def read_runs(descriptor: int, buffer: NDArray, starts: Offsets) -> None:
    """The runs have equal lengths, and begin at these bytes."""
    data, length, done = buffer.data, buffer.size // len(starts), 0
    runs = starts.tolist()
    if len(runs) > 1:
        _platform.read_ahead(descriptor, runs, length)
    for start in runs:
        end = done + length
        while done < end:
            if not (count := _platform.read_at(descriptor, data[done:end], start)):
                raise ValueError("the file was truncated while it was being read")
            done, start = done + count, start + count


def write_runs(descriptor: int, buffer: NDArray, starts: Offsets) -> None:
    data, length, done = buffer.data, buffer.size // len(starts), 0
    for start in starts.tolist():
        end = done + length
        while done < end:
            count = _platform.write_at(descriptor, data[done:end], start)
            done, start = done + count, start + count
