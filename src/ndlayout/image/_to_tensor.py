"""`to_tensor`."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Never

import numpy as np

from .._array.array import Array
from .._core import DEVICE, ArrayType, packed_words
from .._dtypes import DType, DTypeLike, NDArray
from .._functions.joining import concat
from .._functions.quantization import quantised_dtype
from .._graph.calls import (
    Out,
    Symbolic,
    check_nothing_is_stored,
    compute,
    destination,
    result_dtype,
)
from .._graph.purity import pure
from .._graph.tracer import Tracer
from .._graph.values import Value, table_of
from .._layout import Layout, LayoutLike
from .._layout.errors import IntsLike
from .._program.arrays import ANY_MEMORY, array_type, flat_type, new
from .._program.program import Program, cached_for_layouts
from .._program.replay import answer, held, made_in_each_call, replayed_with_numbers, without_replay
from .._program.run import run, run_once
from ._colours import check_order
from ._fits import Geometry, Side, boxes_of, check_boxes, checked_inverse, geometry_of, matrices_of
from ._formats import ORDERS, Size
from ._frames import check_are_frames, take_frame
from ._from_pillow import as_frames
from ._levels import Output
from ._opening import opens
from ._pixels import Planes
from ._programs import Converted, Sampled, program_of, records_type, writable
from ._records import Late, records, sampled, traced_records
from ._settings import Settings, settings_of

_SMALL_IMAGE = 1 << 24  # pixels
_GEOMETRY = "size", "fit", "shortest_edge", "resized", "crop_rounding", "rotate", "mirror"
_OTHERS = (
    "order",
    "resample",
    "antialias",
    "backend",
    "background",
    "fill",
    "scale",
    "mean",
    "std",
    "quantize",
)


class _FrameType(NamedTuple):
    """All that a Program depends on: a frame without its memory."""

    planes: Planes
    types: tuple[ArrayType, ...]
    on_gpu: bool


@pure
@replayed_with_numbers("roi", "affine")
def to_tensor(
    image: Any,
    *,
    pixel: str = "rgb",
    exif: bool | None = None,
    order: str = "rgb",
    size: IntsLike | None = None,
    fit: str = "stretch",
    shortest_edge: int | None = None,
    resized: IntsLike | None = None,
    crop_rounding: str = "even",
    resample: str = "bilinear",
    antialias: bool = False,
    backend: str = "pillow",
    roi: Any = None,
    rotate: int = 0,
    mirror: bool = False,
    affine: Any = None,
    background: str | None = None,
    fill: Any = 0,
    scale: Any = None,
    mean: Any = 0,
    std: Any = 1,
    quantize: Any = None,
    dtype: DTypeLike | None = None,
    layout: LayoutLike | None = None,
    out: Out = None,
    **unknown: Never,
) -> Array:
    """A tensor of shape (N, C, H, W) with the values `(pixel * scale - mean) / std`.

    `image` is a Frame, a PIL image, a file's path or bytes, a VideoFrame of PyAV, an array as
    OpenCV has it whose format is `pixel`, a batch of those arrays, or a list of any of them. Files
    are turned by their EXIF tag; `exif` stops that, or does it to PIL images too. `order` names the
    tensor's channels, and `fill`, `scale`, `mean` and `std` may have a value for each of those.
    Transparent pixels are laid over a `background` of "white" or "black", if one is given.

    The default `scale` makes white 1, whatever the frame's depth. An integer tensor without a
    `mean`, `std` or `quantize` gets the pixels themselves. A frame of floats needs a `scale`.

    The frame is cut to `roi`, which is (x1, y1, x2, y2) or N such boxes; turned clockwise by
    `rotate` degrees; and mirrored. It then gets to `size`, a (height, width), by `fit`: "stretch",
    "crop", or "letterbox" or "corner", whose borders have the pixel value `fill`. Or it is resized
    to `shortest_edge` or to `resized`, and `size` is cut from its centre. Instead of all that,
    `affine` may warp it, as `cv2.warpAffine` does.

    `resample` is "bilinear", "bicubic", "lanczos", "area" or "nearest", as OpenCV has them. With
    `antialias`, the first three are those of `backend`: "pillow", "torchvision" or
    "torchvision-float". `quantize` is a (scale, zero_point) for the values. `dtype` and `layout`
    are by default those of `out`, or float32 and nchw. A quantised tensor has the dtype of its zero
    point, or int8 if that is a Python number.

    >>> import numpy as np
    >>> frame = np.array([[[10, 20, 30], [40, 50, 60]]], np.uint8)
    >>> to_tensor(frame, pixel="bgr", scale=1, mean=(10, 20, 30), std=(2, 5, 10))[0, :, 0]
    Array([[10., 25.],
           [ 0.,  6.],
           [-2.,  1.]], dtype=float32)
    """
    if any(map(opens, image if type(image) in (list, tuple) else [image])):
        without_replay()
        return _of_pictures(**locals())
    tensor_dtype = _dtype_of(dtype, out, quantize)
    try:
        if unknown:
            _check_keywords(unknown)
        geometry = geometry_of(size, fit, shortest_edge, resized, crop_rounding, rotate, mirror)
        settings = settings_of(
            geometry,
            order,
            resample,
            antialias,
            backend,
            background,
            fill,
            scale,
            mean,
            std,
            quantize,
            tensor_dtype,
        )
        if type(image) in (list, tuple):
            shapes = [getattr(entry, "shape", ()) for entry in image]
            if any(shape != shapes[0] for shape in shapes):
                without_replay()  # before the work that it would make start again
            check_are_frames(shapes, pixel)
        inputs = [
            take_frame(entry, pixel)
            for entry in (image if type(image) in (list, tuple) else [image])
        ]
        arrays = [array for memories, _ in inputs for array in memories]
        if Tracer in map(type, (*arrays, roi, affine)):
            check_nothing_is_stored(out, layout)
            return _traced(inputs, settings, _regions(roi, affine, geometry))
        frames = tuple(
            [
                _FrameType(
                    planes, tuple([a._type for a in arrays]), bool(arrays[0]._flags & DEVICE)
                )
                for arrays, planes in inputs
            ]
        )
        outs = [] if out is None else [destination(out)]
        key = frames, settings, layout, outs[0]._type if outs else None
        has_regions = roi is not None or affine is not None
        # A mix of sizes seldom comes again, and would only fill the caches.
        mixed = any(frame != frames[0] for frame in frames)
        if mixed or not frames or (has_regions and (frames[0].on_gpu or not geometry.size)):
            without_replay()
            program, words, type_ = _prepared(*key, _regions(roi, affine, geometry))
            (tensor,) = run_once(program, [*arrays, held(words, type_)], outs)
        elif has_regions:  # which change only the records
            shape = answer(_shape_of_regions, roi, affine, geometry)
            program, _, type_ = cached_for_layouts(_prepared_for_regions, *key, shape)
            table = made_in_each_call(type_, _records_of, frames, settings, roi, affine)
            (tensor,) = run(program, [*arrays, table], outs)
        else:
            program, words, type_ = cached_for_layouts(_prepared, *key, None)
            (tensor,) = run(program, [*arrays, held(words, type_)], outs)
    except (ValueError, TypeError) as error:
        raise type(error)(f"to_tensor: {error}") from None
    return tensor if out is None else out  # type: ignore[return-value]


DEFAULTS = inspect.unwrap(to_tensor).__kwdefaults__ or {}


def _of_pictures(image: Any, unknown: dict[str, Any], **keywords: Any) -> Array:
    """By way of arrays, whose calls replay."""
    keywords = {name: value for name, value in keywords.items() if value is not DEFAULTS[name]}
    try:
        frames, keywords["pixel"] = as_frames(image, check_settings(keywords | unknown), keywords)
    except (ValueError, TypeError) as error:
        raise type(error)(f"to_tensor: {error}") from None
    return to_tensor(frames, **keywords)


def check_settings(options: Mapping[str, Any]) -> Settings:
    """From some of the keywords of `to_tensor`."""
    _check_keywords(options)
    keywords = DEFAULTS | dict(options)
    geometry = geometry_of(*[keywords[name] for name in _GEOMETRY])
    dtype = _dtype_of(keywords["dtype"], keywords["out"], keywords["quantize"])
    return settings_of(geometry, *(keywords[name] for name in _OTHERS), dtype)  # type: ignore[call-arg]


def _check_keywords(keywords: Mapping[str, Any]) -> None:
    unknown = keywords.keys() - DEFAULTS
    if unknown & {"matrix", "range"}:
        raise TypeError(
            "matrix= and range= describe a frame's colours, so pass them to nl.image.Frame or "
            "Frame.from_buffer; the matrix of a warp is affine="
        )
    if unknown:
        raise TypeError(f"there is no keyword {min(unknown)!r}; there are {', '.join(DEFAULTS)}")


def _dtype_of(dtype: DTypeLike | None, out: Out, quantize: Any) -> DType:
    if isinstance(quantize, (tuple, list)) and len(quantize) == 2:
        return quantised_dtype("to_tensor", dtype, out, quantize[1])
    return result_dtype("to_tensor", dtype, out, "float32")


def _regions(roi: Any, affine: Any, geometry: Geometry) -> Any:
    """The boxes or the matrices, if there are any."""
    if affine is not None:
        return matrices_of(affine, geometry, roi)
    return None if roi is None else boxes_of(roi)


def _shape_of_regions(roi: Any, affine: Any, geometry: Geometry) -> int:
    """As one number: their entries, and below that their rank and how many each has."""
    regions = _regions(roi, affine, geometry)
    return int(regions.size * 16 + (regions.ndim - 1) * 8 + regions.shape[-1])


def _prepared_for_regions(*key: Any) -> tuple[Program, bytes, ArrayType]:
    *others, shape = key
    entries, are_several, width = shape // 16, shape & 8, shape % 8
    region = (0.0, 0, 1, 1) if width == 4 else (1.0, 0, 0, 0, 1, 0)
    regions = np.tile(region, (entries // width, 1)) if are_several else np.array(region)
    return _prepared(*others, regions)  # type: ignore[call-arg]


def _records_of(frames: Sequence[_FrameType], settings: Settings, roi: Any, affine: Any) -> bytes:
    shares = _shared_out([f.planes for f in frames], _regions(roi, affine, settings.geometry))
    return b"".join(_parts(frames, settings, shares)[1])


def _prepared(
    frames: Sequence[_FrameType],
    settings: Settings,
    layout: LayoutLike | None,
    out: ArrayType | None,
    regions: NDArray | None,
) -> tuple[Program, bytes, ArrayType]:
    """With the records, and their type. `regions` has the boxes or the matrices."""
    shares = _shared_out([frame.planes for frame in frames], regions)
    if (size := settings.geometry.size) and size[0] * size[1] > _SMALL_IMAGE and not out:
        images = sum(_count(frame.planes, share) for frame, share in zip(frames, shares))
        _check_room(images, size, settings.output)
    parts, tables, sizes = _parts(frames, settings, shares)
    size = _one_size(sizes, settings)
    program = cached_for_layouts(program_of, parts, settings.output, size, layout, out)
    return program, packed_words(*tables), records_type(parts)


def _shared_out(frames: Sequence[Planes], regions: Any) -> list[Any]:
    """Each entry's boxes or matrices. One serves all frames, and one frame takes any number."""
    if not frames:
        raise ValueError("the list has no frames")
    counts = [planes.count for planes in frames]
    if regions is None or regions.ndim == 1 or counts == [1]:
        return [regions] * len(frames)
    if len(regions) != sum(counts):
        raise ValueError(
            f"there are {sum(counts)} frames, but {len(regions)} boxes or matrices; give one for "
            "all, or one for each"
        )
    return [regions[end - count : end] for count, end in zip(counts, np.cumsum(counts).tolist())]


