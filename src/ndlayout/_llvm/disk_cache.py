"""Kernels, and descriptions of CPUs, on disk. Whatever goes wrong here costs only a recompile."""

import contextlib
import importlib.util
import os
import re
import stat
from functools import cache

from .._platform import Folder, is_private, private_folder, user_cache_folder

# The entries whose names share a first digit share a sixteenth of the 32 MiB, so that a write
# has to look at only those.
SHARE_BYTES = 2 << 20

_SHARED_MODULES = (
    "_background",
    "_caches",
    "_dtypes",
    "_expr",
    "_platform",
    "_symbols",
    "_settings",
    "_text",
)
_DIGEST_BYTES = 16
_DISK_BLOCK = 4096
_OURS = r"[0-9a-f]{32}\.(kernel|cpu)(\.[0-9a-f]{16})?"  # an entry, or an unfinished one


def read(key: str, kind: str = "kernel") -> bytes | None:
    try:
        with _folder() as folder, open(_name(key, kind), "rb", opener=folder.open) as file:
            status = os.fstat(file.fileno())
            if not (stat.S_ISREG(status.st_mode) and is_private(file.fileno())):
                return None
            stored = file.read(min(status.st_size, SHARE_BYTES))
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write(key: str, code: bytes, kind: str = "kernel") -> None:
    name = _name(key, kind)
    temporary = f"{name}.{os.urandom(8).hex()}"
    with contextlib.suppress(OSError), _folder(create=True) as folder:
        at, prefix = folder
        try:
            with open(temporary, "xb", opener=folder.open) as file:
                file.write(_digest(key, code) + code)
            os.replace(prefix + temporary, prefix + name, src_dir_fd=at, dst_dir_fd=at)
        except BaseException:
            _delete(folder, temporary)
            raise
        _trim(folder, name[0])


@cache
def generator_version(for_gpu: bool = False) -> str:
    """Changes whenever the same description could give other code."""
    llvmlite = importlib.util.find_spec("llvmlite")
    paths = [os.path.join(os.path.dirname(str(llvmlite and llvmlite.origin)), "_version.py")]
    paths += generator_sources(for_gpu)
    sources = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=0) as file:
            sources.append(file.read())
    return _digest("", b"".join(sources)).hex()


def generator_sources(for_gpu: bool) -> list[str]:
    """The files of a back end and of the layers below it, which are all that it can import."""
    package = os.path.dirname(os.path.dirname(__file__))
    paths = [os.path.join(package, f"{name}.py") for name in _SHARED_MODULES]
    for layer in "_cuda" if for_gpu else "_cpu", "_llvm", "_lower", "_layout":
        for folder, inner, names in os.walk(os.path.join(package, layer)):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            paths += [os.path.join(folder, name) for name in sorted(names) if ".py" in name]
    return paths


def _usual_folder() -> str:
    if not os.path.isabs(home := user_cache_folder()):
        raise FileNotFoundError("the user has no home")
    return os.path.join(home, "ndlayout")


def _folder(create: bool = False) -> contextlib.AbstractContextManager[Folder]:
    path = os.environ.get("NDLAYOUT_CACHE_DIR") or _usual_folder()
    if create:
        os.makedirs(path, mode=0o700, exist_ok=True)
    return private_folder(path)


def _delete(folder: Folder, name: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(folder.prefix + name, dir_fd=folder.descriptor)


def _trim(folder: Folder, digit: str) -> None:
    """Deletes a share's least recently used entries until the rest fit."""
    entries = []
    for name in folder.names():
        if name[0] == digit and re.fullmatch(_OURS, name):
            with contextlib.suppress(OSError):  # another process is trimming too
                status = os.lstat(folder.prefix + name, dir_fd=folder.descriptor)
                entries.append((max(status.st_atime, status.st_mtime), status.st_size, name))
    room = SHARE_BYTES
    for _, size, name in sorted(entries, reverse=True):
        on_disk = (size // _DISK_BLOCK + 1) * _DISK_BLOCK
        if on_disk <= room:
            room -= on_disk
        else:
            _delete(folder, name)


def _name(key: str, kind: str) -> str:
    return f"{_digest(key, b'').hex()}.{kind}"


def _digest(key: str, code: bytes) -> bytes:
    """Against damage, not forgery. Loading `hashlib` would take as long as a first call."""
    data = key.encode() + code
    return importlib.util.source_hash(data) + importlib.util.source_hash(data + b".")
