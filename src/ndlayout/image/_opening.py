"""Opens the files of pictures with Pillow, and turns pictures by their EXIF tags."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._extras import imported
from ._formats import Size
from ._pillow import is_pil_image

# Pillow goes by the content, and some of its other readers start programs.
_FORMATS = "JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000"
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # an EXIF tag, and its values
_PNG_TAGS = b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp"


def is_file(image: Any) -> bool:
    """A path, the bytes of a file, or an open one."""
    if isinstance(image, memoryview):
        return image.ndim == 1
    return isinstance(image, str | bytes | bytearray | os.PathLike) or hasattr(type(image), "read")


def opens(image: Any) -> bool:
    return is_pil_image(image) or is_file(image) or type(image) is Opened


class Opened:
    """A file or a PIL image. Its `size` is known before a file is decoded.

    By default only a file is turned by its EXIF tag. Without `keeps_alpha` it loses the
    transparency that transformers does not see: a palette's, and all of a file's but a colour key.
    """

    def __init__(
        self, source: Any, exif: bool | None, keeps_alpha: bool = True, name: str = ""
    ) -> None:
        if exif not in (None, True, False):
            raise ValueError(f"exif must be True, False or None, not {exif!r}")
        self.is_file, self.keeps_alpha = is_file(source), keeps_alpha
        self.turns = self.is_file if exif is None else exif
        self.name, self.image, self._decoded = name or "the picture", source, None
        if self.is_file:
            self._open(source)
        if self.is_file or getattr(self.image, "tile", None):  # it is yet to be decoded
            self._check_limit(self.image.size)
        with self._errors():
            if not self.is_file:
                self.image.load()
            orientation = self.image.getexif().get(_ORIENTATION, 1) if self.turns else 1
        self.turns = orientation != 1
        if 0 in self.image.size:
            raise ValueError(f"{self.name} is empty: its width and height are {self.image.size}")
        # A TIFF's size is turned already.
        is_sideways = orientation in _SIDEWAYS and self.image.format != "TIFF"
        width, height = self.image.size
        self.size: Size = (width, height) if is_sideways else (height, width)

    def decoded(self) -> Any:
        """A PIL image of that size."""
        if self._decoded is None:
            image = self.image
            with self._errors():
                image.load()
            key = image.info.get("transparency")
            is_unseen = self.is_file or (image.mode == "P" and key is None)
            if is_unseen and not self.keeps_alpha and image.has_transparency_data:
                image = (image.convert("RGBA") if isinstance(key, bytes) else image).convert("RGB")
            if self.turns:
                from PIL.ImageOps import exif_transpose

                image = exif_transpose(image)
            if image.size != self.size[::-1]:
                raise ValueError(f"{self.name} is damaged: its header has another size")
            self._decoded = self.image = image
        return self._decoded

    def close(self) -> None:
        self.image = self._decoded = None

    def _open(self, file: Any) -> None:
        pillow = imported("PIL.Image", "pillow", "opening a picture's file")
        self._formats = [*_FORMATS, *({"HEIF"} & pillow.OPEN.keys())]  # from a plugin
        if isinstance(file, str | os.PathLike):
            self.name = repr(os.fsdecode(file)[:200])
            if not os.path.exists(file):
                raise FileNotFoundError(
                    f"there is no file {self.name}; nothing is downloaded, so fetch it first"
                )
            with open(file, "rb") as stream:
                if stream.seekable():  # so that a long file of another kind is not read
                    with self._errors():
                        pillow.open(stream, formats=self._formats)
                data = _contents(stream)
        else:
            data = _contents(file) if hasattr(file, "read") else bytes(file)
            self.name += f", a file of {len(data)} bytes,"
        with self._errors():
            self.image = pillow.open(io.BytesIO(data), formats=self._formats)
        if self.image.format == "PNG" and not any(tag in data for tag in _PNG_TAGS):
            self.turns = False  # asking would decode it

    @contextmanager
    def _errors(self) -> Iterator[None]:
        pillow = sys.modules["PIL.Image"]
        try:
            yield
        except (pillow.DecompressionBombError, pillow.DecompressionBombWarning):
            raise self._too_large() from None
        except pillow.UnidentifiedImageError:
            raise ValueError(f"{self.name} is none of {', '.join(self._formats)}") from None
        except (OSError, SyntaxError, EOFError) as error:
            raise ValueError(f"{self.name} is damaged: {error}") from None

    def _check_limit(self, size: tuple[int, int]) -> None:
        limit = sys.modules["PIL.Image"].MAX_IMAGE_PIXELS
        if limit is not None and size[0] * size[1] > limit:
            raise self._too_large()

    def _too_large(self) -> ValueError:
        return ValueError(
            f"{self.name} has more pixels than Pillow's limit of "
            f"{sys.modules['PIL.Image'].MAX_IMAGE_PIXELS:,}; if you trust it, raise "
            "PIL.Image.MAX_IMAGE_PIXELS"
        )


def _contents(stream: Any) -> bytes:
    """From its start, as Pillow reads it."""
    if hasattr(stream, "seekable") and stream.seekable():
        stream.seek(0)
    if not isinstance(data := stream.read(), bytes):
        raise TypeError(
            f"a picture's file must be open in the mode 'rb', but it gives {type(data).__name__}"
        )
    return data
