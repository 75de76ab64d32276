"""All that the Python code does differently on Windows, macOS and Linux.

Each section has what the systems share, then Windows' way, then that of the others.
"""

import ctypes
import errno
import io
import mmap
import os
import stat
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from pathlib import Path

if sys.platform == "win32":
    import _thread
    import _winapi
    import msvcrt
    import time

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _security = ctypes.WinDLL("advapi32", use_last_error=True)

    def _handle(descriptor: int) -> ctypes.c_void_p:
        return ctypes.c_void_p(msvcrt.get_osfhandle(descriptor))

    def _check(succeeded: int) -> None:
        if not succeeded:
            raise ctypes.WinError(ctypes.get_last_error())

    def _fetched(function: Callable[..., int], *args: object) -> "ctypes.Array[ctypes.c_char]":
        """Calls a function whose last arguments are a buffer, its size and the size needed."""
        size = ctypes.c_uint32()
        function(*args, None, 0, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        _check(function(*args, buffer, size, ctypes.byref(size)))
        return buffer

else:
    import fcntl


# The processor


def cores() -> int:
    """How many this process should keep busy."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    if sys.platform == "darwin":  # a call would wait for the efficiency cores
        return _sysctl("hw.perflevel0.logicalcpu") or os.cpu_count() or 1
    return os.cpu_count() or 1


def cache_sizes() -> dict[str, Any]:
    """The fields of a `Memory`, as far as the system tells."""
    sizes: dict[str, Any] = {}
    for level, nbytes, ways, line in _data_caches():
        if level == 1 and nbytes:
            sizes |= {"first_cache": nbytes} | ({"ways": ways} if ways else {})
            sizes |= {"line": line} if line else {}
        elif level == 2 and nbytes:
            sizes["second_cache"] = nbytes
    return sizes


def _data_caches() -> Iterator[tuple[int, int, int, int]]:
    """The level, bytes, ways and line size of each that the first core has. 0 is unknown."""
    if sys.platform == "win32":
        records = ctypes.create_string_buffer(1 << 16)
        size = ctypes.c_uint32(len(records))
        if _kernel.GetLogicalProcessorInformation(records, ctypes.byref(size)):
            for record in struct.iter_unpack("<QI4xBBHII4x", records.raw[: size.value]):
                processors, relation, level, ways, line, nbytes, kind = record
                if processors & 1 and relation == 2 and kind != 1:  # a cache, not for instructions
                    yield level, nbytes, ways, line
    elif sys.platform == "darwin":
        yield 1, _sysctl("hw.perflevel0.l1dcachesize"), 0, _sysctl("hw.cachelinesize")
        # A cluster shares the second cache. The planner's sets need a power of two.
        share = _sysctl("hw.perflevel0.l2cachesize") // (_sysctl("hw.perflevel0.cpusperl2") or 1)
        yield 2, 1 << share.bit_length() >> 1, 0, 0
    else:
        from pathlib import Path

        for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
            with suppress(OSError, ValueError):
                level, kind, size, ways, line = (
                    (folder / name).read_text().strip()
                    for name in (
                        "level",
                        "type",
                        "size",
                        "ways_of_associativity",
                        "coherency_line_size",
                    )
                )
                if kind != "Instruction":
                    yield int(level), int(size.removesuffix("K")) << 10, int(ways), int(line)


@cache
def _sysctl(name: str) -> int:
    """0 if macOS does not know it. A value of 4 bytes fills the low half."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    call = ctypes.CDLL(None).sysctlbyname
    call(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def kernel_triple(triple: str) -> str:
    """This system's calling convention and reserved registers, in the ELF that the linker reads."""
    return triple if "linux" in triple else f"{triple}-elf"


# The process


def around_forks(before: Callable[[], None], after: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(before=before, after_in_parent=after, after_in_child=after)


def ending_signals() -> tuple[int, ...]:
    """Those that ask a process to end, besides Ctrl-C."""
    import signal

    if sys.platform == "win32":
        return signal.SIGTERM, signal.SIGBREAK
    return signal.SIGTERM, signal.SIGHUP


def command_line(words: Sequence[str]) -> str:
    """For the user to paste into this system's shell."""
    if sys.platform == "win32":  # cmd and PowerShell share only double quotes
        plain = (word.isprintable() and not {*word} & {*" &|<>^(),;'`${}#@"} for word in words)
        return " ".join(word if word and bare else f'"{word}"' for word, bare in zip(words, plain))
    import shlex

    return shlex.join(words)


def write_unicode() -> None:
    """Windows gives a pipe or file its old code page, which has few of the world's characters."""
    if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ:
        for stream in sys.stdout, sys.stderr:
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


# A statement for a process that may abort, so that it leaves no dump and opens no dialogue.
if sys.platform == "win32":
    ABORT_QUIETLY = "import ctypes; ctypes.cdll.ucrtbase._set_abort_behavior(0, 3)"
else:
    ABORT_QUIETLY = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))"


def shared_library(name: str, version: int) -> tuple[str, str]:
    """Its folder within a Python or conda environment, and its file's name."""
    if sys.platform == "win32":
        return r"Library\bin", f"{name}.dll"
    if sys.platform == "darwin":
        return "lib", f"lib{name}.{version}.dylib"
    return "lib", f"lib{name}.so.{version}"


# Reading, writing and mapping. `read_at` and `write_at` may stop short, and leave the position.

_MOST_AT_ONCE = 1 << 30  # Windows and macOS refuse 2 GiB


def blank_pages(nbytes: int) -> mmap.mmap:
    """Read-only zeros that take no memory, though Windows counts them against its paging file."""
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes, access=mmap.ACCESS_READ)
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE, mmap.PROT_READ)


