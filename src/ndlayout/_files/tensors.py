"""What every file format is read into and written from."""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from .._array.array import Array
from .._array.creation import empty
from .._dtypes import DType, NDArray
from .._layout import Layout
from .._layout.derived import copy_layout


class Tensor(NamedTuple):
    """An array that is described now and fetched later, so a file is never in memory whole."""

    layout: Layout
    dtype: DType
    fetch: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(array.layout, array.dtype, lambda: array)

    def to(self, layout: Layout, dtype: DType) -> "Tensor":
        return Tensor(layout, dtype, lambda: self.fetch().to(layout, dtype))

    def storable(self) -> "Tensor":
        """In a layout that a format names, with nothing but zeros in its padding and gaps."""
        layout = copy_layout(self.layout, self.dtype.itemsize)
        if layout.format is None:
            layout = Layout("C", layout.shape)
        dirty = layout.span > layout.size or None
        return Tensor(layout, self.dtype, lambda: self.fetch().to(layout, copy=dirty))

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The physical shape, or a flat one where that would leave out gaps."""
        form = self.layout._form
        return self.layout.physical_shape if form.span == form.padded_size else (form.span,)


@dataclass
class Contents:
    tensors: dict[str, Tensor]
    named: bool  # False for one array that was saved on its own
    metadata: dict[str, str] = field(default_factory=dict)


# The name of an array that was saved on its own.
UNNAMED = "array"


class Reader:
    """Ranges of an open file, mapped or read into aligned memory."""

    def __init__(self, file: BinaryIO, mapped: bool) -> None:
        self.file = file
        self.size = os.fstat(file.fileno()).st_size
        self._map = None
        if mapped and self.size:
            self._map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def require(self, end: int, what: str) -> None:
        if end > self.size:
            raise ValueError(
                f"the file is truncated: {what} ends at byte {end}, but it has only {self.size}; "
                "write or download it again"
            )

    def bytes_at(self, start: int, nbytes: int) -> NDArray:
        if self._map is not None:
            return np.frombuffer(self._map, np.uint8, nbytes, start)
        buffer = empty(nbytes, dtype=np.uint8).storage
        self.file.seek(start)
        if self.file.readinto(buffer) != nbytes:  # type: ignore[attr-defined]
            raise ValueError("the file was truncated while it was being read")
        return buffer


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it has been written whole."""
    final = path.resolve()
    temporary = final.with_name(f".{final.name[:40]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            if final.exists():
                os.chmod(temporary, final.stat().st_mode)
            yield file
        os.replace(temporary, final)
    except OSError as error:
        if error.filename in (None, str(temporary)):
            raise type(error)(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        temporary.unlink(missing_ok=True)
