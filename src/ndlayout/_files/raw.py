"""Raw dumps: one array's `.storage`, and nothing that describes it."""

import operator
from typing import BinaryIO

from .._array.array import Array
from .._dtypes import size_of
from .describe import Description, as_physical
from .reader import Reader
from .streaming import Streamer
from .tensors import UNNAMED, Contents, Tensor


def read(reader: Reader, description: Description) -> Contents:
    """With neither a layout nor a shape, it is a flat array."""
    if (dtype := description.dtype) is None:
        raise ValueError(
            f"a raw dump does not say what its {reader.size} bytes hold; pass dtype= and shape="
        )
    offset = operator.index(description.offset or 0)
    if not 0 <= offset <= reader.size:
        raise ValueError(f"offset {offset} is outside the file, which has {reader.size} bytes")
    if description.layout is None and description.shape is None:
        count, rest = divmod(reader.size - offset, size_of(dtype))
        if rest >= 1:  # packed items may end within the last byte
            raise ValueError(
                f"its {reader.size - offset} bytes are not a whole number of {dtype} items; "
                "check the dtype, or pass shape= and offset="
            )
        description = description._replace(shape=int(count))
    dump = Tensor.of_bytes(reader, 0, reader.size, None)
    return Contents({UNNAMED: as_physical(dump, description)}, named=False)


def write(file: BinaryIO, contents: Contents, streamer: Streamer) -> None:
    streamer.append(file, contents.only("a raw dump").storable())


def check_order_is_clear(array: Array) -> None:
    """`x.to("nhwc") + 1` and `x.transpose(0, 3, 1, 2)` are alike, but want different dumps."""
    layout = array.layout
    if Tensor.of(array).incidental and layout.format and not layout.order:
        raise ValueError(
            f"save: a raw dump records no layout, and none was asked for this array, which lies as "
            f"{layout.format!r}; pass x.to('C') or x.to({layout.format!r})"
        )
