"""ncnn's Mats as Arrays, and new Mats. Its binding cannot show the memory of a packed one."""

import sys
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._core import READ_ONLY, ArrayType, borrow, owned_by, view
from .._dtypes import DType, size_of
from .._layout import Layout, LayoutError
from .._layout.errors import Shape
from .._program import arrays, explain
from .._program.arrays import Array

_DEFAULT_DTYPES: dict[int, DType] = {1: np.dtype(np.int8), 4: np.dtype(np.float32)}
_LARGEST_EXTENT = 2**31 - 1


class Holder(NamedTuple):
    """Keeps a Mat's storage alive, and remembers what the Mat was."""

    layout: Layout
    batched: bool
    owners: tuple[object, ...]


def itemsize(mat: Any) -> int:
    return int(mat.elemsize // mat.elempack) if mat.elempack else 0


def share(mat: Any, dtype: DType | None, copy: bool | None = None) -> Array:
    """Nothing keeps a borrowed storage alive, so that is copied. A write would then be lost."""
    if mat.empty():
        return arrays.new(arrays.flat_type(0, dtype or _DEFAULT_DTYPES[4]))
    dims, elemsize, pack, count = mat.dims, mat.elemsize, mat.elempack, getattr(mat, "n", 1)
    dtype = _named_dtype(elemsize // max(pack, 1), dtype)

    # A second header on the same storage counts as an owner. Unpacked, it shows its address.
    alias = sys.modules["ncnn"].Mat(mat)
    alias.dims = alias.elemsize = alias.elempack = 1
    batch_bytes = 0
    if count > 1:
        alias.elemsize = elemsize  # a batch's step counts in it
        first, second = alias.batch(0), alias.batch(1)
        first.elemsize = second.elemsize = 1
        address = borrow(first).address
        batch_bytes = borrow(second).address - address
    else:
        address = borrow(alias).address

    header = dims, mat.w, mat.h, mat.d, mat.c, pack, mat.cstep * elemsize, count, batch_bytes
    owns = mat.refcount is not None
    type = _type(*header, dtype, owns)
    # A Mat does not hold its pool.
    holder = Holder(type.layout, count > 1, (alias, mat, mat.allocator))
    memory = owned_by(holder, address, type.nbytes)
    if owns:
        return view(memory, 0, type, 0)
    if copy is not None and not copy:
        raise BufferError(
            "the Mat does not own its memory, so it needs a copy, but copy=False; pass the ndarray "
            "or the whole Mat that it lies in, and index the result"
        )
    explain.remark("copy: the Mat does not own its memory")
    snapshot = arrays.from_bytes(view(memory, 0, type, 0)._memory, type)
    memory = owned_by(holder._replace(owners=(snapshot,)), snapshot._address, type.nbytes)
    return view(memory, 0, type, READ_ONLY)


def new(shape: Shape, dtype: DType, elempack: int, batched: bool) -> tuple[Any, Array]:
    """A Mat that owns its storage, with zeros in its gaps, and an Array of `shape` on it."""
    import ncnn

    count, packed, *rest = shape if batched else (1, *shape)
    if max(shape) > _LARGEST_EXTENT:
        raise LayoutError(f"shape {shape} is too large: a Mat's extents are 32-bit")
    mat = ncnn.Mat()
    sizes = {"elemsize": dtype.itemsize * elempack, "elempack": elempack}
    mat.create(
        (*reversed(rest), packed // elempack), **sizes, **({"n": count} if count > 1 else {})
    )
    if mat.empty():
        raise MemoryError(f"ncnn could not allocate a Mat of shape {shape}")
    array = share(mat, dtype)
    arrays.clear_gaps(array)
    return mat, array[None] if batched and count == 1 else array


def _named_dtype(size: int, dtype: DType | None) -> DType:
    if dtype is None:
        if size not in _DEFAULT_DTYPES:
            raise TypeError(
                f"a Mat has no dtype, and its {size}-byte items could be of several; "
                "name it, as in nl.ncnn.from_mat(mat, 'float16') or 'bfloat16'"
            )
        return _DEFAULT_DTYPES[size]
    if size_of(dtype) != size:
        raise TypeError(
            f"the Mat has {size}-byte items, so they are not {dtype}; name the dtype that it "
            "holds, and cast afterwards with .to(dtype=...)"
        )
    return dtype


@lru_cache(maxsize=1024)
def _type(
    dims: int,
    w: int,
    h: int,
    d: int,
    c: int,
    pack: int,
    channel_bytes: int,
    count: int,
    batch_bytes: int,
    dtype: DType,
    owns: bool,
) -> ArrayType:
    """With the steps that the Mat really has. It is an `ncnn` format if they are the usual ones."""
    if not 1 <= dims <= 4:
        raise LayoutError(f"a Mat has 1 to 4 dims, but this one says {dims}")
    packed, *rest = [(w,), (h, w), (c, h, w), (c, d, h, w)][dims - 1]
    batch, packed_letter = ((count,), "b") if count > 1 else ((), "a")
    shape = (*batch, packed * pack, *rest)
    tag = "abcde"[: len(shape)] + (f"{pack}{packed_letter}" if pack > 1 else "")
    channel_stride = f",stride={packed_letter}:{channel_bytes}" if dims > 2 else ""
    batch_stride = f",stride=a:{batch_bytes}" if batch else ""
    actual = Layout(tag + channel_stride + batch_stride, shape, dtype)

    if not pack & (pack - 1):
        plain, packing = ("ncnn:batch", ",pack=") if batch else ("ncnn", ":pack")
        usual = Layout(plain if pack == 1 else f"{plain}{packing}{pack}", shape, dtype)
        # A Mat over an ndarray claims the gap after its last element, but does not have it.
        if usual.same_mapping(actual) and (owns or usual.span <= actual.span):
            return arrays.array_type(usual, dtype)
    return arrays.array_type(Layout(tag, shape) if actual.span == actual.size else actual, dtype)
