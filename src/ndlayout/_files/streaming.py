"""Writes tensors slab by slab, converting them on the way.

It calls `pwrite` rather than map the output: a full disk is then an error and not SIGBUS, and the
file's pages never count as this process's memory.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import IO, TypeAlias

from .._array.array import Array, copyto
from .._dtypes import DType, NDArray
from .._layout import Layout
from .sizes import byte_count
from .slabs import Side, runs_of, slab_shape
from .sources import Buffer
from .tensors import Tensor

# Is told how many more elements are done.
Progress: TypeAlias = Callable[[int], object]

_WRITE_COST = 4  # a short write takes about this many times as long as a short read


class Streamer:
    """It serves all the tensors of one output, with the same buffers."""

    def __init__(self, folder: Path, progress: Progress | None = None) -> None:
        self._folder, self._progress = folder, progress
        self._read, self._written = Buffer(), Buffer()

    def append(self, file: IO[bytes], tensor: Tensor) -> None:
        """Adds the storage of a storable tensor to `file`, with zeros in its padding and gaps."""
        start = file.tell()
        file.truncate(start + tensor.nbytes)  # what no run covers reads as zeros
        shape = slab_shape([tensor.source.side, Side(tensor.layout, tensor.dtype, _WRITE_COST)])
        with closing(tensor.source.slabs(shape, self._read)) as slabs:
            for box, slab in slabs:
                layout, starts = runs_of(tensor.layout, box)
                stored = self._converted(slab, layout, tensor.dtype).storage
                write_runs(
                    file.fileno(), stored, (start + byte_count(starts, tensor.dtype)).tolist()
                )
                if self._progress:
                    self._progress(slab.size)
        file.seek(start + tensor.nbytes)

    def scratch(self) -> IO[bytes]:
        """A temporary file beside the output. The system's folder for them may be in memory."""
        return tempfile.TemporaryFile(dir=self._folder)

    def _converted(self, slab: Array, layout: Layout, dtype: DType) -> Array:
        """All that happens to values between the files."""
        dense = slab.layout.span == layout.span == layout.size
        if dense and slab.dtype == dtype and slab.layout.same_mapping(layout):
            return slab
        result = self._written.holding(layout, dtype)
        if layout.span > layout._form.padded_size:
            result.storage.fill(0)
        copyto(result, slab)
        return result


def write_runs(descriptor: int, buffer: NDArray, starts: Sequence[int]) -> None:
    for run, start in zip(buffer.reshape(len(starts), -1), starts):
        while (count := os.pwrite(descriptor, run.data, start)) < len(run):
            run, start = run[count:], start + count
