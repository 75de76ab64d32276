"""Object code on disk. Whatever goes wrong here costs only a recompile."""

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = 32


def read(key: str) -> bytes | None:
    try:
        with open(_path(key), "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            stored = file.read()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        path = _path(key)
        descriptor, temporary = tempfile.mkstemp(dir=path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)


def _path(key: str) -> Path:
    folder = Path(os.environ.get("NDLAYOUT_CACHE_DIR") or platformdirs.user_cache_dir("ndlayout"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        raise PermissionError(f"others can write to {folder}")
    return folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _is_private(status: os.stat_result) -> bool:
    """The cache holds code that will run, so no other user may have been able to put it there."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
