"""`resize`: tensors in any layout, as PyTorch's `interpolate` does it."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._array.array import Array
from .._array.assignment import asarray
from .._core import ArrayType
from .._dtypes import DType, NDArray, is_floating, size_of
from .._graph import gathers
from .._graph.build import build, check_out
from .._graph.calls import Out, Symbolic, compute, destinations
from .._graph.elementwise import BOOL, add_all, call, constant, where
from .._graph.purity import pure
from .._graph.values import (
    Piece,
    Priority,
    Value,
    argument,
    assembled,
    leader,
    reduce,
    table_of,
    whole,
)
from .._layout import LayoutLike
from .._layout.derived import dense_layout
from .._layout.errors import IntsLike
from .._layout.layout import resolve
from .._program.arrays import array_type
from .._program.program import Builder, Program, View, cached, cached_for_layouts, part
from .._program.replay import replayed
from .._program.run import run
from .._symbols import computed, fixed, minimum
from ._filters import ANTIALIASED, FIXED, check_resample
from ._fits import as_size
from ._formats import Size
from ._levels import working_dtype

_MIDDLE_BYTES = 4 << 20  # of planes that are resized along one axis only
_MOST_UNROLLED = 8  # taps
_INT32 = np.dtype(np.int32)


class _Method(NamedTuple):
    size: Size
    resample: str
    antialias: bool
    align_corners: bool


@pure
@replayed
def resize(
    x: Any,
    size: IntsLike,
    *,
    resample: str = "bilinear",
    antialias: bool = False,
    align_corners: bool = False,
    layout: LayoutLike | None = None,
    out: Out = None,
) -> Array:
    """Resizes the last two axes of a float tensor, as `torch.nn.functional.interpolate` does.

    `resample` is its `mode`: "bilinear", "bicubic", "area" or "nearest"; or "lanczos". The result
    has the layout of `x`, unless `layout` or `out` gives another.

    >>> resize(np.array([[0, 4]], np.float32), (1, 4))
    Array([[0., 1., 3., 4.]], dtype=float32)
    """
    array = asarray(x)
    try:
        check_resample(resample)
        method = _Method(as_size(size, "size"), resample, bool(antialias), bool(align_corners))
        if not is_floating(array.dtype):
            raise TypeError(f"x is {array.dtype}; cast it to a float, or for a frame use to_tensor")
        if array.ndim < 2 or 0 in array.shape[-2:]:
            raise ValueError(f"the last two axes must be a height and a width, not {array.shape}")
        if align_corners and (antialias or resample in ("area", "nearest")):
            raise ValueError("align_corners is for bilinear, bicubic and lanczos without antialias")
    except (ValueError, TypeError) as error:
        raise type(error)(f"resize: {error}") from None
    if isinstance(array, Symbolic):
        return compute(_resized, (array,), out, layout, method=method)
    outs, target = destinations(out, layout)
    (result,) = run(
        cached_for_layouts(_program, array._type, method, target[0] if outs else target),
        [array],
        outs,
    )
    return result if out is None else out  # type: ignore[return-value]


def _program(type: ArrayType, method: _Method, target: Any) -> Program:
    """A few planes at a time go through one temporary."""
    builder, shape = Builder(), (*type.shape[:-2], *method.size)
    source = builder.slot("argument", type)
    if isinstance(target, ArrayType):
        check_out(shape, type.dtype, target)
        result = builder.slot("out", target)
    else:
        layout = (
            dense_layout(type.layout, shape)
            if target is None
            else resolve(target, shape, size_of(type.dtype))
        )
        result = builder.slot("result", array_type(layout, type.dtype))
    middle = minimum(*[a * b for a, b in zip(type.shape[-2:], method.size[::-1])])
    keys = list(_chunks(type, middle * working_dtype(type.dtype).itemsize))
    reused = dict[object, View]()
    for key in keys:
        chunk, resized = (part(v, v.type.layout[key]) if key else v for v in (source, result))
        builder.inline(
            cached(_of_chunk, chunk.type, method, resized.type), [chunk], resized, reused
        )
    for axis in range(max(map(len, keys), default=0)):
        builder.zero_padding(result, axis)
    return builder.finish(result)


def _chunks(type: ArrayType, plane_bytes: int) -> Iterator[tuple[slice, ...]]:
    """Along the leading axes, in whole blocks."""
    steps, nbytes = list[int](), plane_bytes * (type.size // (type.shape[-2] * type.shape[-1]))
    for axis in type.layout._form.axes[:-2]:
        if nbytes > _MIDDLE_BYTES:
            nbytes //= axis.extent
            steps.append(max(_MIDDLE_BYTES // nbytes // axis.block, 1) * axis.block)
            nbytes *= min(steps[-1], axis.extent)
    cuts = (
        [slice(n, n + step) for n in range(0, extent, step)]
        for extent, step in zip(type.shape, steps)
    )
    return itertools.product(*cuts) if type.size else iter(())


def _of_chunk(type: ArrayType, method: _Method, out: ArrayType) -> Program:
    return build([_resized(argument(0, type, Priority.ARRAY), method)], out)


def _resized(x: Value, method: _Method) -> Value:
    """The axis that leaves the smaller temporary goes first."""
    (height, width), (rows, columns), rank = x.shape[-2:], method.size, len(x.shape)
    across, down = (rank - 1, columns), (rank - 2, rows)
    axes = [across, down] if height * columns <= rows * width else [down, across]
    axes = [(axis, resized) for axis, resized in axes if x.shape[axis] != resized]
    real = working_dtype(x.dtype)
    value = x.cast(real) if axes and method.resample != "nearest" else x
    for number, (axis, resized) in enumerate(axes):
        if number:
            layout = dense_layout(leader(x, x.shape), value.shape)
            value = assembled([Piece(value, whole(value.shape))], layout, Priority.ARRAY)
        count, is_masked, *arrays = computed(_tables, value.shape[axis], resized, method, real)
        count, shape = fixed(count), (resized, *[1] * (rank - 1 - axis))
        terms, taps = [], (count,) if count > _MOST_UNROLLED else ()
        for key in [...] if taps else range(count):
            indices, weights, counts = (
                table_of((*taps, *table_shape), dtype, operator.getitem, array, key)
                for array, table_shape, dtype in zip(
                    arrays, ((resized,), shape, shape), (_INT32, real, BOOL)
                )
            )
            term = gathers.at(value, {axis: indices}, axis)
            terms.append(
                _weighted(term, weights, counts if is_masked else None) if count > 1 else term
            )
        value = reduce("add", terms[0], (axis,), False) if taps else add_all(*terms)
    return value.cast(x.dtype)


def _weighted(taps: Value, weights: Value, counts: Value | None) -> Value:
    """An infinity or NaN is left out where its tap does not count. None means that all do."""
    terms = call(np.multiply, taps, weights)
    if counts is None:
        return terms
    is_kept = call(np.logical_or, counts, call(np.isfinite, taps))
    return where(is_kept, terms, constant(terms, 0))


def _tables(*args: Any) -> tuple[Any, ...]:
    """How many taps there are, whether some do not count, and the tables."""
    indices, weights, counts = map(np.ascontiguousarray, _taps(*args))
    return len(indices), not counts.all(), indices, weights, counts


def _taps(
    extent: int, resized: int, method: _Method, real: DType
) -> tuple[NDArray, NDArray, NDArray]:
    """Indices, weights, and whether they count, of shape (taps, resized).

    PyTorch finds them in the working dtype, whose rounding leaves some weight where none is due.
    """
    _, resample, antialias, align_corners = method
    positions, scale = np.arange(resized, dtype=real), real.type(extent) / real.type(resized)
    centres = scale * (positions + 0.5)
    if resample == "nearest":
        nearest = np.floor(
            positions.astype(np.float32) * (np.float32(extent) / np.float32(resized))
        )
        indices, weights = nearest[None], np.ones((1, resized))
    elif resample == "area":
        edges = np.arange(resized + 1) * extent
        indices, weights = _windows(edges[:-1] // resized, -(-edges[1:] // resized))
    elif antialias:
        (reach, kernel), width = ANTIALIASED[resample], max(scale, real.type(1))
        ends = (np.floor(centres + side * reach * width + 0.5).clip(0, extent) for side in (-1, 1))
        indices, weights = _windows(*ends)
        with np.errstate(all="ignore"):
            weights = weights * kernel(abs((indices.astype(real) - centres + 0.5) * (1 / width)))
    else:
        (reach, kernel), centres = FIXED[resample], centres - 0.5
        if align_corners:
            centres = positions * (real.type(extent - 1) / real.type(max(resized - 1, 1)))
        indices = np.floor(centres) + np.arange(1 - reach, 1 + reach)[:, None]
        with np.errstate(all="ignore"):
            weights = kernel(abs(indices - centres))
    weights = (weights / weights.sum(0)).astype(real)
    counts = weights != 0
    if resample in FIXED:
        counts &= ~_is_at_a_root(indices.astype(np.int64), extent, resized, method)
    return indices.clip(0, extent - 1).astype(np.int32), weights, counts


def _is_at_a_root(indices: NDArray, extent: int, resized: int, method: _Method) -> NDArray:
    """Each kernel is 0 at every whole distance but 0. Here distances are exact fractions."""
    positions = np.arange(resized)
    if method.align_corners:
        unit = max(resized - 1, 1)
        distances = indices * unit - positions * (extent - 1)
    else:
        unit = 2 * (max(extent, resized) if method.antialias else resized)
        distances = (2 * indices + 1) * resized - (2 * positions + 1) * extent
    is_root: NDArray = (distances % unit == 0) & (distances != 0)
    return is_root


def _windows(start: NDArray, stop: NDArray) -> tuple[NDArray, NDArray]:
    """A short one repeats its last pixel, with no weight."""
    indices = start + np.arange(int((stop - start).max()))[:, None]
    return np.minimum(indices, stop - 1), indices < stop
