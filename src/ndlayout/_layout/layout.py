"""The public Layout: argument checks and documentation around a normal form."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, SupportsIndex, TypeAlias, cast, final

from .. import _dtypes
from .._caches import memoised
from .._core import hashing
from .._dtypes import DTypeLike
from .._symbols import as_index, is_symbolic
from . import formats, index_maths, state, subarrays, views
from .axis import Offsets
from .errors import (
    IntsLike,
    LayoutError,
    Shape,
    as_axes,
    as_ints,
    as_shape,
    check_order,
    naming,
    normalize_axes,
    normalize_index,
)
from .form import Form, from_strides
from .pattern import MAX_LENGTH, Pattern, build, dense_pattern, pattern_of, spell

Order: TypeAlias = Literal["C", "F"]


class SubarrayLayouts(NamedTuple):
    """What `Layout.subarrays` returns."""

    layout: Layout
    """The layout of the first sub-array."""
    offsets: Offsets
    """The offset of each sub-array, relative to the first."""


@final
class Layout:
    """Where each element of an array lies in memory. Offsets and strides count elements.

    `shape` is always the logical one, whatever order the format gives to memory. `dtype` matters
    only to formats that depend on the item size, such as `ncnn` or `hwc,align=h:64`.

    >>> layout = Layout("nChw16c", (1, 20, 7, 7))
    >>> layout
    <Layout aBcd16b (nChw16c), shape (1, 20, 7, 7)>
    >>> layout.physical_shape, layout.span
    ((1, 2, 7, 7, 16), 1568)
    >>> layout.offset((0, 17, 0, 1))
    801
    >>> layout.index(801), layout.index(799)
    ((0, 17, 0, 1), None)
    """

    __slots__ = (
        "_form",
        "_hash",
        "_identity",
        "_is_symbolic",
        "_name",
        "_orders",
        "_padded",
        "_shape",
        "_size",
        "_strides",
    )
    _form: Form
    _hash: int
    _identity: object
    _is_symbolic: bool
    _name: str | None
    _orders: str | None  # those in which it is contiguous, its own first; None until asked
    _padded: int  # the size with padding
    _shape: Shape
    _size: int
    _strides: tuple[int, ...] | None

    def __new__(cls, format: LayoutLike, shape: IntsLike, dtype: DTypeLike | None = None) -> Layout:
        itemsize = None if dtype is None else _dtypes.size_of(_dtypes.resolve(dtype))
        return resolve(format, as_shape(shape), itemsize)

    @staticmethod
    def strided(shape: IntsLike, strides: IntsLike, offset: SupportsIndex = 0) -> Layout:
        """The layout with these strides, whose first element lies at `offset`.

        >>> Layout.strided((2, 3), (3, -1), offset=2).offsets()
        array([[2, 1, 0],
               [5, 4, 3]])
        """
        with naming("Layout.strided"):
            return strided(as_shape(shape), as_ints(strides, "strides"), as_index(offset))

    # Facts

    @property
    def shape(self) -> tuple[int, ...]:
        """The logical shape."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of logical axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements, without padding."""
        return self._size

    @property
    def span(self) -> int:
        """How many elements of storage it needs, padding and gaps included."""
        return self._form.span

    @property
    def itemsize(self) -> float | None:
        """The item size in bytes that it was made for (0.5 for 4 bits); None if it suits any."""
        return self._form.spacing.itemsize if self._form.spacing else None

    @property
    def strides(self) -> tuple[int, ...] | None:
        """One stride for each axis; None if it is blocked."""
        return self._strides

    @property
    def physical_shape(self) -> tuple[int, ...]:
        """The extents of its axes and blocks in memory order, padding included."""
        return tuple(dim.extent for dim in self._form.physical_axes())

    @property
    def format(self) -> str | None:
        """The positional spelling, whatever the base offset; None for a view that has none.

        >>> Layout("ncnn:pack4", (8, 3, 3), "float16").format
        'Abc4a,align=a:16'
        """
        pattern = pattern_of(self._form)
        return spell(pattern) if pattern else None

    @property
    def order(self) -> Order | None:
        """The order in which it is contiguous, if any. If both hold, its own axis order decides."""
        orders = _orders(self) if self._orders is None else self._orders
        return cast(Order, orders[0]) if orders else None

    @property
    def overlaps_itself(self) -> bool:
        """Whether two indices share an offset, as they do after broadcasting."""
        return not self._form.is_dense and index_maths.overlaps_itself(self._form)

    def is_contiguous(self, order: Order = "C") -> bool:
        """Whether visiting the elements in `order` walks through memory one by one."""
        if self._is_symbolic or order not in ("C", "F"):  # a trace asks no more than it must
            return self.element_stride(order) == 1
        return order in (_orders(self) if self._orders is None else self._orders)

    def element_stride(self, order: Order = "C") -> int | None:
        """The distance between successive elements in `order`; None if it varies.

        >>> Layout("C", (4, 6))[:, ::2].element_stride()
        2
        """
        check_order(order)
        return index_maths.element_stride(self._form, order)

    # Index maths

    def offset(self, index: IntsLike) -> int:
        """The offset of one element. Negative indices count from the end."""
        return index_maths.offset(self._form, normalize_index(index, self._shape))

    def offsets(self) -> Offsets:
        """The offset of every element, as an int64 ndarray of the logical shape."""
        return index_maths.offsets(self._form)

    def index(self, offset: SupportsIndex) -> tuple[int, ...] | None:
        """The index at `offset`; None in padding, in a gap or outside. Of several, any one."""
        return index_maths.index_at(self._form, operator.index(offset))

    def ravel_index(self, index: IntsLike, order: Order = "C") -> int:
        """The place of `index` when the elements are counted in `order`. It is not an offset."""
        check_order(order)
        way = 1 if order == "C" else -1
        return index_maths.ravel(normalize_index(index, self._shape)[::way], self._shape[::way])

    def unravel_index(self, linear: SupportsIndex, order: Order = "C") -> tuple[int, ...]:
        """The inverse of `ravel_index`."""
        check_order(order)
        linear, way = operator.index(linear), 1 if order == "C" else -1
        if not 0 <= linear < self._size:
            raise ValueError(
                f"index {linear} is out of bounds for shape {self._shape} with size {self._size}"
            )
        return index_maths.unravel(linear, self._shape[::way])[::way]

    def normalize_axes(self, axes: IntsLike) -> tuple[int, ...]:
        """Axis numbers made non-negative. One out of range or repeated is an error."""
        return normalize_axes(axes, self.ndim)

    def same_mapping(self, other: Layout) -> bool:
        """Whether both have one shape and give each index the same offset.

        >>> Layout("nhwc", (2, 8, 3, 3)).same_mapping(Layout("nChw8c", (2, 8, 3, 3)))
        True
        """
        if not isinstance(other, Layout):
            raise TypeError(
                f"same_mapping takes a Layout, not {other!r}; use Layout(format, shape)"
            )
        return self is other or index_maths.same_mapping(self._form, other._form)

    def to_c(self, name: str) -> str:
        """A C99 and CUDA header with `NAME_offset`, its inverse `NAME_index`, and constants."""
        from .c_header import c_header

        return c_header(self._form, name, repr(self)[1:-1])

    # Views

    def __getitem__(self, key: Any) -> Layout:
        """The layout of a view, indexed as in NumPy by integers, slices, Ellipsis and None."""
        words = views.words_of(key if isinstance(key, tuple) else (key,))
        return wrap(views.index(self._form, key)) if words is None else _indexed(self._form, *words)

    __iter__ = None  # indexing does not make it a sequence

    @property
    def T(self) -> Layout:
        """The axes reversed."""
        return self.transpose()

    def transpose(self, axes: IntsLike | None = None) -> Layout:
        """The axes in another order; by default reversed."""
        return _viewed(views.transpose, self._form, as_axes(axes, "axes"))

    def moveaxis(self, source: IntsLike, destination: IntsLike) -> Layout:
        """Some axes moved to new places, the others keeping their order."""
        return _viewed(views.moveaxis, self._form, as_axes(source), as_axes(destination))

    def flip(self, axis: IntsLike | None = None) -> Layout:
        """These axes, by default all, running backwards."""
        return _viewed(views.flip, self._form, as_axes(axis))

    def squeeze(self, axis: IntsLike | None = None) -> Layout:
        """Without these unit axes; by default without all of them."""
        return _viewed(views.squeeze, self._form, as_axes(axis))

    def expand_dims(self, axis: IntsLike) -> Layout:
        """With new unit axes at these places of the result."""
        return _viewed(views.expand_dims, self._form, as_axes(axis))

    def broadcast_to(self, shape: IntsLike) -> Layout:
        """Repeated to `shape` by NumPy's rule, with zero strides."""
        shape = as_shape(shape)
        return self if shape == self._shape else _viewed(views.broadcast_to, self._form, shape)

    def reshape(self, shape: IntsLike, order: Order = "C") -> Layout:
        """The same elements in another shape, where one extent may be -1.

        It raises LayoutError unless the blocked axes are untouched and NumPy could view the rest.
        """
        check_order(order)
        return _viewed(_reshape_or_refuse, self._form, as_ints(shape, "a shape"), order)

    def subarrays(self, axes: IntsLike, *, keepdims: bool = False) -> SubarrayLayouts:
        """The first sub-array that spans `axes`, and each one's offset relative to it.

        Sub-arrays are counted in C order of the other axes, which `keepdims` keeps with extent 1.
        The order of `axes` does not matter.

        >>> first, offsets = Layout("C", (2, 3, 4)).subarrays((0, 2))
        >>> first.shape, first.strides, offsets
        ((2, 4), (12, 1), array([0, 4, 8]))
        """
        first, offsets = subarrays.split(self._form, self.normalize_axes(axes), keepdims)
        return SubarrayLayouts(wrap(first), offsets)

    def tile_index(
        self, shape: IntsLike, index: IntsLike, *, axes: IntsLike | None = None
    ) -> tuple[int, ...]:
        """The element at `index` of a small array of `shape` that is broadcast or tiled over this.

        The small array lies along `axes`; by default along the last ones, as in broadcasting.

        >>> Layout("C", (2, 4, 6)).tile_index((1, 3), (1, 2, 5))
        (0, 2)
        """
        return subarrays.Tiling(self._shape, shape, axes).source(index)

    def tile_offsets(
        self, shape: IntsLike, index: IntsLike, *, axes: IntsLike | None = None
    ) -> Offsets:
        """The offsets, in C order, that one element of the small array covers. See `tile_index`.

        >>> Layout("C", (2, 6)).tile_offsets((3,), (2,))
        array([ 2,  5,  8, 11])
        """
        return subarrays.Tiling(self._shape, shape, axes).served(self._form, index)

    # Value semantics

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        may_be_equal = self._hash == other._hash or self._is_symbolic or other._is_symbolic
        return may_be_equal and (self._form == other._form or _identity(self) == _identity(other))

    def __hash__(self) -> int:
        return hash(self._form) if self._is_symbolic else self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_layout, (state.dump(self._form),)

    def __repr__(self) -> str:
        details = [describe(self), f"shape {self._shape}"]
        if self.itemsize:
            details.append(f"itemsize {self.itemsize}")
        if self._size and (first := self.offset([0] * self.ndim)):
            details.append(f"offset {first}")
        return f"<Layout {', '.join(details)}>"

    def _repr_svg_(self) -> str:
        """What a notebook shows: the logical grid beside memory order."""
        from .picture import svg

        return svg(self._form, repr(self)[1:-1], familiar_name(self))


