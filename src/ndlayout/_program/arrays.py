"""Array types, and the ways to make an array: new, or on memory that exists."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, final
from weakref import WeakValueDictionary

import numpy as np

from .. import _core
from .._caches import memoised
from .._core import DEVICE, READ_ONLY, ZEROED, ArrayType, Memory
from .._dtypes import DType, NDArray, bytes_for, is_from_ml_dtypes, is_packed, packing_of, resolve
from .._layout import Layout, LayoutError
from .._layout.axis import Offsets
from .._layout.errors import MAX_BYTES, Shape, check_rank
from .._layout.form import lowest_offset
from .._layout.layout import rebased, strided, wrap
from .._layout.skeleton import Skeleton, joined, split
from .._platform import blank_pages
from .._symbols import fixed, is_symbolic
from . import devices
from .recording import derive, unrecorded

if TYPE_CHECKING:
    from .._array.array import Array as Array
else:
    Array = _core.ArrayBase  # the core makes instances only of its one subclass

Operand: TypeAlias = tuple[Array, int, ArrayType]  # a view of an array, from that byte on

BYTE = np.dtype(np.uint8)
NO_AXES = Layout("C", ())
_CHEAP_TO_ZERO = 1 << 16  # bytes


# Types


def placed(layout: Layout, dtype: DType) -> tuple[int, ArrayType]:
    """At which byte a view's span starts, and its type as an array of its own."""
    return _placed(id(layout), layout, dtype)  # equal layouts can differ in name and alignments


def array_type(layout: Layout, dtype: DType) -> ArrayType:
    return _placed(id(layout), layout, dtype)[1]


def flat_type(length: int, dtype: DType = BYTE) -> ArrayType:
    return array_type(strided((length,), (1,), 0), dtype)


@memoised(2048)
def _placed(identity: int, layout: Layout, dtype: DType) -> tuple[int, ArrayType]:
    moved, lowest = rebased(layout, packing_of(dtype).items)
    if lowest:
        return bytes_for(lowest, dtype), array_type(moved, dtype)
    form, itemsize = layout._form, dtype.itemsize
    if (nbytes := bytes_for(form.span, dtype)) > MAX_BYTES:
        raise LayoutError(
            f"{layout!r} is too large: it takes {nbytes} bytes of {dtype}, and the limit is "
            "2**63 - 1"
        )
    skeleton, sizes = split(form)
    kind = _kind(skeleton, layout._name, dtype)
    first = form.base * itemsize if kind.is_strided else 0
    steps = [in_bytes(axis.digits[0].stride, itemsize) for axis in form.axes]
    words = layout._size, nbytes, first, *form.shape, *steps, *sizes
    if layout._is_symbolic and not is_symbolic(words):  # guards have fixed it
        return 0, ArrayType(kind, words)
    return 0, ArrayType(kind, words, layout)


@final
class Kind:
    """All of an array's type but its sizes. Those are its *words*: its size, its bytes, its first
    element's byte, its shape, its strides in bytes, and what else its form needs.
    """

    def __init__(self, skeleton: Skeleton, name: str | None, dtype: DType) -> None:
        self.skeleton, self.name, self.dtype = skeleton, name, dtype
        plain = [len(axis.weights) == 1 for axis in skeleton.axes]
        self.is_strided = all(plain) and not is_packed(dtype)
        # A view keeps the gap after its last row only where its parent has that.
        movable = sum(1 << n for n, one in enumerate(plain) if one and not skeleton.spacing)
        format = None if is_from_ml_dtypes(dtype) else np.empty(0, dtype).data.format.encode()
        self.facts = dtype, len(plain), movable, self.is_strided, is_packed(dtype), format

    def layout_of(self, words: tuple[int, ...]) -> Layout:
        ndim = len(self.skeleton.axes)
        form = joined(self.skeleton, words[3 : 3 + ndim], words[3 + 2 * ndim :])
        return wrap(form, self.name) if self.name else wrap(form)

    def type_of(self, words: tuple[int, ...]) -> ArrayType:
        return array_type(self.layout_of(words), self.dtype)


