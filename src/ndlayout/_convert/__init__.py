"""Converts a file or a model's folder, for `ndlayout convert` and `nl.weights.convert`."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Real
from pathlib import Path

from .. import _dtypes
from .._dtypes import DTypeLike
from .._files import PathLike
from .._files.journal import Request, entry_of
from .._files.streaming import Progress
from .options import Options
from .pipeline import run
from .report import Conversion as Conversion


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    encode: str | None = None,
    imatrix: PathLike | None = None,
    like: PathLike | None = None,
    size: int | None = None,
    decode: bool = False,
    dtype: DTypeLike | None = None,
    layout: str | None = None,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    extract: bool = False,
    merge_lora: PathLike | None = None,
    lossy: bool = False,
    convention: str | None = None,
    stored: bool = False,
    shard_size: int | None = None,
    progress: Callable[[str, int, int], object] | None = None,
) -> Conversion:
    """Converts a model's folder or a file, as `ndlayout convert` does, and says what it did.

    The keywords are that command's options, with `layout` for `--to`. The output, which may be the
    input, changes only once it is whole. `progress` is told the step, such as "Encoding", the
    elements that are done, and their total.
    """
    if size is not None and (not isinstance(size, Real) or not 0 <= float(size) < math.inf):
        raise TypeError(f"convert: size={size!r} must be a number of bytes, such as 4_000_000_000")
    if isinstance(imatrix, Mapping):
        raise TypeError("convert: imatrix= takes a path; call its .save('imatrix.gguf') first")

    @contextmanager
    def steps(step: str, total: int) -> Iterator[Progress]:
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(step, done, total)

        yield advance

    options = Options(
        Path(source),
        Path(destination),
        encode=encode,
        imatrix=None if imatrix is None else Path(imatrix),
        like=None if like is None else Path(like),
        size=None if size is None else int(size),
        decode=decode,
        dtype=None if dtype is None else _dtypes.resolve(dtype),
        layout=layout,
        only=(only,) if isinstance(only, str) else tuple(only),
        skip=(skip,) if isinstance(skip, str) else tuple(skip),
        extract=extract,
        lossy=lossy,
        merge_lora=None if merge_lora is None else Path(merge_lora),
        convention=convention,
        stored=stored,
        shard_size=shard_size,
    )
    meaning = repr([entry_of(value) if isinstance(value, Path) else value for value in options])
    call = f"nl.weights.convert({os.fspath(source)!r}, {os.fspath(destination)!r}, ...)"
    request = Request.here(call, meaning)
    return run(options, lambda folder: request, steps)