def first_bytes(descriptor: int, nbytes: int) -> bytes:
    buffer = memoryview(bytearray(nbytes))
    return bytes(buffer[: read_at(descriptor, buffer, 0)])


def reserve(descriptor: int, start: int, nbytes: int) -> None:
    """Takes disk space now. A mapping that found the disk full would end the process."""
    if sys.platform == "linux":
        os.posix_fallocate(descriptor, start, nbytes)
    else:
        zeros, end = memoryview(bytes(1 << 20)), start + nbytes
        while start < end:
            start += write_at(descriptor, zeros[: end - start], start)


def read_ahead(descriptor: int, starts: Sequence[int], nbytes: int) -> None:
    """The system sees no pattern in such runs, and a disk is fast only with a long queue."""
    if sys.platform == "linux":
        try:
            os.preadv(descriptor, (bytearray(1),), starts[-1], getattr(os, "RWF_NOWAIT", 0))
        except BlockingIOError:  # it is not in the page cache
            for start in starts:
                os.posix_fadvise(descriptor, start, nbytes, os.POSIX_FADV_WILLNEED)
        except OSError:  # the file system does not tell
            pass


if sys.platform == "win32":
    _SHARE_READ_WRITE, _SHARE_ALL, _END_OF_FILE, _OPEN_REPARSE_POINT = 3, 7, 6, 0x200000
    _ANY_LENGTH = ctypes.c_char * 0
    _turns: dict[int, _thread.LockType] = {}

    def _opened(
        path: "str | Path",
        sharing: int,
        flags: int = 0,
        rights: int = 0,
        creation: int = _winapi.OPEN_EXISTING,
    ) -> int:
        """For reading. `os.open` would keep everyone from renaming the file."""
        handle = _kernel.CreateFileW(
            os.fspath(path), _winapi.GENERIC_READ | rights, sharing, None, creation, flags, None
        )  # a handle has only 32 bits that matter
        if handle == -1:
            code = ctypes.get_last_error()
            raise OSError(None, ctypes.FormatError(code), os.fspath(path), code)
        return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)

    def open_to_read(path: "str | Path", flags: int) -> int:
        return _opened(path, _SHARE_ALL)

    @contextmanager
    def _positioned(descriptor: int, start: int) -> Iterator[None]:
        """Windows moves the position even if it is given an offset, so threads take turns."""
        with _turns.setdefault(descriptor, _thread.allocate_lock()):
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            os.lseek(descriptor, start, os.SEEK_SET)
            try:
                yield
            finally:
                os.lseek(descriptor, position, os.SEEK_SET)

    def read_at(descriptor: int, buffer: memoryview, start: int) -> int:
        into = _ANY_LENGTH.from_buffer(buffer)
        size, count = min(buffer.nbytes, _MOST_AT_ONCE), ctypes.c_uint32()
        with _positioned(descriptor, start):
            _check(_kernel.ReadFile(_handle(descriptor), into, size, ctypes.byref(count), None))
        return count.value

    def write_at(descriptor: int, data: memoryview, start: int) -> int:
        with _positioned(descriptor, start):
            return os.write(descriptor, data[:_MOST_AT_ONCE])

    def resize(file: IO[bytes], size: int) -> None:
        """`truncate` would write all the zeros that a longer file gains."""
        file.flush()
        end = ctypes.byref(ctypes.c_int64(size))
        _check(_kernel.SetFileInformationByHandle(_handle(file.fileno()), _END_OF_FILE, end, 8))

    def map_file(descriptor: int, size: int) -> mmap.mmap:
        return mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)

