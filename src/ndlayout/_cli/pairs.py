"""Opens an input beside its reference, and pairs up their tensors."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from .. import _files
from .._array.array import Array
from .._compare.inputs import decoded
from .._compare.names import paired
from .._dtypes import DType, is_integer, limits_of
from .._files import gguf, npy, npz, raw, safetensors, sharded, text
from .._files.describe import Description, described
from .._files.scaling import Scale, is_quantised
from .._files.tensors import UNNAMED, Contents, Tensor
from .._layout import Layout
from .._layout.errors import RankError
from .folders import Entry, unwrapped
from .inputs import Input

_CODES = [*map(np.dtype, ("int8", "uint8", "int16", "uint16", "int32"))]


class Pair(NamedTuple):
    """The chosen tensors of each file. Unless `by_name`, each has one."""

    a: dict[str, Tensor]
    b: dict[str, Tensor]
    by_name: bool

    def single(self) -> tuple[Tensor, Tensor]:
        return _single(self.a, "the first file"), _single(self.b, "REFERENCE")


def searched(source: Input, tensor: Tensor) -> tuple[Array, DType | None]:
    """An unexplained tensor as a dump to search, and the only dtype that it may have."""
    if tensor.opaque:
        raise tensor.opaque.unreadable()
    # A file in Fortran order is read by its indices, as --from reads it.
    dump = decoded(tensor.values())
    dump = dump.to("C") if tensor.layout.order == "F" else dump
    may_be_bytes = source.format in (raw, gguf, npy, npz, safetensors, sharded)
    return dump, source.from_dtype or (None if may_be_bytes else tensor.dtype)


def admits(dtype: DType, scale: Scale | None) -> bool:
    """In half of their range int8 and uint8 fit alike, but not with the same zero point."""
    if not (scale and is_quantised(dtype)):
        return True
    if is_quantised(declared := np.asarray(scale.zero_point).dtype) and declared.itemsize < 4:
        return bool(dtype == declared)
    low, high = limits_of(dtype) if is_integer(dtype) else (0, 0)
    return bool(np.all((low <= scale.zero_point) & (scale.zero_point <= high)))


def as_codes(kind: ModuleType, array: Array, scale: Scale | None) -> Array:
    """Text has no dtype, so its whole numbers get the narrowest that fits."""
    if kind is not text:
        return array
    values = np.asarray(array.to("C"))
    if (values == np.rint(values)).all():
        for dtype in _CODES:
            low, high = limits_of(dtype)
            if low <= values.min() and values.max() <= high and admits(dtype, scale):
                return array.astype(dtype)
    return array


@contextmanager
def opened_pair(
    source: Input, reference: Path, weights: bool | str = False, unexplained: bool = False
) -> Iterator[Pair]:
    """Both are mapped. What a dump cannot say about itself is taken from the other file.

    If IN is to stay `unexplained`, a raw dump opens as its bytes instead.
    """
    with ExitStack() as stack:
        yield _Opener(stack, source, reference, weights, unexplained).pair()


@contextmanager
def opened_entries(
    source: Input, a: Entry, b: Entry, unexplained: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """One pair of many. A format in `source` is for the tensors of its rank."""
    with ExitStack() as stack:
        if a.ready and a.tensor and b.tensor:
            yield a.tensor, b.tensor
            return
        opener = _Opener(
            stack, source, b.path, False, unexplained, (a.opened(stack), b.opened(stack))
        )
        yield opener.pair().single()


class _Opener(NamedTuple):
    stack: ExitStack
    source: Input
    reference: Path
    weights: bool | str
    unexplained: bool
    entries: tuple[Tensor | None, Tensor | None] | None = None  # those that are open already

    def pair(self) -> Pair:
        source, kind = self.source, _files.format_of(self.reference)
        open_a, open_b = self.entries or (None, None)
        if self.unexplained and kind is raw:
            raise ValueError(
                f"REFERENCE must record its shape and dtype, but {str(self.reference)!r} is a raw "
                "dump; put the dump first, or make a .npy file with `ndlayout convert`"
            )
        b = None
        if open_b or kind not in (raw, text):
            b = self._open(self.reference, Description(), open_b)
        elif kind is text and source.format in (raw, text):
            b = self._open(self.reference, Description(shape=source.shape))
        a = self._open(source.path, self._description(b), open_a, b)
        if b is None:
            model = _single(self._chosen(a, None), "the first file")
            like = Description(model.storable().layout, None, model.dtype)
            description = like if kind is raw else Description(shape=model.layout.shape)
            b = self._open(self.reference, description)
        return Pair(self._chosen(a, b), self._chosen(b, a), a.named and b.named)

    def _description(self, b: Contents | None) -> Description:
        """Of IN."""
        source, kind = self.source, self.source.format
        from_format, shape, dtype, offset = source.description
        if self.unexplained:
            return Description(dtype={raw: np.dtype(np.uint8), text: dtype}.get(kind))
        if b and (kind in (raw, text) or (from_format and (self.entries or not b.named))):
            model = _single(self._chosen(b, None), "REFERENCE")
            shape = model.layout.shape if shape is None else shape
            if kind is raw and dtype is None and _files.format_of(self.reference) is not text:
                dtype = model.dtype
        if self.entries and from_format and shape is not None:
            try:
                Layout(from_format, shape, dtype or np.uint8)
            except RankError:
                from_format, shape = None, shape if kind in (raw, text) else None
        return Description(from_format, shape, dtype, offset)

    def _open(
        self,
        path: Path,
        description: Description,
        tensor: Tensor | None = None,
        other: Contents | None = None,
    ) -> Contents:
        if tensor:
            return described(Contents({UNNAMED: tensor}, named=False), description, [UNNAMED])
        options: Any = {"weights": self.weights}
        if not description.is_empty:
            options["choose"] = lambda contents: self._names(contents.tensors, other)
        return self.stack.enter_context(_files.opened(path, True, *description, **options))

    def _names(self, names: Collection[str], other: Contents | None) -> list[str]:
        """A pattern is a typo only if it matches in neither file."""
        if list(names) == [UNNAMED] or not (self.source.only or self.source.skip):
            return list(names)
        other_names = list(other.tensors) if other and other.named else []
        paths = self.source.path, self.reference
        partners = paired(
            *({n: unwrapped(n, *paths) for n in side} for side in (names, other_names))
        )
        chosen = set(self.source.chosen(list(dict.fromkeys([*names, *other_names])), partners))
        return [name for name in names if name in chosen]

    def _chosen(self, contents: Contents, other: Contents | None) -> dict[str, Tensor]:
        return {name: contents.tensors[name] for name in self._names(contents.tensors, other)}


def _single(tensors: dict[str, Tensor], role: str) -> Tensor:
    if len(tensors) != 1:
        raise ValueError(
            f"{role} has {len(tensors)} tensors where one is needed; choose it with --only NAME"
        )
    return next(iter(tensors.values()))
