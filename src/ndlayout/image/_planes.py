"""Where a frame's components lie: in separate planes, in one allocation, or in one array."""

from .._caches import memoised
from .._core import ArrayType
from .._dtypes import DType, NDArray
from .._layout import Layout
from .._layout.errors import Shape
from .._layout.layout import strided
from ._formats import FORMATS, ORDERS, Colours, Size, check_dtype
from ._pixels import MOST_CHANNELS, Planes, Strided, grids_of

View = tuple[Layout, DType, int]  # of some memory, and the bytes in that


def _strided(memory: int, view: View) -> Strided:
    layout, dtype, nbytes = view
    strides = tuple([stride * dtype.itemsize for stride in layout.strides or ()])
    return Strided(memory, layout.shape, strides, layout._form.base * dtype.itemsize, nbytes)


def _with_axis(array: Strided, axis: int) -> Strided:
    shape, strides = list(array.shape), list(array.strides)
    shape.insert(axis, 1)
    strides.insert(axis, 0)
    return array._replace(shape=tuple(shape), strides=tuple(strides))


# Separate planes


@memoised(256)
def of_planes(colours: Colours, views: tuple[View, ...], size: Size | None) -> Planes:
    pixel, groups, planes = colours.pixel, colours.format.groups, []
    if len(views) != len(groups):
        raise ValueError(
            f"{pixel} has the planes ({', '.join(group.items for group in groups)}), but "
            f"{len(views)} were given; for one allocation, use Frame.from_buffer"
        )
    for number, (group, view) in enumerate(zip(groups, views)):
        check_dtype(pixel, view[1])
        array, items = _strided(number, view), len(group.items)
        shape, last = array.shape, array.shape[2] if len(array.shape) == 3 else 1
        flat = last < items and not size and not colours.format.is_yuv
        if len(shape) not in (2, 3) or not last or items % last or flat or 0 in shape:
            per_column = items // (group.items.count("y") or 1)
            form = "(rows, columns)" if per_column == 1 else f"(rows, columns, {per_column})"
            raise ValueError(
                f"the {group.items} plane of {pixel} needs the shape {form}, not {shape}"
            )
        visible = size = size or (shape[0], (shape[1] * last << group.across) // items)
        rows, length = group.extents(visible)
        if shape[0] < rows or shape[1] * last < length or not length:
            raise ValueError(
                f"{size[0]}x{size[1]} pixels of {pixel} need a {group.items} plane of {rows} rows "
                f"of {length or items} items, but its shape is {shape}; size= says what is visible"
            )
        planes.append(_with_axis(array if len(shape) == 3 else _with_axis(array, 2), 0))
        if group.down and planes[-1].shape[1] >= planes[0].shape[1] > rows + 1:
            raise ValueError(
                f"the {group.items} plane of {pixel} has half as many rows as the y plane, but the "
                f"shapes are {shape} and {views[0][0].shape}; check the format and their order"
            )
    assert size
    return Planes(colours, views[0][1], 1, size, grids_of(pixel, planes))


@memoised(256)
def in_buffer(
    pixel: str, dtype: DType, size: Size, nbytes: int, pitch: int | None, rows: int | None
) -> list[Layout]:
    groups, itemsize, start, layouts = FORMATS[pixel].groups, dtype.itemsize, 0, []
    # Spare bytes could lie between rows or between planes, unless those places are given.
    unknown = ["pitch="] if pitch is None else []
    unknown += ["rows="] if rows is None and len(groups) > 1 else []
    least = groups[0].extents(size)[1] * itemsize
    if pitch is not None and (pitch < least or pitch % itemsize):
        multiple = f" and a multiple of {itemsize}" if itemsize > 1 else ""
        raise ValueError(
            f"a row of {size[1]} {pixel} pixels takes {least} bytes, so pitch must be at least that"
            f"{multiple}, not {pitch}"
        )
    if (rows := size[0] if rows is None else rows) < size[0]:
        raise ValueError(f"rows must be at least the height, {size[0]}, not {rows}")
    columns = size[1] if pitch is None else pitch // itemsize
    for number, group in enumerate(groups):
        height, step = group.extents((rows, columns))
        step = columns if pitch and not number else step
        layouts.append(strided(shape := group.extents(size), (step, 1), start))
        needed = (start + (shape[0] - 1) * step + shape[1]) * itemsize
        start += height * step
    described = (
        f"{size[0]}x{size[1]} pixels of {pixel}, in {rows} rows with a pitch of {pitch or least},"
    )
    if nbytes < needed:
        raise ValueError(f"{described} take {needed} bytes, but the buffer has {nbytes}")
    if unknown and nbytes > start * itemsize:
        raise ValueError(
            f"{described} take {start * itemsize} bytes, but the buffer has {nbytes}; say how its "
            f"first plane is laid out with {' and '.join(unknown)}"
        )
    return layouts


# One array


@memoised(256)
def of_type(type: ArrayType, colours: Colours) -> Planes:
    return of_array((type.layout, type.dtype, type.nbytes), colours)


def of_array(view: View, colours: Colours) -> Planes:
    return of_strided(_strided(0, view), view[1], colours)


def of_ndarray(pixels: NDArray, colours: Colours) -> Planes:
    """It is contiguous."""
    return of_strided(
        Strided(0, pixels.shape, pixels.strides, 0, pixels.nbytes), pixels.dtype, colours
    )


def of_strided(array: Strided, dtype: DType, colours: Colours) -> Planes:
    check_dtype(pixel := colours.pixel, dtype)
    planes = _stacked(array, pixel) if colours.format.groups[1:] else [_interleaved(array, pixel)]
    count, height, width, _ = planes[0].shape
    if not (height and width):
        raise ValueError(f"the frame is empty: its shape is {array.shape}")
    return Planes(colours, dtype, count, (height, width), grids_of(pixel, planes))


def _interleaved(array: Strided, pixel: str) -> Strided:
    shape, channels = array.shape, FORMATS[pixel].items_per_pixel
    if channels == 1 and (len(shape) == 2 or (len(shape) == 3 and shape[-1] > MOST_CHANNELS)):
        array = _with_axis(array, len(shape))
    if len(array.shape) in (3, 4) and array.shape[-1] == channels:
        if channels == 2 and shape[-2] % 2:
            raise ValueError(f"{pixel} stores pairs of pixels, but shape {shape} has an odd width")
        return array if len(array.shape) == 4 else _with_axis(array, 0)

    problem = (
        f"pixel={pixel!r} needs shape (H, W, {channels}) or (N, H, W, {channels}), not {shape}"
    )
    if len(shape) in (3, 4) and shape[-1] in (1, 3, 4):
        fitting = " or ".join(repr(name) for name, n in ORDERS.items() if n == shape[-1])
        raise ValueError(f"{problem}: it has {shape[-1]} channels, as pixel={fitting} has")
    if len(shape) in (3, 4) and shape[-3] == channels:
        raise ValueError(
            f"{problem}: that looks planar, with its channels first, and a frame is interleaved; "
            "pass np.moveaxis(frame, -3, -1), which copies nothing"
        )
    if len(shape) == 2:
        raise ValueError(f"{problem}: it has no channels, as 'gray', 'nv12' and 'i420' have none")
    raise ValueError(f"{problem}: check the number of channels")


def _stacked(array: Strided, pixel: str) -> list[Strided]:
    """H rows of Y, and then rows of the same length that hold U and V."""
    shape, (_, *chroma) = array.shape, FORMATS[pixel].groups
    if not chroma[0].across or len(chroma) > 2:  # three planes would pass for a batch of three
        raise ValueError(
            f"one array does not say where the planes of {pixel} lie; pass "
            f"nl.image.Frame({pixel!r}, planes), or use Frame.from_buffer"
        )
    parts = 2 + chroma[0].down
    rule = "H * 3 / 2" if parts == 3 else "H * 2"
    if len(shape) > 2 and shape[-1] == 1:
        array = array._replace(shape=shape[:-1], strides=array.strides[:-1])
    if len(array.shape) not in (2, 3) or (
        len(array.shape) == 3 and array.shape[-1] <= MOST_CHANNELS
    ):
        raise ValueError(
            f"pixel={pixel!r} needs shape ({rule}, W) or (N, {rule}, W), with no axis for "
            f"channels, not {shape}"
        )
    array = _with_axis(array if len(array.shape) == 3 else _with_axis(array, 0), 3)
    (count, rows, width, _), (image_step, pitch, step, _) = array.shape, array.strides
    if rows % parts or width % 2:
        fault = f"the odd width {width}" if width % 2 else f"{rows} rows, no multiple of {parts}"
        raise ValueError(
            f"pixel={pixel!r} needs an even height and width, in {rule} rows, but shape {shape} "
            f"has {fault}; Frame.from_buffer takes any size"
        )
    if pitch < 0:
        raise ValueError(
            f"the rows of this {pixel} frame are reversed, which puts U and V where Y belongs; "
            "pass the frame as it lies, with rotate=180 and mirror=True"
        )
    height = rows // parts * (parts - 1)
    first = array.first + height * pitch
    luma = array._replace(shape=(count, height, width, 1))
    if len(chroma) == 1:
        return [luma, array._replace(first=first)]
    if pitch != width * step or step < 0:
        raise ValueError(
            f"the rows of this {pixel} frame have a pitch of {pitch} bytes for {width} pixels, so "
            "it is not known where those of U and V lie. If they are half a pitch apart, pass "
            "Frame.from_buffer(whole, ..., pitch=); if each row holds two, pass "
            "np.ascontiguousarray(frame)"
        )
    array = array._replace(strides=(image_step, pitch // 2, step, 0))
    plane_bytes = (height >> chroma[0].down) * pitch // 2
    return [luma, array._replace(first=first), array._replace(first=first + plane_bytes)]


def size_of(shape: Shape, colours: Colours) -> Size:
    """Of the frame in an array of this shape."""
    return of_array((Layout("C", shape), colours.format.dtype, 0), colours).size