LayoutLike: TypeAlias = str | Layout


@memoised(2048)
def wrap(form: Form, name: str | None = None) -> Layout:
    """Interned, so that arrays that are alike have one type."""
    layout = object.__new__(Layout)
    layout._form, layout._name, layout._identity, layout._orders = form, name, None, None
    shape, padded, digits, _, _ = zip(*form.axes) if form.axes else [()] * 5
    layout._shape, layout._size = shape, (size := math.prod(shape))
    layout._padded = math.prod(padded) if size else 0
    strides = tuple([digit.stride for levels in digits for digit in levels])
    layout._strides = strides if len(strides) == len(shape) else None
    layout._is_symbolic = is_symbolic(form)
    if layout._is_symbolic:
        layout._hash = hashing(True, hash, form)
        return layout
    moves = [s for s, extent in zip(layout._strides or (), shape) if extent > 1 and size]
    layout._hash = hash((shape, form.base, form.span, *moves))
    return layout


def _identity(layout: Layout) -> object:
    layout._identity = layout._identity or layout._form.identity()
    return layout._identity


def _orders(layout: Layout) -> str:
    orders = "".join(
        [order for order in "CF" if index_maths.element_stride(layout._form, order) == 1]
    )
    if len(orders) == 2:
        axes = [dim.axis for dim in layout._form.physical_axes()]
        orders = "FC" if axes != sorted(axes) and axes == sorted(axes, reverse=True) else orders
    if not layout._is_symbolic:
        layout._orders = orders
    return orders


