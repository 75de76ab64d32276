"""The pictures of Pillow, as arrays. It is not imported for that."""

import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._core import owned_by
from .._dtypes import NDArray
from ._formats import BYTE, colours_of

STRIP_BYTES = 2 << 20  # of a picture that Pillow holds in several blocks
_GRAY_MODES = "1", "L", "LA", "I", "F"
_BORROWED = {"RGB": "rgb0", "RGBA": "rgba", "L": "gray"}  # as Pillow holds them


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


def mode_of(image: Any, pixel: str = "rgb") -> tuple[str, str]:
    """The mode to read it in, and that mode's format. `pixel` is the caller's, and has to agree."""
    is_gray = image.mode.partition(";")[0] in _GRAY_MODES
    if image.mode[0] in "IF":  # converting would clip them at 255
        mode, stored = image.mode, "gray"
    elif image.has_transparency_data:
        mode, stored = "RGBA", "rgba"
    else:
        mode, stored = ("L", "gray") if is_gray else ("RGB", "rgb")
    agreeing = "rgb", stored, "gray" if is_gray else stored
    if pixel != "rgb" and colours_of(pixel).pixel not in agreeing:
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


def is_borrowed(image: Any) -> bool:
    """Exporting a picture in another's memory crashes Pillow. One of RGB always says if it is."""
    is_plain = image.mode == "RGB" and not image.has_transparency_data
    return is_plain and not image.readonly and not is_in_blocks(image)


def pil_memory(image: Any) -> tuple[NDArray, str]:
    """With its format. It is the picture's own, if that is in one block and in RGB."""
    if not is_in_blocks(image):
        return _in_one_block(image)
    whole: Any = None
    for top, bottom in _strips(image):
        strip, stored = rows_of(image, top, bottom)
        whole = np.empty((image.height, *strip.shape[1:]), strip.dtype) if whole is None else whole
        whole[top:bottom] = strip
    return whole, stored


def over(image: Any, colour: str) -> Any:
    canvas = sys.modules["PIL.Image"].new("RGBA", image.size, colour)
    canvas.alpha_composite(image.convert("RGBA"))
    return canvas.convert("RGB")


def rows_of(image: Any, top: int, bottom: int) -> tuple[NDArray, str]:
    return _in_one_block(image.crop((0, top, image.width, bottom)), is_fresh=True)


def _strips(image: Any) -> Iterator[tuple[int, int]]:
    rows = max(STRIP_BYTES // (4 * image.width), 1)
    return ((top, min(top + rows, image.height)) for top in range(0, image.height, rows))


def _in_one_block(image: Any, is_fresh: bool = False) -> tuple[NDArray, str]:
    pillow, (mode, stored) = sys.modules["PIL.Image"], mode_of(image)
    if mode not in _BORROWED:
        return np.asarray(image), stored
    image.load()
    if not (is_borrowed(image) or (is_fresh and image.mode == mode)):
        image = image.convert(mode)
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
