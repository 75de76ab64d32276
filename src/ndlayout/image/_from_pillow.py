"""PIL images and files as the arrays that `to_tensor` reads."""

from collections.abc import Mapping
from typing import Any

from . import _pillow as pillow
from ._filters import ANTIALIASED
from ._frames import Frame
from ._opening import Opened, opens
from ._rendering import in_strips, shrinks_in_strips
from ._settings import Settings


def as_frames(image: Any, settings: Settings, keywords: Mapping[str, Any]) -> tuple[Any, str]:
    """One or a list, with the format of those that are arrays. `keywords` has no defaults."""
    is_list, pixel = type(image) in (list, tuple), keywords.get("pixel", "rgb")
    frames = [
        _array_of(entry, settings, keywords, is_list) if opens(entry) else (entry, "")
        for entry in (image if is_list else [image])
    ]
    if len({stored for _, stored in frames}) > 1:
        return [_framed(array, stored, pixel) for array, stored in frames], "rgb"
    return [array for array, _ in frames] if frames[1:] else frames[0][0], frames[0][1]


def _framed(image: Any, stored: str, pixel: str) -> Any:
    """So that it has its own format."""
    if not stored and (pixel == "rgb" or type(image) is Frame):
        return image
    return Frame(stored or pixel, image)


def _array_of(
    picture: Any, settings: Settings, keywords: Mapping[str, Any], is_listed: bool
) -> tuple[Any, str]:
    """With its format. A large picture may come resized, if resizing it again changes nothing."""
    opened = picture if type(picture) is Opened else Opened(picture, keywords.get("exif"))
    (geometry, filtering, _), image = settings, opened.decoded()
    opened.close()
    mode, _ = pillow.mode_of(image, keywords.get("pixel", "rgb"))
    is_whole = not (keywords.keys() & {"roi", "affine", "rotate", "mirror"})
    is_antialiased = filtering.antialias and filtering.resample in ANTIALIASED
    has_bytes = mode in ("RGB", "L") and filtering.backend != "torchvision-float"
    if is_whole and is_antialiased and has_bytes and filtering.order in ("rgb", "bgr"):
        size = geometry.resized_of(image.height, image.width)
        would_wait = is_listed and opened.is_file
        if shrinks_in_strips(image, size, would_wait) and geometry.resized_of(*size) == size:
            return in_strips(image, size, filtering), "rgb"
    if mode == "RGBA" and filtering.background and filtering.background.truncates:
        image = pillow.over(image, filtering.background.colour)  # only arrays are truncated
    return pillow.pil_memory(image)
