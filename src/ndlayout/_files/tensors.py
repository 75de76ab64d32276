"""What every file format is read into and written from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from .._array.array import Array
from .._dtypes import DType, size_of
from .._layout import Layout
from .._layout.derived import copy_layout
from .._layout.errors import MAX_RANK
from .regions import Region
from .scaling import Scaling
from .sources import InFile, InMemory, Source

# The name of an array that was saved on its own.
UNNAMED = "array"


@dataclass(frozen=True)
class Tensor:
    """The values of `source` in a layout and dtype. Nothing is read until they are needed."""

    source: Source
    layout: Layout
    dtype: DType
    physical: bool = False  # a format that records no layout gets this, not the logical values
    bytewise: bool = False  # see `Region`
    scaling: Scaling | None = None  # how a `Streamer` gets to `dtype`, if not by a cast

    @classmethod
    def of(cls, array: Array) -> "Tensor":
        return cls(InMemory(array), array.layout, array.dtype)

    @classmethod
    def stored(cls, source: InFile) -> "Tensor":
        return cls(source, source.layout, source.dtype, bytewise=source.bytewise)

    def fetch(self) -> Array:
        return self.source.whole().to(self.layout, self.dtype)

    def storable(self) -> "Tensor":
        """As the storage of an Array, in a layout that a format names."""
        layout = copy_layout(self.layout, size_of(self.dtype))
        layout = layout if layout.format else Layout("C", layout.shape)
        return replace(self, layout=layout, bytewise=False)

    def region(self, start: int) -> Region:
        return Region(start, self.dtype, self.bytewise)

    @property
    def nbytes(self) -> int:
        """With padding and gaps."""
        return self.region(0).nbytes(self.layout.span)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The physical shape, or a flat one where that would leave out gaps or is too long."""
        form, shape = self.layout._form, self.layout.physical_shape
        return shape if form.span == form.padded_size and len(shape) <= MAX_RANK else (form.span,)


class Sharding(NamedTuple):
    """How a checkpoint was split."""

    path: Path  # of its index
    shards: Mapping[str, str]  # each tensor's file
    metadata: Mapping[str, Any]  # of the index


@dataclass
class Contents:
    tensors: dict[str, Tensor]
    named: bool  # False for one array that was saved on its own
    metadata: dict[str, str] = field(default_factory=dict)
    sharding: Sharding | None = None

    def only(self, holder: str) -> Tensor:
        if len(self.tensors) != 1:
            raise ValueError(
                f"{holder} holds one array, not {len(self.tensors)}; choose one, or use "
                ".safetensors"
            )
        return next(iter(self.tensors.values()))
