"""Pictures, read by Pillow as (height, width) or (height, width, channels)."""

import io
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._dtypes import NDArray
from .describe import Description
from .errors import library_for, read_by_library
from .reader import Reader
from .tensors import UNNAMED, Contents, Tensor

_PAGED = ".tif", ".tiff"
EXTENSIONS: tuple[str, ...] = (
    ".png",
    ".jpg",
    ".jpeg",
    ".bmp",
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
    *_PAGED,
    ".webp",
)
# Pillow goes by the content, and some of its other readers start programs.
_FORMATS = "PNG", "JPEG", "BMP", "PPM", "TIFF", "WEBP"
_DIRECT = {"1": "L", "CMYK": "RGB", "YCbCr": "RGB"}
_SAMPLE_FORMAT, _SIGNED = 339, (2,)  # a TIFF tag, and its value
_PLANAR_CONFIGURATION, _BITS_PER_SAMPLE = 284, 258


def read(reader: Reader, description: Description) -> Contents:
    pillow = library_for("PIL.Image", "pillow", reader.path)
    with read_by_library("a picture"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of odd metadata, and of sizes that it still reads
        with (
            pillow.open(reader.path, formats=_FORMATS) as picture,
            pillow.open(reader.path, formats=_FORMATS) as twin,
        ):
            pages, named = [], _pages_differ(picture)
            for number in range(picture.n_frames if picture.format == "TIFF" else 1):
                picture.seek(number)
                if _is_deep(picture):
                    twin.seek(number)
                    pages.append(_deep_pixels(picture, twin))
                else:
                    pages.append(_pixels(picture))
    if named:
        return Contents({f"page{n}": Tensor.of(page) for n, page in enumerate(pages)}, named=True)
    pixels = np.stack(pages) if len(pages) > 1 else pages[0]
    return Contents({UNNAMED: Tensor.of(pixels)}, named=False)


def has_named_pages(path: Path) -> bool:
    """By its headers. Whatever is wrong with the file shows when it is read."""
    if path.suffix.lower() in _PAGED:
        with (
            suppress(ImportError, ValueError, OSError),
            read_by_library("a picture"),
            warnings.catch_warnings(action="ignore"),
            library_for("PIL.Image", "pillow", path).open(path, formats=_FORMATS) as picture,
        ):
            return _pages_differ(picture)
    return False


def _pages_differ(picture: Any) -> bool:
    kinds = set()
    for number in range(picture.n_frames if picture.format == "TIFF" else 0):
        picture.seek(number)
        tags = map(picture.tag_v2.get, (_BITS_PER_SAMPLE, _SAMPLE_FORMAT))
        kinds.add((picture.size, picture.mode, *tags))
    return len(kinds) > 1


def _has_maximum(picture: Any, tile: Any) -> bool:
    return bool(tile[0].startswith("ppm") and picture.mode != "1")


def _is_deep(picture: Any) -> bool:
    """Whether it has colours of over 8 bits, of which Pillow keeps 8."""
    if picture.mode not in ("RGB", "RGBA", "CMYK"):
        return False
    if picture.format == "TIFF":
        return bool(max(picture.tag_v2[_BITS_PER_SAMPLE]) > 8)
    if picture.format == "PPM":
        return any(_has_maximum(picture, tile) and tile.args[-1] > 255 for tile in picture.tile)
    return any(";16B" in str(tile.args) for tile in picture.tile)


def _deep_pixels(picture: Any, twin: Any) -> NDArray:
    """Told the opposite byte order, Pillow gives the bytes that it would have dropped."""
    first, shape = picture.tile[0], (picture.height, picture.width, -1)
    if picture.format == "PPM":  # as grey, with a pixel for each sample, nothing is dropped
        picture.fp.seek(first.offset)
        kind = 2 if first.codec_name == "ppm_plain" else 5
        header = f"P{kind} {3 * picture.width} {picture.height} {first.args[-1]}\n".encode()
        with type(picture)(io.BytesIO(header + picture.fp.read())) as grey:
            return _pixels(grey).astype(np.uint16).reshape(shape)
    mode = first.args if isinstance(first.args, str) else first.args[0]
    if mode == "LA;16B":  # its four bytes fit one pixel
        return _unpacked_as(picture, "RGBA").view(">u2").astype(np.uint16)
    is_planar = picture.format == "TIFF" and picture.tag_v2.get(_PLANAR_CONFIGURATION) == 2
    if is_planar or not re.fullmatch(r"RGB[AX]?;16[BLN]", mode):
        raise ValueError("Pillow keeps 8 bits of such 16-bit colours; save it as PNG or .npy")
    is_big = mode[-1] == "B" or (mode[-1] == "N" and sys.byteorder == "big")
    low = _unpacked_as(twin, mode[:-1] + ("L" if is_big else "B"))
    return np.asarray(np.array(picture).astype(np.uint16) << 8 | low)


def _unpacked_as(picture: Any, mode: str) -> NDArray:
    picture.tile = [
        tile._replace(args=mode if isinstance(tile.args, str) else (mode, *tile.args[1:]))
        for tile in picture.tile
    ]
    return np.array(picture)


def _pixels(picture: Any) -> NDArray:
    # Pillow stretches a 10-bit PGM, say, to 16 bits. Loading clears the tiles.
    maxima = [tile[3][-1] for tile in picture.tile if _has_maximum(picture, tile)]
    if picture.mode in ("P", "PA"):
        picture = picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    elif picture.mode in _DIRECT:
        picture = picture.convert(_DIRECT[picture.mode])
    pixels = np.array(picture)
    if maxima:
        full = 255 if pixels.itemsize == 1 else 65535
        return np.asarray(np.rint(pixels * (maxima[0] / full)), pixels.dtype)
    is_signed = picture.format == "TIFF" and picture.tag_v2.get(_SAMPLE_FORMAT) == _SIGNED
    return pixels.view(np.int8) if is_signed and pixels.itemsize == 1 else pixels