def _parts(
    frames: Sequence[_FrameType], settings: Settings, shares: Sequence[Any]
) -> tuple[tuple[Sampled | Converted, ...], list[bytes], list[Size]]:
    """Neighbours that have the same Sampler are one part, and so one launch."""
    parts, tables, sizes = list[Sampled | Converted](), [], []
    for frame, share in zip(frames, shares):
        last = parts[-1] if parts and isinstance(parts[-1], Sampled) else None
        part, words, frame_sizes = _images(frame, settings, share, last)
        if last and isinstance(part, Sampled) and part.is_like(last):
            parts.pop()
            part = part._replace(
                memories=last.memories + part.memories, count=last.count + part.count
            )
        parts.append(part)
        tables.append(words)
        sizes += frame_sizes
    return tuple(parts), tables, sizes


def _images(
    frame: _FrameType, settings: Settings, regions: NDArray | None, last: Sampled | None = None
) -> tuple[Sampled | Converted, bytes, list[Size]]:
    """With their records, and without a `size` the sizes that they have. They may join `last`."""
    planes, geometry = frame.planes, settings.geometry
    check_order(planes.colours, settings.output.order)
    box: Any = 0, 0, *planes.size[::-1]
    count, matrix = _count(planes, regions), None
    if regions is not None and regions.shape[-1] == 6:
        matrix = checked_inverse(regions)
    elif regions is not None:
        check_boxes(regions, planes.size)
        box = regions.tolist() if regions.ndim == 1 else regions.T
    # Views are quicker, but each box and border takes a new plan.
    if regions is None or (frame.on_gpu and regions.shape == (4,)):
        y, x = sides = [Side(*map(math.floor, side)) for side in geometry.sides(box)]  # type: ignore[arg-type]
        size = geometry.size or (y.resized, x.resized)
        is_unscaled = all(side.extent == side.resized for side in sides)
        if is_unscaled and (frame.on_gpu or size == (y.extent, x.extent)):
            return Converted(planes, frame.types, (y, x), geometry.is_turned), b"", [size]
    if frame.on_gpu:
        raise TypeError(
            "resampling an image has no GPU kernel; move the frame with .to_device('cpu')"
        )
    sampler, planes = sampled(planes, settings.filtering, geometry.is_turned, matrix is not None)
    part = Sampled(sampler, planes.depth, len(frame.types), count)
    memory = last.memories if last and part.is_like(last) else 0
    words = records(planes, count, geometry, box, matrix, settings.output.fill, memory)
    sizes: list[Any] = []
    if not geometry.size and count:
        sizes = [[side.resized for side in geometry.sides(box)]]
        if isinstance(box, np.ndarray):
            sizes = np.column_stack(np.broadcast_arrays(*sizes[0])).tolist()
        sizes = [(math.floor(height), math.floor(width)) for height, width in sizes]
    return part, words, sizes


