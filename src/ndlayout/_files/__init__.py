"""Loads and saves arrays. A file's extension says its format."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from .. import _dtypes
from .._array.array import asarray
from .._dtypes import DTypeLike
from .._layout import LayoutLike
from .._layout.errors import IntsLike
from . import npy, raw, safetensors
from .describe import described
from .tensors import UNNAMED, Contents, Reader, Tensor, replacing

PathLike: TypeAlias = str | os.PathLike[str]

_FORMATS = {".npy": npy, ".safetensors": safetensors, ".bin": raw, ".raw": raw}


def load(
    path: PathLike,
    *,
    mmap: bool = False,
    layout: LayoutLike | None = None,
    shape: IntsLike | None = None,
    dtype: DTypeLike | None = None,
    offset: int | None = None,
) -> Any:
    """The Array in a .npy file, or the dict of Arrays in a .safetensors file.

    A .safetensors file that `save` wrote from one array gives that Array back. With `mmap`, the
    arrays are read-only views of the file. `layout`, `shape` and `dtype` convert nothing: they say
    that the file holds a physical array, and mean what they do in `from_physical`.
    """
    with opened(path, mmap, layout, shape, dtype, offset) as contents:
        arrays = {name: tensor.fetch() for name, tensor in contents.tensors.items()}
    return arrays if contents.named else arrays.popitem()[1]


def save(path: PathLike, array_or_dict: Any) -> None:
    """Writes an array, or a dict of them by name. An earlier file is replaced only on success.

    A .npy file holds the logical values. A .safetensors file holds each array in its layout.
    """
    named = isinstance(array_or_dict, Mapping)
    arrays = array_or_dict if named else {UNNAMED: array_or_dict}
    write(path, Contents({name: Tensor.of(asarray(a)) for name, a in arrays.items()}, named))


@contextmanager
def opened(
    path: PathLike,
    mapped: bool,
    layout: LayoutLike | None,
    shape: IntsLike | None,
    dtype: DTypeLike | None,
    offset: int | None = None,
) -> Iterator[Contents]:
    """A file's tensors, checked but not yet read."""
    reader, wanted = format_of(path), None if dtype is None else _dtypes.resolve(dtype)
    with open(path, "rb") as file:
        with _naming_file(path):
            if reader is raw:
                contents = raw.read(Reader(file, mapped), layout, shape, wanted, offset)
            elif offset is not None:
                raise ValueError("an offset is only for raw dumps (.bin or .raw); leave it out")
            else:
                contents = reader.read(Reader(file, mapped), wanted)
                contents = described(contents, layout, shape, wanted)
        yield contents


def write(path: PathLike, contents: Contents) -> None:
    writer = format_of(path)
    with _naming_file(path), replacing(Path(path)) as file:
        writer.write(file, contents)


def format_of(path: PathLike) -> ModuleType:
    try:
        return _FORMATS[Path(path).suffix.lower()]
    except KeyError:
        raise ValueError(
            f"{os.fspath(path)!r} has no known extension; use {' or '.join(_FORMATS)}"
        ) from None


@contextmanager
def _naming_file(path: PathLike) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise ValueError(f"{os.fspath(path)!r}: {error}") from None
    except (ValueError, TypeError) as error:
        raise type(error)(f"{os.fspath(path)!r}: {error}") from None
