"""The bytes of an open file: mapped, read whole, or gathered run by run."""

import io
import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

import numpy as np

from .. import _platform
from .._dtypes import NDArray
from .._layout.axis import Offsets
from .._program.arrays import flat_type, new
from .errors import naming_file
from .journal import check_finished
from .regions import Gather, read_runs

LARGEST_HEADER = 100_000_000  # bytes; the limit that the safetensors format sets
_MOST_OPEN = 8  # of a checkpoint's files, which may outnumber a process's descriptors
_BYTE = np.dtype(np.uint8)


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
    """Readers that share `recent` take turns to have their files open."""

    def __init__(self, path: Path, mapped: bool, recent: "deque[Reader] | None" = None) -> None:
        check_finished(path)
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise ValueError("it is a folder, pipe or device; name a file")
        self.path, self.mapped, self.size = path, mapped, status.st_size
        self._status, self._recent = status, deque() if recent is None else recent
        self._file: _HeaderFile | None = None
        self._map: NDArray | None = None

    @property
    def file(self) -> io.BufferedReader:
        if self._file is None:
            if len(self._recent) == _MOST_OPEN:
                self._recent[0].close()
            self._file = _HeaderFile(io.FileIO(self.path, opener=_platform.open_to_read))
            self._recent.append(self)
            now = os.fstat(self._file.fileno())
            if not os.path.samestat(now, self._status) or now.st_size != self.size:
                with naming_file(self.path):
                    raise ValueError("the file changed while it was being read")
        return self._file

    def close(self) -> None:
        """Arrays that view the mapping keep it alive."""
        if self._file:
            self._file.close()
            self._recent.remove(self)
        self._file = None

    def head(self, nbytes: int) -> bytes:
        return _platform.first_bytes(self.file.fileno(), nbytes)

    def bytes_at(self, start: int, nbytes: int) -> NDArray:
        if not self.mapped:
            buffer: NDArray = new(flat_type(nbytes))._ndarray()
            # One call serves a small tensor.
            if (
                nbytes > 1 << 20
                or _platform.read_at(self.file.fileno(), buffer.data, start) < nbytes
            ):
                self.gather(buffer, np.array([start]))
            return buffer
        if self._map is None:
            with naming_file(self.path):
                pages = _platform.map_file(self.file.fileno(), self.size) if self.size else b""
                self._map = np.frombuffer(pages, _BYTE)
        return self._map[start : start + nbytes]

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


def require(data: Bytes, end: int, subject: str) -> None:
    if end > data.size:
        raise ValueError(
            f"the file is truncated: {subject} ends at byte {end}, but it has only {data.size}; "
            "write or download it again"
        )