def _count(planes: Planes, regions: Any) -> int:
    return planes.count if regions is None or regions.ndim == 1 else len(regions)


def _one_size(sizes: Sequence[Size], settings: Settings) -> Size:
    if not settings.geometry.size and (not sizes or sizes.count(sizes[0]) < len(sizes)):
        raise ValueError(f"the images have the sizes {sorted(set(sizes))}; pass one size= for all")
    return settings.geometry.size or sizes[0]


def _traced(
    inputs: Sequence[tuple[Sequence[Any], Planes]], settings: Settings, regions: Any
) -> Array:
    """Within `fuse` or `export`."""
    tensors = []
    for (arrays, planes), part in zip(
        inputs, _shared_out([planes for _, planes in inputs], regions)
    ):
        if isinstance(part, Symbolic):
            tensors.append(compute(at_run_time, (part, *arrays), planes=planes, settings=settings))
        else:
            frame = _FrameType(planes, (ANY_MEMORY,) * len(arrays), False)
            images, words, sizes = _images(frame, settings, part)
            options: Any = {"images": images, "words": words, "size": _one_size(sizes, settings)}
            tensors.append(compute(_value, arrays, output=settings.output, **options))
    return concat(tensors) if tensors[1:] else tensors[0]


def _value(
    *memories: Value, images: Sampled | Converted, words: bytes, output: Output, size: Size
) -> Value:
    if isinstance(images, Converted):
        return images.value(memories, output, size)
    type = records_type([images])
    table = table_of(type.shape, type.dtype, np.frombuffer, words, type.dtype)
    return writable(images.value(memories, table, output, size), None)


