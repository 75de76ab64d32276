"""An encoded weight as a source of float values, which are decoded slab by slab."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from .._array.array import Array
from .._layout import Layout
from .._layout.errors import Shape
from .._layout.slabs import boxes
from ..weights import Encoded, wrap
from ..weights._roles import roles_of
from .reader import Reader
from .slabs import Endpoint
from .sources import InFile, InMemory, SlabBuffer, Slabs

MOST_READ = 32 << 20  # bytes; a larger part is mapped for as long as it is used


@dataclass(slots=True)
class Decoded:
    """`parts` are the scheme's tensors. `names` has what their file calls them, if anything."""

    scheme: str
    shape: Shape
    parts: Mapping[str, InFile | InMemory]
    names: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kinds = {key: (part.layout.shape, part.endpoint.dtype) for key, part in self.parts.items()}
        roles_of(self.scheme, self.shape, kinds)

    @property
    def layout(self) -> Layout:
        return Layout("C", self.shape)

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.layout, np.dtype(np.float32))

    def encoded(self) -> Encoded:
        return wrap(self.scheme, {key: p.whole() for key, p in self.parts.items()}, self.shape)

    def borrowed(self) -> Encoded:
        """For brief use."""
        return replace(self, parts={key: mapped(p) for key, p in self.parts.items()}).encoded()

    def whole(self) -> Array:
        return self.borrowed().decode()

    def slabs(self, shape: Shape, buffer: SlabBuffer, order: Layout | None = None) -> Slabs:
        weight = self.borrowed()
        for box in boxes(order or self.layout, shape):
            yield box, weight[box].to("C")


def mapped(part: InFile | InMemory) -> InFile | InMemory:
    is_large = part.endpoint.nbytes(part.layout.shape) > MOST_READ
    if is_large and isinstance(part, InFile) and isinstance(part.data, Reader):
        with closing(Reader(part.data.path, mapped=True)) as reader:
            return InMemory(replace(part, data=reader).whole())
    return part