def _kind(*key: Any) -> Kind:
    """One for as long as any type has it, since types are compared by identity."""
    return _kinds.get(key) or _kinds.setdefault(key, Kind(*key))


_kinds: WeakValueDictionary[tuple[Any, ...], Kind] = WeakValueDictionary()


def in_bytes(stride: int, itemsize: int) -> int:
    """The stride of an axis that is never stepped along can be anything, even out of range."""
    return stride * itemsize if abs(stride * itemsize) <= MAX_BYTES else 0


@memoised(1024)
def type_of(shape: Shape, byte_strides: tuple[int, ...], dtype: DType) -> ArrayType | None:
    if not dtype.isnative or is_packed(dtype):
        return None
    itemsize = resolve(dtype).itemsize
    check_rank(len(shape))
    if 0 in shape:
        return array_type(Layout("C", shape), dtype)
    if any(stride % itemsize for stride, extent in zip(byte_strides, shape) if extent > 1):
        return None
    strides = tuple([stride // itemsize for stride in byte_strides])
    return array_type(strided(shape, strides, -lowest_offset(shape, strides)), dtype)


# Stands for an argument of any type that is only gathered from, so that one Program serves all.
ANY_MEMORY = ArrayType(Kind(flat_type(1).kind.skeleton, None, BYTE), (1, 1, 0, 1, 1))


# Making arrays


def new(type: ArrayType, flags: int = 0) -> Array:
    """Fresh memory with zeros in its gaps. Unless ZEROED, the caller writes the padding."""
    gaps, packed = _gaps(type), is_packed(type.dtype)
    dense = gaps == () and not type.layout.span % packing_of(type.dtype).items
    if flags & DEVICE:
        devices.gpu(flags)
        return derive(_core.new, type, flags if dense else flags | ZEROED)
    if dense:
        return derive(_core.new, type, flags)
    # A gap may share its byte with a packed element.
    if flags & ZEROED or packed or gaps is None or type.nbytes <= _CHEAP_TO_ZERO:
        return derive(_core.new, type, flags | ZEROED)
    derive(clear_gaps, array := derive(_core.new, type, flags))
    return array


def view(base: Array | Memory, layout: Layout, dtype: DType, readonly: bool = False) -> Array:
    """`layout` counts from the first byte of `base`, which must hold it."""
    return derive(_core.view, base, *placed(layout, dtype), READ_ONLY if readonly else 0)


def borrowing(array: NDArray) -> Array | None:
    """The ndarray's own memory; None for a foreign byte order, packed or split items."""
    type = type_of(array.shape, array.strides, array.dtype)
    return type and derive(_core.view, array, -type.first, type, 0)


def on_ndarray(array: NDArray, start: int, type: ArrayType) -> Array:
    """`start` counts bytes from the ndarray's lowest address."""
    unrecorded(
        lambda array: _core.view(_core.borrow(array), *fixed((start, type)), 0), array
    )  # it must fit
    return derive(_core.view, array, lowest_offset(array.shape, array.strides) + start, type, 0)


def of_number(number: Any, dtype: DType, flags: int = 0) -> Array:
    return derive(_core.scalar, number, array_type(NO_AXES, dtype), flags)


def host_double(array: Array) -> Array:
    """An array of the same type on untouched pages, for questions that NumPy answers unread."""
    pages = blank_pages(max(array._type.nbytes, 1))
    return _core.view(_core.borrow(pages), 0, array._type, 0)


def viewed_like_an_ndarray(array: Array, function: Callable[[NDArray], Array]) -> Array:
    """The view that `function` makes of a strided array's ndarray, which it does not read."""
    if not array._flags & DEVICE:
        return function(array._ndarray())
    result = function((double := host_double(array))._ndarray())
    return _core.view(array, _core.distance(result, double) or 0, result._type, 0)


def from_bytes(data: bytes | Memory, type: ArrayType) -> Array:
    array = _core.new(fixed(type), 0)
    memoryview(array._memory)[:] = data
    return array


# Their memory as ndarrays


def _ndarray_on(
    array: Array, shape: Any, dtype: DType, start: int = 0, steps: Any = None
) -> NDArray:
    """`start` and `steps` count items. NumPy checks that it lies within the span."""
    strides = steps and [in_bytes(step, dtype.itemsize) for step in steps]
    memory: Any = array._memory
    return np.ndarray(shape, dtype, memory, start * dtype.itemsize, strides or None)


def storage(array: Array) -> NDArray:
    """The whole span as flat bytes."""
    return _ndarray_on(array, array._type.nbytes, BYTE)


def span_type(type: ArrayType) -> ArrayType:
    """The whole span as flat elements, or as bytes if it is packed."""
    if type is ANY_MEMORY:
        return type
    return (
        flat_type(type.nbytes) if is_packed(type.dtype) else flat_type(type.layout.span, type.dtype)
    )


def take(array: Array, offsets: Offsets) -> NDArray:
    """The elements at these offsets."""
    if not is_packed(array.dtype):
        return _items(array, offsets, array.dtype)
    bits = packing_of(array.dtype).bits
    first = offsets * bits
    codes = _items(array, first >> 3, BYTE) >> (first & 7)
    if 8 % bits:  # it may go on in the next byte
        codes |= _items(array, first + bits - 1 >> 3, BYTE) << 8 - (first & 7)
    return np.asarray(codes & (1 << bits) - 1, BYTE).view(array.dtype)


def _items(array: Array, places: Offsets, dtype: DType) -> NDArray:
    if array._flags & DEVICE:
        return np.asarray(devices.fetch(array, np.asarray(places), dtype.itemsize)).view(dtype)
    return np.asarray(storage(array).view(dtype).take(places))


def put(array: Array, offsets: Offsets, values: Any) -> None:
    """Sets the elements at these offsets. The values broadcast to them."""
    raw, packing = storage(array), packing_of(array.dtype)
    if not is_packed(array.dtype):
        raw.view(array.dtype)[offsets] = values
        return
    codes, mask = np.empty(offsets.shape, array.dtype), (1 << packing.bits) - 1
    codes[...] = values
    for phase in range(packing.items):  # one at a time, so that no byte is named twice
        chosen, first = offsets % packing.items == phase, phase * packing.bits
        groups = offsets[chosen] // packing.items * packing.nbytes
        fields = (codes[chosen].view(BYTE).astype(np.uint32) & mask) << first
        for byte in packing.bytes_of(phase):
            kept = raw[groups + byte] & ~(mask << first >> 8 * byte) % 256
            raw[groups + byte] = kept | fields >> 8 * byte & 255


# Gaps

_Box = tuple[int, list[int], list[int]]  # start, shape, strides


def clear_gaps(array: Array) -> None:
    """Zeroes what lies between the digits, in memory that holds nothing yet."""
    gaps = _gaps(array._type)
    for start, shape, strides in [(0, [array.layout.span], [1])] if gaps is None else gaps:
        _ndarray_on(array, shape, array.dtype, start, strides).fill(0)


def _gaps(type: ArrayType) -> tuple[_Box, ...] | None:
    """What lies between and after the digits; None if they do not simply nest."""
    form = type.layout._form
    if form.span == type.size or form.span == math.prod([axis.padded for axis in form.axes]):
        return None if is_packed(type.dtype) and form.bounds()[0] else ()
    if form.base or any(a.start or a.step != 1 or a.padded % a.block for a in form.axes):
        return None
    dims = sorted((dim.stride, dim.extent) for dim in form.physical_axes() if dim.extent > 1)
    boxes, run = [], 1
    for number, (stride, extent) in enumerate([*dims, (form.span, 1)]):
        if stride < run:
            return None
        if stride > run:
            outer = dims[number:][::-1]
            boxes.append((run, [*(e for _, e in outer), stride - run], [*(s for s, _ in outer), 1]))
        run = stride * extent
    return tuple(boxes)
