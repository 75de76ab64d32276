"""From elements to bytes. No other module here multiplies by an item size."""

from typing import TypeVar

from .._dtypes import DType
from .._layout.axis import Offsets

_Count = TypeVar("_Count", int, Offsets)

LARGEST_HEADER = 100_000_000  # bytes; the limit that the safetensors format sets


def byte_count(elements: _Count, dtype: DType) -> _Count:
    return elements * dtype.itemsize
