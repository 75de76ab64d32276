"""oneDNN's memory descriptors, to and from Layout."""

import contextlib
import math
from collections.abc import Sequence
from ctypes import POINTER, byref, c_int, c_int64, c_void_p
from functools import cache
from typing import Any, final

from .. import _dtypes
from .._dtypes import DType, DTypeLike
from .._layout import Layout, LayoutError
from .._layout.axis import Axis, Digit
from .._layout.errors import Shape
from .._layout.form import assemble
from .._layout.layout import wrap
from .._layout.pattern import TagEntry, dense_pattern, spell
from ._library import Handle, OneDNNError, call, library

_MAX_RANK = 12
_Dims = c_int64 * _MAX_RANK
_ANY_TAG, _BLOCKED_KIND = 1, 2
_MORE_THAN_ALL_TAGS = 1500
_NDIMS, _DIMS, _DATA_TYPE, _OFFSET, _PADDED_DIMS, _PADDED_OFFSETS = range(256, 262)
_FORMAT_KIND, _BLOCK_COUNT, _BLOCK_SIZES, _BLOCK_AXES = range(262, 266)
_STRIDES = 14
_DATA_TYPES = {
    "float16": 1,
    "bfloat16": 2,
    "float32": 3,
    "int32": 4,
    "int8": 5,
    "uint8": 6,
    "float64": 7,
    "float8_e5m2": 9,
    "float8_e4m3fn": 10,
}
_DTYPE_NAMES = {number: name for name, number in _DATA_TYPES.items()}


@final
class MemoryDesc(Handle):
    """Owns a `dnnl_memory_desc_t`, and passes for one in ctypes. `to_memory_desc` makes one."""

    __module__ = "ndlayout.onednn"

    @property
    def address(self) -> int:
        """The handle as an integer. It is valid while this object lives."""
        return self._as_parameter_.value or 0

    @property
    def nbytes(self) -> int:
        """The size of the buffer that it describes."""
        return int(library().dnnl_memory_desc_get_size(self))


def to_memory_desc(layout: Layout, dtype: DTypeLike) -> MemoryDesc:
    """The descriptor of a layout that has strides, or a tag whose blocks come last."""
    if not isinstance(layout, Layout):
        raise TypeError(f"to_memory_desc takes a Layout, not {layout!r}; use Layout(format, shape)")
    form, shape, resolved = layout._form, layout.shape, _dtypes.resolve(dtype)
    if not 1 <= layout.ndim <= _MAX_RANK:
        raise LayoutError(f"oneDNN describes 1 to {_MAX_RANK} axes, not shape {shape}")
    if layout.strides is not None:
        if form.base or min(layout.strides) < 0:
            raise LayoutError(f"oneDNN has no negative strides or offsets, which {layout!r} has")
        return _describe("strides", shape, resolved, dims(layout.strides))
    if layout.format is None:
        raise LayoutError(f"oneDNN cannot describe the view {layout!r}; make a copy")
    pattern, descriptor = dense_pattern(form), None
    if tag := _tags(layout.ndim).get(pattern.entries):
        descriptor = _describe("tag", shape, resolved, tag)
    elif hasattr(library(), "dnnl_memory_desc_create_with_string_tag"):  # in no public header
        with contextlib.suppress(OneDNNError):
            descriptor = _describe("string_tag", shape, resolved, str(spell(pattern)).encode())
    if descriptor is None or not _agree(from_memory_desc(descriptor)[0], layout):
        raise LayoutError(f"oneDNN cannot describe {layout!r}; convert it to a plain tag's layout")
    return descriptor


