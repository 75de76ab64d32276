"""The pictures of Pillow, as arrays. It is imported only to open a file."""

import ctypes
import io
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import owned_by
from .._dtypes import NDArray
from ._colours import Backdrop
from ._formats import BYTE, colours_of

STRIP_BYTES = 2 << 20  # of a picture that Pillow holds in several blocks
_GRAY_MODES = "1", "L", "LA", "I", "F"
# Pillow goes by the content, and some of its other readers start programs.
_FORMATS = "JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000"
_BORROWED = {"RGB": "rgb0", "RGBA": "rgba", "L": "gray"}  # as Pillow holds them
_ORIENTATION = 0x0112  # an EXIF tag


class _ArrowArray(ctypes.Structure):
    """The head of the struct in Arrow's C data interface."""

    _fields_ = (
        ("counts", ctypes.c_int64 * 5),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
        ("children", ctypes.POINTER(ctypes.c_void_p)),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def is_pil_image(image: Any) -> bool:
    return issubclass(type(image), getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_file(image: Any) -> bool:
    """A path, or the bytes of a file."""
    return isinstance(image, str | bytes | bytearray | os.PathLike)


def reads(image: Any) -> bool:
    return is_pil_image(image) or is_file(image)


def opened(image: Any, exif: bool | None, keeps_alpha: bool) -> Any:
    """A PIL image of a file or of another. By default only a file is turned by its EXIF tag.

    Without `keeps_alpha` it loses the transparency that transformers does not see: a file's, and
    that of a palette.
    """
    if exif not in (None, True, False):
        raise ValueError(f"exif must be True, False or None, not {exif!r}")
    if was_file := is_file(image):
        image, exif = _decoded(image), exif is not False
    elif getattr(image, "tile", None):  # it is yet to be decoded
        _check_size(image, "the picture")
    is_unseen = was_file or (image.mode == "P" and image.info.get("transparency") is None)
    if is_unseen and not keeps_alpha and image.has_transparency_data:
        image = image.convert("RGBA").convert("RGB")
    if exif and image.getexif().get(_ORIENTATION, 1) != 1:
        from PIL.ImageOps import exif_transpose

        image = exif_transpose(image)
    if not (image.width and image.height):
        raise ValueError(f"the picture is empty: it is {image.width} wide and {image.height} high")
    return image


def _decoded(file: Any) -> Any:
    try:
        import PIL.Image
    except ImportError:
        raise ImportError("opening a picture's file needs Pillow: pip install pillow") from None
    is_path = isinstance(file, str | os.PathLike)
    name = repr(os.fsdecode(file)[:200]) if is_path else f"a file of {len(file)} bytes"
    if is_path and not os.path.exists(file):
        raise FileNotFoundError(
            f"there is no file {name}; nothing is downloaded, so fetch it first"
        )
    formats = [*_FORMATS, *({"HEIF"} & PIL.Image.OPEN.keys())]  # which a plugin may have added
    with open(file, "rb") if is_path else io.BytesIO(file) as stream:
        try:
            _check_size(image := PIL.Image.open(stream, formats=formats), name)
            image.load()
            image.getexif()  # which a TIFF reads from the file
        except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
            raise _too_large(name) from None
        except PIL.UnidentifiedImageError:
            raise ValueError(f"{name} is none of {', '.join(formats)}") from None
        except (OSError, SyntaxError, EOFError) as error:
            raise ValueError(f"{name} is damaged: {error}") from None
    return image


def _check_size(image: Any, name: str) -> None:
    limit = sys.modules["PIL.Image"].MAX_IMAGE_PIXELS
    if limit is not None and image.width * image.height > limit:
        raise _too_large(f"{name}, {image.width} wide and {image.height} high,")


def _too_large(name: str) -> ValueError:
    return ValueError(
        f"{name} has more pixels than Pillow's limit of "
        f"{sys.modules['PIL.Image'].MAX_IMAGE_PIXELS:,}; if you trust it, raise "
        "PIL.Image.MAX_IMAGE_PIXELS"
    )


def mode_of(image: Any, pixel: str = "rgb") -> tuple[str, str]:
    """The mode to read it in, and that mode's format. `pixel` is the caller's, and has to agree."""
    is_gray = image.mode.partition(";")[0] in _GRAY_MODES
    if image.mode[0] in "IF":  # converting would clip them at 255
        mode, stored = image.mode, "gray"
    elif image.has_transparency_data:
        mode, stored = "RGBA", "rgba"
    else:
        mode, stored = ("L", "gray") if is_gray else ("RGB", "rgb")
    if pixel != "rgb" and colours_of(pixel).pixel not in (
        "rgb",
        stored,
        "gray" if is_gray else stored,
    ):
        raise ValueError(
            f"pixel={pixel!r} contradicts a PIL image of the mode {image.mode!r}; leave it out. "
            "order= names the tensor's channels, and np.asarray(image) takes any pixel="
        )
    return mode, stored


def pil_pixels(image: Any, pixel: str) -> tuple[NDArray, str]:
    """As `np.asarray` has them, with their format."""
    mode, stored = mode_of(image, pixel)
    return np.asarray(image if image.mode == mode else image.convert(mode)), stored


def is_in_blocks(image: Any) -> bool:
    """Whether it is so large that Pillow splits it, or would split its conversion."""
    return bool(4 * image.width * image.height > sys.modules["PIL.Image"].core.get_block_size())


def pil_memory(image: Any, backdrop: Backdrop | None) -> tuple[NDArray, str]:
    """With its format. It is the picture's own, if that is in one block and in RGB."""
    if not is_in_blocks(image):
        return _in_one_block(image, backdrop)
    whole: Any = None
    for top, bottom in _strips(image):
        strip, stored = rows_of(image, top, bottom, backdrop)
        whole = np.empty((image.height, *strip.shape[1:]), strip.dtype) if whole is None else whole
        whole[top:bottom] = strip
    return whole, stored


def rows_of(image: Any, top: int, bottom: int, backdrop: Backdrop | None) -> tuple[NDArray, str]:
    return _in_one_block(image.crop((0, top, image.width, bottom)), backdrop, is_fresh=True)


def _strips(image: Any) -> Iterator[tuple[int, int]]:
    rows = max(STRIP_BYTES // (4 * image.width), 1)
    return ((top, min(top + rows, image.height)) for top in range(0, image.height, rows))


def _in_one_block(
    image: Any, backdrop: Backdrop | None, is_fresh: bool = False
) -> tuple[NDArray, str]:
    pillow, (mode, stored) = sys.modules["PIL.Image"], mode_of(image)
    if mode not in _BORROWED:
        return np.asarray(image), stored
    image.load()
    # Exporting a picture that lies in another's memory crashes Pillow. Those of RGB always say so.
    if image.mode != mode or not (is_fresh or (mode == "RGB" and not image.readonly)):
        image = image.convert(mode)
    if mode == "RGBA" and backdrop and backdrop.truncates:  # which it does only to arrays
        canvas = pillow.new(mode, image.size, backdrop.colour)
        image, mode, stored = pillow.alpha_composite(canvas, image).convert("RGB"), "RGB", "rgb"
    if (
        pillow.core.get_alignment() > 1
        or is_in_blocks(image)
        or not hasattr(image, "__arrow_c_array__")
    ):
        return np.asarray(image), stored
    _, capsule = image.__arrow_c_array__()
    array = _ArrowArray.from_address(_capsule_pointer(capsule, b"arrow_array"))
    shape = (image.height, image.width, 1 if mode == "L" else 4)
    address = (array if mode == "L" else _ArrowArray.from_address(array.children[0])).buffers[1]
    memory: Any = owned_by(capsule, address, shape[0] * shape[1] * shape[2])
    return np.ndarray(shape, BYTE, memory), _BORROWED[mode]
