"""Encodes tensors slab by slab into a temporary file, so that no weight need fit in memory."""

import math
import mmap
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, TypeAlias

import numpy as np

from .. import _dtypes, _platform
from .._array.array import Array
from .._array.assignment import asarray
from .._dtypes import DType, NDArray
from .._layout import Layout
from .._layout.axis import Offsets
from .._layout.errors import Shape
from .._llvm.target import whole_lines
from ..weights._codec import Codec, Source, Tensors, peak_of
from ..weights._encoded import check_alike, repacked
from ..weights._filling import checked_importance, fill, refill, rows_in_slab, slabs_of
from ..weights._roles import by_role, check_shape
from ..weights._schemes import parse
from .decoded import MOST_READ, Decoded
from .regions import Gather, read_runs
from .sources import InFile, SlabBuffer
from .tensors import Tensor

_Parts: TypeAlias = dict[str, InFile]


class Encoder:
    """It is the `Bytes` of what it has encoded."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor, self.size = file.fileno(), 0

    def encoded(
        self,
        tensor: Tensor,
        scheme: str,
        *,
        dtype: DType | None = None,
        peak: float | None = None,
        importance: NDArray | None = None,
    ) -> Tensor:
        """In just that scheme. An encoded weight is repacked, or else raises a LossError.

        `dtype` is the model's, by default the tensor's. `peak` is the magnitude that a scale for
        the whole tensor is to reach, so that several weights can have the same.
        """
        (scheme, codec), shape = parse(scheme), tensor.layout.shape
        check_shape(scheme, shape)
        if tensor.weight:
            weight = repacked(tensor.weight.borrowed(), scheme)
            parts, _ = self._copied(by_role(scheme, shape, weight.tensors))
            return Tensor.of_weight(Decoded(scheme, shape, parts))
        source = Source(
            partial(slabs_of_tensor, tensor, codec),
            dtype or tensor.dtype,
            peak,
            checked_importance(importance, scheme, shape),
        )
        kinds = {
            key: (kind.shape, _dtypes.resolve(kind.dtypes[0]))
            for key, kind in codec.stored(shape, source.dtype).items()
            if kind.written
        }
        parts, arrays = self._reserved(kinds)
        fill(scheme, arrays, shape, source)
        return Tensor.of_weight(Decoded(scheme, shape, parts))

    def encoded_like(self, tensor: Tensor, like: Decoded) -> Tensor:
        """As `encode(x, like=w)`. The parts keep their names."""
        check_alike(tensor.layout.shape, like.shape)
        parts, arrays = self._copied(like.borrowed().tensors)
        slabs = partial(slabs_of_tensor, tensor, parse(like.scheme)[1])
        refill(like.scheme, by_role(like.scheme, like.shape, arrays), like.shape, slabs)
        return Tensor.of_weight(replace(like, parts=parts))

    def head(self, nbytes: int) -> bytes:
        return _platform.first_bytes(self._descriptor, nbytes)

    def bytes_at(self, start: int, nbytes: int) -> NDArray:
        if nbytes > MOST_READ:
            pages = _platform.map_file(self._descriptor, start + nbytes)
            return np.frombuffer(pages, np.uint8, offset=start)
        self._gather(buffer := np.empty(nbytes, np.uint8), np.array([start]))
        return buffer

    @contextmanager
    def gathering(self, in_order: bool) -> Iterator[Gather]:
        yield self._gather

    def _gather(self, buffer: NDArray, starts: Offsets) -> None:
        read_runs(self._descriptor, buffer, starts)

    def _reserved(self, kinds: Mapping[str, tuple[Shape, DType]]) -> tuple[_Parts, Tensors]:
        """Parts that hold zeros, and their memory."""
        first = self.size = self.size + -self.size % mmap.ALLOCATIONGRANULARITY
        parts = {}
        for key, (shape, dtype) in kinds.items():
            parts[key] = InFile(self, self.size, Layout("C", shape), dtype)
            self.size += whole_lines(math.prod(shape) * dtype.itemsize)
        _platform.reserve(self._descriptor, first, self.size - first)
        pages = mmap.mmap(self._descriptor, self.size - first, offset=first)
        return parts, {
            key: np.ndarray(part.layout.shape, part.dtype, pages, part.start - first)
            for key, part in parts.items()
        }

    def _copied(self, tensors: Tensors) -> tuple[_Parts, Tensors]:
        parts, arrays = self._reserved({key: (t.shape, t.dtype) for key, t in tensors.items()})
        for key, tensor in tensors.items():
            arrays[key][...] = tensor
        return parts, arrays


def largest_magnitude(tensor: Tensor) -> float:
    """For `peak=`. It reads the tensor slab by slab."""
    return peak_of(partial(slabs_of_tensor, tensor, Codec()))


def slabs_of_tensor(tensor: Tensor, codec: Codec) -> Iterator[tuple[int, Array]]:
    shape, source = tensor.layout.shape, tensor.source
    if codec.matrix(shape)[0] == 1 or source.layout.strides is None:
        yield from slabs_of(codec, asarray(source.whole()))
        return
    box = (*[1] * (len(shape) - 2), min(rows_in_slab(codec, shape), shape[-2]), shape[-1])
    with closing(source.slabs(box, SlabBuffer(), Layout("C", shape))) as slabs:
        for (*outer, _), slab in slabs:
            first = np.ravel_multi_index([part.start for part in outer], shape[:-1])
            yield int(first), slab.reshape(-1, shape[-1])
