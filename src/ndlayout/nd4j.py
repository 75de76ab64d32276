"""libnd4j's shapeInfo: the int64 words `[rank, *shape, *strides, flags, ews, order]`.

Strides count elements, and there is no offset. These follow libnd4j's source; they have not been
checked against a running ND4J.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from . import _dtypes
from ._layout import Layout, LayoutError
from ._layout.axis import Axis
from ._layout.errors import MAX_BYTES, MAX_RANK, as_ints, as_shape, naming
from ._layout.form import assemble, lowest_offset
from ._layout.layout import Order, wrap

__all__ = ["describe", "from_shape_info", "is_view", "to_shape_info"]

_EMPTY, _UNSIGNED, _VIEW = 1 << 3, 1 << 23, 1 << 25
_TYPES = {
    "bfloat16": 1 << 11,
    "float16": 1 << 12,
    "float32": 1 << 13,
    "float64": 1 << 14,
    "bool": 1 << 19,
    **{f"int{8 << n}": 1 << 15 + n for n in range(4)},
    **{f"uint{8 << n}": 1 << 15 + n | _UNSIGNED for n in range(4)},
}
_REFUSED = {
    1: "sparse",
    2: "compressed",
    4: "ragged",
    5: "CSR",
    6: "CSC",
    7: "COO",
    9: "complex",
    10: "quantized",
    20: "utf8",
    22: "utf16",
    24: "utf32",
}
# "extras", "needs copy" and the "copy offset" bits say nothing about the elements.
_IGNORED = 1 << 21 | (1 << 38) - (1 << 26)


class _ShapeInfo(NamedTuple):
    layout: Layout
    dtype: _dtypes.DType | None  # releases before 1.0.0-beta4 record none
    flags: int
    order: str


def to_shape_info(
    layout: Layout, dtype: _dtypes.DTypeLike, *, view: bool = False
) -> npt.NDArray[np.int64]:
    """The words for a strided layout. `view` sets the flag that says the buffer is shared.

    The data that goes with them starts at `layout.offset` of the first element.

    >>> to_shape_info(Layout("F", (2, 3)), "float32").tolist()
    [2, 2, 3, 1, 2, 8192, 1, 102]
    """
    if not isinstance(layout, Layout):
        raise TypeError(f"to_shape_info takes a Layout, such as x.layout, not {type(layout)}")
    name = _dtypes.resolve(dtype).name
    if name not in _TYPES:
        raise TypeError(f"to_shape_info: {_no_such_dtype(name)}")
    with naming("to_shape_info"):
        strides = Layout(layout, layout.shape, dtype).strides
        if strides is None:
            raise LayoutError(
                f"{layout!r} is blocked, and shapeInfo has only strides; convert the array with "
                ".to('C'), or describe its .physical array"
            )
    order = _order_of(layout)
    flags = _TYPES[name] | (_VIEW if view else 0) | (0 if layout.size else _EMPTY)
    ews = max(layout.element_stride(order) or 0, 0)
    body = [*layout.shape, *strides] if layout.ndim else [0, 1]
    return np.array([layout.ndim, *body, flags, ews, ord(order.lower())], np.int64)


def from_shape_info(
    words: npt.ArrayLike, dtype: _dtypes.DTypeLike | None = None
) -> tuple[Layout, _dtypes.DType]:
    """The layout and dtype. Only the strides are trusted, not `ews`.

    `dtype` is needed for words from before 1.0.0-beta4, whose flags name none. Negative strides
    give the layout the offset that puts its lowest element at 0. An empty array of rank 0, which
    NumPy has no shape for, gets the shape (0,).

    >>> from_shape_info([2, 2, 3, 3, 1, 0, 1, 99], dtype="float64")
    (<Layout ab (C), shape (2, 3)>, dtype('float64'))
    """
    with naming("from_shape_info"):
        layout, actual, flags, _ = _parse(words, None if dtype is None else _dtypes.resolve(dtype))
        if actual is None:
            raise LayoutError(
                f"flags {flags:#x} do not name one dtype, as in words from before 1.0.0-beta4; "
                "pass the buffer's, as in dtype='float32'"
            )
    return layout, actual


def is_view(words: npt.ArrayLike) -> bool:
    """Whether the view flag is set. libnd4j also uses it for a padded buffer."""
    with naming("is_view"):
        return bool(_parse(words).flags & _VIEW)


def describe(words: npt.ArrayLike) -> str:
    """The words as a line of text.

    >>> describe([2, 2, 3, 1, 2, 8192, 1, 102])
    "float32, rank 2, shape (2, 3), strides (1, 2), order 'f', element-wise stride 1"
    """
    with naming("describe"):
        layout, dtype, flags, order = _parse(words)
    ews = layout.element_stride("F" if order == "f" else "C")
    parts = ["no dtype" if dtype is None else str(dtype)]
    parts += [f"rank {layout.ndim}, shape {layout.shape}, strides {layout.strides}"]
    parts += [f"order {order!r}", f"element-wise stride {ews}" if ews else "no element-wise stride"]
    if flags & _VIEW:
        parts.append("view")
    if not layout.size:
        parts.append("empty")
    return ", ".join(parts)


def _order_of(layout: Layout) -> Order:
    """Column-major if its elements or its axes lie that way."""
    axes = [dim.axis for dim in layout._form.physical_axes()]
    reversed_axes = len(axes) > 1 and axes == sorted(axes, reverse=True)
    evenly = layout.element_stride("F") and not layout.element_stride("C")
    return layout.order or ("F" if reversed_axes or evenly else "C")


def _parse(shape_info: npt.ArrayLike, wanted: _dtypes.DType | None = None) -> _ShapeInfo:
    words = as_ints(shape_info, "shapeInfo")  # type: ignore[arg-type]
    rank = words[0] if words else None
    if rank is None or not 0 <= rank <= MAX_RANK:
        raise LayoutError(f"the first word must be a rank from 0 to {MAX_RANK}, not {rank}")
    lengths = [2 * rank + 4] if rank else [4, 6]
    if len(words) not in lengths:
        raise LayoutError(
            f"rank {rank} needs a length of {' or '.join(map(str, lengths))} words, "
            f"but there are {len(words)}"
        )
    flags, _, order = words[-3:]
    if order not in (ord("c"), ord("f")):
        raise LayoutError(f"the order word is {order}; it must be 99 ('c') or 102 ('f')")
    recorded = _dtype_of(flags)
    dtype = recorded if wanted is None else wanted
    if recorded is not None and recorded != dtype:
        raise LayoutError(f"the flags say {recorded}, but dtype= says {wanted}; leave dtype= out")
    if dtype is not None and dtype.name not in _TYPES:
        raise TypeError(f"from_shape_info: {_no_such_dtype(dtype.name)}")

    shape, strides = as_shape(words[1 : 1 + rank]), words[1 + rank : 1 + 2 * rank]
    if flags & _EMPTY and not rank:
        shape, strides = (0,), (1,)
    if flags & _EMPTY and 0 not in shape:
        raise LayoutError(f"the empty flag is set, but shape {shape} has elements")
    layout = Layout.strided(shape, strides, -lowest_offset(shape, strides))
    if dtype is not None and layout.span * dtype.itemsize > MAX_BYTES:
        raise LayoutError(
            f"shape {shape} with strides {strides} is too large: it takes "
            f"{layout.span * dtype.itemsize} bytes of {dtype}, and the limit is 2**63 - 1"
        )
    dense = Layout(chr(order).upper(), shape, dtype)
    layout = dense if dense.strides == strides else _in_order(layout, strides, chr(order))
    return _ShapeInfo(layout, dtype, flags, chr(order))


def _in_order(layout: Layout, strides: tuple[int, ...], order: str) -> Layout:
    """Where strides cannot tell the two orders apart, as a vector's cannot, the order word does."""
    way = 1 if order == "c" else -1
    steps = [abs(step) for extent, step in zip(layout.shape, strides) if extent > 1 and step]
    if steps[::way] != sorted(steps, reverse=True):
        return layout
    axes = map(Axis.strided, layout.shape, strides, range(layout.ndim)[::way])
    return wrap(assemble(layout._form.base, axes))


def _no_such_dtype(name: str) -> str:
    return f"libnd4j has no {name}; use one of {', '.join(_TYPES)}"


def _dtype_of(flags: int) -> _dtypes.DType | None:
    if flags < 0:
        raise LayoutError(f"the flags word is {flags}; it cannot be negative")
    if refused := [name for bit, name in _REFUSED.items() if flags >> bit & 1]:
        raise LayoutError(
            f"flags {flags:#x} mark a {', '.join(refused)} array; only dense numbers have a layout"
        )
    type_bits = flags & ~(_EMPTY | _VIEW | _IGNORED)
    if not type_bits:
        return None
    for name, bits in _TYPES.items():
        if type_bits == bits:
            return _dtypes.resolve(name)
    raise LayoutError(f"flags {flags:#x} do not name exactly one dtype, or have unknown bits set")