def rebased(view: Layout, grain: int) -> tuple[Layout, int]:
    """The same layout moved down as far as it goes in steps of `grain`, and how far that is."""
    form = view._form
    if not form.base and view._strides is not None:
        return view, 0
    lowest = form.bounds()[0] // grain * grain
    moved = Form(form.base - lowest, form.axes, form.span - lowest, form.spacing)
    return wrap(moved) if lowest else view, lowest


@memoised(1024)
def _indexed(form: Form, *words: Any) -> Layout:
    return wrap(views.index(form, views.key_of(words)))


@memoised(1024)
def _viewed(change: Callable[..., Form], form: Form, *args: Any) -> Layout:
    return wrap(change(form, *args))


def _reshape_or_refuse(form: Form, shape: Shape, order: Order) -> Form:
    target = views.resolve_shape(shape, form.shape)
    if (reshaped := views.reshape(form, target, order)) is None:
        raise LayoutError(
            f"cannot view {wrap(form)!r} as shape {target} in {order} order: that would split or "
            "merge a blocked axis, or merge axes that do not follow on in memory; "
            "reshape a copy instead"
        )
    return reshaped


def resolve(layout: LayoutLike, shape: Shape, itemsize: float | None) -> Layout:
    """The Layout that a `layout` argument stands for, checked against a shape and an item size."""
    if isinstance(layout, str):
        return _named(layout, shape, itemsize)
    if not isinstance(layout, Layout):
        raise TypeError(f"a layout is a format such as 'nhwc', or a Layout, not {layout!r}")
    if layout._shape != shape:
        raise LayoutError(f"{layout!r} does not fit shape {shape}; pass a format instead")
    if itemsize and layout.itemsize not in (None, itemsize):
        raise LayoutError(
            f"{layout!r} is not for {itemsize}-byte items; pass its format instead, or make it "
            "with this dtype"
        )
    return layout


