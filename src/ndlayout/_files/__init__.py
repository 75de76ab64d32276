"""Loads and saves arrays. A file's extension says its format."""

import copy
import gc
import os
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, Self, TypeAlias

import numpy as np

from .. import _dtypes
from .._array.array import Array
from .._dtypes import DTypeLike
from .._layout import LayoutLike
from .._layout.errors import IntsLike
from .._platform import command_line
from . import (
    conventions,
    gguf,
    npy,
    npz,
    onnx,
    pictures,
    polygraphy,
    pytorch,
    raw,
    safetensors,
    sharded,
    text,
)
from .describe import Description, described
from .errors import naming_file, naming_tensor
from .journal import Request
from .reader import Reader
from .streaming import Progress, Streamer
from .tensors import UNNAMED, Contents, Sharding, Tensor, guarded
from .transaction import Transaction

PathLike: TypeAlias = str | os.PathLike[str]

_MANY_TENSORS = 10_000
_AS_IT_IS = nullcontext()
_FORMATS = {
    ".npy": npy,
    npz.EXTENSION: npz,
    safetensors.EXTENSION: safetensors,
    sharded.EXTENSION: sharded,
    gguf.EXTENSION: gguf,
    ".bin": raw,
    ".raw": raw,
}
_READ_ONLY = {
    **dict.fromkeys(text.EXTENSIONS, text),
    **dict.fromkeys([onnx.TENSOR, onnx.MODEL], onnx),
    **dict.fromkeys(pytorch.EXTENSIONS, pytorch),
    **dict.fromkeys(pictures.EXTENSIONS, pictures),
    polygraphy.EXTENSION: polygraphy,
}
_READABLE = _FORMATS | _READ_ONLY
_WITH_METADATA = safetensors, sharded, gguf
_UNDESCRIBED = Description()
# By its `id`, the metadata that a living Array was loaded with, if it was alone in its file.
_OF_LONE_ARRAYS: dict[int, dict[str, Any]] = {}


class WithMetadata(dict[str, Any]):
    """The tensors of a .safetensors or .gguf file. `save` writes the `metadata` again."""

    metadata: dict[str, Any]
    _sharding: Sharding | None = None

    def copy(self) -> Self:
        return copy.copy(self)

    def __or__(self, other: Any) -> Any:
        merged = self.copy()
        merged.update(other)
        return merged


def load(
    path: PathLike,
    *,
    mmap: bool = False,
    layout: LayoutLike | None = None,
    shape: IntsLike | None = None,
    dtype: DTypeLike | None = None,
    offset: int | None = None,
    weights: bool | str = False,
) -> Any:
    """The Array in a file that holds one, or the dict of Arrays in a file of named tensors.

    A .safetensors file that `save` wrote from one array gives that Array back. With `mmap`, the
    arrays are read-only views of the file. The other keywords convert nothing: they say that the
    file holds a physical array, and mean what they do in `from_physical`. A file with no known
    extension is a raw dump, which needs `dtype` and alone takes `offset`.

    Besides what `save` writes, it reads text (.txt, .csv, .tsv), ONNX's .pb and .onnx, PyTorch's
    checkpoints, Polygraphy's .json and pictures.

    In the dict, a tensor of an unsupported dtype has only its `shape`, `dtype` and `storage`. It
    can be saved again, and raises if its values are asked for.

    Quantised weights in a .gguf file, or that `save` wrote, are `nl.weights.Encoded`. With
    `weights`, so are the sibling tensors of a quantised checkpoint; where no config says whose
    that is, name it, as in `weights="gptq_v2"`. The dict of a .safetensors or .gguf file also has
    `.metadata`, which `save` writes again.
    """
    description = layout, shape, dtype, offset
    with _gc_paused() as expect, opened(path, mmap, *description, weights=weights) as contents:
        expect(len(contents.tensors))
        arrays = {}
        for name, tensor in contents.tensors.items():
            with naming_tensor(name) if tensor.encoded else _AS_IT_IS:
                arrays[name] = tensor.fetch()
    has_metadata = format_of(path) in _WITH_METADATA
    if not contents.named:
        _, array = arrays.popitem()
        if has_metadata and contents.metadata and isinstance(array, Array):
            _OF_LONE_ARRAYS[id(array)] = contents.metadata
            weakref.finalize(array, _OF_LONE_ARRAYS.pop, id(array), None)
        return array
    if has_metadata:
        arrays = WithMetadata(arrays)
        arrays.metadata, arrays._sharding = contents.metadata, contents.sharding
    return arrays