def from_memory_desc(descriptor: MemoryDesc | int | c_void_p) -> tuple[Layout, DType]:
    """The layout and dtype of a descriptor, or of a `dnnl_memory_desc_t` of the library in use."""
    handle = c_void_p(descriptor) if type(descriptor) is int else descriptor
    if not isinstance(handle, MemoryDesc | c_void_p):
        raise TypeError(f"from_memory_desc takes a descriptor or its address, not {descriptor!r}")
    ndim, data_type = _query(handle, _NDIMS), _query(handle, _DATA_TYPE)
    if not ndim or _query(handle, _FORMAT_KIND) != _BLOCKED_KIND:
        raise LayoutError("the descriptor is empty, opaque or of format 'any', so it has no layout")
    if data_type not in _DTYPE_NAMES:
        raise TypeError(f"oneDNN's data type {data_type} is not one of {', '.join(_DATA_TYPES)}")
    shape, padded, strides, skipped = (
        _query_dims(handle, what, ndim) for what in (_DIMS, _PADDED_DIMS, _STRIDES, _PADDED_OFFSETS)
    )
    if any(skipped) or min(*shape, *strides) < 0:
        raise LayoutError("the descriptor has padded offsets, or sizes left until run time")
    count = _query(handle, _BLOCK_COUNT)
    blocks = list(zip(*(_query_dims(handle, w, count) for w in (_BLOCK_AXES, _BLOCK_SIZES))))
    axes = _axes(shape, padded, strides, blocks)
    form = assemble(_query(handle, _OFFSET, c_int64), axes)
    return wrap(form), _dtypes.resolve(_DTYPE_NAMES[data_type])


def any_layout(shape: Shape, dtype: DType) -> MemoryDesc:
    """It leaves the choice to the primitive."""
    return _describe("tag", shape, dtype, _ANY_TAG)


def dims(values: Sequence[int]) -> Any:
    return _Dims(*values)


def _agree(theirs: Layout, ours: Layout) -> bool:
    """oneDNN writes its padding, which must not be what a slice has left to its neighbours."""
    return theirs.same_mapping(ours) and theirs._padded <= ours._padded


def _axes(
    shape: Shape, padded: Shape, strides: Shape, blocks: Sequence[tuple[int, ...]]
) -> list[Axis]:
    """`blocks` are (axis, size), slowest first."""
    weights, digits, run = [1] * len(shape), [list[Digit]() for _ in shape], 1
    for position, (axis, size) in reversed(list(enumerate(blocks, len(shape)))):
        digits[axis].insert(0, Digit(weights[axis], run, position))
        weights[axis] *= size
        run *= size
    # An outer digit with one value has the stride of the digit just outside it.
    order = sorted(range(len(shape)), key=lambda n: (-strides[n], padded[n] == weights[n]))
    return [
        Axis(shape[n], padded[n], (Digit(weights[n], strides[n], order.index(n)), *digits[n]))
        for n in range(len(shape))
    ]


def _describe(by: str, shape: Shape, dtype: DType, how: Any) -> MemoryDesc:
    name = _dtypes.name_of(dtype)
    if name not in _DATA_TYPES:
        raise TypeError(f"oneDNN has no {name}; use one of {', '.join(_DATA_TYPES)}")
    maker = f"memory_desc_create_with_{by}"
    return MemoryDesc("memory_desc", maker, len(shape), dims(shape), _DATA_TYPES[name], how)


@cache
def _tags(ndim: int) -> dict[tuple[TagEntry, ...], int]:
    """The numbers of the tags differ between versions, so the library is asked what each means."""
    # With these extents every outer digit has several values, whatever the blocks.
    extent = min(1024, math.floor(2 ** (56 / ndim)))
    tags: dict[tuple[TagEntry, ...], int] = {}
    for tag in range(_ANY_TAG + 1, _MORE_THAN_ALL_TAGS):
        try:
            descriptor = _describe("tag", (extent,) * ndim, _dtypes.resolve("int8"), tag)
        except OneDNNError:  # it is for another rank
            continue
        tags.setdefault(dense_pattern(from_memory_desc(descriptor)[0]._form).entries, tag)
    return tags


def _query(handle: Any, what: int, kind: Any = c_int) -> int:
    result = kind()
    call("memory_desc_query", handle, what, byref(result))
    return int(result.value)


def _query_dims(handle: Any, what: int, count: int) -> tuple[int, ...]:
    result = POINTER(_Dims)()
    call("memory_desc_query", handle, what, byref(result))
    return tuple(result.contents[:count])
