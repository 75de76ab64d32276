"""What Dask needs of a chunk beyond NumPy's protocols. Dask itself is never imported here."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from .. import _dtypes
from .._program.arrays import Array, storage
from .._program.conversion import without_junk


def token(array: Array) -> object:
    """The same in every process for the same layout, dtype and values, whatever padding holds."""
    import hashlib  # loads OpenSSL

    layout = array.layout
    raw = storage(without_junk(array))
    digest = hashlib.sha1(raw.data, usedforsecurity=False)
    described = layout._form.identity(), layout.format, _dtypes.name_of(array.dtype)
    return "ndlayout.Array", *described, digest.hexdigest()


def footprint(array: Array) -> int:
    """The bytes that a worker is charged. What a view skips belongs to its neighbours."""
    layout = array.layout
    elements = layout.span if layout.format else min(layout.span, layout._padded)
    return _dtypes.bytes_for(elements, array.dtype)


def hand_over(chunk_type: type, operands: Iterable[Any], call: Callable[[Any], Any]) -> Any:
    """`call` of the first dask.array among the operands, or else NotImplemented.

    Dask declines operands whose type is not registered with it, and has no hook for registering
    when it is imported. So that is done when the two meet, and Dask gets another turn.
    """
    dask = sys.modules.get("dask.array")
    collection = _first(getattr(dask, "Array", ()), operands)
    if dask is None or collection is None:
        return NotImplemented
    if not dask.chunk_types.is_valid_chunk_type(chunk_type):
        dask.register_chunk_type(chunk_type)
    return call(collection)


def _first(kind: Any, values: Iterable[Any]) -> Any:
    for value in values:
        first = _first(kind, value) if isinstance(value, list | tuple) else value
        if isinstance(first, kind):
            return first
    return None
