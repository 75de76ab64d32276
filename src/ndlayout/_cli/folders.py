"""Lists and orders the tensors in a folder, holding open only the files that have many."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from .. import _files
from .._files import onnx, pytorch, safetensors, sharded
from .._files.folder import CONFIG
from .._files.journal import check_finished
from .._files.tensors import Tensor
from .._text import natural_key
from .terminal import BAD_INPUT

# What tools leave beside their dumps. Any other file may be one.
_NOT_TENSORS = re.compile(
    r"\..*|.*\.(json|md|log|svg|html|xml|ya?ml|toml|py|sh)|(readme|license)(\.txt)?|thumbs\.db",
    re.I | re.S,
)

# Training scripts, DataParallel and torch.compile put these before the model's own names.
_WRAPPERS = re.compile(r"^(?:(?:\w*state_dict|model|module|_orig_mod)\.)+")
_FEW = 8  # a file of no more tensors is opened again for each, since a folder may have thousands


class Entry(NamedTuple):
    name: str
    path: Path
    tensor: Tensor | None = None  # None for a file that is opened when its turn comes
    aliases: tuple[str, ...] = ()
    key: str | None = None  # its name in a file of many
    error: Exception | None = None  # why the file could not be listed
    ready: bool = False  # whether `tensor` was opened beside its partner, and so is described
    dtype: str = ""  # its name, in a file of many

    def opened(self, stack: ExitStack) -> Tensor | None:
        """None if it is all of a file, which may then need a description."""
        if self.tensor or self.key is None:
            return self.tensor
        return stack.enter_context(_files.opened(self.path, True)).tensors[self.key]


def unwrapped(name: str, *paths: Path) -> tuple[str, ...]:
    """What else a tensor of one of those files may be called."""
    return (_WRAPPERS.sub("", name),) if pytorch in map(_files.format_of, paths) else ()


def entries_of(path: Path, stack: ExitStack, weights: bool | str = False) -> list[Entry]:
    """A file's in its own order, and several files' in natural order. The names are distinct."""
    if not stat.S_ISDIR(path.stat().st_mode):
        return _in_file(path, path.name, stack, weights)
    check_finished(path)
    entries, errors = [], list[OSError]()
    for folder, inner, names in os.walk(path, onerror=errors.append):
        inner[:] = [name for name in inner if not name.startswith(".")]
        for file in _tensor_files(Path(folder), names):
            entries += _in_file(file, file.relative_to(path).as_posix(), stack, weights)
    for error in errors:
        entries.append(
            Entry(os.path.relpath(error.filename, path), Path(error.filename), error=error)
        )
    if not entries:
        raise ValueError(f"the folder {str(path)!r} has no tensors; check its name")
    counts = Counter(entry.name for entry in entries)
    entries = [_qualified(entry, path) if counts[entry.name] > 1 else entry for entry in entries]
    if len({entry.path for entry in entries}) == 1:
        return entries
    return sorted(entries, key=lambda entry: (natural_key(entry.name), entry.name))


def _tensor_files(folder: Path, names: list[str]) -> list[Path]:
    files = [folder / name for name in names]
    indices = [file for file in files if _files.format_of(file) is sharded]
    shards = {shard for index in indices for shard in sharded.files_of(index)[1:]}
    files = [
        f for f in files if f in indices or not (f in shards or _NOT_TENSORS.fullmatch(f.name))
    ]
    if CONFIG in names:  # a model's folder also has its tokenizer, and often its weights twice
        preferred = [file for file in files if _files.format_of(file) in (safetensors, sharded)]
        files = preferred or [*filter(_files.may_hold_many, files)] or files
    return files


def _in_file(path: Path, relative: str, stack: ExitStack, weights: bool | str) -> list[Entry]:
    name = _files.without_extension(relative)
    # An unknown extension may be the last part of a layer's name.
    aliases = (re.sub(r"\.[a-z]\w*$", "", name),) if name == relative else ()
    if not (_files.may_hold_many(path) or _files.format_of(path) is onnx):
        return [Entry(name, path, None, aliases)]
    with ExitStack() as file_stack:
        try:
            with offering_stored():
                contents = file_stack.enter_context(_files.opened(path, True, weights=weights))
        except BAD_INPUT as error:
            return [Entry(name, path, error=error)]
        tensors = contents.tensors
        if stays_open := len(tensors) > _FEW or any(tensor.encoded for tensor in tensors.values()):
            stack.enter_context(file_stack.pop_all())
        elif len(tensors) == 1:
            inner = next(iter(tensors)) if contents.named else contents.metadata.get(onnx.NAME)
            return [Entry(name, path, None, (inner,) if inner else ())]
    folder = os.path.dirname(relative)
    return [
        Entry(
            f"{folder}/{key}" if folder else key,
            path,
            tensor if stays_open else None,
            (key, *unwrapped(key, path)),
            key,
            dtype=tensor.dtype.name,
        )
        for key, tensor in tensors.items()
    ]


@contextmanager
def offering_stored() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        if getattr(error, "is_of_weights", False):
            raise ValueError(f"{error}. --stored compares the tensors as they are stored") from None
        raise


def _qualified(entry: Entry, folder: Path) -> Entry:
    file = str(entry.path.relative_to(folder))
    if (key := entry.key) is None:
        return entry._replace(name=file, aliases=(entry.name,))
    return entry._replace(
        name=f"{file}/{key}", aliases=(f"{_files.without_extension(file)}/{key}",)
    )