else:
    _MAP_FIXED = 0x10

    def open_to_read(path: "str | Path", flags: int) -> int:
        return os.open(path, flags)

    def read_at(descriptor: int, buffer: memoryview, start: int) -> int:
        return os.preadv(descriptor, (buffer[:_MOST_AT_ONCE],), start)

    def write_at(descriptor: int, data: memoryview, start: int) -> int:
        return os.pwrite(descriptor, data[:_MOST_AT_ONCE], start)

    def resize(file: IO[bytes], size: int) -> None:
        file.truncate(size)

    def map_file(descriptor: int, size: int) -> mmap.mmap:
        """Python keeps a descriptor for each file that it maps, so this goes over blank pages."""
        pages = blank_pages(size)
        address = np.frombuffer(pages, np.uint8).ctypes.data
        call = ctypes.CDLL(None, use_errno=True).mmap
        call.restype = ctypes.c_void_p
        call.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64
        flags = mmap.MAP_SHARED | _MAP_FIXED
        if call(address, size, mmap.PROT_READ, flags, descriptor, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return pages


# Replacing files. `remove` works on a file that we have open or mapped. `locked` makes its file and
# removes it, raises OSError if it would have to wait, and is released when its process dies.


def user_suffix(folder: str) -> str:
    """For a name that is ours alone in a folder such as /tmp, where users distrust each other."""
    if sys.platform != "win32" and os.stat(folder).st_mode & stat.S_ISVTX:
        return f"-{os.geteuid()}"
    return ""


def is_planted(path: str) -> bool:
    """Whether it is no real folder, or another user took our name for it."""
    status = os.lstat(path)
    if sys.platform != "win32" and user_suffix(os.path.dirname(path)):
        return not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid()
    return not stat.S_ISDIR(status.st_mode)


def make_shared_folder(path: "Path") -> None:
    """For all who may change our files in its parent."""
    path.mkdir()
    with suppress(OSError):  # some file systems have no modes
        path.chmod(0o700 if user_suffix(str(path.parent)) else path.parent.stat().st_mode)


if sys.platform == "win32":
    _OWNER_AND_LIST, _LIST = 5, 4
    _DELETE, _OPEN_ALWAYS, _DELETE_ON_CLOSE, _SHARING_VIOLATION = 0x10000, 4, 0x4000000, 32

    class Permissions:
        """A file's access list. FAT has none."""

        def __init__(self, path: "Path") -> None:
            self._list = None
            with suppress(OSError):
                self._list = _fetched(_security.GetFileSecurityW, os.fspath(path), _LIST)

        def give_to(self, file: BinaryIO) -> None:
            if self._list:
                _security.SetFileSecurityW(os.fspath(file.name), _LIST, self._list)

    def replace_at_once(new: "Path", path: "Path") -> bool:
        try:
            os.replace(new, path)
        except PermissionError:
            return False
        return True

    def check_movable(path: "Path") -> None:
        try:
            os.close(_opened(path, _SHARE_ALL, _OPEN_REPARSE_POINT, _DELETE))
        except FileNotFoundError:
            pass
        except PermissionError as error:
            if error.winerror == _SHARING_VIOLATION:
                error.strerror = "It is open or mapped elsewhere; close it, or name another file"
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None

    def remove(path: "Path") -> None:
        """A mapped file cannot be deleted. It can be renamed, and go with its last user."""
        aside = path.with_name(f".{os.urandom(6).hex()}.old")
        with suppress(FileNotFoundError):
            os.rename(path, aside)
        with suppress(OSError):
            os.close(_opened(aside, _SHARE_ALL, _OPEN_REPARSE_POINT | _DELETE_ON_CLOSE, _DELETE))

    def sync_folder(path: "Path") -> None:
        """Windows has no call for it."""

    @contextmanager
    def locked(path: "Path", wait: bool) -> Iterator[None]:
        while True:
            try:
                descriptor = _opened(path, 0, _DELETE_ON_CLOSE, _DELETE, _OPEN_ALWAYS)
                break
            except PermissionError as error:
                if not wait or error.winerror != _SHARING_VIOLATION:
                    raise
                time.sleep(0.01)
        try:
            yield
        finally:
            os.close(descriptor)

else:

    class Permissions:
        """A file's mode, owner and group."""

        def __init__(self, path: "Path") -> None:
            self._status = path.stat()

        def give_to(self, file: BinaryIO) -> None:
            # Only root may give a file away, and some file systems have no owners or modes.
            for owner in (-1, self._status.st_gid), (self._status.st_uid, -1):
                with suppress(OSError):
                    os.fchown(file.fileno(), *owner)
            with suppress(OSError):
                os.fchmod(file.fileno(), stat.S_IMODE(self._status.st_mode) | stat.S_IWUSR)

    def replace_at_once(new: "Path", path: "Path") -> bool:
        os.replace(new, path)
        return True

    def check_movable(path: "Path") -> None:
        """An open file is no obstacle, but another user's in a folder such as /tmp is."""
        with suppress(FileNotFoundError):
            owners = 0, path.lstat().st_uid, path.parent.stat().st_uid
            if user_suffix(str(path.parent)) and os.geteuid() not in owners:
                raise OSError(errno.EPERM, "It is another user's; name another file", str(path))

    def remove(path: "Path") -> None:
        path.unlink(missing_ok=True)

    def sync_folder(path: "Path") -> None:
        with suppress(OSError):  # not every file system can
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def locked(path: "Path", wait: bool) -> Iterator[None]:
        """Where a file system has no locks, one that is waited for is granted, and no other."""
        while True:
            with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), "rb") as file:
                with suppress(*[OSError] if wait else []):
                    fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not (path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())):
                    continue  # its last holder removed it
                try:
                    yield
                finally:
                    with suppress(OSError):
                        path.unlink()
                        fcntl.flock(file, fcntl.LOCK_UN)  # a forked child has the file open too
                return