def at_run_time(regions: Value, *memories: Value, planes: Planes, settings: Settings) -> Value:
    return writable(sampled_at_run_time(regions, memories, Late(), planes, settings), None)


def sampled_at_run_time(
    regions: Value,
    memories: Sequence[Value],
    late: Late,
    planes: Planes,
    settings: Settings,
) -> Value:
    """For boxes or matrices that are not known yet."""
    geometry, warps = settings.geometry, regions.shape[-1] == 6
    check_order(planes.colours, settings.output.order)
    if not geometry.size:
        raise ValueError("a box or matrix that is given at run time needs a size=")
    count = regions.shape[0] if regions.shape[1:] else planes.count
    sampler, planes = sampled(planes, settings.filtering, geometry.is_turned, warps)
    sampler = sampler._replace(longest=min(sampler.longest, max(planes.size)))
    words = traced_records(regions, late, planes, count, geometry, warps, settings.output.fill)
    return Sampled(sampler, planes.depth, len(memories), count).value(
        memories, words, settings.output, geometry.size
    )


def _check_room(images: int, size: Size, output: Output) -> None:
    """Asks for the memory, untouched, before planning fills tables as long as the sides."""
    type = array_type(Layout("C", (images, ORDERS[output.order], *size)), output.dtype)
    try:
        new(flat_type(nbytes := type.nbytes))
    except MemoryError:
        raise MemoryError(
            f"to_tensor: size={size} needs {nbytes:,} bytes of {output.dtype} or more, which "
            "cannot be allocated; pass a smaller (height, width)"
        ) from None
