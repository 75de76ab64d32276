"""From pictures and videos as users have them to the arrays that a model takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..._array.array import Array
from ..._array.assignment import asarray
from ..._core import DEVICE
from ..._dtypes import is_floating, is_integer
from ..._extras import imported
from ..._functions.creation import empty
from ..._functions.views import moveaxis
from ..._graph.calls import Symbolic
from .. import _pillow as pillow
from .._filters import ANTIALIASED
from .._frames import Frame, take_frame
from .._levels import Output
from .._opening import Opened, opens
from .._pictures import Picture, Tiles
from .._pyav import is_video_frame
from .._records import Filtering
from .._rendering import Source, render
from .._to_tensor import check_settings
from .arrangements import Inputs, Mask

_FORMATS = {1: "gray", 3: "rgb", 4: "rgba"}  # by their channels
_DECODE = "decode it first, as with av.open(file).decode(video=0)"
_LEVELS = "scale", "mean", "std"
# The keywords of `to_tensor` that leave each pixel where the model's own processor has it.
KEYWORDS = {*_LEVELS, "quantize", "dtype", "pixel", "exif", "background", "order", "resample"}


class Reading(NamedTuple):
    """How pictures become values."""

    filtering: Filtering
    output: Output
    pixel: str | None
    exif: bool | None
    keeps_alpha: bool  # of a file, which transformers drops
    channels: str | None = None  # transformers' `input_data_format`


def reading_of(settings: Mapping[str, Any], keeps_alpha: bool) -> Reading:
    keywords = {name: settings[name] for name in settings.keys() & {*KEYWORDS, "backend"}}
    keywords |= {
        "antialias": True,
        "scale": 1 / 255 if keywords.get("scale") is None else keywords["scale"],
    }
    _, filtering, output = check_settings(keywords)
    if is_integer(output.dtype) and not output.quantize:
        if output.dtype != np.uint8:
            raise TypeError(f"{output.dtype} needs quantize=; uint8 gets the pixels themselves")
        output = check_settings(keywords | {"scale": 1, "mean": 0, "std": 1}).output
    if filtering.order not in ("rgb", "bgr") or filtering.resample not in ANTIALIASED:
        raise ValueError(
            f"order={filtering.order!r} with resample={filtering.resample!r} is not possible; the "
            f"orders are rgb and bgr, and the filters {', '.join(ANTIALIASED)}"
        )
    return Reading(filtering, output, keywords.get("pixel"), keywords.get("exif"), keeps_alpha)


def samples_of(images: Any, reading: Reading) -> list[list[Picture]]:
    """A list of lists has each prompt's pictures. Anything else is one prompt's."""
    is_nested = _is_list(images) and (all(map(_is_list, images)) or _rank(images[0]) == 4)
    samples = [_pictures(sample, reading) for sample in (images if is_nested else [images])]
    if not any(samples):
        raise ValueError("there are no pictures: the list is empty")
    return samples


def videos_of(videos: Any, reading: Reading) -> list[list[Picture]]:
    if opens(videos):
        raise TypeError(f"a video is a list of frames, or an array of 4 axes; {_DECODE}")
    videos = videos if _is_list(videos) or _rank(videos) else list(videos)
    are_many = _is_list(videos) and all(_is_list(video) or _rank(video) == 4 for video in videos)
    clips = [
        _pictures(video, reading)
        for video in (videos if are_many or _rank(videos) == 5 else [videos])
    ]
    if not clips or not all(clips):
        raise ValueError("a video has no frames: the list is empty")
    for frames in clips:
        if len(sizes := {frame.size for frame in frames}) > 1:
            raise ValueError(f"the frames of a video have the sizes {sorted(sizes)}; they need one")
        if any(map(_is_animated, frames)):
            raise TypeError(f"a frame is an animation of its own; {_DECODE}")
        if len(set(map(_has_floats, frames))) > 1:
            raise TypeError("some frames of a video are floats and some are not; convert them")
    return clips


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def _rank(value: Any) -> int:
    return len(getattr(value, "shape", ()))


def _is_animated(picture: Picture) -> bool:
    image = picture.source.image if isinstance(picture.source, Opened) else None
    return getattr(image, "is_animated", False) and image.format != "MPO"  # type: ignore[union-attr]


def _has_floats(picture: Picture) -> bool:
    return isinstance(picture.source, Source) and is_floating(picture.source.planes.dtype)


def _pictures(source: Any, reading: Reading, name: str = "") -> list[Picture]:
    if _is_list(source):
        return [
            p for n, entry in enumerate(source) for p in _pictures(entry, reading, f"picture {n}")
        ]
    if opens(source):
        opened = Opened(source, reading.exif, reading.keeps_alpha, name)
        if pillow.mode_of(image := opened.image, reading.pixel or "rgb")[0][0] in "IF":
            raise ValueError(
                f"a picture has the mode {image.mode!r}, whose white is not known, and "
                "transformers would clip it at 255; scale it to 8 bits"
            )
        return [Picture.of(opened, opened.size)]
    if type(source) is Frame or is_video_frame(source):
        memories, planes = take_frame(source, "rgb")
    elif _rank(source) in (2, 3, 4):
        memories, planes = take_frame(*_channels_last(source, reading))
    else:
        kind = f"an array of the shape {source.shape}" if _rank(source) else type(source).__name__
        raise TypeError(
            "a picture is a PIL image, a file's path or bytes, a Frame, or an array of 2 to 4 "
            f"axes, not {kind}"
        )
    if isinstance(memories[0], Symbolic) or memories[0]._flags & DEVICE:
        raise TypeError("a model's inputs are made on the CPU, and outside fuse; move the pictures")
    takes_floats = reading.filtering.backend != "pillow"
    if not (planes.depth.white == 255 if planes.depth else takes_floats):
        raise TypeError(
            f"a picture of {planes.dtype} has no one meaning; pass uint8, or floats with "
            "backend='torchvision', which takes them as they are"
        )
    return [Picture.of(Source(memories, planes, n), planes.size) for n in range(planes.count)]


def _channels_last(array: Any, reading: Reading) -> tuple[Any, str]:
    """With its format."""
    shape = tuple(array.shape)
    if reading.pixel or len(shape) == 2:
        return array, reading.pixel or "gray"
    ends = {"channels_first": -3, "channels_last": -1}
    axes = [a for n, a in ends.items() if shape[a] in _FORMATS and reading.channels in (None, n)]
    if len(axes) != 1:
        raise ValueError(
            f"an array of the shape {shape} does not say where its 1, 3 or 4 channels are; put "
            "them last, and pass pixel='rgb' or their other format"
        )
    moved = array if axes == [-1] else moveaxis(asarray(array), -3, -1)
    return moved, _FORMATS[shape[axes[0]]]


def arrays_of(inputs: Inputs, reading: Reading) -> dict[str, Any]:
    def array_of(key: str, value: Any) -> Any:
        if isinstance(value, Tiles):
            return render(value, reading.filtering, reading.output)
        if isinstance(value, Mask):
            return _mask(value)
        is_ragged = key in ("rows", "cols")
        return value if is_ragged else asarray(np.array(value, np.int64))

    return {key: array_of(key, value) for key, value in inputs.items()}


def _mask(mask: Mask) -> Array:
    result = empty(mask.shape, dtype=mask.dtype)
    for plane, (rows, columns) in zip(np.asarray(result).reshape(-1, *mask.plane), mask.corners):
        plane[:rows, :columns], plane[:rows, columns:], plane[rows:] = 1, 0, 0
    return result


def converted(inputs: dict[str, Any], kind: str | None) -> dict[str, Any]:
    """Without copies."""
    if kind not in (None, "np", "pt"):
        raise ValueError(f"return_tensors must be 'pt', 'np' or None, not {kind!r}")
    if kind is None:
        return inputs
    convert = np.asarray
    if kind == "pt":
        convert = imported("torch", "torch", "return_tensors='pt'").from_dlpack
    return {key: value if _is_list(value) else convert(value) for key, value in inputs.items()}
