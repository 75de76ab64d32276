"""Format code states the fact; `naming_file` adds which file it is about."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .._extras import imported


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """The innermost one wins, so a bad input is not blamed on the output being written."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno:
            error.filename = os.fspath(path)
        raise
    except (ValueError, TypeError) as error:
        if hasattr(error, "path"):
            raise
        kind = ValueError if isinstance(error, UnicodeError) else type(error)
        named = kind(f"{os.fspath(path)!r}: {error}")
        named.path = path  # type: ignore[union-attr]
        raise named from None


@contextmanager
def naming_tensor(name: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise about_tensor(name, error) from None


def library_for(module: str, package: str, path: Path) -> Any:
    """The optional library that owns a file's format."""
    return imported(module, package, f"reading {os.fspath(path)!r}")


@contextmanager
def read_by_library(format_name: str) -> Iterator[None]:
    """Another library may raise anything for a damaged file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.filename):
            raise
        reason = str(error).partition("\n")[0][:400] or type(error).__name__
        raise ValueError(f"it cannot be read as {format_name}: {reason}") from None


def about_tensor(name: str, error: Exception) -> Exception:
    return type(error)(f"tensor {quoted(name)}: {error}")


def quoted(name: object) -> str:
    """A name from a file, which may be of any length."""
    text = repr(name)
    return text if len(text) <= 200 else f"{text[:200]}..."
