"""GGUF files of versions 2 and 3: typed metadata, then tensors of plain dtypes or of blocks."""

import re
import struct
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .. import _dtypes
from .._layout import Layout
from .._layout.errors import MAX_RANK, Shape
from ..weights._ggml import BLOCKS
from .decoded import Decoded
from .errors import naming_file, naming_tensor, quoted
from .opaque import Declared
from .reader import LARGEST_HEADER, Reader, require
from .safetensors import FRAMEWORK
from .sources import InFile
from .streaming import Streamer
from .tensors import Contents, Tensor

EXTENSION = ".gguf"

_MAGIC, _ALIGNMENT = b"GGUF", "general.alignment"
_LONGEST_NAME, _DEEPEST = 63, 8
SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.I | re.S)
_TEXT, _LIST = 8, 9
_NUMBERS = {kind: np.dtype(code) for kind, code in enumerate("BbHhIif?  Qqd") if code != " "}
_PLAIN = {
    0: "float32",
    1: "float16",
    28: "float64",
    30: "bfloat16",
    43: "float8_e4m3fn",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
}
# fmt: off
_NAMES = {
    2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K",
    12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS",
    19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0",
}
# What "general.file_type" says of a file whose weights are mostly of one type.
FILE_TYPES = {
    "float32": 0, "float16": 1, "bfloat16": 32, "float8_e4m3fn": 42, "gguf:Q4_0": 2, "gguf:Q4_1": 3,
    "gguf:Q8_0": 7, "gguf:Q5_0": 8, "gguf:Q5_1": 9, "gguf:Q2_K": 10, "gguf:Q3_K": 11,
    "gguf:Q4_K": 14, "gguf:Q5_K": 16, "gguf:Q6_K": 18, "gguf:IQ2_XXS": 19, "gguf:IQ2_XS": 20,
    "gguf:IQ3_XXS": 23, "gguf:IQ1_S": 24, "gguf:IQ4_NL": 25, "gguf:IQ3_S": 26, "gguf:IQ2_S": 29,
    "gguf:IQ4_XS": 30, "gguf:IQ1_M": 31, "gguf:TQ1_0": 36, "gguf:TQ2_0": 37, "gguf:MXFP4": 38,
    "gguf:NVFP4": 39, "gguf:Q1_0": 40, "gguf:Q2_0": 41,
}
# fmt: on
# Each block type's number, and the values and the bytes of a block.
_BLOCKED = {
    name: (number, BLOCKS[name].size, BLOCKS[name].record.itemsize)
    for number, name in _NAMES.items()
}


def read(reader: Reader, open_part: Callable[[Path], Reader]) -> Contents:
    """Any part of a split file stands for all of it."""
    contents = _read_part(reader)
    count = contents.metadata.get("split.count", 0)
    if isinstance(count, np.integer) and count > 1:
        if not (name := SPLIT.fullmatch(reader.path.name)) or int(name[2]) != count:
            raise ValueError(
                f"it is one of {count} parts, but its name does not lead to the others; name it "
                f"as in model-00001-of-{count:05}.gguf"
            )
        contents = Contents({}, True)
        for number in range(1, int(count) + 1):
            path = reader.path.with_name(f"{name[1]}-{number:05}-of-{name[2]}{name[3]}")
            with naming_file(path):
                part = _read_part(open_part(path))
                if both := part.tensors.keys() & contents.tensors.keys():
                    raise ValueError(f"an earlier part has {quoted(min(both))} too")
            contents.tensors |= part.tensors
            contents.metadata = contents.metadata or part.metadata
    contents.metadata = {k: v for k, v in contents.metadata.items() if not k.startswith("split.")}
    return contents


def write(file: BinaryIO, contents: Contents, streamer: Streamer) -> None:
    (header, stored), alignment = _header_of(contents), alignment_of(contents.metadata)
    file.write(header)
    for tensor in stored:
        streamer.append(file, tensor)
        file.write(bytes(-tensor.nbytes % alignment))


def header_bytes(contents: Contents) -> int:
    """The same whatever types the tensors have."""
    bytes_ = np.dtype(np.int8)
    blanks = {
        n: Tensor(t.source, Layout("C", (t.opaque or t.layout).shape), bytes_)
        for n, t in contents.tensors.items()
    }
    return len(_header_of(replace(contents, tensors=blanks))[0])


