"""Frames as callers give them: a `Frame` of planes, an array, or a picture of a peer's."""

import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, SupportsIndex, final

import numpy as np

from .._array.assignment import asarray
from .._dtypes import NDArray
from .._expr import Op
from .._graph.calls import Symbolic, compute
from .._graph.values import Value, materialised, stored
from .._layout.errors import IntsLike
from .._program.arrays import view
from .._program.replay import composite, replayed, static
from ._fits import as_size
from ._formats import BYTE, Colours, Size, colours_of
from ._pillow import is_pil_image, pil_pixels
from ._pixels import MOST_CHANNELS, Planes
from ._planes import View, in_buffer, of_array, of_ndarray, of_planes, of_type
from ._pyav import is_video_frame, is_video_plane, plane_rows, video_planes

_PICKLE_VERSION = 1
_borrowed = replayed(asarray)  # which makes no Layout for a new size
_colours_named = lru_cache(maxsize=256)(colours_of)


@final
@composite
class Frame:
    """A picture in planes, as a camera or a decoder gives it. Nothing is copied.

    `planes` has an array for each of the format's planes, in their usual order, each with its own
    pitch. `size` is the visible (height, width); the planes may be larger. For YUV, `matrix` is
    "bt601", the default, "bt709", "bt2020", "smpte240m" or "fcc". `range` is "limited" or "full";
    by default limited, unless the format's name has "yuvj".

    >>> y, uv = np.zeros((1088, 2048), np.uint8), np.zeros((544, 2048), np.uint8)
    >>> Frame("nv12", (y, uv), size=(1080, 1920), matrix="bt709")
    <Frame nv12 1080x1920, bt709, limited range>
    """

    __slots__ = ("_arrays", "_parts", "_planes")

    def __init__(
        self,
        pixel: str,
        planes: Any,
        *,
        size: IntsLike | None = None,
        matrix: str | None = None,
        range: str | None = None,
    ) -> None:
        try:
            colours = colours_of(pixel, matrix, range)
            format = colours.format
            planes = planes if isinstance(planes, tuple | list) else [planes]
            if planes and is_video_plane(planes[0]):
                if format.is_yuv and (matrix is None or range is None):
                    raise ValueError(
                        "PyAV's planes do not say what their colours are; pass the VideoFrame "
                        "itself to to_tensor, or give both matrix= and range="
                    )
                size = (planes[0].height, planes[0].width) if size is None else size
                planes = [plane_rows(plane, format.dtype) for plane in planes]
            self._arrays = tuple([_strided(asarray(plane)) for plane in planes])
            visible = None if size is None else as_size(size, "size")
            self._planes = of_planes(colours, tuple(map(_view_of, self._arrays)), visible)
            self._parts = _described(colours), self._arrays, self.size
            for plane, array, group in zip(planes, self._arrays, format.groups):
                items_per_column = array.shape[2] if array.ndim > 2 else 1
                if format.is_yuv and items_per_column < len(group.items):
                    _check_starts_on_a_pair(plane, array, self.pixel)
        except (ValueError, TypeError) as error:
            raise type(error)(f"Frame: {error}") from None

    @classmethod
    def from_buffer(
        cls,
        buffer: Any,
        pixel: str,
        size: IntsLike,
        *,
        pitch: SupportsIndex | None = None,
        rows: SupportsIndex | None = None,
        matrix: str | None = None,
        range: str | None = None,
    ) -> "Frame":
        """A frame whose planes follow each other in one allocation.

        The first plane has `rows` rows of `pitch` bytes, and the others follow it as in V4L2.
        `rows` is by default the height. Without `pitch`, rows have no gaps, unless the buffer is
        an array with rows of its own. A buffer with bytes to spare needs both, or for a format of
        one plane, `pitch`.

        >>> Frame.from_buffer(bytes(2048 * 1632), "nv12", (1080, 1920), pitch=2048, rows=1088).size
        (1080, 1920)
        """
        try:
            array, colours = asarray(buffer), colours_of(pixel, matrix, range)
            format, size = colours.format, as_size(size, "size")
            if isinstance(array, Symbolic) or not array.layout.is_contiguous("C"):
                raise ValueError("the buffer must be contiguous memory; pass planes to Frame()")
            dtype, nbytes = format.dtype if format.bits else array.dtype, array._type.nbytes
            has_rows = array.ndim == 2 or array.shape[2:] == (format.items_per_pixel,)
            if pitch is None and has_rows and len(array) >= size[0] > 1:
                pitch = nbytes // len(array)
            pitch, rows = (None if n is None else operator.index(n) for n in (pitch, rows))
            layouts = in_buffer(colours.pixel, dtype, size, nbytes, pitch, rows)
            planes = [view(array, layout, dtype) for layout in layouts]
        except (ValueError, TypeError) as error:
            raise type(error)(f"Frame.from_buffer: {error}") from None
        return cls(pixel, planes, size=size, matrix=matrix, range=range)

    @property
    def pixel(self) -> str:
        """The pixel format, such as "nv12"."""
        return self._planes.colours.pixel

    @property
    def planes(self) -> tuple[Any, ...]:
        """The planes, as Arrays on the memory that was given."""
        return self._arrays

    @property
    def size(self) -> Size:
        """The visible (height, width)."""
        return self._planes.size

    @property
    def matrix(self) -> str:
        """The colour matrix of a YUV frame, such as "bt709"."""
        return self._planes.colours.matrix

    @property
    def range(self) -> str:
        """The range of a YUV frame's levels: "limited" or "full"."""
        return self._planes.colours.range

    def __repr__(self) -> str:
        is_yuv = self._planes.colours.format.is_yuv
        kind = f"{self.matrix}, {self.range} range" if is_yuv else self._planes.dtype
        return f"<Frame {self.pixel} {self.size[0]}x{self.size[1]}, {kind}>"

    def __getstate__(self) -> tuple[Any, ...]:
        return _PICKLE_VERSION, tuple(self._planes.colours), self.size, self._arrays

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _PICKLE_VERSION:
            raise ValueError(f"this Frame was pickled in version {state[0]}; upgrade ndlayout")
        _, (pixel, matrix, range), size, planes = state
        Frame.__init__(self, pixel, planes, size=size, matrix=matrix, range=range)


