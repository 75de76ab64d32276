"""Decoding a weight, whole or by rows."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._array.indexing import with_indices
from .._dtypes import DType, NDArray
from .._graph import gathers
from .._graph.calls import Out, Symbolic, compute
from .._graph.recipes import recipe, stored
from .._interop import foreign
from .._layout import LayoutLike
from .._layout.errors import Shape
from .._program import devices
from ._codec import Codec, Fields
from ._devices import in_words, with_codes

_F32 = np.dtype(np.float32)


class Decoder(NamedTuple):
    codec: Codec
    fields: Fields
    shape: Shape
    on_gpu: bool

    def decoded(
        self,
        dtype: DType = _F32,
        layout: LayoutLike | None = None,
        out: Out = None,
        columns: int | None = None,
        ids: Any = None,
        stack: Shape = (),
    ) -> Array:
        """In its shape. `ids` choose along the first axis of `stack`, which the rows make up."""
        args = (*self.fields.values(), *([] if ids is None else [ids]))
        if out is None and layout is None and not any(isinstance(arg, Symbolic) for arg in args):
            layout = "C"
        options: Any = {"codec": self.codec, "names": tuple(self.fields), "stack": stack}
        options |= {"columns": columns or self.codec.matrix(self.shape)[1], "shape": self.shape}
        return compute(_decode, args, out, layout, dtype=dtype, recomputes=self.on_gpu, **options)

    def item(self, key: Any) -> Array:
        first, *rest = (key if isinstance(key, tuple) else (key,)) or (...,)
        whole = self.shape
        by_rows = len(whole) > 1 and self.codec.matrix(whole)[1] == whole[-1]
        if not by_rows and isinstance(first, slice) and len(whole) > 1:
            chosen_rows = range(whole[0])[first]
            if chosen_rows and chosen_rows.step == 1:
                return self._run_of_rows(chosen_rows)[:, *rest]
        if first is None or first is ... or not by_rows:
            return self.decoded()[key]
        if len(whole) > 2 and isinstance(first, slice) and rest and type(rest[0]) is slice:
            rows, rest[0] = _row_numbers(whole, first)[:, rest[0]], slice(None)  # of each matrix
            result = self._gathered(rows, (math.prod(whole[:-1]),))
        elif isinstance(first, slice) and len(whole) == 2:
            result = self._sliced(first, (len(range(whole[0])[first]),))
        elif (ids := _as_ids(first)) is not None:
            result = self._gathered(ids, whole[:-1])
        elif isinstance(first, int | slice) and _are_a_run(rows := _row_numbers(whole, first)):
            result = self._sliced(slice(int(rows.flat[0]), int(rows.flat[-1]) + 1), rows.shape)
        else:
            result = self._gathered(_row_numbers(whole, first), (math.prod(whole[:-1]),))
        if not rest:
            return result
        kept = result.ndim - len(whole) + 1
        if isinstance(first, slice) or not kept:
            return result[*[slice(None)] * kept, *rest]
        return result[*np.indices(result.shape[:kept], sparse=True), *rest]

    def _sliced(self, rows: slice, leading: Shape) -> Array:
        fields = {name: field[rows] for name, field in self.fields.items()}
        return self._part(fields, (*leading, self.shape[-1])).decoded(columns=self.shape[-1])

    def _gathered(self, ids: Any, stack: Shape) -> Array:
        field, shape = next(iter(self.fields.values())), (*ids.shape, *stack[1:], self.shape[-1])
        is_traced = isinstance(field, Symbolic)
        if isinstance(ids, Array) and not (is_traced or self.on_gpu):
            devices.check_on_host(ids, "indexing a weight on the host")
        part = self._part(self.fields if is_traced or self.on_gpu else in_words(self.fields), shape)
        decoded = partial(part.decoded, _F32, None, None, shape[-1], stack=stack)
        return decoded(ids) if is_traced else with_indices(decoded, field, [ids])

    def _run_of_rows(self, rows: range) -> Array:
        """Of a weight that its codec sees as one long row."""
        start, stop = (math.prod(self.shape[1:]) * row for row in (rows.start, rows.stop))
        fields, first = self.codec.span(self.fields, start, stop)
        values = self._part(fields, (stop - first,)).decoded(columns=stop - first)
        return values[start - first :].reshape(len(rows), *self.shape[1:])

    def _part(self, fields: Fields, shape: Shape) -> "Decoder":
        return self._replace(fields=fields, shape=shape)


def _as_ids(key: Any) -> Any:
    """If it is an array of integers."""
    if isinstance(key, Symbolic):
        return key
    is_array = isinstance(key, Array | np.ndarray) or foreign.is_tensor(key.__class__)
    if not (is_array or foreign.is_on_gpu(key)):
        return None
    if (ids := asarray(key)).dtype == bool and ids.device != "cpu":
        raise devices.no_kernel("indexing with a mask has no GPU kernel", ids._flags)
    return None if ids.dtype == bool else ids


def _row_numbers(shape: Shape, key: Any) -> NDArray:
    """Those of the matrix that `key` chooses along the first axis."""
    if isinstance(key, slice):
        chosen = np.arange(shape[0])[key]
    else:
        key = np.asarray(key, None if np.size(key) else np.intp)
        np.broadcast_to(False, shape[0])[key]  # NumPy checks it
        chosen = np.flatnonzero(key) if key.dtype == bool else key.astype(np.intp) % shape[0]
    inner = np.arange(math.prod(shape[1:-1])).reshape(shape[1:-1])
    return np.asarray(np.add.outer(chosen * inner.size, inner))


def _are_a_run(rows: NDArray) -> bool:
    return bool(rows.size and (np.diff(rows.ravel()) == 1).all())


@recipe
def _decode(
    *arrays: Any,
    codec: Codec,
    names: Sequence[str],
    columns: int,
    shape: Shape,
    dtype: DType,
    stack: Shape,
) -> Any:
    if not math.prod(shape):
        return arrays[-1].reshape(-1)[:0].astype(dtype).reshape(shape)
    fields = dict(zip(names, arrays))
    if stack:
        rows = arrays[-1].reshape(-1)
        if len(stack) > 1:
            numbers = np.arange(math.prod(stack)).reshape(stack[0], -1)
            rows = compute(gathers.take, (numbers, rows), axis=0).reshape(-1)
        fields = {name: stored(field[rows]) for name, field in fields.items()}
    return codec.decode(with_codes(fields), columns).astype(dtype).reshape(shape)
