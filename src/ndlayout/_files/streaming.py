"""Writes tensors slab by slab, converting them on the way.

It calls `pwrite` rather than map the output: a full disk is then an error and not SIGBUS, and the
file's pages never count as this process's memory.
"""

import itertools
import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from .._array.array import Array
from .._array.assignment import copyto
from .._background import BackgroundCall
from .._cpu.threads import get_num_threads
from .._dtypes import DType, is_packed
from .._layout import Layout
from .._layout.derived import dense_layout
from .._layout.slabs import Box, boxes
from .._platform import resize
from .regions import Region, write_runs
from .slabs import CHUNK, Endpoint, buffer_layout, chunk_shape, runs_of, slab_shape, within
from .sources import SlabBuffer, Slabs
from .tensors import Tensor

# Is told how many more elements are done.
Progress: TypeAlias = Callable[[int], object]


class Streamer:
    """It serves all the tensors of one output, with the same buffers."""

    def __init__(self, folder: Path, progress: Progress | None = None) -> None:
        self._folder, self._progress = folder, progress
        self._read, self._outputs = SlabBuffer(), itertools.cycle([SlabBuffer(), SlabBuffer()])

    def append(self, file: IO[bytes], *tensors: Tensor) -> None:
        """Adds the storage of storable tensors to `file`, with zeros in their padding and gaps."""
        pending = bytearray()  # small tensors, for which slabs and system calls would be the cost

        def flush() -> None:
            file.flush()
            write_runs(file.fileno(), np.frombuffer(pending, np.uint8), np.array([file.tell()]))
            file.seek(file.tell() + len(pending))
            pending.clear()

        for tensor in tensors:
            layout, dtype = tensor.layout, tensor.dtype
            nbytes = max(layout.span, tensor.source.layout.span) * dtype.itemsize
            if nbytes > CHUNK // 16 or tensor.scaling or is_packed(dtype):
                flush()
                self._stream(file, tensor)
                continue
            array = tensor.source.whole()
            if tensor.loss and array.size:
                tensor.loss.add((), array)
                tensor.loss.check()
            if layout.span > layout.size or array.layout != layout or array.dtype != dtype:
                array = _castable(array, dtype).to(layout, dtype, copy=True)
            pending += array.storage.data
            if len(pending) > CHUNK:
                flush()
            if self._progress:
                self._progress(layout.size)
        flush()

    def _stream(self, file: IO[bytes], tensor: Tensor) -> None:
        start = file.tell()
        resize(file, start + tensor.nbytes)  # what no run covers reads as zeros
        region = Region(start, tensor.dtype, tensor.bytewise)
        overlap = tensor.nbytes > CHUNK and get_num_threads() > 1
        chunks, writing = self._chunks(tensor), BackgroundCall(lambda: None)
        try:
            for box, chunk in chunks:
                if tensor.loss and chunk.size:
                    tensor.loss.add(box, chunk)
                runs = runs_of(tensor.layout, box)
                result = self._converted(tensor, box, chunk, runs.layout)
                write = partial(region.write, file.fileno(), result.storage, runs)
                writing.result()
                # One output buffer is written while the other fills. The slab's has no twin.
                if overlap and result is not chunk:
                    writing = BackgroundCall(write)
                    writing.start()
                else:
                    write()
                if self._progress:
                    self._progress(chunk.size)
            writing.result()
        finally:
            writing.close()  # no write may outlast its file, whose descriptor is reused
            chunks.close()
        if tensor.loss:
            tensor.loss.check()
        file.seek(start + tensor.nbytes)

    def scratch(self) -> IO[bytes]:
        """A temporary file beside the output. The system's folder for them may be in memory."""
        try:
            return tempfile.TemporaryFile(dir=self._folder)
        except OSError as error:
            error.filename = os.fspath(self._folder)  # not a temporary name that nobody chose
            raise

    def _chunks(self, tensor: Tensor) -> Slabs:
        shape = slab_shape(tensor.source.endpoint, Endpoint(tensor.layout, tensor.dtype))
        # An output that is finished band by band reaches the disk in long writes.
        with closing(tensor.source.slabs(shape, self._read, tensor.layout)) as slabs:
            for box, slab in slabs:
                target = Endpoint(buffer_layout(tensor.layout, slab.shape), tensor.dtype)
                part = chunk_shape(Endpoint(dense_layout(slab.layout), slab.dtype), target)
                for inner in boxes(target.layout, part):
                    yield within(box, inner), slab if part == slab.shape else slab[inner]

    def _converted(self, tensor: Tensor, box: Box, chunk: Array, layout: Layout) -> Array:
        """All that happens to values between the files."""
        dense = chunk.layout.span == layout.span == layout.size
        if dense and chunk.dtype == tensor.dtype and chunk.layout.same_mapping(layout):
            return chunk
        result = next(self._outputs).holding(layout, tensor.dtype)
        if layout.span > layout._form.padded_size:
            result.storage.fill(0)
        if tensor.scaling:
            tensor.scaling.apply(box, chunk, result)
        else:
            copyto(result, _castable(chunk, tensor.dtype))
        return result


def _castable(array: Array, dtype: DType) -> Array:
    """NumPy would warn of imaginary parts, but whether any may go has been decided."""
    return array.real if array.dtype.kind == "c" and dtype.kind not in "cb" else array
