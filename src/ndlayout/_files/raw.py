"""Raw dumps: one array's `.storage`, and nothing that describes it."""

from typing import BinaryIO

import numpy as np

from .._array.physical import from_physical
from .._dtypes import DType
from .._layout import Layout, LayoutLike
from .._layout.errors import IntsLike
from .tensors import UNNAMED, Contents, Reader, Tensor


def read(
    reader: Reader,
    layout: LayoutLike | None,
    shape: IntsLike | None,
    dtype: DType | None,
    offset: int | None,
) -> Contents:
    if dtype is None:
        raise ValueError(
            "a raw dump does not say what it holds; pass dtype= and shape= "
            "(--from-dtype and --shape on the command line)"
        )
    if shape is None and layout is None:
        shape = max(reader.size - (offset or 0), 0) // dtype.itemsize
    data = Reader(reader.file, True).bytes_at(0, reader.size)
    array = from_physical(data, layout or "C", shape, dtype, offset=offset)
    found: Layout = array.layout
    return Contents(
        {
            UNNAMED: Tensor(
                found,
                dtype,
                lambda: from_physical(
                    reader.bytes_at(offset or 0, found.span * dtype.itemsize), found, dtype=dtype
                ),
            )
        },
        named=False,
    )


def write(file: BinaryIO, contents: Contents) -> None:
    if len(contents.tensors) != 1:
        raise ValueError(
            f"a raw dump holds one array, not {len(contents.tensors)}; use .safetensors"
        )
    (tensor,) = contents.tensors.values()
    file.write(np.asarray(tensor.storable().fetch().storage).data)