# The kernel cache. It holds code that will run, so no other user may have been able to write there.


def user_cache_folder() -> str:
    """It is not absolute if the user has no home."""
    if sys.platform == "win32":
        return os.environ.get("LOCALAPPDATA") or os.path.expanduser(r"~\AppData\Local")
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return os.environ.get("XDG_CACHE_HOME", "").strip() or os.path.expanduser(usual)


class Folder(NamedTuple):
    """An entry is `prefix + name`, with `dir_fd=descriptor`."""

    descriptor: int | None
    prefix: str

    def names(self) -> list[str]:
        return os.listdir(self.prefix if self.descriptor is None else self.descriptor)

    def open(self, name: str, flags: int) -> int:
        """An `opener`. It follows no link, and does not wait for a pipe's writer."""
        if sys.platform == "win32":
            if flags & os.O_EXCL:
                return os.open(self.prefix + name, flags)
            return _opened(self.prefix + name, _SHARE_ALL, _OPEN_REPARSE_POINT)
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=self.descriptor)


@contextmanager
def private_folder(path: str) -> Iterator[Folder]:
    """It is held open, so that the folder that was checked is the one that is used."""
    if sys.platform == "win32":  # there nobody can rename it meanwhile
        descriptor = _opened(path, _SHARE_READ_WRITE, 0x2000000)  # BACKUP_SEMANTICS: a folder
        folder = Folder(None, os.path.join(path, ""))
    else:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        folder = Folder(descriptor, "")
    try:
        if not is_private(descriptor):
            raise PermissionError(f"others can write to {path}")
        yield folder
    finally:
        os.close(descriptor)


def is_private(descriptor: int) -> bool:
    """Whether only this user and the system's administrators can change a file or folder."""
    if sys.platform == "win32":
        security = _fetched(_security.GetKernelObjectSecurity, _handle(descriptor), _OWNER_AND_LIST)
        return only_writable_by(_user(), security.raw)
    status = os.fstat(descriptor)
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return status.st_uid in (os.geteuid(), 0) and not shared


def _sid(authority: int, *parts: int) -> bytes:
    return struct.pack(f"<BB5xB{len(parts)}I", 1, len(parts), authority, *parts)


def _sid_at(data: bytes, start: int) -> bytes:
    return data[start : start + 8 + 4 * data[start + 1]]


_SYSTEM, _ADMINISTRATORS, _OWNER_RIGHTS = _sid(5, 18), _sid(5, 32, 544), _sid(3, 4)
_ONLY_READING = 0xA01200A9  # the rights to read, to list, to run and to wait, plain and generic
_ALLOW, _DENY, _ONLY_FOR_HEIRS = 0, 1, 8


def only_writable_by(user: bytes, security: bytes) -> bool:
    """Windows' rule, on a self-relative security descriptor."""
    owner, at = struct.unpack_from("<I8xI", security, 4)
    trusted = user, _SYSTEM, _ADMINISTRATORS
    if not at or not owner or _sid_at(security, owner) not in trusted:  # no list: all may write
        return False
    (count,), at = struct.unpack_from("<H", security, at + 4), at + 8
    for _ in range(count):
        kind, flags, size, rights = struct.unpack_from("<BBHI", security, at)
        grants_writing = kind != _DENY and not flags & _ONLY_FOR_HEIRS and rights & ~_ONLY_READING
        # Other kinds of entry have conditions, which are not looked into.
        if grants_writing and (
            kind != _ALLOW or _sid_at(security, at + 8) not in (*trusted, _OWNER_RIGHTS)
        ):
            return False
        at += size
    return True


if sys.platform == "win32":

    @cache
    def _user() -> bytes:
        token = ctypes.c_void_p()
        _check(_security.OpenProcessToken(ctypes.c_void_p(-1), 8, ctypes.byref(token)))  # to query
        try:
            info = _fetched(_security.GetTokenInformation, token, 1)  # it starts with a pointer
        finally:
            _kernel.CloseHandle(token)
        return _sid_at(info.raw, struct.unpack_from("<Q", info)[0] - ctypes.addressof(info))
