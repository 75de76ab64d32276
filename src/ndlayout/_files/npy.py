"""NumPy's .npy files: one array of logical values. Nothing is ever unpickled."""

import math
import tokenize
import warnings
from typing import BinaryIO

import numpy as np
from numpy.lib import format as npy

from .. import _dtypes
from .._array.array import Array, asarray
from .._dtypes import DType
from .._layout import Layout
from .tensors import UNNAMED, Contents, Reader, Tensor

_PEEK = 4096


def read(reader: Reader, dtype: DType | None) -> Contents:
    """`dtype` is what the items are, where the file records only their size."""
    shape, fortran, stored = _header(reader.file)
    if stored.kind == "V" and stored.names is None and stored.name.startswith("void"):
        if dtype is None:
            raise ValueError(
                f"it holds {stored.itemsize}-byte items of no stated type, as NumPy saves "
                "bfloat16; say which with dtype= (--from-dtype on the command line)"
            )
        stored = dtype if dtype.itemsize == stored.itemsize else np.dtype(f"u{stored.itemsize}")
    native = _dtypes.resolve(stored if stored.isnative else stored.newbyteorder("="))
    layout = Layout("F" if fortran else "C", shape)
    start, nbytes = reader.file.tell(), math.prod(shape) * stored.itemsize
    reader.require(start + nbytes, f"its {native} array of shape {shape}")

    def fetch() -> Array:
        data = reader.bytes_at(start, nbytes)
        return asarray(np.ndarray(shape, stored, data, order="F" if fortran else "C"))

    return Contents({UNNAMED: Tensor(layout, native, fetch)}, named=False)


def write(file: BinaryIO, contents: Contents) -> None:
    if len(contents.tensors) != 1:
        raise ValueError(
            f"a .npy file holds one array, not {len(contents.tensors)}; use .safetensors"
        )
    (tensor,) = contents.tensors.values()
    shape, dtype = tensor.layout.shape, tensor.dtype
    fortran = tensor.layout.order == "F"
    # NumPy would write bfloat16 as anonymous bytes. It reads the name once ml_dtypes is imported.
    descr = dtype.name if _dtypes.is_from_ml_dtypes(dtype) else dtype.str
    npy.write_array_header_1_0(file, {"descr": descr, "fortran_order": fortran, "shape": shape})
    file.write(tensor.fetch().to("F" if fortran else "C").storage.data)


def _header(file: BinaryIO) -> tuple[tuple[int, ...], bool, DType]:
    if b"float" in file.read(_PEEK).partition(b"\n")[0]:
        _dtypes.resolve("bfloat16")  # teaches NumPy the names of ml_dtypes
    file.seek(0)
    try:
        major, _ = npy.read_magic(file)
        if major not in (1, 2, 3):
            raise ValueError(f"version {major} is unknown")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Version 3 differs only in how it encodes field names, which we have no use for.
            return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"it is not a .npy file, or is truncated or damaged: {reason}") from None
