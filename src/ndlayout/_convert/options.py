"""What a conversion is asked to do."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, TypeAlias

from .._dtypes import DType
from .._files.describe import Description
from .._files.scaling import Scale
from .._files.streaming import Progress

# Starts a step, of so many elements, and gives the function that advances it.
Steps: TypeAlias = Callable[[str, int], AbstractContextManager[Progress]]


class Options(NamedTuple):
    source: Path
    destination: Path
    encode: str | None = None
    imatrix: Path | None = None
    like: Path | None = None
    size: int | None = None
    decode: bool = False
    dtype: DType | None = None
    layout: str | None = None
    only: Sequence[str] = ()
    skip: Sequence[str] = ()
    extract: bool = False
    lossy: bool = False
    merge_lora: Path | None = None
    convention: str | None = None
    stored: bool = False
    shard_size: int | None = None
    scale: Scale | None = None
    description: Description = Description()

    @property
    def changes_weights(self) -> bool:
        return bool(self.encode or self.decode or self.merge_lora)

    @property
    def only_copies(self) -> bool:
        changes = self.dtype is not None or self.layout or self.scale or self.changes_weights
        return not (changes or self.only or self.skip)
