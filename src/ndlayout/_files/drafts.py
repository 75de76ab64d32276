"""Files that take their names only once they are whole."""

import errno
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import naming_file

_DESCRIPTORS = Path("/proc/self/fd")


class Draft:
    """A file on its way to `path`. Closing it removes all but what was published.

    Where Linux allows, it has no name while it is written, so even SIGKILL leaves nothing behind.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.hidden = path, hidden_beside(path)
        with _blaming(path):
            if path.is_dir():
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            self.file: BinaryIO = _nameless(path.parent) or open(self.hidden, "xb+")  # noqa: SIM115
        with suppress(OSError):  # there is no earlier file, or the file system has no modes
            os.fchmod(self.file.fileno(), stat.S_IMODE(path.stat().st_mode))

    def finish(self) -> None:
        """From now on it is whole, under its hidden name."""
        if self.file.closed:
            return
        with _blaming(self.path), self.file:
            if not self.hidden.exists():
                descriptor = self.file.fileno()
                # Python follows the link only if it is given a descriptor, which goes unused.
                os.link(_DESCRIPTORS / str(descriptor), self.hidden, src_dir_fd=descriptor)

    def publish(self) -> None:
        self.finish()
        with _blaming(self.path):
            os.replace(self.hidden, self.path)

    def close(self) -> None:
        self.hidden.unlink(missing_ok=True)
        with suppress(OSError):  # it could not be flushed, which is why it is being given up
            self.file.close()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block succeeds."""
    draft = Draft(path)
    try:
        with naming_file(path):
            yield draft.file
        draft.publish()
    finally:
        draft.close()


def hidden_beside(path: Path) -> Path:
    name = os.fsencode(path.name)[:200].decode(errors="ignore")  # the limit is 255 bytes
    return path.with_name(f".{name}.{os.urandom(6).hex()}.tmp")


def intended(name: str) -> str:
    """The name that a hidden one stands in for; any other as it is."""
    return re.sub(r"(^|/)\.([^/]+)\.[0-9a-f]{12}\.tmp$", r"\1\2", name)


def _nameless(folder: Path) -> BinaryIO | None:
    if hasattr(os, "O_TMPFILE") and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "wb")
    return None


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """The hidden name would mean nothing to a user."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