@static
@dataclass(frozen=True)
class _Description:
    """A Frame without its memory and size."""

    colours: Colours

    def _make(self, planes: Sequence[Any], size: Size) -> Frame:
        pixel, matrix, range = self.colours
        return Frame(pixel, planes, size=size, matrix=matrix, range=range)


_described = lru_cache(maxsize=256)(_Description)  # so that a video's frames share their tapes


def take_frame(image: Any, pixel: str) -> tuple[Sequence[Any], Planes]:
    """The arrays that hold it, and where it lies in them."""
    if is_video_frame(image):
        colours, planes = video_planes(image)
        image = _Description(colours)._make(planes, (image.height, image.width))
    if type(image) is Frame:
        if pixel != "rgb" and colours_of(pixel).pixel != image.pixel:
            raise ValueError(f"pixel={pixel!r} contradicts {image!r}; leave it out")
        return image._arrays, image._planes
    if is_pil_image(image):
        image, pixel = pil_pixels(image, pixel)
    elif image is None or isinstance(image, str | os.PathLike):
        raise TypeError(f"a frame is an array or a PIL image, not {image!r}; was its file read?")
    colours = _colours_named(pixel)
    if type(image) is np.ndarray and not colours.format.is_yuv and _is_dense(image):
        return (_borrowed(image),), of_ndarray(image, colours)  # for a list, which does not replay
    array = _strided(asarray(image))
    if (format := colours.format).is_yuv:
        _check_starts_on_a_pair(image, array, colours.pixel)
        if len(format.groups) > 2 and not isinstance(array, Symbolic) and _is_transposed(array):
            array = array.to("C")
    if isinstance(array, Symbolic):
        return (array,), of_array(_view_of(array), colours)
    return (array,), of_type(array._type, colours)


def check_are_frames(shapes: Sequence[Any], pixel: str) -> None:
    """A list or tuple is a batch, so one frame's planes would be misread."""
    groups = colours_of(pixel).format.groups
    if len(shapes) == len(groups) > 1 and min(map(len, shapes)) > 1 and shapes[0] != shapes[1]:
        rows, items = groups[1].extents(shapes[0][:2])
        if all(shape[0] == rows and np.prod(shape[1:]) == items for shape in shapes[1:]):
            raise ValueError(
                f"arrays of the shapes {shapes} look like the planes of one frame, but would be "
                f"taken for a batch; pass nl.image.Frame({pixel!r}, planes)"
            )


# Arrays, real or traced


def _is_dense(image: NDArray) -> bool:
    return image.dtype == BYTE and image.flags.c_contiguous and min(image.shape, default=0) > 1


def _strided(array: Any) -> Any:
    if isinstance(array, Symbolic):
        return compute(_in_memory, (array,))
    return array if array._type.strided else array.to("C")


def _in_memory(value: Value) -> Value:
    expr = (value := materialised(value)).expr
    is_strided = (
        expr.op == Op.LOAD and expr.value.layout.strides and expr.value.layout.shape == value.shape
    )
    return value if is_strided else stored(value)


def _view_of(array: Any) -> View:
    if isinstance(array, Symbolic):
        leaf, layout, _ = array._term.expr.value  # type: ignore[attr-defined]
        return layout, leaf.type.dtype, leaf.type.nbytes
    return array.layout, array.dtype, array._type.nbytes


def _is_transposed(array: Any) -> bool:
    return bool(array.ndim > 1 and array.shape[-1] > 1 and array.layout.strides[-1] > 1)


def _check_starts_on_a_pair(image: Any, array: Any, pixel: str) -> None:
    """NumPy's and PyTorch's views know what they were cut from. `array` is on the same memory."""
    if isinstance(array, Symbolic) or array.ndim < 2:
        return
    axis = -3 if array.ndim > 2 and array.shape[-1] <= MOST_CHANNELS else -2
    pitch, step = (stride * array.itemsize for stride in array.layout.strides[axis:][:2])
    if not 0 < step * array.shape[axis + 1] < pitch:
        return
    if isinstance(image, np.ndarray) and isinstance(base := image.base, np.ndarray):
        whole, start = base.strides, image.ctypes.data - base.ctypes.data
    elif (owner := getattr(image, "_base", None)) is not None and hasattr(owner, "stride"):
        whole = tuple([stride * array.itemsize for stride in owner.stride()])
        start = (image.storage_offset() - owner.storage_offset()) * array.itemsize
    else:
        return
    if pitch in whole and start % pitch // step % 2:
        raise ValueError(
            f"this view of a {pixel} frame starts at an odd column, which swaps U and V; pass "
            "the whole frame, and roi="
        )
