"""The bytes of an open file: mapped, read whole, or gathered run by run."""

import io
import mmap
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol, TypeAlias

import numpy as np

from .._array.creation import empty
from .._dtypes import NDArray
from .._layout.axis import Offsets
from .errors import naming_file
from .runs import read_runs

LARGEST_HEADER = 100_000_000  # bytes; the limit that the safetensors format sets

# Fills a buffer with runs of equal length, which begin at these bytes.
Gather: TypeAlias = Callable[[NDArray, Offsets], None]


class Bytes(Protocol):
    """A file, or a member of an archive."""

    size: int

    def head(self, nbytes: int) -> bytes:
        """Its first bytes; fewer if it is short."""

    def bytes_at(self, start: int, nbytes: int) -> NDArray:
        """A read-only view if it is mapped, and otherwise a copy in aligned memory."""

    def gathering(self, in_order: bool) -> AbstractContextManager[Gather]:
        """`in_order` promises that each run lies after the one before it."""


class Reader:
    def __init__(self, path: Path, mapped: bool) -> None:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise ValueError("it is a folder, pipe or device; name a file")
        self.path, self.mapped = path, mapped
        self.file = _HeaderFile(io.FileIO(path))
        self.size = os.fstat(self.file.fileno()).st_size
        self._map: mmap.mmap | None = None

    def close(self) -> None:
        """Arrays that view the mapping keep it alive."""
        self.file.close()

    def head(self, nbytes: int) -> bytes:
        return os.pread(self.file.fileno(), nbytes, 0)

    def bytes_at(self, start: int, nbytes: int) -> NDArray:
        if not self.mapped:
            buffer = empty(nbytes, dtype=np.uint8).storage
            self.gather(buffer, np.array([start]))
            return buffer
        if not nbytes:
            return np.frombuffer(b"", np.uint8)
        if self._map is None:
            self._map = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(self._map, np.uint8, nbytes, start)

    @contextmanager
    def gathering(self, in_order: bool) -> Iterator[Gather]:
        yield self.gather

    def gather(self, buffer: NDArray, starts: Offsets) -> None:
        with naming_file(self.path):
            read_runs(self.file.fileno(), buffer, starts)


class _HeaderFile(io.BufferedReader):
    """Parsers read as much as a header claims to have. Tensors do not come this way."""

    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > LARGEST_HEADER:
            raise ValueError(f"its header would have {size} bytes; the limit is {LARGEST_HEADER}")
        return super().read(size)


def require(data: Bytes, end: int, what: str) -> None:
    if end > data.size:
        raise ValueError(
            f"the file is truncated: {what} ends at byte {end}, but it has only {data.size}; "
            "write or download it again"
        )