@memoised(1024)
def _named(text: str, shape: Shape, itemsize: float | None) -> Layout:
    try:
        return wrap(build(formats.parse(text, shape, itemsize), shape, itemsize), text)
    except LayoutError:
        with naming(context(text, shape)):
            raise


def context(text: str, shape: Shape) -> str:
    return f"format {text[:MAX_LENGTH]!r} with shape {shape}"


@memoised(1024)
def strided(shape: Shape, strides: tuple[int, ...], offset: int) -> Layout:
    return wrap(from_strides(shape, strides, offset))


@memoised(1024)
def from_pattern(pattern: Pattern, shape: Shape, itemsize: float) -> Layout:
    return wrap(build(pattern, shape, itemsize))


def familiar_name(layout: Layout) -> str | None:
    """The format that it was made from, or else the name that it usually goes by."""
    pattern = pattern_of(layout._form)
    return layout._name or (pattern and (formats.familiar_name(pattern) or spell(pattern))) or None


def layout_name(layout: Layout) -> str:
    plain = layout == Layout("C", layout.shape)
    return "C" if plain else familiar_name(layout) or repr(layout)


def describe(layout: Layout) -> str:
    """Its format with the familiar name, or else what kind of view it is."""
    if spelling := layout.format:
        name = familiar_name(layout)
        return spelling if name == spelling else f"{spelling} ({name})"
    if layout.strides is not None:
        return f"strides {layout.strides}"
    return f"view of {spell(dense_pattern(layout._form)) or 'blocks'}"


def _unpickle_layout(stored: tuple[Any, ...]) -> Layout:
    return wrap(state.restore(stored))


# Pickles name this function, so it lives at a path that no refactoring moves.
_unpickle_layout.__module__ = "ndlayout"