def _header_of(contents: Contents) -> tuple[bytes, list[Tensor]]:
    """With the tensors whose bytes follow it."""
    alignment, end, stored = alignment_of(contents.metadata), 0, []
    # What .safetensors added on the way is no part of the model.
    metadata = {
        k: v
        for k, v in contents.metadata.items()
        if not (isinstance(v, str) and FRAMEWORK.get(k) == v)
    }
    header = bytearray(_MAGIC + struct.pack("<IQQ", 3, len(contents.tensors), len(metadata)))
    for key, value in metadata.items():
        try:
            kind, data = _typed(value)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"metadata {quoted(key)}: {error}") from None
        header += _text(key) + struct.pack("<I", kind) + data
    for name, tensor in contents.tensors.items():
        with naming_tensor(name):
            kind, shape, payload = _as_stored(tensor)
            if len(text := _text(name)) > 8 + _LONGEST_NAME:
                raise ValueError(
                    f"GGUF allows a name of {_LONGEST_NAME} bytes, not {len(text) - 8}; rename it"
                )
        header += text + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], kind, end)
        end += payload.nbytes + -payload.nbytes % alignment
        stored.append(payload)
    return bytes(header) + bytes(-len(header) % alignment), stored


class _Header:
    """Every count is checked against the bytes that are left, before anything is made for it."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.read, self.end = reader, reader.file.read, 0
        reader.file.seek(0)

    def expect(self, nbytes: int, subject: str) -> None:
        require(self.reader, self.end + nbytes, subject)
        if self.end + nbytes > LARGEST_HEADER:
            raise ValueError(
                f"it is damaged: with {subject}, its header has over {LARGEST_HEADER} bytes"
            )

    def take(self, nbytes: int, subject: str = "its header") -> bytes:
        self.expect(nbytes, subject)
        self.end += nbytes
        return self.read(nbytes)

    def number(self, nbytes: int) -> int:
        return int.from_bytes(self.take(nbytes), "little")

    def text(self) -> str:
        return self.take(self.number(8), "a string").decode(errors="surrogateescape")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _TEXT:
            return self.text()
        if kind != _LIST:
            return self.numbers(kind, 1)[0]
        kind, count = self.number(4), self.number(8)
        if kind not in (_TEXT, _LIST):
            return self.numbers(kind, count)
        if depth == _DEEPEST:
            raise ValueError(f"it is damaged: its metadata has lists over {_DEEPEST} deep")
        self.expect(8 * count, f"a list of {count} entries")
        return [self.value(kind, depth + 1) for _ in range(count)]

    def numbers(self, kind: int, count: int) -> Any:
        if kind not in _NUMBERS:
            raise ValueError(f"it is damaged: its metadata has the unknown type {kind}")
        data = self.take(count * _NUMBERS[kind].itemsize, f"a list of {count} numbers")
        return np.frombuffer(data, _NUMBERS[kind])


def _read_part(reader: Reader) -> Contents:
    header = _Header(reader)
    if header.take(4) != _MAGIC:
        raise ValueError("it is not a GGUF file: it does not begin with GGUF")
    if (version := header.number(4)) not in (2, 3):
        is_swapped = version >> 24 and not version % 2**24
        kind = "is big-endian" if is_swapped else f"has version {version}"
        raise ValueError(f"it {kind}, and only little-endian versions 2 and 3 are read; convert it")
    tensors, entries = header.number(8), header.number(8)
    header.expect(24 * tensors + 13 * entries, f"the list of {tensors} tensors and {entries} keys")
    metadata = _distinct(entries, header, lambda: header.value(header.number(4)))

    def entry() -> tuple[Shape, int, int]:
        if (axes := header.number(4)) > MAX_RANK:  # ggml stops at 4, but video models have 5
            raise ValueError(f"it is damaged: a tensor has {axes} axes")
        *shape, kind, offset = struct.unpack(f"<{axes}QIQ", header.take(8 * axes + 12))
        return tuple(shape[::-1]), kind, offset

    listed = _distinct(tensors, header, entry)
    data = header.end + -header.end % alignment_of(metadata)
    starts = sorted({data + offset for _, _, offset in listed.values()} | {reader.size})
    following, by_name = dict(pairwise(starts)), {}
    for name, (shape, kind, offset) in listed.items():
        with naming_tensor(name):
            room = following.get(start := data + offset, start) - start
            by_name[name] = tensor = _tensor(reader, start, room, name, shape, kind)
            require(reader, start + tensor.nbytes, "its data")
            if tensor.nbytes > room:
                raise ValueError("the file is damaged: its data overlaps the next tensor's")
    if sum(tensor.nbytes for tensor in by_name.values()) > reader.size:
        raise ValueError("it is damaged: its tensors overlap")
    return Contents(by_name, True, metadata)


def _distinct(count: int, header: _Header, read: Callable[[], Any]) -> dict[str, Any]:
    entries = {}
    for _ in range(count):
        if (name := header.text()) in entries:
            raise ValueError(f"it is damaged: {quoted(name)} appears twice")
        entries[name] = read()
    return entries


def _tensor(reader: Reader, start: int, room: int, name: str, shape: Shape, kind: int) -> Tensor:
    """One of an unknown type has all the bytes up to the next."""
    if kind in _PLAIN:
        source = InFile(reader, start, Layout("C", shape), _dtypes.resolve(_PLAIN[kind]))
        return Tensor(source, source.layout, source.dtype)
    type = _NAMES.get(kind, f"type {kind}")
    if type in _BLOCKED:
        _, values, nbytes = _BLOCKED[type]
        if not shape or shape[-1] % values:
            raise ValueError(
                f"it is damaged: {type} has blocks of {values}, but its shape is {shape}"
            )
        if 0 not in shape:
            in_bytes: Shape = (*shape[:-1], shape[-1] // values * nbytes)
            data = InFile(reader, start, Layout("C", in_bytes), np.dtype(np.uint8))
            return Tensor.of_weight(Decoded(f"gguf:{type}", shape, {"data": data}))
        room = 0
    return Tensor.of_bytes(
        reader, start, room, Declared(name, type, shape, EXTENSION, metadata=kind)
    )


def alignment_of(metadata: Mapping[str, Any]) -> int:
    value = metadata.get(_ALIGNMENT, 32)
    if (
        not isinstance(value, int | np.integer)
        or not 0 < value <= 1 << 20
        or int(value).bit_count() > 1
    ):
        raise ValueError(f"{_ALIGNMENT} must be a power of two up to 2**20, not {quoted(value)}")
    return int(value)


def _as_stored(tensor: Tensor) -> tuple[int, Shape, Tensor]:
    """Its type and shape, and the tensor that has its bytes."""
    tensor.check_container(EXTENSION)
    shape = tensor.layout.shape
    if tensor.opaque:
        return tensor.opaque.metadata, tensor.opaque.shape, tensor
    if weight := tensor.weight:
        if not weight.scheme.startswith("gguf:"):
            raise ValueError(
                f"GGUF cannot hold {weight.scheme}; decode it, or encode it as gguf:Q8_0"
            )
        return _BLOCKED[weight.scheme[5:]][0], shape, tensor.parts()["data"]
    kinds = {name: kind for kind, name in _PLAIN.items()}
    if tensor.dtype.name not in kinds:
        raise TypeError(f"GGUF has no {tensor.dtype}; cast it to one of {', '.join(kinds)}")
    if tensor.physical and tensor.layout != Layout("C", shape):
        raise ValueError(f"GGUF cannot record {tensor.layout!r}; write .safetensors")
    return (kinds[tensor.dtype.name], shape, replace(tensor, layout=Layout("C", shape)))


def _typed(value: Any) -> tuple[int, bytes]:
    """Python's numbers get the 32-bit types that llama.cpp expects, if they fit."""
    if isinstance(value, str):
        return _TEXT, _text(value)
    if isinstance(value, list | tuple) and all(
        isinstance(v, str | list | tuple | np.ndarray) for v in value
    ):
        kinds, parts = zip(*map(_typed, value)) if value else ((_TEXT,), ())
        if len(set(kinds)) > 1:
            raise TypeError("a list's entries must be of one kind")
        return _LIST, struct.pack("<IQ", kinds[0], len(value)) + b"".join(parts)
    numbers = np.asarray(value)
    if not isinstance(value, np.ndarray | np.generic) and numbers.dtype.kind in "if":
        narrow = "f4" if numbers.dtype.kind == "f" else "i4" if numbers.ndim or value < 0 else "u4"
        with np.errstate(all="ignore"):
            narrowed = numbers.astype(narrow)
        if np.allclose(narrowed, numbers, 1e-7 if narrow == "f4" else 0, 0, equal_nan=True):
            numbers = narrowed
    kind = next((kind for kind, dtype in _NUMBERS.items() if dtype == numbers.dtype), None)
    if kind is None or numbers.ndim > 1:
        raise TypeError(f"GGUF holds numbers, strings and lists of them, not {quoted(value)}")
    if numbers.ndim:
        return _LIST, struct.pack("<IQ", kind, numbers.size) + numbers.tobytes()
    return kind, numbers.tobytes()


def _text(text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{quoted(text)} cannot be a name; use a string")
    data = text.encode(errors="surrogateescape")
    return struct.pack("<Q", len(data)) + data
