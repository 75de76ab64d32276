"""NumPy's .npz files: a zip archive with a .npy file for each name."""

import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
from numpy.lib.format import MAGIC_PREFIX

from .._dtypes import NDArray
from .._functions.creation import empty
from .._layout.axis import Offsets
from . import npy
from .describe import Description
from .errors import naming_file, naming_tensor, quoted
from .opaque import Declared
from .reader import Reader, require
from .regions import Gather, read_runs
from .streaming import Streamer
from .tensors import Contents, Tensor

EXTENSION = ".npz"
_OTHER_FILE = "bytes"  # the dtype of a member that is no .npy file, such as a note
_CHUNK = 1 << 20
# How far each method can shrink anything. Others, which NumPy never uses, have no such bound.
_BEST_RATIO = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra fields
_ZIP64_FIELD, _ALIGNMENT_FIELD = 20, 0xD935  # the length of the one, and the id of the other


def read(reader: Reader, description: Description) -> Contents:
    with _unzipping():
        archive = zipfile.ZipFile(reader.file)  # it owns nothing that needs closing
    members = {}
    for info in archive.infolist():
        if info.is_dir():
            continue
        name = info.filename.removesuffix(".npy")
        with naming_tensor(name):
            if name in members:
                raise ValueError("it appears twice")
            members[name] = _Member(reader, archive, info)
    by_offset = sorted(members.values(), key=lambda member: member.info.header_offset)
    for first, second in pairwise(by_offset):
        if first.start + first.info.compress_size > second.info.header_offset:
            raise ValueError(
                f"it is damaged, or a zip bomb: {quoted(first.info.filename)} overlaps "
                f"{quoted(second.info.filename)}"
            )
    tensors = {}
    for name, member in members.items():
        with naming_tensor(name):
            if name == member.info.filename and member.head(len(MAGIC_PREFIX)) != MAGIC_PREFIX:
                declared = Declared(name, _OTHER_FILE, (member.size,), EXTENSION)
                tensor = Tensor.of_bytes(member, 0, member.size, declared)
            else:
                tensor = npy.tensor_in(member, description.dtype, name)
            tensors[name] = tensor
            if member.size > tensor.nbytes + npy.LONGEST_HEADER:
                raise ValueError(
                    f"it is damaged, or a zip bomb: it has {member.size} bytes, but its array "
                    f"takes {tensor.nbytes}"
                )
    return Contents(tensors, named=True)


def write(file: BinaryIO, contents: Contents, streamer: Streamer) -> None:
    """Members are stored and aligned, so that they can be mapped."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, tensor in contents.tensors.items():
            if not isinstance(name, str) or "\0" in name:
                raise ValueError(f"{name!r} cannot name a tensor; use a string without NUL")
            tensor.check_container(EXTENSION)
            is_npy = not tensor.opaque or tensor.opaque.dtype != _OTHER_FILE
            info = zipfile.ZipInfo(f"{name}.npy" if is_npy else name)
            used = file.tell() + _LOCAL_HEADER.size + len(info.filename.encode()) + _ZIP64_FIELD
            filler = -(used + 6) % 64
            info.extra = struct.pack("<3H", _ALIGNMENT_FIELD, 2 + filler, 64) + bytes(filler)
            # Slabs arrive in any order, and a member's checksum needs its bytes in theirs.
            with streamer.scratch() as scratch:
                npy.write_tensor(scratch, tensor, streamer)
                scratch.seek(0)
                with archive.open(info, "w", force_zip64=True) as member:
                    shutil.copyfileobj(scratch, member, _CHUNK)


class _Member:
    """A member's bytes. Its checksum is checked, unless they are mapped."""

    def __init__(self, reader: Reader, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
        self._reader, self._archive, self.info, self.size = reader, archive, info, info.file_size
        self._stored = info.compress_type == zipfile.ZIP_STORED
        if info.compress_type not in _BEST_RATIO or info.flag_bits & 1:
            raise ValueError(
                "it is encrypted, or compressed with a method that NumPy does not use; unzip it"
            )
        if self.size > info.compress_size * _BEST_RATIO[info.compress_type]:
            raise ValueError(
                f"it is damaged: it claims {self.size} bytes, which its {info.compress_size} in "
                "the archive cannot hold"
            )
        if info.header_offset < 0:
            raise ValueError("it is damaged: it would start before the archive does")
        self.start = info.header_offset + _LOCAL_HEADER.size
        require(reader, self.start, "its header")
        reader.file.seek(info.header_offset)
        self.start += sum(_LOCAL_HEADER.unpack(reader.file.read(_LOCAL_HEADER.size)))
        require(reader, self.start + info.compress_size, "its data")

    def head(self, nbytes: int) -> bytes:
        with _unzipping(), self._archive.open(self.info) as stream:
            return stream.read(nbytes)

    def bytes_at(self, start: int, nbytes: int) -> NDArray:
        if self._stored and self._reader.mapped:
            return self._reader.bytes_at(self.start + start, nbytes)
        buffer = empty(nbytes, dtype=np.uint8).storage
        with self._streaming() as gather:
            gather(buffer, np.array([start]))
        return buffer

    @contextmanager
    def gathering(self, in_order: bool) -> Iterator[Gather]:
        if self._stored:
            if not self._reader.mapped:
                with self._streaming():
                    pass
            yield lambda buffer, starts: self._reader.gather(buffer, self.start + starts)
        elif in_order:
            with self._streaming() as gather:
                yield gather
        else:  # a compressed stream cannot go back
            with tempfile.TemporaryFile() as inflated:
                self._inflate_to(inflated)
                yield partial(read_runs, inflated.fileno())

    def _inflate_to(self, file: IO[bytes]) -> None:
        buffer = np.empty(_CHUNK, np.uint8)
        with naming_file(Path(tempfile.gettempdir())), self._streaming() as gather:
            for start in range(0, self.size, _CHUNK):
                gather(chunk := buffer[: self.size - start], np.array([start]))
                file.write(chunk.data)
            file.flush()

    @contextmanager
    def _streaming(self) -> Iterator[Gather]:
        def gather(buffer: NDArray, starts: Offsets) -> None:
            with self._blamed():
                # From Python 3.12, `seek` may give up the checksum.
                while stream.read(min(starts.item() - stream.tell(), _CHUNK)):
                    pass
                for start in range(0, buffer.size, _CHUNK):
                    chunk = buffer[start : start + _CHUNK]
                    if len(data := stream.read(chunk.size)) < chunk.size:
                        raise EOFError(f"it has less than the {self.size} bytes that it claims")
                    chunk.data[:] = data

        with self._archive.open(self.info) as stream:
            yield gather
            with self._blamed():
                while stream.read(_CHUNK):  # the checksum is compared at the end
                    pass

    @contextmanager
    def _blamed(self) -> Iterator[None]:
        name = self.info.filename.removesuffix(".npy")
        with naming_file(self._reader.path), naming_tensor(name), _unzipping():
            yield


@contextmanager
def _unzipping() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, UnicodeError) as error:
        raise ValueError(
            f"it is not a .npz file, or is truncated or damaged: {str(error)[:200]}"
        ) from None
