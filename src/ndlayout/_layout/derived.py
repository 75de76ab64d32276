"""The layouts that new arrays inherit from existing ones."""

from collections.abc import Iterable, Sequence

from .._caches import memoised
from .axis import Axis
from .errors import Shape
from .form import Form, Gap, Spacing, assemble, lowest_offset
from .layout import Layout, from_pattern, strided, wrap
from .pattern import dense_pattern, pattern_of
from .views import narrow


def copy_layout(layout: Layout, itemsize: float) -> Layout:
    """The layout of a copy or cast: the same format, or else the same order and blocks, dense."""
    return _copy_layout(layout._form, itemsize, layout._name)


@memoised(1024)
def _copy_layout(form: Form, itemsize: float, name: str | None) -> Layout:
    pattern = pattern_of(form) or dense_pattern(form)
    if form.spacing and form.spacing.itemsize != itemsize:
        # An alignment holds for any item size. A fixed stride was chosen for the old one.
        pattern = pattern._replace(gaps=tuple(map(_alignment, pattern.gaps)), sized=False)
    copy = from_pattern(pattern, form.shape, itemsize)
    # `save` keeps an order of axes only if it was asked for by name.
    return (
        wrap(form, name)
        if name and copy._form == form and copy.strides and not copy.is_contiguous("C")
        else copy
    )


def _alignment(gap: Gap | None) -> Gap | None:
    return gap if gap and gap.option == "align" else None


def leading(layouts: Iterable[Layout], shape: Shape) -> Layout | None:
    """The operand that a result follows: the first that has this shape, and is not broadcast."""
    for layout in layouts:
        if layout._shape == shape and not layout._form.is_broadcast:
            return layout
    return None


@memoised(1024)
def dense_layout(layout: Layout, shape: Shape | None = None) -> Layout:
    """The digit order and blocks of `layout` without gaps, for its shape or another of its rank."""
    shape = layout._shape if shape is None else shape
    if shape == layout._shape and layout._form.is_dense:
        return wrap(layout._form)  # without the name
    return from_pattern(dense_pattern(layout._form), shape, 1)


def reduced_layout(layout: Layout, axes: Sequence[int]) -> Layout:
    """For a reduction's intermediate results: no blocks, and the axes as they vary in `layout`."""
    shape = [1 if number in axes else extent for number, extent in enumerate(layout.shape)]
    strides, run = [0] * len(shape), 1
    for axis in dict.fromkeys(dim.axis for dim in reversed(layout._form.physical_axes())):
        strides[axis], run = run, run * shape[axis]
    return strided(tuple(shape), tuple(strides), 0)


def padding_of(layout: Layout, axis: int) -> Layout | None:
    """The padding that an axis owns, as the elements of a view; None if it has none."""
    form = layout._form
    along = form.axes[axis]
    if along.padded == along.extent:
        return None
    axes = (*form.axes[:axis], along._replace(extent=along.padded), *form.axes[axis + 1 :])
    return wrap(narrow(form._replace(axes=axes), axis, slice(along.extent, None)))


def paddings(layout: Layout) -> list[Layout]:
    """Views whose elements are all of the padding."""
    form = layout._form
    whole = form._replace(axes=tuple([Axis(a.padded, *a[1:]) for a in form.axes]))
    return [
        wrap(narrow(whole, number, slice(axis.extent, None)))
        for number, axis in enumerate(form.axes)
        if axis.padded > axis.extent
    ]


def with_strides(layout: Layout, strides: Sequence[int], itemsize: int) -> Layout:
    """`layout` with other strides for its physical axes. A row pitch becomes a `stride=` option."""
    axes = [
        axis._replace(digits=tuple(d._replace(stride=strides[d.position]) for d in axis.digits))
        for axis in layout._form.axes
    ]
    form = assemble(-lowest_offset(layout.physical_shape, strides), axes)
    gaps: list[Gap | None] = [None] * len(axes)
    run = 1
    for dim in reversed(form.physical_axes()):
        if dim.extent > 1 and dim.stride != run:
            gaps[dim.axis], run = Gap("stride", dim.stride * itemsize), dim.stride
        run *= dim.extent
    pitched = form._replace(spacing=Spacing(itemsize, tuple(gaps)))
    return wrap(pitched if any(gaps) and pattern_of(pitched) else form)
