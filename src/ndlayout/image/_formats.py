"""The pixel formats: what each plane stores, and what its numbers mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from .._dtypes import DType, is_floating

Size: TypeAlias = tuple[int, int]  # height, width

BYTE, WORD = np.dtype(np.uint8), np.dtype(np.uint16)
ORDERS = {"rgb": 3, "bgr": 3, "rgba": 4, "bgra": 4, "gray": 1}  # with a tensor's channels

# The shares of red and of blue in luma.
MATRICES = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}


class Group(NamedTuple):
    """The items that one plane stores for 2**down by 2**across pixels. "0" is an unused one."""

    items: str
    down: int = 0
    across: int = 0

    def extents(self, size: Size) -> Size:
        """The plane's rows, and the items in each."""
        return -(-size[0] >> self.down), -(-size[1] >> self.across) * len(self.items)


class Depth(NamedTuple):
    """Of decoded pixels. YUV decodes to a white of 255, however many bits it has."""

    bits: int
    white: int


@dataclass(frozen=True)
class Format:
    groups: tuple[Group, ...]
    bits: int | None = None  # that count in an item; None for all, of any dtype
    shift: int = 0  # the unused bits below those

    @cached_property
    def is_yuv(self) -> bool:
        return any("u" in group.items for group in self.groups)

    @cached_property
    def components(self) -> str:
        """Y, U and V in that order; the others as they are stored."""
        items = "".join(group.items for group in self.groups).replace("0", "")
        return "".join(name for name in "yuva" if name in items) if self.is_yuv else items

    @property
    def items_per_pixel(self) -> int:
        """In the first plane."""
        return len(self.groups[0].items) >> self.groups[0].across

    @property
    def dtype(self) -> DType:
        """Of its items, where they come as bytes."""
        return WORD if self.bits and self.bits > 8 else BYTE

    def depth(self, dtype: DType) -> Depth | None:
        """None for floats, whose white is not known."""
        if is_floating(dtype):
            return None
        bits = self.bits or 8 * dtype.itemsize
        return Depth(bits, 255 if self.is_yuv else 2**bits - 1)


class Colours(NamedTuple):
    """What a frame's components mean."""

    pixel: str
    matrix: str = "bt601"
    range: str = "limited"

    @property
    def format(self) -> Format:
        return FORMATS[self.pixel]


_Y = Group("y")
_SUBSAMPLINGS = {"420": (1, 1), "422": (0, 1), "440": (1, 0), "444": (0, 0)}


def _formats() -> Iterator[tuple[str, Format]]:
    """By FFmpeg's names, but for those in `_ALIASES`."""
    for items in "rgb", "bgr", "rgba", "bgra", "argb", "abgr", "rgb0", "bgr0", "0rgb", "0bgr":
        yield items, Format((Group(items),))
        if items in ORDERS:
            yield f"{items}{16 * len(items)}le", Format((Group(items),), 16)
    yield "gray", Format((_Y,))

    planar = {name: tuple(map(Group, name[:-1])) for name in ("gbrp", "gbrap")}
    for name, shifts in _SUBSAMPLINGS.items():
        planar[f"yuv{name}p"] = yuv = _Y, Group("u", *shifts), Group("v", *shifts)
        planar[f"yuva{name}p"] = *yuv, Group("a")
    for name, groups in planar.items():
        yield name, Format(groups, 8)
    for bits in 9, 10, 12, 14, 16:
        for name, groups in (planar | {"gray": (_Y,)}).items():
            yield f"{name}{bits}le", Format(groups, bits)
    yield "yv12", Format((_Y, Group("v", 1, 1), Group("u", 1, 1)), 8)

    for subsampling, uv, vu, deep in (
        ("420", "nv12", "nv21", "p0"),
        ("422", "nv16", "nv61", "p2"),
        ("444", "nv24", "nv42", "p4"),
    ):
        shifts = _SUBSAMPLINGS[subsampling]
        yield uv, Format((_Y, Group("uv", *shifts)), 8)
        yield vu, Format((_Y, Group("vu", *shifts)), 8)
        for bits in 10, 12, 16:
            yield f"{deep}{bits}le", Format((_Y, Group("uv", *shifts)), bits, 16 - bits)
    for items in "yuyv", "uyvy", "yvyu":
        yield f"{items}422", Format((Group(items, 0, 1),), 8)


# The names that cameras and OpenCV use. A Frame reports these.
_ALIASES = {"yuv420p": "i420", "p010le": "p010", "rgb24": "rgb", "bgr24": "bgr"}
_ALIASES |= {"yuyv422": "yuyv", "uyvy422": "uyvy", "yvyu422": "yvyu"}
_ALIASES |= {"yuy2": "yuyv", "yu12": "i420", "grey": "gray"}
FORMATS = {_ALIASES.get(name, name): format for name, format in _formats()}


def colours_of(pixel: str, matrix: str | None = None, range: str | None = None) -> Colours:
    """A name with "yuvj" says that the range is full."""
    name = str(pixel).lower()
    is_jpeg, name = name.startswith("yuvj"), name.replace("yuvj", "yuv")
    if (name := _ALIASES.get(name, name)) not in FORMATS:
        raise ValueError(
            "pixel must be one of rgb, bgr, rgba, bgra, gray, nv12, nv21, i420, yv12, yuyv and "
            f"uyvy, or a name of FFmpeg's such as yuv422p10le, bgr0 or rgb48le, not {pixel!r}"
        )
    standard = "bt601" if matrix is None else str(matrix).lower().replace(".", "")
    if standard not in MATRICES:
        raise ValueError(f"matrix must be one of {', '.join(MATRICES)}, not {matrix!r}")
    usual = "full" if is_jpeg else "limited"
    if (span := usual if range is None else str(range).lower()) not in ("limited", "full"):
        raise ValueError(f"range must be 'limited' or 'full', not {range!r}")
    if is_jpeg and span != usual:
        raise ValueError(f"range={range!r} contradicts {pixel}, whose range is full; use {name}")
    return Colours(name, standard, span)


def check_dtype(pixel: str, dtype: DType) -> None:
    format = FORMATS[pixel]
    if not format.bits:
        if dtype not in (BYTE, WORD) and not (is_floating(dtype) and dtype.itemsize > 1):
            raise TypeError(f"a frame must be uint8, uint16 or floating, not {dtype}")
    elif dtype != format.dtype:
        raise TypeError(
            f"the planes of {pixel} must be {format.dtype}, not {dtype}; for bytes that hold them, "
            "use Frame.from_buffer"
        )
