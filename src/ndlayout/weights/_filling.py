"""Encodes floats into a scheme's tensors, slab by slab."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._cpu.threads import get_num_threads
from .._dtypes import NDArray
from .._functions.creation import zeros
from .._graph.calls import compute
from .._graph.recipes import recipe
from .._layout.errors import Shape
from ._codec import Codec, Slabs, Source, Tensors, rows_of
from ._schemes import parse

SLAB = 1 << 20  # elements, for each 8 threads


def rows_in_slab(codec: Codec, shape: Shape) -> int:
    """Whole words and tiles, so that all slabs but the last have one layout."""
    size = SLAB * min(max(get_num_threads() // 8, 1), 8)
    least = 128 if getattr(codec, "tiled", False) else 16
    return max(size // codec.matrix(shape)[1] // 128 * 128, least)


def slabs_of(codec: Codec, x: Any) -> Iterator[tuple[int, Array]]:
    """Of an Array or an Encoded."""
    rows, columns = codec.matrix(x.shape)
    if rows == 1:
        yield 0, x[...].reshape(1, columns)
        return
    step, height = rows_in_slab(codec, x.shape), x.shape[-2]
    for number, index in enumerate(np.ndindex(x.shape[:-2])):
        outer = [slice(n, n + 1) for n in index]
        for first in range(0, height, step):
            yield number * height + first, x[*outer, first : first + step].reshape(-1, columns)


def checked_importance(importance: Any, scheme: str, shape: Shape) -> NDArray | None:
    """As a `Source` has it. In a matrix whose importance is all 0, all columns count alike."""
    if importance is None:
        return None
    if not parse(scheme)[1].weighs:
        raise ValueError(
            f"{scheme} has no search that importance could guide; leave it out, or use a GGUF type "
            "or a scheme with groups of integers"
        )
    values = np.asarray(asarray(importance, device="cpu").astype(np.float64, copy=False))
    if values.shape not in (shape[-1:], (*shape[:-2], shape[-1])):
        each = f", or {(*shape[:-2], shape[-1])} for each matrix" if shape[2:] else ""
        raise ValueError(
            f"the importance has shape {values.shape}, but a weight of shape {shape} needs "
            f"{shape[-1:]}{each}"
        )
    if len(wrong := np.argwhere(~(np.isfinite(values) & (values >= 0)))):
        raise ValueError(
            f"the importance has {values[*wrong[0]]:g} at {wrong[0].tolist()}, but a mean square "
            "is finite and not negative; collect it again"
        )
    if not values.any():
        raise ValueError("the importance is 0 for every column; collect it again, or leave it out")
    peaks = (values := values.reshape(-1, shape[-1])).max(1, keepdims=True)
    return np.where(peaks > 0, values / np.where(peaks > 0, peaks, 1), 1).astype(np.float32)


def fill(scheme: str, tensors: Tensors, shape: Shape, source: Source) -> None:
    """Encodes into tensors that hold zeros."""
    codec = parse(scheme)[1]
    codec.prepare(tensors, shape, source)
    fields = codec.fields(tensors, shape)
    names, written = tuple(fields), tuple(name for name in fields if name not in codec.prepared)
    # An expression learns only the dtypes of the fields that it is to give.
    blanks = {name: zeros((), dtype=fields[name].dtype) for name in written}
    height = math.prod(shape[-2:-1])
    for first, slab in source.slabs():
        rows = rows_of(fields, first, len(slab))
        outs: Any = (None, *(rows[name] for name in written))
        args = slab, *(rows | blanks).values()
        if source.importance is not None:
            args += (source.importance[first // height % len(source.importance)],)
        options: Any = {"step": codec.encode, "names": names, "written": written}
        _write(scheme, shape, first, args, outs, options)
    codec.write_back(fields, tensors, shape)


def refill(scheme: str, tensors: Tensors, shape: Shape, slabs: Slabs) -> None:
    """Encodes over a weight's tensors, changing only what the new values call for."""
    codec = parse(scheme)[1]
    codec.widen(tensors, shape, slabs)
    fields = codec.fields(tensors, shape)
    names, written = tuple(fields), codec.recoded(fields)
    for first, slab in slabs():
        rows = rows_of(fields, first, len(slab))
        args = slab, *rows.values()
        if compute(_is_unchanged, args, codec=codec, names=names):
            continue
        outs: Any = (None, *(rows[name] for name in written))
        options: Any = {"step": codec.recode, "names": names, "written": written}
        _write(scheme, shape, first, args, outs, options)
    codec.write_back(fields, tensors, shape)


def _write(scheme: str, shape: Shape, first: int, args: Any, outs: Any, options: Any) -> None:
    """Encodes the slab that leads `args`, or names a value in it that the scheme cannot hold."""

    def fits(slab: Any) -> bool:
        return bool(compute(_encode, (slab, *args[1:]), outs, **options)[0])

    if fits(args[0]):
        return
    values = np.asarray(args[0].astype("float64"))
    worst = np.argmax(np.abs(values))  # NaN comes first
    if np.isfinite(largest := values.flat[worst]):
        # A scheme with a minimum reaches further in one direction than in the other.
        along = values * np.sign(largest)
        if along.min() < 0 and fits(asarray(np.where(along > 0, values, 0))):
            worst = np.argmin(along)
    raise _unfit(scheme, shape, first * values.shape[1] + int(worst), values.flat[worst])


def _unfit(scheme: str, shape: Shape, place: int, value: float) -> ValueError:
    where = f"the weight has {value:g} at {list(map(int, np.unravel_index(place, shape)))}"
    if np.isfinite(value):
        return ValueError(f"{where}, too large for the scales of {scheme}; use another scheme")
    return ValueError(f"{where}, which {scheme} cannot hold; replace it, as np.nan_to_num does")


@recipe
def _encode(x: Any, *arrays: Any, step: Any, names: Sequence[str], written: Sequence[str]) -> Any:
    """After the fields may come the importance."""
    fields = dict(zip(names, arrays))
    importance = [np.broadcast_to(array, x.shape) for array in arrays[len(names) :]]
    new, finite = step(x.astype(np.float32), fields, *importance)
    return np.isfinite(finite).all(), *(new[name].astype(fields[name].dtype) for name in written)


@recipe
def _is_unchanged(x: Any, *arrays: Any, codec: Codec, names: Sequence[str]) -> Any:
    x = x.astype(np.float32)
    return (codec.unchanged(x, dict(zip(names, arrays))) & np.isfinite(x)).all()