def save(
    path: PathLike,
    array_or_dict: Any,
    *,
    shard_size: int | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes an array, or a dict of them by name. An earlier file is replaced only on success.

    .npy and .npz files hold the logical values. A .safetensors file or a raw dump holds an Array in
    the layout that was asked for, and anything else, such as `x.T`, in C order. An index,
    .safetensors.index.json, gets shards of up to `shard_size` bytes beside it, by default 5 GB. No
    large array is ever copied whole.

    .safetensors and .gguf files also hold `nl.weights.Encoded`, and `metadata`.
    """
    holds_metadata = output_format(path) in _WITH_METADATA
    sharding = array_or_dict._sharding if isinstance(array_or_dict, WithMetadata) else None
    if metadata is None:
        metadata = (
            array_or_dict.metadata
            if isinstance(array_or_dict, WithMetadata)
            else _OF_LONE_ARRAYS.get(id(array_or_dict), {})
        )
    elif not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise TypeError("save: metadata must be a dict whose keys are strings")
    elif metadata and not holds_metadata:
        raise ValueError(f"{os.fspath(path)!r} cannot hold metadata; write .safetensors or .gguf")
    named = isinstance(array_or_dict, Mapping)
    arrays = array_or_dict if named else {UNNAMED: array_or_dict}
    if output_format(path) is raw:
        for array in arrays.values():
            if isinstance(array, Array):
                raw.check_order_is_clear(array)
    with _gc_paused() as expect:
        expect(len(arrays))
        # Taken shape by shape, each layout is made once, however few the array's cache keeps.
        tensors: dict[str, Any] = dict(arrays)
        for name in sorted(tensors, key=lambda name: _shape_of(tensors[name])):
            tensors[name] = Tensor.of(tensors[name])
        # Nothing is cast, so nothing needs to be counted.
        write(
            path,
            Contents(tensors, named, dict(metadata), sharding),
            shard_size=shard_size,
            lossy=True,
        )


@contextmanager
def opened(
    path: PathLike,
    mapped: bool,
    layout: LayoutLike | None = None,
    shape: IntsLike | None = None,
    dtype: DTypeLike | None = None,
    offset: int | None = None,
    *,
    choose: Callable[[Contents], Collection[str]] = attrgetter("tensors"),
    weights: bool | str = False,
) -> Iterator[Contents]:
    """A file's tensors, checked but not yet read. `choose` picks those that are being described."""
    description = Description(
        layout, shape, None if dtype is None else _dtypes.resolve(dtype), offset
    )
    path, kind = Path(path), format_of(path, description)
    if kind is raw and dtype is None and not _known_format(path, _READABLE):
        unknown = _unknown_extension(path, _READABLE)
        raise ValueError(f"{unknown}, or describe a raw dump with dtype=")
    recent: deque[Reader] = deque()
    with ExitStack() as stack:

        def open_file(path: Path) -> Reader:
            return stack.enter_context(closing(Reader(path, mapped, recent)))

        with naming_file(path):
            if offset is not None and kind is not raw:
                raise ValueError("an offset is only for raw dumps (.bin or .raw); leave it out")
            contents = kind.read(
                open_file(path), open_file if kind in (sharded, gguf) else description
            )
        if weights and contents.named and kind is not gguf:
            try:
                with naming_file(path):
                    contents = conventions.recognised(
                        contents, path, None if weights is True else weights
                    )
            except (ValueError, TypeError) as error:
                error.is_of_weights = True  # type: ignore[union-attr]  # its tensors can be read
                raise
        if kind not in (raw, text):
            with naming_file(path):
                contents = described(contents, description, choose(contents))
        yield contents


def write(
    path: PathLike,
    contents: Contents,
    *,
    shard_size: int | None = None,
    progress: Progress | None = None,
    lossy: bool = False,
    transaction: Transaction | None = None,
) -> None:
    """With a `transaction`, it only drafts. Unless `lossy`, no cast may destroy values."""
    path, kind = Path(path), output_format(path)
    if not lossy:
        contents = replace(contents, tensors=guarded(contents.tensors, contents.named))
    with ExitStack() as stack:
        if transaction is None:
            rewrite = command_line(["ndlayout", "convert", *[os.path.abspath(path)] * 2])
            request = Request("" if kind is raw else rewrite)
            transaction = stack.enter_context(Transaction(path.parent, request))
        streamer = Streamer(transaction.folder, progress)
        with naming_file(path):
            if kind is sharded:
                return sharded.write(path, contents, streamer, shard_size, transaction)
            if shard_size is not None:
                raise ValueError(f"a shard size is only for a {sharded.EXTENSION}; leave it out")
            with transaction.draft(path) as file:
                return kind.write(file, contents, streamer)  # type: ignore[no-any-return]


def _shape_of(value: object) -> tuple[int, ...]:
    return value.shape if isinstance(value, np.ndarray) else ()


@contextmanager
def _gc_paused() -> Iterator[Callable[[int], None]]:
    """Each tensor takes a few objects, none in a cycle. Searching them would double the time.

    It gives a function to tell how many there are. Few may be large, so they end the pause early.
    """
    with ExitStack() as pause:
        if gc.isenabled():
            pause.callback(gc.enable)
            gc.disable()
        yield lambda count: pause.close() if count < _MANY_TENSORS else None


def format_of(path: PathLike, description: Description = _UNDESCRIBED) -> ModuleType:
    """Of an input. Runtimes give their dumps any name, so a description can overrule it."""
    if pytorch.BIN_NAME.fullmatch(Path(path).name) and description.is_empty:
        return pytorch
    kind = _known_format(path, _READABLE) or raw
    if description.dtype is not None and kind in (gguf, onnx, pytorch, pictures):
        return raw
    return raw if description.offset is not None and kind in _READ_ONLY.values() else kind


def may_hold_many(path: Path) -> bool:
    kind = format_of(path)
    if kind is pictures:
        return pictures.has_named_pages(path)
    return (
        kind in (npz, safetensors, sharded, gguf, pytorch, polygraphy)
        or path.suffix.lower() == onnx.MODEL
    )


def without_extension(name: str) -> str:
    """Only a known one goes, since the names of layers have dots too."""
    extension = next(filter(name.lower().endswith, _READABLE), "")
    return name[: len(name) - len(extension)]


def is_writable_format(path: PathLike) -> bool:
    return _known_format(path, _FORMATS) is not None


def output_format(path: PathLike) -> ModuleType:
    if (part := gguf.SPLIT.fullmatch(Path(path).name)) and int(part[2]) > 1:
        raise ValueError(f"GGUF is written whole, not as a part; name it {part[1] + part[3]!r}")
    if kind := _known_format(path, _FORMATS):
        return kind
    raise ValueError(_unknown_extension(path, _FORMATS, " to write"))


def _known_format(path: PathLike, formats: Mapping[str, ModuleType]) -> ModuleType | None:
    name = Path(path).name.lower()
    if sharded.INDEX_NAME.fullmatch(name):
        return sharded
    return next((kind for extension, kind in formats.items() if name.endswith(extension)), None)


def _unknown_extension(path: PathLike, extensions: Collection[str], use: str = "") -> str:
    return f"{os.fspath(path)!r} has no known extension{use}; use one of {', '.join(extensions)}"
