"""What every file format is read into and written from."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import _platform
from .._array.assignment import asarray, copyto
from .._dtypes import DType, NDArray, size_of
from .._layout import Layout
from .._layout.derived import copy_layout
from .._layout.errors import MAX_RANK
from .._layout.form import Form
from .._layout.layout import wrap
from ..weights import Encoded
from ..weights._encoded import check_on_host
from .decoded import Decoded
from .derived import Derived
from .losses import Loss, may_lose
from .opaque import Declared, Opaque
from .reader import Bytes
from .regions import stored_bytes
from .scaling import Scaling
from .slabs import slab_shape
from .sources import InFile, InMemory, SlabBuffer, TensorSource

# The name of an array that was saved on its own.
UNNAMED = "array"
# A file may have a million tensors, but few kinds. What follows from a kind is worked out once.
KINDS = 8192


@dataclass(slots=True)
class Tensor:
    """The values of `source` in a layout and dtype. Nothing is read until they are needed."""

    source: TensorSource | Decoded | Derived
    layout: Layout
    dtype: DType
    physical: bool = False  # a format that records no layout gets this, not the logical values
    bytewise: bool = False  # see `Region`
    scaling: Scaling | None = None  # how a `Streamer` gets to `dtype`, if not by a cast
    incidental: bool = False  # nobody chose the layout: it is how the array happened to lie
    opaque: Declared | None = None  # if so, the other fields describe its flat bytes
    encoded: bool = False  # whether a file is to get the parts of `source`, and not its values
    loss: Loss | None = None  # a `Streamer` counts into it, and stops if values are destroyed

    @classmethod
    def of(cls, value: Any) -> "Tensor":
        """Anything that `save` takes."""
        if isinstance(value, Opaque):
            return cls.of_opaque(value._declared, value.storage)
        if isinstance(value, Encoded):
            check_on_host(value, "save")
            parts = {key: InMemory(asarray(part)) for key, part in value.tensors.items()}
            return cls.of_weight(Decoded(value.scheme, value.shape, parts))
        array = asarray(value)
        check_on_host(array, "save")
        layout = array.layout
        incidental = layout.strides is not None and (array is not value or _is_by_chance(layout))
        return cls(InMemory(array), layout, array.dtype, incidental=incidental)

    @classmethod
    def of_bytes(cls, data: Bytes, start: int, size: int, opaque: Declared | None) -> "Tensor":
        source = InFile(data, start, Layout("C", size), np.dtype(np.uint8))
        return cls(source, source.layout, source.dtype, opaque=opaque)

    @classmethod
    def of_opaque(cls, declared: Declared, storage: NDArray) -> "Tensor":
        return replace(cls.of(storage), opaque=declared)

    @classmethod
    def of_weight(cls, weight: Decoded, transposed: bool = False) -> "Tensor":
        """Its values are what the float model holds, which may be the weight transposed."""
        source = Derived(weight, transposed=True) if transposed else weight
        return cls(source, Layout("C", source.layout.shape), weight.endpoint.dtype, encoded=True)

    @property
    def weight(self) -> Decoded | None:
        stored = self.source.source if isinstance(self.source, Derived) else self.source
        return stored if self.encoded and isinstance(stored, Decoded) else None

    @property
    def is_transposed(self) -> bool:
        return isinstance(self.source, Derived) and self.source.transposed

    def parts(self) -> dict[str, "Tensor"]:
        """Of an encoded weight, in C order."""
        sources = self.weight.parts.items() if self.weight else ()
        return {k: Tensor(s, Layout("C", s.layout.shape), s.endpoint.dtype) for k, s in sources}

    def part_names(self, name: str) -> Mapping[str, str]:
        """Those that they came with, or else those that a checkpoint has for a weight so named."""
        assert self.weight
        scheme, keys, stem = self.weight.scheme, self.weight.parts, name.removesuffix("weight")
        if scheme.startswith("gguf:"):
            return {"data": name}
        if not f".{name}".endswith(".weight") or scheme.startswith(("bnb:nf4", "bnb:fp4")):
            stem = f"{name}."
        return self.weight.names or {key: name if key == "weight" else stem + key for key in keys}

    def fetch(self) -> Any:
        """An Array, an `Encoded` or an `Opaque`."""
        if weight := self.weight:
            return weight.encoded()
        array = self.source.whole()
        if self.opaque:
            return Opaque(self.opaque, array.storage)
        unchanged = array.layout is self.layout and array.dtype is self.dtype
        return array if unchanged else array.to(self.layout, self.dtype)

    def values(self) -> Any:
        """`fetch`, for what the float model holds. An `Encoded` is only ever the stored weight."""
        if not (self.encoded and isinstance(self.source, Derived)):
            return self.fetch()
        with tempfile.TemporaryFile() as file:  # so that it need not fit in memory
            _platform.reserve(file.fileno(), 0, 4 * self.layout.size)
            values = np.memmap(file, np.float32, "r+", shape=self.layout.shape).view(np.ndarray)
        for box, slab in self.source.slabs(slab_shape(self.source.endpoint), SlabBuffer()):
            copyto(values[box], slab)
        return asarray(values)

    def storable(self) -> "Tensor":
        """As the storage of an Array, in a layout that a format names."""
        if self.encoded:
            return self
        layout = _storable(self.layout._form, self.dtype, self.incidental and not self.physical)
        return Tensor(
            self.source,
            layout,
            self.dtype,
            self.physical,
            scaling=self.scaling,
            opaque=self.opaque,
            loss=self.loss,
        )

    def check_container(self, extension: str) -> None:
        """Bytes that we do not understand mean nothing in a file of another format."""
        if self.opaque and self.opaque.container != extension:
            fix = f"only a {self.opaque.container} file can hold it, so write one or leave it out"
            raise self.opaque._replace(fix=fix).unreadable()
        if self.weight and extension not in (".safetensors", ".gguf"):
            raise ValueError(
                f"{extension} cannot hold {self.weight.scheme}; decode it first, or write "
                ".safetensors or .gguf"
            )

    @property
    def nbytes(self) -> int:
        """With padding and gaps."""
        if self.encoded:
            return sum(part.nbytes for part in self.parts().values())
        return stored_bytes(self.layout.span, self.dtype, self.bytewise)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return stored_shape(self.layout)


def guarded(tensors: Mapping[str, Tensor], named: bool) -> dict[str, Tensor]:
    """The same tensors, but writing one raises if its cast or scale destroys values."""
    return {
        name: replace(tensor, loss=Loss(name if named else None, tensor.dtype, tensor.scaling))
        if tensor.scaling or may_lose(tensor.source.endpoint.dtype, tensor.dtype)
        else tensor
        for name, tensor in tensors.items()
    }


def _is_by_chance(layout: Layout) -> bool:
    """An order of axes that no format named, as a transposed view has. Padding is always chosen."""
    return layout._name is None and layout.itemsize is None and layout._padded == layout.size


def stored_shape(layout: Layout) -> tuple[int, ...]:
    """The physical shape, or a flat one where that would leave out gaps or is too long."""
    form, shape = layout._form, layout.physical_shape
    return shape if form.span == form.padded_size and len(shape) <= MAX_RANK else (form.span,)


@lru_cache(maxsize=KINDS)
def _storable(form: Form, dtype: DType, c_order: bool) -> Layout:
    # Other readers see only the bytes, and take them to be in C order.
    if not c_order and (layout := copy_layout(wrap(form), size_of(dtype))).format:
        return layout
    return Layout("C", form.shape)


class Sharding(NamedTuple):
    """How a checkpoint was split."""

    path: Path  # of its index
    shards: Mapping[str, str]  # each tensor's file
    metadata: Mapping[str, Any]  # of the index


@dataclass
class Contents:
    tensors: dict[str, Tensor]
    named: bool  # False for one array that was saved on its own
    metadata: dict[str, Any] = field(default_factory=dict)
    sharding: Sharding | None = None
    # Markers and scales of activations, each with the quantised weight that it serves, if just one.
    extras: Mapping[str, str | None] = field(default_factory=dict)

    def only(self, holder: str) -> Tensor:
        if len(self.tensors) != 1:
            raise ValueError(
                f"{holder} holds one array, not {len(self.tensors)}; choose one, or use "
                ".safetensors"
            )
        (tensor,) = self.tensors.values()
        tensor.check_container(holder)
        return tensor
