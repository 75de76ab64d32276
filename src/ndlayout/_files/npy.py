"""NumPy's .npy files: one array of logical values. Nothing is ever unpickled."""

import io
import re
import tokenize
import warnings
from dataclasses import replace
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from .. import _dtypes
from .._dtypes import DType
from .._layout import Layout
from .describe import Description
from .opaque import Declared
from .reader import Bytes, Reader, require
from .sources import InFile
from .streaming import Streamer
from .tensors import UNNAMED, Contents, Tensor

LONGEST_HEADER = 10_012  # bytes; NumPy reads no more
# It is a Python literal, and Python's parser gives up on deep nesting with the last two.
_PARSING_ERRORS = (
    ValueError,
    TypeError,
    IndexError,
    SyntaxError,
    tokenize.TokenError,
    RecursionError,
    MemoryError,
)


def read(reader: Reader, description: Description) -> Contents:
    return Contents({UNNAMED: tensor_in(reader, description.dtype, None)}, named=False)


def write(file: BinaryIO, contents: Contents, streamer: Streamer) -> None:
    write_tensor(file, contents.only("a .npy file"), streamer)


def tensor_in(data: Bytes, dtype: DType | None, member: str | None) -> Tensor:
    """`dtype` is what the items are, where the file records only their size.

    If the items are of no use, a file of its own is refused, and a `member` of a .npz is opaque.
    """
    # NumPy saves float8_e5m2 under a code that it cannot read itself.
    head = io.BytesIO(data.head(LONGEST_HEADER).replace(b"'descr': '<f1'", b"'descr': '|V1'", 1))
    if member is not None and _has_long_header(head.getvalue(), data.size):
        return Tensor.of_bytes(data, 0, data.size, Declared(member, "record", (data.size,), ".npz"))
    shape, fortran, stored = _header(head)
    untyped = stored.kind == "V" and stored.names is None and stored.name.startswith("void")
    if untyped and dtype is not None:
        stored = dtype if dtype.itemsize == stored.itemsize else np.dtype(f"u{stored.itemsize}")
    native = stored if stored.isnative else stored.newbyteorder("=")
    if not _dtypes.is_supported(native):
        declared = Declared(member or UNNAMED, str(stored), shape, ".npz")
        if untyped:
            declared = declared._replace(
                fix=f"it holds {stored.itemsize}-byte items of no stated type, as NumPy saves "
                "bfloat16, float8 and int4; say which with dtype="
            )
        if member is not None:
            return Tensor.of_bytes(data, 0, data.size, declared)
        if untyped:
            raise ValueError(declared.fix)
    native = _dtypes.resolve(native)
    # Nobody asked for F order, so it has no name, and is not saved again.
    layout = Layout("C", shape[::-1]).transpose() if fortran else Layout("C", shape)
    source = InFile(data, head.tell(), layout, native, not stored.isnative, untyped, bytewise=True)
    tensor = Tensor(source, layout, native, bytewise=True, incidental=True)
    require(data, head.tell() + tensor.nbytes, f"its {native} array of shape {shape}")
    return tensor


def write_tensor(file: IO[bytes], tensor: Tensor, streamer: Streamer) -> None:
    if tensor.opaque:  # its bytes include its header
        return streamer.append(file, tensor)
    fortran = not (tensor.physical or tensor.incidental) and tensor.layout.order == "F"
    if tensor.physical:
        tensor = tensor.storable()
        shape = tensor.stored_shape
    else:
        shape = tensor.layout.shape
        tensor = replace(tensor, layout=Layout("F" if fortran else "C", shape))
    # NumPy would write bfloat16 as anonymous bytes. It reads the name once ml_dtypes is imported.
    descr = tensor.dtype.name if _dtypes.is_from_ml_dtypes(tensor.dtype) else tensor.dtype.str
    npy.write_array_header_1_0(file, {"descr": descr, "fortran_order": fortran, "shape": shape})
    return streamer.append(file, replace(tensor, bytewise=True))


def _has_long_header(head: bytes, size: int) -> bool:
    """Only a structured dtype of hundreds of fields has one that is too long to parse."""
    length_bytes = 2 if head[6:7] == b"\1" else 4  # by its version
    length = int.from_bytes(head[8 : 8 + length_bytes], "little")
    return 10_000 < length < size and b"{'descr': [" in head[:24]


def _header(file: io.BytesIO) -> tuple[tuple[int, ...], bool, DType]:
    if re.search(rb"float|int[24]", file.getvalue().partition(b"\n")[0]):
        _dtypes.resolve("bfloat16")  # teaches NumPy the names of ml_dtypes
    try:
        major, _ = npy.read_magic(file)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major} is unknown")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Version 3 differs only in how it encodes field names, which we have no use for.
            return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
    except _PARSING_ERRORS as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"it is not a .npy file, or is truncated or damaged: {reason}") from None
