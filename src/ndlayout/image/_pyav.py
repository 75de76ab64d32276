"""The frames of PyAV, as arrays. It is not imported for that."""

import sys
from typing import Any

import numpy as np

from .._dtypes import DType, NDArray
from ._formats import Colours, colours_of

# By their numbers in ITU-T H.273. FFmpeg reads YUV that names no matrix as BT.601.
_MATRICES = {1: "bt709", 4: "fcc", 7: "smpte240m", 9: "bt2020"}
_MATRICES |= dict.fromkeys((0, 2, 5, 6), "bt601")
_FULL_RANGE = 2
_CONVERT = "convert it with frame.reformat(format='rgb24')"


def is_video_frame(image: Any) -> bool:
    return issubclass(type(image), getattr(sys.modules.get("av"), "VideoFrame", ()))


def is_video_plane(plane: Any) -> bool:
    return hasattr(plane, "line_size")


def video_planes(video: Any) -> tuple[Colours, list[NDArray]]:
    name = video.format.name
    is_big_endian = name.endswith("be")
    try:
        colours = colours_of(name[:-2] + "le" if is_big_endian else name)
    except ValueError:
        raise ValueError(f"a VideoFrame of {name} cannot be read; {_CONVERT}") from None
    if colours.format.is_yuv:
        if video.colorspace not in _MATRICES:
            raise ValueError(
                f"this VideoFrame has FFmpeg's colorspace {video.colorspace}, whose matrix is not "
                "known here; convert it to RGB with FFmpeg's zscale filter"
            )
        span = "full" if video.color_range == _FULL_RANGE else colours.range
        colours = Colours(colours.pixel, _MATRICES[video.colorspace], span)
    dtype = colours.format.dtype.newbyteorder(">") if is_big_endian else colours.format.dtype
    return colours, [plane_rows(plane, dtype) for plane in video.planes]


def plane_rows(plane: Any, dtype: DType) -> NDArray:
    """With the gaps after them. The buffer starts at its lowest address, whichever row that is."""
    rows = np.frombuffer(plane, np.uint8).reshape(plane.height, abs(plane.line_size)).view(dtype)
    return rows[::-1] if plane.line_size < 0 else rows
