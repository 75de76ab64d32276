"""Weights on a GPU. A codec finds its fields on the host, and they then move with the tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import _core
from .._array.array import Array
from .._dtypes import DType, is_packed, packing_of
from .._graph.recipes import taken
from .._layout import Layout
from .._program import devices
from ._codec import Fields


def moved_fields(fields: Fields, old: Mapping[str, Array], new: Mapping[str, Array]) -> Fields:
    """Each that is a view of an old tensor becomes that of the new. Others are copied there."""
    place = next(iter(new.values()))._flags & _core.DEVICE

    def moved(field: Array) -> Array:
        for name, tensor in old.items():
            start, room = _core.distance(field, tensor), tensor._type.nbytes - field._type.nbytes
            if start is not None and 0 <= start <= room and tensor.layout == new[name].layout:
                return _core.view(new[name], start, field._type, 0)
        return field if field._flags & _core.DEVICE == place else devices.transferred(field, place)

    return {name: moved(field) for name, field in fields.items()}


def gatherable(field: Array) -> tuple[Array, tuple[Layout, DType] | None]:
    """A packed field is given as its bytes, since a gather would first unpack all of it."""
    if not is_packed(field.dtype):
        return field, None
    storage: Any = field.storage
    return storage, (field.layout, field.dtype)


def gathered(field: Any, packing: tuple[Layout, DType] | None, rows: Any) -> Any:
    """Those rows of what `gatherable` has given, within a recipe."""
    if packing is None:
        return field[rows]
    (layout, dtype), bits = packing, packing_of(packing[1]).bits
    integer = np.int32 if layout.span * bits < 1 << 31 else np.int64
    starts, first_row = layout[:, 0].offsets(), layout[0].offsets()
    places = np.take((starts * bits).astype(integer), rows, 0)[:, None]
    places = places + ((first_row - first_row[0]) * bits).astype(integer)
    return (taken(field, places >> 3) >> (places & 7).astype(np.uint8)).astype(dtype)
