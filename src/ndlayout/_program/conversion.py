"""Copies: the Programs of one pass that loads, and perhaps casts."""

from .. import _core
from .._core import DEVICE, SCALAR, ArrayType
from .._dtypes import DType, NDArray, is_packed, resolve, size_of
from .._expr import Expr, Op, load
from .._layout import Layout
from .._layout.derived import copy_layout, dense_layout
from . import devices, explain
from .arrays import BYTE, Array, array_type, borrowing, from_bytes, view
from .program import Builder, Pass, Program, Role, cached
from .recording import derive, spoil
from .run import run


def converted(source: Array, layout: Layout, dtype: DType, flags: int = 0) -> Array:
    """A new array, to which `source` broadcasts."""
    program = cached(_conversion, "result", array_type(layout, dtype), flags, source._type)
    return run(program, (source,))[0]


def copy_into(destination: Array, source: Array) -> None:
    run(cached(_conversion, "out", destination._type, 0, source._type), (source,), (destination,))


def duplicate(source: Array) -> Array:
    """A copy of the bytes as they lie, or of the elements if those are far fewer."""
    if source._flags & DEVICE or source.layout.span > 2 * source.layout._padded:
        return converted(source, dense_layout(source.layout), source.dtype)
    return from_bytes(source._memory, source._type)


def without_junk(array: Array) -> Array:
    """Memory that the values alone decide. A broadcast axis is not spelled out."""
    once = [
        slice(None if any(digit.stride for digit in axis.digits) else 1)
        for axis in array.layout._form.axes
    ]
    array = array[(*once, ...)]
    layout = array.layout
    if layout.span == layout.size and not layout.overlaps_itself:
        return array
    return converted(array, dense_layout(layout), array.dtype)


def moved(source: Array, place: int) -> Array:
    """The array itself if it is there, and otherwise a copy with the layout that `copy` gives."""
    if source._flags & DEVICE == place:
        return source
    layout = copy_layout(source.layout, size_of(source.dtype))
    if layout != source.layout:  # its span has what is not its own
        source = converted(source, layout, source.dtype, source._flags & SCALAR)
    explain.remark(f"copy: from {devices.name_of(source._flags)} to {devices.name_of(place)}")
    return derive(devices.transferred, source, place)


def values(source: Array) -> NDArray:
    """A view; or if it is blocked a snapshot in C order, read-only because writes would be lost.

    During a recording it is in a box, to be handed to NumPy by `tail_call`.
    """
    if not source._type.strided:
        explain.remark("copy: NumPy cannot view a blocked or packed array, so it gets a snapshot")
        return snapshot(source, readonly=True)
    return derive(_core.ndarray, source, 0, source._type)


def read(source: Array) -> NDArray:
    """`values`, for Python to look at."""
    spoil()
    return values(source)


def snapshot(source: Array, readonly: bool = False) -> NDArray:
    """A copy of the values in C order."""
    plain, dtype = Layout("C", source.shape), source.dtype
    if is_packed(dtype):  # an ndarray has the same bits at the bottom of a byte
        return view(_recoded(source, plain, BYTE), plain, BYTE, readonly)._ndarray().view(dtype)
    return values(view(converted(source, plain, dtype), plain, dtype, readonly))


def packed(array: NDArray) -> Array:
    """A copy of an ndarray whose dtype an Array packs."""
    bytewise = borrowing(array.view(BYTE))
    assert bytewise is not None
    return _recoded(bytewise, dense_layout(bytewise.layout), resolve(array.dtype))


def _recoded(source: Array, layout: Layout, dtype: DType) -> Array:
    return run(cached(_bit_cast, array_type(layout, dtype), source._type), (source,))[0]


def _bit_cast(to: ArrayType, source: ArrayType) -> Program:
    builder = Builder()
    views = builder.slot("result", to), builder.slot("argument", source)
    builder.passes.append(Pass((Expr(Op.VIEW, to.dtype, load(0, source.dtype)),), views))
    return builder.finish(views[0])


def _conversion(role: Role, to: ArrayType, value: int, source: ArrayType) -> Program:
    builder = Builder()
    destination = builder.slot(role, to, value)
    builder.copy(destination, builder.slot("argument", source))
    return builder.finish(destination)
